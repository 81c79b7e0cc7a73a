"""The CPU's side of the emitter: SIMD registers, masked memory access, and a loop over blocks."""

from __future__ import annotations

from functools import partial

from ..llvm.emitter import Emitter, Parts
from ..llvm.text import DTYPE_BITS, LlvmValue, llvm_suffix, llvm_type
from ..loops.instructions import Access, Instruction, Routine
from .driver import CANCELLED_WORD, CPU_TABLE_HEADER
from .host import Processor
from .math_functions import CpuElementary
from .unmask_interiors import has_loop

WIDEST_SHUFFLED_STRIDE = 4  # beyond it a gather beats wide loads and shuffles

# Without the two widths, LLVM splits 512-bit vectors on Intel's processors.
# On a stack that is not aligned, spilled vectors straddle cache lines. The entry aligns it, and the module promises so:
# a body that aligned its own would lose a register to the frame pointer.
CPU_ENTRY = """
define void @run_blocks(i8* %table, i64 %first, i64 %last) nounwind alignstack(64) "stackrealign" {
  notail call void @blocks(i8* %table, i64 %first, i64 %last)
  ret void
}
attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"override-stack-alignment", i32 64}
"""


class CpuEmitter(Emitter):
    def __init__(self, routine: Routine, target: Processor) -> None:
        super().__init__(routine, CpuElementary(target))
        self.target = target
        self.native_halves = target.arm or target.has("f16c") or target.avx512

    def module(self) -> str:
        """Defines `run_blocks(table, first, last)`. The table holds a word for each argument."""
        table = LlvmValue(self.code, "pointer", 1, "%table")
        for position, dtype in enumerate(self.routine.parameters, CPU_TABLE_HEADER):
            self.parameters.append(self.read(table.offset(position, "int64"), dtype, 1, 8))
        first, last = (LlvmValue(self.code, "int64", 1, name) for name in ("%first", "%last"))
        with self.code.repeat(first, last, first.like(1)) as self.block:
            self.write(self.routine.body)
        return self.code.module("void @blocks(i8* %table, i64 %first, i64 %last) noinline #0") + CPU_ENTRY

    def width(self, lanes: int) -> int:
        return lanes

    def emit_block(self, instruction: Instruction) -> Parts:
        return [self.cast(self.block, instruction.dtype)]

    def emit_thread(self, instruction: Instruction) -> Parts:
        return [self.code.constant(instruction.dtype, 1, 0)]

    def emit_extract(self, instruction: Instruction, value: Parts) -> Parts:
        return [value[0].lane(instruction.detail)]

    def emit_join(self, instruction: Instruction, *scalars: Parts) -> Parts:
        return [self.code.join([scalar[0] for scalar in scalars])]

    def emit_permute(self, instruction: Instruction, a: Parts, b: Parts) -> Parts:
        return [a[0].shuffle(instruction.detail, b[0])]

    def emit_any(self, instruction: Instruction, mask: Parts) -> Parts:
        return [mask[0].any()]

    def emit_scratch(self, instruction: Instruction) -> Parts:
        return [LlvmValue(self.code, "pointer", 1, self.code.allocate(f"[{instruction.detail} x i8]", 64))]

    def emit_prefetch(self, instruction: Instruction, pointer: Parts) -> Parts:
        for address in self.scalars(pointer):
            self.code.call("llvm.prefetch.p0", "void", 1, address, "i32 0", f"i32 {4 - instruction.detail}", "i32 1")
        return []

    def from_float16(self, value: LlvmValue) -> LlvmValue:
        if not self.native_halves:
            return super().from_float16(value)
        kind = value.type.replace("i16", "half")
        half = self.code.assign(f"bitcast {value} to {kind}")
        return self.code.value("float32", value.lanes, f"fpext {kind} {half} to {llvm_type('float32', value.lanes)}")

    def to_float16(self, value: LlvmValue) -> LlvmValue:
        if not self.native_halves:
            return super().to_float16(value)
        kind = value.type.replace("float", "half")
        half = self.code.assign(f"fptrunc {value} to {kind}")
        return self.code.value("float16", value.lanes, f"bitcast {kind} {half} to {llvm_type('float16', value.lanes)}")

    def saturate(self, value: LlvmValue, dtype: str) -> LlvmValue:
        """Before AVX-512, only 32-bit integers can be made a vector at a time."""
        if dtype != "int64" or value.lanes == 1 or not self.target.x86 or self.target.avx512:
            return super().saturate(value, dtype)
        is_wide, near = (~(abs(value) < 2.0**31)).any(), value.convert("fptosi", "int32").convert("sext", dtype)
        return self.code.replace(is_wide, near, partial(super().saturate, value, dtype), rare=True)

    def emit_load(self, instruction: Instruction, pointer: Parts, mask: Parts | None = None) -> Parts:
        if not (instruction.detail or Access()).mostly_contiguous:
            return super().emit_load(instruction, pointer, mask)
        (base,), (spread,) = (self.values[arg] for arg in instruction.args[0].args)
        first, read = spread.lane(0), partial(super().emit_load, instruction)
        is_bent = spread.compare(
            "ne", first.splat(spread.lanes) + self.code.constants(spread.dtype, range(spread.lanes))
        ).any()
        zeros = self.code.constant(instruction.dtype, instruction.lanes, 0)
        straight = self.code.replace(~is_bent, zeros, lambda: read([base.offset(first, instruction.dtype)], mask)[0])
        return [self.code.replace(is_bent, straight, lambda: read(pointer, mask)[0], rare=True)]

    def emit_load_rows(self, instruction: Instruction, pointer: Parts, mask: Parts | None = None) -> Parts:
        dtype, width, starts = instruction.dtype, len(instruction.detail), pointer[0]
        count, is_read = instruction.lanes // width, self.code.constants("bool", instruction.detail)
        if starts.lanes == 1:
            live = is_read.shuffle([*range(width)] * count)
            if mask:
                live &= mask[0].splat(count).shuffle([lane // width for lane in range(live.lanes)])
            return self.masked_load(dtype, live.lanes, starts, [live], Access())
        if mask:
            starts = mask[0].pick(starts, self.zeros().splat(count))
        rows = [self.masked_load(dtype, width, starts.lane(lane), [is_read], Access())[0] for lane in range(count)]
        while len(rows) > 1:
            rows = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
            if rows[0].lanes * DTYPE_BITS[dtype] <= self.target.vector_bits:
                rows = list(map(self.opaque, rows))
        return rows

    def opaque(self, vector: LlvmValue) -> LlvmValue:
        """LLVM would merge the shuffles on both sides of it into many more."""
        return self.code.value(
            vector.dtype, vector.lanes, f'call {vector.type} asm "", "=v,0"({vector}) nounwind readnone'
        )

    def zeros(self) -> LlvmValue:
        """A masked read that is sent here needs no branch."""
        self.code.globals["zeros"] = "@zeros = internal constant [64 x i64] zeroinitializer, align 64"
        return LlvmValue(self.code, "pointer", 1, "@zeros")

    def load(self, dtype: str, lanes: int, pointer: Parts, mask: Parts | None, access: Access) -> Parts:
        address, size = pointer[0], DTYPE_BITS[dtype] // 8
        if address.lanes == 1 and (lanes == 1 or abs(access.stride) == 1) and (not mask or mask[0].lanes == 1):
            backwards = lanes > 1 and access.stride < 0
            address = address.offset(1 - lanes, dtype) if backwards else address
            address = mask[0].pick(address, self.zeros()) if mask else address
            value = self.read(address, dtype, lanes, size, access.constant)
            return [value.shuffle(range(lanes)[::-1]) if backwards else value]
        if address.lanes > 1 or abs(access.stride) != 1 or self.target.has_masked_loads(size):
            return self.masked_load(dtype, lanes, address, mask, access)
        assert mask
        zeros, is_whole = self.code.constant(dtype, lanes, 0), ~(~mask[0]).any()
        whole = self.code.replace(is_whole, zeros, lambda: self.load(dtype, lanes, pointer, None, access)[0])
        return [self.code.replace(~is_whole, whole, lambda: self.masked_load(dtype, lanes, address, mask, access)[0])]

    def masked_load(self, dtype: str, lanes: int, address: LlvmValue, mask: Parts | None, access: Access) -> Parts:
        size = DTYPE_BITS[dtype] // 8
        address, live, places = self.footprint(address, dtype, lanes, mask, access.stride)
        if mask and not places and not self.target.avx512:  # LLVM would branch for each lane
            address, live = live.pick(address, self.zeros().splat(lanes)), live.like(True)
        name = f"llvm.masked.{'load' if places else 'gather'}.{llvm_suffix(dtype, live.lanes)}"
        zeros = self.code.constant(dtype, live.lanes, 0)
        value = self.code.call(
            name + self.pointer_suffix(address), dtype, live.lanes, address, f"i32 {size}", live, zeros
        )
        return [value.shuffle(places) if places else value]

    def store(self, pointer: Parts, value: Parts, mask: Parts | None, access: Access) -> None:
        address, data = pointer[0], value[0]
        dtype, lanes, size = data.dtype, data.lanes, DTYPE_BITS[data.dtype] // 8
        if address.lanes == 1 and (lanes == 1 or abs(access.stride) == 1) and not mask:
            if lanes > 1 and access.stride < 0:
                address, data = address.offset(1 - lanes, dtype), data.shuffle(range(lanes)[::-1])
            self.put(address, data, size)
        elif mask and address.lanes == 1 and abs(access.stride) == 1 and not self.target.avx512:
            is_partial = (~mask[0]).any()  # elsewhere a masked store takes as long as ten plain ones
            with self.code.when(~is_partial):
                self.store(pointer, value, None, access)
            with self.code.when(is_partial):
                self.masked_store(address, data, mask, access)
        else:
            self.masked_store(address, data, mask, access)

    def masked_store(self, address: LlvmValue, data: LlvmValue, mask: Parts | None, access: Access) -> None:
        dtype, lanes, size = data.dtype, data.lanes, DTYPE_BITS[data.dtype] // 8
        address, live, places = self.footprint(address, dtype, lanes, mask, access.stride)
        name = f"llvm.masked.{'store' if places else 'scatter'}.{llvm_suffix(dtype, live.lanes)}"
        data = self.spread(data, places, live.lanes) if places else data
        self.code.call(name + self.pointer_suffix(address), "void", 1, data, address, f"i32 {size}", live)

    def footprint(
        self, address: LlvmValue, dtype: str, lanes: int, mask: Parts | None, stride: int
    ) -> tuple[LlvmValue, LlvmValue, list[int]]:
        """The start of one wide access, its mask and each lane's place in it; or pointers, their mask and no places."""
        live = mask[0].splat(lanes) if mask else self.code.constant("bool", lanes, True)
        if address.lanes > 1:
            return address, live, []
        offsets = [lane * stride for lane in range(lanes)]
        if not 0 < abs(stride) <= WIDEST_SHUFFLED_STRIDE:
            index = "int32" if abs(offsets[-1]) < 2**31 else "int64"
            return address.offset(self.code.constants(index, offsets), dtype), live, []
        places = [offset - min(offsets) for offset in offsets]
        return address.offset(min(offsets), dtype), self.spread(live, places, lanes * abs(stride)), places

    def spread(self, value: LlvmValue, places: list[int], width: int) -> LlvmValue:
        """Moves each lane to its place in a vector of zeros."""
        lanes = {place: lane for lane, place in enumerate(places)}
        return value.shuffle([lanes.get(place, value.lanes) for place in range(width)])

    def pointer_suffix(self, address: LlvmValue) -> str:
        return ".p0" if address.lanes == 1 else f".v{address.lanes}p0"

    def combine(self, kind: str, pointer: LlvmValue, value: LlvmValue) -> None:
        size = DTYPE_BITS[value.dtype] // 8
        old = self.read(pointer, value.dtype, 1, size)
        if kind in ("sum", "prod"):
            return self.put(pointer, old + value if kind == "sum" else old * value, size)
        self.put(pointer, self.functions.extreme(kind, old, value), size)

    def fetch_add(self, pointer: LlvmValue, value: LlvmValue) -> LlvmValue:
        size = DTYPE_BITS[value.dtype] // 8
        old = self.read(pointer, value.dtype, 1, size)
        self.put(pointer, old + value, size)
        return old


class CancellableEmitter(CpuEmitter):
    """Leaves the innermost loops as they are, unless they are the outermost too."""

    loop_depth = 0

    def emit_loop(self, instruction: Instruction, *bounds: list[LlvmValue]) -> list[LlvmValue]:
        if self.loop_depth == 0 or has_loop(instruction.body):
            instruction.body = [Instruction("return_if_cancelled"), *instruction.body]
        self.loop_depth += 1
        parts = super().emit_loop(instruction, *bounds)
        self.loop_depth -= 1
        return parts

    def emit_return_if_cancelled(self, instruction: Instruction) -> list[LlvmValue]:
        word = LlvmValue(self.code, "pointer", 1, "%table").offset(CANCELLED_WORD, "int64")
        cancelled = self.code.value("int64", 1, f"load volatile i64, {word.pointing_to('i64')}, align 8")
        with self.code.when(cancelled.compare("ne", 0), rare=True):
            self.code.lines.append("ret void")
            self.code.begin(f"unreachable{self.code.fresh()}")
        return []
