"""Picks the loops and the scans that are worth trying as one launch. Small calls never load that pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..graph.nodes import TRUE, Buffer, Nest, equals, graph_nodes, nominal_volume, volume
from ..passes.scan import with_latest_value_carried
from ..schedule.steps import StepList, TracedNest
from ..trace.loops import Traced, TracedLoop, nests_in


def with_loops_resident(steps: StepList, program: Sequence[Traced], earlier: Sequence[Traced] = ()) -> list[Traced]:
    """The outermost loops that can be. They leave each state where they found it. `earlier` runs just before."""

    def resident(loop: TracedLoop, before: Sequence[Traced]) -> TracedLoop:
        if add_launch := as_one_launch(steps, loop, before):
            return loop._replace(carries=[(entry, entry) for entry, _ in loop.carries], add_launch=add_launch)
        is_once = loop.counter.low == loop.counter.high and not loop.test
        return loop._replace(body=with_loops_resident(steps, loop.body, before if is_once else ()))

    return [
        resident(item, [*earlier, *program[:n]]) if isinstance(item, TracedLoop) else item
        for n, item in enumerate(program)
    ]


def zeroed_by(program: Sequence[Traced]) -> set[Buffer]:
    """The arrays that the program leaves filled with zeros."""
    others, zeroed = set[Buffer](), Counter[Buffer]()
    for item in program:
        others.update(*(item.carries if isinstance(item, TracedLoop) else ()))
        for nest, _ in nests_in([item]):
            for effect in nest.effects:
                is_zero = effect.op == "store" and (effect.value.op == "absent" or equals(effect.value, 0))
                if is_zero and effect.mask is TRUE and not effect.axes and isinstance(item, TracedNest):
                    zeroed[effect.buffer] += volume(nest.outer)
                else:
                    others.add(effect.buffer)
    return {buffer for buffer, count in zeroed.items() if count == buffer.last + 1} - others


def scan_as_one_launch(steps: StepList, traced: TracedNest) -> Callable[[], None] | None:
    return as_one_launch(steps, traced, ()) if needs_a_block(steps, traced.nest) else None


def as_one_launch(steps: StepList, traced: Traced, earlier: Sequence[Traced]) -> Callable[[], None] | None:
    """What adds the launch to the plan, if there is to be one."""
    if steps_in(traced) < steps.tuning.least_resident_steps or not steps.allows("resident_loops"):
        return None
    from ..passes.resident.plan import resident_plan

    planned = resident_plan(steps, traced, steps.target.resident_costs(), zeroed_by(earlier))
    return planned and planned.add_steps


def steps_in(traced: Traced) -> int:
    if isinstance(traced, TracedLoop):
        return (traced.counter.high - traced.counter.low + 1) * max(map(steps_in, traced.body), default=0)
    return volume(axis for axis in traced.nest.effects[0].axes if axis.kind == "scan")


def needs_a_block(steps: StepList, nest: Nest) -> bool:
    """Whether it is a scan with few sequences, of which one register cannot hold the state."""
    axes = nest.effects[0].axes
    scanned = sum(axis.kind == "scan" for axis in axes)
    if not scanned or nominal_volume(nest.outer) >= steps.tuning.most_resident_sequences:
        return False
    if len(axes) == 1:
        nest = with_latest_value_carried(nest)
    reads_memory = any(node.op == "load" and node.detail.volatile for node in graph_nodes(nest.effects))
    return reads_memory and (scanned > 1 or steps.target.threads_iterations)
