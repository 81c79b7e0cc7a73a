"""Lays the scratch arrays of a plan out in one workspace, which they share where their lifetimes allow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from ..graph.nodes import Buffer
from ..schedule.launches import Repeat, Step, buffers_of
from ..sizes.symbolic import greatest_unproved, nominal

SCRATCH_ALIGNMENT = 256


def lifetimes(steps: Sequence[Step], start: int = 0) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """The first and last step that uses each buffer. A `Repeat`'s states, and what outlives it, span all of it."""
    spans: dict[Buffer, tuple[int, int]] = {}
    users = Counter(buffer for step in steps for buffer in set(buffers_of(step)))
    for step in steps:
        inner, stop = lifetimes(step.steps, start) if isinstance(step, Repeat) else ({}, start + 1)
        for state in step.turns.states if isinstance(step, Repeat) and step.turns else ():
            inner.pop(state, None)
        for buffer in buffers_of(step):
            first, last = inner[buffer] if buffer in inner and users[buffer] == 1 else (start, stop - 1)
            spans[buffer] = spans.get(buffer, (first, last))[0], last
        start = stop
    return spans, start


def rotations_in(steps: Sequence[Step]) -> Iterator[tuple[Buffer, Buffer]]:
    for step in (step for step in steps if isinstance(step, Repeat)):
        yield from step.turns.rotation.items() if step.turns else ()
        yield from rotations_in(step.steps)


def join_swapped(spans: dict[Buffer, tuple[int, int]], steps: Sequence[Step]) -> None:
    """A buffer that is swapped may lie in the memory of any of its partners, so they all live equally long."""
    pairs = list(rotations_in(steps))
    while unequal := [(a, b) for a, b in pairs if spans[a] != spans[b]]:
        for a, b in unequal:
            spans[a] = spans[b] = min(spans[a][0], spans[b][0]), max(spans[a][1], spans[b][1])


def lay_out(spans: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Offsets in the workspace, which buffers share when they are never alive together; and its size.

    The nominal sizes decide which buffer lies above which. Each then starts where those below it end.
    """
    sizes = {buffer: -(-buffer.nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT for buffer in spans}

    def meet(one: Buffer, other: Buffer) -> bool:
        return spans[other][0] <= spans[one][1] and spans[one][0] <= spans[other][1]

    placed: list[tuple[int, int, Buffer]] = []
    for buffer in sorted(spans, key=lambda buffer: -nominal(buffer.nbytes)):
        offset, size = 0, nominal(sizes[buffer])
        for start, stop, other in sorted(placed, key=itemgetter(0)):
            if meet(buffer, other) and start < offset + size:
                offset = max(offset, stop)
        placed.append((offset, offset + size, buffer))
    offsets: dict[Buffer, int] = {}
    below: dict[Buffer, set[Buffer]] = {}  # all that end where it starts, or lower

    def top_of(buffers: Iterable[Buffer]) -> tuple[int, set[Buffer]]:
        """Where they all end, and what lies below that. Those that come first may cover the later ones."""
        ends, covered = [], set[Buffer]()
        for buffer in buffers:
            if buffer not in covered:
                ends.append(offsets[buffer] + sizes[buffer])
                covered |= {buffer, *below[buffer]}
        return greatest_unproved(0, *ends), covered

    for _, _, buffer in sorted(placed, key=itemgetter(0, 1)):
        offsets[buffer], below[buffer] = top_of(other for other in reversed(offsets) if meet(buffer, other))
    return offsets, top_of(reversed(offsets))[0]
