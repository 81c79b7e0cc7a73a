"""The partial derivatives of the scalar operations: one row each, for both directions.

A row takes the result and the operands, and gives for each operand the steps that a cotangent goes
through; a tangent goes through them backwards. An expression is a step that multiplies by it. A
cotangent takes the conjugate of each factor, and a real value keeps the real part: PyTorch's convention.

A factor has a small relative error wherever it is a normal number, so no row subtracts a saturated result from its
limit, or squares a large operand. Where a derivative has no limit, it is PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial, reduce

from tkc.gradient.linear import Gate, Map, Scale, Step
from tkc.ir import build
from tkc.ir.build import add, apply, mul, select, sub
from tkc.ir.nodes import (
    Apply,
    Array,
    Const,
    Expr,
    For,
    Read,
    Reduce,
    Select,
    Statement,
    Update,
    floats,
    leaves,
    loops_in,
)
from tkc.ir.types import Kind
from tkc.ir.walk import all_expressions, dependents, nodes, reachable, reads_data, sources

_Partial = Sequence[Step | build.Operand] | None  # None where the derivative is 0

# Below TINY a reciprocal may overflow, and times BOOST no number is subnormal. All suit both precisions.
_TINY, _BOOST = 2.0**-100, 2.0**60
_SATURATING = 0.5  # from here on, `1 - tanh(x)**2` starts to cancel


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


def _times_i(z: Expr) -> Expr:
    return apply("complex", apply("neg", apply("imag", z)), apply("real", z))


def _zero_at(point: Expr, vanishing: Expr, elsewhere: Expr) -> Expr:
    """A factor without a limit at `point`, where `vanishing` is 0. It is 0 there, and its own derivative NaN."""
    return select(point, apply("mulz", vanishing, math.nan), elsewhere)


def _times(scale: Expr) -> Map:
    """For a real that is neither 0 nor infinite."""
    return Map(partial(mul, b=scale), partial(mul, b=scale))


def _safe_scale(a: Expr, b: Expr) -> Expr:
    """After it, the length of these sides neither is subnormal nor overflows."""
    return select(apply("lt", add(apply("abs", a), apply("abs", b)), 1), _BOOST, 0.5)


def _least_nonzero(x: Expr) -> float:
    """A bound on its magnitude unless it is 0, in single precision."""
    match x:
        case Apply(op="add" | "sub", args=(Const(value=term), _) | (_, Const(value=term))) if not _is_complex(x):
            return min(abs(term), 1) * 2.0**-25  # cancelling leaves at least the literal's last place
        case Apply(op="pow" | "powi", args=(base, Const(value=int(p) | float(p)))) if p > 0:
            return float(_least_nonzero(base) ** p)
        case Apply(op="sqrt"):
            return _TINY
    return 0


def _over(x: Expr, *factors: build.Operand) -> list[Step | build.Operand]:
    """Times `factors` and over x, also where `1 / x` alone would overflow."""
    if not reads_data(x) or _least_nonzero(x) >= _TINY:
        return [_inverse(x), *factors]
    boost = select(apply("lt", apply("abs", x), _TINY), _BOOST, 1.0)
    return [_inverse(mul(x, boost)), *factors, _times(boost)]


def _quotient(y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    if b.free < y.free:  # the reciprocal of a shared divisor is one factor, which can leave loops and sums
        return [[_inverse(b)], [_inverse(b), y, _NEGATE]]
    return [_over(b), [*_over(b, y), _NEGATE]]


def _around_one(op: Callable[[Expr], Expr], x: Expr) -> Expr:
    """The reciprocal, or reciprocal root, of `1 - x**2`. It is exact near 1, and keeps the side of a branch cut."""
    if _is_complex(x):
        return mul(op(apply("neg", sub(x, 1))), op(sub(x, -1)))
    return op(mul(sub(1, x), add(1, x)))


_arcsine_slope = partial(_around_one, partial(apply, "rsqrt"))


def _sigmoid(y: Expr, x: Expr) -> list[_Partial]:
    # The exponential is the one that the value takes.
    rest = select(apply("gt", apply("real", x), 0), mul(apply("exp", apply("neg", x)), y), sub(1, y))
    return [[mul(y, rest)]]


def _sech_squared(x: Expr, near_zero: Expr) -> Expr:
    real = apply("real", x)
    decay = apply("exp", select(apply("lt", real, 0), x, apply("neg", x)))
    tail = _square(apply("div", mul(2, decay), add(1, _square(decay))))
    return select(apply("lt", apply("abs", real), _SATURATING), near_zero, tail)


def _tan(y: Expr, x: Expr) -> list[_Partial]:
    plain = add(1, _square(y))
    return [[_sech_squared(_times_i(x), plain) if _is_complex(x) else plain]]


def _power_below(x: Expr, exponent: Expr) -> Expr:
    return x if build.is_const(exponent, 2) else apply("pow", x, sub(exponent, 1))


def _power(y: Expr, x: Expr, p: Expr) -> list[_Partial]:
    at_origin = build.all_of([apply("eq", x, 0), apply("eq", p, 0)])
    in_base = [p, _power_below(x, p)]
    if reads_data(p):  # beside a small exponent, the lower power may overflow where the slope does not
        is_small = build.all_of([apply("lt", apply("abs", p), 0.5), apply("lt", apply("abs", x), 1), apply("ne", x, 0)])
        in_base = [select(is_small, apply("div", mul(p, y), x), apply("mulz", *in_base))]
    return [in_base, [y, _zero_at(at_origin, p, apply("log", x))]]


def _xlogy(y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    no_logarithm = build.all_of([apply("eq", a, 0), apply("le", b, 0)])
    return [[_zero_at(no_logarithm, a, apply("log", b))], _over(b, a)]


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
    return [_IMAGINARY_PART, _zero_at(apply("eq", z, 0), z, _inverse(z))]


def _abs(y: Expr, z: Expr) -> list[_Partial]:
    direction = apply("conj", apply("sign", z))
    return [[_zero_at(apply("eq", z, 0), z, direction) if _is_complex(z) else direction]]


def _hypot(y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    scale = _safe_scale(a, b)
    length = apply("hypot", mul(a, scale), mul(b, scale))

    def cosine(side: Expr, other: Expr) -> Expr:
        is_whole = build.all_of([apply("eq", apply("abs", side), math.inf), apply("isfinite", other)])
        ratio = select(is_whole, apply("sign", side), apply("div", mul(side, scale), length))
        return _zero_at(apply("eq", length, 0), side, ratio)

    return [[cosine(a, b)], [cosine(b, a)]]


def _atan2(y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    scale = _safe_scale(a, b)
    a, b = mul(a, scale), mul(b, scale)
    inverse = _inverse(apply("hypot", a, b))
    return [[apply("mulz", mul(apply("mulz", side, inverse), scale), inverse)] for side in (b, apply("neg", a))]


def _logaddexp(y: Expr, a: Expr, b: Expr) -> list[_Partial]:
    both_infinite = build.all_of([apply("eq", a, math.inf), apply("eq", b, math.inf)])  # they share evenly
    gaps = (select(both_infinite, 0, sub(own, other)) for own, other in ((a, b), (b, a)))
    return [[_unless("eq", y, -math.inf), apply("sigmoid", gap)] for gap in gaps]


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant comes first."""
    return reduce(lambda rest, c: add(mul(rest, x), c), coefficients[-2::-1], build.expr(coefficients[-1]))


