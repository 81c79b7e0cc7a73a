"""The types of the graph IR: a nest is a graph of real scalar operations over loop axes, with the sizes of one call.

Nodes are interned, and integers carry their range. Sizes and strides are `size` nodes, whose value the planner sees and
the compiled code receives as a parameter, so one routine serves many shapes. `verify.py` says what each op means.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count as counter
from itertools import pairwise, starmap
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ..sizes.symbolic import formula_of, greatest, is_symbolic, magnitude_of, nominal_extent, surely_at_most

INT_LOW, INT_HIGH = -(2**63), 2**63 - 1
SMALL_EXTENT = 16  # up to which a size is a constant of the compiled code
EFFECTS = ("store", "update", "set_flag", "column_sum")
# Where some named fields lie among the args, for code that rebuilds a node field by field.
FIELD_PLACES = {"operand": 0, "left": 0, "right": 1, "then": 1, "otherwise": 2, "term": 0, "value": 0}
COMPARE = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


@dataclass(eq=False)
class Buffer:
    """Memory that a nest reads or writes: an input, an output, a part of the workspace, or a GPU block's own."""

    name: str
    dtype: str
    first: int  # the lowest and highest offsets of its elements
    last: int
    aligned: bool = True
    shared: bool = False  # by the threads of a block; a load's mask is then the `stage` node that fills it
    is_complex: bool = False  # a real part lies at each even offset, and its imaginary part after it
    shape: tuple[int, ...] = ()  # of a dense array that the plan computes
    in_registers: bool = False  # each thread of a block has its own elements, at offsets that unrolling makes constant

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return greatest(self.last - self.first + 1, 0) * self.itemsize


class Prefetch(NamedTuple):
    """Asks for the memory that an access will touch so many iterations of a loop later."""

    loop: Axis
    iterations: int
    level: int = 1  # of the cache


class LoadInfo(NamedTuple):
    """The detail of a `load`, whose args are its offset and its mask."""

    buffer: Buffer
    volatile: bool = False  # the nest itself writes this memory
    across: Axis | None = None  # an unrolled axis along which rows are fetched, to be transposed into lanes
    ahead: Prefetch | None = None
    width: int = 1  # the whole aligned group of so many elements that holds this one is fetched
    filtered: bool = False  # the array holds 0 wherever the filter fails of the sum that reads it
    is_apart: bool = False  # while a nest is traced: it is volatile, but no iteration writes this element
    overwritten: bool = False  # the iteration that reads it may then write an output that has the same memory
    version: int = 0  # of memory that a resident loop writes: it changes with each phase that does


class BinderInfo(NamedTuple):
    """The detail of a node that binds axes: a reducer or an effect.

    Its args are a value, a position (the winner's, or the offset to write), a mask, and each axis's count.
    Two reducers have several parts. `cprod` is a complex product, with the imaginary part for a position.
    `ranks` keeps the best few terms by `combine`: a value and a position for each.
    """

    axes: tuple[Axis, ...]
    target: Any = None  # the `Buffer` that an effect writes; other binders have None
    combine: str = ""  # how an update combines with memory, or whether `ranks` is an argmin or an argmax
    part: int = 0  # which result of a `cprod` or a `ranks` this is, or the number of a `column_sum`
    ordered: bool = False  # the terms are taken in the order written
    across: Axis | None = None  # an unrolled axis whose elements are stored together
    ahead: Prefetch | None = None
    ranks: int = 0  # how many terms a `ranks` keeps
    stable: bool = False  # it is `ordered` only for a logsumexp, so another method would do if every pass used it
    is_claimed: bool = False  # for the tensor cores


class CheckInfo(NamedTuple):
    """The detail of a `check`: where it reports a position that strays."""

    faults: Buffer
    record: int  # the offset of its own words there


