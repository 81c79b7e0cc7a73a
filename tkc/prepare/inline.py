"""Recomputes, rather than stores, the temporaries that could far outgrow a kernel's arguments and results.

    d[i, j] = sum[c](x[i, c] * y[j, c])
    r[i] = min[j](d[i, j])                      r[i] = min[j](sum[c](x[i, c] * y[j, c]))

Precondition: the temporary is a definition that is no result and that no update continues. Its formula replaces the
read whole, with its conversions, and a checked read keeps its test. Where its last bits decide a comparison, a
winner or a rounding, `order_compared` has marked its sums `ordered`, so that every read gives the same bits.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.nodes import (
    Apply,
    Array,
    Define,
    Expr,
    Index,
    Kernel,
    Read,
    Reduce,
    Select,
    Statement,
    Update,
    leaves,
)
from tkc.ir.primitives import COMPARISONS
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.storage import is_storable
from tkc.ir.types import NARROW
from tkc.ir.walk import arrays_in, expressions, map_expressions, nodes, reachable, rewrite, substitute

_DISCONTINUOUS = (*COMPARISONS, "floor", "ceil", "round", "sign", "floordiv", "mod", *NARROW)


def inline_large(kernel: Kernel) -> Kernel:
    if not (large := large_temporaries(kernel)):
        return kernel
    inliner = _Inliner(Names(kernel))
    for statement in leaves(kernel.statements):
        inliner.add(statement, statement.array in large)
    return replace(kernel, statements=tuple(inliner.statements))


def large_temporaries(kernel: Kernel) -> set[Array]:
    stored = {*kernel.results, *(one.previous for one in kernel.statements if isinstance(one, Update))}
    return {
        statement.array
        for statement in kernel.statements
        if isinstance(statement, Define)
        and statement.array not in stored
        and not is_storable(_unranked_shape(statement), kernel)
    }


def _unranked_shape(statement: Define) -> list[Expr]:
    """An axis of ranks does not count, since finding one rank stores all those before it."""
    value, axes = statement.value, zip(statement.indices, statement.array.shape, strict=True)
    return [extent for index, extent in axes if not (isinstance(value, Reduce) and value.rank == index)]


def _picks_a_winner(statement: Statement) -> bool:
    return any(isinstance(node, Reduce) and node.op in ("argmin", "argmax") for node in nodes(statement.value))


def order_compared(kernel: Kernel) -> Kernel:
    """Marks as `ordered` the sums and products that will be both compared and computed more than once."""
    large, compared, marked = large_temporaries(kernel), set[Array](), []
    for statement in reversed(leaves(kernel.statements)):
        # The adjoint of `min=`, `max=` and `*=` finds an argmin by comparing each term with the least.
        has_argmin = isinstance(statement, Update) and statement.op in ("min", "max", "prod")
        breaks_ties = has_argmin and statement.array.type.is_float
        if breaks_ties or (statement.array in large and (statement.array in compared or _picks_a_winner(statement))):
            statement = replace(statement, value=rewrite(statement.value, as_ordered))
            compared.update(arrays_in(statement.value))
        if large:
            compared.update(arrays_in(*(arg for node in nodes(*expressions(statement)) for arg in _compared(node))))
        marked.append(statement)
    return replace(kernel, statements=tuple(reversed(marked)))


def _compared(node: Expr) -> tuple[Expr, ...]:
    if not isinstance(node, Apply) or not node.args[0].type.is_float:
        return ()
    if node.op in COMPARISONS and any(build.is_const(arg, end) for arg in node.args for end in (-math.inf, math.inf)):
        return ()  # like `isfinite`, it does not depend on the last bits
    return node.args if node.op in _DISCONTINUOUS or (node.op == "cast" and not node.type.is_float) else ()


def as_ordered(node: Expr, reason: str = "compared") -> Expr:
    if isinstance(node, Reduce) and node.type.is_float and node.op not in ("min", "max"):
        return replace(node, ordered=reason)
    return node


class _Inliner:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.statements: list[Statement] = []
        self.definitions: dict[Array, Define] = {}
        self.probes: dict[tuple[Array, int], Array] = {}

    def add(self, statement: Statement, is_large: bool) -> None:
        self.probes.clear()  # an earlier statement may lie in a loop that has ended
        inlined = map_expressions(statement, lambda root: rewrite(root, self.expanded))
        statement = statement if inlined == statement else unshadowed(inlined)
        if is_large and isinstance(statement, Define):
            self.definitions[statement.array] = statement
        else:
            self.statements.append(statement)

    def expanded(self, node: Expr) -> Expr:
        if not isinstance(node, Read) or node.array not in self.definitions:
            return node
        definition = self.definitions[node.array]
        at = dict(zip(definition.indices, node.subscripts, strict=True))
        if not node.checked:
            value = substitute(definition.value, at)
            return value if all(isinstance(one, Index) for one in node.subscripts) else rewrite(value, _simplified)
        value = substitute(rewrite(definition.value, _checked), at)
        for axis, (index, extent) in enumerate(zip(definition.indices, node.array.shape, strict=True)):
            if not _always_checks(definition.value, index, extent):
                failure = build.read(self.probe(node.array, axis), [at[index]], checked=True)
                value = build.select(build.within(at[index], 0, extent), value, failure)
        return value

    def probe(self, array: Array, axis: int) -> Array:
        """A vector as long as one axis of `array`, there to be read out of range."""
        if (array, axis) not in self.probes:
            self.probes[array, axis] = self.names.array(f"{array.name}_axis{axis}", array.type, [array.shape[axis]])
            self.statements.append(self.names.filled(self.probes[array, axis]))
        return self.probes[array, axis]


def _simplified(node: Expr) -> Expr:
    return replace(node, subscripts=tuple(map(simplify_int, node.subscripts))) if isinstance(node, Read) else node


def _checked(node: Expr) -> Expr:
    return replace(node, checked=True) if isinstance(node, Read) and node.subscripts else node


def _always_checks(value: Expr, index: Index, extent: Expr) -> bool:
    """Whether every evaluation reads an axis of this extent at `index`."""
    reads = (node for node in reachable([value], _always_evaluated) if isinstance(node, Read))
    return any((index, extent) in zip(read.subscripts, read.array.shape, strict=True) for read in reads)


def _always_evaluated(node: Expr) -> tuple[Expr, ...]:
    if isinstance(node, Select):
        return (node.condition,)
    return () if isinstance(node, Reduce) else node.children
