"""Sums over part of a rectangle, which skip the tiles without terms, against PyTorch and NumPy."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch

from tests.devices import change_targets, check_against_torch, load_statements, passes_of
from tkc.runtime.plan.fingerprint import fingerprint

PARTS = {
    "j in 0:i + 1": lambda i, j: j <= i,
    "j in i:N": lambda i, j: j >= i,
    "j if j < i - 20": lambda i, j: j < i - 20,
    "j if 2 * j >= i + 7": lambda i, j: 2 * j >= i + 7,
    "j if j <= i and i - j < 9": lambda i, j: (j <= i) & (i - j < 9),
    "j if i + j < N": lambda i, j: i + j < len(i),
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


@pytest.mark.parametrize("part", list(PARTS)[::2])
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


def poison_skipped_tiles(device, poisoned, target):
    """Before a launch that may skip tiles, fills the arrays that it stores with NaN, and lists them in `poisoned`."""
    load = target.load

    def load_with_poison(step, *rest):
        run, parameters = load(step, *rest), fingerprint(step.nest)[1]
        guarded = [e for e in step.nest.effects if e.op == "store" and any(a.kind == "guard" for a in e.detail.axes)]

        def run_after_nans(stream, *arguments):
            for buffer in (effect.detail.target for effect in guarded):
                address = arguments[parameters.index(buffer)]
                if device.name == "cpu" or device.simulated:
                    ctypes.memset(address, 0xFF, buffer.nbytes)
                else:
                    device.xp.cuda.runtime.memsetAsync(address, 0xFF, buffer.nbytes, stream)
                poisoned.append(buffer)
            run(stream, *arguments)

        return run if step.gate else run_after_nans  # a fallback mostly leaves the arrays as they are

    target.load = load_with_poison


def test_terms_outside_the_range_may_be_infinite(tuned):
    ops = load_statements(tuned, "a: real[N, N], b: real[N, K]", "y[i, k] = sum[j in 0:i + 1](a[i, j] * b[j, k])")
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 70, 70))
    b[-1], a[np.triu_indices(70, 1)] = np.inf, np.nan
    expected = [a[i, : i + 1] @ b[: i + 1] for i in range(70)]
    np.testing.assert_allclose(tuned.call(ops.f, a, b)[0], expected)
