"""Computes the pieces of a long ordered sum side by side, where there are too few such sums to keep the device busy.

    y = sum[k](t[k])  ->  part[p] = sum[k in piece p](t[k]); y = sum[p](part[p])

Precondition: the pieces are those that `with_short_chains` nests the sum into anyway, so no bit changes. The sum runs
over a rectangle, and reads nothing that the nest writes.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.arithmetic import compute
from ...graph.build import binder, rebind
from ...graph.nodes import TRUE, ZERO, Axis, Nest, Node, graph_nodes, in_order, is_long_reducer, size_node, volume
from ...graph.rewrite import replaced, substituted, with_axis_replaced
from ...schedule.nest_stats import NestStats
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList
from ...schedule.tiling import LONGEST_CHAINS, addends_of, first_cut, longest_chain


def split_ordered_sums(steps: StepList, stats: NestStats) -> bool:
    for node in stats.binders:
        if node.op != "sum" or not node.detail.ordered or node.volatile or steps.gate:
            continue
        if not all(axis.exact for axis in (*node.free, *node.axes)) or any(
            map(is_long_reducer, graph_nodes(node.args))
        ):
            continue
        terms, each = volume(node.axes), len(addends_of(node.term))
        if volume(node.free) >= steps.tuning.enough_ordered_sums or terms < steps.tuning.long_ordered_sum:
            continue
        if each * terms > longest_chain(node.dtype):
            total = with_pieces_stored(steps, f"{stats.nest.name}_pieces", node, LONGEST_CHAINS[node.dtype], each)
            if total is not node:
                steps.add(replaced(stats.nest, {node: total}))
                return True
    return False


def with_pieces_stored(steps: StepList, name: str, node: Node, limits: Sequence[int], chain: int = 1) -> Node:
    """Plans the sum level by level, and gives its last. A short last piece gets a nest, so that none needs a mask."""
    if not limits or not (cut := first_cut(node.axes, limits[0], chain)):
        return node
    place, length = cut
    leading, axis, inner = node.axes[:place], node.axes[place], rebind(node, node.axes[place:])
    piece, others = Axis(f"{axis.name} piece", ceil_div(axis.extent, length)), in_order(inner.free)
    array = ScratchArray(name, node, [*others, piece])
    if array.buffer.nbytes > steps.budget and len(limits) == len(LONGEST_CHAINS[node.dtype]):
        return node
    whole, rest = divmod(axis.extent, length)
    each_whole = Axis(piece.name, whole)
    for number, terms in ((each_whole, length), (size_node(("whole pieces", piece), whole), rest)):
        member, fresh = Axis(axis.name, terms), {other: other.twin() for other in others}
        index = compute("add", compute("mul", number, length), member)
        store = array.store(with_axis_replaced(inner, axis, member, index, member.count), [*others, number])
        if terms:
            steps.add(Nest(name, (*fresh.values(), *number.free), substituted([store], fresh)))
    level = binder("sum", node.detail._replace(axes=(*leading, piece)), array.load(), ZERO, TRUE)
    return with_pieces_stored(steps, name, level, limits[1:])
