"""The CPU as the planner sees it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

from ..debug import Switches
from ..graph.nodes import Buffer, Nest, Node
from ..loops.instructions import Routine
from ..schedule.launches import Launch, TiledNest, work_of
from ..schedule.nest_stats import OPERATION_COSTS, NestStats
from ..schedule.schedule import Schedule
from ..schedule.search import tuned_schedule
from ..schedule.steps import StepList
from ..schedule.target import Run, Target
from ..sizes.symbolic import nominal
from ..tuning import CPU_TUNING, Tuning
from .blas import cpu_gemm
from .blocks import in_blocks
from .costs import CpuCosts
from .host import Processor, host_processor
from .launch import RECORD_HEADER, load_cpu_routine
from .parallel_scan import plan_running_sum
from .prefetch import with_prefetches
from .scatter import plan_cpu_scatter
from .schedule import CpuScheduler
from .share_rows import with_rows_shared
from .shuffles import with_shuffled_accesses
from .widen_vectors import with_wide_vectors

LONG_LAUNCH_OPERATIONS = 2**25  # below this a launch on the CPU is surely over before Ctrl-C would seem slow
LONG_BLOCK_OPERATIONS = 2**29  # above this a block looks out for Ctrl-C itself
ROUTINE_PASSES = ("unmask_interiors", "share_rows", "join_calls")  # which the fingerprint of a nest does not show
CORES = os.cpu_count() or 1


class CpuTarget(Target):
    name = "cpu"
    operation_costs = OPERATION_COSTS
    threads_iterations = False
    transposes_slow_blas = False
    pads_rows = True
    has_host_memory = True
    record_header = RECORD_HEADER

    def __init__(self, tuning: Tuning, switches: Switches, processor: Processor) -> None:
        super().__init__(tuning, switches)
        self.processor, self.processors = processor, CORES
        self.has_masked_vectors = processor.has_masked_loads(4)
        self.model = f"{processor.name}, {processor.vector_bits}-bit vectors, {CORES} cores"

    def stats(self, nest: Nest) -> NestStats:
        return NestStats(nest)

    def plan_scatter(self, steps: StepList, stats: NestStats) -> None:
        plan_cpu_scatter(steps, stats)

    def plan_parallel_scan(self, steps: StepList, scan: Nest, in_order: Nest) -> bool:
        return plan_running_sum(steps, scan, in_order, self.processor.vector_bits // 64)

    def resident_costs(self) -> Any:
        from .resident import CpuResidentCosts

        return CpuResidentCosts(self, self.processor.vector_bits // 32)

    def plain_schedule(self, stats: NestStats) -> Schedule:
        return Schedule(order=stats.nest.outer)

    def costs(self, stats: NestStats, may_pack: bool) -> CpuCosts:
        return CpuCosts(stats, self.processor.vector_bits // 8, self.processor.vector_registers, may_pack, self)

    def best_schedule(self, steps: StepList, stats: NestStats) -> Schedule:
        scheduler = CpuScheduler(self.costs(stats, steps.may_pack and steps.allows("pack_operands")))
        layouts = scheduler.layouts()
        schedule = tuned_schedule(
            steps, stats, scheduler.candidate(*layouts[0]), lambda: starmap(scheduler.candidate, layouts)
        )
        wide = with_wide_vectors(stats, schedule, self.processor.vector_bits // 8)
        pays = schedule.cycles > self.tuning.cycles_to_specialise and not steps.gate
        if wide is schedule or not steps.decide("widen_vectors", stats.nest, pays):
            return schedule
        steps.record("widen_vectors", stats.nest.name)
        return wide

    def finish(self, steps: StepList, nest: TiledNest, schedule: Schedule) -> TiledNest:
        grid, effects = in_blocks(list(nest.grid), nest.effects, schedule.cycles, self.tuning)
        nest = nest._replace(grid=tuple(grid), effects=effects)
        if not schedule.cycles:
            return nest
        nest = steps.rewritten("vector_access", nest, lambda nest: with_shuffled_accesses(nest.effects))
        return steps.rewritten(
            "prefetch", nest, lambda nest: with_prefetches(Nest(nest.name, nest.grid, nest.effects), self.tuning)
        )

    def lower(self, nest: TiledNest, parameters: Sequence[Buffer | Node]) -> Routine:
        # Imported here, so that a first call that finds its code on disk does not wait for them.
        from ..lower.nests import NestLowering
        from ..lower.resident import ResidentLowering
        from .join_calls import with_calls_joined
        from .lowering import CpuLowering
        from .unmask_interiors import with_interiors_unmasked

        routine = (ResidentLowering if nest.has_phases else NestLowering)(nest, parameters, CpuLowering).routine()
        if self.switches.allows("unmask_interiors"):
            routine = replace(routine, body=with_interiors_unmasked(routine.body))
        if self.switches.allows("share_rows") and self.has_masked_vectors:
            routine = replace(routine, body=with_rows_shared(routine.body))
        if self.switches.allows("join_calls"):
            routine = replace(routine, body=with_calls_joined(routine.body))
        return routine

    def llvm_text(self, routine: Routine) -> str:
        from .emitter import CpuEmitter

        return CpuEmitter(routine, self.processor).module()

    def load(self, step: Launch, key: str, lower: Callable[[], Routine]) -> Run:
        key += "".join(f" without {name}" for name in ROUTINE_PASSES if not self.switches.allows(name))
        may_be_long, long_blocks = duration_hints(step)
        return load_cpu_routine(key, lower, long_blocks).bind(step.parallel, may_be_long)

    def gemm(self, place: tuple[int, int, int], *arguments: Any) -> None:
        cpu_gemm(*arguments)

    def read(self, address: int, count: int, stream: int) -> Callable[[], Sequence[int]]:
        return (ctypes.c_int64 * count).from_address(address)[:].copy


def host_cpu(switches: Switches) -> CpuTarget:
    return CpuTarget(CPU_TUNING, switches, host_processor())


def duration_hints(step: Launch) -> tuple[bool, bool]:
    """Whether the launch may be long, as it always may if data bounds a loop; and whether each block is."""
    operations, is_ragged = work_of(step)
    return is_ragged or operations > LONG_LAUNCH_OPERATIONS, operations > LONG_BLOCK_OPERATIONS * nominal(step.blocks)
