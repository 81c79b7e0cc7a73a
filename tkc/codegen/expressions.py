"""Spells one operation in Python: on a nest's symbols, or on plain integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tkc.codegen.names import FUNCTION_NAMES, LocalNames, type_name
from tkc.codegen.wrapping import WIDTH
from tkc.ir import build
from tkc.ir.nodes import Apply, Const, Counter, Expr, NamedSize, Number, Select, Size
from tkc.ir.types import INTEGER_RANGES

_CONDITIONAL, _COMPARISON, _OR, _AND, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(9)
_INFIX = {
    **{op: (sign, _SUM) for op, sign in (("add", "+"), ("sub", "-"))},
    **{op: (sign, _PRODUCT) for op, sign in (("mul", "*"), ("div", "/"), ("floordiv", "//"), ("mod", "%"))},
    **{
        op: (sign, _COMPARISON)
        for op, sign in zip(("lt", "le", "gt", "ge", "eq", "ne"), ("<", "<=", ">", ">=", "==", "!="), strict=True)
    },
    **dict.fromkeys(("pow", "powi"), ("**", _POWER)),
}


class Code(NamedTuple):
    text: str
    level: int = _ATOM
    is_number: bool = False  # a plain Python number, which has no dtype yet

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


def literal(value: Number) -> Code:
    if isinstance(value, complex):
        if not (math.isfinite(value.real) and math.isfinite(value.imag)):
            return Code(f"complex({literal(value.real).text}, {literal(value.imag).text})", is_number=True)
        text = f"{value.imag!r}j" if value.real == 0 else repr(value)
    else:
        text = repr(value).replace("inf", "tk.inf").replace("nan", "tk.nan")
    return Code(text, _UNARY if text.startswith("-") else _ATOM, is_number=True)


def _infix(sign: str, level: int, left: Code, right: Code) -> Code:
    is_chained = level in (_SUM, _PRODUCT, _AND, _OR)
    return Code(f"{left.at(level if is_chained else level + 1)} {sign} {right.at(level + 1)}", level)


def symbolic(code: Code, like: Expr) -> Code:
    """A number as a symbol of the type of `like`."""
    return _cast(code, like) if code.is_number else code


def _cast(code: Code, like: Expr) -> Code:
    name = type_name(like.type)
    return Code(f"nest.real({code.text})" if name in ("real", "wide_real") else f'nest.cast({code.text}, "{name}")')


def _is_small_integer(node: Expr) -> bool:
    return isinstance(node, Const) and type(node.value) is int and abs(node.value) <= 16


def traced(node: Apply | Select, operands: Sequence[Code]) -> Code:
    """An operation on symbols."""
    args = list(operands)

    def call(name: str) -> Code:
        function = name if name == "abs" else f"tk.{name}"
        return Code(f"{function}({', '.join(arg.text for arg in args)})")

    if isinstance(node, Select):
        args[0] = symbolic(args[0], node.condition)
        if node.otherwise is build.FALSE or node.then is build.TRUE:
            sign, level, other = ("&", _AND, args[1]) if node.otherwise is build.FALSE else ("|", _OR, args[2])
            return _infix(sign, level, args[0], other)
        args[1] = symbolic(args[1], node.then) if args[2].is_number and node.type.is_float else args[1]
        return call("where")
    if node.op == "cast":
        return _cast(symbolic(args[0], node.args[0]), node)
    if node.op == "choose":
        args[1] = symbolic(args[1], node)
    elif all(arg.is_number for arg in args):
        args[0] = symbolic(args[0], node.args[0])
    if node.op in ("pow", "powi") and not _is_small_integer(node.args[1]):
        return call("power")
    if node.op in _INFIX:
        return _infix(*_INFIX[node.op], *args)
    if node.op in ("neg", "not"):
        return Code(("-" if node.op == "neg" else "~") + args[0].at(_POWER), _UNARY)
    if node.op in ("real", "imag"):
        return Code(f"{args[0].at(_ATOM)}.{node.op}")
    return args[0] if node.op == "stop_gradient" else call(FUNCTION_NAMES.get(node.op, node.op))


_ON_INTEGERS = {
    "abs": "abs({0})",
    "abs2": "({0} * {0})",
    "bitand": "({0} & {1})",
    "bitor": "({0} | {1})",
    "cast": "int({0})",  # of a boolean, which NumPy does not take for an extent
    "clamp": "max(min({0}, {1} - 1), 0)",
    "clip": "min(max({0}, {1}), {2})",
    "imag": "0",
    "max": "max({0}, {1})",
    "min": "min({0}, {1})",
    "mulz": "({0} * {1})",
    "not": "(not {0})",
    "reflect": "({1} - 1 - abs({1} - 1 - {0} % max(2 * {1} - 2, 1)))",
    "relu": "max({0}, 0)",
    "shl": "({0} << {1} if 0 <= {1} < 64 else 0)",
    "shr": "({0} >> ({1} if 0 <= {1} < 64 else 63))",
    "sign": "max(min({0}, 1), -1)",
    "wrap": "({0} % max({1}, 1))",
    "xor": "({0} ^ {1})",
    **{name: f"min(max({{0}}, {low}), {high})" for name, (low, high) in INTEGER_RANGES.items()},
}


def _least(size: Expr) -> float:
    """A lower bound that needs no proof."""
    match size:
        case Const():
            return size.value.real
        case NamedSize():
            return _least(size.value)
        case Apply(op="max"):
            return max(map(_least, size.args))
    return -math.inf


def on_sizes(node: Expr, name_of: Callable[[Size], str], root: str = "tk.square_root") -> Code:
    """An expression of sizes and literals, in plain Python."""
    if isinstance(node, Const):
        return literal(node.value)
    if isinstance(node, Size):
        return Code(name_of(node))
    args = [on_sizes(child, name_of, root) for child in node.children]
    if isinstance(node, Select):
        first, then, otherwise = (arg.at(_COMPARISON) for arg in args)
        if node.otherwise is build.FALSE or node.then is build.TRUE:
            return Code(
                f"{first} and {then}" if node.otherwise is build.FALSE else f"{first} or {otherwise}", _CONDITIONAL
            )
        return Code(f"{then} if {first} else {otherwise}", _CONDITIONAL)
    assert isinstance(node, Apply)
    if node.op in _INFIX:
        code, divisor = _infix(*_INFIX[node.op], *args), node.args[1]
        is_nonzero = (isinstance(divisor, Const) and divisor.value) or _least(divisor) >= 1
        may_be_zero = node.op in ("floordiv", "mod") and not is_nonzero
        return Code(f"{code.text} if {args[1].at(_COMPARISON)} else 0", _CONDITIONAL) if may_be_zero else code
    if node.op == "neg":
        return Code(f"-{args[0].at(_POWER)}", _UNARY)
    if node.op not in (*_ON_INTEGERS, "isqrt"):
        return args[0]  # a rounding, or the like, which leaves an integer as it is
    if node.op == "isqrt":
        return Code(f"{root}({args[0].text if _least(node.args[0]) >= 0 else f'max({args[0].text}, 0)'})")
    level = _CONDITIONAL if node.op in ("abs", "cast", "min", "max", "clip", "relu", "sign") else _UNARY
    return Code(_ON_INTEGERS[node.op].format(*(arg.at(level) for arg in args)))


def tuple_of(items: Iterable[str]) -> str:
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


def string(value: str) -> str:
    spelled = repr(value)
    return f'"{spelled[1:-1]}"' if '"' not in value and spelled[0] == "'" else spelled


class SizeReader:
    """Names for the sizes that a function's lines use."""

    def __init__(self, names: LocalNames, root: str = "tk.square_root") -> None:
        self.root = root
        self.names, self.found, self.definitions = names, dict[Size, str](), dict[Size, str]()

    def name(self, size: Size) -> str:
        name = self.names.of(size, size.name)
        if isinstance(size, NamedSize) and size not in self.definitions:
            self.definitions[size] = f"{name} = {self.code(size.value)}"
        elif not isinstance(size, NamedSize | Counter):
            self.found[size] = name
        return name

    def code(self, value: Expr) -> str:
        return on_sizes(value, self.name, self.root).text

    def lines(self, lookup: str) -> list[str]:
        """One assignment of those that are looked up, or one for each if that would be long; then the named ones."""
        values = {name: lookup.format(string(size.name)) for size, name in self.found.items()}
        joint = f"{', '.join(values)} = {', '.join(values.values())}"
        given = [joint] if values and len(joint) <= WIDTH - 4 else [" = ".join(pair) for pair in values.items()]
        return [*given, *self.definitions.values()]
