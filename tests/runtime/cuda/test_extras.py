"""A CUDA extra brings all that the runtime calls. This needs CuPy, but no GPU."""

import operator
import re

import numpy as np
import pytest
from tkc.codegen.pieces import runtime_sources

import tkc
from tests.cut_cases import CASES, SPEC, assert_same, uncut
from tests.devices import HAS_GPU
from tkc.runtime.cuda.blas import cublas_library
from tkc.runtime.passes.blas.arguments import BLAS_LETTERS

cupy = pytest.importorskip("cupy")


def test_cupy_has_what_the_runtime_names():
    source = "".join(text for name, text in runtime_sources().items() if name.startswith("cuda_"))
    owners = {"cupy": cupy, "runtime": cupy.cuda.runtime, "driver": cupy.cuda.driver}
    paths = set(re.findall(r"\b(cupy|runtime|driver)\.([\w.]*\w)", source))
    assert {("cupy", "cuda.driver.launchKernel"), ("driver", "moduleLoadData"), ("runtime", "memcpyAsync")} <= paths
    for owner, path in paths:
        assert operator.attrgetter(path)(owners[owner]) is not None
    assert callable(cupy.cuda.Stream.is_capturing)


def test_cublas_has_what_the_runtime_calls():
    products = [f"{letter.upper()}gemm{form}" for letter in BLAS_LETTERS.values() for form in ("_v2", "StridedBatched")]
    for name in ("Create_v2", "SetStream_v2", "SetWorkspace_v2", "SetMathMode", *products):
        assert hasattr(cublas_library(), f"cublas{name}"), name


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["gauss", "least", "softmax", "message", "peak", "waves"])
def test_its_compiler_takes_tuned_kernels(cpu, tuned_gpu, name):
    expected, cotangents, gradients = uncut(getattr(cpu.load(SPEC), name), CASES[name])
    results, found = tuned_gpu.pull(getattr(tuned_gpu.load(SPEC, ptx=True), name), CASES[name], cotangents)
    assert_same([*results, *found.values()], [*expected, *gradients])


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_cupy_without_a_gpu_says_so():
    with pytest.raises(RuntimeError, match="finds no NVIDIA GPU"):
        tkc.load("kernel same(x: real) -> y:\n    y = x\n").gpu(np.ones(2))
