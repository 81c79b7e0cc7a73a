"""`*=`: products that are scattered, exact with zeros, and linear in time."""

import numpy as np
import pytest
import torch

from tests.devices import assert_close, passes_of
from tests.interpreted import arguments_for, check_derivatives, extended, kernel_of, operations, spec_of
from tests.ir.test_printer import check_with_adjoint
from tests.numba_modules import broadly
from tests.tables import Case, case_name, check_case, integers
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint

INF = np.inf
SCATTER = "(x: real[E], at: int[E], start: real[N]) -> y:; y[n] = start[n]; y[at[e]] *= x[e]"
CASES = [
    Case(
        "zeros",
        SCATTER,
        [[2, 0, 3, 0, 5, 0, 7, 0, 0, 0], integers(0, 0, 0, 1, 1, 1, 2, 4, 4, 4), [1, 1, 0, 9, 1]],
        [[0, 0, 0, 9, 0]],
        {"x": [0, 6, 0, 0, 0, 0, 0, 0, 0, 0], "start": [0, 0, 7, 1, 0]},
    ),
    Case(
        "extremes",
        SCATTER,
        [[1e-200, 1e-200, INF, -2, 4], integers(0, 0, 1, 1, 1), [1, 1]],
        [[0, -INF]],
        {"x": [1e-200, 1e-200, -8, INF, -INF]},
    ),
    Case(
        "short",
        "(x: real[N, 4]) -> y:; y[n] = prod[d in 1:4 if x[n, d] != 9](x[n, d])",
        [[[8, 2, 0, 3], [8, 0, 5, 0], [8, INF, -2, 4], [8, 9, 2, 3]]],
        [[0, 0, -INF, 6]],
        {"x": [[0, 0, 6, 0], [0, 0, 0, 0], [0, -8, INF, -INF], [0, 0, 3, 2]]},
    ),
    Case(
        "short_twice",
        "(x: real[3]) -> y:; y = grad(prod[d](x[d]), x)",
        [[2, 0, 5]],
        [[0, 10, 0]],
        {"x": [5, 7, 2]},
    ),
    Case(
        "whole",
        "(k: int[E], at: int[E]) -> y:; y: int[2] = 1; y[pad(at[e])] *= k[e] where if k[e] != 0",
        [integers(3**20, -(3**19), 0, 5, 7), integers(0, 0, 1, 1, 2)],
        [[-(3**39), 5]],
    ),
    Case(
        "turning",
        "(z: complex[E], at: int[E]) -> y:; y: complex[3] = 2; y[at[e]] *= z[e]",
        [[1 + 1j, 2 - 1j, 0, 3 + 4j], integers(0, 0, 1, 1)],
        [[6 + 2j, 0, 2]],
        {"z": [4 + 2j, 2 - 2j, 6 - 8j, 0]},
    ),
]


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer(device, case):
    check_case(device, case, CASES)


@broadly
@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer_in_numba(emitted, case):
    check_case(emitted, case, CASES)


@pytest.mark.parametrize(("terms", "rows"), [(300, 3), (300, 40)])
def test_against_torch(backend, terms, rows):
    rng = np.random.default_rng(0)
    x, start, cotangent = (rng.choice([-1, 1], n) * rng.uniform(0.7, 1.4, n) for n in (terms, rows, rows))
    at = rng.integers(0, rows, terms)
    x[np.flatnonzero(at == 0)[:1]] = x[np.flatnonzero(at == 1)[:2]] = 0
    leaves = [torch.tensor(one, requires_grad=True) for one in (x, start)]
    expected = leaves[1].scatter_reduce(0, torch.tensor(at), leaves[0], "prod")
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(cotangent))
    (value,), gradients = backend.pull(backend.load(spec_of(SCATTER), ptx=True).f, [x, at, start], [cotangent])
    for found, right in zip((value, *gradients.values()), (expected.detach(), *wanted), strict=True):
        assert_close(found, right.numpy(), rtol=1e-12)


@pytest.mark.heavy
@pytest.mark.parametrize("rows", [2, 1000, 100_000])
def test_many_factors_meet(device, rows):
    rng, module = np.random.default_rng(0), device.load(spec_of(SCATTER))
    x, at = rng.choice([-2, -0.5], 200_000).astype(np.float32), rng.integers(0, rows, 200_000)
    x[rng.random(x.size) > 10 * rows / x.size] = -1
    expected = np.ones(rows, np.float32)
    np.multiply.at(expected, at, x)
    np.testing.assert_array_equal(device.call(module.f, x, at, np.ones_like(expected))[0], expected)
    assert rows > 2 or {"filtered_sums", "private_copies"} & set(passes_of(module))


def test_the_gradient_takes_linear_time():
    kernel = kernel_of(SCATTER)
    backward, counts = adjoint(kernel), []
    for size in (10, 40):
        arguments = arguments_for(kernel, E=4 * size, N=size, at=np.arange(4 * size) % size)
        counts.append(operations(backward, extended(backward, arguments, [np.ones(size)])))
    assert counts[1] <= 4.2 * counts[0]


def test_second_derivatives_at_zeros():
    backward = adjoint(kernel := kernel_of(SCATTER))
    arguments = extended(backward, {"x": [0.0, 0, 3, 5], "at": [0] * 4, "start": [2.0]}, [[1.0]])
    second = adjoint(backward)
    dx, *_ = run_kernel(second, extended(second, arguments, [[1.0, 0, 0, 0], [0.0]]))
    np.testing.assert_array_equal(dx, [0, 30, 0, 0])
    check_derivatives(kernel, {name: np.array(arguments[name]) for name in ("x", "at", "start")}, order=2)


@pytest.mark.parametrize(
    "body",
    [
        "y[at[i], j] *= x[i, j] + y[0, j] where if i != j",
        "y[i // 2, j] *= x[i, j]",
        "y[i, j] *= x[i, k] * x[k, j] where k in 0:2",
        "y[i + 1, 0] *= x[i, 1]",
        "y[i, j] *= x[i, j] where if x[i, j] > 0",
        "for t in 0:3:; > y[wrap(t), j] *= x[t, j]; > y[at[i], t] *= sin(y[i, t])",
    ],
)
def test_derivatives_and_printing(body):
    kernel = kernel_of(f"(x: real[N, M], at: int[N]) -> y:; y[i, j] = cos(x[i, j]); {body}")
    arguments = arguments_for(kernel, at=[1, 3, 1, 1, 0])
    check_derivatives(kernel, arguments, order=2)
    check_with_adjoint(kernel, arguments)


def test_a_ragged_product_with_narrow_bounds_has_a_tangent(cpu):
    spec = "kernel f(at: int[K + 1], x: real[N]) -> y:\n    y[k] = prod[i in at[k]:at[k + 1]](x[i])\n"
    primals = np.int32([0, 2, 5]), np.array([2.0, 3, 4, 0, 5])
    assert cpu.load(spec).f.jvp(primals, (None, np.ones(5)))[1].tolist() == [5, 20]
