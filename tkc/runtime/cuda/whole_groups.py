"""Lets a stencil's guarded loads fetch whole aligned groups, which neighbours share, and applies the guards afterwards.

    x[4 * n + k - 1] if 4 * n + k > 0 else 0        ->  the groups n - 1 and n, each if it lies in the array; a select

Precondition: the array is made of whole aligned groups, and the nest does not write it. The offset reads no data, and
the guard checks no subscript. What is fetched in vain is never used.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import unit_axis, unrolled_offsets
from ..graph.arithmetic import compute
from ..graph.build import load_node
from ..graph.nodes import EFFECTS, Node, constant, graph_nodes, new_node, size_node
from ..graph.rewrite import transform
from ..sizes.symbolic import surely_divides


def is_in_array(load: Node) -> Node:
    """Nothing is folded, so that all the loads of one group get the same test."""
    first, last = (size_node((load.buffer, end), getattr(load.buffer, end)) for end in ("first", "last"))
    tests = new_node("ge", (load.offset, first), "bool"), new_node("le", (load.offset, last), "bool")
    return new_node("and", tests, "bool")


def with_whole_groups(effects: Sequence[Node]) -> tuple[Node, ...]:
    nodes = list(graph_nodes(effects))
    if any(node.op == "stage" for node in nodes):
        return tuple(effects)
    written = {node.buffer for node in nodes if node.op in EFFECTS}
    rows: dict[object, tuple[set[int], list[Node]]] = {}
    for load in (node for node in nodes if node.op == "load" and node.buffer not in written and not node.volatile):
        buffer, width, unit = load.buffer, 16 // load.buffer.itemsize, unit_axis(load)
        ends = buffer.first, buffer.last + 1
        is_whole = buffer.aligned and buffer.nbytes and all(surely_divides(width, end) for end in ends)
        is_static = not any(part.op in ("load", "check") for part in graph_nodes(load.args))
        if is_whole and is_static and width in (2, 4) and unit and (spread := unrolled_offsets(load.offset, width)):
            constants, members = rows.setdefault((buffer, spread.base), (set(), []))
            constants |= spread.constants
            members.append(load)
    grouped: dict[Node, Node] = {}
    for constants, members in rows.values():
        width = 16 // members[0].buffer.itemsize
        is_dense = 2 * len(constants) >= width * len({number // width for number in constants})
        if is_dense and any(unit_axis(load) in load.mask.free for load in members):
            for load in members:
                fetched = load_node(load.detail._replace(width=width), load.offset, is_in_array(load))
                grouped[load] = compute("select", load.mask, fetched, constant(0, load.dtype))
    return transform(effects, given=grouped)
