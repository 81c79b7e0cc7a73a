"""Adds the terms of ragged rows straight to their destination, if the rows turn out to follow one another.

    y[p] += t[r, p] where p in ptr[r]:ptr[r + 1]  ->  the same, in parallel over r, unless ptr falls somewhere

Precondition: one update over a row and its ragged loop, which moves the offset forwards. A first launch tests that each
row ends before the next begins, so that no two terms meet. Otherwise the general scatter runs.
"""

from __future__ import annotations

from ..graph.affine import affine
from ..graph.arithmetic import compute, conjoin
from ..graph.build import load_node, rebind, set_flag_node
from ..graph.guards import unreported
from ..graph.nodes import ZERO, Axis, LoadInfo, Nest, Node, graph_nodes
from ..graph.rewrite import at_origin, substituted, transform
from ..schedule.nest_stats import NestStats
from ..schedule.steps import StepList
from ..sizes.symbolic import nominal


def plan_disjoint_rows(steps: StepList, stats: NestStats) -> bool:
    nest, update = stats.nest, stats.nest.effects[0]
    if len(nest.effects) > 1 or update.op != "update" or len(update.axes) != 2 or update.volatile:
        return False
    (row, entry), count, strides = update.axes, update.counts[1], affine(update.offset).strides
    if not (row.exact and entry.is_ragged and (strides.get(entry) or 0) > 0 and count.free == {row}):
        return False
    start = at_origin(update.offset, [entry, *nest.outer])
    is_plain = not any(node.is_binder for node in graph_nodes([start, count]))
    if not is_plain or None in (strides.get(axis, 0) for axis in nest.outer):
        return False
    if not steps.is_worthwhile(nominal(update.buffer.last), steps.tuning.disjoint_rows_launches):
        return False
    (stop,) = substituted([at_origin(update.offset, nest.outer)], {entry: compute("max", count, 0)})
    flag = steps.new_flag(f"{nest.name}_overlap")
    steps.add(Nest(flag.name, (row,), transform([set_flag_node(flag, overlaps_next(row, start, stop))], unreported)))
    are_apart = compute("eq", load_node(LoadInfo(flag), ZERO), 0)
    direct = rebind(update, [entry], [compute("select", are_apart, count, 0)], are_apart)
    steps.add(Nest(nest.name, (row, *nest.outer), (direct,)))
    with steps.only_if(flag):
        steps.target.plan_scatter(steps, steps.stats(nest._replace(name=f"{nest.name}_fallback")))
    return True


def overlaps_next(row: Axis, start: Node, stop: Node) -> Node:
    """A row whose end wraps around counts too."""
    has_next = compute("lt", compute("add", row, 1), row.count)
    (following,) = substituted([start], {row: compute("min", compute("add", row, 1), compute("sub", row.count, 1))})
    return compute("or", compute("lt", stop, start), conjoin(has_next, compute("lt", following, stop)))
