"""KeOps as a further peer, for the formulas over pairs of points. It needs `pip install pykeops` and a C++ compiler."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from benchmarks.peers import Call, Torch
from benchmarks.workload import Array, Workload


def squared_distances(lazy: Any, x: Array, y: Array) -> Array:
    return lazy(x[:, None]).sqdist(lazy(y[None]))


def gauss(xp: KeOps, x: Array, y: Array, v: Array) -> Array:
    return ((-squared_distances(xp.lazy, x, y)).exp() * xp.lazy(v[None, :, None])).sum(1)[:, 0]


def nearest(xp: KeOps, x: Array, y: Array) -> Array:
    """KeOps does not differentiate a minimum, so the winner is gathered."""
    return ((x - y[squared_distances(xp.lazy, x.detach(), y.detach()).argmin(1)[:, 0]]) ** 2).sum(1)


def softmin(xp: KeOps, x: Array, y: Array, h: Array) -> Array:
    return -(xp.lazy(h[None, :, None]) - squared_distances(xp.lazy, x, y)).logsumexp(1)[:, 0]


KEOPS_FORMULAS: dict[str, Any] = {formula.__name__: formula for formula in (gauss, nearest, softmin)}


class KeOps(Torch):
    def __init__(self, device: str) -> None:
        from pykeops.torch import LazyTensor

        super().__init__(device)
        self.lazy = LazyTensor

    def calls(
        self, workload: Workload, arrays: list[Array], cotangent: Array = None, kernel: Any = None
    ) -> tuple[Call, Call]:
        """Raises AssertionError unless its value is PyTorch's."""
        value, both = super().calls(replace(workload, formula=KEOPS_FORMULAS[workload.kernel]), arrays, cotangent)
        first, *others = map(self.from_dlpack, arrays)
        self.testing.assert_close(value()[:64], workload.formula(self, first[:64], *others), rtol=1e-3, atol=1e-3)
        return value, both
