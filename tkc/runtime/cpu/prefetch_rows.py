"""Prefetches the rows that the subscripts of a ragged loop will pick a few iterations later.

A CPU runs ahead of a regular loop by itself, but it mispredicts the end of each ragged one and starts again. Where
the rows are cached already the requests cost up to a quarter of the time; elsewhere they save up to half of it. A
regular loop gets none: with cached rows they can double its time.

A `prefetch_hint` node is the subscript that is its first argument. The others are offsets to prefetch, and its detail
has the buffer and the length in bytes for each.

    x[col[p], d]  ->  the same, and prefetch(x[col[p + 8], 0])

Precondition: the later subscript is read from inside its array, which the nest does not write, and needs no further
check or unsafe read. A prefetch never faults, and changes no value.
"""

from __future__ import annotations

import math

from ..graph.affine import affine
from ..graph.arithmetic import compute
from ..graph.build import load_node
from ..graph.nodes import Axis, Buffer, LoadInfo, Node, graph_nodes, is_safe_load, new_node, size_node
from ..graph.rewrite import at_origin, transform
from ..schedule.nest_stats import AccessStats, NestStats

ROWS_AHEAD = 8
LONGEST_FETCHED_ROW = 512  # bytes; the hardware goes on from there


def with_picked_rows_prefetched(stats: NestStats, least_bytes: int) -> tuple[Node, ...]:
    effects = stats.nest.effects
    if any(effect.op == "update" and effect.detail.ordered for effect in effects):
        return effects  # each block of such a scatter passes most terms by, and would pay for them all
    hints: dict[Node, dict[Node, tuple[Buffer, int]]] = {}
    for access in stats.accesses:
        if access.node.buffer.nbytes >= least_bytes and (found := later_row(stats, access)):
            subscript, offset, length = found
            hints.setdefault(subscript, {})[offset] = access.node.buffer, length
    hinted = {
        node: new_node("prefetch_hint", (node, *rows), node.dtype, tuple(rows.values()), (node.low, node.high))
        for node, rows in hints.items()
    }
    return transform(effects, given=hinted)


def subscripts_of(access: Node) -> list[Node]:
    return [node for node in graph_nodes([access.offset], lambda node: node.op != "load") if node.op == "load"]


def later_row(stats: NestStats, access: AccessStats) -> tuple[Node, Node, int] | None:
    """The subscript whose reading is the time to ask; and the offset and the length of a row to come."""
    subscript = next(filter(subscripts_of, subscripts_of(access.node)), None)
    if not subscript or any(axis.kind == "lanes" for axis in subscript.free):
        return None
    around = [axis for axis in stats.loops_around(subscript.free) if axis.kind not in ("lanes", "unrolled")]
    iterations = math.ceil(ROWS_AHEAD / math.prod(axis.extent for axis in subscript.free if axis.kind == "unrolled"))
    if not around or not (later := read_later(subscript, around[-1], iterations)):
        return None
    (offset,) = transform([access.node.offset], given={subscript: later})
    row = offset.free.difference(subscript.free, around)
    start = at_origin(offset, row)
    return (subscript, start, row_bytes(access, row)) if is_harmless(start, subscript) else None


def read_later(load: Node, loop: Axis, iterations: int) -> Node | None:
    """It is held within the array and not within the loop, so that it runs on into the next ragged row."""
    buffer, distance = load.buffer, iterations * (affine(load.offset).strides.get(loop) or 0)
    if load.volatile or not 0 < distance <= buffer.last - buffer.first:
        return None
    held = compute("max", load.offset, size_node((buffer, "first"), buffer.first))
    held = compute("min", held, size_node((load, "last"), buffer.last - distance))
    return load_node(LoadInfo(buffer), compute("add", held, size_node((load, "distance"), distance)))


def is_harmless(offset: Node, subscript: Node) -> bool:
    """Whether it can be found wherever the subscript is read, without a further loop, test or unsafe read."""
    added = set(graph_nodes([offset])).difference(graph_nodes([subscript]))
    return not any(
        node.is_reducer or node.op in ("check", "previous") or (node.op == "load" and not is_safe_load(node))
        for node in added
    )


def row_bytes(access: AccessStats, row: frozenset[Axis]) -> int:
    """The length of the row's first contiguous run, rounded to whole lines so that similar sizes share their code."""
    run = 1
    for stride, extent in sorted((stride, axis.extent) for axis in row if (stride := access.strides[axis])):
        run += stride * (extent - 1) if 0 < stride <= 2 * run else 0
    length = min(run * access.itemsize, LONGEST_FETCHED_ROW)
    return length if length <= 64 else length + -length % 64
