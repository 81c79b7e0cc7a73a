"""The kernels of workloads.tk as a PyTorch or JAX user would write them, and their sizes."""

from __future__ import annotations

from typing import Any

from benchmarks.workload import Array, Input, Workload, index, real


def squared_distances(x: Array, y: Array) -> Array:
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def affine(xp: Any, w: Array, x: Array, b: Array) -> Array:
    return xp.einsum("mi,ink->mnk", w, x) + b[:, None, None]


def matvec_sum(xp: Any, w: Array, x: Array) -> Array:
    return (w @ x).sum()


def min_metric(xp: Any, w: Array, k: Array) -> Array:
    d = (k[:, None] - k[None]) ** 2
    signed = xp.concatenate([-d[..., :3], d[..., 3:]], -1)
    return xp.min(xp.min(w[..., None] * signed, 2), 0)


def gauss(xp: Any, x: Array, y: Array, v: Array) -> Array:
    return (xp.exp(-squared_distances(x, y)) * v).sum(1)


def nearest(xp: Any, x: Array, y: Array) -> Array:
    return xp.min(squared_distances(x, y), 1)


def softmin(xp: Any, x: Array, y: Array, h: Array) -> Array:
    return -xp.logsumexp(h - squared_distances(x, y), 1)


def nudft(xp: Any, w: Array, x: Array, c: Array) -> Array:
    return (xp.exp(-1j * (w[:, None] * x[None]).sum(-1)) * c).sum(1)


def maxplus(xp: Any, a: Array, b: Array) -> Array:
    return xp.max(a[:, :, None] + b[None], 1)


def cityblock(xp: Any, x: Array, y: Array) -> Array:
    return xp.abs(x[:, None] - y[None]).sum(-1)


def xlogyt(xp: Any, x: Array, y: Array) -> Array:
    return (x * xp.log(y.T)).sum()


def layernorm(xp: Any, x: Array, scale: Array, shift: Array) -> Array:
    centred = x - x.mean(1)[:, None]
    return centred / xp.sqrt((centred**2).mean(1) + 1e-5)[:, None] * scale + shift


def depthwise(xp: Any, x: Array, k: Array) -> Array:
    return xp.conv(x, k[:, None], padding=k.shape[-1] // 2, groups=len(k))


def message(xp: Any, h: Array, w: Array, src: Array, dst: Array) -> Array:
    return xp.segment_sum(w[:, None] * h[src], dst, len(h))


def bmm_rev(xp: Any, a: Array, c: Array) -> Array:
    return xp.einsum("bji,jkb->bki", a, c)


def clouds(n: int, m: int, d: int) -> list[Input]:
    return [real(n, d), real(m, d)]


def weighted_clouds(n: int, m: int, d: int) -> list[Input]:
    return [*clouds(n, m, d), real(m)]


def graph(nodes: int, edges: int, width: int) -> list[Input]:
    return [real(nodes, width), real(edges), index(edges, nodes), index(edges, nodes)]


_WORKLOADS = [
    Workload(
        affine, lambda m, i, n, k: [real(m, i), real(i, n, k), real(m)], (256, 256, 128, 16), (1024, 1024, 256, 32)
    ),
    Workload(matvec_sum, lambda m, n: [real(m, n), real(n)], (4000, 4000), (10000, 10000)),
    Workload(min_metric, lambda n: [Input("positive", (n, n)), real(n, 4)], (2048,), (8192,)),
    Workload(gauss, weighted_clouds, (4096, 4096, 3), (32768, 32768, 3), stalls=("xla",)),
    Workload(nearest, clouds, (4096, 4096, 3), (32768, 32768, 3), stalls=("xla",)),
    Workload(softmin, weighted_clouds, (4096, 4096, 3), (32768, 32768, 3), stalls=("xla",)),
    Workload(nudft, lambda n, m, d: [*clouds(n, m, d), Input("complex", (m,))], (2048, 2048, 3), (16384, 16384, 3)),
    Workload(maxplus, lambda m, k, n: [real(m, k), real(k, n)], (384, 384, 384), (1024, 1024, 1024)),
    Workload(cityblock, clouds, (1024, 1024, 64), (4096, 4096, 64), stalls=("xla",)),
    Workload(xlogyt, lambda m, n: [real(m, n), Input("positive", (n, m))], (2048, 2048), (8192, 8192)),
    Workload(layernorm, lambda b, n: [real(b, n), real(n), real(n)], (4096, 1024), (65536, 1024)),
    Workload(
        depthwise, lambda b, c, h, w, p: [real(b, c, h, w), real(c, p, p)], (8, 64, 56, 56, 7), (64, 128, 56, 56, 7)
    ),
    Workload(message, graph, (20_000, 400_000, 64), (200_000, 4_000_000, 64)),
    Workload(bmm_rev, lambda b, j, i, k: [real(b, j, i), real(j, k, b)], (2000, 30, 20, 40), (50000, 30, 20, 40)),
]
MAIN = {workload.kernel: workload for workload in _WORKLOADS}
