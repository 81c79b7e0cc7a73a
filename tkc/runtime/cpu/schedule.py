"""Chooses a nest's SIMD axis, register tile, packed operands and chunks, by estimated cycles.

It rewrites nothing itself: `schedule/tiling.py` and `apply.py` carry a schedule out, and say what it must respect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..graph.nodes import SMALL_EXTENT, Axis, Node, volume
from ..loops.instructions import LONGEST_LANE_STRIDE
from ..schedule.nest_stats import AccessStats, copies, trips
from ..schedule.schedule import UNTILED, Schedule, Tiling, Tilings, ceil_div
from ..schedule.search import Candidate, first_tiles, hill_climb, neighbouring_tiles
from .costs import CODE_LIMIT, FIRST_LEVEL_BYTES, SECOND_LEVEL_BYTES, CpuCosts

THOROUGH_CYCLES = 2**20  # beyond which the search starts twice
FEWEST_BLOCKED_TERMS = 512
ROWS_A_CHUNK = 32  # of a walk down the columns of a large array
MOST_STENCIL_ROWS = 6  # of a tile. Further ones spare few reads, and each is one more stream to fetch and to write


def is_plain_product(node: Node) -> bool:
    factors = node.term.args if node.op == "sum" and node.term.op == "mul" else ()
    return bool(factors) and all(factor.op == "load" and factor.free < node.term.free for factor in factors)


class CpuScheduler:
    def __init__(self, costs: CpuCosts) -> None:
        self.costs, self.cycles = costs, costs.cycles
        self.stats = stats = costs.stats
        self.lanes, self.line, self.splittable = costs.lanes, costs.line, costs.splittable
        self.short = stats.unrolled(CODE_LIMIT // 8)
        # The tile of a plain product has work enough for its loop, and unrolling it only spoils the packed copies.
        self.contracted = {axis for node in stats.binders if is_plain_product(node) for axis in node.axes}

    def layouts(self) -> list[tuple[list[Axis], dict[Axis, int]]]:
        """The best tile for each choice of vector axes, the quickest first."""
        found = [(*self.best_tile(vectors), vectors) for vectors in self.vector_choices()]
        return [(vectors, sizes) for _, sizes, vectors in sorted(found, key=lambda one: one[0])]

    def candidate(self, vectors: Sequence[Axis], sizes: dict[Axis, int]) -> Candidate:
        def neighbours() -> Iterator[Candidate]:
            return (self.candidate(vectors, tile) for tile in neighbouring_tiles(sizes, self.options(vectors)))

        return Candidate(self.completed(vectors, sizes), neighbours)

    def completed(self, vectors: Sequence[Axis], sizes: dict[Axis, int]) -> Schedule:
        tilings = self.tilings(vectors, sizes)
        cycles = self.cycles(tilings)
        packed = [access for access in self.stats.accesses if self.costs.access_cycles(access, tilings)[1]]
        streamed = [access for access in self.stats.accesses if access not in packed]
        order = sorted(self.stats.nest.outer, key=lambda axis: -self.fresh_lines(axis, tilings))
        across = "outputs" if set(vectors) & set(order) else "the inner loops"
        reason = f"lanes across {across} cost least" if vectors else "no axis suits SIMD"
        chunks = self.chunks(cycles, tilings, streamed)
        return Schedule(
            tilings,
            order,
            packed=[node for access in packed for node in (access.node, *access.twins)],
            chunks=chunks,
            cycles=cycles,
            reason=reason,
        )

    def vector_choices(self) -> Iterator[list[Axis]]:
        stats = self.stats
        yield from ([axis] for axis in stats.nest.outer if self.may_vectorise([axis]))
        chosen: list[Axis] = []
        short = {axis: axis.extent for axis in self.short}
        best = self.cycles(self.tilings(chosen, short))
        while True:
            trials = [[*chosen, axis] for axis in stats.inner if axis not in chosen and stats.may_reorder(axis)]
            scored = [
                (self.cycles(self.tilings(trial, {a: n for a, n in short.items() if a not in trial})), trial)
                for trial in trials
                if self.may_vectorise(trial)
            ]
            if not chosen:  # a tile can redeem an axis that is slow alone, as in a transpose
                yield from (trial for _, trial in scored if len(stats.top) == 1)
            if not scored or min(cost for cost, _ in scored) >= best:
                break
            best, chosen = min(scored, key=lambda pair: pair[0])
        if len(chosen) != 1 or len(stats.top) != 1:
            yield chosen

    def may_vectorise(self, axes: Sequence[Axis]) -> bool:
        return (
            axes[-1].extent > 2
            and axes[-1].kind == "loop"
            and all(len(varying.intersection(axes)) <= 1 for varying in self.stats.varying)
        )

    def tilings(self, vectors: Sequence[Axis], sizes: dict[Axis, int]) -> dict[Axis, Tiling]:
        tilings = {axis: Tiling(width=size) for axis, size in sizes.items() if size > 1}
        lanes = {axis: min(self.lanes, 1 << (axis.extent - 1).bit_length()) for axis in vectors}
        return tilings | {axis: Tiling(sizes.get(axis, 1), 1, lanes[axis], vector=True) for axis in vectors}

    def options(self, vectors: Sequence[Axis]) -> dict[Axis, list[int]]:
        stats, options = self.stats, {}
        for axis in (*stats.nest.outer, *stats.inner):
            if axis in vectors:
                is_long = axis in stats.inner and axis.nominal > 8 * self.lanes  # three vectors seldom divide it
                whole = min(ceil_div(axis.nominal, self.lanes), 8)
                counts = (1, 2, 4, 8) if is_long else sorted({1, 2, 3, 4, whole})
                options[axis] = [count for count in counts if count <= whole]
            elif axis in self.short:
                options[axis] = [1, axis.extent]
            elif (
                axis in stats.nest.outer
                and axis.kind == "loop"
                and not self.is_batch(axis)
                and not self.ends_rows(axis)
            ):
                sizes = {1, 2, 4, 6, 8, 12, self.lanes, self.line, axis.extent if axis.extent <= SMALL_EXTENT else 1}
                most = MOST_STENCIL_ROWS if self.walks_stencil_rows(axis) else axis.extent
                options[axis] = sorted(size for size in sizes if size <= most)
            elif axis in stats.inner and axis.exact and stats.may_unroll(axis) and not self.ends_rows(axis):
                may_transpose = any(access.strides.get(axis) == 1 for access in stats.accesses)
                unrolls = (1, self.lanes)[: 1 + may_transpose] if axis in self.contracted else (1, 2, 4, 8, self.line)
                options[axis] = [size for size in unrolls if size <= axis.extent]
        return options

    def walks_stencil_rows(self, axis: Axis) -> bool:
        strides = (
            access.strides[axis]
            for access in self.stats.accesses
            if (stencil := self.costs.stencils.get(access.node)) and len(stencil.shifts.get(axis, ())) > 1
        )
        return axis.extent > SMALL_EXTENT and any(abs(stride or 0) > self.line for stride in strides)

    def ends_rows(self, axis: Axis) -> bool:
        """Whether it picks ragged rows to write. Side by side, each row would mispredict its end all the same."""
        effects = self.stats.nest.effects
        return any(a.is_ragged and axis in n.free for e in effects for a, n in zip(e.axes, e.counts, strict=True))

    def is_batch(self, axis: Axis) -> bool:
        """Whether a tile along it would share no operand and no cache line, and crowd out a tile that does."""
        outer = self.stats.nest.outer
        looped = [access for access in self.stats.accesses if access.is_load and access.loops != outer]
        sharing = [other for other in outer if any(other not in access.strides for access in looped)]
        return volume(sharing) > 4 * self.lanes and all(
            abs(access.strides.get(axis) or 0) >= self.line for access in looped
        )

    def best_tile(self, vectors: Sequence[Axis]) -> tuple[float, dict[Axis, int]]:
        known: dict[object, float] = {}  # each step of a climb meets the tile that it came from, and its neighbours

        def cost(sizes: dict[Axis, int]) -> float:
            if (key := frozenset(item for item in sizes.items() if item[1] > 1)) not in known:
                known[key] = self.cycles(self.tilings(vectors, sizes))
            return known[key]

        options = self.options(vectors)
        short = {axis: axis.extent for axis in self.short if axis not in vectors}
        starts = first_tiles({axis: sizes for axis, sizes in options.items() if axis not in vectors})
        likeliest = min((short | start for start in starts), key=cost)
        is_worth_more = cost(likeliest) > THOROUGH_CYCLES and likeliest != short
        results = [hill_climb(start, options, cost) for start in ([likeliest, short] if is_worth_more else [likeliest])]
        return min(results, key=lambda result: result[0])

    def fresh_lines(self, axis: Axis, tilings: Tilings) -> float:
        """The memory that one step along an outer axis brings in; less where it continues the step before."""
        total = 0.0
        for access in self.stats.accesses:
            if axis in access.strides:
                spans = {
                    a: tilings.get(a, UNTILED).span if a in self.stats.nest.outer else a.nominal for a in access.strides
                }
                run = max(
                    (spans[a] for a, stride in access.strides.items() if stride and abs(stride) <= LONGEST_LANE_STRIDE),
                    default=1,
                )
                lines = math.prod(spans.values()) / run * math.ceil(run * access.itemsize / 64)
                stride = access.strides[axis]
                continues = stride is not None and abs(stride) <= run * LONGEST_LANE_STRIDE
                is_cached = 3 * access.footprint <= SECOND_LEVEL_BYTES
                weight = (0.03 if is_cached else 1) if access.is_load else 0.3 if continues else 1.1
                jump = 6 if stride and stride * access.itemsize % 1024 == 0 else 2  # such lines evict each other
                total += lines * (min(run * access.itemsize / 64, 1) if continues else jump) * weight
        return total

    def chunks(self, cycles: float, tilings: Tilings, streamed: Sequence[AccessStats]) -> int:
        if not self.splittable:
            return 1
        axes = self.splittable[0].axes
        wanted = min(8 * self.costs.cores, cycles / self.costs.launch_cycles) / trips(tilings, self.stats.nest.outer)
        is_dense = all(sparse.isdisjoint(axes) for sparse in self.costs.sparse)  # else most chunks would be empty
        for access in streamed if is_dense else ():
            is_large = volume(access.strides) * access.itemsize > 2 * SECOND_LEVEL_BYTES
            if is_large and self.costs.walked_axis(access, tilings) in axes:
                room = access.footprint / (4 * access.itemsize * len(self.splittable) * volume(self.stats.nest.outer))
                wanted = max(wanted, min(volume(axes) / ROWS_A_CHUNK, room))
        wanted = max(wanted, is_dense * self.cache_blocks(tilings))
        return max(min(int(wanted), trips(tilings, axes) // 8), 1)

    def cache_blocks(self, tilings: Tilings) -> float:
        """The chunks of a long sum within which the operands that many tiles read stay in the second-level cache."""
        stats, axes = self.stats, self.splittable[0].axes
        shared = [
            access
            for access in stats.accesses
            if not access.is_streamed and any(access.strides.get(axis) for axis in axes)
        ]
        needed = sum(self.costs.tile_bytes(access, tilings) for access in shared) / (2 * FIRST_LEVEL_BYTES)
        room = sum(access.footprint for access in shared) / (8 * len(self.splittable) * volume(stats.nest.outer))
        is_cheap = all(copies(tilings, node.term.free) > 4 for node in self.splittable)
        return min(needed, room, volume(axes) / FEWEST_BLOCKED_TERMS) if needed > 4 and is_cheap else 1
