"""Warns of a term that `:=` or `+=` repeats, since they reduce the whole right side.

In `z[m] := w[m, n] * x[n] + b[m]`, `b[m]` is added once for each `n`. So it is in `(...) / 2`. Inside a function most
such terms are meant, as in `exp(a[i, j] - m[i])`, so there a term is suspect only beside a product that looks like
a contraction, as in `tanh(w[m, n] * x[n] + b[m])`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tkc.diagnostics import Problem, Report
from tkc.syntax import tree
from tkc.syntax.names import Scope
from tkc.syntax.operations import CONVERSIONS

_LINEAR_FUNCTIONS = {"real", "imag", "conj", "stop_gradient", *CONVERSIONS} - {"int"}
_ACTIVATIONS = ("relu", "sigmoid", "softplus", "tanh", "silu", "gelu")  # in which even a scalar is a bias


class _Term(NamedTuple):
    node: tree.Node
    is_inverted: bool  # subtracted, or a divisor


def warn_of_repeats(statement: tree.Assignment, op: str, reduced: Sequence[str], scope: Scope, report: Report) -> None:
    """`op` reduces the right side over the indices `reduced`."""
    if not reduced or op not in ("sum", "mean", "prod"):
        return
    search = _Search(statement.value, scope)
    if op == "prod":
        found = search.repeated_factors(reduced)
    else:  # a mean that is linear in a term counts it once
        found = (one for one in search.repeated_terms(statement.value, reduced, None) if op == "sum" or one.is_inside)
    for node, missing, is_inside in found:
        verb = {"sum": "sums", "mean": "averages", "prod": "multiplies"}[op]
        part, each = "factor" if op == "prod" else "term", " and ".join(f"`{name}`" for name in missing)
        message = f"`{statement.operator}` {verb} the whole right side, so this {part} is counted once for each {each}"
        reducer = f"`{op}[{', '.join(missing)}](...)`"
        advice = f"to count it once, put {reducer} around the other {part}s"
        advice += ", inside the function" if is_inside else ""
        advice += f"; if it is meant, put {reducer} around the whole right side"
        report.add(Problem(message, node.span, advice), "warning")


class _Repeat(NamedTuple):
    node: tree.Node
    missing: list[str]
    is_inside: bool  # of a function


class _Search:
    def __init__(self, root: tree.Node, scope: Scope) -> None:
        self.root, self.scope = root, scope
        self.names: dict[tree.Node, frozenset[str]] = {}
        for node in reversed(list(root.walk())):
            own = [node.text] if isinstance(node, tree.Name) else []
            self.names[node] = frozenset(own).union(*(self.names[child] for child in node.children()))

    def repeated_factors(self, reduced: Sequence[str]) -> Iterator[_Repeat]:
        for factor, _ in _factors(self.root):
            missing = [name for name in reduced if name in self.names[self.root] - self.names[factor]]
            if missing and _has_subscripts(factor):
                yield _Repeat(factor, missing, False)

    def repeated_terms(self, node: tree.Node, reduced: Sequence[str], function: str | None) -> Iterator[_Repeat]:
        """`function` is the nearest operation above `node` that is not linear."""
        reduced = [name for name in reduced if name in self.names[node]]
        if not reduced or isinstance(node, tree.Subscripted | tree.Reducer):
            return
        terms = _terms(node)
        if len(terms) > 1 or terms[0].node is not node:
            for term in terms:
                lacking = (name for name in reduced if name not in self.names[term.node])
                if missing := [name for name in lacking if self._is_suspect(term, terms, name, node, function)]:
                    yield _Repeat(term.node, missing, function is not None)
        operands = [term.node for term in terms] if terms[0].node is not node else node.children()
        # An index that another operand uses shows that the sum is meant to be outside.
        is_linear_sum = len(terms) > 1 and function is None
        own = [name for name in reduced if is_linear_sum or sum(name in self.names[one] for one in operands) == 1]
        for operand in operands:
            yield from self.repeated_terms(operand, own, _nonlinearity(node, operand) or function)

    def _is_suspect(
        self, term: _Term, terms: Sequence[_Term], index: str, whole: tree.Node, function: str | None
    ) -> bool:
        is_constant = self.scope.is_constant(term.node)
        if function is None and (whole is self.root or not is_constant):
            return True
        for other in terms:
            if not (reads := self._contracted_reads(other.node, index)):
                continue
            is_bias = term.is_inverted == other.is_inverted
            if function is None:
                return True
            if not _has_subscripts(term.node):
                return is_bias and not is_constant and function in _ACTIVATIONS
            # What is subtracted is a centre or a shift, except from a matrix product: that is a residual.
            return is_bias or (function != "exp" and len({self.names[read] - {read.name.text} for read in reads}) > 1)
        return False

    def _contracted_reads(self, term: tree.Node, index: str) -> list[tree.Subscripted]:
        """The factors that read arrays along `index`, if there are several such arrays."""
        factors = (factor for factor, is_divisor in _factors(term) if not is_divisor)
        reads = [one for one in factors if isinstance(one, tree.Subscripted) and index in self.names[one]]
        return reads if len({read.name.text for read in reads}) > 1 else []


def _operands(root: tree.Node, operator: str, inverse: str) -> list[_Term]:
    """Those of a chain of `operator` and its `inverse`, in order, without their signs."""
    found, pending = [], [_Term(root, False)]
    while pending:
        node, is_inverted = term = pending.pop()
        if isinstance(node, tree.Binary) and node.operator in (operator, inverse):
            pending += [_Term(node.right, is_inverted != (node.operator == inverse)), _Term(node.left, is_inverted)]
        elif isinstance(node, tree.Unary) and node.operator in ("+", "-"):
            pending.append(_Term(node.operand, is_inverted != (node.operator == inverse)))
        else:
            found.append(term)
    return found


def _terms(root: tree.Node) -> list[_Term]:
    return _operands(root, "+", "-")


def _factors(root: tree.Node) -> list[_Term]:
    return _operands(root, "*", "/")


def _has_subscripts(root: tree.Node) -> bool:
    return any(isinstance(node, tree.Subscripted) for node in root.walk())


def _nonlinearity(node: tree.Node, operand: tree.Node) -> str | None:
    """The name of the operation `node`, unless it is linear in `operand`."""
    match node:
        case tree.Call():
            return None if node.name.text in _LINEAR_FUNCTIONS else node.name.text
        case tree.Conditional():
            return "if" if operand is node.condition else None
        case tree.Binary(operator="/"):
            return "/" if operand is node.right else None
        case tree.Binary() | tree.Unary():
            return None if node.operator in ("+", "-", "*") else node.operator
    return "a comparison"
