"""Batched matrix products on raw pointers, against NumPy."""

import itertools

import numpy as np
import pytest

from tests.routines import REAL_GPU
from tkc.runtime.cpu.blas import cpu_gemm
from tkc.runtime.cuda.blas import cuda_gemm

OPERATIONS = {"N": lambda x: x, "T": lambda x: x.mT, "C": lambda x: x.mT.conj()}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("device", ["cpu", REAL_GPU])
def test_gemm(device, dtype):
    rng = np.random.default_rng(0)
    for transa, transb, (batch, beta, k) in itertools.product("NTC", "NTC", [(1, 0, 5), (3, 1, 5), (2, 0, 0)]):
        numbers = rng.normal(size=(3, batch, 8, 8)) + 1j * rng.normal(size=(3, batch, 8, 8))
        memory = (numbers if "complex" in dtype else numbers.real).astype(dtype)
        a, b, c = memory.mT  # column-major, with a leading dimension of 8
        expected = c.copy()
        expected[:, :3, :4] = OPERATIONS[transa](a)[:, :3, :k] @ OPERATIONS[transb](b)[0, :k, :4] + beta * c[:, :3, :4]
        if not beta:
            c[:, :3, :4] = np.nan
        if device == "cuda":
            import cupy

            copy, stream = cupy.asarray(memory), cupy.cuda.Stream()
        at = [(memory.ctypes.data if device == "cpu" else copy.data.ptr) + part * a.nbytes for part in range(3)]
        arguments = dtype, transa, transb, 3, 4, k, at[0], 8, 64, at[1], 8, 0, beta, at[2], 8, 64, batch
        if device == "cpu":
            cpu_gemm(*arguments)
        else:
            workspace = cupy.empty(2**20, np.uint8)
            cuda_gemm((stream.ptr, workspace.data.ptr, workspace.nbytes), *arguments)
            stream.synchronize()
            memory = copy.get()
        np.testing.assert_allclose(memory[2].mT, expected, atol=100 * np.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize(("transa", "transb"), ["NN", "TC", "CN", "NT"])
def test_a_large_product_is_cut_into_tiles(monkeypatch, transa, transb):
    monkeypatch.setattr("tkc.runtime.cpu.blas.LARGEST_BLAS_CALL", 2**17)
    rng = np.random.default_rng(0)
    memory = rng.normal(size=(3, 2, 300, 300)) + 1j * rng.normal(size=(3, 2, 300, 300))
    a, b, c = memory.mT
    expected = c.copy()
    expected[:, :290, :270] += OPERATIONS[transa](a)[:, :290, :5] @ OPERATIONS[transb](b)[:, :5, :270]
    left, right, result = ((part.ctypes.data, 300, 300**2) for part in memory)
    cpu_gemm("complex128", transa, transb, 290, 270, 5, *left, *right, 1, *result, 2)
    np.testing.assert_allclose(c, expected, atol=1e-13, rtol=0)


def test_sizes_beyond_32_bits_are_refused():
    with pytest.raises(OverflowError, match="32 bits"):
        cpu_gemm("float32", "N", "N", 1, 1, 2**31, 0, 1, 0, 0, 2**31, 0, 0, 0, 1, 0, 1)
