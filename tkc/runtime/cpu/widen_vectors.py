"""Gives a long chain of operations vectors of several registers, so that the steps of independent chains alternate.

    exp(tanh(x[0:8])), exp(tanh(x[8:16]))  ->  exp(tanh(x[0:16]))

A core looks too few instructions ahead to overlap two such chains that follow each other.

Precondition: the lanes read and write neighbours, or one element. Any tile is right, so this only changes a schedule.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import product

from ..graph.nodes import SMALL_EXTENT, Axis, Node, nominal_volume
from ..interface import ELEMENTARY
from ..schedule.nest_stats import NestStats, operation_cost
from ..schedule.schedule import Schedule, Tiling

LEAST_CHAINS = (12, 24)  # additions, one after the other: from the cache, and where memory takes some of the time
WIDEST_BYTES = 128
MOST_ACCUMULATORS = 32  # registers' worth
MOST_CODE = 2000  # operations in a tile
FEWEST_TILES = 8  # along an axis that they do not divide


def with_wide_vectors(stats: NestStats, schedule: Schedule, vector_bytes: int) -> Schedule:
    vectors = {axis: tiling for axis, tiling in schedule.tilings.items() if tiling.vector}
    if not vectors or stats.column_sums or not has_long_chain(stats, vectors):
        return schedule
    if not moves_neighbours(stats, vectors, schedule.packed):
        return schedule
    for factor in (n for n in (4, 2) if n * vector_bytes <= WIDEST_BYTES):
        tilings = widened(schedule.tilings, factor)
        fits = all(is_long(axis, tilings[axis].span) for axis in vectors)
        is_small = factor * stats.accumulators(tilings) <= MOST_ACCUMULATORS
        if fits and is_small and factor * stats.code_size(tilings) <= MOST_CODE:
            return replace(schedule, tilings=tilings)
    return schedule


def is_long(axis: Axis, span: int) -> bool:
    return axis.exact and (axis.nominal >= FEWEST_TILES * span or axis.extent % span == 0)


def moves_neighbours(stats: NestStats, vectors: Collection[Axis], packed: Collection[Node]) -> bool:
    """Whether all frequent accesses do, without a mask for each lane."""
    heaviest = max(nominal_volume(access.loops) for access in stats.accesses)
    often = (one for one in stats.accesses if one.node not in packed and 16 * nominal_volume(one.loops) > heaviest)
    pairs = product(often, vectors)
    return all(one.strides.get(axis, 0) in (0, 1) and axis not in one.node.mask.free for one, axis in pairs)


def has_long_chain(stats: NestStats, vectors: Collection[Axis]) -> bool:
    """Among the operations that run most often."""
    most = max(nominal_volume(node.free) for node in stats.nodes)
    lengths: dict[Node, float] = {}
    for node in stats.nodes:
        if not node.free.isdisjoint(vectors) and nominal_volume(node.free) * SMALL_EXTENT >= most:
            lengths[node] = operation_cost(node) + max((lengths.get(arg, 0) for arg in node.args), default=0)
    is_streaming = any(one.is_streamed and nominal_volume(one.loops) >= most for one in stats.accesses)
    return any(node.op in ELEMENTARY for node in lengths) and max(lengths.values()) >= LEAST_CHAINS[is_streaming]


def widened(tilings: dict[Axis, Tiling], factor: int) -> dict[Axis, Tiling]:
    """The tile stays about as large, since unrolling gives way: first along the lanes, then along other long axes."""
    result, left = dict(tilings), factor
    for axis, tiling in tilings.items():
        if tiling.vector:
            result[axis] = tiling._replace(unroll=max(tiling.unroll // factor, 1), width=tiling.width * factor)
            left = min(left, max(factor // tiling.unroll, 1))
    for axis, tiling in tilings.items():
        if not tiling.vector and axis.extent > SMALL_EXTENT:
            result[axis], left = Tiling(width=max(tiling.width // left, 1)), max(left // tiling.width, 1)
    return result
