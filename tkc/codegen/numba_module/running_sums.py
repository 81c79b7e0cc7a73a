"""Finds the running sum in a scan, so that its rounding error can be carried from step to step.

    h[t] = keep[t] * h[pad(t - 1)] + x[t]
    total = keep[t] * h[pad(t - 1)], error = keep[t] * h_error[pad(t - 1)], term = x[t]

Precondition: on every branch the value adds terms to one multiple of an earlier entry. The sum is only reordered.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Expr, Read, Scan, Select
from tkc.ir.walk import arrays_in


class RunningSum(NamedTuple):
    total: Expr
    error: Expr
    term: Expr


def running_sum(scan: Scan, errors: Array) -> RunningSum | None:
    """`errors` is the array that will hold the error of each entry."""
    zero = build.const(0, scan.array.type)

    def joined(parts: Iterable[Expr]) -> RunningSum:
        return RunningSum(*parts)

    def combined(op: str, a: Expr, b: Expr) -> Expr:
        if b is zero:
            return a
        if a is zero:
            return b if op == "add" else build.apply("neg", b)
        return build.apply(op, a, b)

    @cache
    def split(node: Expr) -> RunningSum | None:
        if scan.array not in arrays_in(node):
            return RunningSum(zero, zero, node)
        if isinstance(node, Read):
            return RunningSum(node, replace(node, array=errors), zero) if node.array == scan.array else None
        if isinstance(node, Select):
            a, b = split(node.then), split(node.otherwise)
            return a and b and joined(build.select(node.condition, *pair) for pair in zip(a, b, strict=True))
        if not isinstance(node, Apply) or node.op not in ("add", "sub", "mul", "mulz"):
            return None
        a, b = map(split, node.args)
        if not a or not b or (a.total is not zero and b.total is not zero):
            return None
        if node.op in ("add", "sub"):
            return joined(combined(node.op, *pair) for pair in zip(a, b, strict=True))
        carried, factor = (a, node.args[1]) if b.total is zero else (b, node.args[0])
        if not _is_zero(carried.term):
            return None
        return RunningSum(node, build.apply("mulz", carried.error, factor), zero)

    found = split(scan.value) if scan.array.type.is_float else None
    return found if found and found.total is not zero and not _is_zero(found.term) else None


def _is_zero(node: Expr) -> bool:
    return _is_zero(node.then) and _is_zero(node.otherwise) if isinstance(node, Select) else build.is_const(node, 0)
