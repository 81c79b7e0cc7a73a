"""What a resident loop asks of a block, and the search for the layout that a device's model finds fastest."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ...graph.affine import Strides, affine
from ...graph.nodes import Axis, Buffer, Node, graph_nodes, is_access, nominal_volume
from ...schedule.launches import TiledNest
from ...schedule.nest_stats import operation_cost
from ...schedule.schedule import ceil_div
from ...schedule.target import Target
from ...sizes.symbolic import nominal
from .body import Item, dense_offset, with_repeats
from .frame import points_of
from .layout import Cut, Layout, Places, places_for
from .usage import Usage

MOST_INSTRUCTIONS = 2400  # in the unrolled steps, beyond which they take long to compile
LEAST_SPARE_BYTES = 2**25  # that the copies of sums may take, however small the loop's arrays


class Work(NamedTuple):
    """Operations that are alike in how often a block carries them out."""

    axes: frozenset[Axis]  # of the frame
    is_spread: bool
    is_known: bool  # from before the steps or from another statement, unless it lies in a loop over the block's points


class Touch(NamedTuple):
    work: Work
    access: Node
    strides: Strides
    times: float


class Reduction(NamedTuple):
    reducer: Node
    over: frozenset[Axis]  # of the frame
    kept: frozenset[Axis]
    results: int  # for each point of those
    times: float


class Demand:
    def __init__(self, body: Sequence[Item], usage: Usage, prices: Mapping[str, float]) -> None:
        self.operations: dict[Work, float] = defaultdict(float)
        self.touches: list[Touch] = []
        self.reductions: list[Reduction] = []
        self.chains: list[tuple[Work, float]] = []  # the terms that each reducer adds one after another
        self.statements = list(with_repeats(body))
        self.size = 0.0  # of the code for one point
        self.dearest = 0.0  # of the operations on the state
        frame, seen, changing = frozenset(usage.frame), set[tuple[Node, float]](), set[Node]()
        for statement, repeats in self.statements:
            for node in graph_nodes(statement.effects):
                is_state = is_access(node) and node.buffer in usage.arrays
                if is_state or (isinstance(node, Axis) and node.kind == "scan") or not changing.isdisjoint(node.args):
                    changing.add(node)
                is_repeated = (node, repeats) in seen
                if node.op == "element" or (is_repeated and (node.is_binder or statement.is_spread)):
                    continue
                seen.add((node, repeats))
                axes = node.free.union(node.axes, statement.axes if node.dtype == "void" else ())
                inner = [axis for axis in points_of(axes) if axis not in frame]
                is_known = is_repeated or (node not in changing and all(axis.kind == "unrolled" for axis in inner))
                work, times = Work(axes & frame, statement.is_spread, is_known), repeats * nominal_volume(inner)
                cost = operation_cost(node, prices) if node.dtype != "void" else 0
                self.operations[work] += cost * times
                self.dearest = max(self.dearest, cost * (node in changing))
                self.size += (
                    (not is_repeated) * min(cost, 8) * nominal_volume(axis for axis in inner if axis.kind == "unrolled")
                )
                if node.is_reducer:
                    self.chains.append((work, repeats * nominal_volume(a for a in inner if a.kind != "unrolled")))
                if is_access(node):
                    strides = {axis: nominal(step) for axis, step in affine(dense_offset(node)).rough_strides.items()}
                    self.touches.append(Touch(work, node, strides, times))
                elif node.is_reducer and (over := frame.intersection(node.axes)) and not statement.is_spread:
                    unrolled = nominal_volume(axis for axis in node.free - frame if axis.kind == "unrolled")
                    times = repeats * nominal_volume(axis for axis in points_of(node.free) if axis not in frame)
                    results = unrolled * (2 if node.is_arg_reducer else 1)
                    self.reductions.append(Reduction(node, over, node.free & frame, results, times))

    def closeness(self, axis: Axis) -> float:
        """How much of the memory traffic lies side by side along an axis."""
        strides = ((touch.strides.get(axis), touch.times * nominal_volume(touch.work.axes)) for touch in self.touches)
        return sum(size / abs(stride) for stride, size in strides if stride)


def run_bytes(touch: Touch, layout: Layout) -> int:
    """How many bytes that a block touches in one access lie side by side."""
    run = 1
    for axis, stride in sorted(touch.strides.items(), key=lambda pair: abs(pair[1] or math.inf)):
        if stride and axis.kind != "scan" and abs(stride) <= max(run, 2):
            run = max(run, abs(stride) * min(nominal(layout.in_block([axis])), nominal(axis.extent)))
    return run * touch.access.buffer.itemsize


class Choice(NamedTuple):
    cycles: float
    layout: Layout
    places: Places


class ResidentCosts(ABC):
    """A device's model. Its weights are in cycles."""

    has_threads: bool  # which need barriers; without them a block has lanes
    lanes: int
    most_copies: int  # of a step's code
    scratch_room: int  # bytes for a block's state
    packs_operands: bool  # a block copies what it reads in every step, in the order of its lanes
    most_staged_steps = 32

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def launch_cycles(self, work: float, nbytes: float) -> float:
        """Of one nest of a step, as a launch of its own."""

    @abstractmethod
    def is_worth_staging(self, value: Node, frame: Sequence[Axis], layout: Layout | None) -> bool:
        """Without a layout: whether it may be."""

    @abstractmethod
    def staging_room(self, demand: Demand, layout: Layout, places: Places) -> int:
        """The bytes of scratch memory that are left for staged values."""

    @abstractmethod
    def thread_counts(self, demand: Demand, axis: Axis) -> Sequence[int]:
        """The threads that an axis may get, from 1 upwards."""

    @abstractmethod
    def completed(self, cuts: dict[Axis, Cut]) -> dict[Axis, Cut] | None:
        """The cuts of a block that the device can run, if there is one like this."""

    @abstractmethod
    def cycles(self, demand: Demand, usage: Usage, layout: Layout, places: Places) -> float: ...

    @abstractmethod
    def finished(self, effects: Sequence[Node], step: Axis | None) -> Sequence[Node]:
        """Runs the device's passes over the tiled effects of one phase, in the loop that counts by `step`."""

    def gated(self, nest: TiledNest, flag: Buffer | None) -> TiledNest:
        """The nest of a launch that runs only if the flag is set."""
        return nest

    def unrolled_steps(self, instructions: float) -> int:
        """How many steps of an innermost loop to interleave, if each has so many instructions."""
        return 1

    def choose(self, body: Sequence[Item], usage: Usage) -> tuple[Demand, Choice | None]:
        demand = Demand(body, usage, self.target.operation_costs)
        return demand, Search(self, demand, usage).best()


