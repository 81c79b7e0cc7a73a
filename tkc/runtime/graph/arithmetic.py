"""Builds arithmetic nodes, and folds what is known.

    x * 1  ->  x      absent * x  ->  absent      i < N  ->  True, for i in 0:N

Precondition: a fold gives the value that the operation would, in its own dtype. Real constants are folded only with
each other, never regrouped. An integer whose range may wrap around has none, and what may raise an error is never
folded away. Only `absent`, which stands for no term at all, cancels an infinity.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..sizes.symbolic import greatest, least, nominal, widest_span
from .nodes import (
    COMPARE,
    FALSE,
    INT_HIGH,
    INT_LOW,
    TRUE,
    ZERO,
    Axis,
    Node,
    absent,
    constant,
    equals,
    integer,
    is_known,
    is_small,
    new_node,
    size_node,
)

INTEGER_FOLDS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("floordiv", "quotient"), lambda a, b: a // b if b else 0),
    **dict.fromkeys(("mod", "remainder"), lambda a, b: a % b if b else 0),
    "min": least,
    "max": greatest,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: constant(a << b).low if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 63),
}
BIT_OPERATIONS = ("bitand", "bitor", "xor", "shl", "shr")


class Span(NamedTuple):
    low: int
    high: int


def identity_of(op: str, dtype: str) -> Node:
    if op in ("sum", "prod"):
        return constant(op == "prod", dtype)
    if dtype.startswith("float"):
        return constant(math.inf if op.endswith("min") else -math.inf, dtype)
    return constant(INT_HIGH if op.endswith("min") else INT_LOW)


def convert(node: Node, dtype: str) -> Node:
    if node.dtype == dtype:
        return node
    if node.op == "absent" and dtype.startswith("float"):
        return absent(dtype)
    if node.op == "const" and dtype in ("float32", "float64", "int64") and (dtype != "int64" or node.low == node.high):
        return constant(node.literal, dtype)
    span = (0, 1) if node.dtype == "bool" else (node.low, node.high)
    return new_node("cast", (node,), dtype, None, span if dtype == "int64" else ())


def conditions_of(mask: Node) -> list[Node]:
    if mask.op == "and":
        return conditions_of(mask.left) + conditions_of(mask.right)
    return [] if mask is TRUE else [mask]


def conjoin(*masks: Node) -> Node:
    result = TRUE
    for condition in dict.fromkeys(part for mask in masks for part in conditions_of(mask)):
        if condition is FALSE:
            return FALSE
        result = condition if result is TRUE else new_node("and", (result, condition), "bool")
    return result


def compute(op: str, *operands: Node | int) -> Node:
    """An operation of the loop IR, an elementary function, or `mulz`, on operands of one dtype."""
    args = tuple(arg if isinstance(arg, Node) else integer(arg) for arg in operands)
    if op == "and":
        return conjoin(*args)
    dtype = "bool" if op in COMPARE else args[-1].dtype
    if op == "select":
        return select_node(*args)
    if args[-1].dtype == "bool":
        if op == "not" and args[0].op == "const":
            return constant(not args[0].detail, "bool")
        if op == "or" and (TRUE in args or FALSE in args):
            return TRUE if TRUE in args else next((arg for arg in args if arg is not FALSE), FALSE)
        return new_node(op, args, dtype)
    return integer_node(op, args) if args[-1].dtype == "int64" else float_node(op, args, dtype)


def select_node(condition: Node, then: Node, otherwise: Node) -> Node:
    if condition.op == "const":
        return then if condition.literal else otherwise
    if then is otherwise and not condition.risky:
        return then
    if then.op == "load" and equals(otherwise, 0) and then.mask is condition:
        return then
    span = (least(then.low, otherwise.low), greatest(then.high, otherwise.high))
    return new_node("select", (condition, then, otherwise), then.dtype, None, span)


def float_node(op: str, args: tuple[Node, ...], dtype: str) -> Node:
    first, last = args[0], args[-1]
    if first.op == "absent" or last.op == "absent":
        if op in ("mul", "mulz", "neg") or (op in ("div", "sin") and first.op == "absent"):
            return absent(dtype)
        if op in ("add", "sub"):
            return first if last.op == "absent" else last if op == "add" else compute("neg", last)
        if op in ("exp", "cos"):
            return constant(1, dtype)
    if op in ("add", "sub", "mul", "neg") and all(arg.op == "const" for arg in args):
        return constant(getattr(operator, op)(*(arg.literal for arg in args)), dtype)
    if op == "neg" and first.op == "neg":
        return first.operand
    if op in ("mul", "mulz"):
        for factor, other in (args, args[::-1]):
            if factor.op == "const" and abs(factor.literal) == 1:
                return other if factor.literal == 1 else compute("neg", other)
            if factor.op == "const" and 0 < abs(factor.literal) < math.inf:
                op = "mul"
    return new_node(op, args, dtype)


def separable_sum(first: Node, second: Node) -> Node:
    """An addition whose operands an enclosing sum may take as terms of its own, since their sizes bound its error."""
    total = compute("add", first, second)
    is_new = total.op == "add" and total.args == (first, second) and total.dtype != "int64"
    return new_node("add", total.args, total.dtype, "separable") if is_new else total


def is_separable(node: Node) -> bool:
    return node.op == "add" and node.detail == "separable"


def sure_outcome(op: str, low: int, high: int) -> bool | None:
    """Of comparing two integers whose difference lies within these bounds, if it is always the same."""

    def outcome(low: int, high: int) -> bool | None:
        outcomes = {COMPARE[op](low, 0), COMPARE[op](high, 0)}
        is_open = len(outcomes) > 1 or (op in ("eq", "ne") and low < 0 < high)
        return None if is_open else outcomes.pop()

    return None if outcome(nominal(low), nominal(high)) is None else outcome(low, high)


def integer_node(op: str, args: tuple[Node, ...]) -> Node:
    a, b = args[0], args[-1]
    op = "mul" if op == "mulz" else op
    if op in COMPARE:
        outcome = None if a.risky or b.risky else sure_outcome(op, a.low - b.high, a.high - b.low)
        return new_node(op, args, "bool") if outcome is None else constant(outcome, "bool")
    if op == "philox":
        return new_node(op, args, "int64", None, (0, 2**32 - 1))
    if op == "shr" and b.op == "const" and not a.risky and bits_span(op, a, b) == (0, 0):
        return ZERO
    if all(map(is_known, args)):
        value = INTEGER_FOLDS[op](*(arg.low for arg in args))
        if all(arg.op == "const" for arg in args) or (op == "mul" and ZERO in args):
            return constant(value)
        return size_node((op, args), value if INT_LOW <= value <= INT_HIGH else constant(value).low)
    if (op in ("add", "sub", "xor") and b is ZERO) or (op in ("mul", "floordiv", "quotient") and equals(b, 1)):
        return a
    if (op == "add" and a is ZERO) or (op == "mul" and equals(a, 1)):
        return b
    if op == "mul" and ZERO in args and not a.risky and not b.risky:
        return ZERO
    if op in ("floordiv", "mod") and a.low >= 0 and b.low > 0:
        op = "quotient" if op == "floordiv" else "remainder"
    return new_node(op, args, "int64", None, integer_span(op, a, b))


def integer_span(op: str, a: Node, b: Node) -> Sequence[int]:
    if op in ("mod", "remainder"):
        return (0, b.high - 1) if b.low > 0 else ()
    if op in BIT_OPERATIONS:
        return bits_span(op, a, b)
    if op in ("neg", "abs"):
        return (-a.high, -a.low) if op == "neg" else (0, greatest(-a.low, a.high))
    if op not in INTEGER_FOLDS or (op == "floordiv" and b.low <= 0):
        return ()
    corners = [INTEGER_FOLDS[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return least(*corners), greatest(*corners)


def bits_span(op: str, left: Node, right: Node) -> Sequence[int]:
    a, b = (Span(*widest_span(node.low, node.high)) for node in (left, right))
    if op in ("shl", "shr"):
        counts = [min(max(count, 0), 63) for count in (b.low, b.high)]
        ends = [x << count if op == "shl" else x >> count for x in (a.low, a.high) for count in counts]
        if b.low < 0 or b.high > 63:
            ends += [INTEGER_FOLDS[op](x, -1) for x in (a.low, a.high)]
        return min(ends), max(ends)
    if op == "bitand" and (masks := [one.high for one in (a, b) if one.low >= 0]):
        return 0, min(masks)
    top = 1 << max(a.high, b.high, ~a.low, ~b.low).bit_length()
    return 0 if min(a.low, b.low) >= 0 else -top, top - 1


def row_major(positions: Sequence[Node], axes: Sequence[Axis]) -> Node:
    offset, stride = ZERO, constant(1)
    for position, axis in zip(reversed(positions), reversed(axes), strict=True):
        offset = compute("add", compute("mul", position, stride), offset)
        stride = compute("mul", stride, axis.extent if is_small(axis.extent) else axis.count)
    return offset
