"""Lets a GPU block compute a tile of an operand together, into shared memory, from where its threads read it.

The block fetches the tile in the order of the array's memory, whatever order its threads need it in.

    sum[k](f(a[i, k]) * b[k, j])  ->  tile[i, k] = f(a[i, k]); barrier; sum[k](tile[i, k] * b[k, j])

Precondition: all loops have fixed counts, so every thread meets every barrier. The operand has no reducer, and is no
product that would be fused with an addition, so its bits stay the same.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..graph.affine import affine
from ..graph.arithmetic import compute
from ..graph.build import load_node, rebind, store_node
from ..graph.nodes import (
    TRUE,
    ZERO,
    Axis,
    Buffer,
    LoadInfo,
    Nest,
    Node,
    graph_nodes,
    in_order,
    new_node,
    nominal_volume,
)
from ..graph.rewrite import replaced
from ..loops.instructions import WARP
from ..schedule.schedule import Schedule, Tiling, ceil_div
from ..schedule.tiling import Split
from ..sizes.symbolic import common_divisor

SHARED_BYTES = 44 * 1024  # for all the tiles of a block


def element_bytes(node: Node) -> int:
    return 8 if node.dtype == "float64" else 4


def tile_bytes(values: Sequence[Node], tilings: dict[Axis, Tiling]) -> float:
    """The shared memory that the values' tiles take, with room for the gaps between their rows."""
    sizes = [element_bytes(node) * math.prod(tilings[a].span for a in node.free if a in tilings) for node in values]
    return 1.25 * sum(sizes)


class TileSource:
    """How the largest array that a value reads lies in memory."""

    def __init__(self, value: Node) -> None:
        load = max(
            (node for node in graph_nodes([value]) if node.op == "load"), key=lambda node: nominal_volume(node.free)
        )
        self.buffer, self.strides = load.buffer, affine(load.offset).rough_strides
        self.axes = sorted(in_order(value.free), key=lambda axis: (abs(self.strides.get(axis) or 2**62), -axis.extent))
        others = [stride or 1 for axis, stride in self.strides.items() if axis is not self.axes[0]]
        is_plain = self.strides.get(self.axes[0]) == 1 and self.buffer.aligned and self.axes[0] not in load.mask.free
        widest = min(16 // self.buffer.itemsize, 4)
        self.width = common_divisor(widest, self.axes[0].extent, *others) if is_plain else 1  # of one access

    def fill_tilings(self, spans: Mapping[Axis, int], threads: int) -> dict[Axis, Tiling]:
        """Each thread's share of the tile, with neighbouring threads on neighbouring elements."""
        tilings, size = {}, math.prod(spans.get(axis, 1) for axis in self.axes)
        for axis in (axis for axis in self.axes if spans.get(axis, 1) > 1):
            width = math.gcd(self.width, spans[axis]) if axis is self.axes[0] and size >= self.width * threads else 1
            count = next(n for n in range(min(spans[axis] // width, threads), 0, -1) if spans[axis] // width % n == 0)
            tilings[axis], threads = Tiling(spans[axis] // width // count, count, width), threads // count
        return tilings

    def run_bytes(self, fills: Mapping[Axis, Tiling]) -> tuple[int, float]:
        """The bytes that a warp fetches side by side, and the cache lines of one request."""
        run, runs, left = 1, 1, WARP
        for axis, tiling in fills.items():
            count, stride = min(tiling.threads, left), abs(self.strides.get(axis) or 2**40)
            left = ceil_div(left, count)
            if stride <= max(run, 4):
                run += stride * (count * tiling.width - 1)
            else:
                runs *= count
        return run * self.buffer.itemsize, runs * (1 + (run - self.width) * self.buffer.itemsize / 128)


def tile_strides(value: Node, filled: Sequence[Axis], splits: Mapping[Axis, Split]) -> tuple[dict[Axis, int], int]:
    """The tile's layout and size: first the axis that threads read along, with gaps that keep writers' banks apart."""

    def rank(axis: Axis) -> tuple[bool, bool, int]:
        split = splits[axis]
        is_wide = split.tiling.width in (2, 4) and not split.tiling.rolled
        return not is_wide, split.thread is None, split.thread.spacing if split.thread else 0

    order = sorted(filled, key=rank)
    read = 1 if rank(order[0])[0] else min(splits[order[0]].tiling.width, 16 // element_bytes(value))
    strides, size = {}, 1
    for axis in order:
        if axis is filled[0] and size % (2 * read) == 0:
            size += read
        strides[axis], size = size, size * splits[axis].tiling.span
    return strides, size + -size % 4


def place_in_tile(strides: Mapping[Axis, int], splits: Mapping[Axis, Split]) -> Node:
    place = ZERO
    for axis, stride in strides.items():
        place = compute("add", place, compute("mul", splits[axis].within, stride))
    return place


def with_operands_staged(nest: Nest, schedule: Schedule, splits: Mapping[Axis, Split]) -> tuple[Nest, list[Axis]]:
    """Gives the nest that reads from shared memory, and the axes by which threads find their share of the tiles."""
    spans = {axis: split.tiling.span for axis, split in splits.items()}
    fillers: dict[tuple[int, int], Axis] = {}

    def filler(count: int, spacing: int) -> Axis | None:
        new = Axis("filler", count, "threads", spacing=spacing)
        return fillers.setdefault((count, spacing), new) if count > 1 else None

    stages: dict[frozenset[Axis], list[tuple[Node, Node, Node]]] = {}
    for value in schedule.staged:
        own, busy = {}, 1
        for axis, tiling in TileSource(value).fill_tilings(spans, schedule.threads).items():
            own[axis], busy = splits[axis].regrouped(tiling, filler(tiling.threads, busy)), busy * tiling.threads
        strides, size = tile_strides(value, list(own), splits)
        spare = filler(ceil_div(schedule.threads, busy), busy)
        filled = value
        for split in own.values():
            (filled,) = split.applied_to([filled])
        tile = Buffer("tile", value.dtype, 0, size - 1, shared=True)
        store = store_node(tile, place_in_tile(strides, own), filled, compute("eq", spare, 0) if spare else TRUE)
        store = rebind(
            store, [part for split in reversed(own.values()) for part in split.parts if part.kind != "threads"]
        )
        loops = frozenset(axis for axis in value.free - set(nest.outer) if axis not in splits or splits[axis].tiles)
        stages.setdefault(loops, []).append((value, store, place_in_tile(strides, splits)))
    loads: dict[Node, Node] = {}
    for members in stages.values():
        stage = new_node("stage", tuple(store for _, store, _ in members), "bool")
        loads |= {value: load_node(LoadInfo(store.buffer), place, stage) for value, store, place in members}
    return replaced(nest, loads), list(fillers.values())
