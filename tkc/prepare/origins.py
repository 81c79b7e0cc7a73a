"""Follows the last bits of sums through a kernel's statements: which values have them, and where they matter."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Const, Define, Expr, Index, Read, Reduce, Select, Statement, Update
from tkc.ir.scopes import is_rectangular
from tkc.ir.walk import all_expressions, nodes, reachable

# These have a pole, an infinite slope or a kink where a difference is 0, or a quotient 1.
_SINGULAR = {"sqrt", "rsqrt", "pow", "hypot", "atan2", "angle", "log", "log2", "log10", "log1p", "xlogy"}
_SINGULAR |= {"asin", "acos", "acosh", "atanh", "erfinv", "lgamma", "digamma", "abs", "relu", "min", "max", "clip"}
# These make nothing special of a 0, and `order_terms` sees to the scores of a softmax.
_SMOOTH = ("exp", "exp2", "logsumexp", "logaddexp", "softplus", "sigmoid", "subz")


class Formulas:
    """Numbers expressions alike if they differ only in subscripts and ranges. A read counts as its definition."""

    def __init__(self, statements: Sequence[Statement], by_name: bool = True) -> None:
        """Without `by_name`, all reads count alike."""
        self.by_name = by_name
        self.of: dict[Expr, int] = {}
        self.numbers: dict[Hashable, int] = {}
        self.definitions: dict[Array, int] = {}
        for statement in statements:
            for node in nodes(*all_expressions([statement])):
                self.of.setdefault(node, self._number(node))
            if isinstance(statement, Define) and by_name:
                self.definitions[statement.array] = self.of[statement.value]

    def _number(self, node: Expr) -> int:
        key: Hashable = node
        if isinstance(node, Read):
            if node.array in self.definitions:
                return self.definitions[node.array]
            key = node.array if self.by_name else Array
        elif isinstance(node, Reduce | Apply):
            operands = [self.of[one] for one in _operands(node)]
            key = node.op, *(sorted(operands) if node.op in ("add", "mul") else operands)
        elif isinstance(node, Select) and isinstance(node.otherwise, Read) and node.otherwise.checked:
            return self.of[node.then]  # as `inline_large` spells a subscript from data
        elif isinstance(node, Select | Index):
            key = type(node), *(self.of[child] for child in node.children)
        return self.numbers.setdefault(key, len(self.numbers))


class Origins(NamedTuple):
    """The formulas of the sums of which a value may be a function at one point, with no other point mixed in."""

    all: frozenset[int] = frozenset()
    direct: frozenset[int] = frozenset()  # not by way of a reducer or an update that happens to take one term

    def __or__(self, other: Origins) -> Origins:
        return Origins(self.all | other.all, self.direct | other.direct)


def origins_of(statements: Sequence[Statement], formulas: Mapping[Expr, int]) -> dict[Expr, Origins]:
    found: dict[Expr, Origins] = {}
    stored: dict[Array, Origins] = {}
    for statement in statements:
        for node in nodes(*all_expressions([statement])):
            origins = stored.get(node.array, Origins()) if isinstance(node, Read) else Origins()
            for operand in _operands(node) if _keeps_bits(node) else ():
                origins |= found[operand]
            if isinstance(node, Reduce):
                own = frozenset([formulas[node]] if _keeps_bits(node) and node.op not in ("min", "max") else [])
                origins = Origins(own | origins.all if _may_take_one_term(node, found) else own, own)
            found[node] = origins
        stored[statement.array] = found[statement.value]
        if isinstance(statement, Update):
            stored[statement.array] = Origins(found[statement.value].all) | stored.get(statement.previous, Origins())
    return found


def sensitive_nodes(statements: Sequence[Statement]) -> set[Expr]:
    """Those whose error a singular function may magnify."""
    writers = {statement.array: statement for statement in statements}

    def below(item: Expr | Array) -> Sequence[Expr | Array]:
        if isinstance(item, Array):
            writer = writers.get(item)
            return [writer.value, *([writer.previous] if isinstance(writer, Update) else [])] if writer else []
        return [item.array] if isinstance(item, Read) else _operands(item) if _keeps_bits(item) else []

    roots: list[Expr | Array] = [
        one for node in nodes(*all_expressions(statements)) for one in _singular_operands(node)
    ]
    return {item for item in reachable(roots, below) if isinstance(item, Expr)}


def _operands(node: Expr) -> Sequence[Expr]:
    return (node.body,) if isinstance(node, Reduce) else () if isinstance(node, Read) else node.children


def _keeps_bits(node: Expr) -> bool:
    return node.type.is_float and not (isinstance(node, Apply | Reduce) and node.op in _SMOOTH)


def _singular_operands(node: Expr) -> Sequence[Expr]:
    match node:
        case Apply(op="div"):
            return node.args[1:]
        case Apply(op="powi", args=(_, Const(value=exponent))) if exponent.real >= 0:
            return ()
        case Apply(op=op) if op in _SINGULAR or op == "powi":
            return node.args
    return ()


def _may_take_one_term(node: Reduce, origins: Mapping[Expr, Origins]) -> bool:
    """By its filter, its range or its weights. A plain mean mixes all, so no formula can rely on its last bits."""
    if node.op != "sum" or node.condition is not build.TRUE or not all(map(is_rectangular, node.loops)):
        return True
    own, body = {loop.index for loop in node.loops}, node.body
    if isinstance(body, Apply) and body.op in ("mul", "mulz", "div"):
        varying = [origins[arg].all for arg in body.args if arg.free & own]
        return len(varying) == 2 and varying[0].isdisjoint(varying[1])
    return isinstance(body, Select) and bool(own & body.condition.free)
