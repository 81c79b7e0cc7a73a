"""Spell `mean` and `logsumexp` with `sum` and `max`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from tkc.ir import build
from tkc.ir.nodes import Expr, Kernel, Reduce
from tkc.ir.scopes import outer_indices, step_count, unshadowed
from tkc.ir.walk import map_expressions, rewrite


def desugar(kernel: Kernel) -> Kernel:
    statements = []
    for statement in kernel.statements:
        plain = map_expressions(statement, lambda root: rewrite(root, partial(_desugared, kernel)))
        statements.append(statement if plain == statement else unshadowed(plain))
    return replace(kernel, statements=tuple(statements))


def _desugared(kernel: Kernel, node: Expr) -> Expr:
    if not isinstance(node, Reduce) or node.op not in ("mean", "logsumexp"):
        return node
    if node.op == "mean":
        return build.apply("div", replace(node, op="sum"), _term_count(kernel, node))
    peak = build.apply("stop_gradient", build.reduce("max", node.loops, build.apply("real", node.body), node.condition))
    shift = build.select(build.apply("isfinite", peak), peak, 0)
    total = replace(node, op="sum", body=build.apply("exp", build.sub(node.body, shift)))
    return build.add(shift, build.apply("log", total))


def _term_count(kernel: Kernel, node: Reduce) -> Expr:
    own = {loop.index for loop in node.loops}
    if node.condition is not build.TRUE or any(own & outer_indices(loop) for loop in node.loops):
        return build.reduce("sum", node.loops, build.ONE, node.condition)
    return reduce(build.mul, (step_count(loop, kernel) for loop in node.loops))
