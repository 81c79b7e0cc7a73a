"""What calls of BLAS have in common on the two devices."""

from __future__ import annotations

import functools

import numpy as np

BLAS_LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
CUBLAS_ALIGNMENT = 256  # of a workspace
CUBLAS_WORKSPACE_RANGE = (2**20, 2**24)  # bytes
CUBLAS_PARTIAL_RESULTS = 32  # that cuBLAS gets room for, when it cuts a sum to keep the GPU busy


def cublas_workspace_bytes(result_bytes: int) -> int:
    least, most = CUBLAS_WORKSPACE_RANGE
    return max(least, min(CUBLAS_PARTIAL_RESULTS * result_bytes, most)) + CUBLAS_ALIGNMENT


@functools.lru_cache(maxsize=64)
def blas_scalar(dtype: str, number: complex) -> bytes:
    return np.array(number, dtype).tobytes()


def check_blas_sizes(*sizes: int) -> None:
    if max(sizes) >= 2**31:
        raise OverflowError(f"BLAS counts in 32 bits, and cannot take {max(sizes)}")
