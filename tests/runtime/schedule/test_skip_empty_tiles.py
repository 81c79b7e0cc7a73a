"""Sums over part of a rectangle, which skip the tiles without terms, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch

from tests.devices import calls_of, check_against_torch, load_statements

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
def test_product_over_a_part(tuned, monkeypatch, part):
    ops = load_statements(tuned, "a: real[N, N], b: real[N, K]", f"y[i, k] = sum[{part}](a[i, j] * b[j, k])")
    windows = calls_of(monkeypatch, ops.DeadTiles, "window")
    for size, width in ((69, 21), (47, 19)):
        mask = mask_of(part, size)
        check_against_torch(tuned, ops.f, lambda a, b, mask=mask: (a * mask) @ b, [(size, size), (size, width)])
    assert any(conditions for *_, conditions in windows)


@pytest.mark.parametrize("part", list(PARTS)[::2])
@pytest.mark.parametrize("budget", [2**20, 2**13])
def test_shared_pairs_outside_the_part_are_never_used(tuned, monkeypatch, part, budget):
    """They are not computed, so the workspace may hold anything there."""
    term = "tanh(sum[d](q[i, d] * k[j, d]) / D) * v[j, e]"
    ops = load_statements(tuned, "q: real[N, D], k: real[N, D], v: real[N, D]", f"y[i, e] = sum[{part}]({term})")
    monkeypatch.setattr(ops, "scratch_budget", lambda *_: budget)
    poison_scratch(monkeypatch, ops)
    check_against_torch(tuned, ops.f, lambda q, k, v: ((q @ k.T / 18).tanh() * mask_of(part, 75)) @ v, [(75, 18)] * 3)


def poison_scratch(monkeypatch, ops):
    materialise = ops.StepList.materialise

    def after_nans(steps, *arguments, **options):
        first = len(steps.steps)
        loads = materialise(steps, *arguments, **options)
        if options.get("needed", ops.ALWAYS) is not ops.ALWAYS:
            steps.steps, later = steps.steps[:first], steps.steps[first:]
            for load in loads.values():
                steps.fill("poison", [load.detail.buffer], np.nan)
            steps.steps += later
        return loads

    monkeypatch.setattr(ops.StepList, "materialise", after_nans)


def test_terms_outside_the_range_may_be_infinite(tuned):
    ops = load_statements(tuned, "a: real[N, N], b: real[N, K]", "y[i, k] = sum[j in 0:i + 1](a[i, j] * b[j, k])")
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 70, 70))
    b[-1], a[np.triu_indices(70, 1)] = np.inf, np.nan
    expected = [a[i, : i + 1] @ b[: i + 1] for i in range(70)]
    np.testing.assert_allclose(tuned.call(ops.f, a, b)[0], expected)
