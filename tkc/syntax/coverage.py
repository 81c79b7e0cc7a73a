"""Tells when every entry of a declared array has been written, in one statement or in pieces."""

from __future__ import annotations

from tkc.ir import build
from tkc.ir.nodes import Expr, Update
from tkc.ir.walk import is_fixed
from tkc.syntax.sizes import Sizes

_Box = tuple[tuple[Expr, Expr], ...]  # a start and a stop on each axis
_MOST_PIECES = 32


class Coverage:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.whole: set[str] = set()
        self._pieces: dict[str, list[_Box]] = {}

    def add(self, name: str, update: Update) -> None:
        """A scatter may reach any entry, and so counts as reaching all of that axis."""
        if name in self.whole or (update.op == "set" and update.condition is not build.TRUE):
            return
        loops = {loop.index: (loop.start, loop.stop) for loop in update.loops}
        ranges = []
        for subscript, extent in zip(update.subscripts, update.array.shape, strict=True):
            spread = (build.ZERO, extent) if subscript.free else (subscript, build.add(subscript, 1))
            ranges.append(next((ends for index, ends in loops.items() if index is subscript), spread))
        if not all(is_fixed(end) for ends in ranges for end in ends):
            return
        box = tuple((self.sizes.tidy(start), self.sizes.tidy(stop)) for start, stop in ranges)
        pieces = self._pieces.setdefault(name, [])
        while joined := next(((piece, both) for piece in pieces if (both := self._joined(piece, box))), None):
            pieces.remove(joined[0])
            box = joined[1]
        pieces[:] = [*pieces, box][-_MOST_PIECES:]
        if all(self._holds(ends, (build.ZERO, extent)) for ends, extent in zip(box, update.array.shape, strict=True)):
            self.whole.add(name)

    def forget(self, name: str) -> None:
        self.whole.discard(name)
        self._pieces.pop(name, None)

    def _holds(self, outer: tuple[Expr, Expr], inner: tuple[Expr, Expr]) -> bool:
        stop = build.apply("max", outer[1], 0)
        return self.sizes.at_least(inner[0], outer[0]) and self.sizes.at_least(stop, inner[1])

    def _joined(self, first: _Box, second: _Box) -> _Box | None:
        """Two boxes as one, if they touch along one axis and agree on the others."""
        differing = [axis for axis, pair in enumerate(zip(first, second, strict=True)) if pair[0] != pair[1]]
        for axis in differing if len(differing) == 1 else ():
            for (start, end), (middle, stop) in ((first[axis], second[axis]), (second[axis], first[axis])):
                if self.sizes.equal(end, middle):
                    return (*first[:axis], (start, stop), *first[axis + 1 :])
        return None
