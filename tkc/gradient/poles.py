"""Finds the expressions whose value or slope may be infinite at a finite point."""

from __future__ import annotations

import cmath
from dataclasses import dataclass, field
from enum import IntEnum

from tkc.ir.affine import is_nonnegative
from tkc.ir.nodes import (
    Apply,
    Array,
    Const,
    Define,
    Expr,
    For,
    Read,
    Reduce,
    Scan,
    Select,
    Statement,
    Update,
    arrays_of,
    leaves,
)
from tkc.ir.types import INT, Kind
from tkc.ir.walk import inputs_of, reads_data

# The operations with a pole, and which operand must be positive to keep clear of it.
_AT_ZERO = dict.fromkeys(("sqrt", "rsqrt", "pow", "log", "log2", "log10", "log1p", "lgamma", "digamma"), 0)
_AT_ZERO |= dict.fromkeys(("div", "xlogy", "polygamma"), 1)
_AT_ONE = ("asin", "acos", "acosh", "atanh", "erfinv")
_IN_THE_PLANE = ("abs", "sign", "angle", "asinh", "atan")


class _Sign(IntEnum):
    ANY, UNSIGNED, POSITIVE = range(3)


@dataclass
class Poles:
    """The poles of a kernel whose statements are given to `learn` in order. In doubt, an expression has one."""

    arrays: set[Array] = field(default_factory=set)
    definitions: dict[Array, _Sign] = field(default_factory=dict)
    extents: dict[Expr, None] = field(default_factory=dict)  # in order
    found: dict[Expr, bool] = field(default_factory=dict)
    signs: dict[Expr, _Sign] = field(default_factory=dict)

    def learn(self, statement: Statement) -> None:
        self.extents |= dict.fromkeys(extent for array in inputs_of(statement) for extent in array.shape)
        if self.within(statement.value) or (isinstance(statement, Update) and statement.previous in self.arrays):
            self.arrays.add(statement.array)
            if isinstance(statement, Scan):  # its reads of itself were taken for harmless
                self.found.clear()
        if isinstance(statement, Define):
            self.definitions[statement.array] = self._sign(statement.value)

    def enter(self, loop: For) -> None:
        """A pole anywhere in a loop may reach all that it writes, through a later step."""
        if any(array in self.arrays for array in inputs_of(loop)) or any(
            self.within(one.value) for one in leaves(loop.body)
        ):
            self.arrays.update(arrays_of([loop]))
            self.found.clear()

    def within(self, node: Expr) -> bool:
        """Whether there is a pole at `node`, or in what it is computed from."""
        if isinstance(node, Read):
            return node.array in self.arrays
        if node not in self.found:
            self.found[node] = node.type.is_float and (self.is_pole(node) or any(map(self.within, node.children)))
        return self.found[node]

    def is_pole(self, node: Expr) -> bool:
        if not isinstance(node, Apply) or not reads_data(node):
            return False
        first, last = node.args[0], node.args[-1]
        match node.op:
            case "mulz":
                return isinstance(last, Const) and not cmath.isfinite(last.value)
            case "powi":
                return isinstance(last, Const) and last.value.real < 0 and self._may_vanish(first)
            case "hypot" | "atan2":
                return _Sign.POSITIVE not in map(self._sign, node.args)
            case op if op in _AT_ZERO:
                return self._may_vanish(node.args[_AT_ZERO[op]])
        return node.op in _AT_ONE or (node.op in _IN_THE_PLANE and first.type.kind is Kind.COMPLEX)

    def _may_vanish(self, node: Expr) -> bool:
        return reads_data(node) and self._sign(node) is not _Sign.POSITIVE

    def _sign(self, node: Expr) -> _Sign:
        if node not in self.signs:
            self.signs[node] = _Sign.ANY if node.type.kind is Kind.COMPLEX else self._real_sign(node)
        return self.signs[node]

    def _real_sign(self, node: Expr) -> _Sign:
        """Ignores underflow, since that is no pole."""
        match node:
            case Const():
                return _Sign.POSITIVE if node.value.real > 0 else _Sign.UNSIGNED if node.value == 0 else _Sign.ANY
            case _ if node.type == INT:
                return (
                    _Sign.UNSIGNED if not reads_data(node) and is_nonnegative(node, extents=self.extents) else _Sign.ANY
                )
            case Read():
                return self.definitions.get(node.array, _Sign.ANY)
            case Select():
                return min(self._sign(node.then), self._sign(node.otherwise))
            case Reduce():  # an empty one is constant
                return self._sign(node.body)
            case Apply(op="exp" | "exp2" | "cosh" | "sigmoid" | "softplus" | "i0e"):
                return _Sign.POSITIVE
            case Apply(op="abs" | "abs2" | "relu"):
                return _Sign.UNSIGNED
            case Apply(op="powi", args=(base, Const(value=int(exponent)))) if exponent % 2 == 0:
                return max(self._sign(base), _Sign.UNSIGNED)
            case Apply(op="mul", args=(a, b)) if a is b:
                return max(self._sign(a), _Sign.UNSIGNED)
            case Apply(op="cast" | "sqrt" | "rsqrt" | "pow" | "powi"):
                return self._sign(node.args[0])
            case Apply(op="mul" | "div" | "min"):
                return min(map(self._sign, node.args))
            case Apply(op="max" | "hypot"):
                return max(map(self._sign, node.args))
            case Apply(op="add") if _Sign.ANY not in map(self._sign, node.args):
                return max(map(self._sign, node.args))
        return _Sign.ANY
