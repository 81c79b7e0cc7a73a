"""Elementary functions for the GPU: the special-function unit in float32, and libdevice for the rest."""

from __future__ import annotations

import math

from ..llvm.math_functions import Elementary, horner
from ..llvm.text import DTYPE_BITS, FunctionText, LlvmValue, llvm_type

FORMULAS_IN_DOUBLE = frozenset({"pow", "round", "sigmoid", "softplus", "logaddexp", "sinc", "digamma"})


def ptx_register(dtype: str) -> str:
    """The constraint of inline assembly that holds the dtype."""
    return {"float32": "f", "float64": "d"}.get(dtype) or {16: "h", 32: "r", 64: "l"}[DTYPE_BITS[dtype]]


class CudaElementary(Elementary):
    from_library = frozenset(
        {"floor", "ceil", "log2", "log10", "erf", "erfc", "lgamma"}
        | {"asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"}
    )

    def __init__(self, capability: tuple[int, int]) -> None:
        super().__init__(FunctionText(True, {"llvm.fabs.f32": "__nv_fabsf", "llvm.fabs.f64": "__nv_fabs"}))
        self.capability = capability

    def ptx(self, opcode: str, *args: LlvmValue, dtype: str = "float32") -> LlvmValue:
        """One PTX instruction without side effects."""
        places = ", ".join(f"${k}" for k in range(len(args) + 1))
        registers = ",".join(ptx_register(each) for each in (dtype, *(arg.dtype for arg in args)))
        call = f'asm "{opcode} {places};", "={registers}"({", ".join(map(str, args))})'
        return self.code.value(dtype, 1, f"call {llvm_type(dtype)} {call} nounwind readnone")

    def library(self, name: str, *args: LlvmValue) -> LlvmValue:
        return self.code.call(f"__nv_{name}{'f' if args[0].dtype == 'float32' else ''}", args[0].dtype, 1, *args)

    def apply(self, name: str, *args: LlvmValue) -> LlvmValue:
        if args[0].dtype == "float64" and name == "log2":  # libdevice's is not exact at powers of two
            result, has_fraction = self.library(name, *args), (args[0].bits() & (2**52 - 1)) > 0
            return has_fraction.pick(result, self.library("rint", result))
        if args[0].dtype == "float64" and name not in FORMULAS_IN_DOUBLE:
            return self.library(name, *args)
        return super().apply(name, *args)

    def divide(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        """IEEE's division branches, and shares nothing between terms of one divisor. This differs from it only by
        the last place, at a near tie or for a dividend below 2**-100, and keeps an exact quotient exact.
        """
        if a.dtype != "float32":
            return a / b
        if a.name == a.like(1).name:
            return self.ptx("rcp.approx.f32", b)  # within one last place
        scale = (abs(b) < 2.0**-64).pick(b.like(2.0**64), (abs(b) > 2.0**64).pick(b.like(2.0**-64), b.like(1)))
        a, b = a * scale, b * scale
        inverse = self.ptx("rcp.approx.ftz.f32", b)
        rest = (-b).fma(near := a * inverse, a)
        return ((abs(rest) > 0) & (abs(rest) < math.inf)).pick(rest.fma(inverse, near), near)

    def ratio(self, a: LlvmValue | float, b: LlvmValue) -> LlvmValue:
        return self.ptx("rcp.approx.ftz.f32", b) * a if b.dtype == "float32" else super().ratio(a, b)

    def extreme(self, kind: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        if a.dtype == "float32" and self.capability >= (8, 0):
            return self.ptx(f"{kind}.NaN.f32", a, b)
        if a.floating:
            return ((b < a if kind == "min" else b > a) | b.isnan()).pick(b, a)
        return super().extreme(kind, a, b)

    def sqrt(self, x: LlvmValue) -> LlvmValue:
        return self.ptx("sqrt.approx.f32", x)

    def rsqrt(self, x: LlvmValue) -> LlvmValue:
        return self.ptx("rsqrt.approx.f32", x)

    def pow(self, x: LlvmValue, y: LlvmValue) -> LlvmValue:
        return self.keep_whole(self.library("pow", x, y), x, y)

    def exp2(self, x: LlvmValue) -> LlvmValue:
        return self.ptx("ex2.approx.ftz.f32", x)

    def logarithm(self, x: LlvmValue, excess: LlvmValue) -> LlvmValue:
        """`excess` is x - 1. The unit's error is absolute near 1, so there a series takes over."""
        near = excess * horner(excess, [(-1) ** k / (k + 1) for k in range(5)])
        return (abs(excess) < 0.09).pick(near, self.ptx("lg2.approx.f32", x) * math.log(2))

    def log(self, x: LlvmValue) -> LlvmValue:
        return self.logarithm(x, x - 1)

    def log1p(self, x: LlvmValue) -> LlvmValue:
        return self.logarithm(x + 1, x)

    def sin(self, x: LlvmValue) -> LlvmValue:
        rest, _ = self.subtract_periods(self.tame(x), 2)
        return (abs(rest) < 2.0**-7).pick(rest, self.ptx("sin.approx.ftz.f32", rest))  # the unit's error is absolute

    def cos(self, x: LlvmValue) -> LlvmValue:
        return self.ptx("cos.approx.ftz.f32", self.subtract_periods(self.tame(x), 2)[0])
