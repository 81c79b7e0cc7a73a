"""Spells a kernel's batch out as a fixed number of axes, for a caller whose arrays have those.

    y[b, d] = x[b, d] * g[b, d]    ->    y[b1, b2, d] = x[b1, b2, d] * g[b2, d]       if `g` lacks the first axis

Where the position in the batch is a number, it becomes the row-major one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tkc.ir import build, walk
from tkc.ir.nodes import BATCH, Array, Expr, Index, Kernel, Loop, Read, Reduce, Scan, Statement, Update
from tkc.ir.scopes import Names


def is_batch_loop(loop: Loop) -> bool:
    return loop.start is build.ZERO and loop.stop is BATCH


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(build.mul, factors, build.expr(1))


def with_batch_axes(kernel: Kernel, axes: Sequence[Expr], own: Mapping[str, Sequence[Expr]]) -> Kernel:
    """`own` has the extents that each argument has of `axes`: the last few, with 1 where it is broadcast.

    `BATCH` is left where it is a number, which is their product.
    """
    expander = _Expander(Names(kernel), axes, own)
    arrays = {array: replace(array, shape=expander.shape(array)) for array in kernel.arrays if BATCH in array.shape}
    steps = walk.map_statements(kernel.statements, expander.statement)
    parameters = tuple(replace(one, array=arrays.get(one.array, one.array)) for one in kernel.parameters)
    shifts = {name: len(extents) - 1 for name, extents in own.items()}
    sizes = (replace(one, axis=one.axis + shifts.get(one.parameter, 0)) for one in kernel.sizes)
    return replace(
        kernel,
        parameters=parameters,
        sizes=tuple(source for source in sizes if source.name != BATCH.name),
        statements=tuple(walk.with_arrays_renamed(step, arrays) for step in steps),
        results=tuple(arrays.get(array, array) for array in kernel.results),
    )


class _Expander:
    def __init__(self, names: Names, axes: Sequence[Expr], own: Mapping[str, Sequence[Expr]]) -> None:
        self.names, self.axes, self.own = names, axes, own
        self.indices: dict[Index, tuple[Index, ...]] = {}
        self.parts: dict[Expr, tuple[Index, ...]] = {}  # of each row-major position

    def shape(self, array: Array) -> tuple[Expr, ...]:
        if array.name in self.own:
            return *self.own[array.name], *array.shape[1:]
        return tuple(part for extent in array.shape for part in (self.axes if extent is BATCH else [extent]))

    def split(self, loops: Iterable[Loop]) -> tuple[tuple[Loop, ...], dict[Index, Expr]]:
        """The new loops, and the values of the indices that they replace."""
        found: list[Loop] = []
        values: dict[Index, Expr] = {}
        for loop in loops:
            if not is_batch_loop(loop):
                found.append(Loop(loop.index, *(walk.substitute(end, values) for end in (loop.start, loop.stop))))
                continue
            if loop.index not in self.indices:
                self.indices[loop.index] = tuple(Index(self.names.value(loop.index.name)) for _ in self.axes)
            position: Expr = build.ZERO
            for index, extent in zip(self.indices[loop.index], self.axes, strict=True):
                position = index if position is build.ZERO else build.add(build.mul(position, extent), index)
                found.append(Loop(index, build.ZERO, extent))
            values[loop.index], self.parts[position] = position, self.indices[loop.index]
        return tuple(found), values

    def reducer(self, node: Expr) -> Expr:
        """One that gives a position, or would be left without a loop, keeps its one index."""
        if not isinstance(node, Reduce) or node.op.startswith("arg") or not any(map(is_batch_loop, node.loops)):
            return node
        if not self.axes and all(map(is_batch_loop, node.loops)):
            return node
        loops, values = self.split(node.loops)
        body, condition = (walk.substitute(part, values) for part in (node.body, node.condition))
        return build.reduce(node.op, loops, body, condition, node.rank, node.ordered)

    def unravelled(self, position: Expr) -> Sequence[Expr]:
        if position in self.parts:
            return self.parts[position]
        steps = (build.apply("floordiv", position, product(self.axes[n + 1 :])) for n in range(len(self.axes)))
        return [build.apply("mod", step, self.axes[n]) if n else step for n, step in enumerate(steps)]

    def subscripts(self, array: Array, given: Sequence[Expr]) -> tuple[Expr, ...]:
        if (own := self.own.get(array.name)) is not None:
            parts = self.unravelled(given[0])[len(self.axes) - len(own) :]
            kept = (build.ZERO if extent is build.ONE else part for part, extent in zip(parts, own, strict=True))
            return *kept, *given[1:]
        pairs = zip(given, array.shape, strict=True)
        return tuple(part for one, extent in pairs for part in (self.unravelled(one) if extent is BATCH else [one]))

    def read(self, node: Expr) -> Expr:
        return (
            replace(node, subscripts=self.subscripts(node.array, node.subscripts)) if isinstance(node, Read) else node
        )

    def statement(self, statement: Statement) -> Statement:
        loops, values = self.split(walk.loops_of(statement))
        if isinstance(statement, Update):
            statement = replace(statement, loops=loops)
        else:
            statement = replace(statement, indices=tuple(loop.index for loop in loops))
        if isinstance(statement, Scan):
            parts = ((self.indices[index] if index in values else [index], back) for index, back in statement.order)
            statement = replace(statement, order=tuple((index, back) for many, back in parts for index in many))
        statement = walk.map_expressions(
            statement, lambda root: walk.rewrite(walk.rewrite(walk.substitute(root, values), self.reducer), self.read)
        )
        if isinstance(statement, Update):
            return replace(statement, subscripts=self.subscripts(statement.array, statement.subscripts))
        return statement
