"""Second derivatives where a built-in's slope is infinite or vanishes: the limit or NaN, in every mode."""

import numpy as np
import pytest
import torch
from numpy import inf
from numpy.testing import assert_allclose

from tests.interpreted import assert_well_formed, extended, kernel_of
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint, tangent

X = "(x: real[N]) -> y:; "
PAIRS = X + "r[i, j] = sqrt((x[i] - x[j])**2); y = sum[i, j](exp(-r[i, j]**2))"

# Of a function of one number, at a point. The limits come from its Taylor series.
LIMITS = [
    ("y = sqrt(x[0])", 0, -inf),
    ("y = sqrt(x[0])**4", 0, 2),
    ("y = cos(sqrt(x[0]))", 0, 1 / 12),
    ("y = exp(-sqrt(x[0]**2)**2)", 0, -2),
    ("y = sqrt(x[0]**4)", 0, 2),
    ("y = ((x[0]**4)**0.25)**2", 0, 2),
    ("y = rsqrt(x[0])**-4", 0, 2),
    ("y = 1 / (1 / x[0])**2", 0, 2),
    ("y = exp(2 * log(x[0]))", 0, 2),
    ("y = exp(xlogy(2, x[0]))", 0, 2),
    ("y = exp(2 * log1p(x[0]))", -1, 2),
    ("y = sqrt(1 - cos(x[0]))**2", 0, 1),
    ("y = hypot(x[0], 0)**2", 0, 2),
    ("y = hypot(x[0]**2, 0)", 0, 2),
    ("y = abs(complex(x[0], x[0]))**2", 0, 4),
    ("y = abs(complex(0, x[0]**2))", 0, 2),
    ("y = real(sqrt(complex(x[0], 0))**4)", 0, 2),
    ("y = sin(asin(x[0]))**2", 1, 2),
    ("y = acos(x[0])**2", 1, 2 / 3),
    ("y = acosh(x[0])**2", 1, -2 / 3),
    ("y = tanh(atanh(x[0]))**2", 1, 2),
    ("s = sum[i](x[i] * x[i]); r = sqrt(s); q = r * r; y = exp(q)", 0, 2),
    ("s: real[1]; s[0] += x[i]**2; y = sqrt(s[0])**2", 0, 2),
    ("s: real[1] = -inf; s[0] max= x[i]**2; y = sqrt(s[0])**2", 0, 2),
    ("y = sqrt(max[i](x[i]**2))**2", 0, 2),
    ("y = sqrt(prod[k in 0:2](x[0]))**2", 0, 2),
    ("h: real[3]; h[t] = h[pad(t - 1)] + x[0]**2 scan t; y = sqrt(h[2])**2", 0, 6),
    ("h: real[2]; h[t] = h[pad(t - 1)]**2 + (sqrt(x[0]**2) if t == 0 else 0) scan t; y = h[1]", 0, 2),
]
# Here a zero stays 0, so there is no excuse for NaN. The products are with the direction.
EXACT = [
    (X + "y = sum[i](sqrt(x[i]))", [0, 1], [0, 1], [0, -0.25]),
    (X + "y = sum[i](sqrt(x[i]) if x[i] > 0 else 0)", [0, 1], [1, 1], [0, -0.25]),
    (X + "t[i] = sqrt(x[i]); y = sum[i](t[i] if x[i] > 0 else 0)", [0, 1], [1, 1], [0, -0.25]),
    (X + "t[i] = sqrt(x[i]); y = max[i](t[i])", [0, 1], [1, 1], [0, -0.25]),
    (X + "t[i] = log(x[i]); y = sum[i](i * t[i])", [0, 1], [1, 1], [0, -1]),
    (X + "y = sum[i](sqrt(relu(x[i])))", [-1, 0, 1], [1, 1, 1], [0, 0, -0.25]),
    (X + "y = sum[i](sqrt(max(x[i], 0)))", [-1, 1], [1, 1], [0, -0.25]),
    (X + "y = sum[i](abs(x[i])**2 + sqrt(abs(x[i])))", [0], [1], [0]),
    (X + "y = x[0]**2.0 + x[1]**3 + x[2]**2.5", [0, 0, 0], [1, 1, 1], [2, 0, 0]),
    (X + "y = x[0]**x[1]", [0, 2], [1, 0], [2, None]),
    (PAIRS, [0, 1], [1, 0], [4 / np.e, -4 / np.e]),
    (X + "h[i] = 2 * x[i] + x[i]**3 * 0; y = sum[i, j](sqrt((h[i] - h[j])**2)**2)", [0, 1], [1, 0], [16, -16]),
    # The tails.
    (X + "y = sigmoid(x[0]) + sigmoid(x[1])", [50, -50], [1, 1], [-np.exp(-50), np.exp(-50)]),
    (X + "y = sum[i](tanh(x[i]))", [300, 1e-30, 1e4], [1, 1, 1], [-8 * np.exp(-600), -2e-30, 0]),
    (X + "y = softplus(x[0]) + atan(x[1]) + asinh(x[2])", [50, 1e99, 1e99], [1, 1, 1], [np.exp(-50), -2e-297, -1e-198]),
    (X + "y = logaddexp(x[0], x[1])", [50, 0], [1, 0], [np.exp(-50), -np.exp(-50)]),
    (X + "y = logaddexp(x[0], x[1])", [3, 3], [1, 0], [0.25, -0.25]),
]


