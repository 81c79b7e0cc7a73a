"""Gives a block its share of the frame, and moves each array to its place.

    h[b, d] = f(h[b, d])        ->  own[d'] = h[b, 16 * tile + d']; ...; own[d'] = f(own[d']); ...; h[...] = own[d']

A last tile that sticks out reads and writes nothing outside the arrays. What several blocks compute alike, the first
of them writes; they read its first values from a copy, since that block may be done before the others start.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...graph.affine import affine
from ...graph.arithmetic import compute, conjoin
from ...graph.build import load_node, rebind, reducer, update_node
from ...graph.nodes import (
    SMALL_EXTENT,
    TRUE,
    ZERO,
    Axis,
    Buffer,
    LoadInfo,
    Nest,
    Node,
    constant,
    is_access,
    size_node,
    volume,
)
from ...graph.rewrite import transform, with_detail, with_fields, with_mask
from ...graph.terms import sum_of
from ...graph.wide_sums import narrowed
from .body import Item, Statement, array_like, copy_of, copying_nest, dense_offset, renamed, width_of
from .frame import with_axes_renamed, with_short_axes_unrolled
from .layout import Layout, Place, copied_along
from .usage import Array, Usage

LOCAL = (Place.REGISTERS, Place.SCRATCH)


def with_state_moved_in(
    body: Sequence[Item], usage: Usage, layout: Layout, places: Mapping[Buffer, Place]
) -> tuple[list[Item], dict[Buffer, Place], list[Nest]]:
    """The body between the copies of its state, the places of its arrays, and the nests that must run before it."""
    moved = {one: array_like(one, "own") for one, place in places.items() if place in LOCAL and one in usage.live}
    first, last, before = list[Item](), list[Item](), list[Nest]()

    def copy(source: Buffer, target: Buffer, array: Array) -> Statement:
        axes = [array.owners.get(place) or Axis(f"k{place}", n) for place, n in enumerate(source.shape)]
        statement = copy_of(source, target, axes)
        if places[array.buffer] is Place.REGISTERS:
            return with_axes_renamed(statement, {a: a.twin("unrolled") for a in axes if a not in usage.frame})
        return with_short_axes_unrolled(statement, usage.frame)

    for buffer, own in moved.items():
        array = usage.arrays[buffer]
        entering = copy(buffer, own, array)
        if layout.repeated_along(array):
            before.append(copying_nest(buffer, initial := array_like(buffer, "initial")))
            offsets = {load: compute("add", dense_offset(load), load.offset.detail) for load in entering.loads}
            entering = entering.rewritten(
                given={load: load_node(LoadInfo(initial), at) for load, at in offsets.items()}
            )
        first.append(entering)
        last.append(copy(own, buffer, array))
    new_places = {**places, **{own: places[one] for one, own in moved.items()}, **dict.fromkeys(moved, Place.ARRAY)}
    return [*first, *renamed(body, moved), *last], new_places, before


class Home:
    """The memory of one array, and how its elements lie there."""

    def __init__(self, array: Array, place: Place, layout: Layout, has_banks: bool) -> None:
        source, self.place, self.shape = array.buffer, place, array.buffer.shape
        is_shared_out = place in (*LOCAL, Place.WORKSPACE)
        self.owners = array.owners if is_shared_out else {}
        extents = layout.share_of(array) if is_shared_out else list(source.shape)
        order = list(range(len(extents)))
        if is_shared_out:
            order.sort(key=lambda axis: -thread_rank(array, axis, layout))
        if order and place is Place.SCRATCH and has_banks and is_filled_across(array, order[-1]):
            extents[order[-1]] |= 1
        # A compensated update adds its rounding error to the next double, so its parts must lie side by side.
        updates = (use.access for use in array.uses if use.access.op == "update")
        has_planes = is_shared_out and all(update.detail.combine != "compensated" for update in updates)
        self.strides, size = [0] * len(extents), 1 if has_planes else width_of(source)
        for axis in reversed(order):
            self.strides[axis], size = size, size * extents[axis]
        self.part_stride = size if has_planes else 1
        size *= width_of(source) if has_planes else 1
        size += -size % 4 if is_shared_out else 0
        self.tiles: dict[Axis, int] = {}
        along = {Place.WORKSPACE: list(layout.tiles), Place.COPIES: copied_along(array, layout)}.get(place, [])
        for tiled in along:
            self.tiles[tiled], size = size, size * layout.tiles[tiled]
        self.buffer = source
        if place is not Place.ARRAY:
            name = f"{source.name}_copies" if place is Place.COPIES else source.name
            in_registers = place is Place.REGISTERS
            self.buffer = Buffer(name, source.dtype, 0, size - 1, shared=place in LOCAL, in_registers=in_registers)

    def number(self, label: object, value: int) -> Node:
        """Only a block's own memory has its sizes fixed in the code."""
        return (
            constant(value) if self.place in LOCAL or value <= SMALL_EXTENT else size_node((self.buffer, label), value)
        )


def thread_rank(array: Array, place: int, layout: Layout) -> int:
    """The axes of an array lie in the order of the threads that go along them."""
    ranked = [*layout.threaded, *(axis for axis in layout.cuts if axis not in layout.threaded)]
    free = frozenset().union(*(use.subscripts[place].free for use in array.uses))
    return next((rank for rank, axis in enumerate(ranked) if axis in free), len(ranked))


