"""Spells `mean` and `logsumexp` with `sum` and `max`; logsumexp.py has the latter.

    mean[i](x[i])          sum[i](x[i]) / N

Precondition: none, since that is the definition. The count is a product of lengths only where no filter and no range
can leave out a term of the box; otherwise the terms are counted.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from tkc.ir import build
from tkc.ir.nodes import Expr, Kernel, Reduce, leaves
from tkc.ir.scopes import outer_indices, step_count, unshadowed
from tkc.ir.walk import map_expressions, rewrite
from tkc.prepare.logsumexp import split_logsumexps


def desugar(kernel: Kernel) -> Kernel:
    kernel, statements = split_logsumexps(kernel), []
    for statement in leaves(kernel.statements):
        plain = map_expressions(statement, lambda root: rewrite(root, partial(_as_sum, kernel)))
        statements.append(statement if plain == statement else unshadowed(plain))
    return replace(kernel, statements=tuple(statements))


def _as_sum(kernel: Kernel, node: Expr) -> Expr:
    if not isinstance(node, Reduce) or node.op != "mean":
        return node
    return build.apply("div", replace(node, op="sum"), _term_count(kernel, node))


def _term_count(kernel: Kernel, node: Reduce) -> Expr:
    own = {loop.index for loop in node.loops}
    if node.condition is not build.TRUE or any(own & outer_indices(loop) for loop in node.loops):
        return build.reduce("sum", node.loops, build.ONE, node.condition)
    return reduce(build.mul, (step_count(loop, kernel) for loop in node.loops))
