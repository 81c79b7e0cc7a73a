"""Frees a scatter of races on a GPU: by atomics, by a thread for each destination, or in fixed point.

    y[at[e]] += x[e]  ->  top[at[e]] max= |x[e]|; n[at[e]] += digits(x[e] / top[at[e]]); y[r] += n[r] * top[r]

Precondition: floats are added atomically only where the contract allows it. Integer sums, minima and maxima do not
depend on their order. In fixed point, terms that are not finite go straight to the destination.
"""

from __future__ import annotations

import math

from ..graph.arithmetic import compute, conjoin, convert
from ..graph.build import load_node
from ..graph.nodes import Axis, Buffer, LoadInfo, Nest, Node, constant, nominal_volume, size_node
from ..graph.rewrite import with_detail
from ..passes.long_scatter import combine_into, in_few_blocks
from ..passes.scatter import is_long_sum, plan_accurately, private_copies, with_parts
from ..passes.sparse_scatter import with_loops_parallel
from ..schedule.nest_stats import NestStats
from ..schedule.schedule import ceil_div
from ..schedule.steps import StepList
from ..sizes.symbolic import magnitude_of, nominal
from .shared_scatter import plan_in_shared_memory


def plan_gpu_scatter(steps: StepList, stats: NestStats) -> None:
    nest, update = stats.nest, stats.nest.effects[0]
    if steps.may_use_atomics or update.detail.combine not in ("sum", "prod") or "int" in update.buffer.dtype:
        if plan_in_shared_memory(steps, with_loops_parallel(nest)):
            return
        if copies := copies_against_contention(steps, nest):
            add_atomically_to_copies(steps, nest, copies, is_long_sum(nest.effects[0]))
        else:
            plan_accurately(steps, stats, add_atomically)
    elif update.detail.combine == "prod":  # which has no fixed point
        add_in_order(steps, nest)
    elif (
        nominal_volume(nest.outer) >= steps.tuning.enough_owners
        or nominal_volume(update.axes) <= steps.tuning.short_owned_loop
    ):
        plan_accurately(steps, stats, add_in_order)
    else:
        add_in_fixed_point(steps, nest)


def add_in_order(steps: StepList, nest: Nest) -> None:
    """Each thread owns the elements that it adds to. Counts need no order, and have few owners."""
    if nest.effects[0].value.dtype == "int64":
        return add_atomically(steps, nest)
    steps.add(nest._replace(effects=tuple(with_detail(effect, ordered=True) for effect in nest.effects)))


def copies_against_contention(steps: StepList, nest: Nest) -> int:
    """How many copies of the destination to spread the atomics over; 0 where they do not pay."""
    update = nest.effects[0]
    terms, size = nominal_volume([*nest.outer, *update.axes]), max(nominal(update.buffer.last) + 1, 1)
    copies = min(terms // (64 * size), steps.tuning.uncontended_elements // size)
    return (
        copies
        if update.axes
        and copies >= 4
        and steps.allows("private_copies")
        and steps.is_worthwhile(terms, steps.tuning.contended_scatter_launches)
        else 0
    )


def add_atomically(steps: StepList, nest: Nest) -> None:
    """Plans a scatter that adds atomically, in the precision of its destination."""
    if nest.effects[0].detail.combine != "compensated" and (copies := copies_against_contention(steps, nest)):
        add_atomically_to_copies(steps, nest, copies, is_wide=False)
    else:
        steps.add(in_few_blocks(steps, with_loops_parallel(nest)))


def add_atomically_to_copies(steps: StepList, nest: Nest, copies: int, is_wide: bool) -> None:
    update = nest.effects[0]
    copy = compute("remainder", compute("quotient", update.axes[0], 32), size_node(("copies", update.buffer), copies))
    with private_copies(steps, nest, copy, copies, is_wide) as effects:
        steps.add(in_few_blocks(steps, with_loops_parallel(nest._replace(effects=effects))))


def add_in_fixed_point(steps: StepList, nest: Nest) -> None:
    """Integer sums do not depend on their order. Each destination takes its scale from its largest term."""
    target, name = nest.effects[0].buffer, nest.name
    dtype = target.dtype
    terms = min(magnitude_of(math.prod(axis.extent for axis in nest.effects[0].axes)), 2**36).bit_length()
    bits, precision, tiny = 61 - terms, 24 if dtype == "float32" else 53, 2.0 ** (-126 if dtype == "float32" else -1022)
    largest = Buffer(f"{name}_largest", dtype, 0, target.last)
    places = [size_node(("digit", largest, n), n * (target.last + 1)) for n in range(ceil_div(terms + precision, bits))]
    digits = Buffer(f"{name}_digits", "int64", 0, places[-1].low + target.last)
    radix = convert(size_node(("radix", largest), 2**bits), dtype)

    def scale(offset: Node, mask: Node) -> Node:
        return compute("max", compute("binade", load_node(LoadInfo(largest), offset, mask)), constant(tiny, dtype))

    measure, add = [], []
    for update in nest.effects:
        value, offset, mask = update.value, update.offset, update.mask
        size = compute("abs", value)
        finite = compute("lt", size, constant(math.inf, dtype))
        counts = conjoin(mask, finite, compute("ne", value, constant(0, dtype)))
        measure.append(with_parts(update, size, offset, counts, largest, "max"))
        measure.append(with_parts(update, value, offset, conjoin(mask, compute("not", finite)), target, "sum"))
        rest = compute("div", value, scale(offset, counts))
        for place in places:
            rest = compute("mul", rest, radix)
            whole = compute("round", rest)
            add.append(with_parts(update, whole, compute("add", place, offset), counts, digits, "sum"))
            rest = compute("sub", rest, whole)
    steps.fill(f"{name}_clear", [largest], 0)
    steps.fill(f"{name}_clear", [digits], 0)
    add_atomically(steps, Nest(f"{name}_measure", nest.outer, tuple(measure)))
    add_atomically(steps, Nest(name, nest.outer, tuple(add)))
    element, total = Axis("k", target.last + 1), constant(0, dtype)
    for place in reversed(places):
        digit = load_node(LoadInfo(digits), compute("add", place, element))
        total = compute("div", compute("add", total, convert(digit, dtype)), radix)
    combine_into(steps, name, target, element, "add", compute("mul", total, scale(element, conjoin())))
