"""Lets a GPU block write short rows through its shared memory, so that neighbouring threads write side by side.

A thread that stored its own row, one element at a time, would send a whole sector to the cache for each.

    y[thread, d] = v  ->  tile[thread, d] = v; barrier; y.flat[element] = tile.flat[element]

Precondition: the nest has no loop, and its unmasked stores write each element of a contiguous row just once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..graph.affine import affine, unrolled_offsets
from ..graph.arithmetic import compute
from ..graph.build import load_node, rebind, store_node
from ..graph.nodes import SMALL_EXTENT, TRUE, Axis, Buffer, LoadInfo, Node, graph_nodes, new_node
from ..graph.rewrite import at_origin
from ..loops.instructions import WARP
from ..schedule.tiling import Split
from ..tuning import Tuning

MOST_ROW_TILE_BYTES = 2**15


def coalesced_stores(
    effects: Sequence[Node], outer: Sequence[Split], threads: int, tuning: Tuning
) -> tuple[list[Node], list[Node]]:
    """The effects that are left for each element of a thread's tile, and those that write the block's rows."""
    rows = next((split for split in outer if split.thread and split.thread.extent == threads >= WARP), None)
    others = [split for split in outer if split is not rows]
    binders = [node for node in graph_nodes(effects) if node.is_binder]
    has_loops = any(axis.kind != "unrolled" for node in binders for axis in node.axes)
    if not rows or has_loops or any(split.tiles for split in others) or any(effect.volatile for effect in effects):
        return list(effects), []
    left, writes, room = list(effects), [], MOST_ROW_TILE_BYTES
    fields = [part for split in others for part in split.parts]
    for target in dict.fromkeys(effect.buffer for effect in effects if effect.op == "store"):
        stores = [effect for effect in effects if effect.buffer is target]
        length = row_length(stores, rows, fields)
        size = length * rows.tiling.span * target.itemsize
        is_large = target.nbytes >= tuning.least_record_bytes
        if length > 1 and size <= room and is_large and target.dtype in ("float32", "float64", "int64"):
            left, room = [effect for effect in left if effect not in stores], room - size
            writes.append(written_together(stores, rows, fields, length))
    return left, writes


def row_length(stores: Sequence[Node], rows: Split, fields: Sequence[Axis]) -> int:
    """The length of the rows, if the stores write each element just once and no wide store would serve; else 0."""
    strides = affine(stores[0].offset).strides
    is_plain = all(e.op == "store" and not e.axes and e.mask is TRUE for e in stores)
    bases = {(spread := unrolled_offsets(e.offset, 1)) and spread.base for e in stores}
    is_alike = len(bases) == 1 and all(affine(e.offset).strides == strides for e in stores)
    if not is_plain or not is_alike or not all(strides.get(part) for part in (*rows.parts, *fields)):
        return 0
    assert rows.thread
    length, first = (strides.get(rows.thread) or 0) // rows.tiling.width, min(e.offset.low for e in stores)
    if not 1 < length <= 2 * SMALL_EXTENT or len(stores) * math.prod(axis.extent for axis in fields) != length:
        return 0
    offsets = [[(strides.get(axis) or 0) * number for number in range(axis.extent)] for axis in fields]
    places = {e.offset.low - first + sum(point) for e in stores for point in itertools.product(*offsets)}
    is_one_access = len(stores) == rows.tiling.width == 1 and length * stores[0].buffer.itemsize in (8, 16)
    return length if places == set(range(length)) and not is_one_access else 0


def written_together(stores: Sequence[Node], rows: Split, fields: Sequence[Axis], length: int) -> Node:
    assert rows.thread
    target, first = stores[0].buffer, min(stores, key=lambda store: store.offset.low).offset
    size, strides = length * rows.tiling.span, affine(first).strides
    tile = Buffer("rows", target.dtype, 0, size + size // WARP, shared=True)

    def spread(place: Node) -> Node:
        """Leaves gaps that keep the writers' banks apart."""
        return compute("add", place, compute("quotient", place, WARP))

    own = compute("mul", rows.within, length)
    for axis in fields:
        own = compute("add", own, compute("mul", axis, strides[axis] or 0))
    parts = [part for part in (*rows.parts, *fields) if part is not rows.thread]
    fills = [store_node(tile, spread(compute("add", own, e.offset.low - first.low)), e.value) for e in stores]
    stage = new_node("stage", tuple(rebind(fill, parts) for fill in fills), "bool")
    turn = Axis("element", size // rows.thread.extent, "unrolled")
    element = compute("add", compute("mul", turn, rows.thread.extent), rows.thread)
    start = at_origin(first, [*parts, rows.thread])
    if rows.sticks_out:
        is_own = compute("lt", element, compute("mul", compute("sub", rows.axis.count, rows.start), length))
    else:
        is_own = compute("ge", element, compute("mul", compute("sub", rows.own_start, rows.start), length))
    value = load_node(LoadInfo(tile), spread(element), stage)
    return rebind(store_node(target, compute("add", start, element), value, is_own if rows.uneven else TRUE), [turn])
