"""The IR of a statement whose ranges are not yet known, with the places in the text that it came from.

A draft differs from the final IR in four ways: its reads are `Access`es, each binder has an index of its own, a range
that is not written ends at `UNKNOWN`, and `softmax` is a reducer.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tkc.diagnostics import Span
from tkc.ir import build
from tkc.ir.nodes import Array, Const, Expr, Index, Number, Read, Select, Size
from tkc.ir.primitives import FOLDING_GUARDS
from tkc.ir.types import INT, Type, promote

UNKNOWN = Size("?")
ANY_INTEGER = Size("?argument")  # what a def is tried out with
GUARDS = ("pad", *FOLDING_GUARDS)


@dataclass(frozen=True, eq=False)
class DraftIndex(Index):
    """Distinct from the indices of the same name that other binders have."""

    span: Span
    written: str  # `name` has a serial number too
    reducer: str = ""  # in whose brackets it stands, unless it is free in its statement


@dataclass(frozen=True, eq=False)
class Table(Array):
    """A const array. Its reads stay in the IR until the kernel is whole."""

    entries: tuple[Number, ...]  # row by row
    span: Span
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def extents(self) -> list[int]:
        return [int(extent.value.real) for extent in self.shape if isinstance(extent, Const)]


@dataclass(frozen=True, eq=False)
class Whole(Expr):
    """An array as a name stands for it. It is a value only as the argument of a def."""

    array: Array
    label: str
    origin: Span  # where it gets its shape
    type = INT


@dataclass(frozen=True)
class Axis:
    """How one subscript was written."""

    span: Span
    alone: bool = False  # it is just an index
    guard: str | None = None
    fill: Expr = build.ZERO  # of `pad`


@dataclass(frozen=True, eq=False)
class Access(Read):
    """A read, or the left side of a statement. The subscripts are without their guards."""

    axes: tuple[Axis, ...] = ()
    label: str = ""  # the name in the text
    span: Span = Span(0, 0)
    value_type: Type = INT  # the array's, widened by the fills

    @property
    def type(self) -> Type:  # type: ignore[override]
        return self.value_type

    @cached_property
    def children(self) -> tuple[Expr, ...]:  # type: ignore[override]
        return *self.subscripts, *(axis.fill for axis in self.axes if axis.guard == "pad")


def choice(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Like `build.select`, but keeps an untaken branch, which may be all that gives an index its range."""
    if not (condition.free or then.free or otherwise.free):
        return build.select(condition, then, otherwise)
    common = promote(then.type, otherwise.type)
    return Select(condition, build.cast(then, common), build.cast(otherwise, common))
