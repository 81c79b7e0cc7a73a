"""Turns the factors of a product into loads that a block can copy 16 bytes at a time.

    exp(x[i, k])  ->  e[i, k] = half(exp(x[i, k])), with each row padded to a multiple of 8

Precondition: a factor is read where it lies only if it is an aligned array of the dtype, contiguous along the last axis
of a group, whose mask is the same for each eight neighbours. It may be gathered or padded along any other axis.
The offset and the mask of a copy hold no reducer, since a stage takes each reducer for a product or a fold.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...graph.affine import affine
from ...graph.arithmetic import compute, conditions_of, conjoin, convert
from ...graph.build import load_node
from ...graph.divisions import with_divisions_simplified
from ...graph.evaluation import Evaluation
from ...graph.guards import with_tail_guard
from ...graph.nodes import (
    TRUE,
    Axis,
    LoadInfo,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_access,
    is_known,
    nominal_volume,
    volume,
)
from ...graph.rewrite import at_origin, substituted, transform, with_args, with_detail, with_mask
from ...loops.tiles import CHUNK
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from ...sizes.symbolic import is_symbolic, nominal, surely_divides
from .chains import reducers_in
from .products import NOTHING, as_read, factor_dtype
from .shapes import TileUse
from .stage import fragment_axis


def least_strides(roots: Iterable[Node]) -> dict[Axis, int]:
    """How closely the largest array of any root holds the neighbours along each axis."""
    found: dict[Axis, int] = {}
    for root in roots:
        below = graph_nodes([root], lambda node: not node.is_reducer)
        if accesses := [root] if is_access(root) else list(filter(is_access, below)):
            largest = max(accesses, key=lambda access: nominal_volume(access.offset.free))
            for axis, stride in affine(largest.offset).rough_strides.items():
                found[axis] = min(
                    found.get(axis, 2**62), abs(nominal(stride) or mean_stride(largest.offset, axis) or 2**62)
                )
    return found


def mean_stride(offset: Node, axis: Axis) -> int | None:
    """Of an axis that is divided, rounded up."""
    offset, axis = Evaluation(nominal).of((offset, axis))
    first, last = (at_origin(substituted([offset], {axis: constant(end)})[0], offset.free) for end in (0, axis.high))
    return ceil_div(abs(last.low - first.low), max(axis.high, 1)) if is_known(first) and is_known(last) else None


class Group:
    """Axes that are taken as the one axis `flat`: the rows, the columns or the terms of a product."""

    def __init__(self, axes: Sequence[Axis], guides: Iterable[Node] = ()) -> None:
        """The axes are ordered as the arrays that the `guides` touch hold them."""
        strides = least_strides(guides)
        self.axes = sorted(axes, key=lambda axis: (-strides.get(axis, 2**62), surely_divides(CHUNK, axis.extent)))
        self.flat = axes[0] if len(axes) == 1 else Axis("*".join(axis.name for axis in self.axes), volume(axes))

    def positions(self, flat: Node, unit: int = 1) -> dict[Axis, Node]:
        """The axes at `flat * unit`, where the unit divides the last extent."""
        found: dict[Axis, Node] = {}
        for axis in self.axes[:0:-1]:
            found[axis] = compute("mul", compute("mod", flat, axis.extent // unit), unit)
            flat, unit = compute("floordiv", flat, axis.extent // unit), 1
        return found | {self.axes[0]: compute("mul", flat, unit)}

    def axes_of(self, node: Node) -> list[Axis]:
        return [self.flat] if self.flat in node.free else self.axes


class Span(NamedTuple):
    """The part of a group that a tile covers."""

    group: Group
    start: Node
    within: Axis

    def clamped(self, position: Node) -> tuple[Node, Node]:
        """A position in the tile as one in the group, held inside it; and whether it was inside."""
        flat = compute("add", self.start, position)
        inside = compute("lt", flat, self.group.flat.count)
        return flat if inside is TRUE else compute("min", flat, compute("sub", self.group.flat.count, 1)), inside


def tile_span(group: Group, number: Node, size: int) -> Span:
    return Span(group, compute("mul", number, size), fragment_axis(group.flat.name, size))


class Operand(NamedTuple):
    load: Node
    contiguous: Group


def is_copyable(load: Node, group: Group) -> bool:
    axis, buffer = group.axes[-1], load.buffer
    if not buffer.aligned or not surely_divides(CHUNK, axis.extent) or affine(load.offset).strides.get(axis) != 1:
        return False
    is_whole = surely_divides(CHUNK, buffer.first) and surely_divides(CHUNK, buffer.last + 1)
    tests = [test for test in conditions_of(load.mask) if axis in test.free]
    keep_inside = all(is_whole and test.op in ("ge", "le") and is_end_of(load, test) for test in tests)
    return keep_inside and affine(at_origin(load.offset, [axis])).alignment % CHUNK == 0


def is_end_of(load: Node, test: Node) -> bool:
    end = load.buffer.first if test.op == "ge" else load.buffer.last
    return test.left is load.offset and is_known(test.right) and test.right.low == end


def in_place(factor: Node, dtype: str, groups: Sequence[Group]) -> Operand | None:
    """The factor where it lies, or in an array that is small enough to be rounded whole."""
    load = as_read(factor, dtype)
    if load is None or reducers_in([load]):
        return None
    if load.dtype != dtype and (load.buffer.first or load.buffer.last >= 2 * volume(factor.free)):
        return None
    return next((Operand(load, group) for group in groups if is_copyable(load, group)), None)


def unmasked(factor: Node, across: Group) -> tuple[Node, Node]:
    """What is stored, and the mask that its copies take. A mask with axes of its own would multiply the array."""
    is_masked = factor.op == "select" and factor.otherwise is NOTHING and not factor.free <= factor.then.free
    if not is_masked or factor.condition.risky or reducers_in([factor.condition]):
        return factor, TRUE
    return (factor.then, factor.condition) if factor.condition.free.isdisjoint(across.axes) else (factor, TRUE)


def stored_bytes(factor: Node, dtype: str, groups: Sequence[Group]) -> int:
    """The scratch that an operand takes beyond the size of an array that is there already."""
    if in_place(factor, dtype, groups):
        return 0
    return nominal_volume(unmasked(factor, contiguous_group(factor, dtype, groups))[0].free) * (
        4 if dtype == "float32" else 2
    )


def contiguous_group(factor: Node, dtype: str, groups: Sequence[Group]) -> Group:
    """A stored factor lies as the array that it is made from."""
    if found := in_place(factor, dtype, groups):
        return found.contiguous
    strides = least_strides([factor])
    return min(groups[::-1], key=lambda group: strides.get(group.axes[-1], 2**62))


def tile_use(steps: StepList, factor: Node, groups: Sequence[Group], length: int) -> TileUse:
    """The first group is the rows or the columns."""
    return TileUse(length, contiguous_group(factor, factor_dtype(steps), groups) is groups[0])


def operand_of(
    steps: StepList, name: str, factor: Node, groups: Sequence[Group], batch: Sequence[Axis] = ()
) -> Operand:
    """Plans what must be stored first. A stored factor is read over the groups' flat axes, inside the `batch`."""
    dtype, name = factor_dtype(steps), f"{name}_operand"
    if found := in_place(factor, dtype, groups):
        load = found.load
        if load.dtype != dtype:
            element = Axis("k", load.buffer.last + 1)
            rounded = convert(load_node(LoadInfo(load.buffer), element), dtype)
            copy = steps.materialise(name, [rounded])[rounded].buffer
            load = load_node(LoadInfo(copy), load.offset, load.mask)
        return found._replace(load=load)
    across = contiguous_group(factor, dtype, groups)
    lines = next(group for group in groups if group is not across)
    padded = Axis(across.flat.name, across.flat.extent + -across.flat.extent % CHUNK)
    position, inside = Span(across, constant(0), padded).clamped(padded)
    factor, mask = (factor, TRUE) if batch else unmasked(factor, across)
    (value,) = substituted([factor], across.positions(position))
    value = convert(compute("select", inside, value, NOTHING), dtype)
    others = batch or in_order(factor.free.difference(lines.axes, across.axes))
    load = steps.materialise(name, [value], [*others, *lines.axes, padded])[value]
    pitch = affine(load.offset).strides[lines.axes[-1]] or 0
    flat = compute("add", compute("mul", lines.flat, pitch), across.flat)
    (mask,) = substituted([mask], lines.positions(lines.flat) if len(lines.axes) > 1 else {})
    return Operand(with_args(load, [compute("add", at_origin(load.offset, [*lines.axes, padded]), flat), mask]), across)


