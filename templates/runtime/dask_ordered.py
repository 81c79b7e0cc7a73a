"""A min, max or logsumexp across the chunks of a Dask array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .cutting import CutCall, ordered_merge
from .dask_arrays import DaskLibrary
from .declaration import KernelTask
from .interface import SizeCut


def merged_logsumexp(parts: Any) -> Any:
    """Along the first axis, by pairs. Dask's `reduction` needs a signature, which older NumPy's ufuncs lack."""
    while (count := len(parts)) > 1:
        pairs = np.logaddexp(parts[: count - 1 : 2], parts[1::2])
        parts = np.concatenate([pairs, parts[-1:]]) if count % 2 else pairs
    return parts[0]


def share_cotangents(library: DaskLibrary, call: CutCall, cuts: Sequence[SizeCut]) -> tuple[KernelTask, dict[str, Any]]:
    """A backward task, and inputs with which each chunk gets its share of the gradient."""
    da, task, inputs, won = library.namespace, call.task, dict(call.inputs), {}
    for slot in task.extras:
        result = call.origin(slot)
        if cut := ordered_merge(cuts, result):
            (parts,) = library.pieces(call, call.forward_task(result), inputs, cuts)
            best = parts.min(0) if cut.merges[result] == "min" else parts.max(0)
            if cut.merges[result] == "logsumexp":
                flat = np.isinf(best)  # an infinite result has no gradient
                weights = np.exp(da.where(flat, -np.inf, parts) - da.where(flat, 0, best))
                inputs[slot] = weights / da.maximum(weights.sum(0), 1) * inputs[slot]
            else:  # the first chunk with a term that is the result, or NaN, takes the whole
                attains = (parts == best) | np.isnan(parts)
                if census := call.census_task(result):
                    attains &= library.pieces(call, census, inputs, cuts)[0] == 0
                numbers = np.arange(len(parts)).reshape(-1, *[1] * best.ndim)
                won[result] = da.where(attains, numbers, len(parts)).min(0) == numbers
    if not (won and task.declaration.masked):
        return task, inputs
    for mask, result in call.masks.items():
        inputs[mask] = won[result] if result in won else da.ones(call.bound.binding.shapes[result], dtype=bool)
    return task._replace(declaration=task.declaration.masked), inputs
