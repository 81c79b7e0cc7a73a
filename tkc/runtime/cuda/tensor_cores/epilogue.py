"""Makes the launch of a stage: the nest's effects read its results from shared memory, four neighbours to a thread.

    y[i, j] = relu(product[i, j])  ->  for each tile: stage; y[start + r, ...] = relu(tile[r, c])

Precondition: `is_fusable` holds. Beyond the ends of the axes the values repeat the last entry, and nothing is written.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...graph.affine import exact_quotient
from ...graph.arithmetic import compute
from ...graph.build import rebind
from ...graph.divisions import with_divisions_simplified
from ...graph.nodes import (
    TRUE,
    ZERO,
    Axis,
    Nest,
    Node,
    constant,
    graph_nodes,
    is_long_reducer,
    is_rectangular,
    new_node,
)
from ...graph.rewrite import substituted, transform
from ...loops.instructions import WARP
from ...schedule.launches import Launch, TiledNest
from ...schedule.steps import StepList
from ...sizes.symbolic import surely_divides
from ..vector_access import with_vector_accesses
from .operands import Span
from .products import factor_dtype
from .shapes import TileShape
from .stage import StageInfo, result_load, result_store, stage_node

NEIGHBOURS = 4
UNROLLED_ROWS = 4  # whose reads are in flight together
UNFILLED = new_node("stage", (), "bool")  # stands for the stage while the effects are rewritten


class Result(NamedTuple):
    """What a stage computes for a node of the nest."""

    value: Node
    across: Span | None = None  # None for one value a row


class TileLaunch(NamedTuple):
    grid: tuple[Axis, ...]
    rows: Span
    column: Axis
    shape: TileShape
    results: Mapping[Node, Result]
    note: str


def results_in(effect: Node, results: Mapping[Node, object]) -> list[Node]:
    return [node for node in graph_nodes([effect], lambda node: node not in results) if node in results]


def is_fusable(nest: Nest, own_axes: Mapping[Node, Sequence[Axis]], common: Sequence[Axis]) -> bool:
    """Whether each effect has one point for each entry of the results that it reads, and no long loop of its own.

    Every result has the `common` axes, and its `own_axes`.
    """
    for effect in nest.effects:
        nodes = list(graph_nodes([effect], lambda node: node not in own_axes))
        extra = {*nest.outer, *effect.axes}.symmetric_difference(common)
        matrices = {frozenset(own_axes[node]) for node in nodes if own_axes.get(node)}
        if (
            effect.op not in ("store", "set_flag")
            or not is_rectangular(effect)
            or (matrices or {frozenset()}) != {frozenset(extra)}
        ):
            return False
        if any(is_long_reducer(node) and node not in own_axes for node in nodes) or effect.mask.op == "support":
            return False
    return nest.is_repeatable


class Epilogue:
    def __init__(self, launch: TileLaunch) -> None:
        self.launch, threads = launch, launch.shape.threads
        widths = [result.across.within.extent for result in launch.results.values() if result.across]
        self.x = Axis("thread", math.gcd(WARP, *(width // NEIGHBOURS for width in widths)), "threads")
        self.y = Axis("thread", threads // self.x.extent, "threads", spacing=self.x.extent)
        passes = launch.shape.rows // self.y.extent
        self.unrolled = Axis("row", min(passes, UNROLLED_ROWS), "unrolled")
        self.loop, self.lane = Axis("rows", passes // self.unrolled.extent), Axis("lane", NEIGHBOURS, "unrolled")
        self.repeats = {width: Axis("part", width // NEIGHBOURS // self.x.extent, "unrolled") for width in widths}
        self.stores = {
            node: result_store(value, launch.rows.within, across and across.within)
            for node, (value, across) in launch.results.items()
        }

    def tiled(self, effect: Node, nest: Nest) -> Node:
        used = results_in(effect, self.launch.results)
        across = next(filter(None, (self.launch.results[node].across for node in used)), None)
        rows, axes, column, places, masks = self.launch.rows, list[Axis](), ZERO, dict[Axis, Node](), []
        if across:
            repeat = self.repeats[across.within.extent]
            axes = [self.loop, self.unrolled, repeat, self.lane]
            row = mixed_radix([self.loop, self.unrolled, self.y])
            column = mixed_radix([repeat, self.x, self.lane])
            places, inside = self.columns(across, mixed_radix([repeat, self.x]))
            masks.append(inside)
        else:
            thread = mixed_radix([self.y, self.x])
            row = compute("min", thread, self.launch.shape.rows - 1)
            masks.append(compute("lt", thread, self.launch.shape.rows))
        position, inside = rows.clamped(row)
        given = {node: result_load(self.stores[node], UNFILLED, row, column) for node in used}
        (effect,) = transform([rebind(effect, ())], given=given)
        (effect,) = with_divisions_simplified(substituted([effect], places | rows.group.positions(position)))
        for mask in masks:
            effect = rebind(effect, (), mask=mask)
        return rebind(effect, axes, [constant(axis.extent) for axis in axes], inside)

    def columns(self, span: Span, number: Node) -> tuple[dict[Axis, Node], Node]:
        """The axes of the group at a lane of the tile's so-manieth neighbours, and whether that is inside it."""
        group, last = span.group, span.group.axes[-1]
        if not surely_divides(NEIGHBOURS, last.extent):
            position, inside = span.clamped(compute("add", compute("mul", number, NEIGHBOURS), self.lane))
            return group.positions(position), inside
        count = exact_quotient(group.flat.count, NEIGHBOURS)
        number = compute("add", exact_quotient(span.start, NEIGHBOURS), number)
        inside = compute("lt", number, count)
        places = group.positions(
            number if inside is TRUE else compute("min", number, compute("sub", count, 1)), NEIGHBOURS
        )
        return places | {last: compute("add", places[last], self.lane)}, inside


def mixed_radix(axes: Sequence[Axis]) -> Node:
    number: Node = axes[0]
    for axis in axes[1:]:
        number = compute("add", compute("mul", number, axis.extent), axis)
    return number


def add_tile_launch(steps: StepList, nest: Nest, launch: TileLaunch) -> None:
    epilogue, shape = Epilogue(launch), launch.shape
    is_wgmma = steps.target.has_wgmma and steps.allows("wgmma")
    if is_wgmma:
        steps.record("wgmma", nest.name)
    effects = tuple(epilogue.tiled(effect, nest) for effect in nest.effects)
    if steps.allows("vector_access"):
        effects = with_vector_accesses(effects)
    stage = stage_node(
        epilogue.stores.values(),
        StageInfo(launch.rows.within, launch.column, factor_dtype(steps), shape.slots, is_wgmma),
    )
    effects, threads = transform(effects, given={UNFILLED: stage}), (epilogue.x, epilogue.y)
    tiled = TiledNest(
        nest.name, steps.target.name, launch.grid, threads, shape.threads, effects, {}, TRUE, shape.resident
    )
    steps.verify(tiled, "tensor_cores")
    blocks = math.prod(axis.extent for axis in launch.grid)
    note = f"tensor cores, {launch.note}, in tiles of {shape.rows} x {shape.columns}, {blocks} blocks"
    steps.steps.append(Launch(tiled, blocks, True, note, None))