class Node:
    """An operation, its operands `args`, and a `detail` that is no operand.

    Only code that treats all operands alike reads `args`. Other code uses the named fields:

        arithmetic    operand; or left, right          select      condition, then, otherwise
        load          buffer, offset, mask             previous    buffer, offset
        reducer       axes, counts, term, position, mask
        effect        axes, counts, buffer, value, offset, mask
        check         position, limit, mask            ranked      winner, rank
        const         literal                          prefetch_hint    operand, prefetched
    """

    __slots__ = (
        "__weakref__",
        "affine",
        "args",
        "axes",
        "detail",
        "dtype",
        "free",
        "high",
        "is_binder",
        "low",
        "magnitude",
        "op",
        "risky",
        "volatile",
    )

    def __init__(self, op: str, args: tuple[Node, ...], dtype: str, detail: Any, low: int, high: int) -> None:
        self.op, self.args, self.dtype, self.detail, self.low, self.high = op, args, dtype, detail, low, high
        self.is_binder: bool = isinstance(detail, BinderInfo)  # a reducer or an effect
        self.axes: tuple[Axis, ...] = detail.axes if self.is_binder else ()  # that it binds, outermost first
        self.free: frozenset[Axis] = frozenset().union(*(arg.free for arg in args))  # the axes that it depends on
        self.risky: bool = op == "check" or any(arg.risky for arg in args)  # may be evaluated only where reached
        self.volatile: bool = op == "previous" or any(arg.volatile for arg in args)  # reads what its nest writes
        self.magnitude: int = max(magnitude_of(low), magnitude_of(high))  # a bound, however sums are regrouped
        self.affine: Any = None  # where `affine.py` keeps its result
        if dtype == "int64" and op in ("add", "sub", "neg", "mul"):
            self.magnitude = min((math.prod if op == "mul" else sum)(max(arg.magnitude, 1) for arg in args), 2**64)
        elif op == "load":
            self.volatile |= detail.volatile
            self.risky |= not is_safe_load(self)
        elif self.is_binder:
            self.free -= set(self.axes)

    @property
    def is_reducer(self) -> bool:
        """Whether it is a sum, prod, min, max, argmin, argmax, cprod or ranks."""
        return self.is_binder and self.op not in EFFECTS

    @property
    def is_arg_reducer(self) -> bool:
        return self.op in ("argmin", "argmax")

    @property
    def literal(self) -> Any:
        """The number or the bool that a `const` stands for."""
        return self.detail

    @property
    def operand(self) -> Node:
        return self.args[0]

    @property
    def left(self) -> Node:
        return self.args[0]

    @property
    def right(self) -> Node:
        return self.args[-1]

    @property
    def condition(self) -> Node:
        return self.args[0]

    @property
    def then(self) -> Node:
        return self.args[1]

    @property
    def otherwise(self) -> Node:
        return self.args[2]

    @property
    def is_partial(self) -> Node:
        """The condition on a whole tile, without which the condition of a `masked` is sure to hold."""
        return self.args[3]

    @property
    def value(self) -> Node:
        """What an effect writes. For a reducer it is the same as `term`."""
        return self.args[0]

    @property
    def term(self) -> Node:
        """What a reducer combines over its axes."""
        return self.args[0]

    @property
    def offset(self) -> Node:
        """The element of `buffer` that a load, a `previous` or an effect touches."""
        return self.args[1 if self.is_binder else 0]

    @property
    def position(self) -> Node:
        """The number that a reducer reports for its best term, or the subscript that a `check` tests."""
        return self.args[1 if self.is_binder else 0]

    @property
    def attachment(self) -> Node:
        """A sum needs no position, and keeps its `support`, its `level` or its `fused_effects` in that place."""
        return self.args[1]

    @property
    def mask(self) -> Node:
        """The condition under which a load, a check, a reducer or an effect does anything."""
        return self.args[1 if self.op == "load" else 2]

    @property
    def counts(self) -> tuple[Node, ...]:
        """The number of iterations of each of its `axes`."""
        return self.args[3:]

    @property
    def buffer(self) -> Buffer:
        """The memory that a load or a `previous` reads, or that an effect writes."""
        return self.detail.target if self.is_binder else self.detail.buffer if self.op == "load" else self.detail

    @property
    def limit(self) -> Node:
        """The extent below which a `check` wants its position."""
        return self.args[1]

    @property
    def winner(self) -> Node:
        """The argmin or argmax among whose terms a `ranked` picks."""
        return self.args[0]

    @property
    def rank(self) -> Node:
        return self.args[1]

    @property
    def prefetched(self) -> tuple[Node, ...]:
        """The offsets of the rows that a `prefetch_hint` asks for."""
        return self.args[1:]


class Axis(Node):
    """A loop variable in 0:extent. Unless `exact`, its loop may stop sooner.

    Its kind is loop, scan (a loop that keeps its order), block (never tiled), unrolled, lanes, threads,
    fragment (spread over the registers of tensor cores), or guard, whose count is a condition.
    """

    __slots__ = ("_typical", "exact", "extent", "kind", "nominal", "number", "spacing")
    numbers = counter()

    def __init__(self, name: str, extent: int, kind: str = "loop", exact: bool = True, spacing: int = 1) -> None:
        super().__init__("axis", (), "int64", name, 0, extent - 1)
        self.extent, self.kind, self.exact, self.number = extent, kind, exact, next(Axis.numbers)
        self.spacing = spacing  # of a `threads` axis, in thread numbers
        self.typical = extent if exact else 16 if self.is_ragged else (extent + 1) // 2
        self.free = frozenset([self])

    @property
    def name(self) -> str:
        return self.detail

    @property
    def is_ragged(self) -> bool:
        """Whether its length comes from data, and has no useful bound."""
        return not self.exact and self.extent > 2**40

    @property
    def typical(self) -> int:
        return self._typical

    @typical.setter
    def typical(self, length: int) -> None:
        """Also sets `nominal`, which the cost models read in their innermost loops."""
        self._typical, self.nominal = length, rounded_length(nominal_extent(length))

    def twin(self, kind: str = "loop") -> Axis:
        """A new axis over the whole extent."""
        return Axis(self.name, self.extent, kind)

    @property
    def count(self) -> Node:
        if self.kind in ("loop", "scan", "block"):
            return size_node(("extent", self.number), self.extent)
        return constant(self.extent)


