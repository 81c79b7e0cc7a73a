"""The adjoint of a loop: the adjoint of its step, in the other direction, on states that are taken back from a log.

    for t: h = f(h)         for t: (checkpoint h at the start of a chunk);  h = f(h)
                            for -chunk:
                                h = its checkpoint;  for t in the chunk: log[t] = h;  h = f(h)
                                for -t in the chunk: dh = dh * f'(log[t])

Where the history is kept whole, the first loop writes the log, and there is one chunk, which is not run again. Only the
arrays that the step's adjoint reads are logged, so a linear loop logs nothing. history.py has the logs, and
checkpoints.py the chunks. A `while` counts its steps, and its adjoint skips those that did not run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tkc.gradient.checkpoints import chunks_for, count_of
from tkc.gradient.history import History, Record, history_of, is_short_history, row_of, step_log
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.build import add, apply, mul, select, sub
from tkc.ir.counters import steps_before
from tkc.ir.footprints import raggedly_updated, whole_update
from tkc.ir.nodes import (
    Array,
    Carry,
    Const,
    Counter,
    Define,
    Expr,
    For,
    Kernel,
    Reduce,
    Step,
    Update,
    arrays_of,
    outputs_of,
)
from tkc.ir.scopes import Names, length
from tkc.ir.types import BOOL, INT
from tkc.ir.versions import Versions
from tkc.ir.walk import inputs_of, needed_for, nodes


class StepAdjoint(NamedTuple):
    """`steps` compute a step again and transpose it. They take each cotangent from its entry to its exit."""

    steps: Sequence[Step]
    cotangents: Sequence[Carry]  # without finals yet
    restored: Mapping[Array, Array]  # as in `LoopAdjoint`, for the inner loops


class LoopAdjoint(NamedTuple):
    recording: list[Step]  # takes the loop's place
    steps: list[Step]
    finals: list[Array]  # of the cotangents
    restored: dict[Array, Array]  # arrays that `steps` take back in place, each with the initial that it then equals


def reversed_loop(loop: For, adjoint: StepAdjoint, kernel: Kernel, names: Names) -> LoopAdjoint:
    exits = [carry.exit for carry in adjoint.cotangents]
    before, logging, reads = _with_reducers_logged(loop, needed_for(exits, adjoint.steps), kernel, names)
    adjoint = adjoint._replace(steps=needed_for(exits, [reads.get(step, step) for step in adjoint.steps]))
    again = replace(loop, body=tuple(reads.get(step, step) for step in loop.body))
    reversal = _Reversal(logging, again, adjoint, kernel, names)
    recording, versions = [*before, *reversal.recording()], reversal.backwards()
    restored = {versions[one.carry.final]: one.carry.initial for one in reversal.in_place}
    return LoopAdjoint(recording, versions.steps, [versions[carry.entry] for carry in adjoint.cotangents], restored)


def _with_reducers_logged(
    loop: For, adjoint: Sequence[Step], kernel: Kernel, names: Names
) -> tuple[list[Step], For, dict[Step, Step]]:
    """A long reducer whose history is short is kept for all steps, so that the adjoint need not compute it again.
    So is what a step takes from an array that it updates over a range from data.

    Gives the steps before the loop, the loop, and for each such definition the one that reads its log.
    """
    before, body, carries, reads = list[Step](), list[Step](), list(loop.carries), dict[Step, Step]()
    costly = raggedly_updated(loop)  # which could only be logged whole
    for step in loop.body:
        body.append(step)
        if not isinstance(step, Define) or loop.condition or step not in adjoint:
            continue
        reducers = (node for node in nodes(step.value) if isinstance(node, Reduce))
        is_long = any(not isinstance(length(one), Const) for node in reducers for one in node.loops)
        if not is_long and costly.isdisjoint(inputs_of(step)):
            continue
        readers = [one for one in adjoint if step.array in inputs_of(one)]
        heirs = [one.array.shape for one in readers if isinstance(one, Define) and one in loop.body]
        if len(readers) == 1 and heirs == [step.array.shape]:  # the log of a sum with its bias serves for both
            costly.add(step.array)
        elif is_short_history(loop, step.array.shape, kernel):
            log = step_log(step.array, loop, names)
            before.append(log.start)
            body.append(log.update)
            carries.append(log.carry)
            reads[step] = replace(step, value=build.read(log.carry.final, [row_of(loop), *step.indices]))
    return before, replace(loop, body=tuple(body), carries=tuple(carries)), reads


class _Reversal:
    """Going back, the final of a carry is the variable that holds its state."""

    def __init__(self, loop: For, again: For, adjoint: StepAdjoint, kernel: Kernel, names: Names) -> None:
        """`again` is the loop as which a chunk is run once more."""
        self.loop, self.adjoint, self.names, self.position = loop, adjoint, names, steps_before(loop)
        read = {array for step in adjoint.steps for array in inputs_of(step)}
        self.histories = [history_of(carry, loop, names) for carry in loop.carries if carry.entry in read]
        self.in_place = [history for history in self.histories if history.changes is not None]
        self.variables = [*(carry.entry for carry in adjoint.cotangents), *(one.carry.final for one in self.in_place)]
        records = [record for history in self.histories for record in history.records]
        untested = replace(again, test=(), condition=None)
        needed = needed_for([history.carry.final for history in self.histories], [untested])
        self.replayed = next((step for step in needed if isinstance(step, For)), replace(untested, carries=()))
        states = [carry.final for carry in self.replayed.carries]
        self.chunks = chunks_for(loop, (one.shape for one in states), (one.shape for one in records), kernel, names)

        def logs(role: str, rows: Expr) -> dict[Record, Array]:
            return {one: names.array(f"{one.stem}_{role}", one.value.type, (rows, *one.shape)) for one in records}

        self.kept, self.own = logs("log", self.chunks.kept_rows), logs("replay", self.chunks.replayed_rows)
        rows = self.chunks.checkpoints
        self.checkpoints = {one: names.array(f"{one.name}_checkpoints", one.type, (rows, *one.shape)) for one in states}
        self.count = names.array(f"{loop.counter.name}_steps", INT, ()) if loop.condition else None

    def recording(self) -> list[Step]:
        versions, names, chunks = Versions(self.names), self.names, self.chunks
        logs, counts = [*self.kept.values(), *self.checkpoints.values()], [*filter(None, [self.count])]
        versions.add(*map(names.blank, logs), *map(names.filled, counts))

        def add_body() -> None:
            is_first = apply("eq", apply("mod", self.position, chunks.length), 0)
            if self.checkpoints:
                with versions.loop(
                    self.once(select(chunks.is_whole, 0, select(is_first, 1, 0))), [*self.checkpoints.values()]
                ):
                    for carry in self.replayed.carries:
                        array, axes = self.checkpoints[carry.final], names.axes(carry.entry)
                        row = apply("floordiv", self.position, chunks.length)
                        versions.add(whole_update(array, array, [row], build.read(carry.entry, axes), axes))
            _add_logged(self.loop.body, self.kept, self.position, chunks.is_whole, versions)
            versions.add(*(Define(count, (), add(build.read(count), 1)) for count in counts))

        versions.add_loop(self.loop, add_body, [*logs, *counts])
        self.kept = {record: versions[log] for record, log in self.kept.items()}
        self.checkpoints = {state: versions[array] for state, array in self.checkpoints.items()}
        self.count = self.count and versions[self.count]
        return versions.steps

    def backwards(self) -> Versions:
        loop, chunks, versions = self.loop, self.chunks, Versions(self.names, arrays_of([self.loop]))
        versions.assign({carry.entry: carry.initial for carry in self.adjoint.cotangents})
        if not self.histories and not self.count:
            self.add_steps(loop.start, loop.stop, build.ZERO, versions)
            return versions
        count = count_of(simplify_int(sub(loop.stop, loop.start)), chunks.length)
        chunk = Counter(self.names.value(f"{loop.counter.name}_part"), build.ZERO, count)
        done = mul(chunk, chunks.length)
        if loop.backwards:
            stop = sub(loop.stop, done)
            start = apply("max", sub(stop, chunks.length), loop.start)
        else:
            start = add(loop.start, done)
            stop = apply("min", add(start, chunks.length), loop.stop)
        with versions.loop(For(chunk, build.ZERO, count, True), self.variables), self.if_it_ran(done, versions):
            if self.histories:
                self.add_replay(chunk, start, select(chunks.is_whole, start, stop), sub(self.position, done), versions)
            self.add_steps(start, stop, sub(self.position, done), versions)
        return versions

    def add_replay(self, chunk: Counter, start: Expr, stop: Expr, row: Expr, versions: Versions) -> None:
        for state, checkpoints in self.checkpoints.items():
            if state not in self.variables:
                versions.add(self.names.blank(state))
            axes = self.names.axes(state)
            restore = whole_update(state, state, [], build.read(checkpoints, [chunk, *axes]), axes)
            versions.add(replace(restore, condition=apply("not", self.chunks.is_whole)))
        versions.add(*map(self.names.blank, self.own.values()))
        carries = tuple(replace(carry, initial=carry.final) for carry in self.replayed.carries)
        loop = self.tested(replace(self.replayed, start=start, stop=stop, carries=carries), self.position)
        versions.add_loop(
            loop, lambda: _add_logged(loop.body, self.own, row, build.TRUE, versions), [*self.own.values()]
        )

    def add_steps(self, start: Expr, stop: Expr, row: Expr, versions: Versions) -> None:
        def logged(record: Record) -> Expr:
            places = (self.kept[record], self.position), (self.own[record], row)
            return select(self.chunks.is_whole, *(build.read(log, [at, *record.position]) for log, at in places))

        header = For(self.loop.counter, start, stop, not self.loop.backwards)
        with versions.loop(header, self.variables), self.if_it_ran(self.position, versions):
            for history in self.histories:
                if history.changes is None:
                    [record] = history.records
                    versions.add(Define(history.carry.entry, tuple(one.index for one in record.loops), logged(record)))
            _Rewinder(self.in_place, logged, versions).add(self.adjoint)
            versions.assign({carry.entry: carry.exit for carry in self.adjoint.cotangents})

    def once(self, stop: Expr) -> For:
        return For(Counter(self.names.value("once"), build.ZERO, stop), build.ZERO, stop)

    def tested(self, loop: For, position: Expr) -> For:
        """Of a `while`: the loop, which ends unless the step at that position ran."""
        if not self.count:
            return loop
        ran = Define(self.names.array("has_run", BOOL, ()), (), apply("lt", position, build.read(self.count)))
        return replace(loop, test=(ran,), condition=ran.array)

    @contextmanager
    def if_it_ran(self, position: Expr, versions: Versions) -> Iterator[None]:
        if not self.count:
            yield
            return
        with versions.loop(self.tested(self.once(build.ONE), position), self.variables):
            yield


def _add_logged(steps: Sequence[Step], logs: Mapping[Record, Array], row: Expr, when: Expr, versions: Versions) -> None:
    def add_records(statement: Array | None) -> None:
        versions.add(*(one.written(log, row, when) for one, log in logs.items() if one.statement == statement))

    def add_block(block: Sequence[Step]) -> None:
        for step in block:
            if isinstance(step, For):
                versions.add_loop(step, lambda: add_block(step.body), [*logs.values()])  # noqa: B023
            else:
                add_records(step.array)
                versions.add(step)

    add_records(None)
    add_block(steps)


class _Rewinder:
    """Adds a step's adjoint, and before each statement takes the arrays back to the versions that it reads."""

    def __init__(self, histories: Sequence[History], logged: Callable[[Record], Expr], versions: Versions) -> None:
        self.logged, self.versions = logged, versions
        self.chains = {one.carry.final: one.changes or () for one in histories}
        self.arrays = {one.carry.final: [one.carry.entry, *(c.result for c in one.changes or ())] for one in histories}
        self.places = {array: (state, n) for state, arrays in self.arrays.items() for n, array in enumerate(arrays)}
        self.applied = {state: len(changes) for state, changes in self.chains.items()}

    def add(self, adjoint: StepAdjoint) -> None:
        for step in adjoint.steps:
            if isinstance(step, Update) and step.array in self.places:
                state, number = self.places[step.array]
                if self.applied[state] >= number:
                    continue  # its result is still there
            for array in filter(self.places.__contains__, inputs_of(step)):
                self.rewind(*self.places[array])
            self.versions.add(step)
            for array in outputs_of(step):
                if place := self.places.get(adjoint.restored.get(array, array)):
                    self.applied[place[0]] = place[1]
                    self.versions.assign({place[0]: array})
        for state in self.chains:
            self.rewind(state, 0)

    def rewind(self, state: Array, number: int) -> None:
        self.versions.assign({self.arrays[state][self.applied[state]]: state})
        while self.applied[state] > number:
            self.applied[state] -= 1
            self.chains[state][self.applied[state]].undo(state, self.logged, self.versions)
            self.versions.assign({self.arrays[state][self.applied[state]]: state})
