"""Finds the transposed arguments that a CPU had better copy once than turn in each of several passes.

    f(x.T); g(x.T)  ->  c = a row-major copy of x.T; f(c); g(c)

Precondition: it is an input, which no nest writes. The copy holds the same values, so the rest is a matter of time.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.nodes import Axis, Buffer, Nest
from ...schedule.nest_stats import AccessStats
from ...schedule.target import Target
from ...trace.tracer import Tensor


def is_transposed(tensor: Tensor) -> bool:
    if not tensor.given or not tensor.buffer or tensor.batch_strides:
        return False
    strides = [abs(stride) for stride, extent in zip(tensor.strides, tensor.shape, strict=True) if extent > 1]
    return len(strides) > 1 and all(strides) and strides[-1] > min(strides)


def fastest_axis(access: AccessStats) -> Axis | None:
    return min(access.strides, key=lambda axis: abs(access.strides[axis] or 0) or access.footprint, default=None)


def often_read_transposed(tensors: Sequence[Tensor], nests: Sequence[Nest], target: Target) -> set[str]:
    """The slots of the tensors that several loops read beside an array of their size in another order."""
    slots = {t.buffer: t.slot for t in tensors if t.buffer and t.buffer.nbytes > target.tuning.least_transposed_bytes}
    passes: dict[Buffer, set[frozenset[Axis]]] = {buffer: set() for buffer in slots}
    for nest in nests if slots else ():
        accesses = [access for access in target.stats(nest).accesses if access.is_streamed]
        others = [access for access in accesses if access.node.buffer not in slots]
        for access in (access for access in accesses if access.node.buffer in slots):
            alike = (other for other in others if other.strides.keys() == access.strides.keys())
            if any(fastest_axis(other) is not fastest_axis(access) for other in alike):
                passes[access.node.buffer].add(frozenset(access.strides))
    return {slots[buffer] for buffer, loops in passes.items() if len(loops) > 1}
