"""Chooses a GPU block's tile for a nest that reads across the rows that it writes.

It rewrites nothing itself: `schedule/tiling.py` and `apply.py` carry a schedule out, and say what it must respect.
"""

from __future__ import annotations

from ..graph.nodes import Axis
from ..schedule.nest_stats import AccessStats, NestStats
from ..schedule.schedule import Schedule, Tiling
from ..schedule.steps import StepList
from .shared_memory import SHARED_BYTES, TileSource, tile_bytes

GPU_BYTES_A_CYCLE = 2000


def staged_transpose(steps: StepList, stats: NestStats) -> Schedule | None:
    """Gives no schedule where 16 bytes can move at a time, since a thread then transposes its own square as quickly."""
    if stats.inner or any(effect.op not in ("store", "column_sum") or effect.volatile for effect in stats.nest.effects):
        return None
    side = steps.tuning.transposed_side

    def unit_of(access: AccessStats) -> Axis | None:
        return next(
            (axis for axis, stride in access.strides.items() if stride in (1, 2) and 2 * axis.extent >= side), None
        )

    written = max((access for access in stats.accesses if not access.is_load), key=lambda access: access.footprint)
    along = unit_of(written)
    crossing = [
        access
        for access in stats.accesses
        if access.is_plain and access.is_streamed and unit_of(access) not in (None, along)
    ]
    crossing = [
        access for access in crossing if along in access.strides and access.node.dtype in ("float32", "float64")
    ]
    across = crossing and unit_of(crossing[0])
    if not along or not across:
        return None
    staged = [access.node for access in crossing if unit_of(access) is across]
    is_wide = along.extent % 4 == 0 and all(TileSource(node).width == 4 for node in staged)
    if not steps.decide("stage_tiles", stats.nest, not is_wide):
        return None
    width, rows = side // 2, side // 8
    tilings = {along: Tiling(2, width), across: Tiling(8, rows)}
    while tile_bytes(staged, tilings) > SHARED_BYTES / 2:
        if tilings[across].unroll == 2:
            return None
        tilings = {along: Tiling(1, width), across: Tiling(4 if tilings[along].unroll > 1 else 2, rows)}
    order = [axis for axis in stats.nest.outer if axis is not along] + [along]
    cycles, reason = (
        sum(access.footprint for access in stats.accesses) / GPU_BYTES_A_CYCLE,
        "reads lie across the writes",
    )
    return Schedule(
        tilings, order, {along: 1, across: width}, width * rows, staged=staged, cycles=cycles, reason=reason
    )
