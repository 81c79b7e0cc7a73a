"""Turns a nest and its schedule into launches: tiles, packed copies, chunks, the grid and wide accesses.

    y = sum[j](t[j])  ->  partial[c] = sum[j in chunk c](t[j]); y = sum[c](partial[c])

Precondition: only `NestStats.splittable` is cut into chunks, which are merged in a fixed order. A packed operand is a
read that the nest does not write.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from ..graph.arithmetic import compute, conjoin
from ..graph.evaluation import Evaluation, Originals
from ..graph.nodes import INT_HIGH, SMALL_EXTENT, TRUE, Axis, Nest, Node, graph_nodes, nominal_volume, size_node
from ..graph.rewrite import replaced, transform
from ..sizes.symbolic import is_symbolic, nominal
from .launches import Launch, TiledNest
from .nest_stats import NestStats
from .overwrite_inputs import inputs_read_first, with_loads_marked
from .schedule import UNTILED, Schedule, Tiling, ceil_div, describe_tilings
from .skip_empty_tiles import EmptyTiles
from .steps import ScratchArray, StepList
from .tiling import Split, Strip, in_pieces, merged, split_inner_axes, under, winning_value, with_short_chains

Pieces = Mapping[Axis, tuple[Axis, int]]  # for an axis that is cut: the number of the piece, and its length in tiles
Regroup = Callable[[list[Axis], tuple[Node, ...], Mapping[Axis, Split]], tuple[list[Axis], tuple[Node, ...]]]


def choose_schedule(steps: StepList, stats: NestStats) -> Schedule:
    """It is chosen for the nominal sizes, so it is the same throughout a class. Any schedule is right for any sizes."""
    schedule: Schedule
    if any(is_symbolic(node.high) for node in (*stats.nest.outer, *stats.nodes)):
        copies = Evaluation(nominal)
        chosen = steps.target.best_schedule(steps, steps.target.stats(copies.of(stats.nest)))
        schedule = Originals(copies).of(chosen)
    else:
        schedule = steps.target.best_schedule(steps, stats)
    if not steps.allows("split_reducers"):
        schedule.chunks = 1
    return schedule


def pieces_of(stats: NestStats, schedule: Schedule) -> Pieces:
    """There are none if one tile holds all the terms, as it may at the small end of a class of sizes."""
    wanted, pieces = schedule.chunks, {}
    for axis in stats.splittable[0].axes if wanted > 1 else ():
        count = ceil_div(axis.extent, schedule.tilings.get(axis, UNTILED).span)
        if wanted > 1 and count > 1:
            usual = max(nominal(count), 2)
            number = ceil_div(usual, ceil_div(usual, min(wanted, usual)))  # at other sizes, the last may be empty
            pieces[axis] = Axis(f"{axis.name} chunk", number, "block"), ceil_div(count, number)
            wanted //= number
    return pieces


def plan_scheduled(steps: StepList, stats: NestStats, schedule: Schedule) -> None:
    nest, pieces = stats.nest, pieces_of(stats, schedule)
    if not pieces:
        return add_launch(steps, nest, schedule, {})
    steps.record("split_reducers", nest.name)
    splittable = stats.splittable
    numbers = [piece for piece, _ in pieces.values()]
    states = dict.fromkeys([*splittable, *(winning_value(node) for node in splittable if node.is_arg_reducer)])
    arrays = {node: ScratchArray(f"{nest.name}_partial", node, [*numbers, *nest.outer]) for node in states}
    add_launch(
        steps, nest._replace(effects=tuple(array.store(node) for node, array in arrays.items())), schedule, pieces
    )
    again = [piece.twin() for piece in numbers]
    partials = {node: array.load([*again, *nest.outer]) for node, array in arrays.items()}
    results, name = {node: merged(node, again, partials) for node in states}, f"{nest.name}_merge"
    if any(node not in states and nominal_volume(node.axes) > SMALL_EXTENT for node in stats.top):
        # A second long loop follows, whose every chunk would merge the first one's again.
        stored = steps.materialise(name, list(results.values()), nest.outer)
        results, name = {node: stored[result] for node, result in results.items()}, nest.name
    steps.add(replaced(nest, results)._replace(name=name))


def add_launch(steps: StepList, nest: Nest, schedule: Schedule, pieces: Pieces, regroup: Regroup | None = None) -> None:
    """Applies the schedule to the nest, runs the passes over the tiled nest, and adds its launch to the plan."""
    threads, splits = split_axes(steps, nest, schedule)
    overwritten = set() if regroup or steps.depth else inputs_read_first(nest, schedule, steps.overwrites)
    outer = [splits[axis] for axis in schedule.order if axis in splits]
    loops = [loop for axis in schedule.order if (loop := splits[axis].tiles if axis in splits else axis)]
    may_skip = schedule.cycles and not regroup and steps.allows("skip_empty_tiles")
    empty = EmptyTiles(steps, nest, splits, steps.tuning.long_axis if may_skip else INT_HIGH)
    if empty.windows or empty.is_live is not TRUE:
        steps.record("skip_empty_tiles", nest.name)
    nest, fillers = empty.nest, list[Axis]()
    if schedule.staged:
        steps.record("stage_tiles", nest.name)
        nest, fillers = steps.target.stage_operands(nest, schedule, splits)
    effects = split_inner_axes(with_operands_packed(steps, nest, schedule, splits), splits)
    effects = empty.skipped(
        over_tile(steps, nest.name, schedule, effects, outer, threads, may_coalesce=not regroup and not overwritten)
    )
    effects = with_loads_marked(effects, overwritten, conjoin(*(split.fresh for split in outer if split.thread)))
    if regroup:
        loops, effects = regroup(loops, effects, splits)
    strips = [
        Strip(
            empty.loop_for(splits[axis].tiles or axis if axis in splits else axis),
            piece,
            size_node(("length", piece), length),
        )
        for axis, (piece, length) in pieces.items()
    ]
    effects = in_pieces(effects, strips)
    if (nested := with_short_chains(effects)) != effects:
        steps.record("nest_long_sums", nest.name)
    grid, thread_axes = (*(strip.piece for strip in strips), *loops), (*threads.values(), *fillers)
    tiled = TiledNest(
        nest.name, steps.target.name, grid, thread_axes, schedule.threads, nested, {}, TRUE, schedule.resident
    )
    steps.verify(tiled, "tile")
    tiled = steps.target.finish(steps, tiled, schedule)
    blocks = ceil_div(math.prod(axis.extent for axis in tiled.grid), tiled.turns)
    parallel = nominal(blocks) > 1 and schedule.cycles > steps.tuning.cycles_to_go_parallel
    steps.steps.append(Launch(tiled, blocks, parallel, describe_launch(schedule, pieces, blocks), steps.gate))


def split_axes(steps: StepList, nest: Nest, schedule: Schedule) -> tuple[dict[int, Axis], dict[Axis, Split]]:
    """Gives the thread axes by their spacing, and the parts of each tiled axis."""
    threads = {
        spacing: Axis("thread", schedule.tilings[axis].threads, "threads", spacing=spacing)
        for axis, spacing in schedule.spacings.items()
    }
    may_overlap = not any(effect.volatile for effect in nest.effects) and not steps.overwrites_input(nest)
    exact = schedule.cycles > steps.tuning.cycles_to_specialise

    def is_unrolled_loop(axis: Axis, tiling: Tiling) -> bool:
        """Whether it is an unrolled inner loop, whose every term would carry a test unless its extent is known."""
        return axis not in nest.outer and not tiling.vector and tiling.threads == 1

    splits = {
        axis: Split(
            axis,
            tiling,
            threads.get(schedule.spacings.get(axis, 0)),
            may_overlap,
            exact or is_unrolled_loop(axis, tiling),
        )
        for axis, tiling in schedule.tilings.items()
        if tiling.span > 1
    }
    return threads, splits


def over_tile(
    steps: StepList,
    name: str,
    schedule: Schedule,
    effects: Sequence[Node],
    outer: Sequence[Split],
    threads: Mapping[int, Axis],
    may_coalesce: bool,
) -> list[Node]:
    """Repeats the effects for each element of a tile of the parallel axes that is this thread's to write."""
    own_threads = [split.thread for split in outer]
    group = [thread for thread in threads.values() if thread not in own_threads]
    tile = [part for split in outer for part in split.parts if part.kind != "threads"]
    if not steps.target.threads_iterations:
        # The shortest goes innermost, since the operands that vary along it are all held at once.
        tile.sort(key=lambda part: (part.kind == "lanes", -part.extent))
    fresh, counts = conjoin(*(split.fresh for split in outer)), [part.count for part in tile]
    own, writes = list(effects), list[Node]()
    if schedule.cycles and not schedule.staged and may_coalesce and steps.allows("coalesce_stores"):
        own, writes = steps.target.coalesce_stores(effects, outer, schedule.threads)
    if writes:
        steps.record("coalesce_stores", name)
    return [*writes, *(under(tile, counts, e, conjoin(fresh, leader_of(group, e))) for e in own)]


