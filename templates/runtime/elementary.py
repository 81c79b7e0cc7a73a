"""The elementary functions, as far as both devices build them from the same formulas."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from .llvm_text import DTYPE_BITS, FunctionText, Operand

BERNOULLI_EVEN = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...


def horner(x: Operand, coefficients: Sequence[float]) -> Operand:
    """The polynomial with these coefficients, the constant first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


class Elementary(ABC):
    """A method named as a function of ELEMENTARY writes it; the device's library has the others."""

    def __init__(self, code: FunctionText) -> None:
        self.code = code

    @abstractmethod
    def library(self, name: str, *args: Operand) -> Operand:
        """The C function of that name, from libm or libdevice."""

    def apply(self, name: str, *args: Operand) -> Operand:
        method = getattr(self, name, None)
        return method(*args) if method else self.library(name, *args)

    def divide(self, a: Operand, b: Operand) -> Operand:
        """Correctly rounded, so that `floor(a / b)` and comparisons agree with NumPy."""
        return a / b

    def ratio(self, a: Operand | float, b: Operand) -> Operand:
        """`a / b` to a few last places, for b of moderate size or infinite."""
        return b.like(a) / b

    def extreme(self, kind: str, a: Operand, b: Operand) -> Operand:
        """The `min` or `max`, or NaN if either is. The path from `a` to the result is the short one."""
        if not a.name.startswith("%"):
            a, b = b, a  # a constant's test for NaN folds away
        best = (b < a if kind == "min" else b > a).pick(b, a)
        return b.isnan().pick(b, best) if a.floating else best

    def copysign(self, size: Operand, sign: Operand) -> Operand:
        top = -1 << DTYPE_BITS[size.dtype] - 1
        return (size.bits() & ~top | sign.bits() & top).view(size.dtype)

    def round(self, x: Operand) -> Operand:
        return self.library("rint", x)

    def sigmoid(self, x: Operand) -> Operand:
        return self.ratio(1, self.apply("exp", -x) + 1)

    def log1p_of_fraction(self, x: Operand) -> Operand:
        """log1p on [0, 1]."""
        return self.apply("log1p", x)

    def softplus(self, x: Operand) -> Operand:
        return (x > 0).pick(x, 0) + self.log1p_of_fraction(self.apply("exp", -abs(x)))

    def logaddexp(self, a: Operand, b: Operand) -> Operand:
        gap = a.compare("eq", b).pick(0, -abs(a - b))  # equal infinities have no difference
        return (a > b).pick(a, b) + self.log1p_of_fraction(self.apply("exp", gap))

    def sinc(self, x: Operand) -> Operand:
        whole = self.round(x)
        sine = self.apply("sin", (x - whole) * math.pi)
        odd = (self.round(whole * 0.5) * 2).compare("ne", whole)
        angle = x * math.pi
        near_zero = horner(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)])
        return (abs(x) < 0.125).pick(near_zero, odd.pick(-sine, sine) / angle)

    def digamma(self, x: Operand) -> Operand:
        return self.polygamma(0, x)

    def polygamma(self, order: int, x: Operand) -> Operand:
        """Reflects x to the right of 1/2, steps it up by the recurrence, and sums the asymptotic series."""
        double = x.dtype == "float64"
        reflected, sign, scale = x < 0, (-1) ** (order + 1), math.factorial(order)
        y = reflected.pick(1 - x, x)
        steps = (10 if double else 4) + order
        total = x.like(0)
        for step in reversed(range(steps)):
            total = total + self.whole_power(x.like(1) / (y + step), order + 1)
        y = y + steps
        inverse = x.like(1) / y
        series = [
            number * math.factorial(2 * k + order - 1) / math.factorial(2 * k)
            for k, number in enumerate(BERNOULLI_EVEN[: 8 if double else 4], 1)
        ]
        tail = horner(inverse * inverse, series).fma(inverse, scale / 2) * inverse
        if order:
            tail = (tail + math.factorial(order - 1)) * self.whole_power(inverse, order)
        else:
            tail = tail - self.apply("log", y)
        value = total.fma(scale, tail) * sign
        return self.code.replace(reflected.any(), value, lambda: reflected.pick(self.reflect(order, x, value), value))

    def reflect(self, order: int, x: Operand, mirrored: Operand) -> Operand:
        """polygamma(order, x) from its value at 1 - x, and the derivative of pi cot(pi x) of that order."""
        rest = x - self.round(x)
        sine = self.apply("sin", rest * math.pi)
        cotangent = self.apply("sin", (0.5 - abs(rest)) * math.pi) / sine
        powers = [0, 1]  # of the cotangent, whose derivative is -(1 + cot**2)
        for _ in range(order):
            slope = [0, 0] + [k * power for k, power in enumerate(powers)][1:] + [0, 0]
            powers = [-(low + high) for low, high in zip(slope, slope[2:], strict=False)]
        pole = horner(cotangent, [power * math.pi ** (order + 1) for power in powers])
        value = mirrored * (-1) ** order - pole
        return rest.compare("eq", 0).pick((-1) ** (order + 1) * math.inf if order else math.nan, value)

    def whole_power(self, x: Operand, exponent: int) -> Operand:
        if exponent == 1:
            return x
        root = self.whole_power(x, exponent // 2)
        return root * root * x if exponent % 2 else root * root
