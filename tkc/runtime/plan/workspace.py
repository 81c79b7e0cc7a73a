"""Lays the scratch arrays of a plan out in one workspace, which they share where their lifetimes allow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

from ..graph.nodes import Buffer
from ..schedule.launches import Repeat, Step, buffers_of

SCRATCH_ALIGNMENT = 256


def lifetimes(steps: Sequence[Step], start: int = 0) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """The first and last step that uses each buffer. What outlives a `Repeat` lives through all of it."""
    spans: dict[Buffer, tuple[int, int]] = {}
    users = Counter(buffer for step in steps for buffer in set(buffers_of(step)))
    for step in steps:
        inner, stop = lifetimes(step.steps, start) if isinstance(step, Repeat) else ({}, start + 1)
        for buffer in buffers_of(step):
            first, last = inner[buffer] if buffer in inner and users[buffer] == 1 else (start, stop - 1)
            spans[buffer] = spans.get(buffer, (first, last))[0], last
        start = stop
    return spans, start


def lay_out(spans: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Offsets in the workspace, which buffers share when they are never alive together; and its size."""
    placed: list[tuple[int, int, Buffer]] = []
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: -item[0].nbytes):
        offset, size = 0, -(-buffer.nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        for start, stop, other in sorted(placed, key=itemgetter(0)):
            if spans[other][0] <= last and first <= spans[other][1] and start < offset + size:
                offset = max(offset, stop)
        placed.append((offset, offset + size, buffer))
    return {buffer: start for start, _, buffer in placed}, max((stop for _, stop, _ in placed), default=0)
