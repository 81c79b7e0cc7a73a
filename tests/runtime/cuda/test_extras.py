"""A CUDA extra brings all that the runtime calls. This needs CuPy, but no GPU."""

import operator
import re
import subprocess
import sys

import pytest

from tests import ROOT
from tests.devices import HAS_GPU
from tests.shard_cases import CASES, SPEC, assert_same, unsharded
from tkc.runtime.cuda.blas import cublas_library
from tkc.runtime.passes.blas.arguments import BLAS_LETTERS
from tkc.runtime.sources import SOURCES

cupy = pytest.importorskip("cupy")


def test_cupy_has_what_the_runtime_names():
    source = "".join(text for path, text in SOURCES.items() if path.startswith(("cuda/", "frameworks/cupy/")))
    owners = {"cupy": cupy, "runtime": cupy.cuda.runtime, "driver": cupy.cuda.driver}
    paths = set(re.findall(r"\b(cupy|runtime|driver)\.(?!cu[A-Z])([\w.]*\w)", source))  # less the C functions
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
    expected, cotangents, gradients = unsharded(getattr(cpu.load(SPEC), name), CASES[name])
    results, found = tuned_gpu.pull(getattr(tuned_gpu.load(SPEC, ptx=True), name), CASES[name], cotangents)
    assert_same([*results, *found.values()], [*expected, *gradients])


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_cupy_without_a_gpu_says_so():
    """In a process of its own, since the runtime of this one may have met the stand-in for CuPy."""
    script = r"import numpy, tkc; tkc.load('kernel same(x: real) -> y:\n    y = x\n').gpu(numpy.ones(2))"
    errors = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stderr
    assert re.search("^RuntimeError: .*finds no NVIDIA GPU", errors, re.MULTILINE), errors
