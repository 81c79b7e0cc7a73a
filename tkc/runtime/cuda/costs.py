"""Estimates a GPU schedule's time from instruction issue, cache and memory traffic, and latency."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..graph.affine import affine
from ..graph.nodes import Axis, Node, graph_nodes, volume
from ..loops.instructions import WARP
from ..schedule.halos import stencils_of
from ..schedule.nest_stats import OPERATION_COSTS, AccessStats, NestStats, copies, distinct_copies, trips
from ..schedule.schedule import UNTILED, Schedule, Tilings, ceil_div
from ..tuning import Tuning
from .vector_access import is_widenable, most_neighbours

CODE_LIMIT = 2400  # operations in one thread's tile, which also bounds the time to compile it
SHARED_CACHE_BYTES = 24 * 2**20  # that stay in the second-level cache
SECTOR_BYTES = 32  # the least that memory moves
LINE_BYTES = 128
RESIDENT_WARPS, WARP_REGISTERS, WARP_OPERATIONS = 64, 2048, 4  # of one multiprocessor


class GpuWeights(NamedTuple):
    """`python -m benchmarks.fit` fits them. Rates are for one multiprocessor and one cycle."""

    cache_bytes: float = 44.0
    memory_bytes: float = 15.0
    cache_latency: float = 250.0
    memory_latency: float = 700.0
    request: float = 1.5  # operations
    line: float = 2.4  # cycles for each cache line of a request
    written_sector: float = 0.6
    short_run: float = 0.1  # the loss where a warp streams 32 bytes of a row at a time
    split_sector: float = 0.3  # the loss where a block writes only a line of rows that start inside a sector
    overlap: float = 0.1  # the share of the lesser limits that still shows
    prologue: float = 30.0  # operations
    exchange: float = 6.0
    registers_a_load: float = 1.3
    code: float = 0.07  # for 1000 operations
    reread: float = 0.25  # for each doubling of the part of a row that one thread goes through twice
    idle_tile: float = 0.08  # for each doubling of a tile along which no load is shared
    narrow: float = 0.1  # the loss where a large array moves 4 bytes to a thread, not 16
    ragged: float = 0.5  # for each doubling of the uneven rows that a thread works on together
    partial: float = 4.0  # times the memory traffic of the chunks' results
    tail: float = 1.5  # blocks


GPU_WEIGHTS = GpuWeights()


class Estimate(NamedTuple):
    cycles: float
    chunks: int
    packed: list[Node]


class Traffic(NamedTuple):
    requests: float
    run: int  # the bytes that a warp takes side by side
    first_level: float  # cycles
    second_level: float
    packing: float = 0.0  # cycles before the launch, if the load had better read a packed copy


GPU_OPERATION_COSTS = OPERATION_COSTS | {
    "exp": 4.0,
    "exp2": 3.0,
    "log": 8.0,
    "sin": 8.0,
    "cos": 8.0,
    "min": 1.0,
    "max": 1.0,
}


class CudaCosts:
    def __init__(self, stats: NestStats, multiprocessors: int, may_pack: bool, tuning: Tuning) -> None:
        self.stats, self.multiprocessors, self.may_pack = stats, multiprocessors, may_pack
        self.launch_cycles = tuning.launch_cycles
        self.splittable = stats.splittable
        self.divided = set(self.splittable[0].axes) if self.splittable else set()
        self.words = 2 if any(node.dtype == "float64" and node.free for node in stats.nodes) else 1
        self.touched = sum({access.node.buffer: access.footprint for access in stats.accesses}.values())
        self.streamed = {
            axis for access in stats.accesses if access.is_load and access.is_streamed for axis in access.strides
        }
        looped = [access for access in stats.accesses if access.is_load and len(access.loops) > len(stats.nest.outer)]
        self.unshared = [
            axis for axis in stats.nest.outer if looped and all(axis in access.strides for access in looped)
        ]
        self.unshared = [
            axis
            for axis in self.unshared
            if not any(access.strides[axis] == 1 and access.is_streamed for access in looped)
        ]
        self.scattered = [access for access in stats.accesses if None in access.strides.values()]
        self.is_scatter = any(access.node.op == "update" for access in self.scattered)
        self.splitting = [access for access in stats.accesses if splits_sectors(access)]
        # A small table beside the rows, such as a weight for each, stays in the cache however they are sliced.
        largest = max((access.footprint for access in self.scattered), default=0)
        large = [access for access in self.scattered if 8 * access.footprint >= largest]
        rows = [axis for axis in stats.nest.outer if all(access.strides.get(axis) in (1, 2) for access in large)]
        tables = [axis for axis in stats.nest.outer if all(picks_table(axis, access) for access in large)]
        is_cached = sum(access.footprint for access in self.scattered) <= SHARED_CACHE_BYTES
        self.sliced = [] if is_cached else [*tables, *rows][:1]
        passes = [node for node in stats.top if self.streamed.intersection(node.axes)]
        rereads = any(first in passes for node in passes for first in graph_nodes(node.args))
        self.reread = [node.axes for node in passes if rereads]
        self.stencils = stencils_of(stats.accesses)

    def estimate(self, schedule: Schedule, choices: Sequence[int] = ()) -> Estimate:
        """Estimates the schedule with its best number of chunks, taken from `choices` if they are given."""
        stats, tilings, weights = self.stats, schedule.tilings, GPU_WEIGHTS
        blocks, warps = trips(tilings, stats.nest.outer), ceil_div(schedule.threads, WARP)
        operations, waits = self.operations(tilings), self.waits(tilings)
        missed = self.misses(tilings)  # these pass through the second level once more
        first_level, second_level = [0.0, 0.0], [missed / weights.cache_bytes, 0.0]
        memory = (self.touched + missed) / weights.memory_bytes
        packing, fetched, loops = 0.0, [0, 0], self.innermost_loops(tilings)
        packed: list[Node] = []
        for access in stats.accesses:
            traffic, again = self.traffic(access, schedule), self.divided.isdisjoint(access.loops)
            operations[again] += traffic.requests * weights.request * request_weight(access)
            first_level[again] += traffic.first_level
            second_level[again] += traffic.second_level
            memory += (
                access.is_streamed * access.footprint / weights.memory_bytes * weights.short_run * 32 / traffic.run
            )
            memory += (
                access.footprint
                / weights.memory_bytes
                * weights.narrow
                * (4 / (access_width(access, tilings) * access.itemsize))
            )
            if access in self.splitting and self.contiguous_bytes(access, tilings) <= LINE_BYTES:
                memory += access.footprint / weights.memory_bytes * weights.split_sector
            if traffic.packing:
                packing += traffic.packing
                packed += [access.node, *access.twins]
            is_held = (
                loops and access.is_load and loops.keys().isdisjoint(access.loops)
            )  # in registers, throughout a loop
            fetched[bool(is_held)] += access.is_load * distinct_copies(tilings, access)
        live = 1.5 * stats.accumulators(tilings) + min(weights.registers_a_load * fetched[0], 96) + fetched[1]
        registers = 24 + self.words * live
        resident = min(RESIDENT_WARPS, WARP_REGISTERS // min(registers, 255))
        penalty = self.penalty(tilings) * (1 + 2 * max(registers / min(200, WARP_REGISTERS / warps) - 1, 0))

        def elapsed(chunks: int) -> float:
            work, first, second = (shared + chunks * again for shared, again in (operations, first_level, second_level))
            limits = (warps * work / WARP_OPERATIONS, first, second, memory)
            share = blocks * chunks / self.multiprocessors
            busy = (max(limits) + weights.overlap * (sum(limits) - max(limits))) / self.multiprocessors
            life = (waits[0] + 2 * work) / (blocks * chunks) + waits[1] / blocks
            waiting = life * max(share * warps / resident, share / 32, 1)
            running = ((busy * (math.ceil(share) + weights.tail) / share) ** 3 + waiting**3) ** (1 / 3)
            partials = volume(stats.nest.outer) * len(self.splittable) * chunks * 8 * self.words * weights.partial
            merging = (2 + chunks / 4096) * self.launch_cycles + partials / weights.memory_bytes / self.multiprocessors
            return running * penalty + merging * (chunks > 1) + packing

        iterations = trips(tilings, self.divided) if self.splittable else 1
        if self.reread and blocks >= self.multiprocessors:
            iterations = 1  # a second launch would fetch the rows again
        choices = choices or [1 << shift for shift in range(14) if not shift or iterations >> shift >= 2]
        return Estimate(*min((elapsed(chunks), chunks) for chunks in choices), packed)

    def urgency(self, axis: Axis) -> float:
        """Blocks along the most urgent axis run together: they share the arrays that are too large for the cache."""
        large = (access for access in self.stats.accesses if access.footprint > SHARED_CACHE_BYTES)
        return -1 if axis in self.sliced else sum(access.footprint for access in large if axis not in access.strides)

    def misses(self, tilings: Tilings) -> float:
        """The bytes fetched again for rows met at random. Slices of the rows, taken in turn, may stay in the cache."""
        if not self.scattered:
            return 0.0
        slices = trips(tilings, self.sliced)
        working = sum(access.footprint for access in self.scattered) / slices
        met = sum(bytes_met_again(access) for access in self.scattered)
        idle = (one for one in self.stats.accesses if all(one.strides.get(axis, 0) == 0 for axis in self.sliced))
        whole = sum(access.footprint for access in idle)
        return met * max(1 - SHARED_CACHE_BYTES / max(working, 1), 0) + whole * (slices - 1)

    def operations(self, tilings: Tilings) -> list[float]:
        """The operations of one thread in every block: those that chunks share out, and those that each does again."""
        stats = self.stats
        counts = [0.0, trips(tilings, stats.nest.outer) * GPU_WEIGHTS.prologue * (1 + len(stats.nest.outer) / 2)]
        for axes, loops, cost in stats.operations:
            counts[self.divided.isdisjoint(loops)] += self.words * cost * trips(tilings, loops) * copies(tilings, axes)
        for node in (node for node in stats.binders if node.is_reducer):
            group = math.prod(tilings.get(axis, UNTILED).threads for axis in node.axes)
            runs = trips(tilings, stats.loops_around(node.free)) * copies(tilings, node.free)
            counts[1] += runs * GPU_WEIGHTS.exchange * (math.log2(group) + 5 * (group > WARP))
        return counts

    def waits(self, tilings: Tilings) -> list[float]:
        """The cycles that one thread in every block waits for its loads, split likewise."""
        cycles = [0.0, 2 * GPU_WEIGHTS.memory_latency * trips(tilings, self.stats.nest.outer)]
        for axis, iterations in self.innermost_loops(tilings).items():
            latency = GPU_WEIGHTS.memory_latency if axis in self.streamed else GPU_WEIGHTS.cache_latency
            cycles[self.divided.isdisjoint([axis, *self.stats.enclosing[axis]])] += iterations * latency / 4
        return cycles

    def penalty(self, tilings: Tilings) -> float:
        stats, weights = self.stats, GPU_WEIGHTS
        size = stats.code_size(tilings)
        total = 1 + weights.code * size / 1000 + 4 * max(size / CODE_LIMIT - 1, 0)
        total += weights.idle_tile * math.log2(copies(tilings, self.unshared))
        total += weights.reread * max((math.log2(trips(tilings, axes)) for axes in self.reread), default=0)
        for axis in (axis for node in stats.column_sums[:1] for axis in node.axes):
            total *= ceil_div(axis.extent, tilings.get(axis, UNTILED).span) ** 2  # its sums must be in registers
        for node in stats.binders:
            if any(axis.is_ragged for axis in node.axes):
                total += weights.ragged * math.log2(copies(tilings, node.counts[-1].free))
        return total

    def innermost_loops(self, tilings: Tilings) -> dict[Axis, int]:
        """The innermost loops, each with its iterations in all blocks."""
        loops = {}
        for node in self.stats.binders:
            if own := [axis for axis in node.axes if trips(tilings, [axis]) > 1]:
                loops[own[-1]] = trips(tilings, [*self.stats.loops_around(node.free), *own])
        return loops

    def traffic(self, access: AccessStats, schedule: Schedule) -> Traffic:
        tilings, warps = schedule.tilings, ceil_div(schedule.threads, WARP)
        width = access_width(access, tilings)
        runs = trips(tilings, access.loops)
        requests = runs * distinct_copies(tilings, access) / width
        run, segments, members = width * access.itemsize, 1, 1
        spread = [(access.strides[axis], axis) for axis in schedule.spacings if access.strides.get(axis, 0) != 0]
        for stride, axis in sorted(spread, key=lambda pair: abs(pair[0] or 2**40)):
            count = min(tilings[axis].threads, ceil_div(WARP, schedule.spacings[axis]))
            pitch = abs(stride or 2**40) * tilings[axis].width * access.itemsize
            run, segments = (run + pitch * (count - 1), segments) if pitch < LINE_BYTES else (run, segments * count)
            members *= count
        lines = max(segments * math.ceil(run / LINE_BYTES), min(width, 4) / 2)
        first_level = requests * warps * lines * GPU_WEIGHTS.line
        needed = runs * block_elements(access, tilings) * access.itemsize / GPU_WEIGHTS.cache_bytes
        if stencil := self.stencils.get(access.node):
            needed *= stencil.share(tilings)
        second_level = needed * self.overhead(access, tilings)
        if not access.is_load:  # writes go through, sector by sector
            sectors = segments * math.ceil(run / SECTOR_BYTES) * (4 if access.node.op == "update" else 1)
            return Traffic(
                requests,
                run,
                first_level,
                max(
                    second_level,
                    requests * warps * sectors * SECTOR_BYTES * GPU_WEIGHTS.written_sector / GPU_WEIGHTS.cache_bytes,
                ),
            )
        is_reused = (
            access.footprint <= SHARED_CACHE_BYTES or volume(access.loops) * access.itemsize >= 128 * access.footprint
        )
        if self.may_pack and is_reused and access.is_packable(tilings):
            packing = (
                3 * access.packed_bytes(tilings) / GPU_WEIGHTS.memory_bytes / self.multiprocessors
                + 2 * self.launch_cycles
            )
            ideal = (
                requests
                * warps
                * GPU_WEIGHTS.line
                * max(members * width * access.itemsize / LINE_BYTES, min(width, 4) / 2, 1)
            )
            if (first_level - ideal + second_level - needed) / self.multiprocessors > 4 * packing + 1 and lines >= 4:
                return Traffic(requests, run, ideal, needed, packing)
        return Traffic(requests, run, first_level, second_level)

    def overhead(self, access: AccessStats, tilings: Tilings) -> float:
        """The factor by which short runs cost more. A scatter may cut its rows into lines at no loss, but no finer."""
        run = self.contiguous_bytes(access, tilings)
        if access not in self.scattered:
            return max(2 * SECTOR_BYTES / run, 1)
        lines = 1 if self.is_scatter and run >= min(row_bytes(access), LINE_BYTES) else 2
        return max(lines * LINE_BYTES / run, 1)

    def contiguous_bytes(self, access: AccessStats, tilings: Tilings) -> float:
        """The bytes that a block uses side by side, sooner or later."""
        run = 1
        for stride, axis in sorted(
            ((abs(s), axis) for axis, s in access.strides.items() if s), key=lambda pair: pair[0]
        ):
            if stride <= max(run, 2):
                is_swept = access.is_load and axis not in self.stats.nest.outer
                run += stride * ((axis.nominal if is_swept else tilings.get(axis, UNTILED).span) - 1)
        return run * access.itemsize


def picks_table(axis: Axis, access: AccessStats) -> bool:
    """Whether each point of the axis has its own part of the array, wherever in that the data leads."""
    terms = graph_nodes([access.node.offset], lambda node: node.op == "add")
    pitch = max((affine(term).strides[axis] or 0 for term in terms if term.free == {axis}), default=0)
    return 2 * pitch * axis.extent > access.node.buffer.last


def splits_sectors(access: AccessStats) -> bool:
    """Whether a store beyond the cache has rows that start inside a sector, which two blocks then write in parts."""
    pitches = (stride * access.itemsize for stride in access.strides.values() if stride)
    is_large = access.node.op == "store" and access.footprint > SHARED_CACHE_BYTES
    return is_large and any(pitch > LINE_BYTES and pitch % SECTOR_BYTES for pitch in pitches)


def bytes_met_again(access: AccessStats) -> float:
    """By an access at random places, beyond each element's first time. An update also writes them back."""
    met, size = volume(access.node.offset.free) * access.itemsize, max(access.node.buffer.nbytes, 1)
    again = met * (1 if access.is_load else 2) + size * math.expm1(-met / size)
    return again * max(SECTOR_BYTES / row_bytes(access), 1)


