"""Lifts a factor into the range of `float16`, in which a mean's share of a probability would round to 0.

    sum[j](p[i, j] * w[j, d])  ->  sum[j](half(p[i, j] * s) * w[j, d]) / s

The scale `s` is a power of two of at least 1. So it changes only what was subnormal. A gradient's factor gets it from
a bound. Any other, and one without a bound, gets the scale that undoes its vectors: in `x[i, j] * c[j] * w[j, d]` the
formula may never form the product that `c` joins here.

Precondition: the scale follows from values that are much smaller arrays than the factor, and so cost little to read
once more. A bound takes the exponential of a difference to be at most 1, and what a vector multiplies to be in range.
Where that is far from true the factor overflows, and the nest's fallback runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial, reduce

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import reducer
from ...graph.differences import difference_in
from ...graph.guards import unreported
from ...graph.nodes import Nest, Node, constant, graph_nodes, in_order, nominal_volume
from ...graph.rewrite import transform
from ...graph.terms import direct_factors, factors_of, is_sum, product_of
from ...graph.triangular import needed_where
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal
from .chains import reducers_in
from .products import NOTHING, ONE, Product, as_read, is_derived

LIFTED_BOUND = constant(2.0**10, "float32")  # a 64th of the largest float16
REST_BOUND = constant(2.0**11, "float32")  # with which the vectors are lifted to just under 1
LEAST_BOUND = constant(2.0**-50, "float32")
SMALL_SHARE = 1 / 8  # of the factor's entries
AT_MOST_ONE = ("tanh", "sigmoid", "sin", "cos", "erf")

Guards = tuple[Node, ...]


class Unbounded(Exception):
    pass


def is_plain(node: Node) -> bool:
    has_loops = any(part.is_reducer or part.op == "masked" for part in graph_nodes([node]))
    return not has_loops and not node.volatile and all(axis.exact for axis in node.free)


class Bounds:
    """Bounds the finite magnitudes of a factor's parts, where the guards hold."""

    def __init__(self, factor: Node) -> None:
        self.most = SMALL_SHARE * nominal_volume(factor.free)
        self.of = cache(self.bound)

    def is_small(self, node: Node) -> bool:
        return is_plain(node) and not node.risky and nominal_volume(node.free) <= self.most

    def is_vector(self, node: Node) -> bool:
        """Whether it comes from a small array of reals, which data may pick from. A divisor needs no scale."""
        reads = [part for part in graph_nodes([node]) if part.op == "load"]
        if node.op == "div" or not is_plain(node) or not any("float" in read.dtype for read in reads):
            return False
        picked = as_read(node, "float16") if len(reads) > 1 else None
        return min(nominal_volume(node.free), nominal(picked.buffer.last) if picked else math.inf) <= self.most

    def largest(self, node: Node, guards: Guards) -> Node:
        size = compute("abs", node)
        if not node.free:
            return size
        own = [test for test in guards if test.free <= node.free and self.is_small(test)]
        counts = conjoin(*own, compute("lt", size, constant(math.inf, node.dtype)))
        return reducer("max", in_order(node.free), compute("select", counts, size, NOTHING))

    def bound(self, node: Node, guards: Guards) -> Node:
        if node.dtype == "float32" and self.is_small(node):
            return self.largest(node, guards)
        if node.op in AT_MOST_ONE or (node.op == "exp" and difference_in(node.operand).op in ("sub", "neg")):
            return ONE
        if node.op in ("rounded", "abs"):
            return self.of(node.operand, guards)
        if node.op in ("select", "masked"):
            inside = (*guards, *conditions_of(node.condition))
            return compute("max", self.of(node.then, inside), self.of(node.otherwise, guards))
        if node.op == "sum" and all(axis.exact for axis in node.axes):
            terms = constant(nominal_volume(node.axes), node.dtype)
            return compute("mul", self.of(node.term, (*guards, *conditions_of(node.mask))), terms)
        if not (parts := node.args if is_sum(node) else direct_factors(node)):
            raise Unbounded
        return reduce(partial(compute, "add" if is_sum(node) else "mul"), (self.of(part, guards) for part in parts))


def maxima_of_vectors(factor: Node, guards: Guards = ()) -> list[Node]:
    """Of the small arrays that multiply the rest of it."""
    while factor.op in ("select", "masked") and factor.otherwise is NOTHING:
        factor, guards = factor.then, (*guards, *conditions_of(factor.condition))
    bounds, parts = Bounds(factor), transform(factors_of(factor), unreported)
    return [bounds.largest(part, guards) for part in parts if len(parts) > 1 and bounds.is_vector(part)]


def bound_of(factor: Node, guards: Guards, is_gradient: bool) -> Node:
    """`ONE` if the factor needs no scale, or none can be found."""
    if is_gradient:
        with suppress(Unbounded):
            return Bounds(factor).of(factor, guards)
    maxima = maxima_of_vectors(factor, guards)
    return product_of([REST_BOUND, *maxima]) if maxima else ONE


def scale_of(steps: StepList, nest: Nest, sums: Sequence[Node], factor: Node) -> Node:
    """Plans the scale for a factor of those sums of the nest. A stable sum must have the same bits in every nest."""
    if steps.half_dtype != "float16" or any(one.detail.stable for one in sums) or as_read(factor, steps.half_dtype):
        return ONE
    if (bound := bound_of(factor, tuple(needed_where(nest.effects, sums)), any(map(is_derived, sums)))) is ONE:
        return ONE
    stored = {one: steps.materialise(f"{nest.name}_largest", [one])[one] for one in reducers_in([bound])}
    (bound,) = transform([bound], given=stored)
    lift = compute("div", LIFTED_BOUND, compute("binade", compute("max", bound, LEAST_BOUND)))
    scale = compute("select", compute("lt", bound, LIFTED_BOUND), lift, ONE)
    return steps.materialise(f"{nest.name}_scale", [scale])[scale]


def lifted(factor: Node, scale: Node) -> Node:
    """It is `rounded`, so that the scale cannot leave again. A mask stays outermost, where it need not be stored."""
    if scale is ONE:
        return factor
    if factor.op == "select" and factor.otherwise is NOTHING:
        return compute("select", factor.condition, lifted(factor.then, scale), NOTHING)
    return compute("rounded", compute("mul", factor, scale))


def lowered(total: Node, *scales: Node) -> Node:
    return product_of([total, *(compute("div", ONE, scale) for scale in scales if scale is not ONE)])


def with_factors_lifted(steps: StepList, nest: Nest, product: Product) -> Product:
    first, second = (scale_of(steps, nest, [product.node], factor) for factor in product.factors)
    scale = lowered(product.scale, first, second)
    return product._replace(left=lifted(product.left, first), right=lifted(product.right, second), scale=scale)
