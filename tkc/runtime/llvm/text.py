"""Writes the text of one LLVM function. Plain strings cost a tenth of what llvmlite's builder does."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

DTYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": 1, "float16": 16, "bfloat16": 16, "float32": 32, "float64": 64, "pointer": 64},
}
# Halves travel as their bits, and pointers are typed because NVVM reads the dialect of LLVM 7.
LLVM_SCALARS = {dtype: f"i{bits}" for dtype, bits in DTYPE_BITS.items()}
LLVM_SCALARS |= {"float32": "float", "float64": "double", "pointer": "i8*", "void": "void"}
LLVM_COMPARISONS = {
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
    "gt": ("ogt", "sgt", "ugt"),
    "ge": ("oge", "sge", "uge"),
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
}


def llvm_type(dtype: str, lanes: int = 1) -> str:
    return LLVM_SCALARS[dtype] if lanes == 1 else f"<{lanes} x {LLVM_SCALARS[dtype]}>"


def llvm_suffix(dtype: str, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    letter = "f" if dtype in ("float32", "float64") else "i"
    return f"{f'v{lanes}' if lanes > 1 else ''}{letter}{DTYPE_BITS[dtype]}"


def llvm_literal(dtype: str, number: float) -> str:
    if dtype == "float32":
        with np.errstate(all="ignore"):
            number = float(np.float32(number))
    if dtype in ("float32", "float64"):
        return "0x" + struct.pack(">d", number).hex()
    return "null" if dtype == "pointer" else str(int(number))


@dataclass(eq=False, slots=True)
class LlvmValue:
    """An LLVM value. Its operators write instructions, and take Python numbers for constants of its type."""

    code: FunctionText
    dtype: str
    lanes: int
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def floating(self) -> bool:
        return self.dtype in ("float32", "float64")

    @property
    def signed(self) -> bool:
        return self.dtype.startswith("int")

    def like(self, other: LlvmValue | float) -> LlvmValue:
        return other if isinstance(other, LlvmValue) else self.code.constant(self.dtype, self.lanes, other)

    def binary(self, opcode: str, other: LlvmValue | float) -> LlvmValue:
        return self.code.value(self.dtype, self.lanes, f"{opcode} {self}, {self.like(other).name}")

    def compare(self, relation: str, other: LlvmValue | float) -> LlvmValue:
        predicate = LLVM_COMPARISONS[relation][0 if self.floating else 1 if self.signed else 2]
        opcode = "fcmp" if self.floating else "icmp"
        return self.code.value("bool", self.lanes, f"{opcode} {predicate} {self}, {self.like(other).name}")

    def convert(self, opcode: str, dtype: str) -> LlvmValue:
        return self.code.value(dtype, self.lanes, f"{opcode} {self} to {llvm_type(dtype, self.lanes)}")

    def view(self, dtype: str) -> LlvmValue:
        """The same bits as another dtype."""
        if LLVM_SCALARS[dtype] == LLVM_SCALARS[self.dtype]:
            return LlvmValue(self.code, dtype, self.lanes, self.name)
        opcode = "inttoptr" if dtype == "pointer" else "ptrtoint" if self.dtype == "pointer" else "bitcast"
        return self.convert(opcode, dtype)

    def bits(self) -> LlvmValue:
        return self.view(f"int{DTYPE_BITS[self.dtype]}")

    def intrinsic(self, name: str, *others: LlvmValue | float) -> LlvmValue:
        name = f"llvm.{name}.{llvm_suffix(self.dtype, self.lanes)}"
        return self.code.call(name, self.dtype, self.lanes, self, *map(self.like, others))

    def fma(self, factor: LlvmValue | float, term: LlvmValue | float) -> LlvmValue:
        """Fused where the machine can."""
        return self.intrinsic("fma", factor, term) if self.code.fused else self * factor + term

    def isnan(self) -> LlvmValue:
        return self.code.value("bool", self.lanes, f"fcmp uno {self}, {self.name}")

    def pick(self, chosen: LlvmValue | float, otherwise: LlvmValue | float) -> LlvmValue:
        """`chosen` where this mask holds. One of the two must be an LlvmValue."""
        model = chosen if isinstance(chosen, LlvmValue) else otherwise
        assert isinstance(model, LlvmValue)
        return self.code.value(
            model.dtype, model.lanes, f"select {self}, {model.like(chosen)}, {model.like(otherwise)}"
        )

    def lane(self, lane: int) -> LlvmValue:
        return self if self.lanes == 1 else self.code.value(self.dtype, 1, f"extractelement {self}, i32 {lane}")

    def shuffle(self, lanes: Sequence[int], other: LlvmValue | None = None) -> LlvmValue:
        """Lanes of this value and then of `other`, which is zeros unless given."""
        other = other or self.like(0)
        if self.lanes == 1 or len(lanes) == 1:
            return self.code.join([(self, other)[lane // self.lanes].lane(lane % self.lanes) for lane in lanes])
        return self.code.value(
            self.dtype, len(lanes), f"shufflevector {self}, {other}, {self.code.constants('int32', lanes)}"
        )

    def splat(self, lanes: int) -> LlvmValue:
        if self.lanes == lanes:
            return self
        first = self.code.value(self.dtype, lanes, f"insertelement {llvm_type(self.dtype, lanes)} undef, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def any(self) -> LlvmValue:
        if self.lanes == 1:
            return self
        packed = self.code.assign(f"bitcast {self} to i{self.lanes}")
        return self.code.value("bool", 1, f"icmp ne i{self.lanes} {packed}, 0")

    def pointing_to(self, pointee: str) -> str:
        """This pointer, with the type of a pointer to `pointee`."""
        kind = f"{pointee}*" if self.lanes == 1 else f"<{self.lanes} x {pointee}*>"
        return f"{kind} {self.code.assign(f'bitcast {self} to {kind}')}"

    def offset(self, count: LlvmValue | int, dtype: str) -> LlvmValue:
        count = count if isinstance(count, LlvmValue) else self.code.constant("int64", 1, count)
        element, lanes = "i8" if dtype == "bool" else LLVM_SCALARS[dtype], max(self.lanes, count.lanes)
        moved = self.code.assign(f"getelementptr {element}, {self.pointing_to(element)}, {count}")
        kind = f"{element}*" if lanes == 1 else f"<{lanes} x {element}*>"
        return self.code.value("pointer", lanes, f"bitcast {kind} {moved} to {llvm_type('pointer', lanes)}")

    def __add__(self, other: LlvmValue | float) -> LlvmValue:
        return self.binary("fadd" if self.floating else "add", other)

    def __sub__(self, other: LlvmValue | float) -> LlvmValue:
        return self.binary("fsub" if self.floating else "sub", other)

    def __mul__(self, other: LlvmValue | float) -> LlvmValue:
        return self.binary("fmul" if self.floating else "mul", other)

    def __truediv__(self, other: LlvmValue | float) -> LlvmValue:
        return self.binary("fdiv", other)

    def __rsub__(self, other: float) -> LlvmValue:
        return self.like(other) - self

    def __neg__(self) -> LlvmValue:
        return self.like(-0.0) - self

    def __abs__(self) -> LlvmValue:
        return self.intrinsic("fabs") if self.floating else (self < 0).pick(-self, self)

    def __and__(self, other: LlvmValue | int) -> LlvmValue:
        return self.binary("and", other)

    def __or__(self, other: LlvmValue | int) -> LlvmValue:
        return self.binary("or", other)

    def __xor__(self, other: LlvmValue | int) -> LlvmValue:
        return self.binary("xor", other)

    def __invert__(self) -> LlvmValue:
        return self ^ (1 if self.dtype == "bool" else -1)

    def __lshift__(self, other: LlvmValue | int) -> LlvmValue:
        return self.binary("shl", other)

    def __rshift__(self, other: LlvmValue | int) -> LlvmValue:
        return self.binary("ashr" if self.signed else "lshr", other)

    def __lt__(self, other: LlvmValue | float) -> LlvmValue:
        return self.compare("lt", other)

    def __le__(self, other: LlvmValue | float) -> LlvmValue:
        return self.compare("le", other)

    def __gt__(self, other: LlvmValue | float) -> LlvmValue:
        return self.compare("gt", other)

    def __ge__(self, other: LlvmValue | float) -> LlvmValue:
        return self.compare("ge", other)


class FunctionText:
    """The body of a function, and what its module must define for it."""

    def __init__(self, fused: bool, substitutes: dict[str, str] | None = None) -> None:
        self.fused = fused  # the machine has a fused multiply-add
        self.substitutes = substitutes or {}  # for the intrinsics that the compiler lacks
        self.entry: list[str] = []  # runs first: the stack's allocations
        self.lines: list[str] = []
        self.globals: dict[str, str] = {}
        self.label = "entry"
        self.count = 0

    def fresh(self) -> int:
        self.count += 1
        return self.count

    def assign(self, text: str) -> str:
        name = f"%v{self.fresh()}"
        self.lines.append(f"{name} = {text}")
        return name

    def value(self, dtype: str, lanes: int, text: str) -> LlvmValue:
        return LlvmValue(self, dtype, lanes, self.assign(text))

    def constant(self, dtype: str, lanes: int, number: float) -> LlvmValue:
        literal = llvm_literal(dtype, number)
        return LlvmValue(self, dtype, lanes, literal if lanes == 1 else f"splat ({LLVM_SCALARS[dtype]} {literal})")

    def constants(self, dtype: str, numbers: Sequence[int]) -> LlvmValue:
        if len(numbers) == 1:
            return self.constant(dtype, 1, numbers[0])
        items = ", ".join(f"{LLVM_SCALARS[dtype]} {llvm_literal(dtype, number)}" for number in numbers)
        return LlvmValue(self, dtype, len(numbers), f"<{items}>")

    def join(self, scalars: Sequence[LlvmValue]) -> LlvmValue:
        if len(scalars) == 1:
            return scalars[0]
        vector = LlvmValue(self, scalars[0].dtype, len(scalars), "undef")
        for lane, scalar in enumerate(scalars):
            vector = self.value(vector.dtype, vector.lanes, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def call(self, name: str, dtype: str, lanes: int, *arguments: LlvmValue | str) -> LlvmValue:
        """Calls a function, declaring it if need be. A string is a type and a one-word value."""
        name, result = self.substitutes.get(name, name), llvm_type(dtype, lanes)
        if name not in self.globals:
            kinds = (item.type if isinstance(item, LlvmValue) else item.rpartition(" ")[0] for item in arguments)
            self.globals[name] = f"declare {result} @{name}({', '.join(kinds)})"
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if dtype != "void":
            return self.value(dtype, lanes, text)
        self.lines.append(text)
        return LlvmValue(self, dtype, lanes, "")

    def allocate(self, kind: str, alignment: int) -> str:
        name = f"%v{self.fresh()}"
        self.entry.append(f"{name} = alloca {kind}, align {alignment}")
        return name

    def metadata(self, text: str) -> str:
        """Defines a node, in which SELF stands for the node itself."""
        name = f"!{self.fresh()}"
        self.globals[name] = f"{name} = {text.replace('SELF', name)}"
        return name

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    @contextmanager
    def when(self, condition: LlvmValue, rare: bool = False) -> Iterator[None]:
        number = self.fresh()
        weights = ", !prof " + self.metadata('!{!"branch_weights", i32 1, i32 100000}') if rare else ""
        self.lines.append(f"br {condition}, label %then{number}, label %after{number}{weights}")
        self.begin(f"then{number}")
        yield
        self.lines.append(f"br label %after{number}")
        self.begin(f"after{number}")

    def replace(
        self, condition: LlvmValue, usual: LlvmValue, special: Callable[[], LlvmValue], rare: bool = False
    ) -> LlvmValue:
        """`special()` if the scalar condition holds, and only then is it computed; else `usual`."""
        before = self.label
        with self.when(condition, rare):
            value, inside = special(), self.label
        return self.value(
            usual.dtype, usual.lanes, f"phi {usual.type} [{usual.name}, %{before}], [{value.name}, %{inside}]"
        )

    @contextmanager
    def repeat(
        self, start: LlvmValue, stop: LlvmValue, step: LlvmValue, unroll: int | None = None
    ) -> Iterator[LlvmValue]:
        hint = f'!"llvm.loop.unroll.count", i32 {unroll}' if unroll and unroll > 1 else '!"llvm.loop.unroll.disable"'
        options = self.metadata(f"distinct !{{SELF, {self.metadata(f'!{{{hint}}}')}}}")
        number = self.fresh()
        self.lines.append(f"br {start < stop}, label %loop{number}, label %after{number}")
        incoming = f"[{start.name}, %{self.label}], [%next{number}, %latch{number}]"
        self.begin(f"loop{number}")
        counter = self.value(start.dtype, 1, f"phi {start.type} {incoming}")
        yield counter
        self.lines.append(f"br label %latch{number}")
        self.begin(f"latch{number}")
        self.lines.append(f"%next{number} = add nsw {counter}, {step.name}")
        more = LlvmValue(self, start.dtype, 1, f"%next{number}") < stop
        self.lines.append(f"br {more}, label %loop{number}, label %after{number}, !llvm.loop {options}")
        self.begin(f"after{number}")

    def module(self, signature: str) -> str:
        body = [f"define {signature} {{", "entry:", *self.entry, *self.lines, "ret void", "}"]
        return "\n".join([*body, *self.globals.values(), ""])
