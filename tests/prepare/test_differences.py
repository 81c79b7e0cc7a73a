"""A recomputed sum minus itself is exactly 0, as it is where PyTorch stores the sum."""

import numpy as np
import pytest
import torch

from tests.devices import load_statements
from tests.interpreted import kernel_of
from tkc.ir.nodes import Reduce
from tkc.ir.walk import all_expressions, nodes
from tkc.pipeline import PassRunner, prepared

SIGNATURE = "x: real[N, D], z: real[N, D], w: real[E, D], at: int[N]"
LAYER = "h[i, e] = sum[c](x[i, c] * w[e, c])"
SCORES = "s[i, j] = sum[c](x[i, c] * z[j, c])"
NORMALISED = "; y[i, c] = o[i, c] * rsqrt(mean[d](o[i, d]**2))"
SPIKE = "y[i] = sum[j](log(1e-12 + sum[e](({})**2)))"
ROW = "y[i] = log(1e-12 + sum[e](({})**2))"


def groups(h, at):
    return torch.tensor(at[:, None] == at, dtype=h.dtype)


def pairs(h, at):
    return h[:, None] - h


# Each gives its differences, along i, j and e, from the layer and the subscripts.
CASES = {
    "a temporary": ([LAYER, SPIKE.format("h[i, e] - h[j, e]")], pairs),
    "a def": (["def h(i, e) = sum[c](x[i, c] * w[e, c])", SPIKE.format("h(i, e) - h(j, e)")], pairs),
    "a negated addend": ([LAYER, SPIKE.format("-h[j, e] + h[i, e]")], pairs),
    "another addend between": (
        [LAYER, SPIKE.format("h[i, e] + (0 if i == j else 1) - h[j, e]")],
        lambda h, at: pairs(h, at) + 1 - torch.eye(len(h))[..., None],
    ),
    "a function of the sum": (
        [LAYER, "t[i, e] = tanh(h[i, e])", SPIKE.format("t[i, e] - t[j, e]")],
        lambda h, at: pairs(h.tanh(), at),
    ),
    "a quotient": (
        [LAYER, SPIKE.format("(2 + sin(h[i, e])) / (2 + sin(h[j, e])) - 1")],
        lambda h, at: (2 + h.sin())[:, None] / (2 + h.sin()) - 1,
    ),
    "one array as two arguments": (
        [LAYER, "g[j, e] = sum[c](z[j, c] * w[e, c])", SPIKE.format("h[i, e] - g[j, e]")],
        pairs,
    ),
    "picked rows": ([LAYER, SPIKE.format("h[i, e] - h[at[j], e]")], lambda h, at: h[:, None] - h[at]),
    "two picks of one edge": (
        [LAYER, ROW.format("h[i, e] - h[at[i], e]")],
        lambda h, at: (h - h[at])[:, None],
    ),
    "a stored copy": (
        [LAYER, "first[e] = h[0, e]", ROW.format("h[i, e] - first[e]")],
        lambda h, at: (h - h[0])[:, None],
    ),
    "the least entry": (
        [LAYER, "low[e] = min[i](h[i, e])", "y[i] = sum[e](log(1e-12 + (h[i, e] - low[e])**2))"],
        lambda h, at: (h - h.min(0).values)[..., None],
    ),
    "the least entry of what is also a score": (
        [
            LAYER,
            "low[e] = min[i](h[i, e])",
            "y[i] = sum[e](log(1e-12 + (h[i, e] - low[e])**2) + exp(-h[i, e]**2 - 99))",
        ],
        lambda h, at: (h - h.min(0).values)[..., None],
    ),
    "a scatter that gives some rows one term": (
        [LAYER, "t: real[N, E]", "t[at[i], e] += h[i, e]", ROW.format("h[i, e] - t[at[i], e]")],
        lambda h, at: (h - groups(h, at) @ h)[:, None],
    ),
    "a mean over a filter": (
        [LAYER, "t[i, e] = mean[j if at[j] == at[i]](h[j, e])", ROW.format("h[i, e] - t[i, e]")],
        lambda h, at: (h - groups(h, at) @ h / groups(h, at).sum(1, keepdim=True))[:, None],
    ),
    "weights of 0 and 1": (
        [LAYER, "a[i, j] = 1.0 if at[j] == at[i] else 0.0", ROW.format("h[i, e] - sum[j](a[i, j] * h[j, e])")],
        lambda h, at: (h - groups(h, at) @ h)[:, None],
    ),
    "a sum that is stored for one side only": (
        [
            "def h(i) = sum[c](x[i, c] * w[0, c])",
            "y[i] = sum[j in 0:i + 1](log(1e-12 + (h(i) - h(j))**2)) + (N - 1 - i) * log(1e-12) where i in 0:N",
        ],
        lambda h, at: (h[:, None, 0] - h[:, 0]).tril()[..., None],
    ),
}


