"""Value numbering across nests: two nodes get one number if they are the same function of their axes.

    sum[d](x[i, d] * w[j, d])   and   sum[c](x[n, c] * w[h, c])      are one function, of (i, j) and of (n, h)

A size counts as its formula in the sizes of the call's class, and an array as the same wherever it is read.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ..sizes.symbolic import formula_of
from .nodes import Axis, Node, graph_nodes


class Numbered(NamedTuple):
    number: int  # higher than those of its operands
    axes: tuple[Axis, ...]  # its free ones, in an order that is the same for all nodes of that number


class ValueNumbers:
    def __init__(self) -> None:
        self.known: dict[Node, Numbered] = {}
        self.numbers: dict[Hashable, int] = {}

    def __call__(self, root: Node) -> Numbered:
        if root not in self.known:
            for node in graph_nodes([root], lambda node: node not in self.known):
                if node not in self.known:
                    self.known[node] = self.numbered(node)
        return self.known[root]

    def number(self, node: Node) -> int:
        return self(node).number

    def numbered(self, node: Node) -> Numbered:
        if isinstance(node, Axis):
            shape = formula_of(node.extent), node.exact, node.kind
            return Numbered(self.numbers.setdefault(shape, len(self.numbers)), (node,))
        args = [self.known[arg] for arg in node.args]
        axes = list(dict.fromkeys([*(axis for arg in args for axis in arg.axes), *node.axes]))
        detail = node.detail
        if node.is_binder:
            detail = tuple(map(axes.index, node.axes)), *detail[1:]
        elif node.op in ("size", "const"):
            detail = formula_of(node.high) if node.dtype == "int64" else repr(detail)
        key = node.op, node.dtype, detail, *((arg.number, *map(axes.index, arg.axes)) for arg in args)
        free = tuple(axis for axis in axes if axis in node.free)
        return Numbered(self.numbers.setdefault(key, len(self.numbers)), free)
