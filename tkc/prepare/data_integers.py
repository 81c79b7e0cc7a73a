"""Reads as data the `int` arguments that shape nothing, so that a new seed or step count needs no new plan.

    y[i] = x[i] * beta**t        with the size t    ->    the same, with the scalar t

Precondition: no extent, requirement, range or rank has the argument. It also stays a size where a schedule gains from
its value: in a subscript, a divisor or a test that is made of indices and sizes, and in a test that skips a reducer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tkc.ir import build, walk
from tkc.ir.nodes import Apply, Expr, Kernel, Read, Reduce, Select, Size, Update, bounds_of, leaves, loops_in
from tkc.ir.primitives import COMPARISONS, FOLDING_GUARDS
from tkc.ir.types import BOOL, INT

_LINEAR = ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "not", "cast", *COMPARISONS)


def integers_as_data(kernel: Kernel) -> Kernel:
    integers = [array for array in kernel.arguments if array.type == INT and not array.shape]
    shaping = set(_shaping(kernel)) if integers else set()
    reads: dict[Expr, Expr] = {size: build.read(one) for one in integers if (size := Size(one.name)) not in shaping}
    if not reads:
        return kernel
    statements = walk.map_statements(
        kernel.statements, lambda one: walk.map_expressions(one, lambda root: walk.replaced(root, reads))
    )
    parameters = tuple(replace(one, is_data=Size(one.array.name) in reads) for one in kernel.parameters)
    return replace(kernel, parameters=parameters, statements=statements)


def _shaping(kernel: Kernel) -> Iterator[Expr]:
    roots = [extent for array in kernel.arrays for extent in array.shape]
    roots += (part for one in kernel.requirements for part in (one.condition, *one.values))
    roots += (bound for loop in loops_in(kernel.statements) for bound in (loop.start, loop.stop))
    subscripts: list[Expr] = []
    tests: list[Expr] = []
    for statement in leaves(kernel.statements):
        if isinstance(statement, Update):
            roots += bounds_of(statement.loops)
            subscripts += statement.subscripts
    for node in walk.nodes(*walk.all_expressions(kernel.statements)):
        if isinstance(node, Reduce):
            roots += (*bounds_of(node.loops), *filter(None, [node.rank]))
        elif isinstance(node, Read):
            subscripts += node.subscripts
        elif isinstance(node, Select) and (walk.holds_reducer(node.then) or walk.holds_reducer(node.otherwise)):
            tests.append(node.condition)
        elif isinstance(node, Apply) and node.op in ("floordiv", "mod") and node.free and walk.is_static(node):
            roots.append(node.args[1])
        tests += [node] if node.type == BOOL and node.free else []
    yield from walk.nodes(*roots)
    for parts, ops in ((subscripts, (*_LINEAR, "mod", *FOLDING_GUARDS)), (tests, _LINEAR)):
        yield from walk.reachable(
            filter(walk.is_static, parts),
            lambda node: () if isinstance(node, Apply) and node.op not in ops else node.children,  # noqa: B023
        )
