"""What a workload is, and how its inputs are drawn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Array = Any
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Input:
    kind: str  # real, positive, uniform, triangular, complex, index, or pointers: the bounds of ragged rows
    shape: tuple[int, ...]
    limit: int = 0  # the extent that an index points into
    transposed: bool = False
    scale: float = 1.0
    low: float = 0  # of uniform numbers, or of an index

    def draw(self, xp: Any, rng: Any, dtype: str) -> Array:
        shape = self.shape[::-1] if self.transposed else self.shape
        if self.kind in ("index", "pointers"):
            data = rng.randint(int(self.low), self.limit, shape).astype("int64")
            if self.kind == "pointers":
                data.sort()
                data[0], data[-1] = 0, self.limit
        elif self.kind == "uniform":
            data = self.low + self.scale * rng.random_sample(shape).astype(dtype)
        elif self.kind == "triangular":  # and well conditioned
            data = xp.tril(rng.random_sample(shape).astype(dtype)) / shape[0] + xp.eye(shape[0], dtype=dtype)
        else:
            data = self.scale * rng.standard_normal(shape).astype(dtype)
            if self.kind == "positive":
                data = xp.abs(data) + 0.5
            elif self.kind == "complex":
                data = data + 1j * rng.standard_normal(shape).astype(dtype)
        return data.T if self.transposed else data


def real(*shape: int, transposed: bool = False) -> Input:
    return Input("real", shape, transposed=transposed)


def positive(*shape: int) -> Input:
    return Input("positive", shape)


def uniform(low: float, high: float, *shape: int) -> Input:
    return Input("uniform", shape, scale=high - low, low=low)


def integers(low: int, high: int, *shape: int) -> Input:
    return Input("index", shape, high, low=low)


def index(count: int, limit: int) -> Input:
    return integers(0, limit, count)


@dataclass(frozen=True)
class Workload:
    """`formula(peer, *inputs)` is what the kernel of the same name computes. Index inputs come last."""

    formula: Callable[..., Array]
    inputs: Callable[..., list[Input]]  # of the sizes
    cpu: tuple[int, ...]
    cuda: tuple[int, ...]
    dtype: str = "float32"
    stalls: tuple[str, ...] = ()  # the peers that compile this formula for minutes on the GPU
    drifts: bool = False  # the peers' own rounding is beyond the check's tolerance, so it runs them in double precision
    source: str = ""  # the file of its kernel, unless that is in `specification()`
    small: tuple[int, ...] = ()  # sizes for a quick check of the values

    @property
    def kernel(self) -> str:
        return self.formula.__name__

    def draw(self, sizes: tuple[int, ...], xp: Any = np, dtype: str | None = None) -> list[Array]:
        rng = xp.random.RandomState(0)
        return [one.draw(xp, rng, dtype or self.dtype) for one in self.inputs(*sizes)]


def specification() -> str:
    return "\n".join((HERE / name).read_text(encoding="utf-8") for name in ("workloads.tk", "wider.tk"))


def array_module(device: str) -> Any:
    if device == "cpu":
        return np
    import cupy

    return cupy


def random_like(xp: Any, array: Array) -> Array:
    kind = "complex" if array.dtype.kind == "c" else "real"
    draw = Input(kind, (array.size,)).draw(xp, xp.random.RandomState(1), array.real.dtype.name)
    return draw.reshape(array.shape)
