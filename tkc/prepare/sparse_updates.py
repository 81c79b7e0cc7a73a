"""Spells a loop's updates of a few entries so that their derivatives touch only those entries too.

    y[t] += x[t, j]             y[t] += sum[j](x[t, j])
    y[t] max= x[t]              y[t] = y[t] if y[t] >= x[t] or isnan(y[t]) else x[t]
    y[at[p]] += y[t] where p in ptr[t]:ptr[t + 1]           row = y[t];  y[at[p]] += row where ...

Precondition: a `min=` or `max=` is rewritten only if no two steps then meet. The existing value still wins a tie. A row
is read first only if it is sure to exist. That is for an array with an update whose range comes from data: such an
update has no place to keep its terms, or the old entries, so it and the gradient would each copy the whole array.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tkc.ir import build
from tkc.ir.footprints import covers, is_injective, raggedly_updated, with_idle_loops_reduced
from tkc.ir.nodes import Define, Expr, For, Index, Kernel, Read, Statement, Step, Update
from tkc.ir.safety import is_safe
from tkc.ir.scopes import Names
from tkc.ir.walk import loops_of, rewrite


def simplify_sparse_updates(kernel: Kernel) -> Kernel:
    if not kernel.states:
        return kernel
    names = Names(kernel)

    def rewritten(loop: For) -> For:
        body = [rewritten(step) if isinstance(step, For) else _simplified(step) for step in loop.body]
        loop = replace(loop, body=tuple(body))
        return replace(loop, body=tuple(_with_rows_read_first(loop, names)))

    steps = (rewritten(step) if isinstance(step, For) else step for step in kernel.statements)
    return replace(kernel, statements=tuple(steps))


def _with_rows_read_first(loop: For, names: Names) -> Iterator[Step]:
    ragged, rows = raggedly_updated(loop), list[Define]()

    def from_row(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.array not in ragged:
            return node
        whole = {one: extent for one, extent in zip(node.subscripts, node.array.shape, strict=True) if one.free}
        indices = tuple(one for one in node.subscripts if isinstance(one, Index))
        if indices != tuple(whole) or indices == node.subscripts:
            return node
        row = Define(names.array(f"{node.array.name}_row", node.type, list(whole.values())), indices, node)
        if not is_safe(node, loops_of(row)):
            return node
        rows.append(row)
        return build.read(row.array, indices)

    for step in loop.body:
        if isinstance(step, Update) and ragged:
            step = replace(step, value=rewrite(step.value, from_row))
        yield from (*rows, step)
        rows.clear()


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
