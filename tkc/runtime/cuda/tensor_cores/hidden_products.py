"""Brings out the matrix product inside a sum that is none itself, such as the gradient of a gain before a layer.

    sum[n, f](g[n, f] * w[f, d] * x[n, d])           ->  p[n, d] = sum[f](g[n, f] * w[f, d]); sum[n](p[n, d] * x[n, d])
    sum[f](g[n, f] * w[f, d] if x[n, d] > 0 else 0)  ->  sum[f](g[n, f] * w[f, d]) if x[n, d] > 0 else 0
    sum[n](g[n, f] * z[n, c] * x[n, d])              ->  sum[n]((g[n, f] * z[n, c]) * x[n, d])

Precondition: the call is in halves, so factors may be rounded, and the sum is unordered and over a rectangle. Each sum
that is left inside is a product of enough terms. A filtered sum may be empty, so only a `mulz` takes a factor out.
Three sides become two only in `bfloat16`, where the product of two of them has the range of single precision.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import reducer
from ...graph.guards import inside_array
from ...graph.nodes import TRUE, Axis, Nest, Node, equals, graph_nodes, in_order, is_product, nominal_volume
from ...graph.rewrite import replaced, transform, with_args, with_fields, with_mask
from ...graph.terms import factors_of, is_sum, product_of
from ...graph.triangular import needed_where, share_of_points
from ...schedule.steps import StepList
from .operands import Group
from .products import NOTHING, as_read, factor_dtype, largest_sides, may_be_regrouped, worthwhile_products
from .stored_products import result_bytes


class Spelling(NamedTuple):
    """A sum's value, written around some `inner` sums."""

    value: Node
    inner: list[Node]


def passes_through(node: Node, axes: Sequence[Axis], mask: Node) -> bool:
    """Whether a sum along the axes may be taken of the node's arguments instead."""
    if node.op in ("mul", "div") and mask is not TRUE:
        return False
    varying = [arg for arg in node.args if not arg.free.isdisjoint(axes)]
    if is_sum(node) or (node.op == "select" and node.condition not in varying):
        return bool(varying) and all(arg in varying or equals(arg, 0) for arg in node.args[-2:])
    return len(varying) == 1 and (node.op == "neg" or is_product(node) or (node.op == "div" and node.left in varying))


def summed_inside(term: Node, axes: Sequence[Axis], mask: Node) -> Spelling:
    """The term's sum, taken as far inside as it goes."""
    sums, inner = dict[Node, Node](), []
    for node in graph_nodes([term], lambda node: passes_through(node, axes, mask)):
        if passes_through(node, axes, mask):
            sums[node] = with_args(node, [sums.get(arg, arg) for arg in node.args])
        elif node is term or not node.free.isdisjoint(axes):
            sums[node] = reducer("sum", axes, node, mask)
            inner.append(sums[node])
    return Spelling(sums[term], inner)


def inner_axes(total: Node) -> list[Sequence[Axis]]:
    """All its axes, and each set of them that the same arrays vary with."""
    loads = [node for node in graph_nodes([total.term]) if node.op == "load"]
    alike: dict[tuple[bool, ...], list[Axis]] = {}
    for axis in total.axes:
        alike.setdefault(tuple(axis in load.free for load in loads), []).append(axis)
    return [total.axes, *alike.values()] if len(alike) > 1 else [total.axes]


def spellings_of(steps: StepList, total: Node) -> Iterator[Spelling]:
    """An outer axis that only one factor has is better summed first, which other passes do."""
    tests = conditions_of(total.mask)
    for axes in inner_axes(total):
        within = conjoin(*(test for test in tests if not test.free.isdisjoint(axes)))
        outside = conjoin(*(test for test in tests if test.free.isdisjoint(axes)))
        term, inner = summed_inside(total.term, axes, within)
        products = worthwhile_products(steps, inner)
        if nominal_volume(axes) < steps.tuning.least_hidden_side or any(node not in products for node in inner):
            continue
        around = graph_nodes([term, outside], lambda node: node not in inner)  # noqa: B023
        beside = [node for node in around if node.op == "load"]
        beside += [part for node in inner for part in (products[node].scale, products[node].condition)]
        outer = [axis for axis in total.axes if axis not in axes]
        if all(any(axis in node.free for node in (*beside, outside)) for axis in outer):
            yield Spelling(reducer("sum", outer, term, outside), inner)


