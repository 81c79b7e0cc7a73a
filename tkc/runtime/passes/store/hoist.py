"""Computes apart what a nest would compute again and again: whole if it is small, else in panels.

    y[i, e] = sum[j](exp(s[i, j]) * v[j, e])  ->  p[i, j] = exp(s[i, j]); y[i, e] = sum[j](p[i, j] * v[j, e])

Precondition: the value reads nothing that the nest writes, and has no ragged axis; panels need a repeatable nest. It is
left out only where every use of it is under a linear condition that fails. It is stored in the dtype that it is
computed in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container
from functools import partial

from ...graph.affine import Strides, affine
from ...graph.nodes import EFFECTS, SMALL_EXTENT, Axis, Node, graph_nodes, in_order, is_long_reducer, volume
from ...graph.rewrite import replaced
from ...graph.triangular import needed_where, support_of
from ...schedule.nest_stats import NestStats, operation_cost
from ...schedule.steps import StepList
from ..sink_masks import filtered_factors, is_under_filter, with_factor_filtered, with_zeroed_reads_marked
from .panels import plan_in_panels


def scratch_budget(steps: StepList, stats: NestStats) -> int:
    """No scratch array outgrows both a panel and the arrays that the nest works on."""
    return max(steps.tuning.panel_bytes, 0, *(access.footprint for access in stats.accesses))


def panel_bytes(steps: StepList, row: int) -> int:
    """On a CPU, small enough to stay in the cores' own caches, if it then still has rows to tile."""
    cached = steps.tuning.cached_panel_bytes * steps.target.processors
    return min(max(cached, steps.tuning.panel_rows * row), steps.budget)


def stored_bytes(node: Node) -> int:
    return math.prod(axis.extent for axis in node.free) * (4 if node.dtype == "float32" else 8)


def least_work(node: Node) -> float:
    """To compute `node` everywhere, each of its parts once."""
    return sum(
        operation_cost(part) * volume(part.free.union(part.axes) if part.is_binder else part.free)
        for part in graph_nodes([node])
    )


def equally_varying_parts(value: Node) -> list[Node]:
    return [part for part in graph_nodes([value], lambda node: node.free == value.free) if part.free == value.free]


def staged_parts(steps: StepList, stats: NestStats) -> set[Node]:
    """Of the operands of narrow products, which a GPU block computes just once, on their way to shared memory."""
    found: set[Node] = set()
    for node in stats.binders if steps.tuning.widest_staged else ():
        factors = node.term.args if node.op == "sum" and node.term.op in ("mul", "mulz") else ()
        for factor, other in itertools.permutations(factors, 2):
            is_narrow = volume(other.free - factor.free) <= steps.tuning.widest_staged and factor.free - other.free
            parts = equally_varying_parts(factor)
            cost = sum(
                math.inf if part.is_reducer else operation_cost(part, steps.target.operation_costs) for part in parts
            )
            if is_narrow and cost <= steps.tuning.most_staged_cost and node.dtype == "float32":
                found.update(parts)
    return found


def met_in_two_passes(steps: StepList, stats: NestStats) -> list[Node]:
    """Long sums in the terms of a reducer that needs another's result over the same ones, as a logsumexp does."""
    found: list[Node] = []
    for second in (node for node in stats.top if is_long_reducer(node) and not node.volatile):
        axes = second.axes
        firsts = [node for node in graph_nodes([second.term]) if node.is_reducer and node.axes == axes]
        again = set(graph_nodes([second.term], partial(is_outside, firsts)))
        for node in filter(is_long_reducer, graph_nodes(first.term for first in firsts)):
            if node in again and node.free == second.free.union(axes) and all(axis.exact for axis in node.free):
                is_costly = least_work(node) >= steps.tuning.least_kept_cost * volume(node.free)
                found += [node] * (is_costly and steps.is_worthwhile(least_work(node), 8) and node not in found)
    return found


def is_outside(nodes: Container[Node], node: Node) -> bool:
    return node not in nodes


def repeated_values(steps: StepList, stats: NestStats) -> list[Node]:
    """The largest costly expressions inside loops that they do not depend on, and that no tile can span."""
    found: list[Node] = []
    pending = [(effect, stats.nest.outer, False) for effect in reversed(stats.nest.effects)]
    seen, staged = set(pending), staged_parts(steps, stats)
    while pending:
        node, around, is_fused = pending.pop()
        # A value is computed outside the loops that follow its last axis.
        depth = max((place + 1 for place, axis in enumerate(around) if axis in node.free), default=0)
        loops = around if node.op in EFFECTS else around[: max(depth, len(stats.nest.outer))]
        repeats = volume(axis for axis in loops if axis not in node.free)
        is_storable = not (is_fused or node.volatile or node.op in (*EFFECTS, "load") or node.dtype == "bool")
        if (
            repeats > SMALL_EXTENT
            and is_storable
            and not (node in staged and repeats <= steps.tuning.widest_staged)
            and not any(axis.is_ragged for axis in node.free)
        ):
            work, is_constant = least_work(node), not node.free and not any(n.is_reducer for n in graph_nodes([node]))
            if work >= steps.tuning.least_hoisted_cost * volume(node.free) and steps.is_worthwhile(work * repeats, 8):
                found += [node] * (not is_constant and node not in found)
            continue
        inside = (*loops, *node.axes) if node.is_binder else loops
        for item in ((arg, inside, (node.op, arg.op) == ("add", "mul")) for arg in reversed(node.args) if arg.args):
            pending += [item] * (item not in seen)
            seen.add(item)
    return found


