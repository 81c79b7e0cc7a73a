"""Decides what is stored: cheap temporaries are recomputed where read, and winners are found with their values.

    t[i] = a[i] * b[i];  y[i] = exp(t[i])                   y[i] = exp(a[i] * b[i])
    y = min[i](x[i]);  later, at = argmin[i](x[i])          both in one pass

Preconditions: a temporary is inlined whole, with its conversions, and in all its readers or in none, so that they agree
on its bits. No read of it is checked, and its own checks do not move under a condition. A search joins a `min` or `max`
with the same terms, filter, rank and extents. An update overwrites an array only if nothing else reads that.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.canonical import canonical, free_in_order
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
    nodes,
    reachable,
    rewrite,
    substitute,
)
from tkc.prepare.hoist import value_of_winner

_MOST_RECOMPUTED = 120  # additions; reading and writing an array costs about as much
_LARGEST_INLINED = 300  # nodes; without a limit, a chain of n statements takes n * n steps to inline


def with_arrays_renamed(statement: Statement, new: Mapping[Array, Array]) -> Statement:
    def rule(node: Expr) -> Expr:
        return replace(node, array=new[node.array]) if isinstance(node, Read) and node.array in new else node

    statement = map_expressions(statement, lambda root: rewrite(root, rule))
    if isinstance(statement, Update):
        statement = replace(statement, previous=new.get(statement.previous, statement.previous))
    return replace(statement, array=new.get(statement.array, statement.array))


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


def with_cheap_temporaries_inlined(statements: Sequence[Statement], kept: Container[Array]) -> list[Statement]:
    """A temporary without a reducer goes into its readers, unless one of them would compute an entry many times."""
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
    return result


def _nested(node: Reduce) -> Reduce:
    """A minimum over several indices as a minimum of minima."""
    if len(node.loops) == 1 or node.condition is not build.TRUE or node.rank:
        return node
    return replace(node, loops=node.loops[:1], body=_nested(replace(node, loops=node.loops[1:])))


def with_winners_beside_values(
    forward: Sequence[Statement], backward: Sequence[Statement]
) -> tuple[list[Statement], list[Statement]]:
    """Move to the forward pass each search for a winner whose value it finds anyway."""
    searches = _searches(backward)
    ahead: dict[Array, Statement] = {}
    for statement in forward:
        ahead[statement.array] = statement
        if not isinstance(statement, Define) or not (value := _whole_reducer(statement, "min", "max")):
            continue
        value = _nested(value)
        search = searches.get((canonical(value), _extents(statement, value)))
        if search and search.array not in ahead and (written := _whole_reducer(search, "argmin", "argmax")):
            names = dict(zip(free_in_order(written), free_in_order(value), strict=True))
            winner = substitute(written, names, frozenset(statement.indices))
            assert isinstance(winner, Reduce)
            ahead[statement.array] = replace(statement, value=value_of_winner(winner))
            ahead[search.array] = Define(search.array, tuple(names[index] for index in search.indices), winner)
            ahead |= _followers(search, backward)
    return list(ahead.values()), [statement for statement in backward if statement.array not in ahead]


def _followers(search: Define, statements: Sequence[Statement]) -> dict[Array, Statement]:
    """The searches within the winning row, whose terms are then still at hand."""
    known, found = {search.array, *inputs_of(search)}, dict[Array, Statement]()
    for one in (one for one in statements if isinstance(one, Define) and one is not search):
        is_alike = (one.array.type, one.array.shape) == (search.array.type, search.array.shape)
        if is_alike and search.array in inputs_of(one) and known.issuperset(inputs_of(one)):
            known.add(one.array)
            found[one.array] = one
    return found


def _whole_reducer(statement: Define, *ops: str) -> Reduce | None:
    """Its value, if that is one of these reducers and differs along every axis."""
    value = statement.value
    return value if isinstance(value, Reduce) and value.op in ops and value.free == set(statement.indices) else None


def _searches(statements: Sequence[Statement]) -> dict[tuple[Expr, tuple[Expr, ...]], Define]:
    """Those that find winners, by the `min` or `max` that they belong to and its extents."""
    searches: dict[tuple[Expr, tuple[Expr, ...]], Define] = {}
    for statement in statements:
        if isinstance(statement, Define) and (search := _whole_reducer(statement, "argmin", "argmax")):
            values = [value := value_of_winner(search)]
            if isinstance(value.body, Reduce) and value.body.op == value.op:
                values.append(replace(value, body=_nested(value.body)))
            searches |= {(canonical(one), _extents(statement, one)): statement for one in values}
    return searches


def _extents(statement: Define, value: Expr) -> tuple[Expr, ...]:
    extents = dict(zip(statement.indices, statement.array.shape, strict=True))
    return tuple(extents[index] for index in free_in_order(value))


def in_place(statements: Sequence[Statement], kept: Container[Array], fresh: Iterator[str]) -> list[Statement]:
    """Afterwards each update continues an array that nothing else needs, and may overwrite it."""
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
    return result
