"""Computes the pieces of a long ordered sum side by side, where there are too few such sums to keep the device busy.

    y = sum[k](t[k])  ->  part[p] = sum[k in piece p](t[k]); y = sum[p](part[p])

On a GPU, such a sum also leaves a nest whose threads share their other loops, since they cannot share this one.

Precondition: the pieces are those that `with_short_chains` nests the sum into anyway, so no bit changes. The sum runs
over a rectangle, and reads nothing that the nest writes.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.arithmetic import compute
from ...graph.build import binder, rebind
from ...graph.nodes import (
    SMALL_EXTENT,
    TRUE,
    ZERO,
    Axis,
    Nest,
    Node,
    graph_nodes,
    in_order,
    is_long_reducer,
    nominal_volume,
    size_node,
    volume,
)
from ...graph.rewrite import replaced, substituted, with_axis_replaced
from ...schedule.nest_stats import NestStats
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList
from ...schedule.tiling import LONGEST_CHAINS, addends_of, first_cut, longest_chain
from ...sizes.symbolic import nominal, remainder_of


def split_ordered_sums(steps: StepList, stats: NestStats) -> bool:
    nest, tuning = stats.nest, steps.tuning
    for node in () if steps.gate else filter(is_plain_ordered_sum, stats.binders):
        total, terms, each = node, volume(node.axes), len(addends_of(node.term))
        is_long = nominal(terms) >= tuning.long_ordered_sum and each * terms > longest_chain(node.dtype)
        if is_long and nominal_volume(node.free) < tuning.enough_ordered_sums:
            total = with_pieces_stored(steps, f"{nest.name}_pieces", node, LONGEST_CHAINS[node.dtype], each)
        if total is node and is_repeated_by_threads(steps, stats, node):
            total = steps.materialise(f"{nest.name}_ordered", [node])[node]
        if total is not node:
            steps.add(replaced(nest, {node: total}))
            return True
    return False


def is_plain_ordered_sum(node: Node) -> bool:
    if node.op != "sum" or not node.detail.ordered or node.volatile:
        return False
    return all(axis.exact for axis in (*node.free, *node.axes)) and not any(
        map(is_long_reducer, graph_nodes(node.args))
    )


def is_repeated_by_threads(steps: StepList, stats: NestStats, node: Node) -> bool:
    """Whether it reads a row of its own beside a loop that threads will share, so that each would read that row."""
    if (
        not steps.target.threads_iterations
        or node not in stats.top
        or nominal_volume(node.axes) < steps.tuning.long_axis
    ):
        return False
    has_own_row = any(part.op == "load" and part.free == node.term.free for part in graph_nodes([node.term]))
    is_shared = any(
        nominal_volume(one.axes) > SMALL_EXTENT and all(map(stats.may_reorder, one.axes)) for one in stats.top
    )
    return has_own_row and is_shared and steps.is_worthwhile(steps.tuning.serial_weight * stats.terms_of(node))


def with_pieces_stored(steps: StepList, name: str, node: Node, limits: Sequence[int], chain: int = 1) -> Node:
    """Plans the sum level by level, and gives its last. A short last piece gets a nest, so that none needs a mask."""
    if not limits or not (cut := first_cut(node.axes, limits[0], chain)):
        return node
    place, length = cut
    leading, axis, inner = node.axes[:place], node.axes[place], rebind(node, node.axes[place:])
    piece, others = Axis(f"{axis.name} piece", ceil_div(axis.extent, length)), in_order(inner.free)
    array = ScratchArray(name, node, [*others, piece])
    if nominal(array.buffer.nbytes) > steps.budget and len(limits) == len(LONGEST_CHAINS[node.dtype]):
        return node
    whole, rest = axis.extent // length, remainder_of(axis.extent, length)
    each_whole = Axis(piece.name, whole)
    for number, terms in ((each_whole, length), (size_node(("whole pieces", piece), whole), rest)):
        member, fresh = Axis(axis.name, terms), {other: other.twin() for other in others}
        index = compute("add", compute("mul", number, length), member)
        store = array.store(with_axis_replaced(inner, axis, member, index, member.count), [*others, number])
        if terms:
            steps.add(Nest(name, (*fresh.values(), *number.free), substituted([store], fresh)))
    level = binder("sum", node.detail._replace(axes=(*leading, piece)), array.load(), ZERO, TRUE)
    return with_pieces_stored(steps, name, level, limits[1:])
