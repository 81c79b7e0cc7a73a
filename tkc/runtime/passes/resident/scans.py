"""Turns a scan into a loop that holds its last few steps in a window. One over two indices runs by wavefronts.

    h[t, s] = f(h[t - 1, s - 1]) scan t         for t: now[s] = f(back[s - 1]); h[t, s] = back[s] = now[s]
    d[i, j] = f(d[i - 1, j], d[i, j - 1])       for w: now[i] = f(back[i - 1], back[i]) where j = w - i; ...

Precondition: on each scanned axis the scan reads itself a fixed number of steps back. The wavefront `slope * i + j` is
steep enough for every read to lie on an earlier one.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.affine import affine
from ...graph.arithmetic import compute, conjoin
from ...graph.build import rebind
from ...graph.guards import with_tail_guard
from ...graph.nodes import TRUE, ZERO, Axis, Buffer, Node, graph_nodes, size_node
from ...graph.rewrite import substituted, transform, with_fields
from .body import Item, Loop, NotResident, Statement, copy_of, loaded, new_array, stored, width_of

LONGEST_WINDOW = 16  # steps


class Window:
    """The last steps of one array. Each point keeps its own, and a second copy serves the reads of other points."""

    def __init__(self, array: Buffer, axes: Sequence[Axis]) -> None:
        self.array, self.axes = array, axes
        self.own = [self.row("now")]
        self.shown: dict[int, Buffer] = {}

    def row(self, role: str) -> Buffer:
        shape = [axis.extent for axis in self.axes]
        return new_array(f"{self.array.name}_{role}", self.array.dtype, shape, width_of(self.array))

    def read(self, load: Node, lag: int, position: Sequence[Node]) -> Node:
        if not 0 < lag <= LONGEST_WINDOW:
            raise NotResident
        is_own = tuple(position) == tuple(self.axes)
        self.own += [self.row(f"back{number}") for number in range(len(self.own), lag + is_own)]
        row = self.own[lag] if is_own else self.shown.setdefault(lag, self.row(f"shown{lag}"))
        return loaded(row, position, load.offset.detail, load.mask)

    def moved_on(self) -> list[Item]:
        rows = [*self.shown.items(), *reversed(list(enumerate(self.own))[1:])]
        return [copy_of(self.own[lag - 1], row, self.axes) for lag, row in rows]


def lag_of(store: Node, load: Node, axis: Axis) -> int:
    """By how many steps along a scanned axis the load is behind the store."""
    for written, read in zip(store.offset.args, load.offset.args, strict=True):
        if stride := affine(written).strides.get(axis):
            gap = affine(compute("sub", written, read))
            if gap.is_invariant and gap.constant is not None:
                return gap.constant * stride
    raise NotResident


def position_of(store: Node, load: Node, axis: Axis) -> Node:
    """The point of an axis that is not scanned at which the store wrote what the load reads."""
    if axis not in store.offset.args:
        raise NotResident
    return load.offset.args[store.offset.args.index(axis)]


def scan_as_loop(outer: Sequence[Axis], effects: Sequence[Node], kept: int) -> Loop:
    """The first `kept` effects write the scan's arrays. The others hold its wide sums, of which the window suffices."""
    *rows, last = (axis for axis in effects[0].axes if axis.kind == "scan")
    others = [axis for axis in effects[0].axes if axis.kind != "scan"]
    if len(rows) > 1 or any(e.axes != effects[0].axes or e.mask is not TRUE for e in effects):
        raise NotResident
    if not all(axis.exact for axis in effects[0].axes):
        raise NotResident
    points = [*outer, *(axis for axis in others if axis.extent > 1), *rows]
    effects = substituted([rebind(e, ()) for e in effects], {axis: ZERO for axis in others if axis.extent == 1})
    stores = {effect.buffer: effect for effect in effects}
    loads = [node for node in graph_nodes(effects) if node.op == "load" and node.buffer in stores]
    behind = [[lag_of(stores[load.buffer], load, axis) for axis in (*rows, last)] for load in loads]
    slope = max([1, *(-((lags[1] - 1) // lags[0]) for lags in behind if rows and lags[0] > 0)])
    windows = {buffer: Window(buffer, points) for buffer in stores}

    def from_window(load: Node) -> Node:
        if load.op != "load" or load.buffer not in stores:
            return load
        store = stores[load.buffer]
        lags = {axis: lag_of(store, load, axis) for axis in (*rows, last)}
        position = [compute("sub", a, lags[a]) if a in lags else position_of(store, load, a) for a in points]
        return windows[load.buffer].read(load, lags[last] + sum(slope * lags[axis] for axis in rows), position)

    values = transform([effect.value for effect in effects], from_window)
    now = [(windows[effect.buffer].own[0], effect.offset.detail) for effect in effects]
    computed = [stored(row, points, value, part) for (row, part), value in zip(now, values, strict=True)]
    written = [
        with_fields(e, value=loaded(row, points, part)) for e, (row, part) in zip(effects[:kept], now, strict=False)
    ]
    step = Axis(last.name, last.extent + sum(slope * (axis.extent - 1) for axis in rows), "scan")
    column = compute("sub", step, compute("mul", rows[0], slope)) if rows else step
    if rows:
        inside = conjoin(compute("ge", column, 0), compute("lt", column, last.count))
        computed = list(with_tail_guard(computed, last, inside, everywhere=True))
        written = [rebind(effect, (), mask=inside) for effect in written]
    body = [Statement(tuple(points), transform(one, given={last: column})) for one in (computed, written)]
    moves = [move for window in windows.values() for move in window.moved_on()]
    return Loop(step, size_node(step, step.extent), step.extent, [*body, *moves])
