"""Adds a scatter into a small array in each block's shared memory, and only the blocks' totals in global memory.

    y[at[e]] += x[e]  ->  own = 0; barrier; own[at[e], thread % 16] += x[e]; barrier; y[r] += sum[c](own[r, c])

Precondition: sums of integers, or of single-precision floats that may be added atomically, over a rectangle. They do
not read the array, and have no reducer. The floats are added in double precision, so that no chain is too long.
"""

from __future__ import annotations

import math

from ..graph.affine import affine
from ..graph.arithmetic import compute, conjoin
from ..graph.build import load_node, rebind, reducer, store_node, update_node
from ..graph.guards import with_tail_guard
from ..graph.nodes import Axis, Buffer, LoadInfo, Nest, Node, constant, graph_nodes, new_node, size_node, volume
from ..graph.rewrite import substituted
from ..passes.long_scatter import WideArray, combine_into
from ..passes.scatter import with_parts
from ..schedule.apply import add_launch
from ..schedule.schedule import Schedule, Tiling, ceil_div
from ..schedule.steps import StepList

THREADS = 256
CELLS = 4096  # of 8 bytes, in a block's shared memory
RESIDENT_BLOCKS = 6  # that a multiprocessor has room for
FEWEST_COPIES, MOST_COPIES = 4, 16  # so that a warp seldom meets in one cell; 16 cells span all the banks


def plan_in_shared_memory(steps: StepList, nest: Nest) -> bool:
    """Plans a nest whose loops are parallel, if each multiprocessor gets more terms than it has cells to clear."""
    update, target = nest.effects[0], nest.effects[0].buffer
    rounds = ceil_div(target.last + 1, THREADS)
    is_plain = not any(node.axes or node.volatile for node in graph_nodes(nest.effects))
    is_sum = update.detail.combine == "sum" and target.dtype in ("float32", "int64")
    if not (is_plain and is_sum and 0 < rounds * THREADS * FEWEST_COPIES <= CELLS):
        return False
    blocks = min(volume(nest.outer) // CELLS, RESIDENT_BLOCKS * steps.target.processors)
    if blocks < steps.target.processors or not steps.allows("private_copies"):
        return False
    steps.record("private_copies", nest.name)
    if target.dtype == "int64":
        add_through_blocks(steps, nest, target, blocks)
    else:
        wide, element = WideArray(steps, nest.name, target.dtype, target.last + 1), Axis("k", target.last + 1)
        add_through_blocks(steps, nest, wide.buffer, blocks)
        combine_into(steps, nest.name, target, element, "add", wide.total(element))
    return True


def flattened(nest: Nest) -> tuple[Axis, tuple[Node, ...]]:
    """The effects over one axis, along which the largest array that they read lies in order."""
    loads = [node for node in graph_nodes(nest.effects) if node.op == "load" and affine(node.offset).is_linear]
    strides = affine(max(loads, key=lambda load: volume(load.free)).offset).strides if loads else {}
    *faster, slowest = sorted(nest.outer, key=lambda axis: abs(strides.get(axis) or math.inf))
    term, indices = Axis("term", volume(nest.outer)), {}
    rest: Node = term
    for axis in faster:
        indices[axis], rest = compute("remainder", rest, axis.count), compute("quotient", rest, axis.count)
    return term, substituted(nest.effects, indices | {slowest: rest})


def add_through_blocks(steps: StepList, nest: Nest, totals: Buffer, blocks: int) -> None:
    block, thread = Axis("block", blocks, "block"), Axis("lane", THREADS)
    rounds = ceil_div(totals.last + 1, THREADS)
    copies = min(1 << (CELLS // (rounds * THREADS)).bit_length() - 1, MOST_COPIES)
    cells = Buffer("copies", totals.dtype, 0, rounds * THREADS * copies - 1, shared=True)

    def spread(number: Node) -> Node:
        return compute("add", compute("mul", number, THREADS), thread)

    def cell(element: Node, copy: Node) -> Node:
        return compute("add", compute("mul", element, copies), copy)

    part = Axis("part", rounds * copies, "unrolled")
    cleared = new_node("stage", (rebind(store_node(cells, spread(part), constant(0)), [part]),), "bool")

    axis, effects = flattened(nest)
    iteration = Axis(axis.name, ceil_div(axis.extent, blocks * THREADS))
    position = spread(compute("add", compute("mul", iteration, block.count), block))
    inside, own = compute("lt", position, axis.count), compute("remainder", thread, copies)
    updates = (
        with_parts(e, e.value, cell(e.offset, own), conjoin(inside, e.mask), cells, "sum")
        for e in substituted(with_tail_guard(effects, axis, inside), {axis: position})
    )
    added = new_node("stage", (cleared, *(rebind(update, [iteration]) for update in updates)), "bool")

    number, copy = Axis("round", rounds, "unrolled"), Axis("copy", copies, "unrolled")
    element = spread(number)
    total = reducer("sum", [copy], load_node(LoadInfo(cells), cell(element, copy), added))
    exists = compute("lt", element, size_node(("size", totals), totals.last + 1))
    flush = rebind(update_node("sum", totals, element, total, exists), [number])
    schedule = Schedule({thread: Tiling(threads=THREADS)}, (block, thread), {thread: 1}, THREADS)
    schedule.reason = "each block adds in its shared memory"
    add_launch(steps, Nest(nest.name, (block, thread), (flush,)), schedule, {})
