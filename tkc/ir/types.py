"""Scalar types: a kind, and for floating point a precision that may depend on the call."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum


class Kind(IntEnum):
    BOOL = 0
    INT = 1
    REAL = 2
    COMPLEX = 3


class Precision(Enum):
    WEAK = "weak"  # literals and integers, which take the precision of what they meet
    SINGLE = "single"
    CALL = "call"
    CALL_OR_SINGLE = "call_or_single"  # the call's, but never half
    DOUBLE = "double"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every node's type is hashed


def wider(a: Precision, b: Precision) -> Precision:
    if a is b or b is Precision.WEAK:
        return a
    if a is Precision.WEAK:
        return b
    return Precision.DOUBLE if Precision.DOUBLE in (a, b) else Precision.CALL_OR_SINGLE


@dataclass(frozen=True)
class Type:
    kind: Kind
    precision: Precision = Precision.WEAK

    @property
    def is_float(self) -> bool:
        """Real or complex, and so differentiable."""
        return self.kind >= Kind.REAL

    @property
    def is_weak(self) -> bool:
        return self.is_float and self.precision is Precision.WEAK

    def with_kind(self, kind: Kind) -> Type:
        return Type(kind, self.precision if kind >= Kind.REAL else Precision.WEAK)


def promote(*types: Type, at_least: Kind = Kind.BOOL) -> Type:
    kind, precision = at_least, Precision.WEAK
    for one in types:
        kind, precision = max(kind, one.kind), wider(precision, one.precision)
    return Type(kind, precision)


BOOL = Type(Kind.BOOL)
INT = Type(Kind.INT)
REAL = Type(Kind.REAL, Precision.CALL)
COMPLEX = Type(Kind.COMPLEX, Precision.CALL)
F32 = Type(Kind.REAL, Precision.SINGLE)
F64 = Type(Kind.REAL, Precision.DOUBLE)
C64 = Type(Kind.COMPLEX, Precision.SINGLE)
C128 = Type(Kind.COMPLEX, Precision.DOUBLE)

LOWEST, HIGHEST = -(2**63), 2**63 - 1  # of INT

BY_NAME = {"bool": BOOL, "int": INT, "real": REAL, "complex": COMPLEX, "f32": F32, "f64": F64, "c64": C64, "c128": C128}
