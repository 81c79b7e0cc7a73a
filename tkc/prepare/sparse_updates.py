"""Spells a loop's updates of a few entries so that their derivatives touch only those entries too.

    y[t] += x[t, j]             y[t] += sum[j](x[t, j])
    y[t] max= x[t]              y[t] = y[t] if y[t] >= x[t] or isnan(y[t]) else x[t]

Precondition: a `min=` or `max=` is rewritten only if no two steps then meet. The existing value still wins a tie.
"""

from __future__ import annotations

from dataclasses import replace

from tkc.ir import build
from tkc.ir.footprints import covers, is_injective, with_idle_loops_reduced
from tkc.ir.nodes import For, Kernel, Statement, Update
from tkc.ir.walk import map_statements


def simplify_sparse_updates(kernel: Kernel) -> Kernel:
    steps = (map_statements([step], _simplified)[0] if isinstance(step, For) else step for step in kernel.statements)
    return replace(kernel, statements=tuple(steps))


def _simplified(statement: Statement) -> Statement:
    if not isinstance(statement, Update) or covers(update := with_idle_loops_reduced(statement)):
        return statement
    if update.op in ("sum", "set"):
        return update
    if update.op == "prod" or not is_injective(update):
        return statement
    old = build.read(update.previous, update.subscripts, update.checked)
    stays = build.apply("le" if update.op == "min" else "ge", old, update.value)
    if update.array.type.is_float:
        stays = build.either(stays, build.apply("isnan", old))
    return replace(update, op="set", value=build.select(stays, old, update.value))
