"""The language's cases, through the modules of `--emit numba`. `TKC_ALL_NUMBA=1` compiles all of them."""

import numpy as np
import pytest

from tests.devices import assert_close
from tests.gather import test_gather
from tests.gradient import test_gradient
from tests.interpreted import arguments_for, extended, floats, kernel_of
from tests.language import test_cases, test_edges
from tests.language.test_random_programs import Oracle, handed_over
from tests.layers import random_layers
from tests.numba_modules import broadly, compiled
from tests.programs import random_program
from tests.project import test_examples
from tests.tables import case_name, check_case
from tkc.commands.differences import tolerance
from tkc.commands.samples import in_precision, random_floats
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint
from tkc.syntax import read_spec


@broadly
@pytest.mark.parametrize("case", [*test_cases.CASES, *test_edges.CASES], ids=case_name)
def test_known_answer(emitted, case):
    check_case(emitted, case, [case])


@broadly
def test_more_branches_than_python_can_nest(emitted):
    formula = " else ".join(f"x[at[i] - {k}] * {k} if at[i] // 2 == {k}" for k in range(110))
    kernel = emitted.load(f"kernel f(x: real[N], at: int[M]) -> y:\n    y[i] = {formula} else -1", order=0).f
    assert emitted.call(kernel, np.arange(120.0), np.array([2, 41, 218, 999]))[0].tolist() == [1, 420, 109**2, -1]


@broadly
def test_more_loops_than_python_can_nest(emitted):
    extents, indices = ", ".join(["N", *["1"] * 21, "M"]), ", ".join(f"i{axis}" for axis in range(23))
    kernel = emitted.load(f"kernel f(x: real[{extents}]) -> y:\n    y := x[{indices}] * i22", order=0).f
    assert emitted.call(kernel, np.arange(6.0).reshape(2, *[1] * 21, 3))[0] == 1 + 4 + 2 * (2 + 5)


@compiled
def test_ranks_at_the_edges(emitted):
    spec = """kernel f(x: real[B, N], r: int[K]) -> y, at:
        y[b, k] = max[i in -2:N - 2 if x[b, i + 2] != 9](x[b, i + 2], rank=r[k])
        at[b, k] = argmin[i in -2:N - 2 if x[b, i + 2] != 9](x[b, i + 2], rank=r[k])"""
    x = np.array([[1, 9, 1, -np.inf, 3], [2, np.nan, 0, np.nan, 9], [9] * 5, [np.inf] * 5])
    ranks = np.array([-(2**63), -1, 0, 1, 2, 3, 4, 5, 2**63 - 1])
    expected = run_kernel(read_spec(spec).kernels[0], {"x": x, "r": ranks})
    for found, wanted in zip(emitted.call(emitted.load(spec, order=0).f, x, ranks), expected, strict=True):
        assert_close(found, wanted)


@broadly
@pytest.mark.parametrize("name", test_examples.CASES)
def test_example(emitted, name):
    test_examples.test_kernel(emitted, name)


@broadly
@pytest.mark.parametrize("source", [*test_gradient.SOURCES, *test_gather.READS, *test_gather.WRITES])
def test_against_the_interpreter(emitted, source):
    kernel, rng = kernel_of(source), np.random.default_rng(0)
    arguments = arguments_for(kernel, **test_gradient.INTEGERS, S=2, T=3)
    results = run_kernel(kernel, arguments)
    seeds = [random_floats(rng, one) if one.dtype.kind in "fc" else None for one in results]
    backward = adjoint(kernel)
    slopes = run_kernel(backward, extended(backward, arguments, [seed for seed in seeds if seed is not None]))

    header, body = source.split(":;")
    module = emitted.load("\n    ".join([f"kernel f{header}:", *map(str.strip, body.split(";"))]))
    values = in_precision(kernel, arguments, "float64")
    found, gradients = emitted.pull(module.f, values, seeds, wrt=[array.name for array in floats(kernel)])
    for have, want in zip([*found, *gradients.values()], [*results, *slopes], strict=True):
        assert_close(have, want, atol=1e-12, scaled=tolerance(kernel, "float64"))


@broadly
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("family", [random_program, random_layers])
def test_random_program(emitted, family, seed):
    program, rng = family(seed), np.random.default_rng(seed)
    oracle, precision = Oracle(program), ("float64", "float32")[seed % 2]
    kernel, arguments = emitted.load(program.spec).main, program.arguments(precision)
    inputs = [arguments[array.name] for array in oracle.kernel.arguments]
    results = emitted.call(kernel, *inputs)
    found = {array.name: result for array, result in zip(oracle.kernel.results, results, strict=True)}
    if oracle.wrt:
        cotangents = [handed_over(*pair, rng) for pair in zip(oracle.cotangents, results, strict=True)]
        wrt = [name for name in oracle.wrt if rng.random() < 0.8] or oracle.wrt
        found |= {f"d{name}": one for name, one in emitted.pull(kernel, inputs, cotangents, wrt=wrt)[1].items()}
    oracle.compare(found, precision)
