"""What calls of BLAS have in common on the two devices."""

from __future__ import annotations

import functools

import numpy as np

BLAS_LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


@functools.lru_cache(maxsize=64)
def blas_scalar(dtype: str, number: complex) -> bytes:
    return np.array(number, dtype).tobytes()


def check_blas_sizes(*sizes: int) -> None:
    if max(sizes) >= 2**31:
        raise OverflowError(f"BLAS counts in 32 bits, and cannot take {max(sizes)}")
