"""Writes the instructions of `loops/tiles.py` as inline PTX, since NVVM has no intrinsics for them."""

from __future__ import annotations

from collections.abc import Sequence

from ...llvm.emitter import Parts
from ...llvm.text import LlvmValue, llvm_type
from ...loops.instructions import WARP, Instruction
from ...loops.tiles import CHUNK, LINE_BYTES, MMA_DEPTH, PANEL, TILE_ALIGNMENT, Mma, TileLayout
from ..emitter import CudaEmitter
from ..math_functions import ptx_register

PTX_HALVES = {"float16": "f16", "bfloat16": "bf16"}
TILE_MEMORY = "[0 x i8] addrspace(3)* @tiles"
# The high word of a wgmma descriptor: the 128-byte swizzle, and the distance between groups of eight lines.
DESCRIPTOR_HIGH = 1 << 30 | 8 * LINE_BYTES // 16


def register_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


class TensorCoreEmitter(CudaEmitter):
    def assembly(
        self, text: str, inputs: Parts, results: Sequence[str] = (), updated: Sequence[LlvmValue] = ()
    ) -> Parts:
        """PTX with side effects. Its operands are numbered: the `results` or the `updated` values, then the inputs."""
        dtypes = [*results, *(value.dtype for value in updated)]
        rules = [f"={ptx_register(dtype)}" for dtype in dtypes] + [ptx_register(value.dtype) for value in inputs]
        rules += [*map(str, range(len(updated))), "~{memory}"]
        kind = f"{{{', '.join(map(llvm_type, dtypes))}}}" if len(dtypes) > 1 else llvm_type((*dtypes, "void")[0])
        operands = ", ".join(map(str, [*inputs, *updated]))
        call = f'call {kind} asm sideeffect "{text}", "{",".join(rules)}"({operands}) convergent nounwind'
        if not dtypes:
            self.code.lines.append(call)
            return []
        whole = self.code.assign(call)
        if len(dtypes) == 1:
            return [LlvmValue(self.code, dtypes[0], 1, whole)]
        return [self.code.value(dtype, 1, f"extractvalue {kind} {whole}, {k}") for k, dtype in enumerate(dtypes)]

    def compute(self, instruction: Instruction, *args: LlvmValue) -> LlvmValue:
        if instruction.op == "div" and instruction.dtype == "float32" and args[0].name != args[0].like(1).name:
            # The exact division calls a subroutine, and ptxas then runs every wgmma alone. This is within two places.
            return self.functions.ptx("div.full.f32", *args)
        return super().compute(instruction, *args)

    def tile_array(self) -> str:
        self.code.globals["tiles"] = f"@tiles = external addrspace(3) global [0 x i8], align {TILE_ALIGNMENT}"
        return TILE_MEMORY

    def tile_address(self, place: LlvmValue) -> LlvmValue:
        return self.code.value("int32", 1, f"ptrtoint {self.tile_array()} to i32") + place

    def emit_tile_memory(self, instruction: Instruction) -> Parts:
        start = self.code.assign(f"bitcast {self.tile_array()} to i8 addrspace(3)*")
        return [self.code.value("pointer", 1, f"addrspacecast i8 addrspace(3)* {start} to i8*")]

    def emit_uniform(self, instruction: Instruction, value: Parts) -> Parts:
        return self.assembly("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", value, ["int32"])

    def emit_pack(self, instruction: Instruction, low: Parts, high: Parts) -> Parts:
        return [self.functions.ptx(f"cvt.rn.{PTX_HALVES[instruction.detail]}x2.f32", *high, *low, dtype="int32")]

    def emit_copy_async(
        self, instruction: Instruction, place: Parts, pointer: Parts, mask: Parts | None = None
    ) -> Parts:
        size = instruction.detail
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}{', $2' if mask else ''};"
        read = [mask[0].pick(self.code.constant("int32", 1, size), 0)] if mask else []
        return self.assembly(text, [self.tile_address(place[0]), *pointer, *read])

    def emit_copy_commit(self, instruction: Instruction) -> Parts:
        return self.assembly("cp.async.commit_group;", [])

    def emit_copy_wait(self, instruction: Instruction) -> Parts:
        fence = " fence.proxy.async.shared::cta;" if self.routine.uses_wgmma else ""  # which reads by another path
        return self.assembly(f"cp.async.wait_group {instruction.detail};{fence}", [])

    def emit_mma(self, instruction: Instruction, slots: Parts, left: Parts, right: Parts) -> Parts:
        mma: Mma = instruction.detail
        before = self.emit_get(instruction, slots) if mma.accumulates else []
        after = (self.wgmma if mma.is_wgmma else self.mma_sync)(mma, before, left, right[0])
        return self.emit_set(instruction, slots, after)

    def emit_mma_wait(self, instruction: Instruction, *variables: Parts) -> Parts:
        if self.routine.uses_wgmma:
            self.assembly(f"wgmma.wait_group.sync.aligned {instruction.detail};", [])
            for slots in variables:  # an empty statement that changes them keeps NVVM from reading them earlier
                self.emit_set(instruction, slots, self.assembly("", [], updated=self.emit_get(instruction, slots)))
        return []

    def descriptors(self, place: LlvmValue, layout: TileLayout, depth: int) -> Parts:
        """One for each 16 terms. Only a transposed operand spans several panels in one instruction."""
        panel_bytes, start, found = layout.lines * LINE_BYTES, self.tile_address(place).view("uint32") >> 4, []
        for first in range(0, depth, MMA_DEPTH):
            along = first * LINE_BYTES if layout.transposed else first // PANEL * panel_bytes + first % PANEL * 2
            low = start + (along // 16 + ((panel_bytes // 16 if layout.transposed else 1) << 16))
            text = f'"mov.b64 $0, {{$1, {DESCRIPTOR_HIGH}}};", "=l,r"({low})'
            found.append(self.code.value("int64", 1, f"call i64 asm {text} nounwind readnone"))
        return found

    def wgmma(self, mma: Mma, total: Parts, left: Parts, right: LlvmValue) -> Parts:
        """The fence and all the steps are one statement, so that no move of an accumulator can come between them."""
        count, half, inputs = mma.columns // 2, PTX_HALVES[mma.dtype], Parts()
        head = f"wgmma.mma_async.sync.aligned.m64n{mma.columns}k16.f32.{half}.{half} {register_list(0, count)}"
        orders = "".join(f", {int(layout.transposed)}" for layout in (mma.left, mma.right) if layout)
        lefts, width = (self.descriptors(left[0], mma.left, mma.depth), 1) if mma.left else (left, 4)
        lines = ["wgmma.fence.sync.aligned;"]
        for step, descriptor in enumerate(self.descriptors(right, mma.right, mma.depth)):
            first = count + len(inputs)
            inputs += [*lefts[width * step : width * (step + 1)], descriptor]
            a = f"${first}" if mma.left else register_list(first, 4)
            lines.append(f"{head}, {a}, ${first + width}, {int(mma.accumulates or step > 0)}, 1, 1{orders};")
        text = " ".join([*lines, "wgmma.commit_group.sync.aligned;"])
        return self.assembly(text, inputs, [] if total else ["float32"] * count, total)

    def mma_sync(self, mma: Mma, total: Parts, left: Parts, right: LlvmValue) -> Parts:
        half, total = PTX_HALVES[mma.dtype], total or [self.code.constant("float32", 1, 0)] * (mma.columns // 2)
        operands = ", ".join(register_list(first, count) for first, count in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {operands};"
        (thread,) = self.special_register("tid", "int32")
        lane, top = thread & WARP - 1, (thread >> 5 & 3) * 16
        second, third = (lane >> 3 & 1) * 8, (lane >> 4) * 8  # where the lane's matrix lies, of the four of a load
        for first in range(0, mma.depth, MMA_DEPTH):
            if mma.left:
                a = self.matrices(left[0], mma.left, lane, top + second, third + first)
            else:
                a = left[first // 4 : first // 4 + 4]
            for column in range(0, mma.columns, 16):
                b = self.matrices(right, mma.right, lane, third + column, second + first)
                for at, pair in ((column // 2, b[:2]), (column // 2 + 4, b[2:])):
                    total[at : at + 4] = self.assembly(text, [*a, *pair, *total[at : at + 4]], ["float32"] * 4)
        return total

    def matrices(
        self, place: LlvmValue, layout: TileLayout, lane: LlvmValue, side: LlvmValue, term: LlvmValue
    ) -> Parts:
        """Loads four 8 x 8 matrices. Each eight lanes say at which row or column and at which term theirs starts."""
        line, along = (term, side) if layout.transposed else (side, term)
        chunk, within = along >> 3, lane & 7
        offset = (chunk >> 3) * (layout.lines * LINE_BYTES) + (line + within) * LINE_BYTES
        address = self.tile_address(place) + offset + (chunk & 7 ^ within) * (2 * CHUNK)
        order = ".trans" if layout.transposed else ""
        text = f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {register_list(0, 4)}, [$4];"
        return self.assembly(text, [address], ["int32"] * 4)
