"""Finds the transposed arguments that a CPU had better copy once than turn in each of several passes.

    f(x.T); g(x.T)  ->  c = a row-major copy of x.T; f(c); g(c)

Precondition: it is an input, which no nest writes. The copy holds the same values, so the rest is a matter of time.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.nodes import Axis, Buffer, Nest, buffer_of
from ...schedule.nest_stats import AccessStats
from ...schedule.target import Target
from ...trace.tracer import Tensor


def is_transposed(tensor: Tensor) -> bool:
    if not tensor.given or not tensor.buffer:
        return False
    steps = [abs(stride) for stride, extent in zip(tensor.strides, tensor.shape, strict=True) if extent > 1]
    return len(steps) > 1 and all(steps) and steps[-1] > min(steps)


def fastest_axis(use: AccessStats) -> Axis | None:
    return min(use.strides, key=lambda axis: abs(use.strides[axis] or 0) or use.footprint, default=None)


def often_turned(tensors: Sequence[Tensor], nests: Sequence[Nest], target: Target) -> set[str]:
    """The slots of those that several loops read beside an array of their size in another order."""
    slots = {t.buffer: t.slot for t in tensors if t.buffer and t.buffer.nbytes > target.tuning.least_transposed_bytes}
    passes: dict[Buffer, set[frozenset[Axis]]] = {buffer: set() for buffer in slots}
    for nest in nests if slots else ():
        uses = [use for use in target.stats(nest).uses if use.is_streamed]
        others = [use for use in uses if buffer_of(use.node) not in slots]
        for use in (use for use in uses if buffer_of(use.node) in slots):
            alike = (other for other in others if other.strides.keys() == use.strides.keys())
            if any(fastest_axis(other) is not fastest_axis(use) for other in alike):
                passes[buffer_of(use.node)].add(frozenset(use.strides))
    return {slots[buffer] for buffer, loops in passes.items() if len(loops) > 1}
