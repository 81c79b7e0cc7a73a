"""The kernels that the tests of the calling layer share, with the same formulas in any array library."""

from functools import cache

import numpy as np

import tkc

SPEC = '''
kernel wave(x: real[N, D], w: real[D], scale: real = 2.0) -> y:
    """A smooth function of a matrix."""
    y[i] = scale * sum[d](sin(x[i, d] * w[d]))

kernel soft(x: real[N, D]) -> y:
    y[i] = logsumexp[d](x[i, d])

kernel best(x: real[N, D]) -> value, place:
    value[i] = max[d](x[i, d] * x[i, d])
    place[i] = argmax[d](x[i, d] * x[i, d])

kernel peak(x: real[N, D]) -> y:
    y[i] = max[d](x[i, d])

kernel lowest(x: real[N]) -> place:
    place = argmin[i](x[i])

kernel spin(z: complex[N], a: real[N]) -> f:
    f[i] = z[i] * conj(z[i]) * z[i] * cis(a[i])

kernel take(x: real[N], idx: int[M]) -> y:
    y[i] = x[idx[i]] * x[idx[i]]

kernel flip(x: real[N, N]) -> y:
    y[i, j] = x[j, i]

kernel pair(x: real[N], y: real[N]) -> p, q:
    p[i] = x[i] * y[i]
    q[i] = x[i] + 2 * y[i]

kernel stride(x: real[N], S: int = 2) -> y:
    y[i] = x[wrap(S * i)] where i in 0:S

kernel ramp(N: int) -> y:
    y[i] = i / 2 where i in 0:N

kernel pinned(x: f32[N], y: real[N], on: bool[N]) -> p, q:
    p[i] = x[i] if on[i] else 0
    q[i] = x[i] * y[i]

kernel edges(x: real[2 * N + 1], y: real[N]) -> s:
    s = sum[i](x[2 * i] * y[i])

kernel clash(out: real[N], lambda: real = 3.0, device: real[N], _u: real[N]) -> y:
    y[i] = lambda * out[i] + device[i] * _u[i]
'''


def wave(xp, x, w, scale=2.0):
    return scale * xp.sin(x * w).sum(-1)


def soft(xp, x):
    return xp.log(xp.exp(x).sum(-1))


def spin(xp, z, a):
    return z * z.conj() * z * xp.exp(1j * a)


def wave_gradients(x, w, cotangent=1.0, scale=2.0):
    """Of x, w and scale."""
    weight = np.broadcast_to(cotangent, len(x))[:, None]
    slope = scale * weight * np.cos(x * w)
    return slope * w, (slope * x).sum(0), (weight * np.sin(x * w)).sum()


@cache
def module(order):
    return tkc.load(SPEC, order=order)


def normal(*shape, dtype=np.float64):
    """The same numbers for the same shape."""
    generator = np.random.default_rng(shape)
    values = generator.normal(size=shape)
    return (values + 1j * generator.normal(size=shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)
