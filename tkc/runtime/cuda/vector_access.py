"""Marks the loads and stores of a tiled nest that can move several elements of an unrolled axis at once.

    x[4 * n], ..., x[4 * n + 3]  ->  one access of 16 bytes

Precondition: the array and the offset are aligned to the width, the whole group lies inside the array, and one mask
holds for all of it. The nest does not read what it writes there.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import affine, unit_axis, unrolled_offsets
from ..graph.build import load_node
from ..graph.nodes import ZERO, Buffer, Node, graph_nodes
from ..graph.rewrite import substituted, transform, with_detail
from ..sizes.symbolic import surely_divides


def most_neighbours(itemsize: int) -> int:
    """That one access moves."""
    return 4 if itemsize == 1 else 16 // itemsize


def is_one_access(width: int, buffer: Buffer) -> bool:
    return 1 < width <= most_neighbours(buffer.itemsize) and width * buffer.itemsize in (8, 16)


def with_vector_accesses(effects: Sequence[Node]) -> tuple[Node, ...]:
    """On a GPU, fetch the aligned 8 or 16 bytes around an element, where the thread needs most of them."""
    loads = [node for node in graph_nodes(effects) if node.op == "load" and not node.volatile]
    loads = [load for load in loads if load.detail.width == 1]
    widths: dict[Node, int] = {}
    for width in (2, 4, 8):
        groups: dict[object, tuple[set[int], list[Node]]] = {}
        for load in loads:
            buffer, offset, mask = load.buffer, load.offset, load.mask
            is_whole = buffer.aligned and buffer.first % width == 0 and surely_divides(width, buffer.last + 1)
            if is_whole and is_one_access(width, buffer) and (spread := unrolled_offsets(offset, width)):
                strides = affine(offset).strides
                if all(axis.kind != "unrolled" or surely_divides(width, strides.get(axis) or 0) for axis in mask.free):
                    constants, members = groups.setdefault((buffer, spread.base, mask), (set(), []))
                    constants |= spread.constants
                    members.append(load)
        for constants, members in groups.values():
            if 2 * len(constants) > width * len({number // width for number in constants}):
                widths |= dict.fromkeys(members, width)
    done: dict[Node, Node] = {}
    for load in (load for load in loads if load in widths):
        done[load] = load_node(load.detail._replace(width=widths[load]), *transform(load.args, given=done))
    return transform(effects, with_vector_store, done)


def is_widenable(effect: Node) -> bool:
    is_float_sum = effect.op == "update" and effect.detail.combine == "sum" and effect.value.dtype == "float32"
    return (effect.op == "store" or is_float_sum) and not effect.volatile


def with_vector_store(node: Node) -> Node:
    if not is_widenable(node) or not (across := unit_axis(node)) or across in node.mask.free:
        return node
    buffer, (start,) = node.buffer, substituted([node.offset], {across: ZERO})
    if not is_one_access(across.extent, buffer):
        return node
    if not buffer.aligned or affine(start).alignment % across.extent:
        return node
    return with_detail(node, across=across)
