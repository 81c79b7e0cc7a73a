"""Moves a result's last axes inside its sum, where the terms of a row have something costly in common.

    for i, d:  y[i, d] = sum[j](exp(score(i, j)) * v[j, d])
    for i:  for j:  t = exp(score(i, j));  for d:  y[i, d] += t * v[j, d]

Precondition: the value is nothing but sums over the same terms, whose ranges and filter do not depend on those axes
and are safe to read even if the row is empty. The sums are only reordered.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkc.ir import build
from tkc.ir.nodes import Apply, Define, Expr, Loop, Reduce, bounds_of
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.safety import is_safe
from tkc.ir.walk import loops_of, nodes, per_node
from tkc.parallel.program import LoopNest

_COSTLY = 16  # additions


@per_node
def is_costly(node: Expr) -> bool:
    """Whether it holds a reducer or an elementary function."""
    is_function = isinstance(node, Apply) and node.op in PRIMITIVES and PRIMITIVES[node.op].cost >= _COSTLY
    return is_function or isinstance(node, Reduce) or any(map(is_costly, node.children))


def _as_one_sum(value: Expr) -> Reduce | None:
    if isinstance(value, Reduce):
        return value if value.op == "sum" and value.type.is_float and not value.ordered else None
    if isinstance(value, Apply) and value.op in ("add", "sub"):
        a, b = map(_as_one_sum, value.args)
        if a and b and (a.loops, a.condition) == (b.loops, b.condition):
            return replace(a, body=build.apply(value.op, a.body, b.body))
    return None


def row_sum(statement: Define, row: Sequence[Loop]) -> Reduce | None:
    """The statement's value as one sum, if it gains from having the loops of `row` inside it."""
    total, indices = _as_one_sum(statement.value), {loop.index for loop in row}
    if not total or not indices or any(part.free & indices for part in (*bounds_of(total.loops), total.condition)):
        return None
    outside = tuple(loop for loop in loops_of(statement) if loop.index not in indices)
    if not is_safe(replace(total, body=build.ONE), outside):
        return None
    summed, known = {loop.index for loop in total.loops}, set(statement.indices) - indices
    shared = (node for node in nodes(total.body) if node.free & summed and node.free <= summed | known)
    return total if any(map(is_costly, shared)) else None


def with_rows_whole(nest: LoopNest) -> LoopNest:
    """Without its last parallel loop, if a sum gains from that one and another is left."""
    definitions = [statement for statement in nest.statements if isinstance(statement, Define)]
    if len(nest.parallel) > 1 and any(row_sum(statement, nest.parallel[-1:]) for statement in definitions):
        return replace(nest, parallel=nest.parallel[:-1])
    return nest
