"""Frees an update whose subscripts may collide of races, so that its bits never depend on timing.

Each device picks its way in its own `scatter.py`. These are the rewrites that both use:

    y[at[e]] += x[e]  ->  y[r] += sum[e if at[e] == r](x[e])                        filtered_sums
    y[at[e]] += x[e]  ->  copy[c(e), at[e]] += x[e]; y[r] += sum[c](copy[c, r])     private_copies

Precondition: a filtered sum needs a single sum or product over a rectangle, into whole rows of a dense array that it
does not read. Copies start at the identity, and are merged in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..graph.affine import affine
from ..graph.arithmetic import compute, conjoin, convert, identity_of
from ..graph.build import binder, load_node, reducer
from ..graph.nodes import Axis, Buffer, LoadInfo, Nest, Node, is_rectangular, size_node, volume
from ..graph.rewrite import at_origin
from ..graph.wide_sums import is_too_long
from ..lower.accumulators import COMBINERS
from ..schedule.nest_stats import NestStats
from ..schedule.steps import ScratchArray, StepList
from .long_scatter import ScatterPlanner, WideArray, combine_into, most_terms, plan_long_scatter


def with_parts(update: Node, value: Node, offset: Node, mask: Node, target: Buffer, combine: str) -> Node:
    over = update.detail._replace(target=target, combine=combine)
    return binder("update", over, convert(value, target.dtype), offset, mask, update.counts)


def plan_scatter(steps: StepList, stats: NestStats) -> bool:
    if stats.nest.effects[0].op != "update":
        return False
    steps.target.plan_scatter(steps, stats)
    return True


def is_long_sum(update: Node, copies: int = 1) -> bool:
    """Whether one element, in one of the copies, may take more terms than a plain sum can."""
    return update.detail.combine == "sum" and is_too_long(most_terms(update) // copies, update.value.dtype)


def plan_accurately(steps: StepList, stats: NestStats, plan: ScatterPlanner) -> None:
    if is_long_sum(stats.nest.effects[0]):
        plan_long_scatter(steps, stats, plan)
    else:
        plan(steps, stats.nest)


def plan_as_filtered_sums(steps: StepList, stats: NestStats) -> bool:
    """Each of a few rows takes the sum of the terms that land in it, and nothing collides."""
    nest = stats.nest
    update, pitch = nest.effects[0], volume(nest.outer)
    if update.op != "update" or not steps.is_worthwhile(stats.work, steps.tuning.filtered_sums_launches):
        return False
    value, offset, mask = update.value, update.offset, update.mask
    strides, (count, rest) = affine(offset).strides, divmod(update.buffer.last + 1, max(pitch, 1))
    outer = sorted(nest.outer, key=lambda axis: -(strides.get(axis) or 0))
    start = at_origin(offset, outer)
    is_dense = all(strides.get(axis) == volume(outer[place + 1 :]) for place, axis in enumerate(outer))
    op = update.detail.combine
    is_plain = len(nest.effects) == 1 and op in ("sum", "prod") and is_rectangular(update) and not update.volatile
    most = steps.tuning.most_filtered_rows_if_atomic if steps.may_use_atomics else steps.tuning.most_filtered_rows
    are_few = 0 < count <= most and volume(update.axes) >= 8 * count
    if not (is_plain and is_dense and are_few and not rest and affine(start).divisor % pitch == 0):
        return False
    row, element = Axis("row", count), Axis("k", update.buffer.last + 1)
    lands = conjoin(mask, compute("eq", start, compute("mul", row, size_node(("pitch", row), pitch))))
    total = reducer(op, update.axes, convert(value, "int64") if "int" in value.dtype else value, lands)
    sums = ScratchArray(f"{nest.name}_rows", total, [row, *outer])
    steps.add(Nest(nest.name, (row, *outer), (sums.store(total),)))
    combine_into(steps, nest.name, update.buffer, element, COMBINERS[op], sums.flattened(element).load())
    return True


@contextmanager
def private_copies(steps: StepList, nest: Nest, copy: Node, count: int, is_wide: bool) -> Iterator[tuple[Node, ...]]:
    """Gives the updates aimed at copy number `copy` of their first destination, and then merges the copies."""
    steps.record("private_copies", nest.name)
    target, op = nest.effects[0].buffer, nest.effects[0].detail.combine
    size = size_node(("size", target), target.last + 1)
    element, number = Axis("k", size.low), Axis("copy", count)
    base, place = compute("mul", copy, size), compute("add", compute("mul", number, size), element)
    if is_wide:
        wide = WideArray(steps, nest.name, target.dtype, count * size.low)
        yield tuple(wide.aimed(e, compute("add", base, e.offset)) for e in nest.effects)
        share = wide.total(place)
    else:
        private = Buffer(f"{nest.name}_copies", target.dtype, 0, count * size.low - 1)
        steps.fill(f"{nest.name}_clear", [private], identity_of(op, target.dtype).literal)
        yield tuple(
            with_parts(e, e.value, compute("add", base, e.offset), e.mask, private, op) if e.buffer is target else e
            for e in nest.effects
        )
        share = load_node(LoadInfo(private), place)
    combine_into(steps, nest.name, target, element, COMBINERS[op], reducer(op, [number], share))
