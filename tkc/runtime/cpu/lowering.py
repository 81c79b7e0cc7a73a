"""The CPU's side of lowering: interleaved vectors, prefetches, and updates that need no atomics."""

from __future__ import annotations

from ..graph.nodes import TRUE, Node
from ..loops.builder import Linear
from ..loops.instructions import Access, Instruction
from ..lower.accumulators import COMBINERS
from ..lower.expressions import Bindings
from ..lower.memory import MemoryLowering


class CpuLowering(MemoryLowering):
    index_dtype = "int64"  # scalars are best as wide as addresses

    def lower(self, node: Node, bindings: Bindings) -> Instruction | Linear:
        if node.op == "exchange":
            value = self.value(node.operand, bindings, node.dtype)
            return self.build.picked([value], [lane ^ node.detail for lane in range(value.lanes)])
        if node.op != "prefetch_hint":
            return super().lower(node, bindings)
        self.prefetch_rows(node, bindings)
        return self.lowered(node.operand, bindings)

    def prefetch_rows(self, node: Node, bindings: Bindings) -> None:
        build = self.build
        for offset, (buffer, length) in zip(node.prefetched, node.detail, strict=True):
            row = build.address(self.base_of(buffer), self.lowered(offset, bindings), buffer.dtype, "int64")
            for byte in (*range(0, length, 64), length - buffer.itemsize):  # a row may start anywhere in a line
                build.pure("prefetch", "void", 1, build.address(row, Linear((), byte), "int8", "int64"), detail=1)

    def prefetch_ahead(self, node: Node, bindings: Bindings, width: int) -> None:
        loop, iterations, level = node.detail.ahead
        later, stride = self.pointer(node, {**bindings, loop: bindings[loop].plus(Linear((), iterations))}, width)
        # A vector that straddles two lines shares the first with its neighbour, which came earlier.
        tail = (self.lowered(node.offset, bindings).lanes - 1) * node.buffer.itemsize if stride == 1 else 0
        for line in range(-(tail // 64), 0 if stride is None else width):
            address = self.build.address(later, Linear((), 64 * line + tail), "int8", "int64")
            self.build.pure("prefetch", "void", 1, address, detail=level)

    def read_from_group(self, node: Node, bindings: Bindings, place: int) -> Instruction:
        """Picks from the lanes' groups laid end to end, or transposes a square of them if they are long."""
        build, width, lanes = self.build, node.detail.width, self.lowered(node.offset, bindings).lanes
        first, _ = self.pointer(node, bindings, width)
        self.prefetch(node, bindings)

        def vector_at(start: int) -> Instruction:
            pointer = build.address(first, Linear((), start), node.dtype, "int64")
            return build.pure("load", node.dtype, lanes, pointer, detail=Access(constant=not node.detail.overwritten))

        if width < lanes:
            return build.picked([vector_at(n * lanes) for n in range(width)], range(place, lanes * width, width))
        corner = min(place - place % lanes, width - lanes)
        return build.transposed([vector_at(lane * width + corner) for lane in range(lanes)])[place - corner]

    def put_across(self, node: Node, bindings: Bindings, mask: Instruction | None) -> None:
        """Each lane has a run of neighbours to write: short runs are interleaved, and long ones transposed."""
        build, across = self.build, node.detail.across
        lane_axis = next(axis for axis in node.offset.free if axis.kind == "lanes")
        size, lanes = across.extent, lane_axis.extent
        instances = [{**bindings, across: Linear((), n)} for n in range(size)]
        parts = [node.value] if node.mask is TRUE else [node.value, node.mask]
        fields = [[build.widen(self.value(part, one, part.dtype), lanes) for one in instances] for part in parts]
        stores: dict[tuple[int, int], list[Instruction]] = {}  # by the lane and the element that they start at
        if size < lanes:
            for start in range(0, size * lanes, lanes):
                places = [n % size * lanes + n // size for n in range(start, start + lanes)]
                stores[divmod(start, size)] = [build.picked(vectors, places) for vectors in fields]
        else:
            for corner in (min(start, size - lanes) for start in range(0, size, lanes)):
                squares = [build.transposed(vectors[corner : corner + lanes]) for vectors in fields]
                stores |= {(lane, corner): [square[lane] for square in squares] for lane in range(lanes)}
        for (lane, element), operands in sorted(stores.items()):
            first = {**instances[element], lane_axis: Linear((), lane)}
            self.prefetch(node, first)
            build.here("store", self.pointer(node, first)[0], *operands, lanes=lanes, detail=Access())

    def combine(
        self,
        node: Node,
        bindings: Bindings,
        op: str,
        value: Instruction,
        mask: Instruction | None,
        fetches: bool = False,
    ) -> Instruction:
        """Lanes at a fixed stride cannot collide, so they are updated as one vector."""
        pointer, stride = self.pointer(node, bindings)
        if not stride:
            return super().combine(node, bindings, op, value, mask, fetches)
        lanes, masks = self.lowered(node.offset, bindings).lanes, [] if mask is None else [mask]
        before = self.build.here("load", pointer, *masks, dtype=node.value.dtype, lanes=lanes, detail=Access(stride))
        self.put(node, bindings, self.build.apply(COMBINERS[op], before, value), mask)
        return before
