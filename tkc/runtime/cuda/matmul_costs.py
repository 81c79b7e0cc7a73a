"""Estimates the time of a GPU schedule whose operands are staged in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..graph.nodes import Axis, Node, graph_nodes, volume
from ..loops.instructions import WARP
from ..schedule.nest_stats import NestStats, copies, operation_cost, trips
from ..schedule.schedule import UNTILED, Schedule, Tilings, ceil_div
from ..schedule.tiling import longest_chain
from ..tuning import Tuning
from .costs import GPU_OPERATION_COSTS, GPU_WEIGHTS, WARP_OPERATIONS, CudaCosts
from .shared_memory import TileSource, element_bytes

PROCESSOR_REGISTERS, PROCESSOR_SHARED_BYTES, PROCESSOR_THREADS = 2**16, 200 * 1024, 2048


class TileWeights(NamedTuple):
    """Fitted to timings of many schedules on an H100."""

    arithmetic: float = 0.75  # issue slots for each operation that `NestStats` counts
    read: float = 0.5  # likewise for a read of shared memory
    fetch: float = 4.5  # and for a request to global memory
    put: float = 2.2  # for a write to shared memory
    stage: float = 32.0
    prologue: float = 60.0
    wide_read: float = 2.5  # cycles of the memory pipeline
    line: float = 0.3  # likewise for each cache line of a request
    latency: float = 600.0  # of a stage
    alone: float = 2.4  # cycles between the instructions of a warp
    overlap: float = 0.27  # the share of the lesser limits that still shows
    cache_bytes: float = 57.0  # in a cycle
    spare_registers: float = 32.0  # beside the tile's
    held: float = 0.75  # registers for each request of a stage
    spill: float = 0.6  # the loss for needing twice the registers that there are
    unstaged: float = 0.16  # the share of the other accesses' cycles in the first-level cache that shows
    last_wave: float = 0.35  # lives of a block
    tail: float = 0.6  # blocks


TILE_WEIGHTS = TileWeights()


class Demand(NamedTuple):
    """What one thread in every block asks of the multiprocessor."""

    issued: float
    pipeline: float  # cycles, for its warp
    written: float  # cycles, for its block's accesses that are not staged
    stages: float
    fetched: float  # bytes from the second-level cache, for its block
    registers: float
    shared_bytes: int


def iterations(tilings: Tilings, loops: Iterable[Axis]) -> int:
    return math.prod(axis.nominal if tilings.get(axis, UNTILED).rolled else trips(tilings, [axis]) for axis in loops)


class TileCosts:
    def __init__(self, stats: NestStats, reducers: Sequence[Node], multiprocessors: int, tuning: Tuning) -> None:
        self.stats, self.reducers, self.multiprocessors = stats, reducers, multiprocessors
        self.direct = CudaCosts(stats, multiprocessors, may_pack=False, tuning=tuning)
        self.splittable, self.touched = self.direct.splittable, self.direct.touched
        self.words = max(map(element_bytes, reducers)) // 4
        summed = {axis for node in reducers for axis in node.axes}
        self.invariants = {node for node in graph_nodes(reducers) if summed.isdisjoint(node.free)}  # kept in registers
        self.sources: dict[Node, tuple[TileSource, list[Node], tuple[Axis, ...]]] = {}

    def source_of(self, value: Node) -> tuple[TileSource, list[Node], tuple[Axis, ...]]:
        if value not in self.sources:
            parts = [node for node in graph_nodes([value]) if node.free == value.free or node.op == "load"]
            self.sources[value] = TileSource(value), parts, self.stats.loops_around(value.free)
        return self.sources[value]

    def demand(self, schedule: Schedule) -> Demand:
        stats, tilings, weights = self.stats, schedule.tilings, TILE_WEIGHTS
        spans = {axis: tiling.span for axis, tiling in tilings.items()}
        staged = {value.free for value in schedule.staged}
        issued = sum(
            self.words * weights.arithmetic * cost * iterations(tilings, loops) * copies(tilings, axes)
            for axes, loops, cost in stats.operations
            if not any(free.issuperset(axes) for free in staged)
        )
        pipeline, written, fetched, shared_bytes, held, done = 0.0, 0.0, 0.0, 0, 0.0, set()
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
            work = sum(operation_cost(node, GPU_OPERATION_COSTS) for node in parts if node.free == value.free)
            issued += reads * weights.read + count * (requests * weights.fetch + share * (weights.put + work))
            pipeline += reads * (weights.wide_read if width * self.words > 2 else 1)
            pipeline += count * (requests * lines * weights.line + share)
            size = math.prod(tiling.span for tiling in tiled) * element_bytes(value)
            fetched += count * size * (1 + 16 / run)
            shared_bytes += size
            held += weights.held * requests + 1.5 * copies(tilings, value.free - set(self.reducers[0].axes))
            stages[frozenset(loops)] = count
        for access in (access for access in stats.accesses if access.node not in done):
            traffic = self.direct.traffic(access, schedule)
            repeats = iterations(tilings, access.loops) / trips(tilings, access.loops)
            issued += repeats * traffic.requests * weights.fetch
            written += repeats * max(traffic.first_level * weights.unstaged, traffic.second_level)
            held += self.words * copies(tilings, access.strides) * (access.node in self.invariants)
        issued += sum(stages.values()) * weights.stage
        return Demand(issued, pipeline, written, sum(stages.values()), fetched, held, shared_bytes)

    def registers(self, tilings: Tilings, demand: Demand, chunks: int) -> tuple[float, float]:
        """The registers that the innermost loops need; and the same with the seldom touched outer level of each long
        sum.
        """
        inner, outer = 0, 0
        for node in (node for node in self.stats.binders if node.is_reducer):
            terms = iterations(tilings, node.axes) * copies(tilings, node.axes)
            terms //= chunks if node in self.splittable else 1
            inner += copies(tilings, node.free) * (1 + node.is_arg_reducer)
            outer += copies(tilings, node.free) * (node.op == "sum" and terms > longest_chain(node.dtype))
        needed = TILE_WEIGHTS.spare_registers + demand.registers + self.words * inner
        return needed, needed + self.words * outer

    def running(self, schedule: Schedule, demand: Demand, chunks: int) -> float:
        weights, tiles = TILE_WEIGHTS, trips(schedule.tilings, self.stats.nest.outer)
        warps, blocks = ceil_div(schedule.threads, WARP), tiles * chunks
        needed, wanted = self.registers(schedule.tilings, demand, chunks)
        registers = min(wanted, register_limit(needed, warps))
        resident = min(
            PROCESSOR_REGISTERS // (WARP * warps * registers),
            PROCESSOR_SHARED_BYTES // demand.shared_bytes,
            PROCESSOR_THREADS // (WARP * warps),
        )
        issued = (demand.issued + blocks * weights.prologue) * (1 + weights.spill * max(needed / registers - 1, 0))
        limits = (
            ceil_div(warps * int(max(resident, 1)), WARP_OPERATIONS) * issued / max(resident, 1),  # the busiest quarter
            warps * demand.pipeline + chunks * demand.written,
            demand.fetched / weights.cache_bytes,
            self.touched / GPU_WEIGHTS.memory_bytes,
        )
        share = blocks / self.multiprocessors
        busy = (max(limits) + weights.overlap * (sum(limits) - max(limits))) / blocks
        life = (issued * weights.alone + (demand.stages + blocks) * weights.latency) / blocks
        waiting = life * max(share / max(resident, 1) + weights.last_wave, 1)
        return ((busy * (math.ceil(share) + weights.tail)) ** 3 + waiting**3) ** (1 / 3)

    def merging(self, chunks: int) -> float:
        partials = volume(self.stats.nest.outer) * len(self.splittable) * chunks * 8 * self.words
        return (self.direct.launch_cycles + partials / GPU_WEIGHTS.memory_bytes / self.multiprocessors) * (chunks > 1)

    def completed(self, schedule: Schedule) -> Schedule:
        """Fills in the schedule's chunks, its limit on registers and its time."""
        demand, tiles = self.demand(schedule), trips(schedule.tilings, self.stats.nest.outer)
        stages = trips(schedule.tilings, self.splittable[0].axes) if self.splittable else 1
        choices = [1 << shift for shift in range(1, 12) if stages >> shift >= 2]
        choices = [1, *(n for n in choices if 0.5 <= n * tiles / self.multiprocessors <= 24)]
        schedule.cycles, schedule.chunks = min(
            (self.running(schedule, demand, n) + self.merging(n), n) for n in choices
        )
        warps = ceil_div(schedule.threads, WARP)
        limit = register_limit(self.registers(schedule.tilings, demand, schedule.chunks)[0], warps)
        schedule.resident = PROCESSOR_REGISTERS // (WARP * warps * limit)
        schedule.reason = "tiles in shared memory cost least"
        return schedule


def register_limit(needed: float, warps: int) -> int:
    """Left alone, the assembler would keep the outer levels in registers too, and fewer blocks would be resident."""
    return 128 if needed <= 144 else 168 if needed <= 176 and warps <= 6 else 255
