"""The bit operators, and the errors that keep them from being misread."""

from __future__ import annotations

from collections.abc import Sequence

from tkc.diagnostics import Problem, Span
from tkc.ir import build
from tkc.ir.nodes import Const, Expr
from tkc.ir.types import BOOL, INT
from tkc.syntax import tree
from tkc.syntax.draft import choice

BIT_OPERATORS = {"&": "bitand", "|": "bitor", "<<": "shl", ">>": "shr"}
_LONGEST_SHIFT = 62  # whose factor is a positive integer


def bit_operation(op: str, spelling: str, a: Expr, b: Expr, span: Span) -> Expr:
    """A shift by a literal, and a mask of the low bits, become arithmetic, which ranges and gathers understand."""
    _check_integers(spelling, (a, b), span)
    if a.type == b.type == BOOL and op not in ("shl", "shr"):
        if op == "xor":
            return build.apply("ne", a, b)
        return choice(a, b, build.FALSE) if op == "bitand" else choice(a, build.TRUE, b)
    a, b = (build.cast(one, INT) for one in ((b, a) if op == "bitand" and isinstance(a, Const) else (a, b)))
    literal = int(b.value.real) if isinstance(b, Const) else -1
    if op in ("shl", "shr") and 0 <= literal <= _LONGEST_SHIFT:
        return build.apply("mul" if op == "shl" else "floordiv", a, 1 << literal)
    if op == "bitand" and 0 < literal < 1 << _LONGEST_SHIFT and not literal & (literal + 1):
        return build.apply("mod", a, literal + 1)
    return build.apply(op, a, b)


def inverted(value: Expr, span: Span) -> Expr:
    _check_integers("~", (value,), span)
    return build.apply("not", value) if value.type == BOOL else build.sub(-1, value)


def _check_integers(spelling: str, operands: Sequence[Expr], span: Span) -> None:
    if any(operand.type.is_float for operand in operands):
        word = {"&": "and", "|": "or", "~": "not"}.get(spelling)
        advice = "convert with `int(...)`" + (f"; for conditions, write `{word}`, or bracket each" if word else "")
        raise Problem(f"`{spelling}` takes integers and booleans", span, advice)


def ambiguous_caret(place: str, span: Span) -> Problem:
    advice = "for a power, write `**`; for an exclusive or, `xor(a, b)`"
    return Problem(f"`^` is ambiguous {place}: it may mean a power or an exclusive or", span, advice)


def check_carets(operator: str, *operands: tree.Node) -> None:
    """Refuses `^` beside a bit operator."""
    for operand in operands:
        if operator in (*BIT_OPERATORS, "~") and _is_bare(operand, "^"):
            raise ambiguous_caret("beside a bit operator", operand.span)
    if operator == "^" and isinstance(last := operands[-1], tree.Unary) and last.operator == "~":
        raise ambiguous_caret("beside a bit operator", operands[0].span.to(last.span))


def check_comparison(operands: Sequence[tree.Node]) -> None:
    """Refuses `a < b & c < d`, which is `a < (b & c) < d`, also where one comparison has its brackets."""
    for place, operand in enumerate(operands):
        if not (isinstance(operand, tree.Binary) and _is_bare(operand, "&", "|")):
            continue
        first, last = (isinstance(end, tree.Comparison) for end in (_end(operand, "left"), _end(operand, "right")))
        if (not last and first) if place == 0 else (not first and last) or place < len(operands) - 1:
            symbol, word = operand.operator, "and" if operand.operator == "&" else "or"
            message = f"`{symbol}` binds more tightly than the comparisons around it"
            raise Problem(message, operand.span, f"write `a < b {word} c < d`, or `(a < b) {symbol} (c < d)`")


def _is_bare(node: tree.Node, *operators: str) -> bool:
    return isinstance(node, tree.Binary) and node.operator in operators and not node.is_bracketed


def _end(node: tree.Node, side: str) -> tree.Node:
    """The first or the last operand of a chain of `&` and `|`."""
    while _is_bare(node, "&", "|"):
        node = getattr(node, side)
    return node
