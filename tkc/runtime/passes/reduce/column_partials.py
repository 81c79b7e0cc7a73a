"""Carries out the `column_sum` effects of a tiled nest: each block sums a stretch of rows into its own partial sums.

Where a block has no loop over the columns the sums stay in registers. Otherwise a CPU adds them up in memory.

    column_sum(t[r, n])  ->  partial[block, n] = sum[r in block](t[r, n]); total[n] = sum[block](partial[block, n])

Precondition: `loops_in_block` accepts the schedule. A row that two tiles overlap counts only in its own, and no stretch
is longer than the accuracy allows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import binder, rebind, reducer, update_node
from ...graph.nodes import ZERO, Axis, BinderInfo, Node, graph_nodes, new_node, size_node
from ...graph.rewrite import transform, with_fields
from ...loops.instructions import WARP
from ...schedule.schedule import UNTILED, Schedule, ceil_div
from ...schedule.steps import ScratchArray, StepList
from ...schedule.tiling import Split, Strip, in_pieces, under
from ...sizes.symbolic import nominal

LONGEST_STRETCH = 256  # tiles, for the promised accuracy


class Stretch(NamedTuple):
    axis: Axis
    length: int  # in tiles
    inside: Sequence[Axis]  # the parallel axes that a block loops over, for each of its tiles along `axis`


def tiles_along(schedule: Schedule, axis: Axis) -> int:
    return ceil_div(axis.extent, schedule.tilings.get(axis, UNTILED).span)


def loops_in_block(
    steps: StepList, schedule: Schedule, summed: Sequence[Axis], columns: Sequence[Axis], count: int
) -> Stretch | None:
    """The stretch of rows that each block sums, or None if `count` sums for each column do not suit this schedule."""
    order = [axis for axis in schedule.order if tiles_along(schedule, axis) > 1]
    axis = next((axis for axis in reversed(order) if axis in summed), None)
    if not axis:
        return None
    inside = [] if steps.target.threads_iterations else order[order.index(axis) + 1 :]
    is_looped = any(tiles_along(schedule, column) > 1 for column in columns if column not in order or column in inside)
    if is_looped and steps.target.threads_iterations:
        return None
    wanted = steps.tuning.threads_a_processor * steps.target.processors // schedule.threads
    tiles = math.prod(nominal(tiles_along(schedule, other)) for other in order if other not in inside)
    length = min(max(tiles // wanted, 2), LONGEST_STRETCH)
    partials = math.prod(nominal(tiles_along(schedule, other)) for other in summed) / length
    partials *= math.prod(
        schedule.tilings[a].threads for a in summed if a in schedule.spacings and not is_group(schedule, a)
    )
    size = 8 * count * partials * math.prod(nominal(column.extent) for column in columns)
    return Stretch(axis, length, inside) if size <= max(steps.budget, steps.tuning.column_partial_bytes) else None


def is_group(schedule: Schedule, axis: Axis) -> bool:
    """Whether its threads can finish a sum together."""
    is_lowest = schedule.spacings.get(axis) == 1 and schedule.threads % WARP == 0
    return is_lowest and schedule.tilings[axis].threads.bit_count() == 1


def with_fused_effects(total: Node, effects: Sequence[Node]) -> Node:
    """The sum, whose loop also carries out the effects."""
    return with_fields(total, position=new_node("fused_effects", tuple(effects), "bool"))


class ColumnSums:
    def __init__(
        self, steps: StepList, schedule: Schedule, name: str, summed: Sequence[Axis], columns: Sequence[Axis]
    ) -> None:
        self.steps, self.schedule, self.name, self.summed, self.columns = steps, schedule, name, summed, columns
        self.partials: list[ScratchArray] = []

    def totals(self, columns: Sequence[Axis]) -> list[Node]:
        shares = [axis.twin() for axis in self.partials[0].axes[: -len(columns) or None]]
        return [reducer("sum", shares, array.load([*shares, *columns])) for array in self.partials]

    def regrouped(
        self, grid: Sequence[Axis], effects: Sequence[Node], splits: Mapping[Axis, Split]
    ) -> tuple[list[Axis], tuple[Node, ...]]:
        """The grid and the effects of the launch."""
        sum_effects = [effect for effect in effects if effect.op == "column_sum"]
        others = [effect for effect in effects if effect.op != "column_sum"]
        stretch = loops_in_block(self.steps, self.schedule, self.summed, self.columns, len(sum_effects))
        assert stretch
        loop_of = {axis: splits[axis].tiles if axis in splits else axis for axis in self.schedule.order}
        row, *inside = (loop for axis in (stretch.axis, *stretch.inside) if (loop := loop_of[axis]))
        piece = Axis("stretch", ceil_div(row.extent, stretch.length), "block")
        grid = [piece if axis is row else axis for axis in grid if axis not in inside]
        rows = [splits[axis] for axis in self.summed if axis in splits]
        fresh = conjoin(*(split.fresh for split in rows))  # the rows that exist, and that no other tile has
        parts = [part for split in rows for part in split.parts if part.kind != "threads"]
        group = [split.thread for split in rows if split.thread and is_group(self.schedule, split.axis)]
        shares = [piece, *(loop for axis in self.summed if (loop := loop_of[axis]) in grid)]
        shares += [split.thread for split in rows if split.thread and split.thread not in group]
        self.partials = [ScratchArray(f"{self.name}_partial", e.value, [*shares, *self.columns]) for e in sum_effects]
        place = [*shares, *(splits[axis].index if axis in splits else axis for axis in self.columns)]
        kept = [axis for axis in sum_effects[0].axes if axis not in parts]
        if inside or any(axis.kind == "loop" for axis in kept):
            effects = self.added_in_memory(sum_effects, others, parts, fresh, kept, place)
            effects = [under([row, *inside], [axis.count for axis in (row, *inside)], effect) for effect in effects]
        else:
            effects = self.kept_in_registers(sum_effects, others, [row, *parts, *group], fresh, kept, place)
        strip = Strip(row, piece, size_node(("length", piece), stretch.length), may_be_even=False)
        return grid, in_pieces(effects, [strip])

    def kept_in_registers(
        self,
        sum_effects: list[Node],
        others: list[Node],
        summed: list[Axis],
        fresh: Node,
        kept: list[Axis],
        place: list[Node],
    ) -> list[Node]:
        stores: list[Node] = []
        leads = conjoin(*(compute("eq", axis, 0) for axis in summed if axis.kind == "threads"))
        for effect, array in zip(sum_effects, self.partials, strict=True):
            total, mask = summed_over(effect, summed, fresh, [] if stores else others)
            stores.append(rebind(array.store(total, place), kept, mask=conjoin(mask, leads)))
        return stores

    def added_in_memory(
        self,
        sum_effects: list[Node],
        others: list[Node],
        summed: list[Axis],
        fresh: Node,
        kept: list[Axis],
        place: list[Node],
    ) -> list[Node]:
        self.steps.fill(f"{self.name}_clear", [array.buffer for array in self.partials], 0)
        updates = []
        for effect, array in zip(sum_effects, self.partials, strict=True):
            total, mask = summed_over(effect, summed, fresh, [])
            updates.append(rebind(update_node("sum", array.buffer, array.offset(place), total, mask), kept))
        loop = next((axis for axis in kept if axis.kind == "loop"), None)
        sums = [node for node in graph_nodes(others) if node.op == "sum" and node.axes[0] is loop]
        if not sums or any(loop in effect.axes for effect in others):
            return [*others, *updates]
        beside = [rebind(update, [axis for axis in kept if axis is not loop]) for update in updates]
        return list(transform(others, given={sums[0]: with_fused_effects(sums[0], beside)}))


def summed_over(effect: Node, axes: Sequence[Axis], fresh: Node, fused: Sequence[Node]) -> tuple[Node, Node]:
    """The sum of the effect's terms, and whether it is this thread's to write. Without rows it is 0."""
    own = tuple(axis for axis in axes if axis.kind not in ("lanes", "threads"))
    total = binder("sum", BinderInfo(own), effect.value, ZERO, fresh)
    total = reducer(
        "sum", [axis for axis in axes if axis not in own], with_fused_effects(total, fused) if fused else total
    )
    of_rows = conditions_of(fresh)
    return total, conjoin(*(condition for condition in conditions_of(effect.mask) if condition not in of_rows))
