"""Drops the slopes that `deriv` has given, so that only the derivatives compute them.

    with_deriv(e, x[i], d)          e

Precondition: all derivatives have been taken.
"""

from __future__ import annotations

from functools import partial

from tkc.ir.nodes import Apply, Expr
from tkc.ir.walk import all_expressions, map_expressions, nodes, rewrite
from tkc.parallel.program import Phases


def drop_derivs(phases: Phases) -> Phases:
    if all(_value(node) is node for node in nodes(*all_expressions(phases.statements))):
        return phases
    return phases.map_statements(partial(map_expressions, change=partial(rewrite, rule=_value)))


def _value(node: Expr) -> Expr:
    return node.args[0] if isinstance(node, Apply) and node.op == "with_deriv" else node