def with_constant_pitches(load: Node, axes: Iterable[Axis]) -> Node:
    """A constant distance between a thread's copies is part of their instructions, where a size needs registers."""
    moving = frozenset(axes)

    def is_fixed(node: Node) -> bool:
        return node.op == "size" and not is_symbolic(node.low)

    def rule(node: Node) -> Node:
        if node.op != "mul" or node.free.isdisjoint(moving):
            return node
        return with_args(node, [constant(arg.low) if is_fixed(arg) else arg for arg in node.args])

    return with_args(load, [transform([load.offset], rule)[0], load.mask])


def tile_load(operand: Operand, spans: Sequence[Span], others: Mapping[Axis, Node]) -> Node:
    """The operand over the axes of its tile, with zeros beyond the groups' ends. `others` gives any further axes."""
    load = with_constant_pitches(operand.load, (axis for span in spans for axis in span.group.axes_of(operand.load)))
    for group, start, within in spans:
        if group.flat not in load.free:
            (load,) = substituted([load], group.positions(group.flat))
        flat = compute("add", start, within)
        inside = compute("lt", flat, group.flat.count if start.free else group.flat.extent)
        guarded = with_args(load, with_tail_guard(load.args, group.flat, inside))
        (load,) = substituted([with_mask(guarded, conjoin(inside, guarded.mask))], {group.flat: flat})
    (load,) = with_divisions_simplified(substituted([load], others))
    across = next(span.within for span in spans if span.group is operand.contiguous)
    return with_detail(load, across=across, width=CHUNK)
