"""The GPU's side of lowering: 32-bit offsets, wide accesses, and prefetches that stay within their loop."""

from __future__ import annotations

from ..graph.affine import unit_axis
from ..graph.nodes import Buffer, Node
from ..loops.builder import Linear, linear_of
from ..loops.instructions import Instruction
from ..lower.expressions import Bindings
from ..lower.memory import MemoryLowering


class CudaLowering(MemoryLowering):
    index_dtype = "int32"

    def address(self, buffer: Buffer, offset: Linear, narrow: bool) -> Instruction:
        """While a stage is filled, each multiple of a stride is added late: one instruction spares two registers."""
        is_small = narrow and all(atom.dtype == "int32" and abs(n) < 2**20 for atom, n in offset.terms)
        if not self.is_filling or not is_small:
            return super().address(buffer, offset, narrow)
        build = self.build
        strides = [(atom, n) for atom, n in offset.terms if atom.op == "cast" and atom.operand.op == "parameter"]
        rest = Linear(tuple(term for term in offset.terms if term not in strides))
        pointer = build.address(self.base_of(buffer), rest, buffer.dtype, "int32")
        for stride, count in sorted(strides, key=lambda term: build.order[term[0]]):
            pointer = build.pure("mad_wide", "pointer", 1, pointer, stride, detail=count * buffer.itemsize)
        return build.address(pointer, Linear((), offset.constant), buffer.dtype, "int32")

    def read_from_group(self, node: Node, bindings: Bindings, place: int) -> Instruction:
        """A mask that varies within the group is that of its first element."""
        if (unit := unit_axis(node)) and unit in node.mask.free:
            bindings = {**bindings, unit: Linear((), bindings[unit].constant - place)}
        return self.build.lane(self.fetch(node, bindings), place)

    def put_across(self, node: Node, bindings: Bindings, mask: Instruction | None) -> None:
        across = node.detail.across
        self.put(node, {**bindings, across: self.lane_numbers(across.extent)}, self.joined(node, bindings), mask)

    def prefetch_ahead(self, node: Node, bindings: Bindings, width: int) -> None:
        """A GPU may ask only for what a later iteration will read."""
        build, (loop, iterations, level) = self.build, node.detail.ahead
        ((counter, _),) = bindings[loop].terms
        remaining = build.apply("sub", build.apply("sub", counter.stop, 1), counter)
        ahead = {**bindings, loop: linear_of(build.apply("add", build.apply("min", remaining, iterations), counter))}
        masks = [mask] if (mask := self.mask(node.mask, ahead)) else []
        build.pure("prefetch", "void", 1, self.pointer(node, ahead, width)[0], *masks, detail=level)
