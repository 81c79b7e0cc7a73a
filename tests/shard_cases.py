"""Kernels that can be sharded in every way, and data with ties, NaN and infinities on both sides of a border."""

import numpy as np

SPEC = """
kernel affine(W: real[M, I], x: real[I, N], b: real[M]) -> y:
    y[m, n] = tanh(sum[i](W[m, i] * x[i, n]) + b[m])

kernel gauss(x: real[N, D], y: real[M, D], v: real[M], width: real = 2.0) -> s:
    s[i] = sum[j](exp(-sum[d]((x[i, d] - y[j, d])**2) / width) * v[j])

kernel least(a: real[N, M], w: real[M]) -> r:
    r[i] = min[j](a[i, j] * w[j])

kernel chosen(a: real[N, M], keep: bool[N, M]) -> low, high:
    low[i] = min[j if keep[i, j]](a[i, j])
    high[i] = 2 * max[j if keep[i, j]](-a[i, j])

kernel filtered(a: real[N, M], keep: bool[N, M]) -> r:
    r[i] = min[j if keep[i, j]](a[i, j])

kernel ragged(a: real[N, M], stop: int[N]) -> r:
    r = max[i, j in 0:stop[i]](a[i, j])

kernel most(a: real[N, M]) -> r:
    r = max[i, j](a[i, j])

kernel chamfer(a: real[N, M]) -> rows, columns:
    rows[i] = min[j](a[i, j])
    columns[j] = max[i](a[i, j])

kernel softmin(a: real[N, M]) -> f:
    f[i] = -logsumexp[j](-a[i, j])

kernel softmax(a: real[N, M]) -> p, total:
    total[i] = logsumexp[j](a[i, j])
    p[i, j] = exp(a[i, j] - total[i])

kernel weights(a: real[N, M]) -> p:
    total[i] = logsumexp[j](a[i, j])
    p[i, j] = exp(a[i, j] - total[i])

kernel attention(q: real[N, D], k: real[M, D], v: real[M, E], bias: real[N, M]) -> y:
    s[i, j] = sum[d](q[i, d] * k[j, d]) + bias[i, j]
    z[i] = logsumexp[j](s[i, j])
    y[i, e] = sum[j](exp(s[i, j] - z[i]) * v[j, e])

kernel total(a: f64[N, M], keep: bool[N, M]) -> z, low:
    z[i] = logsumexp[j if keep[i, j]](a[i, j])
    low[i] = min[j](a[i, j])

kernel centre(a: real[N, M]) -> y:
    y[i] = mean[j](a[i, j]) * N

kernel ramp(a: real[N, M]) -> y, at:
    y[i] = sum[j](j * a[i, j])
    at[i] = argmin[j](a[i, j])

kernel message(h: real[N, D], w: real[E], src: int[E], dst: int[E]) -> y:
    y: real[N, D]
    y[dst[e], d] += w[e] * h[src[e], d]

kernel peak(w: real[E], dst: int[E], N: int) -> y:
    y: real[N] = 1
    y[dst[e]] max= w[e]

kernel waves(t: real[N], c: complex[M], k: real[M]) -> f:
    f[i] = sum[j](cis(t[i] * k[j]) * c[j])**2

kernel batched(x: real[..., D], g: real[..., D], bias: real[D] = 2) -> y, total:
    y[..., d] = x[..., d] * g[..., d] + bias[d]
    total[d] = sum[...](y[..., d]**2)

kernel centred(x: real[..., D], g: real[..., D], bias: real[D] = 2) -> y:
    y[..., d] = g[..., d] * bias[d] - mean[...](x[..., d]**2)

kernel highest(x: real[..., D], g: real[..., D]) -> y:
    max y[d] := x[..., d] * g[..., d]

kernel narrow(h: f16[N], x: real[N]) -> y: f16, count: u8:
    y := h[i] * x[i]
    count := 100 * (x[i] > 0)
"""

RNG = np.random.default_rng(0)
INF, NAN = np.inf, np.nan
EDGES = np.array(
    [
        [3, 1, 2, 1, 1],
        [2, 2, 2, 0, 0],
        [0, NAN, 1, NAN, 2],
        [0, 1, 1, 2, NAN],
        [INF, INF, INF, INF, INF],
        [INF, INF, INF, 1, 2],
        [1000, 1001, 1002, 1000, 999],
    ]
)
OFFSETS = np.array([[0], [1e9], [-1e20], [1e300]])
LATE_TERMS = np.arange(6) >= np.array([[4], [1], [6], [0]])  # a piece without terms, before one with an infinite term


def normal(*shape):
    return RNG.standard_normal(shape)


CASES = {
    "affine": [normal(4, 5), normal(5, 6), normal(4)],
    "gauss": [normal(5, 4), normal(7, 4), normal(7)],
    "least": [EDGES, np.ones(5)],
    "chosen": [np.full((4, 6), INF), LATE_TERMS],
    "filtered": [np.full((4, 6), INF), LATE_TERMS],
    "ragged": [np.full((6, 2), -INF), np.array([0, 0, 0, 0, 2, 1])],
    "most": [np.array([[0.0, 1, 2, 3, 7], [7, 0, 0, 0, 0], [0, 0, 0, 0, 0], [7, 7, 7, 7, 7]])],
    "chamfer": [EDGES],
    "softmin": [np.vstack([EDGES, [-INF, 0, 1, 2, 3], [0, -INF, 1, 2, -INF]])],
    "softmax": [normal(4, 5) + OFFSETS],
    "weights": [normal(4, 5) + OFFSETS],
    "attention": [normal(4, 2), normal(5, 2), normal(5, 2), np.zeros(5) + OFFSETS * [[1], [0], [1], [1]]],
    "total": [np.vstack([np.full((3, 6), -1e20), [INF, 0, INF, INF, -INF, INF]]), LATE_TERMS],
    "centre": [normal(4, 5)],
    "ramp": [normal(4, 5)],
    "message": [normal(4, 5), normal(9), RNG.integers(0, 4, 9), RNG.integers(0, 4, 9)],
    "peak": [np.array([1.0, 2, 0, 2, 1, 2, 3]), np.array([0, 1, 2, 1, 0, 1, 3]), 5],
    "waves": [normal(4), normal(5) + 1j * normal(5), normal(5)],
    "batched": [normal(4, 1, 5), normal(7, 5)],
    "centred": [normal(5, 4), normal(4, 1, 4)],
    "highest": [np.ones((4, 1, 2)), np.array([[0.0, 1], [2, 1], [0, 0], [2, 0]])],
    "narrow": [np.float16([6e4, 6e4, 1, -6e4, -6e4]), np.ones(5)],
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def unsharded(kernel, arguments):
    """The results, cotangents for them, and the gradients, from one call on whole NumPy arrays."""
    results, pullback = kernel.vjp(*arguments)
    rng = np.random.default_rng(1)
    results = as_tuple(results)
    cotangents = [rng.standard_normal(r.shape).astype(r.dtype) if r.dtype.kind in "fc" else None for r in results]
    return results, cotangents, pullback(*cotangents)


def assert_same(found, expected, name=""):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-11, atol=1e-13, strict=True, err_msg=name)
