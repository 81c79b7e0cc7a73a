"""Stencils whose guarded loads fetch aligned groups. The simulator fails on a read outside an array."""

import numpy as np
import pytest

from tests.devices import change_targets, load_statements, passes_of

STENCIL = "y[i, j] = x[i, pad(j - 2, 7)] + x[i, pad(j + 1)] + 3 * x[pad(i - 1), pad(j - 1)] + x[pad(i + 1), pad(j + 5)]"


def expected(x):
    rows, columns = x.shape
    zeros, sevens = (np.pad(x, 5, constant_values=fill) for fill in (0, 7))
    parts = (sevens, 0, -2), (zeros, 0, 1), (3 * zeros, -1, -1), (zeros, 1, 5)
    return sum(padded[5 + i : 5 + i + rows, 5 + j : 5 + j + columns] for padded, i, j in parts)


@pytest.mark.parametrize(
    ("dtype", "shape", "cut", "fires"),
    [
        ("float32", (37, 1028), np.s_[:, :], True),
        ("float64", (37, 1026), np.s_[:, :], True),
        ("float32", (37, 1036), np.s_[::-1, 4:-4], True),
        ("float32", (37, 1027), np.s_[:, :], False),
        ("float32", (37, 1032), np.s_[:, 1:-2], False),
    ],
)
def test_the_edges_and_what_lies_beyond_a_view(tuned_gpu, dtype, shape, cut, fires):
    whole = np.full(shape, np.nan, dtype)
    x = whole[cut]
    x[...] = np.random.default_rng(0).integers(0, 99, x.shape)
    signature, statement = "x: real[N, M]", STENCIL + " where i in 0:N, j in 0:M"
    module = load_statements(
        tuned_gpu, signature, statement, verify=True, disable=["unmask_interiors"], thread_tiles=(4,)
    )
    change_targets(module, lambda target: setattr(target, "processors", 4))  # which so small an array keeps busy
    np.testing.assert_array_equal(tuned_gpu.call(module.f, x)[0], expected(x))
    assert ("whole_groups" in passes_of(module)) == fires
