"""Finds the frame of a resident loop: the axes that its statements have in common, and along which it is cut up.

    h[b, d, n] = ...; y[p, q] = sum[r](h[p, q, r])      ->  h[b, d, n] = ...; y[b, d] = sum[n](h[b, d, n])

The frame is the axes of the loop's heaviest term. Any other axis joins the one that subscripts the same arrays in the
same place. An axis that joins none is unrolled if it is short.

Precondition: none, since this only renames axes; `usage.py` finds out afterwards who touches what. A reducer keeps its
own axes if it needs their order, or if threads might not all reach it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ...graph.affine import affine
from ...graph.nodes import Axis, Node, graph_nodes, in_order, is_access, is_rectangular, nominal_volume, volume
from ...graph.rewrite import with_fields
from ...sizes.symbolic import formula_of
from .body import Item, Statement, dense_offset, map_statements, with_repeats

MOST_UNROLLED = 16  # points of the axes that are in no frame


def points_of(axes: Iterable[Axis]) -> list[Axis]:
    """Those that count no steps."""
    return in_order(axis for axis in axes if axis.kind != "scan")


class Axes:
    """The axes of one statement that may join the frame."""

    def __init__(self, statement: Statement) -> None:
        nodes = list(graph_nodes(statement.effects))
        binders = [node for node in nodes if node.is_binder and node.axes]
        is_even = all(axis.exact for node in binders for axis in node.axes)
        fixed = {axis for node in binders if not (is_even and may_be_shared(node)) for axis in node.axes}
        inner = in_order({axis for node in binders for axis in node.axes if axis.extent > 1} - fixed)
        self.movable = [*statement.axes, *inner]
        self.scopes = [list(statement.axes), *(points_of(node.free.union(node.axes)) for node in binders)]
        self.places: dict[Axis, set[object]] = defaultdict(set)  # each is an array and a stride
        for access in filter(is_access, nodes):
            for axis, stride in affine(dense_offset(access)).rough_strides.items():
                self.places[axis] |= {(access.buffer, formula_of(stride))} if stride else set()

    def matches(self, known: Mapping[object, set[Axis]], frame: Sequence[Axis]) -> tuple[int, dict[Axis, Axis]]:
        """The best evidence first. No two axes of one scope get the same."""
        votes = Counter(
            (axis, like)
            for axis in self.movable
            for like in frame
            for place in self.places[axis]
            if like.extent == axis.extent and like in known.get(place, ())
        )
        found: dict[Axis, Axis] = {}
        for (axis, like), _ in votes.most_common():
            taken = {found.get(other) for scope in self.scopes if axis in scope for other in scope}
            if axis not in found and like not in taken:
                found[axis] = like
        return sum(axis in found for axis in self.scopes[0]) - len(self.scopes[0]), found


def may_be_shared(node: Node) -> bool:
    is_plain = node.op in ("sum", "prod", "min", "max") and is_rectangular(node)
    return is_plain or (node.is_arg_reducer and len(node.axes) == 1 and not node.detail.ordered)


def framed(body: Sequence[Item]) -> tuple[list[Axis], list[Item]]:
    repeats = dict(with_repeats(body))
    axes = {statement: Axes(statement) for statement in repeats}
    scopes = [(one, [a for a in scope if a in own.movable]) for one, own in axes.items() for scope in own.scopes]
    heaviest, scope = max(scopes, key=lambda pair: repeats[pair[0]] * nominal_volume(pair[1]))
    frame = [axis.twin() for axis in scope]
    known: dict[object, set[Axis]] = defaultdict(set)
    done: dict[Statement, Statement] = {}

    def learn(statement: Statement, names: Mapping[Axis, Axis]) -> None:
        for axis, like in names.items():
            for place in axes[statement].places[axis]:
                known[place].add(like)

    seed = dict(zip(scope, frame, strict=True))
    learn(heaviest, seed)
    while waiting := [one for one in repeats if one not in done]:
        options = {one: axes[one].matches(known, frame) for one in waiting}
        best = heaviest if not done else max(waiting, key=lambda one: options[one][0])
        names = options[best][1] if done else with_seed(axes[best], seed, options[best][1])
        learn(best, names)
        done[best] = with_short_axes_unrolled(with_axes_renamed(best, names), frame)
    return frame, map_statements(body, lambda statement: [done[statement]])


def with_seed(axes: Axes, seed: Mapping[Axis, Axis], matches: Mapping[Axis, Axis]) -> dict[Axis, Axis]:
    names = dict(seed)
    for axis, like in matches.items():
        if like not in {names.get(other) for scope in axes.scopes if axis in scope for other in scope}:
            names.setdefault(axis, like)
    return names


def with_axes_renamed(statement: Statement, names: Mapping[Axis, Axis]) -> Statement:
    def rule(node: Node) -> Node:
        if not node.is_binder or names.keys().isdisjoint(node.axes):
            return node
        counts = [names[a].count if a in names else count for a, count in zip(node.axes, node.counts, strict=True)]
        return with_fields(node, axes=[names.get(axis, axis) for axis in node.axes], counts=counts)

    given: dict[Node, Node] = dict(names.items())
    return statement.rewritten(rule, given)._replace(axes=tuple(names.get(axis, axis) for axis in statement.axes))


def with_short_axes_unrolled(statement: Statement, frame: Sequence[Axis]) -> Statement:
    """Subscripts then become constants, which registers need. A statement with longer axes of its own is spread."""
    binders = [node for node in graph_nodes(statement.effects) if node.is_binder and node.axes]
    own = [axis for axis in statement.axes if axis not in frame]
    is_spread = volume(own) > MOST_UNROLLED
    short, long = set() if is_spread else set(own), set[Axis]()
    for node in binders:
        inner = [axis for axis in points_of(node.free.union(node.axes)) if axis not in frame]
        is_short = node.is_reducer and all(axis.exact for axis in inner) and volume(inner) <= MOST_UNROLLED
        (short if is_short else long).update(set(node.axes).difference(frame))
    for node in binders:  # a reducer is unrolled whole or not at all, to keep the order of its terms
        long.update(node.axes if long.intersection(node.axes) else ())
    names = {axis: axis.twin("unrolled") for axis in in_order(short - long)}
    return with_axes_renamed(statement, names)._replace(is_spread=is_spread)
