"""Estimates a GPU schedule's time from instruction issue, cache and memory traffic, and latency."""

from __future__ import annotations

import math
from typing import NamedTuple

from .graph import Axis, Node, buffer_of, volume
from .survey import Survey, Tilings, Use, copies, distinct_copies, trips
from .tallies import WARP
from .tiling import UNTILED, Schedule, steps_over
from .widening import is_widenable

CUDA_CODE_LIMIT = 3000  # operations in one thread's tile
WIDEST_ACCESS = 16  # bytes
# For one multiprocessor and one cycle.
WARP_OPERATIONS, CACHE_BYTES, MEMORY_BYTES = 4, 24, 11
CACHE_LATENCY, MEMORY_LATENCY, LAUNCH_CYCLES = 150, 800, 6000
RESIDENT_WARPS, WARP_REGISTERS = 64, 2048


class Estimate(NamedTuple):
    cycles: float
    chunks: int
    packed: list[Node]


class Traffic(NamedTuple):
    requests: float
    first_level: float  # cycles
    second_level: float
    packing: float = 0.0  # cycles before the launch, if the load had better read a packed copy


class CudaCosts:
    def __init__(self, survey: Survey, multiprocessors: int, may_pack: bool, eager: bool) -> None:
        """`eager` takes a launch to cost nothing."""
        self.survey, self.multiprocessors, self.may_pack = survey, multiprocessors, may_pack
        self.launch_cycles = 0 if eager else LAUNCH_CYCLES
        self.divisible = survey.divisible
        self.divided = set(self.divisible[0].detail.axes) if self.divisible else set()
        self.words = 2 if any(node.dtype == "float64" and node.free for node in survey.nodes) else 1
        touched = {buffer_of(use.node): use.footprint for use in survey.uses}
        self.memory_cycles = sum(touched.values()) / MEMORY_BYTES
        self.streamed = {axis for use in survey.uses if use.is_load and use.is_streamed for axis in use.strides}

    def estimate(self, schedule: Schedule) -> Estimate:
        survey, tilings = self.survey, schedule.tilings
        blocks, warps = trips(tilings, survey.nest.outer), steps_over(schedule.threads, WARP)
        # Each is a pair: what chunks share out, and what each chunk does again.
        operations, waits = [0.0, blocks * (30.0 + 15 * len(survey.nest.outer))], [0.0, 2.0 * MEMORY_LATENCY]
        first_level, second_level, packing, packed, loaded = [0.0, 0.0], [0.0, 0.0], 0.0, [], 0.0
        for axes, loops, cost in survey.operations:
            operations[self.divided.isdisjoint(loops)] += (
                self.words * cost * trips(tilings, loops) * copies(tilings, axes)
            )
        for node in survey.binders:
            runs, steps = trips(tilings, survey.loops_around(node.free)), trips(tilings, node.detail.axes)
            group = math.prod(tilings.get(axis, UNTILED).threads for axis in node.detail.axes) if node.is_reducer else 1
            operations[1] += runs * copies(tilings, node.free) * (4 * math.log2(group) + 20 * (group > WARP))
        for axis, steps in self.innermost_loops(tilings).items():
            operations[self.divided.isdisjoint([axis, *survey.enclosing[axis]])] += steps
            latency = MEMORY_LATENCY if axis in self.streamed else CACHE_LATENCY
            waits[self.divided.isdisjoint([axis, *survey.enclosing[axis]])] += steps / blocks * latency / 4
        for use in survey.uses:
            traffic, again = self.traffic(use, schedule), self.divided.isdisjoint(use.loops)
            operations[again] += traffic.requests * (1 if len(use.node.args[1].free) == 0 else 2)
            first_level[again] += traffic.first_level
            second_level[again] += traffic.second_level
            packing, packed = packing + traffic.packing, packed + [use.node, *use.twins] * bool(traffic.packing)
            loaded += use.is_load * distinct_copies(tilings, use)
        registers = 24 + self.words * (1.5 * survey.accumulators(tilings) + min(1.5 * loaded, 64))
        resident = min(RESIDENT_WARPS, WARP_REGISTERS // min(registers, 255))
        size = survey.code_size(tilings)
        bloat = 1 + size / 30_000 + 4 * max(size / CUDA_CODE_LIMIT - 1, 0) + 2 * max(registers / 220 - 1, 0)

        def elapsed(chunks: int) -> float:
            work, first, second = (shared + chunks * again for shared, again in (operations, first_level, second_level))
            limits = (warps * work / WARP_OPERATIONS, first, second, self.memory_cycles)
            share = blocks * chunks / self.multiprocessors
            busy = (0.8 * max(limits) + 0.2 * sum(limits)) / self.multiprocessors * (math.ceil(share) + 0.25) / share
            life = waits[0] / chunks + waits[1] + 2 * work / (blocks * chunks)
            waiting = life * max(share * warps / resident, share / 32, 1)
            partials = volume(survey.nest.outer) * len(self.divisible) * chunks * 4 * self.words
            merging = (
                (2 + chunks / 1024) * self.launch_cycles + 2 * partials / MEMORY_BYTES / self.multiprocessors
                if chunks > 1
                else 0
            )
            return (busy**3 + waiting**3) ** (1 / 3) * bloat + merging + packing

        steps = trips(tilings, self.divided) if self.divisible else 1
        if survey.has_row_loops and blocks >= self.multiprocessors:
            steps = 1  # a second launch would read the rows again
        cycles, chunks = min(
            (elapsed(1 << shift), 1 << shift) for shift in range(14) if not shift or steps >> shift >= 2
        )
        return Estimate(cycles, chunks, packed)

    def innermost_loops(self, tilings: Tilings) -> dict[Axis, int]:
        """With their iterations in all blocks."""
        loops = {}
        for node in self.survey.binders:
            if own := [axis for axis in node.detail.axes if trips(tilings, [axis]) > 1]:
                loops[own[-1]] = trips(tilings, [*self.survey.loops_around(node.free), *own])
        return loops

    def traffic(self, use: Use, schedule: Schedule) -> Traffic:
        tilings, warps = schedule.tilings, steps_over(schedule.threads, WARP)
        width = access_width(use, tilings)
        runs = trips(tilings, use.loops)
        requests = runs * distinct_copies(tilings, use) / width
        run, segments, members = width * use.itemsize, 1, 1
        spread = [(use.strides[axis], axis) for axis in schedule.spacings if use.strides.get(axis, 0) != 0]
        for stride, axis in sorted(spread, key=lambda pair: abs(pair[0] or 2**40)):
            count = min(tilings[axis].threads, steps_over(WARP, schedule.spacings[axis]))
            step = abs(stride or 2**40) * tilings[axis].width * use.itemsize
            run, segments = (run + step * (count - 1), segments) if step < 128 else (run, segments * count)
            members *= count
        lines = max(segments * math.ceil(run / 128), width / 2)
        first_level = requests * warps * lines
        needed = runs * block_elements(use, tilings) * use.itemsize / CACHE_BYTES
        second_level = needed * max(64 / self.contiguous_bytes(use, tilings), 1)
        if not use.is_load:  # writes go through, sector by sector
            sectors = segments * math.ceil(run / 32) * (4 if use.node.op == "update" else 1)
            return Traffic(requests, first_level, max(second_level, requests * warps * sectors * 32 / CACHE_BYTES))
        if self.may_pack and use.is_packable(tilings):
            packing = 3 * use.packed_bytes(tilings) / MEMORY_BYTES / self.multiprocessors + 2 * self.launch_cycles
            ideal = requests * warps * max(members * width * use.itemsize / 128, width / 2, 1)
            if (first_level - ideal + second_level - needed) / self.multiprocessors > 2 * packing + 1 and lines >= 4:
                return Traffic(requests, ideal, needed, packing)
        return Traffic(requests, first_level, second_level)

    def contiguous_bytes(self, use: Use, tilings: Tilings) -> float:
        """That a block uses side by side, sooner or later."""
        run = 1
        for stride, axis in sorted(((abs(s), axis) for axis, s in use.strides.items() if s), key=lambda pair: pair[0]):
            if stride <= max(run, 2):
                is_swept = use.is_load and axis not in self.survey.nest.outer
                run += stride * ((axis.typical if is_swept else tilings.get(axis, UNTILED).span) - 1)
        return run * use.itemsize


def access_width(use: Use, tilings: Tilings) -> int:
    """The elements that one instruction can move."""
    run, others = 1, []
    for stride, axis in sorted(((stride or 0, axis) for axis, stride in use.strides.items()), key=lambda pair: pair[0]):
        tiling = tilings.get(axis, UNTILED)
        if stride == run and tiling.width > 1 and (use.is_load or run == 1):
            run *= tiling.width
            others += [stride * axis.extent] * (tiling.width < axis.extent)
        else:
            others.append(stride)
    if not buffer_of(use.node).aligned or not (use.is_load or is_widenable(use.node)):
        return 1
    return math.gcd(run, min(WIDEST_ACCESS // use.itemsize, 4), *others)


def block_elements(use: Use, tilings: Tilings) -> int:
    reach: dict[object, int] = {}
    for axis, stride in use.strides.items():
        key = abs(stride) if stride else axis
        reach[key] = reach.get(key, 1) + (min(tilings.get(axis, UNTILED).span, axis.typical) - 1) * (stride != 0)
    return math.prod(reach.values())
