"""Fingerprints of arrays on a GPU, for which the host never waits.

One launch stores the samples, and one compares them. A warp that finds a change sets its flag on the GPU and writes
the fingerprint's ticket to mapped host memory. The host looks there once it has enqueued the gradients. If the GPU is
still too far behind to have answered, a last launch, which reads the flags, fills the gradients with NaN.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

from ..cuda.device import import_cupy
from ..cuda.target import CudaTarget
from ..loops.builder import Builder
from ..loops.instructions import Access, Instruction, Routine
from ..sources import RUNTIME_DIGEST
from .binding import Operand, dtype_bytes
from .eager import EagerLibrary
from .samples import MOST_SAMPLES, Sampler, sampled_axes

SAMPLING_THREADS = 32  # a block is one warp, and a thread takes one sample of each array
SAMPLING_BLOCKS = MOST_SAMPLES // SAMPLING_THREADS
POISONED_AT_ONCE = 128  # gradients, each of which takes two of a launch's arguments
PORTABLE_MAPPED_MEMORY = 3  # cudaHostAllocPortable | cudaHostAllocMapped
NO_REPORTS = bytes(8 * SAMPLING_BLOCKS)
FINGERPRINT_TICKETS = itertools.count(1)

SampledKinds = Sequence[tuple[int, int]]  # of each array: the bytes of an element, and the number of sampled axes


class DeviceFingerprint(NamedTuple):
    words: Any  # a flag for each block, then a row of samples for each word of an element of each array
    address: int
    ticket: int


@cache
def change_reports() -> Any:
    """A word for each block. It is never freed, as a launch or a captured graph may write to it at any time."""
    address = import_cupy().cuda.runtime.hostAlloc(8 * SAMPLING_BLOCKS, PORTABLE_MAPPED_MEMORY)
    ctypes.memset(address, 0, 8 * SAMPLING_BLOCKS)
    return (ctypes.c_int64 * SAMPLING_BLOCKS).from_address(address)


class SamplingBuilder(Builder):
    """The first parameter of each routine is the address of the fingerprint."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[str] = []
        self.words = self.parameter("pointer")
        self.block, self.thread = self.pure("block", "int64", 1), self.pure("thread", "int64", 1)
        self.number = self.apply("add", self.apply("mul", self.block, SAMPLING_THREADS), self.thread)

    def parameter(self, dtype: str = "int64") -> Instruction:
        self.parameters.append(dtype)
        return self.pure("parameter", dtype, 1, detail=len(self.parameters) - 1)

    def read(self, base: Instruction, index: Instruction, dtype: str = "int64") -> Instruction:
        pointer = self.pure("offset", "pointer", 1, base, index, detail=dtype)
        return self.cast(self.here("load", pointer, dtype=dtype, detail=Access()), "int64")

    def write(self, base: Instruction, index: Instruction, value: Instruction) -> None:
        self.here("store", self.pure("offset", "pointer", 1, base, index, detail=value.dtype), value, detail=Access())

    def any_in_warp(self, conditions: Sequence[Instruction]) -> Instruction:
        found = self.cast(reduce(partial(self.apply, "or"), conditions), "int32")
        for distance in (16, 8, 4, 2, 1):
            found = self.apply("or", found, self.here("exchange", found, dtype="int32", detail=distance))
        return self.apply("ne", found, 0)

    def sample_offset(self, rank: int) -> Instruction:
        """Of this thread's element, as `SampledAxis` has it."""
        apply, number, offset = self.apply, self.number, self.literal(0, "int64")
        for axis in range(rank):
            extent, stride, step = self.parameter(), self.parameter(), self.parameter()
            shift = apply("mul", apply("quotient", number, extent), axis)
            position = apply("remainder", apply("add", apply("mul", number, step), shift), extent)
            position = self.select(apply("eq", number, MOST_SAMPLES - 1), apply("sub", extent, 1), position)
            offset = apply("add", offset, apply("mul", position, stride))
        return offset

    def samples(self, kinds: SampledKinds) -> Iterator[tuple[Instruction, Instruction]]:
        """Each word of this thread's elements, and its place in the fingerprint."""
        found = []
        for base, (size, rank) in zip([self.parameter("pointer") for _ in kinds], kinds, strict=True):
            parts = -(-size // 8)
            first = self.apply("mul", self.sample_offset(rank), parts)
            found += [self.read(base, self.apply("add", first, n), f"int{8 * size // parts}") for n in range(parts)]
        for row, word in enumerate(found):
            yield word, self.apply("add", self.number, SAMPLING_BLOCKS + row * MOST_SAMPLES)

    def routine(self, name: str) -> Routine:
        return Routine(name, tuple(self.parameters), self.scopes[0].body, SAMPLING_THREADS)


def take_samples_routine(kinds: SampledKinds) -> Routine:
    build = SamplingBuilder()
    for word, place in build.samples(kinds):
        build.write(build.words, place, word)
    return build.routine("take_samples")


def compare_samples_routine(kinds: SampledKinds) -> Routine:
    build = SamplingBuilder()
    reports, ticket = build.parameter("pointer"), build.parameter()
    differences = [build.apply("ne", word, build.read(build.words, place)) for word, place in build.samples(kinds)]
    has_changed = build.any_in_warp(differences)
    with build.branch(build.apply("eq", build.thread, 0)):
        build.write(build.words, build.block, build.cast(has_changed, "int64"))
        with build.branch(has_changed):
            build.write(reports, build.block, ticket)
    return build.routine("compare_samples")


def poison_routine(count: int) -> Routine:
    """Sets every bit, which is a NaN of each floating-point type."""
    build = SamplingBuilder()
    gradients = [(build.parameter("pointer"), build.parameter()) for _ in range(count)]
    places = [build.apply("add", build.thread, first) for first in range(0, SAMPLING_BLOCKS, SAMPLING_THREADS)]
    ones, step = build.cast(build.literal(-1, "int32"), "int16"), build.literal(MOST_SAMPLES, "int64")
    with build.branch(build.any_in_warp([build.apply("ne", build.read(build.words, at), 0) for at in places])):
        for base, length in gradients:
            with build.inside(Instruction("loop", "int64", 1, (build.number, length, step), 1)) as position:
                build.write(base, position, ones)
    return build.routine("poison_gradients")


def sampling_launch(target: CudaTarget, make: Callable[[Any], Routine], shape: Any) -> Callable[..., None]:
    key = f"{RUNTIME_DIGEST} {make.__name__} {shape}"
    return target.load_routine(key, partial(make, shape), SAMPLING_BLOCKS)


class DeviceSampler(Sampler):
    def __init__(self, library: EagerLibrary, operands: Sequence[Operand], device: str, target: CudaTarget) -> None:
        self.target = target
        self.library, self.ordinal, self.cuda = library, int(device.partition(":")[2]), import_cupy().cuda
        axes = [sampled_axes(operand) for operand in operands]
        kinds = [(dtype_bytes(operand.dtype), len(each)) for operand, each in zip(operands, axes, strict=True)]
        self.geometry = [number for each in axes for axis in each for number in axis]
        rows = sum(-(-size // 8) for size, _ in kinds)
        self.allocate = library.allocator((SAMPLING_BLOCKS + rows * MOST_SAMPLES,), "int64", device)
        self.poisoners: dict[int, Callable[..., None]] = {}
        with self.cuda.Device(self.ordinal):
            self.reports = change_reports()
            self.launch_take = sampling_launch(target, take_samples_routine, kinds)
            self.launch_compare = sampling_launch(target, compare_samples_routine, kinds)

    def take(self, addresses: Sequence[int]) -> DeviceFingerprint:
        with self.cuda.Device(self.ordinal):
            words = self.allocate()
            fingerprint = DeviceFingerprint(words, self.library.address(words), next(FINGERPRINT_TICKETS))
            self.library.keep_if_captured(self.ordinal, [words])
            self.launch_take(self.library.stream_on(self.ordinal), fingerprint.address, *addresses, *self.geometry)
        return fingerprint

    def compare(self, addresses: Sequence[int], fingerprint: DeviceFingerprint) -> None:
        words, address, ticket = fingerprint
        with self.cuda.Device(self.ordinal):
            self.library.keep_if_captured(self.ordinal, [words])
            stream, reports = self.library.stream_on(self.ordinal), ctypes.addressof(self.reports)
            self.launch_compare(stream, address, reports, ticket, *addresses, *self.geometry)

    def has_changed(self, fingerprint: DeviceFingerprint) -> bool:
        return bytes(self.reports) != NO_REPORTS and fingerprint.ticket in self.reports[:]

    def poison(self, fingerprint: DeviceFingerprint, gradients: Sequence[Any]) -> None:
        library = self.library
        with self.cuda.Device(self.ordinal):
            for first in range(0, len(gradients), POISONED_AT_ONCE):
                some = gradients[first : first + POISONED_AT_ONCE]
                if len(some) not in self.poisoners:
                    self.poisoners[len(some)] = sampling_launch(self.target, poison_routine, len(some))
                spans = [number for gradient in some for number in (library.address(gradient), gradient.nbytes // 2)]
                self.poisoners[len(some)](library.stream_on(self.ordinal), fingerprint.address, *spans)
