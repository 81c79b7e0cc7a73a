"""Writes out a short parallel axis whose elements have formulas of their own.

    for n, j in 0:2: dx[n, j] = a(n) if j == 0 else b(n)  ->  for n: dx[n, 0] = a(n); dx[n, 1] = b(n)

The gradient of `x[n, 0]` and `x[n, 1]` is such. Each column would otherwise compute all the formulas.

Precondition: as in `points.py`. The nest only stores, and reads nothing that it writes.
"""

from __future__ import annotations

from ...graph.nodes import Axis, Nest, Node, graph_nodes, volume
from .nests import is_compilable
from .points import MOST_WRITTEN_OUT, is_gather, is_short, with_checks_shared, with_twins_shared, written_out


def with_columns_written_out(nest: Nest) -> Nest:
    columns = [axis for axis in nest.outer if is_short(axis) and picks_formulas(axis, nest)]
    is_plain = nest.is_repeatable and all(effect.op == "store" and not effect.axes for effect in nest.effects)
    if not columns or not is_plain or volume(columns) > MOST_WRITTEN_OUT:
        return nest
    effects = with_checks_shared(with_twins_shared([one for e in nest.effects for one in written_out(e, columns)]))
    outer = tuple(axis for axis in nest.outer if axis not in columns)
    return Nest(nest.name, outer, effects) if is_compilable(effects) else nest


def picks_formulas(axis: Axis, nest: Nest) -> bool:
    """Whether a test of the axis alone stands over a reducer or a gather."""

    def is_costly(node: Node) -> bool:
        return node.is_reducer or (node.op == "load" and is_gather(node))

    choices = (node for node in graph_nodes(nest.effects) if node.op == "select" and node.condition.free == {axis})
    tested = (node for node in choices if node.condition.op == "eq" and node.condition.right.op == "const")
    return any(map(is_costly, graph_nodes(node.then for node in tested)))
