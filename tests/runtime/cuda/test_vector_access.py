"""Halves move sixteen bytes at a time, wherever a thread's neighbours are aligned and share their mask."""

import ml_dtypes
import numpy as np
import pytest

from tests.devices import load_statements, steps_of
from tkc.runtime.graph.nodes import graph_nodes

CASES = {
    "rows": (
        "x: real[N, D]",
        "y[n, d] = x[n, d] * rsqrt(mean[e](x[n, e]**2))",
        lambda x: x / np.sqrt((x**2).mean(1, keepdims=True)),
    ),
    "swapped halves": (
        "x: real[N, 2 * P]",
        "y[n, d] = x[n, d] * x[0, d % P] + (-x[n, d + P] if d < P else x[n, d - P])",
        lambda x: x * np.tile(x[0, : x.shape[1] // 2], 2) + np.hstack([-np.hsplit(x, 2)[1], np.hsplit(x, 2)[0]]),
    ),
}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("columns", "widths"), [(2048, {8}), (2044, {1, 4})])
@pytest.mark.parametrize("name", CASES)
def test_eight_halves_in_one_access(gpu, name, columns, widths, dtype):
    signature, statement, formula = CASES[name]
    module = load_statements(gpu, signature, statement, ptx=True, least_tuned_work=0, thread_tiles=(1, 8))
    rows = 160 if gpu.simulated else 1280  # enough to fill the device
    x = np.random.default_rng(0).standard_normal((rows, columns)).astype(dtype)
    (y,) = gpu.call(module.f, x)
    np.testing.assert_allclose(y.astype(float), formula(x.astype(float)), rtol=ml_dtypes.finfo(dtype).eps, atol=1e-6)
    nodes = graph_nodes(effect for step in steps_of(module) for effect in step.nest.effects)
    assert {node.detail.width for node in nodes if node.op == "load" and node.buffer.name == "x"} <= widths
