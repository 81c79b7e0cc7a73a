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

import numpy as np

from ..sizes.symbolic import formula_of, nominal
from .affine import affine, slack_of
from .arithmetic import compute, conditions_of, conjoin
from .evaluation import Evaluation
from .moving_ranges import bounded_by, with_fixed_range
from .nodes import (
    SMALL_EXTENT,
    TRUE,
    Axis,
    Nest,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_long_reducer,
    new_node,
)
from .rewrite import at_origin, transform, with_fields
from .terms import linear_terms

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
    weights = linear_terms(at_origin(slack, slack.free))  # of the parts that no axis moves, such as a panel's start
    strides = (formula_of(affine(slack).strides.get(axis)) for axis in axes)
    return *strides, frozenset((part, formula_of(weight)) for part, weight in weights.items() if formula_of(weight))


def share_of_points(diagonals: Sequence[Node]) -> float:
    """Roughly at how many of their points the linear conditions all hold, from a fixed sample. A loop is half done."""
    diagonals = Evaluation(nominal).of(list(diagonals))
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
    keyed = (axis for one in diagonals if one.op == "eq" for axis in one.free)
    if any(nominal(axis.extent) * NARROW_SHARE > EQUAL_KEYS for axis in keyed):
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
        counts = {node.counts[node.axes.index(axis)] for node in own}
        is_band = all(is_wide_band(axis, count, shortest) for count in counts)
        is_triangle = axis.extent >= shortest and all(one.free and slack_of(compute("lt", axis, one)) for one in counts)
        if not is_band and not is_triangle:
            continue
        is_costly = any(axis in node.free and is_long_reducer(node) for node in binders)
        if is_costly or any(sum(free.extent > SMALL_EXTENT for free in node.free) > 1 for node in own):
            widened = with_whole_extent(nest, axis) if is_triangle else with_fixed_range(nest, axis)
            if widened is not nest:
                return with_ranges_as_filters(widened, shortest)
    return nest


def is_free_range(node: Node, axis: Axis, nest: Nest) -> bool:
    count = node.counts[node.axes.index(axis)]
    is_free = node.op in ("sum", "min", "max") and not node.detail.ordered and not node.volatile
    return is_free and count.free <= set(nest.outer) and compute("lt", axis, count) in conditions_of(node.mask)


def is_wide_band(axis: Axis, count: Node, shortest: int) -> bool:
    """Whether the range's start moves too. A narrow one would leave its tiles mostly empty, or skip too many."""
    if count.op != "sub" or not count.right.free:
        return False
    ends = (test for op, end in (("ge", count.right), ("lt", count.left)) for test in bounded_by(op, axis, end))
    if not all(test is TRUE or slack_of(test) for test in ends):
        return False
    whole = count.left.high - count.right.low
    return whole >= shortest and axis.extent >= max(shortest // 2, whole // NARROWEST_BAND)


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
