"""Writes a loop's new state over the old one, where that spares the second buffer.

    for t: y[i] = f(x[i]); swap x and y         ->  for t: x[i] = f(x[i])

Precondition: one nest writes the new state, and no later one reads the old. If that nest reads it, it has no reducer,
and only the one store does, at the element that it writes.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import are_equal
from ..graph.nodes import Buffer, Nest, Node, graph_nodes, loads_of
from ..graph.rewrite import transform, with_detail
from ..schedule.steps import TracedNest
from ..trace.loops import Traced, TracedLoop, nests_in


def may_overwrite(nest: Nest, entry: Buffer, exit_: Buffer) -> bool:
    if loads_of(exit_, nest.effects):
        return False
    if not loads_of(entry, nest.effects):
        return True
    store, *others = sorted(nest.effects, key=lambda effect: effect.buffer is not exit_)
    if any(effect.buffer is exit_ for effect in others) or loads_of(entry, others) or store.axes:
        return False
    is_plain = not any(node.is_reducer for node in graph_nodes(nest.effects))
    return is_plain and all(are_equal(load.offset, store.offset) for load in loads_of(entry, [store]))


def written_in_place(body: Sequence[Traced], entry: Buffer, exit_: Buffer) -> list[Traced] | None:
    """The body with `entry` in place of `exit_`, if that changes nothing. No other carry may have either."""
    writers = (
        n for n, item in enumerate(body) for one in nests_in([item]) for e in one.nest.effects if e.buffer is exit_
    )
    if (first := next(writers, None)) is None or any(isinstance(item, TracedLoop) for item in body[first:]):
        return None
    writer, *later = nests_in(body[first:])
    if not may_overwrite(writer.nest, entry, exit_):
        return None
    if any(loads_of(entry, one.nest.effects) or any(e.buffer is entry for e in one.nest.effects) for one in later):
        return None

    def moved(traced: TracedNest) -> TracedNest:
        def rule(node: Node) -> Node:
            if node.op == "load" and node.buffer in (entry, exit_):
                return with_detail(node, buffer=entry, volatile=node.detail.volatile or node.buffer is entry)
            return with_detail(node, target=entry) if node.is_binder and node.buffer is exit_ else node

        return traced._replace(nest=traced.nest._replace(effects=transform(traced.nest.effects, rule)))

    return [*body[:first], *map(moved, (writer, *later))]
