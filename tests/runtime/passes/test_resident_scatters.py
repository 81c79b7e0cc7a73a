"""A scatter in double precision, into an array that a resident loop keeps in a block's own memory."""

import numpy as np
import pytest

from tests.devices import load_statements, passes_of

STATEMENTS = [
    "y[b, i, j] = x[b, i, j]",
    "for t in 0:20:",
    "    flow[b, i, e] = (y[b, i, at[e]] - y[b, i, to[e]]) * w[e]",
    "    net: real[B, I, J]",
    "    net[b, i, at[e]] += flow[b, i, e]",
    "    net[b, i, to[e]] -= flow[b, i, e]",
    "    y[b, i, j] = 0.7 * y[b, i, j] + 0.1 * net[b, i, j]",
]


@pytest.mark.parametrize("shape", [(3, 12, 16), (2, 5, 13)])
def test_its_rounding_errors_stay_out_of_the_neighbours(device, shape):
    rng = np.random.default_rng(0)
    at, to, w = np.array([4, 4, 8, 10]), np.array([8, 12, 2, 4]), rng.random(4)
    x = rng.standard_normal(shape) * np.where(np.arange(shape[2]) % 2, 1, 1e15)
    expected = x
    for _ in range(20):
        flow, net = (expected[..., at] - expected[..., to]) * w, np.zeros(shape)
        np.add.at(net, (..., at), flow)
        np.subtract.at(net, (..., to), flow)
        expected = 0.7 * expected + 0.1 * net
    signature = "x: real[B, I, J], w: real[E], at: int[E], to: int[E]"
    module = load_statements(device, signature, *STATEMENTS, force=["resident_loops"])
    arguments = [x, w, at, to]
    for (found,) in device.call(module.f, *arguments), device.pull(module.f, arguments, [np.ones(shape)])[0]:
        np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert device.name == "cuda" or "resident_loops" in passes_of(module)
