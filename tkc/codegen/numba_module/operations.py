"""Spells one scalar operation so that Numba gives it the language's meaning and the node's own dtype.

Numba widens single precision wherever it meets a Python number, so literals are converted. Inside a kernel, `real` and
`cplx` are the dtypes of the call. Whatever is called and is not Python's comes from `templates/numba/functions.py.j2`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.formulas import AND, ATOM, CHOICE, COMPARE, NOT, OR, POWER, PRODUCT, SIGN, SUM
from tkc.ir.nodes import Apply, Const, Expr, Number, Select
from tkc.ir.primitives import BITWISE
from tkc.ir.types import INTEGER_RANGES, LOWEST, Kind, Precision, Type
from tkc.ir.walk import is_static
from tkc.runtime.sources import digest_of

_MOST_MULTIPLIED = 16  # a higher power of a real would pile up rounding errors

_INFIX = {
    **{"add": ("+", SUM), "sub": ("-", SUM)},
    **{"mul": ("*", PRODUCT), "div": ("/", PRODUCT), "floordiv": ("//", PRODUCT), "mod": ("%", PRODUCT)},
    **{"lt": ("<", COMPARE), "le": ("<=", COMPARE), "gt": (">", COMPARE), "ge": (">=", COMPARE)},
    **{"eq": ("==", COMPARE), "ne": ("!=", COMPARE)},
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_IN_MATH = "exp log log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"


def _calls(pattern: str, names: str) -> dict[str, str]:
    return {name: pattern.replace("$", name) for name in names.split()}


# Each is one atom. {all} stands for the operands, and {to} for the dtype of the result.
_OF_INTEGERS = {
    **_calls("$({all})", "abs abs2 isqrt min max wrap clamp reflect philox"),
    **_calls("np.int64({0})", "floor ceil round"),
    "bitand": "({0} & {1})",
    "bitor": "({0} | {1})",
    "xor": "({0} ^ {1})",
    "shl": "shift_left({all})",
    "shr": "shift_right({all})",
    "floordiv": "floor_divide({all})",
    "powi": "integer_power({all})",
    "clip": "min(max({0}, {1}), {2})",
    "relu": "max({0}, 0)",
    "sign": "max(min({0}, 1), -1)",
    "imag": "np.int64({0}).imag",
    **{name: f"min(max({{0}}, {low}), {high})" for name, (low, high) in INTEGER_RANGES.items()},
}
_OF_REALS = {
    **_calls("math.$({all})", f"{_IN_MATH} expm1 log1p log2 erf erfc lgamma atan2 hypot pow isnan isfinite"),
    **_calls("$({all})", "abs abs2 mulz complex"),
    **_calls("{to}($({all}))", "sign sinc sigmoid logaddexp xlogy digamma polygamma cis"),
    **_calls("{to}($(np.float64({0})))", "floor ceil silu dsilu gelu dgelu erfinv i0e di0e i1e"),
    "round": "{to}(rint(np.float64({0})))",
    "floordiv": "{to}(real_divmod(np.float64({0}), np.float64({1}))[0])",
    "mod": "{to}(real_divmod(np.float64({0}), np.float64({1}))[1])",
    "min": "minimum({all})",
    "max": "maximum({all})",
    "clip": "minimum(maximum({0}, {1}), {2})",
    "relu": "maximum({0}, {to}(0))",
    "powi": "math.pow({0}, {to}({1}))",
    "exp2": "math.pow({to}(2), {0})",
    "rsqrt": "({to}(1) / math.sqrt({0}))",
    "softplus": "{to}(logaddexp({0}, 0.0))",
    "angle": "math.atan2({to}(0), {0})",
    "imag": "{to}({0}).imag",
    "f16": "{to}(to_half(np.float64({0}), 11, 16))",
    "bf16": "{to}(to_half(np.float64({0}), 8, 128))",
    **{name: f"min(max(truncate({{0}}), {low}), {high})" for name, (low, high) in INTEGER_RANGES.items()},
}
_OF_COMPLEX = {
    **_calls("{to}(cmath.$(np.complex128({0})))", _IN_MATH),
    **_calls("{to}(complex_$(np.complex128({0})))", "expm1 log1p sigmoid sinc sign"),
    **_calls("cmath.$({0})", "isnan isfinite"),
    **_calls("$({all})", "abs abs2 mulz"),
    "div": "{to}(complex_divide({all}))",
    "pow": "{to}(complex_power(np.complex128({0}), {1}))",
    "powi": "{to}(integer_power({all}))",
    "exp2": "{to}(cmath.exp(math.log(2.0) * ({0})))",
    "log2": "{to}(complex_divide(cmath.log(np.complex128({0})), math.log(2.0)))",
    "rsqrt": "{to}(complex_divide(1.0, cmath.sqrt(np.complex128({0}))))",
    "angle": "cmath.phase({0})",
}
_BY_KIND = {Kind.INT: _OF_INTEGERS, Kind.REAL: _OF_REALS, Kind.COMPLEX: _OF_COMPLEX}


class Code(NamedTuple):
    text: str
    level: int = ATOM  # of precedence

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


def dtype_name(type_: Type, of_call: str = "") -> str:
    """The dtype in which values of this type are computed. `of_call` prefixes those that the call decides."""
    if not type_.is_float:
        return "np.int64" if type_.kind is Kind.INT else "np.bool_"
    names = {Precision.SINGLE: ("np.float32", "np.complex64"), Precision.DOUBLE: ("np.float64", "np.complex128")}
    real, complex_ = names.get(type_.precision, (f"{of_call}real", f"{of_call}cplx"))
    return real if type_.kind is Kind.REAL else complex_


def number(value: Number) -> Code:
    """A plain Python number."""
    if isinstance(value, complex):
        return Code(f"complex({number(value.real).text}, {number(value.imag).text})")
    text = repr(value) if math.isfinite(value) else repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return Code(text, SIGN if text.startswith("-") else ATOM)


def constant(node: Const) -> Code:
    if not node.type.is_float or node.type.precision is Precision.DOUBLE:
        return number(node.value)
    return Code(f"{dtype_name(node.type)}({number(node.value).text})")


def choice(node: Select, condition: Code, then: Code, otherwise: Code) -> Code:
    if node.otherwise is build.FALSE:
        return Code(f"{condition.at(AND)} and {then.at(AND)}", AND)
    if node.then is build.TRUE:
        return Code(" or ".join(one.at(OR if one.level == OR else NOT) for one in (condition, otherwise)), OR)
    return Code(f"{then.at(OR)} if {condition.at(OR)} else {otherwise.text}", CHOICE)


def _cast(value: Code, source: Type, to: Type) -> Code:
    if to.kind is Kind.BOOL:
        return Code(f"{value.at(SUM)} != 0", COMPARE)
    if source.kind is Kind.COMPLEX and to.kind is not Kind.COMPLEX:
        value, source = Code(f"{value.at(ATOM)}.real"), source.with_kind(Kind.REAL)
    if to.kind is Kind.INT:
        return Code(f"truncate({value.text})" if source.is_float else f"np.int64({value.text})")
    return value if dtype_name(source) == dtype_name(to) else Code(f"{dtype_name(to)}({value.text})")


def _is_literal(node: Expr, low: float, high: float) -> bool:
    return isinstance(node, Const) and low <= node.value.real <= high


def _constancy(node: Expr) -> int:
    """A comparison reads best with the more constant side on the right."""
    return 2 if isinstance(node, Const) else int(is_static(node) and not node.free)


def table_code(node: Apply) -> tuple[str, str]:
    """The name and the value of the global array that a `choose` reads."""
    entries = ", ".join(number(entry.value).text for entry in node.args[1:] if isinstance(entry, Const))
    return f"TABLE_{digest_of([entries])[:8].upper()}", f"np.array([{entries}])"


def operation(node: Apply, operands: Sequence[Code]) -> Code:
    op, first, last = node.op, operands[0], operands[-1]
    if op == "cast":
        return _cast(first, node.args[0].type, node.type)
    if op == "choose":
        return Code(f"{dtype_name(node.type)}({table_code(node)[0]}[min(max({first.text}, 0), {len(operands) - 2})])")
    kind = max(arg.type.kind for arg in node.args)
    if op == "stop_gradient" or (op in ("real", "conj") and kind is not Kind.COMPLEX):
        return first
    if op == "not":
        return Code(f"not {first.at(POWER)}", NOT)
    if op == "neg":
        return Code(f"-{first.at(POWER)}", SIGN)
    if kind is Kind.COMPLEX and op in ("real", "imag", "conj"):
        return Code(f"{first.at(ATOM)}.{'conjugate()' if op == 'conj' else op}")
    if op == "powi" and kind is not Kind.COMPLEX and _is_literal(node.args[1], 0, _MOST_MULTIPLIED):
        return Code(f"{first.at(ATOM)} ** {last.text}", POWER)
    if op == "pow" and kind is Kind.REAL and _is_literal(node.args[1], 0.5, 0.5):
        return Code(f"math.sqrt({first.text})")
    if op == "powi" and _is_literal(node.args[1], LOWEST, -1):
        inverse = build.apply("div", 1, node.args[0])
        assert isinstance(inverse, Apply)
        if kind is Kind.COMPLEX or _is_literal(node.args[1], -_MOST_MULTIPLIED, -1):
            positive = Apply(op, (inverse, build.apply("neg", node.args[1])), node.type)
            base = operation(inverse, [Code(f"{dtype_name(node.type)}(1)"), first])
            return operation(positive, [base, Code(last.text.removeprefix("-"))])
    if op in _MIRRORED and _constancy(node.args[0]) > _constancy(node.args[1]):
        op, first, last = _MIRRORED[op], last, first
    if op == "mulz" and kind is Kind.INT:
        op = "mul"
    pattern = _BY_KIND[kind].get(op)
    is_plain_quotient = op == "floordiv" and kind is Kind.INT and _is_literal(node.args[1], 1, math.inf)
    if op in _INFIX and (pattern is None or is_plain_quotient):
        sign, level = _INFIX[op]
        return Code(f"{first.at(level + 1 if level == COMPARE else level)} {sign} {last.at(level + 1)}", level)
    if pattern is None:
        raise NotImplementedError(f"--emit numba cannot spell {op} of {kind.name.lower()} values")
    texts = [operand.at(SUM) if op in BITWISE else operand.text for operand in operands]
    return Code(pattern.format(*texts, all=", ".join(texts), to=dtype_name(node.type)))
