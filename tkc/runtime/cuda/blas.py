"""Matrix products on raw pointers, through the cuBLAS that CuPy loads.

CuPy's own wrappers run on CuPy's current stream and refuse graph capture, so the library is called directly.
Each product brings a workspace: the handle's would be shared between streams, which changes the bits, and graphs.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from ..passes.blas.arguments import BLAS_LETTERS, blas_scalar, check_blas_sizes

CUBLAS_ALIGNMENT = 256  # of a workspace
CUBLAS_WORKSPACE_RANGE = (2**20, 2**24)  # bytes
CUBLAS_PARTIAL_RESULTS = 32  # that cuBLAS gets room for, when it cuts a sum to keep the GPU busy
CUBLAS_OPERATIONS = {"N": 0, "T": 1, "C": 2}

# In the default mode, 0, a variable of the environment switches TF32 on. The pedantic mode, 2, forbids it, but would
# also keep double precision from the tensor cores, where it loses nothing.
CUBLAS_MATH_MODES = {"float32": 2, "complex64": 2, "float64": 0, "complex128": 0}
CUBLAS_MATH_MODES |= dict.fromkeys(("float16", "bfloat16"), 16)  # the pieces of a sum are added in single precision
CUDA_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT = 68, -1

CublasPlace = tuple[int, int, int]  # a stream, and the address and bytes of a workspace
IDLE_CUBLAS_HANDLES: dict[int, list[ctypes.c_void_p]] = {}  # by device


@functools.cache
def cublas_library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib  # the way CuPy finds it

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def cublas_function(name: str, signature: str) -> Callable[..., None]:
    """A letter of the signature stands for a pointer, an int or a long long."""
    kinds: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_longlong}
    function = ctypes.CFUNCTYPE(ctypes.c_int, *(kinds[letter] for letter in signature))((name, cublas_library()))

    def checked(*arguments: object) -> None:
        if status := function(*arguments):
            raise (MemoryError if status == 3 else RuntimeError)(f"{name} failed with status {status}")

    return checked


def call_cublas(place: CublasPlace, dtype: str, name: str, signature: str, *arguments: object) -> None:
    """Borrows a handle, which no two threads may use at once. A new one takes host scalars."""
    import cupy

    stream, workspace, size = place
    padding = -workspace % CUBLAS_ALIGNMENT
    idle = IDLE_CUBLAS_HANDLES.setdefault(cupy.cuda.runtime.getDevice(), [])
    try:
        handle = idle.pop()
    except IndexError:
        handle = ctypes.c_void_p()
        cublas_function("cublasCreate_v2", "p")(ctypes.byref(handle))
    try:
        cublas_function("cublasSetStream_v2", "pp")(handle, stream)  # which resets the workspace
        cublas_function("cublasSetWorkspace_v2", "ppl")(handle, workspace + padding, size - CUBLAS_ALIGNMENT)
        cublas_function("cublasSetMathMode", "pi")(handle, CUBLAS_MATH_MODES[dtype])
        cublas_function(name, "p" + signature)(handle, *arguments)
    finally:
        idle.append(handle)


def cuda_gemm(
    place: CublasPlace, dtype: str, transa: str, transb: str, m: int, n: int, k: int,
    a: int, lda: int, stride_a: int, b: int, ldb: int, stride_b: int,
    beta: complex, c: int, ldc: int, stride_c: int, batch: int,
) -> None:  # fmt: skip
    """Enqueues C = op(A) op(B) + beta C for each of a batch, column-major, as `cpu_gemm` computes it."""
    if not m or not n or not batch:
        return
    check_blas_sizes(m, n, k, lda, ldb, ldc, batch)
    name, kept = f"cublas{BLAS_LETTERS[dtype].upper()}gemm", blas_scalar(dtype, beta)
    head = CUBLAS_OPERATIONS[transa], CUBLAS_OPERATIONS[transb], m, n, k, blas_scalar(dtype, 1)
    lda, ldb = max(1, lda), max(1, ldb)
    if batch == 1:  # the plain call has more kernels to choose from
        call_cublas(place, dtype, name + "_v2", "iiiiippipippi", *head, a, lda, b, ldb, kept, c, ldc)
    else:
        operands = a, lda, stride_a, b, ldb, stride_b, kept, c, ldc, stride_c
        call_cublas(place, dtype, name + "StridedBatched", "iiiiippilpilppili", *head, *operands, batch)


def cuda_half_gemm(
    place: CublasPlace, dtypes: tuple[str, str], transa: str, transb: str, m: int, n: int, k: int,
    a: int, lda: int, stride_a: int, b: int, ldb: int, stride_b: int,
    beta: float, c: int, ldc: int, stride_c: int, batch: int,
) -> None:  # fmt: skip
    """As `cuda_gemm`, for the dtypes of the factors and of the result. The sum is kept in single precision."""
    check_blas_sizes(m, n, k, lda, ldb, ldc, batch)
    (half, result), kept = (CUDA_DATA_TYPES[dtype] for dtype in dtypes), blas_scalar("float32", beta)
    head = CUBLAS_OPERATIONS[transa], CUBLAS_OPERATIONS[transb], m, n, k, blas_scalar("float32", 1)
    tail = CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT
    if batch == 1:
        operands = a, half, lda, b, half, ldb, kept, c, result, ldc
        call_cublas(place, dtypes[0], "cublasGemmEx", "iiiiippiipiippiiii", *head, *operands, *tail)
    else:
        batched = a, half, lda, stride_a, b, half, ldb, stride_b, kept, c, result, ldc, stride_c, batch
        call_cublas(place, dtypes[0], "cublasGemmStridedBatchedEx", "iiiiippiilpiilppiiliii", *head, *batched, *tail)


def cublas_workspace_bytes(result_bytes: int) -> int:
    least, most = CUBLAS_WORKSPACE_RANGE
    return max(least, min(CUBLAS_PARTIAL_RESULTS * result_bytes, most)) + CUBLAS_ALIGNMENT
