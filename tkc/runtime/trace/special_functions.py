"""Functions that are built from the elementary ones while a nest is traced, and so serve every device.

A function and its derivative have their costly parts in common. Where a small exponential meets a large factor, it is
applied as two roots, since it may underflow where the product does not.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..graph.arithmetic import compute
from ..graph.nodes import constant, new_node
from ..interface import PHILOX_SCALES
from ..llvm.coefficients import MINIMAX
from .values import Value, as_value, copysign, exp, exp2, inf, log, minimum, relu, rsqrt, shr, sqrt, where, xor

LOG2_E = math.log2(math.e)
BESSEL_SPLIT = 8  # where the polynomials in x**2 give way to those in 1 / x


def minimax(name: str, x: Value) -> Value:
    *rest, last = MINIMAX[name, x.re.dtype]
    total = as_value(last, x.re.dtype)
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


def logistic_tail(x: Value) -> tuple[Value, Value, Value]:
    """|x|, the root of exp(-|x|), and sigmoid(|x|). Beyond the limit on |x| that root is 0."""
    size = minimum(abs(x), 2048)
    root = exp2(size * (-0.5 * LOG2_E))
    return size, root, 1 / (root * root + 1)


def silu(x: Value) -> Value:
    size, root, share = logistic_tail(x)
    return relu(x) - (size * root) * (root * share)


def dsilu(x: Value) -> Value:
    size, root, share = logistic_tail(x)
    left = ((1 - size * share) * root) * (root * share)
    return where(x < 0, left, 1 - left)


def normal_tail(x: Value) -> tuple[Value, Value, Value]:
    """|x|, the root of exp(-x**2 / 2), and the chance of exceeding |x| over that exponential."""
    size = minimum(abs(x), 64)
    t = 1 / (size * (1 / math.sqrt(18)) + 1)
    return size, exp2(size * size * (-0.25 * LOG2_E)), t * 0.5 * minimax("erfc", t - 0.5)


def gelu(x: Value) -> Value:
    size, root, scaled = normal_tail(x)
    return relu(x) - (size * scaled * root) * root


def dgelu(x: Value) -> Value:
    size, root, scaled = normal_tail(x)
    left = ((size * (-1 / math.sqrt(math.tau)) + scaled) * root) * root
    return where(x < 0, left, 1 - left)


def erfinv(x: Value) -> Value:
    w = -log((1 - x) * (1 + x))
    ratio = minimax("erfinv", w - 8 if x.re.dtype == "float32" else sqrt(w + 9) - 4.86)
    return x * where(w == inf, inf, ratio)


def i0e(x: Value) -> Value:
    size = abs(x)
    return where(size < BESSEL_SPLIT, exp(-size) * minimax("i0", x * x), rsqrt(size) * minimax("i0e", 1 / size))


def i1e(x: Value) -> Value:
    size = abs(x)
    far = copysign(rsqrt(size) * minimax("i1e", 1 / size), x)
    return where(size < BESSEL_SPLIT, exp(-size) * minimax("i1", x * x) * x, far)


def di0e(x: Value) -> Value:
    size = abs(x)
    near = exp(-size) * (minimax("i0", x * x) - size * minimax("i1", x * x))
    far = rsqrt(size) * minimax("i0e_less_i1e", 1 / size) * (1 / size)
    return where(x == 0, 0, -copysign(where(size < BESSEL_SPLIT, near, far), x))


def choose(position: Any, first: Value, *others: float) -> Value:
    """One of some numbers, of which the first has their dtype."""
    dtype, inside = first.re.dtype, minimum(relu(as_value(position, "int64")), len(others))
    entries = [first.re.literal, *(constant(one, dtype).literal for one in others)]
    span = (min(entries), max(entries)) if dtype == "int64" else ()
    return Value(new_node("lookup", (inside.re,), dtype, np.array(entries, dtype).tobytes(), span))


def philox(seed: Any, *counters: Any) -> Value:
    """What does not fit in the generator's words changes its key. That is mostly known to be nothing."""
    key, *words = (as_value(one, "int64") for one in (seed, *counters))
    for word, bits, scale in zip(words, (32, 32, 32, 34), PHILOX_SCALES, strict=True):
        key = xor(key, shr(word, bits) * scale)
    return Value(compute("philox", key.re, *(word.re for word in words)))
