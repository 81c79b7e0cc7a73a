"""Writes one iteration of a loop nest's parallel loops as the body of a Numba function, which both devices run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import takewhile
from typing import NamedTuple

from tkc.codegen.numba_module.rows import row_sum
from tkc.codegen.numba_module.running_sums import running_sum
from tkc.codegen.numba_module.values import Check, ValueWriter
from tkc.ir import build
from tkc.ir.nodes import Array, Define, Expr, Loop, Reduce, Scan, Size, Update
from tkc.ir.scopes import length
from tkc.ir.types import Kind
from tkc.ir.walk import expressions, inputs_of, loops_of
from tkc.parallel.program import LoopNest


class NestBody(NamedTuple):
    counter: str  # the parameter that numbers the iteration
    iterations: Expr
    arrays: dict[Array, str]  # its other parameters, then `sizes`
    sizes: dict[Size, str]
    checks: list[Check]
    zeroed: list[Array]  # sums that it adds to, and their rounding errors
    lines: list[str]


def _step_count(loop: Loop, statements: Sequence[Define | Scan | Update]) -> Expr:
    is_axis = loop.start is build.ZERO and any(loop.stop in statement.array.shape for statement in statements)
    return loop.stop if is_axis else build.apply("max", length(loop), 0)


def _errors_of(array: Array) -> Array:
    return replace(array, name=f"{array.name} error")  # no name in a spec has a space


class _NestWriter(ValueWriter):
    def __init__(self, nest: LoopNest, storage: Mapping[Array, Array], reserved: Iterable[str]) -> None:
        super().__init__([root for statement in nest.statements for root in expressions(statement)], storage, reserved)
        self.nest = nest
        self.zeroed: list[Array] = []
        for statement in nest.statements:
            self.array(statement.array)
        self.name_inputs()
        self.unwritten = {statement.array for statement in nest.statements}

    def write(self) -> NestBody:
        counts = [_step_count(loop, self.nest.statements) for loop in self.nest.parallel]
        counter = self.counter(self.nest.parallel)
        self.unravel(counter, self.nest.parallel, counts)
        first = self.nest.statements[0]
        inner = [loop for loop in loops_of(first) if loop not in self.nest.parallel]
        if isinstance(first, Update):
            self.nested(inner, expressions(first), partial(self.update, first, is_repeated=bool(inner)))
        elif isinstance(first, Scan):
            order = list(dict(first.order))
            inner.sort(key=lambda loop: order.index(loop.index) if loop.index in order else len(order))
            backwards = [index for index, is_reversed in first.order if is_reversed]
            self.nested(inner, [first.value], partial(self.scan, first), backwards)
        else:
            self.definitions([statement for statement in self.nest.statements if isinstance(statement, Define)])
        sizes = dict(sorted(self.sizes.items(), key=lambda item: item[1]))
        count = reduce(build.mul, counts, build.expr(1))
        return NestBody(counter, count, self.arrays, sizes, self.checks, self.zeroed, self.lines)

    def definitions(self, waiting: list[Define]) -> None:
        def row_of(statement: Define) -> list[Loop]:
            return [loop for loop in loops_of(statement) if loop.index not in self.bound]

        sums = {statement: found for statement in waiting if (found := row_sum(statement, row_of(statement)))}
        while waiting:
            first, row = waiting[0], row_of(waiting[0])
            ready = [one for one in waiting if self.unwritten.isdisjoint(inputs_of(one))]
            if total := sums.get(first):
                alike = [one for one in ready if one in sums and sums[one].loops == total.loops]
                values = [one.value for one in ready if isinstance(one.value, Reduce) and self.is_ready(one.value)]
                scalars = [value for value in values if isinstance(value, Reduce) and value.loops == total.loops]
                adders = [(sums[one], partial(self.add_to_row, one, row_of(one), sums[one].body)) for one in alike]
                self.reduce([value for value in dict.fromkeys(scalars) if not value.rank], adders)
                self.unwritten -= {one.array for one in alike}
            else:
                alike = list(takewhile(lambda one: one not in sums and set(row_of(one)) == set(row), waiting))  # noqa: B023
                self.nested(row, [one.value for one in alike], partial(self.stores, alike))
            waiting = [one for one in waiting if one not in alike]

    def add_to_row(self, statement: Define, row: Sequence[Loop], term: Expr) -> None:
        self.zeroed.append(self.storage.get(statement.array, statement.array))
        self.nested(row, [term], partial(self.add_at, statement.array, statement.indices, term))

    def add_at(self, array: Array, subscripts: Sequence[Expr], term: Expr) -> None:
        self.zeroed.append(_errors_of(array))
        self.prepare([term])
        state = f"{self.element(array, subscripts)}, {self.element(_errors_of(array), subscripts)}"
        self.line(f"{state} = plus({state}, {self.operand(term).text})")

    def stores(self, statements: Sequence[Define]) -> None:
        for place, statement in enumerate(statements):
            self.prepare([later.value for later in statements[place:]])
            value = self.code(statement.value)
            self.line(f"{self.element(statement.array, statement.indices)} = {value.text}")
            self.unwritten.remove(statement.array)

    def scan(self, scan: Scan) -> None:
        self.unwritten.clear()  # each step reads only what earlier ones wrote
        entry = self.element(scan.array, scan.indices)
        errors = _errors_of(scan.array)
        if parts := running_sum(scan, errors):
            self.zeroed.append(errors)
            self.count_uses(parts)
            self.prepare(parts)
            total, error, term = (self.operand(part).text for part in parts)
            self.line(f"{entry}, {self.element(errors, scan.indices)} = plus({total}, {error}, {term})")
        else:
            self.prepare([scan.value])
            self.line(f"{entry} = {self.code(scan.value).text}")

    def update(self, update: Update, is_repeated: bool) -> None:
        def combine() -> None:
            self.prepare([*update.subscripts, update.value])
            entry = self.element(update.array, update.subscripts, update.checked)
            value, is_integer = self.operand(update.value).text, update.array.type.kind <= Kind.INT
            if update.op in ("set", "prod"):
                self.line(f"{entry} {'=' if update.op == 'set' else '*='} {value}")
            elif update.op != "sum":
                self.line(f"{entry} = {update.op if is_integer else update.op + 'imum'}({entry}, {value})")
            elif is_integer or not is_repeated:
                self.line(f"{entry} += {value}")
            else:
                self.add_at(update.array, update.subscripts, update.value)

        self.when(update.condition, combine)


def write_nest(nest: LoopNest, storage: Mapping[Array, Array], reserved: Iterable[str]) -> NestBody:
    return _NestWriter(nest, storage, reserved).write()
