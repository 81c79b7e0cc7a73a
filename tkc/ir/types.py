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
    # Only in the front end, which finds the results' types with them. They are computed in single precision.
    HALF = "half"
    BRAIN = "brain"
    CALL_OR_HALF = "call_or_half"
    CALL_OR_BRAIN = "call_or_brain"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every node's type is hashed


def wider(a: Precision, b: Precision) -> Precision:
    if a is b or b is Precision.WEAK:
        return a
    if a is Precision.WEAK:
        return b
    if Precision.DOUBLE in (a, b):
        return Precision.DOUBLE
    if {a, b} <= {Precision.HALF, Precision.BRAIN, Precision.SINGLE}:
        return Precision.SINGLE
    for half, joint in ((Precision.HALF, Precision.CALL_OR_HALF), (Precision.BRAIN, Precision.CALL_OR_BRAIN)):
        if {a, b} <= {Precision.CALL, half, joint}:
            return joint
    return Precision.CALL_OR_SINGLE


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


def computed_as(type_: Type) -> Type:
    if type_.precision in (Precision.HALF, Precision.BRAIN):
        return Type(type_.kind, Precision.SINGLE)
    is_joint = type_.precision in (Precision.CALL_OR_HALF, Precision.CALL_OR_BRAIN)
    return Type(type_.kind, Precision.CALL_OR_SINGLE) if is_joint else type_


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

# Types in which values are only stored. To convert to one is an operation of the same name, which rounds or saturates.
INTEGER_RANGES = {
    "i8": (-(2**7), 2**7 - 1),
    "u8": (0, 2**8 - 1),
    "i16": (-(2**15), 2**15 - 1),
    "i32": (-(2**31), 2**31 - 1),
}
HALVES = {"f16": Type(Kind.REAL, Precision.HALF), "bf16": Type(Kind.REAL, Precision.BRAIN)}
NARROW = HALVES | dict.fromkeys((*INTEGER_RANGES, "i64"), INT)
TYPES = BY_NAME | NARROW
