"""The body of a resident loop: statements, and further loops, whose counters are axes.

An access to an array that the loop writes has an `element` for its offset, which holds the subscripts one by one.
So the array can still be cut up among the blocks, and be moved to registers or to a block's own memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...graph.arithmetic import compute
from ...graph.build import binder, load_node, store_node
from ...graph.nodes import (
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Buffer,
    LoadInfo,
    Nest,
    Node,
    constant,
    graph_nodes,
    is_access,
    new_node,
)
from ...graph.rewrite import transform, with_detail
from ...graph.terms import sum_of
from ...trace.tracer import Pitch


class NotResident(Exception):
    """The loop has something that needs a launch of its own."""


class Statement(NamedTuple):
    """Effects, each carried out once for every point of `axes`."""

    axes: tuple[Axis, ...]
    effects: tuple[Node, ...]
    collides: bool = False  # its points may update one element, in any order
    summed: frozenset[Axis] = frozenset()  # it only adds up sums over these, so each block may add its own terms
    is_spread: bool = False  # all threads share it out, whichever of them own its elements

    @property
    def loads(self) -> list[Node]:
        return [node for node in graph_nodes(self.effects) if node.op == "load"]

    @property
    def read(self) -> set[Buffer]:
        return {load.buffer for load in self.loads}

    @property
    def written(self) -> set[Buffer]:
        return {effect.buffer for effect in self.effects}

    @property
    def is_sequential(self) -> bool:
        """Whether each point writes several elements, in order."""
        return any(effect.axes for effect in self.effects)

    def rewritten(
        self, rule: Callable[[Node], Node] | None = None, given: Mapping[Node, Node] | None = None
    ) -> Statement:
        return self._replace(effects=transform(self.effects, rule, given))


class Loop(NamedTuple):
    step: Axis  # counts up from 0
    length: Node
    usual_length: float
    body: Sequence[Item]


Item = Statement | Loop


def statements_in(items: Iterable[Item]) -> Iterator[Statement]:
    for item in items:
        yield from statements_in(item.body) if isinstance(item, Loop) else [item]


def loops_in(items: Iterable[Item]) -> Iterator[Loop]:
    for loop in (item for item in items if isinstance(item, Loop)):
        yield from (loop, *loops_in(loop.body))


def with_repeats(items: Iterable[Item], times: float = 1) -> Iterator[tuple[Statement, float]]:
    """Each statement, and about how often it runs."""
    for item in items:
        yield from with_repeats(item.body, times * item.usual_length) if isinstance(item, Loop) else [(item, times)]


def map_statements(items: Iterable[Item], change: Callable[[Statement], Iterable[Item]]) -> list[Item]:
    return [
        new
        for item in items
        for new in ([item._replace(body=map_statements(item.body, change))] if isinstance(item, Loop) else change(item))
    ]


def written_in(items: Iterable[Item]) -> set[Buffer]:
    return {buffer for statement in statements_in(items) for buffer in statement.written}


def read_in(items: Iterable[Item]) -> set[Buffer]:
    return {buffer for statement in statements_in(items) for buffer in statement.read}


def renamed(items: Iterable[Item], names: Mapping[Buffer, Buffer]) -> list[Item]:
    def rule(node: Node) -> Node:
        if not is_access(node) or node.buffer not in names:
            return node
        return with_detail(node, **{"buffer" if node.op == "load" else "target": names[node.buffer]})

    return map_statements(items, lambda statement: [statement.rewritten(rule)])


def width_of(buffer: Buffer) -> int:
    """The numbers in one element: the parts of a complex number, and those of a wide sum."""
    return (buffer.last + 1) // math.prod(buffer.shape)


def new_array(name: str, dtype: str, shape: Sequence[int], width: int = 1) -> Buffer:
    return Buffer(name, dtype, 0, width * math.prod(shape) - 1, shape=tuple(shape))


def array_like(buffer: Buffer, role: str) -> Buffer:
    return new_array(f"{buffer.name}_{role}", buffer.dtype, buffer.shape, width_of(buffer))


def element(subscripts: Iterable[Node], part: int = 0) -> Node:
    return new_node("element", tuple(subscripts), "int64", part)


def loaded(buffer: Buffer, subscripts: Iterable[Node], part: int = 0, mask: Node = TRUE) -> Node:
    return load_node(LoadInfo(buffer), element(subscripts, part), mask)


def stored(buffer: Buffer, subscripts: Iterable[Node], value: Node, part: int = 0) -> Node:
    return binder("store", BinderInfo((), buffer), value, element(subscripts, part), TRUE)


def copy_of(source: Buffer, target: Buffer, axes: Sequence[Axis] | None = None) -> Statement:
    """A subscript of an axis of one element is 0, here as everywhere."""
    axes = [Axis(f"k{place}", extent) for place, extent in enumerate(source.shape)] if axes is None else axes
    at = [axis if axis.extent > 1 else ZERO for axis in axes]
    effects = (stored(target, at, loaded(source, at, part), part) for part in range(width_of(source)))
    return Statement(tuple(axis for axis in axes if axis.extent > 1), tuple(effects))


def copying_nest(source: Buffer, target: Buffer) -> Nest:
    """For a launch of its own."""
    index = Axis("k", source.last + 1)
    return Nest(target.name, (index,), (store_node(target, index, load_node(LoadInfo(source), index)),))


def operation_of(node: Node) -> tuple[str, Sequence[Node]]:
    """Arithmetic on sizes gives a size, whose label still says how."""
    if node.op == "size" and isinstance(node.detail, tuple) and node.detail[0] in ("add", "mul"):
        return node.detail
    return node.op, node.args


def element_at(buffer: Buffer, offset: Node) -> Node:
    """Takes apart what `Elements.locate` has put together: each subscript times a pitch that names its axis."""
    if not math.prod(buffer.shape) or buffer.last < 0:
        raise NotResident
    width, longer = width_of(buffer), [axis for axis, extent in enumerate(buffer.shape) if extent > 1]
    terms: dict[int | None, list[Node]] = {}  # the axis whose elements are neighbours has no such pitch
    pending, rest = [offset], 0
    while pending:
        op, args = operation_of(term := pending.pop())
        position, pitch = args if op == "mul" else (constant(1), term)
        if op == "add":
            pending += args[::-1]
        elif op == "const":
            rest += term.low
        elif isinstance(pitch.detail, Pitch):
            terms.setdefault(pitch.detail.axis, []).append(position)
        elif width == 1 or (op == "mul" and pitch is constant(width)):
            terms.setdefault(None, []).append(term if width == 1 else position)
        else:
            raise NotResident
    terms |= {axis: [*terms.get(None, ()), constant(rest // width)] for axis in longer[-1:]}
    subscripts = (sum_of(terms.get(axis, [ZERO])) if axis in longer else ZERO for axis in range(len(buffer.shape)))
    return element(subscripts, rest % width)


def dense_offset(access: Node) -> Node:
    """The offset that an access has in its array as it was traced."""
    if access.offset.op != "element":
        return access.offset
    offset = ZERO
    for subscript, extent in zip(access.offset.args, access.buffer.shape, strict=True):
        offset = compute("add", compute("mul", offset, extent), subscript)
    return compute("mul", offset, width_of(access.buffer))
