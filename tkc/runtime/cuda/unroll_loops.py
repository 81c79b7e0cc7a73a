"""Asks NVVM to unroll the innermost loops, so that several iterations' loads are in flight.

    for k in 0:N: ...  ->  the same, with a hint of 2, 4 or 8 that falls as the body grows

Precondition: none, since unrolling keeps the order of all operations.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..graph.nodes import Axis, Node, graph_nodes


def unroll_hints(effects: Sequence[Node]) -> dict[Axis, int]:
    """Unroll a GPU's innermost loops, so that several iterations' loads are in flight."""
    binders = [node for node in graph_nodes(effects) if node.is_binder]
    loops = {node: [axis for axis in node.axes if axis.kind in ("loop", "scan")] for node in binders}
    enclosing = {axis for node, axes in loops.items() if axes for axis in (*node.free, *axes[:-1])}
    hints, is_staged = {}, any(node.op == "stage" for node in graph_nodes(effects))
    for axis in dict.fromkeys(axes[-1] for axes in loops.values() if axes and axes[-1] not in enclosing):
        body = [node for node in graph_nodes(effects) if axis in node.free and node.dtype != "int64"]
        size: float = instruction_count(body)
        size /= 4 if is_staged else 1  # reads from shared memory hold their registers only briefly
        hints[axis] = 8 if size <= 32 else 4 if size <= 160 else 2 if size <= 400 else 1
    return {axis: hint for axis, hint in hints.items() if hint > 1}


def instruction_count(nodes: Sequence[Node]) -> int:
    return sum(math.prod(axis.extent for axis in node.free if axis.kind == "unrolled") for node in nodes)
