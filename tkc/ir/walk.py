"""Traversal and substitution."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from itertools import count
from typing import TypeVar
from weakref import WeakKeyDictionary

from tkc.ir import build
from tkc.ir.nodes import (
    Apply,
    Array,
    Carry,
    Counter,
    Expr,
    For,
    Index,
    Kernel,
    Loop,
    Read,
    Reduce,
    Select,
    Statement,
    Step,
    Update,
    bounds_of,
    every_step,
    leaves,
    outputs_of,
)

_Item = TypeVar("_Item", bound=Hashable)
_Place = tuple[Expr, tuple[Loop, ...]]  # a node, and the loops of the reducers around it
_Fact = TypeVar("_Fact")


def per_node(function: Callable[[Expr], _Fact]) -> Callable[[Expr], _Fact]:
    """Remembers a fact about each node for as long as the node lives."""
    facts: WeakKeyDictionary[Expr, _Fact] = WeakKeyDictionary()

    @wraps(function)
    def remembered(node: Expr) -> _Fact:
        if node not in facts:
            facts[node] = function(node)
        return facts[node]

    return remembered


@per_node
def reads_data(value: Expr) -> bool:
    """Whether the value needs an array or a reducer. If not, it is safe and cheap to compute anywhere."""
    return isinstance(value, Read | Reduce) or any(map(reads_data, value.children))


@per_node
def is_static(expr: Expr) -> bool:
    """Whether the value follows from sizes and indices alone, with no array, reducer, chance or floating point."""
    return not (is_data(expr) or expr.type.is_float) and all(map(is_static, expr.children))


def is_data(node: Expr) -> bool:
    """Whether nothing about its value follows from its operands."""
    return isinstance(node, Read | Reduce) or (isinstance(node, Apply) and node.op in ("philox", "choose"))


@per_node
def uses_counter(value: Expr) -> bool:
    return isinstance(value, Counter) or any(map(uses_counter, value.children))


def is_fixed(value: Expr) -> bool:
    """Whether the value is made of sizes and literals alone, as an extent must be."""
    return is_static(value) and not value.free and not uses_counter(value)


@per_node
def holds_reducer(value: Expr) -> bool:
    return isinstance(value, Reduce) or any(map(holds_reducer, value.children))


def holds_checked_read(*values: Expr) -> bool:
    return any(isinstance(node, Read) and node.checked for node in nodes(*values))


def reachable(roots: Iterable[_Item], below: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """Each distinct item once, parents first and from left to right, going only where `below` leads."""
    pending, seen = list(roots)[::-1], set()
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            yield item
            pending += list(below(item))[::-1]


def nodes(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, children first."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    unvisited = [iter(roots)]
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                if children := node.children:
                    path.append(node)
                    unvisited.append(iter(children))
                    break
                yield node
        else:
            unvisited.pop()
            if path:
                yield path.pop()


def with_children(node: Expr, children: Sequence[Expr]) -> Expr:
    """`node` over other children of the same types."""
    if tuple(children) == node.children:
        return node
    match node:
        case Read():
            return Read(node.array, tuple(children), node.checked)
        case Apply(op="cast"):
            return build.cast(children[0], node.type)
        case Apply():
            return build.apply(node.op, *children)
        case Select():
            return build.select(*children)
    assert isinstance(node, Reduce)
    loops = [Loop(loop.index, *children[2 * n : 2 * n + 2]) for n, loop in enumerate(node.loops)]
    condition, body, *rank = children[2 * len(loops) :]
    return build.reduce(node.op, loops, body, condition, rank[0] if rank else None, node.ordered)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, bottom up. It must not bring in indices that a reducer above binds."""
    done: dict[Expr, Expr] = {}
    for node in nodes(root):
        done[node] = rule(with_children(node, [done[child] for child in node.children]))
    return done[root]


def replaced(root: Expr, new: Mapping[Expr, Expr]) -> Expr:
    """With other values for whole nodes. Unlike `substitute`, it renames no reducer's index."""
    return rewrite(root, lambda node: new.get(node, node))


def fresh_name(stem: str, taken: Container[str]) -> str:
    return stem if stem not in taken else next(name for n in count(2) if (name := f"{stem}{n}") not in taken)


def index_names(*roots: Expr) -> set[str]:
    """The names of all indices below `roots`, bound or free."""
    found = list(nodes(*roots))
    bound = {loop.index.name for node in found if isinstance(node, Reduce) for loop in node.loops}
    return bound | {node.name for node in found if isinstance(node, Index)}


def substitute(root: Expr, values: Mapping[Index, Expr], avoid: frozenset[Index] = frozenset()) -> Expr:
    """Replace free indices, all at once. Reducers that bind an index of `values` or `avoid` are renamed."""
    values = {index: value for index, value in values.items() if index in root.free}
    avoid = avoid.union(root.free - values.keys(), *(value.free for value in values.values()))
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if isinstance(node, Index):
                done[node] = values.get(node, node)
            elif isinstance(node, Reduce):
                done[node] = visit_reducer(node)
            else:
                done[node] = with_children(node, [visit(child) for child in node.children])
        return done[node]

    def visit_reducer(node: Reduce) -> Expr:
        inner, taken, loops = {index: values.get(index, index) for index in node.free}, avoid, []
        for loop in node.loops:
            index = Index(fresh_name(loop.index.name, {index.name for index in taken}))
            loops.append(Loop(index, substitute(loop.start, inner, taken), substitute(loop.stop, inner, taken)))
            inner[loop.index], taken = index, taken | {index}
        body, condition = substitute(node.body, inner, taken), substitute(node.condition, inner, taken)
        return build.reduce(node.op, loops, body, condition, node.rank and visit(node.rank), node.ordered)

    return visit(root)


