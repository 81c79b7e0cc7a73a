"""The `stage` that tensor cores fill, which is all that planning tells lowering.

Like any stage it is a list of stores into shared memory. Their values are reducers over these axes:

    row, column      of the block's tile of scores, or of a plain product; of the kind `fragment`
    tile             the loop over tiles of columns, in a chain
    depth, chunk     the terms that are in shared memory at once (`fragment`), and the loop over such chunks

    product    sum over [chunk,] depth of `left[row, depth] * right[column, depth]`; or such sums added
    fold       a sum, min or max over (tile, column) of an expression of products
    output     sum over (tile, column) of `rounded expression * right[column, output]`

The operands are loads whose `across` is the axis along which they are contiguous, with a `width` of 8. A load with a
width of 1 `across` the columns is a vector: it goes through shared memory with the tiles.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...graph.arithmetic import compute, convert
from ...graph.build import binder, load_node, rebind, store_node
from ...graph.nodes import TRUE, ZERO, Axis, BinderInfo, Buffer, LoadInfo, Node, graph_nodes, in_order, new_node
from ...graph.rewrite import with_detail
from ...loops.tiles import CHUNK, PANEL, TILE_ALIGNMENT, tile_bytes

ROW_GAP = 8  # floats after each row of a result, which keep the banks of a warp's stores apart
SPLIT_PIECES = 3
LONGEST_UNPROMOTED = 128  # terms of a split product that the tensor cores may add up by themselves


class StageInfo(NamedTuple):
    row: Axis
    column: Axis
    dtype: str  # of the operands in global memory
    slots: int  # in shared memory, for the steps of the pipeline
    is_wgmma: bool


def fragment_axis(name: str, extent: int) -> Axis:
    return Axis(name, extent, "fragment")


def widened(half: Node) -> Node:
    return convert(half, "float32")


def product_sum(left: Node, right: Node, loops: Sequence[tuple[Axis, Node]], terms: Axis, level: Node = ZERO) -> Node:
    """The sum of the products, over the loops with their counts and then over `terms`."""
    axes, counts = (*(axis for axis, _ in loops), terms), [*(count for _, count in loops), terms.count]
    term = new_node("mul", (widened(left), widened(right)), "float32")
    return binder("sum", BinderInfo(axes), term, level, TRUE, counts)


def factors_in(product: Node) -> tuple[Node, Node]:
    left, right = product.term.args
    return (left, right) if right.op == "load" else (left.operand, right.operand)


def with_pieces_in_order(product: Node, left: Node, right: Node) -> Node:
    """Marks which factor's pieces lead, by what the factors read. So a split product has the bits of its transpose."""

    def names(factor: Node, other: Node) -> list[str]:
        buffers = sorted(node.buffer.name for node in graph_nodes([factor]) if node.op == "load")
        return [*buffers, *(axis.name for axis in in_order(factor.free - other.free))]

    is_split = factors_in(product)[1].dtype == "float32"
    return with_detail(product, part=int(is_split and names(left, right) > names(right, left)))


def is_promoted(product: Node) -> bool:
    """Whether each chunk is added to the total in single precision."""
    return factors_in(product)[1].dtype == "float32" and product.axes[0].extent * PANEL > LONGEST_UNPROMOTED


def result_pitch(width: int) -> int:
    return width + -width % 32 + ROW_GAP


def result_store(value: Node, row: Axis, across: Axis | None) -> Node:
    """Stores one result of a stage: a value for each row, or a matrix."""
    pitch = result_pitch(across.extent) if across else 1
    buffer = Buffer("tile" if across else "rows", "float32", 0, row.extent * pitch - 1, shared=True)
    store = store_node(buffer, compute("add", compute("mul", row, pitch), across or 0), value)
    return rebind(store, [row, across] if across else [row])


def result_load(store: Node, stage: Node, row: Node, across: Node) -> Node:
    offset = compute("mul", row, (store.buffer.last + 1) // store.axes[0].extent)
    return load_node(LoadInfo(store.buffer), compute("add", offset, across) if len(store.axes) > 1 else offset, stage)


def stage_node(stores: Iterable[Node], info: StageInfo) -> Node:
    return new_node("stage", tuple(stores), "bool", info)


def line_axis(operand: Node) -> Axis:
    return next(axis for axis in operand.free if axis.kind == "fragment" and axis is not operand.detail.across)


def is_vector(load: Node) -> bool:
    return load.detail.width != CHUNK


def piece_bytes(operand: Node) -> int:
    return tile_bytes(line_axis(operand).extent, operand.detail.across.extent)


def staged_bytes(load: Node) -> int:
    if is_vector(load):
        return load.detail.across.extent * load.buffer.itemsize
    return piece_bytes(load) * (SPLIT_PIECES if load.dtype == "float32" else 1)


class StageMemory:
    """Where a stage's tiles lie. Loops that follow each other share the slots, and in the end the results take all."""

    def __init__(self, stores: Sequence[Node]) -> None:
        nodes = list(graph_nodes(stores))
        loops = [axis for node in nodes if node.is_reducer for axis in node.axes if axis.kind == "loop"]
        loads = sorted((node for node in nodes if node.op == "load" and node.detail.across), key=is_vector)
        outermost = {
            axis for store in stores for node in graph_nodes([store.value], is_no_reducer) for axis in node.axes[:1]
        }
        self.resident, self.resident_bytes = laid_out(load for load in loads if load.free.isdisjoint(loops))
        slots = [
            laid_out(load for load in loads if load not in self.resident and (loop in load.free or len(outermost) == 1))
            for loop in in_order(outermost)
        ]
        self.streamed = {load: place for places, _ in slots for load, place in places.items()}
        self.slot_bytes = max(size for _, size in slots)
        self.results, self.result_bytes = laid_out(stores)

    def total_bytes(self, slots: int) -> int:
        return max(self.resident_bytes + slots * self.slot_bytes, self.result_bytes)


def is_no_reducer(node: Node) -> bool:
    return not node.is_reducer


def laid_out(accesses: Iterable[Node]) -> tuple[dict[Node, int], int]:
    places, end = {}, 0
    for node in accesses:
        places[node], end = end, end + (staged_bytes(node) if node.op == "load" else node.buffer.nbytes)
    return places, end + -end % TILE_ALIGNMENT
