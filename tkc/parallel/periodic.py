"""Joins the shifts of a periodic subscript, which nest where a stencil is transposed or has several stages.

    u[wrap(wrap(i - 1) + 3)]  ->  u[wrap(i + 2)]          u[wrap(wrap(i - 1) + 1)]  ->  u[i]

Precondition: both wrap by the same extent, and the subscript reads no data. A wrap is dropped only from an index that
runs over just that extent.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.nodes import Apply, Const, Expr, Index, Loop, Statement
from tkc.ir.walk import is_static, loops_of, map_expressions, nodes, rewrite
from tkc.parallel.program import Phases


def join_wraps(phases: Phases) -> Phases:
    def joined(statement: Statement) -> Statement:
        return map_expressions(statement, lambda root: rewrite(root, partial(with_wraps_joined, loops_of(statement))))

    return phases.map_statements(joined)


def with_wraps_joined(loops: Collection[Loop], node: Expr) -> Expr:
    if not isinstance(node, Apply) or node.op != "wrap" or not is_static(node):
        return node
    subscript, extent = node.args
    inner = [
        part for part in nodes(subscript) if isinstance(part, Apply) and part.op == "wrap" and part.args[1] is extent
    ]
    if len(inner) == 1 and isinstance(shift := simplify_int(build.sub(subscript, inner[0])), Const):
        subscript = simplify_int(build.add(inner[0].args[0], shift))
    is_inside = isinstance(subscript, Index) and Loop(subscript, build.ZERO, extent) in loops
    return subscript if is_inside else build.apply("wrap", subscript, extent)
