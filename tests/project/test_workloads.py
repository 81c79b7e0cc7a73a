"""The benchmark's kernels and their gradients against PyTorch in double precision."""

import numpy as np
import pytest

from benchmarks.peers import Torch
from benchmarks.sets import FIELD, MAIN, UNSEEN, WIDER, spec_of
from benchmarks.workload import random_like, specification
from tests.devices import assert_close
from tkc.ir.interpreter import run_kernel
from tkc.syntax import read_spec

WORKLOADS = MAIN | WIDER | FIELD | UNSEEN
SIZES = {  # small and odd, then large enough for tiles, threads and BLAS
    "affine": [(5, 3, 7, 3), (130, 67, 33, 18)],
    "matvec_sum": [(7, 19), (1030, 1501)],
    "min_metric": [(19,), (517,)],
    "gauss": [(19, 7, 3), (1001, 777, 3)],
    "nearest": [(19, 7, 3), (1001, 777, 3)],
    "softmin": [(7, 19, 3), (777, 1001, 3)],
    "nudft": [(19, 7, 3), (513, 701, 3)],
    "maxplus": [(7, 5, 19), (131, 97, 150)],
    "cityblock": [(7, 19, 5), (150, 203, 67)],
    "xlogyt": [(19, 7), (701, 1030)],
    "layernorm": [(7, 19), (1001, 515)],
    "depthwise": [(2, 3, 5, 7, 3), (3, 17, 29, 37, 7)],
    "message": [(7, 19, 5), (1001, 20_011, 35)],
    "bmm_rev": [(7, 3, 5, 3), (301, 30, 21, 37)],
    "attention": [(2, 19, 5), (2, 515, 64)],
    "softmax": [(7, 19), (515, 1001)],
    "cross_entropy": [(7, 19), (131, 5003)],
    "gelu": [(19,), (300_007,)],
    "maxpool": [(2, 3, 7, 9), (3, 17, 65, 70)],
    "strided_conv": [(2, 3, 7, 5), (3, 9, 41, 17)],
    "laplacian": [(7, 19), (515, 701)],
    "recurrence": [(3, 7, 5), (5, 203, 131)],
    "knn": [(7, 19, 3), (515, 701, 3)],
    "csr": [(7, 19, 5), (1001, 20_011, 35)],
    "histogram": [(301,), (300_007,)],
    "chain": [(7, 3), (301, 35)],
    "column_norms": [(19, 5), (100_003, 5)],
    "row_norms": [(19, 5), (100_003, 5)],
    "padded_conv": [(2, 3, 7, 5), (3, 9, 29, 17)],
    "perceptron": [(7, 5, 19, 3), (515, 300, 131, 10)],
    "causal_attention": [(2, 19, 5), (3, 301, 32)],
    "running_sum": [(3, 37), (5, 20_011)],
    "covariance": [(19, 5), (50_003, 16)],
    "complex_product": [(7,), (301,)],
    "gravity": [(19,), (515,)],
    "batchnorm": [(3, 2, 5), (7, 19, 37)],
    "gauss_100d": [(7, 9, 35), (203, 301, 100)],
    "gauss_few_outputs": [(1, 131, 2), (3, 100_003, 2)],
    "gauss_few_terms": [(131, 1, 2), (100_003, 3, 2)],
    "maxplus_transposed": [(7, 5, 19), (131, 97, 150)],
    "layernorm_transposed": [(7, 19), (1001, 515)],
}


def expected_of(workload, arrays):
    """A cotangent, then PyTorch's value and gradients."""
    wide = [array if array.dtype.kind == "i" else array.astype(np.result_type(array, np.float64)) for array in arrays]
    cotangent = random_like(np, Torch().calls(workload, wide)[0]().numpy())
    value, gradients = Torch().calls(workload, wide, cotangent)[1]()
    return cotangent, [tensor.detach().resolve_conj().numpy() for tensor in (value, *gradients)]


def check(device, name, sizes, precision, ptx=False):
    workload = WORKLOADS[name]
    arrays = workload.draw(sizes, dtype=precision)
    cotangent, expected = expected_of(workload, arrays)
    kernel = getattr(device.load(spec_of(workload), ptx=ptx), workload.kernel)
    (plain,) = device.call(kernel, *arrays)
    (value,), gradients = device.pull(kernel, arrays, [cotangent.astype(plain.dtype)])
    assert plain.real.dtype == precision
    labelled = {"the value": plain, "the value of vjp": value} | gradients
    for (what, found), wanted in zip(labelled.items(), [expected[0], *expected], strict=True):
        assert_close(found, wanted, scaled=1e-11 if precision == "float64" else 1e-4, what=what)


@pytest.mark.parametrize("name", SIZES)
def test_small(backend, name):
    check(backend, name, SIZES[name][0], "float64")


@pytest.mark.heavy
@pytest.mark.parametrize("name", SIZES)
def test_medium(device, name):
    check(device, name, SIZES[name][1], "float32")


@pytest.mark.heavy
@pytest.mark.parametrize("name", FIELD | UNSEEN)
def test_field_and_unseen_sets(device, name):
    check(device, name, WORKLOADS[name].cpu if device.name == "cuda" else WORKLOADS[name].small, "float32")


@pytest.mark.parametrize("name", MAIN)
def test_single_precision_with_tuned_gpu_code(tuned_gpu, name):
    """Without a GPU, this is where the kernels are compiled to PTX."""
    check(tuned_gpu, name, SIZES[name][0], "float32", ptx=True)


def test_interpreter_agrees_with_pytorch():
    kernels = {kernel.name: kernel for kernel in read_spec(specification()).kernels}
    for name, (sizes, _) in SIZES.items():
        workload = WORKLOADS[name]
        kernel, arrays = kernels[workload.kernel], workload.draw(sizes, dtype="float64")
        (found,) = run_kernel(kernel, {one.array.name: x for one, x in zip(kernel.parameters, arrays, strict=True)})
        assert_close(found, expected_of(workload, arrays)[1][0], scaled=1e-12, what=name)