class Search:
    """Doubles and halves the threads and the points of one or two axes at a time, while that pays."""

    def __init__(self, costs: ResidentCosts, demand: Demand, usage: Usage) -> None:
        self.costs, self.demand, self.usage = costs, demand, usage
        reduced = Counter(axis for one in demand.reductions for axis in one.over if one.times > 1)
        self.axes = sorted(usage.frame, key=lambda axis: (axis not in reduced, -demand.closeness(axis)))
        self.independent = set(filter(usage.is_independent, self.axes))
        self.counts = {axis: costs.thread_counts(demand, axis) for axis in self.axes}
        self.most_copies = max(min(costs.most_copies, int(MOST_INSTRUCTIONS // (demand.size + 1))), 1)
        arrays: set[Buffer] = {touch.access.buffer for touch in demand.touches if not touch.access.buffer.shared}
        self.spare_bytes = max(sum(nominal(buffer.nbytes) for buffer in arrays) // 2, LEAST_SPARE_BYTES)
        self.estimate = cache(self.estimated)

    def cut(self, axis: Axis, threads: int, each: int) -> Cut:
        threads = max(count for count in self.counts[axis] if count <= max(threads, 1))
        whole = ceil_div(axis.extent, threads)
        return Cut(threads, min(1 << (max(each, 1) - 1).bit_length(), whole) if axis in self.independent else whole)

    def estimated(self, cuts: tuple[Cut, ...]) -> Choice | None:
        if not (complete := self.costs.completed(dict(zip(self.axes, cuts, strict=True)))) and self.axes:
            return None
        layout = Layout(complete or {}, self.most_copies)
        if not (places := places_for(self.usage, layout, self.costs.scratch_room, self.costs.has_threads)):
            return None
        # The search may pass through layouts that take too much memory, so long as it does not end there.
        excess = max(places.workspace_bytes / self.spare_bytes, 1)
        return Choice(self.costs.cycles(self.demand, self.usage, layout, places) * excess**2, layout, places)

    def changes(self, axis: Axis, cut: Cut) -> tuple[list[Cut], list[Cut]]:
        """The cuts with a little less, and those with a little more."""
        counts, smaller = self.counts[axis], 1 << max((cut.each - 1).bit_length() - 1, 0)
        fewer, more = (counts[min(max(counts.index(cut.threads) + by, 0), len(counts) - 1)] for by in (-1, 1))
        down = [(fewer, cut.each), (cut.threads, smaller), (fewer, cut.span // fewer)]
        up = [(more, cut.each), (cut.threads, 2 * cut.each), (more, cut.span // more)]
        return [self.cut(axis, *one) for one in down], [self.cut(axis, *one) for one in up]

    def neighbours(self, cuts: tuple[Cut, ...]) -> Iterator[tuple[Cut, ...]]:
        changes = [self.changes(axis, cut) for axis, cut in zip(self.axes, cuts, strict=True)]
        for place, (down, up) in enumerate(changes):
            yield from ((*cuts[:place], cut, *cuts[place + 1 :]) for cut in (*down, *up))
            for other in set(range(len(cuts))) - {place}:
                for less, more in zip(down, changes[other][1], strict=True):
                    yield tuple({place: less, other: more}.get(n, cut) for n, cut in enumerate(cuts))

    def cycles(self, cuts: tuple[Cut, ...]) -> float:
        return choice.cycles if (choice := self.estimate(cuts)) else math.inf

    def climbed(self, cuts: tuple[Cut, ...]) -> tuple[Cut, ...]:
        while self.cycles(best := min(self.neighbours(cuts), key=self.cycles, default=cuts)) < 0.99 * self.cycles(cuts):
            cuts = best
        return cuts

    def best(self) -> Choice | None:
        """It starts with threads along each axis in turn, and from one block for all that is summed."""
        summed = {axis for one in self.demand.reductions for axis in one.over if one.times > 1}
        starts = [
            tuple(self.cut(axis, 32 if axis is first else 1, axis.extent if axis in whole else 1) for axis in self.axes)
            for first in (*self.axes, None)
            for whole in ((), summed)
        ]
        starts = sorted(dict.fromkeys(starts), key=self.cycles)[:3]
        choice = self.estimate(min(map(self.climbed, starts), key=self.cycles))
        return choice if choice and choice.places.workspace_bytes <= self.spare_bytes else None
