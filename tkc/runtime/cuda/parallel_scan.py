"""Runs a linear scan in parallel along its own axis on a GPU: across the threads of a warp, and in segments.

    h[t] = a[t] * h[t - 1] + b[t]  ->  compose the (a, b) of each segment; scan those; scan each segment from its start

Precondition: one unmasked scan, whose state has one or two parts and is linear in the state before, and which reads no
further back. Composed transitions may overflow where single ones do not. So a result that is not finite raises a flag,
and the scan then runs again in order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from ..graph.affine import affine
from ..graph.arithmetic import compute, conjoin
from ..graph.build import previous_value, rebind, set_flag_node
from ..graph.guards import with_tail_guard
from ..graph.nodes import FALSE, TRUE, Axis, Buffer, Nest, Node, constant, graph_nodes, new_node, size_node, volume
from ..graph.rewrite import substituted, transform
from ..graph.semiring import NotLinear, Row, Semiring, entrywise
from ..graph.wide_sums import WideSum, as_wide, narrowed, wide_add, wide_scaled
from ..loops.instructions import WARP
from ..schedule.apply import plan_scheduled
from ..schedule.schedule import Schedule, Tiling, ceil_div
from ..schedule.steps import ScratchArray, StepList

MOST_SEGMENTS = 4096  # whose ends one warp scans
SCAN_THREADS = 128  # in a block
STRETCHES = 8  # of a warp's width in one iteration, whose reads are in flight together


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
    if len(axes) > 1 or len(carried) not in (1, 2) or any(effect.mask is not TRUE for effect in nest.effects):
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


def plan_linear_scan(steps: StepList, nest: Nest, in_order: Nest) -> bool:
    """Plans the scan in parallel, unless it is not linear or a thread for each sequence does as well.

    `in_order` is what such a thread would run: the nest itself, or a version that keeps a running sum wide.
    """
    axis = nest.effects[0].axes[-1]
    is_contiguous = affine(nest.effects[0].offset).strides.get(axis) in (1, -1, 2, -2)
    lanes = WARP if is_contiguous and axis.extent >= steps.tuning.shortest_warp_scan else 1
    scan = as_linear_scan(nest) if lanes > 1 or segment_length(steps, nest, axis, lanes) < axis.extent else None
    if not scan:
        return False
    scan = scan._replace(is_wide=in_order is not nest and scan.ring.op == "sum")
    if scan.only_adds or scan.ring.dtype == "int64":
        plan_segments(steps, scan, lanes, None)
        return True
    flag = steps.new_flag(f"{nest.name}_needs_fallback")
    plan_segments(steps, scan, lanes, flag)
    with steps.only_if(flag):
        steps.add(in_order._replace(name=f"{nest.name}_fallback"))
    return True


def segment_length(steps: StepList, nest: Nest, axis: Axis, lanes: int) -> int:
    """Segments are read twice, which pays only where whole sequences would leave most of the GPU idle."""
    wanted = min(
        MOST_SEGMENTS,
        steps.tuning.busy_scan_threads // (lanes * volume(nest.outer)),
        axis.extent * (16 if lanes == 1 else 1) // steps.tuning.shortest_segment,
    )
    return whole_stretches(ceil_div(axis.extent, wanted if wanted >= steps.tuning.fewest_segments else 1), lanes)


def whole_stretches(length: int, lanes: int) -> int:
    return length + -length % (lanes * (STRETCHES if length >= 32 * lanes else 4 if length >= 8 * lanes else 1))


def plan_segments(steps: StepList, scan: LinearScan, lanes: int, flag: Buffer | None) -> None:
    """Sums up each segment as one step, scans those, and then scans each segment from the state before it."""
    nest, ring, size = scan.nest, scan.ring, len(scan.state)
    length = segment_length(steps, nest, scan.axis, lanes)
    segment = Axis(f"{scan.axis.name} segment", ceil_div(scan.axis.extent, length))
    start = [ring.zero] * size
    if segment.extent > 1:
        summary = Sweep(scan, segment, length, lanes).summarise(steps)
        iteration = Axis(segment.name, segment.extent, "scan")
        ends = [ScratchArray(f"{nest.name}_ends", node, [*nest.outer, segment]) for node in scan.state]
        state = [
            previous_value(end.store(node, [*nest.outer, iteration]))
            for end, node in zip(ends, scan.state, strict=True)
        ]
        transition = entrywise(lambda entry: substituted([entry], {segment: iteration})[0], summary)
        values = ring.applied(transition, state)
        stores = [
            rebind(end.store(v, [*nest.outer, iteration]), [iteration]) for end, v in zip(ends, values, strict=True)
        ]
        outline = LinearScan(
            Nest(f"{nest.name}_ends", nest.outer, tuple(stores)), iteration, ring, state, transition, scan.is_wide
        )
        Sweep(outline, Axis("whole", 1), whole_stretches(iteration.extent, WARP), WARP).write(steps, start, None)
        before = [*nest.outer, compute("max", compute("sub", segment, 1), 0)]
        start = [compute("select", compute("gt", segment, 0), end.load(before), ring.zero) for end in ends]
    Sweep(scan, segment, length, lanes).write(steps, start, flag)


class Sweep:
    """One pass of `lanes` threads along each segment, whose length is a multiple of that."""

    def __init__(self, scan: LinearScan, segment: Axis, length: int, lanes: int) -> None:
        self.scan, self.segment, self.lane = scan, segment, Axis("lane", lanes)
        stretches = math.gcd(STRETCHES, length // lanes) if lanes > 1 else 1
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
        """The steps of the threads before each one composed, and those of the whole warp."""
        ring = self.scan.ring
        total, before = transition, ring.identity(len(self.scan.state))
        for distance in (1 << shift for shift in range(self.lane.extent.bit_length() - 1)):
            is_upper = compute("ge", compute("remainder", self.lane, 2 * distance), distance)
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
            effects += [rebind(store, (), mask=inside) for store in stores]
            values = [store.value for store in stores if store.value.dtype == ring.dtype and flag]
            suspects += [conjoin(inside, is_doubtful(ring, value)) for value in values]
            state = ring.applied(total, state)
        if not scan.is_wide:
            kept = list(map(held, registers, state))
        if flag:
            effects.append(set_flag_node(flag, reduce(partial(compute, "or"), suspects)))
        self.launch(steps, scan.nest.name, kept + effects)

    def launch(self, steps: StepList, name: str, effects: Sequence[Node]) -> None:
        """Neighbouring threads are the lanes of one sequence, or else neighbouring sequences."""
        outer = (self.segment, *self.scan.nest.outer, self.lane)
        near = self.lane if self.lane.extent > 1 else outer[-2]
        far = max((axis for axis in outer if axis is not near), key=lambda axis: axis.extent)
        width = min(1 << (near.extent - 1).bit_length(), SCAN_THREADS)
        tilings = {near: Tiling(threads=width), far: Tiling(threads=SCAN_THREADS // width)}
        spacings = {axis: spacing for axis, spacing in ((near, 1), (far, width)) if tilings[axis].threads > 1}
        schedule = Schedule(tilings, outer, spacings, SCAN_THREADS, reason="the steps of a linear scan compose")
        schedule.cycles = float(near is not self.lane)  # only a tuned nest's loop is unrolled
        nest = Nest(name, outer, tuple(rebind(effect, [self.iteration]) for effect in effects))
        plan_scheduled(steps, steps.stats(nest), schedule)


def held(register: ScratchArray, value: Node) -> Node:
    """A store to a register, which only the next iteration reads. It never reaches memory."""
    return rebind(register.store(value), (), mask=FALSE)


def exchanged(value: Node, lane: Axis, distance: int) -> Node:
    return new_node("exchange", (value, lane), value.dtype, distance) if lane in value.free else value


def is_doubtful(ring: Semiring, value: Node) -> Node:
    """Whether the value is not finite, other than as the start of a minimum or maximum."""
    size = compute("abs", value) if ring.op == "sum" else value if ring.op == "max" else compute("neg", value)
    return compute("not", compute("lt", size, constant(float("inf"), ring.dtype)))
