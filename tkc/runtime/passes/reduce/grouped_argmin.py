"""Finds a winner at nearly the cost of a minimum: first the group of terms that holds it, then its place there.

    argmin[j](t[j])  ->  g = argmin[g](min[m](t[8 * g + m])); 8 * g + argmin[m](t[8 * g + m])

Precondition: one axis of fixed extent, no filter, and terms that read nothing that the nest writes. Both searches take
the first of equals and the first NaN, and a term has the same bits in both.
"""

from __future__ import annotations

from ...graph.arithmetic import compute
from ...graph.build import reducer
from ...graph.nodes import TRUE, Axis, Nest, Node
from ...graph.rewrite import replaced, substituted
from ...schedule.nest_stats import NestStats
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from ...schedule.tiling import winning_value


def with_winners_found_in_groups(steps: StepList, stats: NestStats) -> Nest:
    size, fewest = steps.tuning.argmin_group, steps.tuning.least_grouped_terms
    streamed = {axis for access in stats.accesses if access.is_load and access.is_streamed for axis in access.strides}
    grouped: dict[Node, Node] = {}
    for node in stats.top:
        if not node.is_arg_reducer or node.mask is not TRUE or node.volatile or len(node.axes) > 1:
            continue
        (axis,), (term, position) = node.axes, (node.term, node.position)
        if not axis.exact or axis.extent < fewest or not steps.decide("group_argmin", stats.nest, axis not in streamed):
            continue
        group, member = Axis(f"{axis.name} group", ceil_div(axis.extent, size)), Axis(axis.name, size)

        def first_of(number: Node, axis: Axis = axis) -> Node:
            """The last group overlaps the one before, which wins any tie with it."""
            start = compute("mul", number, size)
            return compute("min", start, compute("sub", axis.count, size)) if axis.extent % size else start

        (each,) = substituted([term], {axis: compute("add", first_of(group), member)})
        winner = reducer(node.op, [group], reducer(node.op.removeprefix("arg"), [member], each), position=group)
        again = member.twin()
        rival, place = substituted([term, position], {axis: compute("add", first_of(winner), again)})
        grouped |= {node: reducer(node.op, [again], rival, position=place), winning_value(node): winning_value(winner)}
    return replaced(stats.nest, grouped) if grouped else stats.nest
