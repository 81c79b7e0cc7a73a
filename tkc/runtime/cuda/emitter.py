"""The GPU's side of the emitter: scalar arithmetic, wide and predicated memory access, warps and atomics."""

from __future__ import annotations

import functools
import operator

from ..llvm.emitter import Emitter, Parts
from ..llvm.text import DTYPE_BITS, LlvmValue, llvm_type
from ..loops.instructions import Access, Instruction, Routine
from .math_functions import CudaElementary, ptx_register


class CudaEmitter(Emitter):
    functions: CudaElementary

    def __init__(self, routine: Routine, capability: tuple[int, int]) -> None:
        super().__init__(routine, CudaElementary(capability))

    def module(self, layout: str, version: tuple[int, ...], name: str) -> str:
        """The kernel in NVVM IR of that data layout and version."""
        code = self.code
        self.parameters = [LlvmValue(code, dtype, 1, f"%p{k}") for k, dtype in enumerate(self.routine.parameters)]
        self.write(self.routine.body)
        kernel = f"void ({', '.join(each.type for each in self.parameters)})* @{name}"
        notes = [("kernel", 1), ("maxntidx", self.routine.threads)]
        if self.routine.resident:
            notes.append(("minctasm", self.routine.resident))
        annotations = ", ".join(code.metadata(f'!{{{kernel}, !"{note}", i32 {number}}}') for note, number in notes)
        numbers = code.metadata(f"!{{{', '.join(f'i32 {number}' for number in version)}}}")
        return "\n".join(
            [
                'target triple = "nvptx64-nvidia-cuda"',
                f'target datalayout = "{layout}"',
                code.module(f"void @{name}({', '.join(map(str, self.parameters))})"),
                f"!nvvm.annotations = !{{{annotations}}}",
                f"!nvvmir.version = !{{{numbers}}}",
            ]
        )

    def width(self, lanes: int) -> int:
        return 1

    def compute(self, instruction: Instruction, *args: LlvmValue) -> LlvmValue:
        if instruction.dtype == "int32" and instruction.op in ("add", "sub", "mul"):
            # Only indices are int32. As they do not overflow, constant offsets can move into the addresses.
            return args[0].binary(f"{instruction.op} nsw", args[1])
        return super().compute(instruction, *args)

    def special_register(self, name: str, dtype: str) -> Parts:
        number = self.code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "uint32", 1)
        return [self.cast(number, dtype)]

    def emit_block(self, instruction: Instruction) -> Parts:
        return self.special_register("ctaid", instruction.dtype)

    def emit_thread(self, instruction: Instruction) -> Parts:
        return self.special_register("tid", instruction.dtype)

    def emit_extract(self, instruction: Instruction, value: Parts) -> Parts:
        return [value[instruction.detail]]

    def emit_join(self, instruction: Instruction, *scalars: Parts) -> Parts:
        return [scalar[0] for scalar in scalars]

    def emit_permute(self, instruction: Instruction, a: Parts, b: Parts) -> Parts:
        return [(a + b)[lane] for lane in instruction.detail]

    def emit_any(self, instruction: Instruction, mask: Parts) -> Parts:
        return [functools.reduce(operator.or_, mask)]

    def emit_prefetch(self, instruction: Instruction, pointer: Parts, mask: Parts | None = None) -> Parts:
        live = (mask[0] if mask else self.code.constant("bool", 1, True)).convert("zext", "int32")
        text = "{ .reg .pred live; setp.ne.b32 live, $1, 0; @live prefetch.global.L2 [$0]; }"
        self.code.lines.append(f'call void asm sideeffect "{text}", "l,r"({pointer[0]}, {live}) nounwind')
        return []

    def emit_mad_wide(self, instruction: Instruction, pointer: Parts, count: Parts) -> Parts:
        text = f'"mad.wide.s32 $0, $2, {instruction.detail}, $1;", "=l,l,r"({pointer[0]}, {count[0]})'
        address = self.code.assign(f"call i8 addrspace(1)* asm {text} nounwind readnone")
        return [self.code.value("pointer", 1, f"addrspacecast i8 addrspace(1)* {address} to i8*")]

    def emit_scratch(self, instruction: Instruction) -> Parts:
        name, kind = f"shared{self.code.fresh()}", f"[{instruction.detail} x i8]"
        self.code.globals[name] = f"@{name} = internal addrspace(3) global {kind} undef, align 64"
        start = self.code.assign(f"bitcast {kind} addrspace(3)* @{name} to i8 addrspace(3)*")
        return [self.code.value("pointer", 1, f"addrspacecast i8 addrspace(3)* {start} to i8*")]

    def emit_barrier(self, instruction: Instruction) -> Parts:
        self.code.call("llvm.nvvm.barrier0", "void", 1)
        return []

    def emit_exchange(self, instruction: Instruction, value: Parts) -> Parts:
        return [self.exchange(part, instruction.detail) for part in value]

    def exchange(self, value: LlvmValue, distance: int) -> LlvmValue:
        size = DTYPE_BITS[value.dtype]
        if size < 32:
            return self.exchange(value.convert("zext", "int32"), distance).convert("trunc", value.dtype)
        if size > 32:
            halves = (value.bits() >> shift for shift in (0, 32))
            low, high = (self.exchange(half.convert("trunc", "int32"), distance) for half in halves)
            return (low.convert("zext", "int64") | high.convert("zext", "int64") << 32).view(value.dtype)
        shuffle = f'"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", "=r,r"({value.bits()})'
        return self.code.value("int32", 1, f"call i32 asm sideeffect {shuffle} convergent nounwind").view(value.dtype)

    def from_float16(self, value: LlvmValue) -> LlvmValue:
        return self.functions.ptx("cvt.f32.f16", value)

    def to_float16(self, value: LlvmValue) -> LlvmValue:
        return self.functions.ptx("cvt.rn.f16.f32", value, dtype="float16")

    def to_bfloat16(self, value: LlvmValue) -> LlvmValue:
        if self.functions.capability < (8, 0):
            return super().to_bfloat16(value)
        return self.functions.ptx("cvt.rn.bf16.f32", value, dtype="bfloat16")

    def transactions(
        self, dtype: str, lanes: int, pointer: Parts, mask: Parts | None, access: Access
    ) -> list[tuple[LlvmValue, range, LlvmValue | None]]:
        """The address, lanes and mask of each memory instruction. The widest moves 16 bytes."""
        whole = len(pointer) == 1 and len(mask or ()) <= 1 and access.aligned and access.stride == 1 and lanes in (2, 4)
        width = min(lanes, 128 // DTYPE_BITS[dtype]) if whole else 1
        return [
            (
                pointer[first] if len(pointer) == lanes else pointer[0].offset(first * access.stride, dtype),
                range(first, first + width),
                mask[first % len(mask)] if mask else None,
            )
            for first in range(0, lanes, width)
        ]

    def load(self, dtype: str, lanes: int, pointer: Parts, mask: Parts | None, access: Access) -> Parts:
        if lanes == 8 and access.aligned:  # NVVM would move eight halves in two instructions
            words = self.load("uint32", 4, pointer, mask, access)
            return [half.convert("trunc", "uint16").view(dtype) for word in words for half in (word, word >> 16)]
        parts = []
        for address, group, live in self.transactions(dtype, lanes, pointer, mask, access):
            if live and access.constant:
                parts += self.predicated_load(dtype, len(group), address, live)
                continue
            size = len(group) * DTYPE_BITS[dtype] // 8
            read = functools.partial(self.read, address, dtype, len(group), size, access.constant)
            zeros = LlvmValue(self.code, dtype, len(group), "zeroinitializer")
            parts += self.scalars([self.code.replace(live, zeros, read) if live else read()])
        return parts

    def predicated_load(self, dtype: str, lanes: int, address: LlvmValue, live: LlvmValue) -> Parts:
        """A load through the read-only cache with no branch around it, so that several can be in flight."""
        size = DTYPE_BITS[dtype]
        held = f"uint{max(16, size)}"  # PTX has no registers of one byte
        outputs = [f"${lane}" for lane in range(lanes)]
        text = f"{{ .reg .pred live; setp.ne.b32 live, ${lanes + 1}, 0; "
        text += "".join(f"mov.b{DTYPE_BITS[held]} {output}, 0; " for output in outputs)
        vector, target = (f".v{lanes}", f"{{{', '.join(outputs)}}}") if lanes > 1 else ("", "$0")
        text += f"@live ld.global.nc{vector}.u{size} {target}, [${lanes}]; }}"
        kind = f"{{{', '.join([llvm_type(held)] * lanes)}}}" if lanes > 1 else llvm_type(held)
        registers = f"=&{ptx_register(held)}," * lanes + "l,r"
        operands = f"{address}, {live.convert('zext', 'int32')}"
        loaded = self.code.assign(f'call {kind} asm sideeffect "{text}", "{registers}"({operands}) nounwind')
        names = [self.code.assign(f"extractvalue {kind} {loaded}, {k}") if lanes > 1 else loaded for k in range(lanes)]
        words = [LlvmValue(self.code, held, 1, name) for name in names]
        return [word.convert("trunc", dtype) if size == 8 else word.view(dtype) for word in words]

    def store(self, pointer: Parts, value: Parts, mask: Parts | None, access: Access) -> None:
        if len(value) == 8 and access.aligned:
            halves = [half.view("uint16").convert("zext", "uint32") for half in value]
            value = [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
        dtype = value[0].dtype
        for address, group, live in self.transactions(dtype, len(value), pointer, mask, access):
            with self.code.when(live or self.code.constant("bool", 1, True)):
                self.put(address, self.code.join([value[lane] for lane in group]), len(group) * DTYPE_BITS[dtype] // 8)

    def emit_update(self, instruction: Instruction, pointer: Parts, value: Parts, mask: Parts | None = None) -> Parts:
        if len(pointer) == len(value):
            return super().emit_update(instruction, pointer, value, mask)
        if self.functions.capability < (9, 0):
            addresses = [pointer[0].offset(lane, value[0].dtype) for lane in range(len(value))]
            return super().emit_update(instruction, addresses, value, mask)
        text = f"red.global.add.v{len(value)}.f32 [$0], {{{', '.join(f'${lane + 1}' for lane in range(len(value)))}}};"
        operands = ", ".join(map(str, (pointer[0], *value)))
        with self.code.when(mask[0] if mask else self.code.constant("bool", 1, True)):
            self.code.lines.append(f'call void asm sideeffect "{text}", "l{",f" * len(value)}"({operands}) nounwind')
        return []

    def combine(self, kind: str, pointer: LlvmValue, value: LlvmValue) -> None:
        if kind == "prod":
            self.atomic_product(pointer, value)
        elif not value.floating:
            self.atomic("add" if kind == "sum" else kind, pointer, value)
        elif kind == "sum":
            self.fetch_add(pointer, value)
        else:
            self.atomic_extreme(kind, pointer, value)

    def fetch_add(self, pointer: LlvmValue, value: LlvmValue) -> LlvmValue:
        suffix = f"f{DTYPE_BITS[value.dtype]}"
        name = f"llvm.nvvm.atomic.load.add.{suffix}.p0{suffix}"
        return self.code.call(name, value.dtype, 1, pointer.pointing_to(value.type), value)

    def atomic(self, operation: str, pointer: LlvmValue, value: LlvmValue) -> None:
        self.code.assign(f"atomicrmw {operation} {pointer.pointing_to(value.type)}, {value} monotonic")

    def atomic_product(self, pointer: LlvmValue, value: LlvmValue) -> None:
        """Tries again until no other thread has come between its read and its write."""
        code, number, bits = self.code, self.code.fresh(), f"int{DTYPE_BITS[value.dtype]}"
        kind, before = llvm_type(bits), self.code.label
        address = pointer.pointing_to(kind)
        first = code.assign(f"load volatile {kind}, {address}")
        code.lines.append(f"br label %again{number}")
        code.begin(f"again{number}")
        old = code.value(bits, 1, f"phi {kind} [{first}, %{before}], [%found{number}, %again{number}]")
        new = (old.view(value.dtype) * value).bits()
        outcome = code.assign(f"cmpxchg {address}, {old}, {new} monotonic monotonic")
        code.lines.append(f"%found{number} = extractvalue {{{kind}, i1}} {outcome}, 0")
        is_done = old.compare("eq", LlvmValue(code, bits, 1, f"%found{number}"))
        code.lines.append(f"br {is_done}, label %after{number}, label %again{number}")
        code.begin(f"after{number}")

    def atomic_extreme(self, kind: str, pointer: LlvmValue, value: LlvmValue) -> None:
        """Floats order as their bits do: signed when positive, and unsigned in reverse when negative.

        A NaN is written as the pattern that wins in both orders. The plain read skips the terms that have already
        lost, and spares a NaN of any other pattern that was there before the launch.
        """
        size = DTYPE_BITS[value.dtype]
        old = self.code.value(value.dtype, 1, f"load volatile {value.type}, {pointer.pointing_to(value.type)}")
        with self.code.when(~(old.isnan() | (old < value if kind == "min" else old > value))):
            bits = value.isnan().pick(-1 if kind == "min" else 2 ** (size - 1) - 1, value.bits())
            with self.code.when(bits >= 0):
                self.atomic(kind, pointer, bits)
            with self.code.when(bits < 0):
                self.atomic("umax" if kind == "min" else "umin", pointer, bits)
