"""Constructors of expressions, which promote types and fold what is exactly foldable.

    2 * 3 * x[i] / 1 + -(-y[i])         6 * x[i] + y[i]

Precondition: a fold holds for every value, infinities, NaN and -0 included. So `x * 0`, `x - x` and a real `x + 0`
stay, and nothing is regrouped. Literals are combined in double precision, and integers wrap as they do in a call.
"""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from tkc.ir.nodes import Apply, Array, Const, Expr, Index, Loop, Number, Read, Reduce, Select
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.types import BOOL, INT, Kind, Precision, Type, promote

Operand = Expr | Number

TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO, ONE = Const(0, INT), Const(1, INT)

_PYTHON_TYPES = (bool, int, float, complex)  # by kind
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    "not": operator.not_,
}
_INTEGER_FOLDS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "powi": lambda a, b: pow(a, b, 2**64),
    "min": min,
    "max": max,
    "abs": abs,
    "isqrt": lambda a: math.isqrt(max(a, 0)),
    "bitand": operator.and_,
    "bitor": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 63),
}


def const(value: Number, type_: Type | None = None) -> Const:
    """A literal: weak, unless a type is given."""
    type_ = type_ or Type(Kind(next(k for k, python in enumerate(_PYTHON_TYPES) if isinstance(value, python))))
    converted: Any = _PYTHON_TYPES[type_.kind](value)  # type: ignore[arg-type]
    return Const((converted + 2**63) % 2**64 - 2**63 if type_ == INT else converted, type_)


def expr(value: Operand) -> Expr:
    if type(value) is int:
        return _integer(value)
    return value if isinstance(value, Expr) else const(value)


@lru_cache(maxsize=256)
def _integer(value: int) -> Const:
    return const(value)


def is_const(value: Expr, number: Number) -> bool:
    return isinstance(value, Const) and value.value == number


def cast(value: Expr, to: Type) -> Expr:
    """Convert `value`. A weak one is computed in the precision that it is given here."""
    if value.type.is_weak and to.precision is not Precision.WEAK:
        value = _in_precision(value, to.precision, {})
    if value.type == to:
        return value
    if isinstance(value, Const) and (value.type.kind < to.kind and not value.type.is_float or value.value == 0):
        return const(value.value.real, to)
    return Apply("cast", (value,), to)


def _in_precision(value: Expr, precision: Precision, done: dict[Expr, Expr]) -> Expr:
    if not value.type.is_weak:
        return value
    if value not in done:
        to = Type(value.type.kind, precision)
        match value:
            case Const():
                done[value] = Const(value.value, to)
            case Apply():
                done[value] = Apply(value.op, tuple(_in_precision(a, precision, done) for a in value.args), to)
            case Select():
                branches = (_in_precision(branch, precision, done) for branch in (value.then, value.otherwise))
                done[value] = Select(value.condition, *branches)
            case Reduce():
                body = _in_precision(value.body, precision, done)
                done[value] = Reduce(value.op, value.loops, body, value.condition, value.rank, value.ordered)
    return done[value]


def apply(op: str, *operands: Operand) -> Expr:
    """An operation of `PRIMITIVES`. The caller has checked that it takes these kinds."""
    return _apply(op, tuple(map(expr, operands)))


@lru_cache(maxsize=8192)  # passes rebuild the same few nodes many times
def _apply(op: str, args: tuple[Expr, ...]) -> Expr:
    row = PRIMITIVES[op]
    if op == "pow" and isinstance(args[1], Const) and args[1].type == INT:
        return apply("powi", *args)
    common = promote(*(arg.type for arg in args), at_least=row.lowest)
    if op == "choose":
        position, *entries = args[0], *(cast(arg, common) for arg in args[1:])
        if isinstance(position, Const):
            return entries[min(max(int(position.value.real), 0), len(entries) - 1)]
        return Apply(op, (position, *entries), common)
    if op == "powi":
        assert isinstance(args[1], Const)
        common = promote(common, at_least=Kind.REAL if args[1].value.real < 0 else Kind.INT)
        args = (cast(args[0], common), args[1])
    elif row.mixed and common.kind is Kind.COMPLEX:
        args = tuple(cast(arg, common.with_kind(max(arg.type.kind, Kind.REAL))) for arg in args)
    else:
        args = tuple(cast(arg, common) for arg in args)
    stays_integer = row.result is Kind.REAL and common == INT
    result = common if row.result is None or stays_integer else common.with_kind(row.result)
    return _folded(op, args, result) or Apply(op, args, result)


def _folded(op: str, args: tuple[Expr, ...], result: Type) -> Expr | None:
    first, last = args[0], args[-1]
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) == len(args):
        fold = _FOLDS.get(op) or (_INTEGER_FOLDS.get(op) if first.type == INT else None)
        # Python would multiply an infinite part by the imaginary 0 that it gives to a real factor.
        if fold and not (op == "mul" and result.kind is Kind.COMPLEX and not all(map(cmath.isfinite, values))):
            return const(fold(*values), result)
    if op in ("mul", "mulz", "div", "powi") and is_const(last, 1) and first.type == result:
        return first
    if op in ("mul", "mulz") and is_const(first, 1) and last.type == result:
        return last
    if op in ("neg", "not", "conj") and isinstance(first, Apply) and first.op == op:
        return first.args[0]
    if op in ("conj", "real") and first.type.kind is not Kind.COMPLEX:
        return first
    if result == INT:
        if (op in ("add", "sub") and last is ZERO) or (op == "floordiv" and last is ONE):
            return first
        if (op == "add" and first is ZERO) or (op in ("min", "max") and first is last):
            return last
    return None


def add(a: Operand, b: Operand) -> Expr:
    return apply("add", a, b)


def sub(a: Operand, b: Operand) -> Expr:
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Expr:
    return apply("mul", a, b)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    first, second = expr(then), expr(otherwise)
    common = promote(first.type, second.type)
    first, second = cast(first, common), cast(second, common)
    if isinstance(condition, Const):
        return first if condition.value else second
    if first is TRUE and second is FALSE:
        return condition
    return first if first is second and isinstance(first, Const) else Select(condition, first, second)


def all_of(conditions: Iterable[Expr]) -> Expr:
    """A short-circuit `and`, from left to right."""
    result: Expr = TRUE
    for condition in dict.fromkeys(part for whole in conditions for part in conjuncts(whole)):
        result = select(result, condition, FALSE)
    return result


def either(a: Expr, b: Expr) -> Expr:
    return select(a, TRUE, b)


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    if isinstance(condition, Select) and condition.otherwise is FALSE:
        return conjuncts(condition.condition) + conjuncts(condition.then)
    return [] if condition is TRUE else [condition]


def within(value: Expr, start: Operand, stop: Operand) -> Expr:
    return all_of([apply("ge", value, start), apply("lt", value, stop)])


def reduce(
    op: str, loops: Sequence[Loop], body: Expr, condition: Expr = TRUE, rank: Expr | None = None, ordered: str = ""
) -> Expr:
    """A reducer over at least one loop, or a sum over none."""
    body = cast(body, promote(body.type, at_least=Kind.REAL if op in ("mean", "logsumexp") else Kind.INT))
    if not loops:
        return select(condition, body, 0)
    return Reduce(op, tuple(loops), body, condition, rank, ordered)


def read(array: Array, subscripts: Iterable[Expr] = (), checked: bool = False) -> Read:
    return Read(array, tuple(subscripts), checked)


def loops_over(array: Array, indices: Sequence[Index]) -> tuple[Loop, ...]:
    return tuple(Loop(index, ZERO, extent) for index, extent in zip(indices, array.shape, strict=True))
