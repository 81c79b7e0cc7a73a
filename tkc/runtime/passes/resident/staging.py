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
from ...graph.nodes import Axis, Buffer, Node, graph_nodes
from ...graph.rewrite import substituted
from .body import Item, Loop, Statement, loaded, loops_in, map_statements, new_array, statements_in, stored, written_in
from .frame import points_of
from .layout import Layout
from .parts import Parts

Staged = Mapping[Axis, Sequence[Node]]  # by the step of their loop


def stageable(body: Sequence[Item], frame: Sequence[Axis], pays: Callable[[Node], bool]) -> dict[Axis, list[Node]]:
    found = {loop.step: list(filter(pays, values_of(loop, frame))) for loop in loops_in(body) if loop.usual_length > 2}
    return {step: values for step, values in found.items() if values}


def may_be_stored(node: Node) -> bool:
    is_number = node.op == "load" or ("float" in node.dtype and node.op != "mul")
    return is_number and not any(part.is_binder for part in graph_nodes([node]))


def values_of(loop: Loop, frame: Sequence[Axis]) -> Iterator[Node]:
    """The largest values that have no more points than one of their reads."""
    written = written_in(loop.body)
    effects = [effect for item in loop.body if isinstance(item, Statement) for effect in item.effects]

    @cache
    def is_value(node: Node) -> bool:
        if not may_be_stored(node):
            return False
        loads = [part for part in graph_nodes([node]) if part.op == "load"]
        moving = [load for load in loads if loop.step in load.offset.free]
        stays = any(load.buffer in written or (load.offset.op == "element" and load not in moving) for load in loads)
        if stays or not all(axis.exact for axis in node.free):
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
    parts, row = Parts(loop, length), Axis(loop.step.name, length)
    ahead = compute("min", compute("add", parts.start, row), compute("sub", loop.length, 1))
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
        reads[value] = loaded(array, [parts.step, *points])
    filling = [Statement(axes, tuple(effects), is_spread=True) for axes, effects in fills.items()]
    return parts.around(
        filling, [one.rewritten(given=reads) if isinstance(one, Statement) else one for one in loop.body]
    )


def staged_within(staged: Staged, layout: Layout, room: int, most_steps: int) -> tuple[Staged, int]:
    """The values that there is room for, and for how many steps. The largest give way first."""

    def size(value: Node) -> int:
        elements = layout.in_block(points_of(value.free))
        return (elements + elements // 8 + 2) * Buffer("", value.dtype, 0, 0).itemsize  # with gaps between its rows

    values = sorted(((step, value) for step in staged for value in staged[step]), key=lambda pair: size(pair[1]))
    while values and 2 * sum(size(value) for _, value in values) > room:
        values.pop()
    kept: dict[Axis, list[Node]] = {}
    for step, value in values:
        kept.setdefault(step, []).append(value)
    most = min(room // max(sum(size(value) for _, value in values), 1), most_steps)
    return kept, 1 << max(most, 1).bit_length() - 1


def with_operands_packed(body: Sequence[Item], frame: Sequence[Axis]) -> list[Item]:
    """What is the same in every step is computed before the first, into an array of the block's own."""

    @cache
    def is_value(node: Node) -> bool:
        if not may_be_stored(node) or not node.free or not node.free.issubset(frame):
            return False
        loads = [part for part in graph_nodes([node]) if part.op == "load"]
        return all(load.offset.op != "element" for load in loads) and any(node.free <= load.free for load in loads)

    effects = [effect for statement in statements_in(loops_in(body)) for effect in statement.effects]
    packing, reads = list[Item](), dict[Node, Node]()
    for value in filter(is_value, graph_nodes(effects, lambda node: not is_value(node))):
        axes = points_of(value.free)
        array = new_array("packed", value.dtype, [axis.extent for axis in axes])
        packing.append(Statement(tuple(axes), (stored(array, axes, value),)))
        reads[value] = loaded(array, axes)
    return [*packing, *map_statements(body, lambda statement: [statement.rewritten(given=reads)])]
