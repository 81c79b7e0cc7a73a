"""A traced nest: a graph of real scalar operations over loop axes, with the sizes of one call.

Nodes are interned, and integers carry their range. Sizes and strides are `size` nodes, whose value the
planner sees and the compiled code receives as a parameter, so one routine serves many shapes.

    x * 1  ->  x      absent * x  ->  absent      i < N  ->  True, for i in 0:N

Precondition: a fold gives the value that the operation would, in its own dtype. Real constants are folded only with
each other, never regrouped. An integer whose range may wrap around has none, and what may raise an error is never
folded away. Only `absent`, which stands for no term at all, cancels an infinity.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count as counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

INT_LOW, INT_HIGH = -(2**63), 2**63 - 1
SMALL_EXTENT = 16  # up to which a size is a constant of the compiled code
EFFECTS = ("store", "update", "alarm", "collect")  # an alarm sets a flag; see columns.py for the last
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
    steps: int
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


def load_node(reach: LoadInfo, offset: Node, mask: Node = TRUE) -> Node:
    dtype = reach.buffer.dtype
    if mask is FALSE:
        return constant(0, "float32" if dtype == "bfloat16" else dtype)
    span = (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if "int" in dtype else ()
    return new_node("load", (offset, mask), dtype, reach, span)


def identity_of(op: str, dtype: str) -> Node:
    if op in ("sum", "prod"):
        return constant(op == "prod", dtype)
    if dtype.startswith("float"):
        return constant(math.inf if op.endswith("min") else -math.inf, dtype)
    return constant(INT_HIGH if op.endswith("min") else INT_LOW)


def binder(
    op: str, over: BinderInfo, value: Node, position: Node, mask: Node, counts: Sequence[Node] | None = None
) -> Node:
    """A reducer or an effect. Over no axes a reducer is its one term."""
    args = (value, position, mask, *([axis.count for axis in over.axes] if counts is None else counts))
    if op in EFFECTS:
        return new_node(op, args, "void", over)
    empty = mask is FALSE or any(axis.extent <= 0 for axis in over.axes)
    if op == "cprod" and empty:
        return constant(over.part == 0, value.dtype)
    if op in ("cprod", "ranks"):
        is_position = op == "ranks" and over.part % 2
        return new_node(op, args, "int64" if is_position else value.dtype, over)
    if op.startswith("arg"):
        if empty or not over.axes:
            return compute("select", FALSE if empty else mask, position, constant(-1))
        always_found = mask is TRUE and all(axis.exact for axis in over.axes)
        return new_node(op, args, "int64", over, (position.low if always_found else -1, position.high))
    if value.op == "absent" and op == "sum":
        return value
    if empty or not over.axes:
        return compute("select", FALSE if empty else mask, value, identity_of(op, value.dtype))
    return new_node(op, args, value.dtype, over)


def reducer(op: str, axes: Iterable[Axis], value: Node, mask: Node = TRUE, position: Node = ZERO) -> Node:
    return binder(op, BinderInfo(tuple(axes)), value, position, mask)


def rebind(node: Node, axes: Iterable[Axis], counts: Sequence[Node] | None = None, mask: Node = TRUE) -> Node:
    """The same reducer or effect over other axes, and only where `mask` holds too."""
    value, position, own = node.args[:3]
    return binder(node.op, node.detail._replace(axes=tuple(axes)), value, position, conjoin(own, mask), counts)


def with_detail(node: Node, **changes: Any) -> Node:
    """A load, a reducer or an effect with other fields of its detail."""
    return new_node(node.op, node.args, node.dtype, node.detail._replace(**changes), (node.low, node.high))


def convert(node: Node, dtype: str) -> Node:
    if node.dtype == dtype:
        return node
    if node.op == "absent" and dtype.startswith("float"):
        return absent(dtype)
    if node.op == "const" and dtype in ("float32", "float64", "int64") and (dtype != "int64" or node.low == node.high):
        return constant(node.detail, dtype)
    span = (0, 1) if node.dtype == "bool" else (node.low, node.high)
    return new_node("cast", (node,), dtype, None, span if dtype == "int64" else ())


def conditions_of(mask: Node) -> list[Node]:
    if mask.op == "and":
        return conditions_of(mask.args[0]) + conditions_of(mask.args[1])
    return [] if mask is TRUE else [mask]


def conjoin(*masks: Node) -> Node:
    result = TRUE
    for condition in dict.fromkeys(part for mask in masks for part in conditions_of(mask)):
        if condition is FALSE:
            return FALSE
        result = condition if result is TRUE else new_node("and", (result, condition), "bool")
    return result


def compute(op: str, *operands: Node | int) -> Node:
    """An operation of the loop IR, an elementary function, or `mulz`, on operands of one dtype."""
    args = tuple(arg if isinstance(arg, Node) else constant(arg) for arg in operands)
    if op == "and":
        return conjoin(*args)
    dtype = "bool" if op in COMPARE else args[-1].dtype
    if op == "select":
        return select_node(*args)
    if args[-1].dtype == "bool":
        if op == "not" and args[0].op == "const":
            return constant(not args[0].detail, "bool")
        if op == "or" and (TRUE in args or FALSE in args):
            return TRUE if TRUE in args else args[args[0] is FALSE]
        return new_node(op, args, dtype)
    return integer_node(op, args) if args[-1].dtype == "int64" else float_node(op, args, dtype)


def select_node(condition: Node, then: Node, otherwise: Node) -> Node:
    if condition.op == "const":
        return then if condition.detail else otherwise
    if then is otherwise and not condition.risky:
        return then
    if then.op == "load" and equals(otherwise, 0) and then.args[1] is condition:
        return then
    span = (min(then.low, otherwise.low), max(then.high, otherwise.high))
    return new_node("select", (condition, then, otherwise), then.dtype, None, span)


def float_node(op: str, args: tuple[Node, ...], dtype: str) -> Node:
    first, last = args[0], args[-1]
    if first.op == "absent" or last.op == "absent":
        if op in ("mul", "mulz", "neg") or (op in ("div", "sin") and first.op == "absent"):
            return absent(dtype)
        if op in ("add", "sub"):
            return first if last.op == "absent" else last if op == "add" else compute("neg", last)
        if op in ("exp", "cos"):
            return constant(1, dtype)
    if op in ("add", "sub", "mul", "neg") and all(arg.op == "const" for arg in args):
        return constant(getattr(operator, op)(*(arg.detail for arg in args)), dtype)
    if op == "neg" and first.op == "neg":
        return first.args[0]
    if op in ("mul", "mulz"):
        for factor, other in (args, args[::-1]):
            if factor.op == "const" and abs(factor.detail) == 1:
                return other if factor.detail == 1 else compute("neg", other)
            if factor.op == "const" and 0 < abs(factor.detail) < math.inf:
                op = "mul"
    return new_node(op, args, dtype)


def separable_sum(first: Node, second: Node) -> Node:
    """An addition whose operands an enclosing sum may take as terms of its own, since their sizes bound its error."""
    total = compute("add", first, second)
    is_new = total.op == "add" and total.args == (first, second) and total.dtype != "int64"
    return new_node("add", total.args, total.dtype, "separable") if is_new else total


def is_separable(node: Node) -> bool:
    return node.op == "add" and node.detail == "separable"


def integer_node(op: str, args: tuple[Node, ...]) -> Node:
    a, b = args[0], args[-1]
    op = "mul" if op == "mulz" else op
    if op in COMPARE:
        gaps = {a.low - b.high, a.high - b.low} | ({0} if a.low <= b.high and b.low <= a.high else set())
        outcomes = {COMPARE[op](gap, 0) for gap in gaps}
        decided = len(outcomes) == 1 and not a.risky and not b.risky
        return constant(outcomes.pop(), "bool") if decided else new_node(op, args, "bool")
    if all(map(is_known, args)):
        value = constant(INTEGER_FOLDS[op](*(arg.low for arg in args)))
        if all(arg.op == "const" for arg in args) or (op == "mul" and ZERO in args):
            return value
        return size_node((op, args), value.low)
    if (op in ("add", "sub") and b is ZERO) or (op in ("mul", "floordiv", "quotient") and equals(b, 1)):
        return a
    if (op == "add" and a is ZERO) or (op == "mul" and equals(a, 1)):
        return b
    if op == "mul" and ZERO in args and not a.risky and not b.risky:
        return ZERO
    if op in ("floordiv", "mod") and a.low >= 0 and b.low > 0:
        op = "quotient" if op == "floordiv" else "remainder"
    return new_node(op, args, "int64", None, integer_span(op, a, b))


INTEGER_FOLDS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("floordiv", "quotient"), lambda a, b: a // b if b else 0),
    **dict.fromkeys(("mod", "remainder"), lambda a, b: a % b if b else 0),
    "min": min,
    "max": max,
}


def integer_span(op: str, a: Node, b: Node) -> Sequence[int]:
    if op in ("mod", "remainder"):
        return (0, b.high - 1) if b.low > 0 else ()
    if op in ("neg", "abs"):
        return (-a.high, -a.low) if op == "neg" else (0, max(-a.low, a.high))
    if op not in INTEGER_FOLDS or (op == "floordiv" and b.low <= 0):
        return ()
    corners = [INTEGER_FOLDS[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return min(corners), max(corners)


def with_args(node: Node, args: Sequence[Node]) -> Node:
    if tuple(args) == node.args:
        return node
    if isinstance(node.detail, BinderInfo):
        return binder(node.op, node.detail, args[0], args[1], args[2], args[3:])
    if node.op == "load":
        return load_node(node.detail, *args)
    if node.op == "cast":
        return convert(args[0], node.dtype)
    if is_separable(node):
        return separable_sum(*args)
    if node.op in ("check", "ranked", "previous", "stage", "aside", "support", "exchange", "foreseen"):
        return new_node(node.op, tuple(args), node.dtype, node.detail, (node.low, node.high))
    return compute(node.op, *args)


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


def transform(
    roots: Sequence[Node], rule: Callable[[Node], Node] | None = None, given: Mapping[Any, Node] | None = None
) -> tuple[Node, ...]:
    """Replace the nodes in `given`, and apply `rule` to all others from the bottom up."""
    done: dict[Node, Node] = dict(given or {})
    for node in graph_nodes(roots, lambda node: node not in done):
        if node not in done:
            rebuilt = with_args(node, [done[arg] for arg in node.args])
            done[node] = rule(rebuilt) if rule else rebuilt
    return tuple(done[root] for root in roots)


def substituted(roots: Sequence[Node], values: Mapping[Axis, Node]) -> tuple[Node, ...]:
    """Replace axes where they are free."""
    done: dict[Any, Node] = dict(values)

    def is_plain(node: Node) -> bool:
        return not isinstance(node.detail, BinderInfo) or values.keys().isdisjoint(node.detail.axes)

    for node in graph_nodes(roots, lambda node: is_plain(node) and not node.free.isdisjoint(values)):
        if node.free.isdisjoint(values):
            done[node] = node
        elif not is_plain(node):
            done[node] = with_args(node, substituted(node.args, {a: v for a, v in values.items() if a in node.free}))
        elif node not in done:
            done[node] = with_args(node, [done[arg] for arg in node.args])
    return tuple(done[root] for root in roots)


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


def row_major(positions: Sequence[Node], axes: Sequence[Axis]) -> Node:
    offset, stride = ZERO, constant(1)
    for position, axis in zip(reversed(positions), reversed(axes), strict=True):
        offset = compute("add", compute("mul", position, stride), offset)
        stride = compute("mul", stride, axis.extent if axis.extent <= SMALL_EXTENT else axis.count)
    return offset


def previous_step(store: Node) -> Node:
    """What `store` wrote in the step of its scan before this one."""
    return new_node("previous", (store.args[1],), store.args[0].dtype, store.detail.target)


def store_node(buffer: Buffer, offset: Node, value: Node, mask: Node = TRUE) -> Node:
    return binder("store", BinderInfo((), buffer), convert(value, buffer.dtype), offset, mask)


def alarm_node(flag: Buffer, condition: Node, axes: Iterable[Axis] = ()) -> Node:
    """Sets the flag if the condition holds anywhere."""
    return binder("alarm", BinderInfo(tuple(axes), flag), constant(1), ZERO, condition)


def update_node(op: str, buffer: Buffer, offset: Node, value: Node, mask: Node = TRUE) -> Node:
    return binder("update", BinderInfo((), buffer, op), convert(value, buffer.dtype), offset, mask)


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


def replaced(nest: Nest, nodes: dict[Node, Node]) -> Nest:
    return nest._replace(effects=transform(nest.effects, given=nodes))
