"""Derivatives where calculus is silent: ties, kinks, zeros and infinities. Both modes must agree."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

from tests.interpreted import extended, kernel_of
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint, tangent

X, ROWS = "(x: real[N]) -> y:; ", "(x: real[N, M]) -> y:; "
PRODUCT = X + "y = prod[i](x[i])"

# The gradient of the sum of the result.
GRADIENTS = [
    (X + "y = max[i](x[i])", [2, 7, 7], [0, 1, 0]),
    (X + "y = max[i](x[i])", [-inf, -inf], [1, 0]),
    (X + "y = min[i](x[i])", [1, nan, nan], [0, 1, 0]),
    (X + "y = min[i if x[i] > 9](x[i])", [1, 2], [0, 0]),
    (X + "y = max[i in -1:1](x[i + 1])", [3, 1], [1, 0]),
    (X + "y = max[i](sqrt(x[i]))", [0, 4], [0, 0.25]),
    (X + "t[i] = sqrt(x[i]); y = max[i](t[i])", [0, 4], [0, 0.25]),
    (X + "y[k] = min[i](x[i], rank=k) where k in 0:2", [5, 1, 3, 1], [0, 1, 0, 1]),
    (X + "y[i] = max[k in 0:2](x[i + k])", [1, 1, 1], [1, 1, 0]),
    (ROWS + "y = min[j, i](x[i, j])", [[1, 0], [0, 1]], [[0, 0], [1, 0]]),
    (ROWS + "y = min[i, j if i > 0](x[i, j])", [[1, 1], [inf, inf]], [[0, 0], [1, 0]]),
    (X + "y: real[1] = -inf; y[0] max= x[i]", [5, 5, 1], [1, 0, 0]),
    (X + "y: real[1] = 5; y[0] max= x[i]", [5, 1], [0, 0]),
    (X + "y: real[1]; y[0] min= x[i]", [-1, nan, nan], [0, 1, 0]),
    (X + "y = min(x[0], x[1]) + 4 * max(x[0], x[1])", [1, 1], [2.5, 2.5]),
    (X + "y = min(x[0], x[1] * x[2])", [1, inf, 2], [1, 0, 0]),
    (X + "y[i] = relu(x[i]) + 2 * abs(x[i])", [-1, 0, 1], [-2, 0, 3]),
    (X + "y[i] = clip(x[i], -1, 1)", [-2, -1, 1, 2], [0, 1, 1, 0]),
    (X + "y[i] = softplus(x[i]) + 2 * logaddexp(x[i], 0) + sinc(x[i])", [0], [1.5]),
    (X + "y[i] = log(x[i]) if x[i] > 0 else 0", [0, 2], [0, 0.5]),
    (X + "y = sum[j in 0:N if x[j] < 0](sum[i](x[i]) * inf)", [1, 2], [0, 0]),
    (X + "y = mean[i if x[i] < 0](x[i])", [1, 2], [0, 0]),
    (X + "y[i] = sqrt(x[i])", [0], [inf]),
    (X + "y = sqrt(sum[i](x[i]**2))", [0, 0], [0, 0]),
    (X + "q[i] = x[i] * x[i]; s = sum[i](q[i]); y = sqrt(s)", [0, 0], [0, 0]),
    (X + "r = sqrt(x[0]); y = r * x[1]", [0, 0], [0, 0]),
    (X + "y: real[N]; y[t] = sqrt(y[pad(t - 1)] * x[t]) + x[t]**2 scan t", [0, 0], [0, 0]),
    (X + "y = hypot(x[0], x[1]) + atan2(x[0], x[1])", [0, 0], [0, 0]),
    (X + "y = x[0]**x[1]", [0, 2], [0, 0]),
    (X + "y = x[0]**x[1]", [0, 0], [0, 0]),
    (X + "y = x[0]**x[1]", [0, 0.25], [inf, 0]),
    (X + "y = xlogy(x[0], x[1])", [0, 0], [0, 0]),
    (X + "y = xlogy(x[0], x[1])", [0, -1], [0, 0]),
    (X + "y = xlogy(x[0], x[1])", [1, 0], [-inf, inf]),
    (X + "y[i] = xlogy(x[i], x[i])", [1e-320], [np.log(1e-320) + 1]),
    (X + "y = hypot(x[0], x[1])", [-inf, 3], [-1, 0]),
    (X + "y = atan2(x[0], x[1])", [-inf, 3], [0, 0]),
    (X + "y[i] = sigmoid(x[i]) + tanh(x[i]) + atan(x[i]) + erf(x[i]) + asinh(x[i])", [-inf, inf], [0, 0]),
    (X + "y[i] = softplus(x[i])", [-inf, inf], [0, 1]),
    *(
        (X + formula, x, expected)
        for formula in ("y = logaddexp(x[0], x[1])", "y = logsumexp[i](x[i])")
        for x, expected in [([3, inf], [0, 1]), ([inf, -inf], [1, 0]), ([inf, inf], [0.5, 0.5]), ([-inf, -inf], [0, 0])]
    ),
    (X + "y = max(x[0], x[1]) + 4 * min(x[0], x[1])", [inf, 3], [1, 4]),
    (X + "y = max(x[0], x[1]) + 4 * min(x[0], x[1])", [inf, inf], [2.5, 2.5]),
    (X + "y = sum[k in 0:N - 2](sum[j](x[j] * x[j]))", [1, inf], [0, 0]),
    (X + "t = sum[j](x[j] * x[j]); y = sum[k in 0:N - 2](t)", [1, inf], [0, 0]),
    (PRODUCT, [], []),
    (PRODUCT, [0], [1]),
    (PRODUCT, [2, 0, 3], [0, 6, 0]),
    (PRODUCT, [0, 0, 3], [0, 0, 0]),
    (PRODUCT, [0, 0, 0, 3], [0, 0, 0, 0]),
    (PRODUCT, [1e-200, 1e-200, 2], [2e-200, 2e-200, 0]),
    (X + "y = logsumexp[i](x[i])", [1e300, 1e300], [0.5, 0.5]),
    (X + "y = logsumexp[i](x[i])", [-inf, -inf], [0, 0]),
]


def gradient(kernel, x):
    backward = adjoint(kernel)
    seed = np.ones_like(run_kernel(kernel, {"x": x})[0])
    return run_kernel(backward, extended(backward, {"x": x}, [seed]))[0]


@pytest.mark.parametrize(("source", "x", "expected"), GRADIENTS)
def test_both_modes(source, x, expected):
    kernel, x = kernel_of(source), np.array(x, float)
    assert_allclose(gradient(kernel, x), expected)
    forward = tangent(kernel)
    slopes = [run_kernel(forward, {"x": x, "tx": unit.reshape(x.shape)})[1].sum() for unit in np.eye(x.size)]
    assert_allclose(slopes, np.ravel(expected))


@pytest.mark.parametrize("softening", ["", " + 5e-324"])
def test_the_gradient_of_an_entropy_at_a_subnormal_probability(softening):
    kernel = kernel_of(X + f"y = x[0] * log(x[0]{softening})")
    assert_allclose(gradient(kernel, np.array([1e-310])), np.log(1e-310) + 1)


@pytest.mark.parametrize(("x", "expected"), [([2, inf, 3], [inf, 6, inf]), ([inf, -inf, inf], [-inf, inf, -inf])])
def test_product_with_infinite_factors(x, expected):
    assert_allclose(gradient(kernel_of(PRODUCT), np.array(x)), expected)


@pytest.mark.parametrize("x", [[2, 0, 3, 5], [0, 2, 0, 5], [0, 0, 0, 5], [0, 0]])
def test_second_derivative_of_a_product_with_zeros(x):
    x, backward = np.array(x, float), adjoint(kernel_of(PRODUCT))
    expected = [[np.delete(x, [i, j]).prod() * (i != j) for j in range(x.size)] for i in range(x.size)]
    arguments = {"x": x, "dy": 1.0}
    pulled, pushed = adjoint(backward), tangent(backward)
    assert_allclose([run_kernel(pulled, extended(pulled, arguments, [u]))[0] for u in np.eye(x.size)], expected)
    assert_allclose([run_kernel(pushed, extended(pushed, arguments, [u, 0.0]))[1] for u in np.eye(x.size)], expected)
