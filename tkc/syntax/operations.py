"""Operators, built-in functions and conversions, with the checks of their types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tkc.diagnostics import Problem, Span, counted, did_you_mean
from tkc.ir import build, walk
from tkc.ir.nodes import Const, Expr
from tkc.ir.primitives import FOLDING_GUARDS, PRIMITIVES
from tkc.ir.types import BOOL, BY_NAME, F32, HIGHEST, INT, LOWEST, NARROW, TYPES, Kind, Precision, Type, promote
from tkc.syntax.bits import BIT_OPERATORS, bit_operation
from tkc.syntax.draft import ANY_INTEGER
from tkc.syntax.random_numbers import RANDOM_FUNCTIONS, random_number
from tkc.syntax.tables import as_constant, chosen

OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow"}
OPERATORS |= {"^": "pow", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
REDUCERS = ("sum", "mean", "prod", "min", "max", "logsumexp", "argmin", "argmax", "softmax", "any", "all")
CONVERSIONS = {name: BY_NAME[name] for name in ("int", "f32", "f64", "c64", "c128")}
CONVERSIONS |= {"as_real": BY_NAME["real"], "as_complex": BY_NAME["complex"]} | NARROW
_SPELT_AS_OPERATORS = (*OPERATORS.values(), *BIT_OPERATORS.values(), "powi", "neg", "not")
FUNCTIONS = (
    *(op for op in PRIMITIVES if op not in (*_SPELT_AS_OPERATORS, *NARROW)),
    *CONVERSIONS,
    "logsigmoid",
    "uniform",
    "normal",
)

KIND_NAMES = {Kind.BOOL: "boolean", Kind.INT: "integer", Kind.REAL: "real", Kind.COMPLEX: "complex"}

_PRODUCT = "write it with indices: `c[i, j] = sum[k](a[i, k] * b[k, j])`"
ELSEWHERE = {
    **{f"arc{name}": f"write `a{name}`" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("dot", "matmul", "einsum", "outer", "tensordot"), _PRODUCT),
    **dict.fromkeys(("pow", "power", "square"), "write `a ** b`"),
    **dict.fromkeys(("len", "size", "shape", "length"), "use the sizes of the signature: `N` in `x: real[N]`"),
    **dict.fromkeys(("zeros", "ones", "full", "empty"), "declare the array: `y: real[N]`, or `y: real[N] = 1`"),
    **dict.fromkeys(("where", "ifelse", "select"), "write `a if condition else b`"),
    **dict.fromkeys(("fft", "sort", "solve"), "call the framework's between two kernels"),
    **dict.fromkeys(("rand", "random", "bernoulli", "dropout"), "write `uniform(seed, i, j)`, with `seed: int`"),
    **{"randn": "write `normal(seed, i, j)`, with `seed: int`", "swish": "write `silu`"},
    **{"minimum": "write `min(a, b)`", "maximum": "write `max(a, b)`", "ln": "write `log`", "mod": "write `a % b`"},
    **{"float": "write `f32(x)`, `f64(x)` or `as_real(x)`", "norm": "write `sqrt(sum[k](abs2(x[k])))`"},
    **{"true": "write `True`", "false": "write `False`", "im": "the imaginary unit is `1j`", "π": "write `pi`"},
}


def stored(type_: Type, precision: Precision) -> Type:
    """The type of an array that holds such values, in a kernel whose call has this precision."""
    return Type(type_.kind, precision) if type_.is_weak else type_


def in_call(type_: Type, precision: Precision) -> Type:
    return Type(type_.kind, precision) if type_.precision is Precision.CALL else type_


def operation(op: str, spelling: str, args: Sequence[Expr], span: Span) -> Expr:
    """`build.apply`, for operands that are not yet known to fit."""
    row, kind = PRIMITIVES[op], promote(*(arg.type for arg in args)).kind
    if kind > row.highest and row.highest is Kind.INT:
        raise Problem(f"`{spelling}` takes integers", span, "to limit a value, write `clip(x, low, high)`")
    if kind > row.highest:
        ordering = op in ("lt", "le", "gt", "ge", "min", "max", "clip", "relu")
        message = "complex values have no order" if ordering else f"`{spelling}` does not take complex values"
        raise Problem(message, span, "use `abs(z)`, `real(z)` or `imag(z)`")
    if op == "pow" and all(isinstance(arg, Const) and arg.type == INT for arg in args):
        base, exponent = (int(arg.value.real) for arg in args if isinstance(arg, Const))
        if exponent > 0 and not LOWEST <= base ** min(exponent, 64) <= HIGHEST:
            raise too_large(span)
    return build.apply(op, *args)


def too_large(span: Span) -> Problem:
    return Problem("this integer does not fit in 64 bits", span, "write a real, such as `1e20` or `10.0**20`")


def builtin(name: str, args: Sequence[Expr], span: Span, precision: Precision) -> Expr:
    """A call of one of `FUNCTIONS`."""
    if name in ("min", "max") and len(args) > 1:
        return reduce(lambda a, b: operation(name, name, (a, b), span), args)
    if name == "complex" and len(args) == 1:
        return build.cast(args[0], promote(args[0].type, at_least=Kind.COMPLEX))
    if name in RANDOM_FUNCTIONS:
        return random_number(name, args, span)
    if name == "choose" and args[1:]:
        position, entries = integer(args[0], span, "the position of `choose`"), args[1:]
        if ANY_INTEGER in walk.nodes(*entries):
            return ANY_INTEGER
        literals = [as_constant(entry, span) for entry in entries]
        return chosen(position, [one.value for one in literals], promote(*(one.type for one in literals)))
    arity = PRIMITIVES[name].arity if name in PRIMITIVES else 1
    if len(args) != arity:
        usage = f"write `{name}({', '.join('abc'[:arity])})`"
        if name in ("min", "max"):
            usage = f"over an array, write `{name}[i](x[i])`"
        elif name == "clamp":
            usage = "to limit a value, write `clip(x, low, high)`"
        raise Problem(f"`{name}` takes {counted(arity, 'argument')}, not {len(args)}", span, usage)
    if name in CONVERSIONS:
        to = in_call(CONVERSIONS[name], precision)
        if args[0].type.kind is Kind.COMPLEX and to.kind is not Kind.COMPLEX:
            advice = "take `real(z)` or `abs(z)` first, or convert with `c64` or `c128`"
            raise Problem(f"`{name}` does not take complex values", span, advice)
        return narrowed(args[0], name) if name in NARROW else build.cast(args[0], to)
    if name == "logsigmoid":
        negated = build.apply("neg", build.cast(args[0], promote(args[0].type, at_least=Kind.REAL)))
        return build.apply("neg", operation("softplus", name, [negated], span))
    if name == "xor":
        return bit_operation(name, name, args[0], args[1], span)
    if name == "polygamma" and args[0] is not ANY_INTEGER:
        order = args[0]
        if not (isinstance(order, Const) and order.type == INT and 0 <= order.value.real <= 20):
            message = "the order of `polygamma` must be an integer literal from 0 to 20"
            raise Problem(message, span, "write `polygamma(1, x)`")
        name, args = (name, args) if order.value else ("digamma", args[1:])
    if name in FOLDING_GUARDS and args[1].type == INT:  # the passes count on an axis that has an element
        args = (args[0], operation("max", name, (args[1], build.ONE), span))
    return operation(name, name, args, span)


def narrowed(value: Expr, name: str) -> Expr:
    """Converted to one of `NARROW`."""
    if NARROW[name].is_float and value.type.precision is Precision.WEAK:
        value = build.cast(value, F32)
    return build.cast(build.apply(name, value) if name in PRIMITIVES else value, NARROW[name])


def truth(value: Expr) -> Expr:
    return value if value.type == BOOL else build.apply("ne", value, 0)


def integer(value: Expr, span: Span, what: str) -> Expr:
    if value.type.is_float:
        advice = "divide integers with `//`, or convert with `int(...)`; an argument that holds positions is an `int`"
        raise Problem(f"{what} must be an integer, but this is {KIND_NAMES[value.type.kind]}", span, advice)
    return build.cast(value, INT)


def check_fits(given: Type, to: Type, span: Span, what: str) -> None:
    if given.kind > to.kind:
        fix = {Kind.BOOL: "compare: `e != 0`", Kind.INT: "convert: `int(e)`", Kind.REAL: "take `real(e)` or `abs(e)`"}
        message = f"{what} is {KIND_NAMES[to.kind]}, but this value is {KIND_NAMES[given.kind]}"
        raise Problem(message, span, f"change the type, or {fix[to.kind]}")


def named_type(name: str, span: Span, precision: Precision) -> Type:
    if name not in TYPES:
        known = {"float": "real", "double": "f64", "float32": "f32", "float64": "f64", "complex64": "c64"}
        known |= {
            "complex128": "c128",
            "long": "int",
            "half": "f16",
            "float16": "f16",
            "bfloat16": "bf16",
            "uint8": "u8",
        }
        known |= {f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}
        advice = did_you_mean(name, TYPES, "the types are " + ", ".join(TYPES))
        raise Problem(f"unknown type `{name}`", span, f"did you mean `{known[name]}`?" if name in known else advice)
    return in_call(TYPES[name], precision)
