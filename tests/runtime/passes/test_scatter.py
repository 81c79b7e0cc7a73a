"""Many terms that land in few rows, against NumPy."""

import numpy as np
import pytest

from tests.devices import load_statements, passes_of

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", ["real", "int"])
@pytest.mark.parametrize("rows", [1, 3, 9])
def test_sums_by_label(tuned, rows, kind, deterministic):
    signature = f"x: {kind}[N, D], label: int[N], start: {kind}[K, D]"
    ops = load_statements(tuned, signature, "y[k, d] = start[k, d]", "y[label[n], d] += 2 * x[n, d]")
    x, start = ((9 * RNG.standard_normal((n, 5))).astype(float if kind == "real" else int) for n in (3001, rows))
    label, expected = RNG.integers(0, rows, 3001), start.copy()
    if kind == "real":
        x[5, 1], x[6, 2] = np.inf, np.nan
    np.add.at(expected, label, 2 * x)
    np.testing.assert_allclose(tuned.call(ops.f, x, label, start, deterministic=deterministic)[0], expected, 1e-10)
    assert {"scatter", "filtered_sums"}.intersection(passes_of(ops)) == {"scatter" if rows > 3 else "filtered_sums"}
    label[77] = rows
    with pytest.raises(IndexError, match=f"subscript {rows} is out of range"):
        tuned.call(ops.f, x, label, start, deterministic=deterministic)


@pytest.mark.parametrize("centres", [2, 11])
def test_gradient_of_the_nearest_centres(tuned, centres):
    ops = load_statements(tuned, "x: real[N, D], c: real[K, D]", "y[i] = min[k](sum[d]((x[i, d] - c[k, d])**2))")
    x, c, cotangent = RNG.standard_normal((4001, 3)), RNG.standard_normal((centres, 3)), RNG.standard_normal(4001)
    nearest, expected = ((x[:, None] - c) ** 2).sum(2).argmin(1), np.zeros_like(c)
    np.add.at(expected, nearest, 2 * cotangent[:, None] * (c[nearest] - x))
    np.testing.assert_allclose(tuned.pull(ops.f, [x, c], [cotangent])[1]["c"], expected, rtol=1e-10)
