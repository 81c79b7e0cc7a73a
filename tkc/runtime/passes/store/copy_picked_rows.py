"""Copies a transposed array whose rows are picked by data, so that each row is then read in one piece.

    x[at[e], d] in a transposed x  ->  rows[n, d] = x[n, d]; rows[at[e], d]

Precondition: the row has one axis, whose stride is longer than the way from the first row to the last, and on which the
mask does not depend. The nest does not write the array.
"""

from __future__ import annotations

from ...graph.affine import affine
from ...graph.arithmetic import compute, conjoin
from ...graph.build import load_node
from ...graph.nodes import ZERO, Axis, Nest, Node, graph_nodes, nominal_volume, size_node
from ...graph.rewrite import replaced, substituted
from ...loops.instructions import LONGEST_LANE_STRIDE
from ...schedule.nest_stats import NestStats
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal


def with_picked_rows_contiguous(steps: StepList, stats: NestStats) -> Nest:
    if not any(access.is_load and None in access.strides.values() for access in stats.accesses):
        return stats.nest
    loads: dict[Node, Node] = {}
    for access in (access for access in stats.accesses if access.is_load and not access.node.volatile):
        reads = nominal_volume(access.loops)
        is_worth_it = reads * access.itemsize >= nominal(access.node.buffer.nbytes) and steps.is_worthwhile(
            reads, steps.tuning.picked_rows_launches
        )
        if is_worth_it and (row := far_row(access.node)):
            loads[access.node] = from_copy(steps, stats.nest.name, access.node, *row)
    return replaced(stats.nest, loads)


def far_row(load: Node) -> tuple[Axis, int] | None:
    """The one axis of a picked row and its stride, if that is longer than the way from the first row to the last."""
    offset, mask, buffer = load.offset, load.mask, load.buffer
    linear = [(axis, stride) for axis, stride in affine(offset).strides.items() if stride]
    if len(linear) != 1 or not any(node.op == "load" for node in graph_nodes([offset])):
        return None
    axis, stride = linear[0]
    is_whole = axis.exact and axis.extent > 1 and axis not in mask.free
    is_far = stride > LONGEST_LANE_STRIDE and 0 <= buffer.last - buffer.first - stride * (axis.extent - 1) < stride
    return linear[0] if is_whole and is_far else None


def from_copy(steps: StepList, name: str, load: Node, axis: Axis, stride: int) -> Node:
    offset, mask, buffer = load.offset, load.mask, load.buffer
    first, pitch = size_node((buffer, "first"), buffer.first), size_node((buffer, "stride"), stride)
    row, column = Axis("row", buffer.last - buffer.first - stride * (axis.extent - 1) + 1), axis.twin()
    element = load_node(load.detail, compute("add", compute("add", first, row), compute("mul", column, pitch)))
    copy = steps.materialise(f"{name}_rows", [element], [row, column])[element]
    picked = compute("sub", substituted([offset], {axis: ZERO})[0], first)
    inside = conjoin(mask, compute("ge", picked, 0), compute("lt", picked, row.count))
    return load_node(copy.detail, substituted([copy.offset], {row: picked, column: axis})[0], inside)
