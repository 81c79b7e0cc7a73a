"""Adds a resident loop to the plan once its layout is chosen: its launch, and those that prepare and merge for it."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.nodes import Buffer
from ...schedule.launches import Launch, TiledNest
from ...schedule.steps import StepList
from .body import Item, map_statements
from .costs import Choice, ResidentCosts
from .homes import Block, Home, merge_of, with_state_moved_in
from .layout import Place
from .phases import Assembler, Threads, in_phases, place_barriers
from .usage import Usage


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
    steps.steps.append(Launch(costs.gated(nest, steps.gate), layout.blocks, is_parallel, note, steps.gate))
    for buffer in copied:
        steps.add(merge_of(arrays[buffer], homes[buffer], layout))
    steps.computed.clear()
