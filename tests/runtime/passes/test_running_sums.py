"""The promised accuracy of running sums in every spelling, against sums in extended precision.

A sequence starts at 1 and goes on in terms just under half a unit in its last place, which a plain chain loses.
"""

import numpy as np
import pytest

from tests.devices import assert_close

PROMISE = {"float32": 1e-5, "float64": 1e-12}
STEPS = {"float32": 400, "float64": 12_000}  # of which a plain chain loses more than is promised


def lagged(x, lag):
    return x.reshape(len(x), -1, lag).cumsum(1).reshape(x.shape)


def shifted(x):
    h = x.copy()
    for t in range(1, x.shape[1]):
        h[:, t] += np.roll(h[:, t - 1], 1)
    return h


SCANS = {  # the right side, and the same with NumPy
    "plain": ("h[b, pad(t - 1)] + x[b, t] scan t", lambda x: x.cumsum(1)),
    "signs": ("-(-x[b, t] - h[b, pad(t - 1)]) scan t", lambda x: x.cumsum(1)),
    "condition": ("x[b, t] / 2 + (h[b, t - 1] if t > 0 else 0) + 0.5 * x[b, t] scan t", lambda x: x.cumsum(1)),
    "restarting": ("x[b, t] if x[b, t] > 0.5 else h[b, pad(t - 1)] + x[b, t] scan t", lambda x: x.cumsum(1)),
    "backwards": ("h[b, pad(t + 1)] + x[b, T - 1 - t] scan -t", lambda x: x.cumsum(1)[:, ::-1]),
    "lag": ("h[b, pad(t - 2)] + x[b, t] scan t", lambda x: lagged(x, 2)),
    "two_indices": ("h[b, pad(t - 1)] + x[b, t] scan b, t", lambda x: x.cumsum(1)),
    "table": (
        "h[pad(b - 1), t] + h[b, pad(t - 1)] - h[pad(b - 1), pad(t - 1)] + x[b, t] scan b, t",
        lambda x: x.cumsum(0).cumsum(1),
    ),
    "switched": ("(x[b, t] < 2) * h[b, pad(t - 1)] + x[b, t] scan t", lambda x: x.cumsum(1)),
    "beside_another_rule": (
        "h[b, pad(t - 1)] + (x[b, t] if b == 0 else 0 * tanh(h[0, pad(t - 1)])) scan t",
        lambda x: x.cumsum(1) * [[1], [0]],
    ),
    "coupled": ("h[wrap(b - 1), pad(t - 1)] + x[b, t] scan t", shifted),
}
SPEC = "".join(
    f"kernel {name}(x: real[B, T]) -> h:\n    h: real[B, T]\n    h[b, t] = {right}\n"
    for name, (right, _) in SCANS.items()
)
SPEC += """
kernel down(x: real[T, B]) -> h:
    h: real[T, B]
    h[t, b] = h[pad(t - 1), b] + x[t, b] scan t

kernel complex_sum(x: complex[B, T]) -> h:
    h: complex[B, T]
    h[b, t] = h[b, pad(t - 1)] + x[b, t] scan t

kernel discounted(x: real[B, T], a: real[T]) -> h:
    h: real[B, T]
    h[b, t] = a[t] * h[b, pad(t - 1)] + x[b, t] scan t

kernel pinned(x: f64[B, T]) -> h:
    h: f32[B, T]
    h[b, t] = h[b, pad(t - 1)] + x[b, t] scan t
"""


def sequences(dtype, steps, count=2):
    x = np.random.default_rng(0).uniform(0.45, 0.49, (count, steps)) * np.finfo(dtype).eps
    x[:, :2] = 1, 0.25
    return x.astype(dtype)


def check(found, expected):
    assert_close(found, expected, rtol=PROMISE[found.real.dtype.name])


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.heavy)])
def test_each_spelling(device, name, dtype):
    x = sequences(dtype, STEPS[dtype] * (2 if name == "lag" else 1))
    x[:, 1] = 1 if name == "lag" else 0.25
    check(device.call(getattr(device.load(SPEC, ptx=True), name), x)[0], SCANS[name][1](x.astype(np.longdouble)))


def test_a_launch_for_each_step(tuned):
    x = sequences("float32", 301, count=5)
    check(tuned.call(tuned.load(SPEC).coupled, x)[0], shifted(x.astype(float)))


@pytest.mark.parametrize("dtype", PROMISE)
def test_segments_and_values_that_are_not_finite(tuned, dtype):
    ops, x = tuned.load(SPEC), sequences(dtype, STEPS[dtype], count=4)
    x[1, 70], x[2, 90], x[2, 300], x[3, 5] = np.inf, -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = x.astype(np.longdouble).cumsum(1)
    check(tuned.call(ops.plain, x)[0], expected)
    check(tuned.call(ops.down, x.T.copy())[0], expected.T)


def test_a_parallel_scan_that_runs_again_in_order(gpu):
    x = sequences("float32", 2100)
    x[1, -1] = np.inf
    check(gpu.call(gpu.load(SPEC, ptx=True).discounted, x, np.ones(2100, "f"))[0], x.astype(float).cumsum(1))


@pytest.mark.parametrize("dtype", PROMISE)
def test_complex_terms(device, dtype):
    x = sequences(dtype, STEPS[dtype]) * (1 - 2j)
    check(device.call(device.load(SPEC, ptx=True).complex_sum, x)[0], x.astype(np.clongdouble).cumsum(1))


def test_narrow_results(device):
    ops, x = device.load(SPEC, ptx=True), sequences("float32", 400).astype(float)
    check(device.call(ops.pinned, x)[0], x.cumsum(1))
    assert device.call(ops.plain, np.ones((1, 5000), "e"))[0][0, -1] == 5000


@pytest.mark.parametrize("name", ["plain", "condition", "coupled"])
def test_gradients(device, name):
    x = sequences("float32", 400, count=1).repeat(2, 0)
    _, gradients = device.pull(getattr(device.load(SPEC, ptx=True), name), [x], [x[:, ::-1].copy()])
    check(gradients["x"], x.astype(float).cumsum(1)[:, ::-1])


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", PROMISE)
@pytest.mark.parametrize("shape", [(1, 2_000_000), (1000, 2000)])
def test_long_sequences(device, dtype, shape):
    ops, x = device.load(SPEC), np.full(shape, 0.1, dtype)
    expected = np.broadcast_to(np.arange(1, shape[1] + 1) * np.longdouble(x[0, 0]), shape)
    check(device.call(ops.plain, x)[0], expected)
    check(device.call(ops.down, x.T.copy())[0], expected.T)
    if shape[0] == 1:
        check(device.call(ops.discounted, x, np.ones(shape[1], dtype))[0], expected)
        check(device.get(ops.plain.jvp((device.put(x),), (device.put(x),))[1]), expected)