def hessian_products(source, x, direction):
    """By forward over reverse, reverse over reverse, and forward over forward."""
    kernel, x, direction = kernel_of(source), np.array(x, float), np.array(direction, float)
    backward, forward = adjoint(kernel), tangent(kernel)
    pushed, pulled, twice = tangent(backward), adjoint(backward), tangent(forward)
    for derived in (pushed, pulled, twice):
        assert_well_formed(derived)
    return [
        run_kernel(pushed, extended(pushed, {"x": x}, [1.0, direction, 0.0]))[1],
        run_kernel(pulled, extended(pulled, {"x": x}, [1.0, direction]))[0],
        np.array([run_kernel(twice, extended(twice, {"x": x}, [u, direction, 0 * u]))[3] for u in np.eye(x.size)]),
    ]


@pytest.mark.parametrize(("body", "x", "limit"), LIMITS)
def test_the_limit_or_nan(body, x, limit):
    for (found,) in hessian_products(X + body, [x], [1]):
        assert np.isnan(found) or found == pytest.approx(limit)
    assert_allclose(hessian_products(X + body, [x], [0]), 0)


@pytest.mark.parametrize(("source", "x", "direction", "expected"), EXACT)
def test_exact_products(source, x, direction, expected):
    known = [entry is not None for entry in expected]
    for found in hessian_products(source, x, direction):
        assert_allclose(found[known], np.array(expected)[known].astype(float), rtol=1e-12)


CLOUDS = """
kernel f(x: real[N, D], y: real[M, D]) -> s:
    r[i, j] = sqrt(sum[d]((x[i, d] - y[j, d])**2))
    s = sum[i, j](exp(-r[i, j]**2))
"""


def gaussians(x, y):
    return torch.exp(-((x[:, None] - y) ** 2).sum(-1)).sum()


def test_a_cloud_against_itself(backend):
    """Each point is at distance 0 from its copy. That spoils only the points that move apart from theirs."""
    kernel, rng = backend.load(CLOUDS, order=2).f, np.random.default_rng(0)
    x, v = rng.normal(size=(2, 21, 3))
    w = v + np.eye(21, 1)
    found = backend.get(kernel.hvp(backend.put((x, x)), backend.put((v, w))).x)
    points, directions = (tuple(map(torch.tensor, pair)) for pair in ((x, x), (v, w)))
    expected = torch.autograd.functional.hvp(gaussians, points, directions)[1][0].numpy()
    assert_allclose(found[1:], expected[1:], atol=1e-12)
    assert_allclose(np.where(np.isnan(found[0]), expected[0], found[0]), expected[0], atol=1e-12)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_every_mode_of_pytorch(cpu, outer, inner):
    kernel, y = cpu.load(CLOUDS, order=2).f, torch.zeros(1, 1, dtype=torch.float64)
    second = outer(inner(lambda x: kernel(x, y)))
    assert second(y + 1).item() == pytest.approx(2 / np.e)
    assert second(y).isnan() or second(y).item() == pytest.approx(-2)
