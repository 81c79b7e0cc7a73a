"""The scalars that a nest's source computes with. Operating on them records a graph.

A few operations are rewritten on the way. None may overflow or underflow where the formula as written does not:

    x / sqrt(y)     x * (1 / sqrt(y))       a root is 0, infinite, or far inside the range, and so is its reciprocal
    x**n            x * x * ...             each partial product lies between x and the result; n is at most 32
    x**-n           (1 / x)**n              likewise between 1 / x and the result
    r**1.5          r * sqrt(r)             likewise; -0 and -inf are first made positive, as `pow` takes them
    x / r**1.5      x * rsqrt(r)**3         if r**1.5 cannot be subnormal; else a small r is scaled first
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..graph.arithmetic import compute, convert
from ..graph.nodes import INT_HIGH, Node, absent, constant, integer, is_known, new_node, size_node
from ..sizes.symbolic import is_symbolic, square_root

inf, nan = math.inf, math.nan
ON_COMPLEX_VALUES: dict[str, Callable[..., Value]] = {}  # complex_math.py builds on this file, and fills it in
DTYPE_ORDER = ("bool", "int64", "float32", "float64")
MOST_MULTIPLIED = 32  # the largest exponent; beyond it, squaring would pile up rounding errors
LEAST_PLAIN_DIVISOR = 2.0**-100  # below it, the reciprocal of a half power may overflow


def arithmetic(op: str, flipped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: operate(op, b, a) if flipped else operate(op, a, b)


class Value:
    """A boolean, an integer or a real; with `im`, a complex number. Python numbers mix in as in NumPy."""

    __slots__ = ("im", "re")

    def __init__(self, re: Node, im: Node | None = None) -> None:
        self.re, self.im = re, im

    __add__, __radd__ = arithmetic("add"), arithmetic("add", True)
    __sub__, __rsub__ = arithmetic("sub"), arithmetic("sub", True)
    __mul__, __rmul__ = arithmetic("mul"), arithmetic("mul", True)
    __truediv__, __rtruediv__ = arithmetic("div"), arithmetic("div", True)
    __floordiv__, __rfloordiv__ = arithmetic("floordiv"), arithmetic("floordiv", True)
    __mod__, __rmod__ = arithmetic("mod"), arithmetic("mod", True)
    __lt__, __le__, __gt__, __ge__ = arithmetic("lt"), arithmetic("le"), arithmetic("gt"), arithmetic("ge")
    __eq__, __ne__ = arithmetic("eq"), arithmetic("ne")  # type: ignore[assignment]
    __and__, __or__ = arithmetic("and"), arithmetic("or")  # both short-circuit

    def __neg__(self) -> Value:
        return Value(compute("neg", self.re), self.im and compute("neg", self.im))

    def __invert__(self) -> Value:
        return operate("not", self)

    def __abs__(self) -> Value:
        return operate("abs", self)

    def __pow__(self, exponent: int) -> Value:
        if exponent < 0:
            return (1 / self) ** -exponent
        if exponent <= 1:
            return self if exponent else Value(constant(1, self.re.dtype), self.im and absent(self.re.dtype))
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    @property
    def real(self) -> Value:
        return Value(self.re)

    @property
    def imag(self) -> Value:
        return Value(self.im or (constant(0) if self.re.dtype == "int64" else absent(self.re.dtype)))


class HalfPower(Value):
    """A power such as `r ** 1.5`. Dividing by it takes one reciprocal root, and no quotient."""

    __slots__ = ("base", "halves")

    def __init__(self, base: Value, halves: int) -> None:
        super().__init__((base ** (halves // 2) * sqrt(base)).re)
        self.base, self.halves = base, halves

    def dividing(self, dividend: Value) -> Value:
        least, root = LEAST_PLAIN_DIVISOR ** (2 / self.halves), rsqrt(self.base)
        if (lower_bound(self.base.re) or 0) >= least:
            return dividend * root**self.halves
        # About 2**60 in all makes any subnormal normal. The rounded product keeps later passes from undoing that.
        small, scale = self.base < least, 2.0 ** (60 // self.halves)
        inverse = where(small, root * (1 / scale), root) ** self.halves
        return as_stored(dividend * inverse) * where(small, as_value(scale**self.halves, root.re.dtype), 1)


def as_value(value: Any, dtype: str) -> Value:
    if isinstance(value, Value):
        return Value(convert(value.re, dtype), value.im and convert(value.im, dtype))
    if isinstance(value, complex):
        re, im = (constant(part, dtype) if part else absent(dtype) for part in (value.real, value.imag))
        return Value(re, im)
    return Value(convert(integer(value), dtype) if is_symbolic(value) else constant(value, dtype))


def in_common_dtype(*operands: Any) -> list[Value]:
    dtypes = [operand.re.dtype for operand in operands if isinstance(operand, Value)]
    dtypes.append("bool" if all(isinstance(operand, Value | bool) for operand in operands) else "int64")
    return [as_value(operand, max(dtypes, key=DTYPE_ORDER.index)) for operand in operands]


def operate(op: str, *operands: Any) -> Value:
    values = in_common_dtype(*operands)
    if any(value.im for value in values):
        return ON_COMPLEX_VALUES[op](*values)
    if op in DERIVED_OPERATIONS:
        return DERIVED_OPERATIONS[op](*values)
    if values[0].re.dtype == "int64" and op in ("floor", "ceil", "round"):
        return values[0]
    if op == "div" and values[1].re.op == "sqrt" and not values[0].re.free <= values[1].re.free:
        return values[0] * (1 / values[1])  # the division then leaves the inner loops
    if op == "div" and isinstance(operands[1], HalfPower) and operands[1].re is values[1].re:
        return operands[1].dividing(values[0])
    return Value(compute(op, *(value.re for value in values)))


def lower_bound(node: Node, depth: int = 4) -> float | None:
    """A lower bound of a value that is sure to be neither negative nor -0, as a sum of squares is; else None."""
    if node.op == "const":
        return node.literal if math.copysign(1, node.literal) > 0 else None
    if node.op == "add" and depth:
        first, second = (lower_bound(arg, depth - 1) for arg in node.args)
        return None if first is None or second is None else first + second
    if node.op == "sum" and depth:
        return None if lower_bound(node.term, depth - 1) is None else 0
    return 0 if node.op == "abs" or (node.op == "mul" and node.left is node.right) else None


def power(base: Any, exponent: Any) -> Value:
    """`base ** exponent`. The operator itself takes only an integer, and multiplies."""
    if isinstance(exponent, complex) and not exponent.imag:
        exponent = exponent.real
    if isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= 16:
        exponent = int(exponent)
    if isinstance(exponent, int):
        if abs(exponent) <= MOST_MULTIPLIED or base.re.dtype == "int64":
            return base**exponent
        if base.im:
            return as_value(as_value(base, "float64") ** exponent, base.re.dtype)
        exponent = float(exponent)
    base, exponent = in_common_dtype(base, exponent)
    halves = 0 if base.im or exponent.im or exponent.re.op != "const" else 2 * exponent.re.literal
    if halves == 1:
        return sqrt(base)
    if halves % 2 != 1 or abs(halves) > 9:
        return operate("pow", base, exponent)
    if lower_bound(base.re) is None:
        base = where(base == -inf, inf, base + 0.0)  # as `pow` takes them; the sum turns -0 into 0
    return HalfPower(base, int(halves)) if halves > 0 else rsqrt(base) ** int(-halves)


def where(condition: Value, then: Any, otherwise: Any) -> Value:
    """`then if condition else otherwise`: a read in the untaken branch touches no memory."""
    a, b = in_common_dtype(then, otherwise)
    im = compute("select", condition.re, a.imag.re, b.imag.re) if a.im or b.im else None
    return Value(compute("select", condition.re, a.re, b.re), im)


def wrapped(position: Value, extent: Value) -> Value:
    if -extent.re.low <= position.re.low and position.re.high < 2 * extent.re.low:
        node = where(position < 0, position + extent, where(position >= extent, position - extent, position)).re
        # With its true range, a read at this place needs no guard.
        return Value(
            new_node("select", node.args, "int64", None, (0, extent.re.high - 1)) if node.op == "select" else node
        )
    return position % extent


def reflected(position: Value, extent: Value) -> Value:
    last, distance = extent - 1, abs(position)
    if distance.re.high > 2 * last.re.low:
        distance = position % (2 * last)
    return where(extent > 0, last - abs(last - distance), 0)


def integer_root(value: Value) -> Value:
    """A double's root is off by one at most."""
    if is_known(value.re):
        return Value(size_node(("isqrt", value.re), square_root(value.re.low)))
    square = maximum(value, 0)
    root = minimum(as_value(sqrt(as_value(square, "float64")), "int64"), math.isqrt(INT_HIGH))
    return where(root * root > square, root - 1, where(square - root * root > 2 * root, root + 1, root))


