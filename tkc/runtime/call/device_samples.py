"""Fingerprints of arrays on a GPU, for which the host never waits.

A call of vjp adds one launch, which stores the samples and copies the small arguments. Its pullback adds one that
compares them. Both write a report to mapped host memory, which the host reads without waiting.

If the GPU has caught up with the call, the comparison goes before the gradients, so that its answer arrives in time to
raise. If no answer has come when the gradients are enqueued, a comparison follows them, and fills them with NaN after
a change. The pullback's next call then raises.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ..cuda.device import import_cupy
from ..cuda.target import CudaTarget
from ..loops.instructions import Routine
from ..process_state import planning_context
from ..sources import RUNTIME_DIGEST
from .binding import Operand, dtype_bytes
from .eager import EagerLibrary
from .samples import SAMPLES, Sampler, sampled_axes
from .sampling_routines import WORD_BYTES, SampledKind, check_routine, snapshot_routine

POISONED_AT_ONCE = 64  # gradients, each of which takes two of a launch's arguments
MOST_COPYING_BLOCKS = 128
PORTABLE_MAPPED_MEMORY = 3  # cudaHostAllocPortable | cudaHostAllocMapped
REPORTS = 1024  # Fingerprints take them in turn. One that loses its report to another gives NaN, and raises later.
TICKETS = itertools.count(1)  # a number for each launch whose end the host wants to see


class DeviceFingerprint(NamedTuple):
    """Its report holds the ticket of the last launch that has run, or minus its own ticket after a change."""

    samples: Any
    address: int
    report: int  # the address
    ticket: int


@cache
def mapped_reports() -> int:
    """Their address. They are never freed, as a launch or a captured graph may write there at any time."""
    address = import_cupy().cuda.runtime.hostAlloc(8 * REPORTS, PORTABLE_MAPPED_MEMORY)
    ctypes.memset(address, 0, 8 * REPORTS)
    return int(address)


def read_report(fingerprint: DeviceFingerprint) -> int:
    return ctypes.c_int64.from_address(fingerprint.report).value


class DeviceSampler(Sampler):
    """`take` is given the addresses of the sampled arrays, then of the copied ones, which must be contiguous."""

    def __init__(
        self,
        library: EagerLibrary,
        sampled: Sequence[Operand],
        copied: Sequence[Operand],
        message: str,
        target: CudaTarget,
        device: str,
    ) -> None:
        self.library, self.message, self.target = library, message, target
        self.ordinal = int(device.partition(":")[2])
        self.kinds = [SampledKind(dtype_bytes(operand.dtype), len(sampled_axes(operand))) for operand in sampled]
        self.axes = [number for operand in sampled for axis in sampled_axes(operand) for number in axis]
        self.allocate_samples = library.allocator((sum(kind.words for kind in self.kinds), SAMPLES), "int64", device)
        self.allocators = [library.allocator(operand.shape, operand.dtype, device) for operand in copied]
        word_sizes = [min(dtype_bytes(operand.dtype), WORD_BYTES) for operand in copied]
        lengths = [
            math.prod(operand.shape) * dtype_bytes(operand.dtype) // size
            for operand, size in zip(copied, word_sizes, strict=True)
        ]
        blocks = min(max(lengths, default=0) // SAMPLES + 1, MOST_COPYING_BLOCKS)
        self.sizes = [*lengths, blocks * SAMPLES, *self.axes]
        self.checks: dict[int, Callable[..., None]] = {}  # by the number of gradients
        with import_cupy().cuda.Device(self.ordinal):
            self.reports = mapped_reports() if sampled else 0
            self.launch_snapshot = self._load(snapshot_routine, word_sizes, blocks)
            if sampled:
                self.checks[0] = self._load(check_routine, 0, 1)

    def _load(self, make: Callable[..., Routine], variant: Any, blocks: int) -> Callable[..., None]:
        key = f"{RUNTIME_DIGEST} {make.__name__} {self.kinds} {variant}"
        with planning_context():
            run = self.target.load_routine(key, partial(make, self.kinds, variant))
        return lambda stream, *arguments: run(stream, blocks, *arguments)

    def take(self, addresses: Sequence[int]) -> tuple[Any, Sequence[Any]]:
        return self.library.enqueue(self.ordinal, self._take, addresses)

    def _take(self, stream: int, addresses: Sequence[int]) -> tuple[Any, Sequence[Any]]:
        address = self.library.address
        copies = [allocate() for allocate in self.allocators]
        fingerprint, stored, report, ticket = None, 0, 0, 0
        if self.kinds:
            samples, ticket = self.allocate_samples(), next(TICKETS)
            stored, report = address(samples), self.reports + 8 * (ticket % REPORTS)
            fingerprint = DeviceFingerprint(samples, stored, report, ticket)
        self.launch_snapshot(stream, stored, report, ticket, *addresses, *map(address, copies), *self.sizes)
        return fingerprint, copies

    def start_check(self, fingerprint: DeviceFingerprint, addresses: Sequence[int]) -> int:
        report = read_report(fingerprint)
        if report == -fingerprint.ticket:
            raise RuntimeError(self.message)
        ticket = next(TICKETS)
        if report >= fingerprint.ticket:
            self.library.enqueue(self.ordinal, self._check, fingerprint, addresses, ticket, ())
        return ticket

    def finish_check(
        self, fingerprint: DeviceFingerprint, addresses: Sequence[int], ticket: int, gradients: Sequence[Any]
    ) -> None:
        report = read_report(fingerprint)
        if report == -fingerprint.ticket:
            raise RuntimeError(self.message)
        # The first call loads the routine in any case: loading may wait for the GPU, which a warm call must not.
        if report != ticket or len(gradients) not in self.checks:
            for first in range(0, max(len(gradients), 1), POISONED_AT_ONCE):
                some = gradients[first : first + POISONED_AT_ONCE]
                self.library.enqueue(self.ordinal, self._check, fingerprint, addresses, ticket, some)

    def _check(
        self,
        stream: int,
        fingerprint: DeviceFingerprint,
        addresses: Sequence[int],
        ticket: int,
        gradients: Sequence[Any],
    ) -> None:
        launch = self.checks.get(len(gradients))
        if launch is None:
            launch = self.checks[len(gradients)] = self._load(check_routine, len(gradients), 1)
        samples, stored, report, own_ticket = fingerprint
        self.library.keep_if_captured(self.ordinal, [samples])
        spans: list[int] = []
        for gradient in gradients:
            spans += self.library.address(gradient), gradient.nbytes // 2
        launch(stream, stored, report, ticket, -own_ticket, *addresses, *self.axes, *spans)
