"""The promised accuracy of a matrix product whose sum takes many calls of BLAS."""

import numpy as np
import pytest

SPEC = """
kernel real_product(a: real[B, M, K], b: real[B, K, N]) -> y:
    y[s, i, j] := a[s, i, k] * b[s, k, j]

kernel complex_product(a: complex[B, M, K], b: complex[B, K, N]) -> y:
    y[s, i, j] := a[s, i, k] * b[s, k, j]
"""


@pytest.mark.parametrize("factor", [1, 1 - 2j])
def test_small_terms_after_a_large_one(tuned, factor):
    """Eight of them together are still under half a unit in the first one's last place."""
    rng, ops = np.random.default_rng(0), tuned.load(SPEC)
    a, b = (rng.uniform(0.8, 1, shape).astype("f") for shape in ((2, 3, 4001), (2, 4001, 4)))
    a[:, :, 1:] *= 2.0**-28
    a, b = a * factor, b * factor
    (found,) = tuned.call(ops.real_product if factor == 1 else ops.complex_product, a, b)
    np.testing.assert_allclose(found, a.astype(complex) @ b, rtol=1e-5)
