"""Traversal and substitution."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Expr, Index, Kernel, Loop, Read, Reduce, Select, Statement, Update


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
    bounds = (bound for loop in statement.loops for bound in (loop.start, loop.stop))
    return (*bounds, statement.condition, *statement.subscripts, statement.value)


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


def inputs_of(statement: Statement) -> list[Array]:
    """The other arrays that a statement needs."""
    found = [statement.previous] if isinstance(statement, Update) else []
    return [array for array in dict.fromkeys(found + arrays_in(*expressions(statement))) if array != statement.array]


def without_dead_statements(kernel: Kernel) -> Kernel:
    live, kept = set(kernel.results), []
    for statement in reversed(kernel.statements):
        if statement.array in live:
            live.update(inputs_of(statement))
            kept.append(statement)
    return replace(kernel, statements=tuple(reversed(kept)))
