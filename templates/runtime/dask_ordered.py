"""A min, max or logsumexp across the chunks of a Dask array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .cutting import CutCall, ordered_merge, shifts_of
from .dask_arrays import DaskLibrary
from .declaration import KernelTask
from .interface import SizeCut


def chunk_weights(shifts: Any, rests: Any) -> tuple[Any, Any]:
    """The shift of the whole logsumexp, and each chunk's sum of exponentials about it."""
    peaks = np.where(rests == -np.inf, -np.inf, shifts)
    peak = peaks.max(0)
    shift = np.where(peak == -np.inf, 0, peak)
    is_top = peaks == shift  # they may be infinite
    return shift, np.exp(np.where(is_top, 0, peaks) - np.where(is_top, 0, shift) + rests)


def merged_logsumexp(shifts: Any, rests: Any) -> tuple[Any, Any]:
    """The shift and the rest of the whole, from those of the chunks along the first axis."""
    shift, weights = chunk_weights(shifts, rests)
    total = weights.sum(0)
    return shift, np.where(total == 0, -np.inf, np.log(np.where(total == 0, 1, total)))


def share_cotangents(library: DaskLibrary, call: CutCall, cuts: Sequence[SizeCut]) -> tuple[KernelTask, dict[str, Any]]:
    """A backward task, and inputs with which each chunk gets its share of the gradient."""
    da, task, inputs, won = library.namespace, call.task, dict(call.inputs), {}
    for slot in task.extras:
        result = call.origin(slot)
        if not (cut := ordered_merge(cuts, result)):
            continue
        if shift := shifts_of(cut).get(result):
            _, weights = chunk_weights(*library.pieces(call, call.forward_task(shift, result), inputs, cuts))
            total = weights.sum(0)
            inputs[slot] = weights / np.where(total == 0, 1, total) * inputs[slot]
            continue
        # The first chunk with a term that is the result, or NaN, takes the whole.
        (parts,) = library.pieces(call, call.forward_task(result), inputs, cuts)
        attains = (parts == getattr(parts, cut.merges[result])(0)) | np.isnan(parts)
        if census := call.census_task(result):
            attains &= library.pieces(call, census, inputs, cuts)[0] == 0
        numbers = library.move(da.arange(len(parts), chunks=1), library.common_device([parts]))
        numbers = numbers[(slice(None), *[None] * (parts.ndim - 1))]
        won[result] = da.where(attains, numbers, len(parts)).min(0) == numbers
    if not (won and task.declaration.masked):
        return task, inputs
    for mask, result in call.masks.items():
        shape, device = call.bound.binding.shapes[result], library.common_device(inputs.values())
        inputs[mask] = won[result] if result in won else library.move(da.ones(shape, dtype=bool), device)
    return task._replace(declaration=task.declaration.masked), inputs
