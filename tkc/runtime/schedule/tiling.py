"""Applies a schedule to a nest. Every transform is a rewrite of the graph that splits an axis into parts.

    sum[j](t[j])  ->  sum[lane](sum[step](t[8 * step + lane]))

Precondition: the axis is parallel, or all its reducers may be reordered. A last tile overlaps its neighbour only if the
nest reads nothing that it writes, and counts only its own elements. Each term is computed whole, unless it is
separable.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import copy

from ..graph.arithmetic import compute, conjoin, convert, is_separable
from ..graph.build import binder, rebind, reducer
from ..graph.guards import with_tail_guard
from ..graph.nodes import (
    EFFECTS,
    INT_HIGH,
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Node,
    constant,
    graph_nodes,
    integer,
    size_node,
)
from ..graph.rewrite import transform, with_axis_replaced, with_fields
from ..sizes.symbolic import formula_of, greatest, least, nominal, provably_at_most, surely_divides, surely_equal
from .schedule import Tiling, ceil_div

# How many terms one accumulator may take, at each level, for the promised accuracy.
LONGEST_CHAINS = {"float32": (256, 128, 128), "float64": (4096, 4096)}
MOST_ADDENDS = 16


def ceil_div_node(count: Node, span: Node) -> Node:
    """The ceiling of `count / span`, without overflow."""
    return compute("add", compute("floordiv", compute("sub", compute("max", count, 0), 1), span), 1)


class Split:
    """The parts of one tiled axis.

    A last tile that would stick out is moved back over its neighbour, so that reads need no mask;
    `fresh` then says which of its elements are its own. Where that cannot be, it sticks out, masked.
    """

    def __init__(self, axis: Axis, tiling: Tiling, thread: Axis | None, may_overlap: bool, exact: bool) -> None:
        """Unless `exact`, an axis that the tile divides is treated like any other, to share their code."""
        span, tiles = tiling.span, ceil_div(axis.extent, tiling.span)
        self.axis, self.exact = axis, exact
        self.tiles = Axis(axis.name, tiles, exact=axis.exact) if not provably_at_most(tiles, 1) else None
        uneven = not surely_divides(span, axis.extent) and axis.extent < INT_HIGH
        is_long = provably_at_most(span + 1, axis.extent) or (2 * span < nominal(axis.extent) and span < axis.extent)
        can_move_back = may_overlap and axis.exact and is_long and not tiling.rolled
        self.sticks_out, self.uneven = uneven and not can_move_back, uneven or (can_move_back and not exact)
        self.start = self.own_start = compute("mul", self.tiles or ZERO, span)
        if self.uneven and not self.sticks_out:
            self.start = compute("min", self.start, compute("sub", axis.count, span))
        self.deal_out(tiling, thread)

    def deal_out(self, tiling: Tiling, thread: Axis | None) -> None:
        axis, name, self.tiling, self.thread = self.axis, self.axis.name, tiling, thread
        kind = "loop" if tiling.rolled else "unrolled"
        self.unrolled = Axis(name, tiling.unroll, kind) if tiling.unroll > 1 else None
        self.inner = Axis(name, tiling.width, "lanes" if tiling.vector else "unrolled") if tiling.width > 1 else None
        group = compute("add", compute("mul", self.unrolled or ZERO, tiling.threads), thread or ZERO)
        self.within = compute("add", compute("mul", group, tiling.width), self.inner or ZERO)
        first = compute("add", self.start, compute("mul", group, tiling.width))
        self.index = compute("add", first, self.inner or ZERO)
        is_whole = (self.exact or not tiling.vector) and surely_divides(tiling.width, axis.extent)
        tested = first if is_whole else self.index
        inside = compute("lt", tested, axis.count) if self.sticks_out else compute("ge", tested, self.own_start)
        self.fresh = inside if self.uneven and not tiling.rolled else TRUE

    def regrouped(self, tiling: Tiling, thread: Axis | None) -> Split:
        """The same tiles, whose elements go to the threads in another way."""
        other = copy(self)
        other.deal_out(tiling, thread)
        return other

    def count_of(self, part: Axis) -> Node:
        if part.kind != "loop" or not self.sticks_out:
            return constant(part.extent)
        return compute("min", compute("sub", self.axis.count, self.start), part.extent)

    @property
    def parts(self) -> list[Axis]:
        return [part for part in (self.unrolled, self.thread, self.inner) if part]

    def applied_to(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        if self.sticks_out and not self.tiling.rolled:
            roots = with_tail_guard(roots, self.axis, self.fresh, everywhere=True)
        return transform(roots, given={self.axis: self.index})


def first_among_equals(op: str, axes: Sequence[Axis], value: Node, position: Node) -> Node:
    """The winner over `axes` of their own winners, whose positions are in no order."""
    best = reducer(op.removeprefix("arg"), axes, value)
    wins = compute("or", compute("eq", value, best), compute("ne", value, value))
    none = size_node(("beyond", position), least(position.high + 1, INT_HIGH))
    found = conjoin(wins, compute("ge", position, 0))
    first = reducer("min", axes, compute("select", found, position, none))
    return compute("select", compute("lt", first, none), first, -1)


def merged(inner: Node, axes: Sequence[Axis], parts: Mapping[Node, Node] | None = None) -> Node:
    """Finish over `axes` the reducer that `inner` does a share of. `parts` says where its results are kept."""
    parts = parts or {}
    if not axes:
        return inner
    assert inner.is_reducer  # over no axes it would have become its term, whose `op` is another
    if inner.is_arg_reducer:
        value = winning_value(inner)
        return first_among_equals(inner.op, axes, parts.get(value, value), parts.get(inner, inner))
    return reducer(inner.op, axes, parts.get(inner, inner))


def winning_value(winner: Node) -> Node:
    return binder(winner.op.removeprefix("arg"), winner.detail, winner.term, ZERO, winner.mask, winner.counts)


def retiled(node: Node, splits: Mapping[Axis, Split]) -> Node:
    """A reducer or an effect over the parts of its axes."""
    over: BinderInfo = node.detail
    own: list[tuple[Axis, Node]] = []
    rolled: list[tuple[Axis, Node]] = []  # these follow all the other loops
    apart: list[Axis] = []  # each element of these has its own accumulator
    mask = TRUE
    for axis, count in zip(over.axes, node.counts, strict=True):
        if (split := splits.get(axis)) is None:
            own.append((axis, count))
            continue
        if split.tiles:
            own.append(
                (split.tiles, split.tiles.count if axis.exact else ceil_div_node(count, constant(split.tiling.span)))
            )
        for part in split.parts:
            if node.is_reducer and (split.tiling.vector or part is split.thread):
                apart.append(part)
            else:
                (rolled if part.kind == "loop" else own).append((part, split.count_of(part)))
        mask = conjoin(mask, split.fresh)
    own += rolled
    if node.op in ("sum", "prod", "min", "max") and not over.ordered and all(axis.exact for axis in over.axes):
        # A stencil's loads are then shared by neighbouring instances while they are still in registers.
        own = [pair for pair in own if pair[0].kind == "loop"] + [pair for pair in own[::-1] if pair[0].kind != "loop"]
        own.sort(key=lambda pair: pair[0].kind == "lanes")
    if node.is_arg_reducer and apart and not own:
        own.append((once := Axis("once", 1, "unrolled"), once.count))
    inner = rebind(node, [axis for axis, _ in own], [count for _, count in own], mask)
    if inner.op != node.op and node.is_arg_reducer:
        return inner
    return merged(inner, apart) if inner.op == node.op and own else reducer(node.op, apart, inner) if apart else inner


def split_inner_axes(roots: Sequence[Node], splits: Mapping[Axis, Split]) -> tuple[Node, ...]:
    def rule(node: Node) -> Node:
        is_split = node.is_binder and any(axis in splits for axis in node.axes)
        return retiled(node, splits) if is_split else node

    return transform(roots, rule)


class Strip:
    """A loop axis as `piece * length + index`."""

    def __init__(self, axis: Axis, piece: Axis, length: Node, may_be_even: bool = True) -> None:
        self.axis, self.piece, self.length = axis, piece, length
        even = may_be_even and axis.exact and surely_equal(piece.extent * length.low, axis.extent)
        self.index = Axis(axis.name, length.low, exact=even)
        self.index.typical = least(length.low, axis.typical)

    def within_piece(self, node: Node) -> Node:
        """The reducer or effect `node` over one piece of the axis."""
        start, count = compute("mul", self.piece, self.length), self.length
        if not self.index.exact:
            count = compute("min", compute("sub", node.counts[node.axes.index(self.axis)], start), count)
        return with_axis_replaced(node, self.axis, self.index, compute("add", start, self.index), count)

    def guarded_piece(self, node: Node) -> Node:
        """As `within_piece`, for a nest that is yet to be tiled, where a loop may run past its own count."""
        position = compute("add", compute("mul", self.piece, self.length), self.index)
        inside = compute("lt", position, self.axis.count)
        if inside is not TRUE:
            value, place, mask, *counts = with_tail_guard(node.args, self.axis, inside)
            node = binder(node.op, node.detail, value, place, conjoin(inside, mask), counts)
        return self.within_piece(node)


def in_pieces(roots: Sequence[Node], strips: Sequence[Strip]) -> tuple[Node, ...]:
    for strip in strips:

        def rule(node: Node, strip: Strip = strip) -> Node:
            return strip.within_piece(node) if node.is_binder and strip.axis in node.axes else node

        roots = transform(roots, rule)
    return tuple(roots)


def addends_of(term: Node) -> list[Node]:
    """A separable sum of products goes into its accumulator one product at a time, each in one instruction.

    Any other is added up first: its products may cancel, and would each leave their rounding in the accumulator.
    """
    parts: list[Node] = []
    pending = [term]
    while pending and len(parts) + len(pending) <= MOST_ADDENDS and pending[-1].op in ("add", "mul"):
        node = pending.pop()
        if node.op == "mul":
            parts.append(node)
        elif is_separable(node):
            pending += node.args[::-1]
        else:
            return [term]
    return [term] if pending or term.dtype == "int64" else parts


def longest_chain(dtype: str) -> float:
    """The most terms of a sum with one level, which may take some of the error that further levels would have."""
    return 1.5 * LONGEST_CHAINS[dtype][0] if dtype in LONGEST_CHAINS else math.inf


def first_cut(axes: Sequence[Axis], limit: int, chain: int) -> tuple[int, int] | None:
    """The place of the axis at which a sum of `chain` addends a step outgrows the limit, and its pieces' length."""
    for place, axis in reversed(list(enumerate(axes))):
        if chain * axis.extent > limit and axis.kind == "loop":
            return place, greatest(limit // chain, 1)
        chain *= axis.extent
    return None


def with_short_chains(roots: Sequence[Node]) -> tuple[Node, ...]:
    """Nest each long sum, so that rounding errors grow with the length of a level and not of the whole."""
    strips: dict[tuple[Axis, object], Strip] = {}

    addends: dict[tuple[Axis, ...], int] = {}  # sums that share their loops must be nested alike
    for node in (node for node in graph_nodes(roots) if node.op == "sum"):
        addends[node.axes] = max(addends.get(node.axes, 1), len(addends_of(node.term)))

    def nested(node: Node, limits: Sequence[int], chain: int = 1) -> Node:
        if not limits or not (cut := first_cut(node.axes, limits[0], chain)):
            return node
        (place, length), axes, counts = cut, node.axes, list(node.counts)
        axis, outer_axes, outer_counts = axes[place], list(axes[: place + 1]), counts[: place + 1]
        if length == 1:
            inner = rebind(node, axes[place + 1 :], counts[place + 1 :])
        else:
            piece = Axis(axis.name, ceil_div(axis.extent, length), exact=axis.exact)
            strip = strips.setdefault((axis, formula_of(length)), Strip(axis, piece, integer(length)))
            inner = strip.within_piece(rebind(node, axes[place:], counts[place:]))
            outer_axes[-1] = strip.piece
            outer_counts[-1] = strip.piece.count if axis.exact else ceil_div_node(counts[place], strip.length)
        outer = binder("sum", node.detail._replace(axes=tuple(outer_axes)), inner, ZERO, TRUE, outer_counts)
        return nested(outer, limits[1:]) if outer.op == "sum" else outer

    def rule(node: Node) -> Node:
        if node.op != "sum" or node.dtype not in LONGEST_CHAINS:
            return node
        each = len(addends_of(node.term)) if node.detail.ordered else addends[node.axes]  # whatever is beside it
        if each * math.prod(axis.extent for axis in node.axes) <= longest_chain(node.dtype):
            return node
        if node.dtype == "float64" or not any(axis.is_ragged for axis in node.axes):
            return nested(node, LONGEST_CHAINS[node.dtype], each)
        # Most ragged rows are short, so one level in double stands for all the outer ones.
        outer = nested(node, LONGEST_CHAINS[node.dtype][:1], each)
        if outer.op != "sum":
            return outer
        return convert(with_fields(outer, value=convert(outer.term, "float64")), node.dtype)

    return transform(roots, rule)


def under(axes: Sequence[Axis], counts: Sequence[Node], effect: Node, mask: Node = TRUE) -> Node:
    """The effect inside further loops."""
    assert effect.op in EFFECTS
    return rebind(effect, [*axes, *effect.axes], [*counts, *effect.counts], mask)
