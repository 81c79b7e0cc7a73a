"""Frees a scatter of races on a CPU: each block gets its own copy of the destination, or its own rows.

    y[at[e]] += x[e]  ->  for each owner: y[at[e]] += x[e] where at[e] // run % owners == owner

Precondition: copies need a first loop of fixed extent, which is cut among them. Owners need nothing, since each goes
through all the terms in order. Neither choice depends on the number of threads.
"""

from __future__ import annotations

from ..graph.affine import affine
from ..graph.arithmetic import compute
from ..graph.build import rebind
from ..graph.nodes import SMALL_EXTENT, Axis, Nest, nominal_volume, size_node
from ..graph.rewrite import at_origin, with_detail
from ..passes.scatter import is_long_sum, plan_accurately, private_copies
from ..schedule.nest_stats import NestStats
from ..schedule.schedule import ceil_div
from ..schedule.steps import StepList
from ..schedule.tiling import Strip
from ..sizes.symbolic import nominal


def plan_cpu_scatter(steps: StepList, stats: NestStats) -> None:
    nest = stats.nest
    if copies := copies_for_threads(steps, stats):
        add_to_private_copies(steps, nest, copies, is_long_sum(nest.effects[0], copies))
    else:
        plan_accurately(steps, stats, add_on_cpu)


def has_too_few_owners(steps: StepList, stats: NestStats) -> bool:
    """Whether the parallel axes leave cores idle, and the work is worth sharing out in another way."""
    nest, update = stats.nest, stats.nest.effects[0]
    strides = affine(update.offset).strides
    side_by_side = nominal_volume(axis for axis in nest.outer if abs(strides.get(axis) or 0) <= 2)
    # Where each element has a subscript of its own, a block needs no whole vectors, only a cache line to itself.
    is_elementwise = all(strides.get(axis, 0) is None for axis in nest.outer)
    owners = nominal_volume(nest.outer) // min(side_by_side, 8 if is_elementwise else 128)
    return (
        bool(update.axes)
        and owners < 2 * steps.target.processors
        and steps.is_worthwhile(stats.work, steps.tuning.shared_scatter_launches)
    )


def copies_for_threads(steps: StepList, stats: NestStats) -> int:
    """How many private copies of the destination to make; 0 where they do not pay."""
    nest, update, tuning = stats.nest, stats.nest.effects[0], steps.tuning
    if not has_too_few_owners(steps, stats) or not update.axes[0].exact or not steps.allows("private_copies"):
        return 0
    turns = nominal_volume([*nest.outer, *update.axes]) // max(nominal(update.buffer.last) + 1, 1)
    nbytes = max(nominal(update.buffer.nbytes), 1)
    copies = min(turns // 8, tuning.most_private_copies) if nbytes <= tuning.largest_private_copy else 0
    if has_short_rows(nest):  # a copy for each core costs less than the mispredicted tests of owners
        room = max(tuning.private_copies_bytes, sum(access.footprint for access in stats.accesses))
        copies = max(copies, min(steps.target.processors, 2 * turns, room // (2 * nbytes)))
    copies = min(copies, nominal(update.axes[0].extent))
    return copies if copies >= 2 else 0


def has_short_rows(nest: Nest) -> bool:
    return nominal_volume(nest.outer) <= SMALL_EXTENT


def add_on_cpu(steps: StepList, nest: Nest) -> None:
    """Plans a scatter that adds in the precision of its destination."""
    stats = steps.stats(nest)
    if nest.effects[0].detail.combine != "compensated" and (copies := copies_for_threads(steps, stats)):
        add_to_private_copies(steps, nest, copies, is_wide=False)
    elif has_too_few_owners(steps, stats) and not is_small_step(steps, nest):
        owners = 1 << min(steps.target.processors, 16).bit_length() - 1
        steps.add(with_destination_shared_out(nest, owners, steps.tuning.owned_elements))
    else:
        steps.add(nest)


def is_small_step(steps: StepList, nest: Nest) -> bool:
    """Whether it is a loop's scatter of single numbers into the cache, all of whose work each owner would repeat."""
    return (
        bool(steps.depth)
        and not nest.outer
        and nominal(nest.effects[0].buffer.nbytes) <= steps.tuning.largest_private_copy
    )


def add_to_private_copies(steps: StepList, nest: Nest, copies: int, is_wide: bool) -> None:
    axis = nest.effects[0].axes[0]
    length = ceil_div(axis.extent, copies)
    piece = Axis("copy", ceil_div(axis.extent, length), "block")
    strip = Strip(axis, piece, size_node(("length", piece), length))
    with private_copies(steps, nest, piece, piece.extent, is_wide) as effects:
        steps.add(Nest(nest.name, (piece, *nest.outer), tuple(map(strip.guarded_piece, effects))))


def with_destination_shared_out(nest: Nest, owners: int, run: int) -> Nest:
    """Every block goes through all the terms, in order, and takes those that land in its own runs."""
    owner, effects = Axis("owner", owners, "block"), []
    for update in nest.effects:
        linear = [axis for axis, stride in affine(update.offset).strides.items() if stride and axis in nest.outer]
        row = at_origin(update.offset, linear)
        is_own = compute("eq", compute("remainder", compute("quotient", row, run), owners), owner)
        effects.append(with_detail(rebind(update, update.axes, update.counts, is_own), ordered=True))
    return Nest(nest.name, (owner, *nest.outer), tuple(effects))
