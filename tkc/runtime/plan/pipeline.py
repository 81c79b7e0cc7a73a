"""The list of passes that a plan goes through, in order, and the loop that runs them.

A pass that has a function gives the rewritten nest; or it says whether it has planned the nest, by handing simpler
nests to `steps.add`, each of which goes through the stage `nest` again. A pass without one is a choice inside the
required pass or the stage before it, which asks `steps.allows(name)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from ..graph.nodes import TRUE, Buffer, Nest, graph_nodes, is_long_reducer, is_small, nominal_volume, volume
from ..graph.triangular import with_ranges_as_filters
from ..interface import FiredPass
from ..passes.blas.select import send_product_to_blas
from ..passes.disjoint_rows import plan_disjoint_rows
from ..passes.factor_sums import with_sums_factored
from ..passes.normal_form import in_normal_form
from ..passes.reduce.fuse_column_sums import plan_fused_pair, plan_fused_with_own_sums
from ..passes.reduce.grouped_argmin import with_winners_found_in_groups
from ..passes.reduce.join_twin_loops import with_twin_loops_joined
from ..passes.reduce.single_pass import plan_single_pass
from ..passes.reduce.split_ordered_sums import split_ordered_sums
from ..passes.reduce.top_k import with_ranks_resolved
from ..passes.row_loops import split_rows, with_plain_rows_parallel, with_short_rows_unrolled
from ..passes.scan import plan_scan
from ..passes.scatter import plan_as_filtered_sums, plan_scatter
from ..passes.sparse_scatter import plan_sparse_scatter
from ..passes.speculate_mulz import speculate_mulz
from ..passes.speculate_scales import plan_with_scales_outside
from ..passes.split_divided_axes import with_divided_axes_split
from ..passes.split_wrapped_reads import with_wrapped_reads_split
from ..passes.store.across_nests import Sharing
from ..passes.store.copy_picked_rows import with_picked_rows_contiguous
from ..passes.store.copy_windows import copy_windowed_arrays
from ..passes.store.hoist import hoist_inner_reducers, hoist_repeated_values, scratch_budget
from ..passes.tidy_axes import with_axes_tidied, with_small_sizes_fixed
from ..schedule.apply import choose_schedule, plan_scheduled
from ..schedule.nest_stats import NestStats
from ..schedule.steps import StepList, TracedNest
from ..schedule.target import TensorCorePasses
from ..sizes.symbolic import surely_equal
from ..trace.loops import Traced, nests_in

PassFunction = Callable[[StepList, Nest], Nest | bool]


class Pass(NamedTuple):
    stage: str
    name: str
    summary: str
    run: PassFunction | None = None
    is_optional: bool = True


def on_nest(rewrite: Callable[[Nest], Nest]) -> PassFunction:
    return lambda steps, nest: rewrite(nest)


def on_stats(run: Callable[[StepList, NestStats], Nest | bool]) -> PassFunction:
    return lambda steps, nest: run(steps, steps.stats(nest))


def ranges_to_filters(steps: StepList, nest: Nest) -> Nest:
    return with_ranges_as_filters(nest, steps.tuning.long_axis)


def fuse_column_sums(steps: StepList, nest: Nest) -> bool:
    following = [one.nest for one in itertools.islice(steps.upcoming, 1)]
    nodes = graph_nodes(effect for one in (nest, *following) for effect in one.effects)
    if not steps.allows("tile") or not steps.is_worthwhile(steps.stats(nest).work, steps.tuning.fusion_launches):
        return False
    if not any(node.op == "sum" for node in nodes):
        return False
    if following and plan_fused_pair(steps, nest, simplified(steps, following[0])):
        steps.upcoming.popleft()
        return True
    return plan_fused_with_own_sums(steps, nest)


def share_across_nests(steps: StepList, nest: Nest, cores: TensorCorePasses | None = None) -> bool:
    is_tuned = steps.stats(nest).work >= steps.tuning.least_tuned_work
    return is_tuned and bool(steps.upcoming or cores) and Sharing(steps, cores).plan(nest, partial(simplified, steps))


def share_across_products(steps: StepList, nest: Nest) -> bool:
    cores = tensor_core_passes(steps, [nest])
    return bool(cores and cores.claim(steps, nest) != nest and share_across_nests(steps, nest, cores))


def split_divided_axes(steps: StepList, nest: Nest) -> Nest:
    return with_divided_axes_split(nest, steps.tuning)


def parallel_rows(steps: StepList, nest: Nest) -> Nest:
    return with_plain_rows_parallel(nest) if steps.target.threads_iterations else nest


def tensor_core_passes(steps: StepList, nests: Sequence[Nest]) -> TensorCorePasses | None:
    """None also for nests with too few terms, so that small calls never load these passes."""
    least = (steps.tuning.least_half_product if steps.half_dtype else steps.tuning.least_split_product)[1]
    sums = (node for nest in nests for node in graph_nodes(nest.effects) if node.op in ("sum", "update"))
    is_large = any(node.detail.is_claimed or nominal_volume(node.free.union(node.axes)) >= least for node in sums)
    return steps.target.tensor_cores(steps) if is_large and steps.allows("tensor_cores") else None


def with_products_fused(steps: StepList, traced: Sequence[TracedNest], outputs: Collection[Buffer]) -> list[TracedNest]:
    nests = [one.nest for one in traced]
    passes = tensor_core_passes(steps, nests) if steps.allows("fuse_products") else None
    fused = passes.fuse(steps, nests, outputs) if passes else nests
    for nest in (new for new, old in zip(fused, nests, strict=True) if new != old):
        steps.record("fuse_products", nest.name)
    return [one._replace(nest=nest) for one, nest in zip(traced, fused, strict=True) if nest.effects]


def with_fusion(steps: StepList, program: Sequence[Traced], outputs: Collection[Buffer]) -> Sequence[Traced]:
    """Small calls never load these passes."""
    nests = [one.nest for one in nests_in(program)]
    if len(nests) < 2 or all(steps.stats(nest).work < steps.tuning.least_fused_work for nest in nests):
        return program
    from ..passes.fuse.program import with_loops_fused

    return with_loops_fused(steps, program, outputs)


def write_out_columns(steps: StepList, nest: Nest) -> Nest:
    if steps.stats(nest).work < steps.tuning.least_fused_work or not any(is_small(a.extent) for a in nest.outer):
        return nest
    from ..passes.fuse.columns import with_columns_written_out

    return with_columns_written_out(nest)


def share_operand(steps: StepList, nest: Nest) -> bool:
    if not (passes := tensor_core_passes(steps, [nest])):
        return False
    if passes.share(steps, [nest]):
        return True
    is_shared = bool(steps.upcoming) and passes.share(steps, [nest, simplified(steps, steps.upcoming[0].nest)])
    return is_shared and bool(steps.upcoming.popleft())


def join_row_sums(steps: StepList, nest: Nest) -> Nest:
    passes = tensor_core_passes(steps, [nest]) if steps.upcoming else None
    return passes.join(steps, nest, partial(simplified, steps)) if passes else nest


def tensor_cores(steps: StepList, nest: Nest) -> Nest | bool:
    passes = tensor_core_passes(steps, [nest])
    return passes.plan(steps, nest) if passes else False


def scatter_in_panels(steps: StepList, nest: Nest) -> bool:
    passes = tensor_core_passes(steps, [nest]) if nest.effects[0].op == "update" else None
    return passes.scatter(steps, nest) if passes else False


def tile(steps: StepList, stats: NestStats) -> bool:
    plan_scheduled(steps, stats, choose_schedule(steps, stats))
    return True


PASSES = (
    # Once for the whole program.
    Pass("program", "trace", "runs the kernel's nests on symbols, and drops the unwanted ones", is_optional=False),
    Pass("program", "size_classes", "plans for a whole class of sizes, and makes its choices for the nominal ones"),
    Pass("program", "tuned_choices", "takes the choices that `tkc tune` has timed, in place of the estimated ones"),
    Pass("program", "rounded_results", "lets the gradients read a result in half precision, as a factor"),
    Pass("program", "copy_transposed", "copies a transposed argument that several loops read across"),
    Pass("program", "in_place", "writes a loop's new state over the old one, in place of a swap"),
    Pass("program", "fuse_products", "joins nests, and narrows arrays, for the tensor cores (GPU)"),
    Pass("program", "join_steps", "joins the neighbouring nests of a loop's step"),
    Pass("program", "overwrite_inputs", "writes an `out` that is an argument in place, where that is read first"),
    Pass("program", "elide_copies", "computes a temporary in the output that it is copied to"),
    Pass("program", "resident_loops", "runs a whole loop or a coupled scan as one launch, with its state in the block"),
    Pass("program", "check_first", "tests the subscripts before all else, so that the host waits less (GPU)"),
    Pass("program", "inline_temporaries", "computes a temporary in the one reducer that reads it"),
    Pass("program", "fuse_nests", "joins the nests over the same points, with their short axes written out"),
    Pass("program", "store_terms", "stores the terms of scatters, so that they fuse and share one pass"),
    # Once for each nest of the program. `simplify` is skipped for nests with little work.
    Pass("resolve", "top_k", "turns rank= into passes that keep sorted lists", with_ranks_resolved, is_optional=False),
    Pass("resolve", "bisect_ranks", "finds a high rank, such as a median, by counting"),
    Pass("simplify", "ranges_to_filters", "runs a triangle or a band over a rectangle, to tile it", ranges_to_filters),
    Pass("simplify", "fix_small_sizes", "makes sizes up to 16 constants", on_nest(with_small_sizes_fixed)),
    Pass("simplify", "write_out_columns", "gives each short column its own formula", write_out_columns),
    Pass("simplify", "normal_form", "gives equal values one spelling", on_nest(in_normal_form)),
    Pass("simplify", "factor_sums", "orders a contraction by its sizes", on_nest(with_sums_factored)),
    Pass("dispatch", "share_operand", "stores one large operand for two products on tensor cores (GPU)", share_operand),
    Pass("dispatch", "share_across_nests", "stores a layer that several products need (GPU)", share_across_products),
    Pass("dispatch", "join_row_sums", "lets a chain add up another nest's sums of its scores (GPU)", join_row_sums),
    Pass("dispatch", "tensor_cores", "runs products, and chains of them, on tensor cores (GPU)", tensor_cores),
    Pass("dispatch", "group_products", "does so for weights that data or ragged ranges pick, group by group"),
    Pass("dispatch", "hidden_products", "does so for a product inside another sum, such as a gain's gradient"),
    Pass("dispatch", "split_products", "lets single precision do so too, in bfloat16 pieces (Hopper)"),
    Pass(
        "dispatch",
        "copy_picked_rows",
        "copies a transposed array whose rows data picks",
        on_stats(with_picked_rows_contiguous),
    ),
    Pass(
        "dispatch",
        "sparse_scatter",
        "adds a loop's few terms straight into a large array",
        on_stats(plan_sparse_scatter),
        is_optional=False,
    ),
    Pass(
        "dispatch",
        "filtered_sums",
        "turns a scatter into few rows into a sum for each",
        on_stats(plan_as_filtered_sums),
    ),
    Pass("dispatch", "disjoint_rows", "adds ragged rows directly, unless they overlap", on_stats(plan_disjoint_rows)),
    Pass("dispatch", "scatter_in_panels", "stores a scatter's large products in panels (GPU)", scatter_in_panels),
    Pass(
        "dispatch",
        "scatter",
        "frees an update of races, and bounds its chains",
        on_stats(plan_scatter),
        is_optional=False,
    ),
    Pass("dispatch", "private_copies", "scatters into copies of a small destination"),
    Pass(
        "dispatch",
        "scan",
        "carries a scan's state, and keeps running sums wide",
        on_stats(plan_scan),
        is_optional=False,
    ),
    Pass("dispatch", "step_by_step", "gives each large step of a scan a launch"),
    Pass("dispatch", "parallel_scan", "runs a linear scan in parallel along its own axis"),
    Pass("dispatch", "fuse_column_sums", "computes column sums in the nest that walks the rows", fuse_column_sums),
    Pass("dispatch", "share_across_nests", "stores a costly value that several nests need", share_across_nests),
    # For each nest that is left, and for those that these passes leave in turn. Skipped for nests with little work.
    Pass("nest", "fix_small_sizes", "does so for the nests that passes have made", on_nest(with_small_sizes_fixed)),
    Pass("nest", "tensor_cores", "does so for the nests that passes have made", tensor_cores),
    Pass("nest", "split_divided_axes", "unrolls an axis by the period of its // and %", split_divided_axes),
    Pass("nest", "parallel_rows", "gives each element of a plain row a thread (GPU)", parallel_rows),
    Pass("nest", "tidy_axes", "drops, joins and orders axes by their strides", on_nest(with_axes_tidied)),
    Pass(
        "nest", "unroll_short_rows", "makes a store for each element of a short row", on_nest(with_short_rows_unrolled)
    ),
    Pass("nest", "join_twin_loops", "lets sums over equally long axes share a loop", on_nest(with_twin_loops_joined)),
    Pass("nest", "hoist", "stores what loops would repeat, in panels if it is large", on_stats(hoist_repeated_values)),
    Pass("nest", "single_pass", "finds a variance or a logsumexp in one pass", on_stats(plan_single_pass)),
    Pass("nest", "split_rows", "makes the loops of long rows parallel", on_stats(split_rows)),
    Pass(
        "nest",
        "hoist_inner_reducers",
        "stores a reducer that too few threads would run",
        on_stats(hoist_inner_reducers),
    ),
    Pass("nest", "split_ordered_sums", "computes the pieces of a few long sums at once", on_stats(split_ordered_sums)),
    Pass("nest", "speculate_scales", "takes factors out of a sum, with a fallback", on_stats(plan_with_scales_outside)),
    Pass("nest", "speculate_mulz", "drops tests and masks, with a fallback", on_stats(speculate_mulz)),
    Pass("nest", "blas", "sends a large sum of products to BLAS or cuBLAS", on_stats(send_product_to_blas)),
    Pass("nest", "copy_windows", "copies, with its borders, an array under a window", on_stats(copy_windowed_arrays)),
    Pass("nest", "split_wrapped_reads", "reads a periodic row on each side of its seam", with_wrapped_reads_split),
    Pass(
        "nest", "group_argmin", "finds a winner's group first, then its place", on_stats(with_winners_found_in_groups)
    ),
    Pass("nest", "tile", "picks lanes or threads and a register tile by a cost model", on_stats(tile)),
    # For each launch, as its schedule is applied.
    Pass("schedule", "widen_vectors", "overlaps long chains of operations, in vectors of several registers (CPU)"),
    Pass("schedule", "split_reducers", "cuts long reducers into chunks, and merges them"),
    Pass("schedule", "skip_empty_tiles", "skips the tiles in which a linear condition leaves no term"),
    Pass("schedule", "stage_tiles", "computes a block's operands into shared memory (GPU)"),
    Pass("schedule", "wgmma", "multiplies by warpgroups in place of warps (Hopper)"),
    Pass("schedule", "pack_operands", "copies an operand in the order of the tiles"),
    Pass("schedule", "coalesce_stores", "writes short rows through shared memory (GPU)"),
    Pass("schedule", "nest_long_sums", "nests long sums, for the promised accuracy", is_optional=False),
    Pass("schedule", "unmask_interiors", "runs the threads away from the edges without masks (GPU)"),
    Pass("schedule", "whole_groups", "fetches aligned groups for a stencil, and guards afterwards (GPU)"),
    Pass("schedule", "vector_access", "moves neighbouring elements in one access"),
    Pass("schedule", "prefetch", "asks early for the memory of large arrays"),
    Pass("schedule", "unroll_loops", "unrolls the innermost loops (GPU)"),
    # For each loop of the plan.
    Pass("loop", "loop_graphs", "replays a loop of short launches as one CUDA graph (GPU)"),
    # For each routine that is not compiled yet.
    Pass("routine", "lower", "turns the tiled graph into the loop IR", is_optional=False),
    Pass("routine", "unmask_interiors", "runs the iterations away from the edges without masks (CPU)"),
    Pass("routine", "share_rows", "reads each lane's short row once, in place of a gather for each column (CPU)"),
    Pass("routine", "join_calls", "overlaps a tile's calls of one function, in one wide call (CPU)"),
    Pass("routine", "emit", "writes LLVM text, which becomes machine code or PTX", is_optional=False),
)


def is_declined(steps: StepList, one: Pass, nest: Nest) -> bool:
    """Whether tuning has switched it off here. Every plan must agree on what runs on tensor cores, and how."""
    if not steps.is_tunable or not one.is_optional or one.name in ("tile", "fix_small_sizes"):
        return False
    if one.run in (share_operand, share_across_products, tensor_cores, scatter_in_panels):
        return False
    if any(node.detail.stable and is_long_reducer(node) for node in steps.stats(nest).binders):
        return False
    return steps.choose(f"pass {one.name}", nest, False, lambda: {"off": True})


def run_stage(steps: StepList, stage: str, nest: Nest) -> Nest | None:
    """The nest as the passes leave it, or None once one has planned it."""
    for one in PASSES:
        if one.stage != stage or not one.run or (one.is_optional and not steps.allows(one.name)):
            continue
        if is_declined(steps, one, nest):
            continue
        place = len(steps.fired)  # a pass is listed before those of the nests that it leaves
        try:
            result = one.run(steps, nest)
        except Exception as error:
            error.add_note(f"in the pass {one.name}, on the nest {nest.name}")
            raise
        if result is False or result == nest:
            continue
        steps.fired.insert(place, FiredPass(one.name, nest.name))
        if isinstance(result, bool):
            return None
        steps.verify(nest := result, one.name)
    return nest


def simplified(steps: StepList, nest: Nest) -> Nest:
    return run_stage(steps, "simplify", nest) or nest


def plan_program(steps: StepList, nests: Sequence[TracedNest]) -> None:
    steps.upcoming.extend(nests)
    while steps.upcoming:
        nest, steps.may_use_atomics = steps.upcoming.popleft()
        steps.verify(nest, "trace")
        nest = run_stage(steps, "resolve", nest) or nest
        stats = steps.stats(nest)
        steps.budget = scratch_budget(steps, stats)
        if stats.work >= steps.tuning.least_tuned_work:
            nest = simplified(steps, nest)
        if left := run_stage(steps, "dispatch", nest):
            before = len(steps.steps)
            steps.add(left)
            if is_fill(left) and len(steps.steps) == before + 1:
                steps.starts[left.effects[0].buffer] = steps.steps[-1], left.effects[0].value


def is_fill(nest: Nest) -> bool:
    """Whether it only sets a whole array to a constant."""
    store, *others = nest.effects
    is_plain = not others and store.op == "store" and not store.axes and store.mask is TRUE
    return (
        is_plain and store.value.op in ("const", "absent") and surely_equal(volume(nest.outer), store.buffer.last + 1)
    )


def plan_nest(steps: StepList, nest: Nest) -> None:
    steps.verify(nest, "the pass that left this nest")
    work = steps.stats(nest).work
    is_tuned = (
        max(work, steps.tuning.serial_weight * work / nominal_volume(nest.outer)) >= steps.tuning.least_tuned_work
    )
    if left := run_stage(steps, "nest", nest) if is_tuned else nest:
        stats = steps.stats(left)
        plan_scheduled(steps, stats, steps.target.plain_schedule(stats))
