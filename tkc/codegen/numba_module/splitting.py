"""Gives a reduction to a scalar a parallel loop, by reducing chunks of its outermost range first.

    s = sum[i in 0:N](x[i])
    s_parts[chunk] = sum[i in chunk * size:min((chunk + 1) * size, N)](x[i]);  s = sum[chunk](s_parts[chunk])

Precondition: the reducer is evaluated whatever the data, its range follows from the sizes, and it has no rank or
fixed order; an argmin's range starts at 0. The number of chunks is fixed, so the bits do not depend on the machine.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tkc.codegen.numba_module.values import certain_children
from tkc.ir import build
from tkc.ir.nodes import Array, Define, Expr, Index, Loop, Reduce
from tkc.ir.scopes import is_rectangular, length
from tkc.ir.walk import fresh_name, index_names, reachable, with_children
from tkc.parallel.program import LoopNest

CHUNKS = 4096


def with_reductions_split(nests: Sequence[LoopNest], taken: set[str]) -> Iterator[LoopNest]:
    """The names of the new arrays avoid `taken`, and are added to it."""
    for nest in nests:
        if nest.parallel or not all(isinstance(one, Define) for one in nest.statements):
            yield nest
            continue
        waiting: list[Define] = []
        for statement in nest.statements:
            assert isinstance(statement, Define)
            if reducers := _splittable(statement.value):
                if waiting:
                    yield LoopNest((), tuple(waiting))
                parts, statement = _split(statement, reducers, taken)
                yield parts
                waiting = []
            waiting.append(statement)
        yield LoopNest((), tuple(waiting))


def _splittable(value: Expr) -> list[Reduce]:
    return [
        node
        for node in reachable([value], certain_children)
        if isinstance(node, Reduce) and not (node.rank or node.ordered or node.free)
        if is_rectangular(node.loops[0]) and not node.body.type.is_weak
        if not node.op.startswith("arg") or node.loops[0].start is build.ZERO
    ]


def _split(statement: Define, reducers: Sequence[Reduce], taken: set[str]) -> tuple[LoopNest, Define]:
    chunk = Index(fresh_name("chunk", index_names(statement.value, *statement.indices)))
    chunks = Loop(chunk, build.ZERO, build.const(CHUNKS))
    definitions: dict[Expr, Define] = {}
    merged: dict[Expr, Expr] = {}

    def stored(part: Reduce, at: Expr = chunk) -> Expr:
        if part not in definitions:
            array = Array(fresh_name(f"{statement.array.name}_parts", taken), part.type, (chunks.stop,))
            taken.add(array.name)
            definitions[part] = Define(array, (chunk,), part)
        return build.read(definitions[part].array, [at])

    for node in reducers:
        outer, *inner = node.loops
        size = build.apply("floordiv", build.add(build.apply("max", length(outer), 0), CHUNKS - 1), CHUNKS)
        start = build.add(outer.start, build.mul(chunk, size))
        own = Loop(outer.index, start, build.apply("min", build.add(start, size), outer.stop))
        part = replace(node, loops=(own, *inner))
        if node.op.startswith("arg"):
            has_terms = build.apply("ge", stored(part), 0)
            best = build.reduce(node.op, [chunks], stored(replace(part, op=node.op.removeprefix("arg"))), has_terms)
            merged[node] = build.select(build.apply("ge", best, 0), stored(part, best), -1)
        else:
            merged[node] = build.reduce(node.op, [chunks], stored(part))
    value = _substituted(statement.value, merged)
    return LoopNest((chunks,), tuple(definitions.values())), replace(statement, value=value)


def _substituted(node: Expr, new: dict[Expr, Expr]) -> Expr:
    """From the top down, so that a reducer is replaced whole, whatever it holds."""
    if node not in new:
        new[node] = with_children(node, [_substituted(child, new) for child in node.children])
    return new[node]
