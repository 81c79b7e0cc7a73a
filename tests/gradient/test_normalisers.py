"""The gradient by what scales all the terms of a sum alike, against PyTorch."""

import numpy as np
import pytest

from tests.devices import check_against_torch, load_statements, passes_of

SIGNATURE = "s: real[N, M], t: real[N], v: real[M]"
CASES = {
    "exp(s[i, j] - t[i]) * v[j]": lambda s, t, v: (s - t[:, None]).exp() @ v,
    "s[i, j] * v[j] / t[i]": lambda s, t, v: s @ v / t,
    "exp(s[i, j] - t[i]) * v[j] / t[i]": lambda s, t, v: (s - t[:, None]).exp() @ v / t,
    "exp(s[i, j] * t[i] - t[i]) * v[j]": lambda s, t, v: ((s - 1) * t[:, None]).exp() @ v,
    "v[j] / exp(s[i, j] - t[i])": lambda s, t, v: (t[:, None] - s).exp() @ v,
    "exp(t[i] - v[j]) * s[i, j]": lambda s, t, v: s @ (-v).exp() * t.exp(),
}


@pytest.mark.parametrize("term", CASES)
def test_gradients(cpu, term):
    ops = load_statements(cpu, SIGNATURE, f"y[i] = sum[j]({term})")
    check_against_torch(cpu, ops.f, CASES[term], [(7, 5), (7,), (5,)])


def test_sum_without_terms_has_no_gradient_by_a_zero_divisor(cpu):
    ops = load_statements(cpu, SIGNATURE, "y[i] = sum[j if s[i, j] > 0](v[j] / t[i])")
    s, t = np.array([[1.0, 1.0], [-1.0, -1.0]]), np.array([2.0, 0.0])
    np.testing.assert_array_equal(ops.f.grad(s, t, np.ones(2)).t, [-0.5, 0])


def test_products_under_a_logsumexp_are_kept_for_its_second_pass(tuned):
    ops = load_statements(tuned, "a: real[N, D], b: real[M, D]", "y[i] = logsumexp[j](sum[d](a[i, d] * b[j, d]))")
    tuned.call(ops.f, np.ones((37, 90)), np.ones((41, 90)))
    assert "hoist" in passes_of(ops)
    check_against_torch(tuned, ops.f, lambda a, b: (a @ b.T).logsumexp(1), [(37, 90), (41, 90)])