def describe_launch(schedule: Schedule, pieces: Pieces, blocks: int) -> str:
    parts = [describe_tilings(schedule.tilings)]
    parts += (f"{axis.name} in {piece.extent} chunks" for axis, (piece, _) in pieces.items())
    if schedule.staged:
        parts.append(f"{len(schedule.staged)} staged")
    return f"{', '.join(parts)}; {blocks} {'blocks' if nominal(blocks) > 1 else 'block'} ({schedule.reason})"


def leader_of(group: Sequence[Axis], effect: Node) -> Node:
    """Of the threads that finish a reducer together, only the first writes its result."""
    return conjoin(*(compute("eq", thread, 0) for thread in group if thread not in effect.axes))


def with_operands_packed(
    steps: StepList, nest: Nest, schedule: Schedule, splits: Mapping[Axis, Split]
) -> Sequence[Node]:
    present = set(graph_nodes(nest.effects))
    roots: Sequence[Node] = [*nest.effects, *(load for load in schedule.packed if load in present)]
    for split in splits.values():
        roots = split.applied_to(roots)
    effects, loads = roots[: len(nest.effects)], roots[len(nest.effects) :]
    if loads:
        steps.record("pack_operands", nest.name)
    outer = [splits[axis].tiles if axis in splits else axis for axis in schedule.order]
    last = [
        split.inner for split in splits.values() if split.tiling.vector or (split.thread and split.thread.spacing == 1)
    ]

    def place(axis: Axis) -> tuple[int, int]:
        rank = 0 if axis in outer else 4 if axis in last else {"unrolled": 2, "threads": 3}.get(axis.kind, 1)
        return rank, -axis.spacing if axis.kind == "threads" else axis.number

    copies: dict[Node, Node] = {}
    for free in dict.fromkeys(load.free for load in loads):
        steps.may_pack, alike = False, [load for load in loads if load.free == free]
        copies |= steps.materialise(f"{nest.name}_pack", alike, sorted(free, key=place))
        steps.may_pack = True
    return transform(effects, given=copies)
