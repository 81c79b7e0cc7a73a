"""Moves the filter of a sum of products onto its factors, where it is tested less often.

    sum[j if c[j]](a[i, j] * b[j, k])  ->  sum[j](a[i, j] * (b[j, k] if c[j] else 0))

Precondition: every condition of the filter zeroes a factor. A stored factor counts as zeroed only in a sum with the
very filter that it was stored under. The other factor may not be finite, so the filter goes only on trial, in
`speculate_mulz.py`, where a NaN brings it back.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from ..graph.arithmetic import compute, conditions_of, conjoin
from ..graph.build import binder
from ..graph.nodes import TRUE, Nest, Node, constant, equals, is_rectangular
from ..graph.rewrite import transform, with_args, with_detail
from ..graph.triangular import diagonals_of, support_of
from ..schedule.nest_stats import NestStats


def filtered_factors(stats: NestStats, values: Sequence[Node]) -> dict[Node, Node]:
    """For each filtered sum of products, the factor among `values` that could take the filter into its array."""
    return {
        node: factor
        for node in stats.binders
        if node.op == "sum" and node.term.op in ("mul", "mulz") and node.mask is not TRUE and is_rectangular(node)
        for factor in node.term.args
        if factor in values and node.mask.free <= factor.free and "float" in factor.dtype
    }


def is_under_filter(factor: Node, total: Node) -> bool:
    return factor.op == "select" and factor.condition is total.mask and equals(factor.otherwise, 0)


def with_factor_filtered(total: Node, factor: Node) -> Node:
    term, position, mask, counts = total.value, total.position, total.mask, total.counts
    zeroed = compute("select", mask, factor, constant(0, factor.dtype))
    return with_args(
        total, [with_args(term, [zeroed if arg is factor else arg for arg in term.args]), position, mask, *counts]
    )


def with_zeroed_reads_marked(nest: Nest, zeroed: Container[tuple[Node, Node]]) -> Nest:
    """`zeroed` has reads, each with a filter that it is 0 outside of. Only a sum with that very filter may know."""

    def rule(node: Node) -> Node:
        if node.op != "sum" or node.term.op not in ("mul", "mulz"):
            return node
        term, position, mask, counts = node.value, node.position, node.mask, node.counts
        factors = [with_detail(arg, filtered=True) if (arg, mask) in zeroed else arg for arg in term.args]
        return with_args(node, [with_args(term, factors), position, mask, *counts])

    return nest._replace(effects=transform(nest.effects, rule))


def with_mask_on_factors(node: Node) -> Node | None:
    """A filtered product, or sum of products, as a plain one whose factors are 0 where the filter fails."""
    if node.op == "select" and equals(node.otherwise, 0):
        return masked_product(node.then, node.condition)
    if node.op != "sum" or node.mask is TRUE or not all(axis.exact for axis in node.axes):
        return None
    term, position, mask, counts = node.value, node.position, node.mask, node.counts
    is_zeroed = term.op == "mul" and any(factor.op == "load" and factor.detail.filtered for factor in term.args)
    product = term if is_zeroed else masked_product(term, mask)
    position = support_of(diagonals_of(mask)) if diagonals_of(mask) else position
    return product and binder("sum", node.detail, product, position, TRUE, counts)


def masked_product(product: Node, mask: Node) -> Node | None:
    """Moves the mask onto the factors, if each test goes to a read that has it or to a shared factor."""
    if product.op != "mul":
        return None
    factors, tests, left = [], conditions_of(mask), set(conditions_of(mask))
    for factor in product.args:
        made = conditions_of(factor.mask) if factor.op == "load" else []
        new = [test for test in tests if test not in made and test.free <= factor.free < product.free]
        factors.append(compute("select", conjoin(*new), factor, constant(0, factor.dtype)))
        left.difference_update(made, new)
    return None if left else compute("mul", *factors)
