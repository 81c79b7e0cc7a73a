"""The accuracy of the elementary functions over their whole domains, against NumPy and SciPy."""

import functools
import math

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special

from tests.routines import REAL_GPU, Sketch, all_pairs
from tests.simulator import FUNCTIONS
from tkc.runtime.cpu.compiler import machine_code, optimised_module
from tkc.runtime.cpu.emitter import CpuEmitter
from tkc.runtime.cpu.host import host_processor
from tkc.runtime.cpu.math_functions import CpuElementary
from tkc.runtime.cuda.math_functions import CudaElementary
from tkc.runtime.interface import ELEMENTARY
from tkc.runtime.llvm.emitter import Emitter

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BINARY = {"copysign", "pow", "hypot", "atan2", "logaddexp"}
CASES = sorted(ELEMENTARY - {"polygamma"}) + ["polygamma1", "polygamma2", "polygamma3"]
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
EDGES = [0, 1e-310, 1e-42, 1e-30, 1e-9, 0.25, 0.5, 1, 1.5, 2, 3, 10, 88.5, 89, 709, 710, 2**24, 1e30, 3e38, 1.7e308]
EDGES = [sign * edge for edge in [*EDGES, math.pi / 2, math.pi, math.inf] for sign in (1.0, -1.0)] + [math.nan]
SAMPLES = 1 << 13


class ImitatedGpu(CudaElementary):
    """The GPU's formulas on the CPU, with its approximate instructions as wrong as PTX's manual allows."""

    def __init__(self, target):
        super().__init__((7, 5))
        self.host = CpuElementary(target)
        self.code = self.host.code

    def library(self, name, *args):
        return self.host.rsqrt(*args) if name == "rsqrt" else self.host.library(name, *args)

    def ptx(self, opcode, x):
        name, wide = opcode.split(".")[0], x.convert("fpext", "float64")
        exact = (
            wide.like(1) / wide if name == "rcp" else self.library({"ex2": "exp2", "lg2": "log2"}.get(name, name), wide)
        )
        if name in ("sin", "cos"):
            return (exact + 2**-20.5).convert("fptrunc", "float32")
        return (exact * (1 + 2**-22) + (2**-22 if name == "lg2" else -0.0)).convert("fptrunc", "float32")


class ImitatingEmitter(CpuEmitter):
    def __init__(self, routine, target):
        super().__init__(routine, target)
        Emitter.__init__(self, routine, ImitatedGpu(target))


def imitating_code(routine):
    return machine_code(ImitatingEmitter(routine, host_processor()).module())


def avx2_code(routine):
    older = host_processor()._replace(name="haswell", features="+avx2,+fma")
    machine = llvm.Target.from_triple(older.triple).create_target_machine(older.name, older.features, opt=2, jit=True)
    return machine.emit_object(optimised_module(CpuEmitter(routine, older).module(), machine))


def samples(dtype, seed):
    """Every magnitude, the ranges where the functions bend or overflow, and the neighbours of 1 and of k pi / 2."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    sizes = [
        np.exp(rng.uniform(np.log(float(limits.smallest_subnormal)), np.log(float(limits.max)), SAMPLES)),
        *(rng.uniform(0, top, SAMPLES) for top in (1.1, 6, 30, 1.05 * np.log(float(limits.max)))),
        1 + rng.normal(size=SAMPLES) * 10 ** rng.uniform(-16, -1, SAMPLES),
        np.rint(2 ** rng.uniform(0, 50, SAMPLES)) * (np.pi / 2),
        np.rint(rng.uniform(0, 12, SAMPLES)),
    ]
    return rng.permutation(np.concatenate(sizes) * rng.choice([-1, 1], 8 * SAMPLES)).astype(dtype)


def polygamma(order, x):
    """SciPy's takes time in proportion to a negative argument, so those go through the reflection formula."""
    value = special.polygamma(order, np.where(x < 0, 1 - x, x)) if order else special.digamma(np.where(x < 0, 1 - x, x))
    rest = x - np.rint(x)
    cot = np.sin(np.pi * (0.5 - abs(rest))) / np.sin(np.pi * rest)
    slope = [cot, -1 - cot**2, 2 * cot * (1 + cot**2), -2 * (1 + cot**2) * (1 + 3 * cot**2)][order]
    value = np.where(x < 0, (-1) ** order * value - np.pi ** (order + 1) * slope, value)
    return np.where((x <= 0) & ~(abs(rest) > 0), np.nan, value)


