"""Chooses which axes a nest's threads run along, each thread's tile and the chunks, by estimated cycles.

It rewrites nothing itself: `schedule/tiling.py` and `apply.py` carry a schedule out, and say what it must respect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from ..graph.nodes import SMALL_EXTENT, Axis, volume
from ..loops.instructions import WARP
from ..schedule.nest_stats import NestStats
from ..schedule.schedule import UNTILED, Schedule, Tiling, ceil_div
from ..schedule.search import Candidate, first_tiles, hill_climb, neighbouring_tiles, tuned_schedule
from ..schedule.steps import StepList
from ..tuning import Tuning
from .costs import CudaCosts
from .matmul_schedule import staged_products
from .transpose_schedule import staged_transpose
from .vector_access import is_widenable, most_neighbours

BLOCK_THREADS = 256
RAGGED_BLOCK_THREADS = 64  # a block lives as long as its longest row
UNROLL_LIMIT = 400  # operations, before any tile
UNROLL_GROWTH = 1.6  # that larger code may have instead
FINALISTS = 4
LEAST_SHARED_ROW = 8  # elements
NEAR_THE_PEAK = 1.6 / 128  # cycles for an operation, within which a staged tile needs no rival
DIRECT_OPTIMISM = 1.25  # of the estimate for a product without staging


class Arrangement(NamedTuple):
    """Threads run along `shared`, inner axes whose reducers they finish together, then along `outer`."""

    shared: Sequence[Sequence[Axis]]  # for each level of the group, an axis of every outermost loop
    outer: Sequence[Axis]
    first: int  # the most threads along the first of all


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def plain_cuda_schedule(stats: NestStats) -> Schedule:
    """A thread for each output, the same for every small shape."""
    tilings, spacings, threads = {}, {}, 1
    for axis, count in zip(stats.nest.outer[::-1], (WARP, BLOCK_THREADS // WARP), strict=False):
        tilings[axis], spacings[axis], threads = Tiling(threads=count), threads, threads * count
    return Schedule(tilings, stats.nest.outer, spacings, threads)


def best_cuda_schedule(steps: StepList, stats: NestStats) -> Schedule:
    multiprocessors, may_copy = steps.target.processors, steps.may_pack and not steps.gate
    may_stage, may_pack = may_copy and steps.allows("stage_tiles"), may_copy and steps.allows("pack_operands")
    if may_stage and (transpose := staged_transpose(steps, stats)):
        return transpose
    is_product = not stats.column_sums and any(node.is_reducer and len(node.free) > 1 for node in stats.binders)
    staged = staged_products(stats, multiprocessors, steps.tuning) if may_stage and is_product else []

    @cache
    def direct() -> CudaScheduler:
        return CudaScheduler(stats, CudaCosts(stats, multiprocessors, may_pack, steps.tuning), steps.tuning)

    if staged:
        cycles = staged[0].cycles
        is_near_peak = cycles < NEAR_THE_PEAK * least_operations(stats) / multiprocessors
        if steps.decide(
            "stage_tiles", stats.nest, is_near_peak or cycles < DIRECT_OPTIMISM * direct().best.schedule.cycles
        ):
            return tuned_schedule(steps, stats, Candidate(staged[0]), lambda: map(Candidate, staged))
    return tuned_schedule(steps, stats, direct().best, direct().rivals)


def least_operations(stats: NestStats) -> float:
    """The nest's work if each operation ran once for every point of its own axes."""
    return sum(cost * math.prod(axis.nominal for axis in axes) for axes, _, cost in stats.operations)


def picked_rows(stats: NestStats, costs: CudaCosts) -> set[Axis]:
    """Short inner axes along the rows that data picks. Threads that share such a row fetch it in one request."""
    units = {axis for access in costs.scattered for axis, stride in access.strides.items() if stride == 1}
    short = (axis for axis in stats.inner if axis in units and LEAST_SHARED_ROW <= axis.extent <= SMALL_EXTENT)
    return {axis for axis in short if stats.may_reorder(axis) and stats.is_outermost(axis)}


