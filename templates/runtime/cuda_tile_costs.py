"""Estimates the time of a GPU schedule whose operands are staged in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .cuda_costs import GPU_WEIGHTS, LAUNCH_CYCLES, WARP_OPERATIONS
from .cuda_staging import TileSource, element_bytes
from .graph import Axis, Node, buffer_of, graph_nodes, volume
from .survey import Survey, Tilings, copies, operation_cost, trips
from .tallies import WARP
from .tiling import UNTILED, Schedule, longest_chain, steps_over

PROCESSOR_REGISTERS, PROCESSOR_SHARED_BYTES, PROCESSOR_THREADS = 2**16, 200 * 1024, 2048


class TileWeights(NamedTuple):
    """Fitted to timings of many schedules on an H100."""

    arithmetic: float = 0.9  # issue slots for each operation of the survey
    read: float = 1.5  # likewise for a read of shared memory
    fetch: float = 4.0  # and for a request to global memory
    stage: float = 30.0
    prologue: float = 100.0
    wide_read: float = 2.0  # cycles of the memory pipeline
    line: float = 1.0
    latency: float = 700.0  # of a stage
    alone: float = 1.3  # cycles between the instructions of a warp
    overlap: float = 0.2  # the share of the lesser limits that still shows
    cache_bytes: float = 30.0
    spare_registers: float = 30.0
    tail: float = 0.5  # blocks


TILE_WEIGHTS = TileWeights()


class Demand(NamedTuple):
    """Of one thread in every block."""

    issued: float
    pipeline: float  # cycles, for its warp
    stages: float
    fetched: float  # bytes from the second-level cache, for its block
    registers: float
    shared_bytes: int


def iterations(tilings: Tilings, loops: Iterable[Axis]) -> int:
    return math.prod(axis.nominal if tilings.get(axis, UNTILED).rolled else trips(tilings, [axis]) for axis in loops)


class TileCosts:
    def __init__(self, survey: Survey, reducers: Sequence[Node], multiprocessors: int, eager: bool) -> None:
        self.survey, self.reducers, self.multiprocessors = survey, reducers, multiprocessors
        self.launch_cycles = 0 if eager else LAUNCH_CYCLES
        self.divisible = survey.divisible
        self.touched = sum({buffer_of(use.node): use.footprint for use in survey.uses}.values())
        self.words = max(map(element_bytes, reducers)) // 4
        self.sources: dict[Node, tuple[TileSource, list[Node], tuple[Axis, ...]]] = {}

    def source_of(self, value: Node) -> tuple[TileSource, list[Node], tuple[Axis, ...]]:
        if value not in self.sources:
            parts = [node for node in graph_nodes([value]) if node.free == value.free or node.op == "load"]
            self.sources[value] = TileSource(value), parts, self.survey.loops_around(value.free)
        return self.sources[value]

    def demand(self, schedule: Schedule) -> Demand:
        survey, tilings, weights = self.survey, schedule.tilings, TILE_WEIGHTS
        spans = {axis: tiling.span for axis, tiling in tilings.items()}
        staged = {value.free for value in schedule.staged}
        issued = sum(
            self.words * weights.arithmetic * cost * iterations(tilings, loops) * copies(tilings, axes)
            for axes, loops, cost in survey.operations
            if not any(free.issuperset(axes) for free in staged)
        )
        pipeline, fetched, shared_bytes, held, done = 0.0, 0.0, 0, 0.0, set()
        stages: dict[frozenset[Axis], int] = {}
        for value in schedule.staged:
            source, parts, loops = self.source_of(value)
            done.update(parts)
            tiled = [tilings[axis] for axis in value.free if axis in tilings]
            width = max((tiling.width for tiling in tiled if tiling.width in (2, 4)), default=1)
            reads = iterations(tilings, loops) * copies(tilings, value.free) / width
            fills, count = source.fill_tilings(spans, schedule.threads), trips(tilings, loops)
            share, first = copies(fills, fills), fills.get(source.axes[0], UNTILED)
            requests = share / first.width * sum(node.op == "load" for node in parts)
            run, lines = source.run_bytes(fills)
            work = sum(operation_cost(node, "cuda") for node in parts if node.free == value.free)
            issued += reads * weights.read + count * (requests * weights.fetch + share * (1 + work))
            pipeline += reads * (weights.wide_read if width * self.words > 2 else 1)
            pipeline += count * (requests * lines * weights.line + share)
            size = math.prod(tiling.span for tiling in tiled) * element_bytes(value)
            fetched += count * size * (1 + 16 / run)
            shared_bytes += size
            held += requests + 1.5 * copies(tilings, value.free - set(self.reducers[0].detail.axes))
            stages[frozenset(loops)] = count
        for use in (use for use in survey.uses if use.node not in done):
            requests = iterations(tilings, use.loops) * copies(tilings, use.strides)
            issued, pipeline = issued + requests * weights.read, pipeline + requests * 2 * weights.line
        issued += sum(stages.values()) * weights.stage + trips(tilings, survey.nest.outer) * weights.prologue
        return Demand(issued, pipeline, sum(stages.values()), fetched, held, shared_bytes)

    def accumulators(self, tilings: Tilings, chunks: int) -> int:
        """A long sum has two levels."""
        total = 0
        for node in (node for node in self.survey.binders if node.is_reducer):
            terms = iterations(tilings, node.detail.axes) * copies(tilings, node.detail.axes)
            terms //= chunks if node in self.divisible else 1
            is_double = node.op.startswith("arg") or (node.op == "sum" and terms > longest_chain(node.dtype))
            total += (1 + is_double) * copies(tilings, node.free)
        return self.words * total

    def cycles(self, schedule: Schedule, demand: Demand, chunks: int) -> float:
        weights, tilings, outer = TILE_WEIGHTS, schedule.tilings, self.survey.nest.outer
        warps, blocks = steps_over(schedule.threads, WARP), trips(tilings, outer) * chunks
        registers = weights.spare_registers + demand.registers + self.accumulators(tilings, chunks)
        resident = min(
            PROCESSOR_REGISTERS // (WARP * warps * min(registers, 255)),
            PROCESSOR_SHARED_BYTES // demand.shared_bytes,
            PROCESSOR_THREADS // (WARP * warps),
        )
        issued = demand.issued + trips(tilings, outer) * (chunks - 1) * weights.prologue
        limits = (
            warps * issued / WARP_OPERATIONS,
            warps * demand.pipeline,
            demand.fetched / weights.cache_bytes,
            self.touched / GPU_WEIGHTS.memory_bytes,
        )
        share = blocks / self.multiprocessors
        busy = (
            (max(limits) + weights.overlap * (sum(limits) - max(limits))) / blocks * (math.ceil(share) + weights.tail)
        )
        life = (issued * weights.alone + (demand.stages + blocks) * weights.latency) / blocks
        running = (busy**3 + (life * max(share / resident, 1)) ** 3) ** (1 / 3) * max(registers / 255, 1) ** 2
        partials = volume(outer) * len(self.divisible) * chunks * 8 * self.words * GPU_WEIGHTS.partial
        merging = 2 * self.launch_cycles + partials / GPU_WEIGHTS.memory_bytes / self.multiprocessors
        return running + merging * (chunks > 1)

    def completed(self, schedule: Schedule) -> Schedule:
        """With its chunks and its time."""
        demand, tiles = self.demand(schedule), trips(schedule.tilings, self.survey.nest.outer)
        steps = trips(schedule.tilings, self.divisible[0].detail.axes) if self.divisible else 1
        choices = [1 << shift for shift in range(1, 12) if steps >> shift >= 2]
        choices = [1, *(n for n in choices if 0.5 <= n * tiles / self.multiprocessors <= 24)]
        schedule.cycles, schedule.chunks = min((self.cycles(schedule, demand, chunks), chunks) for chunks in choices)
        schedule.reason = "tiles in shared memory cost least"
        return schedule
