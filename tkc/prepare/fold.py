"""Turns a scan whose history is large into a loop that keeps only the steps that are still needed.

    h[t, i] = f(h[pad(t - 1), :]) scan t            for t:
    y[t] = sum[i](h[t, i])                              now[i] = f(last);  y[t] = sum[i](now[i]);  last = now
    z[i] = h[T - 1, i]                              z[i] = last[i]

A cell, which is a scan with several sums of its own past, becomes a loop even where its history has to stay: a loop
stores each sum, and the derivatives then share them.

Precondition: a folded scan is no result. Every statement that reads it does so in its last few steps; or is a
definition, a scan or a sum that goes along the same axis, a few steps behind at most, and needs nothing else that the
loop gives. A checked read keeps its test.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.canonical import canonical
from tkc.ir.footprints import entries, total_entries
from tkc.ir.nodes import (
    Apply,
    Array,
    Carry,
    Const,
    Counter,
    Define,
    Expr,
    For,
    Index,
    Kernel,
    Loop,
    Read,
    Reduce,
    Scan,
    Statement,
    Step,
    Update,
    arrays_of,
    outputs_of,
)
from tkc.ir.scopes import Names, is_certain, is_entered, is_rectangular, length, unclamped
from tkc.ir.storage import is_storable
from tkc.ir.walk import (
    all_expressions,
    arrays_in,
    expressions,
    holds_reducer,
    inputs_of,
    loops_of,
    map_expressions,
    nodes,
    reachable,
    replaced,
    rewrite,
    substitute,
    without_dead_statements,
)

_LONGEST_WINDOW = 8  # steps


@dataclass(frozen=True)
class Folding:
    """A kernel with loops for scans, and the counts of entries by which a call chooses between it and the original."""

    test: ClassVar[str] = "folds"
    variant: ClassVar[str] = "folded"
    summary: ClassVar[str] = "Folds the scans into loops that keep no history, if that is large."

    kernel: Kernel
    history: Expr  # of the scans
    step: Expr  # of one step of the largest
    given: Expr  # of the arguments and the results
    terms: Expr  # of the cells' sums, in one step
    is_coupled: bool  # the entries of a step read each other's past
    is_pointwise: bool  # they do not, and nothing in a step has more terms than the step has entries


def fold_scans(kernel: Kernel) -> Folding | None:
    steps, names, scans = list(kernel.statements), Names(kernel), []
    for scan in kernel.statements:
        if isinstance(scan, Scan) and scan in steps:
            place = steps.index(scan)
            if loop := _as_loop(scan, steps[place + 1 :], kernel, names):
                steps[place:] = loop
                scans.append(scan)
    if not scans:
        return None
    rows = (entries(_without(scan.array.shape, _axis_of(scan))) for scan in scans)
    return Folding(
        without_dead_statements(replace(kernel, statements=tuple(steps))),
        total_entries(scan.array for scan in scans),
        reduce(lambda a, b: build.apply("max", a, b), rows),
        total_entries((*kernel.arguments, *kernel.results)),
        simplify_int(reduce(build.add, map(_cell_terms, scans))),
        any(map(_is_coupled, scans)),
        all(_is_pointwise(scan, kernel) for scan in scans),
    )


def _as_loop(scan: Scan, later: Sequence[Step], kernel: Kernel, names: Names) -> list[Step] | None:
    """The steps that replace it and the later ones. A reducer of a cell's states is better done for all at once."""
    is_large, is_cell = _is_large(scan.array, kernel), _cell_terms(scan) is not build.ZERO
    readers = (step for step in later if scan.array in inputs_of(step))
    is_dropped = scan.array not in kernel.results and not any(map(holds_reducer, all_expressions(readers)))
    for folds in [True] * (is_large or (is_cell and is_dropped)) + [False] * (is_cell and not is_large):
        with suppress(_NeedsHistory):
            return _Loop(scan, folds, kernel, names).with_readers(later)
    return None


def _cell_terms(scan: Scan) -> Expr:
    outermost = reachable([scan.value], lambda node: () if isinstance(node, Reduce) else node.children)
    sums = [one for one in outermost if isinstance(one, Reduce) and one.op == "sum" and scan.array in arrays_in(one)]
    if len(set(map(canonical, sums))) < 2 or len(scan.order) > 1:
        return build.ZERO
    terms = (entries([length(loop) for loop in one.loops if is_rectangular(loop)]) for one in sums)
    return build.mul(entries(_without(scan.array.shape, _axis_of(scan))), reduce(build.add, terms))


class _NeedsHistory(Exception):
    """A statement reads the scan in a way that needs all its steps at once."""


def _is_large(array: Array, kernel: Kernel) -> bool:
    return array not in kernel.results and not is_storable(array.shape, kernel)


def _axis_of(scan: Scan) -> int:
    return scan.indices.index(scan.order[0][0])


def _without(items: Sequence[Expr], axis: int) -> tuple[Expr, ...]:
    return (*items[:axis], *items[axis + 1 :])


