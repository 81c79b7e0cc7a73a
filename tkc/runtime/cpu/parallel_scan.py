"""Runs a long running sum of single-precision terms with SIMD lanes along its own axis.

    w = w + wide(x[t]); h[t] = narrowed(w)  ->  h[t : t + 8] = narrowed(w + prefix sums of wide(x[t : t + 8]))

Precondition: the scan only adds, and all its arrays lie side by side along it. It only reorders a sum that is kept in
double precision, which seldom changes a bit of what is stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import affine
from ..graph.nodes import Axis, Nest, Node, graph_nodes, is_access
from ..passes.linear_scan import Sweep, as_linear_scan
from ..schedule.apply import plan_scheduled
from ..schedule.schedule import Schedule, Tiling
from ..schedule.steps import StepList
from .costs import CPU_WEIGHTS


def plan_running_sum(steps: StepList, nest: Nest, wide: Nest, lanes: int) -> bool:
    """`wide` is the scan with its state kept wide, if it needs that, and a vector has so many `lanes` of doubles."""
    if wide is nest or lanes < 4 or steps.stats(nest).work < steps.tuning.least_tuned_work:
        return False
    axis, nodes = nest.effects[0].axes[-1], list(graph_nodes(nest.effects))
    strides = {affine(node.offset).strides.get(axis, 0) for node in nodes if is_access(node)}
    if not strides <= {-1, 0, 1} or any(node.is_reducer for node in nodes):
        return False
    scan = as_linear_scan(wide)
    if not scan or not scan.only_adds or scan.ring.op != "sum" or len(scan.state) > 1:
        return False
    length = axis.extent + -axis.extent % (lanes * VectorSweep.most_stretches)
    VectorSweep(scan, Axis("whole", 1), length, lanes).write(steps, [scan.ring.zero], None)
    return True


class VectorSweep(Sweep):
    most_stretches = 4

    def launch(self, steps: StepList, name: str, effects: Sequence[Node]) -> None:
        stats = steps.stats(self.nest(name, effects))
        tilings = {self.lane: Tiling(width=self.lane.extent, vector=True)}
        cycles = CPU_WEIGHTS.operation * stats.work / self.lane.extent
        schedule = Schedule(tilings, stats.nest.outer, cycles=cycles, reason="the steps of a running sum compose")
        plan_scheduled(steps, stats, schedule)
