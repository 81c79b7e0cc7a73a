"""Affine forms of integer expressions, with their normal form and the prover of their signs."""

from __future__ import annotations

from dataclasses import dataclass

from tkc.ir.nodes import Expr, Index
from tkc.ir.polynomials import (
    Polynomial,
    as_expression,
    as_polynomial,
    simplify_int,
    split,
)
from tkc.ir.prover import is_nonnegative
from tkc.ir.types import INT
from tkc.ir.walk import is_static

__all__ = ["Affine", "as_affine", "exact_quotient", "is_nonnegative", "is_static", "simplify_int"]


@dataclass(frozen=True)
class Affine:
    """`sum(coefficient * index) + constant`, where the coefficients and the constant are free of indices and data."""

    terms: dict[Index, Expr]
    constant: Expr


def as_affine(expr: Expr) -> Affine | None:
    """The canonical form, with the indices in order of name and no zero coefficient, if `expr` has one."""
    if expr.type != INT or not is_static(expr):
        return None
    parts: dict[Index | None, Polynomial] = {}
    for monomial, factor in as_polynomial(expr).items():
        varying = [atom for atom in monomial if atom.free]
        index = varying[0] if varying else None
        if len(varying) > 1 or not (index is None or isinstance(index, Index)):
            return None
        parts.setdefault(index, {})[tuple(atom for atom in monomial if atom is not index)] = factor
    indices = sorted((index for index in parts if index), key=lambda index: index.name)
    return Affine({index: as_expression(parts[index]) for index in indices}, as_expression(parts.get(None, {})))


def exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """`q` with `dividend == q * divisor`, if the divisor is one product that divides every term."""
    if len(terms := as_polynomial(divisor)) != 1:
        return None
    [(atoms, factor)], quotient = terms.items(), as_polynomial(dividend)
    for atom in atoms:
        quotient, rest = split(quotient, atom)
        if rest:
            return None
    if any(coefficient % factor for coefficient in quotient.values()):
        return None
    return as_expression({monomial: coefficient // factor for monomial, coefficient in quotient.items()})
