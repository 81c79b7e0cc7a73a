"""`deriv`: a def's own derivative, in every mode."""

import numpy as np
import pytest
import torch

from tests.devices import assert_close
from tests.interpreted import arguments_for, check_derivatives, kernel_of
from tests.ir.test_printer import check_with_adjoint
from tests.numba_modules import broadly
from tests.tables import Case, case_name, check_case, integers

X = "(x: real[N]) -> y:;"
CASES = [
    Case("straight", X + "def f(u) = round(u) deriv 1; y[i] = f(2 * x[i])**2", [[0.3, 1.4]], [[1, 9]], {"x": [4, 12]}),
    Case(
        "spike",
        X + "def fires(u) = u > 0 deriv 1 / (1 + abs(u))**2; y: real[N]; y[t] = fires(x[t] - y[pad(t - 1)]) scan t",
        [[1, -2]],
        [[1, 0]],
        {"x": [15 / 64, 1 / 16]},
    ),
    Case(
        "two",
        "(x: real[N], k: int[N]) -> y:; def f(a, i, b) = a * b + k[i] deriv k[i], 0, -1; y = sum[i](f(x[i], i, x[0]))",
        [[2, 3], integers(10, 20)],
        [40],
        {"x": [8, 20]},
    ),
    Case(
        "turned",
        "(z: complex[N], x: real) -> y:; def f(u, v) = u + v deriv 2j, 3 + 1j; y[i] = f(z[i], x)",
        [[1j], 2.0],
        [[2 + 1j]],
        {"z": [-2j], "x": 3},
    ),
    Case(
        "named",
        "(deriv: real[1]) -> y:; def f(deriv) = deriv deriv -deriv; y = f(deriv[0])",
        [[2]],
        [2],
        {"deriv": [-2]},
    ),
]


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer(device, case):
    check_case(device, case, CASES)


@broadly
@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer_in_numba(emitted, case):
    check_case(emitted, case, CASES)


@pytest.mark.parametrize(
    "body",
    [
        "def f(u, v) = u * v deriv sin(v), u * u; y[i] = f(x[i], sum[j](x[j]))**2",
        "def g(u) = u deriv 2 * u; def f(u) = exp(u) deriv g(u); y[i] = x[i]; for t in 0:3:; > y[i] = f(y[i]) / 9",
        "def f(u) = u deriv sum[k in 0:3](u**k); y = max[i](f(f(x[i])))",
    ],
)
def test_every_mode_follows_the_slope_and_prints_it(body):
    kernel = kernel_of(X + body)
    check_derivatives(kernel, arguments_for(kernel), order=2)
    check_with_adjoint(kernel, arguments_for(kernel))


def test_slopes_that_no_function_has_keep_their_asymmetry_and_the_rule_for_poles(cpu):
    spec = "kernel f(x: real[3]) -> y:\n def g(u, v) = u deriv v, 0\n y = g(x[0], x[1]) + exp(-sqrt(x[2]**2)**2)\n"
    kernel, x = cpu.load(spec, order=2).f, torch.tensor([1.0, 2, 0], dtype=torch.float64)
    found = torch.autograd.functional.hessian(kernel, x)
    assert found[:2].tolist() == [[0, 1, 0], [0, 0, 0]]
    assert found[2, 2].isnan() or found[2, 2] == -2


def test_the_value_does_not_compute_the_slope(cpu):
    source = cpu.load("def f(u) = 2 * u deriv erf(u)\nkernel g(x: real) -> y:\n    y = f(x)\n", order=0).__source__
    assert "tk.erf(" not in source


MATERN = """
def decay(s) = exp(-sqrt(5 * s))
def matern(s) = (1 + sqrt(5 * s) + 5 * s / 3) * decay(s) deriv -5 / 6 * (1 + sqrt(5 * s)) * decay(s)

kernel total(x: real[N, D], y: real[M, D], length: real) -> e:
    e = sum[i, j](matern(sum[d]((x[i, d] - y[j, d])**2) / length**2))

kernel line(r: real[N]) -> k:
    s[i] = r[i]**2
    k[i] = matern(s[i])
"""


def matern(x, y, length):
    r = 5**0.5 * (x[:, None] - y).norm(dim=-1) / length
    return ((1 + r + r * r / 3) * torch.exp(-r)).sum()


def test_matern_has_its_curvature_at_zero_distance(device):
    module = device.load(MATERN, order=2)
    x, y, along = np.array([[1.0, 2.0]]), np.array([[1.0, 2.0], [0.5, 1.0]]), np.array([[0.6, -0.8]])
    far = torch.autograd.functional.hvp(lambda x: matern(x, torch.tensor(y[1:]), 2), *map(torch.tensor, (x, along)))[1]
    product = device.get(module.total.hvp(device.put((x, y, 2.0)), device.put((along, None, None))).x)
    assert_close(product, far.numpy() - 5 / 3 * along / 4, rtol=1e-12)


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
def test_matern_in_every_mode_of_pytorch(cpu, outer, inner):
    line, r = cpu.load(MATERN, order=2).line, torch.tensor([0.0, 0.7], dtype=torch.float64)
    found = outer(inner(lambda r: line(r).sum()))(r)
    expected = 5 / 3 * (5 * r * r - 5**0.5 * r - 1) * torch.exp(-(5**0.5) * r)
    assert expected[0] == -5 / 3
    torch.testing.assert_close(found, expected.diag(), rtol=1e-12, atol=0)
