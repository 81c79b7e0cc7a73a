"""`philox`, `uniform` and `normal`, in terms of the one primitive, which takes a seed and four counters."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkc.diagnostics import Problem, Span
from tkc.ir import build
from tkc.ir.build import add, apply, mul
from tkc.ir.nodes import Expr
from tkc.ir.types import INT

RANDOM_FUNCTIONS = ("philox", "uniform", "normal")
_COUNTERS = 4
_STEPS = 2**24  # of `uniform`, all of which single precision holds
_NORMAL_STREAM = 0x5BE0CD19137E2179  # changes the seed, so that `normal` is independent of `uniform`


def random_number(name: str, args: Sequence[Expr], span: Span) -> Expr:
    if not args or any(arg.type.is_float for arg in args):
        advice = f"write `{name}(seed, i, j)`, with `seed: int` and the indices of the entry; then scale the result"
        raise Problem(f"`{name}` takes a seed and any number of integers", span, advice)
    seed, *counters = (build.cast(arg, INT) for arg in args)
    if name == "philox":
        return _bits(seed, counters)
    if name == "uniform":
        return mul(_step(seed, counters), 1 / _STEPS)
    middle = add(mul(2, _step(apply("xor", seed, _NORMAL_STREAM), counters)), 1 - _STEPS)
    return mul(apply("erfinv", mul(middle, 1 / _STEPS)), math.sqrt(2))


def _step(seed: Expr, counters: Sequence[Expr]) -> Expr:
    return apply("floordiv", _bits(seed, counters), 2**32 // _STEPS)


def _bits(seed: Expr, counters: Sequence[Expr]) -> Expr:
    """Missing counters are -1, and come first. Where there are too many, the first ones draw a new seed."""
    while len(counters) > _COUNTERS:
        spare = min(len(counters) - _COUNTERS, _COUNTERS - 1)
        low, high = (_bits(seed, [*counters[:spare], word]) for word in (build.ZERO, build.ONE))
        seed, counters = add(low, mul(high, 2**32)), counters[spare:]
    return apply("philox", seed, *[-1] * (_COUNTERS - len(counters)), *counters)
