"""Sorts rows by a small integer key, without atomics, so that equal keys keep their order.

The rows are counted in chunks. A row's place is the number of smaller keys, plus that of its own key in the earlier
chunks, plus that in its own chunk before it.
"""

from __future__ import annotations

from typing import NamedTuple

from ...graph.arithmetic import compute, conjoin
from ...graph.build import reducer
from ...graph.nodes import Axis, Nest, Node, constant
from ...graph.rewrite import substituted
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList, structure_of
from ...sizes.symbolic import nominal
from .live_tiles import between

SHORTEST_CHUNK = 64


class Sorted(NamedTuple):
    """Functions of the `axis`."""

    axis: Axis
    source: Node  # the row that comes to this place
    key: Node  # its key
    place: Node  # to which this row goes


def counting_sort(steps: StepList, name: str, key: Node, row: Axis, count: int) -> Sorted:
    """The keys lie in 0:count. A sort that an earlier nest has made is used again."""
    names = [("sorted", part, count, structure_of(key, [row])) for part in Sorted._fields[1:]]
    if names[0] not in steps.computed:
        with steps.with_few_tiles():
            steps.computed |= zip(names, plan_sort(steps, f"{name}_sort", key, row, count), strict=True)
    source, key, place = (steps.computed[one].load([row]) for one in names)
    last = compute("sub", row.count, 1)
    return Sorted(row, between(source, 0, last), key, between(place, 0, last))


def plan_sort(steps: StepList, name: str, key: Node, row: Axis, count: int) -> tuple[ScratchArray, ...]:
    last = compute("sub", row.count, 1)
    key = between(steps.materialise(name, [key], [row])[key], 0, constant(count - 1))
    length = max(
        SHORTEST_CHUNK, 1 << nominal(count * row.extent).bit_length() // 3
    )  # evens out the last two sums' work
    value, chunk, member = Axis("key", count), Axis("chunk", ceil_div(row.extent, length)), Axis("member", length)

    def matches(chunk: Node, wanted: Node, end: Node) -> Node:
        other = compute("add", compute("mul", chunk, length), member)
        (found,) = substituted([key], {row: compute("min", other, last)})
        return reducer("sum", [member], constant(1), conjoin(compute("lt", other, end), compute("eq", found, wanted)))

    def stored(node: Node, *axes: Axis) -> Node:
        return steps.materialise(name, [node], axes)[node]

    def before(counts: Node, axis: Axis) -> Node:
        earlier = axis.twin()
        return reducer("sum", [earlier], substituted([counts], {axis: earlier})[0], compute("lt", earlier, axis))

    counts = stored(matches(chunk, value, row.count), value, chunk)
    totals = stored(reducer("sum", [chunk], counts), value)
    starts = stored(compute("add", before(totals, value), before(counts, chunk)), value, chunk)
    own = compute("floordiv", row, length)
    place = between(compute("add", *substituted([starts], {value: key, chunk: own}), matches(own, key, row)), 0, last)
    sources, keys, places = (ScratchArray(name, like, [row]) for like in (row, key, place))
    steps.add(Nest(name, (row,), (sources.store(row, [place]), keys.store(key, [place]), places.store(place))))
    return sources, keys, places
