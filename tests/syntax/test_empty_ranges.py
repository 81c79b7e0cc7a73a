"""A read inside a range that is empty for some indices is no error there, and narrows no range."""

import numpy as np
import pytest

from tests.interpreted import check_derivatives, kernel_of
from tkc.ir.interpreter import run_kernel

N = 6
X = np.random.default_rng(0).uniform(0.5, 1.5, N)
ENDS = np.array([0, 0, 2, 1, 4, 3])  # empty in the first rows
BEFORE, AFTER = range, lambda i: range(i + 1, N)

# Each body, and its entry `i` as a plain loop.
CASES = {
    "y: real[N]; y[i] = sum[j in 0:i](x[i - 1] * x[j])": lambda x, i: sum(x[i - 1] * x[j] for j in BEFORE(i)),
    "y: real[N]; y[i] = prod[j in i + 1:N](x[i + 1] * x[j])": lambda x, i: np.prod([x[i + 1] * x[j] for j in AFTER(i)]),
    "y[i] = x[i] + sum[j in i + 1:N](x[i + 1] * x[j])": lambda x, i: x[i] + sum(x[i + 1] * x[j] for j in AFTER(i)),
    "y[i] = x[i] + sum[j in 0:i](log(x[i - 1]) * x[j] / x[i - 1])": lambda x, i: (
        x[i] + sum(np.log(x[i - 1]) * x[:i] / x[i - 1])
    ),
    "y[i] = logaddexp(x[i], logsumexp[j in 0:i](x[j] / x[i - 1]))": lambda x, i: np.log(
        np.exp(x[i]) + sum(np.exp(x[:i] / x[i - 1]))
    ),
    "y: real[N]; y[i] = x[i] + sum[j in 0:i](y[i - 1] * x[j]) scan i": lambda x, i: sum(
        x[k] * np.prod([sum(x[:m]) for m in range(k + 1, i + 1)]) for k in range(i + 1)
    ),
    "y[i] = max(x[i], max[j in 0:i](x[i - 1] * x[j]))": lambda x, i: max([x[i], *(x[i - 1] * x[:i])]),
    "y[i] = x[i] + sum[j in 0:n[i]](x[i - 2] * x[j])": lambda x, i: x[i] + sum(x[i - 2] * x[: ENDS[i]]),
    "y[i] = x[i] + sum[j in 0:i](x[j] * sum[k](sin(x[i - 1] * x[k])))": lambda x, i: (
        x[i] + sum(x[:i]) * sum(np.sin(x[i - 1] * x))
    ),
    "y[i] = x[i] + sum[k in 0:i + 1, j in 0:k](x[i - 1] * x[j])": lambda x, i: (
        x[i] + sum(x[i - 1] * x[j] for k in range(i + 1) for j in range(k))
    ),
    "y[i] = x[i] + sum[j in 0:i, k in 0:n[i - 1]](x[j] * x[k])": lambda x, i: x[i] + sum(x[:i]) * sum(x[: ENDS[i - 1]]),
    "y[i] = x[i] + sum[j in 0:i](x[n[i] + i // 2 - 1 + (i == 1)] * x[j])": lambda x, i: (
        x[i] + sum(x[ENDS[i] + i // 2 - 1 + (i == 1)] * x[:i])
    ),
    "y: real[N]; y[i] += x[i] + sum[j in 0:i](x[i - 1] * x[j])": lambda x, i: x[i] + sum(x[i - 1] * x[:i]),
    "y: real[N]; y[i - 1] += x[i] * x[j] where j in 0:i": lambda x, i: sum(x[i + 1 : i + 2]) * sum(x[: i + 1]),
    "y: real[N]; y[i] := x[i - 1] * x[j] where j in 0:i": lambda x, i: sum(x[i - 1] * x[:i]),
    "t: real[N, N]; t[i, j] = x[i - 1] * x[j] where j in 0:i; y[i] := t[i, j]": lambda x, i: sum(x[i - 1] * x[:i]),
    "y[i] = x[i] * sum[k](x[k] + sum[j in 0:k](x[k - 1] * x[j]))": lambda x, i: (
        x[i] * sum(x[k] + sum(x[k - 1] * x[:k]) for k in range(N))
    ),
    "w[k] = x[k] where k in 0:2; y[i] = sum[j in 0:i, k](x[i - 1 + k] * w[k]) where i in 0:N": lambda x, i: (
        i * sum(x[i - 1 + k] * x[k] for k in range(2))
    ),
}
STRAYS = [
    "y: real[N]; y[i] = sum[j in 0:i](x[i - 2] * x[j])",
    "y: real[N]; y[i] = sum[j in 0:n[i]](x[i - 3] * x[j])",
    "y[i] = sum[j in i:N](x[i + 1] * x[j]) where i in 0:N",
]


def spec_of(bodies):
    header = "kernel f{}(x: real[N], n: int[N]) -> y:"
    return "\n".join("\n    ".join([header.format(n), *body.split("; ")]) for n, body in enumerate(bodies)) + "\n"


def plain(entry, x):
    return np.array([entry(x, i) for i in range(N)], float)


@pytest.mark.parametrize("body", CASES)
def test_the_value_and_two_derivatives(body):
    kernel, arguments = kernel_of(f"(x: real[N], n: int[N]) -> y:; {body}"), {"x": X, "n": ENDS}
    np.testing.assert_allclose(run_kernel(kernel, arguments)[0], plain(CASES[body], X), rtol=1e-13)
    check_derivatives(kernel, arguments, order=2)


@pytest.mark.filterwarnings("ignore::tkc.diagnostics.SpecWarning")
def test_the_compiled_value_and_gradient(tuned):
    module, weights = tuned.load(spec_of([*CASES, *STRAYS])), np.arange(1.0, N + 1)
    for number, (body, entry) in enumerate(CASES.items()):
        (value,), gradients = tuned.pull(getattr(module, f"f{number}"), [X, ENDS], [weights])
        slopes = [weights @ (plain(entry, X + step) - plain(entry, X - step)) / 2e-6 for step in 1e-6 * np.eye(N)]
        np.testing.assert_allclose(value, plain(entry, X), rtol=1e-12, err_msg=body)
        np.testing.assert_allclose(gradients["x"], slopes, rtol=1e-6, atol=1e-6, err_msg=body)
    for number in range(len(CASES), len(CASES) + len(STRAYS)):
        with pytest.raises(IndexError):
            tuned.call(getattr(module, f"f{number}"), X, ENDS)
