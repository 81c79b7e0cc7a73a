"""Matrix products on raw pointers, through the BLAS that SciPy ships."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator

from ..float_mode import default_float_environment, default_float_mode, in_default_float_mode
from ..passes.blas.arguments import BLAS_LETTERS, blas_scalar, check_blas_sizes
from ..process_state import COMPILE_LOCK, FORK_GUARD, process_wide, python_function

# Real multiply-adds in one call, since Ctrl-C waits for it. No bit may depend on the number of threads.
LARGEST_BLAS_CALL = 2**32 * min(os.cpu_count() or 1, 8)
BLAS_TILE_MULTIPLE = 64


class BlasThreads:
    """Keeps the threads of OpenBLAS in the default floating-point mode, and a fork from stopping them in mid-call."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        self.run_on_each = getattr(library, "gotoblas_pthread", None)  # other libraries have no threads of their own
        self.started = ctypes.c_int.in_dll(library, "blas_num_threads") if self.run_on_each else ctypes.c_int(1)
        self.in_default_mode = 1  # so many threads, with the caller
        self.gate = threading.RLock()
        self.callers: set[int] = set()
        FORK_GUARD.before.append(self.wait_for_callers)
        FORK_GUARD.after_in_parent.append(self.reopen)
        FORK_GUARD.after_in_child.append(self.reopen)

    def wait_for_callers(self) -> None:
        self.gate.acquire()
        while self.callers - {threading.get_ident()}:
            time.sleep(0.001)

    def reopen(self) -> None:
        self.in_default_mode = 1  # after a fork the threads start anew, in the mode of whoever calls first
        self.gate.release()

    def reset_modes(self) -> None:
        """A thread keeps the mode of the one that started it."""
        assert self.run_on_each
        count = self.started.value
        for _ in range(3):  # a quick thread may take the turn of a slow one
            self.run_on_each(count, ctypes.CDLL(None).fesetenv, default_float_environment(), 0)
        self.in_default_mode = count

    def call(self, function: Callable[..., None], *arguments: object) -> None:
        caller = threading.get_ident()
        try:
            with self.gate:
                self.callers.add(caller)
                if self.started.value > self.in_default_mode:
                    self.reset_modes()
            function(*arguments)
        finally:
            self.callers.discard(caller)


@functools.cache
def scipy_gemm(dtype: str) -> Callable[..., None]:
    with COMPILE_LOCK, default_float_mode():
        from scipy.linalg import cython_blas

        threads = process_wide("blas_threads", lambda: BlasThreads(cython_blas.__file__))
    capsule = cython_blas.__pyx_capi__[BLAS_LETTERS[dtype] + "gemm"]
    name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    address = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, name)
    gemm = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address)
    return functools.partial(in_default_float_mode, threads.call, gemm)


@functools.lru_cache(maxsize=256)
def fortran_integers(*sizes: int) -> tuple[bytes, ...]:
    """Fortran takes each number by its address, which ctypes makes of `bytes`.

    SciPy may be built for 64-bit integers. On a little-endian machine, a build for 32 bits reads their lower half.
    """
    return tuple(struct.pack("<q", size) for size in sizes)


def blas_tiles(row: int, m: int, column: int, n: int, most: int) -> Iterator[tuple[int, int, int, int]]:
    """Halves a part of the result until each tile has at most so many entries."""
    half = max(m, n) // (2 * BLAS_TILE_MULTIPLE) * BLAS_TILE_MULTIPLE
    if m * n <= most or not half:
        yield row, m, column, n
    elif m > n:
        yield from blas_tiles(row, half, column, n, most)
        yield from blas_tiles(row + half, m - half, column, n, most)
    else:
        yield from blas_tiles(row, m, column, half, most)
        yield from blas_tiles(row, m, column + half, n - half, most)


def cpu_gemm(
    dtype: str, transa: str, transb: str, m: int, n: int, k: int,
    a: int, lda: int, stride_a: int, b: int, ldb: int, stride_b: int,
    beta: complex, c: int, ldc: int, stride_c: int, batch: int,
) -> None:  # fmt: skip
    """C = op(A) op(B) + beta C for each of a batch, column-major. An op is N, T or C; strides count elements."""
    if not m or not n:
        return
    check_blas_sizes(m, n, k, lda, ldb, ldc)
    gemm, one, kept = scipy_gemm(dtype), blas_scalar(dtype, 1), blas_scalar(dtype, beta)
    size, operations = len(one), (transa.encode(), transb.encode())
    terms = max(k, 1) * (4 if dtype.startswith("complex") else 1)
    for row, rows, column, columns in blas_tiles(0, m, 0, n, LARGEST_BLAS_CALL // terms):
        *extents, lead_a, lead_b, lead_c = fortran_integers(rows, columns, k, max(1, lda), max(1, ldb), ldc)
        left = a + size * row * (1 if transa == "N" else lda)
        right = b + size * column * (ldb if transb == "N" else 1)
        result = c + size * (row + column * ldc)
        for _ in range(batch):
            gemm(*operations, *extents, one, left, lead_a, right, lead_b, kept, result, lead_c)
            left, right, result = left + stride_a * size, right + stride_b * size, result + stride_c * size
