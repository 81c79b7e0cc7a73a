"""Chooses which axes a nest's threads run along, each thread's tile and the chunks, by estimated cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .graph import Axis, buffer_of, volume
from .survey import SMALL_EXTENT, Survey, Tilings, Use, copies, distinct_copies, grown, trips
from .tallies import WARP
from .tiling import UNTILED, Schedule, Tiling, steps_over

BLOCK_THREADS = 256
CUDA_CODE_LIMIT = 2500
WIDEST_ACCESS = 16  # bytes
# For one multiprocessor and one cycle.
WARP_OPERATIONS, CACHE_BYTES, MEMORY_BYTES = 4, 24, 11
WARPS_TO_HIDE_LATENCY = 16
LAUNCH_CYCLES = 6000


class Arrangement(NamedTuple):
    """Threads run along `shared`, inner axes whose reducers they finish together, then along `outer`."""

    shared: Sequence[Sequence[Axis]]  # for each level of the group, an axis of every outermost loop
    outer: Sequence[Axis]
    first: int  # the most threads along the first of all


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class CudaScheduler:
    def __init__(self, survey: Survey, multiprocessors: int, may_pack: bool, eager: bool) -> None:
        """`eager` takes a launch to cost nothing."""
        self.launch_cycles = 0 if eager else LAUNCH_CYCLES
        self.survey, self.multiprocessors, self.may_pack = survey, multiprocessors, may_pack
        self.short = survey.unrolled(CUDA_CODE_LIMIT // 8)
        self.divisible = survey.divisible
        self.doubles = any(node.dtype == "float64" and node.free for node in survey.nodes)
        sizes = {
            buffer_of(use.node): min(buffer_of(use.node).nbytes, volume(use.strides) * use.itemsize)
            for use in survey.uses
        }
        self.memory_cycles = sum(sizes.values()) / MEMORY_BYTES

    def choose(self, tune: bool) -> Schedule:
        if not tune:
            self.short = {}
            schedule = self.schedule(Arrangement((), self.survey.nest.outer[::-1], BLOCK_THREADS), {}, exact=False)
            return schedule
        rough = [(self.best_tile(arrangement, quick=True)[0], arrangement) for arrangement in self.arrangements()]
        finalists = [arrangement for _, arrangement in sorted(rough, key=lambda pair: pair[0])[:4]]
        candidates = [(*self.best_tile(arrangement, quick=False), arrangement) for arrangement in finalists]
        _, sizes, arrangement = min(candidates, key=lambda candidate: candidate[0])
        schedule = self.schedule(arrangement, sizes)
        schedule.cycles, schedule.chunks = self.cycles(schedule)
        schedule.packed = [use.node for use in self.survey.uses if self.access_cycles(use, schedule)[2]]
        schedule.reason = f"threads along {'the inner loops' if arrangement.shared else 'the outputs'} cost least"
        return schedule

    def closeness(self, axis: Axis) -> float:
        """How much of the memory traffic lies side by side along an axis."""
        steps = [(use.strides.get(axis), volume(use.strides)) for use in self.survey.uses]
        return sum(size / math.sqrt(abs(step)) for step, size in steps if step)

    def arrangements(self) -> Iterator[Arrangement]:
        survey = self.survey
        outer = sorted(survey.nest.outer, key=lambda axis: -self.closeness(axis))
        for axis in outer[:4]:
            order = [axis, *(other for other in outer if other is not axis)]
            yield from (Arrangement((), order, first) for first in ((256, 32, 8) if outer[1:] else (256, 32)))
        if not outer:
            yield Arrangement((), (), 1)
        if any(effect.volatile for effect in survey.nest.effects):
            return
        rows = []
        for axes in dict.fromkeys(node.detail.axes for node in survey.top):
            usable = [a for a in axes if a not in self.short and survey.may_reorder(a) and survey.is_outermost(a)]
            rows += [sorted(usable, key=lambda axis: -self.closeness(axis))] * bool(usable)
        firsts = list(dict.fromkeys(row[0] for row in rows))
        if firsts and all(len(varying.intersection(firsts)) <= 1 for varying in survey.varying):
            yield from (Arrangement([firsts], outer, first) for first in (4, 16, 32, 64, 256))
        if len(rows) == 1 and len(rows[0]) > 1:
            yield from (Arrangement([rows[0][:1], rows[0][1:2]], outer, first) for first in (8, 16, 32))

    def schedule(self, arrangement: Arrangement, sizes: dict[Axis, int], exact: bool = True) -> Schedule:
        tilings = self.short | {axis: Tiling(width=size) for axis, size in sizes.items()}
        spacings, threads, limit = {}, 1, arrangement.first
        for level in (*arrangement.shared, *([axis] for axis in arrangement.outer)):
            needed = max(steps_over(axis.typical, sizes.get(axis, 1)) for axis in level)
            fits = needed <= WARP and exact and not arrangement.shared
            count = min(needed if fits else next_power_of_two(needed), limit, BLOCK_THREADS // threads)
            if not exact:
                count = min(limit, BLOCK_THREADS // threads, WARP)
            if count > 1:
                for axis in level:
                    size = sizes.get(axis, 1)
                    width = self.widest(axis, size) if threads < WARP else size
                    tilings[axis], spacings[axis] = Tiling(size // width, count, width), threads
            threads, limit = threads * count, BLOCK_THREADS
        if arrangement.shared and threads < WARP:  # whole warps must take part in an exchange
            last = max(spacings, key=lambda axis: spacings[axis], default=arrangement.shared[0][0])
            for axis in [a for a in spacings if spacings[a] == spacings[last]] or arrangement.shared[0]:
                tiling = tilings.get(axis, UNTILED)
                tilings[axis] = tiling._replace(threads=tiling.threads * WARP // threads)
                spacings.setdefault(axis, 1)
            threads = WARP
        return Schedule(tilings, arrangement.outer[::-1], spacings, threads)

    def widest(self, axis: Axis, size: int) -> int:
        """How many of a thread's elements are neighbours: those of one access, so that the warp's are contiguous."""
        strides = [(use.strides.get(axis), use.itemsize) for use in self.survey.uses]
        itemsize = max((itemsize for stride, itemsize in strides if stride == 1), default=0)
        if any(use.node.op == "update" and use.strides.get(axis) == 1 for use in self.survey.uses):
            return 1
        if not itemsize:
            return size
        return math.gcd(size, min(WIDEST_ACCESS // itemsize, 4), axis.extent if axis.exact else 1)

    def best_tile(self, arrangement: Arrangement, quick: bool) -> tuple[float, dict[Axis, int]]:
        survey, options = self.survey, {}
        for axis in (*survey.nest.outer, *survey.inner):
            if axis in survey.nest.outer:
                sizes = ({4} if quick else {2, 4, 8}) | ({axis.extent} if axis.extent <= SMALL_EXTENT else set())
                options[axis] = sorted(size for size in sizes if size <= axis.extent)
            elif axis not in self.short and axis.exact and survey.may_reorder(axis) and axis.extent % 2 == 0:
                options[axis] = [4 if axis.extent % 4 == 0 else 2]
        return grown({}, options, lambda sizes: self.cycles(self.schedule(arrangement, sizes))[0])

    def cycles(self, schedule: Schedule) -> tuple[float, int]:
        """And the number of chunks that gives them."""
        survey, tilings = self.survey, schedule.tilings
        blocks, warps = trips(tilings, survey.nest.outer), steps_over(schedule.threads, WARP)
        operations = sum(
            cost * trips(tilings, loops) * copies(tilings, axes) for axes, loops, cost in survey.operations
        )
        operations = operations * (2 if self.doubles else 1) + blocks * (20 + 15 * len(survey.nest.outer))
        for node in survey.binders:
            runs = trips(tilings, survey.loops_around(node.free))
            operations += runs * trips(tilings, node.detail.axes)
            if node.is_reducer:
                group = math.prod(tilings.get(axis, UNTILED).threads for axis in node.detail.axes)
                operations += runs * copies(tilings, node.free) * (4 * math.log2(group) + 20 * (group > WARP))
        costs = [self.access_cycles(use, schedule) for use in survey.uses]
        issue = warps * operations / WARP_OPERATIONS
        first_level, second_level = (sum(cost[level] for cost in costs) for level in (0, 1))
        limits = (issue + first_level / 4, first_level, second_level, self.memory_cycles)
        registers = survey.accumulators(tilings) * (2 if self.doubles else 1)
        size = survey.code_size(tilings)
        busy = (max(limits) + 0.25 * sum(limits)) * (1 + size / 20_000 + 4 * max(size / CUDA_CODE_LIMIT - 1, 0))
        busy *= 1 + registers / 640 + max(registers / 64 - 1, 0)
        steps = trips(tilings, self.divisible[0].detail.axes) if self.divisible else 1
        choices = [1 << shift for shift in range(13) if not shift or steps >> shift >= 4]
        return min((self.elapsed(busy, blocks, warps, chunks), chunks) for chunks in choices)

    def elapsed(self, busy: float, blocks: int, warps: int, chunks: int) -> float:
        share = blocks * chunks / self.multiprocessors
        imbalance = (math.ceil(share) + 0.5 * (share > 1)) / share
        stalls = max(WARPS_TO_HIDE_LATENCY / (warps * max(share, 1)), 1)
        partials = volume(self.survey.nest.outer) * len(self.divisible) * chunks * 8 / CACHE_BYTES
        merging = self.launch_cycles + partials / self.multiprocessors if chunks > 1 else 0
        return busy / self.multiprocessors * imbalance * stalls + merging

    def access_cycles(self, use: Use, schedule: Schedule) -> tuple[float, float, bool]:
        """In the first-level cache, and behind it; and whether that is with packing."""
        tilings, warps = schedule.tilings, steps_over(schedule.threads, WARP)
        width = max((self.access_width(use, axis, tilings) for axis in use.strides), default=1)
        requests = trips(tilings, use.loops) * distinct_copies(tilings, use) * warps / width
        run, segments, members = width * use.itemsize, 1, 1
        spread = [(use.strides[axis], axis) for axis in schedule.spacings if use.strides.get(axis, 0) != 0]
        for stride, axis in sorted(spread, key=lambda pair: abs(pair[0] or 2**40)):
            count = min(tilings[axis].threads, steps_over(WARP, schedule.spacings[axis]))
            step = abs(stride or 2**40) * tilings[axis].width * use.itemsize
            run, segments = (run + step * (count - 1), segments) if step < 128 else (run, segments * count)
            members *= count
        lines = max(segments * math.ceil(run / 128), width / 2)
        first_level = requests * lines * (1 if use.is_load else 2)
        traffic = trips(tilings, use.loops) * self.block_elements(use, tilings) * use.itemsize
        second_level = traffic * max(32 / self.contiguous_bytes(use, tilings), 1) / CACHE_BYTES
        if use.node.op == "update":
            second_level += requests * members / 2
        elements = math.prod(trips(tilings, [axis]) * tilings.get(axis, UNTILED).span for axis in use.strides)
        if self.may_pack and use.is_load and not use.node.volatile and all(axis.exact for axis in use.strides):
            packing = 2.5 * elements * use.itemsize / MEMORY_BYTES + self.launch_cycles * self.multiprocessors
            packed = requests * max(members * width * use.itemsize / 128, 1), traffic / CACHE_BYTES + packing
            if (
                sum(packed) < 0.8 * (first_level + second_level)
                and elements * use.itemsize <= 2 * buffer_of(use.node).nbytes
            ):
                return *packed, True
        return first_level, second_level, False

    @staticmethod
    def access_width(use: Use, axis: Axis, tilings: Tilings) -> int:
        """The elements that one instruction can move along `axis`."""
        width = min(tilings.get(axis, UNTILED).width, WIDEST_ACCESS // use.itemsize)
        if use.strides[axis] != 1 or width not in (2, 4) or axis.extent % width or use.node.op == "update":
            return 1
        others = [stride for other, stride in use.strides.items() if other is not axis]
        return width if buffer_of(use.node).aligned and all((stride or 0) % width == 0 for stride in others) else 1

    @staticmethod
    def block_elements(use: Use, tilings: Tilings) -> int:
        reach: dict[object, int] = {}
        for axis, stride in use.strides.items():
            key = abs(stride) if stride else axis
            reach[key] = reach.get(key, 1) + (tilings.get(axis, UNTILED).span - 1) * (stride != 0)
        return math.prod(reach.values())

    def contiguous_bytes(self, use: Use, tilings: Tilings) -> float:
        """That a block uses side by side, sooner or later."""
        run = 1
        for stride, axis in sorted(((abs(s), axis) for axis, s in use.strides.items() if s), key=lambda pair: pair[0]):
            if stride <= max(run, 2):
                is_swept = use.is_load and axis not in self.survey.nest.outer
                run += stride * ((axis.typical if is_swept else tilings.get(axis, UNTILED).span) - 1)
        return run * use.itemsize
