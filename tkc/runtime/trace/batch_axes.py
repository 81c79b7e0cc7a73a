"""A program sees `...` as one axis. Where the call's arrays cannot be read so, its loops are split into several.

    for b in 0:6: y[b] = x[b]       ->  for b0 in 0:2, b1 in 0:3: y[b0 * 3 + b1] = x[b1]      if `x` lacks the first

The gradient of an argument that was broadcast is summed as it is stored, in a nest of its own.

    for b0, b1: dx[b0, b1] = f(b0, b1)      ->  for b1: dx[b1] = sum over b0: f(b0, b1)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..graph.arithmetic import compute, row_major
from ..graph.build import rebind, reducer
from ..graph.nodes import ZERO, Axis, Node, size_node
from ..interface import Shape
from ..sizes.symbolic import Size, is_symbolic


class BatchSize(int):
    """The size `...`, by whose type a nest knows the loops over it."""


def as_batch_size(size: Any) -> Any:
    return Size(size.formula, is_batch=True) if is_symbolic(size) else BatchSize(size)


def is_batch_size(size: Any) -> bool:
    return size.is_batch if is_symbolic(size) else isinstance(size, BatchSize)  # type: ignore[no-any-return]


class BatchAxes:
    """The batch axes of one nest."""

    def __init__(self, extents: Shape) -> None:
        self.size = size_node("...", math.prod(extents))
        self.extents = [size_node(("...", axis), extent) for axis, extent in enumerate(extents)]
        self.axes_of: dict[Node, Sequence[Axis]] = {}

    def position(self, axes: Sequence[Axis]) -> Node:
        self.axes_of[position := row_major(axes, axes)] = axes
        return position

    def parts(self, position: Node) -> Sequence[Node]:
        """The subscripts of the example at that row-major position."""
        if position in self.axes_of:
            return self.axes_of[position]
        parts = []
        for extent in self.extents[:0:-1]:
            parts.append(compute("mod", position, extent))
            position = compute("floordiv", position, extent)
        return [position, *parts[::-1]]


def summed_over(axes: Sequence[Axis], value: Node) -> Node:
    """A sum of sums becomes one, so that a product's gradient is one product."""
    if value.op == "sum" and not value.detail.ordered and value.attachment is ZERO:
        return rebind(value, [*axes, *value.axes], [*(axis.count for axis in axes), *value.counts])
    return reducer("sum", axes, value)
