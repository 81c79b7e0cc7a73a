"""The elementary functions, as far as both devices build them from the same formulas."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from .coefficients import MINIMAX
from .text import DTYPE_BITS, FunctionText, LlvmValue

LOG2_E = math.log2(math.e)
PI_PARTS = {  # each holds what the ones before it miss
    "float32": (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15),
    "float64": (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33),
}
LARGEST_PLAIN_ANGLE = {"float32": 2.0**19, "float64": 2.0**44}
TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10  # 2**176 / (2 pi)
BERNOULLI_EVEN = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...


def horner(x: LlvmValue, coefficients: Sequence[float]) -> LlvmValue:
    """The polynomial with these coefficients, the constant first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def minimax(name: str, x: LlvmValue) -> LlvmValue:
    return horner(x, MINIMAX[name, x.dtype])


class Elementary(ABC):
    """Each function of ELEMENTARY is a method, or in `from_library`. A module holds only the methods that it uses."""

    from_library: frozenset[str]

    def __init__(self, code: FunctionText) -> None:
        self.code = code
        self.tamed: dict[str, LlvmValue] = {}  # the angles in scope, so that a sine and a cosine share one branch

    @abstractmethod
    def library(self, name: str, *args: LlvmValue) -> LlvmValue:
        """The C function of that name, from libm or libdevice."""

    def apply(self, name: str, *args: LlvmValue) -> LlvmValue:
        return self.library(name, *args) if name in self.from_library else getattr(self, name)(*args)

    def divide(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        """Correctly rounded, so that `x / x` is 1 and `floor(a / b)` agrees with NumPy."""
        return a / b

    def ratio(self, a: LlvmValue | float, b: LlvmValue) -> LlvmValue:
        """`a / b` to a few last places, for b of moderate size or infinite."""
        return b.like(a) / b

    def extreme(self, kind: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        """The `min` or `max`, or NaN if either is. The path from `a` to the result is the short one."""
        if not a.name.startswith("%"):
            a, b = b, a  # a constant's test for NaN folds away
        best = (b < a if kind == "min" else b > a).pick(b, a)
        return b.isnan().pick(b, best) if a.floating else best

    def copysign(self, size: LlvmValue, sign: LlvmValue) -> LlvmValue:
        top = -1 << DTYPE_BITS[size.dtype] - 1
        return (size.bits() & ~top | sign.bits() & top).view(size.dtype)

    def round(self, x: LlvmValue) -> LlvmValue:
        return self.library("rint", x)

    def exp(self, x: LlvmValue) -> LlvmValue:
        """The product's rounding costs at most 4e-6 in float32, next to overflow and underflow."""
        return self.apply("exp2", x * LOG2_E)

    def expm1(self, x: LlvmValue) -> LlvmValue:
        return (abs(x) < 0.25).pick(x * minimax("expm1", x), self.apply("exp", x) - 1)

    def sigmoid(self, x: LlvmValue) -> LlvmValue:
        return self.ratio(1, self.apply("exp2", x * -LOG2_E) + 1)

    def tanh(self, x: LlvmValue) -> LlvmValue:
        far = self.ratio(1, self.apply("exp2", abs(x) * (2 * LOG2_E)) + 1).fma(-2, 1)
        return (abs(x) < 0.25).pick(x * minimax("tanh", x * x), self.copysign(far, x))

    def sinh(self, x: LlvmValue) -> LlvmValue:
        half = self.apply("exp2", abs(x).fma(LOG2_E, -1))
        terms = 3 if x.dtype == "float32" else 6
        near = x * horner(x * x, [1 / math.factorial(2 * k + 1) for k in range(terms)])
        return (abs(x) < 0.25).pick(near, self.copysign(half - self.ratio(0.25, half), x))

    def cosh(self, x: LlvmValue) -> LlvmValue:
        half = self.apply("exp2", abs(x).fma(LOG2_E, -1))
        return half + self.ratio(0.25, half)

    def hypot(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        edge, factor = (2.0**50, 2.0**90) if a.dtype == "float32" else (2.0**450, 2.0**700)
        a, b = abs(a), abs(b)
        large, small = a + b > edge, a + b < 1 / edge
        scale = large.pick(1 / factor, small.pick(factor, a.like(1)))
        x, y = a * scale, b * scale
        length = self.apply("sqrt", x.fma(x, y * y)) * large.pick(factor, small.pick(1 / factor, a.like(1)))
        return (a.compare("eq", math.inf) | b.compare("eq", math.inf)).pick(math.inf, length)

    def tame(self, x: LlvmValue) -> LlvmValue:
        """An angle with the sine and cosine of x that is small enough for `subtract_periods`."""
        if x.name not in self.tamed or not x.name.startswith("%"):
            huge = abs(x) > LARGEST_PLAIN_ANGLE[x.dtype]
            self.tamed[x.name] = self.code.replace(huge.any(), x, lambda: huge.pick(self.unwind(x), x), rare=True)
        return self.tamed[x.name]

    def unwind(self, x: LlvmValue) -> LlvmValue:
        """A huge angle, modulo 2 pi."""
        if x.dtype == "float64":
            return self.library("atan2", self.library("sin", x), self.library("cos", x))
        return self.radians((self.turns(x) >> 32).convert("trunc", "int32"), x, math.tau / 2**32)

    def turns(self, x: LlvmValue) -> LlvmValue:
        """The fraction of |x| / (2 pi) in 64 bits, for a huge float32. Its exponent picks the bits that matter."""
        bits = abs(x).bits().convert("zext", "uint64")
        shift = 262 - (bits >> 23)
        words = [bits.like(TURNS_PER_RADIAN >> at & 2**64 - 1) for at in (0, 64, 128)]
        low, high = ((shift < 64).pick(words[k], words[k + 1]) for k in range(2))
        window = low >> (shift & 63) | high << 1 << (~shift & 63)
        beyond = low << 1 << (~shift & 63) | (shift < 64).pick(0, words[0] >> (shift & 63))
        significand = bits & 0x7FFFFF | 0x800000
        return (significand * window + (significand * (beyond >> 32) >> 32)).view("int64")

    def radians(self, count: LlvmValue, x: LlvmValue, unit: float) -> LlvmValue:
        """So many units, in the direction of x; NaN if x is infinite."""
        return count.convert("sitofp", x.dtype).fma(self.copysign(x.like(unit), x), x * 0)

    def tan(self, x: LlvmValue) -> LlvmValue:
        def from_quadrant(rest: LlvmValue, odd: LlvmValue) -> LlvmValue:
            sine, cosine = self.sine_near_zero(rest), minimax("cos", rest * rest)
            return odd.pick(-cosine, sine) / odd.pick(sine, cosine)

        def of_huge_angle() -> LlvmValue:
            if x.dtype == "float64":
                return self.library("tan", x)
            turns = self.turns(x)
            return from_quadrant(self.radians(turns << 2, x, math.tau / 2**66), (turns + 2**61) << 1 < 0)

        rest, sign = self.subtract_periods(x, 0.5, parts=3)
        value, huge = from_quadrant(rest, sign < 0), abs(x) > LARGEST_PLAIN_ANGLE[x.dtype]
        return self.code.replace(huge.any(), value, lambda: huge.pick(of_huge_angle(), value), rare=True)

    def subtract_periods(self, x: LlvmValue, half_turns: float, parts: int = 2) -> tuple[LlvmValue, LlvmValue]:
        """x less the nearest multiple of `half_turns * pi`, and that multiple's parity as a sign bit."""
        magic = 1.5 * 2.0 ** (23 if x.dtype == "float32" else 52)  # adding it rounds to a whole number
        shifted = x.fma(1 / (half_turns * math.pi), magic)
        count = shifted - magic
        for part in PI_PARTS[x.dtype][:parts]:
            x = count.intrinsic("fma", -half_turns * part, x)
        return x, shifted.bits() << DTYPE_BITS[x.dtype] - 1

    def sine_near_zero(self, x: LlvmValue) -> LlvmValue:
        """sin for |x| <= 1.6, with a small relative error throughout."""
        return x * minimax("sin", x * x)

    def log1p_of_fraction(self, x: LlvmValue) -> LlvmValue:
        """log1p on [0, 1]."""
        return x * minimax("log1p_fraction", x) if x.dtype == "float32" else self.apply("log1p", x)

    def softplus(self, x: LlvmValue) -> LlvmValue:
        return (x > 0).pick(x, 0) + self.log1p_of_fraction(self.apply("exp", -abs(x)))

    def logaddexp(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        gap = a.compare("eq", b).pick(0, -abs(a - b))  # equal infinities have no difference
        return (a > b).pick(a, b) + self.log1p_of_fraction(self.apply("exp", gap))

    def sinc(self, x: LlvmValue) -> LlvmValue:
        whole = self.round(x)
        sine = self.sine_near_zero((x - whole) * math.pi)
        odd = (self.round(whole * 0.5) * 2).compare("ne", whole)
        return (abs(x) < 1e-9).pick(1, odd.pick(-sine, sine) / (x * math.pi))

    def digamma(self, x: LlvmValue) -> LlvmValue:
        return self.polygamma(0, x)

    def polygamma(self, order: int, x: LlvmValue) -> LlvmValue:
        """Reflects x to the right of 1/2, steps it up by the recurrence, and sums the asymptotic series."""
        double = x.dtype == "float64"
        reflected, sign, scale = x < 0, (-1) ** (order + 1), math.factorial(order)
        y = reflected.pick(1 - x, x)
        steps = (10 if double else 4) + order
        # The factorial goes inside the powers, which would otherwise underflow before it scales them.
        total, root = x.like(0), x.like(scale ** (1 / (order + 1)))
        for step in reversed(range(steps)):
            total = total + self.whole_power(self.divide(root, y + step if step else y), order + 1)
        y = y + steps
        inverse = self.divide(x.like(1), y)
        series = [
            number * math.factorial(2 * k + order - 1) / math.factorial(2 * k)
            for k, number in enumerate(BERNOULLI_EVEN[: 8 if double else 4], 1)
        ]
        tail = horner(inverse * inverse, series).fma(inverse, scale / 2) * inverse
        if order:
            leading = math.factorial(order - 1)
            tail = tail.fma(1 / leading, 1) * self.whole_power(inverse * leading ** (1 / order), order)
        else:
            tail = tail - self.apply("log", y)
        value = (total + tail) * sign
        return self.code.replace(reflected.any(), value, lambda: reflected.pick(self.reflect(order, x, value), value))

    def reflect(self, order: int, x: LlvmValue, mirrored: LlvmValue) -> LlvmValue:
        """polygamma(order, x) from its value at 1 - x, and the derivative of pi cot(pi x) of that order."""
        rest = x - self.round(x)
        sine = self.sine_near_zero(rest * math.pi)
        cotangent = self.sine_near_zero((0.5 - abs(rest)) * math.pi) / sine
        powers = [0, 1]  # of the cotangent, whose derivative is -(1 + cot**2)
        for _ in range(order):
            slope = [0, 0] + [k * power for k, power in enumerate(powers)][1:] + [0, 0]
            powers = [-(low + high) for low, high in zip(slope, slope[2:], strict=False)]
        pole = horner(cotangent, [power * math.pi ** (order + 1) for power in powers])
        value = mirrored * (-1) ** order - pole
        return rest.compare("eq", 0).pick((-1) ** (order + 1) * math.inf if order else math.nan, value)

    def keep_whole(self, power: LlvmValue, x: LlvmValue, y: LlvmValue) -> LlvmValue:
        """Rounds x**y where it is a whole number, so that 10**3 is 1000."""
        whole = self.round(x).compare("eq", x) & self.round(abs(y)).compare("eq", y)
        return whole.pick(self.round(power), power)

    def whole_power(self, x: LlvmValue, exponent: int) -> LlvmValue:
        if exponent == 1:
            return x
        root = self.whole_power(x, exponent // 2)
        return root * root * x if exponent % 2 else root * root
