"""Recognises a linear scan, and takes as many of its steps at once as there are lanes.

    h[t] = a[t] * h[t - 1] + b[t]  ->  compose the (a, b) of the lanes before each; apply that to the state before all

Precondition: one unmasked scan, whose state has one or two parts and is linear in the state before, and which reads no
further back. Each device's `parallel_scan.py` says where that pays.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from ..graph.arithmetic import compute, conjoin
from ..graph.build import previous_value, rebind, set_flag_node
from ..graph.guards import with_tail_guard
from ..graph.nodes import FALSE, TRUE, Axis, Buffer, Nest, Node, constant, graph_nodes, new_node, size_node
from ..graph.rewrite import substituted, transform
from ..graph.semiring import NotLinear, Row, Semiring, entrywise
from ..graph.wide_sums import WideSum, as_wide, narrowed, wide_add, wide_scaled
from ..schedule.steps import ScratchArray, StepList
from ..sizes.symbolic import common_divisor


class LinearScan(NamedTuple):
    nest: Nest
    axis: Axis
    ring: Semiring
    state: list[Node]  # what the step before left
    transition: list[Row]
    is_wide: bool = False  # the state that each iteration leaves for the next

    @property
    def only_adds(self) -> bool:
        return [row[:-1] for row in self.transition] == [row[:-1] for row in self.ring.identity(len(self.transition))]


def as_linear_scan(nest: Nest) -> LinearScan | None:
    nodes, axes = set(graph_nodes(nest.effects)), nest.effects[0].axes
    carried = [effect for effect in nest.effects if previous_value(effect) in nodes]
    is_masked = any(effect.mask not in (TRUE, FALSE) for effect in nest.effects)  # under FALSE it is a register
    if len(axes) > 1 or len(carried) not in (1, 2) or is_masked:
        return None
    values, state = [effect.value for effect in carried], list(map(previous_value, carried))
    reads_further_back = any(node.op == "load" and node.volatile for node in nodes)
    if reads_further_back or values[0].dtype not in ("float32", "float64", "int64"):
        return None
    later = substituted(values + state, {axes[0]: compute("add", Axis("later", axes[0].extent - 1), 1)})
    for ring in (Semiring(op, values[0].dtype) for op in ("sum", "max", "min")):
        try:
            scan = LinearScan(nest, axes[0], ring, state, ring.transition_of(values, state))
            # The first step has nothing before it, so its coefficients do not count.
            usual = ring.transition_of(later[: len(state)], later[len(state) :])
        except NotLinear:
            continue
        if scan._replace(transition=usual).only_adds:
            return scan._replace(
                transition=[(*row[:-1], own[-1]) for row, own in zip(usual, scan.transition, strict=True)]
            )
        return scan if ring.dtype != "int64" or ring.op == "sum" else None
    return None


class Sweep(ABC):
    """One pass of `lanes` threads or SIMD lanes along each segment, whose length is a multiple of that."""

    most_stretches: int  # of that width, in one iteration

    def __init__(self, scan: LinearScan, segment: Axis, length: int, lanes: int) -> None:
        self.scan, self.segment, self.lane = scan, segment, Axis("lane", lanes)
        stretches = common_divisor(self.most_stretches, length // lanes) if lanes > 1 else 1
        self.iteration = Axis(scan.axis.name, length // (lanes * stretches), "scan")
        first = compute("mul", segment, size_node(("length", segment), length))
        first = compute("add", first, compute("add", compute("mul", self.iteration, lanes * stretches), self.lane))
        self.positions = [compute("add", first, number * lanes) for number in range(stretches)]

    def at(self, position: Node, roots: Sequence[Node]) -> tuple[Node, ...]:
        axis = self.scan.axis
        return substituted(with_tail_guard(roots, axis, compute("lt", position, axis.count)), {axis: position})

    def transition_at(self, position: Node) -> list[Row]:
        return [self.at(position, row) for row in self.scan.transition]

    def across_lanes(self, transition: list[Row]) -> tuple[list[Row], list[Row]]:
        """The steps of the lanes before each one composed, and those of all the lanes."""
        ring = self.scan.ring
        total, before = transition, ring.identity(len(self.scan.state))
        for distance in (1 << shift for shift in range(self.lane.extent.bit_length() - 1)):
            is_upper = compute("eq", compute("remainder", compute("quotient", self.lane, distance), 2), 1)
            choose = partial(compute, "select", is_upper)
            other = entrywise(partial(exchanged, lane=self.lane, distance=distance), total)
            before = entrywise(choose, ring.composed(other, before), before)
            if self.scan.only_adds:
                total = ring.composed(total, other)
            else:
                total = ring.composed(entrywise(choose, other, total), entrywise(choose, total, other))
        return before, total

    def carried(self, array: ScratchArray, first: Node) -> Node:
        """What the turn before stored in the array."""
        return compute("select", compute("gt", self.iteration, 0), previous_value(array.store(first)), first)

    def register(self, like: Node) -> ScratchArray:
        return ScratchArray(f"{self.scan.nest.name}_state", like, [*self.scan.nest.outer, self.segment])

    def carried_wide(
        self, start: Sequence[Node], iteration: Sequence[Row]
    ) -> tuple[list[Node], list[Node], list[Node]]:
        """The state before and after a turn, whose steps compose to `turn`; and the effects that keep it wide."""
        ring = self.scan.ring
        firsts = [as_wide(value, ring.dtype) for value in start]
        registers = [[self.register(part) for part in first] for first in firsts]
        before = [tuple(map(self.carried, *pair)) for pair in zip(registers, firsts, strict=True)]

        def applied(row: Row) -> WideSum:
            pairs = [pair for pair in zip(before, row[:-1], strict=True) if pair[1] is not ring.zero]
            return reduce(wide_add, [*(wide_scaled("mul", *pair) for pair in pairs), as_wide(row[-1], ring.dtype)])

        after = list(map(applied, iteration))
        kept = [held(*pair) for both in zip(registers, after, strict=True) for pair in zip(*both, strict=True)]
        return list(map(narrowed, before)), list(map(narrowed, after)), kept

    def summarise(self, steps: StepList) -> list[Row]:
        scan = self.scan
        identity, name = scan.ring.identity(len(scan.state)), f"{scan.nest.name}_summary"
        varying = [
            (m, n)
            for m, row in enumerate(identity)
            for n in range(len(row))
            if row[n + 1 :] == () or not scan.only_adds
        ]
        arrays = {place: ScratchArray(name, scan.state[0], [*scan.nest.outer, self.segment]) for place in varying}
        total = [
            tuple(self.carried(arrays[m, n], entry) if (m, n) in arrays else entry for n, entry in enumerate(row))
            for m, row in enumerate(identity)
        ]
        own = [self.transition_at(position) for position in self.positions]
        own = [reduce(scan.ring.composed, own)] if scan.only_adds else own  # additions go in any order
        stretches, kept = [self.across_lanes(transition)[1] for transition in own], list[Node]()
        total = reduce(scan.ring.composed, stretches, total)
        if scan.is_wide:
            _, ends, kept = self.carried_wide([scan.ring.zero] * len(total), reduce(scan.ring.composed, stretches))
            total = [(*row[:-1], end) for row, end in zip(total, ends, strict=True)]
        is_last = conjoin(
            compute("eq", self.lane, 0), compute("eq", self.iteration, compute("sub", self.iteration.count, 1))
        )
        stores = [rebind(array.store(total[m][n]), (), mask=is_last) for (m, n), array in arrays.items()]
        self.launch(steps, name, kept + stores)
        return [
            tuple(arrays[m, n].load() if (m, n) in arrays else entry for n, entry in enumerate(row))
            for m, row in enumerate(identity)
        ]

    def write(self, steps: StepList, start: Sequence[Node], flag: Buffer | None) -> None:
        scan, ring = self.scan, self.scan.ring
        stretches = [self.across_lanes(self.transition_at(position)) for position in self.positions]
        registers, effects, suspects = list(map(self.register, scan.state)), [], []
        if scan.is_wide:
            state, _, kept = self.carried_wide(start, reduce(ring.composed, (total for _, total in stretches)))
        else:
            state = list(map(self.carried, registers, start))
        for position, (before, total) in zip(self.positions, stretches, strict=True):
            inside = compute("lt", position, scan.axis.count)
            placed = self.at(position, [*scan.state, *(rebind(effect, ()) for effect in scan.nest.effects)])
            stores = transform(placed[len(state) :], given=dict(zip(placed, ring.applied(before, state), strict=False)))
            effects += [rebind(store, (), mask=inside) for store in stores if store.mask is TRUE]
            values = [store.value for store in stores if store.value.dtype == ring.dtype and flag]
            suspects += [conjoin(inside, is_doubtful(ring, value)) for value in values]
            state = ring.applied(total, state)
        if not scan.is_wide:
            kept = list(map(held, registers, state))
        if flag:
            effects.append(set_flag_node(flag, reduce(partial(compute, "or"), suspects)))
        self.launch(steps, scan.nest.name, kept + effects)

    @abstractmethod
    def launch(self, steps: StepList, name: str, effects: Sequence[Node]) -> None:
        """Plans the effects of one iteration, with the device's lanes along `lane`."""

    def nest(self, name: str, effects: Sequence[Node]) -> Nest:
        outer = (self.segment, *self.scan.nest.outer, self.lane)
        return Nest(name, outer, tuple(rebind(effect, [self.iteration]) for effect in effects))


def held(register: ScratchArray, value: Node) -> Node:
    """A store to a register, which only the next iteration reads. It never reaches memory."""
    return rebind(register.store(value), (), mask=FALSE)


def exchanged(value: Node, lane: Axis, distance: int) -> Node:
    return new_node("exchange", (value, lane), value.dtype, distance) if lane in value.free else value


def is_doubtful(ring: Semiring, value: Node) -> Node:
    """Whether the value is not finite, other than as the start of a minimum or maximum."""
    size = compute("abs", value) if ring.op == "sum" else value if ring.op == "max" else compute("neg", value)
    return compute("not", compute("lt", size, constant(float("inf"), ring.dtype)))
