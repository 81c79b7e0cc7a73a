"""Sums over part of a rectangle, which skip the tiles without terms, against PyTorch and NumPy."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch

from tests.devices import change_targets, check_against_torch, load_statements, passes_of, plans_of, step_names
from tkc.runtime.plan.fingerprint import fingerprint
from tkc.runtime.sizes.symbolic import present

PARTS = {
    "j in 0:i + 1": lambda i, j: j <= i,
    "j in i:N": lambda i, j: j >= i,
    "j if j < i - 20": lambda i, j: j < i - 20,
    "j if 2 * j >= i + 7": lambda i, j: 2 * j >= i + 7,
    "j if j <= i and i - j < 9": lambda i, j: (j <= i) & (i - j < 9),
    "j if i + j < N": lambda i, j: i + j < len(i),
    "j in max(2, i - 8):min(i + 4, N)": lambda i, j: (j >= 2) & (j >= i - 8) & (j < i + 4),
}


def mask_of(part, size):
    return PARTS[part](torch.arange(size)[:, None], torch.arange(size))


@pytest.mark.parametrize("part", PARTS)
def test_product_over_a_part(tuned, part):
    ops = load_statements(tuned, "a: real[N, N], b: real[N, K]", f"y[i, k] = sum[{part}](a[i, j] * b[j, k])")
    for size, width in ((69, 21), (47, 19)):
        mask = mask_of(part, size)
        check_against_torch(tuned, ops.f, lambda a, b, mask=mask: (a * mask) @ b, [(size, size), (size, width)])
    assert "skip_empty_tiles" in passes_of(ops)


@pytest.mark.parametrize("part", list(PARTS)[:6:2])
@pytest.mark.parametrize("budget", [2**20, 2**13])
def test_shared_pairs_outside_the_part_are_never_used(tuned, part, budget):
    """They are not computed, so the workspace may hold anything there."""
    term = "tanh(sum[d](q[i, d] * k[j, d]) / D) * v[j, e]"
    signature = "q: real[N, D], k: real[N, D], v: real[N, D]"
    ops = load_statements(tuned, signature, f"y[i, e] = sum[{part}]({term})", panel_bytes=budget, disable=["blas"])
    poisoned = []
    change_targets(ops, partial(poison_skipped_tiles, tuned, poisoned))
    check_against_torch(tuned, ops.f, lambda q, k, v: ((q @ k.T / 18).tanh() * mask_of(part, 75)) @ v, [(75, 18)] * 3)
    assert poisoned


@pytest.mark.parametrize("switch", ["force", "disable"])
def test_causal_attention_shares_only_the_weights_that_it_uses(tuned, switch):
    """With BLAS, which reads whole matrices, and without it."""
    statements = (
        "s[i, j] = sum[d](q[i, d] * k[j, d]) / D",
        "t[i] = logsumexp[j if j <= i](s[i, j])",
        "y[i, e] = sum[j if j <= i](exp(s[i, j] - t[i]) * v[j, e])",
    )

    def attention(q, k, v):
        return (q @ k.T / 18).masked_fill(~mask_of("j in 0:i + 1", 75), -np.inf).softmax(1) @ v

    signature, poisoned = "q: real[N, D], k: real[N, D], v: real[N, D]", []
    ops = load_statements(tuned, signature, *statements, panel_bytes=2**20, **{switch: ["blas"]})
    change_targets(ops, partial(poison_skipped_tiles, tuned, poisoned))
    check_against_torch(tuned, ops.f, attention, [(75, 18)] * 3)
    assert "f_dq_shared" in {buffer.name for buffer in poisoned}


KEYS = {
    "sorted": np.arange(75) // 11,
    "in runs": np.array([5, -(2**63), 5, 2**63 - 1, 0]).repeat(15),
    "shuffled": np.random.default_rng(0).integers(0, 9, 75),
}


@pytest.mark.parametrize(("test", "budget"), [("==", 2**13), ("<", 2**20)])
def test_tiles_are_skipped_by_their_keys(tuned, test, budget, monkeypatch):
    monkeypatch.setattr("tkc.runtime.graph.triangular.EQUAL_KEYS", 1)
    signature = "q: real[N, D], k: real[N, D], doc: int[N]"
    statement = f"y[i, e] = sum[j if doc[i] {test} doc[j]](tanh(sum[d](q[i, d] * k[j, d]) / D) * k[j, e])"
    ops, poisoned = load_statements(tuned, signature, statement, panel_bytes=budget, disable=["blas"]), []
    change_targets(ops, partial(poison_skipped_tiles, tuned, poisoned))
    rng = np.random.default_rng(0)
    q, k, cotangent = rng.standard_normal((3, 75, 18))
    for doc in [KEYS["in runs"]] if tuned.simulated else KEYS.values():
        leaves = [torch.tensor(one, requires_grad=True) for one in (q, k)]
        mask = torch.tensor(doc[:, None] == doc if test == "==" else doc[:, None] < doc)
        expected = ((leaves[0] @ leaves[1].T / 18).tanh() * mask) @ leaves[1]
        wanted = torch.autograd.grad(expected, leaves, torch.tensor(cotangent))
        (value,), gradients = tuned.pull(ops.f, [q, k, doc], [cotangent])
        for found, right in zip((value, *gradients.values()), (expected.detach(), *wanted), strict=True):
            np.testing.assert_allclose(found, right, atol=1e-12)
    assert poisoned and any(name.endswith("_keys") for name in step_names(ops))


@pytest.mark.parametrize("part", ["j in max(0, i - 69):i + 1", "j if doc[i] == doc[j] and j <= i"])
def test_a_long_band_gives_the_values_and_gradients_of_its_blocks(cpu, part):
    """At a length where the panels keep neither zeros nor sums."""
    statement = f"y[i, e] = softmax[{part}](sum[d](q[i, d] * k[j, d]) / 4, k[j, e])"
    ops = load_statements(cpu, "q: real[N, D], k: real[N, D], doc: int[N]", statement)
    q, k, cotangent = np.random.default_rng(0).standard_normal((3, 4203, 32))
    doc, i = np.arange(4203) // 70, torch.arange(4203)[:, None]
    leaves, j = [torch.tensor(one, requires_grad=True) for one in (q, k)], i - torch.arange(70)
    rows = leaves[1][j.clamp(min=0)]
    scores = torch.einsum("id,iwd->iw", leaves[0], rows).masked_fill(
        j < (i // 70 * 70 if "doc" in part else 0), -np.inf
    )
    expected = torch.einsum("iw,iwd->id", (scores / 4).softmax(1), rows)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(cotangent))
    (value,), gradients = cpu.pull(ops.f, [q, k, doc], [cotangent])
    for found, right in zip((value, *gradients.values()), (expected.detach(), *wanted), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-12)
    assert "skip_empty_tiles" in passes_of(ops) and not any(name.endswith("_total") for name in step_names(ops))


def test_a_narrow_band_takes_a_workspace_of_its_own_width(cpu):
    statement = "y[i] = logsumexp[j in max(0, i - W + 1):i + 1](sum[d](q[i, d] * q[j, d]))"
    ops = load_statements(cpu, "q: real[N, D], W: int", statement)
    q = torch.randn(3000, 32, dtype=torch.float64, requires_grad=True)
    j = torch.arange(3000)[:, None] - torch.arange(20)
    torch.einsum("id,iwd->iw", q, q[j.clamp(min=0)]).masked_fill(j < 0, -np.inf).logsumexp(1).sum().backward()
    np.testing.assert_allclose(ops.f.grad(q.detach().numpy(), 20).q, q.grad, atol=1e-11)
    assert "ranges_to_filters" not in passes_of(ops)
    assert max(plan.workspace for plan in plans_of(ops)) < 2 * 3000 * 32 * 8


def poison_skipped_tiles(device, poisoned, target):
    """Before a launch that may skip tiles, fills the arrays that it stores with NaN, and lists them in `poisoned`.

    The kernel must be called at one set of sizes only.
    """
    load = target.load

    def load_with_poison(step, *rest):
        run, parameters = load(step, *rest), fingerprint(step.nest)[1]
        guarded = [e for e in step.nest.effects if e.op == "store" and any(a.name == "live" for a in e.detail.axes)]

        def run_after_nans(stream, blocks, *arguments):
            for buffer in (effect.detail.target for effect in guarded):
                address = arguments[parameters.index(buffer)]
                if device.name == "cpu" or device.simulated:
                    ctypes.memset(address, 0xFF, present(buffer.nbytes))
                else:
                    device.xp.cuda.runtime.memsetAsync(address, 0xFF, present(buffer.nbytes), stream)
                poisoned.append(buffer)
            run(stream, blocks, *arguments)

        return run if step.gate else run_after_nans  # a fallback mostly leaves the arrays as they are

    target.load = load_with_poison


def test_terms_outside_the_range_may_be_infinite(tuned):
    ops = load_statements(tuned, "a: real[N, N], b: real[N, K]", "y[i, k] = sum[j in 0:i + 1](a[i, j] * b[j, k])")
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 70, 70))
    b[-1], a[np.triu_indices(70, 1)] = np.inf, np.nan
    expected = [a[i, : i + 1] @ b[: i + 1] for i in range(70)]
    np.testing.assert_allclose(tuned.call(ops.f, a, b)[0], expected)
