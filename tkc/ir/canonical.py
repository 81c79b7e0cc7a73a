"""Names for indices under which equal expressions are the same node.

    sum[j](x[i, j]) and sum[k](x[r, k])         both are sum[@](x[#0, @])

Precondition: two reducers share an index only if they have the same bounds and equally many loops inside them, so that
neither encloses the other, and no name is captured. Nothing else about an expression changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache

from tkc.ir import build
from tkc.ir.nodes import Expr, Index, Loop, Reduce
from tkc.ir.walk import fresh_name, nodes, with_children


class LoopNames:
    """Gives reducers over one range, with equally many loops inside them, one index."""

    def __init__(self, taken: Iterable[Index] = (), keep_stems: bool = True) -> None:
        self.taken, self.keep_stems = {index.name for index in taken}, keep_stems
        self.chosen: dict[tuple[Expr, Expr, int], Index] = {}
        self.heights: dict[Expr, int] = {}

    def renamed(self, root: Expr, free: Mapping[Index, Index]) -> Expr:
        for node in nodes(root):
            below = max((self.heights[child] for child in node.children), default=0)
            self.heights[node] = below + (len(node.loops) if isinstance(node, Reduce) else 0)
        return self._visit(root, free, {})

    def _visit(self, node: Expr, names: Mapping[Index, Index], done: dict[Expr, Expr]) -> Expr:
        if node not in done:
            if isinstance(node, Index):
                done[node] = names.get(node, node)
            elif isinstance(node, Reduce):
                done[node] = self._visit_reducer(node, names, done)
            else:
                done[node] = with_children(node, [self._visit(child, names, done) for child in node.children])
        return done[node]

    def _visit_reducer(self, node: Reduce, names: Mapping[Index, Index], done: dict[Expr, Expr]) -> Expr:
        inner, loops = dict(names), []
        for place, loop in enumerate(node.loops):
            start, stop = self._visit(loop.start, inner, {}), self._visit(loop.stop, inner, {})
            key = (start, stop, self.heights[node] - place)
            if key not in self.chosen:
                stem = loop.index.name.rstrip("0123456789") if self.keep_stems else "@"
                self.chosen[key] = Index(fresh_name(stem, self.taken))
                self.taken.add(self.chosen[key].name)
            inner[loop.index] = self.chosen[key]
            loops.append(Loop(self.chosen[key], start, stop))
        inside: dict[Expr, Expr] = {}
        body, condition = self._visit(node.body, inner, inside), self._visit(node.condition, inner, inside)
        rank = node.rank and self._visit(node.rank, names, done)
        return build.reduce(node.op, loops, body, condition, rank, node.ordered)


def free_in_order(node: Expr) -> list[Index]:
    """By first use, which renaming does not change."""
    return [part for part in nodes(node) if isinstance(part, Index) and part in node.free]


@lru_cache(maxsize=1024)
def canonical(node: Expr, like: Expr | None = None) -> Expr:
    """The same for all expressions that differ only in the names of their indices, numbered as in `like`."""
    free = {index: Index(f"#{place}") for place, index in enumerate(free_in_order(like or node))}
    return LoopNames(keep_stems=False).renamed(node, free)
