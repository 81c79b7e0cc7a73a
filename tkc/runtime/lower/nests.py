"""Lowers the loops of a tiled nest to the loop IR. The axes' kinds say everything, so nothing is decided here.

Each reducer runs as soon as its free axes are bound, and instances over the same axis share one loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from ..graph.build import binder, previous_value
from ..graph.nodes import EFFECTS, TRUE, ZERO, Axis, Buffer, Node, graph_nodes
from ..graph.rewrite import at_origin
from ..loops.builder import Builder, Linear, linear_of
from ..loops.instructions import Instruction, Routine
from ..schedule.launches import TiledNest
from ..schedule.tiling import addends_of
from .accumulators import (
    COMBINERS,
    Accumulator,
    Share,
    Term,
    across_threads,
    fold_candidate,
    fold_complex_factor,
    fold_terms,
    insert_candidate,
    start_accumulator,
)
from .expressions import Bindings
from .memory import MemoryLowering


class Task(NamedTuple):
    """One instance of a reducer or an effect, whose first `bound` axes have their values."""

    node: Node
    bindings: Bindings
    accumulator: Accumulator | None = None
    bound: int = 0

    @property
    def axis(self) -> Axis | None:
        axes = self.node.axes
        return axes[self.bound] if self.bound < len(axes) else None

    @property
    def is_last_axis(self) -> bool:
        return self.bound == len(self.node.axes) - 1

    def at(self, value: Linear) -> Task:
        return Task(self.node, {**self.bindings, self.node.axes[self.bound]: value}, self.accumulator, self.bound + 1)


def by_next_axis(tasks: Sequence[Task]) -> dict[Axis | None, list[Task]]:
    groups: dict[Axis | None, list[Task]] = {}
    for task in tasks:
        groups.setdefault(task.axis, []).append(task)
    return groups


def sibling(node: Node, part: int) -> Node:
    """Another result of the state that `node` comes from: for a winner, part 0 is its value."""
    value, position, mask, counts = node.value, node.position, node.mask, node.counts
    if node.is_arg_reducer:
        return node if part else binder(node.op.removeprefix("arg"), node.detail, value, ZERO, mask, counts)
    return binder(node.op, node.detail._replace(part=part), value, position, mask, counts)


def runs_ahead(node: Node) -> bool:
    """Whether it is done as soon as its axes are bound, and not where its value is used."""
    return node.is_reducer or node.op in ("stage", "fused_effects")


class NestLowering:
    """Instances that run over the same loop share it: that is what makes unrolled axes a register tile."""

    def __init__(self, nest: TiledNest, parameters: Sequence[Buffer | Node], device: type[MemoryLowering]) -> None:
        self.nest, self.build = nest, Builder()
        self.scalars = device(self.build, parameters)
        self.nodes = set(graph_nodes(nest.effects))
        self.overwrites = any(node.op == "load" and node.detail.overwritten for node in self.nodes)
        # A minimum whose winner is wanted too comes from the same loop.
        winners = [node for node in graph_nodes(nest.effects) if node.is_arg_reducer]
        self.winners = {value: node for node in winners if (value := sibling(node, 0)).free == node.free}
        self.reducers_below: dict[Node, list[Node]] = {}

    def routine(self) -> Routine:
        if self.nest.gate is TRUE:
            self.run_turns()
        else:
            with self.build.branch(self.scalars.value(self.nest.gate, {})):
                self.run_turns()
        body = self.build.scopes[0].body
        return Routine(self.nest.name, self.scalars.parameter_dtypes, body, self.nest.threads, self.nest.resident)

    def run_turns(self) -> None:
        build, block = self.build, self.build.pure("block", self.scalars.index_dtype, 1)
        if self.nest.turns == 1:
            return self.run_block(block)
        counts = [self.scalars.value(axis.count, {}, block.dtype) for axis in self.nest.grid]
        first = build.apply("mul", block, self.nest.turns)
        left = build.apply("sub", reduce(partial(build.apply, "mul"), counts), first)
        with build.loop(build.apply("min", left, self.nest.turns), 1) as turn:
            self.run_block(build.apply("add", first, turn))
            build.here("barrier")  # for the readers of this turn's shared memory

    def run_block(self, rest: Instruction) -> None:
        build, bindings = self.build, {}
        for axis in self.nest.grid[:0:-1]:
            count = self.scalars.value(axis.count, {}, rest.dtype)
            bindings[axis], rest = (
                linear_of(build.apply("remainder", rest, count)),
                build.apply("quotient", rest, count),
            )
        bindings.update(dict.fromkeys(self.nest.grid[:1], linear_of(rest)))
        for axis in self.nest.thread_axes:
            number = build.apply("quotient", build.pure("thread", "int32", 1), axis.spacing)
            is_last = axis.spacing * axis.extent == self.nest.threads
            bindings[axis] = linear_of(number if is_last else build.apply("remainder", number, axis.extent))
        self.run_effects(bindings)

    def run_effects(self, bindings: Bindings) -> None:
        self.sweep([Task(effect, bindings) for effect in self.nest.effects])

    def expand(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Bind every leading axis that is no loop."""
        for axis, group in by_next_axis(tasks).items():
            if axis is None or axis.kind in ("loop", "scan", "block", "guard"):
                yield from group
            elif axis.kind == "unrolled":
                for number in range(axis.extent):
                    yield from self.expand([task.at(Linear((), number)) for task in group])
            elif axis.kind == "lanes":
                yield from self.expand([task.at(self.scalars.lane_numbers(axis.extent)) for task in group])
            else:
                yield from self.expand([task.at(task.bindings[axis]) for task in group])

    def sweep(self, tasks: Sequence[Task]) -> None:
        tasks = list(self.expand(tasks))
        if tasks and tasks[0].axis and tasks[0].axis.kind == "guard":  # then all the effects of the nest have one
            for group in by_next_axis(tasks).values():
                first = group[0]
                with self.build.branch(self.scalars.value(first.node.counts[first.bound], first.bindings)):
                    self.sweep([task.at(Linear()) for task in group])
            return
        self.reduce_ready(tasks)
        for axis, group in by_next_axis(tasks).items():
            if axis is None:
                self.read_overwritten(group)
                for task in group:
                    self.finish(task)
                continue
            count, unroll = self.longest_count(axis, group), self.nest.unroll.get(axis)
            carries = [(task, self.carrier(task)) for task in group if axis.kind == "scan" and self.is_carried(task)]
            with self.build.loop(count, unroll) as counter:
                iteration = linear_of(counter)
                for task, carrier in carries:
                    self.scalars.define(previous_value(task.node), task.at(iteration).bindings, carrier.get()[0])
                self.sweep([task.at(iteration) for task in group])
                for task, carrier in carries:
                    stored = task.node.value
                    carrier.set([self.scalars.value(stored, task.at(iteration).bindings, stored.dtype)])

    def read_overwritten(self, tasks: Sequence[Task]) -> None:
        """All that these stores read of an input comes before the first of them, which may have its memory."""
        for task in (task for task in tasks if self.overwrites and task.node.op in EFFECTS):
            for node in graph_nodes(task.node.args, lambda inner: not runs_ahead(inner)):
                if node.op == "load" and node.detail.overwritten:
                    self.scalars.lowered(node, task.bindings)

    def is_carried(self, store: Task) -> bool:
        return store.is_last_axis and previous_value(store.node) in self.nodes

    def carrier(self, store: Task) -> Accumulator:
        """A register that takes what a scan stores to its next step."""
        lanes = max((axis.extent for axis in store.bindings if axis.kind == "lanes"), default=1)
        return Accumulator(self.build, [self.build.literal(0, store.node.value.dtype)], lanes, carried=True)

    def longest_count(self, axis: Axis, group: Sequence[Task]) -> Instruction:
        """Where counts differ between lanes or instances, the masks switch the surplus terms off."""
        counts = [(task.node.counts[task.bound], task.bindings) for task in group]
        dtype = max(self.scalars.integer_dtype(node, 1) for node in [axis, *(count for count, _ in counts)])
        values = list(dict.fromkeys(self.scalars.value(count, bindings, dtype) for count, bindings in counts))
        longest = values[0]
        for value in values[1:]:
            longest = self.build.apply("max", longest, value)
        return self.build.across_lanes("max", longest)

    def nested_reducers(self, node: Node) -> list[Node]:
        if node not in self.reducers_below:
            below = graph_nodes(node.args, lambda inner: not runs_ahead(inner))
            self.reducers_below[node] = list(filter(runs_ahead, below))
        return self.reducers_below[node]

    def ready_in(self, node: Node, bindings: Bindings, closed: frozenset[Axis]) -> Iterator[Node]:
        for inner in self.nested_reducers(node):
            if inner.free <= bindings.keys() and not inner.free & closed:
                yield inner
            elif inner.is_reducer:
                yield from self.ready_in(inner, bindings, closed | set(inner.axes))

    def reduce_ready(self, tasks: Sequence[Task]) -> None:
        """Run, side by side, the reducers below `tasks` that need none of the axes still to be bound."""
        key, ready = self.scalars.key, {}
        for task in tasks:
            for node in self.ready_in(task.node, task.bindings, frozenset(task.node.axes[task.bound :])):
                whole = sibling(node, 0) if node.op in ("cprod", "ranks") else self.winners.get(node, node)
                if key(whole, task.bindings) not in self.build.known:
                    needed = {
                        axis: value
                        for axis, value in task.bindings.items()
                        if axis in node.free or axis.kind == "threads"
                    }
                    ready[key(whole, task.bindings)] = Task(whole, needed)
        if not ready:
            return
        for stage in (task for task in ready.values() if task.node.op == "stage"):
            self.fill(stage)
        for fused in (task for task in ready.values() if task.node.op == "fused_effects"):
            self.carry_out(fused)
        self.reduce_ready([task for task in ready.values() if task.node.is_reducer])
        started = [self.start(task) for found, task in ready.items() if found not in self.build.known]
        self.sweep(started)
        self.conclude(started)

    def carry_out(self, fused: Task) -> None:
        self.sweep([Task(effect, fused.bindings) for effect in fused.node.args])
        self.scalars.define(fused.node, fused.bindings, self.build.here("variable", dtype="int32"))

    def fill(self, stage: Task) -> None:
        """The values are on their way while the block waits for the last readers of its shared memory."""
        self.reduce_ready([stage] if stage.node.args[0].op == "stage" else [])
        stores = list(self.expand([Task(store, stage.bindings) for store in stage.node.args if store.op in EFFECTS]))
        self.reduce_ready(stores)
        self.scalars.is_filling = True
        for store in (store for store in stores if store.axis is None):
            self.scalars.value(store.node.value, store.bindings)
        self.scalars.is_filling = False
        if len(self.build.scopes) > 1:
            self.build.here("barrier")
        self.sweep(stores)
        self.scalars.define(stage.node, stage.bindings, self.build.here("barrier"))

    def start(self, task: Task) -> Task:
        node, axes = task.node, task.node.axes
        lanes = max((axis.extent for axis in (*node.free, *axes) if axis.kind == "lanes"), default=1)
        carried = node.op == "ranks" or any(axis.kind == "loop" for axis in axes)
        position_dtype = self.scalars.integer_dtype(node.position, lanes)
        accumulator = start_accumulator(self.build, node, position_dtype, lanes, carried)
        if node.is_arg_reducer and node.mask is TRUE:
            first = at_origin(node.position, axes)
            accumulator.set([accumulator.values[0], self.scalars.value(first, task.bindings, position_dtype)])
        return task._replace(accumulator=accumulator)

    def finish(self, task: Task) -> None:
        node, bindings, accumulator, _ = task
        if node.op in EFFECTS:
            return self.scalars.write(node, bindings)
        assert accumulator is not None
        value, position, condition = node.term, node.position, node.mask
        mask = self.scalars.mask(condition, bindings)
        if node.op == "sum":
            return fold_terms(accumulator, "sum", [self.addend(part, bindings) for part in addends_of(value)], mask)
        term = self.scalars.value(value, bindings, value.dtype)
        if node.op in COMBINERS:
            return fold_terms(accumulator, node.op, [term], mask)
        second = self.scalars.value(position, bindings, accumulator.values[1].dtype)
        if node.op == "cprod":
            return fold_complex_factor(accumulator, term, second, mask)
        if node.op == "ranks":
            return insert_candidate(accumulator, node.detail.combine, term, second, mask)
        return fold_candidate(accumulator, node.op, term, second, mask)

    def addend(self, term: Node, bindings: Bindings) -> Term:
        if term.dtype != "int64" and term.op == "mul":
            return self.scalars.value(term.left, bindings), self.scalars.value(term.right, bindings)
        return self.scalars.value(term, bindings, term.dtype)

    def conclude(self, tasks: Sequence[Task]) -> None:
        shared: list[tuple[Task, Share]] = []
        for task in tasks:
            node, bindings, accumulator, _ = task
            assert accumulator is not None
            results, axes = accumulator.get(), node.axes
            if node.op not in COMBINERS:
                for part, result in enumerate(results):
                    self.scalars.define(sibling(node, part), bindings, result)
                continue
            op, result = COMBINERS[node.op], results[0]
            if lanes := math.prod(axis.extent for axis in axes if axis.kind == "lanes") - 1:
                result = self.build.across_lanes(op, self.build.widen(result, lanes + 1))
            group = max((axis.spacing * axis.extent for axis in axes if axis.kind == "threads"), default=1)
            shared.append((task, Share(op, result, group)))
        results = across_threads(self.build, [share for _, share in shared], self.nest.threads)
        for (task, _), result in zip(shared, results, strict=True):
            self.scalars.define(task.node, task.bindings, result)
