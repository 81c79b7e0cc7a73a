"""Turns the loop IR into LLVM IR, as far as the CPU and the GPU agree."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from ..loops.instructions import Access, Instruction, Routine
from .math_functions import Elementary
from .text import DTYPE_BITS, LLVM_COMPARISONS, FunctionText, LlvmValue, llvm_type

Parts = list[LlvmValue]
"""The lanes of a value: one vector on the CPU, and one scalar each on the GPU."""

PLAIN_OPERATIONS: dict[str, Callable[..., LlvmValue]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "fma": lambda a, b, c: a.fma(b, c) if a.floating else a * b + c,
    "shl": lambda a, b: a << (b & DTYPE_BITS[a.dtype] - 1),
    "shr": lambda a, b: a >> (b & DTYPE_BITS[a.dtype] - 1),
    "below": lambda a, b: a.view(f"u{a.dtype}") < b,
    # Hoisted code and idle lanes may meet a divisor of 0, which must not trap.
    "quotient": lambda a, b: a.binary("udiv", b.compare("eq", 0).pick(1, b)),
    "remainder": lambda a, b: a.binary("urem", b.compare("eq", 0).pick(1, b)),
}


class Emitter(ABC):
    """The method `emit_<op>` writes an instruction; one without such a method works lane by lane."""

    def __init__(self, routine: Routine, functions: Elementary) -> None:
        self.routine = routine
        self.functions = functions
        self.code: FunctionText = functions.code
        self.values: dict[Instruction, Parts] = {}
        self.parameters: list[LlvmValue] = []
        self.tables: dict[bytes, int] = {}

    @abstractmethod
    def width(self, lanes: int) -> int:
        """The lanes of each part of a value."""

    @abstractmethod
    def load(self, dtype: str, lanes: int, pointer: Parts, mask: Parts | None, access: Access) -> Parts: ...

    @abstractmethod
    def store(self, pointer: Parts, value: Parts, mask: Parts | None, access: Access) -> None: ...

    @abstractmethod
    def combine(self, kind: str, pointer: LlvmValue, value: LlvmValue) -> None:
        """Updates one element of memory."""

    @abstractmethod
    def fetch_add(self, pointer: LlvmValue, value: LlvmValue) -> LlvmValue:
        """Adds a float to one element of memory, and gives what it held."""

    def write(self, body: list[Instruction]) -> None:
        outer = dict(self.functions.tamed)
        for instruction in body:
            method = getattr(self, f"emit_{instruction.op}", self.lanewise)
            self.values[instruction] = method(instruction, *(self.values[arg] for arg in instruction.args))
        self.functions.tamed = outer

    def lanewise(self, instruction: Instruction, *args: Parts) -> Parts:
        count = instruction.lanes // self.width(instruction.lanes)
        return [self.compute(instruction, *(arg[part % len(arg)] for arg in args)) for part in range(count)]

    def compute(self, instruction: Instruction, *args: LlvmValue) -> LlvmValue:
        op, dtype, lanes = instruction.op, instruction.dtype, self.width(instruction.lanes)
        if op in PLAIN_OPERATIONS:
            return PLAIN_OPERATIONS[op](*args)
        if op in LLVM_COMPARISONS:
            return args[0].compare(op, args[1])
        match op:
            case "const" if dtype in ("float16", "bfloat16"):
                return self.cast(self.code.constant("float64", lanes, instruction.detail), dtype)
            case "const":
                return self.code.constant(dtype, lanes, instruction.detail)
            case "parameter":
                return self.parameters[instruction.detail]
            case "div":
                return self.functions.divide(*args)
            case "floordiv" | "mod":
                return (self.divide_floats if args[0].floating else self.divide_integers)(*args)[op == "mod"]
            case "min" | "max":
                return self.functions.extreme(op, *args)
            case "select":
                return args[0].pick(args[1], args[2])
            case "cast":
                return self.cast(args[0], dtype)
            case "bits":
                return args[0].view(dtype)
            case "call" if instruction.detail == "polygamma":
                return self.functions.polygamma(self.constant_order(instruction.args[0]), args[1])
            case "call":
                return self.functions.apply(instruction.detail, *args)
            case "splat":
                return args[0].splat(lanes)
            case "offset":
                return args[0].offset(args[1], instruction.detail)
        raise NotImplementedError(f"{type(self).__name__} has no instruction {op!r}")

    def constant_order(self, order: Instruction) -> int:
        return int(order.detail) if order.op == "const" else self.constant_order(order.operand)

    def divide_integers(self, a: LlvmValue, b: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        zero, negates = b.compare("eq", 0), b.compare("eq", -1)  # the two divisors that can trap
        divisor = (zero | negates).pick(1, b)
        quotient = a.binary("sdiv", divisor)
        rest = a - quotient * divisor
        wrong_side = rest.compare("ne", 0) & ((rest ^ b) < 0)
        quotient = zero.pick(0, negates.pick(-a, wrong_side.pick(quotient - 1, quotient)))
        return quotient, wrong_side.pick(rest + b, rest)

    def divide_floats(self, a: LlvmValue, b: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        rest = self.functions.library("fmod", a, b)
        exact = rest.compare("eq", 0)
        wrong_side = ~exact & ((rest < 0) ^ (b < 0))
        quotient = self.functions.round((a - rest) / b)
        quotient, ratio = wrong_side.pick(quotient - 1, quotient), a / b
        quotient = quotient.compare("eq", 0).pick(self.functions.copysign(quotient, ratio), quotient)
        rest = exact.pick(self.functions.copysign(rest, b), wrong_side.pick(rest + b, rest))
        return b.compare("eq", 0).pick(ratio, quotient), rest

    def cast(self, value: LlvmValue, dtype: str) -> LlvmValue:
        if value.dtype == dtype:
            return value
        if value.dtype == "bfloat16":
            return self.cast((value.convert("zext", "int32") << 16).view("float32"), dtype)
        if value.dtype == "float16":
            return self.cast(self.from_float16(value), dtype)
        if dtype == "bool":
            return value.compare("ne", 0)
        if dtype in ("float16", "bfloat16"):
            single = value if value.dtype == "float32" else self.round_to_odd(self.cast(value, "float64"))
            return self.to_float16(single) if dtype == "float16" else self.to_bfloat16(single)
        if dtype == "pointer" or DTYPE_BITS[dtype] == DTYPE_BITS[value.dtype] and "float" not in dtype + value.dtype:
            return value.view(dtype)
        wider = DTYPE_BITS[dtype] > DTYPE_BITS[value.dtype]
        if dtype in ("float32", "float64"):
            if value.floating:
                return value.convert("fpext" if wider else "fptrunc", dtype)
            return value.convert("sitofp" if value.signed else "uitofp", dtype)
        if value.floating:
            return self.saturate(value, dtype)
        return value.convert(("sext" if value.signed else "zext") if wider else "trunc", dtype)

    def saturate(self, value: LlvmValue, dtype: str) -> LlvmValue:
        signed = dtype.startswith("int")
        end = 1 << DTYPE_BITS[dtype] - signed
        lowest = -end if signed else 0
        whole = value.convert("fptosi" if signed else "fptoui", dtype)
        return (value >= end).pick(end - 1, (value >= lowest).pick(whole, lowest))

    def round_to_odd(self, value: LlvmValue) -> LlvmValue:
        """A float32 that rounds to the same half as the float64 does; the nearest one might not."""
        single = value.convert("fptrunc", "float32")
        back, bits = abs(single.convert("fpext", "float64")), single.bits()
        return (back > abs(value)).pick(bits - 1 | 1, (back < abs(value)).pick(bits | 1, bits)).view("float32")

    def to_bfloat16(self, value: LlvmValue) -> LlvmValue:
        bits = value.bits()
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return value.isnan().pick(0x7FC0, rounded).convert("trunc", "bfloat16")

    def to_float16(self, value: LlvmValue) -> LlvmValue:
        size = abs(value)
        bits = size.bits()
        normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
        subnormal = (size + 0.5).bits() - 0x3F000000  # the sum's last place is that of a subnormal half
        half = (size < 2.0**-14).pick(subnormal, (size < 65536).pick(normal, 0x7C00))
        return (value.isnan().pick(0x7E00, half) | value.bits() >> 16 & 0x8000).convert("trunc", "float16")

    def from_float16(self, value: LlvmValue) -> LlvmValue:
        bits = value.convert("zext", "int32")
        size = bits & 0x7FFF
        normal = (size >= 0x7C00).pick(size << 13 | 0x7F800000, (size << 13) + (112 << 23))
        subnormal = (size.convert("sitofp", "float32") * 2.0**-24).bits()
        return ((size < 0x400).pick(subnormal, normal) | (bits & 0x8000) << 16).view("float32")

    def scalars(self, value: Parts) -> list[LlvmValue]:
        return [part.lane(lane) for part in value for lane in range(part.lanes)]

    def emit_iota(self, instruction: Instruction) -> Parts:
        width = self.width(instruction.lanes)
        starts = range(0, instruction.lanes, width)
        return [self.code.constants(instruction.dtype, range(start, start + width)) for start in starts]

    def emit_lookup(self, instruction: Instruction, position: Parts) -> Parts:
        data, dtype, width = instruction.detail, instruction.dtype, self.width(instruction.lanes)
        name, kind = f"table{self.tables.setdefault(data, len(self.tables))}", f"[{len(data)} x i8]"
        text = "".join(f"\\{byte:02X}" for byte in data)
        self.code.globals[name] = f'@{name} = internal constant {kind} c"{text}", align 8'
        start = self.code.value("pointer", 1, f"bitcast {kind}* @{name} to i8*")
        found = [self.read(start.offset(one, dtype), dtype, 1, 4) for one in self.scalars(position)]
        return [self.code.join(found[first : first + width]) for first in range(0, len(found), width)]

    def emit_load(self, instruction: Instruction, pointer: Parts, mask: Parts | None = None) -> Parts:
        stored = "uint8" if instruction.dtype == "bool" else instruction.dtype
        parts = self.load(stored, instruction.lanes, pointer, mask, instruction.detail or Access())
        return [self.cast(part, instruction.dtype) for part in parts]

    def emit_store(self, instruction: Instruction, pointer: Parts, value: Parts, mask: Parts | None = None) -> Parts:
        value = [self.cast(part, "uint8") if part.dtype == "bool" else part for part in value]
        if mask and instruction.args[2].lanes == 1:
            with self.code.when(mask[0]):
                self.store(pointer, value, None, instruction.detail or Access())
        else:
            self.store(pointer, value, mask, instruction.detail or Access())
        return []

    def emit_update(self, instruction: Instruction, pointer: Parts, value: Parts, mask: Parts | None = None) -> Parts:
        masks = self.scalars(mask) if mask else [self.code.constant("bool", 1, True)]
        for lane, (address, term) in enumerate(zip(self.scalars(pointer), self.scalars(value), strict=True)):
            with self.code.when(masks[lane % len(masks)]):
                self.combine(instruction.detail, address, term)
        return []

    def emit_fetch_add(
        self, instruction: Instruction, pointer: Parts, value: Parts, mask: Parts | None = None
    ) -> Parts:
        masks, zero = self.scalars(mask or []), self.code.constant(instruction.dtype, 1, 0)
        found = []
        for lane, pair in enumerate(zip(self.scalars(pointer), self.scalars(value), strict=True)):
            add = partial(self.fetch_add, *pair)
            found.append(self.code.replace(masks[lane % len(masks)], zero, add) if masks else add())
        width = self.width(instruction.lanes)
        return [self.code.join(found[first : first + width]) for first in range(0, len(found), width)]

    def emit_variable(self, instruction: Instruction) -> Parts:
        width = self.width(instruction.lanes)
        kind = llvm_type(instruction.dtype, width)
        names = [self.code.allocate(kind, 8) for _ in range(instruction.lanes // width)]
        self.code.lines += [f"store {kind} zeroinitializer, {kind}* {name}, align 8" for name in names]
        return [LlvmValue(self.code, instruction.dtype, width, name) for name in names]

    def emit_get(self, instruction: Instruction, slots: Parts) -> Parts:
        return [
            self.code.value(slot.dtype, slot.lanes, f"load {slot.type}, {slot.type}* {slot.name}, align 8")
            for slot in slots
        ]

    def emit_set(self, instruction: Instruction, slots: Parts, value: Parts) -> Parts:
        for slot, part in zip(slots, value, strict=True):
            self.code.lines.append(f"store {part}, {slot.type}* {slot.name}, align 8")
        return []

    def emit_loop(self, instruction: Instruction, start: Parts, stop: Parts, step: Parts) -> Parts:
        with self.code.repeat(start[0], stop[0], step[0], instruction.detail) as counter:
            self.values[instruction] = [counter]
            self.write(instruction.body)
        return []

    def emit_if(self, instruction: Instruction, condition: Parts) -> Parts:
        with self.code.when(condition[0]):
            self.write(instruction.body)
        return []

    def read(self, pointer: LlvmValue, dtype: str, lanes: int, alignment: int, constant: bool = False) -> LlvmValue:
        kind = llvm_type(dtype, lanes)
        hint = ", !invariant.load !{}" if constant else ""
        return self.code.value(dtype, lanes, f"load {kind}, {pointer.pointing_to(kind)}, align {alignment}{hint}")

    def put(self, pointer: LlvmValue, value: LlvmValue, alignment: int) -> None:
        self.code.lines.append(f"store {value}, {pointer.pointing_to(value.type)}, align {alignment}")


def argument_formats(routine: Routine) -> bytes:
    """How `struct` packs the arguments."""
    return b"".join(b"d" if dtype == "float64" else b"q" for dtype in routine.parameters)