def _dsilu(y: Expr, x: Expr) -> list[_Partial]:
    bend = sub(2, mul(x, apply("tanh", mul(x, 0.5))))
    return [[bend, apply("sigmoid", x), apply("sigmoid", apply("neg", x))]]


def _dgelu(y: Expr, x: Expr) -> list[_Partial]:
    return [[sub(2, _square(x)), apply("exp", mul(-0.5, _square(x))), 1 / math.sqrt(math.tau)]]


def _i1e_over(x: Expr) -> Expr:
    """`i1e(x) / x`, with a series where the quotient, or its own derivative, would cancel."""
    series = _polynomial(_square(x), [0.5 / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(7)])
    near = mul(apply("exp", apply("neg", apply("abs", x))), series)
    return select(apply("lt", apply("abs", x), 0.5), near, apply("div", apply("i1e", x), x))


def _i0e_less_i1e(x: Expr) -> Expr:
    return select(apply("eq", x, 0), 1, apply("abs", apply("di0e", x)))


def _di0e(y: Expr, x: Expr) -> list[_Partial]:
    """Far out the closed form cancels, and the asymptotic series stands in."""
    size, terms = apply("abs", x), [0.75 / math.sqrt(math.tau)]
    for k in range(1, 12):
        terms.append(terms[-1] * (k + 1.5) * (k - 0.5) / (2 * k))
    far = mul(_polynomial(_inverse(size), terms), apply("pow", size, -2.5))
    return [[select(apply("gt", size, 32), far, sub(mul(2, _i0e_less_i1e(x)), _i1e_over(x)))]]


