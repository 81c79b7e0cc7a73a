"""Tangents and cotangents, and the linear steps that carry them through an operation in either direction."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

from tkc.ir import build, nodes
from tkc.ir.nodes import Apply, Array, Const, Expr, Kernel, floats
from tkc.ir.types import Kind, Type


@dataclass(frozen=True)
class Derivative(Kernel):
    """A tangent or an adjoint, whose own derivatives are second derivatives."""

    gradients: tuple[Array, ...] = ()  # of an adjoint: one for each float argument of the original
    is_symmetric: bool = True  # of an adjoint: whether its gradients' own derivatives are sure to be
    transposed: frozenset[Array] = frozenset()  # of an adjoint: what its reverse sweep writes
    recording: tuple[nodes.Step, ...] = ()  # of an adjoint: the original's steps, whose loops now log what it needs


@dataclass(frozen=True)
class Objective(Kernel):
    """Its result is a scalar. Its adjoint takes no cotangent, and gives the gradients `by` some arguments only."""

    by: tuple[Array, ...] = ()


def is_differentiable(kernel: Kernel) -> bool:
    return bool(floats(kernel.arguments) and floats(kernel.results))


@dataclass(frozen=True)
class Linear:
    """A tangent or a cotangent.

    It is `tainted` once it may be a derivative that is not finite, or a zero that stands for no
    contribution. Every later product is then a `mulz`, in which an exact zero wins.
    """

    value: Expr
    tainted: bool = False

    def fitted(self, to: Type) -> Linear:
        """In the precision of `to`, and real if `to` is."""
        value = self.value if to.kind is Kind.COMPLEX else build.apply("real", self.value)
        return Linear(build.cast(value, to.with_kind(value.type.kind)), self.tainted)


def total(parts: Iterable[Linear]) -> Linear:
    return reduce(lambda a, b: Linear(_plus(a.value, b.value), a.tainted or b.tainted), parts)


def is_harmless(factor: Expr) -> bool:
    """Whether it is sure to be neither 0 nor infinite."""
    return isinstance(factor, Const) and factor.value != 0 and cmath.isfinite(factor.value)


@dataclass(frozen=True)
class Scale:
    """Times `factor`, which is `singular` unless it is merely the other operand of a product."""

    factor: Expr
    singular: bool = True

    def push(self, linear: Linear) -> Linear:
        factor = self.factor
        if is_harmless(factor) or not (self.singular or linear.tainted):
            return Linear(build.mul(linear.value, factor), linear.tainted)
        return Linear(build.apply("mulz", linear.value, factor), True)

    def pull(self, linear: Linear) -> Linear:
        return Scale(_conjugate(self.factor), self.singular).push(linear)


@dataclass(frozen=True)
class Gate:
    """Exactly 0 unless `condition` holds."""

    condition: Expr

    def push(self, linear: Linear) -> Linear:
        return Linear(build.select(self.condition, linear.value, 0), True)

    pull = push


@dataclass(frozen=True)
class Map:
    """A linear operation and its transpose."""

    forward: Callable[[Expr], Expr]
    transpose: Callable[[Expr], Expr]

    def push(self, linear: Linear) -> Linear:
        return Linear(self.forward(linear.value), linear.tainted)

    def pull(self, linear: Linear) -> Linear:
        return Linear(self.transpose(linear.value), linear.tainted)


Step = Scale | Gate | Map


def _conjugate(value: Expr) -> Expr:
    if isinstance(value, Const) and isinstance(value.value, complex):
        return Const(value.value.conjugate(), value.type)
    is_widened = isinstance(value, Apply) and value.op == "cast" and value.args[0].type.kind is not Kind.COMPLEX
    return value if is_widened else build.apply("conj", value)


def _plus(a: Expr, b: Expr) -> Expr:
    return build.sub(a, b.args[0]) if isinstance(b, Apply) and b.op == "neg" else build.add(a, b)
