"""Splits an axis that is divided by a constant, as in the adjoint of a strided read, by its residues.

With `h = 2 * a + 1`, `h // 2` is `a` and `h % 2` is 1: gathers become plain reads, and tests fold away.

    y[h] = x[h // 2]  ->  y[2 * a] = x[a]; y[2 * a + 1] = x[a], where that exists

Precondition: the nest only stores single elements, and the divisor is known and positive. A division folds only if the
divisor divides every stride of its dividend; an axis is cut into blocks only if it divides the extent.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce

from ..graph.affine import affine
from ..graph.arithmetic import compute, conditions_of, conjoin, separable_sum
from ..graph.build import load_node, rebind, reducer
from ..graph.guards import with_tail_guard
from ..graph.nodes import (
    FALSE,
    SMALL_EXTENT,
    TRUE,
    Axis,
    Nest,
    Node,
    constant,
    graph_nodes,
    is_known,
    is_rectangular,
    is_safe_load,
    volume,
)
from ..graph.rewrite import at_origin, substituted, transform
from ..graph.terms import linear_terms
from ..schedule.schedule import ceil_div
from ..tuning import Tuning

DIVISIONS = ("floordiv", "quotient", "mod", "remainder")


def is_small_division(node: Node, tuning: Tuning) -> bool:
    return (
        node.op in DIVISIONS
        and node.dtype == "int64"
        and node.right.op == "const"
        and 2 <= node.right.low <= tuning.longest_unrolled_period
    )


def with_divided_axes_split(nest: Nest, tuning: Tuning) -> Nest:
    if any(effect.op != "store" or effect.volatile or effect.axes for effect in nest.effects):
        return nest
    for node in (node for node in graph_nodes(nest.effects) if is_small_division(node, tuning)):
        period = node.right.low
        for axis, stride in affine(node.left).strides.items():
            is_free = axis in nest.outer and axis.kind == "loop" and axis.extent > SMALL_EXTENT // 2
            if (
                is_free
                and stride in (1, -1)
                and len(node.free) == 1
                and len(nest.effects) * period <= tuning.most_unrolled_stores
            ):
                return with_divided_axes_split(unrolled_by_period(nest, axis, period, tuning), tuning)
    for node in (node for node in graph_nodes(nest.effects) if node.op in ("quotient", "remainder")):
        divisor = node.right
        for axis in (axis for axis in nest.outer if axis is node.left and axis.kind == "loop" and is_known(divisor)):
            if tuning.longest_unrolled_period < divisor.low < axis.extent and axis.extent % divisor.low == 0:
                return with_divided_axes_split(in_blocks(nest, axis, divisor), tuning)
    return nest


def in_blocks(nest: Nest, axis: Axis, period: Node) -> Nest:
    """Gives the quotient and the remainder an axis each, where the residues are too many to unroll."""
    block, residue = Axis(axis.name, axis.extent // period.low), Axis(f"{axis.name} residue", period.low)
    index = compute("add", compute("mul", block, period), residue)
    effects = substituted(nest.effects, {axis: index})

    def blocks_in(node: Node) -> Node | None:
        """The number of its block, for an integer that is the index plus a multiple of the period."""
        terms = linear_terms(node) if node.dtype == "int64" and node.magnitude < 2**62 else {}
        shift, rest = divmod(terms.pop(None, 0), period.low)
        return compute("add", block, shift) if terms == {block: period.low, residue: 1} and not rest else None

    def rule(node: Node) -> Node:
        if node.op in DIVISIONS and is_known(node.right) and node.right.low == period.low:
            number = blocks_in(node.left)
            return node if not number else residue if node.op in ("mod", "remainder") else number
        is_bound = node.op in ("lt", "ge") and is_known(node.right)
        number = blocks_in(compute("sub", *node.args)) if is_bound else None
        return compute(node.op, number, 0) if number else node

    outer = [part for other in nest.outer for part in ((block, residue) if other is axis else (other,))]
    return Nest(nest.name, tuple(outer), transform(effects, rule))


def unrolled_by_period(nest: Nest, axis: Axis, period: int, tuning: Tuning) -> Nest:
    """Gives the nest a store for each residue of the axis, in which the divisions fold."""
    cycle, effects = Axis(axis.name, ceil_div(axis.extent, period)), []
    whole: set[Node] = set()  # what the residues that never pass the end evaluate, which needs no guard in the others
    for residue in range(period):
        index = compute("add", compute("mul", cycle, period), residue)
        inside = compute("lt", index, axis.count)
        own = transform(substituted(nest.effects, {axis: index}), partial(with_division_folded, tuning=tuning))
        own = transform(own, partial(without_dead_terms, tuning=tuning))
        if inside is TRUE:
            whole.update(graph_nodes(own))
        else:
            own = with_tail_guard(own, cycle, inside, safe=whole)
        effects += [rebind(effect, (), mask=inside) for effect in own]
    return Nest(nest.name, tuple(cycle if other is axis else other for other in nest.outer), tuple(effects))


def without_dead_terms(node: Node, tuning: Tuning) -> Node:
    """Writes out the short axes of a filtered sum: for one residue, the filter rules some of their terms out."""
    if node.op != "sum" or not is_rectangular(node):
        return node
    term, _, mask = node.term, node.position, node.mask
    tests = [test.free for test in conditions_of(mask)]
    short = [
        axis for axis in node.axes if axis.extent <= tuning.longest_unrolled_period and any(axis in t for t in tests)
    ]
    if (
        not short
        or volume(short) > tuning.most_unrolled_stores
        or any(is_small_division(part, tuning) for part in graph_nodes([mask]))
    ):
        return node
    terms = []
    for point in itertools.product(*(range(axis.extent) for axis in short)):
        value, holds = substituted([term, mask], dict(zip(short, map(constant, point), strict=True)))
        (value,) = transform([value], partial(unguarded, tests=conditions_of(holds)))
        if holds is not FALSE:
            terms.append(compute("select", holds, value, constant(0, node.dtype)))
    total = reduce(separable_sum, terms) if terms else constant(0, node.dtype)
    return reducer("sum", [axis for axis in node.axes if axis not in short], total)


def unguarded(node: Node, tests: Sequence[Node]) -> Node:
    """A read that can no longer stray, without the tests that its term is under anyway."""
    if node.op != "load" or not is_safe_load(node):
        return node
    return load_node(node.detail, node.offset, conjoin(*(t for t in conditions_of(node.mask) if t not in tests)))


def with_division_folded(node: Node, tuning: Tuning) -> Node:
    """Folds a quotient or a remainder whose divisor divides every stride of its dividend."""
    if not is_small_division(node, tuning):
        return node
    dividend, period = node.left, node.right.low
    strides = affine(dividend).strides
    start = at_origin(dividend, strides)
    if not is_known(start) or any(stride is None or stride % period for stride in strides.values()):
        return node
    if node.op in ("mod", "remainder"):
        return constant(start.low % period)
    result = compute("floordiv", start, period)
    for axis, stride in strides.items():
        result = compute("add", result, compute("mul", axis, (stride or 0) // period))
    return result
