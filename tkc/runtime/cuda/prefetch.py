"""Marks the loads that a GPU asks for early: those of a loop whose iterations wait for each other.

    u[t]  ->  the same, and prefetch(u[t + 16])

Precondition: the offset and the mask need no read, check or reducer. A prefetch never faults, and changes no value.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.nodes import Axis, Node, Prefetch, graph_nodes
from ..graph.rewrite import transform, with_detail
from ..sizes.symbolic import nominal
from ..tuning import Tuning

ITERATIONS_AHEAD = {"scan": 16, "fused_effects": 1, "shared_update": 4}


def with_prefetches(effects: Sequence[Node], tuning: Tuning) -> tuple[Node, ...]:
    nodes = list(graph_nodes(effects))
    if any(node.op == "exchange" for node in nodes):  # a warp's scan has enough reads in flight
        return tuple(effects)
    ahead: dict[Axis, int] = {}
    for node in nodes:
        if node.op == "store" and node.volatile:
            loops = [axis for axis in node.axes if axis.kind in ("loop", "scan")]
            ahead |= {axis: ITERATIONS_AHEAD["scan"] for axis in loops[-1:] if axis.kind == "scan"}
        elif node.op == "sum" and node.attachment.op == "fused_effects":
            ahead[node.axes[0]] = ITERATIONS_AHEAD["fused_effects"]
        elif node.op == "update" and node.buffer.shared:
            ahead[node.axes[-1]] = ITERATIONS_AHEAD["shared_update"]
    marked: dict[Node, Node] = {}
    for load in (node for node in nodes if node.op == "load" and not node.volatile):
        loop = next((axis for axis in ahead if axis in load.offset.free), None)
        is_large = nominal(load.buffer.nbytes) >= tuning.least_prefetched_bytes
        is_direct = all(
            node.op not in ("load", "check", "stage") and not node.is_reducer for node in graph_nodes(load.args)
        )
        if loop and is_large and is_direct:
            marked[load] = with_detail(load, ahead=Prefetch(loop, ahead[loop], level=2))
    return transform(effects, given=marked) if marked else tuple(effects)