def _sinc(y: Expr, x: Expr) -> list[_Partial]:
    """The closed form cancels near 0, where the Taylor series stands in."""
    angle = mul(math.pi, x)
    coefficients = [math.pi * (-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(1, 10)]
    series = _polynomial(_square(angle), coefficients)
    periods = apply("round", mul(apply("real", x), 0.5))  # taken off exactly, before pi is rounded into the angle
    closed = apply("div", sub(apply("cos", mul(math.pi, sub(x, mul(2, periods)))), y), x)
    return [[select(apply("lt", apply("abs", angle), 1), mul(series, angle), closed)]]


_ROWS: dict[str, Callable[..., Sequence[_Partial]]] = {
    **dict.fromkeys(("cast", "f16", "bf16"), lambda y, x: [[]]),
    "with_deriv": lambda y, value, x, slope: [[], [slope], None],
    "add": lambda y, a, b: [[], []],
    "sub": lambda y, a, b: [[], [_NEGATE]],
    "subz": lambda y, a, b: [[], [_NEGATE]],
    "neg": lambda y, x: [[_NEGATE]],
    "mul": lambda y, a, b: [[Scale(b, singular=False)], [Scale(a, singular=False)]],
    "mulz": lambda y, a, b: [[b], [a]],
    "div": _quotient,
    "mod": lambda y, a, b: [[], [apply("floordiv", a, b), _NEGATE]],
    "powi": lambda y, x, n: [None if n is build.ZERO else [n.value, _power_below(x, n)], None],
    "pow": _power,
    "conj": lambda y, z: [[_CONJUGATE]],
    "real": lambda y, z: [[]],
    "imag": lambda y, z: [[_IMAGINARY_PART] if _is_complex(z) else None],
    "complex": lambda y, a, b: [[], [_TIMES_I]],
    "abs": _abs,
    "abs2": lambda y, z: [[2, apply("conj", z)]],
    "angle": lambda y, z: [_angle(z) if _is_complex(z) else None],
    "sign": lambda y, z: [[y, _TIMES_I, *_angle(z)] if _is_complex(z) else None],
    "cis": lambda y, x: [[y, _TIMES_I]],
    "min": partial(_extremum, "gt"),
    "max": partial(_extremum, "lt"),
    "clip": _clip,
    "relu": lambda y, x: [[_unless("le", x, 0)]],
    "sqrt": lambda y, x: [[0.5, _inverse(y)]],
    "rsqrt": lambda y, x: [[mul(-0.5, y), _square(y)]],  # the cube alone leaves the range long before the gradient
    "exp": lambda y, x: [[y]],
    "exp2": lambda y, x: [[math.log(2), y]],
    "expm1": lambda y, x: [[apply("exp", x)]],
    "log": lambda y, x: [_over(x)],
    "log2": lambda y, x: [_over(x, 1 / math.log(2))],
    "log10": lambda y, x: [_over(x, 1 / math.log(10))],
    "log1p": lambda y, x: [[_inverse(add(1, x))]],
    "sigmoid": _sigmoid,
    "softplus": lambda y, x: [[apply("sigmoid", x)]],
    "logaddexp": _logaddexp,
    "xlogy": _xlogy,
    "sin": lambda y, x: [[apply("cos", x)]],
    "cos": lambda y, x: [[apply("sin", x), _NEGATE]],
    "tan": _tan,
    "sinc": _sinc,
    "asin": lambda y, x: [[_arcsine_slope(x)]],
    "acos": lambda y, x: [[_arcsine_slope(x), _NEGATE]],
    "atan": lambda y, x: [[_around_one(_inverse, _times_i(x)) if _is_complex(x) else _inverse(add(1, _square(x)))]],
    "atan2": _atan2,
    "hypot": _hypot,
    "sinh": lambda y, x: [[apply("cosh", x)]],
    "cosh": lambda y, x: [[apply("sinh", x)]],
    "tanh": lambda y, x: [[_sech_squared(x, sub(1, _square(y)))]],
    "asinh": lambda y, x: [[_arcsine_slope(_times_i(x)) if _is_complex(x) else _inverse(apply("hypot", x, 1))]],
    "acosh": lambda y, x: [[apply("rsqrt", sub(x, 1)), apply("rsqrt", sub(x, -1))]],
    "atanh": lambda y, x: [[_around_one(_inverse, x)]],
    "erf": lambda y, x: [[2 / math.sqrt(math.pi), apply("exp", apply("neg", _square(x)))]],
    "erfc": lambda y, x: [[-2 / math.sqrt(math.pi), apply("exp", apply("neg", _square(x)))]],
    "erfinv": lambda y, x: [[math.sqrt(math.pi) / 2, apply("exp", _square(y))]],
    "silu": lambda y, x: [[apply("dsilu", x)]],
    "dsilu": _dsilu,
    "gelu": lambda y, x: [[apply("dgelu", x)]],
    "dgelu": _dgelu,
    "i0e": lambda y, x: [[apply("di0e", x)]],
    "di0e": _di0e,
    "i1e": lambda y, x: [[sub(_i0e_less_i1e(x), _i1e_over(x))]],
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
        elif below := [found[operand] for operand in _operands(node) if operand in found]:
            found[node] = isinstance(node, Reduce) or any(below)
    return found


def _operands(node: Expr) -> Sequence[Expr]:
    """Those whose derivatives enter the node's."""
    if not node.type.is_float or (isinstance(node, Apply) and node.op in _FLAT):
        return ()
    if isinstance(node, Apply):
        return node.args[:2] if node.op == "with_deriv" else node.args
    return (node.body,) if isinstance(node, Reduce) else node.children[isinstance(node, Select) :]


def has_symmetric_slopes(steps: Sequence[Statement | For]) -> bool:
    """Whether each slope from `deriv` varies only with its own operand. Others may give an asymmetric Hessian."""
    for node in nodes(*all_expressions(steps)):
        if isinstance(node, Apply) and node.op == "with_deriv":
            _, operand, slope = node.args
            own = {operand, *(operand.args if isinstance(operand, Apply) and operand.op == "cast" else ())}
            parts = reachable([slope], lambda part: () if part in own else _operands(part))  # noqa: B023
            if any(isinstance(part, Read) and part.type.is_float and part not in own for part in parts):
                return False
    return True


def varying_arrays(steps: Sequence[Statement | For], given: Iterable[Array]) -> set[Array]:
    """Those that may have a derivative with respect to the `given` ones."""
    made_from = sources(steps)
    for loop in loops_in(steps):
        made_from |= {carry.entry: [carry.initial, carry.exit] for carry in loop.carries}
    made_from |= {statement.array: _varies_with(statement, made_from[statement.array]) for statement in leaves(steps)}
    return dependents(given, made_from)


def _varies_with(statement: Statement, inputs: Iterable[Array]) -> list[Array]:
    found = varying_nodes(statement.value, floats(inputs))
    parts = reachable(
        [statement.value], lambda node: () if isinstance(node, Read) or node not in found else node.children
    )
    read = [node.array for node in parts if isinstance(node, Read) and node in found]
    return [*read, statement.previous] if isinstance(statement, Update) else read
