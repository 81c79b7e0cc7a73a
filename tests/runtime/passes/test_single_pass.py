"""Variances and logsumexps that go through their array once, piece by piece, against SciPy and PyTorch."""

import numpy as np
import pytest
from scipy.special import logsumexp

from tests.devices import assert_close, check_against_torch, load_statements, passes_of

VARIANCE = ["x: real[N, C]", "centre[c] = mean[n](x[n, c])", "y[c] = mean[n]((x[n, c] - centre[c])**2)"]
LOGSUMEXP = ["x: real[N, C]", "y[c] = logsumexp[n](x[n, c])"]


@pytest.mark.parametrize(
    ("lines", "formula"), [(VARIANCE, lambda x: x.var(0, correction=0)), (LOGSUMEXP, lambda x: x.logsumexp(0))]
)
def test_pieces_are_merged(tuned, lines, formula):
    ops = load_statements(tuned, *lines)
    for shape in ((203, 19), (100, 1), (1001, 1)):
        check_against_torch(tuned, ops.f, formula, [shape])
    assert passes_of(ops).count("single_pass") >= 3


def test_variance_far_from_zero_keeps_its_digits(tuned):
    x = (np.random.default_rng(0).standard_normal((1003, 19)) + 3000).astype(np.float32)
    assert_close(tuned.call(load_statements(tuned, *VARIANCE).f, x)[0], x.astype(float).var(0), rtol=1e-5)


@pytest.mark.parametrize(("lines", "formula"), [(VARIANCE, np.var), (LOGSUMEXP, logsumexp)])
def test_pieces_that_are_not_finite(tuned, lines, formula):
    x = np.random.default_rng(0).standard_normal((53, 19))
    x[:, 0], x[:20, 1], x[7, 2], x[52, 3], x[30, 4], x[:40, 5] = -np.inf, -np.inf, np.inf, np.nan, 2000, -2000
    x[:20, 6], x[20:, 6], x[3, 7], x[40, 7] = -np.inf, -2000, np.inf, -np.inf
    with np.errstate(all="ignore"):
        expected = formula(x, axis=0)
    assert_close(tuned.call(load_statements(tuned, *lines).f, x)[0], expected, rtol=1e-12)


def test_a_centre_that_differs_between_terms_is_not_moved(tuned):
    lines = "top[c] = max[n](x[n, c])", "y[c] = sum[n](exp(x[n, c] - (top[c] if n % 2 == 0 else 0)))"
    x = np.random.default_rng(0).standard_normal((53, 19))
    expected = np.exp(x[::2] - x.max(0)).sum(0) + np.exp(x[1::2]).sum(0)
    assert_close(tuned.call(load_statements(tuned, "x: real[N, C]", *lines).f, x)[0], expected, rtol=1e-12)


def test_a_peak_that_is_subtracted_by_hand_keeps_its_infinities(tuned):
    lines = "top[c] = max[n](x[n, c])", "y[c] = sum[n](exp(x[n, c] - top[c]))"
    x = np.random.default_rng(0).standard_normal((53, 19))
    x[:, 0], x[:20, 1], x[7, 2] = -np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = np.exp(x - x.max(0)).sum(0)
    assert_close(tuned.call(load_statements(tuned, "x: real[N, C]", *lines).f, x)[0], expected, rtol=1e-12)


def test_squares_that_overflow_or_underflow_give_no_nan_and_nothing_negative(tuned):
    ops, rng = load_statements(tuned, *VARIANCE), np.random.default_rng(0)
    huge = (1e30 * rng.standard_normal((53, 19))).astype(np.float32)
    assert (tuned.call(ops.f, huge)[0] == np.inf).all()
    for least in (1e-16, 3e-16, 1e-15):
        level = np.tile(rng.uniform(least, 3 * least, 19).astype(np.float32), (53, 1))
        assert (tuned.call(ops.f, level)[0] >= 0).all()
