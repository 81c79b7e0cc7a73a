"""Complex functions in terms of real ones, with NumPy's branch cuts.

The error is small beside the modulus of the result, from subnormal operands to the largest. To that end operands are
scaled by powers of two, which is exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from .values import (
    ON_COMPLEX_VALUES,
    Value,
    as_value,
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
    rint,
    sin,
    sinh,
    sqrt,
    tan,
    where,
)

BOOST = 2.0**60  # times it, no number below 1 is subnormal or large
LARGEST_PLAIN_EXPONENT = 80  # beyond it, an exponential is applied in two halves
LARGEST_PLAIN_SUM = 2.0**100  # beyond it, asinh is a logarithm


def complex_product(op: str, a: Value, b: Value) -> Value:
    re = operate(op, a.real, b.real) + operate(op, -a.imag, b.imag)
    return from_parts(re, operate(op, a.real, b.imag) + operate(op, a.imag, b.real))


def largest_part(z: Value) -> Value:
    return abs(z) if z.im is None else maximum(abs(z.real), abs(z.imag))


def safe_scale(size: Value) -> Value:
    """After it, numbers up to `size` can be added without overflow, and one of that size is not subnormal."""
    return where(size < 1, as_value(BOOST, size.re.dtype), 0.5)


def in_double(function: Callable[..., Value], *operands: Value) -> Value:
    """For a function that magnifies the rounding of its own steps."""
    return as_value(function(*(as_value(operand, "float64") for operand in operands)), operands[0].re.dtype)


def complex_quotient(a: Value, b: Value) -> Value:
    """Smith's method, which does not square the divisor."""
    if b.im is None:
        return from_parts(a.real / b, a.imag / b)
    wide = abs(b.real) >= abs(b.imag)
    large, small = where(wide, b.real, b.imag), where(wide, b.imag, b.real)
    ratio = where(small == 0, 0, small / large)
    scale = safe_scale(maximum(largest_part(a), abs(large)))
    a, divisor = a * scale, large * scale + small * scale * ratio
    re = where(wide, a.real + mulz(a.imag, ratio), mulz(a.real, ratio) + a.imag)
    im = where(wide, a.imag - mulz(a.real, ratio), mulz(a.imag, ratio) - a.real)
    return from_parts(re / divisor, im / divisor)


def complex_sign(z: Value) -> Value:
    size = largest_part(z)
    axis = from_parts(*(where(isfinite(part), 0, copysign(1, part)) for part in (z.real, z.imag)))
    scaled = where(size == inf, axis, z * safe_scale(size))
    return where(z == 0, 0, scaled / abs(scaled))


def times_i(z: Value) -> Value:
    return from_parts(-z.imag, z.real)


def over_i(z: Value) -> Value:
    return from_parts(z.imag, -z.real)


def complex_exp(z: Value) -> Value:
    if z.re.op == "absent":
        return from_parts(cos(z.imag), sin(z.imag))
    huge = z.real > LARGEST_PLAIN_EXPONENT
    size = exp(where(huge, z.real * 0.5, z.real))
    rest, phase = where(huge, size, 1), where((z.real == -inf) & (abs(z.imag) == inf), 0, z.imag)
    return from_parts(size * cos(phase) * rest, where(phase == 0, phase, size * sin(phase) * rest))


def complex_expm1(z: Value) -> Value:
    plain, near = complex_exp(z), expm1(z.real) * cos(z.imag) - 2 * sin(z.imag * 0.5) ** 2
    return from_parts(where(abs(z.real) > LARGEST_PLAIN_EXPONENT, plain.real - 1, near), plain.imag)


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
    a, b = where(huge, x * 0.25, x * BOOST), where(huge, y * 0.25, y * BOOST)
    root = sqrt(0.5 * (abs(a) + hypot(a, b)))
    large = where(huge, root * 2, root * BOOST**-0.5)
    small = where(y == 0, 0, where(abs(y) == inf, inf, abs(y) / (2 * large)))
    return from_parts(where(x >= 0, large, small), copysign(where(x >= 0, small, large), y))


def complex_power(z: Value, w: Value) -> Value:
    return where(w == 0, 1, where((z == 0) & (w.real > 0), 0, complex_exp(w * complex_log(z))))


def hyperbolic_parts(x: Value) -> tuple[Value, Value, Value]:
    """sinh and cosh, both over the third value, so that they do not overflow before a sine has scaled them."""
    huge = abs(x) > LARGEST_PLAIN_EXPONENT
    part = where(huge, x * 0.5, x)
    return sinh(part), cosh(part), where(huge, 2 * cosh(part), 1)


def complex_sinh(z: Value) -> Value:
    odd, even, rest = hyperbolic_parts(z.real)
    return from_parts(odd * cos(z.imag) * rest, mulz(mulz(even, sin(z.imag)), rest))


def complex_cosh(z: Value) -> Value:
    odd, even, rest = hyperbolic_parts(z.real)
    return from_parts(even * cos(z.imag) * rest, mulz(mulz(odd, sin(z.imag)), rest))


def complex_sinc(z: Value) -> Value:
    """Whole periods are taken off before pi is rounded in. The sine is in two factors, since it overflows first."""
    half = (z - 2 * rint(z.real * 0.5)) * (math.pi / 2)
    return where(largest_part(z) < 1e-9, 1, sin(half) / z * (2 / math.pi) * cos(half))


