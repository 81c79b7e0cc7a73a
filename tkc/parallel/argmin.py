"""Moves the search for an argmin, which a gradient needs, to the pass that finds the minimum anyway.

    y = min[i](x[i]);  later, at = argmin[i](x[i])          y = min[i](x[i]);  at = argmin[i](x[i]), which fuse

Precondition: the search and the `min` or `max` have the same terms, filter, rank and extents.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkc.ir import build
from tkc.ir.canonical import canonical, free_in_order
from tkc.ir.nodes import Array, Define, Expr, Reduce, Step, outputs_of
from tkc.ir.walk import inputs_of, substitute
from tkc.parallel.program import Phases
from tkc.prepare.hoist import extremum_of


def fuse_argmin(phases: Phases) -> Phases:
    searches = _searches(phases.backward)
    ahead: dict[Array, Step] = {}
    for statement in phases.forward:
        ahead[outputs_of(statement)[0]] = statement
        if not isinstance(statement, Define) or not (value := _whole_reducer(statement, "min", "max")):
            continue
        value = _nested(value)
        search = searches.get((canonical(value), _extents(statement, value)))
        if search and search.array not in ahead and (written := _whole_reducer(search, "argmin", "argmax")):
            names = dict(zip(free_in_order(written), free_in_order(value), strict=True))
            argmin = substitute(written, names, frozenset(statement.indices))
            assert isinstance(argmin, Reduce)
            ahead[statement.array] = replace(statement, value=extremum_of(argmin))
            ahead[search.array] = Define(search.array, tuple(names[index] for index in search.indices), argmin)
            ahead |= _followers(search, phases.backward)
    backward = tuple(statement for statement in phases.backward if outputs_of(statement)[0] not in ahead)
    return replace(phases, forward=tuple(ahead.values()), backward=backward)


def _nested(node: Reduce) -> Reduce:
    """A minimum over several indices as a minimum of minima."""
    if len(node.loops) == 1 or node.condition is not build.TRUE or node.rank:
        return node
    return replace(node, loops=node.loops[:1], body=_nested(replace(node, loops=node.loops[1:])))


def _followers(search: Define, statements: Sequence[Step]) -> dict[Array, Step]:
    """The searches within the row that `search` picks, whose terms are then still at hand."""
    known, found = {search.array, *inputs_of(search)}, dict[Array, Step]()
    for one in (one for one in statements if isinstance(one, Define) and one is not search):
        is_alike = (one.array.type, one.array.shape) == (search.array.type, search.array.shape)
        if is_alike and search.array in inputs_of(one) and known.issuperset(inputs_of(one)):
            known.add(one.array)
            found[one.array] = one
    return found


def _whole_reducer(statement: Define, *ops: str) -> Reduce | None:
    """The statement's value, if that is one of these reducers and differs along every axis."""
    value = statement.value
    return value if isinstance(value, Reduce) and value.op in ops and value.free == set(statement.indices) else None


def _searches(statements: Sequence[Step]) -> dict[tuple[Expr, tuple[Expr, ...]], Define]:
    """The statements that find an argmin, by the `min` or `max` that it belongs to and its extents."""
    searches: dict[tuple[Expr, tuple[Expr, ...]], Define] = {}
    for statement in statements:
        if isinstance(statement, Define) and (search := _whole_reducer(statement, "argmin", "argmax")):
            values = [value := extremum_of(search)]
            if isinstance(value.body, Reduce) and value.body.op == value.op:
                values.append(replace(value, body=_nested(value.body)))
            searches |= {(canonical(one), _extents(statement, one)): statement for one in values}
    return searches


def _extents(statement: Define, value: Expr) -> tuple[Expr, ...]:
    extents = dict(zip(statement.indices, statement.array.shape, strict=True))
    return tuple(extents[index] for index in free_in_order(value))