def _is_coupled(scan: Scan) -> bool:
    reads = [node for node in nodes(scan.value) if isinstance(node, Read) and node.array == scan.array]
    others = [axis for axis, index in enumerate(scan.indices) if index not in dict(scan.order)]
    return any(read.subscripts[axis] is not scan.indices[axis] for read in reads for axis in others)


def _is_pointwise(scan: Scan, kernel: Kernel) -> bool:
    users = [step for step in kernel.statements if step is scan or scan.array in inputs_of(step)]
    reducers = (node for node in nodes(*all_expressions(users)) if isinstance(node, Reduce))
    ranks = [*(len(one.free) + len(one.loops) for one in reducers), *(len(one.shape) for one in arrays_of(users))]
    return len(scan.order) == 1 and not _is_coupled(scan) and max(ranks) <= len(scan.indices)


def _literal(value: Expr) -> int | None:
    number = simplify_int(value)
    return int(number.value.real) if isinstance(number, Const) else None


class _Window:
    """A scan's current step, and those before it as the loop carries them."""

    def __init__(self, scan: Scan, names: Names) -> None:
        self.array, self.axis, self.names = scan.array, _axis_of(scan), names
        self.now = names.array(f"{scan.array.name}_now", scan.array.type, _without(scan.array.shape, self.axis))
        self.carries: list[Carry] = []
        self.probe = names.array(f"{scan.array.name}_axis{self.axis}", scan.array.type, [scan.array.shape[self.axis]])

    def carry(self, lag: int) -> Carry:
        """The one that holds the step so many before the current one."""
        if not 0 < lag <= _LONGEST_WINDOW:
            raise _NeedsHistory
        while len(self.carries) < lag:
            stem = f"{self.array.name}_back{len(self.carries) + 1}"
            initial, entry, final = (self.names.like(self.now, stem + suffix) for suffix in ("_0", "_now", ""))
            self.carries.append(Carry(initial, entry, self.carries[-1].entry if self.carries else self.now, final))
        return self.carries[lag - 1]

    def reading(self, read: Read, row: Array) -> Expr:
        """The probe is a vector as long as the scan, there to be read out of range."""
        value, step = build.read(row, _without(read.subscripts, self.axis), read.checked), read.subscripts[self.axis]
        if not read.checked or row == self.now:
            return value
        return build.select(build.within(step, 0, self.probe.shape[0]), value, build.read(self.probe, [step], True))


