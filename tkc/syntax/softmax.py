"""Spells `softmax` with the reducers of the IR, once its one binder has given both of them their ranges.

softmax[j](s[j], v[j])          sum[j](exp(s[j] - z) * v[j]),  where z = logsumexp[k](s[k]), or 0 if that is -inf

A factor or a condition of the value that has no more indices than the score, as dropout's has, joins the weight. The
sum is then a product of two matrices.
"""

from __future__ import annotations

from collections.abc import Sequence

from tkc.ir import build, walk
from tkc.ir.nodes import Apply, Expr, Loop, Reduce, Select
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
    pairs = score.free.union(loop.index for loop in loops)
    while not value.free <= pairs:
        match value:
            case Apply(op="mul" | "div", args=(rest, factor)) if factor.free <= pairs:
                weight, value = build.apply(value.op, weight, factor), rest
            case Apply(op="mul", args=(factor, rest)) if factor.free <= pairs:
                weight, value = build.mul(weight, factor), rest
            case Select(condition=test, then=rest) if test.free <= pairs and build.is_const(value.otherwise, 0):
                condition, value = build.all_of([condition, test]), rest
            case _:
                break
    return build.reduce("sum", loops, build.mul(weight, value), condition)
