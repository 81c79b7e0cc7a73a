"""What holds for all the steps of the loops around an expression."""

from __future__ import annotations

from functools import reduce

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.build import add, apply, mul, sub
from tkc.ir.nodes import Apply, Const, Counter, Expr, For, Select
from tkc.ir.scopes import margin
from tkc.ir.types import BOOL
from tkc.ir.walk import per_node, uses_counter


@per_node
def hull(value: Expr) -> tuple[Expr, Expr]:
    """Sizes between which a static integer lies, whatever its counters are."""
    if not uses_counter(value):
        return value, value
    low, high = _hull(simplify_int(value))
    return simplify_int(low), simplify_int(high)


def _hull(value: Expr) -> tuple[Expr, Expr]:
    if not uses_counter(value):
        return value, value
    if isinstance(value, Counter):
        return hull(value.start)[0], sub(hull(value.stop)[1], 1)
    if value.type == BOOL or value.children[-1].type == BOOL:
        return build.ZERO, build.ONE
    operands = [hull(operand) for operand in value.children if operand.type != BOOL]
    (a, b), (c, d) = operands[0], operands[-1]
    match value:
        case Select():
            return apply("min", a, c), apply("max", b, d)
        case Apply(op="add" | "min" | "max"):
            return apply(value.op, a, c), apply(value.op, b, d)
        case Apply(op="sub"):
            return sub(a, d), sub(b, c)
        case Apply(op="neg"):
            return apply("neg", b), apply("neg", a)
        case Apply(op="floordiv", args=(_, Const(value=divisor))) if divisor.real > 0:
            return apply("floordiv", a, c), apply("floordiv", b, c)
        case Apply(op="mul" | "mulz"):
            corners = list(dict.fromkeys(mul(x, y) for x in (a, b) for y in (c, d)))
            return reduce(_least, corners), reduce(_most, corners)
    sizes = [_most(apply("abs", low), apply("abs", high)) for low, high in operands]
    if isinstance(value, Apply) and value.op in ("powi", "abs2"):
        largest = apply(value.op, sizes[0], *value.args[1:])
    elif isinstance(value, Apply) and value.op == "shl":
        largest = apply("shl", sizes[0], _least(_most(d, build.ZERO), build.const(62)))
    else:  # no other operation on integers gives more than its operands have together
        largest = reduce(add, sizes)
    return apply("neg", largest), largest


def _least(a: Expr, b: Expr) -> Expr:
    return apply("min", a, b)


def _most(a: Expr, b: Expr) -> Expr:
    return apply("max", a, b)


def in_every_step(condition: Expr) -> Expr:
    """A condition on sizes under which a static one holds whatever its counters are. It may ask for more."""
    if not uses_counter(condition):
        return condition
    if isinstance(condition, Select) and condition.otherwise is build.FALSE:
        return build.all_of(map(in_every_step, (condition.condition, condition.then)))
    if isinstance(condition, Select) and condition.then is build.TRUE:
        return build.either(in_every_step(condition.condition), in_every_step(condition.otherwise))
    if isinstance(condition, Apply) and condition.op == "eq":
        return build.all_of(in_every_step(apply(op, *condition.args)) for op in ("ge", "le"))
    slack = margin(condition)
    return build.FALSE if slack is None else apply("ge", hull(slack)[0], 0)


def lengths(start: Expr, stop: Expr) -> list[Expr]:
    """Expressions of which `stop - start` is the least: `max(0, t - W):t` gives `t` and `W`."""

    def operands(value: Expr, op: str) -> list[Expr]:
        if isinstance(value, Apply) and value.op == op:
            return [one for arg in value.args for one in operands(arg, op)]
        return [value]

    return list(dict.fromkeys(simplify_int(sub(b, a)) for b in operands(stop, "min") for a in operands(start, "max")))


def longest(start: Expr, stop: Expr) -> Expr:
    """An extent that a static range without indices never exceeds, whatever its counters are."""
    found = lengths(start, stop)
    bounds = [one for one in found if not uses_counter(one)] or [hull(one)[1] for one in found]
    return simplify_int(_most(reduce(_least, bounds), build.ZERO))


def steps_before(loop: For) -> Expr:
    """How many steps of the loop have run when one begins."""
    return simplify_int(sub(sub(loop.stop, 1), loop.counter) if loop.backwards else sub(loop.counter, loop.start))