class CudaScheduler:
    def __init__(self, stats: NestStats, costs: CudaCosts, tuning: Tuning) -> None:
        self.stats, self.costs = stats, costs
        rows, limit = picked_rows(stats, costs), max(UNROLL_LIMIT, int(UNROLL_GROWTH * stats.code_size({})))
        self.short = {axis: tiling for axis, tiling in stats.unrolled(limit).items() if axis not in rows}
        self.options: dict[Axis, list[int]] = {}
        for axis in (*stats.nest.outer, *stats.inner):
            if axis in stats.nest.outer:
                sizes = {*tuning.thread_tiles} | ({axis.extent} if axis.extent <= SMALL_EXTENT else set())
                if axis.extent % 4 == 0 and any(
                    not u.is_load and u.strides.get(axis) == 1 and u.itemsize == 4 for u in stats.accesses
                ):
                    sizes.discard(2)  # half a store's width
                self.options[axis] = sorted(size for size in sizes if size <= axis.extent)
            elif axis not in self.short and axis.exact and stats.may_unroll(axis):
                is_halves = any(u.strides.get(axis) == 1 and u.itemsize == 2 and u.is_streamed for u in stats.accesses)
                sizes = {*tuning.thread_tiles, *(tuning.long_half_tiles if is_halves else ())}
                is_inner = axis in rows or len(stats.enclosing[axis]) > 1
                sizes |= {axis.extent} if axis.extent <= SMALL_EXTENT and is_inner else set()
                self.options[axis] = [
                    size for size in sorted(sizes) if axis.extent % size == 0 or axis.extent > 16 * size
                ]

    @cached_property
    def best(self) -> Candidate:
        tiles = first_tiles(self.options)
        # Short parallel axes may be best whole where the inner ones are not.
        wholes = ({axis: size for axis, size in tile.items() if axis in self.stats.nest.outer} for tile in tiles[1:2])
        tiles += [tile for tile in wholes if tile not in tiles]
        starts = [(arrangement, sizes) for arrangement in self.arrangements() for sizes in tiles]
        finalists = sorted(starts, key=lambda start: self.cycles(*start))[:FINALISTS]
        tuned = [
            (*hill_climb(sizes, self.options, partial(self.cycles, layout)), layout) for layout, sizes in finalists
        ]
        _, sizes, arrangement = min(tuned, key=lambda candidate: candidate[0])
        return self.candidate(arrangement, sizes)

    def rivals(self) -> Iterator[Candidate]:
        """The best tile of each arrangement."""
        for arrangement in self.arrangements():
            cost = partial(self.cycles, arrangement)
            yield self.candidate(
                arrangement, hill_climb(min(first_tiles(self.options), key=cost), self.options, cost)[1]
            )

    def candidate(self, arrangement: Arrangement, sizes: dict[Axis, int]) -> Candidate:
        def neighbours() -> Iterator[Candidate]:
            return (self.candidate(arrangement, tile) for tile in neighbouring_tiles(sizes, self.options))

        return Candidate(self.completed(arrangement, sizes), neighbours)

    def cycles(self, arrangement: Arrangement, sizes: dict[Axis, int]) -> float:
        return self.costs.estimate(self.schedule(arrangement, sizes)).cycles

    def completed(self, arrangement: Arrangement, sizes: dict[Axis, int]) -> Schedule:
        schedule = self.schedule(arrangement, sizes)
        schedule.cycles, schedule.chunks, schedule.packed = self.costs.estimate(schedule)
        schedule.reason = f"threads along {'the inner loops' if arrangement.shared else 'the outputs'} cost least"
        return schedule

    def closeness(self, axis: Axis) -> float:
        """How much of the memory traffic lies side by side along an axis."""
        strides = [(access.strides.get(axis), volume(access.strides)) for access in self.stats.accesses]
        return sum(size / math.sqrt(abs(stride)) for stride, size in strides if stride)

    def arrangements(self) -> Iterator[Arrangement]:
        stats = self.stats
        outer = sorted(stats.nest.outer, key=lambda axis: -self.closeness(axis))
        for axis in outer[:4]:
            others = [other for other in outer if other is not axis]
            yield from (
                Arrangement((), [axis, *others], first)
                for first in ((256, 32, 16, 8, 4, 2)[: 6 if self.costs.sliced else 4] if others else (256,))
            )
            if len(others) > 1:
                yield Arrangement((), [axis, others[1], others[0], *others[2:]], 8)
        if not outer:
            yield Arrangement((), (), 1)
        if any(effect.volatile for effect in stats.nest.effects):
            return
        rows = []
        for axes in dict.fromkeys(node.axes for node in stats.top):
            usable = [a for a in axes if a not in self.short and stats.may_reorder(a) and stats.is_outermost(a)]
            if usable:
                rows.append(sorted(usable, key=lambda axis: -self.closeness(axis)))
        firsts = list(dict.fromkeys(row[0] for row in rows))
        if firsts and all(len(varying.intersection(firsts)) <= 1 for varying in stats.varying):
            yield from (Arrangement([firsts], outer, first) for first in (4, 16, 32, 64, 128, 256, 1024))
        if len(rows) == 1 and len(rows[0]) > 1:
            yield from (Arrangement([[axis] for axis in rows[0][:3]], outer, first) for first in (8, 16, 32))

    def schedule(self, arrangement: Arrangement, sizes: dict[Axis, int]) -> Schedule:
        levels = [*arrangement.shared, *([axis] for axis in arrangement.outer)]
        needs = [max(ceil_div(axis.nominal, sizes.get(axis, 1)) for axis in level) for level in levels]
        counts: list[int] = []
        # Few long threads are spread over all the multiprocessors.
        most = RAGGED_BLOCK_THREADS if any(axis.is_ragged for axis in self.stats.inner) else BLOCK_THREADS
        if not arrangement.shared and self.stats.inner and not self.costs.splittable:
            most = min(max(next_power_of_two(ceil_div(math.prod(needs), self.costs.multiprocessors)), WARP), most)
        for needed in needs:
            room = max(most // math.prod(counts), 1) if counts else arrangement.first
            room = room if arrangement.shared else min(room, most)
            if arrangement.shared:
                counts.append(min(next_power_of_two(needed), room))
            elif needed <= 2 * WARP:  # as many as cover the axis evenly
                counts.append(ceil_div(needed, ceil_div(needed, room)))
            else:
                counts.append(room)
        while counts and counts[0] < needs[0] and 2 * math.prod(counts) <= most:
            counts[0] *= 2
        if arrangement.shared and math.prod(counts) < WARP:  # whole warps must take part in an exchange
            counts[0] *= WARP // math.prod(counts)
        tilings = self.short | {axis: Tiling(width=size) for axis, size in sizes.items() if size > 1}
        spacings, threads = {}, 1
        for level, count in zip(levels, counts, strict=True):
            for axis in level if count > 1 else ():
                size = tilings.get(axis, UNTILED).width
                width = self.widest(axis, size) if threads < WARP else size
                tilings[axis], spacings[axis] = Tiling(size // width, count, width), threads
            threads *= count
        order = sorted(arrangement.outer, key=lambda axis: -self.costs.urgency(axis))[::-1]
        return Schedule(tilings, order, spacings, threads)

    def widest(self, axis: Axis, size: int) -> int:
        """How many of a thread's elements are neighbours: those of one access, so that the warp's are contiguous."""
        units = [access for access in self.stats.accesses if access.strides.get(axis) in (1, 2)]
        if not units:
            return size
        if any(access.node.op == "update" and not is_widenable(access.node) for access in units):
            return 1
        most = min(most_neighbours(access.itemsize) for access in units)
        return math.gcd(size, most, axis.extent if axis.exact else 1)
