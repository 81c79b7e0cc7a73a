"""Turns the divisions in a sum's product into multiplications, where many terms have the same divisor.

    sum[j]((x[i, j] / s[i])**2)  ->  sum[j]((x[i, j] * p[i] * (1 / (s[i] * p[i])))**2)

Precondition: the reciprocal is a normal number. `p` is a power of two that sees to it, and is 1 unless the divisor is
huge or tiny; then `x * p` leaves the range only where the quotient does. Each term is still scaled before it is added.
"""

from __future__ import annotations

from functools import cache

from ..graph.arithmetic import compute
from ..graph.nodes import SMALL_EXTENT, Node, constant, nominal_volume
from ..graph.rewrite import with_args, with_fields

ORDINARY_DIVISOR = 2.0**64  # up to which, and down to whose reciprocal, a divisor needs no scaling


def with_reciprocals(total: Node) -> Node:
    if total.op != "sum" or total.dtype == "int64" or total.detail.ordered:
        return total
    axes = total.axes

    @cache
    def visit(node: Node) -> Node:
        if node.free.isdisjoint(axes) or node.op not in ("mul", "mulz", "neg", "div"):
            return node
        if node.op != "div":
            return with_args(node, [visit(arg) for arg in node.args])
        dividend, divisor = node.left, node.right
        is_shared = divisor.free.isdisjoint(axes) or nominal_volume(dividend.free - divisor.free) > SMALL_EXTENT
        return times_reciprocal(visit(dividend), divisor) if is_shared else node

    return with_fields(total, value=visit(total.term))


def times_reciprocal(dividend: Node, divisor: Node) -> Node:
    """It is `rounded`, so that no later pass takes its factors for those of the product around it."""
    one, large, small = (constant(value, divisor.dtype) for value in (1, ORDINARY_DIVISOR, 1 / ORDINARY_DIVISOR))
    if not is_ordinary_divisor(divisor):
        size = compute("abs", divisor)
        scale = compute("select", compute("gt", size, large), small, one)
        scale = compute("select", compute("lt", size, small), large, scale)
        dividend, divisor = compute("mul", dividend, scale), compute("mul", divisor, scale)
    return compute("rounded", compute("mul", dividend, compute("div", one, divisor)))


def is_ordinary_divisor(node: Node) -> bool:
    if node.op == "const":
        return 1 / ORDINARY_DIVISOR <= abs(node.literal) <= ORDINARY_DIVISOR
    return node.op == "sqrt" or (node.op == "cast" and node.operand.dtype == "int64")
