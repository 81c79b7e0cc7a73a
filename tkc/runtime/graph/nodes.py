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
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

INT_LOW, INT_HIGH = -(2**63), 2**63 - 1
SMALL_EXTENT = 16  # up to which a size is a constant of the compiled code
EFFECTS = ("store", "update", "set_flag", "column_sum")  # an alarm sets a flag; see columns.py for the last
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

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return max(self.last - self.first + 1, 0) * self.itemsize


class Prefetch(NamedTuple):
    """Of the memory that an access will touch so many steps of a loop later."""

    loop: Axis
    iterations: int
    level: int = 1  # of the cache


class LoadInfo(NamedTuple):
    """The detail of a `load`, whose args are its offset and its mask."""

    buffer: Buffer
    volatile: bool = False  # the nest itself writes this memory
    across: Axis | None = None  # an unrolled axis along which rows are fetched, to be turned into lanes
    ahead: Prefetch | None = None
    width: int = 1  # the whole record of so many elements that holds this one is fetched
    filtered: bool = False  # the array holds 0 wherever the filter fails of the sum that reads it


class BinderInfo(NamedTuple):
    """The detail of a node that binds axes: a reducer or an effect.

    Its args are a value, a position (the winner's, or the offset to write), a mask, and each axis's count.
    Two reducers have several parts. `cprod` is a complex product, with the imaginary part for a position.
    `ranks` keeps the `target` best by `combine`: a value and a position for each.
    """

    axes: tuple[Axis, ...]
    target: Any = None  # the buffer that an effect writes
    combine: str = ""  # how an update does
    part: int = 0
    ordered: bool = False  # the terms are taken in the order written
    across: Axis | None = None  # an unrolled axis whose elements are stored together
    ahead: Prefetch | None = None


class Node:
    __slots__ = (
        "__weakref__",
        "args",
        "detail",
        "dtype",
        "free",
        "high",
        "low",
        "magnitude",
        "op",
        "risky",
        "volatile",
    )

    def __init__(self, op: str, args: tuple[Node, ...], dtype: str, detail: Any, low: int, high: int) -> None:
        self.op, self.args, self.dtype, self.detail, self.low, self.high = op, args, dtype, detail, low, high
        self.free: frozenset[Axis] = frozenset().union(*(arg.free for arg in args))
        self.risky: bool = op == "check" or any(arg.risky for arg in args)  # may be evaluated only where reached
        self.volatile: bool = op == "previous" or any(arg.volatile for arg in args)
        self.magnitude: int = max(-low, high)  # bounds an integer, however its sums are regrouped
        if dtype == "int64" and op in ("add", "sub", "neg", "mul"):
            self.magnitude = min((math.prod if op == "mul" else sum)(max(arg.magnitude, 1) for arg in args), 2**64)
        elif op == "load":
            self.volatile |= detail.volatile
            self.risky |= not is_safe_load(self)
        elif isinstance(detail, BinderInfo):
            self.free -= set(detail.axes)

    @property
    def is_reducer(self) -> bool:
        """A sum, prod, min, max, argmin, argmax, cprod or ranks."""
        return isinstance(self.detail, BinderInfo) and self.op not in EFFECTS


class Axis(Node):
    """A loop variable in 0:extent. Unless `exact`, its loop may stop sooner.

    Its kind is loop, scan (a loop that keeps its order), block (never tiled), unrolled, lanes, threads, or
    guard, whose count is a condition.
    """

    __slots__ = ("exact", "extent", "kind", "number", "spacing", "typical")
    numbers = counter()

    def __init__(self, name: str, extent: int, kind: str = "loop", exact: bool = True, spacing: int = 1) -> None:
        super().__init__("axis", (), "int64", name, 0, extent - 1)
        self.extent, self.kind, self.exact, self.number = extent, kind, exact, next(Axis.numbers)
        self.spacing = spacing  # of a `threads` axis, in thread numbers
        self.typical = extent if exact else 16 if self.is_ragged else (extent + 1) // 2
        self.free = frozenset([self])

    @property
    def is_ragged(self) -> bool:
        """Whether its length comes from data, and has no useful bound."""
        return not self.exact and self.extent > 2**40

    @property
    def nominal(self) -> int:
        """The length that schedules are chosen for: rounded, so that similar sizes share their compiled code."""
        if self.typical > 128:
            return 1 << (self.typical * 5 // 4).bit_length() - 1
        return self.typical if self.typical <= 16 else self.typical + -self.typical % (4 if self.typical <= 32 else 8)

    def twin(self, kind: str = "loop") -> Axis:
        """A new axis over the whole extent."""
        return Axis(self.detail, self.extent, kind)

    @property
    def count(self) -> Node:
        if self.kind in ("loop", "scan", "block"):
            return size_node(("extent", self.number), self.extent)
        return constant(self.extent)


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
    key = (op, args, dtype, repr(detail) if op == "const" else detail, low, high)
    node = interned_nodes.get(key)
    if node is None:
        node = interned_nodes[key] = Node(op, args, dtype, detail, low, high)
    return node


def constant(value: Any, dtype: str = "int64") -> Node:
    if dtype.startswith("float"):
        with np.errstate(over="ignore"):
            return new_node("const", (), dtype, float(np.dtype(dtype).type(value)))
    value = bool(value) if dtype == "bool" else (int(value) - INT_LOW) % 2**64 + INT_LOW
    return new_node("const", (), dtype, value, (value, value))


def size_node(label: Any, value: int) -> Node:
    return new_node("size", (), "int64", label, (value, value))


def absent(dtype: str) -> Node:
    """A zero that was never computed, such as a missing cotangent: it annihilates even infinities."""
    return new_node("absent", (), dtype)


TRUE, FALSE, ZERO = constant(True, "bool"), constant(False, "bool"), constant(0)


def is_known(node: Node) -> bool:
    return node.op in ("const", "size")


def equals(node: Node, value: float) -> bool:
    return node.op == "const" and node.detail == value


def is_safe_load(load: Node) -> bool:
    offset, (buffer, volatile, *_) = load.args[0], load.detail
    return not volatile and buffer.first <= offset.low <= offset.high <= buffer.last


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


def offset_of(access: Node) -> Node:
    return access.args[0 if access.op == "load" else 1]


def buffer_of(access: Node) -> Buffer:
    return access.detail.buffer if access.op == "load" else access.detail.target


def is_access(node: Node) -> bool:
    return node.op in ("load", "store", "update")


def is_rectangular(node: Node) -> bool:
    """A reducer or an effect whose axes may be taken in any order."""
    over = node.detail
    if not isinstance(over, BinderInfo) or over.ordered or node.op in ("argmin", "argmax", "ranks"):
        return False
    return all(axis.exact and axis.kind == "loop" for axis in over.axes)


def is_product(node: Node) -> bool:
    """A square is none: its root is computed first."""
    return node.op in ("mul", "mulz") and node.args[0] is not node.args[1]


def is_long_reducer(node: Node) -> bool:
    return node.is_reducer and volume(node.detail.axes) > SMALL_EXTENT
