"""Conversions to the narrow types. A value keeps the dtype in which it is computed, and takes the nearest that fits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ..graph.arithmetic import compute, convert
from ..graph.nodes import INT_HIGH, Node, new_node
from .values import Value


def rounded_to(half: str, value: Value) -> Value:
    return Value(convert(convert(value.re, half), value.re.dtype))


def saturated(node: Node, dtype: str) -> Node:
    """An int64 within the range of that dtype. A real is truncated, and NaN gives the lowest."""
    low, high = int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), INT_HIGH)
    if node.dtype != "int64":  # vectors and GPUs convert to 32 bits much faster
        node = convert(new_node("cast", (node,), "int32", None, (-(2**31), 2**31 - 1)), "int64")
    node = compute("max", node, low) if node.low < low else node
    return compute("min", node, high) if node.high > high else node


def saturating(dtype: str) -> Callable[[Value], Value]:
    return lambda value: Value(saturated(value.re, dtype))


f16, bf16 = partial(rounded_to, "float16"), partial(rounded_to, "bfloat16")
i8, u8, i16, i32 = map(saturating, ("int8", "uint8", "int16", "int32"))
