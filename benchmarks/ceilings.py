"""The least time that the hardware allows for a workload's value: by its bytes, or by its arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from benchmarks.peers import Call, Torch
from benchmarks.recurrence_set import JACOBI_STEPS
from tkc.commands.timing import seconds_once

# The fewest operations, from a kernel's sizes. A multiply-add, a comparison and an elementary function are one each,
# and a kernel that is not listed has too few to matter.
OPERATIONS: dict[str, Callable[..., float]] = {
    "affine": lambda m, i, n, k: m * i * n * k,
    "min_metric": lambda n: 4 * n * n * 4,
    "gauss": lambda n, m, d: n * m * (2 * d + 2),
    "nearest": lambda n, m, d: n * m * (2 * d + 1),
    "knn": lambda n, m, d: n * m * (2 * d + 1),
    "softmin": lambda n, m, d: n * m * (2 * d + 4),
    "gravity": lambda n: n * n * 13,
    "nudft": lambda n, m, d: n * m * (d + 6),
    "maxplus": lambda m, k, n: 2 * m * k * n,
    "cityblock": lambda n, m, d: 2 * n * m * d,
    "depthwise": lambda b, c, h, w, p: b * c * h * w * p * p,
    "bmm_rev": lambda b, j, i, k: b * j * i * k,
    "attention": lambda h, n, d: h * n * n * (2 * d + 4),
    "causal_attention": lambda h, n, d: h * n * n * (2 * d + 4) / 2,
    "strided_conv": lambda b, c, h, f: 9 * b * c * f * ((h - 1) // 2) ** 2,
    "padded_conv": lambda b, c, h, f: 9 * b * c * f * h * h,
    "chain": lambda n, k: 2 * n * n * k,
    "perceptron": lambda b, i, h, o: b * h * (i + o + 2),
    "covariance": lambda n, d: n * d * (d + 2),
    "complex_product": lambda n: 4 * n**3,
    "mamba": lambda b, t, d, n: 5 * b * t * d * n,
    "gla": lambda b, t, h, k: 3 * b * t * h * k * k,
    "lstm": lambda t, b, h: 8 * t * b * h * h,
    "wave": lambda n, m, t, s: 13 * n * m * t * s,
    "floyd_warshall": lambda n: 2 * n**3,
}


def best_seconds(call: Call, peer: Torch) -> float:
    """A limit is the best that was seen, since a shared machine is often slower."""
    return min(seconds_once(call, peer.wait) for _ in range(12))


@cache
def copy_rate(device: str) -> float:
    """Bytes a second, read plus written, of a copy that no cache holds."""
    peer = Torch(device)
    source = peer.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = peer.empty_like(source)
    return float(2 * source.nbytes / best_seconds(lambda: target.copy_(source), peer))


@cache
def multiply_add_rate(device: str) -> float:
    """Of a large matrix product in single precision."""
    peer, side = Torch(device), 8192 if device == "cuda" else 2048
    matrix = peer.randn(side, side, device=device)
    return side**3 / best_seconds(lambda: matrix @ matrix, peer)


def least_seconds(device: str, kernel: str, sizes: tuple[int, ...], dtype: str, moved: int) -> tuple[float, str]:
    """And what sets them. Double precision is taken to run at half the rate."""
    operations = OPERATIONS[kernel](*sizes) * (2 if dtype == "float64" else 1) if kernel in OPERATIONS else 0
    moved *= JACOBI_STEPS.get(kernel, 1)  # each step reads and writes the grid
    return max((moved / copy_rate(device), "memory"), (operations / multiply_add_rate(device), "arithmetic"))
