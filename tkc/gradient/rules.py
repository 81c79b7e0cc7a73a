"""The partial derivatives of the scalar operations: one row each, for both directions.

A row takes the result and the operands, and gives for each operand the steps that a cotangent goes
through; a tangent goes through them backwards. An expression is a step that multiplies by it. A
cotangent takes the conjugate of each factor, and a real value keeps the real part: PyTorch's convention.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from functools import partial, reduce

from tkc.gradient.linear import Gate, Map, Scale, Step
from tkc.ir import build
from tkc.ir.build import add, apply, mul, select, sub
from tkc.ir.nodes import Apply, Array, Const, Expr, Read, Reduce, Select
from tkc.ir.types import Kind
from tkc.ir.walk import nodes

_Partial = Sequence[Step | build.Operand] | None  # None where the derivative is 0


def _imaginary(value: Expr) -> Expr:
    return apply("complex", 0, value)


_NEGATE = Map(partial(apply, "neg"), partial(apply, "neg"))
_CONJUGATE = Map(partial(apply, "conj"), partial(apply, "conj"))
_IMAGINARY_PART = Map(partial(apply, "imag"), _imaginary)
_TIMES_I = Map(_imaginary, partial(apply, "imag"))


def _is_complex(x: Expr) -> bool:
    return x.type.kind is Kind.COMPLEX


def _inverse(x: Expr) -> Expr:
    return build.const(1 / x.value, x.type) if isinstance(x, Const) and x.value != 0 else apply("div", 1, x)


def _square(x: Expr) -> Expr:
    return apply("powi", x, 2)


def _one_minus_square(x: Expr) -> Expr:
    return mul(sub(1, x), add(1, x))  # exact near 1


def _power_below(x: Expr, exponent: Expr) -> Expr:
    return x if build.is_const(exponent, 2) else apply("pow", x, sub(exponent, 1))


def _unless(op: str, a: Expr, b: build.Operand) -> Gate:
    """Open for NaN too."""
    return Gate(apply("not", apply(op, a, b)))


def _extremum(loses: str, y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    share = Scale(select(apply("eq", a, b), 0.5, 1.0), singular=False)
    return [[share, _unless(loses, a, b)], [share, _unless(loses, b, a)]]


def _clip(y: Expr, x: Expr, low: Expr, high: Expr) -> list[_Partial]:
    inside = build.all_of([apply("ge", x, low), apply("le", x, high)])
    below = build.all_of([apply("lt", x, low), apply("le", low, high)])
    return [[Gate(inside)], [Gate(below)], [Gate(build.either(apply("gt", x, high), apply("gt", low, high)))]]


def _angle(z: Expr) -> list[Step | build.Operand]:
    return [_IMAGINARY_PART, Gate(apply("ne", z, 0)), _inverse(z)]


def _atan2(y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    scale = _inverse(apply("hypot", a, b))
    return [[scale, b, scale], [scale, a, scale, _NEGATE]]


def _logaddexp(y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    return [[_unless("eq", y, -math.inf), apply("sigmoid", sub(own, other))] for own, other in ((a, b), (b, a))]


def _sinc(y: Expr, x: Expr) -> list[_Partial]:
    """The closed form cancels near 0, where the Taylor series stands in."""
    angle = mul(math.pi, x)
    coefficients = [math.pi * (-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(9, 0, -1)]
    series = reduce(lambda rest, c: add(mul(rest, _square(angle)), c), coefficients[1:], build.expr(coefficients[0]))
    closed = apply("div", sub(apply("cos", angle), y), x)
    return [[select(apply("lt", apply("abs", angle), 1), mul(series, angle), closed)]]


_ROWS: dict[str, Callable[..., Sequence[_Partial]]] = {
    "cast": lambda y, x: [[]],
    "add": lambda y, a, b: [[], []],
    "sub": lambda y, a, b: [[], [_NEGATE]],
    "subz": lambda y, a, b: [[], [_NEGATE]],
    "neg": lambda y, x: [[_NEGATE]],
    "mul": lambda y, a, b: [[Scale(b, singular=False)], [Scale(a, singular=False)]],
    "mulz": lambda y, a, b: [[b], [a]],
    "div": lambda y, a, b: [[_inverse(b)], [_inverse(b), y, _NEGATE]],
    "mod": lambda y, a, b: [[], [apply("floordiv", a, b), _NEGATE]],
    "powi": lambda y, x, n: [None if n is build.ZERO else [n.value, _power_below(x, n)], None],
    "pow": lambda y, x, p: [[p, _power_below(x, p)], [y, apply("log", x)]],
    "conj": lambda y, z: [[_CONJUGATE]],
    "real": lambda y, z: [[]],
    "imag": lambda y, z: [[_IMAGINARY_PART] if _is_complex(z) else None],
    "complex": lambda y, a, b: [[], [_TIMES_I]],
    "abs": lambda y, z: [[apply("conj", apply("sign", z))]],
    "abs2": lambda y, z: [[2, apply("conj", z)]],
    "angle": lambda y, z: [_angle(z) if _is_complex(z) else None],
    "sign": lambda y, z: [[y, _TIMES_I, *_angle(z)] if _is_complex(z) else None],
    "cis": lambda y, x: [[y, _TIMES_I]],
    "min": partial(_extremum, "gt"),
    "max": partial(_extremum, "lt"),
    "clip": _clip,
    "relu": lambda y, x: [[_unless("le", x, 0)]],
    "sqrt": lambda y, x: [[0.5, _inverse(y)]],
    "rsqrt": lambda y, x: [[-0.5, apply("powi", y, 3)]],
    "exp": lambda y, x: [[y]],
    "exp2": lambda y, x: [[math.log(2), y]],
    "expm1": lambda y, x: [[apply("exp", x)]],
    "log": lambda y, x: [[_inverse(x)]],
    "log2": lambda y, x: [[1 / math.log(2), _inverse(x)]],
    "log10": lambda y, x: [[1 / math.log(10), _inverse(x)]],
    "log1p": lambda y, x: [[_inverse(add(1, x))]],
    "sigmoid": lambda y, x: [[mul(y, sub(1, y))]],
    "softplus": lambda y, x: [[apply("sigmoid", x)]],
    "logaddexp": _logaddexp,
    "xlogy": lambda y, a, b: [[apply("log", b)], [a, _inverse(b)]],
    "sin": lambda y, x: [[apply("cos", x)]],
    "cos": lambda y, x: [[apply("sin", x), _NEGATE]],
    "tan": lambda y, x: [[add(1, _square(y))]],
    "sinc": _sinc,
    "asin": lambda y, x: [[apply("rsqrt", _one_minus_square(x))]],
    "acos": lambda y, x: [[apply("rsqrt", _one_minus_square(x)), _NEGATE]],
    "atan": lambda y, x: [[_inverse(add(1, _square(x)))]],
    "atan2": _atan2,
    "hypot": lambda y, a, b: [[_unless("eq", y, 0), apply("div", side, y)] for side in (a, b)],
    "sinh": lambda y, x: [[apply("cosh", x)]],
    "cosh": lambda y, x: [[apply("sinh", x)]],
    "tanh": lambda y, x: [[sub(1, _square(y))]],
    "asinh": lambda y, x: [[apply("rsqrt", add(1, _square(x))) if _is_complex(x) else _inverse(apply("hypot", x, 1))]],
    "acosh": lambda y, x: [[apply("rsqrt", sub(x, 1)), apply("rsqrt", add(x, 1))]],
    "atanh": lambda y, x: [[_inverse(_one_minus_square(x))]],
    "erf": lambda y, x: [[2 / math.sqrt(math.pi), apply("exp", apply("neg", _square(x)))]],
    "erfc": lambda y, x: [[-2 / math.sqrt(math.pi), apply("exp", apply("neg", _square(x)))]],
    "lgamma": lambda y, x: [[apply("digamma", x)]],
    "digamma": lambda y, x: [[apply("polygamma", 1, x)]],
    "polygamma": lambda y, n, x: [None, [apply("polygamma", add(n, 1), x)]],
}
_FLAT = ("floor", "ceil", "round", "floordiv", "stop_gradient")


def partials(node: Apply) -> list[tuple[Expr, list[Step]]]:
    """The operands that `node` varies with, each with its steps."""
    if node.op in _FLAT or not node.type.is_float:
        return []
    return [
        (operand, [step if isinstance(step, Step) else Scale(build.expr(step)) for step in steps])
        for operand, steps in zip(node.args, _ROWS[node.op](node, *node.args), strict=True)
        if steps is not None
    ]


def varying_nodes(root: Expr, arrays: Container[Array]) -> dict[Expr, bool]:
    """The nodes that may have a derivative with respect to `arrays`, children first: True if it crosses a reducer."""
    found: dict[Expr, bool] = {}
    for node in nodes(root):
        if isinstance(node, Read):
            if node.array in arrays:
                found[node] = False
        elif node.type.is_float and not (isinstance(node, Apply) and node.op in _FLAT):
            operands = (node.body,) if isinstance(node, Reduce) else node.children[isinstance(node, Select) :]
            if below := [found[operand] for operand in operands if operand in found]:
                found[node] = isinstance(node, Reduce) or any(below)
    return found
