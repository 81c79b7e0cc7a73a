"""Chooses a GPU block's tile for a nest shaped like a matrix product, such as a convolution or pairwise distances.

It rewrites nothing itself: `schedule/tiling.py` and `apply.py` carry a schedule out, and say what it must respect.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..graph.nodes import SMALL_EXTENT, Axis, Node, graph_nodes, in_order, volume
from ..loops.instructions import WARP
from ..schedule.nest_stats import AccessStats, NestStats
from ..schedule.schedule import Schedule, Tiling, ceil_div
from ..tuning import Tuning
from .matmul_costs import TileCosts
from .shared_memory import SHARED_BYTES, element_bytes, tile_bytes

LEAST_DEPTH = 8  # terms, below which an axis is part of a window
WHOLE_WINDOW = 32  # terms of a sum's short axes, which a stage holds together
SHORT_SUM = 128
MOST_ACCUMULATORS = 96
MANY_SUMS = 8


class Side(NamedTuple):
    """The tile along the rows, or along the columns. The first axis has the neighbouring threads."""

    tilings: dict[Axis, Tiling]
    threads: int
    copies: int


class ProductShape(NamedTuple):
    reducers: list[Node]
    rows: list[Axis]
    columns: list[Axis]


def product_shape(stats: NestStats, least: int) -> ProductShape | None:
    """The reducers that do most of the work, if each of their operands is shared along one of two sets of axes."""
    if not all(axis.exact and axis.kind == "loop" for axis in (*stats.nest.outer, *stats.inner)):
        return None
    work = {node: stats.terms_of(node) for node in stats.binders}
    heaviest = max(work, key=work.__getitem__, default=None)
    if not heaviest or not heaviest.is_reducer or volume(heaviest.axes) < least:
        return None
    free = heaviest.free
    reducers = [node for node in work if node.is_reducer and node.free == free and 8 * work[node] >= work[heaviest]]
    if any(node.op in ("ranks", "cprod") or (node.is_arg_reducer and node.axes[1:]) for node in reducers):
        return None
    summed = {axis for node in reducers for axis in node.axes}
    operands = [access.node.free & free for access in stats.accesses if not summed.isdisjoint(access.strides)]
    operands = [axes for axes in operands if axes != free]
    first = max(operands, key=volume, default=frozenset())
    columns = free - first
    rows = first.difference(*(axes for axes in operands if axes & columns))
    sides = [tileable(stats, axes) for axes in (rows, columns)]
    looped = [axis for side in sides for axis in side if axis not in stats.nest.outer]
    owners = {frozenset(node for node in stats.binders if axis in node.axes) for axis in looped}
    is_reordered = any(node.detail.ordered and node.axes[1:] for node in reducers)  # one axis keeps its order
    if min(map(volume, sides)) < least or len(owners) > 1 or is_reordered:
        return None
    return ProductShape(reducers, *sides)


def tileable(stats: NestStats, axes: frozenset[Axis]) -> list[Axis]:
    """The parallel axes of a side; failing those, one of an outermost reducer, which threads then finish together."""
    parallel = [axis for axis in in_order(axes) if axis in stats.nest.outer]
    looped = [axis for axis in in_order(axes) if axis in stats.inner and stats.may_reorder(axis)]
    return parallel or sorted(filter(stats.is_outermost, looped), key=lambda axis: axis.extent)[-1:]


def shared_operands(reducers: Sequence[Node], threaded: frozenset[Axis]) -> list[Node]:
    """The largest parts of the terms that several threads need. A product stays with the addition it is fused with."""
    summed = {axis for node in reducers for axis in node.axes}
    found: dict[Node, None] = {}
    seen: set[Node] = set()

    def visit(node: Node, parent: Node) -> None:
        if summed.isdisjoint(node.free) or node.dtype in ("int64", "bool"):
            return
        parts = list(graph_nodes([node]))
        is_fused = node.op == "mul" and parent.op in ("add", "sum")
        is_plain = node.dtype in ("float32", "float64") and not is_fused and not any(part.is_reducer for part in parts)
        if is_plain and not threaded <= node.free and any(part.op == "load" for part in parts):
            if node.free & threaded:
                found[node] = None
        elif node not in seen and not node.is_reducer:
            seen.add(node)
            for arg in node.args:
                visit(arg, node)

    for node in reducers:
        visit(node.term, node)
    return list(found)


def thread_shares(axes: Sequence[Axis], widths: dict[Axis, int], most: int) -> Iterator[tuple[int, ...]]:
    """Counts of threads along each axis: powers of two, or all that a short axis needs."""
    if not axes:
        yield ()
        return
    needed = ceil_div(axes[0].nominal, widths.get(axes[0], 1))
    counts = {1 << shift for shift in range(6) if 1 << shift < 2 * needed} | {needed, ceil_div(needed, 2)}
    for count in sorted(count for count in counts if count <= most):
        yield from ((count, *rest) for rest in thread_shares(axes[1:], widths, most // count))


def nearness(axis: Axis, accesses: Sequence[AccessStats]) -> float:
    """How much of the operands lies side by side along an axis."""
    return sum(access.footprint / abs(access.strides[axis] or 2**40) for access in accesses if axis in access.strides)


def side_options(axes: Sequence[Axis], accesses: Sequence[AccessStats], widest: int) -> list[Side]:
    """For each number of threads and of elements a thread, the tile that wastes least and reads the longest runs."""

    def loss(tilings: dict[Axis, Tiling]) -> float:
        covered = math.prod(1 + -axis.nominal % tiling.span / axis.nominal for axis, tiling in tilings.items())
        run = tilings[long[0]].span if long and long[0] in tilings else 1
        return covered * (1 + 0.6 / run) * (1 + 0.001 * len(tilings))

    short = [axis for axis in axes if axis.extent <= SMALL_EXTENT // 2]
    long = sorted((axis for axis in axes if axis not in short), key=lambda axis: -nearness(axis, accesses))[:3]
    wholes = [chosen for count in range(3) for chosen in itertools.combinations(short, count)]
    best: dict[tuple[int, int, bool], dict[Axis, Tiling]] = {}
    for whole, (wide, size) in itertools.product(wholes, [(None, 1), *itertools.product(long[:2], (2, 4, 8))]):
        widths = {axis: axis.extent for axis in whole} | ({wide: size} if wide else {})
        if not 2 <= math.prod(widths.values()) <= 12:
            continue
        for counts in thread_shares(long, widths, WARP):
            if counts and counts[0] == 1 and long[0].nominal > widths.get(long[0], 1):
                continue  # neighbouring threads would read and write far apart
            tilings = {axis: Tiling(width=width) for axis, width in widths.items()}
            for axis, count in zip(long, counts, strict=True):
                own = widths.get(axis, 1)
                if own * count > 1:
                    tilings[axis] = Tiling(ceil_div(own, widest), count, min(own, widest))
            key = math.prod(counts), math.prod(widths.values()), wide is None
            if key not in best or loss(tilings) < loss(best[key]):
                best[key] = {axis: tilings[axis] for axis in (*long, *short) if axis in tilings}
    least = min(map(loss, best.values()), default=0)
    return [Side(tilings, *key[:2]) for key, tilings in best.items() if loss(tilings) <= 1.3 * least]


def stage_depths(reducers: Sequence[Node], accesses: Sequence[AccessStats], terms: int) -> dict[Axis, Tiling]:
    """The part of the sums that one stage holds: their short axes, and a stretch of the nearest long one."""
    tilings: dict[Axis, Tiling] = {}
    for axes in dict.fromkeys(node.axes for node in reducers):
        window = 1
        for axis in sorted(axes, key=lambda axis: axis.extent):
            if axis.extent < LEAST_DEPTH and window * axis.extent <= WHOLE_WINDOW:
                tilings[axis], window = Tiling(width=axis.extent), window * axis.extent
        rest = [axis for axis in axes if axis not in tilings]
        if rest and not any(tilings[axis].rolled for axis in axes if axis in tilings):
            axis = max(rest, key=lambda axis: nearness(axis, accesses))
            length = 1 << ceil_div(terms, window + window // 4).bit_length() - 1 if window > 1 else terms
            length = axis.nominal if axis.nominal <= 1.5 * length else length
            tilings |= {axis: Tiling(length, rolled=True)} if length > 1 else {}
    return tilings


def product_schedules(stats: NestStats, shape: ProductShape, tuning: Tuning, block_sizes: range) -> Iterator[Schedule]:
    reducers, *sides = shape
    stores = [access for access in stats.accesses if not access.is_load]

    def urgency(axes: list[Axis]) -> float:
        """Neighbouring threads finish a reducer together, or else write side by side."""
        written = sum(access.footprint for access in stores for axis in axes if access.strides.get(axis) in (1, 2))
        return written if set(axes) <= set(stats.nest.outer) else math.inf

    sides.sort(key=urgency, reverse=True)
    groups = [urgency(axes) == math.inf for axes in sides]
    words = max(map(element_bytes, reducers)) // 4
    # After a short sum the writes matter, and neighbouring threads must make them side by side.
    is_short = volume(reducers[0].axes) <= SHORT_SUM and not any(groups)
    is_misaligned = is_short and any(
        stride and stride > 1 and stride % 4 for access in stores for stride in access.strides.values()
    )
    options = [
        side_options(sides[0], stats.accesses, 1 if is_misaligned else 4 // words),
        side_options(sides[1], stats.accesses, 4 // words),
    ]
    depths = [stage_depths(reducers, stats.accesses, terms) for terms in tuning.stage_depths]
    depths = [depth for place, depth in enumerate(depths) if depth not in depths[:place]]
    order = sorted(
        stats.nest.outer, key=lambda a: sum(access.footprint for access in stats.accesses if a not in access.strides)
    )
    operands: dict[frozenset[Axis], list[Node]] = {}
    for near, far in itertools.product(*options):
        threads, accumulators = near.threads * far.threads, near.copies * far.copies * words * len(reducers)
        is_sound = threads in block_sizes and far.threads > 1
        if not is_sound or not tuning.least_staged_accumulators <= accumulators <= MOST_ACCUMULATORS:
            continue
        group = math.prod(side.threads for side, is_group in zip((near, far), groups, strict=True) if is_group)
        if any(groups) and (group.bit_count() > 1 or threads % WARP):
            continue
        tile = near.tilings | far.tilings
        threaded = [axis for axis, tiling in tile.items() if tiling.threads > 1]
        spacings = {axis: math.prod(tile[a].threads for a in threaded[:n]) for n, axis in enumerate(threaded)}
        if (key := frozenset(threaded)) not in operands:
            operands[key] = shared_operands(reducers, key)
        fitting = [depth | tile for depth in depths if 0 < tile_bytes(operands[key], depth | tile) <= SHARED_BYTES]
        yield from (Schedule(tilings, order, spacings, threads, staged=operands[key]) for tilings in fitting[:2])


def cuts_across_rows(stats: NestStats, shape: ProductShape) -> bool:
    """Whether a large array is contiguous along an axis that no tile spans, so that most of each fetch is wasted."""
    spanned = {*shape.rows, *shape.columns, *(axis for node in shape.reducers for axis in node.axes)}
    largest = max(access.footprint for access in stats.accesses)
    units = [
        {a for a, stride in access.strides.items() if stride in (1, 2)}
        for access in stats.accesses
        if 4 * access.footprint > largest
    ]
    return any(axes and axes <= set(stats.nest.outer) - spanned for axes in units)


def feeds_many_sums(stats: NestStats, shape: ProductShape) -> bool:
    """Whether a short sum is only the start of a term, whose other work would find no registers beside its tile."""
    own = shape.reducers[0]
    around = (node for node in stats.binders if node.is_reducer and not own.free.isdisjoint(node.axes))
    return volume(own.axes) <= SMALL_EXTENT and sum(volume(node.free - own.free) for node in around) >= MANY_SUMS


def staged_products(stats: NestStats, multiprocessors: int, tuning: Tuning) -> list[Schedule]:
    """The quickest first."""
    is_plain = all(effect.op != "update" and not effect.volatile for effect in stats.nest.effects)
    shape = is_plain and product_shape(stats, tuning.least_staged_side)
    if not shape or cuts_across_rows(stats, shape) or feeds_many_sums(stats, shape):
        return []
    costs = TileCosts(stats, shape.reducers, multiprocessors, tuning)
    schedules = next(
        filter(None, (list(product_schedules(stats, shape, tuning, sizes)) for sizes in tuning.staged_blocks)), []
    )
    return sorted(map(costs.completed, schedules), key=lambda schedule: schedule.cycles)
