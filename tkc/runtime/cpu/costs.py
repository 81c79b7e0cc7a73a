"""Estimates a CPU schedule's time from its arithmetic, its accesses, their latency and the memory's bandwidth."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..graph.affine import affine, unrolled_offsets
from ..graph.arithmetic import conjoin
from ..graph.nodes import SMALL_EXTENT, TRUE, Axis, Node, graph_nodes, volume
from ..graph.triangular import diagonals_of, is_narrow
from ..loops.instructions import LONGEST_LANE_STRIDE
from ..schedule.halos import stencils_of
from ..schedule.nest_stats import AccessStats, NestStats, copies, distinct_copies, trips
from ..schedule.schedule import UNTILED, Tilings
from ..schedule.target import Target
from .share_rows import WIDEST_ROW
from .shuffles import WIDEST_INTERLEAVE

CODE_LIMIT = 2500  # operations in one tile
LINE_BYTES, FIRST_LEVEL_BYTES, SECOND_LEVEL_BYTES = 64, 2**15, 2**20
FIRST_LEVEL_WAYS = 8
SHORT_LOOP = 64  # iterations
MOST_ROWS = 16  # that a core fetches side by side at full speed
EXTREME_LATENCY = 8  # cycles to update a minimum
WINNER_LATENCY = 18  # and its place, with AVX-512, whose comparisons take a detour through the mask registers


class CpuWeights(NamedTuple):
    """In cycles, unless noted. `python -m benchmarks.fit` fits them."""

    operation: float = 0.35
    memory_bytes: float = 10  # in a cycle, for one core
    row_mask: float = 8  # where the rows of a tile need different masks, which the scalar unit makes
    far_vector: float = 1.2  # read from the second-level cache
    partial_store: float = 10  # without AVX-512
    spill: float = 6  # operations: a store and a load of a vector that has no register
    overlap: float = 0.2  # the share of the lesser of arithmetic and accesses that still shows
    tile: float = 2
    across_lanes: float = 8  # to add up a vector
    iteration: float = 0.25
    loop: float = 4
    code: float = 6000  # operations in a tile that would double its time
    usable_registers: float = 0.75  # the share
    single_row: float = 0.3  # the loss where a core fetches only one row at a time
    rows: float = 200  # that would double the time to fetch them
    latency: float = 4  # of an addition
    scalar: float = 0.5  # a read or a write of one element
    vector: float = 0.7  # likewise, of neighbours
    vector_mask: float = 0.7
    scalar_mask: float = 1.5
    far_line: float = 6  # for a vector whose loop jumps to another cache line
    interleave: float = 0.5  # for each field of a record
    transpose: float = 3.5  # for each vector of a square
    gather: float = 1.5  # for each lane
    scatter: float = 3  # likewise
    row: float = 1.8  # likewise, for all the columns of a short row


CPU_WEIGHTS = CpuWeights()


def is_ordered_only(stats: NestStats, axis: Axis) -> bool:
    return stats.may_unroll(axis) and not stats.may_reorder(axis)


def is_work_in_double(node: Node) -> bool:
    """Widening the result of a reducer is too rare to take lanes from its terms."""
    return node.dtype == "float64" and bool(node.free) and not (node.op == "cast" and node.operand.is_reducer)


def rows_read(accesses: Sequence[AccessStats]) -> dict[Node, tuple[int, frozenset[Axis]]]:
    """For each load: how many loads read its row, and the axes that move it along that row, if that is short."""
    rows: dict[Node, tuple[object, frozenset[Axis]]] = {}
    for access in (one for one in accesses if one.is_load):
        load, split = access.node, unrolled_offsets(access.node.offset, 1)
        picks = frozenset(node for node in graph_nodes([load.offset]) if node.op == "load")
        along = {axis for axis, stride in access.strides.items() if stride == 1 or (stride is None and picks)}
        key = load.buffer, load.mask, picks or (split and split.base)
        along = along.difference(*(pick.free for pick in picks))
        rows[load] = key, frozenset(axis for axis in along if axis.nominal <= SMALL_EXTENT)
    counts = Counter(key for key, _ in rows.values())
    return {load: (counts[key], along) for load, (key, along) in rows.items()}


def sparse_axes(stats: NestStats) -> list[frozenset[Axis]]:
    """The axes of each filter that leaves few tiles. Work for all their points, as in a packed copy, would dominate."""
    filters = (diagonals_of(node.mask) + diagonals_of(node.attachment) for node in stats.top if node.is_reducer)
    return [conjoin(*diagonals).free for diagonals in filters if is_narrow(diagonals)]


class CpuCosts:
    def __init__(self, stats: NestStats, vector_bytes: int, registers: int, may_pack: bool, target: Target) -> None:
        self.stats, self.registers, self.may_pack = stats, registers, may_pack
        self.cores, self.launch_cycles = target.processors, target.tuning.launch_cycles
        itemsize = 8 if any(map(is_work_in_double, stats.nodes)) else 4
        self.lanes, self.line = vector_bytes // itemsize, LINE_BYTES // itemsize
        short = stats.unrolled(CODE_LIMIT // 8)
        self.in_sequence = [axis for axis in stats.inner if axis not in short and is_ordered_only(stats, axis)]
        self.splittable, self.stencils = stats.splittable, stencils_of(stats.accesses)
        self.reads = Counter(access.node.buffer for access in stats.accesses if access.is_load)
        self.large = list(
            {u.node.buffer: u for u in stats.accesses if u.is_streamed and u.footprint > SECOND_LEVEL_BYTES}.values()
        )
        self.rows = rows_read(stats.accesses) if target.has_masked_vectors else {}
        self.sparse = sparse_axes(stats)

    def cycles(self, tilings: Tilings) -> float:
        stats, tiles = self.stats, trips(tilings, self.stats.nest.outer)
        operations = sum(cost * trips(tilings, loops) * copies(tilings, axes) for axes, loops, cost in stats.operations)
        arithmetic = CPU_WEIGHTS.operation * operations
        accesses = sum(self.access_cycles(access, tilings)[0] for access in stats.accesses)
        accesses += sum(self.column_sum_cycles(node, tilings) for node in stats.column_sums)
        total, waiting = (
            max(arithmetic, accesses) + CPU_WEIGHTS.overlap * min(arithmetic, accesses) + CPU_WEIGHTS.tile * tiles,
            0.0,
        )
        for node in stats.binders:
            runs = trips(tilings, stats.loops_around(node.free))
            iterations = trips(tilings, node.axes)
            if node.is_reducer and any(tilings.get(axis, UNTILED).vector for axis in node.axes):
                total += CPU_WEIGHTS.across_lanes * runs * copies(tilings, node.free)
            if iterations > 1:
                total += runs * (CPU_WEIGHTS.iteration * iterations + CPU_WEIGHTS.loop)
                waiting = max(waiting, runs * iterations * self.latency(node, tilings) * min(iterations / 32, 1))
        total = math.hypot(max(total, waiting), self.memory_cycles(tilings))
        idle = 1 if self.splittable else max(min(self.cores, total / self.launch_cycles) / tiles, 1)
        size = stats.code_size(tilings)
        return (
            total
            * self.spilling(tilings, size)
            * idle
            * (1 + size / CPU_WEIGHTS.code + 4 * max(size / CODE_LIMIT - 1, 0))
        )

    def spilling(self, tilings: Tilings, size: float) -> float:
        """The slowdown from a lack of registers, which is small where each term takes many operations."""
        live = self.live_vectors(tilings)
        if (crowding := live / (self.registers * CPU_WEIGHTS.usable_registers)) <= 1:
            return 1.0
        terms = sum(copies(tilings, node.term.free) for node in self.stats.binders if node.is_reducer)
        return min(crowding**2, 1 + (1 - 1 / crowding) * CPU_WEIGHTS.spill * max(live, terms) / size)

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
        return max(stats.accumulators(tilings), window) + window + shared + self.waiting_sums(tilings)

    def waiting_sums(self, tilings: Tilings) -> int:
        """Those that a short inner loop interrupts too often for them to wait in memory."""
        loops = [node for node in self.stats.binders if node.is_reducer and trips(tilings, node.axes) > 1]
        short = {axis for node in loops if trips(tilings, node.axes) <= SHORT_LOOP for axis in node.free}
        return sum(copies(tilings, node.free) for node in loops if not short.isdisjoint(node.axes))

    def memory_cycles(self, tilings: Tilings) -> float:
        """A core fetches a few rows side by side faster than one, but loses track of many."""
        if not self.large:
            return 0.0
        rows = sum(
            copies(tilings, [a for a, s in access.strides.items() if s and abs(s) > 256]) for access in self.large
        )
        return (
            sum(self.streamed_bytes(access, tilings) for access in self.large)
            / CPU_WEIGHTS.memory_bytes
            * (1 + CPU_WEIGHTS.single_row / rows + rows / CPU_WEIGHTS.rows + self.excess_rows(tilings) / MOST_ROWS)
        )

    def streamed_bytes(self, access: AccessStats, tilings: Tilings) -> float:
        """Outputs that each go through a whole array, as the taps of a filter's gradient do, share a tile's pass."""
        total, strides = math.prod(axis.nominal for axis in access.loops) * access.itemsize, access.strides
        if self.tile_bytes(access, tilings) <= SECOND_LEVEL_BYTES:
            return total
        inner = [0, *(stride for axis, stride in strides.items() if axis in self.stats.inner)]
        return total / copies(tilings, [axis for axis in self.stats.nest.outer if strides.get(axis, 0) in inner])

    def excess_rows(self, tilings: Tilings) -> int:
        """Where each lane of an ordered sum walks along a row of its own, the rows beyond those that a core follows."""
        rows = (
            math.prod(tilings.get(axis, UNTILED).span for axis, stride in access.strides.items() if stride != 1)
            for access in self.large
            if any(access.strides.get(axis) == 1 for axis in self.in_sequence)
        )
        return max(max(rows, default=0) - MOST_ROWS, 0)

    def latency(self, node: Node, tilings: Tilings) -> float:
        """The cycles that one iteration takes to pass through its accumulator."""
        if not node.is_reducer:
            return 8 * node.volatile
        in_sequence = [axis for axis in node.axes if not tilings.get(axis, UNTILED).vector]
        comparison = WINNER_LATENCY if node.is_arg_reducer and self.lanes == self.line else EXTREME_LATENCY
        return (CPU_WEIGHTS.latency if node.op in ("sum", "prod") else comparison) * copies(tilings, in_sequence)

    def access_cycles(self, access: AccessStats, tilings: Tilings) -> tuple[float, bool]:
        """The cycles of all the instances of an access, and whether they are those of reading a packed copy."""
        lane = next((axis for axis in access.strides if tilings.get(axis, UNTILED).vector), None)
        lanes, stride = (tilings[lane].width, access.strides[lane]) if lane else (1, 0)
        units = [axis for axis, stride in access.strides.items() if stride == 1 and axis in tilings]
        each = self.vector_cycles(access, tilings, lane) if lane else CPU_WEIGHTS.scalar
        is_transposed = abs(stride or 0) > WIDEST_INTERLEAVE  # so that each copy makes its own reads
        runs: float = trips(tilings, access.loops) * (
            copies(tilings, access.strides) if is_transposed else distinct_copies(tilings, access)
        )
        if stencil := self.stencils.get(access.node):  # unrolled rows share their reads, but shifted lanes do not
            runs *= stencil.share({axis: one for axis, one in tilings.items() if axis is not lane}) / stencil.share({})
        least = (
            CPU_WEIGHTS.far_vector
            if lane and access.is_load and self.tile_bytes(access, tilings) > FIRST_LEVEL_BYTES
            else CPU_WEIGHTS.vector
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
            line = CPU_WEIGHTS.far_line if lane else 20 if is_reread and access.footprint > SECOND_LEVEL_BYTES else 2
            each += line * min(lanes * access.itemsize / run, 1) / taps
        may_pack = self.may_pack and not any(axes <= access.node.free for axes in self.sparse)
        if may_pack and taps == 1 and (lane or (walked and is_reread)) and access.is_packable(tilings):
            elements = trips(tilings, access.strides) * math.prod(
                tilings.get(axis, UNTILED).span for axis in access.strides
            )
            packing = elements * access.itemsize / (8 if stride == 1 else 4) + self.launch_cycles / 2
            if elements * access.itemsize > 4 * SECOND_LEVEL_BYTES:  # the copy goes to memory, and comes back
                packing += 2 * elements * access.itemsize / CPU_WEIGHTS.memory_bytes
            if (packed := runs * (least if lane else CPU_WEIGHTS.scalar) + packing) < 0.8 * runs * each:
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
            return 0.2 if is_hoisted else CPU_WEIGHTS.scalar_mask, is_hoisted
        if not is_looped and lane in tested and trips(tilings, tested) == 1:
            return 0.0, False  # a tile that covers a short row has the same masks in every row
        differs_by_row = is_looped and lane in tested and copies(tilings, tested - {lane}) > 1
        return CPU_WEIGHTS.vector_mask + differs_by_row * CPU_WEIGHTS.row_mask, is_hoisted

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
            return CPU_WEIGHTS.scalar
        if stride == 1:
            is_partial = not access.is_load and self.lanes < self.line and tilings[lane].span > lane.extent
            return CPU_WEIGHTS.vector + is_partial * CPU_WEIGHTS.partial_store / tilings[lane].unroll
        is_interleaved = stride and 2 <= stride <= WIDEST_INTERLEAVE and not is_update
        if stride and is_interleaved and (not units or any(width >= min(axis.extent, stride) for axis, width in units)):
            return min(0.5 + CPU_WEIGHTS.interleave * stride, CPU_WEIGHTS.transpose if stride >= lanes else math.inf)
        if stride and abs(stride) <= LONGEST_LANE_STRIDE:
            return 1.5 * abs(stride) + (0 if access.is_load else 4)
        if not is_update and (squares := [width for _, width in units if width % lanes == 0]):
            is_cut = access.footprint > SECOND_LEVEL_BYTES and max(squares) < self.line
            return (5.5 if is_cut else CPU_WEIGHTS.transpose) * (
                1 if access.is_load else 2
            )  # the rest of each cache line is fetched again
        if access.is_load and stride is None and affine(access.node.offset).rough_strides.get(lane) == 1:
            return 4 + 24 * lanes / max(lane.nominal, lanes)  # gathers, but only at the edges
        if not access.is_load:
            return lanes * CPU_WEIGHTS.scatter
        loads, along = self.rows.get(access.node, (0, ()))
        columns = loads * copies(tilings, [axis for axis in along if axis is not lane])
        return lanes * (CPU_WEIGHTS.gather if columns < 2 else CPU_WEIGHTS.row / min(columns, WIDEST_ROW))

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
