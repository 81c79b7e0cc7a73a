"""The two GPU routines that guard a pullback's arguments, in the loop IR. `device_samples.py` launches them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from ..loops.builder import Builder
from ..loops.instructions import WARP, Access, Instruction, Routine
from .samples import SAMPLES, STRATA, stratum_step

WORD_BYTES = 8  # the most that one load reads


class SampledKind(NamedTuple):
    """What a routine depends on of a sampled array."""

    itemsize: int
    rank: int  # the number of sampled axes

    @property
    def words(self) -> int:
        """In one element."""
        return -(-self.itemsize // WORD_BYTES)


class SamplingBuilder(Builder):
    """A block has a thread for each sample. The first parameters are `stored`, `report` and `ticket`."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[str] = []
        self.stored, self.report, self.ticket = self.parameter("pointer"), self.parameter("pointer"), self.parameter()
        self.block, self.thread = self.pure("block", "int64", 1), self.pure("thread", "int32", 1)

    def parameter(self, dtype: str = "int64") -> Instruction:
        self.parameters.append(dtype)
        return self.pure("parameter", dtype, 1, detail=len(self.parameters) - 1)

    def read(self, base: Instruction, index: Instruction, dtype: str) -> Instruction:
        pointer = self.pure("offset", "pointer", 1, base, index, detail=dtype)
        return self.here("load", pointer, dtype=dtype, detail=Access())

    def write(self, base: Instruction, index: Instruction, value: Instruction) -> None:
        self.here("store", self.pure("offset", "pointer", 1, base, index, detail=value.dtype), value, detail=Access())

    def write_report(self, value: Instruction) -> None:
        with self.branch(self.apply("eq", self.thread, 0)):
            self.here("store", self.report, value, detail=Access())

    def or_in_warp(self, bits: Instruction) -> Instruction:
        for distance in (16, 8, 4, 2, 1):
            bits = self.apply("or", bits, self.here("exchange", bits, dtype=bits.dtype, detail=distance))
        return bits

    def any_in_block(self, condition: Instruction) -> Instruction:
        flags = self.here("scratch", dtype="pointer", detail=4 * WARP)
        lane, of_warp = self.apply("remainder", self.thread, WARP), self.or_in_warp(self.cast(condition, "int32"))
        with self.branch(self.apply("eq", lane, 0)):
            self.write(flags, self.apply("quotient", self.thread, WARP), of_warp)
        self.here("barrier")
        return self.apply("ne", self.or_in_warp(self.read(flags, lane, "int32")), 0)

    def sample_offset(self, rank: int) -> Instruction:
        """Of this thread's element, as in `sample_offsets`. Takes the extent and stride of each axis."""
        apply, offset = self.apply, self.literal(0, "int64")

        def thread_times(factor: Instruction | int) -> Instruction:
            return self.cast(apply("remainder", apply("mul", self.thread, factor), STRATA), "int64")

        for axis in range(rank):
            extent, stride = self.parameter(), self.parameter()
            start = apply("quotient", apply("mul", thread_times(stratum_step(axis)), extent), STRATA)
            jitter = apply("mul", thread_times(self.thread), apply("quotient", extent, STRATA))
            position = apply("add", start, apply("quotient", jitter, STRATA))
            position = self.select(apply("lt", self.thread, STRATA), position, apply("sub", extent, 1))
            offset = apply("add", offset, apply("mul", position, stride))
        return offset

    def samples(
        self, bases: Sequence[Instruction], kinds: Sequence[SampledKind]
    ) -> Iterator[tuple[Instruction, Instruction]]:
        """Each word of this thread's elements, and its place in the fingerprint. All the reads come first."""
        found = []
        for base, kind in zip(bases, kinds, strict=True):
            first = self.apply("mul", self.sample_offset(kind.rank), kind.words)
            dtype = f"int{8 * kind.itemsize // kind.words}"
            found += [self.read(base, self.apply("add", first, word), dtype) for word in range(kind.words)]
        for row, word in enumerate(found):
            yield self.cast(word, "int64"), self.apply("add", self.thread, row * SAMPLES)

    def routine(self, name: str) -> Routine:
        return Routine(name, tuple(self.parameters), self.scopes[0].body, SAMPLES)


def snapshot_routine(kinds: Sequence[SampledKind], word_sizes: Sequence[int]) -> Routine:
    """The first block stores the samples and reports the ticket. All blocks copy the small arrays, word by word.

    Further parameters: the addresses of the sampled arrays, of the small ones and of their copies; the number of words
    in each small array; the number of threads; the sampled axes.
    """
    build = SamplingBuilder()
    bases, sources, copies = ([build.parameter("pointer") for _ in each] for each in (kinds, word_sizes, word_sizes))
    lengths, threads = [build.parameter() for _ in word_sizes], build.parameter()
    if kinds:
        with build.branch(build.apply("eq", build.block, 0)):
            for word, place in build.samples(bases, kinds):
                build.write(build.stored, place, word)
            build.write_report(build.ticket)
    first = build.apply("add", build.apply("mul", build.block, SAMPLES), build.cast(build.thread, "int64"))
    for source, copy, length, size in zip(sources, copies, lengths, word_sizes, strict=True):
        with build.inside(Instruction("loop", "int64", 1, (first, length, threads), 1)) as position:
            build.write(copy, position, build.read(source, position, f"int{8 * size}"))
    return build.routine("snapshot_arguments")


def check_routine(kinds: Sequence[SampledKind], gradient_count: int) -> Routine:
    """One block compares the samples. Without gradients, it reports the ticket if all are equal.

    After a change it reports `alarm` and sets every bit of the gradients, which is a NaN of each floating-point type.
    Further parameters: `alarm`; the addresses of the sampled arrays; their axes; the address and the number of 16-bit
    words of each gradient.
    """
    build = SamplingBuilder()
    alarm, bases = build.parameter(), [build.parameter("pointer") for _ in kinds]
    samples = build.samples(bases, kinds)
    differences = [build.apply("ne", word, build.read(build.stored, place, "int64")) for word, place in samples]
    has_changed = build.any_in_block(reduce(partial(build.apply, "or"), differences))
    if not gradient_count:
        build.write_report(build.select(has_changed, alarm, build.ticket))
        return build.routine("check_arguments")
    gradients = [(build.parameter("pointer"), build.parameter()) for _ in range(gradient_count)]
    ones = build.cast(build.literal(-1, "int32"), "int16")
    first, step = build.cast(build.thread, "int64"), build.literal(SAMPLES, "int64")
    with build.branch(has_changed):
        build.write_report(alarm)
        for base, length in gradients:
            with build.inside(Instruction("loop", "int64", 1, (first, length, step), 1)) as position:
                build.write(base, position, ones)
    return build.routine("check_arguments_and_poison")
