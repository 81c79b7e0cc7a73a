"""Lets a block compute, for several steps at once, the values that do not depend on its state.

    for t: h = exp(a[t]) * h        ->  for part: ahead[k] = exp(a[32 * part + k]); for k: h = ahead[k] * h

The reads of all those steps are then in flight together, and each value is computed once and not by every thread.

Precondition: the loop does not write what the value reads. The value is no product that would be fused with an
addition, so its bits stay the same. The last part repeats the last step, so no read lies beyond the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from ...graph.arithmetic import compute
from ...graph.nodes import Axis, Node, constant, graph_nodes
from ...graph.rewrite import substituted
from ...schedule.schedule import ceil_div
from ...schedule.tiling import ceil_div_node
from .body import Item, Loop, Statement, loaded, loops_in, new_array, stored, written_in
from .frame import points_of

Staged = Mapping[Axis, Sequence[Node]]  # by the step of their loop


def stageable(body: Sequence[Item], frame: Sequence[Axis], pays: Callable[[Node], bool]) -> dict[Axis, list[Node]]:
    found = {loop.step: list(filter(pays, values_of(loop, frame))) for loop in loops_in(body) if loop.usual_length > 2}
    return {step: values for step, values in found.items() if values}


def values_of(loop: Loop, frame: Sequence[Axis]) -> Iterator[Node]:
    """The largest values that have no more points than one of their reads."""
    written = written_in(loop.body)
    effects = [effect for item in loop.body if isinstance(item, Statement) for effect in item.effects]

    @cache
    def is_value(node: Node) -> bool:
        if node.dtype == "void" or node.op == "mul" or ("float" not in node.dtype and node.op != "load"):
            return False
        parts = list(graph_nodes([node]))
        loads = [part for part in parts if part.op == "load"]
        moving = [load for load in loads if loop.step in load.offset.free]
        stays = any(load.buffer in written or (load.offset.op == "element" and load not in moving) for load in loads)
        if stays or any(part.is_binder for part in parts) or not all(axis.exact for axis in node.free):
            return False
        points = set(points_of(node.free))
        is_shared = not points.issuperset(frame)
        return any(points <= load.free for load in moving) and (is_shared or len(moving) == 1 or node.op == "load")

    return filter(is_value, graph_nodes(effects, lambda node: not is_value(node)))


def with_values_staged(body: Sequence[Item], frame: Sequence[Axis], staged: Staged, length: int) -> list[Item]:
    items: list[Item] = []
    for item in body:
        if isinstance(item, Loop):
            item = item._replace(body=with_values_staged(item.body, frame, staged, length))
            # An outer loop comes last, since splitting its step changes the values of the loops inside it.
            item = in_parts(item, frame, staged[item.step], length) if item.step in staged else item
        items.append(item)
    return items


def in_parts(loop: Loop, frame: Sequence[Axis], values: Sequence[Node], length: int) -> Loop:
    part = Axis(f"{loop.step.name} part", ceil_div(loop.step.extent, length), "scan")
    step, row = Axis(loop.step.name, length, "scan"), Axis(loop.step.name, length)
    part.typical, start = ceil_div(loop.step.typical, length), compute("mul", part, length)
    ahead = compute("min", compute("add", start, row), compute("sub", loop.length, 1))
    fills: dict[tuple[Axis, ...], list[Node]] = {}
    own: dict[Axis, Axis] = {}
    reads: dict[Node, Node] = {}
    for value in values:
        points = points_of(value.free)
        axes = (row, *(axis if axis in frame else own.setdefault(axis, axis.twin()) for axis in points))
        array = new_array("ahead", value.dtype, [axis.extent for axis in axes])
        array.shared = True
        (filled,) = substituted([value], {**own, loop.step: ahead})
        fills.setdefault(axes, []).append(stored(array, axes, filled))
        reads[value] = loaded(array, [step, *points])
    position = {loop.step: compute("add", start, step)}
    direct = [item.rewritten(given=reads) if isinstance(item, Statement) else item for item in loop.body]
    left = compute("min", compute("sub", loop.length, start), length)
    steps = Loop(step, left, loop.usual_length / part.typical, at_position(direct, position))
    filling = [Statement(axes, tuple(effects), is_spread=True) for axes, effects in fills.items()]
    return Loop(part, ceil_div_node(loop.length, constant(length)), part.typical, [*filling, steps])


def at_position(items: Sequence[Item], position: Mapping[Axis, Node]) -> list[Item]:
    return [
        item._replace(length=substituted([item.length], position)[0], body=at_position(item.body, position))
        if isinstance(item, Loop)
        else item._replace(effects=substituted(item.effects, position))
        for item in items
    ]
