"""Asks early for the memory of large arrays, which keeps more of it in flight than a CPU's hardware would.

    x[i, j]  ->  the same, and prefetch(x[i + 1, j])

Precondition: the offset needs no read and no reducer. A prefetch never faults, and changes no value.
"""

from __future__ import annotations

import math

from ..graph.nodes import Nest, Node, Prefetch, graph_nodes
from ..graph.rewrite import transform, with_detail
from ..schedule.nest_stats import AccessStats, NestStats
from ..sizes.symbolic import nominal
from ..tuning import Tuning
from .prefetch_rows import with_picked_rows_prefetched
from .shuffles import lane_stride

BYTES_AHEAD = 2048
FAR_JUMP = 512  # bytes from one iteration to the next, which the hardware does not foresee
SHORT_ROW = 2**15  # bytes; the next such row is fetched while this one is worked on


def with_prefetches(nest: Nest, tuning: Tuning) -> tuple[Node, ...]:
    stats = NestStats(nest, roughly=True)
    transposes = any(
        access.node.detail.across and (access.is_load or lane_stride(access.node)[1] is None)
        for access in stats.accesses
    )
    marked: dict[Node, Node] = {}
    for access in sorted(stats.accesses, key=lambda access: not access.is_load):
        if (
            access.node.op != "update"
            and is_direct(access.node)
            and (ahead := fetch_ahead(access, transposes, tuning.least_prefetched_bytes))
        ):
            node = access.node if access.is_load else transform([access.node], given=marked)[0]
            marked[access.node] = with_detail(node, ahead=ahead)
    effects = transform(nest.effects, given=marked)
    if not any(node.op == "check" for node in stats.nodes):
        return effects
    return with_picked_rows_prefetched(
        NestStats(nest._replace(effects=effects), roughly=True), tuning.least_prefetched_bytes
    )


def is_direct(access: Node) -> bool:
    return not any(node.op == "load" or node.is_reducer for node in graph_nodes([access.offset]))


def fetch_ahead(access: AccessStats, transposes: bool, large: int) -> Prefetch | None:
    """So many rows as a transpose has would evict each other's early lines from the first level."""
    loops = [axis for axis in access.loops if axis.kind == "loop" and axis.nominal > 1 and access.strides.get(axis)]
    jump = abs(nominal(access.strides[loops[-1]]) or 0) * access.itemsize if loops else 0
    if jump < 64 or access.footprint < large / 4:
        return None
    if transposes:
        return Prefetch(loops[-1], 4, level=2)
    if not access.is_load:
        return None
    if not access.is_streamed or access.footprint < large:
        return Prefetch(loops[-1], 8) if jump >= FAR_JUMP else None
    if jump >= 4 * FAR_JUMP and loops[1:]:
        return Prefetch(loops[-2], 1, level=2)  # down the columns: the same rows, in the next tile
    if jump * nominal(loops[-1].extent) <= SHORT_ROW and loops[1:]:
        return Prefetch(loops[-2], 1)
    copies = math.prod(axis.extent for axis in access.strides if axis.kind == "unrolled")
    return Prefetch(loops[-1], max(BYTES_AHEAD // max(64 * copies, min(jump, 128)), 1))
