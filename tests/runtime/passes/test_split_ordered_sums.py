"""A long ordered sum has the same bits whether its pieces are computed side by side, unrolled or in one plain loop."""

import numpy as np
import pytest

from tests.devices import Device, assert_close, check_against_torch, load_statements, passes_of, step_names

# A logsumexp of one term is that term, so `y` shows the bits of the sum.
DOT = "x: real[N, D], w: real[K, D]", "y[n] = logsumexp[k](sum[d](x[n, d] * w[k, d]))"
PLANE = "x: real[N, H, D], w: real[K, D]", "y[n] = logsumexp[k](sum[h, d](x[n, h, d] * w[k, d]))"


def check_bits(device, lines, shape, dtype="float32", **adjustments):
    x, w = (np.random.default_rng(size).standard_normal(size).astype(dtype) for size in (shape, (1, shape[-1])))
    ops, plain = load_statements(device, *lines, **adjustments), load_statements(Device("cpu"), *lines, disable=["all"])
    (y,) = device.call(ops.f, x, w)
    assert_close(y, plain.f(x, w))
    terms = (x.astype(float) * w).reshape(len(x), -1)
    assert_close(y, terms.sum(1), atol=10 * np.finfo(dtype).eps * np.abs(terms).sum(1))
    return passes_of(ops)


@pytest.mark.parametrize(
    ("lines", "shape", "dtype"),
    [
        (DOT, (3, 1024), "float32"),
        (DOT, (19, 1301), "float32"),
        (DOT, (2, 33_003), "float32"),
        (DOT, (2, 9001), "float64"),
        (PLANE, (3, 53, 21), "float32"),
        (PLANE, (2, 3, 401), "float32"),
        (PLANE, (2, 7, 200), "float32"),
    ],
)
def test_pieces_keep_the_bits(tuned, lines, shape, dtype):
    if tuned.simulated and dtype == "float64":
        pytest.skip("pieces of 4,096 terms are too much work for the simulated GPU")
    assert "split_ordered_sums" in check_bits(tuned, lines, shape, dtype, disable=["size_classes"])
    check_bits(tuned, lines, shape, dtype)


@pytest.mark.parametrize("length", [100, 383, 385, 1001])
def test_unrolling_keeps_the_bits(tuned, length):
    assert "split_ordered_sums" not in check_bits(tuned, DOT, (37, length))


def test_a_tangent_in_the_same_loop_changes_no_bit(backend):
    x, w = np.random.default_rng(0).standard_normal((2, 9, 420), np.float32)
    f, arrays = load_statements(backend, *DOT).f, backend.put([x, w[:1]])
    y, slope = backend.get(f.jvp(arrays, arrays))
    assert_close(y, backend.get(f(*arrays)))
    assert_close(slope, 2 * x.astype(float) @ w[0], scaled=1e-5)


def test_a_sum_leaves_the_loops_that_threads_share(tuned_gpu):
    lines = "x: real[N, D], w: real[K, D]", "y[n] = logsumexp[k](sum[d](x[n, d] * w[k, d])) - sum[d](x[n, d] * w[0, d])"
    ops = load_statements(tuned_gpu, *lines)
    check_against_torch(tuned_gpu, ops.f, lambda x, w: (x @ w.T).logsumexp(1) - x @ w[0], [(5, 21), (19, 21)])
    assert any(name.endswith("_ordered") for name in step_names(ops))


def test_pieces_that_are_too_many_to_store_stay_in_their_loops(cpu):
    x, w = np.random.default_rng(0).standard_normal((2, 1, 70_001), np.float32)
    lines = "x: real[D], w: real[K, D]", "y[n] = logsumexp[k](sum[d](x[d] * (w[k, d] + n))) where n in 0:300"
    ops = load_statements(cpu, *lines, panel_bytes=0, enough_ordered_sums=1000)
    plain = load_statements(cpu, *lines, disable=["all"])
    assert_close(ops.f(x[0], w), plain.f(x[0], w))
    assert "split_ordered_sums" not in passes_of(ops)