def complex_tanh(z: Value) -> Value:
    """Kahan's form: near a pole a tangent keeps its relative accuracy, and a cosine does not."""
    x, t = z.real, tan(where((abs(z.real) == inf) & (abs(z.imag) == inf), 0, z.imag))
    secant_squared = 1 + t * t
    far, scale = abs(x) > 20, 1 + secant_squared * sinh(x) ** 2
    re = where(far, copysign(1, x), secant_squared * sinh(x) * cosh(x) / scale)
    return from_parts(re, where(far, 4 * t / secant_squared * exp(-2 * abs(x)), t / scale))


def complex_atanh(z: Value) -> Value:
    plain, x = 0.5 * (complex_log1p(z) - complex_log1p(-z)), abs(z.real)
    distance = hypot(1 - x, z.imag)  # from the nearer pole; far from it, the two logarithms cancel
    far = copysign(0.25 * log1p(x / distance / distance * 4), z.real)
    return from_parts(where(distance == inf, 0, where(distance > 0.5, far, plain.real)), plain.imag)


def roots_around_one(z: Value) -> tuple[Value, Value]:
    """Kahan's factors of sqrt(1 - z**2), which keep the sign of a zero imaginary part."""
    return complex_sqrt(from_parts(1 - z.real, -z.imag)), complex_sqrt(1 + z)


def asinh_of_products(a: Value, b: Value, c: Value, d: Value) -> Value:
    """asinh(a b + c d), also where that sum overflows."""
    plain = a * b + c * d
    huge = abs(plain) > LARGEST_PLAIN_SUM
    return asinh(where(huge, a * 0.25 * b + c * 0.25 * d, plain)) + where(huge, copysign(math.log(4), plain), -0.0)


def complex_asin(z: Value) -> Value:
    a, b = roots_around_one(z)
    scale = safe_scale(largest_part(z))
    cosine = where(largest_part(z) == inf, abs(z.imag), a.real * scale * b.real - a.imag * scale * b.imag)
    re = atan2(z.real * scale, cosine)
    return from_parts(re, asinh_of_products(a.real, b.imag, -a.imag, b.real))


def complex_acos(z: Value) -> Value:
    a, b = roots_around_one(z)
    re = where(largest_part(z) == inf, atan2(abs(z.imag), z.real), 2 * atan2(a.real, b.real))
    return from_parts(re, asinh_of_products(b.real, a.imag, -b.imag, a.real))


def complex_acosh(z: Value) -> Value:
    a, b = complex_sqrt(z - 1), complex_sqrt(z + 1)
    im = where(largest_part(z) == inf, atan2(z.imag, z.real), 2 * atan2(a.imag, b.real))
    return from_parts(asinh_of_products(a.real, b.real, a.imag, b.imag), im)


def complex_sigmoid(z: Value) -> Value:
    negative = z.real < 0
    small = complex_exp(where(negative, z, -z))
    # Its poles are on the imaginary axis, where `1 + small` cancels.
    return where(abs(z.real) < 1, 0.5 + 0.5 * complex_tanh(z * 0.5), where(negative, small, 1) / (1 + small))


COMPLEX_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: from_parts(a.real + b.real, a.imag + b.imag),
    "sub": lambda a, b: from_parts(a.real - b.real, a.imag - b.imag),
    "mul": lambda a, b: complex_product("mul", a, b),
    "mulz": lambda a, b: complex_product("mulz", a, b),
    "div": complex_quotient,
    "pow": lambda z, w: in_double(complex_power, z, w),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "abs": lambda z: hypot(z.real, z.imag),
    "abs2": lambda z: z.real * z.real + z.imag * z.imag,
    "angle": lambda z: atan2(z.imag, z.real),
    "conj": lambda z: from_parts(z.real, -z.imag),
    "sign": complex_sign,
    "isnan": lambda z: isnan(z.real) | isnan(z.imag),
    "isfinite": lambda z: isfinite(z.real) & isfinite(z.imag),
    "sqrt": complex_sqrt,
    "rsqrt": lambda z: 1 / complex_sqrt(z),
    "exp": complex_exp,
    "exp2": lambda z: in_double(lambda z: complex_exp(z * math.log(2)), z),
    "expm1": complex_expm1,
    "log": complex_log,
    "log2": lambda z: complex_log(z) * (1 / math.log(2)),
    "log10": lambda z: complex_log(z) * (1 / math.log(10)),
    "log1p": complex_log1p,
    "sigmoid": complex_sigmoid,
    "sin": lambda z: over_i(complex_sinh(times_i(z))),
    "cos": lambda z: complex_cosh(times_i(z)),
    "tan": lambda z: over_i(complex_tanh(times_i(z))),
    "sinc": lambda z: in_double(complex_sinc, z),
    "sinh": complex_sinh,
    "cosh": complex_cosh,
    "tanh": complex_tanh,
    "asin": complex_asin,
    "acos": complex_acos,
    "atan": lambda z: over_i(operate("atanh", times_i(z))),
    "asinh": lambda z: over_i(complex_asin(times_i(z))),
    "acosh": complex_acosh,
    "atanh": complex_atanh,
}


ON_COMPLEX_VALUES.update(COMPLEX_OPERATIONS)
