"""The passes that decide what a program stores, and what it recomputes or overwrites.

    store_repeated      as in `prepare/hoist.py`, for the reducers that differentiating has made
    inline_cheap        t[i] = a[i] * b[i];  y[i] = exp(t[i])           y[i] = exp(a[i] * b[i])
                        and the cheap stages of a stencil, by `stencils.py`
    forward_copies      for t: ...;  old[i] = u[i]                      old takes the memory of u after each step
    update_in_place     y = x after y[at[i]] += v[i]                    copy = x;  copy[at[i]] += v[i]

Preconditions: a temporary is inlined whole, with its conversions, and in all its readers or in none, so that they agree
on its bits. No read of it is checked, and its own checks do not move under a condition. It does not move past a
statement that overwrites what it reads. `ir/overwrites.py` says when an array may be overwritten.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar, cast

from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Define, Expr, For, Index, Read, Reduce, Select, Statement, Step, Update
from tkc.ir.overwrites import Overwriter
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.scopes import unshadowed
from tkc.ir.walk import (
    expressions,
    holds_checked_read,
    holds_reducer,
    inputs_of,
    is_static,
    loops_of,
    map_blocks,
    map_expressions,
    needed_for,
    nodes,
    reachable,
    rewrite,
    substitute,
    uses_counter,
)
from tkc.parallel.program import Phases
from tkc.parallel.stencils import cost_of_point, is_neighbour, value_at
from tkc.prepare.hoist import Hoister

_S = TypeVar("_S", bound=Statement)
_MOST_RECOMPUTED = 120  # additions; reading and writing an array costs about as much
_LARGEST_INLINED = 300  # nodes; without a limit, a chain of n statements takes n * n steps to inline


def store_repeated(phases: Phases) -> Phases:
    hoister = Hoister(phases.kernel, phases.names().values, only_repeated=True)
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


def _is_view(value: Expr) -> bool:
    """Whether it only picks entries by sizes and counters."""
    if isinstance(value, Select):
        return is_static(value.condition) and not value.condition.free and all(map(_is_view, value.children[1:]))
    return isinstance(value, Read) and all(map(is_static, value.subscripts))


def _is_worth_inlining(statement: Define, uses: Sequence[_Use]) -> bool:
    if holds_reducer(statement.value) or any(use.read.checked for use in uses):
        return False
    parts = list(nodes(statement.value))
    checks = holds_checked_read(statement.value)
    is_row = uses_counter(statement.value) and _is_view(statement.value)
    if (len(parts) <= 1 + len(statement.indices) or is_row) and not checks:
        return True
    if len(parts) > _LARGEST_INLINED or (checks and any(use.conditional for use in uses)):
        return False
    if any(set(use.read.subscripts) != use.around for use in uses):  # an entry would be computed many times
        return False
    return len({(use.reader, use.read) for use in uses}) == 1 or cost_of(statement.value) <= _MOST_RECOMPUTED


def _is_cheap_stage(stage: Define, uses: Sequence[_Use], readers: Iterable[Statement]) -> bool:
    """The `readers` have all earlier temporaries inlined."""
    if all(isinstance(subscript, Index) for use in uses for subscript in use.read.subscripts):
        return False  # it is no stencil, and a long chain of such statements would be priced again and again
    if any(isinstance(part, Reduce) or (isinstance(part, Read) and part.checked) for part in nodes(stage.value)):
        return False
    definitions = {one.array: one for one in readers if isinstance(one, Define)}
    if len(definitions) < len({use.reader for use in uses}):
        return False
    if any(use.read.checked or not is_neighbour(use.read, use.around, definitions[use.reader]) for use in uses):
        return False
    inlined = [_with_inlined(one, {stage.array: stage}) for one in definitions.values()]
    cost = partial(cost_of_point, stage=stage)
    return sum(map(cost, inlined)) < sum(map(cost, (stage, *definitions.values()))) < math.inf


def _with_inlined(statement: _S, sources: Mapping[Array, Define]) -> _S:
    def rule(node: Expr) -> Expr:
        if not isinstance(node, Read) or not (source := sources.get(node.array)):
            return node
        if all(isinstance(subscript, Index) for subscript in node.subscripts):
            return substitute(source.value, dict(zip(source.indices, node.subscripts, strict=True)))
        return value_at(source, node.subscripts, loops_of(statement))

    return cast(_S, map_expressions(statement, lambda root: rewrite(root, rule)))


def inline_cheap(phases: Phases) -> Phases:
    """A temporary without a reducer goes into its readers, unless computing its entries there would cost more."""
    return phases.with_statements(_with_cheap_inlined(phases.statements, phases.slots))


def _with_cheap_inlined(steps: Sequence[Step], kept: Collection[Array]) -> Iterator[Step]:
    uses: dict[Array, list[_Use]] = defaultdict(list)
    last_reads = {array: place for place, step in enumerate(steps) for array in inputs_of(step)}
    overwrites, stored = dict[Array, int](), set(kept)
    for place, step in enumerate(steps):
        if isinstance(step, For):
            stored.update(inputs_of(step))
            overwrites |= dict.fromkeys((carry.initial for carry in step.carries), place)
            continue
        overwrites |= {step.previous: place} if isinstance(step, Update) else {}
        for use in _uses_in(step):
            uses[use.read.array].append(use)
    inlined: dict[Array, Define] = {}

    statements = {step.array: step for step in steps if not isinstance(step, For)}

    def is_worth_it(statement: Define) -> bool:
        own = uses[statement.array]
        readers = (_with_inlined(statements[array], inlined) for array in dict.fromkeys(use.reader for use in own))
        return _is_worth_inlining(statement, own) or _is_cheap_stage(statement, own, readers)

    for place, step in enumerate(steps):
        if isinstance(step, For):
            needed = {*(carry.exit for carry in step.carries), *filter(None, [step.condition])}
            yield map_blocks(step, partial(_with_cheap_inlined, kept=needed))
            continue
        statement, reads = _with_inlined(step, inlined), range(place + 1, last_reads.get(step.array, 0) + 1)
        is_free = step.array not in stored and step.array not in overwrites
        is_free &= not any(overwrites.get(array, -1) in reads for array in inputs_of(statement))
        if isinstance(statement, Define) and is_free and is_worth_it(statement):
            inlined[statement.array] = statement
        else:
            yield statement


def forward_copies(phases: Phases) -> Phases:
    """An exit that only copies another array becomes that array."""

    def forwarded(steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, For):
                copies = {one.array: _copied(one) for one in step.body if isinstance(one, Define)}
                carries = tuple(replace(carry, exit=_original(carry.exit, copies)) for carry in step.carries)
                step = replace(step, carries=carries, body=tuple(forwarded(step.body)))
            yield step

    return phases.with_statements(forwarded(phases.statements))


def _original(array: Array, copies: Mapping[Array, Array | None]) -> Array:
    while source := copies.get(array):
        array = source
    return array


def _copied(statement: Define) -> Array | None:
    value, array = statement.value, statement.array
    is_copy = isinstance(value, Read) and value.subscripts == statement.indices and value.array.shape == array.shape
    return value.array if is_copy and isinstance(value, Read) else None


def update_in_place(phases: Phases) -> Phases:
    """Nothing of the value is overwritten by its derivatives, since a call may be given it."""
    overwriter, phases = Overwriter(phases.names()), phases.map_statements(unshadowed)
    if phases.run_together:
        phases = replace(phases, forward=phases.statements, backward=())
    residuals = (array for step in phases.backward for array in inputs_of(step))
    forward = tuple(overwriter.block(phases.forward, {*phases.slots, *residuals}))
    backward = tuple(overwriter.block(phases.backward, phases.slots))
    return drop_unused(replace(phases, forward=forward, backward=backward))  # a fill may now have only copies
