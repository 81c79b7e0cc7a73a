"""Makes one product of a step's sums that differ only in the block of an axis that they read, as a cell's gates do.

    c[i] = f(sum[j](w[i, j] * h[j]), sum[j](w[H + i, j] * h[j]))        gates[g] = sum[j](w[g, j] * h[j])
                                                                        c[i] = f(gates[i], gates[H + i])

Precondition: the blocks lie side by side from 0, and the index occurs in such a part only through the one subscript.
The part moves whole, and only if its reads are in bounds without the conditions around it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.canonical import canonical, free_in_order
from tkc.ir.nodes import Define, Expr, For, Index, Kernel, Loop, Read, Reduce, Step, Update
from tkc.ir.safety import is_safe
from tkc.ir.scopes import Names, is_rectangular
from tkc.ir.walk import holds_reducer, is_fixed, loops_of, map_blocks, nodes, reachable, replaced, with_children

_WHOLE = Index("@whole")
_LARGEST_PART = 100  # nodes; without a limit, a formula of n nodes takes n * n steps


def join_shifted_sums(kernel: Kernel) -> Kernel:
    if not kernel.states:
        return kernel
    names = Names(kernel)

    def block(steps: Sequence[Step], is_in_loop: bool = True) -> list[Step]:
        inner = [map_blocks(step, block) if isinstance(step, For) else step for step in steps]
        return _Joiner(inner, names).joined() if is_in_loop else inner

    return replace(kernel, statements=tuple(block(kernel.statements, is_in_loop=False)))


class _Part(NamedTuple):
    """A node as `formula`, with `subscript` in place of `_WHOLE`. That is `offset` plus an index in `0:size`."""

    formula: Expr
    subscript: Expr
    offset: Expr
    size: Expr
    extents: tuple[Expr, ...]  # of the formula's free indices

    @property
    def key(self) -> tuple[Expr, ...]:
        return canonical(self.formula), canonical(_WHOLE, like=self.formula), *self.extents


def _parts_of(node: Expr, stops: dict[Index, Expr]) -> Iterator[_Part]:
    below = list(islice(nodes(node), _LARGEST_PART + 1))
    if len(below) > _LARGEST_PART or not node.free <= stops.keys():
        return
    for subscript in dict.fromkeys(one for read in below if isinstance(read, Read) for one in read.subscripts):
        if len(subscript.free) == 1 and (index := next(iter(subscript.free))) in node.free:
            offset, formula = simplify_int(build.sub(subscript, index)), replaced(node, {subscript: _WHOLE})
            if is_fixed(offset) and index not in formula.free:
                extents = tuple(stops[index if one is _WHOLE else one] for one in free_in_order(formula))
                yield _Part(formula, subscript, offset, stops[index], extents)


class _Joiner:
    """For the steps of one block."""

    def __init__(self, steps: Sequence[Step], names: Names) -> None:
        self.steps, self.names = steps, names
        self.parts = {step.array: _parts_in(step) for step in steps if isinstance(step, Define | Update)}
        self.offsets: dict[tuple[Expr, ...], set[Expr]] = {}
        for part in (part for found in self.parts.values() for parts in found.values() for part in parts):
            self.offsets.setdefault(part.key, set()).add(part.offset)
        self.tables: dict[tuple[Expr, ...], Define | None] = {}
        self.result: list[Step] = []

    def joined(self) -> list[Step]:
        for step in self.steps:
            if isinstance(step, Define | Update):
                step = replace(step, value=self.visit(step.value, self.parts[step.array], {}))
            self.result.append(step)
        return self.result

    def visit(self, node: Expr, parts: Mapping[Expr, Sequence[_Part]], done: dict[Expr, Expr]) -> Expr:
        """Takes the largest part that has as many blocks as any inside it, so that no block is computed twice."""
        if node not in parts or node in done:
            return done.get(node, node)
        for part in parts[node]:
            inner = (len(self.offsets[one.key]) for below in nodes(node) for one in parts.get(below, ()))
            if len(self.offsets[part.key]) == max(inner) and (table := self.table(part)):
                at = [part.subscript if one is _WHOLE else one for one in free_in_order(part.formula)]
                return done.setdefault(node, build.read(table.array, _whole_last(part, at)))
        return done.setdefault(node, with_children(node, [self.visit(child, parts, done) for child in node.children]))

    def table(self, part: _Part) -> Define | None:
        if part.key not in self.tables:
            self.tables[part.key] = _table(part, self.offsets[part.key], self.names)
            self.result += filter(None, [self.tables[part.key]])
        return self.tables[part.key]


def _parts_in(statement: Define | Update) -> dict[Expr, list[_Part]]:
    stops = {one.index: one.stop for one in loops_of(statement) if one.start is build.ZERO and is_rectangular(one)}
    outside_reducers = reachable([statement.value], lambda node: () if isinstance(node, Reduce) else node.children)
    return {node: list(_parts_of(node, stops)) for node in filter(holds_reducer, outside_reducers)}


def _whole_last(part: _Part, items: Sequence[Expr]) -> list[Expr]:
    """Of one item for each free index of the formula."""
    pairs = sorted(zip(free_in_order(part.formula), items, strict=True), key=lambda pair: pair[0] is _WHOLE)
    return [item for _, item in pairs]


def _table(part: _Part, offsets: set[Expr], names: Names) -> Define | None:
    blocks = [simplify_int(build.mul(number, part.size)) for number in range(len(offsets) + 1)]
    if len(offsets) < 2 or offsets != set(blocks[:-1]) or part.formula.type.is_weak:
        return None
    whole, free = Index(names.value("g")), free_in_order(part.formula)
    indices = [*(one for one in free if one is not _WHOLE), whole]
    shape = [*_whole_last(part, part.extents)[:-1], blocks[-1]]
    value = replaced(part.formula, {_WHOLE: whole})
    if not is_safe(value, tuple(Loop(index, build.ZERO, stop) for index, stop in zip(indices, shape, strict=True))):
        return None
    return Define(names.array("gates", value.type, shape), tuple(indices), value)