def orders_in(body):
    kernel = prepared(kernel_of(f"({SIGNATURE}) -> y:; {body}"), PassRunner())
    return [node.ordered for node in nodes(*all_expressions(kernel.statements)) if isinstance(node, Reduce)]


def check(device, case, rows, depth, width):
    statements, differences = CASES[case]
    rng = np.random.default_rng(0)
    x, w, seed = (rng.standard_normal(shape, np.float32) for shape in [(rows, depth), (width, depth), rows])
    w /= depth**0.5
    at = np.where(np.arange(rows) % 3, rng.permutation(rows), np.arange(rows))
    leaves = [torch.tensor(one, dtype=torch.float64, requires_grad=True) for one in (x, w)]
    y = (1e-12 + (differences(leaves[0] @ leaves[1].T, at) ** 2).sum(2)).log().sum(1)
    expected = y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(seed).double())
    (value,), gradients = device.pull(load_statements(device, SIGNATURE, *statements).f, [x, x, w, at], [seed])
    for found, right in zip((value, gradients["x"] + gradients["z"], gradients["w"]), expected, strict=True):
        np.testing.assert_allclose(found, right, rtol=0, atol=0.01 * right.abs().max())


@pytest.mark.parametrize("case", CASES)
def test_a_sum_minus_itself(backend, case):
    check(backend, case, 9, 37, 3)


@pytest.mark.parametrize("sizes", [(40, 100, 2), (200, 700, 5), (100, 64, 48)])
@pytest.mark.parametrize("case", CASES)
def test_with_the_schedules_of_larger_sizes(cpu, case, sizes):
    check(cpu, case, *sizes)


@pytest.mark.parametrize(
    "body",
    [
        "y[i, e] = sum[c](x[i, c] * w[e, c]) - sum[c](z[i, c] * w[e, c])",
        "y[i] = sum[c](x[i, c] * z[at[i], c]) - sum[c](x[i, c] * z[i, c])",
        "y[i, j] = sum[c](x[i, c] * x[i, c]) - sum[c](x[i, c] * z[j, c])",
        LAYER + "; top[i] = max[e](h[i, e]); y[i] = sum[e](exp(h[i, e] - top[i]))",
        LAYER + "; y[i] = logsumexp[e](h[i, e]) - h[i, at[i]]",
        LAYER + "; y[i] = sqrt(logsumexp[e](h[i, e]) - h[i, at[i]])",
        LAYER + "; m[i] = mean[e](h[i, e]); y[i] = sum[e](h[i, e]) * rsqrt(1e-5 + mean[e]((h[i, e] - m[i])**2))",
        SCORES + "; o[i, c] = sum[j if j <= i](s[i, j] * z[j, c]) / sum[j if j <= i](s[i, j])" + NORMALISED,
        SCORES
        + "; l[i] = logsumexp[j if j <= i](s[i, j]); o[i, c] = sum[j if j <= i](exp(s[i, j] - l[i]) * z[j, c])"
        + NORMALISED,
        "p[i] = sum[c](x[i, c]); y[i] = sum[j](abs(p[i] - p[j]))",
    ],
)
def test_other_differences_keep_their_fast_sums(body):
    assert "compared" not in orders_in(body)


@pytest.mark.parametrize("difference", ["h[i, e] - h[j, e]", "h[at[j], e] - h[i, e]", "h[at[i], e] - h[at[j], e]"])
def test_a_weight_may_magnify_a_difference_too(difference):
    assert "compared" in orders_in(LAYER + f"; y[i] = sum[j, e](z[j, 0] * z[i, 0] * ({difference}))")
