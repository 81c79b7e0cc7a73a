"""What a resident loop costs on a GPU: the instructions that a warp issues, the waits between them, and memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..graph.arithmetic import compute
from ..graph.build import load_node
from ..graph.nodes import ZERO, Axis, Buffer, LoadInfo, Node
from ..graph.rewrite import transform, with_detail
from ..loops.instructions import WARP
from ..passes.resident.costs import Demand, Reduction, ResidentCosts, Touch, Work, run_bytes
from ..passes.resident.layout import Cut, Layout, Place, Places
from ..passes.resident.usage import Usage
from ..schedule.launches import TiledNest
from ..schedule.schedule import ceil_div
from ..sizes.symbolic import nominal
from .shared_memory import SHARED_BYTES
from .vector_access import with_vector_accesses

MOST_THREADS = 512
SCHEDULERS = 4  # of a multiprocessor
SHARED_BYTES_A_PROCESSOR = 200 * 1024
SECTOR_BYTES = 32
# The slots of a scheduler that an instruction takes.
SHARED_ACCESS, GLOBAL_ACCESS, EXCHANGE = 1.5, 4.0, 4.0
# Waits, which other warps can fill.
STATEMENT_WAIT, EXCHANGE_WAIT, BARRIER_WAIT, MEMORY_WAIT = 20, 12, 40, 500
LEAST_WARPS = 1.5  # one alone cannot issue in every cycle
# A library function of this price branches, so a thread runs its points one after another and waits for each result.
BRANCHING_COST, LEAST_BRANCHING_WARPS = 24, 4.5
BYTES_A_CYCLE = 16  # that a multiprocessor moves, if all do
LAUNCH_CYCLES = 3500  # within a graph
OPERATIONS_A_CYCLE = 64  # of a multiprocessor, in a tuned launch


class CudaResidentCosts(ResidentCosts):
    has_threads, lanes = True, 0
    packs_operands = False
    most_copies = 32
    scratch_room = 24 * 1024

    def launch_cycles(self, work: float, nbytes: float) -> float:
        return LAUNCH_CYCLES + (work / OPERATIONS_A_CYCLE + nbytes / BYTES_A_CYCLE) / self.target.processors

    def is_worth_staging(self, value: Node, frame: Sequence[Axis], layout: Layout | None) -> bool:
        return True

    def staging_room(self, demand: Demand, layout: Layout, places: Places) -> int:
        together = min(ceil_div(layout.blocks, self.target.processors), resident_blocks(layout))
        room = min(SHARED_BYTES, SHARED_BYTES_A_PROCESSOR // together)
        return room - places.scratch_bytes - reducer_bytes(demand, layout)

    def thread_counts(self, demand: Demand, axis: Axis) -> Sequence[int]:
        return [1 << bits for bits in range(min(axis.extent - 1, MOST_THREADS - 1).bit_length() + 1)]

    def completed(self, cuts: dict[Axis, Cut]) -> dict[Axis, Cut] | None:
        """Exchanges need a whole warp."""
        threads = math.prod(cut.threads for cut in cuts.values())
        spare = {Axis("spare", 1): Cut(WARP // threads)} if threads < WARP else {}
        return cuts | spare if threads <= MOST_THREADS else None

    def cycles(self, demand: Demand, usage: Usage, layout: Layout, places: Places) -> float:
        if places.scratch_bytes + reducer_bytes(demand, layout) > SHARED_BYTES:
            return math.inf

        def in_thread(work: Work) -> float:
            if work.is_spread:
                return layout.in_block(work.axes) / layout.threads
            return layout.in_thread(work.axes) * (not work.is_known or not layout.rolled.isdisjoint(work.axes))

        issued = sum(cost * in_thread(work) for work, cost in demand.operations.items())
        staged = sum(layout.bytes_of(one) / one.buffer.shape[0] for one in usage.arrays.values() if one.buffer.shared)
        room = nominal(self.staging_room(demand, layout, places))
        ahead = min(max(room / (1.2 * staged + 1), 1), self.most_staged_steps)
        waits = nbytes = 0.0
        for statement, times in demand.statements:
            stages = [buffer for buffer in statement.written if buffer.shared]
            arrays = [usage.arrays[one] for one in statement.written if places.of[one] is not Place.REGISTERS]
            waits += times * (STATEMENT_WAIT + 2 * BARRIER_WAIT * (not all(map(layout.is_private, arrays))))
            waits += times * sum(stage.shape[0] for stage in stages[:1]) / ahead * MEMORY_WAIT / 2
        for touch in demand.touches:
            place, count = places.of.get(touch.access.buffer, Place.ARRAY), touch.times * in_thread(touch.work)
            if place is Place.SCRATCH:
                issued += count * SHARED_ACCESS
            elif place is not Place.REGISTERS and count:
                issued += count * GLOBAL_ACCESS
                nbytes += moved_bytes(touch, layout, place)
                if touch.access.op == "load" and not touch.work.is_spread:
                    waits += touch.times * layout.in_thread(layout.rolled & touch.work.axes) * MEMORY_WAIT / 4
        for reduction in demand.reductions:
            exchanges, warps = levels_of(reduction, layout)
            results = reduction.times * layout.in_thread(reduction.kept)
            issued += results * (exchanges * EXCHANGE + (warps > 1) * (warps + 1) * (SHARED_ACCESS + 1))
            turns = reduction.times * layout.in_thread(layout.rolled & reduction.kept)
            waits += turns * (exchanges * EXCHANGE_WAIT + (warps > 1) * 2 * BARRIER_WAIT)
        blocks = ceil_div(layout.blocks, self.target.processors)
        least_warps = LEAST_BRANCHING_WARPS if demand.dearest >= BRANCHING_COST else LEAST_WARPS
        warps_each = max(blocks * layout.threads / (WARP * SCHEDULERS), least_warps)
        merged = 3 * places.workspace_bytes / self.target.processors
        waves = ceil_div(blocks, resident_blocks(layout))
        return issued * warps_each + waits * waves + (blocks * nbytes + merged) / BYTES_A_CYCLE + LAUNCH_CYCLES

    def finished(self, effects: Sequence[Node], step: Axis | None) -> Sequence[Node]:
        def plain(node: Node) -> Node:
            """Only global memory has wide atomics."""
            return with_detail(node, across=None) if node.op == "update" and node.buffer.shared else node

        return (
            transform(with_vector_accesses(effects), plain) if self.target.switches.allows("vector_access") else effects
        )

    def gated(self, nest: TiledNest, flag: Buffer | None) -> TiledNest:
        return nest._replace(gate=compute("ne", load_node(LoadInfo(flag), ZERO), 0)) if flag else nest

    def unrolled_steps(self, instructions: float) -> int:
        return 4 if instructions <= 150 else 2 if instructions <= 400 else 1


def resident_blocks(layout: Layout) -> int:
    """How many a multiprocessor is likely to have the registers for."""
    return max(min(1024 // (layout.threads * (1 if layout.copies <= 4 else 2)), 16), 1)


def moved_bytes(touch: Touch, layout: Layout, place: Place) -> float:
    itemsize = touch.access.buffer.itemsize
    run = SECTOR_BYTES if place is Place.WORKSPACE else run_bytes(touch, layout)
    return touch.times * layout.in_block(touch.work.axes) * itemsize * max(SECTOR_BYTES / run, 1)


def levels_of(reduction: Reduction, layout: Layout) -> tuple[int, int]:
    """The exchanges within a warp, and the warps that then meet in shared memory."""
    mask, spacing = 0, 1
    for axis, cut in layout.cuts.items():
        mask, spacing = mask + (axis in reduction.over) * (cut.threads - 1) * spacing, spacing * cut.threads
    return (mask % WARP).bit_count(), 1 << (mask // WARP).bit_count()


def reducer_bytes(demand: Demand, layout: Layout) -> int:
    """A loop whose steps are interleaved has its reducers twice."""
    total = 0
    for reduction in demand.reductions:
        exchanges, warps = levels_of(reduction, layout)
        room = max((layout.threads >> exchanges) * (4 if reduction.reducer.dtype == "float32" else 8), 64)
        total += (warps > 1) * 2 * room * reduction.results * layout.in_thread(reduction.kept - layout.rolled)
    return total
