"""Finds the expressions that are continuous at a root's pole, where only their slope is infinite.

A zero cancels that slope: `(a * b)' = a * b'` where `b` is 0, `b'` is finite and `a` is continuous. That is how a slope
from `deriv`, such as `1 + sqrt(s)`, gives the limit at `s = 0`. A value that is finite only since a zero has cancelled
an infinity, as `mulz(0, 1 / sqrt(s))` is, is not continuous.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tkc.gradient.poles import Poles
from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Expr, Read, Reduce, Scan, Select, Statement, Update


class _Facts(NamedTuple):
    has_root: bool
    may_be_infinite: bool
    is_continuous: Expr  # wherever it is finite


_SMOOTH, _UNKNOWN = _Facts(False, False, build.TRUE), _Facts(False, True, build.FALSE)


@dataclass
class Continuity:
    poles: Poles
    found: dict[Expr | Array, _Facts] = field(default_factory=dict)

    def learn(self, statement: Statement) -> None:
        """After `poles` has."""
        parts = [self._facts(statement.value)]
        parts += [self._of_array(statement.previous)] if isinstance(statement, Update) else []
        if not isinstance(statement, Scan):
            self.found[statement.array] = _static(_joined(parts))

    def at_a_root(self, node: Expr) -> Expr:
        """A condition under which it is continuous; false if it has no root's pole."""
        facts = self._facts(node)
        return facts.is_continuous if facts.has_root else build.FALSE

    def _of_array(self, array: Array) -> _Facts:
        return self.found.get(array, _UNKNOWN) if array in self.poles.arrays else _SMOOTH

    def _facts(self, node: Expr) -> _Facts:
        if isinstance(node, Read):
            return self._of_array(node.array)
        if not self.poles.within(node):
            return _SMOOTH
        if node not in self.found:
            self.found[node] = self._of_operation(node, [self._facts(child) for child in node.children])
        return self.found[node]

    def _of_operation(self, node: Expr, below: list[_Facts]) -> _Facts:
        facts = _joined(below)
        if isinstance(node, Reduce):
            return _static(facts)
        if isinstance(node, Select):
            return facts._replace(is_continuous=build.select(node.condition, *(one.is_continuous for one in below[1:])))
        assert isinstance(node, Apply)
        if self.poles.is_pole(node):
            if node.op == "sqrt":
                return facts._replace(has_root=True)
            if node.op == "mulz" or below[-1].has_root:  # it is infinite, or has no limit, at the very point
                return _UNKNOWN
            return facts._replace(may_be_infinite=True)
        factors = (arg for arg, one in zip(node.args, below, strict=True) if node.op == "mulz" and one.may_be_infinite)
        tests = [facts.is_continuous, *(build.apply("isfinite", factor) for factor in factors)]
        return facts._replace(is_continuous=_all(tests))


def _all(tests: list[Expr]) -> Expr:
    return build.FALSE if build.FALSE in tests else build.all_of(tests)


def _joined(parts: list[_Facts]) -> _Facts:
    roots, infinities, tests = zip(*parts, strict=True)
    return _Facts(any(roots), any(infinities), _all(list(tests)))


def _static(facts: _Facts) -> _Facts:
    """For a reader that cannot evaluate the condition."""
    return facts if facts.is_continuous is build.TRUE else _UNKNOWN
