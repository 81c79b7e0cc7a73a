"""Gradients that share the values of all pairs, whole or panel by panel, against PyTorch."""

import pytest
import torch

from tests.devices import check_against_torch, fresh_module, plans_of, step_names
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
