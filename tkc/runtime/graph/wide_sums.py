"""Sums with about twice the digits of their terms, for the chains that are too long and cannot be nested.

A single-precision sum is kept as one double. A double-precision one is kept as two: the plain sum, and the sum of
its rounding errors. So the first part is infinite or NaN just as a plain sum would be.
"""

from __future__ import annotations

import math

from .arithmetic import compute, convert
from .nodes import Node, absent, constant

# The terms that may be added one after another, in their own precision, within the promised accuracy.
LONGEST_PLAIN_SUM = {"float32": 128, "float64": 4096}

WideSum = tuple[Node, ...]


def is_too_long(terms: int, dtype: str) -> bool:
    return terms > LONGEST_PLAIN_SUM.get(dtype, math.inf)


def as_wide(value: Node, dtype: str) -> WideSum:
    """Turns a value into a term of a wide sum in `dtype`."""
    return (convert(value, "float64"),) if dtype == "float32" else (value, absent(dtype))


def wide_add(first: WideSum, second: WideSum) -> WideSum:
    if len(first) == 1:
        return (compute("add", *first, *second),)
    # Knuth's two-sum, which a product that is fused with the addition would upset.
    a, b = (compute("rounded", part) if part.op == "mul" else part for part in (first[0], second[0]))
    total = compute("add", a, b)
    share = compute("sub", total, a)
    error = compute("add", compute("sub", a, compute("sub", total, share)), compute("sub", b, share))
    return total, compute("add", compute("add", first[1], second[1]), error)


def wide_scaled(op: str, value: WideSum, factor: Node) -> WideSum:
    """Multiplies or divides a wide sum by a plain number. It keeps its digits if that is 0 or a power of two."""
    return tuple(compute(op, part, convert(factor, "float64")) for part in value)


def narrowed(value: WideSum) -> Node:
    if len(value) == 1:
        return convert(value[0], "float32")
    total, error = value
    is_finite = compute("lt", compute("abs", error), constant(math.inf, "float64"))
    return compute("add", total, compute("select", is_finite, error, constant(0, "float64")))
