"""The derivative of `prod`, and of `*=`.

    y = prod[j](x[j])           dx[j] = dy * (the product of all the other factors)

It is exact where factors are 0 or infinite, too, and costs a constant times the product.

Precondition: the factors of an update have the same bits when they are computed again; `order_compared` sees to that.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tkc.gradient.min_max import at_argmin, pinned_loops, tie_break
from tkc.ir import build
from tkc.ir.build import apply, mul, select
from tkc.ir.nodes import Array, Const, Define, Expr, Reduce, Step, Update
from tkc.ir.scopes import Names, length
from tkc.ir.types import Kind
from tkc.ir.walk import substitute

MOST_WRITTEN_OUT = 4  # factors


def other_factors(node: Reduce) -> Expr:
    """Inside the loops of a product, the product of all the other factors.

    Dividing the whole by a factor fails at 0 and infinity. So the two factors farthest from 1 are kept
    apart from the rest, and are never divided by: enough for exact first and second derivatives.
    """
    if (
        len(node.loops) == 1
        and isinstance(count := length(node.loops[0]), Const)
        and count.value in range(1, MOST_WRITTEN_OUT + 1)
    ):
        return _written_out(node, int(count.value.real))
    factor = node.body
    apart, is_apart = [], build.expr(False)
    for rank in (None, build.ONE):
        pins = pinned_loops(Reduce("max", node.loops, _extremity(factor), node.condition, rank))
        is_it = build.all_of(test for pin in pins for test in (pin.found, apply("eq", pin.index, pin.argmin)))
        apart.append(select(is_it, 1, at_argmin(pins, factor, 1)))
        is_apart = build.either(is_apart, is_it)
    rest = replace(node, condition=build.all_of([node.condition, apply("not", is_apart)]))
    return mul(mul(apart[0], apart[1]), _without(rest, factor, is_apart))


def _written_out(node: Reduce, count: int) -> Expr:
    """The other factors of a short product, which cost less than finding those to keep apart."""
    (loop,), others = node.loops, []
    for place in (build.add(loop.start, step) for step in range(count)):
        is_taken, factor = (substitute(part, {loop.index: place}) for part in (node.condition, node.body))
        others.append(select(build.all_of([apply("ne", loop.index, place), is_taken]), factor, 1))
    return reduce(mul, others)


class ScatteredFactors(NamedTuple):
    """For a `*=`, after `statements`: the slope in the factor of each step, and those in the entries before it."""

    statements: list[Step]
    of_factor: Expr
    of_previous: Array


def scattered_factors(update: Update, names: Names) -> ScatteredFactors:
    """As `other_factors`, with a scatter for each of its reducers."""
    array, factor, statements, axes = update.array, update.value, list[Step](), names.axes(update.array)

    def scattered(role: str, op: str, value: Expr, condition: Expr, start: float) -> Update:
        before, after = (names.array(f"{array.name}_{role}{end}", value.type, array.shape) for end in ("_0", ""))
        scatter = replace(update, array=after, previous=before, op=op, value=value, condition=condition)
        statements.extend([names.filled(before, start), scatter])
        return scatter

    def here(part: Array) -> Expr:
        return build.read(part, update.subscripts, update.checked)

    is_apart, others, whole = build.expr(False), here(update.previous), build.expr(1)
    for role in ("first", "second"):
        is_left = build.all_of([update.condition, apply("not", is_apart)])
        ties = tie_break(scattered(f"{role}_extremity", "max", _extremity(factor), is_left, -math.inf), names)
        statements += ties.statements
        chosen = scattered(f"{role}_chosen", "sum", factor, build.all_of([update.condition, ties.wins]), 0).array
        apart = names.like(array, f"{array.name}_{role}")
        statements.append(Define(apart, axes, select(ties.existing_wins(axes), 1, build.read(chosen, axes))))
        others, whole = mul(others, select(ties.wins, 1, here(apart))), mul(whole, build.read(apart, axes))
        is_apart = build.either(is_apart, ties.wins)
    rest = scattered("rest", "prod", factor, build.all_of([update.condition, apply("not", is_apart)]), 1).array
    factors = names.like(array, f"{array.name}_factor")
    statements.append(Define(factors, axes, mul(whole, build.read(rest, axes))))
    return ScatteredFactors(statements, mul(others, _without(here(rest), factor, is_apart)), factors)


def _extremity(factor: Expr) -> Expr:
    return apply("abs", apply("log", apply("abs", factor)))


def _without(rest: Expr, factor: Expr, is_apart: Expr) -> Expr:
    # A third zero or infinity leaves the product of the others what the first two make it.
    divisor = factor
    if factor.type.kind is Kind.REAL:
        divisor = select(apply("isfinite", factor), factor, apply("sign", factor))
    divisor = select(build.either(is_apart, apply("eq", factor, 0)), 1, divisor)
    return apply("div", rest, divisor)
