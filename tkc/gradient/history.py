"""What a loop's adjoint logs of a carried array, so that it can take that back by one step.

An array that a step rewrites as a whole is logged as a whole. One that a step changes in a few entries is logged by
those entries' old values, and goes back in place:

    x[p[t]] = f(x)          old[t] = x[p[t]];  x[p[t]] = f(x)          and later, backwards:  x[p[t]] = old[t]

A subscript or a filter that reads what the loop writes is logged too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.counters import longest, steps_before
from tkc.ir.footprints import box_of, is_injective, whole_update
from tkc.ir.nodes import Array, Carry, Define, Expr, For, Kernel, Loop, Step, Update, arrays_of, bounds_of, outputs_of
from tkc.ir.scopes import Names, is_uniform
from tkc.ir.storage import is_within
from tkc.ir.versions import Versions
from tkc.ir.walk import arrays_in


@dataclass(frozen=True, eq=False)
class Record:
    """One value for each point of `loops`, logged in every step: just before `statement`, or else first of all."""

    stem: str
    statement: Array | None
    loops: tuple[Loop, ...]
    condition: Expr
    value: Expr
    shape: tuple[Expr, ...]  # of a step's part of the log
    position: tuple[Expr, ...]

    def written(self, log: Array, row: Expr, when: Expr) -> Update:
        condition = build.all_of([when, self.condition])
        return Update(log, log, "set", self.loops, (row, *self.position), self.value, condition)


@dataclass(frozen=True)
class Change:
    """A step from one version of an array to the next: an update with its records, or an inner loop of such steps."""

    step: Update | For
    result: Array
    records: tuple[Record, ...]
    inner: tuple[Change, ...] = ()

    def undo(self, state: Array, logged: Callable[[Record], Expr], versions: Versions) -> None:
        if isinstance(step := self.step, For):
            with versions.loop(replace(step, backwards=not step.backwards), [state]):
                for change in reversed(self.inner):
                    change.undo(state, logged, versions)
            return
        *others, old = self.records
        values = {record.value: logged(record) for record in others}
        condition, *subscripts = (values.get(part, part) for part in (step.condition, *step.subscripts))
        versions.add(Update(state, state, "set", step.loops, tuple(subscripts), logged(old), condition, step.checked))


@dataclass(frozen=True)
class History:
    """Without `changes`, the one record is the whole array as a step finds it."""

    carry: Carry
    records: tuple[Record, ...]
    changes: tuple[Change, ...] | None = None


class StepLog(NamedTuple):
    """An array as every step of a loop leaves it, in the row of the counter's distance from the loop's start."""

    start: Define
    update: Update
    carry: Carry


def step_log(array: Array, loop: For, names: Names) -> StepLog:
    shape, axes = (longest(loop.start, loop.stop), *array.shape), names.axes(array)
    carry = Carry(*(names.array(f"{array.name}_steps{role}", array.type, shape) for role in ("_0", "_now", "_1", "")))
    update = whole_update(carry.exit, carry.entry, [row_of(loop)], build.read(array, axes), axes)
    return StepLog(names.blank(carry.initial), update, carry)


def row_of(loop: For) -> Expr:
    return simplify_int(build.sub(loop.counter, loop.start))


def is_short_history(loop: For, shape: Sequence[Expr], kernel: Kernel) -> bool:
    """Whether all the steps of an array of this shape are within a constant times an argument or a result."""
    whole = longest(loop.counter.start, loop.counter.stop), *shape
    return any(is_within(whole, array.shape) for array in (*kernel.arguments, *kernel.results))


def history_of(carry: Carry, loop: For, names: Names) -> History:
    changes = _changes(carry, loop, set(arrays_of([loop])), (), ())
    if changes is not None:
        records = tuple(record for change in changes for record in change.records)
        if not any(is_within(carry.entry.shape, record.shape) for record in records):
            return History(carry, records, changes)
    axes = names.axes(array := carry.entry)
    loops, value = build.loops_over(array, axes), build.read(array, axes)
    return History(carry, (Record(carry.final.name, None, loops, build.TRUE, value, array.shape, axes),))


def _changes(
    carry: Carry, loop: For, changing: Collection[Array], shape: tuple[Expr, ...], position: tuple[Expr, ...]
) -> tuple[Change, ...] | None:
    """From the entry to the exit, if all can be undone in place. `shape` and `position` are those of inner loops."""
    writers = {array: step for step in loop.body for array in outputs_of(step)}
    found, array = list[Change](), carry.exit
    while array != carry.entry:
        step: Step | None = writers.get(array)
        if isinstance(step, Update) and (records := _records(step, carry.final.name, changing, shape, position)):
            found.append(Change(step, array, records))
            array = step.previous
        elif isinstance(step, For) and not step.condition:
            own = next(one for one in step.carries if one.final == array)
            inner = _changes(
                own, step, changing, (*shape, longest(step.start, step.stop)), (*position, steps_before(step))
            )
            if inner is None:
                return None
            found.append(Change(step, array, tuple(record for change in inner for record in change.records), inner))
            array = own.initial
        else:
            return None
    return tuple(reversed(found))


def _records(
    update: Update, stem: str, changing: Collection[Array], shape: Sequence[Expr], position: Sequence[Expr]
) -> tuple[Record, ...]:
    def changes(*values: Expr) -> bool:
        return any(array in changing for array in arrays_in(*values))

    box, is_plain = box_of(update), is_injective(update) or all(map(is_uniform, update.loops))
    if not box or not is_plain or update.op == "prod" or changes(*bounds_of(update.loops)):
        return ()

    def record(role: str, value: Expr, condition: Expr = update.condition) -> Record:
        places = (*shape, *box.shape), (*position, *box.position)
        return Record(stem + role, update.array, update.loops, condition, value, *places)

    return (
        *([record("_if", update.condition, build.TRUE)] if changes(update.condition) else []),
        *(record("_at", subscript) for subscript in dict.fromkeys(update.subscripts) if changes(subscript)),
        record("", build.read(update.previous, update.subscripts, update.checked)),
    )
