"""Lets independent sums over equally long axes share one loop, and so the terms that they have in common.

    sum[j](f(i, j)) + sum[k](f(k, i))  ->  sum[j](f(i, j)) + sum[j](f(j, i))

Precondition: both axes are bound only by rectangular, unordered sums, which need no other long reducer and read
nothing that the nest writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from ...graph.build import rebind, reducer
from ...graph.nodes import SMALL_EXTENT, Axis, Nest, Node, graph_nodes, is_rectangular, nominal_volume, volume
from ...graph.rewrite import transform
from ..factor_sums import factored
from ..normal_form import normalised


def with_twin_loops_joined(nest: Nest) -> Nest:
    """Independent sums over equally long axes share one loop, as both halves of a pair's gradient can."""
    nodes, outer = list(graph_nodes(nest.effects)), frozenset(nest.outer)
    binders = [node for node in nodes if node.is_binder]
    axes = dict.fromkeys(node.axes[0] for node in binders if len(node.axes) == 1)

    def is_pairing(axis: Axis) -> bool:
        """Bound only by outermost sums that need no other, and not along an array that is as large as all pairs."""
        own = [node for node in binders if axis in node.axes]
        below = list(graph_nodes(arg for node in own for arg in node.args))
        is_simple = all(n.op == "sum" and is_rectangular(n) and not n.volatile for n in own)
        is_simple = is_simple and all(volume(n.axes) <= SMALL_EXTENT * axis.extent for n in own)
        is_first = not any(n.is_reducer and nominal_volume(n.axes) > SMALL_EXTENT for n in below)
        return is_simple and is_first and not any(n.op == "load" and axis in n.free and n.free & outer for n in below)

    pairing = [axis for axis in axes if axis.extent > SMALL_EXTENT and axis not in outer and is_pairing(axis)]
    for kept, gone in combinations(pairing, 2):
        if kept.extent == gone.extent:

            def rule(node: Node, kept: Axis = kept, gone: Axis = gone) -> Node:
                is_bound = node.is_reducer and gone in node.axes
                return rebind(node, [kept if axis is gone else axis for axis in node.axes]) if is_bound else node

            return with_twin_loops_joined(nest._replace(effects=transform(nest.effects, rule, {gone: kept})))
    return nest._replace(effects=with_pair_terms_shared(nest.effects, pairing)) if pairing else nest


def with_pair_terms_shared(roots: Sequence[Node], pairing: Sequence[Axis]) -> tuple[Node, ...]:
    """All sums over such an axis have that loop alone, and the normal form finds what their terms have in common."""

    def rule(node: Node) -> Node:
        long = [axis for axis in node.axes if axis in pairing] if node.op == "sum" else []
        if len(long) == 1 < len(node.axes):
            return reducer("sum", long, factored(rebind(node, [a for a in node.axes if a not in long])))
        return node

    return transform(normalised(roots), rule)