def operation(op: str) -> Callable[..., Value]:
    return lambda *operands: operate(op, *operands)


abs2 = operation("abs2")
acos = operation("acos")
acosh = operation("acosh")
angle = operation("angle")
asin = operation("asin")
asinh = operation("asinh")
atan = operation("atan")
atan2 = operation("atan2")
atanh = operation("atanh")
bitand = operation("bitand")
bitor = operation("bitor")
ceil = operation("ceil")
clamp = operation("clamp")
clip = operation("clip")
conj = operation("conj")
copysign = operation("copysign")
cos = operation("cos")
cosh = operation("cosh")
digamma = operation("digamma")
erf = operation("erf")
erfc = operation("erfc")
exp = operation("exp")
exp2 = operation("exp2")
expm1 = operation("expm1")
floor = operation("floor")
hypot = operation("hypot")
isfinite = operation("isfinite")
isnan = operation("isnan")
isqrt = operation("isqrt")
lgamma = operation("lgamma")
log = operation("log")
log10 = operation("log10")
log1p = operation("log1p")
log2 = operation("log2")
logaddexp = operation("logaddexp")
maximum = operation("max")
minimum = operation("min")
mulz = operation("mulz")  # a product that is 0 where either factor is, even if the other is not finite
polygamma = operation("polygamma")
reflect = operation("reflect")
relu = operation("relu")
rint = operation("round")
rsqrt = operation("rsqrt")
shl = operation("shl")
shr = operation("shr")
sigmoid = operation("sigmoid")
sign = operation("sign")
sin = operation("sin")
sinc = operation("sinc")
sinh = operation("sinh")
softplus = operation("softplus")
sqrt = operation("sqrt")
tan = operation("tan")
tanh = operation("tanh")
wrap = operation("wrap")
xlogy = operation("xlogy")
xor = operation("xor")

