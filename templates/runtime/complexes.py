"""Complex functions in terms of real ones, with NumPy's branch cuts."""

from __future__ import annotations

import math
from collections.abc import Callable

from .values import (
    Value,
    asinh,
    atan2,
    copysign,
    cos,
    cosh,
    exp,
    expm1,
    from_parts,
    hypot,
    inf,
    isfinite,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    mulz,
    operate,
    sin,
    sinh,
    sqrt,
    where,
)


def complex_product(op: str, a: Value, b: Value) -> Value:
    re = operate(op, a.real, b.real) + operate(op, -a.imag, b.imag)
    return from_parts(re, operate(op, a.real, b.imag) + operate(op, a.imag, b.real))


def complex_quotient(a: Value, b: Value) -> Value:
    """Smith's method, which does not square the divisor."""
    if b.im is None:
        return from_parts(a.real / b, a.imag / b)
    wide = abs(b.real) >= abs(b.imag)
    large, small = where(wide, b.real, b.imag), where(wide, b.imag, b.real)
    ratio = where(small == 0, 0, small / large)
    scale = large + small * ratio
    re = where(wide, a.real + mulz(a.imag, ratio), mulz(a.real, ratio) + a.imag)
    im = where(wide, a.imag - mulz(a.real, ratio), mulz(a.imag, ratio) - a.real)
    return from_parts(re / scale, im / scale)


def times_i(z: Value) -> Value:
    return from_parts(-z.imag, z.real)


def over_i(z: Value) -> Value:
    return from_parts(z.imag, -z.real)


def complex_exp(z: Value) -> Value:
    size = exp(z.real)
    if z.re.op == "absent":
        return from_parts(cos(z.imag), sin(z.imag))
    return from_parts(size * cos(z.imag), where(z.imag == 0, z.imag, size * sin(z.imag)))


def complex_expm1(z: Value) -> Value:
    return from_parts(expm1(z.real) * cos(z.imag) - 2 * sin(z.imag * 0.5) ** 2, complex_exp(z).imag)


def complex_log(z: Value) -> Value:
    large, small = maximum(abs(z.real), abs(z.imag)), minimum(abs(z.real), abs(z.imag))
    ratio = where((small == 0) | (large == inf), 0, small / large)
    return from_parts(log(large) + 0.5 * log1p(ratio * ratio), atan2(z.imag, z.real))


def complex_log1p(z: Value) -> Value:
    x, y, plain = z.real, z.imag, complex_log(1 + z)
    return from_parts(where((abs(x) < 0.5) & (abs(y) < 0.5), 0.5 * log1p(x * (2 + x) + y * y), plain.real), plain.imag)


def complex_sqrt(z: Value) -> Value:
    x, y = z.real, z.imag
    # Scaled by a power of 4, so that neither huge nor subnormal values lose anything.
    huge = maximum(abs(x), abs(y)) > 1
    a, b = where(huge, x * 0.25, x * 2.0**40), where(huge, y * 0.25, y * 2.0**40)
    root = sqrt(0.5 * (abs(a) + hypot(a, b)))
    large = where(huge, root * 2, root * 2.0**-20)
    small = where(y == 0, 0, where(abs(y) == inf, inf, abs(y) / (2 * large)))
    return from_parts(where(x >= 0, large, small), copysign(where(x >= 0, small, large), y))


def complex_power(z: Value, w: Value) -> Value:
    return where(w == 0, 1, where((z == 0) & (w.real > 0), 0, complex_exp(w * complex_log(z))))


def complex_sinh(z: Value) -> Value:
    return from_parts(sinh(z.real) * cos(z.imag), mulz(cosh(z.real), sin(z.imag)))


def complex_cosh(z: Value) -> Value:
    return from_parts(cosh(z.real) * cos(z.imag), mulz(sinh(z.real), sin(z.imag)))


def complex_tanh(z: Value) -> Value:
    x, s, c = z.real, sin(z.imag), cos(z.imag)
    far, scale = abs(x) > 20, sinh(x) ** 2 + c * c
    re = where(far, copysign(1, x), sinh(x) * cosh(x) / scale)
    return from_parts(re, where(far, 4 * s * c * exp(-2 * abs(x)), s * c / scale))


def roots_around_one(z: Value) -> tuple[Value, Value]:
    """Kahan's factors of sqrt(1 - z**2), which keep the sign of a zero imaginary part."""
    return complex_sqrt(from_parts(1 - z.real, -z.imag)), complex_sqrt(1 + z)


def complex_asin(z: Value) -> Value:
    a, b = roots_around_one(z)
    return from_parts(atan2(z.real, a.real * b.real - a.imag * b.imag), asinh(a.real * b.imag - a.imag * b.real))


def complex_acos(z: Value) -> Value:
    a, b = roots_around_one(z)
    return from_parts(2 * atan2(a.real, b.real), asinh(b.real * a.imag - b.imag * a.real))


def complex_acosh(z: Value) -> Value:
    a, b = complex_sqrt(z - 1), complex_sqrt(z + 1)
    return from_parts(asinh(a.real * b.real + a.imag * b.imag), 2 * atan2(a.imag, b.real))


def complex_sigmoid(z: Value) -> Value:
    negative = z.real < 0
    small = complex_exp(where(negative, z, -z))
    return where(negative, small, 1) / (1 + small)


COMPLEX_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: from_parts(a.real + b.real, a.imag + b.imag),
    "sub": lambda a, b: from_parts(a.real - b.real, a.imag - b.imag),
    "mul": lambda a, b: complex_product("mul", a, b),
    "mulz": lambda a, b: complex_product("mulz", a, b),
    "div": complex_quotient,
    "pow": complex_power,
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "abs": lambda z: hypot(z.real, z.imag),
    "abs2": lambda z: z.real * z.real + z.imag * z.imag,
    "angle": lambda z: atan2(z.imag, z.real),
    "conj": lambda z: from_parts(z.real, -z.imag),
    "sign": lambda z: where(z == 0, 0, z / abs(z)),
    "isnan": lambda z: isnan(z.real) | isnan(z.imag),
    "isfinite": lambda z: isfinite(z.real) & isfinite(z.imag),
    "sqrt": complex_sqrt,
    "rsqrt": lambda z: 1 / complex_sqrt(z),
    "exp": complex_exp,
    "exp2": lambda z: complex_exp(z * math.log(2)),
    "expm1": complex_expm1,
    "log": complex_log,
    "log2": lambda z: complex_log(z) * (1 / math.log(2)),
    "log10": lambda z: complex_log(z) * (1 / math.log(10)),
    "log1p": complex_log1p,
    "sigmoid": complex_sigmoid,
    "sin": lambda z: over_i(complex_sinh(times_i(z))),
    "cos": lambda z: complex_cosh(times_i(z)),
    "tan": lambda z: over_i(complex_tanh(times_i(z))),
    "sinc": lambda z: where(z == 0, 1, sin(math.pi * z) / (math.pi * z)),
    "sinh": complex_sinh,
    "cosh": complex_cosh,
    "tanh": complex_tanh,
    "asin": complex_asin,
    "acos": complex_acos,
    "atan": lambda z: over_i(operate("atanh", times_i(z))),
    "asinh": lambda z: over_i(complex_asin(times_i(z))),
    "acosh": complex_acosh,
    "atanh": lambda z: 0.5 * (complex_log1p(z) - complex_log1p(-z)),
}


def operate_on_complex(op: str, values: list[Value]) -> Value:
    return COMPLEX_OPERATIONS[op](*values)
