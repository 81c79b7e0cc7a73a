"""Gives a callee's `...` the leading axes of the arrays that a kernel passes, broadcast as in NumPy."""

from __future__ import annotations

from collections.abc import Mapping

from tkc.diagnostics import Problem, Span, counted
from tkc.ir import build
from tkc.ir.batch import product, with_batch_axes
from tkc.ir.nodes import BATCH, Array, Expr, Kernel, Size


def with_callers_batch(
    callee: Kernel, given: Mapping[str, tuple[Array | Expr, Span]]
) -> tuple[Kernel, dict[Expr, Expr]]:
    """The callee, and what its sizes of the batch stand for. That the other extents agree is checked as for any."""
    leading = {formal.name: axes for formal in callee.arguments if (axes := _leading(formal, given)) is not None}
    if not any(formal.is_batched for formal in callee.arguments):
        return callee, {}
    rank = max(map(len, leading.values()), default=0)
    whole: list[Expr] = [build.ONE] * rank
    for name, axes in leading.items():
        for place, extent in enumerate(axes, rank - len(axes)):
            if extent is not build.ONE and whole[place] is build.ONE:
                whole[place] = extent
            if extent is not build.ONE and (
                (extent is BATCH) != (whole[place] is BATCH) or (place and extent is BATCH)
            ):
                advice = "in a call, the arrays that have `...` must have as many axes between it and the callee's own"
                raise Problem(f"the leading axes of `{name}` do not broadcast with the others", given[name][1], advice)
    sizes = [Size(f"{BATCH.name}{place}") for place in range(rank)]
    own: dict[str, list[Expr]] = {formal.name: [] for formal in callee.arguments if formal.is_batched} | {
        name: [
            build.ONE if one is build.ONE else size for one, size in zip(axes, sizes[rank - len(axes) :], strict=True)
        ]
        for name, axes in leading.items()
    }
    return with_batch_axes(callee, sizes, own), {**dict(zip(sizes, whole, strict=True)), BATCH: product(whole)}


def _leading(formal: Array, given: Mapping[str, tuple[Array | Expr, Span]]) -> tuple[Expr, ...] | None:
    value, span = given.get(formal.name, (None, None))
    if not isinstance(value, Array) or span is None:
        return None
    count = len(value.shape) - len(formal.shape) + 1 if formal.is_batched else 0
    if count < 0:
        needed = counted(len(formal.shape) - 1, "axis", "axes")
        message = f"the argument `{formal.name}` has at least {needed}, but this array has {len(value.shape)}"
        raise Problem(message, span, "`...` stands for the axes before the declared ones")
    if value.is_batched and not count:
        advice = f"declare `{formal.name}` with `...`, and with no more axes after it than this array has"
        raise Problem(f"this array has batch axes, which the argument `{formal.name}` cannot take", span, advice)
    return value.shape[:count] if formal.is_batched else None
