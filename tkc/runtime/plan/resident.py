"""Picks the loops and the scans that are worth trying as one launch. Small calls never load that pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..graph.nodes import Nest, graph_nodes, volume
from ..passes.scan import with_latest_value_carried
from ..schedule.steps import StepList, TracedNest
from ..trace.loops import Traced, TracedLoop


def with_loops_resident(steps: StepList, program: Sequence[Traced]) -> list[Traced]:
    """The outermost loops that can be. They leave each state where they found it."""

    def resident(loop: TracedLoop) -> TracedLoop:
        if add_launch := as_one_launch(steps, loop):
            return loop._replace(carries=[(entry, entry) for entry, _ in loop.carries], add_launch=add_launch)
        return loop._replace(body=with_loops_resident(steps, loop.body))

    return [resident(item) if isinstance(item, TracedLoop) else item for item in program]


def scan_as_one_launch(steps: StepList, traced: TracedNest) -> Callable[[], None] | None:
    return as_one_launch(steps, traced) if needs_a_block(steps, traced.nest) else None


def as_one_launch(steps: StepList, traced: Traced) -> Callable[[], None] | None:
    """What adds the launch to the plan, if there is to be one."""
    if steps_in(traced) < steps.tuning.least_resident_steps or not steps.allows("resident_loops"):
        return None
    from ..passes.resident.plan import resident_plan

    return resident_plan(steps, traced, steps.target.resident_costs())


def steps_in(traced: Traced) -> int:
    if isinstance(traced, TracedLoop):
        return (traced.counter.high - traced.counter.low + 1) * max(map(steps_in, traced.body), default=0)
    return volume(axis for axis in traced.nest.effects[0].axes if axis.kind == "scan")


def needs_a_block(steps: StepList, nest: Nest) -> bool:
    """Whether it is a scan with few sequences, of which one register cannot hold the state."""
    axes = nest.effects[0].axes
    scanned = sum(axis.kind == "scan" for axis in axes)
    if not scanned or volume(nest.outer) >= steps.tuning.most_resident_sequences:
        return False
    if len(axes) == 1:
        nest = with_latest_value_carried(nest)
    reads_memory = any(node.op == "load" and node.detail.volatile for node in graph_nodes(nest.effects))
    return reads_memory and (scanned > 1 or steps.target.threads_iterations)
