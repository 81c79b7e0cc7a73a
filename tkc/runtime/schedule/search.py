"""The local search that both devices' schedulers run over the sizes of a tile, and its options for `tkc tune`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..graph.nodes import Axis
from .choices import labelled
from .nest_stats import NestStats, trips
from .schedule import Schedule, describe_tilings
from .steps import StepList

MOST_OPTIONS = 8  # of one choice of `tkc tune`
WORST_ESTIMATE = 5  # times that of the usual schedule, beyond which one is no option
TILE_STEPS = 3


def first_tiles(options: Mapping[Axis, Sequence[int]]) -> list[dict[Axis, int]]:
    """Where a search starts: no tile, the short axes whole, and with them a few elements of the longest."""
    whole = {axis: axis.extent for axis, sizes in options.items() if axis.extent > 1 and axis.extent in sizes}
    longest = sorted((axis for axis in options if axis not in whole and 4 in options[axis]), key=lambda a: -a.nominal)
    tiles = [{}, whole, *(whole | dict.fromkeys(longest[:count], 4) for count in (1, 2, 3))]
    return [tile for place, tile in enumerate(tiles) if tile not in tiles[:place]]


def hill_climb(
    start: dict[Axis, int], options: Mapping[Axis, Sequence[int]], cost: Callable[[dict[Axis, int]], float]
) -> tuple[float, dict[Axis, int]]:
    """Change the tile along one axis at a time while that pays, preferring small steps."""
    sizes, best = start, cost(start)
    while True:
        moves = []
        for axis, choices in options.items():
            for size in (size for size in choices if size != sizes.get(axis, 1)):
                trial = {**sizes, axis: size}
                if (estimate := cost(trial)) < 0.99 * best:
                    moves.append(
                        (math.log(best / estimate) / abs(math.log(size / sizes.get(axis, 1))), estimate, trial)
                    )
        if not moves:
            return best, sizes
        _, best, sizes = max(moves, key=lambda move: move[0])


class Candidate(NamedTuple):
    """A schedule that a search has found, and those whose tiles differ from it along one axis."""

    schedule: Schedule
    neighbours: Callable[[], Iterable[Candidate]] = list


def neighbouring_tiles(sizes: dict[Axis, int], options: Mapping[Axis, Sequence[int]]) -> Iterator[dict[Axis, int]]:
    for axis, choices in options.items():
        yield from ({**sizes, axis: size} for size in choices if size != sizes.get(axis, 1))


def tuned_schedule(
    steps: StepList, stats: NestStats, usual: Candidate, rivals: Callable[[], Iterable[Candidate]]
) -> Schedule:
    """Asks for the choices in the order in which `tkc tune` makes them: the layout, steps of the tile, the chunks."""
    if not steps.is_tunable:
        return usual.schedule

    def likeliest(base: Candidate, find: Callable[[], Iterable[Candidate]]) -> dict[str, Candidate]:
        found = {layout_of(one.schedule): one for one in find()}
        found.pop(layout_of(base.schedule), None)
        near = [one for one in found.values() if one.schedule.cycles <= WORST_ESTIMATE * usual.schedule.cycles]
        return labelled(
            sorted(near, key=lambda one: one.schedule.cycles)[:MOST_OPTIONS], lambda one: label_of(one.schedule)
        )

    best = steps.choose("layout", stats.nest, usual, partial(likeliest, usual, rivals))
    for _ in range(TILE_STEPS):
        name, before = f"tile, from {label_of(best.schedule)}", best
        if (best := steps.choose(name, stats.nest, best, partial(likeliest, best, best.neighbours))) is before:
            break
    schedule = best.schedule
    return steps.choose(
        f"chunks, of {label_of(schedule)}", stats.nest, schedule, partial(other_chunks, stats, schedule)
    )


def other_chunks(stats: NestStats, schedule: Schedule) -> dict[str, Schedule]:
    most = trips(schedule.tilings, stats.splittable[0].axes) if stats.splittable else 1
    counts = {min(max(int(schedule.chunks * factor), 1), most) for factor in (1 / 4, 1 / 2, 2, 4)} - {schedule.chunks}
    return {f"{count} chunks": replace(schedule, chunks=count) for count in sorted(counts)}


def layout_of(schedule: Schedule) -> Hashable:
    return frozenset(schedule.tilings.items()), frozenset(schedule.spacings.items()), bool(schedule.staged)


def label_of(schedule: Schedule) -> str:
    return describe_tilings(schedule.tilings) + (", staged" if schedule.staged else "")
