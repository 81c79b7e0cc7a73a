"""Rewrites graphs. Nodes never change, so each function gives new ones, folded again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .arithmetic import compute, convert, is_separable, separable_sum
from .build import binder, load_node
from .nodes import ZERO, Axis, Nest, Node, graph_nodes, new_node

UNFOLDED = {
    "lookup",
    "from_bits",
    "element",
    "check",
    "ranked",
    "previous",
    "stage",
    "fused_effects",
    "support",
    "exchange",
    "prefetch_hint",
    "masked",
}


def with_args(node: Node, args: Sequence[Node]) -> Node:
    if tuple(args) == node.args:
        return node
    if node.is_binder:
        value, position, mask, *counts = args
        return binder(node.op, node.detail, value, position, mask, counts)
    if node.op == "load":
        return load_node(node.detail, *args)
    if node.op == "cast":
        return convert(args[0], node.dtype)
    if is_separable(node):
        return separable_sum(*args)
    if node.op in UNFOLDED:
        return new_node(node.op, tuple(args), node.dtype, node.detail, (node.low, node.high))
    return compute(node.op, *args)


def with_fields(
    node: Node,
    *,
    value: Node | None = None,
    position: Node | None = None,
    mask: Node | None = None,
    axes: Iterable[Axis] | None = None,
    counts: Sequence[Node] | None = None,
) -> Node:
    """A reducer or an effect with some fields replaced. `position` also stands for an offset or an attachment."""
    info = node.detail if axes is None else node.detail._replace(axes=tuple(axes))
    counts = node.counts if counts is None else counts
    return binder(node.op, info, value or node.value, position or node.position, mask or node.mask, counts)


def with_mask(node: Node, mask: Node) -> Node:
    """A load or a check under another mask."""
    return with_args(node, [node.offset, mask] if node.op == "load" else [node.position, node.limit, mask])


def with_axis_replaced(node: Node, old: Axis, new: Axis, index: Node, count: Node) -> Node:
    """A reducer or an effect that runs `count` times over `new`, with `index` wherever it used `old`."""
    value, position, mask, *counts = substituted(node.args, {old: index})
    counts[node.axes.index(old)] = count
    axes = (new if axis is old else axis for axis in node.axes)
    return with_fields(node, value=value, position=position, mask=mask, axes=axes, counts=counts)


def at_origin(node: Node, axes: Iterable[Axis]) -> Node:
    """Its value where these axes are 0."""
    return substituted([node], dict.fromkeys(axes, ZERO))[0]


def with_detail(node: Node, **changes: Any) -> Node:
    """A load, a reducer or an effect with other fields of its detail."""
    return new_node(node.op, node.args, node.dtype, node.detail._replace(**changes), (node.low, node.high))


def transform(
    roots: Sequence[Node], rule: Callable[[Node], Node] | None = None, given: Mapping[Any, Node] | None = None
) -> tuple[Node, ...]:
    """Replace the nodes in `given`, and apply `rule` to all others from the bottom up."""
    done: dict[Node, Node] = dict(given or {})
    for node in graph_nodes(roots, lambda node: node not in done):
        if node not in done:
            rebuilt = with_args(node, [done[arg] for arg in node.args])
            done[node] = rule(rebuilt) if rule else rebuilt
    return tuple(done[root] for root in roots)


def substituted(roots: Sequence[Node], values: Mapping[Axis, Node]) -> tuple[Node, ...]:
    """Replace axes where they are free."""
    done: dict[Any, Node] = dict(values)

    def is_plain(node: Node) -> bool:
        return not node.is_binder or values.keys().isdisjoint(node.axes)

    for node in graph_nodes(roots, lambda node: is_plain(node) and not node.free.isdisjoint(values)):
        if node.free.isdisjoint(values):
            done[node] = node
        elif not is_plain(node):
            done[node] = with_args(node, substituted(node.args, {a: v for a, v in values.items() if a in node.free}))
        elif node not in done:
            done[node] = with_args(node, [done[arg] for arg in node.args])
    return tuple(done[root] for root in roots)


def replaced(nest: Nest, nodes: dict[Node, Node]) -> Nest:
    return nest._replace(effects=transform(nest.effects, given=nodes))
