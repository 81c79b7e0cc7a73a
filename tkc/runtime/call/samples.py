"""Which elements stand for a large array, and their fingerprint on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .binding import Operand, dtype_bytes

MOST_SAMPLES = 4096
FEWEST_SAMPLES = 1024
HOST_BYTES_PER_SAMPLE = 4096  # each sample is a cache miss, which must stay cheap beside one pass over the array
UNRELATED_FRACTIONS = tuple(math.sqrt(prime) % 1 for prime in (2, 3, 5, 7, 11, 13))


class SampledAxis(NamedTuple):
    """Along axis number a, sample k lies at `(k * step + k // extent * a) % extent`, but the last one at the end.

    The step has no factor in common with the extent, so any `extent` samples in a row meet every slice. The second
    term keeps later rounds from meeting the same elements.
    """

    extent: int
    stride: int
    step: int


def sampled_axes(operand: Operand) -> list[SampledAxis]:
    axes: list[SampledAxis] = []
    for extent, stride in zip(operand.shape, operand.strides, strict=True):
        if extent > 1 and stride:
            step = int(extent * UNRELATED_FRACTIONS[len(axes) % len(UNRELATED_FRACTIONS)])
            while math.gcd(step, extent) != 1:
                step += 1
            axes.append(SampledAxis(extent, stride, step))
    return axes


def sample_offsets(operand: Operand) -> np.ndarray:
    """In elements, from the first."""
    affordable = math.prod(operand.shape) * dtype_bytes(operand.dtype) // HOST_BYTES_PER_SAMPLE
    numbers = np.arange(min(max(affordable, FEWEST_SAMPLES), MOST_SAMPLES))
    offsets = np.zeros_like(numbers)
    for axis, (extent, stride, step) in enumerate(sampled_axes(operand)):
        positions = (numbers * step + numbers // extent * axis) % extent
        positions[-1] = extent - 1
        offsets += positions * stride
    return np.sort(offsets)


class Sampler:
    """Takes and compares the fingerprints of arrays of given layouts."""

    def take(self, addresses: Sequence[int]) -> Any:
        """The fingerprint."""
        raise NotImplementedError

    def compare(self, addresses: Sequence[int], fingerprint: Any) -> None:
        """Starts a comparison, whose outcome `has_changed` gives."""
        raise NotImplementedError

    def has_changed(self, fingerprint: Any) -> bool:
        """Whether a comparison is known by now to have found a change."""
        raise NotImplementedError

    def poison(self, fingerprint: Any, gradients: Sequence[Any]) -> None:
        """Has the gradients filled with NaN if a comparison that is still under way finds a change."""


class HostSampler(Sampler):
    def __init__(self, operands: Sequence[Operand]) -> None:
        self.places = []
        for operand in operands:
            offsets, size = sample_offsets(operand), dtype_bytes(operand.dtype)
            lowest, highest = int(offsets[0]), int(offsets[-1])
            span = {"version": 3, "shape": (highest - lowest + 1,), "typestr": f"|V{size}"}
            self.places.append((span, lowest * size, offsets - lowest))

    def _read(self, addresses: Sequence[int]) -> list[bytes]:
        found = []
        for address, (span, start, offsets) in zip(addresses, self.places, strict=True):
            memory = np.asarray(SimpleNamespace(__array_interface__={**span, "data": (address + start, True)}))
            found.append(memory.take(offsets).tobytes())
        return found

    def take(self, addresses: Sequence[int]) -> Any:
        return SimpleNamespace(samples=self._read(addresses), has_changed=False)

    def compare(self, addresses: Sequence[int], fingerprint: Any) -> None:
        fingerprint.has_changed = self._read(addresses) != fingerprint.samples

    def has_changed(self, fingerprint: Any) -> bool:
        return bool(fingerprint.has_changed)
