"""Lowers the copies of a stage. All threads copy, some steps ahead of the products, into a ring of slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import NamedTuple

from ...graph.nodes import Node
from ...loops.builder import Linear, linear_of
from ...loops.instructions import Access, Instruction
from ...loops.tiles import CHUNK, LINE_BYTES, PANEL
from ...lower.expressions import Bindings
from ...lower.memory import MemoryLowering
from .pieces import split
from .stage import StageMemory, is_vector, line_axis, piece_bytes

CHUNKS_A_LINE = PANEL // CHUNK


class Chunk(NamedTuple):
    """Eight neighbours that one thread moves, if it has a share of this part of the tile."""

    place: Linear
    bindings: Bindings
    has_share: Instruction | None


class Steps(NamedTuple):
    loads: Mapping[Node, int]  # with their places in a slot
    total: Instruction
    bindings: Callable[[Instruction], Bindings]  # of a step


class Pipeline:
    """Halves go from global to shared memory by themselves. With a `lag` of 1, a step's products outlast it."""

    def __init__(
        self, scalars: MemoryLowering, memory: StageMemory, threads: int, slots: int, lag: int, steps: Steps
    ) -> None:
        self.scalars, self.build, self.memory, self.threads = scalars, scalars.build, memory, threads
        self.slots, self.lead, self.steps = slots, slots - 1 - lag, steps
        self.thread = self.build.pure("thread", "int32", 1)

    def start(self, bindings: Bindings) -> None:
        for load, place in self.memory.resident.items():
            self.copy_tile(load, Linear((), place), bindings)
        for step in range(self.lead):
            self.fetch(self.build.literal(step, "int32"))

    def arrive(self, step: Instruction) -> Linear:
        """Waits for the step's tiles, and for the readers of the slot that is filled next. Gives the step's slot."""
        self.build.here("copy_wait", detail=self.lead - 1)
        self.build.here("barrier")
        return self.slot(step)

    def fetch_ahead(self, step: Instruction) -> None:
        """Comes after the step's first products have been started."""
        self.fetch(self.build.apply("add", step, self.lead))

    def drain(self) -> None:
        self.build.here("copy_wait", detail=0)
        self.build.here("barrier")

    def slot(self, step: Instruction) -> Linear:
        number = linear_of(self.build.apply("remainder", step, self.slots))
        return Linear((), self.memory.resident_bytes).plus(number, self.memory.slot_bytes)

    def fetch(self, step: Instruction, only_vectors: bool = False) -> None:
        with self.build.branch(self.build.apply("lt", step, self.steps.total)):
            slot, bindings = self.slot(step), self.steps.bindings(step)
            for load, place in self.steps.loads.items():
                if is_vector(load) or not only_vectors:
                    (self.copy_vector if is_vector(load) else self.copy_tile)(
                        load, slot.plus(Linear((), place)), bindings
                    )
        self.build.here("copy_commit")

    def copy_vector(self, load: Node, place: Linear, bindings: Bindings) -> None:
        across, size = load.detail.across, load.buffer.itemsize
        for first in range(0, across.extent, self.threads):
            position = linear_of(self.thread).plus(Linear((), first))
            with self.build.branch(self.build.apply("lt", self.thread, across.extent - first)):
                self.start_copy(load, place.plus(position, size), {**bindings, across: position}, size)

    def copy_tile(self, load: Node, place: Linear, bindings: Bindings) -> None:
        for chunk in self.chunks(load, place, bindings):
            with self.build.branch(chunk.has_share) if chunk.has_share else nullcontext():
                self.start_copy(load, chunk.place, chunk.bindings, 2 * CHUNK)

    def chunks(self, load: Node, place: Linear, bindings: Bindings) -> Iterator[Chunk]:
        """Eight neighbouring threads take one line of a panel. A thread without a share repeats another's reads."""
        build, across, lines, together = self.build, load.detail.across, line_axis(load), self.threads // CHUNKS_A_LINE
        chunk, line = (build.apply(op, self.thread, CHUNKS_A_LINE) for op in ("remainder", "quotient"))
        swizzled = build.apply("xor", chunk, build.apply("remainder", line, CHUNKS_A_LINE))
        place = place.plus(linear_of(line), LINE_BYTES).plus(linear_of(swizzled), 2 * CHUNK)
        for start in range(0, across.extent, PANEL):
            for first in range(0, lines.extent, together):
                has_share, own = None, [chunk, line]
                for k, (limit, count) in enumerate(
                    [((across.extent - start) // CHUNK, CHUNKS_A_LINE), (lines.extent - first, together)]
                ):
                    if limit < count:
                        has_share = build.both(has_share, build.apply("lt", own[k], limit))
                        own[k] = build.apply("min", own[k], limit - 1)
                at = {across: Linear(((own[0], CHUNK),), start), lines: Linear(((own[1], 1),), first)}
                yield Chunk(
                    place.plus(Linear((), (start // PANEL * lines.extent + first) * LINE_BYTES)),
                    bindings | at,
                    has_share,
                )

    def start_copy(self, load: Node, place: Linear, bindings: Bindings, size: int) -> None:
        build, mask = self.build, self.scalars.mask(load.mask, bindings)
        pointer, _ = self.scalars.pointer(load, bindings)
        # The constant comes last, where it is part of the instruction.
        target = build.apply("add", build.integer(place._replace(constant=0), "int32"), place.constant)
        build.here("copy_async", target, pointer, *([mask] if mask else []), detail=size)


class SplittingPipeline(Pipeline):
    """Single precision goes through registers: it is read before a step's products start, and split while they run."""

    def copy_tile(self, load: Node, place: Linear, bindings: Bindings) -> None:
        self.write(self.read(load, place, bindings))

    def arrive(self, step: Instruction) -> Linear:
        slot, following = super().arrive(step), self.build.apply("add", step, 1)
        # The last step reads its own tiles again, so that no branch parts the reads from their use.
        bindings = self.steps.bindings(self.build.apply("min", following, self.build.apply("sub", self.steps.total, 1)))
        tiles = [(load, self.slot(following).plus(Linear((), at))) for load, at in self.steps.loads.items()]
        self.held = [one for load, place in tiles if not is_vector(load) for one in self.read(load, place, bindings)]
        return slot

    def fetch_ahead(self, step: Instruction) -> None:
        self.fetch(self.build.apply("add", step, 1), only_vectors=True)
        self.write(self.held)

    def read(self, load: Node, place: Linear, bindings: Bindings) -> list[tuple[Node, Chunk, list[Instruction]]]:
        build, found = self.build, []
        for chunk in self.chunks(load, place, bindings):
            # A load with a mask stays where it is written.
            mask = self.scalars.mask(load.mask, chunk.bindings) or build.literal(True, "bool")
            first, _ = self.scalars.pointer(load, chunk.bindings)
            pointers = [build.address(first, Linear((), start), "float32", "int32") for start in (0, 4)]
            fours = [
                build.here("load", at, mask, dtype="float32", lanes=4, detail=Access(1, True, True)) for at in pointers
            ]
            found.append((load, chunk, [build.lane(four, lane) for four in fours for lane in range(4)]))
        return found

    def write(self, held: list[tuple[Node, Chunk, list[Instruction]]]) -> None:
        build, memory = self.build, self.build.pure("tile_memory", "pointer", 1)
        for load, chunk, values in held:
            for number, words in enumerate(split(build, values)):
                pointer = build.address(
                    memory, chunk.place.plus(Linear((), number * piece_bytes(load))), "uint8", "int32"
                )
                masks = [chunk.has_share] if chunk.has_share else []
                build.here(
                    "store",
                    pointer,
                    build.pure("join", "int32", 4, *words),
                    *masks,
                    lanes=4,
                    detail=Access(aligned=True),
                )
