"""Other formulas, precisions, shapes and layouts, which show whether the speed holds beyond the main set."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from benchmarks.main_set import MAIN, clouds, gauss, squared_distances
from benchmarks.workload import Array, Input, Workload, index, real


def attention(xp: Any, q: Array, k: Array, v: Array) -> Array:
    return xp.attention(q, k, v)


def softmax(xp: Any, x: Array) -> Array:
    return xp.softmax(x, 1)


def cross_entropy(xp: Any, logits: Array, label: Array) -> Array:
    return xp.cross_entropy(logits, label)


def gelu(xp: Any, x: Array) -> Array:
    return xp.gelu(x)


def maxpool(xp: Any, x: Array) -> Array:
    return xp.max_pool2d(x, 3, 2)


def strided_conv(xp: Any, x: Array, k: Array) -> Array:
    return xp.conv(x, k, stride=2)


def laplacian(xp: Any, u: Array) -> Array:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def recurrence(xp: Any, a: Array, u: Array) -> Array:
    return xp.recurrence(xp.sigmoid(a), u)


def knn(xp: Any, x: Array, y: Array) -> Array:
    return xp.smallest(squared_distances(x, y), 8)


def csr(xp: Any, w: Array, x: Array, ptr: Array, col: Array) -> Array:
    return xp.segment_sum(w[:, None] * x[col], xp.rows_of(ptr, len(col)), len(ptr) - 1)


def histogram(xp: Any, w: Array, bins: Array) -> Array:
    return xp.segment_sum(w, bins, 256)


def chain(xp: Any, a: Array, b: Array, c: Array) -> Array:
    return xp.einsum("ik,kl,lj->ij", a, b, c)


def column_norms(xp: Any, x: Array) -> Array:
    return xp.sqrt((x**2).sum(0))


def row_norms(xp: Any, x: Array) -> Array:
    return xp.sqrt((x**2).sum(1))


def padded_conv(xp: Any, x: Array, k: Array) -> Array:
    return xp.conv(x, k, padding=1)


def perceptron(xp: Any, x: Array, w: Array, b: Array, v: Array) -> Array:
    return xp.softplus(x @ w.T + b) @ v.T


def causal_attention(xp: Any, q: Array, k: Array, v: Array) -> Array:
    return xp.attention(q, k, v, causal=True)


def running_sum(xp: Any, x: Array) -> Array:
    return x.cumsum(1)


def covariance(xp: Any, x: Array) -> Array:
    centred = x - x.mean(0)
    return centred.T @ centred / len(x)


def complex_product(xp: Any, a: Array, b: Array) -> Array:
    return a @ b


def gravity(xp: Any, x: Array, mass: Array) -> Array:
    gaps = x[None] - x[:, None]
    return (mass[:, None] * gaps / (squared_distances(x, x)[..., None] + 0.1) ** 1.5).sum(1)


def batchnorm(xp: Any, x: Array, scale: Array) -> Array:
    return xp.batchnorm(x, scale)


def one_array(*shape: int) -> list[Input]:
    return [real(*shape)]


def near_clouds(n: int, m: int, d: int) -> list[Input]:
    """Points at distances near 1 in any dimension, so that no Gaussian weight underflows."""
    return [*(replace(cloud, scale=d**-0.5) for cloud in clouds(n, m, d)), real(m)]


def sparse_product(rows: int, entries: int, width: int) -> list[Input]:
    return [real(entries), real(rows, width), Input("pointers", (rows + 1,), entries), index(entries, rows)]


def images_and_filters(b: int, c: int, h: int, f: int) -> list[Input]:
    return [real(b, c, h, h), real(f, c, 3, 3)]


def layers(b: int, i: int, h: int, o: int) -> list[Input]:
    return [real(b, i), real(h, i), real(h), real(o, h)]


def transposed(workload: Workload) -> Workload:
    return replace(workload, inputs=lambda *sizes: [replace(one, transposed=True) for one in workload.inputs(*sizes)])


_WORKLOADS = [
    Workload(attention, lambda h, n, d: [real(h, n, d)] * 3, (4, 1024, 64), (8, 4096, 64)),
    Workload(softmax, one_array, (4096, 1000), (65536, 1000)),
    Workload(cross_entropy, lambda b, c: [real(b, c), index(b, c)], (512, 10_000), (4096, 32_000)),
    Workload(gelu, one_array, (4_000_003,), (64_000_003,)),
    Workload(maxpool, one_array, (8, 32, 113, 113), (64, 64, 113, 113)),
    Workload(strided_conv, images_and_filters, (8, 16, 65, 32), (64, 32, 113, 64)),
    Workload(laplacian, one_array, (2001, 2003), (8001, 8003)),
    Workload(recurrence, lambda b, t, d: [real(b, t, d)] * 2, (8, 512, 256), (32, 1024, 1024), stalls=("inductor",)),
    Workload(knn, clouds, (2048, 4096, 3), (16384, 16384, 3), stalls=("xla",)),
    Workload(csr, sparse_product, (20_000, 400_000, 32), (200_000, 4_000_000, 32)),
    Workload(histogram, lambda e: [real(e), index(e, 256)], (4_000_000,), (32_000_000,)),
    Workload(chain, lambda n, k: [real(n, n), real(n, n), real(n, k)], (1024, 64), (4096, 256)),
    Workload(column_norms, one_array, (1_000_003, 5), (16_000_003, 5)),
    Workload(row_norms, one_array, (1_000_003, 5), (16_000_003, 5)),
    Workload(padded_conv, images_and_filters, (8, 32, 32, 32), (64, 64, 56, 64)),
    Workload(perceptron, layers, (2048, 128, 256, 10), (32768, 512, 1024, 10)),
    Workload(causal_attention, lambda h, n, d: [real(h, n, d)] * 3, (8, 512, 32), (32, 1024, 32)),
    Workload(running_sum, one_array, (1000, 4001), (4096, 8001)),
    Workload(covariance, one_array, (200_003, 16), (4_000_003, 16)),
    Workload(complex_product, lambda n: [Input("complex", (n, n))] * 2, (512,), (2048,)),
    Workload(gravity, lambda n: [real(n, 3), real(n)], (2001,), (10001,), stalls=("xla",)),
    Workload(batchnorm, lambda b, c, h: [real(b, c, h, h), real(c)], (32, 48, 55), (128, 96, 55)),
]
WIDER = {workload.kernel: workload for workload in _WORKLOADS} | {
    "gauss_double": replace(MAIN["gauss"], cpu=(2047, 3001, 3), cuda=(16383, 12001, 3), dtype="float64"),
    "layernorm_double": replace(MAIN["layernorm"], cpu=(3001, 771), cuda=(40001, 771), dtype="float64"),
    "softmin_2d": replace(MAIN["softmin"], cpu=(3001, 4099, 2), cuda=(20011, 30011, 2)),
    "nearest_16d": replace(MAIN["nearest"], cpu=(2001, 2003, 16), cuda=(8191, 8209, 16)),
    "gauss_100d": Workload(gauss, near_clouds, (701, 769, 100), (4001, 4099, 100)),
    "gauss_few_outputs": replace(MAIN["gauss"], cpu=(7, 1_000_003, 3), cuda=(7, 16_000_003, 3)),
    "gauss_few_terms": replace(MAIN["gauss"], cpu=(1_000_003, 7, 3), cuda=(16_000_003, 7, 3)),
    "maxplus_transposed": replace(transposed(MAIN["maxplus"]), cpu=(383, 301, 397), cuda=(1001, 1023, 997)),
    "layernorm_transposed": replace(transposed(MAIN["layernorm"]), cpu=(4001, 1001), cuda=(60001, 1001)),
}
