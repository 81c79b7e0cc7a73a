"""Rewrites graphs. Nodes never change, so each function gives new ones, folded again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .arithmetic import compute, convert, is_separable, separable_sum
from .build import binder, load_node
from .nodes import Axis, BinderInfo, Nest, Node, graph_nodes, new_node


def with_args(node: Node, args: Sequence[Node]) -> Node:
    if tuple(args) == node.args:
        return node
    if isinstance(node.detail, BinderInfo):
        return binder(node.op, node.detail, args[0], args[1], args[2], args[3:])
    if node.op == "load":
        return load_node(node.detail, *args)
    if node.op == "cast":
        return convert(args[0], node.dtype)
    if is_separable(node):
        return separable_sum(*args)
    if node.op in ("check", "ranked", "previous", "stage", "fused_effects", "support", "exchange", "prefetch_hint"):
        return new_node(node.op, tuple(args), node.dtype, node.detail, (node.low, node.high))
    return compute(node.op, *args)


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
        return not isinstance(node.detail, BinderInfo) or values.keys().isdisjoint(node.detail.axes)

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
