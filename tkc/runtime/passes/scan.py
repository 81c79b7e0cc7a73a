"""Plans a scan: in one launch with its latest value in a register, or with a launch for each large step.

    for t: h[t] = f(h[t - 1])                ->  for t: h[t] = r = f(r)
    for t: for j: h[t, j] = f(h[t - 1, :])   ->  repeat for each t: a parallel nest over j

Precondition: a read comes from the register only if it is sure to be at the offset that the iteration before wrote.
A launch for each step needs the elements of a step to read only earlier steps, which the language ensures.
"""

from __future__ import annotations

from ..graph.affine import are_equal
from ..graph.arithmetic import compute, conjoin
from ..graph.build import load_node, previous_value, rebind
from ..graph.nodes import Nest, Node, constant, nominal_volume
from ..graph.rewrite import substituted, transform, with_detail
from ..schedule.nest_stats import NestStats
from ..schedule.steps import StepList
from .running_sums import plan_sequences, reserve_wide_arrays, with_sums_kept_wide


def plan_scan(steps: StepList, stats: NestStats) -> bool:
    nest, axes = stats.nest, stats.nest.effects[0].axes
    scanned, coupled = [a for a in axes if a.kind == "scan"], [a for a in axes if a.kind != "scan"]
    if not scanned:
        return False
    if not any(effect.volatile for effect in nest.effects):  # at these sizes it reads nothing of its own
        plan_as_parallel(steps, nest)
        return True
    step = stats.work / nominal_volume(scanned) / (nominal_volume(nest.outer) if steps.target.threads_iterations else 1)
    is_large = step >= steps.tuning.large_step and nominal_volume(nest.outer) < steps.tuning.enough_sequences
    if coupled and steps.decide("step_by_step", nest, is_large):
        steps.record("step_by_step", nest.name)
        wide = with_sums_kept_wide(nest)
        reserve_wide_arrays(steps, nest, wide)
        plan_step_by_step(steps, wide)
    elif coupled:
        steps.add(with_sums_kept_wide(nest))
    else:
        plan_sequences(steps, with_latest_value_carried(nest))
    return True


def plan_as_parallel(steps: StepList, nest: Nest) -> None:
    """For iterations that read nothing which the others write."""

    def settled(node: Node) -> Node:
        return with_detail(node, volatile=False) if node.op == "load" else node

    fresh = {axis: axis.twin() for axis in nest.effects[0].axes}
    effects = substituted([rebind(effect, ()) for effect in nest.effects], fresh)
    steps.add(Nest(nest.name, (*nest.outer, *fresh.values()), transform(effects, settled)))


def plan_step_by_step(steps: StepList, nest: Nest) -> None:
    axis, *rest = nest.effects[0].axes
    if axis.kind != "scan":
        return plan_as_parallel(steps, nest)
    with steps.repeated(axis.extent, f"each step of {axis.name}") as step:
        effects = substituted([rebind(effect, rest) for effect in nest.effects], {axis: step})
        plan_step_by_step(steps, nest._replace(effects=effects))


def with_latest_value_carried(nest: Nest) -> Nest:
    last = nest.effects[0].axes[-1]
    before = {store: substituted([store.offset], {last: compute("sub", last, 1)})[0] for store in nest.effects}

    def rule(node: Node) -> Node:
        for store, offset in before.items():
            if node.op == "load" and node.buffer is store.buffer and are_equal(node.offset, offset):
                carried = compute("select", node.mask, previous_value(store), constant(0, node.dtype))
                if len(store.axes) == 1:
                    return carried
                # The place before the start of a row may be another row's, and in bounds.
                starts = compute("eq", last, 0)
                return compute(
                    "select", starts, load_node(node.detail, node.offset, conjoin(starts, node.mask)), carried
                )
        return node

    return nest._replace(effects=transform(nest.effects, rule))
