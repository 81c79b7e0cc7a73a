"""Gradients that share the values of all pairs or a hidden layer, whole or panel by panel, against PyTorch."""

import pytest
import torch

from tests.devices import check_against_torch, fresh_module, load_statements, passes_of, plans_of, step_names
from tkc.runtime.schedule.launches import Repeat

SIGNATURE = "kernel f(q: real[H, N, D], k: real[H, M, D], v: real[H, M, E]) -> y:"
SCORES = "s[h, i, j] = sum[d](q[h, i, d] * k[h, j, d]) / D"


def attention(q, k, v, causal=False):
    scores = q @ k.mT / q.shape[2]
    later = torch.ones(scores.shape[1:], dtype=bool).triu(1) & causal
    return scores.masked_fill(later, -torch.inf).softmax(2) @ v


CASES = {
    "attention": (
        [SCORES, "z[h, i] = logsumexp[j](s[h, i, j])", "y[h, i, e] = sum[j](exp(s[h, i, j] - z[h, i]) * v[h, j, e])"],
        attention,
    ),
    "causal": (
        [
            SCORES,
            "z[h, i] = logsumexp[j if j <= i](s[h, i, j])",
            "y[h, i, e] = sum[j if j <= i](exp(s[h, i, j] - z[h, i]) * v[h, j, e])",
        ],
        lambda q, k, v: attention(q, k, v, causal=True),
    ),
    "gaussian": (
        ["y[h, i] = sum[j](exp(-sum[d]((q[h, i, d] - k[h, j, d])**2) / D) * sum[e](v[h, j, e]))"],
        lambda q, k, v: ((-((q[:, :, None] - k[:, None]) ** 2).mean(3)).exp() * v.sum(2)[:, None]).sum(2),
    ),
    "first_head": (
        ["y[h, i, e] = sum[j](tanh(sum[d](q[h, i, d] * k[0, j, d]) / D) * v[0, j, e])"],
        lambda q, k, v: (q @ k[0].T / q.shape[2]).tanh() @ v[0],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("heads", "rows", "columns", "budget", "cuts"),
    [(1, 30, 35, 2**20, set()), (3, 33, 35, 2**12, {"h"}), (2, 130, 70, 2**15, {"h", "i"})],
)
def test_gradients_share_their_pairs(tuned, name, heads, rows, columns, budget, cuts):
    """A panel may always be as large as an argument."""
    statements, formula = CASES[name]
    ops = tuned.prepare(fresh_module("\n    ".join([SIGNATURE, *statements]) + "\n"), panel_bytes=budget)
    check_against_torch(tuned, ops.f, formula, [(heads, rows, 17), (heads, columns, 17), (heads, columns, 18)])
    if name != "first_head":
        assert any(step.endswith("_shared") for step in step_names(ops))
        assert any(step.endswith("_total") for step in step_names(ops)) == ("i" in cuts)
        assert any(isinstance(step, Repeat) for step in plans_of(ops)[-1].steps) == bool(cuts)


HIDDEN = "a[n, h] = relu(sum[d](x[n, d] * w[h, d]) / D + b[h])**2"
LAYERS = {
    "hidden layer": (
        "x: real[N, D], w: real[H, D], b: real[H], u: real[D, H]",
        [HIDDEN, "y[n, d] = x[n, d] + sum[h](a[n, h] * u[d, h])"],
        lambda x, w, b, u: x + (x @ w.T / 17 + b).relu().square() @ u.T,
        [(70, 17), (40, 17), (40,), (17, 40)],
    ),
    "weights first, and a gradient between them that shares nothing": (
        "w: real[H, D], c: real[D], b: real[H], u: real[D, H], x: real[N, D]",
        [HIDDEN, "y[n, d] = c[d] + sum[h](a[n, h] * u[d, h])"],
        lambda w, c, b, u, x: c + (x @ w.T / 17 + b).relu().square() @ u.T,
        [(40, 17), (17,), (40,), (17, 40), (70, 17)],
    ),
    "two layers": (
        "x: real[N, D], w: real[H, D], b: real[H], v: real[G, H], u: real[D, G]",
        [HIDDEN, "c[n, g] = tanh(sum[h](a[n, h] * v[g, h]) / H)", "y[n, d] = sum[g](c[n, g] * u[d, g])"],
        lambda x, w, b, v, u: ((x @ w.T / 17 + b).relu().square() @ v.T / 20).tanh() @ u.T,
        [(90, 17), (20, 17), (20,), (19, 20), (17, 19)],
    ),
    "a value beside its transpose": (
        "p: real[N, D], q: real[K, D], v: real[M, E]",
        [
            "def s(i, j) = sum[d](p[i, d] * q[j, d]) / D",
            "y[i, e] = sum[j in 0:N](sin(s(i, j) + 2 * s(j, i)) * v[j, e]) where i in 0:N",
        ],
        lambda p, q, v: (p @ q.T / 17 + 2 * q @ p.T / 17).sin() @ v,
        [(40, 17), (40, 17), (40, 18)],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("budget", [2**20, 2**12])
def test_gradients_share_their_layers(tuned, name, budget):
    signature, statements, formula, shapes = LAYERS[name]
    ops = load_statements(tuned, signature, *statements, panel_bytes=budget, verify=True)
    check_against_torch(tuned, ops.f, formula, shapes)
    if "transpose" not in name or budget == 2**20:  # no panel holds both
        assert "share_across_nests" in passes_of(ops)
        assert any(isinstance(step, Repeat) for step in plans_of(ops)[-1].steps) == (budget == 2**12)
