"""Takes the last factor of a term out of its sum, on trial, where that saves a loop or leaves a matrix product.

    sum[k](a[i, k] * b[k, j] / s)  ->  sum[k](a[i, k] * b[k, j]) / s
    sum[i, j](u[i] * v[j])         ->  sum[i](u[i]) * sum[j](v[j])

Precondition: the result is finite. What stays inside is computed as written, so it underflows no sooner; but its sum
may overflow, and the factor may be infinite. A result that is not finite raises a flag, and the nest runs again as
written. So the nest must only store, and read nothing that it writes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..graph.arithmetic import compute
from ..graph.build import reducer, set_flag_node
from ..graph.nodes import (
    TRUE,
    Axis,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_product,
    is_rectangular,
    nominal_volume,
)
from ..graph.rewrite import transform
from ..schedule.nest_stats import NestStats
from ..schedule.steps import StepList
from .factor_sums import factored, is_outer_product


def plan_with_scales_outside(steps: StepList, stats: NestStats) -> bool:
    nest = stats.nest
    if steps.gate or not nest.is_repeatable or steps.overwrites_input(nest):
        return False
    chosen = [
        (node, quick)
        for node in stats.binders
        if node.op == "sum" and node.dtype != "int64" and node.mask is TRUE and is_rectangular(node)
        if all(axis.exact for axis in node.free)
        and steps.is_worthwhile(stats.terms_of(node), steps.tuning.speculate_scales_launches)
        if (quick := quicker_sum(node, nest.outer, steps.tuning.least_term_saving))
    ]
    if not chosen:
        return False
    flag, checks = steps.new_flag(f"{nest.name}_out_of_range"), []
    for node, quick in chosen:
        is_finite = compute("lt", compute("abs", quick), constant(math.inf, quick.dtype))
        checks.append(set_flag_node(flag, compute("not", is_finite), in_order(node.free.difference(nest.outer))))
    steps.add(nest._replace(effects=transform([*nest.effects, *checks], given=dict(chosen))))
    with steps.only_if(flag):
        steps.add(nest._replace(name=f"{nest.name}_as_written"))
    return True


def quicker_sum(node: Node, outer: Sequence[Axis], least_saving: int) -> Node | None:
    """The sum with its scales outside, if that spares enough terms or leaves a plain matrix product."""
    quick, old = with_scales_outside(node.term, node.axes), set(graph_nodes([node]))
    sums = [part for part in graph_nodes([quick]) if part.op == "sum" and part not in old]
    if not sums:
        return None
    is_parallel = node.free <= set(outer)  # otherwise the check has loops of its own, and computes the sum again
    terms = sum(nominal_volume(part.free.union(part.axes)) for part in sums) * (1 if is_parallel else 2)
    if least_saving * terms <= nominal_volume(node.free.union(node.axes)):
        return quick
    is_matrix_product = len(sums) == 1 and is_matrix_term(sums[0].term) and not is_matrix_term(node.term)
    return quick if is_parallel and is_matrix_product else None


def is_matrix_term(term: Node) -> bool:
    return is_product(term) and is_outer_product(term.args)


def with_scales_outside(term: Node, axes: Sequence[Axis]) -> Node:
    """The sum of `term`. Each factor of its last product leaves the loops that it does not vary with."""
    product = term.operand if term.op == "rounded" else term
    for scale, rest in (product.args, product.args[::-1]) if is_product(product) else ():
        if inner := [axis for axis in axes if axis not in scale.free]:
            scaled = compute(product.op, scale, with_scales_outside(rest, inner))
            return with_scales_outside(scaled, [axis for axis in axes if axis not in inner])
    total = reducer("sum", axes, term)
    return factored(total) if axes else total
