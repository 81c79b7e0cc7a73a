"""Says which loops of a nest are parallel, and has the passes that arrange its other loops.

    sum_idle_loops          for i, j: y[at[i]] += x[i, j]           for i: y[at[i]] += sum[j](x[i, j])
    reverse_suffix_sums     sum[j in i:N](x[j])                     sum[j in 0:N - i](x[N - 1 - j])
    share_indices           sum[j](x[j]) * max[k](x[k])             sum[j](x[j]) * max[j](x[j])

Preconditions: an idle loop has fixed bounds, and occurs in no subscript, bound or filter of its update. A sum that is
reversed is not `ordered`, and its bounds read no data. Both only reorder terms. `ir/canonical.py` renames the indices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.canonical import LoopNames
from tkc.ir.footprints import owns_entries, with_idle_loops_reduced
from tkc.ir.nodes import Define, Expr, For, Index, Loop, Read, Reduce, Scan, Statement, Step, Update
from tkc.ir.scopes import bounds_read_data, is_uniform, length
from tkc.ir.walk import expressions, loops_of, map_expressions, nodes, rewrite, substitute
from tkc.parallel.program import LoopNest, Nests, Phases, Program, Repetition, map_nests


def unfused(phases: Phases) -> Program:
    """A nest for each statement."""
    forward, backward = (phases.statements, ()) if phases.run_together else (phases.forward, phases.backward)
    return Program(phases.kernel, phases.slots, _as_nests(forward), _as_nests(backward))


def _as_nests(steps: Sequence[Step]) -> Nests:
    return tuple(
        Repetition(replace(step, test=(), body=()), _as_nests(step.test), _as_nests(step.body))
        if isinstance(step, For)
        else nest_of([step])
        for step in steps
    )


def nest_of(statements: Sequence[Statement]) -> LoopNest:
    first = statements[0]
    if isinstance(first, Update):
        parallel = {loop.index for loop in first.loops if is_uniform(loop) and owns_entries(first, loop)}
    elif isinstance(first, Scan):
        parallel = set(_independent_indices(first))
    else:
        parallel = common_indices([statement for statement in statements if isinstance(statement, Define)])
    return LoopNest(tuple(loop for loop in loops_of(first) if loop.index in parallel), tuple(statements))


def sum_idle_loops(phases: Phases) -> Phases:
    return phases.map_statements(lambda one: with_idle_loops_reduced(one) if isinstance(one, Update) else one)


def reverse_suffix_sums(program: Program) -> Program:
    return _map_nests(program, lambda nest: _map_expressions(nest, partial(rewrite, rule=_counted_from_the_end)))


def share_indices(program: Program) -> Program:
    def renamed(nest: LoopNest) -> LoopNest:
        names = LoopNames(loop.index for statement in nest.statements for loop in loops_of(statement))
        return _map_expressions(nest, lambda root: names.renamed(root, {}))

    return _map_nests(program, renamed)


def _map_nests(program: Program, change: Callable[[LoopNest], LoopNest]) -> Program:
    return replace(program, forward=map_nests(program.forward, change), backward=map_nests(program.backward, change))


def _map_expressions(nest: LoopNest, change: Callable[[Expr], Expr]) -> LoopNest:
    return replace(nest, statements=tuple(map_expressions(statement, change) for statement in nest.statements))


def _independent_indices(scan: Scan) -> Iterator[Index]:
    """The indices along which the scan reads only its own sequence."""
    own = [node for node in nodes(*expressions(scan)) if isinstance(node, Read) and node.array == scan.array]
    for axis, index in enumerate(scan.indices):
        if index not in dict(scan.order) and all(read.subscripts[axis] is index for read in own):
            yield index


def _counted_from_the_end(node: Expr) -> Expr:
    """A sum over `j:N` runs backwards from N, so that all rows meet the same terms at the same step."""
    if not isinstance(node, Reduce) or node.op != "sum" or node.ordered or len(node.loops) > 1:
        return node
    (loop,) = node.loops
    if not loop.start.free or loop.stop.free or bounds_read_data(loop):
        return node
    index = {loop.index: simplify_int(build.sub(build.sub(loop.stop, 1), loop.index))}
    body, condition = substitute(node.body, index), substitute(node.condition, index)
    return build.reduce("sum", [Loop(loop.index, build.ZERO, length(loop))], body, condition)


def common_indices(members: Sequence[Define]) -> set[Index]:
    return set(members[0].indices).intersection(*(member.indices for member in members))
