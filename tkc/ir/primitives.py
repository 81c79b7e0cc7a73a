"""The scalar operations: one row each, with the types that it takes and gives."""

from __future__ import annotations

from dataclasses import dataclass

from tkc.ir.types import Kind


@dataclass(frozen=True)
class Primitive:
    arity: int
    lowest: Kind  # operands of a lower kind are converted to it
    highest: Kind
    result: Kind | None = None  # the kind of the result, where it is not the operands'
    mixed: bool = False  # a real operand stays real beside a complex one
    cost: int = 1  # in additions, roughly


_B, _I, _R, _C = Kind.BOOL, Kind.INT, Kind.REAL, Kind.COMPLEX

_ROWS = {
    # `mulz` is a product that is exactly 0 where either factor is, even if the other is not finite.
    "add sub mul mulz": Primitive(2, _I, _C, mixed=True),
    "subz": Primitive(2, _R, _R, cost=2),  # a difference that is 0 between equal values, even infinite ones
    "div": Primitive(2, _R, _C, mixed=True, cost=8),
    "pow": Primitive(2, _R, _C, cost=40),
    "powi": Primitive(2, _I, _C),  # the exponent is an integer literal, and stays one
    "neg conj": Primitive(1, _I, _C),
    "floordiv mod": Primitive(2, _I, _R, cost=8),
    "min max": Primitive(2, _I, _R),
    "clip": Primitive(3, _I, _R),
    "lt le gt ge": Primitive(2, _I, _R, result=_B),
    "eq ne": Primitive(2, _I, _C, result=_B),
    "not": Primitive(1, _B, _B),
    "wrap clamp reflect": Primitive(2, _I, _I),  # of a subscript and the extent of its axis
    "isqrt": Primitive(1, _I, _I, cost=16),  # rounded down, and 0 below 0
    "bitand bitor xor shl shr": Primitive(2, _I, _I),  # a shift outside 0:64 shifts everything out
    "philox": Primitive(5, _I, _I, cost=64),  # 32 random bits, from a seed and four counters
    "choose": Primitive(2, _I, _R, cost=4),  # of a position, which is clamped, and any number of literals
    "abs abs2 real imag": Primitive(1, _I, _C, result=_R),  # an integer stays one
    "sign": Primitive(1, _I, _C),
    "floor ceil round relu": Primitive(1, _I, _R),
    "f16 bf16": Primitive(1, _R, _R, cost=4),  # the nearest half, in the operand's own precision
    "i8 u8 i16 i32": Primitive(1, _I, _R, result=_I, cost=2),  # truncated and saturated
    "stop_gradient": Primitive(1, _B, _C),
    "with_deriv": Primitive(3, _R, _C, cost=0),  # the first; it also varies with the second, at the rate of the third
    "sqrt rsqrt": Primitive(1, _R, _C, cost=8),
    "exp exp2 expm1 log log2 log10 log1p sigmoid sinc": Primitive(1, _R, _C, cost=16),
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh": Primitive(1, _R, _C, cost=24),
    "erf erfc lgamma digamma softplus": Primitive(1, _R, _R, cost=32),
    "silu dsilu": Primitive(1, _R, _R, cost=24),  # a `d` names a derivative, whose formula would lose its tails
    "gelu dgelu erfinv i0e di0e i1e": Primitive(1, _R, _R, cost=48),
    "polygamma": Primitive(2, _R, _R, cost=64),  # of an order, which is a literal, and a value
    "atan2 hypot logaddexp xlogy": Primitive(2, _R, _R, cost=32),
    "isnan isfinite": Primitive(1, _R, _C, result=_B),
    "angle": Primitive(1, _R, _C, result=_R, cost=32),
    "cis": Primitive(1, _R, _R, result=_C, cost=32),
    "complex": Primitive(2, _R, _R, result=_C),
}

PRIMITIVES = {name: row for names, row in _ROWS.items() for name in names.split()}
ORDERINGS = ("lt", "le", "gt", "ge")
COMPARISONS = (*ORDERINGS, "eq", "ne")
BITWISE = ("bitand", "bitor", "xor")
FOLDING_GUARDS = ("wrap", "clamp", "reflect")  # they bring any position onto the axis
