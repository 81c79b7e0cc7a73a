"""Vectorised elementary functions for the CPU. A scalar takes the same steps as a lane, and gives the same bits."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..llvm.math_functions import LOG2_E, Elementary, minimax
from ..llvm.text import DTYPE_BITS, FunctionText, LlvmValue, llvm_suffix, llvm_type
from .host import Processor

FLOAT_FORMATS = {"float32": (23, 127), "float64": (52, 1023)}  # bits of the fraction, and the exponent's bias
CURRENT_ROUNDING = "i32 4"  # the last operand of most 512-bit intrinsics


class CpuElementary(Elementary):
    from_library = frozenset({"lgamma"})

    def __init__(self, target: Processor) -> None:
        super().__init__(FunctionText(fused=target.arm or target.has("fma") or target.avx512))
        self.target = target

    def library(self, name: str, *args: LlvmValue) -> LlvmValue:
        """Calls libm for each lane, from a loop that is kept out of line."""
        first = args[0]
        scalar, vector, symbol = llvm_type(first.dtype), first.type, f"{name}f" if first.dtype == "float32" else name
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

    def extreme(self, kind: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        if self.target.arm and a.floating:
            return a.intrinsic(f"{kind}imum", b)
        if not (self.target.x86 and a.floating and a.lanes > 1 and a.name.startswith("%") and b.name.startswith("%")):
            return super().extreme(kind, a, b)

        def instruction(bits: int, b: LlvmValue, a: LlvmValue) -> LlvmValue:
            """Gives `a` if either is NaN. LLVM would turn the same in selects into twice as many instructions."""
            name = f"{kind}.p{'s' if a.dtype == 'float32' else 'd'}"
            sse = "sse" if a.dtype == "float32" else "sse2"
            symbol = {128: f"{sse}.{name}", 256: f"avx.{name}.256", 512: f"avx512.{name}.512"}[bits]
            return self.code.call(
                f"llvm.x86.{symbol}", a.dtype, a.lanes, b, a, *([CURRENT_ROUNDING] if bits == 512 else [])
            )

        best = self.by_register(instruction, b, a)
        if self.target.avx512:
            return b.compare("eq", b).pick(best, b)  # one masked instruction
        return (best.bits() | b.isnan().convert("sext", best.bits().dtype)).view(a.dtype)  # all ones are a NaN

    def round(self, x: LlvmValue) -> LlvmValue:
        return x.intrinsic("rint")

    def floor(self, x: LlvmValue) -> LlvmValue:
        return x.intrinsic("floor")

    def ceil(self, x: LlvmValue) -> LlvmValue:
        return x.intrinsic("ceil")

    def sqrt(self, x: LlvmValue) -> LlvmValue:
        return x.intrinsic("sqrt")

    def avx512(self, name: str, *args: LlvmValue, control: int | None = None) -> LlvmValue:
        def instruction(bits: int, first: LlvmValue, *others: LlvmValue) -> LlvmValue:
            prefix, letter = "" if name == "rsqrt14" else "mask.", "s" if first.dtype == "float32" else "d"
            operands: list[LlvmValue | str] = [first, *others, *([] if control is None else [f"i32 {control}"])]
            operands += [
                first.like(0),
                f"i{max(8, first.lanes)} -1",
                *([CURRENT_ROUNDING] if bits == 512 and prefix else []),
            ]
            symbol = f"llvm.x86.avx512.{prefix}{name}.p{letter}.{bits}"
            return self.code.call(symbol, first.dtype, first.lanes, *operands)

        return self.by_register(instruction, *args)

    def by_register(self, instruction: Callable[..., LlvmValue], *args: LlvmValue) -> LlvmValue:
        """Applies `instruction(bits, *registers)` to any number of lanes, padding or splitting them."""
        first, size = args[0], DTYPE_BITS[args[0].dtype]
        bits = min(self.target.vector_bits, next((bits for bits in (128, 256) if first.lanes * size <= bits), 512))
        results = []
        for start in range(0, first.lanes, bits // size):
            lanes = [min(lane, first.lanes - 1) for lane in range(start, start + bits // size)]
            results.append(instruction(bits, *(self.piece(arg, lanes) for arg in args)))
        while len(results) > 1:
            pairs = zip(results[::2], [*results[1::2], None], strict=False)
            results = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
        return self.piece(results[0], list(range(first.lanes)))

    def piece(self, x: LlvmValue, lanes: list[int]) -> LlvmValue:
        if lanes == list(range(x.lanes)):
            return x
        return x.splat(len(lanes)) if x.lanes == 1 else x.shuffle(lanes)

    def rsqrt(self, x: LlvmValue) -> LlvmValue:
        if not self.target.avx512 or x.dtype == "float64":
            return x.like(1) / self.sqrt(x)
        guess = self.avx512("rsqrt14", x)
        error = (-(x * guess)).fma(guess, 1)
        return error.isnan().pick(guess, (guess * 0.5).fma(error, guess))

    def exp2(self, x: LlvmValue) -> LlvmValue:
        """Flushes subnormal results, which many processors take a hundred cycles over."""
        fraction_bits, bias = FLOAT_FORMATS[x.dtype]
        if self.target.avx512:
            power = minimax("exp2", self.avx512("reduce", x, control=0b1001))  # x - floor(x)
            return (x < 1 - bias).pick(0, self.avx512("scalef", power, x))
        x = self.extreme("min", self.extreme("max", x, x.like(-bias)), x.like(bias + 1))
        whole = self.floor(x)
        scale = (whole + (2.0**fraction_bits + bias)).bits() << fraction_bits  # 0 and infinity at the two ends
        return minimax("exp2", x - whole) * scale.view(x.dtype)

    def split_exponent(self, x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        """m in [3/4, 3/2) and e with x = m * 2**e. Where the logarithm is not finite, one of them shows it."""
        if self.target.avx512:
            significand = self.avx512("getmant", x, control=0b1011)
            return significand, self.avx512("getexp", x) - self.avx512("getexp", significand)
        fraction_bits, bias = FLOAT_FORMATS[x.dtype]
        is_odd, tiny = ~((x >= 2.0 ** (1 - bias)) & (x < math.inf)), 2.0 ** (1 - bias)

        def unusual_shift() -> LlvmValue:
            special = x.compare("eq", 0).pick(-math.inf, (x < 0).pick(math.nan, x))
            return ((x > 0) & (x < math.inf)).pick((x < tiny).pick(-64, x.like(0)), special)

        bits = self.code.replace(is_odd.any(), x, lambda: (x < tiny).pick(x * 2.0**64, x), rare=True).bits()
        steps = (bits - x.like(0.75).bits()) >> fraction_bits
        exponent = (steps if x.dtype == "float32" else steps.convert("trunc", "int32")).convert("sitofp", x.dtype)
        exponent = self.code.replace(is_odd.any(), exponent, lambda: exponent + unusual_shift(), rare=True)
        return (bits - (steps << fraction_bits)).view(x.dtype), exponent

    def log1p_near_zero(self, x: LlvmValue) -> LlvmValue:
        """log1p on [-1/4, 1/2]."""
        if x.dtype == "float32":
            return x * minimax("log1p", x)
        half = x / x.fma(0.5, 1)
        return half * minimax("atanh", half * half * 0.25)

    def log(self, x: LlvmValue) -> LlvmValue:
        significand, exponent = self.split_exponent(x)
        return exponent.fma(math.log(2), self.log1p_near_zero(significand - 1))

    def log2(self, x: LlvmValue) -> LlvmValue:
        significand, exponent = self.split_exponent(x)
        return self.log1p_near_zero(significand - 1).fma(LOG2_E, exponent)

    def log1p(self, x: LlvmValue) -> LlvmValue:
        significand, exponent = self.split_exponent(x + 1)
        unrounded = (x >= -0.25) & exponent.compare("eq", 0)
        return exponent.fma(math.log(2), self.log1p_near_zero(unrounded.pick(x, significand - 1)))

    def log10(self, x: LlvmValue) -> LlvmValue:
        return self.in_double(lambda x: self.snap(self.log2(x) * math.log10(2)), x)

    def snap(self, x: LlvmValue) -> LlvmValue:
        """The whole number that x misses by rounding alone, so that floor(log10(1000)) is 3."""
        whole = self.round(x)
        return (abs(x - whole) < abs(x) * 1e-15).pick(whole, x)

    def in_double(self, function: Callable[..., LlvmValue], *args: LlvmValue) -> LlvmValue:
        if args[0].dtype == "float64":
            return function(*args)
        return function(*(arg.convert("fpext", "float64") for arg in args)).convert("fptrunc", "float32")

    def pow(self, x: LlvmValue, y: LlvmValue) -> LlvmValue:
        size = self.keep_whole(self.in_double(lambda x, y: self.exp2(y * self.log2(x)), abs(x), y), x, y)
        whole = self.round(y).compare("eq", y)
        odd = whole & (self.round(y * 0.5) * 2).compare("ne", y)
        value = ((x < 0) & (x > -math.inf) & ~whole).pick(math.nan, odd.pick(self.copysign(size, x), size))
        one = y.compare("eq", 0) | x.compare("eq", 1) | x.compare("eq", -1) & abs(y).compare("eq", math.inf)
        return one.pick(1, value)

    def sin(self, x: LlvmValue) -> LlvmValue:
        rest, sign = self.subtract_periods(self.tame(x), 1)
        return (self.within_one(self.sine_near_zero(rest)).bits() ^ sign).view(x.dtype)

    def cos(self, x: LlvmValue) -> LlvmValue:
        rest, sign = self.subtract_periods(self.tame(x), 1)
        return (minimax("cos", rest * rest).bits() ^ sign).view(x.dtype)

    def atan2(self, y: LlvmValue, x: LlvmValue) -> LlvmValue:
        steep = abs(y) > abs(x)
        low, high = steep.pick(abs(x), abs(y)), steep.pick(abs(y), abs(x))
        slope = low.compare("eq", high).pick(low.compare("eq", 0).pick(0, x.like(1)), low / high)
        angle = slope * minimax("atan", slope * slope)
        angle = steep.pick(math.pi / 2 - angle, angle)
        return self.copysign((x.bits() < 0).pick(math.pi - angle, angle), y)

    def atan(self, x: LlvmValue) -> LlvmValue:
        return self.atan2(x, x.like(1))

    def asin(self, x: LlvmValue) -> LlvmValue:
        return self.atan2(x, self.sqrt((1 - x) * (x + 1)))

    def acos(self, x: LlvmValue) -> LlvmValue:
        return self.atan2(self.sqrt((1 - x) * (x + 1)), x)

    def asinh(self, x: LlvmValue) -> LlvmValue:
        size = abs(x)
        return self.copysign(self.area(size, size + size * size / (self.sqrt(size.fma(size, 1)) + 1)), x)

    def acosh(self, x: LlvmValue) -> LlvmValue:
        return (x < 1).pick(math.nan, self.area(x, (x - 1) + self.sqrt((x - 1) * (x + 1))))

    def area(self, x: LlvmValue, excess: LlvmValue) -> LlvmValue:
        """log1p(excess); or log(2 x), which it tends to, where the square of x might overflow."""
        large = x > 2.0**50
        return self.log1p(large.pick(x, excess)) + large.pick(math.log(2), x.like(0))

    def atanh(self, x: LlvmValue) -> LlvmValue:
        return self.copysign(self.log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)

    def erf(self, x: LlvmValue) -> LlvmValue:
        if x.dtype == "float64":
            return (abs(x) < 1).pick(x * minimax("erf", x * x), self.copysign(1 - self.erfc(abs(x)), x))
        square = self.extreme("min", x * x, x.like(16))
        return self.within_one(x * (minimax("erf_numerator", square) / minimax("erf_denominator", square)))

    def within_one(self, x: LlvmValue) -> LlvmValue:
        return self.extreme("min", self.extreme("max", x, x.like(-1)), x.like(1))

    def erfc(self, x: LlvmValue) -> LlvmValue:
        size = self.extreme("min", abs(x), x.like(28))
        t, square = x.like(3) / (size + 3), size * size
        gauss = self.exp(-square)
        gauss = gauss.fma((-size).fma(size, square), gauss)  # makes up for the square's rounding
        tail = gauss * (t * minimax("erfc", t - 0.5))
        return (x < 0).pick(2 - tail, tail)
