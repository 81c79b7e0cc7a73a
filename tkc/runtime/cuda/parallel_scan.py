"""Runs a linear scan in parallel along its own axis on a GPU: across the threads of a warp, and in segments.

    h[t] = a[t] * h[t - 1] + b[t]  ->  compose the (a, b) of each segment; scan those; scan each segment from its start

Precondition: the scan is linear, as `passes/linear_scan.py` defines it. Composed transitions may overflow where single
ones do not. So a result that is not finite raises a flag, and the scan then runs again in order.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import affine
from ..graph.arithmetic import compute
from ..graph.build import previous_value, rebind
from ..graph.nodes import Axis, Buffer, Nest, Node, graph_nodes, nominal_volume
from ..graph.rewrite import substituted
from ..graph.semiring import entrywise
from ..interface import ELEMENTARY
from ..loops.instructions import WARP
from ..passes.linear_scan import LinearScan, Sweep, as_linear_scan
from ..schedule.apply import plan_scheduled
from ..schedule.schedule import Schedule, Tiling, ceil_div
from ..schedule.steps import ScratchArray, StepList

MOST_SEGMENTS = 4096  # whose ends one warp scans
SCAN_THREADS = 128  # in a block
RESIDENT_BLOCKS = 8  # so that `busy_scan_threads` all run at once; a second wave takes long, however few its blocks
STRETCHES = 8  # of a warp's width in one iteration, whose reads are in flight together


def plan_linear_scan(steps: StepList, nest: Nest, in_order: Nest) -> bool:
    """Plans the scan in parallel, unless it is not linear or a thread for each sequence does as well.

    `in_order` is what such a thread would run: the nest itself, or a version that keeps a running sum wide.
    """
    axis = nest.effects[0].axes[-1]
    is_contiguous = affine(nest.effects[0].offset).strides.get(axis) in (1, -1, 2, -2)
    lanes = WARP if is_contiguous and axis.extent >= steps.tuning.shortest_warp_scan else 1
    scan = as_linear_scan(nest) if lanes > 1 or segment_length(steps, nest, axis, lanes) < axis.extent else None
    if not scan:
        return False
    scan = scan._replace(is_wide=in_order is not nest and scan.ring.op == "sum")
    if scan.only_adds or scan.ring.dtype == "int64":
        plan_segments(steps, scan, lanes, None)
        return True
    flag = steps.new_flag(f"{nest.name}_needs_fallback")
    plan_segments(steps, scan, lanes, flag)
    with steps.only_if(flag):
        steps.add(in_order._replace(name=f"{nest.name}_fallback"))
    return True


def segment_length(steps: StepList, nest: Nest, axis: Axis, lanes: int) -> int:
    """Segments are read twice, which pays only where whole sequences would leave most of the GPU idle."""
    wanted = min(
        MOST_SEGMENTS,
        steps.tuning.busy_scan_threads // (lanes * nominal_volume(nest.outer)),
        axis.extent * (16 if lanes == 1 else 1) // steps.tuning.shortest_segment,
    )
    return whole_stretches(ceil_div(axis.extent, wanted if wanted >= steps.tuning.fewest_segments else 1), lanes)


def whole_stretches(length: int, lanes: int) -> int:
    return length + -length % (lanes * (STRETCHES if length >= 32 * lanes else 4 if length >= 8 * lanes else 1))


def plan_segments(steps: StepList, scan: LinearScan, lanes: int, flag: Buffer | None) -> None:
    """Sums up each segment as one step, scans those, and then scans each segment from the state before it."""
    nest, ring, size = scan.nest, scan.ring, len(scan.state)
    length = segment_length(steps, nest, scan.axis, lanes)
    segment = Axis(f"{scan.axis.name} segment", ceil_div(scan.axis.extent, length))
    start = [ring.zero] * size
    if segment.extent > 1:
        summary = WarpSweep(scan, segment, length, lanes).summarise(steps)
        iteration = Axis(segment.name, segment.extent, "scan")
        ends = [ScratchArray(f"{nest.name}_ends", node, [*nest.outer, segment]) for node in scan.state]
        state = [
            previous_value(end.store(node, [*nest.outer, iteration]))
            for end, node in zip(ends, scan.state, strict=True)
        ]
        transition = entrywise(lambda entry: substituted([entry], {segment: iteration})[0], summary)
        values = ring.applied(transition, state)
        stores = [
            rebind(end.store(v, [*nest.outer, iteration]), [iteration]) for end, v in zip(ends, values, strict=True)
        ]
        outline = LinearScan(
            Nest(f"{nest.name}_ends", nest.outer, tuple(stores)), iteration, ring, state, transition, scan.is_wide
        )
        WarpSweep(outline, Axis("whole", 1), whole_stretches(iteration.extent, WARP), WARP).write(steps, start, None)
        before = [*nest.outer, compute("max", compute("sub", segment, 1), 0)]
        start = [compute("select", compute("gt", segment, 0), end.load(before), ring.zero) for end in ends]
    WarpSweep(scan, segment, length, lanes).write(steps, start, flag)


class WarpSweep(Sweep):
    most_stretches = STRETCHES

    def launch(self, steps: StepList, name: str, effects: Sequence[Node]) -> None:
        """Neighbouring threads are the lanes of one sequence, or else neighbouring sequences."""
        nest = self.nest(name, effects)
        near = self.lane if self.lane.extent > 1 else nest.outer[-2]
        far = max((axis for axis in nest.outer if axis is not near), key=lambda axis: axis.extent)
        width = min(1 << (near.extent - 1).bit_length(), SCAN_THREADS)
        tilings = {near: Tiling(threads=width), far: Tiling(threads=SCAN_THREADS // width)}
        spacings = {axis: spacing for axis, spacing in ((near, 1), (far, width)) if tilings[axis].threads > 1}
        schedule = Schedule(tilings, nest.outer, spacings, SCAN_THREADS, reason="the steps of a linear scan compose")
        schedule.cycles = float(near is not self.lane)  # only a tuned nest's loop is unrolled
        schedule.resident = RESIDENT_BLOCKS if self.is_light else 0
        plan_scheduled(steps, steps.stats(nest), schedule)

    @property
    def is_light(self) -> bool:
        """Whether it is a warp's plain sum of one array, which needs few enough registers for a limit on them."""
        scan, nodes = self.scan, list(graph_nodes(self.scan.nest.effects))
        reads_once = sum(node.op == "load" or node.op in ELEMENTARY or node.is_reducer for node in nodes) == 1
        return self.lane.extent > 1 and scan.only_adds and scan.ring.dtype == "float32" and reads_once
