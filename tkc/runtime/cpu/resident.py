"""What a resident loop costs on a CPU, where a block is one thread with its state in registers or in its cache."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import affine
from ..graph.nodes import Axis, Node, Prefetch, graph_nodes, is_access
from ..graph.rewrite import transform, with_detail
from ..passes.resident.body import dense_offset
from ..passes.resident.costs import Demand, ResidentCosts, Work, run_bytes
from ..passes.resident.layout import Cut, Layout, Place, Places
from ..passes.resident.usage import Usage
from ..schedule.nest_stats import operation_cost
from ..schedule.schedule import ceil_div
from ..schedule.target import Target

LINE_BYTES = 64
OPERATIONS_A_CYCLE = 2  # of vectors
STATEMENT_CYCLES = 4  # that a statement waits for the one before it
CHAINED_CYCLES = 3  # for a term of a reducer that has a single accumulator
BYTES_A_CYCLE = 8  # from beyond a core's own cache
LAUNCH_CYCLES = 60  # within a native loop
STAGED_COST = 8  # of a value that is worth computing in vectors of its own
STEPS_AHEAD = 8  # of a prefetch


class CpuResidentCosts(ResidentCosts):
    has_threads = False
    packs_operands = True
    most_copies = 16
    scratch_room = 96 * 1024

    def __init__(self, target: Target, lanes: int) -> None:
        super().__init__(target)
        self.lanes = lanes

    def launch_cycles(self, work: float, nbytes: float) -> float:
        alone = work / (OPERATIONS_A_CYCLE * self.lanes) + nbytes / (2 * BYTES_A_CYCLE)
        handing_out = self.target.tuning.cycles_to_go_parallel / 4
        return LAUNCH_CYCLES + min(alone, handing_out + alone / self.target.processors)

    def is_worth_staging(self, value: Node, frame: Sequence[Axis], layout: Layout | None) -> bool:
        """One that several points use, if it is costly or would be gathered."""
        if value.free.issuperset(frame) or not layout:
            return not value.free.issuperset(frame)
        nodes = list(graph_nodes([value]))
        strides = (affine(dense_offset(node)).strides for node in nodes if node.op == "load")
        is_gathered = any(one.get(axis, 0) not in (0, 1) for one in strides for axis in layout.threaded)
        return is_gathered or sum(operation_cost(node) for node in nodes if "float" in node.dtype) >= STAGED_COST

    def staging_room(self, demand: Demand, layout: Layout, places: Places) -> int:
        return 16 * 1024

    def thread_counts(self, demand: Demand, axis: Axis) -> Sequence[int]:
        return [1, min(self.lanes, 1 << (axis.extent - 1).bit_length())]

    def completed(self, cuts: dict[Axis, Cut]) -> dict[Axis, Cut] | None:
        return cuts if sum(cut.threads > 1 for cut in cuts.values()) <= 1 else None

    def cycles(self, demand: Demand, usage: Usage, layout: Layout, places: Places) -> float:
        def vectors(work: Work) -> float:
            if work.is_spread:
                return layout.in_block(work.axes) / self.lanes
            return layout.in_thread(work.axes) * (not work.is_known or not layout.rolled.isdisjoint(work.axes))

        issued = sum(cost * vectors(work) for work, cost in demand.operations.items())
        nbytes, waits = 0.0, STATEMENT_CYCLES * sum(times for _, times in demand.statements)
        for touch in demand.touches:
            buffer, count = touch.access.buffer, touch.times * vectors(touch.work)
            place = places.of.get(buffer, Place.ARRAY)
            strides = [touch.strides.get(axis, 0) for axis in layout.threaded if not touch.work.is_spread]
            is_dense = place in (Place.SCRATCH, Place.WORKSPACE) and None not in strides
            is_gather = not is_dense and any(stride not in (0, 1, -1) for stride in strides)
            issued += 0 if place is Place.REGISTERS else count * (1 + is_gather * 2 * layout.threads)
            is_streamed = any(axis.kind == "scan" for axis in touch.access.offset.free)
            size = layout.in_block(touch.work.axes) * buffer.itemsize
            if place is Place.WORKSPACE:
                nbytes += touch.times * size / 2
            elif place in (Place.ARRAY, Place.COPIES) and count and (is_streamed or size > self.scratch_room):
                follows = any(axis.kind == "scan" and stride in (1, -1) for axis, stride in touch.strides.items())
                nbytes += touch.times * size * (1 if follows else max(LINE_BYTES / run_bytes(touch, layout), 1))
        for reduction in demand.reductions:
            if not reduction.over.isdisjoint(layout.threaded):
                issued += reduction.times * layout.in_thread(reduction.kept) * 2 * layout.threads.bit_length()
        block = max(issued / OPERATIONS_A_CYCLE, waits) + nbytes / BYTES_A_CYCLE
        for work, terms in demand.chains:  # no other statement's work fills the waits of a reducer's own loop
            chains = vectors(work) if work.is_spread else layout.in_thread(layout.rolled & work.axes)
            block += terms * chains * CHAINED_CYCLES
        # Blocks take unequally long, and so the last ones leave cores idle.
        turns = ceil_div(layout.blocks, self.target.processors) + 0.2
        return LAUNCH_CYCLES + block * turns + 3 * places.workspace_bytes / (BYTES_A_CYCLE * self.target.processors)

    def finished(self, effects: Sequence[Node], step: Axis | None) -> Sequence[Node]:
        """The hardware does not follow a block that goes through an array in long strides."""

        def prefetched(node: Node) -> Node:
            if not step or not is_access(node) or node.buffer.nbytes < self.target.tuning.least_prefetched_bytes:
                return node
            strides = affine(node.offset).strides
            is_far = None not in strides.values() and abs(strides.get(step) or 0) * node.buffer.itemsize > LINE_BYTES
            return with_detail(node, ahead=Prefetch(step, STEPS_AHEAD)) if is_far else node

        return transform(effects, prefetched) if self.target.switches.allows("prefetch") else effects
