"""Gradients that share the values of all pairs, whole or panel by panel, against PyTorch."""

import pytest
import torch

import tkc
from tests.devices import check_against_torch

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
@pytest.mark.parametrize(("heads", "rows", "budget"), [(1, 30, 2**20), (3, 33, 2**15), (2, 250, 2**15)])
def test_gradients_share_their_pairs(tuned, monkeypatch, name, heads, rows, budget):
    statements, formula = CASES[name]
    ops = tuned.prepare(tkc.load("\n    ".join([SIGNATURE, *statements]) + "\n", order=1))
    groups, plan = [], ops.plan_together
    monkeypatch.setattr(ops, "plan_together", lambda steps, group: groups.append(group) or plan(steps, group))
    monkeypatch.setattr(ops, "scratch_budget", lambda *_: budget)
    check_against_torch(tuned, ops.f, formula, [(heads, rows, 17), (heads, 35, 17), (heads, 35, 18)])
    assert groups or name == "first_head"
