"""Turns a nest and its schedule into launches: tiles, packed copies, chunks, the grid and wide accesses.

    y = sum[j](t[j])  ->  partial[c] = sum[j in chunk c](t[j]); y = sum[c](partial[c])

Precondition: only `Survey.divisible` is cut into chunks, which are merged in a fixed order. A packed operand is a read
that the nest does not write.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from .graph import (
    ALWAYS,
    INT_HIGH,
    NOUGHT,
    SMALL_EXTENT,
    Axis,
    Nest,
    Node,
    Over,
    Reach,
    compute,
    conjoin,
    graph_nodes,
    load_node,
    size_node,
    transform,
    volume,
)
from .steps import Launch, ScratchArray, StepList, replaced
from .survey import Survey, describe_tilings
from .tiling import (
    UNTILED,
    Schedule,
    Split,
    Strip,
    TiledNest,
    Tiling,
    in_pieces,
    instruction_count,
    merged,
    split_inner_axes,
    steps_over,
    under,
    winning_value,
    with_short_chains,
)
from .triangles import DeadTiles
from .widening import with_vector_accesses

CYCLES_A_BLOCK = 10_000
CYCLES_TO_GO_PARALLEL = 40_000
CYCLES_TO_SPECIALISE = {"cpu": 500_000, "cuda": 20_000}  # on whether tiles divide their axes

Pieces = Mapping[Axis, tuple[Axis, int]]  # for an axis that is cut: the number of the piece, and its steps
Regroup = Callable[[list[Axis], tuple[Node, ...], Mapping[Axis, Split]], tuple[list[Axis], tuple[Node, ...]]]


def plan_scheduled(steps: StepList, survey: Survey, schedule: Schedule) -> None:
    nest = survey.nest
    if schedule.chunks == 1:
        return add_launch(steps, nest, schedule, {})
    wave, wanted, pieces = survey.divisible, schedule.chunks, {}
    for axis in wave[0].detail.axes:
        count = steps_over(axis.extent, schedule.tilings.get(axis, UNTILED).span)
        if wanted > 1 and count > 1:
            length = steps_over(count, min(wanted, count))
            pieces[axis] = Axis(f"{axis.detail} chunk", steps_over(count, length), "block"), length
            wanted //= pieces[axis][0].extent
    numbers = [piece for piece, _ in pieces.values()]
    states = dict.fromkeys([*wave, *(winning_value(node) for node in wave if node.op.startswith("arg"))])
    arrays = {node: ScratchArray(f"{nest.name}_partial", node, [*numbers, *nest.outer]) for node in states}
    add_launch(
        steps, nest._replace(effects=tuple(array.store(node) for node, array in arrays.items())), schedule, pieces
    )
    again = [piece.twin() for piece in numbers]
    partials = {node: array.load([*again, *nest.outer]) for node, array in arrays.items()}
    results, name = {node: merged(node, again, partials) for node in states}, f"{nest.name}_merge"
    if any(node not in states and volume(node.detail.axes) > SMALL_EXTENT for node in survey.top):
        # A second long loop follows, whose every chunk would merge the first one's again.
        stored = steps.materialise(name, list(results.values()), nest.outer)
        results, name = {node: stored[result] for node, result in results.items()}, nest.name
    steps.add(replaced(nest, results)._replace(name=name))


def add_launch(steps: StepList, nest: Nest, schedule: Schedule, pieces: Pieces, regroup: Regroup | None = None) -> None:
    threads = {
        spacing: Axis("thread", schedule.tilings[axis].threads, "threads", spacing=spacing)
        for axis, spacing in schedule.spacings.items()
    }
    may_overlap = not any(effect.volatile for effect in nest.effects)
    exact = schedule.cycles > CYCLES_TO_SPECIALISE[steps.device] * bool(steps.tuning_floor)

    def is_unrolled_loop(axis: Axis, tiling: Tiling) -> bool:
        """Whose every term would otherwise carry a test."""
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
    outer = [splits[axis] for axis in schedule.order if axis in splits]
    loops = [loop for axis in schedule.order if (loop := splits[axis].steps if axis in splits else axis)]
    dead = DeadTiles(nest, splits, steps.long_axis if schedule.cycles and not regroup else INT_HIGH)
    nest, fillers = dead.nest, list[Axis]()
    if schedule.staged:
        from .cuda_staging import with_operands_staged

        nest, fillers = with_operands_staged(nest, schedule, splits)
    effects = split_inner_axes(with_operands_packed(steps, nest, schedule, splits), splits)
    own_threads = [split.thread for split in outer]
    group = [thread for thread in threads.values() if thread not in own_threads]
    tile = [part for split in outer for part in split.parts if part.kind != "threads"]
    # On a CPU the shortest is innermost, since the operands that vary along it are all held at once.
    tile.sort(key=lambda part: (part.kind == "lanes", -part.extent * (steps.device == "cpu")))
    fresh, counts = conjoin(*(split.fresh for split in outer)), [part.count for part in tile]
    own, writes = list(effects), list[Node]()
    if steps.device == "cuda" and schedule.cycles and not schedule.staged and not regroup:
        from .cuda_records import staged_records

        own, writes = staged_records(effects, outer, schedule.threads, not steps.tuning_floor)
    effects = dead.skipped([*writes, *(under(tile, counts, e, conjoin(fresh, leader_of(group, e))) for e in own)])
    if regroup:
        loops, effects = regroup(loops, effects, splits)
    strips = [
        Strip(
            dead.loop_for(splits[axis].steps or axis if axis in splits else axis),
            piece,
            size_node(("length", piece), length),
        )
        for axis, (piece, length) in pieces.items()
    ]
    effects = with_short_chains(in_pieces(effects, strips))
    grid = [*(strip.piece for strip in strips), *loops]
    if steps.device == "cpu":
        grid, effects = in_cpu_blocks(grid, effects, schedule.cycles)
        if schedule.cycles:
            from .cpu_accesses import with_cpu_accesses
            from .cpu_prefetches import with_cpu_prefetches

            tiles = Nest(nest.name, tuple(grid), with_cpu_accesses(effects))
            effects = with_cpu_prefetches(tiles, not steps.tuning_floor)
    else:
        from .cuda_prefetches import with_gpu_prefetches

        effects = with_gpu_prefetches(with_vector_accesses(effects), not steps.tuning_floor)
    gate = ALWAYS
    if steps.gate and steps.device == "cuda":
        gate = compute("ne", load_node(Reach(steps.gate), NOUGHT), 0)
    hints = unroll_hints(effects) if schedule.cycles and steps.device == "cuda" else {}
    thread_axes = (*threads.values(), *fillers)
    tiled = TiledNest(
        nest.name, steps.device, tuple(grid), thread_axes, schedule.threads, effects, hints, gate, schedule.resident
    )
    blocks = math.prod(axis.extent for axis in grid)
    parallel = blocks > 1 and (schedule.cycles > CYCLES_TO_GO_PARALLEL or not steps.tuning_floor)
    cut = "".join(f", {axis.detail} in {piece.extent} chunks" for axis, (piece, _) in pieces.items())
    cut += f", {len(schedule.staged)} staged" * bool(schedule.staged)
    note = f"{describe_tilings(schedule.tilings)}{cut}; {blocks} block{'s' * (blocks > 1)} ({schedule.reason})"
    steps.steps.append(Launch(tiled, blocks, parallel, note, steps.gate))


def leader_of(group: Sequence[Axis], effect: Node) -> Node:
    """Of the threads that finish a reducer together, only the first writes its result."""
    return conjoin(*(compute("eq", thread, 0) for thread in group if thread not in effect.detail.axes))


def with_operands_packed(
    steps: StepList, nest: Nest, schedule: Schedule, splits: Mapping[Axis, Split]
) -> Sequence[Node]:
    present = set(graph_nodes(nest.effects))
    roots: Sequence[Node] = [*nest.effects, *(load for load in schedule.packed if load in present)]
    for split in splits.values():
        roots = split.applied_to(roots)
    effects, loads = roots[: len(nest.effects)], roots[len(nest.effects) :]
    outer = [splits[axis].steps if axis in splits else axis for axis in schedule.order]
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


def in_cpu_blocks(grid: list[Axis], effects: Sequence[Node], cycles: float) -> tuple[list[Axis], tuple[Node, ...]]:
    """Move the fastest axes of the grid inside the block, until it has work enough."""
    tiles = math.prod(axis.extent for axis in grid)
    wanted = math.ceil(CYCLES_A_BLOCK * tiles / cycles) if cycles else tiles
    loops: list[Axis] = []
    while len(grid) > 1 and grid[-1].extent <= wanted:
        wanted //= max(grid[-1].extent, 1)
        loops.insert(0, grid.pop())
    if not grid:
        return grid, tuple(effects)
    loops.insert(0, grid.pop())
    piece = Axis("block", steps_over(loops[0].extent, wanted), "block")
    strip = Strip(loops[0], piece, size_node(("length", piece), wanted), may_be_even=False)
    return [*grid, piece], tuple(strip.within_piece(under(loops, [axis.count for axis in loops], e)) for e in effects)


def unroll_hints(effects: Sequence[Node]) -> dict[Axis, int]:
    """Unroll a GPU's innermost loops, so that several iterations' loads are in flight."""
    binders = [node for node in graph_nodes(effects) if isinstance(node.detail, Over)]
    loops = {node: [axis for axis in node.detail.axes if axis.kind in ("loop", "scan")] for node in binders}
    enclosing = {axis for node, axes in loops.items() if axes for axis in (*node.free, *axes[:-1])}
    hints, is_staged = {}, any(node.op == "stage" for node in graph_nodes(effects))
    for axis in dict.fromkeys(axes[-1] for axes in loops.values() if axes and axes[-1] not in enclosing):
        body = [node for node in graph_nodes(effects) if axis in node.free and node.dtype != "int64"]
        size: float = instruction_count(body)
        size /= 4 if is_staged else 1  # reads from shared memory hold their registers only briefly
        hints[axis] = 8 if size <= 32 else 4 if size <= 160 else 2 if size <= 400 else 1
    return {axis: hint for axis, hint in hints.items() if hint > 1}
