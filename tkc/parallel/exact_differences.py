"""Spells differences so that a value minus itself is exactly 0.

    -m + x[i] * s           x[i] * s - m
    subz(x[i], m)           x[i] - m if x[i] != m else 0

The runtime fuses a product with an addition, and never with a subtraction. Fused, the first would give the product's
rounding error where `m` is that product, and its exponential could overflow.

Precondition: all derivatives have been taken, since the conditional has no slope where its sides are equal; and all
temporaries that will be inlined have been, since that brings products and additions together.
"""

from __future__ import annotations

from functools import partial

from tkc.ir import build
from tkc.ir.nodes import Apply, Expr
from tkc.ir.walk import map_expressions, rewrite
from tkc.parallel.program import Phases


def exact_differences(phases: Phases) -> Phases:
    return phases.map_statements(partial(map_expressions, change=partial(rewrite, rule=_exact)))


def _exact(node: Expr) -> Expr:
    match node:
        case Apply(op="subz", args=(a, b)):
            return build.select(build.apply("ne", a, b), build.sub(a, b), 0)
        case Apply(op="add", args=(a, Apply(op="neg", args=(b,))) | (Apply(op="neg", args=(b,)), a)):
            return build.sub(a, b) if node.type.is_float else node
    return node
