"""The local search that both devices' schedulers run over the sizes of a tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from ..graph.nodes import Axis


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
