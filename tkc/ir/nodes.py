"""Expressions, statements and kernels.

Expressions are immutable and interned: equal ones are the same object, so a formula is a graph
and a pass that memoises on nodes is linear in its size. Build them with `tkc.ir.build`.
Never let the order of a set of nodes reach the output: it changes from run to run.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from tkc.ir.types import INT, Type

Number = bool | int | float | complex


class _Interned(type):
    _table: WeakValueDictionary[Any, Any] = WeakValueDictionary()

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        node = super().__call__(*args, **kwargs)
        # By repr, since 0.0 == -0.0 and nan != nan.
        key = (cls, *(repr(v) if isinstance(v, float | complex) else v for v in vars(node).values()))
        return _Interned._table.setdefault(key, node)


class Expr(metaclass=_Interned):
    type: Type

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def free(self) -> frozenset[Index]:
        """The indices that the value depends on."""
        return frozenset().union(*(child.free for child in self.children))


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Number
    type: Type


@dataclass(frozen=True, eq=False)
class Size(Expr):
    """An integer known before anything runs: a size, or an `int` scalar argument."""

    name: str
    type = INT


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """A loop variable. No binder rebinds the index of an enclosing one."""

    name: str
    type = INT

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset([self])


@dataclass(frozen=True)
class Loop:
    """`index in start:stop`. The bounds may use enclosing indices, earlier loops' and array data."""

    index: Index
    start: Expr
    stop: Expr


def bounds_of(loops: Iterable[Loop]) -> tuple[Expr, ...]:
    return tuple(bound for loop in loops for bound in (loop.start, loop.stop))


@dataclass(frozen=True)
class Array:
    """An argument, a result or a temporary; a scalar has the shape (). Written once, under a unique name.

    Its extents are made of sizes and literals, and are never negative. Its type is never weak.
    """

    name: str
    type: Type
    shape: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """One element. Unless `checked`, it is in bounds wherever the enclosing conditions hold.

    `pad` is a `Select` around the read; `wrap`, `clamp` and `reflect` are operations on a subscript.
    """

    array: Array
    subscripts: tuple[Expr, ...]
    checked: bool = False

    @property
    def type(self) -> Type:  # type: ignore[override]
        return self.array.type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.subscripts


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A scalar operation of `tkc.ir.primitives`, or `cast` to `type`."""

    op: str
    args: tuple[Expr, ...]
    type: Type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Select(Expr):
    """A conditional, whose untaken branch is not evaluated. `and` and `or` are selects too."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @cached_property
    def type(self) -> Type:  # type: ignore[override]
        return self.then.type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.condition, self.then, self.otherwise


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """`op[loops if condition](body, rank=rank)`, with the first loop outermost.

    `op` is sum, mean, prod, min, max, logsumexp, or over one loop argmin or argmax. `rank` is outside
    the loops' scope. An `ordered` sum or product must give the same bits wherever it is recomputed: it is
    "compared", or only "stable", as in the terms of a logsumexp, which any method may compute if all passes use it.
    """

    op: str
    loops: tuple[Loop, ...]
    body: Expr
    condition: Expr
    rank: Expr | None = None
    ordered: str = ""

    @cached_property
    def type(self) -> Type:  # type: ignore[override]
        return INT if self.op in ("argmin", "argmax") else self.body.type

    @property
    def children(self) -> tuple[Expr, ...]:
        return (*bounds_of(self.loops), self.condition, self.body, *(() if self.rank is None else (self.rank,)))

    @cached_property
    def free(self) -> frozenset[Index]:
        inside = frozenset().union(*(child.free for child in self.children))
        return inside - {loop.index for loop in self.loops}


@dataclass(frozen=True)
class Define:
    """`array[indices] = value` over the whole array; a narrower written range is a `Select` in `value`."""

    array: Array
    indices: tuple[Index, ...]
    value: Expr


@dataclass(frozen=True)
class Scan:
    """A `Define` whose value reads `array` itself, at earlier positions of the indices in `order`."""

    array: Array
    indices: tuple[Index, ...]
    value: Expr
    order: tuple[tuple[Index, bool], ...]  # outermost first; True runs backwards


@dataclass(frozen=True)
class Update:
    """`array` is `previous` after `[subscripts] op= value` for all `loops` where `condition` holds.

    `op` is sum, min or max. `checked` is as in `Read`; a `pad` on the left is part of `condition`.
    """

    array: Array
    previous: Array
    op: str
    loops: tuple[Loop, ...]
    subscripts: tuple[Expr, ...]
    value: Expr
    condition: Expr
    checked: bool = False


Statement = Define | Scan | Update


@dataclass(frozen=True)
class Parameter:
    """An argument. A spec's `int` scalar appears in expressions as `Size(name)`, any other as a `Read`."""

    array: Array
    default: Number | None = None


@dataclass(frozen=True)
class SizeSource:
    """Axis `axis` of the argument `parameter` has the extent `scale * name + offset`."""

    name: str
    parameter: str
    axis: int
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes, tested before anything runs. `values` fill the `{}` of `message`."""

    condition: Expr
    error: str  # ValueError or IndexError
    message: str
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Kernel:
    """Calls of other kernels are already inlined. The results are distinct, and each is written by a statement."""

    name: str
    doc: str
    parameters: tuple[Parameter, ...]
    sizes: tuple[SizeSource, ...]
    requirements: tuple[Requirement, ...]
    statements: tuple[Statement, ...]
    results: tuple[Array, ...]

    @property
    def arguments(self) -> tuple[Array, ...]:
        return tuple(parameter.array for parameter in self.parameters)

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The arguments, and all that the statements write."""
        return (*self.arguments, *(statement.array for statement in self.statements))

    @property
    def names(self) -> set[str]:
        """Those of the arrays and the sizes."""
        return {array.name for array in self.arrays} | {source.name for source in self.sizes}


def floats(arrays: Iterable[Array]) -> list[Array]:
    """Those that have derivatives."""
    return [array for array in arrays if array.type.is_float]
