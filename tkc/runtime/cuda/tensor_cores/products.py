"""Finds the sums that are shaped like a matrix product, however their factors are written.

    sum[k if c[i, k]](s * a[i, k] * w[k] * b[k, j])  ->  s * sum[k]((a[i, k] * w[k] if c[i, k] else 0) * b[k, j])

Precondition: the sum is over a rectangle, and is compared with nothing. Every factor and every condition belongs to
one of two sides, or varies with no summed axis. Unless the product `is_exact`, the new form holds only where it is
finite.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import reducer
from ...graph.nodes import TRUE, ZERO, Axis, Node, constant, equals, graph_nodes, in_order, nominal_volume
from ...graph.rewrite import substituted, with_mask
from ...graph.terms import factors_of, product_of
from ...schedule.steps import StepList

NOTHING, ONE = constant(0, "float32"), constant(1, "float32")


class Product(NamedTuple):
    node: Node
    summed: tuple[Axis, ...]
    left: Node
    right: Node
    mask: Node  # of the terms; the factors have it already
    scale: Node  # this and `condition` vary with no summed axis
    condition: Node
    drops_tests: bool  # of a filter or of a `mulz`

    @property
    def factors(self) -> tuple[Node, Node]:
        return self.left, self.right

    @property
    def rows(self) -> list[Axis]:
        return in_order(self.left.free - self.right.free)

    @property
    def columns(self) -> list[Axis]:
        return in_order(self.right.free - self.left.free)

    @property
    def batch(self) -> list[Axis]:
        return in_order(self.node.free.difference(self.rows, self.columns))

    @property
    def raw(self) -> Node:
        return reducer("sum", self.summed, compute("mul", self.left, self.right))

    def from_raw(self, raw: Node) -> Node:
        return compute("select", self.condition, compute("mul", raw, self.scale), NOTHING)

    def transposed(self) -> Product:
        return self._replace(left=self.right, right=self.left)

    def renamed(self, axes: Mapping[Axis, Axis]) -> Product:
        """It still stands for the same `node`."""
        left, right, mask, scale, condition = substituted([*self.factors, self.mask, self.scale, self.condition], axes)
        summed = tuple(axes.get(axis, axis) for axis in self.summed)
        return Product(self.node, summed, left, right, mask, scale, condition, self.drops_tests)

    def over_terms_of(self, other: Product) -> Product | None:
        if [axis.extent for axis in self.summed] != [axis.extent for axis in other.summed]:
            return None
        return self.renamed(dict(zip(self.summed, other.summed, strict=True)))

    def is_exact(self, dtype: str) -> bool:
        """Whether the raw sum is finite wherever the sum as written is.

        A `float16` may overflow, and the pieces of an infinite `float32` are NaN.
        """
        is_held = dtype == "float16" and all(is_held_in(factor, dtype) for factor in self.factors)
        return not self.drops_tests and (is_held or dtype == "bfloat16")


def factor_dtype(steps: StepList) -> str:
    """What the operands are read as. A `float32` is split into three `bfloat16` on its way to shared memory."""
    return steps.half_dtype or "float32"


def as_read(factor: Node, dtype: str) -> Node | None:
    """The load that gives a factor, with the conditions around it in its mask."""
    mask = TRUE
    while factor.op != "load":
        if factor.op == "select" and equals(factor.otherwise, 0):
            mask, factor = conjoin(mask, factor.condition), factor.then
        elif factor.op == "rounded" or (factor.op == "cast" and factor.dtype in ("float32", dtype)):
            factor = factor.operand
        else:
            return None
    load = with_mask(factor, conjoin(mask, factor.mask))
    return load if load.op == "load" and "float" in load.dtype else None


def is_held_in(factor: Node, dtype: str) -> bool:
    return (load := as_read(factor, dtype)) is not None and load.dtype == dtype


def is_derived(node: Node) -> bool:
    """Whether the chain rule has made it."""
    parts = graph_nodes([node])
    return any(part.op == "mulz" or (part.op == "load" and part.buffer.name.startswith("cot:")) for part in parts)


def may_be_regrouped(node: Node) -> bool:
    """Whether a reducer of floats runs over a rectangle, and need not give the bits of a loop in order."""
    if not node.is_reducer or node.dtype != "float32" or node.volatile or node.attachment is not ZERO:
        return False
    is_free = not node.detail.ordered or node.detail.stable
    return is_free and all(axis.exact and axis.kind in ("loop", "block") for axis in (*node.axes, *node.free))


def filtered_term(node: Node) -> tuple[Node, Node]:
    """A sum's term and its filter, which a term that is 0 on one branch adds to."""
    term, mask = node.term, node.mask
    while node.op == "sum" and term.op == "select" and equals(term.otherwise, 0):
        term, mask = term.then, conjoin(mask, term.condition)
    return term, mask


