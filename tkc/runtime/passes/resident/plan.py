"""Plans a whole loop as one launch. Each block takes a share of the independent axes through all the steps.

    for t: h[b, n] = f(h[b, :]); y[t, b] = sum[n](h[b, n])      ->  a block for each b, with h in its own memory

Precondition: along each axis that is cut among blocks, every array that the loop reads and writes is touched only at
the point's own subscript, or else is computed alike by all of them. Only a sum that the loop does not read may run
across blocks: each adds to a copy, and the copies are added up in order. `usage.py` finds those axes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ...graph.nodes import Axis, Buffer, graph_nodes, is_access, is_long_reducer, nominal_volume
from ...schedule.steps import StepList, TracedNest
from ...sizes.symbolic import nominal
from ...trace.loops import Traced, TracedLoop, nests_in
from .body import Item, NotResident, loops_in, statements_in
from .convert import Converter, with_updates_as_stores, without_own_reads
from .costs import Choice, ResidentCosts
from .deferred import Deferred, with_long_sums_deferred, with_long_sums_inlined
from .frame import framed
from .launch import add_launches
from .speculation import Trial, spoiled_arrays, with_plain_products
from .staging import stageable, staged_within, with_operands_packed, with_values_staged
from .sums import with_additions_as_updates, with_short_runs_narrow, with_sums_in_parts
from .usage import Usage

MOST_NESTS = 64
USUAL_STAGED_STEPS = 16  # for which a layout is chosen
SPECULATION_GAIN = 0.85  # the share of the careful loop's time that the plain one must get below


class Planned(NamedTuple):
    cycles: float
    add_steps: Callable[[], None]


def resident_plan(steps: StepList, traced: Traced, costs: ResidentCosts, zeroed: Collection[Buffer]) -> Planned | None:
    """None if the loop or the scan cannot be resident, or if a launch for each step is faster.

    The arrays `zeroed` hold zeros before it.
    """
    nests = [one.nest for one in nests_in([traced])]
    if not 0 < len(nests) <= MOST_NESTS:
        return None
    carries = [pair for loop in traced_loops_in(traced) for pair in loop.carries]
    written = {effect.buffer for nest in nests for effect in nest.effects}
    written.update(*(pair for pair in carries if pair[0] is not pair[1]))
    live = {entry for entry, _ in traced.carries} if isinstance(traced, TracedLoop) else written
    longest, name = steps.tuning.longest_resident_sum, f"{nests[-1].name}_resident"
    try:
        body = Converter(written, costs.has_threads).items([traced], {}, ())
        rival = stepwise_cycles(steps, traced, body, costs)
        body = with_additions_as_updates(with_long_sums_inlined(body, live.union(*carries), longest))
        deferred = with_long_sums_deferred(body, longest)
        frame, body = framed(deferred.body)
        body = with_short_runs_narrow(with_sums_in_parts(body, frame))
        body = without_own_reads(with_updates_as_stores(body), costs.has_threads)
    except NotResident:
        return None
    plan = partial(laid_out, steps, costs, frame, live.union(deferred.totals), deferred)
    if not (careful := plan(name, body)):
        return None
    best = careful
    if steps.allows("speculate_mulz") and not deferred.nests and (spoiled := spoiled_arrays(body)):
        changed = [
            one for one in dict.fromkeys(e.buffer for s in statements_in(body) for e in s.effects) if one in live
        ]
        trial = Trial([buffer for buffer in changed if buffer in spoiled], changed, zeroed)
        if plain := plan(name, with_plain_products(body)):
            cycles = (
                plain.cycles + costs.launch_cycles(0, trial.moved_bytes) + 2 * len(changed) * costs.launch_cycles(0, 0)
            )
            if steps.decide("speculate_mulz", nests[0], cycles < SPECULATION_GAIN * careful.cycles):
                best = Planned(cycles, partial(trial.plan, steps, name, plain.add_steps, careful.add_steps))
    return best if steps.decide("resident_loops", nests[0], best.cycles < rival) else None


def laid_out(
    steps: StepList,
    costs: ResidentCosts,
    frame: Sequence[Axis],
    live: Collection[Buffer],
    deferred: Deferred,
    name: str,
    body: Sequence[Item],
) -> Planned | None:
    body = with_operands_packed(body, frame) if costs.packs_operands else body
    staged = stageable(body, frame, lambda value: costs.is_worth_staging(value, frame, None))
    usual = with_values_staged(body, frame, staged, USUAL_STAGED_STEPS)
    demand, choice = costs.choose(usual, Usage(usual, frame, live))

    def add_steps(choice: Choice) -> None:
        room = costs.staging_room(demand, choice.layout, choice.places)
        wanted = stageable(body, frame, lambda value: costs.is_worth_staging(value, frame, choice.layout))
        final = with_values_staged(body, frame, *staged_within(wanted, choice.layout, room, costs.most_staged_steps))
        for total in deferred.totals:
            steps.fill(total.name, [total], 0)
        add_launches(steps, name, final, Usage(final, frame, live), choice, costs)
        for nest in deferred.nests:
            steps.add(nest)

    return choice and Planned(choice.cycles, partial(add_steps, choice))


def traced_loops_in(traced: Traced) -> Iterator[TracedLoop]:
    if isinstance(traced, TracedLoop):
        yield from (traced, *(loop for item in traced.body for loop in traced_loops_in(item)))


def stepwise_cycles(steps: StepList, traced: Traced, body: Sequence[Item], costs: ResidentCosts) -> float:
    """With a launch for each nest of each step. The loops of `body` are those of `traced`, and one for each scan."""
    # An outer loop's own products may be better off as tuned launches, between inner loops that are resident.
    direct = traced.body if isinstance(traced, TracedLoop) else ()
    effects = (effect for item in direct if isinstance(item, TracedNest) for effect in item.nest.effects)
    has_products = any(map(is_long_reducer, graph_nodes(effects)))
    lengths = (loop.usual_length for loop in loops_in(body))

    def cycles(item: Traced) -> float:
        if isinstance(item, TracedLoop):
            stepwise = next(lengths) * sum(map(cycles, item.body))
            inner = (
                resident_plan(steps, item, costs, ()) if has_products and any(item is one for one in direct) else None
            )
            return min(inner.cycles, stepwise) if inner else stepwise
        nest = item.nest
        if scanned := [axis for axis in nest.effects[0].axes if axis.kind == "scan"]:
            next(lengths)
        length = nominal_volume(scanned)
        accesses = filter(is_access, graph_nodes(nest.effects))
        nbytes = sum(
            min(nominal_volume(one.free.union(one.axes)) * one.buffer.itemsize, nominal(one.buffer.nbytes))
            for one in accesses
        )
        return length * costs.launch_cycles(steps.stats(nest).work / length, nbytes / length)

    return cycles(traced)
