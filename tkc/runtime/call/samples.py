"""Which elements stand for a large array, and their fingerprint on the host.

Each axis is cut into `STRATA` equal ranges, and each range gets one sample, in another order along each axis: a Latin
hypercube. So the samples meet every slice of an axis that is no longer than that, and every five-hundredth part of a
longer one. The remaining samples are the last element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .binding import Operand, dtype_bytes

SAMPLES = 1024  # of each array: one for each thread of a GPU's largest block
STRATA = 1021  # a prime, so that any step visits them all
UNRELATED_FRACTIONS = tuple(math.sqrt(prime) % 1 for prime in (2, 3, 5, 7, 11, 13))


def stratum_step(axis: int) -> int:
    """How many strata lie between one sample and the next along that axis."""
    return int(STRATA * UNRELATED_FRACTIONS[axis % len(UNRELATED_FRACTIONS)])


def sampled_axes(operand: Operand) -> list[tuple[int, int]]:
    """The extent and stride of each axis along which the elements differ."""
    return [
        (extent, stride) for extent, stride in zip(operand.shape, operand.strides, strict=True) if extent > 1 and stride
    ]


def sample_offsets(operand: Operand) -> np.ndarray:
    """In elements, from the first. The places within the strata vary, so that no periodic change escapes them all."""
    numbers = np.arange(SAMPLES)
    offsets, jitter = np.zeros_like(numbers), numbers * numbers % STRATA
    for axis, (extent, stride) in enumerate(sampled_axes(operand)):
        strata = numbers * stratum_step(axis) % STRATA
        positions = strata * extent // STRATA + jitter * (extent // STRATA) // STRATA
        offsets += np.where(numbers < STRATA, positions, extent - 1) * stride
    return np.sort(offsets)


class Sampler:
    """Takes and checks the fingerprints of arrays of given layouts. A check raises RuntimeError with `message`."""

    message: str

    def take(self, addresses: Sequence[int]) -> tuple[Any, Sequence[Any]]:
        """The fingerprint, and the copies that the sampler makes on the way."""
        raise NotImplementedError

    def start_check(self, fingerprint: Any, addresses: Sequence[int]) -> int:
        """Before the gradients are computed. It gives a ticket for `finish_check`, or 0 if the check is done."""
        raise NotImplementedError

    def finish_check(self, fingerprint: Any, addresses: Sequence[int], ticket: int, gradients: Sequence[Any]) -> None:
        """After the gradients are enqueued. A change that is found too late to raise fills them with NaN."""


class HostSampler(Sampler):
    def __init__(self, operands: Sequence[Operand], message: str) -> None:
        self.message = message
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

    def take(self, addresses: Sequence[int]) -> tuple[Any, Sequence[Any]]:
        return self._read(addresses), ()

    def start_check(self, fingerprint: Any, addresses: Sequence[int]) -> int:
        if self._read(addresses) != fingerprint:
            raise RuntimeError(self.message)
        return 0
