"""Gives a loop's scatter into one row an array of that row's size, which can be gathered or merged at a row's cost.

    y[t, i + k] += x[i] * w[k]          row[i + k] += x[i] * w[k];  y[t, i] += row[i]

Precondition: it is a sum, which is only reordered. The subscripts that pick the row have no range error left to report,
and can be evaluated without the update's loops.
"""

from __future__ import annotations

from dataclasses import replace

from tkc.ir import build
from tkc.ir.footprints import covers, is_injective, with_idle_loops_reduced
from tkc.ir.nodes import Statement, Update
from tkc.ir.safety import is_safe
from tkc.ir.scopes import Names, is_certain


def through_a_row(update: Update, is_derived: bool, names: Names) -> list[Statement]:
    moving = [axis for axis, subscript in enumerate(update.subscripts) if subscript.free]
    shape, at = (tuple(items[axis] for axis in moving) for items in (update.array.shape, update.subscripts))
    fixed = (pair for pair in zip(update.subscripts, update.array.shape, strict=True) if not pair[0].free)
    exists = build.all_of(build.within(subscript, 0, extent) for subscript, extent in fixed)
    inner = replace(update, array=replace(update.array, shape=shape), subscripts=at)
    reduced = with_idle_loops_reduced(update)
    if update.op != "sum" or covers(reduced) or is_injective(reduced) or not covers(inner) or not is_safe(exists, ()):
        return [update]
    if update.checked and not is_derived and not is_certain(exists, ()):
        return [update]
    zeros, row = (names.like(inner.array, f"{update.array.name}_{role}") for role in ("row_0", "row"))
    axes = names.axes(row)
    subscripts = tuple(axes[moving.index(n)] if n in moving else one for n, one in enumerate(update.subscripts))
    whole = Update(
        update.array, update.previous, "sum", build.loops_over(row, axes), subscripts, build.read(row, axes), exists
    )
    return [names.filled(zeros), replace(inner, array=row, previous=zeros), whole]
