"""Matrix products on raw pointers, through the BLAS that SciPy ships."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable

from .blas import BLAS_LETTERS, blas_scalar, check_blas_sizes


@functools.cache
def scipy_gemm(dtype: str) -> Callable[..., None]:
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__[BLAS_LETTERS[dtype] + "gemm"]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address)


@functools.lru_cache(maxsize=256)
def fortran_integers(*sizes: int) -> tuple[bytes, ...]:
    """Fortran takes each number by its address, which ctypes makes of `bytes`."""
    check_blas_sizes(*sizes)
    return tuple(struct.pack("i", size) for size in sizes)


def cpu_gemm(
    dtype: str, transa: str, transb: str, m: int, n: int, k: int,
    a: int, lda: int, stride_a: int, b: int, ldb: int, stride_b: int,
    beta: complex, c: int, ldc: int, stride_c: int, batch: int,
) -> None:  # fmt: skip
    """C = op(A) op(B) + beta C for each of a batch, column-major. An op is N, T or C; strides count elements."""
    if not m or not n:
        return
    gemm, one, kept = scipy_gemm(dtype), blas_scalar(dtype, 1), blas_scalar(dtype, beta)
    *extents, lead_a, lead_b, lead_c = fortran_integers(m, n, k, max(1, lda), max(1, ldb), ldc)
    size, operations = len(one), (transa.encode(), transb.encode())
    for _ in range(batch):
        gemm(*operations, *extents, one, a, lead_a, b, lead_b, kept, c, lead_c)
        a, b, c = a + stride_a * size, b + stride_b * size, c + stride_c * size
