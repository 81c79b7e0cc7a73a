"""Gives a def's value the slopes that follow its `deriv`.

def f(a, b) = e deriv da, db            with_deriv(with_deriv(stop_gradient(e), a, da), b, db)
"""

from __future__ import annotations

from collections.abc import Sequence

from tkc.diagnostics import Problem, counted
from tkc.ir import build, walk
from tkc.ir.nodes import Expr
from tkc.ir.types import Kind, promote
from tkc.syntax import tree
from tkc.syntax.draft import Access


def with_slopes(function: tree.Function, args: Sequence[Expr], value: Expr, slopes: Sequence[Expr]) -> Expr:
    name = function.name.text
    if len(slopes) != len(args):
        message = f"`{name}` has {counted(len(args), 'parameter')}, but {counted(len(slopes), 'derivative')}"
        raise Problem(message, function.slopes[0].span, "write one for each, in order; that of an integer is 0")
    for node in walk.reachable([value, *slopes], lambda node: () if node in args else node.children):
        if isinstance(node, Access) and node not in args and _has_derivative(node):
            message = f"`{name}` has its own derivative, so it cannot read `{node.label}`, which would get none"
            raise Problem(message, node.span, "pass the entry as a parameter, and add its derivative after `deriv`")
    moving = [place for place, arg in enumerate(args) if _has_derivative(arg)]
    if not moving:
        return value
    weakest = promote(value.type, at_least=Kind.REAL)
    type_ = promote(weakest, *(args[place].type.with_kind(Kind.REAL) for place in moving if weakest.is_weak))
    result = build.apply("stop_gradient", build.cast(value, type_))
    for place in moving:
        if max(args[place].type.kind, slopes[place].type.kind) > type_.kind:
            advice = "pass the real and the imaginary part, with a real derivative for each"
            raise Problem(f"`{name}` is real, so it has no complex derivative", function.slopes[place].span, advice)
        if not build.is_const(slopes[place], 0):
            result = build.apply("with_deriv", result, build.cast(args[place], type_), build.cast(slopes[place], type_))
    return result


def _has_derivative(value: Expr) -> bool:
    return value.type.is_float and not value.type.is_weak and walk.reads_data(value)
