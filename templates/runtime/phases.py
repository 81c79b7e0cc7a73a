"""Unrolls the phases of an axis that is divided by a small number, as in the adjoint of a strided read.

With `h = 2 * a + 1`, `h // 2` is `a` and `h % 2` is 1: gathers become plain reads, and tests fold away.
"""

from __future__ import annotations

from .graph import (
    ALWAYS,
    NOUGHT,
    SMALL_EXTENT,
    Axis,
    Nest,
    Node,
    compute,
    constant,
    graph_nodes,
    is_known,
    rebind,
    strides_of,
    substituted,
    transform,
)
from .guards import with_tail_guard
from .tiling import steps_over

DIVISIONS = ("floordiv", "quotient", "mod", "remainder")
MOST_PHASES = 16  # stores in the unrolled nest


def is_small_division(node: Node) -> bool:
    return node.op in DIVISIONS and node.dtype == "int64" and node.args[1].op == "const" and 2 <= node.args[1].low <= 4


def with_phases_unrolled(nest: Nest) -> Nest:
    if any(effect.op != "store" or effect.volatile or effect.detail.axes for effect in nest.effects):
        return nest
    for node in filter(is_small_division, graph_nodes(nest.effects)):
        period = node.args[1].low
        for axis, stride in strides_of(node.args[0]).items():
            is_free = axis in nest.outer and axis.kind == "loop" and axis.extent > SMALL_EXTENT // 2
            if is_free and stride in (1, -1) and len(node.free) == 1 and len(nest.effects) * period <= MOST_PHASES:
                return with_phases_unrolled(in_phases(nest, axis, period))
    return nest


def in_phases(nest: Nest, axis: Axis, period: int) -> Nest:
    cycle, effects = Axis(axis.detail, steps_over(axis.extent, period)), []
    for phase in range(period):
        index = compute("add", compute("mul", cycle, period), phase)
        inside = compute("lt", index, axis.count)
        guarded = nest.effects if inside is ALWAYS else with_tail_guard(nest.effects, axis, inside)
        effects += [rebind(effect, (), mask=inside) for effect in substituted(guarded, {axis: index})]
    outer = tuple(cycle if other is axis else other for other in nest.outer)
    return Nest(nest.name, outer, transform(effects, without_division))


def without_division(node: Node) -> Node:
    if not is_small_division(node):
        return node
    dividend, period = node.args[0], node.args[1].low
    strides = strides_of(dividend)
    (start,) = substituted([dividend], dict.fromkeys(strides, NOUGHT))
    if not is_known(start) or any(stride is None or stride % period for stride in strides.values()):
        return node
    if node.op in ("mod", "remainder"):
        return constant(start.low % period)
    result = compute("floordiv", start, period)
    for axis, stride in strides.items():
        result = compute("add", result, compute("mul", axis, (stride or 0) // period))
    return result
