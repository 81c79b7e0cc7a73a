"""The derivative of `prod`.

    y = prod[j](x[j])           dx[j] = dy * (the product of all the other factors)

Precondition: none. It is exact where factors are 0 or infinite, too.
"""

from __future__ import annotations

from dataclasses import replace

from tkc.gradient.min_max import at_argmin, pinned_loops
from tkc.ir import build
from tkc.ir.build import apply, mul, select
from tkc.ir.nodes import Expr, Reduce
from tkc.ir.types import Kind


def other_factors(node: Reduce) -> Expr:
    """Inside the loops of a product, the product of all the other factors.

    Dividing the whole by a factor fails at 0 and infinity. So the two factors farthest from 1 are kept
    apart from the rest, and are never divided by: enough for exact first and second derivatives.
    """
    factor = node.body
    extremity = apply("abs", apply("log", apply("abs", factor)))
    apart, is_apart = [], build.expr(False)
    for rank in (None, build.ONE):
        pins = pinned_loops(Reduce("max", node.loops, extremity, node.condition, rank))
        is_it = build.all_of(test for pin in pins for test in (pin.found, apply("eq", pin.index, pin.argmin)))
        apart.append(select(is_it, 1, at_argmin(pins, factor, 1)))
        is_apart = build.either(is_apart, is_it)
    rest = replace(node, condition=build.all_of([node.condition, apply("not", is_apart)]))
    # A third zero or infinity leaves the product of the others what the first two make it.
    divisor = factor
    if factor.type.kind is Kind.REAL:
        divisor = select(apply("isfinite", factor), factor, apply("sign", factor))
    divisor = select(build.either(is_apart, apply("eq", factor, 0)), 1, divisor)
    return mul(mul(apart[0], apart[1]), apply("div", rest, divisor))
