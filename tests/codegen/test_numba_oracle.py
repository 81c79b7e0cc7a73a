"""At real sizes: the default module against that of `--emit numba`, with which it shares no run-time pass."""

import numpy as np
import pytest

from tests.devices import Device, assert_close
from tests.numba_modules import compiled

BOUND = {"float32": 1e-5, "float64": 1e-12}
FORMULAS = {
    "filtered": (
        "(x: real[N, D], y: real[M, D], v: real[M]) -> s:\n"
        "    s[i] = logsumexp[j if v[j] > -1](v[j] - sum[d]((x[i, d] - y[j, d])**2) * 0.3)",
        [(1500, 3), (2100, 3), (2100,)],
    ),
    "triangle": (
        "(a: real[N, N], b: real[N, K]) -> c:\n    c[i, k] = sum[j in 0:i + 1](a[i, j] * b[j, k])",
        [(300, 300), (300, 130)],
    ),
    "windows": (
        "(x: real[H, W], w: real[P, Q]) -> y:\n"
        "    y[i, j] = max[p, q](x[reflect(i + p - 1), pad(2 * j + q)] + w[p, q]) where i in 0:H, j in 0:W // 2",
        [(257, 515), (3, 4)],
    ),
}
SUMS = """
kernel total(x: real[N]) -> s:
    s = sum[i](x[i])

kernel scatter(x: real[N], at: int[N]) -> s:
    s: real[2]
    s[at[i]] += x[i]

kernel running(x: real[N], keep: real[N]) -> s:
    h: real[N]
    h[t] = keep[t] * h[pad(t - 1)] + x[t] scan t
    s = h[N - 1]

kernel rows(x: real[B, N], v: real[N, D]) -> s:
    s[b, d] = sum[j](exp(x[b, j]) * v[j, d])
"""


@compiled
@pytest.mark.parametrize("name", FORMULAS)
def test_default_module_agrees(emitted, name):
    source, shapes = FORMULAS[name]
    rng, default = np.random.default_rng(0), Device(emitted.name)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    kernel = default.load(f"kernel f{source}").f
    cotangents = [rng.standard_normal(default.call(kernel, *arrays)[0].shape, np.float32)]
    results, gradients = default.pull(kernel, arrays, cotangents)
    wanted, slopes = emitted.pull(emitted.load(f"kernel f{source}").f, arrays, cotangents)
    for found, expected in zip([*results, *gradients.values()], [*wanted, *slopes.values()], strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected, scaled=2e-5)


@compiled
@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, one) for name in ("total", "scatter", "running", "rows") for one in BOUND],
)
def test_long_sum_of_tenths(emitted, name, precision):
    """Equal terms round the same way at every step, so their errors add up."""
    tenths = np.full(2**21, 0.1, precision)
    arguments = {
        "total": [tenths],
        "scatter": [tenths, np.ones(tenths.shape, int)],
        "running": [tenths, np.ones_like(tenths)],
        "rows": [np.zeros_like(tenths)[None], tenths[:, None]],
    }
    (found,) = emitted.call(getattr(emitted.load(SUMS, order=0), name), *arguments[name])
    assert_close(found.ravel()[-1], np.float64(tenths[0]) * tenths.size, rtol=BOUND[precision])
