"""A cotangent together with the loops and conditions under which it reaches a node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tkc.gradient.linear import Linear, total
from tkc.gradient.min_max import Pinned, has_terms
from tkc.ir import build
from tkc.ir.nodes import Const, Expr, Index, Loop, Size
from tkc.ir.safety import is_safe
from tkc.ir.scopes import bounds_read_data, guarded, is_rectangular, outer_indices
from tkc.ir.walk import reads_data, substitute, uses_counter


@dataclass(frozen=True)
class Flow:
    """The sum of `cotangent` over `loops` where `conditions` hold. They are tested in order, inside all the loops."""

    loops: tuple[Loop, ...]
    conditions: tuple[Expr, ...]
    cotangent: Linear

    def carrying(self, cotangent: Linear) -> Flow:
        return Flow(self.loops, self.conditions, cotangent)

    def where(self, condition: Expr) -> Flow:
        return replace(self, conditions=tuple(dict.fromkeys([*self.conditions, *build.conjuncts(condition)])))

    def inside(self, loops: Iterable[Loop]) -> Flow:
        flow = self
        for loop in loops:
            if isinstance(loop, Pinned):
                flow = flow.where(loop.found)
            elif flow.conditions and not _has_safe_bounds(loop, flow.loops):
                loop = guarded(loop, build.all_of(flow.conditions))
            flow = replace(flow, loops=(*flow.loops, loop))
        return flow

    def at_argmins(self, pins: Sequence[Loop], *roots: Expr) -> tuple[Flow, list[Expr]]:
        """The flow without the loops `pins`: their argmins replace their indices, here and in `roots`."""
        if not pins:
            return self, list(roots)
        at: dict[Index, Expr] = {}
        loops: list[Loop] = []
        for loop in self.loops:
            bounds = substitute(loop.start, at), substitute(loop.stop, at)
            if not isinstance(loop, Pinned):
                loops.append(Loop(loop.index, *bounds))
            elif loop in pins:
                at[loop.index] = substitute(loop.argmin, at)
            else:
                loops.append(Pinned(loop.index, *bounds, substitute(loop.argmin, at), substitute(loop.found, at)))
        conditions = tuple(substitute(condition, at) for condition in self.conditions)
        cotangent = replace(self.cotangent, value=substitute(self.cotangent.value, at))
        return Flow(tuple(loops), conditions, cotangent), [substitute(root, at) for root in roots]


def merged(flows: Sequence[Flow]) -> list[Flow]:
    """One flow for each nest of loops."""
    nests: dict[tuple[Loop, ...], dict[tuple[Expr, ...], list[Linear]]] = {}
    for flow in flows:
        nests.setdefault(flow.loops, {}).setdefault(flow.conditions, []).append(flow.cotangent)
    return [
        _merged_branches(loops, {conditions: total(parts) for conditions, parts in branches.items()})
        for loops, branches in nests.items()
    ]


def _merged_branches(loops: tuple[Loop, ...], branches: dict[tuple[Expr, ...], Linear]) -> Flow:
    first = next(iter(branches))
    common: list[Expr] = []
    for depth, condition in enumerate(first):
        may_lead = len(common) == depth and all(other[depth : depth + 1] == (condition,) for other in branches)
        if may_lead or (not reads_data(condition) and all(condition in other for other in branches)):
            common.append(condition)
    tests = [build.all_of(one for one in conditions if one not in common) for conditions in branches]
    parts = (
        replace(part, value=build.select(test, part.value, 0))
        for test, part in zip(tests, branches.values(), strict=True)
    )
    flow = Flow(loops, tuple(common), total(parts))
    is_exhaustive = build.TRUE in tests or any(build.apply("not", test) in tests for test in tests)
    return flow if is_exhaustive else flow.where(reduce(build.either, tests))


def contracted(flow: Flow, node: Expr) -> Flow:
    """Sum the cotangent over the loops that `node` does not depend on, so that they do not enclose what is below."""
    unused = _unused_loops(flow.loops, node)
    flow, _ = flow.at_argmins([loop for loop in unused if isinstance(loop, Pinned)])
    summed = {loop.index for loop in unused}
    dropped = [loop for loop in flow.loops if loop.index in summed]
    if not dropped:
        return flow
    kept = tuple(loop for loop in flow.loops if loop.index not in summed)
    inner = [condition for condition in flow.conditions if condition.free & summed]
    outer = [condition for condition in flow.conditions if condition not in inner]
    is_box = not inner and all(map(is_rectangular, dropped))
    value = build.reduce("sum", dropped, flow.cotangent.value, build.all_of(inner))

    if is_safe(build.select(build.all_of(outer), node, 0), kept):
        may_be_skipped = not is_box or not all(map(spans_an_axis, dropped))
        return Flow(kept, tuple(outer), Linear(value, flow.cotangent.tainted or may_be_skipped))
    # The node may be read only if some term did read it.
    if is_box:
        reached = [build.apply("lt", loop.start, loop.stop) for loop in dropped]
    else:
        reached = [has_terms(dropped, build.all_of(flow.conditions))]
    conditions = build.all_of([*(one for one in outer if not reads_data(one)), *reached, *outer])
    return Flow(kept, (), Linear(value, flow.cotangent.tainted)).where(conditions)


def spans_an_axis(loop: Loop) -> bool:
    """Whether the loop has steps unless a size is 0."""
    if isinstance(loop.start, Const) and isinstance(loop.stop, Const):
        return loop.start.value.real < loop.stop.value.real
    return loop.start is build.ZERO and isinstance(loop.stop, Size) and not uses_counter(loop.stop)


def _unused_loops(loops: tuple[Loop, ...], node: Expr) -> list[Loop]:
    needed, unused = set(node.free), []
    for depth, loop in reversed(list(enumerate(loops))):
        if loop.index not in needed:
            unused.append(loop)
        elif isinstance(loop, Pinned):
            needed |= loop.argmin.free
        else:
            needed |= outer_indices(loop)
            if not _has_safe_bounds(loop, tuple(outer for outer in loops[:depth] if outer.index in needed)):
                break
    return unused


def _has_safe_bounds(loop: Loop, enclosing: tuple[Loop, ...]) -> bool:
    if any(isinstance(outer, Pinned) and outer.index in outer_indices(loop) for outer in enclosing):
        return False
    return not bounds_read_data(loop) or (is_safe(loop.start, enclosing) and is_safe(loop.stop, enclosing))
