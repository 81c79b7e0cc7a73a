"""Adds up the left factors of sums that share their right one, before these are rounded to halves.

    sum[j](p[j] * v[j, e]) + sum[j](q[j] * v[j, e])  ->  sum[j]((p[j] + q[j]) * v[j, e])
    sum[j](p[j] * v[j, e]) + g * v[at, e]            ->  sum[j]((p[j] + (g if j == at else 0)) * v[j, e])

That spares a product. It is also where a softmax's gradient cancels: `p - 1` can be rounded, and `p` alone cannot.

Precondition: the sums have equal ranges and filters, and a left factor that holds a reducer. A single term joins only
an unfiltered sum, and only if its position lies in the range. This only reorders a sum, and a product of three arrays.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.nodes import TRUE, Axis, Node, constant, graph_nodes
from ...graph.rewrite import substituted, transform, with_args, with_fields
from ...graph.terms import addends_of, direct_factors, factors_of, is_sum, sum_of
from ...schedule.steps import StepList
from .products import NOTHING, as_product, is_derived, worthwhile_products


def without_factor(node: Node, factor: Node) -> Node | None:
    """The other factors of a product, multiplied as they were. None if it does not have that one."""
    if node is factor:
        return constant(1, node.dtype)
    for place, arg in enumerate(node.args[: 1 if node.op == "div" else 2] if direct_factors(node) else ()):
        if factor.free <= arg.free and (rest := without_factor(arg, factor)):
            return with_args(node, [*node.args[:place], rest, *node.args[place + 1 :]])
    return None


def as_one_sum(addend: Node) -> Node:
    """A multiple of a product, with the multiplier in its left factor. Any other addend stays as it is."""
    for total in (factor for factor in factors_of(addend) if factor.op == "sum" and factor is not addend):
        parts, scale = split_product(total), without_factor(addend, total)
        if parts and scale and scale.free.isdisjoint([*parts[2], *total.axes]):
            return with_fields(total, value=compute("mulz", compute("mulz", scale, parts[0]), parts[1]))
    return addend


def split_product(total: Node) -> tuple[Node, Node, frozenset[Axis]] | None:
    """Its left factor, which holds a reducer; its right one; and the axes that only the right one has."""
    product = as_product(total)
    for one in (product, product.transposed()) if product else ():
        left = without_factor(total.term, one.right)
        if left and left.free.isdisjoint(one.columns) and any(part.is_reducer for part in graph_nodes([one.left])):
            return left, one.right, frozenset(one.columns)
    return None


def position_in(pattern: Node, offset: Node, axis: Axis) -> Node | None:
    """What must stand for the axis to make the pattern that offset."""
    if pattern is axis:
        return offset
    if pattern.op != offset.op or len(pattern.args) != len(offset.args):
        return None
    pairs = zip(pattern.args, offset.args, strict=True)
    return next(filter(None, (position_in(own, other, axis) for own, other in pairs if axis in own.free)), None)


def picks(position: Node, axis: Axis, mask: Node) -> Node | None:
    """The condition that the axis is at the position, if that is sure to lie in its range wherever the mask holds."""
    checks = [test for test in conditions_of(mask) if test.op == "check" and test.position is position]
    if (position.low < 0 or position.high >= axis.extent) and all(test.limit.high > axis.extent for test in checks):
        return None
    return conjoin(mask, compute("eq", axis, position))


def as_single_term(addend: Node, right: Node, axis: Axis) -> Node | None:
    """The left factor with which the addend is one of the terms."""
    read = right.operand if right.op == "cast" else right
    for factor in factors_of(addend) if read.op == "load" and read.mask is TRUE else ():
        other = factor.operand if factor.op == "cast" else factor
        position = other.op == "load" and other.buffer is read.buffer and position_in(read.offset, other.offset, axis)
        if position and substituted([read.offset], {axis: position})[0] is other.offset:
            condition, rest = picks(position, axis, other.mask), without_factor(addend, factor)
            return condition and rest and compute("select", condition, rest, NOTHING)
    return None


def with_left_factor_added(total: Node, left: Node, right: Node, more: Node) -> Node:
    return with_fields(total, value=compute("mulz", compute("add", left, more), right))


def joined(total: Node, addend: Node) -> Node | None:
    if not (parts := split_product(total)):
        return None
    (left, right, columns), more = parts, None
    if addend.op == "sum" and as_product(addend):
        if [axis.extent for axis in addend.axes] == [axis.extent for axis in total.axes]:
            term, mask = substituted([addend.term, addend.mask], dict(zip(addend.axes, total.axes, strict=True)))
            more = without_factor(term, right) if mask is total.mask else None
    elif len(total.axes) == 1 and total.mask is TRUE:
        more = as_single_term(addend, right, total.axes[0])
    return with_left_factor_added(total, left, right, more) if more and more.free.isdisjoint(columns) else None


def with_like_terms_joined(effects: Sequence[Node]) -> tuple[Node, ...]:
    def rule(node: Node) -> Node:
        if not is_sum(node) or node.dtype != "float32":
            return node
        addends = addends_of(node)
        sums = list(map(as_one_sum, addends))
        for place, total in enumerate(sums):
            for other, addend in enumerate(sums) if total.op == "sum" else ():
                if other != place and (both := joined(total, addend)):
                    rest = [one for number, one in enumerate(addends) if number not in (place, other)]
                    return rule(sum_of([both, *rest]))
        return node

    return transform(effects, rule)


def sums_of_addends(steps: StepList, node: Node) -> list[Node]:
    """A sum for each addend of its term; or none, unless that loses nothing.

    It loses nothing where the factors are rounded to halves anyway, or where the chain rule has added the addends.
    """
    if node.op != "sum" or not is_sum(node.term) or node.detail.ordered:
        return []
    addends = addends_of(node.term) if steps.half_dtype or is_derived(node.term) else []
    return [with_fields(node, value=addend) for addend in addends]


def with_unlike_terms_apart(steps: StepList, effects: Sequence[Node]) -> tuple[Node, ...]:
    """`sum[k](a * b + c * d)` as two products."""

    def rule(node: Node) -> Node:
        parts = sums_of_addends(steps, node)
        are_products = all(part.free == node.free and part in worthwhile_products(steps, [part]) for part in parts)
        return sum_of(parts) if parts and are_products else node

    return transform(effects, rule)
