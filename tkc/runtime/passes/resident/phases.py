"""Deals a block's statements out to its threads, and orders them in phases with the barriers that they need.

A phase is statements that do not depend on each other. A barrier comes before it if it reads or writes what another
thread may have written since the last one, or writes what another may have read. Each load of a written array carries
a version, which changes with every write, so that no value is used again after it is out of date.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from ...graph.affine import affine
from ...graph.arithmetic import compute, conjoin
from ...graph.nodes import TRUE, Axis, Buffer, Node, constant, graph_nodes, is_access, new_node, nominal_volume, volume
from ...graph.rewrite import substituted, transform, with_detail
from ...schedule.schedule import Tiling, ceil_div
from ...schedule.tiling import Split, split_inner_axes, under, with_short_chains
from ...sizes.symbolic import nominal
from .body import Item, Loop, Statement, read_in, written_in
from .costs import ResidentCosts
from .layout import Layout

MOST_SPREAD_COPIES = 32  # of a spread statement's code in one thread; beyond that it is a loop
WIDEST_ACCESS = 4  # elements


class Threads:
    """A block's threads, or a CPU's lanes."""

    def __init__(self, layout: Layout, local: Mapping[Axis, Axis], crossed: Collection[Axis], lanes: int) -> None:
        """Without `lanes` they are threads. Along a `crossed` axis they take turns, or they would share banks."""
        self.count, self.lanes = 1 if lanes else layout.threads, lanes
        self.axes: dict[tuple[int, int], Axis] = {}
        self.splits: dict[Axis, Split] = {}
        self.along: dict[Axis, Axis] = {}  # for each local axis that has threads
        spacing = 1
        for axis, cut in layout.cuts.items():
            each, own = 1 if axis in layout.rolled else cut.each, local.get(axis, axis)
            width = 1 if axis in crossed else math.gcd(each, WIDEST_ACCESS)
            tiling = (
                Tiling(each, 1, cut.threads, cut.threads > 1) if lanes else Tiling(each // width, cut.threads, width)
            )
            thread, spacing = self.axis(tiling.threads, spacing), spacing * tiling.threads
            self.along |= {own: thread} if thread else {}
            if axis in local and tiling.span > 1:
                self.splits[own] = Split(own, tiling, thread, may_overlap=False, exact=True)

    def axis(self, count: int, spacing: int) -> Axis | None:
        new = Axis("thread", count, "threads", spacing=spacing)
        return self.axes.setdefault((count, spacing), new) if count > 1 else None

    def tiled(self, statement: Statement) -> list[Node]:
        """Threads that lack an axis of a statement all compute it, for their registers, but only one writes memory."""
        if statement.is_spread:
            return self.spread(statement)
        leads = conjoin(*(compute("eq", one, 0) for axis, one in self.along.items() if axis not in statement.axes))
        return tiled(statement.axes, statement.effects, self.splits, leads)

    def spread(self, statement: Statement) -> list[Node]:
        """Neighbouring threads take neighbouring elements of the largest array outside the block."""
        accesses = [node for node in graph_nodes(statement.effects) if is_access(node)]
        largest = max(
            accesses, key=lambda node: (not node.buffer.shared, nominal_volume(node.free & set(statement.axes)))
        )
        strides, is_linear = affine(largest.offset).rough_strides, affine(largest.offset).strides.get
        order = sorted(statement.axes, key=lambda axis: abs(nominal(strides.get(axis)) or math.inf))
        own = {axis: axis.twin() for axis in order}
        splits, busy = {}, 1
        each = nominal_volume(order) / self.count
        for axis in order:
            if self.lanes:
                lanes = min(self.lanes, 1 << (axis.extent - 1).bit_length()) if axis is order[0] else 1
                tiling = Tiling(width=lanes, vector=True)
            else:
                width = math.gcd(axis.extent, WIDEST_ACCESS) if is_linear(axis) == 1 and each >= WIDEST_ACCESS else 1
                threads = min(self.count // busy, 1 << (axis.extent // width - 1).bit_length())
                unroll = ceil_div(axis.extent, width * threads) if each <= MOST_SPREAD_COPIES else 1
                tiling = Tiling(unroll, threads, width)
            if tiling.span > 1:
                splits[own[axis]] = Split(own[axis], tiling, self.axis(tiling.threads, busy), False, True)
            busy *= tiling.threads
        spare = self.axis(self.count // busy, busy)
        effects = substituted(statement.effects, own)
        return tiled(list(own.values())[::-1], effects, splits, compute("eq", spare, 0) if spare else TRUE)


def tiled(axes: Sequence[Axis], effects: Sequence[Node], splits: Mapping[Axis, Split], leads: Node) -> list[Node]:
    counts = [constant(axis.extent) for axis in axes]
    roots: Sequence[Node] = [under(axes, counts, e, TRUE if e.buffer.in_registers else leads) for e in effects]
    for split in splits.values():
        roots = split.applied_to(roots)
    fixed = {split.tiles.count: constant(split.tiles.extent) for split in splits.values() if split.tiles}
    return list(transform(split_inner_axes(roots, splits), given=fixed))


@dataclass
class Phase:
    statements: list[Statement]
    read: set[Buffer]
    written: set[Buffer]
    waits: bool = False


@dataclass
class PhasedLoop:
    loop: Loop
    body: list[Phase | PhasedLoop]
    read: set[Buffer]
    written: set[Buffer]
    waits: bool = False  # once, before its first step


def in_phases(items: Sequence[Item], unordered: Collection[Buffer]) -> list[Phase | PhasedLoop]:
    """Each statement goes into the earliest phase that it can. Updates of the arrays `unordered` may share one."""
    result: list[Phase | PhasedLoop] = []
    for _, run in groupby(items, type):
        phases: list[Phase] = []
        for item in run:
            if isinstance(item, Loop):
                result.append(PhasedLoop(item, in_phases(item.body, unordered), read_in([item]), written_in([item])))
                continue
            read, written = item.read, item.written.difference(unordered)
            needs = [n for n, one in enumerate(phases, 1) if one.written & (read | written) or one.read & written]
            if (place := max(needs, default=0)) == len(phases):
                phases.append(Phase([], set(), set()))
            phases[place].statements.append(item)
            phases[place].read |= read
            phases[place].written |= written
        result += phases
    return result


Pending = tuple[set[Buffer], set[Buffer]]  # what has been read and written since the last barrier


def place_barriers(items: Sequence[Phase | PhasedLoop], shared: set[Buffer], pending: Pending) -> Pending:
    read, written = pending
    for item in items:
        item.waits |= bool(written & (item.read | item.written) or read & item.written)
        read, written = (set(), set()) if item.waits else (read, written)
        if isinstance(item, Phase):
            read, written = read | item.read & shared, written | item.written & shared
            continue
        for _ in range(2):  # a step may follow another, and there may be none
            after = place_barriers(item.body, shared, (read, written))
            read, written = read | after[0], written | after[1]
    return read, written


class Assembler:
    """Gives the nodes of a resident routine. `unroll` then says which of its loops interleave their steps."""

    def __init__(self, threads: Threads, costs: ResidentCosts, written: Collection[Buffer]) -> None:
        self.threads, self.costs, self.versions = threads, costs, Counter(written)
        self.unroll: dict[Axis, int] = {}

    def nodes(self, items: Sequence[Phase | PhasedLoop], step: Axis | None = None) -> tuple[Node, ...]:
        nodes = []
        for item in items:
            if isinstance(item, Phase):
                nodes.append(self.phase(item, step))
            else:
                nodes += [new_node("phase", (), "void", True)] * item.waits + [self.loop(item)]
        return tuple(nodes)

    def phase(self, phase: Phase, step: Axis | None) -> Node:
        def versioned(node: Node) -> Node:
            is_written = node.op == "load" and node.buffer in self.versions
            return with_detail(node, version=self.versions[node.buffer]) if is_written else node

        effects = with_short_chains([effect for one in phase.statements for effect in self.threads.tiled(one)])
        effects = transform(self.costs.finished(effects, step), versioned)
        self.versions.update(phase.written)
        return new_node("phase", effects, "void", phase.waits)

    def loop(self, phased: PhasedLoop) -> Node:
        loop, written = phased.loop, phased.written
        self.versions.update(written)
        body = self.nodes(phased.body, loop.step)
        self.versions.update(written)
        nodes = [node for node in graph_nodes(body) if node.dtype != "int64"]
        is_straight = all(axis.kind != "loop" for node in nodes for axis in node.axes)
        if is_straight and not any(node.op == "steps" or (node.op == "phase" and node.detail) for node in nodes):
            size = sum(volume(axis for axis in node.free if axis.kind == "unrolled") for node in nodes)
            if (count := min(self.costs.unrolled_steps(size), int(loop.usual_length))) > 1:
                self.unroll[loop.step] = count
        return new_node("steps", (loop.length, *body), "void", loop.step)
