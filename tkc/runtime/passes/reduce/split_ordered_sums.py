"""Computes the pieces of a long ordered sum side by side, where there are too few such sums to keep the device busy.

    y = sum[k](t[k])  ->  part[p] = sum[k in piece p](t[k]); y = sum[p](part[p])

Precondition: the pieces are those that `with_short_chains` nests the sum into anyway, so no bit changes. The sum runs
over a rectangle, and reads nothing that the nest writes.
"""

from __future__ import annotations

from ...graph.arithmetic import compute, conjoin
from ...graph.guards import with_tail_guard
from ...graph.nodes import Node, graph_nodes, is_long_reducer, volume
from ...graph.rewrite import replaced, with_axis_replaced, with_fields
from ...schedule.nest_stats import NestStats
from ...schedule.steps import StepList
from ...schedule.tiling import with_short_chains
from ..store.hoist import stored_bytes


def split_ordered_sums(steps: StepList, stats: NestStats) -> bool:
    for node in stats.binders:
        if node.op != "sum" or not node.detail.ordered or node.volatile or steps.gate:
            continue
        if not all(axis.exact for axis in (*node.free, *node.axes)) or any(
            map(is_long_reducer, graph_nodes(node.args))
        ):
            continue
        if volume(node.free) >= steps.tuning.enough_ordered_sums or volume(node.axes) < steps.tuning.long_ordered_sum:
            continue
        (nested,) = with_short_chains([node])
        if nested is not node and stored_bytes(nested.term) <= steps.budget:
            steps.add(replaced(stats.nest, {node: with_pieces_stored(steps, stats.nest.name, nested)}))
            return True
    return False


def with_pieces_stored(steps: StepList, name: str, level: Node) -> Node:
    """A level of a nested sum, which reads those below it from arrays where they are small enough."""
    if not is_long_reducer(level.term):
        return level
    pieces = with_pieces_stored(steps, name, over_whole_pieces(level.term))
    if stored_bytes(pieces) <= steps.budget:
        pieces = steps.materialise(f"{name}_pieces", [pieces])[pieces]
    return with_fields(level, value=pieces)


def over_whole_pieces(level: Node) -> Node:
    """Gives a short last piece a filter in place of its own count, so that all pieces can share a tile."""
    axis = level.axes[0]
    if axis.exact:
        return level
    inside, whole = compute("lt", axis, level.counts[0]), axis.twin()
    term, mask = with_tail_guard([level.term, level.mask], axis, inside)
    return with_axis_replaced(
        with_fields(level, value=term, mask=conjoin(inside, mask)), axis, whole, whole, whole.count
    )