DERIVED_OPERATIONS: dict[str, Callable[..., Value]] = {
    "abs2": lambda x: x * x,
    "angle": lambda x: atan2(0, x),
    "clamp": lambda position, extent: maximum(minimum(position, extent - 1), 0),
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "conj": lambda x: x,
    "isfinite": lambda x: abs(x) < inf,
    "isnan": lambda x: x != x,
    "isqrt": integer_root,
    "reflect": reflected,
    "relu": lambda x: maximum(x, 0),
    "sign": lambda x: clip(x, -1, 1) if x.re.dtype == "int64" else where(abs(x) > 0, copysign(1, x), x),
    "wrap": wrapped,
    "xlogy": lambda x, y: where((x == 0) & (y == y), 0, x * log(y)),
}


def as_stored(value: Value) -> Value:
    """With the bits that it has in memory: a product is rounded, and not fused with an addition that follows."""
    re, im = (
        part and (compute("rounded", part) if part.op == "mul" and part.dtype != "int64" else part)
        for part in (value.re, value.im)
    )
    return Value(re or value.re, im)


def from_parts(re: Any, im: Any) -> Value:
    a, b = in_common_dtype(re, im)
    return Value(a.re, b.re)


def cis(phase: Value) -> Value:
    return from_parts(cos(phase), sin(phase))
