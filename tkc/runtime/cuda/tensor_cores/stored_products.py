"""Stores a nest's products, for a pass that cannot run on tensor cores itself."""

from __future__ import annotations

from collections.abc import Collection

from ...graph.nodes import Axis, Nest, Node, graph_nodes, in_order, nominal_volume
from ...graph.rewrite import replaced, transform, with_detail
from ...schedule.steps import StepList
from .like_terms import with_unlike_terms_apart
from .products import worthwhile_products


def with_products_claimed(steps: StepList, nest: Nest) -> Nest:
    def claim(node: Node) -> Node:
        return (
            with_detail(node, is_claimed=True)
            if node.op == "sum" and node in worthwhile_products(steps, [node])
            else node
        )

    return nest._replace(effects=transform(with_unlike_terms_apart(steps, nest.effects), claim))


def with_products_stored(steps: StepList, nest: Nest) -> Nest:
    """The nest's own axes come last, so that each row of a scatter's terms is contiguous."""
    products = worthwhile_products(steps, nest.effects)
    for node in graph_nodes(nest.effects, lambda node: node not in products):
        if node in products and result_bytes(node) <= steps.budget:
            axes = sorted(as_in(nest, node.free), key=nest.outer.__contains__)
            nest = replaced(nest, steps.materialise(f"{nest.name}_product", [node], axes))
    return nest


def result_bytes(node: Node) -> int:
    return 4 * nominal_volume(node.free)


def as_in(nest: Nest, axes: Collection[Axis]) -> list[Axis]:
    """In the order of the nest's own."""
    return [axis for axis in dict.fromkeys([*nest.outer, *in_order(axes)]) if axis in axes]
