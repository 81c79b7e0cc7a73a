"""Finds the arrays in which a loop adds up many terms, so that the runtime can hold them wide.

    for t: total += x[t]            for t: y[t] = y[t - 1] + x[t]           for t: counts[at[t, k]] += w[k]

A carried array is a running sum if, in some branch, a step reaches its entry only through sums and differences, and
factors that are 0 or 1, with terms that do not depend on it. A scatter into a few entries counts too: it must not pay
for a wide copy of the whole array in every step. This changes only rounding.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import product

from tkc.ir import build
from tkc.ir.counters import longest
from tkc.ir.footprints import covers, entries, is_injective, stride_along
from tkc.ir.nodes import Apply, Array, Carry, Counter, Expr, For, Read, Scan, Select, Step, Update, leaves, loops_in
from tkc.ir.types import BOOL
from tkc.ir.walk import arrays_in, dependents, nodes, reachable, sources

_COUNTLESS = build.const(2**62)


class _Role(Enum):
    TERM = auto()  # it does not depend on the carry
    ENTRY = auto()  # it passes the carry on
    SUM = auto()  # it adds to the carry


def wide_arrays(steps: Sequence[Step], storage: Mapping[Array, Array]) -> dict[Array, Expr]:
    """Each by its last version, with the most terms that an entry may take. Arrays that swap memory are alike."""
    found: dict[Array, dict[Expr, None]] = {}  # the loops over which each adds up
    partners: dict[Array, set[Array]] = {}
    for carry in (carry for loop in loops_in(steps) for carry in loop.carries):
        pair = {storage.get(array, array) for array in (carry.entry, carry.exit)}
        for array in pair:
            partners.setdefault(array, set()).update(pair)
    others = (
        one
        for one in leaves(steps)
        if isinstance(one, Scan) or (isinstance(one, Update) and one.op not in ("sum", "set"))
    )
    plain = {storage.get(one.array, one.array) for one in others}
    for array, counters in _sums(steps):
        group = list(reachable([storage.get(array, array)], lambda one: partners.get(one, ())))
        for member in group if plain.isdisjoint(group) else ():
            found.setdefault(member, {}).update(dict.fromkeys(counters))
    return {array: _terms(counters) for array, counters in found.items()}


def _terms(counters: Collection[Expr]) -> Expr:
    ranges = [longest(one.start, one.stop) for one in counters if isinstance(one, Counter)]
    return (
        _COUNTLESS
        if _COUNTLESS in counters
        else entries([build.apply("max", one, 1) for one in ranges] if ranges[1:] else ranges)
    )


def _chunks_in(loop: For) -> list[Counter]:
    """The counters of inner loops, of whose ranges each step of this one runs a part."""
    partial = (
        one for one in loops_in(loop.body) if one.stop is not one.counter.stop or one.start is not one.counter.start
    )
    return [one.counter for one in partial if loop.counter in nodes(one.start)]


def _sums(steps: Sequence[Step]) -> Iterator[tuple[Array, Sequence[Expr]]]:
    for loop in loops_in(steps):
        for update in loop.body:
            is_float_sum = isinstance(update, Update) and update.op == "sum" and update.array.type.is_float
            if is_float_sum and isinstance(update, Update) and not is_injective(update) and not covers(update):
                yield update.array, [_COUNTLESS]
        made_from = sources([loop])
        for carry in (carry for carry in loop.carries if carry.entry.type.is_float):
            roles = _Roles(loop, carry, dependents([carry.entry], made_from)).of_arrays
            if _Role.SUM in roles.get(carry.exit, ()):
                family = set(reachable([carry.exit], lambda array: filter(roles.get, made_from[array])))  # noqa: B023
                around = [one for one in loops_in([loop]) if any(other.entry in family for other in one.carries)]
                inner = {one.counter for one in around}
                counters = [one.counter for one in around if inner.isdisjoint(_chunks_in(one))]
                yield from ((array, counters) for array in made_from if array in family)


class _Roles:
    """What each array is to one carry, in its branches. One that depends on the carry in another way has no role."""

    def __init__(self, loop: For, carry: Carry, dependent: set[Array]) -> None:
        self.dependent, self.of_arrays = dependent, {carry.entry: {_Role.ENTRY}}
        self.counters = [loop.counter, *_chunks_in(loop)]
        count = 0
        while count < (count := sum(map(len, self.of_arrays.values()))):
            self.visit(loop, carry)

    def visit(self, loop: For, own: Carry) -> None:
        for carry in (carry for carry in loop.carries if carry != own):
            self.add(carry.entry, self.of(carry.initial) | self.of(carry.exit))
        for step in (step for step in loop.body if not isinstance(step, Scan)):
            if isinstance(step, For):
                self.visit(step, own)
                for carry in step.carries:
                    self.add(carry.final, self.of(carry.entry))
            elif not isinstance(step, Update):
                self.add(step.array, self.of_value(step.value, {}))
            elif step.op in ("sum", "set"):
                before, value = self.of(step.previous), self.of_value(step.value, {})
                is_once = any(stride_along(one, counter) for one in step.subscripts for counter in self.counters)
                adds = step.op == "sum" and not (is_once and value == {_Role.TERM})
                self.add(step.array, _added(before, value) if adds else before | value)

    def add(self, array: Array, roles: set[_Role]) -> None:
        self.of_arrays.setdefault(array, set()).update(roles - {_Role.TERM})

    def of(self, array: Array) -> set[_Role]:
        return self.of_arrays.get(array, set()) if array in self.dependent else {_Role.TERM}

    def of_value(self, node: Expr, done: dict[Expr, set[_Role]]) -> set[_Role]:
        if node not in done:
            match node:
                case Read():
                    done[node] = self.of(node.array)
                case Apply(op="add" | "sub", args=(a, b)):
                    done[node] = _added(self.of_value(a, done), self.of_value(b, done))
                case Apply(op="neg" | "cast", args=(a,)):
                    done[node] = self.of_value(a, done)
                case Apply(op="mul" | "mulz", args=(a, b)) if _is_switch(a) or _is_switch(b):
                    done[node] = self.of_value(b if _is_switch(a) else a, done)
                case Select():
                    done[node] = self.of_value(node.then, done) | self.of_value(node.otherwise, done)
                case _:
                    done[node] = {_Role.TERM} if self.dependent.isdisjoint(arrays_in(node)) else set()
        return done[node]


def _added(first: set[_Role], second: set[_Role]) -> set[_Role]:
    return {_Role.TERM if a is b is _Role.TERM else _Role.SUM for a, b in product(first, second)}


def _is_switch(factor: Expr) -> bool:
    return isinstance(factor, Apply) and factor.op == "cast" and factor.args[0].type == BOOL
