"""Plans a whole loop as one launch. Each block takes a share of the independent axes through all the steps.

    for t: h[b, n] = f(h[b, :]); y[t, b] = sum[n](h[b, n])      ->  a block for each b, with h in its own memory

Precondition: along each axis that is cut among blocks, every array that the loop reads and writes is touched only at
the point's own subscript, or else is computed alike by all of them. Only a sum that the loop does not read may run
across blocks: each adds to a copy, and the copies are added up in order. `usage.py` finds those axes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ...graph.nodes import Axis, Buffer, Node, graph_nodes, is_access, volume
from ...schedule.launches import Launch, TiledNest
from ...schedule.steps import StepList
from ...trace.loops import Traced, TracedLoop, nests_in
from .body import Item, NotResident, loops_in, map_statements
from .convert import Converter, with_updates_as_stores, without_own_reads
from .costs import Choice, Demand, ResidentCosts
from .deferred import with_long_sums_deferred, with_long_sums_inlined
from .frame import framed, points_of
from .homes import Block, Home, merge_of, with_state_moved_in
from .layout import Place
from .phases import Assembler, Threads, in_phases, place_barriers
from .staging import Staged, stageable, with_values_staged
from .sums import with_additions_as_updates, with_sums_in_parts
from .usage import Usage

MOST_NESTS = 64
USUAL_STAGED_STEPS = 16  # for which a layout is chosen


def resident_plan(steps: StepList, traced: Traced, costs: ResidentCosts) -> Callable[[], None] | None:
    """None if the loop or the scan cannot be resident, or if a launch for each step is faster."""
    nests = [one.nest for one in nests_in([traced])]
    if not 0 < len(nests) <= MOST_NESTS:
        return None
    swaps = [pair for loop in traced_loops_in(traced) for pair in loop.carries if pair[0] is not pair[1]]
    written = {effect.buffer for nest in nests for effect in nest.effects}.union(*swaps)
    live = {entry for entry, _ in traced.carries} if isinstance(traced, TracedLoop) else written
    carried = live.union(*(pair for loop in traced_loops_in(traced) for pair in loop.carries))
    longest = steps.tuning.longest_resident_sum
    try:
        body = Converter(written, costs.has_threads).items([traced], {}, ())
        rival = stepwise_cycles(steps, traced, body, costs)
        body = with_additions_as_updates(with_long_sums_inlined(body, carried, longest))
        deferred = with_long_sums_deferred(body, longest)
        live, (frame, body) = live.union(deferred.totals), framed(deferred.body)
        body = without_own_reads(with_updates_as_stores(with_sums_in_parts(body, frame)), costs.has_threads)
    except NotResident:
        return None
    staged = stageable(body, frame, lambda value: costs.is_worth_staging(value, frame))
    usual = with_values_staged(body, frame, staged, USUAL_STAGED_STEPS)
    demand, choice = costs.choose(usual, Usage(usual, frame, live))
    if not choice or not steps.decide("resident_loops", nests[0], choice.cycles < rival):
        return None
    body = with_values_staged(body, frame, *staged_within(staged, demand, choice, costs))

    def add_steps() -> None:
        for total in deferred.totals:
            steps.fill(total.name, [total], 0)
        add_launches(steps, f"{nests[-1].name}_resident", body, Usage(body, frame, live), choice, costs)
        for nest in deferred.nests:
            steps.add(nest)

    return add_steps


def traced_loops_in(traced: Traced) -> Iterator[TracedLoop]:
    if isinstance(traced, TracedLoop):
        yield from (traced, *(loop for item in traced.body for loop in traced_loops_in(item)))


def stepwise_cycles(steps: StepList, traced: Traced, body: Sequence[Item], costs: ResidentCosts) -> float:
    """With a launch for each nest of each step. The loops of `body` are those of `traced`, and one for each scan."""
    lengths = (loop.usual_length for loop in loops_in(body))

    def cycles(item: Traced) -> float:
        if isinstance(item, TracedLoop):
            return next(lengths) * sum(map(cycles, item.body))
        nest = item.nest
        if scanned := [axis for axis in nest.effects[0].axes if axis.kind == "scan"]:
            next(lengths)
        length = volume(scanned)
        accesses = filter(is_access, graph_nodes(nest.effects))
        nbytes = sum(min(volume(one.free.union(one.axes)) * one.buffer.itemsize, one.buffer.nbytes) for one in accesses)
        return length * costs.launch_cycles(steps.stats(nest).work / length, nbytes / length)

    return cycles(traced)


def staged_within(staged: Staged, demand: Demand, choice: Choice, costs: ResidentCosts) -> tuple[Staged, int]:
    """The values that there is room for, and for how many steps. The largest give way first."""

    def size(value: Node) -> int:
        elements = choice.layout.in_block(points_of(value.free))
        return (elements + elements // 8 + 2) * Buffer("", value.dtype, 0, 0).itemsize  # with gaps between its rows

    room = costs.staging_room(demand, choice.layout, choice.places)
    values = sorted(((step, value) for step in staged for value in staged[step]), key=lambda pair: size(pair[1]))
    while values and 2 * sum(size(value) for _, value in values) > room:
        values.pop()
    kept: dict[Axis, list[Node]] = {}
    for step, value in values:
        kept.setdefault(step, []).append(value)
    most = min(room // max(sum(size(value) for _, value in values), 1), costs.most_staged_steps)
    return kept, 1 << max(most, 1).bit_length() - 1


def add_launches(
    steps: StepList, name: str, body: Sequence[Item], usage: Usage, choice: Choice, costs: ResidentCosts
) -> None:
    steps.record("resident_loops", name)
    layout, frame = choice.layout, usage.frame
    places = {buffer: choice.places.of.get(buffer, Place.SCRATCH) for buffer in usage.arrays}
    body, places, before = with_state_moved_in(body, usage, layout, places)
    arrays = Usage(body, frame, usage.live).arrays
    homes = {buffer: Home(array, places[buffer], layout, costs.has_threads) for buffer, array in arrays.items()}
    block = Block(layout, homes, frame)
    shared, unordered = set[Buffer](), set[Buffer]()
    for buffer, array in arrays.items():
        is_private = not costs.has_threads or places[buffer] is Place.REGISTERS or layout.is_private(array)
        if buffer in usage.sums and (is_private or array.is_scattered):
            unordered.add(homes[buffer].buffer)
        elif not is_private:
            shared.add(homes[buffer].buffer)
    phases = in_phases(map_statements(body, block.statement), unordered)
    place_barriers(phases, shared, (set(), set()))
    crossed = {axis for array in arrays.values() for axis in array.crossed}
    threads = Threads(layout, block.local, crossed, costs.lanes)
    assembler = Assembler(threads, costs, [home.buffer for home in homes.values()])
    nodes, grid = assembler.nodes(phases), tuple(block.grid.values())
    nest = TiledNest(
        name, steps.target.name, grid, tuple(threads.axes.values()), threads.count, nodes, assembler.unroll
    )
    steps.verify(nest, "resident_loops")

    copied = [buffer for buffer, place in places.items() if place is Place.COPIES]
    for one in before:
        steps.add(one)
    for buffer in copied:
        steps.fill(f"{buffer.name}_copies", [homes[buffer].buffer], 0)
    is_parallel = layout.blocks > 1 and choice.cycles > steps.tuning.cycles_to_go_parallel
    note = f"{layout.describe()}; {layout.blocks} block{'s' * (layout.blocks > 1)} (all steps in one launch)"
    steps.steps.append(Launch(nest, layout.blocks, is_parallel, note, None))
    for buffer in copied:
        steps.add(merge_of(arrays[buffer], homes[buffer], layout))
    steps.computed.clear()
