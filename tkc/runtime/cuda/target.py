"""A GPU as the planner sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from ..debug import Switches
from ..graph.arithmetic import compute
from ..graph.build import load_node
from ..graph.nodes import ZERO, Axis, Buffer, LoadInfo, Nest, Node, graph_nodes
from ..loops.instructions import Routine
from ..schedule.launches import Gemm, Launch, TiledNest
from ..schedule.nest_stats import NestStats, trips
from ..schedule.schedule import Schedule
from ..schedule.steps import StepList
from ..schedule.target import Run, Target, TensorCorePasses
from ..schedule.tiling import Split
from ..sizes.symbolic import nominal
from ..tuning import CUDA_TUNING, Tuning
from .blas import cublas_workspace_bytes, cuda_gemm, cuda_half_gemm
from .coalesce_stores import coalesced_stores
from .compiler import cuda_ptx, nvvm_text
from .costs import GPU_OPERATION_COSTS
from .device import GpuProperties, device_properties, import_cupy
from .launch import cuda_read, load_cuda_routine
from .loop_graphs import LoopGraphs
from .native_launch import RECORD_HEADER
from .parallel_scan import plan_linear_scan
from .prefetch import with_prefetches
from .scatter import plan_gpu_scatter
from .schedule import best_cuda_schedule, plain_cuda_schedule
from .shared_memory import with_operands_staged
from .unmask_interiors import with_interiors_unmasked
from .unroll_loops import unroll_hints
from .vector_access import with_vector_accesses
from .whole_groups import with_whole_groups


class CudaTarget(Target):
    name = "cuda"
    operation_costs = GPU_OPERATION_COSTS
    threads_iterations = True
    transposes_slow_blas = True
    pads_rows = False
    has_host_memory = False
    record_header = RECORD_HEADER

    def __init__(self, tuning: Tuning, switches: Switches, properties: GpuProperties) -> None:
        super().__init__(tuning, switches)
        self.processors, self.capability, self.shared_bytes, name = properties
        self.model = f"{name}, {self.processors} multiprocessors"
        self.has_wgmma = self.capability == (9, 0)

    @property
    def identity(self) -> Hashable:
        return super().identity, self.capability, self.shared_bytes

    def stats(self, nest: Nest) -> NestStats:
        return NestStats(nest, self.operation_costs, roughly=True)

    def plan_scatter(self, steps: StepList, stats: NestStats) -> None:
        plan_gpu_scatter(steps, stats)

    def plan_parallel_scan(self, steps: StepList, scan: Nest, in_order: Nest) -> bool:
        return plan_linear_scan(steps, scan, in_order)

    def tensor_cores(self, steps: StepList) -> TensorCorePasses | None:
        """Splitting pays only where tensor cores are well over six times as fast as the rest, as on Hopper."""
        if not (self.capability >= (8, 0) if steps.half_dtype else self.has_wgmma and steps.allows("split_products")):
            return None
        from .tensor_cores.dispatch import PASSES

        return PASSES

    def resident_costs(self) -> Any:
        from .resident import CudaResidentCosts

        return CudaResidentCosts(self)

    def plain_schedule(self, stats: NestStats) -> Schedule:
        return plain_cuda_schedule(stats)

    def best_schedule(self, steps: StepList, stats: NestStats) -> Schedule:
        schedule = best_cuda_schedule(steps, stats)
        if steps.gate and trips(schedule.tilings, stats.nest.outer) >= self.tuning.unsplit_fallback_blocks:
            schedule.chunks = 1  # a merge would cost its launch in every call, though it seldom runs
        return schedule

    def stage_operands(self, nest: Nest, schedule: Schedule, splits: Mapping[Axis, Split]) -> tuple[Nest, list[Axis]]:
        return with_operands_staged(nest, schedule, splits)

    def coalesce_stores(
        self, effects: Sequence[Node], outer: Sequence[Split], threads: int
    ) -> tuple[list[Node], list[Node]]:
        return coalesced_stores(effects, outer, threads, self.tuning)

    def finish(self, steps: StepList, nest: TiledNest, schedule: Schedule) -> TiledNest:
        masked = nest
        if schedule.cycles > self.tuning.cycles_to_specialise and not steps.gate:
            nest = steps.rewritten("unmask_interiors", nest, partial(with_interiors_unmasked, steps))
        has_edge = nest is not masked  # whose loops are meant to stay small
        nest = steps.rewritten("whole_groups", nest, lambda nest: with_whole_groups(nest.effects))
        nest = steps.rewritten("vector_access", nest, lambda nest: with_vector_accesses(nest.effects))
        nest = steps.rewritten("prefetch", nest, lambda nest: with_prefetches(nest.effects, self.tuning))
        if steps.gate:  # the routine tests the flag itself, so that the host need not wait
            nest = nest._replace(gate=compute("ne", load_node(LoadInfo(steps.gate), ZERO), 0))
            blocks = math.prod(axis.extent for axis in nest.grid)  # even empty ones take a nanosecond each
            are_many = self.tuning.most_gated_blocks < nominal(blocks) and blocks < 2**31
            nest = nest._replace(turns=self.tuning.gated_turns if are_many else 1)
        may_unroll = schedule.cycles and not has_edge and steps.allows("unroll_loops")
        if may_unroll and (hints := unroll_hints(nest.effects)):
            steps.record("unroll_loops", nest.name)
            nest = nest._replace(unroll=hints)
        return nest

    def lower(self, nest: TiledNest, parameters: Sequence[Buffer | Node]) -> Routine:
        # Imported here, so that a first call that finds its code on disk does not wait for them.
        from ..lower.nests import NestLowering
        from ..lower.resident import ResidentLowering
        from .lowering import CudaLowering

        if any(node.op == "stage" and node.detail for node in graph_nodes(nest.effects)):
            from .tensor_cores.lowering import TensorCoreLowering

            return TensorCoreLowering(nest, parameters, CudaLowering).routine()
        return (ResidentLowering if nest.has_phases else NestLowering)(nest, parameters, CudaLowering).routine()

    def llvm_text(self, routine: Routine) -> str:
        return nvvm_text(routine, self.capability)

    def ptx(self, routine: Routine) -> str:
        return cuda_ptx(routine, self.capability)

    def load(self, step: Launch, key: str, lower: Callable[[], Routine]) -> Run:
        return self.load_routine(key, lower)

    def load_routine(self, key: str, make: Callable[[], Routine]) -> Run:
        return load_cuda_routine(key, make).bind()

    def replays(self) -> LoopGraphs | None:
        return LoopGraphs() if self.switches.allows("loop_graphs") else None

    def blas_workspace(self, step: Gemm) -> Buffer:
        m, n, _, batch = step.extents
        is_cut = step.a.buffer.itemsize > 2 or m * n * batch < self.tuning.blas_busy_outputs
        size = cublas_workspace_bytes(is_cut * m * n * batch * step.parts * max(step.c.buffer.itemsize, 4))
        return Buffer("cublas", "uint8", 0, size - 1)

    def gemm(self, place: tuple[int, int, int], *arguments: Any) -> None:
        cuda_gemm(place, *arguments)

    def half_gemm(self, place: tuple[int, int, int], *arguments: Any) -> None:
        cuda_half_gemm(place, *arguments)

    def read(self, address: int, count: int, stream: int) -> Callable[[], Sequence[int]]:
        return cuda_read(address, count, stream)


def installed_gpu(switches: Switches, ordinal: int | None) -> CudaTarget:
    """None is the current device. Making another one current to ask it would start a context there."""
    runtime = import_cupy().cuda.runtime
    return CudaTarget(CUDA_TUNING, switches, device_properties(runtime.getDevice() if ordinal is None else ordinal))
