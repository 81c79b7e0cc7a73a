"""Spells `softmax` with the reducers of the IR, once its one binder has given both of them their ranges.

softmax[j](s[j], v[j])          sum[j](exp(s[j] - z) * v[j]),  where z = logsumexp[k](s[k]), or 0 if that is -inf
"""

from __future__ import annotations

from collections.abc import Sequence

from tkc.ir import build, walk
from tkc.ir.nodes import Apply, Expr, Loop, Reduce
from tkc.ir.types import Kind, promote
from tkc.prepare.logsumexp import finite_total


def draft_softmax(loops: Sequence[Loop], condition: Expr, score: Expr, value: Expr) -> Expr:
    common = promote(score.type, value.type, at_least=Kind.REAL)
    term = Apply("weighted", (build.cast(score, common.with_kind(Kind.REAL)), build.cast(value, common)), common)
    return Reduce("softmax", tuple(loops), term, condition)


def weighted_mean(around: Sequence[Loop], count: int, condition: Expr, score: Expr, value: Expr) -> Expr:
    """The last `count` of the loops `around` are its own."""
    loops, total = around[-count:], build.reduce("logsumexp", around[-count:], score, condition)
    total = walk.substitute(total, {}, frozenset(loop.index for loop in around))
    weight = build.apply("exp", build.sub(score, finite_total(total)))
    return build.reduce("sum", loops, build.mul(weight, value), condition)
