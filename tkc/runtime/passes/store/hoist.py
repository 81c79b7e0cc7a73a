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
from ...graph.nodes import (
    EFFECTS,
    SMALL_EXTENT,
    Axis,
    Nest,
    Node,
    graph_nodes,
    in_order,
    is_long_reducer,
    loaded_by,
    nominal_volume,
)
from ...graph.rewrite import replaced
from ...graph.triangular import diagonals_of, is_narrow, needed_where, support_of
from ...schedule.nest_stats import NestStats, operation_cost
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal
from ..sink_masks import filtered_factors, is_under_filter, with_factor_filtered, with_zeroed_reads_marked
from .panels import plan_in_panels


def scratch_budget(steps: StepList, stats: NestStats) -> int:
    """No scratch array outgrows both a panel and the arrays that the nest works on."""
    return max(steps.tuning.panel_bytes, 0, *(access.footprint for access in stats.accesses))


def panel_bytes(steps: StepList, row: int) -> int:
    """The size of a panel. On a CPU it stays in the cores' own caches, if it then still has rows to tile."""
    cached = steps.tuning.cached_panel_bytes * steps.target.processors
    return min(max(cached, steps.tuning.panel_rows * row), steps.budget)


def stored_bytes(node: Node) -> int:
    """At the nominal sizes."""
    return math.prod(nominal(axis.extent) for axis in node.free) * (4 if node.dtype == "float32" else 8)


def least_work(node: Node) -> float:
    """The work to compute `node` at all its points, with each of its parts computed once."""
    return sum(
        operation_cost(part) * nominal_volume(part.free.union(part.axes) if part.is_binder else part.free)
        for part in graph_nodes([node])
    )


def equally_varying_parts(value: Node) -> list[Node]:
    return [part for part in graph_nodes([value], lambda node: node.free == value.free) if part.free == value.free]


def staged_parts(steps: StepList, stats: NestStats) -> set[Node]:
    """The parts of narrow products' operands that a GPU block computes just once, on their way to shared memory."""
    found: set[Node] = set()
    for node in stats.binders if steps.tuning.widest_staged else ():
        factors = node.term.args if node.op == "sum" and node.term.op in ("mul", "mulz") else ()
        for factor, other in itertools.permutations(factors, 2):
            is_slim = (
                nominal_volume(other.free - factor.free) <= steps.tuning.widest_staged and factor.free - other.free
            )
            parts = equally_varying_parts(factor)
            cost = sum(
                math.inf if part.is_reducer else operation_cost(part, steps.target.operation_costs) for part in parts
            )
            if is_slim and cost <= steps.tuning.most_staged_cost and node.dtype == "float32":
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
                is_costly = least_work(node) >= steps.tuning.least_kept_cost * nominal_volume(node.free)
                if (
                    is_costly
                    and steps.is_worthwhile(least_work(node), steps.tuning.hoist_launches)
                    and node not in found
                ):
                    found.append(node)
    return found


def is_outside(nodes: Container[Node], node: Node) -> bool:
    return node not in nodes


def folds_when_unrolled(node: Node) -> bool:
    """Whether it is a constant, or a subscript such as `(d + 1) % 3` along a short axis."""
    parts = list(graph_nodes([node]))
    is_subscript = node.dtype == "int64" and nominal_volume(node.free) <= SMALL_EXTENT and not loaded_by([node])
    return (is_subscript or not node.free) and not any(part.is_reducer for part in parts)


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
        repeats = nominal_volume(axis for axis in loops if axis not in node.free)
        is_storable = not (is_fused or node.volatile or node.op in (*EFFECTS, "load") or node.dtype == "bool")
        if (
            repeats > SMALL_EXTENT
            and is_storable
            and not (node in staged and repeats <= steps.tuning.widest_staged)
            and not any(axis.is_ragged for axis in node.free)
        ):
            work, is_constant = least_work(node), folds_when_unrolled(node)
            is_costly = work >= steps.tuning.least_hoisted_cost * nominal_volume(node.free)
            pays = is_costly and steps.is_worthwhile(work * repeats, steps.tuning.hoist_launches)
            if pays and not is_constant and node not in found:
                found.append(node)
            continue
        inside = (*loops, *node.axes) if node.is_binder else loops
        for item in ((arg, inside, (node.op, arg.op) == ("add", "mul")) for arg in reversed(node.args) if arg.args):
            if item not in seen:
                pending.append(item)
            seen.add(item)
    return found


