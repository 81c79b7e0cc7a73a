"""Plans a scatter that adds straight into its destination, since any pass over that would cost far more than it does.

    for t: y[at[t, e]] += x[t, e]       ->  in each step: atomic additions, or the terms in order

Precondition: no accuracy is lost, since the terms are few, or the destination holds wide sums. Floats are added
atomically only where the contract allows it.
"""

from __future__ import annotations

from ..graph.build import rebind
from ..graph.nodes import Nest, volume
from ..graph.rewrite import substituted, with_detail
from ..schedule.nest_stats import NestStats
from ..schedule.steps import StepList
from .scatter import is_long_sum


def plan_sparse_scatter(steps: StepList, stats: NestStats) -> bool:
    nest, update = stats.nest, stats.nest.effects[0]
    if update.op != "update" or not update.axes:
        return False
    is_sparse = update.buffer.last > steps.tuning.sparse_scatter_ratio * volume([*nest.outer, *update.axes])
    is_accurate = update.buffer.dtype == "float64" or not is_long_sum(update)
    if update.detail.combine != "compensated" and not (steps.depth and is_sparse and is_accurate):
        return False
    needs_order = update.detail.combine in ("sum", "compensated", "prod") and "float" in update.buffer.dtype
    if steps.target.threads_iterations and (steps.may_use_atomics or not needs_order):
        steps.add(with_loops_parallel(nest))
    else:
        steps.add(nest._replace(effects=tuple(with_detail(effect, ordered=True) for effect in nest.effects)))
    return True


def with_loops_parallel(nest: Nest) -> Nest:
    axes = nest.effects[0].axes
    whole = [axis for axis in axes if axis.exact]
    fresh = {axis: axis.twin() for axis in whole}
    effects = []
    for effect in nest.effects:
        kept = [(axis, count) for axis, count in zip(axes, effect.counts, strict=True) if axis not in fresh]
        effects.append(rebind(effect, [axis for axis, _ in kept], [count for _, count in kept]))
    return Nest(nest.name, (*nest.outer, *fresh.values()), substituted(effects, fresh))
