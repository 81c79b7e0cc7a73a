"""Lifts a gradient's factor into the range of `float16`, in which a mean's share of a probability would round to 0.

    sum[j](p[i, j] * w[j, d])  ->  sum[j](half(p[i, j] * s) * w[j, d]) / s

The scale `s` is a power of two of at least 1, from a bound on the factor. So it changes only what was subnormal.

Precondition: the bound follows from values that are much smaller arrays than the factor, and so cost little to read
once more. It takes the exponential of a difference to be at most 1. Where that is far from true the factor overflows,
and the nest's fallback runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial, reduce

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import reducer
from ...graph.differences import difference_in
from ...graph.nodes import Nest, Node, constant, graph_nodes, in_order, nominal_volume
from ...graph.rewrite import transform
from ...graph.terms import direct_factors, is_sum
from ...graph.triangular import needed_where
from ...schedule.steps import StepList
from .products import NOTHING, ONE, Product, as_read, is_derived

LIFTED_BOUND = constant(2.0**10, "float32")  # a 64th of the largest float16
LEAST_BOUND = constant(2.0**-50, "float32")
SMALL_SHARE = 1 / 8  # of the factor's entries
AT_MOST_ONE = ("tanh", "sigmoid", "sin", "cos", "erf")

Guards = tuple[Node, ...]


class Unbounded(Exception):
    pass


def bound_of(factor: Node, guards: Guards) -> tuple[Node, list[Node]]:
    """A bound on its finite magnitudes where the guards hold, and the maxima that this is made of."""
    most, maxima = SMALL_SHARE * nominal_volume(factor.free), []

    def is_small(node: Node) -> bool:
        is_plain = not node.risky and not any(part.is_reducer or part.op == "masked" for part in graph_nodes([node]))
        return is_plain and all(axis.exact for axis in node.free) and nominal_volume(node.free) <= most

    def largest(node: Node, guards: Guards) -> Node:
        size = compute("abs", node)
        if not node.free:
            return size
        own = [test for test in guards if test.free <= node.free and is_small(test)]
        counts = conjoin(*own, compute("lt", size, constant(math.inf, node.dtype)))
        maxima.append(reducer("max", in_order(node.free), compute("select", counts, size, NOTHING)))
        return maxima[-1]

    @cache
    def bound(node: Node, guards: Guards) -> Node:
        if node.dtype == "float32" and is_small(node):
            return largest(node, guards)
        if node.op in AT_MOST_ONE or (node.op == "exp" and difference_in(node.operand).op in ("sub", "neg")):
            return ONE
        if node.op in ("rounded", "abs"):
            return bound(node.operand, guards)
        if node.op in ("select", "masked"):
            inside = (*guards, *conditions_of(node.condition))
            return compute("max", bound(node.then, inside), bound(node.otherwise, guards))
        if node.op == "sum" and all(axis.exact for axis in node.axes):
            terms = constant(nominal_volume(node.axes), node.dtype)
            return compute("mul", bound(node.term, (*guards, *conditions_of(node.mask))), terms)
        if not (parts := node.args if is_sum(node) else direct_factors(node)):
            raise Unbounded
        return reduce(partial(compute, "add" if is_sum(node) else "mul"), (bound(part, guards) for part in parts))

    return bound(factor, guards), maxima


def scale_of(steps: StepList, nest: Nest, sums: Sequence[Node], factor: Node) -> Node:
    """Plans the scale for a factor of those sums of the nest. A stable sum must have the same bits in every nest."""
    if steps.half_dtype != "float16" or not any(map(is_derived, sums)) or any(one.detail.stable for one in sums):
        return ONE
    if as_read(factor, steps.half_dtype):
        return ONE
    try:
        bound, maxima = bound_of(factor, tuple(needed_where(nest.effects, sums)))
    except Unbounded:
        return ONE
    if bound is ONE:
        return ONE
    stored = {one: steps.materialise(f"{nest.name}_largest", [one])[one] for one in maxima}
    (bound,) = transform([bound], given=stored)
    lift = compute("div", LIFTED_BOUND, compute("binade", compute("max", bound, LEAST_BOUND)))
    scale = compute("select", compute("lt", bound, LIFTED_BOUND), lift, ONE)
    return steps.materialise(f"{nest.name}_scale", [scale])[scale]


def lifted(factor: Node, scale: Node) -> Node:
    """A mask stays outermost, where it need not be stored."""
    if factor.op == "select" and factor.otherwise is NOTHING:
        return compute("select", factor.condition, compute("mul", factor.then, scale), NOTHING)
    return compute("mul", factor, scale)


def lowered(total: Node, scale: Node) -> Node:
    return total if scale is ONE else compute("mul", total, compute("div", ONE, scale))


def with_factors_lifted(steps: StepList, nest: Nest, product: Product) -> Product:
    first, second = (scale_of(steps, nest, [product.node], factor) for factor in product.factors)
    scale = lowered(lowered(product.scale, first), second)
    return product._replace(left=lifted(product.left, first), right=lifted(product.right, second), scale=scale)
