"""The kernels of unseen.tk as a PyTorch or JAX user would write them, and their sizes.

They show what a new formula may gain. One that is used to develop a pass or to fit a weight moves to the field set.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from benchmarks.field_set import arrays, case, weights
from benchmarks.workload import Array, Input, integers, positive, real


def curl(xp: Any, u: Array) -> Array:
    corner = u[:, :-1, :-1, :-1]
    di, dj, dk = u[:, 1:, :-1, :-1] - corner, u[:, :-1, 1:, :-1] - corner, u[:, :-1, :-1, 1:] - corner
    return (dj[2] - dk[1]) ** 2 + (dk[0] - di[2]) ** 2 + (di[1] - dj[0]) ** 2


def gray_scott(xp: Any, u: Array, v: Array) -> Array:
    around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
    return u + 0.16 * (around - 4 * u) - u * v**2 + 0.04 * (1 - u)


def edge_conv(xp: Any, h: Array, src: Array, dst: Array) -> Array:
    return xp.segment_sum(xp.tanh(xp.lookup(h, src) - xp.lookup(h, dst)), dst, len(h))


def trans_e(xp: Any, node: Array, rel: Array, a: Array, r: Array, b: Array) -> Array:
    return xp.sqrt(((xp.lookup(node, a) + xp.lookup(rel, r) - xp.lookup(node, b)) ** 2).sum(1))


def cauchy(xp: Any, x: Array, z: Array, v: Array) -> Array:
    return (1 / (1 + ((x[:, None] - z[None]) ** 2).sum(2))) @ v


def hawkes(xp: Any, t: Array, s: Array, a: Array) -> Array:
    return xp.log(1 + (a * xp.exp(-abs(t[:, None] - s))).sum(1))


def additive(xp: Any, q: Array, k: Array, w: Array) -> Array:
    return (w * xp.tanh(q[:, None] + k[None])).sum(2)


def gru_gate(xp: Any, x: Array, h: Array, w: Array, u: Array) -> Array:
    z = xp.sigmoid(x @ w.T + h @ u.T)
    return z * h + (1 - z) * xp.tanh(x)


def js_divergence(xp: Any, p: Array, q: Array) -> Array:
    m = (p + q) / 2
    return (p * xp.log(p / m) + q * xp.log(q / m)).sum(1)


def instance_film(xp: Any, x: Array, g: Array, c: Array) -> Array:
    centred = x - x.mean(2)[..., None]
    return centred * ((centred**2).mean(2)[..., None] + 0.001) ** -0.5 * g[..., None] + c[..., None]


def mahalanobis(xp: Any, x: Array, m: Array, w: Array) -> Array:
    return (((x - m) @ w.T) ** 2).sum(1)


def fourier_features(xp: Any, x: Array, f: Array, w: Array) -> Array:
    return xp.cos(x @ f.T) @ w


def edge_inputs(n: int, e: int) -> list[Input]:
    return [real(n, 24), integers(0, n, e), integers(0, n, e)]


def triple_inputs(n: int, e: int) -> list[Input]:
    return [real(n, 50), real(200, 50), integers(0, n, e), integers(0, 200, e), integers(0, n, e)]


def cauchy_inputs(n: int, m: int) -> list[Input]:
    return [real(n, 4), real(m, 4), real(m, 3)]


def additive_inputs(n: int, m: int) -> list[Input]:
    return [real(n, 48), real(m, 48), real(48)]


def film_inputs(b: int, c: int, s: int) -> list[Input]:
    return [real(b, c, s), real(b, c), real(b, c)]


_WORKLOADS = [
    case(curl, lambda n: [real(3, n, n, n)], (5,), (112,), (384,)),
    case(gray_scott, arrays(2), (7, 19), (1500, 1700), (7500, 8500)),
    case(edge_conv, edge_inputs, (7, 19), (20_000, 240_000), (400_000, 4_800_000)),
    case(trans_e, triple_inputs, (7, 19), (15_000, 100_000), (150_000, 2_000_000)),
    case(cauchy, cauchy_inputs, (7, 19), (2200, 1800), (22_000, 18_000), stalls=True),
    case(hawkes, lambda n, m: [real(n), real(m), positive(m)], (7, 19), (2500, 2100), (25_000, 21_000), stalls=True),
    case(additive, additive_inputs, (7, 19), (300, 400), (2400, 3200), stalls=True),
    case(gru_gate, lambda b, d: [real(b, d)] * 2 + [weights(d, d)] * 2, (19, 5), (4096, 128), (32_768, 512)),
    case(js_divergence, lambda b, k: [positive(b, k)] * 2, (7, 19), (3000, 700), (30_000, 2100)),
    case(instance_film, film_inputs, (2, 3, 19), (16, 96, 1600), (64, 192, 6400)),
    case(mahalanobis, lambda n: [real(n, 20), real(20), weights(20, 20)], (19,), (100_000,), (3_000_000,)),
    case(fourier_features, lambda n: [real(n, 3), real(160, 3), real(160)], (19,), (30_000,), (1_000_000,)),
]
UNSEEN = {workload.kernel: replace(workload, source="unseen.tk") for workload in _WORKLOADS}
