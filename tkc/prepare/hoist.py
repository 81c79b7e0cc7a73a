"""Gives a nested reducer a statement of its own, so that it is computed once for the value and all gradients.

    y[i, j] = x[i, j] / sum[k](x[i, k])         y_sum[i] = sum[k](x[i, k])
                                                y[i, j] = x[i, j] / y_sum[i]

Only what is small enough to store is hoisted. The rest stays inside its loops, where the runtime
recomputes it or works through it in panels.

Precondition: the reducer's free indices run over a box, and it does not read the array that is being written. It moves
whole, so its arithmetic is unchanged. It leaves the conditions and loops around it behind only if its reads are in
bounds without them. What it then computes in vain is never read, and gets a cotangent of 0 that cancels even infinite
factors.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.canonical import canonical, free_in_order
from tkc.ir.nodes import (
    Array,
    Define,
    Expr,
    For,
    Index,
    Kernel,
    Loop,
    Read,
    Reduce,
    Scan,
    Select,
    Statement,
    Step,
    Update,
    bounds_of,
)
from tkc.ir.scopes import Names, is_certain, is_entered, is_rectangular, step_count
from tkc.ir.storage import is_storable
from tkc.ir.walk import (
    all_expressions,
    arrays_in,
    fresh_name,
    holds_reducer,
    loops_of,
    map_blocks,
    nodes,
    reachable,
    reads_data,
    substitute,
    with_children,
)
from tkc.prepare.logsumexp import total_in


@dataclass(frozen=True)
class Context:
    loops: tuple[Loop, ...] = ()
    conditions: tuple[Expr, ...] = ()
    summed: frozenset[Index] = frozenset()  # the loops that are no axis of what is being written

    def inside(self, loop: Loop, summed: bool = True) -> Context:
        return Context((*self.loops, loop), self.conditions, self.summed | {loop.index} if summed else self.summed)

    def given(self, condition: Expr) -> Context:
        return replace(self, conditions=(*self.conditions, *build.conjuncts(condition)))


class _Stored(NamedTuple):
    array: Array
    places: tuple[int, ...]  # of its axes among the reducer's free indices
    conditions: frozenset[Expr] = frozenset()  # the array holds the reducer only where these are true


_Key = tuple[Expr, tuple[Expr, ...]]  # a reducer up to names, and the bounds of its free indices


def store_reducers(kernel: Kernel) -> Kernel:
    return replace(kernel, statements=tuple(Hoister(kernel, kernel.names).hoisted(kernel.statements)))


class Hoister:
    """Remembers what it has stored, so that later statements read it."""

    stores_terms = False  # also a reducer over several indices that another one sums over

    def __init__(self, kernel: Kernel, taken: Iterable[str], only_repeated: bool = False) -> None:
        """`only_repeated` leaves in place a sum that its statement needs just once."""
        self.only_repeated = only_repeated
        self.kernel, self.taken = kernel, set(taken)
        self.stored: dict[_Key, list[_Stored]] = {}
        self.statements: list[Step] = []

    def hoisted(self, steps: Sequence[Step]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, For):
                result.append(map_blocks(step, self._in_a_loop))
                continue
            self.statements, self.writing, self.done = result, step.array, dict[tuple[Expr, Context], Expr]()
            changed = self._statement(step)
            result.append(changed)
        return result

    def _in_a_loop(self, steps: Sequence[Step]) -> list[Step]:
        """What a loop stores ends with it."""
        outside = self.stored
        self.stored = {key: list(arrays) for key, arrays in outside.items()}
        result, self.stored = self.hoisted(steps), outside
        return result

    def _statement(self, statement: Statement) -> Statement:
        context = Context()
        for loop in loops_of(statement):
            context = context.inside(loop, isinstance(statement, Update) and loop.index not in statement.subscripts)
        if isinstance(statement, Update):
            condition = self._visit(statement.condition, context)
            inside = context.given(condition)
            subscripts = tuple(self._visit(subscript, inside) for subscript in statement.subscripts)
            value = self._visit(statement.value, inside)
            return replace(statement, condition=condition, subscripts=subscripts, value=value)
        value = statement.value
        if isinstance(statement, Scan) or not isinstance(value, Reduce) or value.free != set(statement.indices):
            return replace(statement, value=self._visit(value, context))
        value = self._below(value, context)
        if key := _key(value, context):
            if read := self._found(key, value, context):
                return replace(statement, value=read)
            places = tuple(map(free_in_order(value).index, statement.indices))
            self.stored.setdefault(key, []).append(_Stored(statement.array, places))
        return replace(statement, value=value)

    def _visit(self, node: Expr, context: Context) -> Expr:
        if not holds_reducer(node):
            return node
        if (node, context) not in self.done:
            result = self._below(node, context)
            reducer = self._reducer_to_store(result)
            self.done[node, context] = self._hoisted(result, reducer, context) if reducer else result
        return self.done[node, context]

    def _reducer_to_store(self, node: Expr) -> Reduce | None:
        return node if isinstance(node, Reduce) else None

    def _below(self, node: Expr, context: Context) -> Expr:
        if isinstance(node, Select):
            condition = self._visit(node.condition, context)
            branches = (node.then, condition), (node.otherwise, build.apply("not", condition))
            return build.select(condition, *(self._visit(branch, context.given(holds)) for branch, holds in branches))
        if not isinstance(node, Reduce):
            return with_children(node, [self._visit(child, context) for child in node.children])
        inside = context
        for loop in node.loops:
            inside = inside.inside(loop)
        condition = self._visit(node.condition, inside)
        return replace(node, body=self._visit(node.body, inside.given(condition)), condition=condition)

    def _found(self, key: _Key, node: Expr, context: Context) -> Expr | None:
        order, starts = free_in_order(node), key[1][::2]
        for array, places, conditions in self.stored.get(key, ()):
            if not conditions or conditions <= _conditions_on(node, context):
                return build.read(array, [build.sub(order[place], starts[place]) for place in places])
        return None

    def _hoisted(self, node: Expr, reducer: Reduce, context: Context) -> Expr:
        """`node` is the reducer, or a function of that alone."""
        if node.type.is_weak or self.writing in arrays_in(node) or not (key := _key(node, context)):
            return node
        if read := self._found(key, node, context):
            return read
        own = tuple(loop for loop in context.loops if loop.index in node.free)
        if self.only_repeated and reducer.op == "sum" and len(own) == len(context.loops):
            return node
        shape = tuple(step_count(loop, self.kernel) for loop in own)
        is_a_term = len(own) > 1 and node.free & context.summed and not reducer.op.startswith("arg")
        if (is_a_term and not self.stores_terms) or not is_storable(shape, self.kernel):
            return node
        if (needed := self._needed(reducer, own, context)) is None:
            return node
        name = fresh_name(f"{self.writing.name}_{reducer.op}", self.taken)
        self.taken.add(name)
        array, order = Array(name, node.type, shape), free_in_order(node)
        shifts = {loop.index: build.add(loop.index, loop.start) for loop in own}
        value = substitute(build.select(build.all_of(needed), node, 0), shifts)
        self.statements.append(Define(array, tuple(loop.index for loop in own), value))
        places = tuple(order.index(loop.index) for loop in own)
        self.stored.setdefault(key, []).append(_Stored(array, places, _conditions_on(node, Context((), tuple(needed)))))
        return build.read(array, [build.sub(loop.index, loop.start) for loop in own])

    def _needed(self, node: Reduce, own: tuple[Loop, ...], context: Context) -> list[Expr] | None:
        """The conditions that keep its reads in bounds away from its place; None if they need other indices."""
        others = [loop for loop in context.loops if loop not in own]
        twin = _key(extremum_of(node), context)
        if twin and any(not stored.conditions for stored in self.stored.get(twin, ())):
            return []
        if not (context.conditions or others) or _is_plainly_in_bounds(node, own):
            return []
        if not all(map(is_rectangular, others)) or not all(one.free <= node.free for one in context.conditions):
            return None
        # Shapes are checked only for the loops that run.
        entered = [] if _is_plainly_in_bounds(node, own, trusts_data=True) else map(is_entered, others)
        return [*entered, *context.conditions]


class _TotalHoister(Hoister):
    def _reducer_to_store(self, node: Expr) -> Reduce | None:
        return total_in(node)

    def _hoisted(self, node: Expr, reducer: Reduce, context: Context) -> Expr:
        return super()._hoisted(node, reducer, context) if context.summed else node  # a callee's is stored already


def store_totals(kernel: Kernel) -> Kernel:
    """Gives the logsumexp of each `softmax` a statement of its own, as one that is written out by hand has."""
    if not any(map(total_in, nodes(*all_expressions(kernel.statements)))):
        return kernel
    return replace(kernel, statements=tuple(_TotalHoister(kernel, Names(kernel).taken).hoisted(kernel.statements)))


def _key(node: Expr, context: Context) -> _Key | None:
    loops = {loop.index: loop for loop in context.loops}
    own = [loops[index] for index in free_in_order(node)]
    if not all(map(is_rectangular, own)):
        return None
    return canonical(node), bounds_of(own)


def _conditions_on(node: Expr, context: Context) -> frozenset[Expr]:
    """The conditions in force that use only the node's own indices, in canonical names."""
    conditions = [*(is_entered(loop) for loop in context.loops if is_rectangular(loop)), *context.conditions]
    return frozenset(canonical(condition, like=node) for condition in conditions if condition.free <= node.free)


