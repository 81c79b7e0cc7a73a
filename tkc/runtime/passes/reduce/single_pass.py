"""Goes through a large array once where a second reducer needs the first one's result, as a variance does its mean.

Each piece of the range has both passes while it is in the cache, about its own mean or peak. Moving the pieces'
results to the common one afterwards loses no accuracy.

    top = max[j](x[j])              peak[p] = max[k](x[p, k]);  weight[p] = sum[k](exp(x[p, k] - peak[p]))
    sum[j](exp(x[j] - top))         top = max[p](peak[p]);  sum[p](weight[p] * exp(peak[p] - top))

Precondition: both reducers take every term of the same box, in any order, and the centre is the same for all terms.
A piece's peak is one of its terms, so its factor overflows only where that term does. A piece's squares about its own
mean are no larger than about any other centre, and what is added to them cannot make them negative or NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...graph.arithmetic import compute, convert
from ...graph.build import reducer
from ...graph.differences import careful_difference, difference_in
from ...graph.nodes import (
    TRUE,
    Axis,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_long_reducer,
    is_rectangular,
    nominal_volume,
    size_node,
    volume,
)
from ...graph.rewrite import replaced, substituted, transform, with_args
from ...schedule.nest_stats import NestStats
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from ...sizes.symbolic import surely_divides


class DependentReducers(NamedTuple):
    first: Node  # a sum or a maximum of the terms
    second: Node  # the sum of their squares, or of their exponentials, about `centre`
    centre: Node


def dependent_reducers(stats: NestStats) -> DependentReducers | None:
    plain = [n for n in stats.top if is_long_reducer(n) and is_rectangular(n) and n.mask is TRUE and not n.volatile]
    for second in (node for node in plain if node.op == "sum" and "float" in node.dtype):
        term = second.term
        op = "max" if term.op == "exp" else "sum" if term.op == "mul" and term.left is term.right else None
        gap = difference_in(term.operand) if op == "max" else term.left if op else None
        if op and gap and gap.op == "sub":
            value, centre = gap.args
            first = reducer(op, second.axes, value)
            if first in plain and first in graph_nodes([centre]) and is_own_centre(centre, first):
                return DependentReducers(first, second, centre)
    return None


def is_own_centre(centre: Node, first: Node) -> bool:
    """Whether the centre is the terms' own scaled sum, or their peak, which may be replaced where not finite."""
    if not centre.free.isdisjoint(first.axes):
        return False
    if first.op == "max":
        return centre is first or (centre.op == "select" and centre.then is first and centre.otherwise.op == "const")
    centre = centre.operand if centre.op == "rounded" else centre
    return (centre.op == "div" and centre.left is first) or (centre.op == "mul" and first in centre.args)


def plan_single_pass(steps: StepList, stats: NestStats) -> bool:
    if len(stats.top) < 2 or not (reducers := dependent_reducers(stats)):
        return False
    axes, below = reducers.first.axes, set(graph_nodes(reducers.first.args))
    accesses = [
        access
        for access in stats.accesses
        if access.node in below and access.is_streamed and access.strides.keys() >= set(axes)
    ]
    access = max(accesses, key=lambda access: access.footprint, default=None)
    if not access or any(map(is_long_reducer, below)) or access.footprint < steps.tuning.cached_bytes:
        return False
    is_contiguous = access.strides[axes[-1]] in (1, 2)
    are_many = nominal_volume(stats.nest.outer) >= steps.tuning.fewest_rows
    if is_contiguous and are_many and nominal_volume(axes) * access.itemsize <= steps.tuning.cached_row_bytes:
        return False
    length = steps.tuning.piece_terms[is_contiguous]
    if volume(axes) < 4 * length or (is_contiguous and 8 * axes[-1].extent < length):
        return False
    pieces = Pieces(steps, stats.nest.name, reducers.first, min(length, axes[-1].extent), is_contiguous)
    merged = merged_logsumexp if reducers.first.op == "max" else merged_variance
    steps.add(replaced(stats.nest, merged(pieces, reducers)))
    return True


class Pieces:
    """The range of two reducers, cut along its last axis. The last piece leaves out its overlap with the one before."""

    def __init__(self, steps: StepList, name: str, first: Node, length: int, is_contiguous: bool) -> None:
        self.steps, self.name = steps, name
        *others, axis = first.axes
        piece, self.member = Axis("piece", ceil_div(axis.extent, length)), Axis(axis.name, length)
        size = size_node(("length", self.member), length)
        own_start, is_uneven = compute("mul", piece, size), not surely_divides(length, axis.extent)
        start = compute("min", own_start, compute("sub", axis.count, size)) if is_uneven else own_start
        place = compute("add", start, self.member)
        (self.term,) = substituted([first.term], {axis: place})
        self.mask = compute("ge", place, own_start) if is_uneven else TRUE
        self.count = convert(compute("min", compute("sub", axis.count, own_start), size), first.dtype)
        self.axes, rows = [*others, piece], in_order(first.free)
        self.storage_order = [*rows, *self.axes] if is_contiguous else [*self.axes, *rows]

    def within(self, op: str, term: Node) -> Node:
        return reducer(op, [self.member], term, self.mask)

    def across(self, op: str, term: Node) -> Node:
        return reducer(op, self.axes, term)

    def stored(self, *nodes: Node) -> list[Node]:
        """Plans the one pass that computes the nodes for each piece, and gives their loads."""
        loads = self.steps.materialise(f"{self.name}_pieces", nodes, self.storage_order)
        return [loads[node] for node in nodes]


def merged_logsumexp(pieces: Pieces, reducers: DependentReducers) -> dict[Node, Node]:
    """What stands for the two reducers. Each piece's weight is rescaled from its own peak to the common one."""
    first, second, centre = reducers
    own, exponential = pieces.within("max", pieces.term), second.term
    minus: Callable[..., Node]
    if exponential.operand.op == "sub":
        is_finite = compute("lt", compute("abs", own), constant(math.inf, own.dtype))
        shift, minus = compute("select", is_finite, own, constant(0, own.dtype)), partial(compute, "sub")
    else:
        shift, minus = own, careful_difference
    peak, weight = pieces.stored(own, pieces.within("sum", with_args(exponential, [minus(pieces.term, shift)])))
    new = {first: pieces.across("max", peak)}
    scale = with_args(exponential, [minus(peak, *transform([centre], given=new))])
    return new | {second: pieces.across("sum", compute("mul", weight, scale))}


def merged_variance(pieces: Pieces, reducers: DependentReducers) -> dict[Node, Node]:
    """What stands for the two reducers. Each piece's squares are moved from its own mean to the common one."""
    first, second, centre = reducers
    own, count = pieces.within("sum", pieces.term), pieces.count
    gap = compute("sub", pieces.term, compute("div", own, count))
    whole, rest, squares = pieces.stored(own, pieces.within("sum", gap), pieces.within("sum", compute("mul", gap, gap)))
    new = {first: pieces.across("sum", whole)}
    move = compute("sub", compute("div", whole, count), *transform([centre], given=new))
    moved = compute("mul", move, compute("add", compute("mul", move, count), compute("add", rest, rest)))
    zero, both = constant(0, own.dtype), compute("add", squares, moved)
    both = compute("select", compute("lt", both, zero), zero, both)  # where the squares have underflowed
    both = compute("select", compute("eq", squares, constant(math.inf, own.dtype)), squares, both)
    return new | {second: pieces.across("sum", both)}
