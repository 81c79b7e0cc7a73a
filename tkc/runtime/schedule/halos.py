"""Finds the reads that form a stencil. A tile fetches their elements once: its own, and a halo around them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ..graph.nodes import Axis, Buffer, Node, constant, is_known
from ..graph.rewrite import substituted
from .nest_stats import AccessStats
from .schedule import UNTILED, Tilings


class Stencil(NamedTuple):
    reads: int
    shifts: dict[Axis, list[int]]  # that its reads have along each axis, in order

    def share(self, tilings: Tilings) -> float:
        """The elements that a tile fetches for all the reads, over those that the reads would fetch apart."""
        tiles = 1.0
        for axis, shifts in self.shifts.items():
            span = min(tilings.get(axis, UNTILED).span, axis.nominal)
            tiles += sum(min(high - low, span) for low, high in pairwise(shifts)) / span
        return min(tiles / self.reads, 1)


def stencils_of(accesses: Sequence[AccessStats]) -> dict[Node, Stencil]:
    """For each load that differs from others only by a shift."""
    groups: dict[tuple[Buffer, frozenset[tuple[Axis, int]]], dict[Node, int]] = {}
    for access in (one for one in accesses if one.is_load and None not in one.strides.values()):
        (middle,) = substituted([access.node.offset], {axis: constant(axis.nominal // 2) for axis in access.strides})
        if is_known(middle):
            moving = frozenset((axis, stride) for axis, stride in access.strides.items() if stride)
            groups.setdefault((access.node.buffer, moving), {})[access.node] = middle.low
    found: dict[Node, Stencil] = {}
    for (_, moving), offsets in ((key, group) for key, group in groups.items() if len(group) > 1):
        found |= dict.fromkeys(offsets, Stencil(len(offsets), shifts_of(dict(moving), list(offsets.values()))))
    return found


def shifts_of(strides: dict[Axis, int], offsets: Sequence[int]) -> dict[Axis, list[int]]:
    rests, shifts = [offset - offsets[0] for offset in offsets], {}
    for axis in sorted(strides, key=lambda axis: (-abs(strides[axis]), axis.number)):
        steps = [round(rest / strides[axis]) for rest in rests]
        rests = [rest - step * strides[axis] for rest, step in zip(rests, steps, strict=True)]
        shifts[axis] = sorted(set(steps))
    return shifts