def extremum_of(node: Reduce) -> Reduce:
    """The `min` or `max` whose position an `argmin` or `argmax` is. Any other reducer is itself."""
    return replace(node, op=node.op.removeprefix("arg"))


_Place = tuple[Expr, tuple[Loop, ...], tuple[Expr, ...]]  # a node, with the loops and the facts around it


def _places_below(place: _Place) -> Iterator[_Place]:
    node, loops, facts = place
    inside = (*loops, *node.loops) if isinstance(node, Reduce) else loops
    for number, child in enumerate(node.children):
        given = build.conjuncts(node.condition) if isinstance(node, Select) and number == 1 else ()
        yield child, inside, (*facts, *given)


def _is_plainly_in_bounds(root: Expr, enclosing: tuple[Loop, ...], trusts_data: bool = False) -> bool:
    """`trusts_data` asks for no new proof of an unchecked subscript that is read from data.

    Unlike `is_safe` it learns nothing from filters. So a gather for an unusual stride, which is safe
    through its filter but slow, stays under its condition.
    """
    start: _Place = root, enclosing, ()
    return all(
        (isinstance(subscript, Index) and Loop(subscript, build.ZERO, extent) in loops)
        or (trusts_data and not node.checked and reads_data(subscript))
        or is_certain(build.within(subscript, 0, extent), loops, facts)
        for node, loops, facts in reachable([start], _places_below)
        if isinstance(node, Read)
        for subscript, extent in zip(node.subscripts, node.array.shape, strict=True)
    )
