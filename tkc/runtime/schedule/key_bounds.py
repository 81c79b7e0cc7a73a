"""Tests a comparison of keys on whole tiles, from the least and the greatest key in each.

    doc[i] == doc[j]  ->  low[i's tile] <= high[j's tile] and low[j's tile] <= high[i's tile]

Precondition: the keys are integers that the nest does not write, over axes of fixed extent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..graph.arithmetic import compute, conjoin
from ..graph.build import reducer
from ..graph.nodes import Axis, Node, in_order
from ..graph.rewrite import substituted
from .schedule import ceil_div
from .steps import StepList
from .tiling import Split


class Tiles(NamedTuple):
    start: Node  # of the tile that its axes stand for
    span: int


class KeyBounds:
    """Small launches find the bounds, before the one that uses them."""

    def __init__(self, steps: StepList, name: str, splits: Mapping[Axis, Split]) -> None:
        self.steps, self.name = steps, f"{name}_keys"
        self.tiles = {axis: Tiles(split.start, split.tiling.span) for axis, split in splits.items()}
        self.found: dict[tuple[Node, tuple[Tiles, ...]], Sequence[Node]] = {}

    def stored(self, *values: Node) -> list[Node]:
        loads = self.steps.materialise(self.name, values)
        return [loads[value] for value in values]

    def extremes(self, key: Node, tiles: Mapping[Axis, Tiles]) -> Sequence[Node]:
        own = {axis: tiles[axis] for axis in in_order(key.free) if axis in tiles}
        if (entry := (key, tuple(own.values()))) not in self.found:
            within = {axis: Axis(axis.name, span) for axis, (_, span) in own.items()}
            positions = {
                axis: compute("min", compute("add", start, within[axis]), compute("sub", axis.count, 1))
                for axis, (start, _) in own.items()
            }
            (each,) = substituted([key], positions)
            self.found[entry] = self.stored(*(reducer(op, within.values(), each) for op in ("min", "max")))
        return self.found[entry]

    def may_hold(self, condition: Node, tiles: Mapping[Axis, Tiles] | None = None) -> Node:
        """False only if it fails all over a tile."""
        (left_low, left_high), (right_low, right_high) = (
            self.extremes(key, tiles or self.tiles) for key in condition.args
        )
        if condition.op == "eq":
            return conjoin(compute("le", left_low, right_high), compute("le", right_low, left_high))
        is_less = condition.op in ("lt", "le")
        return compute(condition.op, *((left_low, right_high) if is_less else (left_high, right_low)))

    def window(self, axis: Axis, loop: Axis, conditions: Sequence[Node]) -> tuple[Node, Node]:
        """The first iteration of the loop over an axis's tiles in which all may hold, and the one after the last.

        Short tiles are tested in groups, since every row tests them all.
        """
        span = self.tiles[axis].span if axis in self.tiles else 1
        together = ceil_div(self.steps.tuning.long_axis, span)
        group = Axis(axis.name, ceil_div(loop.extent, together))
        tiles = self.tiles | {axis: Tiles(compute("mul", group, together * span), together * span)}
        is_live = conjoin(*(self.may_hold(one, tiles) for one in conditions))
        first = reducer("min", [group], compute("select", is_live, group, group.count))
        stop = reducer("max", [group], compute("select", is_live, compute("add", group, 1), 0))
        ends = (compute("min", compute("max", end, 0), group.count) for end in self.stored(first, stop))
        first, stop = (compute("min", compute("mul", end, together), loop.count) for end in ends)
        return first, stop
