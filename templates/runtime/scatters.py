"""Makes parallel an update whose subscripts may collide, so that its bits never depend on timing.

Only where the contract allows it does a GPU add floats atomically.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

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
    load_node,
    rebind,
    reducer,
    size_node,
    store_node,
    strides_of,
    substituted,
    volume,
    with_detail,
)
from .steps import StepList
from .survey import Survey
from .tiling import Strip, steps_over

ENOUGH_GPU_OWNERS, SHORT_GPU_LOOP = 2**16, 32
UNCONTENDED = 2**17  # elements, over which a GPU's atomics no longer queue
OWNED_ELEMENTS = 4096  # in one run of the destination that a CPU thread owns


def with_parts(update: Node, value: Node, offset: Node, mask: Node, target: Buffer, combine: str) -> Node:
    over = update.detail._replace(target=target, combine=combine)
    return binder("update", over, convert(value, target.dtype), offset, mask, update.args[3:])


def plan_scatter(steps: StepList, survey: Survey, atomic: bool) -> None:
    if steps.device == "cuda":
        plan_gpu_scatter(steps, survey.nest, atomic)
    else:
        plan_cpu_scatter(steps, survey.nest, survey.work)


def plan_gpu_scatter(steps: StepList, nest: Nest, atomic: bool) -> None:
    over = nest.effects[0].detail
    if atomic or over.combine != "sum" or "int" in over.target.dtype:
        copies = min(
            volume([*nest.outer, *over.axes]) // (64 * max(over.target.last + 1, 1)),
            UNCONTENDED // max(over.target.last + 1, 1),
        )
        if over.axes and copies >= 4 and steps.is_worthwhile(volume([*nest.outer, *over.axes]), 0.02):
            copy = compute(
                "remainder", compute("quotient", over.axes[0], 32), size_node(("copies", over.target), copies)
            )
            with private_copies(steps, nest, copy, copies, over.target.dtype) as effects:
                steps.add(with_loops_parallel(nest._replace(effects=effects)))
        else:
            steps.add(with_loops_parallel(nest))
    elif volume(nest.outer) >= ENOUGH_GPU_OWNERS or volume(over.axes) <= (SHORT_GPU_LOOP if steps.tuning_floor else 2):
        steps.add(nest._replace(effects=tuple(with_detail(effect, ordered=True) for effect in nest.effects)))
    else:
        add_in_fixed_point(steps, nest)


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
    digits = [Buffer(f"{name}_digits", "int64", 0, target.last) for _ in range(steps_over(terms + precision, bits))]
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
        for digit in digits:
            rest = compute("mul", rest, radix)
            whole = compute("round", rest)
            add.append(with_parts(update, whole, offset, counts, digit, "sum"))
            rest = compute("sub", rest, whole)
    steps.fill(f"{name}_clear", [largest, *digits], 0)
    steps.add(with_loops_parallel(Nest(f"{name}_measure", nest.outer, tuple(measure))))
    steps.add(with_loops_parallel(Nest(name, nest.outer, tuple(add))))
    element, total = Axis("k", target.last + 1), constant(0, dtype)
    for digit in reversed(digits):
        total = compute("div", compute("add", total, convert(load_node(Reach(digit), element), dtype)), radix)
    combine_into(steps, name, target, element, "add", compute("mul", total, scale(element, conjoin())))


def combine_into(steps: StepList, name: str, target: Buffer, element: Axis, op: str, value: Node) -> None:
    before = convert(load_node(Reach(target, volatile=True), element), value.dtype)
    steps.add(Nest(f"{name}_merge", (element,), (store_node(target, element, compute(op, before, value)),)))


def plan_cpu_scatter(steps: StepList, nest: Nest, work: float) -> None:
    update, cores = nest.effects[0], os.cpu_count() or 1
    over, strides = update.detail, strides_of(update.args[1])
    side_by_side = volume(axis for axis in nest.outer if abs(strides.get(axis) or 0) <= 2)
    owners = volume(nest.outer) // min(side_by_side, 128)
    first = over.axes[0] if over.axes and over.axes[0].exact else None
    copies = min(
        volume(nest.outer) * volume(over.axes) // (8 * max(over.target.last + 1, 1)), first.extent if first else 0, 64
    )
    if not over.axes or owners >= 2 * cores or not steps.is_worthwhile(work, 4):
        steps.add(nest)
    elif first and copies >= 2 and over.target.nbytes <= 2**20:
        add_to_private_copies(steps, nest, first, copies)
    else:
        steps.add(with_destination_shared_out(nest, 1 << min(cores, 16).bit_length() - 1, steps.tuning_floor))


def add_to_private_copies(steps: StepList, nest: Nest, axis: Axis, copies: int) -> None:
    over, length = nest.effects[0].detail, steps_over(axis.extent, copies)
    piece = Axis("copy", steps_over(axis.extent, length), "block")
    strip = Strip(axis, piece, size_node(("length", piece), length))
    is_float_sum = over.combine == "sum" and "float" in over.target.dtype  # one bin may take every term
    with private_copies(steps, nest, piece, piece.extent, "float64" if is_float_sum else over.target.dtype) as effects:
        steps.add(Nest(nest.name, (piece, *nest.outer), tuple(map(strip.guarded_piece, effects))))


@contextmanager
def private_copies(steps: StepList, nest: Nest, copy: Node, count: int, dtype: str) -> Iterator[tuple[Node, ...]]:
    """Gives the updates aimed at copy number `copy` of a small destination, and then merges the copies."""
    target, op = nest.effects[0].detail.target, nest.effects[0].detail.combine
    size = size_node(("size", target), target.last + 1)
    private = Buffer(f"{nest.name}_copies", dtype, 0, count * size.low - 1)
    steps.fill(f"{nest.name}_clear", [private], identity_of(op, dtype).detail)
    base = compute("mul", copy, size)
    yield tuple(with_parts(e, e.args[0], compute("add", base, e.args[1]), e.args[2], private, op) for e in nest.effects)
    element, number = Axis("k", size.low), Axis("copy", count)
    total = reducer(op, [number], load_node(Reach(private), compute("add", compute("mul", number, size), element)))
    combine_into(steps, nest.name, target, element, "add" if op == "sum" else op, total)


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
