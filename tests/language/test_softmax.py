"""The reducers `softmax`, `any` and `all`."""

import numpy as np
import pytest

from tests.devices import check_against_torch, step_names
from tests.interpreted import arguments_for, check_derivatives, kernel_of, spec_of
from tests.ir.test_printer import check_with_adjoint
from tests.numba_modules import PYTHON
from tests.tables import Case, case_name, check_case, integers

INF, E = np.inf, np.e
ROWS = "(s: real[N, M], v: real[M]) -> y:; y[i] = softmax[j](s[i, j], v[j])"
CASES = [
    Case(
        "hidden",
        ROWS,
        [[[-INF, -INF], [0, -INF], [1e30, 1e30]], [2, 4]],
        [[0, 2, 3]],
        {"s": [[0, 0], [0, 0], [-0.5, 0.5]], "v": [1.5, 0.5]},
    ),
    Case("no_terms", ROWS, [np.zeros((2, 0)), np.zeros(0)], [[0, 0]]),
    Case("offset", ROWS, [[[1e8, 1e8, 1e8]], [3, 3, 3]], [[3]], precision="float32"),
    Case(
        "earlier",
        "(x: real[N]) -> y:; y[i] = softmax[j in 0:i](0, x[j]) + softmax[j if j > i](-inf, x[j]) where i in 0:N",
        [[2, 4, 9]],
        [[0, 2, 3]],
        {"x": [1.5, 0.5, 0]},
    ),
    Case("narrowed", "(x: real[N]) -> y:; y = softmax[j](x[j], x[j + 1])", [[0, 1, 50]], [(1 + 50 * E) / (1 + E)]),
    Case("of_integers", "(k: int[N]) -> y:; y = softmax[j](k[j], j)", [integers(0, 1)], [E / (1 + E)]),
    Case(
        "quantifiers",
        "(x: real[N, M]) -> some, every, none, vacuous:; some[i] = any[j](x[i, j] > 0); every[i] = all[j](x[i, j]);"
        "none = any[i, j if i > 5](x[i, j]); vacuous = all[j in 0:0](x[0, j])",
        [[[0, 1], [-1, -2], [0, 0]]],
        [[True, False, False], [False, True, False], False, True],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer(device, case):
    check_case(device, case, CASES)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer_in_numba(case):
    check_case(PYTHON, case, CASES)


@pytest.mark.parametrize(
    "source",
    [
        "(s: real[N, M], v: complex[M, D]) -> y:; y[i, d] = softmax[j if j != i](s[i, j], v[j, d])",
        "(s: real[N, M]) -> y:; y = softmax[i](softmax[j](s[i, j], s[i, j]), softmax[k, j in 0:M](s[k, j], s[i, j]))",
        "(s: real[N], at: int[N, K]) -> y:; y[i] = softmax[k if at[i, k] >= 0](s[at[i, k]] * s[i], s[at[i, k]])",
        "(s: real[N]) -> y:; y[i] = softmax[j in 0:i](s[j] * s[i - 1], s[j]) if i > 0 else s[i]",
        "(s: real[N, M]) -> h:; h: real[N, M]; h[t, i] = softmax[j](h[pad(t - 1), j] * s[t, i], s[t, j]) scan t",
        "(s: real[N]) -> y:; y[i] = s[i]; for t in 0:3:; > y[i] = s[i] + softmax[j](y[i] * y[j], y[j])",
    ],
)
def test_derivatives_and_printing(source):
    kernel = kernel_of(source)
    arguments = arguments_for(kernel, at=np.random.default_rng(0).integers(-1, 5, (5, 3)))
    check_derivatives(kernel, arguments, order=2)
    check_with_adjoint(kernel, arguments)


QKV = "(q: real[H, T, D], k: real[H, T, D], v: real[H, T, E]) -> y:; s[h, i, j] = sum[d](q[h, i, d] * k[h, j, d]);"


def test_attention_takes_the_steps_of_the_form_with_logsumexp(device):
    forms = [
        "y[h, i, e] = softmax[j](s[h, i, j], v[h, j, e])",
        "z[h, i] = logsumexp[j](s[h, i, j]); y[h, i, e] = sum[j](exp(s[h, i, j] - z[h, i]) * v[h, j, e])",
    ]
    modules = [device.load(spec_of(QKV + form)) for form in forms]
    for module in modules:
        check_against_torch(device, module.f, lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(2, 9, 4)] * 3)
    assert len(step_names(modules[0])) == len(step_names(modules[1]))