class _Loop:
    def __init__(self, scan: Scan, folds: bool, kernel: Kernel, names: Names) -> None:
        self.kernel, self.names, self.first, self.folds_first = kernel, names, scan.array, folds
        (index, self.backwards), self.extent = scan.order[0], scan.array.shape[_axis_of(scan)]
        self.counter = Counter(names.value(index.name), build.ZERO, self.extent)
        self.windows: dict[Array, _Window] = {}
        self.late: set[Array] = set()  # known only after the loop
        self.before: list[Step] = []
        self.body: list[Step] = []
        self.carries: list[Carry] = []
        self.add_scan(scan)

    def with_readers(self, later: Sequence[Step]) -> list[Step]:
        after: list[Step] = []
        for step in later:
            inputs = inputs_of(step)
            if not any(map(self.is_folded, inputs)):
                is_late = any(array in self.late or array in self.windows for array in inputs)
                (after if is_late else self.before).append(step)
                self.late.update(outputs_of(step) if is_late else ())
            elif isinstance(step, For) or (isinstance(step, Update) and self.is_folded(step.previous)):
                raise _NeedsHistory
            elif remainder := self.add_reader(step):
                after.append(map_expressions(remainder, lambda root: rewrite(root, self.at_the_end)))
                self.late.add(step.array)
        for window in self.windows.values():
            self.before += [
                self.names.filled(window.probe),
                *(self.names.filled(one.initial) for one in window.carries),
            ]
            self.carries += window.carries
        loop = For(self.counter, build.ZERO, self.extent, self.backwards, tuple(self.carries), tuple(self.body))
        return [*self.before, loop, *after]

    def is_folded(self, array: Array) -> bool:
        return self.folds_first if array == self.first else array in self.windows and _is_large(array, self.kernel)

    def steps_read(self, *roots: Expr) -> list[Expr]:
        reads = (node for node in nodes(*roots) if isinstance(node, Read) and self.is_folded(node.array))
        return [read.subscripts[self.windows[read.array].axis] for read in reads]

    def add_reader(self, statement: Statement) -> Statement | None:
        """Gives what is left to do after the loop."""
        moving = frozenset().union(*(step.free for step in self.steps_read(*expressions(statement))))
        if not moving:
            return statement
        if isinstance(statement, Scan):
            self.add_scan(statement)
        elif not isinstance(statement, Define):
            raise _NeedsHistory
        elif len(moving) == 1 and moving <= set(statement.indices):
            self.add_definition(statement, *moving)
        else:
            exposed = reachable([statement.value], lambda node: node.args if isinstance(node, Apply) else ())
            sums = [
                node for node in exposed if isinstance(node, Reduce) and any(one.free for one in self.steps_read(node))
            ]
            return replace(
                statement, value=replaced(statement.value, {one: self.add_sum(one, statement) for one in sums})
            )
        return None

    def add_scan(self, scan: Scan) -> None:
        (index, backwards), *order = scan.order
        if backwards != self.backwards or scan.array.shape[_axis_of(scan)] is not self.extent:
            raise _NeedsHistory
        window = self.windows[scan.array] = _Window(scan, self.names)
        value, indices = self.in_step(scan.value, index, 0), tuple(one for one in scan.indices if one is not index)
        is_scan = window.now in arrays_in(value)
        self.body.append(
            Scan(window.now, indices, value, tuple(order)) if is_scan else Define(window.now, indices, value)
        )
        if not self.is_folded(scan.array):
            at = [self.counter if one is index else one for one in scan.indices]
            self.add_update(
                scan.array, "set", build.loops_over(window.now, indices), at, build.read(window.now, indices)
            )

    def add_definition(self, statement: Define, index: Index) -> None:
        own = next(loop for loop in loops_of(statement) if loop.index is index)
        shift, others = self.shift_for(own, statement.value), [loop for loop in loops_of(statement) if loop != own]
        at = [build.sub(self.counter, shift) if one is index else one for one in statement.indices]
        value = self.in_step(statement.value, index, shift)
        self.add_update(statement.array, "set", others, at, value, self.is_reached(own, shift))
        self.late.add(statement.array)

    def add_sum(self, total: Reduce, statement: Define) -> Expr:
        moving = frozenset().union(*(step.free for step in self.steps_read(total)))
        own = next((loop for loop in total.loops if moving == {loop.index}), None)
        if total.op != "sum" or total.ordered or not own or own.start.free | own.stop.free:
            raise _NeedsHistory
        free = [loop for loop in loops_of(statement) if loop.index in total.free]
        term = build.reduce("sum", [loop for loop in total.loops if loop != own], total.body, total.condition)
        shift, at = self.shift_for(own, term), [loop.index for loop in free]
        entered = (is_entered(loop) for loop in loops_of(statement) if loop not in free)
        array = self.names.array(f"{statement.array.name}_sum", total.type, [loop.stop for loop in free])
        condition = build.all_of([*entered, self.is_reached(own, shift)])
        self.add_update(array, "sum", free, at, self.in_step(term, own.index, shift), condition)
        self.late.add(array)
        return build.read(array, at)

    def add_update(
        self, array: Array, op: str, loops: Sequence[Loop], at: Sequence[Expr], value: Expr, when: Expr = build.TRUE
    ) -> None:
        initial, entry, exit_ = (self.names.like(array, f"{array.name}_{role}") for role in ("0", "now", "next"))
        self.before.append(self.names.blank(initial) if op == "set" else self.names.filled(initial))
        self.body.append(Update(exit_, entry, op, tuple(loops), tuple(at), value, when))
        self.carries.append(Carry(initial, entry, exit_, array))

    def shift_for(self, loop: Loop, value: Expr) -> int:
        """By how much the counter is ahead of a reader's index, each of whose values must get a step."""
        offsets = [_literal(build.sub(step, loop.index)) or 0 for step in self.steps_read(value)]
        for shift in (min(offsets) if self.backwards else max(offsets), 0):
            if not arrays_in(loop.start, loop.stop) and is_certain(
                build.within(build.add(loop.index, shift), 0, self.extent), (loop,)
            ):
                return shift
        raise _NeedsHistory

    def is_reached(self, loop: Loop, shift: int) -> Expr:
        tests = build.conjuncts(build.within(build.sub(self.counter, shift), loop.start, loop.stop))
        return build.all_of(test for test in tests if not is_certain(test, ()))

    def in_step(self, value: Expr, index: Index, shift: int) -> Expr:
        def from_window(node: Expr) -> Expr:
            if not isinstance(node, Read) or not (window := self.windows.get(node.array)):
                return node
            if (ahead := _literal(build.sub(node.subscripts[window.axis], self.counter))) is None:
                raise _NeedsHistory
            return window.reading(
                node, window.carry(ahead if self.backwards else -ahead).entry if ahead else window.now
            )

        if not self.late.isdisjoint(arrays_in(value)):
            raise _NeedsHistory
        return rewrite(substitute(value, {index: build.sub(self.counter, shift)}), from_window)

    def at_the_end(self, node: Expr) -> Expr:
        if not isinstance(node, Read) or not self.is_folded(node.array):
            return node
        window = self.windows[node.array]
        step = node.subscripts[window.axis]
        if (lag := _literal(build.add(step, 1) if self.backwards else build.sub(unclamped(self.extent), step))) is None:
            raise _NeedsHistory
        return window.reading(node, window.carry(lag).final)
