"""Cotangents that are not arrays."""

from __future__ import annotations

import operator
from typing import Any

from ..interface import Shape
from .plain_arrays import require_plain


class OneHot:
    """A cotangent that is `value` at `index` (an integer, or a tuple with one for each axis) and 0 elsewhere."""

    __slots__ = ("index", "value")

    def __init__(self, index: int | tuple[int, ...], value: Any = 1.0) -> None:
        require_plain(index, "the index of a OneHot")
        try:
            self.index = tuple(map(operator.index, index if isinstance(index, tuple | list) else (index,)))
        except TypeError:
            raise TypeError(f"the index of a OneHot must be an integer or a tuple of them, but is {index!r}") from None
        if isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0:
            raise ValueError("the value of a OneHot must be a scalar, but has axes")
        self.value = value

    def __repr__(self) -> str:
        return f"OneHot({self.index}, value={self.value!r})"

    def check(self, what: str, shape: Shape) -> None:
        if len(self.index) != len(shape):
            raise ValueError(f"{what} is a OneHot at {self.index}, but the shape {shape} has rank {len(shape)}")
        if not all(0 <= position < extent for position, extent in zip(self.index, shape, strict=True)):
            raise IndexError(f"{what} is a OneHot at {self.index}, which is outside the shape {shape}")
