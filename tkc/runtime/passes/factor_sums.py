"""Takes factors out of sums, and sums a product of several arrays in the cheapest order for the call's sizes.

    sum[k, l](a[i, k] * b[k, l] * c[l, j])  ->  sum[k](a[i, k] * sum[l](b[k, l] * c[l, j]))
    sum[j, k](-2 * x[j] * w[j])             ->  -2 * K * sum[j](x[j] * w[j])

Precondition: the sum is unordered. A product is reordered only if it is of integers or of three or more different
arrays. Out of any other sum go only its sign, a constant from 1 to 4 and the lengths of unused axes, none of which can
have kept a term in range. A term that is a sum or a difference is never taken apart. A quotient by a root is traced as
a product, but must keep its range: it stays whole unless many terms share the root, and two such reciprocals meet last.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations

from ..graph.arithmetic import compute, convert
from ..graph.build import binder, rebind, reducer
from ..graph.nodes import (
    SMALL_EXTENT,
    TRUE,
    ZERO,
    Axis,
    Nest,
    Node,
    constant,
    differ_only_in_term,
    graph_nodes,
    is_product,
    is_rectangular,
    nominal_volume,
)
from ..graph.rewrite import transform
from .reciprocals import with_reciprocals

MOST_FACTORS = 12  # beyond which a product is left as written
LARGEST_GAIN = 4  # of a constant that leaves a sum
MOST_SEARCHED = 10  # axes, whose best order is searched for in full


def varying_in(nodes: Iterable[Node]) -> frozenset[Axis]:
    return frozenset().union(*(node.free for node in nodes))


def is_outer_product(factors: Sequence[Node]) -> bool:
    """Two factors of which each has an axis of its own, as those of a matrix product do."""
    return len(factors) == 2 and not (factors[0].free <= factors[1].free or factors[1].free <= factors[0].free)


def is_reciprocal_root(node: Node) -> bool:
    """Or a power of one, of an array."""
    if node.op == "div":
        return bool(node.free) and node.left.op == "const" and node.right.op == "sqrt"
    leaves = [part for part in graph_nodes([node], lambda part: part.op == "mul") if part.op != "mul"]
    return bool(node.free) and len(leaves) == 1 and leaves[0].op == "rsqrt"


def is_own_quotient(node: Node) -> bool:
    """Whether it divides by a root that only a few terms share."""
    roots = filter(is_reciprocal_root, node.args if is_product(node) else ())
    return any(nominal_volume(node.free - root.free) <= SMALL_EXTENT for root in roots)


def without_gain(term: Node, axes: Sequence[Axis], room: int = MOST_FACTORS) -> tuple[Node, float]:
    """A product without its signs and its constants from 1 to `LARGEST_GAIN`, and the product of those.

    No value grows by this, and none shrinks by more than a subnormal number can take.
    """
    if not room or term.free.isdisjoint(axes):
        return term, 1
    if term.op == "neg":
        rest, gain = without_gain(term.operand, axes, room - 1)
        return rest, -gain
    if not is_product(term):
        return term, 1
    parts = [
        (constant(1, term.dtype), arg.literal)
        if arg.op == "const" and 1 <= abs(arg.literal) <= LARGEST_GAIN
        else without_gain(arg, axes, room - 1)
        for arg in term.args
    ]
    gain = parts[0][1] * parts[1][1]
    return (compute(term.op, parts[0][0], parts[1][0]), gain) if abs(gain) <= LARGEST_GAIN else (term, 1)


class Product:
    """A term as a list of factors. A single array keeps the scalar or the divisor that is written with it.

    `scales` are the others, each with its operation: they keep the terms in range, so they stay inside the sum.
    """

    def __init__(self, term: Node, axes: Sequence[Axis]) -> None:
        self.factors: list[Node] = []
        self.scales: list[tuple[str, Node]] = []
        self.op, self.dtype = "mul", term.dtype
        stack = [term]
        while stack:
            node = stack.pop()
            arrays = [arg for arg in node.args if arg.free]
            is_whole = is_reciprocal_root(node) or (self.op == node.op == "mul" and is_own_quotient(node))
            if len(self.factors) + len(stack) > MOST_FACTORS or node.free.isdisjoint(axes) or is_whole:
                self.factors.append(node)
            elif is_product(node) and (len(arrays) == 2 or is_product(arrays[0]) or node.op == "mulz"):
                self.op = "mulz" if node.op == "mulz" else self.op
                stack += node.args[::-1]
            elif node.op == "div" and node.right.free.isdisjoint(axes) and is_product(node.left):
                self.scales.append(("div", node.right))
                stack.append(node.left)
            else:
                self.factors.append(node)
        if self.op == "mul" and self.dtype != "int64":  # the scalars of a derivative are factors like its others
            self.scales += [("mul", factor) for factor in self.factors if not factor.free]
            self.factors = [factor for factor in self.factors if factor.free]

    @property
    def may_be_reordered(self) -> bool:
        """Whether it is of integers, which is exact in any order, or of three or more different arrays."""
        arrays: set[Node] = set()
        for factor in self.factors:
            if factor.op == "mul" and not is_product(factor):  # a square has the arrays of its root
                root = factor.left
                arrays.update(root.args if is_product(root) else [root])
            elif self.op == "mulz":  # a cotangent that is the same for all terms may be a product itself
                arrays.update(part for part in graph_nodes([factor], is_product) if not is_product(part))
            else:
                arrays.add(factor)
        return self.dtype == "int64" or sum(bool(array.free) for array in arrays) >= 3

    def of(self, factors: Sequence[Node]) -> Node:
        """Multiplies first what varies least, so that it can be computed less often."""
        rest = list(factors) or [constant(1, self.dtype)]
        divides = [any(map(is_reciprocal_root, graph_nodes([factor], is_product))) for factor in rest]

        def cost(pair: tuple[int, int]) -> tuple[bool, int]:
            return all(divides[place] for place in pair), nominal_volume(rest[pair[0]].free | rest[pair[1]].free)

        while len(rest) > 1:
            first, second = min(combinations(range(len(rest)), 2), key=cost)
            rest[first] = compute(self.op, rest[first], rest.pop(second))
            divides[first] = divides.pop(second) or divides[first]
        return rest[0]

    def scaled(self, factors: Sequence[Node]) -> list[Node]:
        """Puts each scale on the factor where it costs least, and on the last of equals."""
        rest = list(factors)
        for op, scale in reversed(self.scales):
            costs = [nominal_volume(factor.free | scale.free) // nominal_volume(factor.free) for factor in rest]
            place = min(reversed(range(len(rest))), key=costs.__getitem__)
            rest[place] = compute(op, rest[place], scale)
        return rest


def elimination_order(factors: Sequence[frozenset[Axis]], axes: Sequence[Axis]) -> tuple[int, tuple[Axis, ...]]:
    """The order of summation with the fewest terms, and their number."""

    @cache
    def best(left: frozenset[frozenset[Axis]], remaining: tuple[Axis, ...]) -> tuple[int, tuple[Axis, ...]]:
        spans = {axis: frozenset().union(*(factor for factor in left if axis in factor)) for axis in remaining}
        choices = (
            remaining[::-1] if len(remaining) <= MOST_SEARCHED else [min(spans, key=lambda a: nominal_volume(spans[a]))]
        )
        options = []
        for axis in choices:
            after = frozenset(factor for factor in left if axis not in factor) | {spans[axis] - {axis}}
            cost, order = best(after, tuple(other for other in remaining if other is not axis))
            options.append((nominal_volume(spans[axis]) + cost, (axis, *order)))
        return min(options, key=lambda option: option[0], default=(0, ()))

    return best(frozenset(factors), tuple(axes))


def factored(node: Node) -> Node:
    if node.op != "sum" or node.detail.ordered:
        return node
    term, gain = without_gain(node.term, axes := node.axes)
    product, outside = Product(term, axes), [] if gain == 1 else [constant(gain, node.dtype)]
    if node.mask is not TRUE or not is_rectangular(node):
        return product.of(outside + uneven_sum_factors(node, term, product))
    outside += [convert(axis.count, node.dtype) for axis in axes if axis not in term.free]
    factors = contracted(product, axes) if product.may_be_reordered else []
    return product.of(outside + (factors or [reducer("sum", [axis for axis in axes if axis in term.free], term)]))


def uneven_sum_factors(node: Node, term: Node, product: Product) -> list[Node]:
    """Factors a sum that may be empty. Only `mulz` takes a factor outside, lest an infinity spoil the 0."""
    outside = []
    if product.may_be_reordered and not product.scales:
        invariant = [factor for factor in product.factors if factor.free.isdisjoint(node.axes)]
        if product.op == "mulz" or not invariant:
            outside, term = invariant, product.of([factor for factor in product.factors if factor not in invariant])
    return [*outside, binder("sum", node.detail, term, ZERO, node.mask, node.counts)]


def contracted(product: Product, axes: Sequence[Axis]) -> list[Node]:
    """The factors of its sum along the axes that it varies with, in the cheapest order. None if that gains little."""
    outside = [factor for factor in product.factors if factor.free.isdisjoint(axes)]
    inside = [factor for factor in product.factors if factor not in outside]
    used = [axis for axis in axes if axis in varying_in(inside)]
    cost, order = elimination_order([factor.free for factor in inside], used)
    first = [factor for factor in inside if order and order[0] in factor.free]
    if not order or (
        2 * cost > nominal_volume(varying_in(inside)) and not (len(inside) > 2 and is_outer_product(first))
    ):
        is_rescaled = bool(outside) and product.op == "mul" and not is_outer_product(inside)
        if product.scales or is_rescaled:
            return []
        return [*outside, reducer("sum", used, product.of(inside))]
    for axis in order:
        varying = [factor for factor in inside if axis in factor.free]
        term = product.of(product.scaled(varying) if axis is order[-1] else varying)
        inside = [factor for factor in inside if axis not in factor.free] + [summed(axis, term)]
    return outside + inside


def summed(axis: Axis, term: Node) -> Node:
    if term.op == "sum" and term.mask is TRUE and is_rectangular(term) and axis not in term.axes:
        return rebind(term, [axis, *term.axes])
    return reducer("sum", [axis], term)


def with_sums_factored(nest: Nest) -> Nest:
    effects = transform(transform(nest.effects, with_common_factor_shared), factored)
    return nest._replace(effects=transform(effects, with_reciprocals))


def with_common_factor_shared(node: Node) -> Node:
    """Two products with one matrix as one: `sum(mulz(a, m)) + sum(mulz(b, m))` is `sum(mulz(a + b, m))`.

    Only for a derivative, whose cotangents the chain rule adds first too: `a + b` may overflow where `a * m` does not.
    """
    if node.op != "add" or not all(side.op == "sum" and not side.detail.ordered for side in node.args):
        return node
    first, second = node.args
    if not differ_only_in_term(first, second):
        return node
    sides = []
    for term, gain in (without_gain(side.term, first.axes) for side in node.args):
        product = Product(term, first.axes)
        if product.op != "mulz" or not is_product(term):
            return node
        factors = product.factors if product.may_be_reordered and not product.scales else term.args
        sides.append([*factors, constant(gain, node.dtype)])
    for common in (factor for factor in sides[0] if factor in sides[1]):
        rests = [list(factors) for factors in sides]
        for rest in rests:
            rest.remove(common)
        if not common.free <= varying_in(rests[0] + rests[1]):
            term = compute("mulz", compute("add", *map(product.of, rests)), common)
            return binder("sum", first.detail, term, ZERO, first.mask, first.counts)
    return node