def rounded_length(length: int) -> int:
    """The length that schedules are chosen for: rounded, so that similar sizes share their compiled code."""
    if length <= 128:
        return length if length <= 16 else length + -length % (4 if length <= 32 else 8)
    if length < 1024 and length % 32 == 0:  # a tile that does not divide it would waste much
        return length
    return 1 << (length * 5 // 4).bit_length() - 1


class Nest(NamedTuple):
    """Effects, each carried out once for every point of the independent axes `outer`."""

    name: str
    outer: tuple[Axis, ...]
    effects: tuple[Node, ...]

    @property
    def is_repeatable(self) -> bool:
        """Whether running it, or a part of it, twice does no harm."""
        return all(effect.op != "update" and not effect.volatile for effect in self.effects)


interned_nodes: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def new_node(op: str, args: tuple[Node, ...], dtype: str, detail: Any = None, span: Sequence[int] = ()) -> Node:
    low, high = span if span and span[0] >= INT_LOW and span[1] <= INT_HIGH else (INT_LOW, INT_HIGH)
    key = (op, args, dtype, repr(detail) if op == "const" else detail, formula_of(low), formula_of(high))
    node = interned_nodes.get(key)
    if node is None:
        node = interned_nodes[key] = Node(op, args, dtype, detail, low, high)
    return node


def constant(value: Any, dtype: str = "int64") -> Node:
    if "float" in dtype:
        nearest = np.dtype("float32" if dtype == "bfloat16" else dtype).type  # the emitter rounds to what NumPy lacks
        with np.errstate(over="ignore"):
            return new_node("const", (), dtype, float(nearest(value)))
    value = bool(value) if dtype == "bool" else (int(value) - INT_LOW) % 2**64 + INT_LOW
    return new_node("const", (), dtype, value, (value, value))


def size_node(label: Any, value: int) -> Node:
    return new_node("size", (), "int64", label, (value, value))


def integer(value: int) -> Node:
    """A constant, unless it follows from the sizes of a class."""
    return size_node(formula_of(value), value) if is_symbolic(value) else constant(value)


def absent(dtype: str) -> Node:
    """A zero that was never computed, such as a missing cotangent: it annihilates even infinities."""
    return new_node("absent", (), dtype)


TRUE, FALSE, ZERO = constant(True, "bool"), constant(False, "bool"), constant(0)


def is_known(node: Node) -> bool:
    return node.op in ("const", "size")


def equals(node: Node, value: float) -> bool:
    return node.op == "const" and node.literal == value


def loads_of(buffer: Buffer, roots: Iterable[Node]) -> list[Node]:
    return [node for node in graph_nodes(roots) if node.op == "load" and node.buffer is buffer]


def loaded_by(roots: Iterable[Node]) -> set[Buffer]:
    return {node.buffer for node in graph_nodes(roots) if node.op == "load"}


def is_safe_load(load: Node) -> bool:
    """Whether it needs no mask: every offset that it can have is in bounds, and the nest does not write there."""
    offset, buffer = load.offset, load.buffer
    return not load.detail.volatile and all(
        starmap(surely_at_most, pairwise((buffer.first, offset.low, offset.high, buffer.last)))
    )


def graph_nodes(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Each node once, arguments first; `enter` says whether to look below one."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter is None or enter(node):
                stack.extend((arg, False) for arg in reversed(node.args))


def in_order(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis.number)


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.typical for axis in axes)


def nominal_volume(axes: Iterable[Axis]) -> int:
    """For estimates: it is the same throughout a class of sizes."""
    return math.prod([nominal_extent(axis.typical) for axis in axes])


def is_small(number: int) -> bool:
    """Whether it may be a constant of the compiled code."""
    return not is_symbolic(number) and abs(number) <= SMALL_EXTENT


def is_access(node: Node) -> bool:
    return node.op in ("load", "store", "update")


def is_rectangular(node: Node) -> bool:
    """A reducer or an effect whose axes may be taken in any order."""
    over = node.detail
    if not isinstance(over, BinderInfo) or over.ordered or node.op in ("argmin", "argmax", "ranks"):
        return False
    return all(axis.exact and axis.kind == "loop" for axis in over.axes)


def is_product(node: Node) -> bool:
    """Whether it multiplies two different factors. A square does not count, since its root is computed first."""
    return node.op in ("mul", "mulz") and node.left is not node.right


def is_long_reducer(node: Node) -> bool:
    return node.is_reducer and nominal_volume(node.axes) > SMALL_EXTENT


def differ_only_in_term(first: Node, second: Node) -> bool:
    """Whether two reducers run over the same points in the same way."""
    return first.detail == second.detail and first.args[1:] == second.args[1:]
