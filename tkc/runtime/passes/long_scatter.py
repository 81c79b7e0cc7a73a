"""Keeps a scatter accurate however many terms land in one place, by adding those into wide sums.

    y[row[e], d] += x[e, d]      becomes      count[row[e]] += 1
                                              y[row[e], d] += x[e, d]            where the count is small
                                              wide[slot[row[e]], d] += x[e, d]   elsewhere, if there is any such row
                                              y[r, d] += wide[slot[r], d]

Where counting would cost as much as it saves, every term goes to a wide copy of the destination.

Precondition: the effects are sums of floats into one array, which they do not read; and if there are two, they are
the parts of a complex number. A count is only ever too high, which costs time and no accuracy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..graph.affine import affine, exact_quotient
from ..graph.arithmetic import compute, conditions_of, conjoin, convert
from ..graph.build import binder, load_node, previous_value, rebind, set_flag_node, store_node, update_node
from ..graph.guards import unreported
from ..graph.nodes import (
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Buffer,
    LoadInfo,
    Nest,
    Node,
    constant,
    graph_nodes,
    nominal_volume,
    size_node,
    volume,
)
from ..graph.rewrite import at_origin, substituted, transform
from ..graph.wide_sums import LONGEST_PLAIN_SUM, narrowed
from ..schedule.nest_stats import NestStats
from ..schedule.schedule import ceil_div
from ..schedule.steps import StepList
from ..schedule.tiling import Strip, under
from ..sizes.symbolic import common_divisor, least, nominal
from ..tuning import Tuning
from .running_sums import plan_sequences

ScatterPlanner = Callable[[StepList, Nest], None]  # makes a scatter free of races


def most_terms(update: Node) -> int:
    """The most terms that can land in one element."""
    return math.prod(axis.extent for axis in update.axes)


class WideArray:
    """Cleared room for `size` wide sums of terms in `dtype`."""

    def __init__(self, steps: StepList, name: str, dtype: str, size: int) -> None:
        self.width = 1 if dtype == "float32" else 2
        self.buffer = Buffer(f"{name}_wide", "float64", 0, self.width * size - 1)
        steps.fill(f"{name}_clear", [self.buffer], 0)

    def aimed(self, update: Node, element: Node, mask: Node = TRUE) -> Node:
        """The update, with its term going to `element` of this array, and only where `mask` holds too."""
        over = update.detail._replace(target=self.buffer, combine="sum" if self.width == 1 else "compensated")
        value, offset = convert(update.value, "float64"), compute("mul", element, self.width)
        return binder("update", over, value, offset, conjoin(update.mask, mask), update.counts)

    def total(self, element: Node, mask: Node = TRUE) -> Node:
        offsets = (compute("add", compute("mul", element, self.width), part) for part in range(self.width))
        return narrowed(tuple(load_node(LoadInfo(self.buffer), offset, mask) for offset in offsets))


def combine_into(steps: StepList, name: str, target: Buffer, element: Axis, op: str, value: Node) -> None:
    before = convert(steps.take_start(target) or load_node(LoadInfo(target, volatile=True), element), value.dtype)
    steps.add(Nest(f"{name}_merge", (element,), (store_node(target, element, compute(op, before, value)),)))


def plan_long_scatter(steps: StepList, stats: NestStats, plan: ScatterPlanner) -> None:
    nest, target = stats.nest, stats.nest.effects[0].buffer
    if (
        target.nbytes
        and not steps.gate
        and steps.is_worthwhile(stats.work + 8 * nominal(target.last), steps.tuning.counted_scatter_launches)
        and (rows := rows_to_count(nest, steps.tuning))
    ):
        return plan_with_counts(steps, nest, rows, plan)
    wide, element = WideArray(steps, nest.name, target.dtype, target.last + 1), Axis("k", target.last + 1)
    plan(steps, nest._replace(effects=tuple(wide.aimed(update, update.offset) for update in nest.effects)))
    combine_into(steps, nest.name, target, element, "add", wide.total(element))


class CountedRows(NamedTuple):
    """The destination as runs of `pitch` elements, each with a count that bounds the terms of all its elements."""

    pitch: int
    number: Node  # of the run that a term lands in
    lands: Node  # holds at least wherever a term is added, and only where the run exists
    outer: tuple[Axis, ...]  # the parallel axes that do not just move along a run


def rows_to_count(nest: Nest, tuning: Tuning) -> CountedRows | None:
    """Divides the destination into rows to count. Gives None if counting is dear, or if most rows must be crowded."""
    update = nest.effects[0]
    (offset, mask), size = (update.offset, update.mask), update.buffer.last + 1
    strides, in_counts = affine(offset).strides, frozenset().union(*(count.free for count in update.counts))
    along = {axis: stride for axis in nest.outer if (stride := strides.get(axis) or 0) > 0 and axis not in in_counts}
    while True:
        start = at_origin(offset, along)
        pitch = common_divisor(affine(start).divisor, size)
        if sum(stride * (axis.extent - 1) for axis, stride in along.items()) < pitch:
            break
        del along[max(along, key=along.__getitem__)]
    outer = tuple(axis for axis in nest.outer if axis not in along)
    mean = nominal_volume([*outer, *update.axes]) * nominal(pitch) / nominal(size)
    room = LONGEST_PLAIN_SUM[update.value.dtype] / mean  # how many rows would fill one count
    group = (
        1 << max(int(min(room / 8, tuning.short_row_group / nominal(pitch))), 1).bit_length() - 1 if pitch < 16 else 1
    )
    conditions = [condition for condition in conditions_of(mask) if condition.free.isdisjoint(along)]
    is_dear = any(node.is_reducer for node in graph_nodes([start, *conditions, *update.counts]))
    # Terms in single precision that meet most of the short rows are added wide as quickly as they are counted.
    is_needless = update.value.dtype == "float32" and pitch < tuning.shortest_counted_row and 2 * mean > nominal(pitch)
    if is_dear or is_needless or room < 1 or pitch * group < tuning.shortest_counted_row:
        return None
    row = exact_quotient(start, pitch)
    exists = conjoin(compute("ge", row, 0), compute("lt", row, size_node(("rows", update), size // pitch)))
    return CountedRows(pitch * group, compute("quotient", row, group), conjoin(*conditions, exists), outer)


def plan_with_counts(steps: StepList, nest: Nest, rows: CountedRows, plan: ScatterPlanner) -> None:
    update, name = nest.effects[0], nest.name
    target, longest = update.buffer, LONGEST_PLAIN_SUM[update.value.dtype]
    row = Axis("row", ceil_div(target.last + 1, rows.pitch))
    counts, flag = Buffer(f"{name}_counts", "int64", 0, row.extent - 1), steps.new_flag(f"{name}_is_crowded")

    def is_crowded(number: Node, mask: Node = TRUE) -> Node:
        return compute("gt", load_node(LoadInfo(counts), number, mask), longest)

    steps.fill(f"{name}_clear", [counts], 0)
    one = binder("update", BinderInfo(update.axes, counts, "sum"), constant(1), rows.number, rows.lands, update.counts)
    plan(steps, Nest(f"{name}_count", rows.outer, transform([one], unreported)))
    steps.add(Nest(f"{name}_flag", (row,), (set_flag_node(flag, is_crowded(row)),)))
    is_flagged = compute("ne", load_node(LoadInfo(flag), ZERO), 0)

    def plan_plain_rows(may_be_crowded: Node) -> None:
        is_plain = compute("not", is_crowded(rows.number, conjoin(may_be_crowded, rows.lands)))
        plan(steps, nest._replace(effects=tuple(rebind(e, e.axes, e.counts, is_plain) for e in nest.effects)))

    if steps.target.threads_iterations or any(node.is_reducer for node in graph_nodes(nest.effects)):
        plan_plain_rows(is_flagged)
    else:  # a launch that a CPU skips costs nothing, so light terms usually need not wait for their counts
        is_clear = Buffer(f"{name}_is_clear", "int64", 0, 0)
        steps.add(Nest(f"{name}_flag", (), (store_node(is_clear, ZERO, compute("not", is_flagged)),)))
        with steps.only_if(is_clear):
            plan(steps, nest)
        with steps.only_if(flag):
            plan_plain_rows(TRUE)

    slots = least(row.extent, math.prod(axis.extent for axis in rows.outer) * most_terms(update) // longest)
    pitch = size_node(("pitch", counts), rows.pitch)
    with steps.only_if(flag):
        ranks = running_count(steps, f"{name}_rank", row, is_crowded(row))

        def moved(element: Node, number: Node, mask: Node) -> Node:
            slot = compute("sub", load_node(LoadInfo(ranks), number, mask), 1)
            return compute("add", element, compute("mul", compute("sub", slot, number), pitch))

        wide, crowded = WideArray(steps, name, target.dtype, slots * rows.pitch), is_crowded(rows.number, rows.lands)
        updates = tuple(wide.aimed(e, moved(e.offset, rows.number, rows.lands), crowded) for e in nest.effects)
        plan(steps, Nest(f"{name}_crowded", nest.outer, updates))
        within = Axis("k", rows.pitch)
        element = compute("add", compute("mul", row, pitch), within)
        mask = conjoin(is_crowded(row), compute("lt", element, size_node(("size", target), target.last + 1)))
        merge = update_node("sum", target, element, wide.total(moved(element, row, TRUE), mask), mask)
        steps.add(in_few_blocks(steps, Nest(f"{name}_merge", (row, within), (merge,))))


def running_count(steps: StepList, name: str, axis: Axis, holds: Node) -> Buffer:
    """For each point of `axis`, how often the condition holds up to there."""
    counts, turn = Buffer(name, "int64", 0, axis.extent - 1), axis.twin("scan")
    total = compute("add", previous_value(store_node(counts, turn, ZERO)), convert(holds, "int64"))
    store = store_node(counts, turn, *substituted([total], {axis: turn}))
    plan_sequences(steps, Nest(name, (), (rebind(store, [turn]),)))
    return counts


def in_few_blocks(steps: StepList, nest: Nest) -> Nest:
    """Updates that seldom run on a GPU: each thread takes a stretch of the longest parallel axis."""
    threads = nominal(volume([*nest.outer, *nest.effects[0].axes])) if nest.outer else 0
    if not steps.target.threads_iterations or not steps.gate or threads <= steps.tuning.fallback_threads:
        return nest
    axis = max(nest.outer, key=lambda axis: nominal(axis.extent))
    length = min(ceil_div(threads, steps.tuning.fallback_threads), nominal(axis.extent))
    piece = Axis(axis.name, ceil_div(axis.extent, length))
    strip = Strip(axis, piece, size_node(("length", piece), length))
    effects = tuple(strip.guarded_piece(under([axis], [axis.count], effect)) for effect in nest.effects)
    return Nest(nest.name, tuple(piece if other is axis else other for other in nest.outer), effects)
