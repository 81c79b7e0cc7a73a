"""Decides which sums of products go to BLAS or cuBLAS.

    y[i, j] = f(sum[k](a[i, k] * b[k, j]))  ->  c = gemm(a, b); y[i, j] = f(c[i, j])

Precondition: an unfiltered, unordered sum over a rectangle, of a product of two factors that read nothing that the nest
writes. A term of two products is taken apart only if it is separable. A complex product goes on trial, in a repeatable
nest.
"""

from __future__ import annotations

import math

from ...graph.arithmetic import compute, is_separable
from ...graph.build import reducer, set_flag_node
from ...graph.nodes import TRUE, Nest, Node, in_order, is_rectangular, volume
from ...graph.rewrite import replaced, substituted
from ...schedule.nest_stats import NestStats
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal
from ..store.hoist import stored_bytes
from ..store.panels import plan_in_panels
from .complex_gemm import as_complex_product
from .gemm import BLAS_LONGEST_SUM, Contraction, RealParts, as_contraction, plan_gemm


def is_blas_sized(steps: StepList, nest: Nest, product: Contraction) -> bool:
    sides = [volume(axes) for axes in (product.rows, product.columns, product.summed)]
    if not all(2 <= side < 2**31 for side in sides):
        return False
    sides = list(map(nominal, sides))
    terms = math.prod(sides) * nominal(volume(product.batch))
    fits = all(stored_bytes(factor) <= steps.budget for factor in (*product.left, *product.right))
    is_staged = product.left[0].dtype == "float32" and min(sides) <= steps.tuning.widest_staged
    is_large = min(sides) >= steps.tuning.blas_least_side and terms >= steps.tuning.blas_least_terms
    return steps.decide("blas", nest, fits and is_large and not is_staged)


def send_product_to_blas(steps: StepList, stats: NestStats) -> bool:
    """Plan the nest with one of its sums of products done first, if one is worth it."""
    nest, budget = stats.nest, steps.budget
    for node in stats.nodes:
        if node.op != "sum" or node.dtype not in BLAS_LONGEST_SUM or node.mask is not TRUE or steps.gate:
            continue
        if not is_rectangular(node) or node.volatile or not all(axis.exact for axis in node.free):
            continue
        term, axes = node.term, node.axes
        parts = term.args if is_separable(term) else (term,)  # the halves of a complex product
        products = [as_contraction(part, axes) for part in parts]
        if not all(product and is_blas_sized(steps, nest, product) for product in products):
            continue
        if stored_bytes(node) > budget:
            if volume(axes) >= steps.tuning.blas_paneled_sum and plan_in_wide_panels(steps, nest, node):
                return True
            continue
        if len(parts) == 1:
            assert products[0]
            plan_product_first(steps, nest, [node], products[0])
        elif nest.is_repeatable and (whole := with_other_half(stats, node)):
            plan_complex_product(steps, nest, *whole)
        else:
            steps.add(replaced(nest, {node: compute("add", *(reducer("sum", axes, part) for part in parts))}))
        return True
    return False


def with_other_half(stats: NestStats, half: Node) -> tuple[list[Node], Contraction] | None:
    if not any(access.is_load and access.node.buffer.is_complex for access in stats.accesses):
        return None
    return next(filter(None, (as_complex_product(half, other) for other in stats.binders)), None)


def plan_product_first(steps: StepList, nest: Nest, sums: list[Node], product: Contraction) -> RealParts:
    """`sums` are the product's real part, and its imaginary part if it has one. Gives what stands for them."""
    fastest = next((axis for axis in reversed(nest.outer) if axis in sums[0].free), None)
    plain = [e for e in nest.effects if e.op == "store" and (e.mask is TRUE or e.mask.op == "support")]
    stores = [store for node in sums for store in [e for e in plain if e.value is node][:1]]
    results, written = plan_gemm(steps, nest.name, product, stores if len(stores) == len(sums) else [], fastest)
    rest = nest._replace(effects=tuple(effect for effect in nest.effects if effect not in written))
    steps.add(replaced(rest, dict(zip(sums, results, strict=True))))
    return results


def plan_complex_product(steps: StepList, nest: Nest, sums: list[Node], product: Contraction) -> None:
    """BLAS may turn an infinite part into a NaN in both, so a NaN has the nest run again without it."""
    re, im = plan_product_first(steps, nest, sums, product)
    flag, fresh = steps.new_flag(f"{nest.name}_has_nan"), {axis: axis.twin() for axis in in_order(re.free)}
    check = set_flag_node(flag, compute("or", compute("ne", re, re), compute("ne", im, im)))
    steps.add(Nest(f"{nest.name}_check", tuple(fresh.values()), substituted([check], fresh)))
    with steps.only_if(flag):
        steps.add(nest._replace(name=f"{nest.name}_fallback"))


def plan_in_wide_panels(steps: StepList, nest: Nest, product: Node) -> bool:
    axis = max((axis for axis in nest.outer if axis in product.free), key=lambda axis: axis.extent, default=None)
    rows = steps.budget * nominal(axis.extent) // stored_bytes(product) if axis else 0
    if not axis or rows < steps.tuning.blas_paneled_sum or not nest.is_repeatable:
        return False
    plan_in_panels(steps, nest, axis, rows)
    return True
