"""Stages of a stencil that are computed again at each read, and those that had better be stored."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.devices import check_against_torch, load_statements, step_names

SIGNATURE = "x: real[N, M]"
CASES = {  # with whether `t` is stored
    "limited flux": (
        "t[i, j] = x[i + 1, j] - x[i, j]; u[i, j] = t[i, j + 1] if t[i, j + 1] * t[i, j] > 0 else 0;"
        "y[i, j] = u[i + 1, j] - u[i, j]",
        lambda x: torch.where((t := x.diff(dim=0))[:, 1:] * t[:, :-1] > 0, t[:, 1:], 0).diff(dim=0),
        False,
    ),
    "padded stage, which is not 0 on a padded input": (
        "t[i, j] = x[i, j]**2 + 1; y[i, j] = t[pad(i - 1), j] * t[i, pad(j + 1)] + t[i, j]",
        lambda x: F.pad(t := x**2 + 1, (0, 0, 1, -1)) * F.pad(t, (-1, 1)) + t,
        False,
    ),
    "wrapped twice": (
        "t[i, j] = x[wrap(i + 1), j] - x[i, j]; y[i, j] = t[wrap(i - 1), j] - t[wrap(i + 2), j] where i in 0:N",
        lambda x: (t := x.roll(-1, 0) - x).roll(1, 0) - t.roll(-2, 0),
        False,
    ),
    "wrapped by another extent": (
        "t[i, j] = x[wrap(i + 2), j] - x[i, j] where i in 0:N - 1; y[i, j] = t[wrap(i - 2), j] where i in 0:N",
        lambda x: (x.roll(-2, 0) - x)[:-1][(torch.arange(len(x)) - 2) % (len(x) - 1)],
        False,
    ),
    "costly stage under a window": (
        "t[i, j] = erf(x[i, j]); y[i, j] = sum[p in 0:3, q in 0:3](t[i + p, j + q])",
        lambda x: F.avg_pool2d(x.erf()[None], 3, 1)[0] * 9,
        True,
    ),
    "stage under a window of any size": (
        "t[i, j] = 2 * x[i, j] + 1; y[j] = sum[p in 0:N - 2, q in 0:N - 7](t[p + q, j])",
        lambda x: 2 * (2 * x + 1)[:-1].sum(0) - (2 * x[0] + 1) - (2 * x[-2] + 1),
        True,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stage_is_stored_only_if_that_pays(device, name):
    statements, formula, is_stored = CASES[name]
    ops = load_statements(device, SIGNATURE, *map(str.strip, statements.split(";")))
    check_against_torch(device, ops.f, formula, [(9, 7)])
    assert ("f_t" in step_names(ops)) == is_stored


def test_a_stray_read_of_a_stage_is_still_an_error(cpu):
    ops = load_statements(cpu, "x: real[N], at: int[N]", "t[i] = x[i + 1] - x[i]", "y[i] = t[at[i]] + t[pad(i)]")
    with pytest.raises(IndexError):
        ops.f(np.ones(4), np.array([0, 3, 0, 0]))
