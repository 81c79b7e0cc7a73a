"""Expressions, statements and kernels.

Expressions are immutable and interned: equal ones are the same object, so a formula is a graph
and a pass that memoises on nodes is linear in its size. Build them with `tkc.ir.build`.
Never let the order of a set of nodes reach the output: it changes from run to run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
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


BATCH = Size("...")  # the number of examples: in the IR, all batch axes are one


@dataclass(frozen=True, eq=False)
class Counter(Size):
    """The variable of a `For`, which lies in `start:stop`. It is a size to one step, but no extent may use it."""

    start: Expr
    stop: Expr


@dataclass(frozen=True, eq=False)
class NamedSize(Size):
    """A name for a long expression of other sizes, which proofs do not look into."""

    value: Expr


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

    @property
    def is_batched(self) -> bool:
        return self.shape[:1] == (BATCH,)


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
    is_blank: bool = False  # only entries that updates set are ever read, so it need not be filled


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

    `op` is sum, prod, min, max or set. Steps that set one entry give it one value. Every read of `previous` sees it as
    it was before the statement. `checked` is as in `Read`; a `pad` on the left is part of `condition`.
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
class Carry:
    """The versions of an array that passes from each step of a `For` to the next."""

    initial: Array  # from before the loop
    entry: Array  # as a step finds it: `initial`, and then the `exit` of the step before
    exit: Array  # as a step leaves it
    final: Array  # after the loop


@dataclass(frozen=True)
class For:
    """Runs `body` for each value of `counter` in `start:stop`. Only the finals of its carries outlive it.

    With a `condition`, each step first runs `test`, which defines that boolean, and the loop ends where it is false.
    """

    counter: Counter
    start: Expr  # within the counter's own range, as `stop` is
    stop: Expr
    backwards: bool = False
    carries: tuple[Carry, ...] = ()
    body: tuple[Step, ...] = ()
    test: tuple[Step, ...] = ()
    condition: Array | None = None


Step = Statement | For


def every_step(steps: Iterable[Step]) -> Iterator[Step]:
    """In the order of the text: each loop, and then all that it holds."""
    for step in steps:
        yield step
        if isinstance(step, For):
            yield from every_step((*step.test, *step.body))


def leaves(steps: Iterable[Step]) -> list[Statement]:
    """The statements, those inside loops included."""
    return [step for step in every_step(steps) if not isinstance(step, For)]


def loops_in(steps: Iterable[Step]) -> list[For]:
    return [step for step in every_step(steps) if isinstance(step, For)]


def outputs_of(step: Step) -> list[Array]:
    """What later steps may read."""
    return [carry.final for carry in step.carries] if isinstance(step, For) else [step.array]


def arrays_of(steps: Iterable[Step]) -> list[Array]:
    """All that the steps write, in order."""
    found: list[Array] = []
    for step in steps:
        if isinstance(step, For):
            found += [*(carry.entry for carry in step.carries), *arrays_of((*step.test, *step.body))]
        found += outputs_of(step)
    return found


@dataclass(frozen=True)
class Parameter:
    """An argument. A spec's `int` scalar appears in expressions as `Size(name)`, any other as a `Read`."""

    array: Array
    default: Number | None = None  # of an array too, for all its entries
    stored: str = ""  # the narrow type in which it is passed, such as f16
    is_data: bool = False  # an `int` scalar that appears as a `Read` all the same


@dataclass(frozen=True)
class SizeSource:
    """Axis `axis` of the argument `parameter` has the extent `scale * name + offset`.

    Those two are numbers, or expressions of the `int` arguments and of the sizes whose sources come earlier.
    """

    name: str
    parameter: str
    axis: int
    scale: int | Expr = 1
    offset: int | Expr = 0


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes, tested before anything runs. `values` fill the `{}` of `message`."""

    condition: Expr
    error: str  # ValueError or IndexError
    message: str
    values: tuple[Expr, ...] = ()


class Origin(NamedTuple):
    """The user's array that an array stands for, and a place such as `ops.tk:3`."""

    label: str
    place: str


class Site(NamedTuple):
    """A subscript of the spec that is checked when it is used."""

    array: str
    axis: int
    subscript: Expr
    extent: Expr
    owner: str  # the axis in the user's words
    place: str


@dataclass(frozen=True)
class Kernel:
    """Calls of other kernels are already inlined. The results are distinct, and each is written by a statement."""

    name: str
    doc: str
    parameters: tuple[Parameter, ...]
    sizes: tuple[SizeSource, ...]
    requirements: tuple[Requirement, ...]
    statements: tuple[Step, ...]
    results: tuple[Array, ...]
    result_types: tuple[tuple[str, str], ...] = ()  # for some results' names, as `runtime.interface.Result.stored`
    stored_shapes: tuple[tuple[Expr, ...], ...] = ()  # that its calls have room for, beside the arguments' and results'
    # For messages. They are of the kernel as it was checked, and no pass keeps them up to date.
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)  # by the array's name
    sites: tuple[Site, ...] = field(default=(), compare=False)

    @property
    def arguments(self) -> tuple[Array, ...]:
        return tuple(parameter.array for parameter in self.parameters)

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The arguments, and all that the statements write."""
        return (*self.arguments, *arrays_of(self.statements))

    @property
    def names(self) -> set[str]:
        """Those of the arrays, the sizes and the counters."""
        counters = (loop.counter.name for loop in loops_in(self.statements))
        return {*(array.name for array in self.arrays), *(source.name for source in self.sizes), *counters}

    @cached_property
    def states(self) -> tuple[Array, ...]:
        """What its loops carry."""
        return tuple(carry.entry for loop in loops_in(self.statements) for carry in loop.carries)


def floats(arrays: Iterable[Array]) -> list[Array]:
    """Those that have derivatives."""
    return [array for array in arrays if array.type.is_float]
