"""Sums over part of a rectangle, such as `j <= i`: they are tiled like the whole, and skip the tiles without terms.

A `support` node holds conditions that need no test. As a store's mask it says where the value is needed, and as a
sum's position where its terms may differ from 0.

    sum[j in 0:i + 1](t)  ->  sum[j if j <= i](t), over the tiles that hold some j <= i

Precondition: the condition compares keys, or is linear in its axes and cannot wrap around; and every reducer over that
axis has it. A range becomes a filter only for an unordered sum, minimum or maximum whose bounds follow the parallel
axes alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .affine import affine, slack_of
from .arithmetic import compute, conditions_of, conjoin
from .nodes import (
    SMALL_EXTENT,
    TRUE,
    Axis,
    Nest,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_known,
    is_safe_load,
    new_node,
    volume,
)
from .rewrite import at_origin, transform, with_fields, with_mask

SAMPLED_POINTS = 512
NARROWEST_BAND = 128  # widths to the whole extent
NARROW_SHARE = 1 / 16
EQUAL_KEYS = 256  # that each key is taken to meet


def diagonals_of(mask: Node) -> list[Node]:
    """The conditions of a mask over several axes that bounds can decide for a whole tile."""
    parts = conditions_of(mask.operand if mask.op == "support" else mask)
    return [part for part in parts if len(part.free) > 1 and (slack_of(part) or compares_keys(part))]


def compares_keys(condition: Node) -> bool:
    """Whether it is like `doc[i] == doc[j]`: each side is a plain integer of an axis that the other lacks."""
    if condition.op not in ("eq", "lt", "le", "gt", "ge") or condition.left.dtype != "int64" or condition.volatile:
        return False
    left, right, parts = condition.left.free, condition.right.free, list(graph_nodes([condition]))
    is_plain = not any(part.is_binder or part.op in ("check", "ranked") for part in parts)
    is_apart = bool(left - right and right - left) and all(axis.exact for axis in condition.free)
    return is_plain and is_apart and any(part.op == "load" for part in parts)


def support_of(conditions: Iterable[Node]) -> Node:
    joined = conjoin(*conditions)
    return joined if joined is TRUE else new_node("support", (joined,), "bool")


def signature_of(condition: Node, axes: Sequence[Axis]) -> tuple[object, ...]:
    """A key that is equal for linear conditions that say the same of these axes."""
    slack = slack_of(condition)
    assert slack
    rest = at_origin(slack, slack.free)
    return *map(affine(slack).strides.get, axes), rest.low if is_known(rest) else rest


def share_of_points(diagonals: Sequence[Node]) -> float:
    """Roughly at how many of their points the linear conditions all hold, from a fixed sample. A loop is half done."""
    axes, sample = in_order(conjoin(*diagonals).free), np.random.default_rng(0)
    points = {axis: sample.integers(axis.extent, size=SAMPLED_POINTS) for axis in axes}
    holds = np.ones(SAMPLED_POINTS, bool)
    for slack in filter(None, map(slack_of, diagonals)):
        moved = sum((stride or 0) * points[axis] for axis, stride in affine(slack).strides.items())
        counters = {
            node: constant((node.low + node.high) // 2) for node in graph_nodes([slack]) if node.op == "counter"
        }
        holds &= moved + transform([at_origin(slack, axes)], given=counters)[0].high >= 0
    return float(holds.mean())


def is_narrow(diagonals: Sequence[Node]) -> bool:
    """Whether they leave so few terms that no work may be spent on the others. For equal keys that is a guess."""
    if any(one.op == "eq" and max(axis.extent for axis in one.free) * NARROW_SHARE > EQUAL_KEYS for one in diagonals):
        return True
    return bool(diagonals) and share_of_points(diagonals) < NARROW_SHARE


def needed_where(effects: Sequence[Node], values: Sequence[Node]) -> list[Node]:
    """The `diagonals_of` their axes that hold wherever one of the values is used."""
    holding: dict[Node, list[Node]] = {effect: [] for effect in effects}
    for node in reversed(list(graph_nodes(effects, lambda node: node not in values))):
        for arg, added in () if node in values else operands_under_conditions(node):
            here = [one for one in holding[node] + added if one.free <= arg.free]
            holding[arg] = common_to([here, holding.get(arg, here)])
    used = [value for value in values if value in holding]  # others occur only inside these, or not at all
    return common_to([holding[value] if "float" in value.dtype else [] for value in used])


def operands_under_conditions(node: Node) -> list[tuple[Node, list[Node]]]:
    """Each operand, with the diagonals that hold wherever the node uses it."""
    if node.is_binder:
        others = (node.position, node.mask, *node.counts)
        return [(node.value, diagonals_of(node.mask)), *((other, []) for other in others)]
    if node.op == "select":
        return [(node.condition, []), (node.then, diagonals_of(node.condition)), (node.otherwise, [])]
    return [(arg, []) for arg in node.args]


def common_to(lists: Sequence[Sequence[Node]]) -> list[Node]:
    return [one for first in lists[:1] for one in first if all(one in others for others in lists)]


def with_ranges_as_filters(nest: Nest, shortest: int) -> Nest:
    """A loop whose length follows a parallel index runs over its whole extent, if its terms are shared or costly."""
    binders = [node for node in graph_nodes(nest.effects) if node.is_binder]
    for axis in dict.fromkeys(axis for node in binders for axis in node.axes if not axis.exact):
        own = [node for node in binders if axis in node.axes]
        if axis.is_ragged or not all(is_free_range(node, axis, nest) for node in own):
            continue
        count, band = own[0].counts[own[0].axes.index(axis)], None
        if any(node.counts[node.axes.index(axis)] is not count for node in own):
            continue
        if not (band := band_of(nest, axis, count, shortest)) and (
            axis.extent < shortest or not slack_of(compute("lt", axis, count))
        ):
            continue
        if any(node.is_reducer and axis in node.free and volume(node.axes) > SMALL_EXTENT for node in binders) or any(
            sum(free.extent > SMALL_EXTENT for free in node.free) > 1 for node in own
        ):
            widened = with_band_as_filter(nest, axis, band) if band else with_whole_extent(nest, axis)
            return with_ranges_as_filters(widened, shortest)
    return nest


def is_free_range(node: Node, axis: Axis, nest: Nest) -> bool:
    count = node.counts[node.axes.index(axis)]
    is_free = node.op in ("sum", "min", "max") and not node.detail.ordered and not node.volatile
    return is_free and count.free <= set(nest.outer) and compute("lt", axis, count) in conditions_of(node.mask)


class Band(NamedTuple):
    """A range whose start moves too."""

    start: Node
    count: Node
    whole: Axis  # runs over all that the range ever holds
    conditions: Node


def band_of(nest: Nest, axis: Axis, count: Node, shortest: int) -> Band | None:
    """Unless it is so narrow that its tiles would be mostly empty, or too few among those that are skipped."""
    if count.op != "sub" or not (start := count.right).free or start.low < 0 or count.magnitude >= 2**60:
        return None
    stop, position = count.left, compute("add", start, axis)
    uses = {node for node in graph_nodes(nest.effects) if axis in node.args}
    whole = Axis(axis.name, min(stop.high, position.high + 1) - start.low)
    if uses != {position, compute("lt", axis, count)} or whole.extent < shortest:
        return None
    if axis.extent < max(shortest // 2, whole.extent // NARROWEST_BAND):
        return None

    def operands(node: Node, op: str) -> list[Node]:
        return [one for arg in node.args for one in operands(arg, op)] if node.op == op and not node.axes else [node]

    index = compute("add", whole, start.low)
    tests = [compute("ge", index, low) for low in operands(start, "max")]
    conditions = conjoin(*tests, *(compute("lt", index, high) for high in operands(stop, "min")))
    return Band(start, count, whole, conditions) if all(map(slack_of, conditions_of(conditions))) else None


def with_band_as_filter(nest: Nest, axis: Axis, band: Band) -> Nest:
    """A read that now stays inside its array drops the band's test, and so can be shared by the rows of a tile."""
    tests = conditions_of(band.conditions)

    def rule(node: Node) -> Node:
        if node.op == "load" and band.whole in node.offset.free and is_safe_load(node):
            return with_mask(node, conjoin(*(one for one in conditions_of(node.mask) if one not in tests)))
        return with_loop_replaced(node, axis, band.whole)

    given = {compute("add", band.start, axis): compute("add", band.whole, band.start.low)}
    return nest._replace(
        effects=transform(nest.effects, rule, given | {compute("lt", axis, band.count): band.conditions})
    )


def with_loop_replaced(node: Node, axis: Axis, whole: Axis) -> Node:
    if not node.is_binder or axis not in node.axes:
        return node
    axes, counts = list(node.axes), list(node.counts)
    counts[axes.index(axis)], axes[axes.index(axis)] = whole.count, whole
    return with_fields(node, axes=axes, counts=counts)


def with_whole_extent(nest: Nest, axis: Axis) -> Nest:
    """Runs the loop over its whole extent. One that counts from the end is reversed, to run as its neighbours do."""
    whole = axis.twin()
    reversed_indices = [
        node
        for node in graph_nodes(nest.effects)
        if node.free == {axis} and node.op == "sub" and (node.low, node.high) == (0, axis.high)
        if affine(node).strides == {axis: -1}
    ]
    given: dict[Node, Node] = dict.fromkeys(reversed_indices, whole)
    given[axis] = compute("sub", compute("sub", whole.count, 1), whole) if reversed_indices else whole
    return nest._replace(effects=transform(nest.effects, partial(with_loop_replaced, axis=axis, whole=whole), given))
