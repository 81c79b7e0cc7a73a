"""Chooses which axes a nest's threads run along, each thread's tile and the chunks, by estimated cycles.

It rewrites nothing itself: tiling.py and finishing.py carry a schedule out, and say what it must respect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .cuda_costs import WIDEST_ACCESS, CudaCosts
from .cuda_transposes import staged_transpose
from .graph import SMALL_EXTENT, Axis, volume
from .survey import Survey, climbed, first_tiles
from .tallies import WARP
from .tiling import UNTILED, Schedule, Tiling, steps_over
from .widening import is_widenable

BLOCK_THREADS = 256
RAGGED_BLOCK_THREADS = 64  # a block lives as long as its longest row
CUDA_UNROLL_LIMIT = 400  # operations, before any tile
CUDA_FINALISTS = 4
NEAR_THE_PEAK = 1.6 / 128  # cycles for an operation, within which a staged tile needs no rival
DIRECT_OPTIMISM = 1.25  # of the estimate for a product without staging


class Arrangement(NamedTuple):
    """Threads run along `shared`, inner axes whose reducers they finish together, then along `outer`."""

    shared: Sequence[Sequence[Axis]]  # for each level of the group, an axis of every outermost loop
    outer: Sequence[Axis]
    first: int  # the most threads along the first of all


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def plain_cuda_schedule(survey: Survey) -> Schedule:
    """A thread for each output, the same for every small shape."""
    tilings, spacings, threads = {}, {}, 1
    for axis, count in zip(survey.nest.outer[::-1], (WARP, BLOCK_THREADS // WARP), strict=False):
        tilings[axis], spacings[axis], threads = Tiling(threads=count), threads, threads * count
    return Schedule(tilings, survey.nest.outer, spacings, threads)


def best_cuda_schedule(survey: Survey, multiprocessors: int, may_pack: bool, eager: bool) -> Schedule:
    """`eager` takes a launch to cost nothing, and stages tiles in a third of the nests that can have them."""
    is_allowed = may_pack and (not eager or volume(survey.nest.outer) % 3 == 0)
    if is_allowed and (staged := staged_transpose(survey, eager)):
        return staged
    if is_allowed and not survey.collected and any(node.is_reducer and len(node.free) > 1 for node in survey.binders):
        from .cuda_tiles import staged_product

        staged = staged_product(survey, multiprocessors, eager)
    else:
        staged = None
    if staged and (eager or staged.cycles < NEAR_THE_PEAK * least_operations(survey) / multiprocessors):
        return staged
    direct = CudaScheduler(survey, CudaCosts(survey, multiprocessors, may_pack, eager)).choose()
    return staged if staged and staged.cycles < DIRECT_OPTIMISM * direct.cycles else direct


def least_operations(survey: Survey) -> float:
    """Each once for every point of its own axes."""
    return sum(cost * math.prod(axis.nominal for axis in axes) for axes, _, cost in survey.operations)


class CudaScheduler:
    def __init__(self, survey: Survey, costs: CudaCosts) -> None:
        self.survey, self.costs = survey, costs
        self.short = survey.unrolled(CUDA_UNROLL_LIMIT)
        self.options: dict[Axis, list[int]] = {}
        for axis in (*survey.nest.outer, *survey.inner):
            if axis in survey.nest.outer:
                sizes = {1, 2, 4, 8} | ({axis.extent} if axis.extent <= SMALL_EXTENT else set())
                if axis.extent % 4 == 0 and any(
                    not u.is_load and u.strides.get(axis) == 1 and u.itemsize == 4 for u in survey.uses
                ):
                    sizes.discard(2)  # half a store's width
                self.options[axis] = sorted(size for size in sizes if size <= axis.extent)
            elif axis not in self.short and axis.exact and survey.may_reorder(axis):
                self.options[axis] = [
                    size for size in (1, 2, 4, 8) if axis.extent % size == 0 or axis.extent > 16 * size
                ]

    def choose(self) -> Schedule:
        starts = [(arrangement, sizes) for arrangement in self.arrangements() for sizes in first_tiles(self.options)]
        finalists = sorted(starts, key=lambda start: self.cycles(*start))[:CUDA_FINALISTS]
        tuned = [(*climbed(sizes, self.options, partial(self.cycles, layout)), layout) for layout, sizes in finalists]
        _, sizes, arrangement = min(tuned, key=lambda candidate: candidate[0])
        return self.completed(arrangement, sizes)

    def cycles(self, arrangement: Arrangement, sizes: dict[Axis, int]) -> float:
        return self.costs.estimate(self.schedule(arrangement, sizes)).cycles

    def completed(self, arrangement: Arrangement, sizes: dict[Axis, int]) -> Schedule:
        schedule = self.schedule(arrangement, sizes)
        schedule.cycles, schedule.chunks, schedule.packed = self.costs.estimate(schedule)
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
            others = [other for other in outer if other is not axis]
            yield from (
                Arrangement((), [axis, *others], first)
                for first in ((256, 32, 16, 8, 4, 2)[: 6 if self.costs.sliced else 4] if others else (256,))
            )
            if len(others) > 1:
                yield Arrangement((), [axis, others[1], others[0], *others[2:]], 8)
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
            yield from (Arrangement([firsts], outer, first) for first in (4, 16, 32, 64, 128, 256, 1024))
        if len(rows) == 1 and len(rows[0]) > 1:
            yield from (Arrangement([[axis] for axis in rows[0][:3]], outer, first) for first in (8, 16, 32))

    def schedule(self, arrangement: Arrangement, sizes: dict[Axis, int]) -> Schedule:
        levels = [*arrangement.shared, *([axis] for axis in arrangement.outer)]
        needs = [max(steps_over(axis.nominal, sizes.get(axis, 1)) for axis in level) for level in levels]
        counts: list[int] = []
        # Few long threads are spread over all the multiprocessors.
        most = RAGGED_BLOCK_THREADS if any(axis.is_ragged for axis in self.survey.inner) else BLOCK_THREADS
        if not arrangement.shared and self.survey.inner and not self.costs.divisible:
            most = min(max(next_power_of_two(steps_over(math.prod(needs), self.costs.multiprocessors)), WARP), most)
        for needed in needs:
            room = max(most // math.prod(counts), 1) if counts else arrangement.first
            room = room if arrangement.shared else min(room, most)
            if arrangement.shared:
                counts.append(min(next_power_of_two(needed), room))
            elif needed <= 2 * WARP:  # as many as cover the axis evenly
                counts.append(steps_over(needed, steps_over(needed, room)))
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
        units = [use for use in self.survey.uses if use.strides.get(axis) in (1, 2)]
        if not units:
            return size
        if any(use.node.op == "update" and not is_widenable(use.node) for use in units):
            return 1
        most = min(WIDEST_ACCESS // max(use.itemsize for use in units), 4)
        return math.gcd(size, most, axis.extent if axis.exact else 1)