def row_bytes(access: AccessStats) -> int:
    return access.itemsize * volume(axis for axis, stride in access.strides.items() if stride == 1)


def access_width(access: AccessStats, tilings: Tilings) -> int:
    """The elements that one instruction can move."""
    run, others = 1, []
    for stride, axis in sorted(
        ((stride or 0, axis) for axis, stride in access.strides.items()), key=lambda pair: pair[0]
    ):
        tiling = tilings.get(axis, UNTILED)
        if stride == run and tiling.width > 1 and (access.is_load or run == 1):
            run *= tiling.width
            if tiling.width < axis.extent:
                others.append(stride * axis.extent)
        else:
            others.append(stride)
    if not access.node.buffer.aligned or not (access.is_load or is_widenable(access.node)):
        return 1
    return math.gcd(run, most_neighbours(access.itemsize), *others)


def block_elements(access: AccessStats, tilings: Tilings) -> int:
    reach: dict[object, int] = {}
    for axis, stride in access.strides.items():
        key = abs(stride) if stride else axis
        reach[key] = reach.get(key, 1) + (min(tilings.get(axis, UNTILED).span, axis.nominal) - 1) * (stride != 0)
    return math.prod(reach.values())


def request_weight(access: AccessStats) -> int:
    """A load costs twice as much if its mask varies, and a write if its offset does."""
    varying = access.node.mask if access.is_load else access.node.offset
    return 2 if varying.free else 1
