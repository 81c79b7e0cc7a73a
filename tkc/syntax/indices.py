"""The free indices of a statement: which they are, and the order of their loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tkc.diagnostics import Problem
from tkc.ir.nodes import Index, Loop
from tkc.syntax import batch, limits, tree
from tkc.syntax.expressions import Drafter
from tkc.syntax.names import Scope
from tkc.syntax.operations import CONSTANTS


def _mentions(root: tree.Node) -> Iterator[tuple[tree.Name, bool]]:
    """The names used as values that no reducer binds, in order, and whether each is in a subscript."""
    pending: list[tuple[tree.Node, frozenset[str], bool]] = [(root, frozenset(), False)]
    while pending:
        node, bound, in_subscript = pending.pop()
        if isinstance(node, tree.Name) and node.text not in bound:
            yield node, in_subscript
        if batch.is_batch_size(node):
            continue
        children = [child for child in node.children() if child is not getattr(node, "name", None)]
        if isinstance(node, tree.Reducer):
            items = (item.item if isinstance(item, tree.Filtered) else item for item in node.items)
            names = (item.name if isinstance(item, tree.Range) else item for item in items)
            bound = bound.union(name.text for name in names if isinstance(name, tree.Name))
        in_subscript = in_subscript or isinstance(node, tree.Subscripted)
        pending += ((child, bound, in_subscript) for child in reversed(children))


def mentioned(root: tree.Node) -> list[str]:
    """The names whose values it uses, but for the built-in constants."""
    return [name.text for name, _ in _mentions(root) if name.text not in CONSTANTS]


def subscript_names(root: tree.Node) -> set[str]:
    return {name.text for name, in_subscript in _mentions(root) if in_subscript}


def implicit_indices(statement: tree.Assignment, scope: Scope) -> list[tree.Name]:
    """The names in subscripts that mean nothing else, and those after `where`, in order of first appearance."""
    alone = {
        subscript.text
        for node in statement.walk()
        if isinstance(node, tree.Subscripted)
        for subscript in node.subscripts
        if isinstance(subscript, tree.Name)
    }
    indices = {name for name in subscript_names(statement) if not scope.has_value(name)} - (CONSTANTS.keys() - alone)
    indices |= {written.name.text for written in statement.ranges} - scope.values.keys()
    mentions = [name for name, _ in _mentions(statement) if name is not statement.reducer]
    first: dict[str, tree.Name] = {}
    for name in (*mentions, *(written.name for written in statement.ranges)):
        if name.text in indices:
            first.setdefault(name.text, name)
    return list(first.values())


def bind_all(names: Sequence[tree.Name], drafter: Drafter, scope: Scope) -> tuple[list[Index], Scope]:
    indices: list[Index] = []
    for name in names:
        index, scope = drafter.bind(name, scope)
        indices.append(index)
        limits.check_indices(len(scope.values), name.span)
    return indices, scope


def written_ranges(statement: tree.Assignment, scope: Scope) -> dict[str, tree.Range]:
    ranges: dict[str, tree.Range] = {}
    for written in statement.ranges:
        name = written.name.text
        if ranges.setdefault(name, written) is not written:
            raise Problem(f"`{name}` has two ranges", written.name.span, "keep one of them")
        if name not in scope.values:
            advice = f"a reducer's range goes in its brackets: `sum[{name} in a:b](...)`"
            raise Problem(f"`{name}` is not a free index of this statement", written.name.span, advice)
    return ranges


def ordered_loops(
    indices: Sequence[Index], ranges: dict[str, tree.Range], drafter: Drafter, scope: Scope
) -> list[Loop]:
    """A loop for each index, in the given order but after those that its bounds use."""
    names = {index: name for name, index in scope.values.items()}
    waiting = {index: Loop(index, *drafter.bounds(ranges.get(names[index]), scope)) for index in indices}
    loops = []
    while waiting:
        ready = next(
            (loop for loop in waiting.values() if (loop.start.free | loop.stop.free).isdisjoint(waiting)), None
        )
        if ready is None:
            name = names[next(iter(waiting))]
            message = f"the range of `{name}` depends on itself"
            raise Problem(message, ranges[name].span, "let one of the ranges use sizes only")
        loops.append(waiting.pop(ready.index))
    return loops
