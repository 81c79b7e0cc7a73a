"""The rows that one parallel iteration writes: unrolled, made parallel too, or kept together.

    for i: (m = max[j](x[i, j]); for j: y[i, j] = x[i, j] - m)  ->  for i: m[i] = ...; for i, j: y[i, j] = ...

Precondition: the elements of a row do not depend on each other, so it is no update and no scan. Only a rectangular row
is unrolled, and one whose length comes from data is not made parallel.
No value is computed differently.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..graph.build import rebind
from ..graph.nodes import (
    SMALL_EXTENT,
    Nest,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_long_reducer,
    is_rectangular,
    nominal_volume,
    volume,
)
from ..graph.rewrite import replaced, substituted
from ..schedule.nest_stats import NestStats
from ..schedule.steps import StepList


def with_short_rows_unrolled(nest: Nest, longest: int = SMALL_EXTENT) -> Nest:
    """A store for each element of a short row, so that their reducers are side by side with the nest's others."""
    effects: list[Node] = []
    for effect in nest.effects:
        axes = effect.axes
        if effect.op == "update" or not is_rectangular(effect) or volume(axes) > longest:
            effects.append(effect)
            continue
        for point in itertools.product(*(range(axis.extent) for axis in axes)):
            effects += substituted([rebind(effect, ())], dict(zip(axes, map(constant, point), strict=True)))
    return nest._replace(effects=tuple(effects))


def with_plain_rows_parallel(nest: Nest) -> Nest:
    """Rows that need no reducer get a GPU thread for each element, so that neighbours write side by side."""
    axes = nest.effects[0].axes
    is_plain = all(e.op == "store" and e.axes == axes and is_rectangular(e) and not e.volatile for e in nest.effects)
    if not axes or not is_plain or any(node.is_reducer for node in graph_nodes(nest.effects)):
        return nest
    return Nest(nest.name, (*nest.outer, *axes), tuple(rebind(effect, ()) for effect in nest.effects))


def row_constants(rows: Sequence[Node], nest: Nest) -> tuple[list[Node], list[Node]]:
    """The values with a reducer that are the same all along a row, and all that varies along it."""
    outer = frozenset(nest.outer)
    below = list(graph_nodes(rows, lambda node: node in rows or not node.free <= outer))
    per_row = [node for node in below if node not in rows and node.free <= outer]
    shared = [node for node in per_row if any(part.is_reducer for part in graph_nodes([node]))]
    return shared, [node for node in below if not node.free <= outer]


def keeps_rows_together(steps: StepList, stats: NestStats) -> bool:
    """Whether each row is best done by the core or block that has just gone through it for a reducer."""
    outer = frozenset(stats.nest.outer)
    shared, varying = row_constants([effect for effect in stats.nest.effects if effect.axes], stats.nest)
    is_contiguous = all(
        any(stride in (1, 2) for axis, stride in access.strides.items() if axis not in outer)
        for access in stats.accesses
        if access.is_streamed and len(access.loops) > len(outer) and None not in access.strides.values()
    )
    are_many = nominal_volume(outer) >= steps.tuning.fewest_rows
    return bool(shared) and is_contiguous and are_many and not any(map(is_long_reducer, varying))


def split_rows(steps: StepList, stats: NestStats) -> bool:
    """Plan the nest with the loops of its rows made parallel, unless keeping each row together is better."""
    nest = stats.nest
    rows = [effect for effect in nest.effects if nominal_volume(effect.axes) > SMALL_EXTENT]
    if not rows or any(effect.op == "update" or effect.volatile for effect in nest.effects):
        return False
    is_serial = any(axis.kind == "scan" or axis.is_ragged for effect in nest.effects for axis in effect.axes)
    if is_serial or keeps_rows_together(steps, stats):
        return False
    for flat in nests_of_rows(steps, nest, rows):
        steps.add(flat)
    return True


def nests_of_rows(steps: StepList, nest: Nest, rows: Sequence[Node]) -> list[Nest]:
    """Plans the rest of the nest, and what its rows need of it."""
    others, flats = [effect for effect in nest.effects if effect not in rows], []
    loads = steps.materialise(nest.name, row_constants(rows, nest)[0], in_order(nest.outer), beside=others)
    for axes in dict.fromkeys(effect.axes for effect in rows):
        fresh = {axis: axis.twin() for axis in axes}
        flat = Nest(nest.name, (), tuple(rebind(effect, ()) for effect in rows if effect.axes == axes))
        flats.append(Nest(nest.name, (*nest.outer, *fresh.values()), substituted(replaced(flat, loads).effects, fresh)))
    return flats
