"""A scan's transition from one state to the next, as a map that composes.

The map is linear either in sums and products, or in a minimum or maximum and sums:

    h = a * h + b  is the row (a, b)            h = max(h + a, b)  is the row (a, b) too
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from .arithmetic import compute, identity_of
from .nodes import Node, constant

Row = tuple[Node, ...]  # a coefficient for each part of the state, then a constant


class NotLinear(Exception):
    pass


class Semiring(NamedTuple):
    """A map is a row for each part of the state. A complex state has two."""

    op: str  # sum, min or max
    dtype: str

    @property
    def zero(self) -> Node:
        return identity_of(self.op, self.dtype)

    @property
    def one(self) -> Node:
        return constant(self.op == "sum", self.dtype)

    def plus(self, a: Node, b: Node) -> Node:
        return b if a is self.zero else a if b is self.zero else compute("add" if self.op == "sum" else self.op, a, b)

    def times(self, a: Node, b: Node) -> Node:
        if self.zero in (a, b):
            return self.zero
        return b if a is self.one else a if b is self.one else compute("mul" if self.op == "sum" else "add", a, b)

    def identity(self, size: int) -> list[Row]:
        return [tuple(self.one if m == n else self.zero for n in range(size + 1)) for m in range(size)]

    def dot(self, row: Sequence[Node], column: Sequence[Node]) -> Node:
        return reduce(self.plus, map(self.times, row[::-1], column[::-1]))

    def applied(self, transition: Sequence[Row], state: Sequence[Node]) -> list[Node]:
        return [self.dot(row, [*state, self.one]) for row in transition]

    def composed(self, first: Sequence[Row], then: Sequence[Row]) -> list[Row]:
        columns = list(zip(*first, (*[self.zero] * len(first), self.one), strict=True))
        return [tuple(self.dot(row, column) for column in columns) for row in then]

    def transition_of(self, values: Sequence[Node], state: Sequence[Node]) -> list[Row]:
        """The map that gives `values`. Raises NotLinear if there is none."""
        units = dict(zip(state, self.identity(len(state)), strict=True))
        adds, scales = (("add",), ("mul", "mulz")) if self.op == "sum" else ((self.op,), ("add",))

        def each(change: Callable[[Node], Node], row: Row) -> Row:
            return tuple(entry if entry is self.zero else change(entry) for entry in row)

        @cache
        def row_of(node: Node) -> Row:
            if not node.volatile:
                return (*[self.zero] * len(state), self.zero if node.op == "absent" else node)
            if node in units:
                return units[node]
            if node.is_reducer or node.dtype != self.dtype:
                raise NotLinear
            op, first, last = node.op, node.left, node.right
            if op in adds:
                return tuple(map(self.plus, row_of(first), row_of(last)))
            if op in scales and not (first.volatile and last.volatile):
                factor, other = (last, first) if first.volatile else (first, last)
                return each(lambda entry: self.times(factor, entry), row_of(other))
            if op == "select" and not first.volatile:
                return tuple(
                    compute(op, first, *pair) for pair in zip(row_of(node.then), row_of(node.otherwise), strict=True)
                )
            if op == "rounded":
                return row_of(first)
            if op == "sub" and (self.op == "sum" or not last.volatile):
                return row_of(compute("add", first, compute("neg", last)))
            if self.op == "sum" and op == "neg":
                return each(lambda entry: compute(op, entry), row_of(first))
            if self.op == "sum" and op == "div" and not last.volatile:
                return each(lambda entry: compute(op, entry, last), row_of(first))
            raise NotLinear

        return list(map(row_of, values))


def entrywise(change: Callable[..., Node], *transitions: Sequence[Row]) -> list[Row]:
    return [tuple(map(change, *rows)) for rows in zip(*transitions, strict=True)]
