"""Cuts a resident loop into parts of a few steps, so that some work can be done once for each part.

    for t in 0:T: f(t)      ->  for part: before; for k in 0:min(32, T - 32 * part): f(32 * part + k); after

Precondition: none, since the steps keep their order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...graph.arithmetic import compute
from ...graph.nodes import Axis, Node, constant
from ...graph.rewrite import substituted
from ...schedule.schedule import ceil_div
from ...schedule.tiling import ceil_div_node
from ...sizes.symbolic import nominal
from .body import Item, Loop


class Parts:
    def __init__(self, loop: Loop, length: int) -> None:
        self.loop, self.step = loop, Axis(loop.step.name, length, "scan")
        self.part = Axis(f"{loop.step.name} part", ceil_div(loop.step.extent, length), "scan")
        self.part.typical = ceil_div(loop.step.typical, length)
        self.start = compute("mul", self.part, length)

    def around(self, before: Sequence[Item], body: Sequence[Item], after: Sequence[Item] = ()) -> Loop:
        """`body` counts by the step of the whole loop."""
        loop, length, parts = self.loop, self.step.extent, nominal(self.part.typical)
        left = compute("min", compute("sub", loop.length, self.start), length)
        body = at_position(body, {loop.step: compute("add", self.start, self.step)})
        steps = Loop(self.step, left, loop.usual_length / parts, body)
        return Loop(self.part, ceil_div_node(loop.length, constant(length)), parts, [*before, steps, *after])


def at_position(items: Sequence[Item], position: Mapping[Axis, Node]) -> list[Item]:
    return [
        item._replace(length=substituted([item.length], position)[0], body=at_position(item.body, position))
        if isinstance(item, Loop)
        else item._replace(effects=substituted(item.effects, position))
        for item in items
    ]
