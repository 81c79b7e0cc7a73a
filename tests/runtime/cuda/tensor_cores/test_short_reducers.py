"""A short reducer in a subscript, a mask or a filter of a product. A stage has no place for it."""

import numpy as np
import pytest

from tests.runtime.cuda.tensor_cores.halves import SMALL_TILES, draw, load, tensor_notes

SIGNATURE = "a: real[N, D], b: real[M, D], v: real[M, E], w: real[3, M, D], n: int[N, 5], m: int[M, 5], key: int[N]"
ROWS, COLUMNS, TERMS = 70, 72, 136
RNG = np.random.default_rng(0)
N, M, KEY = RNG.integers(0, 12, (ROWS, 5)), RNG.integers(0, 12, (COLUMNS, 5)), RNG.integers(0, 3, ROWS)
D = np.arange(TERMS)
SCORES = {
    "row": ("sum[d](a[sum[k](n[i, k]), d] * b[j, d])", lambda a, b, w: a[N.sum(1)] @ b.T),
    "column": ("sum[d](a[i, d] * b[max[k](m[j, k]), d])", lambda a, b, w: a @ b[M.max(1)].T),
    "table": ("sum[d](a[i, d] * w[sum[k](n[0, k]) % 3, j, d])", lambda a, b, w: a @ w[N[0].sum() % 3].T),
    "mask": (
        "sum[d](a[i, d] * (b[j, d] if sum[k](m[j, k]) > 25 else 0))",
        lambda a, b, w: a @ b.T * (M.sum(1) > 25),
    ),
    "mask with its own axis": (
        "sum[d](a[i, d] * (sin(b[0, d]) if sum[k](m[j, k]) > 25 else 0))",
        lambda a, b, w: a @ np.sin(b[:1]).T * (M.sum(1) > 25),
    ),
    "filter": (
        "sum[d if d < 2 * sum[k](n[i, k])](a[i, d] * b[j, d])",
        lambda a, b, w: a * (2 * N.sum(1)[:, None] > D) @ b.T,
    ),
    "one filter": (
        "sum[d if d < 3 * sum[k](n[0, k])](a[i, d] * b[j, d])",
        lambda a, b, w: a * (3 * N[0].sum() > D) @ b.T,
    ),
    "picked": ("sum[d](a[i, d] * w[key[i], j, d])", lambda a, b, w: np.einsum("id,ijd->ij", a, w[KEY])),
}
TAKEN = M[:, :1] == np.arange(20) % 3
USES = {
    "product": ("y[i, j] = tanh(s[i, j]) where i in 0:N, j in 0:M", lambda s, v: np.tanh(s)),
    "chain": ("y[i, e] = sum[j](tanh(s[i, j]) * v[j, e])", lambda s, v: np.tanh(s) @ v),
    "picked values": ("y[i, e] = sum[j](tanh(s[i, j]) * v[sum[k](m[j, k]), e])", lambda s, v: np.tanh(s) @ v[M.sum(1)]),
    "needed by some": (
        "y[i, e] = sum[j if m[j, 0] == e % 3](tanh(s[i, j]) * v[j, e])",
        lambda s, v: np.tanh(s) @ (v * TAKEN),
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("score", SCORES)
def test_a_short_reducer_beside_a_product(gpu, score, use):
    statements = f"s[i, j] = {SCORES[score][0]} where i in 0:N, j in 0:M; {USES[use][0]}"
    module = load(gpu, SIGNATURE, statements, **SMALL_TILES)
    shapes = [(ROWS, TERMS), (COLUMNS, TERMS), (COLUMNS, 20), (3, COLUMNS, TERMS)]
    a, b, v, w = arrays = draw(shapes, "float16", 0.25)
    expected = USES[use][1](SCORES[score][1](a.astype(float), b.astype(float), w.astype(float)), v.astype(float))
    np.testing.assert_allclose(gpu.call(module.f, *arrays, N, M, KEY)[0], expected, atol=5e-3)
    assert tensor_notes(module)
