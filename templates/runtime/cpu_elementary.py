"""Vectorised elementary functions for the CPU."""

from __future__ import annotations

from .cpu_target import CpuTarget
from .elementary import Elementary
from .llvm_text import FunctionText, Operand, llvm_suffix, llvm_type


class CpuElementary(Elementary):
    def __init__(self, target: CpuTarget) -> None:
        super().__init__(FunctionText(fused=target.arm or target.has("fma") or target.avx512))
        self.target = target

    def library(self, name: str, *args: Operand) -> Operand:
        """Calls libm for each lane, from a loop that is kept out of line."""
        first = args[0]
        scalar, vector, symbol = llvm_type(first.dtype), first.type, name + "f" * (first.dtype == "float32")
        pure = "nounwind willreturn memory(none)"
        self.code.globals[symbol] = f"declare {scalar} @{symbol}({', '.join([scalar] * len(args))}) {pure} nobuiltin"
        if first.lanes == 1:
            return self.code.call(symbol, first.dtype, 1, *args)
        wrapper, names = f"{name}.{llvm_suffix(first.dtype, first.lanes)}", "ab"[: len(args)]
        self.code.globals[wrapper] = "\n".join(
            [
                f"define internal {vector} @{wrapper}({', '.join(f'{vector} %{x}' for x in names)}) noinline #0 {{",
                "entry: br label %loop",
                "loop: %lane = phi i32 [0, %entry], [%next, %loop]",
                f"%done = phi {vector} [zeroinitializer, %entry], [%result, %loop]",
                *(f"%{x}1 = extractelement {vector} %{x}, i32 %lane" for x in names),
                f"%one = call {scalar} @{symbol}({', '.join(f'{scalar} %{x}1' for x in names)})",
                f"%result = insertelement {vector} %done, {scalar} %one, i32 %lane",
                "%next = add i32 %lane, 1",
                f"%more = icmp ult i32 %next, {first.lanes}",
                "br i1 %more, label %loop, label %exit",
                f"exit: ret {vector} %result }}",
            ]
        )
        return self.code.call(wrapper, first.dtype, first.lanes, *args)

    def extreme(self, kind: str, a: Operand, b: Operand) -> Operand:
        if self.target.arm and a.floating:
            return a.intrinsic(f"{kind}imum", b)
        return super().extreme(kind, a, b)

    def round(self, x: Operand) -> Operand:
        return x.intrinsic("rint")

    def floor(self, x: Operand) -> Operand:
        return x.intrinsic("floor")

    def ceil(self, x: Operand) -> Operand:
        return x.intrinsic("ceil")

    def sqrt(self, x: Operand) -> Operand:
        return x.intrinsic("sqrt")

    def rsqrt(self, x: Operand) -> Operand:
        return x.like(1) / self.sqrt(x)
