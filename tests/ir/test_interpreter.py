"""The oracle itself, against answers that are known without it."""

from collections import Counter

import numpy as np
import pytest

from tests.devices import assert_close
from tests.language import test_cases, test_edges, test_functions
from tests.tables import case_name, integers
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint
from tkc.syntax import read_spec


def kernels_of(spec):
    return {kernel.name: kernel for kernel in read_spec(spec).kernels}


def run(kernel, *arguments, **options):
    names = [parameter.array.name for parameter in kernel.parameters]
    return run_kernel(kernel, dict(zip(names, arguments, strict=True)), **options)


@pytest.mark.parametrize("case", test_cases.CASES + test_edges.CASES, ids=case_name)
def test_known_answer(case):
    kernel, gradients = kernels_of(case.spec)[case.name], None
    results = run(kernel, *case.inputs())
    if case.gradients:
        pairs = zip(results, case.seeds(results), strict=True)
        seeds = [np.zeros_like(y) if seed is None else seed for y, seed in pairs if y.dtype.kind in "fc"]
        names = [parameter.array.name for parameter in kernel.parameters if parameter.array.type.is_float]
        gradients = dict(zip(names, run(adjoint(kernel), *case.inputs(), *seeds), strict=True))
    case.compare(results, gradients)


def test_each_function_is_the_one_that_it_names():
    kernels, x = kernels_of(test_functions.SPEC), np.linspace(-2.5, 2.5, 21)
    for name, kernel in kernels.items():
        kind, function = name.split("_")
        inputs = [x if kind == "real" else x + 0.3j, np.roll(x, 3)][: len(kernel.parameters)]
        with np.errstate(all="ignore"):
            expected = (test_functions.REAL | test_functions.COMPLEX | test_functions.BINARY)[function](*inputs)
        finite = np.isfinite(expected)
        assert_close(run(kernel, *inputs)[0][finite], expected[finite], rtol=1e-13, what=name)


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("gather", [np.ones(3), integers(3)], IndexError),
        ("gather", [np.ones(3), integers(-1)], IndexError),
        ("gather", [np.ones(3), np.ones(1)], TypeError),
        ("matvec", [np.ones((2, 3)), np.ones(2)], ValueError),
        ("matvec", [np.ones(3), np.ones(3)], ValueError),
    ],
)
def test_bad_arguments(name, arguments, error):
    with pytest.raises(error):
        run(kernels_of(test_cases.SPEC)[name], *arguments)


def test_shared_and_invariant_parts_are_computed_once():
    nested = "twice(" * 10 + "sum[j](exp(x[j]))" + ")" * 10
    spec = f"def twice(u) = u + u\nkernel f(x: real[N]) -> y:\n    y[i] = x[i] * {nested}\n"
    counts = Counter()
    (y,) = run(kernels_of(spec)["f"], np.full(7, 0.5), counts=counts)
    assert_close(y, np.full(7, 0.5 * 2**10 * 7 * np.exp(0.5)), rtol=1e-13)
    assert (counts["exp"], counts["add"], counts["mul"]) == (7, 10, 7)
