"""Running sums in SIMD lanes. The terms are whole numbers, so every order of adding them gives the same bits."""

import numpy as np
import pytest

from tests.devices import Device, load_statements, passes_of
from tkc.runtime.cpu.host import host_processor

CPU = Device("cpu")
pytestmark = pytest.mark.skipif(host_processor().vector_bits < 256, reason="two lanes do not pay")


def scan(right, signature="x: real[B, T]"):
    return load_statements(CPU, signature, "y: real[B, T]", f"y[b, t] = {right}", verify=True)


def terms(steps):
    return np.random.default_rng(0).integers(1, 100, (19, steps)).astype("f")


def test_every_length_of_the_last_vectors_in_both_directions():
    ops = scan("y[b, pad(t - 1)] + x[b, t] scan t")
    for steps in (129, 135, 136, 137, 159, 160, 161):
        x = terms(steps)
        y, gradients = CPU.pull(ops.f, [x], [x])
        np.testing.assert_array_equal(y[0], x.cumsum(1))
        np.testing.assert_array_equal(gradients["x"], x[:, ::-1].cumsum(1)[:, ::-1])
    assert passes_of(ops).count("parallel_scan") == 14


def test_a_term_reaches_no_earlier_entry():
    """Beyond the end of a row this term is infinite too."""
    ops, x = scan("y[b, pad(t - 1)] + 64 / x[b, t] scan t"), 2 ** (terms(141) % 5)
    x[0, 70], x[1, [3, 5]], x[2, 140] = 0, [0, -0.0], np.nan
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(ops.f(x), (64 / x).cumsum(1))
    assert "parallel_scan" in passes_of(ops)


def test_a_first_entry_of_its_own_and_a_second_array():
    ops = scan("y[b, t - 1] - x[b, t] * w[b] if t > 0 else 5 scan t", "x: real[B, T], w: real[B]")
    x, w = terms(150), np.arange(19, dtype="f")
    np.testing.assert_array_equal(ops.f(x, w), 5 - (x.cumsum(1) - x[:, :1]) * w[:, None])
    assert "parallel_scan" in passes_of(ops)


@pytest.mark.parametrize(("factor", "order"), [("(x[b, t] != 7) * ", "C"), ("", "F")])
def test_a_factor_or_a_strided_read_keeps_the_order(factor, order):
    ops, x = scan(f"{factor}y[b, pad(t - 1)] + x[b, t] scan t"), np.asarray(terms(150), order=order)
    expected = x.copy()
    for t in range(1, 150):
        expected[:, t] += expected[:, t - 1] * (x[:, t] != 7 if factor else 1)
    np.testing.assert_array_equal(ops.f(x), expected)
    assert "parallel_scan" not in passes_of(ops)
