"""Cuts an axis into panels, for each of which the same steps are repeated.

    for i in 0:N: f(i)  ->  for each start: for r in 0:rows: f(start + r)

Precondition: the axis is parallel. Panels overlap only where the steps are repeatable; a sum that is carried from one
to the next needs disjoint ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...graph.arithmetic import compute
from ...graph.nodes import Axis, Nest, Node, size_node
from ...graph.rewrite import substituted
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from ...sizes.symbolic import greatest, least, remainder_of, surely_divides


class Panel(NamedTuple):
    row: Axis
    start: Node


def panel_rows(axis: Axis, most: int) -> int:
    """The rows of each panel: at most `most`, as even as can be, and a whole number of tiles."""
    tile = 64 if most >= 512 else 8 if most >= 32 else 1
    rows = ceil_div(axis.extent, ceil_div(axis.extent, most - most % tile))
    return least(rows + -rows % tile, greatest(axis.extent - 1, 1))


def overlapping_panels(steps: StepList, axis: Axis, most: int) -> Iterator[Panel]:
    """Yields one panel that stands for all, inside a `Repeat`. The last overlaps the one before."""
    rows = panel_rows(axis, most)
    length = size_node(("rows", axis), rows)
    with steps.repeated(ceil_div(axis.extent, rows), f"panels of {rows} along {axis.name}") as number:
        start = compute("mul", number, length)
        start = (
            compute("min", start, compute("sub", axis.count, length))
            if not surely_divides(rows, axis.extent)
            else start
        )
        yield Panel(Axis(axis.name, rows), start)


def disjoint_panels(steps: StepList, axis: Axis, most: int) -> Iterator[Panel]:
    """Yields one panel that stands for all the whole ones, inside a `Repeat`, and then one for the rest."""
    rows = panel_rows(axis, most)
    count, rest = divmod(axis.extent, rows)
    with steps.repeated(count, f"panels of {rows} along {axis.name}") as number:
        yield Panel(Axis(axis.name, rows), compute("mul", number, size_node(("rows", axis), rows)))
    if rest:
        yield Panel(Axis(axis.name, remainder_of(axis.extent, rows)), size_node(("whole rows", axis), count * rows))


def plan_in_panels(steps: StepList, nest: Nest, axis: Axis, most: int) -> None:
    for row, start in overlapping_panels(steps, axis, most):
        outer = tuple(row if other is axis else other for other in nest.outer)
        steps.add(Nest(nest.name, outer, substituted(nest.effects, {axis: compute("add", start, row)})))
