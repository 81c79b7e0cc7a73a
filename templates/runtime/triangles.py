"""Sums over part of a rectangle, such as `j <= i`: they are tiled like the whole, and skip the tiles without terms.

A `support` node holds conditions that need no test. As a store's mask it says where the value is needed, and as a
sum's position where its terms may differ from 0.

    sum[j in 0:i + 1](t)  ->  sum[j if j <= i](t), over the tiles that hold some j <= i

Precondition: the condition is linear in its axes and cannot wrap around, and every reducer over that axis has it. A
range becomes a filter only for an unordered sum, minimum or maximum whose count follows the parallel axes alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce

from .graph import (
    ALWAYS,
    NOUGHT,
    SMALL_EXTENT,
    Axis,
    Nest,
    Node,
    Over,
    binder,
    compute,
    conditions_of,
    conjoin,
    graph_nodes,
    is_known,
    new_node,
    strides_of,
    substituted,
    transform,
    volume,
    with_args,
)
from .tiling import Split, under

Window = tuple[Node, Node]  # the first step of a loop, and how many follow


def slack_of(condition: Node) -> Node | None:
    """An integer that is linear in its axes, and not negative just where the condition holds."""
    if condition.op not in ("lt", "le", "gt", "ge") or condition.args[0].dtype != "int64":
        return None
    low, high = condition.args if condition.op in ("lt", "le") else condition.args[::-1]
    slack = compute("sub", compute("sub", high, low), int(condition.op in ("lt", "gt")))
    is_plain = all(
        node.op in ("add", "sub", "mul", "neg", "min", "step", "axis") or is_known(node)
        for node in graph_nodes([slack])
    )
    return slack if is_plain and slack.magnitude < 2**60 and all(strides_of(slack).values()) else None


def diagonals_of(mask: Node) -> list[Node]:
    """Its conditions that are linear in several axes."""
    parts = conditions_of(mask.args[0] if mask.op == "support" else mask)
    return [part for part in parts if len(part.free) > 1 and slack_of(part)]


def support_of(conditions: Iterable[Node]) -> Node:
    joined = conjoin(*conditions)
    return joined if joined is ALWAYS else new_node("support", (joined,), "bool")


def signature_of(condition: Node, axes: Sequence[Axis]) -> tuple[object, ...]:
    """Equal for conditions that say the same of these axes."""
    slack = slack_of(condition)
    assert slack
    (rest,) = substituted([slack], dict.fromkeys(slack.free, NOUGHT))
    return *map(strides_of(slack).get, axes), rest.low if is_known(rest) else rest


def needed_where(effects: Sequence[Node], values: Sequence[Node]) -> list[Node]:
    """The linear conditions on their axes that hold wherever one of the values is used."""
    holding: dict[Node, list[Node]] = {effect: [] for effect in effects}
    for node in reversed(list(graph_nodes(effects, lambda node: node not in values))):
        is_bound = isinstance(node.detail, Over)
        added = diagonals_of(node.args[2 * is_bound]) if is_bound or node.op == "select" else []
        for place, arg in enumerate(() if node in values else node.args):
            here = holding[node] + added if place == (not is_bound) else holding[node]
            here = [one for one in here if one.free <= arg.free]
            holding[arg] = common_to([here, holding.get(arg, here)])
    return common_to([holding.get(value, []) if "float" in value.dtype else [] for value in values])


def common_to(lists: Sequence[Sequence[Node]]) -> list[Node]:
    return [one for first in lists[:1] for one in first if all(one in others for others in lists)]


def with_ranges_as_filters(nest: Nest, shortest: int) -> Nest:
    """A loop whose length follows a parallel index runs over its whole extent, if its terms are shared or costly."""
    binders = [node for node in graph_nodes(nest.effects) if isinstance(node.detail, Over)]
    for axis in dict.fromkeys(axis for node in binders for axis in node.detail.axes if not axis.exact):
        own = [node for node in binders if axis in node.detail.axes]
        if axis.is_ragged or axis.extent < shortest or not all(is_triangular(node, axis, nest) for node in own):
            continue
        if any(
            node.is_reducer and axis in node.free and volume(node.detail.axes) > SMALL_EXTENT for node in binders
        ) or any(sum(free.extent > SMALL_EXTENT for free in node.free) > 1 for node in own):
            return with_ranges_as_filters(with_whole_extent(nest, axis), shortest)
    return nest


def is_triangular(node: Node, axis: Axis, nest: Nest) -> bool:
    count = node.args[3 + node.detail.axes.index(axis)]
    is_free = node.op in ("sum", "min", "max") and not node.detail.ordered and not node.volatile
    return is_free and count.free <= set(nest.outer) and compute("lt", axis, count) in diagonals_of(node.args[2])


def with_whole_extent(nest: Nest, axis: Axis) -> Nest:
    """One that is counted from the end is turned round, to run as its neighbours do."""
    whole = axis.twin()
    turned = [
        node
        for node in graph_nodes(nest.effects)
        if node.free == {axis} and node.op == "sub" and (node.low, node.high) == (0, axis.high)
        if strides_of(node) == {axis: -1}
    ]
    given: dict[Node, Node] = dict.fromkeys(turned, whole)
    given[axis] = compute("sub", compute("sub", whole.count, 1), whole) if turned else whole

    def rule(node: Node) -> Node:
        if not isinstance(node.detail, Over) or axis not in node.detail.axes:
            return node
        axes, counts = list(node.detail.axes), list(node.args[3:])
        counts[axes.index(axis)], axes[axes.index(axis)] = whole.count, whole
        value, position, mask = node.args[:3]
        return binder(node.op, node.detail._replace(axes=tuple(axes)), value, position, mask, counts)

    return nest._replace(effects=transform(nest.effects, rule, given))


class DeadTiles:
    """What a schedule lets a nest skip. `nest` is without its supports."""

    def __init__(self, nest: Nest, splits: Mapping[Axis, Split], shortest: int) -> None:
        """Only axes of that extent or more are looked at."""
        self.outer, self.splits, self.shortest = frozenset(nest.outer), splits, shortest
        self.nest = nest._replace(effects=transform(nest.effects, without_support))
        stores = [diagonals_of(effect.args[2]) for effect in nest.effects if effect.op != "alarm"]
        self.is_live = self.holds_in_tile(common_to(stores))
        self.windows: dict[Axis, tuple[Axis, Window]] = {}
        binders = [node for node in graph_nodes(nest.effects) if isinstance(node.detail, Over)]
        for axis in dict.fromkeys(axis for node in binders for axis in node.detail.axes):
            loop = splits[axis].steps if axis in splits else axis
            own = [node for node in binders if axis in node.detail.axes]
            if not loop or not axis.exact or axis.extent < shortest or not all(node.is_reducer for node in own):
                continue
            known = common_to([diagonals_of(node.args[2]) + diagonals_of(node.args[1]) for node in own])
            first, count = self.window(axis, loop, [one for one in known if one.free - self.outer == {axis}])
            if self.is_live is ALWAYS:
                count = compute("select", self.holds_in_tile(needed_where(nest.effects, own)), count, 0)
            if not is_known(count):
                self.windows[loop] = Axis(loop.detail, loop.extent, exact=False), (first, count)

    def holds_in_tile(self, conditions: Sequence[Node]) -> Node:
        """False only if one of them fails all over a tile of the parallel axes."""
        usable = [one for one in conditions if all(a in self.outer and a.extent >= self.shortest for a in one.free)]
        return conjoin(*(compute("ge", self.most_slack(one), 0) for one in usable))

    def most_slack(self, condition: Node) -> Node:
        """Anywhere in a tile of the parallel axes."""
        slack = slack_of(condition)
        assert slack
        corner = {
            axis: compute("add", split.start, split.tiling.span - 1 if (stride or 0) > 0 else 0)
            for axis, stride in strides_of(slack).items()
            if axis in self.outer and (split := self.splits.get(axis))
        }
        return substituted([slack], corner)[0]

    def window(self, axis: Axis, loop: Axis, conditions: Sequence[Node]) -> Window:
        span, starts, stops = self.splits[axis].tiling.span if axis in self.splits else 1, [NOUGHT], [loop.count]
        for slack in map(self.most_slack, conditions):
            stride, (rest,) = strides_of(slack)[axis] or 0, substituted([slack], {axis: NOUGHT})
            if stride < 0:
                stops.append(compute("add", compute("floordiv", rest, -stride * span), 1))
            else:
                starts.append(compute("floordiv", compute("neg", rest), stride * span))
        first = compute("min", reduce(partial(compute, "max"), starts), loop.count) if starts[1:] else NOUGHT
        return first, compute("max", compute("sub", reduce(partial(compute, "min"), stops), first), 0)

    def loop_for(self, loop: Axis) -> Axis:
        return self.windows[loop][0] if loop in self.windows else loop

    def skipped(self, effects: Sequence[Node]) -> tuple[Node, ...]:
        """Of the tiled nest."""

        def rule(node: Node) -> Node:
            for loop in node.detail.axes if isinstance(node.detail, Over) else ():
                if loop in self.windows:
                    live, (first, count) = self.windows[loop]
                    args = list(substituted(node.args, {loop: compute("add", first, live)}))
                    args[3 + node.detail.axes.index(loop)] = count
                    over = node.detail._replace(axes=tuple(live if a is loop else a for a in node.detail.axes))
                    node = binder(node.op, over, args[0], args[1], args[2], args[3:])
            return node

        effects = transform(effects, rule) if self.windows else tuple(effects)
        if self.is_live is ALWAYS:
            return effects
        guard = Axis("live", 1, "guard")
        return tuple(under([guard], [self.is_live], effect) for effect in effects)


def without_support(node: Node) -> Node:
    if node.op == "sum" and node.args[1] is ALWAYS:
        return with_args(node, [node.args[0], NOUGHT, *node.args[2:]])
    return ALWAYS if node.op == "support" else node