def is_filled_across(array: Array, place: int) -> bool:
    """Whether neighbouring threads fill it along another axis, so that rows of even length would share their banks."""
    for use in (use for use in array.uses if use.access.is_binder and use.statement.is_spread):
        inputs = [load for load in use.statement.loads if load.offset.op != "element"]
        for load in sorted(inputs, key=lambda load: -volume(load.free))[:1]:
            strides = affine(load.offset).rough_strides
            return any(strides.get(axis) in (1, -1) for axis in set(use.statement.axes) - use.subscripts[place].free)
    return False


class Block:
    """Rewrites statements for one block. `local` has an axis for its share of each axis of the frame."""

    def __init__(self, layout: Layout, homes: Mapping[Buffer, Home], frame: Sequence[Axis]) -> None:
        self.layout, self.homes = layout, homes
        self.grid = {axis: Axis(axis.name, layout.tiles[axis], "block") for axis in frame if axis in layout.tiles}
        self.local = {axis: Axis(axis.name, layout.cuts[axis].span) for axis in frame if layout.cuts[axis].span > 1}
        self.indices: dict[Node, Node] = {}
        self.tails: dict[Axis, Node] = {}
        for axis in frame:
            start = compute("mul", self.grid.get(axis, ZERO), layout.cuts[axis].span)
            self.indices[axis] = index = compute("add", start, self.local.get(axis, ZERO))
            if index.high >= axis.extent:
                self.tails[self.local[axis]] = compute("lt", index, axis.count)

    def inside(self, axes: Sequence[Axis] | frozenset[Axis]) -> Node:
        return conjoin(*(tail for axis, tail in self.tails.items() if axis in axes))

    def statement(self, statement: Statement) -> list[Item]:
        axes = [self.local.get(axis, axis) for axis in statement.axes if axis in self.local or axis not in self.indices]
        effects = []
        for source, effect in zip(
            statement.effects, transform(statement.effects, self.rule, self.indices), strict=True
        ):
            home = self.homes[source.buffer]
            alike = [] if home.place not in (Place.ARRAY, Place.COPIES) else self.grid.keys() - statement.axes
            first = [
                compute("eq", tile, 0) for a, tile in self.grid.items() if a in alike and a not in statement.summed
            ]
            mask = TRUE if home.place is Place.REGISTERS else conjoin(self.inside(axes), *first)
            effects.append(rebind(effect, effect.axes, effect.counts, mask))
        return [statement._replace(axes=tuple(axes), effects=tuple(effects))]

    def rule(self, node: Node) -> Node:
        if node.is_binder:
            node = self.within_tile(node)
        if is_access(node) and node.offset.op == "element":
            return self.relocated(node)
        if node.op in ("load", "check"):
            return with_mask(node, conjoin(self.inside(node.free), node.mask))
        return node

    def within_tile(self, node: Node) -> Node:
        loops = []
        for axis, count in zip(node.axes, node.counts, strict=True):
            if axis in self.local:
                loops.append((self.local[axis], constant(self.local[axis].extent)))
            elif axis not in self.indices:
                loops.append((axis, compute("select", self.inside(count.free), count, 0)))
        axes = [axis for axis, _ in loops]
        return rebind(node, axes, [count for _, count in loops], self.inside(axes))

    def relocated(self, access: Node) -> Node:
        """A read that the spec discards may stray from its row, where it would now meet another block's elements.

        One without a mask stays inside its array, so its first subscript needs no test.
        """
        home, terms, tests = self.homes[access.buffer], [], []
        for place, subscript in enumerate(access.offset.args):
            if place in home.owners:
                subscript = self.local.get(home.owners[place], ZERO)
            elif home.place is Place.REGISTERS:
                (subscript,) = transform([subscript], lambda one: constant(one.low) if one.op == "size" else one)
            elif access.op == "load" and (place or conjoin(access.mask, self.inside(subscript.free)) is not TRUE):
                extent = home.number(("extent", place), home.shape[place])
                tests += [compute("ge", subscript, 0), compute("lt", subscript, extent)]
            terms.append(compute("mul", subscript, home.number(place, home.strides[place])))
        tiles = (compute("mul", self.grid[axis], home.number(axis, stride)) for axis, stride in home.tiles.items())
        offset = sum_of([*tiles, *terms, compute("mul", home.number("part", home.part_stride), access.offset.detail)])
        if access.op != "load":
            return with_detail(with_fields(access, position=offset), target=home.buffer)
        is_apart = home.place not in LOCAL
        mask = conjoin(access.mask, *tests, self.inside(offset.free) if is_apart else TRUE)
        return load_node(LoadInfo(home.buffer, volatile=is_apart), offset, mask)


def merge_of(array: Array, home: Home, layout: Layout) -> Nest:
    """Adds the blocks' copies to their array."""
    buffer, combine = array.buffer, array.uses[0].access.detail.combine
    width = 2 if combine == "compensated" else 1
    index, copy = (
        Axis("k", (buffer.last + 1) // width),
        Axis("copy", math.prod(map(layout.tiles.__getitem__, home.tiles))),
    )
    offset = compute("mul", index, width)
    start = compute("add", compute("mul", copy, home.number("size", buffer.last + 1)), offset)
    parts = [reducer("sum", [copy], load_node(LoadInfo(home.buffer), compute("add", start, n))) for n in range(width)]
    total = narrowed(tuple(parts)) if width == 2 else parts[0]
    return Nest(f"{buffer.name}_merge", (index,), (update_node(combine, buffer, offset, total),))
