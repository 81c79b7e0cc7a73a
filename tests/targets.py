"""Targets for the tests: thresholds that tiny arrays reach, choices that are forced by name, and stand-in GPUs."""

import ctypes
import math
from dataclasses import replace

from tests.simulated_tensor_cores import TensorCoreSimulation, half_gemm
from tests.simulator import Simulation, check_ptx, simulate
from tkc.commands.dry_run import H100
from tkc.runtime.cpu.blas import cpu_gemm
from tkc.runtime.cpu.host import Processor
from tkc.runtime.cuda.device import GpuProperties
from tkc.runtime.cuda.target import CudaTarget
from tkc.runtime.debug import Switches
from tkc.runtime.graph.nodes import Axis, graph_nodes, volume
from tkc.runtime.tuning import CUDA_TUNING

AVX512 = Processor("x86_64-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512dq,+avx512bw")
TINY_THRESHOLDS = dict(  # noqa: C408
    least_tuned_work=0,
    least_fused_work=0,
    launch_work=0,
    long_axis=3,
    least_window_reads=2,
    panel_bytes=2**12,
    busy_iterations=8,
    carried_sum_work=0,
    fewest_rows=3,
    cached_bytes=0,
    piece_terms=(5, 5),
    argmin_group=2,
    least_grouped_terms=5,
    kept_ranks=(1, 2),
    rank_group=2,
    ranks_a_counting_pass=0.25,
    groups_a_rank=2,
    ranked_piece=(4, 4),
    short_column_axis=2,
    least_shared_cost=0,
    column_partial_bytes=2**62,
    blas_longest_sum=8,
    most_filtered_rows=3,
    most_filtered_rows_if_atomic=3,
    owned_elements=2,
    short_owned_loop=2,
    least_resident_steps=5,
    longest_resident_sum=4,
    shortest_warp_scan=4,
    shortest_segment=48,
    fewest_segments=2,
    launch_cycles=1,
    cycles_to_go_parallel=-1,
    cycles_to_specialise=0,
    transposed_side=8,
    least_staged_side=2,
    staged_blocks=(range(2, 257),),
    stage_depths=(3,),
    least_staged_accumulators=1,
    least_record_bytes=0,
    most_edge_share=1.5,
    least_half_product=(2, 0),
    shortest_piece=1,
    most_gated_blocks=2,
    gated_turns=3,
    least_prefetched_bytes=0,
)


def tiny(tuning):
    """Gives even tiny arrays the schedules of large ones: tiles, packing, splits and threads."""
    may_copy = math.isfinite(tuning.least_transposed_bytes)
    return replace(tuning, **TINY_THRESHOLDS, least_transposed_bytes=0 if may_copy else math.inf)


def by_extents(choice, nest):
    """Estimates would always choose alike for tiny arrays. This way the suite's shapes meet both sides of a choice."""
    axes = {*nest.outer, *(node for node in graph_nodes(nest.effects) if isinstance(node, Axis))}
    return {
        "blas": volume(axes) % 2 == 0,
        "stage_tiles": volume(nest.outer) % 3 == 0,
        "step_by_step": volume(axis for axis in axes if axis.kind == "scan") % 2 == 1,
        "resident_loops": volume(axes) % 3 != 0,
        "speculate_mulz": True,
        "fuse_column_sums": True,
        "group_argmin": True,
        "fuse_nests": True,
        "widen_vectors": True,
        "unmask_interiors": volume(axes) % 3 == 0,
        "check_first": volume(axes) % 3 != 0,
        "split_wrapped_reads": volume(axes) % 2 == 1,
        "store_terms": volume(axes) % 4 != 0,
    }[choice]


def adjusted(target, is_tiny=False, force=(), disable=(), verify=False, **thresholds):
    """The target with other thresholds, and with the named passes switched off, or taken wherever they can be.

    Thresholds that a test names are meant for the sizes that it gives, so those do not count as their class's.
    """
    disable = [*disable, *["size_classes"] * (bool(thresholds) and "size_classes" not in force)]
    target.tuning = replace(tiny(target.tuning) if is_tiny else target.tuning, **thresholds)
    target.switches = Switches(target.switches.disabled.union(disable), target.switches.debug or verify)
    target.decide = lambda choice, nest, pays: choice in force or (by_extents(choice, nest) if is_tiny else pays)
    return target


class SimulatedGpu(CudaTarget):
    """Runs a GPU's plans on host memory, within `regions`. With `compiles`, each routine also becomes checked PTX."""

    def __init__(self, routines, regions, compiles=False):
        super().__init__(CUDA_TUNING, Switches.from_environment(), GpuProperties(4, (9, 0), 227 * 1024))
        self.routines, self.regions, self.compiles = routines, regions, compiles

    def load_routine(self, key, make):
        if key not in self.routines:
            self.routines[key] = routine = make()
            if self.compiles:
                check_ptx(routine, self.ptx(routine))
        routine = self.routines[key]
        kind = TensorCoreSimulation if routine.shared_bytes else Simulation
        return lambda stream, blocks, *arguments: simulate(routine, blocks, arguments, self.regions, kind)

    def read(self, address, count, stream):
        return (ctypes.c_int64 * count).from_address(address)[:].copy

    def gemm(self, place, *arguments):
        cpu_gemm(*arguments)

    def half_gemm(self, place, *arguments):
        half_gemm(*arguments)


class IdleGpu(CudaTarget):
    """An H100 that plans, lowers and verifies at any size, and runs nothing. With `compiles`, it also makes the PTX."""

    def __init__(self, compiles=False):
        super().__init__(CUDA_TUNING, Switches(frozenset(["loop_graphs"]), debug=True), H100)
        self.compiles = compiles

    def load_routine(self, key, make):
        routine = make()
        if self.compiles:
            self.ptx(routine)
        return lambda *_: None

    def read(self, address, count, stream):
        return lambda: [0] * count

    def gemm(self, *_):
        pass

    half_gemm = gemm