def reference(name, x, y):
    """The exact values, and the size below which the error is taken as absolute."""
    if "gamma" in name and name != "lgamma":
        order = 0 if name == "digamma" else int(name[-1])
        return polygamma(order, x), (x < 2) * (order % 2 == 0)
    if name == "lgamma":
        return np.where(np.isinf(x), np.inf, special.gammaln(x)), 0.5
    if name == "sinc":
        whole = np.rint(x)
        return np.where(abs(x) < 1e-9, 1, np.sin(np.pi * (x - whole)) * (-1) ** (whole % 2) / np.pi / x), 0
    floor = {"sin": 0.1 * (abs(x) > 2**-8), "cos": 0.1, "logaddexp": 0.5 * (np.maximum(x, y) < 0)}.get(name, 0)
    return FUNCTIONS[name](*[x, y][: 1 + (name in BINARY)]), floor


@functools.cache
def evaluate(target, dtype):
    """The arguments, and every function of them, from one routine."""
    lanes = {"cpu": 16, "cpu, odd lanes": 21, "avx2": 8}.get(target, 1)
    edges = all_pairs(EDGES, dtype, 1)
    x, y = (np.resize(np.concatenate([edge, samples(dtype, seed)]), 336 * 208) for seed, edge in enumerate(edges))
    sketch, results = Sketch(threads=16 if target == "cuda" else 1), {}
    at = sketch.position(lanes)
    a, b = sketch.load(x, at, lanes), sketch.load(y, at, lanes)
    for name in CASES:
        results[name] = np.zeros_like(x)
        args = (sketch.const(int(name[-1]), dtype, lanes), a) if "poly" in name else (a, b) if name in BINARY else (a,)
        sketch.store(results[name], at, sketch.same("call", *args, detail="polygamma" if "poly" in name else name))
    if target == "avx2" and not host_processor().has("avx2"):
        pytest.skip("needs AVX2")
    if target == "imitated gpu":
        for cc in [(7, 5), (9, 0)]:
            sketch.assemble(cc)
    build = {"avx2": avx2_code, "imitated gpu": imitating_code}.get(target)
    sketch.run("cuda" if target == "cuda" else "cpu", len(x) // lanes // sketch.threads, build=build)
    return x, y, results


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("target", ["cpu", "avx2", "imitated gpu", REAL_GPU])
def test_accuracy(target, dtype, name):
    x, y, results = evaluate(target, dtype)
    exact, floor = reference(name, x.astype(float), y.astype(float))
    actual, tiny = results[name].astype(float), float(np.finfo(dtype).tiny)
    error = abs(actual - exact) / (TOLERANCE[dtype] * np.maximum(abs(exact), floor) + 1.001 * tiny)
    right = (error <= 1) | (actual == exact.astype(dtype)) | np.isnan(actual) & np.isnan(exact)
    if "gamma" in name:  # libraries differ at the poles, and SciPy overflows early beside 0
        right |= ~np.isfinite(exact) & (~np.isfinite(actual) | (abs(x) < tiny))
    wrong = np.flatnonzero(~right)
    assert not wrong.size, f"{wrong.size} wrong: {[(x[k], y[k], actual[k], exact[k]) for k in wrong[:4]]}"


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("target", ["cpu, scalar", "cpu, odd lanes"])
def test_bits_do_not_depend_on_the_lanes(target, dtype):
    for name, values in evaluate(target, dtype)[2].items():
        np.testing.assert_array_equal(values, evaluate("cpu", dtype)[2][name], err_msg=name)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("target", ["cpu", "avx2", REAL_GPU])
def test_ranges_and_exact_values(target, dtype):
    x, y, results = evaluate(target, dtype)
    for name in ("sin", "cos", "tanh", "erf", "sigmoid"):
        assert np.nanmax(abs(results[name])) <= 1, name
    assert results["exp"][x <= 0].max() == 1
    exact = [("exp", 0, 1), ("cos", 0, 1), ("cosh", 0, 1), ("log", 1, 0), ("exp2", 10, 1024), ("log2", 8, 3)]
    for name, argument, value in [*exact, ("log10", 10, 1), ("sqrt", 9, 3), ("sigmoid", 0, 0.5)]:
        assert set(results[name][x == argument]) == {value}, name
    assert set(results["pow"][(x == 10) & (y == 3)]) == {1000}