def hoist_repeated_values(steps: StepList, stats: NestStats) -> bool:
    """Plan the nest with some of those values computed first, if there are any."""
    nest, budget = stats.nest, steps.budget
    values = repeated_values(steps, stats) or met_in_two_passes(steps, stats)
    filtered = filtered_factors(stats, values)
    if untested := {node: factor for node, factor in filtered.items() if not is_under_filter(factor, node)}:
        steps.add(replaced(nest, {node: with_factor_filtered(node, factor) for node, factor in untested.items()}))
        return True
    row_bytes = {node: stored_bytes(node) // volume(node.free.intersection(nest.outer)) for node in values}
    large = [node for node in values if stored_bytes(node) > panel_bytes(steps, row_bytes[node])]
    for node in (node for node in large if nest.is_repeatable and row_bytes[node] <= budget):
        axis = next((axis for axis in nest.outer if axis in node.free and axis.extent > 1), None)
        if axis and all(axis in other.free for other in values if other not in large):
            together = sum(stored_bytes(other) for other in values if other.free == node.free)
            most = panel_bytes(steps, row_bytes[node]) * axis.extent // max(stored_bytes(node), together // 2)
            plan_in_panels(steps, nest, axis, max(most, 1))
            return True
    small = [node for node in values if stored_bytes(node) <= budget]
    if not small:
        return False
    chosen = (min if large else max)(small, key=stored_bytes)
    group = [node for node in small if node.free == chosen.free]
    parts = [part for part in graph_nodes(arg for node in group for arg in node.args) if part.free <= chosen.free]
    rowwise = [part for part in parts if is_long_reducer(part) and part.free < chosen.free]
    # What the rest of the nest needs too comes first, if it is costly.
    elsewhere = set(graph_nodes([*nest.effects, *rowwise], lambda node: node not in group)) - set(group)
    common = [part for part in parts if part.free == chosen.free and part in elsewhere and part.dtype != "bool"]
    shared = [part for part in common if any(map(is_long_reducer, graph_nodes([part])))]
    reducers = [part for part in shared if is_long_reducer(part)]
    outermost = [part for part in shared if not any(part in other.args for other in shared)]
    shared = reducers if rowwise or len(group) > 1 or len(outermost) > 1 else outermost
    nodes, rows = shared or rowwise[:1] or group, []
    if not shared and rowwise and all(part.free == rowwise[0].free for part in rowwise):
        nodes, rows = rowwise, group
    axes = [axis for axis in dict.fromkeys([*nest.outer, *in_order(nodes[0].free)]) if axis in nodes[0].free]
    if not rows and (source := stored_source(nodes[0])):
        axes.sort(key=lambda axis: -abs(source[axis] or 0))
    elif not rows and steps.target.transposes_slow_blas:
        axes.sort(key=contiguous_in_factors(nodes[0]).__contains__)
    is_whole = rows or any(node in filtered.values() for node in nodes)
    needed = support_of(() if is_whole else needed_where(nest.effects, nodes))
    loads = steps.materialise(f"{nest.name}_shared", nodes, axes, rows, padded=True, needed=needed)
    zeroed = {(loads[factor], total.mask) for total, factor in filtered.items() if factor in loads}
    steps.add(with_zeroed_reads_marked(replaced(nest, loads), zeroed))
    return True


def stored_source(value: Node) -> Strides | None:
    """The strides of an array as large as the value that it reads. In the same layout it needs no transpose."""
    loads = (node for node in equally_varying_parts(value) if node.op == "load")
    return next((strides for node in loads if (strides := affine(node.offset).strides).keys() == value.free), None)


def contiguous_in_factors(value: Node) -> set[Axis]:
    """Of a matrix product's axes. With such an axis last, cuBLAS needs no transpose, which would cost it a fifth."""
    factors = value.term.args if value.op == "sum" and value.term.op == "mul" else ()
    if not all(factor.op == "load" for factor in factors):
        return set()
    return {axis for factor in factors for axis, stride in affine(factor.offset).strides.items() if stride == 1}


def hoist_inner_reducers(steps: StepList, stats: NestStats) -> bool:
    """Plan first a long reducer inside loops that are too short, or too ordered, to keep the device busy."""
    splittable = stats.splittable
    busy = volume(stats.nest.outer) * (volume(splittable[0].axes) if splittable else 1)
    if busy >= steps.tuning.busy_iterations:
        return False
    buried = [
        node
        for node in stats.binders
        if is_long_reducer(node) and node not in stats.top and not node.volatile
        if all(axis.exact for axis in node.free) and stored_bytes(node) <= steps.budget
    ]
    work = {node: stats.terms_of(node) for node in buried}
    heaviest = max(work, key=work.__getitem__, default=None)
    if not heaviest or not steps.is_worthwhile(work[heaviest] * steps.tuning.inner_reducer_weight / busy):
        return False
    group = [node for node in buried if node.free == heaviest.free]
    steps.add(replaced(stats.nest, steps.materialise(f"{stats.nest.name}_inner", group)))
    return True