def hoist_repeated_values(steps: StepList, stats: NestStats) -> bool:
    """Plans the nest with some of its repeated values computed first, if it has any."""
    nest = stats.nest
    values = repeated_values(steps, stats) or met_in_two_passes(steps, stats)
    # A factor that takes a filter is stored whole, with its zeros. In a narrow band they would be most of the work.
    filtered = {
        total: factor
        for total, factor in filtered_factors(stats, values).items()
        if not is_narrow(diagonals_of(total.mask))
    }
    if untested := {node: factor for node, factor in filtered.items() if not is_under_filter(factor, node)}:
        steps.add(replaced(nest, {node: with_factor_filtered(node, factor) for node, factor in untested.items()}))
        return True
    large = [node for node in values if stored_bytes(node) > panel_bytes(steps, row_bytes(nest, node))]
    if plan_large_value_in_panels(steps, nest, values, large):
        return True
    storable = [node for node in values if stored_bytes(node) <= steps.budget]
    if not storable:
        return False
    chosen = min(storable, key=stored_bytes) if large else max(storable, key=stored_bytes)
    nodes, rows = first_to_store(nest, [node for node in storable if node.free == chosen.free])
    is_whole = rows or any(node in filtered.values() for node in nodes)
    needed = support_of(() if is_whole else needed_where(nest.effects, nodes))
    axes = storage_order(steps, nest, nodes[0], has_rows=bool(rows))
    loads = steps.materialise(f"{nest.name}_shared", nodes, axes, rows, padded=True, needed=needed)
    zeroed = {(loads[factor], total.mask) for total, factor in filtered.items() if factor in loads}
    steps.add(with_zeroed_reads_marked(replaced(nest, loads), zeroed))
    return True


def row_bytes(nest: Nest, value: Node) -> int:
    """The bytes that a stored value takes for one parallel iteration."""
    return stored_bytes(value) // nominal_volume(value.free.intersection(nest.outer))


def plan_large_value_in_panels(steps: StepList, nest: Nest, values: list[Node], large: list[Node]) -> bool:
    """Cuts the nest along an axis of a value that is too large to store, unless that would repeat a small one."""
    for node in large:
        row = row_bytes(nest, node)
        if not nest.is_repeatable or row > steps.budget:
            continue
        axis = next((axis for axis in nest.outer if axis in node.free and nominal(axis.extent) > 1), None)
        if axis and all(axis in other.free for other in values if other not in large):
            together = sum(stored_bytes(other) for other in values if other.free == node.free)
            most = panel_bytes(steps, row) * nominal(axis.extent) // max(stored_bytes(node), together // 2)
            plan_in_panels(steps, nest, axis, max(most, 1))
            return True
    return False


def first_to_store(nest: Nest, group: list[Node]) -> tuple[list[Node], list[Node]]:
    """Picks what to store next for values over the same axes, and the rows that the same nest should store too.

    A costly part that the rest of the nest needs as well comes first, and then a reducer with fewer axes.
    """
    free = group[0].free
    parts = [part for part in graph_nodes(arg for node in group for arg in node.args) if part.free <= free]
    rowwise = [part for part in parts if is_long_reducer(part) and part.free < free]
    elsewhere = set(graph_nodes([*nest.effects, *rowwise], lambda node: node not in group)) - set(group)
    common = [part for part in parts if part.free == free and part in elsewhere and part.dtype != "bool"]
    costly = [part for part in common if any(map(is_long_reducer, graph_nodes([part])))]
    outermost = [part for part in costly if not any(part in other.args for other in costly)]
    shared = list(filter(is_long_reducer, costly)) if rowwise or len(group) > 1 or len(outermost) > 1 else outermost
    if not shared and rowwise and all(part.free == rowwise[0].free for part in rowwise):
        return rowwise, group
    return shared or rowwise[:1] or group, []


def storage_order(steps: StepList, nest: Nest, value: Node, has_rows: bool) -> list[Axis]:
    """Orders the axes of a stored value, outermost first, so that computing it needs no transpose."""
    axes = [axis for axis in dict.fromkeys([*nest.outer, *in_order(value.free)]) if axis in value.free]
    if not has_rows and (source := stored_source(value)):
        axes.sort(key=lambda axis: -abs(source[axis] or 0))
    elif not has_rows and steps.target.transposes_slow_blas:
        axes.sort(key=contiguous_in_factors(value).__contains__)
    return axes


def stored_source(value: Node) -> Strides | None:
    """The strides of an array as large as the value that it reads. In the same layout it needs no transpose."""
    loads = (node for node in equally_varying_parts(value) if node.op == "load")
    return next((strides for node in loads if (strides := affine(node.offset).strides).keys() == value.free), None)


def contiguous_in_factors(value: Node) -> set[Axis]:
    """The axes along which a matrix product's factors are contiguous. With one last, cuBLAS is faster."""
    factors = value.term.args if value.op == "sum" and value.term.op == "mul" else ()
    if not all(factor.op == "load" for factor in factors):
        return set()
    return {axis for factor in factors for axis, stride in affine(factor.offset).strides.items() if stride == 1}


def hoist_inner_reducers(steps: StepList, stats: NestStats) -> bool:
    """Plan first a long reducer inside loops that are too short, or too ordered, to keep the device busy."""
    splittable = stats.splittable
    busy = nominal_volume(stats.nest.outer) * (nominal_volume(splittable[0].axes) if splittable else 1)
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
