"""Says whether a stage of a stencil is better computed again at each read than passed through memory.

    t[i] = x[i + 1] - x[i];  y[i] = t[i + 1] * t[i]         y[i] = (x[i + 2] - x[i + 1]) * (x[i + 1] - x[i])

Each reader must go over the same grid, so the answer is the same at all sizes. Costs are in additions for one point.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from functools import partial

from tkc.ir import build
from tkc.ir.affine import as_affine, simplify_int
from tkc.ir.nodes import Apply, Array, Const, Define, Expr, Index, Loop, Read, Reduce
from tkc.ir.primitives import COMPARISONS, PRIMITIVES
from tkc.ir.types import INT
from tkc.ir.walk import is_static, loops_of, nodes, reads_data, rewrite, substitute
from tkc.parallel.periodic import with_wraps_joined

_STREAM = 24  # an entry that comes from memory, or goes there
_READ = 3  # one that a neighbour has brought into the cache
_FOLD = 4  # a subscript that is wrapped, clamped or reflected, and so keeps neighbours from sharing an access
_MOST_NODES = 800
_FOLDS = ("wrap", "clamp", "reflect")


def value_at(stage: Define, subscripts: Iterable[Expr], loops: Collection[Loop]) -> Expr:
    """With its subscripts in normal form, so that the reads which neighbours have in common are equal."""
    value = substitute(stage.value, dict(zip(stage.indices, subscripts, strict=True)))
    return rewrite(value, partial(_normal, loops))


def _normal(loops: Collection[Loop], node: Expr) -> Expr:
    if not isinstance(node, Apply) or node.args[0].type != INT or not is_static(node) or node.op in COMPARISONS:
        return node
    if node.op != "wrap":
        return simplify_int(node) if as_affine(node) else node
    return with_wraps_joined(loops, node)


def _short_loops(statement: Define) -> dict[Index, int]:
    """Those of a literal length, with that."""
    loops = [*loops_of(statement), *(loop for n in nodes(statement.value) if isinstance(n, Reduce) for loop in n.loops)]
    lengths = [(loop.index, simplify_int(build.sub(loop.stop, loop.start))) for loop in loops]
    long = {index for index, length in lengths if not isinstance(length, Const)}
    return {index: int(n.value.real) for index, n in lengths if isinstance(n, Const) and index not in long}


def is_neighbour(read: Read, around: Collection[Index], reader: Define) -> bool:
    """Whether the read follows the long loops around it, each by a subscript of its own."""
    short, followed = _short_loops(reader), list[Index]()
    for subscript in read.subscripts:
        is_folded = isinstance(subscript, Apply) and subscript.op in _FOLDS
        if not (form := as_affine(subscript.children[0] if is_folded else subscript)):
            return False
        long = [index for index in form.terms if index not in short]
        if len(long) > 1 or not all(build.is_const(form.terms[index], 1) for index in long):
            return False
        followed += long
    return len(followed) == len(set(followed)) > 0 and set(followed) == set(around) - short.keys()


def cost_of_point(statement: Define, stage: Define) -> float:
    """For a point of the stage's grid. Arrays with fewer long axes stay in the cache."""
    parts, short = list(nodes(statement.value)), _short_loops(statement)
    if len(parts) > _MOST_NODES:
        return math.inf
    arrays = {statement.array, *(node.array for node in parts if isinstance(node, Read))}
    streams = sum(_entries_of_point(array) for array in arrays if _long_axes(array) >= _long_axes(stage.array))
    return _STREAM * streams + sum(
        _cost(node) * math.prod(short.get(index, 1) for index in node.free) for node in parts
    )


def _cost(node: Expr) -> int:
    if isinstance(node, Read):
        return _STREAM if any(map(reads_data, node.subscripts)) else _READ
    if isinstance(node, Apply) and node.op in _FOLDS:
        return _FOLD
    if isinstance(node, Apply) and node.op in PRIMITIVES:
        return 0 if as_affine(node) else PRIMITIVES[node.op].cost
    return int(bool(node.children))


def _entries_of_point(array: Array) -> int:
    return math.prod(int(extent.value.real) for extent in array.shape if isinstance(extent, Const))


def _long_axes(array: Array) -> int:
    return sum(not isinstance(extent, Const) for extent in array.shape)