def best_spelling(steps: StepList, total: Node) -> Spelling | None:
    """A product of the arrays as they are needs no rounding, and another gradient has often stored it already."""

    def cost(spelling: Spelling) -> tuple[bool, bool, int]:
        products, size = worthwhile_products(steps, spelling.inner), max(map(result_bytes, spelling.inner))
        factors = (factor for node in spelling.inner for factor in products[node].factors)
        is_plain = all(factor.op != "select" and as_read(factor, factor_dtype(steps)) for factor in factors)
        return size > steps.budget, not is_plain, size

    return min(spellings_of(steps, total), key=cost, default=None)


def with_two_sides(steps: StepList, total: Node) -> Node | None:
    """The longest side stays alone, so that the operand made of the others is small and is used many times."""
    factors, summed = factors_of(total.term, is_product), frozenset(total.axes)
    sides = sorted(largest_sides(factors, summed), key=nominal_volume)
    if len(sides) != 3 or steps.half_dtype != "bfloat16":
        return None
    if nominal_volume(sides[2] - sides[0] - sides[1]) < steps.tuning.least_hidden_side:
        return None
    op = "mulz" if any(node.op == "mulz" for node in graph_nodes([total.term], is_product)) else "mul"
    joined = [one for one in factors if not one.free.isdisjoint(summed) and not one.free - summed <= sides[2]]
    rest = [one for one in factors if one not in joined]
    product = with_fields(total, value=product_of([compute("rounded", product_of(joined, op)), *rest], op))
    return product if product in worthwhile_products(steps, [product]) else None


def with_guard_outside(steps: StepList, total: Node) -> Node | None:
    """A checked read has the condition of its branch in its mask, and so may vary with the other factor's axes."""
    for load in (factor.operand if factor.op == "cast" else factor for factor in factors_of(total.term)):
        if load.op != "load" or load.mask.free <= load.offset.free or not load.mask.free.isdisjoint(total.axes):
            continue
        (product,) = transform([total], given={load: with_mask(load, inside_array(load))})
        if load.mask.risky and product in worthwhile_products(steps, [product]):
            return compute("select", load.mask, product, NOTHING)
    return None


def with_hidden_products(steps: StepList, nest: Nest) -> Nest:
    """Stores those that a sum still runs over. A chain of such deep scores would leave most of the device idle."""
    under_sums: dict[Node, Node] = {}  # with that sum's term

    def rule(node: Node) -> Node:
        if node.op != "sum" or node.detail.ordered or not may_be_regrouped(node):
            return node
        pays = steps.is_worthwhile(nominal_volume(node.free.union(node.axes)), steps.tuning.hidden_product_launches)
        if not pays or node in worthwhile_products(steps, [node]):
            return node
        if not (spelling := best_spelling(steps, node)):
            return with_guard_outside(steps, node) or with_two_sides(steps, node) or node
        under_sums.update({one: spelling.value.term for one in spelling.inner if not one.free <= node.free})
        return spelling.value

    nest = nest._replace(effects=transform(nest.effects, rule)) if steps.half_dtype else nest
    for node, term in reversed(under_sums.items()):
        is_mostly_used = share_of_points(needed_where(nest.effects, [node])) >= steps.tuning.least_used_share
        if is_mostly_used and result_bytes(node) <= steps.budget and node in graph_nodes(nest.effects):
            axes = Group(in_order(node.free), [term]).axes
            nest = replaced(nest, steps.materialise(f"{nest.name}_product", [node], axes))
    return nest
