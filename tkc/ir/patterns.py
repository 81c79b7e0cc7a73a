"""Finds the parts of a kernel that are the same but for the names of their indices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tkc.ir import walk
from tkc.ir.nodes import Apply, Expr, Index, Read, Reduce, Select


class Instance(NamedTuple):
    """`sum[d](q[i, d] * k[j, d])` and `sum[e](q[m, e] * k[n, e])` are one pattern, at `i, j` and at `m, n`."""

    pattern: int
    indices: tuple[Index, ...]  # the free ones, by first use


class Patterns:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._instances: dict[Expr, Instance] = {}

    def instance(self, root: Expr) -> Instance:
        if root not in self._instances:
            for node in walk.nodes(root):
                if node not in self._instances:
                    self._instances[node] = self._instance(node)
        return self._instances[root]

    def _instance(self, node: Expr) -> Instance:
        if isinstance(node, Index):
            return Instance(self._numbers.setdefault(Index, len(self._numbers)), (node,))
        children = [self._instances[child] for child in node.children]
        bound = [loop.index for loop in node.loops] if isinstance(node, Reduce) else []
        indices = list(dict.fromkeys([*bound, *(index for child in children for index in child.indices)]))
        key = _label(node), *((child.pattern, *map(indices.index, child.indices)) for child in children)
        return Instance(self._numbers.setdefault(key, len(self._numbers)), tuple(indices[len(bound) :]))

    def uses(self, roots: Iterable[Expr]) -> Counter[int]:
        """How often each pattern would be written, if each were spelt out only once."""
        uses: Counter[int] = Counter()
        pending = list(roots)
        while pending:
            pattern = self.instance(node := pending.pop()).pattern
            uses[pattern] += 1
            if uses[pattern] == 1:
                pending += node.children
        return uses


def _label(node: Expr) -> Hashable:
    """All that the text shows of a node, beside its children."""
    match node:
        case Read():
            return node.array
        case Apply():
            return node.op, node.type
        case Select():
            return Select
        case Reduce():
            return node.op, len(node.loops)
    return node
