"""Comparing results, and derivatives by finite differences."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tkc.ir import walk
from tkc.ir.interpreter import run_kernel
from tkc.ir.nodes import Apply, Kernel
from tkc.ir.types import Precision

STEPS = (1e-6, 1e-4, 1e-8)  # one may straddle a kink, or drown in rounding


def tolerance(kernel: Kernel, precision: str) -> float:
    """The relative error to allow in a call in `precision`."""
    nodes = list(walk.nodes(*walk.all_expressions(kernel.statements)))
    # A value close to the middle between two halves may round either way.
    words = [one.stored for one in kernel.parameters] + [stored for _, stored in kernel.result_types]
    named = " ".join([*words, *(node.op for node in nodes if isinstance(node, Apply))])
    if "f16" in named:
        return 2**-6 if "bf16" in named else 2**-9
    is_single = precision == "float32" or "f32" in named or "c64" in named
    return 1e-4 if is_single or any(node.type.precision is Precision.SINGLE for node in nodes) else 1e-10


def largest(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.abs(array[np.isfinite(array)].astype(complex)).max(initial=0))


def errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The distances: 0 between equal infinities or two NaNs, and infinite between unequal integers."""
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    with np.errstate(all="ignore"):
        distance = np.abs(found - expected) if expected.dtype.kind in "fc" else np.inf
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))


def pairing(left: Iterable[Any], right: Iterable[Any]) -> tuple[float, float]:
    """The real inner product of two lists of arrays, and the sum of its terms' magnitudes."""
    terms = [np.conj(a) * np.asarray(b, complex) for a, b in zip(left, right, strict=True)]
    return sum(float(term.real.sum()) for term in terms), sum(float(np.abs(term).sum()) for term in terms)


def difference_quotient(
    kernel: Kernel, arguments: Mapping[str, Any], directions: Mapping[str, Any], weights: Sequence[Any], step: float
) -> tuple[float, float]:
    """The derivative of the results' pairing with `weights`, and a bound on its rounding error.

    A weight is None for an integer result. Entries that are not finite count as constant.
    """
    constants: dict[Any, Any] = {}
    sides = []
    for move in (step, -step):
        moved = {name: np.asarray(arguments[name]) + move * np.asarray(one) for name, one in directions.items()}
        sides.append(run_kernel(kernel, {**arguments, **moved}, constants=constants))
    slope = size = 0.0
    for weight, ahead, behind in zip(weights, *sides, strict=True):
        if weight is not None:
            finite = np.isfinite(ahead) & np.isfinite(behind)
            slope += pairing([np.asarray(weight)[finite]], [ahead[finite] - behind[finite]])[0] / (2 * step)
            size += pairing([np.asarray(weight)[finite]], [ahead[finite]])[1]
    return slope, 1e-14 * size / step
