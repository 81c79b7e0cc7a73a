"""Tells a piece of a cut `min` or `max` that has no terms from one whose best term is infinite."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tkc.ir import build
from tkc.ir.nodes import Array, Define, Kernel, Reduce, Statement
from tkc.ir.walk import without_dead_statements
from tkc.parallel.cuts import Cut


def census(kernel: Kernel, cuts: Iterable[Cut]) -> Kernel | None:
    """The contested results that a filter or an inner range may leave without terms, with 0 for every term.

    An update needs none: its existing value wins a tie, and every piece starts from that.
    """
    contested = {name for cut in cuts for name, op in cut.merges.items() if op in ("min", "max")}

    def counted(statement: Statement) -> Statement:
        if isinstance(statement, Define) and statement.array.name in contested and statement.array.type.is_float:
            assert isinstance(root := statement.value, Reduce)
            if root.condition is not build.TRUE or len(root.loops) > 1:
                results.append(statement.array)
                return replace(statement, value=replace(root, body=build.const(0, root.type)))
        return statement

    results: list[Array] = []
    statements = tuple(map(counted, kernel.statements))
    counting = replace(kernel, name=f"{kernel.name}_census", doc="", statements=statements, results=tuple(results))
    return without_dead_statements(counting) if results else None
