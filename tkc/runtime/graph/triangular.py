"""Sums over part of a rectangle, such as `j <= i`: they are tiled like the whole, and skip the tiles without terms.

A `support` node holds conditions that need no test. As a store's mask it says where the value is needed, and as a
sum's position where its terms may differ from 0.

    sum[j in 0:i + 1](t)  ->  sum[j if j <= i](t), over the tiles that hold some j <= i

Precondition: the condition is linear in its axes and cannot wrap around, and every reducer over that axis has it. A
range becomes a filter only for an unordered sum, minimum or maximum whose count follows the parallel axes alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from .affine import affine, slack_of
from .arithmetic import compute, conditions_of, conjoin
from .nodes import SMALL_EXTENT, TRUE, Axis, Nest, Node, graph_nodes, in_order, is_known, new_node, volume
from .rewrite import at_origin, transform, with_fields

SAMPLED_POINTS = 512


def diagonals_of(mask: Node) -> list[Node]:
    """The conditions of a mask that are linear in several axes."""
    parts = conditions_of(mask.operand if mask.op == "support" else mask)
    return [part for part in parts if len(part.free) > 1 and slack_of(part)]


def support_of(conditions: Iterable[Node]) -> Node:
    joined = conjoin(*conditions)
    return joined if joined is TRUE else new_node("support", (joined,), "bool")


def signature_of(condition: Node, axes: Sequence[Axis]) -> tuple[object, ...]:
    """A key that is equal for conditions that say the same of these axes."""
    slack = slack_of(condition)
    assert slack
    rest = at_origin(slack, slack.free)
    return *map(affine(slack).strides.get, axes), rest.low if is_known(rest) else rest


def share_of_points(diagonals: Sequence[Node]) -> float:
    """Roughly at how many of their points the linear conditions all hold, from a fixed sample."""
    axes, sample = in_order(conjoin(*diagonals).free), np.random.default_rng(0)
    points = {axis: sample.integers(axis.extent, size=SAMPLED_POINTS) for axis in axes}
    holds = np.ones(SAMPLED_POINTS, bool)
    for slack in filter(None, map(slack_of, diagonals)):
        moved = sum((stride or 0) * points[axis] for axis, stride in affine(slack).strides.items())
        holds &= moved + at_origin(slack, axes).high >= 0
    return float(holds.mean())


def needed_where(effects: Sequence[Node], values: Sequence[Node]) -> list[Node]:
    """The linear conditions on their axes that hold wherever one of the values is used."""
    holding: dict[Node, list[Node]] = {effect: [] for effect in effects}
    for node in reversed(list(graph_nodes(effects, lambda node: node not in values))):
        for arg, added in () if node in values else operands_under_conditions(node):
            here = [one for one in holding[node] + added if one.free <= arg.free]
            holding[arg] = common_to([here, holding.get(arg, here)])
    used = [value for value in values if value in holding]  # others occur only inside these, or not at all
    return common_to([holding[value] if "float" in value.dtype else [] for value in used])


def operands_under_conditions(node: Node) -> list[tuple[Node, list[Node]]]:
    """Each operand, with the linear conditions that hold wherever the node uses it."""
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
        if axis.is_ragged or axis.extent < shortest or not all(is_triangular(node, axis, nest) for node in own):
            continue
        if any(node.is_reducer and axis in node.free and volume(node.axes) > SMALL_EXTENT for node in binders) or any(
            sum(free.extent > SMALL_EXTENT for free in node.free) > 1 for node in own
        ):
            return with_ranges_as_filters(with_whole_extent(nest, axis), shortest)
    return nest


def is_triangular(node: Node, axis: Axis, nest: Nest) -> bool:
    count = node.counts[node.axes.index(axis)]
    is_free = node.op in ("sum", "min", "max") and not node.detail.ordered and not node.volatile
    return is_free and count.free <= set(nest.outer) and compute("lt", axis, count) in diagonals_of(node.mask)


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

    def rule(node: Node) -> Node:
        if not node.is_binder or axis not in node.axes:
            return node
        axes, counts = list(node.axes), list(node.counts)
        counts[axes.index(axis)], axes[axes.index(axis)] = whole.count, whole
        return with_fields(node, axes=axes, counts=counts)

    return nest._replace(effects=transform(nest.effects, rule, given))
