"""Finds the tiles of a chain that have terms, and among them those that have all their terms and need no test.

    j <= i             ->  a range of tiles, from the corners of the block's rows
    doc[i] == doc[j]   ->  a list of tiles for each block, which two small launches make beforehand

Precondition: only conditions that every fold has are used. A tile is left out only if bounds on its integers, or a
test of all its pairs, show that one fails throughout; it goes untested only if they show that all hold.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from ...graph.affine import affine, slack_of
from ...graph.arithmetic import compute, conjoin, convert
from ...graph.build import rebind, reducer
from ...graph.nodes import FALSE, TRUE, ZERO, Axis, Nest, Node, constant, in_order, is_known, size_node
from ...graph.rewrite import substituted
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList

Interval = tuple[Node, Node]


class Strip(NamedTuple):
    """An axis that is cut into tiles."""

    axis: Axis
    size: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.axis.extent, self.size)


class LiveTiles(NamedTuple):
    total: Node  # for the block's rows
    number: Node  # of the tile at `step`
    is_partial: Node


def either(*conditions: Node) -> Node:
    return reduce(partial(compute, "or"), conditions, FALSE)


def between(value: Node, low: int, high: Node) -> Node:
    return compute("min", compute("max", value, low), high)


class TileBounds:
    """What can be said of a condition on one tile. `numbers` says which tile it is, along each strip."""

    def __init__(self, numbers: Mapping[Strip, Node]) -> None:
        self.starts = {axis: compute("mul", number, size) for (axis, size), number in numbers.items()}
        self.sizes = dict(numbers.keys())

    def position(self, axis: Axis, within: Node | int) -> Node:
        return compute("min", compute("add", self.starts[axis], within), compute("sub", axis.count, 1))

    def ends(self, axis: Axis) -> Interval:
        return self.starts[axis], self.position(axis, self.sizes[axis] - 1)

    def extremes(self, value: Node) -> Interval:
        within = {axis: Axis(axis.name, size) for axis, size in self.sizes.items() if axis in value.free}
        (value,) = substituted([value], {axis: self.position(axis, inner) for axis, inner in within.items()})
        return reducer("min", within.values(), value), reducer("max", within.values(), value)

    def interval(self, node: Node) -> Interval | None:
        """The least and the greatest that an integer can be. None where that would need all pairs."""
        moving = node.free & self.sizes.keys()
        if not moving:
            return node, node
        if isinstance(node, Axis):
            return self.ends(node)
        is_monotone = node.op in ("add", "sub", "min", "max") or (
            node.op in ("mul", "quotient", "floordiv") and is_known(node.right) and node.right.low > 0
        )
        if is_monotone and not node.is_reducer and node.magnitude < 2**62:
            left, right = map(self.interval, node.args)
            if left and right:
                low, high = (
                    compute(node.op, a, b) for a, b in zip(left, right[:: -1 if node.op == "sub" else 1], strict=True)
                )
                return low, high
        return self.extremes(node) if len(moving) == 1 else None

    def truth(self, test: Node) -> tuple[Node, Node]:
        """Whether it may hold for some pair, and whether it holds for all."""
        if test.op in ("and", "or"):
            some, every = (compute(test.op, *pair) for pair in zip(*map(self.truth, test.args), strict=True))
            return some, every
        if test.op in ("not", "ne") and test.operand.dtype in ("bool", "int64"):
            some, every = self.truth(test.operand if test.op == "not" else compute("eq", *test.args))
            return compute("not", every), compute("not", some)
        if test.op in ("lt", "le", "gt", "ge", "eq") and test.left.dtype == "int64":
            left, right = map(self.interval, test.args)
            if left and right and test.op == "eq":
                overlap = conjoin(compute("le", left[0], right[1]), compute("le", right[0], left[1]))
                return overlap, conjoin(compute("eq", left[0], right[1]), compute("eq", left[1], right[0]))
            if left and right:
                both = compute(test.op, left[0], right[1]), compute(test.op, left[1], right[0])
                return both if test.op in ("lt", "le") else both[::-1]
        least, greatest = self.extremes(convert(test, "int64"))
        return compute("gt", greatest, 0), compute("gt", least, 0)


def grows_with_rows(conditions: Sequence[Node], rows: Strip, columns: Strip) -> bool:
    """Whether later rows see more columns. Their blocks should then start first."""
    strides = [affine(slack).strides for slack in map(slack_of, conditions) if slack]
    return any((one.get(rows.axis) or 0) > 0 > (one.get(columns.axis) or 0) for one in strides)


def tile_range(conditions: Sequence[Node], rows: Strip, row_tile: Node, columns: Strip, step: Node) -> LiveTiles:
    """For conditions that are linear."""
    tiles = size_node(("tiles", columns.axis), columns.tiles)
    first, end, slacks = ZERO, tiles, list(filter(None, map(slack_of, conditions)))
    top, bottom = TileBounds({rows: row_tile}).ends(rows.axis)

    def at_corners(slack: Node, *positions: Node) -> list[Node]:
        return [substituted([slack], {rows.axis: i, columns.axis: j})[0] for i in (top, bottom) for j in positions]

    for slack in slacks:
        if stride := affine(slack).strides.get(columns.axis):
            # How far the columns may go from 0, against the stride.
            reach = compute("floordiv", compute("max", *at_corners(slack, ZERO)), abs(stride))
            if stride > 0:
                first = compute("max", first, compute("floordiv", compute("neg", reach), columns.size))
            else:
                end = compute("min", end, compute("add", compute("floordiv", reach, columns.size), 1))
    number = between(compute("add", first, step), 0, compute("sub", tiles, 1))
    ends = TileBounds({columns: number}).ends(columns.axis)
    is_partial = either(*(compute("lt", corner, 0) for slack in slacks for corner in at_corners(slack, *ends)))
    return LiveTiles(compute("max", compute("sub", end, first), 0), number, is_partial)


def tile_list(
    steps: StepList, name: str, conditions: Sequence[Node], rows: Strip, row_tile: Node, columns: Strip, step: Node
) -> LiveTiles:
    """Each entry of a list is twice the number of a tile, plus 1 if that needs its tests."""
    down, across, mask = Axis("row tile", rows.tiles), Axis("column tile", columns.tiles), conjoin(*conditions)
    some, every = TileBounds({rows: down, columns: across}).truth(mask)
    outer = [*in_order(mask.free - {rows.axis, columns.axis}), *([down] if rows.axis in mask.free else [])]
    state = compute("select", some, compute("select", every, constant(2), constant(1)), ZERO)
    state = steps.materialise(f"{name}_tiles", [state], [*outer, across])[state]
    other = across.twin()
    is_live = compute("gt", substituted([state], {across: other})[0], 0)
    rank = reducer("sum", [other], convert(conjoin(is_live, compute("lt", other, across)), "int64"))
    entry = compute("add", compute("mul", across, 2), convert(compute("eq", state, 1), "int64"))
    entries, counts = ScratchArray(f"{name}_live", entry, [*outer, across]), ScratchArray(f"{name}_count", entry, outer)
    count = compute("add", rank, convert(compute("gt", state, 0), "int64"))
    effects = (
        rebind(entries.store(entry, [*outer, rank]), (), mask=compute("gt", state, 0)),
        rebind(counts.store(count), (), mask=compute("eq", across, compute("sub", across.count, 1))),
    )
    steps.add(Nest(f"{name}_live", (*outer, across), effects))
    last = compute("sub", across.count, 1)
    found = [counts.load(), entries.load([*outer, compute("min", step, last)])]
    count, entry = substituted(found, {down: row_tile})
    number = between(compute("floordiv", entry, 2), 0, last)
    return LiveTiles(between(count, 0, across.count), number, compute("eq", compute("mod", entry, 2), 1))


def live_tiles(
    steps: StepList, name: str, conditions: Sequence[Node], rows: Strip, row_tile: Node, columns: Strip, step: Node
) -> LiveTiles:
    if conditions and columns.tiles > 1 and steps.allows("skip_empty_tiles"):
        steps.record("skip_empty_tiles", name)
        if not all(map(slack_of, conditions)):
            with steps.with_few_tiles():
                return tile_list(steps, name, conditions, rows, row_tile, columns, step)
        return tile_range(conditions, rows, row_tile, columns, step)
    return tile_range([], rows, row_tile, columns, step)._replace(is_partial=TRUE if conditions else FALSE)
