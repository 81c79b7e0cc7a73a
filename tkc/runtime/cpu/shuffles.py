"""Marks the loads and stores of a tiled nest that a CPU has a better way to make than lane by lane.

    a gather of x[3 * lane + d] for each d  ->  three plain loads, shuffled

Precondition: the strides that it relies on are constants of the routine, and whole groups lie inside the array. The
nest does not read what it writes there.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import affine, unit_axis, unrolled_offsets
from ..graph.arithmetic import compute
from ..graph.build import binder, load_node
from ..graph.nodes import TRUE, Axis, Node, graph_nodes
from ..graph.rewrite import transform, with_args, with_detail, with_fields
from ..loops.instructions import LONGEST_LANE_STRIDE

WIDEST_INTERLEAVE = 16  # elements that are interleaved by shuffles


def with_shuffled_accesses(effects: Sequence[Node]) -> tuple[Node, ...]:
    def within_fused_effects(node: Node) -> Node:
        return with_args(node, with_stores_interleaved(node.args)) if node.op == "fused_effects" else node

    return transform(with_stores_interleaved(transform(effects, within_fused_effects)), shuffled)


def is_fixed_in(access: Node, axis: Axis) -> bool:
    """A stride that is a parameter of the routine may be another in its next use."""
    scaled = (node for node in graph_nodes([access.offset]) if node.op == "mul" and axis in node.free)
    return not any(arg.op == "size" for node in scaled for arg in node.args)


def lane_stride(access: Node) -> tuple[Axis | None, int | None]:
    lanes = next((axis for axis in access.offset.free if axis.kind == "lanes"), None)
    if lanes is None:
        return None, 0
    return lanes, affine(access.offset).strides[lanes] if is_fixed_in(access, lanes) else None


def shuffled(node: Node) -> Node:
    """Where lanes take a few interleaved elements each, moves them all. Where lanes are rows, transposes a square."""
    if node.op not in ("load", "store") or node.volatile:
        return node
    (lanes, stride), across = lane_stride(node), unit_axis(node)
    if lanes is None or stride in (0, 1, -1):
        return node
    is_interleaved = stride is not None and 2 <= stride <= WIDEST_INTERLEAVE
    is_gather = stride is None or abs(stride) > LONGEST_LANE_STRIDE
    is_square = across and across.extent % lanes.extent == 0  # or several squares
    if node.op == "store":
        is_whole = is_interleaved and across and is_fixed_in(node, across) and across.extent == stride
        is_transposed = not is_interleaved and is_gather and is_square and across and is_fixed_in(node, across)
        return transposed(node, across) if is_whole or is_transposed else node
    buffer = node.buffer
    if is_interleaved and stride and node.mask is TRUE and unrolled_offsets(node.offset, stride):
        inside = (
            buffer.first <= node.offset.low // stride * stride
            and (node.offset.high // stride + 1) * stride <= buffer.last + 1
        )
        if inside:
            return with_detail(node, width=stride)
    if is_gather and is_square and not any(part.is_reducer for part in graph_nodes(node.args)):
        return transposed(node, across)
    return node


def transposed(access: Node, across: Axis | None) -> Node:
    """Marks an access as transposed. Its offset and a load's mask are computed lane by lane, so their loads stay
    plain.
    """

    def plain(node: Node) -> Node:
        return with_detail(node, across=None, width=1) if node.op == "load" else node

    if access.op == "load":
        access = load_node(access.detail, *transform([access.offset, access.mask], plain))
    else:
        access = with_fields(access, position=transform([access.offset], plain)[0])
    return with_detail(access, across=across)


def with_stores_interleaved(effects: Sequence[Node]) -> list[Node]:
    """Joins the stores of neighbouring elements, such as the parts of a complex number, into one over a new axis."""
    rows: dict[object, dict[int, Node]] = {}
    for effect in effects:
        stride = lane_stride(effect)[1] if effect.op == "store" and not effect.volatile else None
        if stride and 2 <= stride <= WIDEST_INTERLEAVE and (spread := unrolled_offsets(effect.offset, 1)):
            first = min(spread.constants)
            shape = frozenset(number - first for number in spread.constants)
            rows.setdefault((effect.detail, effect.counts, spread.base, shape, stride), {})[first] = effect
    merged: dict[Node, Node | None] = {}
    for row in rows.values():
        for first in sorted(row):
            places = range(first, first + (lane_stride(row[first])[1] or 0))
            if row[first] not in merged and all(place in row for place in places):
                merged |= dict.fromkeys(row[place] for place in places)
                merged[row[first]] = as_one_store([row[place] for place in places])
    return [kept for effect in effects if (kept := merged.get(effect, effect))]


def as_one_store(stores: Sequence[Node]) -> Node:
    element, first = Axis("element", len(stores), "unrolled"), stores[0]
    value, offset, mask, counts = first.value, first.offset, first.mask, first.counts
    for place, store in enumerate(stores[1:], 1):
        is_here = compute("eq", element, place)
        value, mask = compute("select", is_here, store.value, value), compute("select", is_here, store.mask, mask)
    over = stores[0].detail._replace(axes=(*stores[0].axes, element))
    return binder("store", over, value, compute("add", offset, element), mask, [*counts, element.count])
