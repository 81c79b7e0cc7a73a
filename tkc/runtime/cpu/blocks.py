"""Gives each block of a CPU launch work enough to be worth handing to a thread.

    grid i in 0:N: f(i)  ->  grid b in 0:N / n: for r in 0:n: f(b * n + r)

Precondition: none, since the points of a grid are independent.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..graph.nodes import Axis, Node, size_node
from ..schedule.schedule import ceil_div
from ..schedule.tiling import Strip, under
from ..sizes.symbolic import nominal
from ..tuning import Tuning


def in_blocks(
    grid: list[Axis], effects: Sequence[Node], cycles: float, tuning: Tuning
) -> tuple[list[Axis], tuple[Node, ...]]:
    """Move the fastest axes of the grid inside the block, until it has work enough."""
    tiles = math.prod(nominal(axis.extent) for axis in grid)
    wanted = math.ceil(tuning.block_cycles * tiles / cycles) if cycles else tiles
    loops: list[Axis] = []
    while len(grid) > 1 and nominal(grid[-1].extent) <= wanted:
        wanted //= max(nominal(grid[-1].extent), 1)
        loops.insert(0, grid.pop())
    if not grid:
        return grid, tuple(effects)
    loops.insert(0, grid.pop())
    piece = Axis("block", ceil_div(loops[0].extent, wanted), "block")
    strip = Strip(loops[0], piece, size_node(("length", piece), wanted), may_be_even=False)
    return [*grid, piece], tuple(strip.within_piece(under(loops, [axis.count for axis in loops], e)) for e in effects)
