"""Makes parallel an update whose subscripts may collide, so that its bits never depend on timing.

Only where the contract allows it does a GPU add floats atomically.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from .algebra import is_rectangular
from .crowding import ScatterPlanner, WideArray, combine_into, in_few_blocks, most_terms, plan_long_scatter
from .graph import (
    NOUGHT,
    Axis,
    Buffer,
    Nest,
    Node,
    Reach,
    binder,
    compute,
    conjoin,
    constant,
    convert,
    identity_of,
    is_known,
    load_node,
    rebind,
    reducer,
    size_node,
    strides_of,
    substituted,
    volume,
    with_detail,
)
from .steps import ScratchArray, StepList
from .survey import Survey
from .tiling import Strip, steps_over
from .wide_sums import is_too_long

ENOUGH_GPU_OWNERS, SHORT_GPU_LOOP = 2**16, 32
MOST_FILTERED_ROWS = {"cpu": 8, "cuda": 64}  # a sixteenth as many where atomics would do
UNCONTENDED = 2**17  # elements, over which a GPU's atomics no longer queue
OWNED_ELEMENTS = 4096  # in one run of the destination that a CPU thread owns


def with_parts(update: Node, value: Node, offset: Node, mask: Node, target: Buffer, combine: str) -> Node:
    over = update.detail._replace(target=target, combine=combine)
    return binder("update", over, convert(value, target.dtype), offset, mask, update.args[3:])


def plan_scatter(steps: StepList, survey: Survey, atomic: bool) -> None:
    if steps.is_worthwhile(survey.work, 0.1) and plan_as_filtered_sums(steps, survey.nest, atomic):
        return
    if steps.device == "cuda":
        plan_gpu_scatter(steps, survey, atomic)
    else:
        plan_cpu_scatter(steps, survey)


def is_long_sum(update: Node, copies: int = 1) -> bool:
    """Whether one element, in one of the copies, may take more terms than a plain sum can."""
    return update.detail.combine == "sum" and is_too_long(most_terms(update) // copies, update.args[0].dtype)


def plan_accurately(steps: StepList, survey: Survey, plan: ScatterPlanner) -> None:
    if is_long_sum(survey.nest.effects[0]):
        plan_long_scatter(steps, survey, plan)
    else:
        plan(steps, survey.nest)


def plan_as_filtered_sums(steps: StepList, nest: Nest, atomic: bool) -> bool:
    """Each of a few rows takes the sum of the terms that land in it, and nothing collides."""
    update, pitch = nest.effects[0], volume(nest.outer)
    (value, offset, mask), over = update.args[:3], update.detail
    strides, (count, rest) = strides_of(offset), divmod(over.target.last + 1, max(pitch, 1))
    outer = sorted(nest.outer, key=lambda axis: -(strides.get(axis) or 0))
    (start,) = substituted([offset], dict.fromkeys(outer, NOUGHT))
    is_dense = all(strides.get(axis) == volume(outer[place + 1 :]) for place, axis in enumerate(outer))
    is_plain = len(nest.effects) == 1 and over.combine == "sum" and is_rectangular(update) and not update.volatile
    most = MOST_FILTERED_ROWS[steps.device] // (16 if atomic and steps.device == "cuda" else 1)
    are_few = 0 < count <= (most if steps.tuning_floor else 3) and volume(over.axes) >= 8 * count
    if not (is_plain and is_dense and are_few and not rest and is_multiple(start, pitch)):
        return False
    row, element = Axis("row", count), Axis("k", over.target.last + 1)
    lands = conjoin(mask, compute("eq", start, compute("mul", row, size_node(("pitch", row), pitch))))
    total = reducer("sum", over.axes, convert(value, "int64") if "int" in value.dtype else value, lands)
    sums = ScratchArray(f"{nest.name}_rows", total, [row, *outer])
    steps.add(Nest(nest.name, (row, *outer), (sums.store(total),)))
    combine_into(steps, nest.name, over.target, element, "add", sums.flattened(element).load())
    return True


def is_multiple(node: Node, factor: int) -> bool:
    if is_known(node) or factor == 1:
        return node.low % factor == 0
    multiples = [is_multiple(arg, factor) for arg in node.args] if node.op in ("mul", "add", "sub") else [False]
    return any(multiples) if node.op == "mul" else all(multiples)


def plan_gpu_scatter(steps: StepList, survey: Survey, atomic: bool) -> None:
    nest, over = survey.nest, survey.nest.effects[0].detail
    if atomic or over.combine != "sum" or "int" in over.target.dtype:
        if copies := copies_against_contention(steps, nest):
            add_atomically_to_copies(steps, nest, copies, is_long_sum(nest.effects[0]))
        else:
            plan_accurately(steps, survey, add_atomically)
    elif volume(nest.outer) >= ENOUGH_GPU_OWNERS or volume(over.axes) <= (SHORT_GPU_LOOP if steps.tuning_floor else 2):
        plan_accurately(steps, survey, add_in_order)
    else:
        add_in_fixed_point(steps, nest)


def add_in_order(steps: StepList, nest: Nest) -> None:
    """Each thread owns the elements that it adds to. Counts need no order, and have few owners."""
    if nest.effects[0].args[0].dtype == "int64":
        return add_atomically(steps, nest)
    steps.add(nest._replace(effects=tuple(with_detail(effect, ordered=True) for effect in nest.effects)))


def copies_against_contention(steps: StepList, nest: Nest) -> int:
    """0 where they do not pay."""
    over = nest.effects[0].detail
    terms, size = volume([*nest.outer, *over.axes]), max(over.target.last + 1, 1)
    copies = min(terms // (64 * size), UNCONTENDED // size)
    return copies if over.axes and copies >= 4 and steps.is_worthwhile(terms, 0.02) else 0


def add_atomically(steps: StepList, nest: Nest) -> None:
    """In the precision of the destination."""
    if nest.effects[0].detail.combine != "compensated" and (copies := copies_against_contention(steps, nest)):
        add_atomically_to_copies(steps, nest, copies, is_wide=False)
    else:
        steps.add(in_few_blocks(steps, with_loops_parallel(nest)))


def add_atomically_to_copies(steps: StepList, nest: Nest, copies: int, is_wide: bool) -> None:
    over = nest.effects[0].detail
    copy = compute("remainder", compute("quotient", over.axes[0], 32), size_node(("copies", over.target), copies))
    with private_copies(steps, nest, copy, copies, is_wide) as effects:
        steps.add(in_few_blocks(steps, with_loops_parallel(nest._replace(effects=effects))))


def with_loops_parallel(nest: Nest) -> Nest:
    axes = nest.effects[0].detail.axes
    whole = [axis for axis in axes if axis.exact]
    fresh = {axis: axis.twin() for axis in whole}
    effects = []
    for effect in nest.effects:
        kept = [(axis, count) for axis, count in zip(axes, effect.args[3:], strict=True) if axis not in fresh]
        effects.append(rebind(effect, [axis for axis, _ in kept], [count for _, count in kept]))
    return Nest(nest.name, (*nest.outer, *fresh.values()), substituted(effects, fresh))


def add_in_fixed_point(steps: StepList, nest: Nest) -> None:
    """Integer sums do not depend on their order. Each destination takes its scale from its largest term."""
    target, name = nest.effects[0].detail.target, nest.name
    dtype = target.dtype
    terms = min(math.prod(axis.extent for axis in nest.effects[0].detail.axes), 2**36).bit_length()
    bits, precision, tiny = 61 - terms, 24 if dtype == "float32" else 53, 2.0 ** (-126 if dtype == "float32" else -1022)
    largest = Buffer(f"{name}_largest", dtype, 0, target.last)
    places = [
        size_node(("digit", largest, n), n * (target.last + 1)) for n in range(steps_over(terms + precision, bits))
    ]
    digits = Buffer(f"{name}_digits", "int64", 0, places[-1].low + target.last)
    radix = convert(size_node(("radix", largest), 2**bits), dtype)

    def scale(offset: Node, mask: Node) -> Node:
        return compute("max", compute("binade", load_node(Reach(largest), offset, mask)), constant(tiny, dtype))

    measure, add = [], []
    for update in nest.effects:
        value, offset, mask = update.args[:3]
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
        digit = load_node(Reach(digits), compute("add", place, element))
        total = compute("div", compute("add", total, convert(digit, dtype)), radix)
    combine_into(steps, name, target, element, "add", compute("mul", total, scale(element, conjoin())))


def plan_cpu_scatter(steps: StepList, survey: Survey) -> None:
    nest = survey.nest
    if copies := copies_for_threads(steps, survey):
        add_to_private_copies(steps, nest, copies, is_long_sum(nest.effects[0], copies))
    else:
        plan_accurately(steps, survey, add_on_cpu)


def has_too_few_owners(steps: StepList, survey: Survey) -> bool:
    """Whether the parallel axes leave cores idle, and the work is worth sharing out in another way."""
    nest, update = survey.nest, survey.nest.effects[0]
    strides = strides_of(update.args[1])
    side_by_side = volume(axis for axis in nest.outer if abs(strides.get(axis) or 0) <= 2)
    owners = volume(nest.outer) // min(side_by_side, 128)
    return bool(update.detail.axes) and owners < 2 * (os.cpu_count() or 1) and steps.is_worthwhile(survey.work, 4)


def copies_for_threads(steps: StepList, survey: Survey) -> int:
    """0 where they do not pay."""
    nest, over = survey.nest, survey.nest.effects[0].detail
    if not has_too_few_owners(steps, survey) or not over.axes[0].exact or over.target.nbytes > 2**20:
        return 0
    copies = min(volume([*nest.outer, *over.axes]) // (8 * max(over.target.last + 1, 1)), over.axes[0].extent, 64)
    return copies if copies >= 2 else 0


def add_on_cpu(steps: StepList, nest: Nest) -> None:
    """In the precision of the destination."""
    survey = Survey(nest, "cpu")
    if nest.effects[0].detail.combine != "compensated" and (copies := copies_for_threads(steps, survey)):
        add_to_private_copies(steps, nest, copies, is_wide=False)
    elif has_too_few_owners(steps, survey):
        owners = 1 << min(os.cpu_count() or 1, 16).bit_length() - 1
        steps.add(with_destination_shared_out(nest, owners, steps.tuning_floor))
    else:
        steps.add(nest)


def add_to_private_copies(steps: StepList, nest: Nest, copies: int, is_wide: bool) -> None:
    axis = nest.effects[0].detail.axes[0]
    length = steps_over(axis.extent, copies)
    piece = Axis("copy", steps_over(axis.extent, length), "block")
    strip = Strip(axis, piece, size_node(("length", piece), length))
    with private_copies(steps, nest, piece, piece.extent, is_wide) as effects:
        steps.add(Nest(nest.name, (piece, *nest.outer), tuple(map(strip.guarded_piece, effects))))


@contextmanager
def private_copies(steps: StepList, nest: Nest, copy: Node, count: int, is_wide: bool) -> Iterator[tuple[Node, ...]]:
    """Gives the updates aimed at copy number `copy` of their first destination, and then merges the copies."""
    target, op = nest.effects[0].detail.target, nest.effects[0].detail.combine
    size = size_node(("size", target), target.last + 1)
    element, number = Axis("k", size.low), Axis("copy", count)
    base, place = compute("mul", copy, size), compute("add", compute("mul", number, size), element)
    if is_wide:
        wide = WideArray(steps, nest.name, target.dtype, count * size.low)
        yield tuple(wide.aimed(e, compute("add", base, e.args[1])) for e in nest.effects)
        share = wide.total(place)
    else:
        private = Buffer(f"{nest.name}_copies", target.dtype, 0, count * size.low - 1)
        steps.fill(f"{nest.name}_clear", [private], identity_of(op, target.dtype).detail)
        yield tuple(
            with_parts(e, e.args[0], compute("add", base, e.args[1]), e.args[2], private, op)
            if e.detail.target is target
            else e
            for e in nest.effects
        )
        share = load_node(Reach(private), place)
    combine_into(steps, nest.name, target, element, "add" if op == "sum" else op, reducer(op, [number], share))


def with_destination_shared_out(nest: Nest, owners: int, tuning_floor: int) -> Nest:
    """Every block goes through all the terms, in order, and takes those that land in its own runs."""
    owner, effects = Axis("owner", owners, "block"), []
    for update in nest.effects:
        linear = [axis for axis, stride in strides_of(update.args[1]).items() if stride and axis in nest.outer]
        (row,) = substituted([update.args[1]], dict.fromkeys(linear, NOUGHT))
        is_own = compute(
            "eq", compute("remainder", compute("quotient", row, OWNED_ELEMENTS if tuning_floor else 2), owners), owner
        )
        effects.append(with_detail(rebind(update, update.detail.axes, update.args[3:], is_own), ordered=True))
    return Nest(nest.name, (owner, *nest.outer), tuple(effects))