def expressions(statement: Statement) -> tuple[Expr, ...]:
    if not isinstance(statement, Update):
        return (statement.value,)
    return (*bounds_of(statement.loops), statement.condition, *statement.subscripts, statement.value)


def reads_under_reducers(statement: Statement) -> Iterator[tuple[Read, tuple[Loop, ...]]]:
    """Each of its reads, with the loops of the reducers around it."""

    def below(place: _Place) -> Iterator[_Place]:
        node, loops = place
        return ((child, (*loops, *node.loops) if isinstance(node, Reduce) else loops) for child in node.children)

    roots: list[_Place] = [(root, ()) for root in expressions(statement)]
    return ((node, loops) for node, loops in reachable(roots, below) if isinstance(node, Read))


def map_expressions(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    if not isinstance(statement, Update):
        return replace(statement, value=change(statement.value))
    return replace(
        statement,
        loops=tuple(Loop(loop.index, change(loop.start), change(loop.stop)) for loop in statement.loops),
        condition=change(statement.condition),
        subscripts=tuple(map(change, statement.subscripts)),
        value=change(statement.value),
    )


def loops_of(statement: Statement) -> tuple[Loop, ...]:
    return statement.loops if isinstance(statement, Update) else build.loops_over(statement.array, statement.indices)


def arrays_in(*roots: Expr) -> list[Array]:
    return list(dict.fromkeys(node.array for node in nodes(*roots) if isinstance(node, Read)))


def all_expressions(steps: Iterable[Step]) -> list[Expr]:
    return [root for statement in leaves(steps) for root in expressions(statement)]


def inputs_of(step: Step) -> list[Array]:
    """The other arrays that a step needs."""
    if isinstance(step, For):
        return list(dict.fromkeys([*(carry.initial for carry in step.carries), *invariants_of(step)]))
    found = [step.previous] if isinstance(step, Update) else []
    return [array for array in dict.fromkeys(found + arrays_in(*expressions(step))) if array != step.array]


def invariants_of(loop: For) -> list[Array]:
    """The arrays from outside that its steps read."""
    inside = (*loop.test, *loop.body)
    own = {*(carry.entry for carry in loop.carries), *(array for step in inside for array in outputs_of(step))}
    found = [*(array for step in inside for array in inputs_of(step)), *(carry.exit for carry in loop.carries)]
    return [array for array in dict.fromkeys(found) if array not in own]


def sources(steps: Iterable[Step]) -> dict[Array, list[Array]]:
    """For each array that the steps write, those that it is made from. Through a loop's carries this has cycles."""
    found: dict[Array, list[Array]] = {}
    for step in every_step(steps):
        if not isinstance(step, For):
            found[step.array] = inputs_of(step)
            continue
        for carry in step.carries:
            found[carry.entry] = [carry.initial, carry.exit, *filter(None, [step.condition])]
            found[carry.final] = [carry.entry]
    return found


def dependents(arrays: Iterable[Array], made_from: Mapping[Array, Iterable[Array]]) -> set[Array]:
    """The arrays, and all that is made from them."""
    users: dict[Array, list[Array]] = {}
    for array, inputs in made_from.items():
        for source in inputs:
            users.setdefault(source, []).append(array)
    return set(reachable(arrays, lambda array: users.get(array, ())))


def needed_for(arrays: Iterable[Array], steps: Sequence[Step]) -> list[Step]:
    """A loop keeps only the carries and the statements that are needed."""
    made_from = sources(steps)
    live = set(reachable(arrays, lambda array: made_from.get(array, ())))

    def kept(block: Sequence[Step]) -> Iterator[Step]:
        for step in block:
            if not isinstance(step, For):
                yield from [step] if step.array in live else []
            elif carries := tuple(carry for carry in step.carries if carry.entry in live):
                yield replace(step, carries=carries, body=tuple(kept(step.body)), test=tuple(kept(step.test)))

    return list(kept(steps))


def without_dead_statements(kernel: Kernel) -> Kernel:
    return replace(kernel, statements=tuple(needed_for(kernel.results, kernel.statements)))


def map_blocks(loop: For, change: Callable[[Sequence[Step]], Iterable[Step]]) -> For:
    return replace(loop, test=tuple(change(loop.test)), body=tuple(change(loop.body)))


def map_statements(steps: Iterable[Step], change: Callable[[Statement], Statement]) -> tuple[Step, ...]:
    return tuple(
        map_blocks(step, lambda block: map_statements(block, change)) if isinstance(step, For) else change(step)
        for step in steps
    )


def reading(root: Expr, new: Mapping[Array, Array]) -> Expr:
    """With reads of other arrays."""
    return rewrite(
        root,
        lambda node: replace(node, array=new[node.array]) if isinstance(node, Read) and node.array in new else node,
    )


def with_arrays_renamed(step: Step, new: Mapping[Array, Array]) -> Step:
    """Wherever they are written or read."""
    if not new:
        return step
    if isinstance(step, For):
        versions = ((carry.initial, carry.entry, carry.exit, carry.final) for carry in step.carries)
        carries = tuple(Carry(*(new.get(array, array) for array in arrays)) for arrays in versions)
        step = map_blocks(step, lambda block: (with_arrays_renamed(inner, new) for inner in block))
        return replace(step, carries=carries, condition=step.condition and new.get(step.condition, step.condition))
    step = map_expressions(step, lambda root: reading(root, new))
    if isinstance(step, Update):
        step = replace(step, previous=new.get(step.previous, step.previous))
    return replace(step, array=new.get(step.array, step.array))
