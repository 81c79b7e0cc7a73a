"""The passes that decide what a program stores, and what it recomputes or overwrites.

    store_repeated      as in `prepare/hoist.py`, for the reducers that differentiating has made
    inline_cheap        t[i] = a[i] * b[i];  y[i] = exp(t[i])           y[i] = exp(a[i] * b[i])
    update_in_place     y = x after y[at[i]] += v[i]                    copy = x;  copy[at[i]] += v[i]

Preconditions: a temporary is inlined whole, with its conversions, and in all its readers or in none, so that they agree
on its bits. No read of it is checked, and its own checks do not move under a condition. An update overwrites an array
only if nothing else reads that.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Define, Expr, Index, Read, Reduce, Select, Statement, Update
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.scopes import unshadowed
from tkc.ir.walk import (
    arrays_in,
    expressions,
    holds_reducer,
    inputs_of,
    loops_of,
    map_expressions,
    needed_for,
    nodes,
    reachable,
    rewrite,
    substitute,
)
from tkc.parallel.program import Phases
from tkc.prepare.hoist import Hoister

_MOST_RECOMPUTED = 120  # additions; reading and writing an array costs about as much
_LARGEST_INLINED = 300  # nodes; without a limit, a chain of n statements takes n * n steps to inline


def store_repeated(phases: Phases) -> Phases:
    hoister = Hoister(phases.kernel, phases.names, only_repeated=True)
    forward = tuple(hoister.hoisted(phases.forward))
    return replace(phases, forward=forward, backward=tuple(hoister.hoisted(phases.backward)))


def drop_unused(phases: Phases) -> Phases:
    return phases.with_statements(needed_for(phases.slots, phases.statements))


def cost_of(value: Expr) -> int:
    return sum(PRIMITIVES[node.op].cost for node in nodes(value) if isinstance(node, Apply) and node.op in PRIMITIVES)


class _Place(NamedTuple):
    """A node, the indices of the loops around it, and whether it is under a condition."""

    node: Expr
    around: frozenset[Index]
    conditional: bool


def _places_below(place: _Place) -> Iterator[_Place]:
    node, around, conditional = place
    if isinstance(node, Reduce):
        around |= {loop.index for loop in node.loops}
        conditional |= node.condition is not build.TRUE
    for number, child in enumerate(node.children):
        yield _Place(child, around, conditional or (isinstance(node, Select) and number > 0))


class _Use(NamedTuple):
    reader: Array
    read: Read
    around: frozenset[Index]
    conditional: bool


def _uses_in(statement: Statement) -> Iterator[_Use]:
    outer = frozenset(loop.index for loop in loops_of(statement))
    filtered = isinstance(statement, Update) and statement.condition is not build.TRUE
    roots = (_Place(root, outer, filtered) for root in expressions(statement))
    for node, around, conditional in reachable(roots, _places_below):
        if isinstance(node, Read):
            yield _Use(statement.array, node, around, conditional)


def _is_worth_inlining(statement: Define, uses: Sequence[_Use]) -> bool:
    if holds_reducer(statement.value) or any(use.read.checked for use in uses):
        return False
    parts = list(nodes(statement.value))
    checks = any(isinstance(part, Read) and part.checked for part in parts)
    if len(parts) <= 1 + len(statement.indices) and not checks:
        return True
    if len(parts) > _LARGEST_INLINED or (checks and any(use.conditional for use in uses)):
        return False
    if any(set(use.read.subscripts) != use.around for use in uses):  # an entry would be computed many times
        return False
    return len({(use.reader, use.read) for use in uses}) == 1 or cost_of(statement.value) <= _MOST_RECOMPUTED


def inline_cheap(phases: Phases) -> Phases:
    """A temporary without a reducer goes into its readers, unless one of them would compute an entry many times."""
    statements, kept = phases.statements, phases.slots
    uses: dict[Array, list[_Use]] = defaultdict(list)
    for statement in statements:
        for use in _uses_in(statement):
            uses[use.read.array].append(use)
    updated = {statement.previous for statement in statements if isinstance(statement, Update)}
    inlined: dict[Array, Define] = {}

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Read) or not (source := inlined.get(node.array)):
            return node
        return substitute(source.value, dict(zip(source.indices, node.subscripts, strict=True)))

    result = []
    for statement in statements:
        statement = map_expressions(statement, lambda root: rewrite(root, rule))
        is_free = statement.array not in kept and statement.array not in updated
        if isinstance(statement, Define) and is_free and _is_worth_inlining(statement, uses[statement.array]):
            inlined[statement.array] = statement
        else:
            result.append(statement)
    return phases.with_statements(result)


def update_in_place(phases: Phases) -> Phases:
    """Afterwards each update continues an array that nothing else needs, and may overwrite it."""
    statements, kept, taken = phases.statements, phases.slots, phases.names
    fresh = (name for number in count(1) if (name := f"copy{number}") not in taken)
    readers = Counter(array for statement in statements for array in inputs_of(statement))
    written = {statement.array: statement for statement in statements}
    result: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Update):
            previous, source = statement.previous, written.get(statement.previous)
            reads_it = previous in arrays_in(*expressions(statement))
            if previous in kept or not source or readers[previous] > 1 or reads_it:
                indices = tuple(Index(f"i{axis}") for axis in range(len(previous.shape)))
                is_fill = isinstance(source, Define) and not source.value.children and not source.value.free
                value = source.value if source and is_fill else build.read(previous, indices)
                result.append(Define(replace(previous, name=next(fresh)), indices, value))
                statement = replace(statement, previous=result[-1].array)
        result.append(unshadowed(statement))
    return drop_unused(phases.with_statements(result))  # a fill may now have only copies
