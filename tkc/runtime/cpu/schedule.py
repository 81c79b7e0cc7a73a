"""Chooses a nest's SIMD axis, register tile, packed operands and chunks, by estimated cycles.

It rewrites nothing itself: `schedule/tiling.py` and `apply.py` carry a schedule out, and say what it must respect.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from ..graph.affine import affine
from ..graph.nodes import SMALL_EXTENT, TRUE, Axis, Node, volume
from ..loops.instructions import LONGEST_LANE_STRIDE
from ..schedule.nest_stats import AccessStats, NestStats, copies, distinct_copies, trips
from ..schedule.schedule import UNTILED, Schedule, Tiling, Tilings, ceil_div
from ..schedule.search import Candidate, first_tiles, hill_climb, neighbouring_tiles
from ..schedule.target import Target
from .shuffles import WIDEST_INTERLEAVE

CODE_LIMIT = 2500  # operations in one tile
CYCLES_AN_OPERATION = 0.35
BYTES_A_CYCLE = 10  # from memory, for one core
THOROUGH_CYCLES = 2**20  # beyond which the search starts twice
CYCLES_A_ROW_MASK = 8  # where the rows of a tile need different masks, which the scalar unit makes
CYCLES_A_FAR_VECTOR = 1.2  # read from the second-level cache
CYCLES_A_PARTIAL_STORE = 10  # without AVX-512
OPERATIONS_A_SPILL = 6  # a store and a load of a vector that has no register
LINE_BYTES, FIRST_LEVEL_BYTES, SECOND_LEVEL_BYTES = 64, 2**15, 2**20
FIRST_LEVEL_WAYS = 8
FEWEST_BLOCKED_TERMS = 512
MOST_ROWS = 16  # that a core fetches side by side at full speed
ROWS_A_CHUNK = 32  # of a walk down the columns of a large array


def is_plain_product(node: Node) -> bool:
    factors = node.term.args if node.op == "sum" and node.term.op == "mul" else ()
    return bool(factors) and all(factor.op == "load" and factor.free < node.term.free for factor in factors)


def is_ordered_only(stats: NestStats, axis: Axis) -> bool:
    return stats.may_unroll(axis) and not stats.may_reorder(axis)


def is_work_in_double(node: Node) -> bool:
    """Widening the result of a reducer is too rare to take lanes from its terms."""
    return node.dtype == "float64" and bool(node.free) and not (node.op == "cast" and node.operand.is_reducer)


class CpuScheduler:
    def __init__(self, stats: NestStats, vector_bytes: int, registers: int, may_pack: bool, target: Target) -> None:
        self.launch_cycles = target.tuning.launch_cycles
        self.stats, self.registers, self.may_pack = stats, registers, may_pack
        itemsize = 8 if any(map(is_work_in_double, stats.nodes)) else 4
        self.lanes, self.line = vector_bytes // itemsize, LINE_BYTES // itemsize
        self.cores = target.processors
        self.short = stats.unrolled(CODE_LIMIT // 8)
        # The tile of a plain product has work enough for its loop, and unrolling it only spoils the packed copies.
        self.contracted = {axis for node in stats.binders if is_plain_product(node) for axis in node.axes}
        self.in_sequence = [axis for axis in stats.inner if axis not in self.short and is_ordered_only(stats, axis)]
        self.splittable = stats.splittable
        self.reads = Counter(access.node.buffer for access in stats.accesses if access.is_load)
        self.large = list(
            {u.node.buffer: u for u in stats.accesses if u.is_streamed and u.footprint > SECOND_LEVEL_BYTES}.values()
        )
        self.large_bytes = sum(
            math.prod(axis.nominal for axis in access.loops) * access.itemsize for access in self.large
        )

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
        packed = [access for access in self.stats.accesses if self.access_cycles(access, tilings)[1]]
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
            elif axis in stats.nest.outer and axis.kind == "loop" and not self.is_batch(axis):
                sizes = {1, 2, 4, 6, 8, 12, self.lanes, self.line, axis.extent if axis.extent <= SMALL_EXTENT else 1}
                options[axis] = sorted(size for size in sizes if size <= axis.extent)
            elif axis in stats.inner and axis.exact and stats.may_unroll(axis) and not self.ends_updates(axis):
                unrolls = (1, self.lanes) if axis in self.contracted else (1, 2, 4, 8, self.line)
                options[axis] = [size for size in unrolls if size <= axis.extent]
        return options

    def ends_updates(self, axis: Axis) -> bool:
        """Whether it picks ragged rows of updates. Side by side, each row would mispredict its end all the same."""
        updates = [effect for effect in self.stats.nest.effects if effect.op == "update"]
        return any(a.is_ragged and axis in n.free for e in updates for a, n in zip(e.axes, e.counts, strict=True))

    def is_batch(self, axis: Axis) -> bool:
        """Whether a tile along it would share no operand and no cache line, and crowd out a tile that does."""
        outer = self.stats.nest.outer
        looped = [access for access in self.stats.accesses if access.is_load and access.loops != outer]
        sharing = [other for other in outer if any(other not in access.strides for access in looped)]
        return volume(sharing) > 4 * self.lanes and all(
            abs(access.strides.get(axis) or 0) >= self.line for access in looped
        )

    def best_tile(self, vectors: Sequence[Axis]) -> tuple[float, dict[Axis, int]]:
        def cost(sizes: dict[Axis, int]) -> float:
            return self.cycles(self.tilings(vectors, sizes))

        options = self.options(vectors)
        short = {axis: axis.extent for axis in self.short if axis not in vectors}
        starts = first_tiles({axis: sizes for axis, sizes in options.items() if axis not in vectors})
        likeliest = min((short | start for start in starts), key=cost)
        is_worth_more = cost(likeliest) > THOROUGH_CYCLES and likeliest != short
        results = [hill_climb(start, options, cost) for start in ([likeliest, short] if is_worth_more else [likeliest])]
        return min(results, key=lambda result: result[0])

    def cycles(self, tilings: Tilings) -> float:
        stats, tiles = self.stats, trips(tilings, self.stats.nest.outer)
        operations = sum(cost * trips(tilings, loops) * copies(tilings, axes) for axes, loops, cost in stats.operations)
        arithmetic = CYCLES_AN_OPERATION * operations
        accesses = sum(self.access_cycles(access, tilings)[0] for access in stats.accesses)
        accesses += sum(self.column_sum_cycles(node, tilings) for node in stats.column_sums)
        total, waiting = max(arithmetic, accesses) + 0.2 * min(arithmetic, accesses) + 2 * tiles, 0.0
        for node in stats.binders:
            runs = trips(tilings, stats.loops_around(node.free))
            iterations = trips(tilings, node.axes)
            if node.is_reducer and any(tilings.get(axis, UNTILED).vector for axis in node.axes):
                total += 8 * runs * copies(tilings, node.free)
            if iterations > 1:
                total += runs * (0.25 * iterations + 4)
                waiting = max(waiting, runs * iterations * self.latency(node, tilings) * min(iterations / 32, 1))
        total = math.hypot(max(total, waiting), self.memory_cycles(tilings))
        idle = 1 if self.splittable else max(min(self.cores, total / self.launch_cycles) / tiles, 1)
        size = stats.code_size(tilings)
        return total * self.spilling(tilings, size) * idle * (1 + size / 6000 + 4 * max(size / CODE_LIMIT - 1, 0))

    def spilling(self, tilings: Tilings, size: float) -> float:
        """The slowdown from a lack of registers, which is small where each term takes many operations."""
        live = self.live_vectors(tilings)
        if (crowding := live / (self.registers * 0.75)) <= 1:
            return 1.0
        terms = sum(copies(tilings, node.term.free) for node in self.stats.binders if node.is_reducer)
        return min(crowding**2, 1 + (1 - 1 / crowding) * OPERATIONS_A_SPILL * max(live, terms) / size)

    def column_sum_cycles(self, column_sum: Node, tilings: Tilings) -> float:
        """Sums along a loop of columns are in memory, and lanes that lie along the rows must first be added up."""
        columns = self.stats.columns_of(column_sum)
        if trips(tilings, columns) == 1:
            return 0.0
        each = 2 if any(tilings.get(axis, UNTILED).vector for axis in columns) else 12
        return each * trips(tilings, [*self.stats.nest.outer, *column_sum.axes]) * copies(tilings, columns)

    def live_vectors(self, tilings: Tilings) -> int:
        """The accumulators, the window that a stencil slides along its tile, and the terms of sums in memory."""
        stats = self.stats
        sliding = [
            access for access in stats.accesses if distinct_copies(tilings, access) < copies(tilings, access.strides)
        ]
        window = max(
            (copies(tilings, set(access.strides).intersection(stats.nest.outer)) for access in sliding), default=0
        )
        shared = max((2 * copies(tilings, node.value.free) for node in stats.column_sums if node.axes), default=0)
        return max(stats.accumulators(tilings), window) + window + shared

    def memory_cycles(self, tilings: Tilings) -> float:
        """A core fetches a few rows side by side faster than one, but loses track of many."""
        if not self.large:
            return 0.0
        rows = sum(
            copies(tilings, [a for a, s in access.strides.items() if s and abs(s) > 256]) for access in self.large
        )
        return self.large_bytes / BYTES_A_CYCLE * (1 + 0.3 / rows + rows / 200 + self.excess_rows(tilings) / MOST_ROWS)

    def excess_rows(self, tilings: Tilings) -> int:
        """Where each lane of an ordered sum walks along a row of its own, the rows beyond those that a core follows."""
        rows = (
            math.prod(tilings.get(axis, UNTILED).span for axis, stride in access.strides.items() if stride != 1)
            for access in self.large
            if any(access.strides.get(axis) == 1 for axis in self.in_sequence)
        )
        return max(max(rows, default=0) - MOST_ROWS, 0)

    @staticmethod
    def latency(node: Node, tilings: Tilings) -> float:
        """The cycles that one iteration takes to pass through its accumulator."""
        if not node.is_reducer:
            return 8 * node.volatile
        in_sequence = [axis for axis in node.axes if not tilings.get(axis, UNTILED).vector]
        return (4 if node.op in ("sum", "prod") else 8) * copies(tilings, in_sequence)

    def access_cycles(self, access: AccessStats, tilings: Tilings) -> tuple[float, bool]:
        """The cycles of all the instances of an access, and whether they are those of reading a packed copy."""
        lane = next((axis for axis in access.strides if tilings.get(axis, UNTILED).vector), None)
        lanes, stride = (tilings[lane].width, access.strides[lane]) if lane else (1, 0)
        units = [axis for axis, stride in access.strides.items() if stride == 1 and axis in tilings]
        each = self.vector_cycles(access, tilings, lane) if lane else 0.5
        is_transposed = abs(stride or 0) > WIDEST_INTERLEAVE  # so that each copy makes its own reads
        runs = trips(tilings, access.loops) * (
            copies(tilings, access.strides) if is_transposed else distinct_copies(tilings, access)
        )
        least = (
            CYCLES_A_FAR_VECTOR
            if lane and access.is_load and self.tile_bytes(access, tilings) > FIRST_LEVEL_BYTES
            else 0.7
        )
        each = max(each, least) if lane else each
        masking, is_hoisted = self.mask_cycles(access, tilings, lane)
        each += masking
        if access.is_load and not lane and self.rows_in_one_set(access, tilings) > FIRST_LEVEL_WAYS:
            each += 0.3
        is_reread = volume(access.loops) * access.itemsize >= 128 * access.footprint  # by many tiles
        # The taps of a window share their cache lines, which a packed copy for each would undo.
        taps = self.reads[access.node.buffer] if is_hoisted and stride == 1 else 1
        walked = self.walked_axis(access, tilings)
        # Unrolling a short walk would hide it, but only a loop sheds its masks away from the edges.
        if walked and not (is_hoisted and walked.nominal <= SMALL_EXTENT):
            run = max((tilings[axis].span for axis in units), default=1) * access.itemsize
            line = 6 if lane else 20 if is_reread and access.footprint > SECOND_LEVEL_BYTES else 2
            each += line * min(lanes * access.itemsize / run, 1) / taps
        if self.may_pack and taps == 1 and (lane or (walked and is_reread)) and access.is_packable(tilings):
            elements = trips(tilings, access.strides) * math.prod(
                tilings.get(axis, UNTILED).span for axis in access.strides
            )
            packing = elements * access.itemsize / (8 if stride == 1 else 4) + self.launch_cycles / 2
            if (packed := runs * (least if lane else 0.5) + packing) < 0.8 * runs * each:
                return packed, True
        return runs * each, False

    def mask_cycles(self, access: AccessStats, tilings: Tilings, lane: Axis | None) -> tuple[float, bool]:
        """The cycles that its mask adds to one read, and whether the mask is made outside the read's inner loops."""
        if not access.is_load or (mask := access.node.mask) is TRUE:
            return 0.0, False
        outer = self.stats.nest.outer
        is_looped, tested = access.loops != outer, mask.free.intersection(outer)
        is_hoisted = is_looped and tested == mask.free
        if not lane:
            return 0.2 if is_hoisted else 1.5, is_hoisted
        differs_by_row = is_looped and lane in tested and copies(tilings, tested - {lane}) > 1
        return 0.7 + differs_by_row * CYCLES_A_ROW_MASK, is_hoisted

    @staticmethod
    def rows_in_one_set(access: AccessStats, tilings: Tilings) -> int:
        """The rows of a tile in one set of the first-level cache, where more than it has ways evict each other."""
        period = FIRST_LEVEL_BYTES // FIRST_LEVEL_WAYS
        return copies(
            tilings, [a for a, stride in access.strides.items() if stride and stride * access.itemsize % period == 0]
        )

    def vector_cycles(self, access: AccessStats, tilings: Tilings, lane: Axis) -> float:
        """The cycles to move one vector between the registers and the first-level cache."""
        lanes, stride, is_update = tilings[lane].width, access.strides[lane], access.node.op == "update"
        units = [(axis, tilings.get(axis, UNTILED).width) for axis, stride in access.strides.items() if stride == 1]
        if stride == 0 and not is_update:
            return 0.5
        if stride == 1:
            is_partial = not access.is_load and self.lanes < self.line and tilings[lane].span > lane.extent
            return 0.7 + is_partial * CYCLES_A_PARTIAL_STORE / tilings[lane].unroll
        is_interleaved = stride and 2 <= stride <= WIDEST_INTERLEAVE and not is_update
        if stride and is_interleaved and (not units or any(width >= min(axis.extent, stride) for axis, width in units)):
            return min(0.5 + 0.5 * stride, 3.5 if stride >= lanes else math.inf)
        if stride and abs(stride) <= LONGEST_LANE_STRIDE:
            return 1.5 * abs(stride) + (0 if access.is_load else 4)
        if not is_update and (squares := [width for _, width in units if width % lanes == 0]):
            is_cut = access.footprint > SECOND_LEVEL_BYTES and max(squares) < self.line
            return (5.5 if is_cut else 3.5) * (
                1 if access.is_load else 2
            )  # the rest of each cache line is fetched again
        if access.is_load and stride is None and affine(access.node.offset).rough_strides.get(lane) == 1:
            return 4 + 24 * lanes / max(lane.nominal, lanes)  # gathers, but only at the edges
        return lanes * (1.5 if access.is_load else 3)

    def tile_bytes(self, access: AccessStats, tilings: Tilings) -> int:
        """The bytes of the array that one tile of outputs goes through."""
        outer = self.stats.nest.outer
        spans = (
            tilings.get(a, UNTILED).span if a in outer else a.nominal
            for a, stride in access.strides.items()
            if stride != 0
        )
        return min(math.prod(spans) * access.itemsize, access.footprint)

    def walked_axis(self, access: AccessStats, tilings: Tilings) -> Axis | None:
        """The innermost loop, if each of its steps jumps to new cache lines far away."""
        inner = access.loops[len(self.stats.nest.outer) :]
        axis = next((axis for axis in reversed(inner) if trips(tilings, [axis]) > 1), None)
        if axis is None:
            return None
        jump = abs(access.strides.get(axis) or 0) * access.itemsize
        whole = max(
            (tilings[unit].span for unit, stride in access.strides.items() if stride == 1 and unit in tilings),
            default=1,
        )
        is_far = jump > max(128, whole * access.itemsize)
        return axis if is_far and jump * axis.nominal > FIRST_LEVEL_BYTES else None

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
        wanted = min(8 * self.cores, cycles / self.launch_cycles) / trips(tilings, self.stats.nest.outer)
        for access in streamed:
            is_large = volume(access.strides) * access.itemsize > 2 * SECOND_LEVEL_BYTES
            if is_large and self.walked_axis(access, tilings) in axes[:1] and set(access.loops) <= set(access.strides):
                wanted = max(wanted, axes[0].nominal / ROWS_A_CHUNK)
        wanted = max(wanted, self.cache_blocks(tilings))
        return max(min(int(wanted), trips(tilings, axes) // 8), 1)

    def cache_blocks(self, tilings: Tilings) -> float:
        """The chunks of a long sum within which the operands that many tiles read stay in the second-level cache."""
        stats, axes = self.stats, self.splittable[0].axes
        shared = [
            access
            for access in stats.accesses
            if not access.is_streamed and any(access.strides.get(axis) for axis in axes)
        ]
        needed = sum(self.tile_bytes(access, tilings) for access in shared) / (2 * FIRST_LEVEL_BYTES)
        room = sum(access.footprint for access in shared) / (8 * len(self.splittable) * volume(stats.nest.outer))
        is_cheap = all(copies(tilings, node.term.free) > 4 for node in self.splittable)
        return min(needed, room, volume(axes) / FEWEST_BLOCKED_TERMS) if needed > 4 and is_cheap else 1