def largest_sides(parts: Iterable[Node], summed: frozenset[Axis]) -> list[frozenset[Axis]]:
    """The largest sets of other axes that the parts vary with. Each part lies within one of them."""
    varying = list(dict.fromkeys(part.free - summed for part in parts if not part.free.isdisjoint(summed)))
    return [axes for axes in varying if not any(axes < other for other in varying)]


def two_sides(parts: Iterable[Node], summed: frozenset[Axis]) -> list[frozenset[Axis]] | None:
    return sides if len(sides := largest_sides(parts, summed)) == 2 else None


def as_product(node: Node) -> Product | None:
    if node.op != "sum" or not may_be_regrouped(node):
        return None
    (term, mask), summed = filtered_term(node), frozenset(node.axes)
    tests = [test for test in conditions_of(mask) if not test.free.isdisjoint(summed)]
    sides = two_sides([*factors_of(term), *tests], summed) or two_sides(factors_of(term), summed)
    if not sides:
        return None

    def side_of(part: Node) -> int | None:
        """0 or 1, or 2 for what varies with no summed axis."""
        if part.free.isdisjoint(summed):
            return 2
        return next((number for number, axes in enumerate(sides) if part.free - summed <= axes), None)

    def is_mixed(part: Node) -> bool:
        return side_of(part) is None or (side_of(part) != 2 and 2 in map(side_of, factors_of(part)))

    # A condition on neither the rows nor the columns zeroes both factors, and so needs no trial.
    factors, own = factors_of(term, is_mixed), [sides[0] - sides[1], sides[1] - sides[0]]
    left_mask, right_mask = (conjoin(*(test for test in tests if test.free.isdisjoint(axes))) for axes in own[::-1])
    if any(side_of(factor) is None for factor in factors) or any(
        all(test.free & axes for axes in own) for test in tests
    ):
        return None
    left, right, scale = (product_of(factor for factor in factors if side_of(factor) == side) for side in range(3))
    left, right = compute("select", left_mask, left, NOTHING), compute("select", right_mask, right, NOTHING)
    if not left.free >= summed or not right.free >= summed:
        return None
    opened = graph_nodes([term], lambda part: part not in factors)
    drops_tests = left_mask is not right_mask or any(part.op == "mulz" and part not in factors for part in opened)
    condition = conjoin(*(test for test in conditions_of(mask) if test not in tests))
    return Product(node, node.axes, left, right, conjoin(*tests), scale, condition, drops_tests)


def worthwhile_products(steps: StepList, roots: Iterable[Node]) -> dict[Node, Product]:
    """Innermost first. The test looks at the product alone, so that every nest computes a stable one alike."""
    tuning, found = steps.tuning, {}
    side, terms = tuning.least_half_product if steps.half_dtype else tuning.least_split_product
    for product in filter(None, map(as_product, graph_nodes(roots))):
        sides = [nominal_volume(axes) for axes in (product.rows, product.columns, product.summed)]
        if product.node.detail.is_claimed or (
            min(sides) >= side and nominal_volume(product.node.free) * sides[2] >= terms
        ):
            found[product.node] = product
    return {node: product for node, product in found.items() if product.rows and product.columns}
