"""A schedule as a value: how each axis is tiled, and what is packed, staged or cut into chunks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph.nodes import Axis, Node


class Tiling(NamedTuple):
    """An index becomes `((tile * unroll + u) * threads + thread) * width + w`."""

    unroll: int = 1
    threads: int = 1
    width: int = 1
    vector: bool = False  # `w` is a SIMD lane; otherwise it is unrolled too
    rolled: bool = False  # `u` is a loop, which is shorter in the last tile

    @property
    def span(self) -> int:
        return self.unroll * self.threads * self.width

    @property
    def copies(self) -> int:
        """How many copies the tile has of each instruction that depends on the index."""
        return (1 if self.rolled else self.unroll) * (1 if self.vector else self.width)


UNTILED = Tiling()


@dataclass
class Schedule:
    tilings: dict[Axis, Tiling] = field(default_factory=dict)
    order: Sequence[Axis] = ()  # of the outer axes, fastest last
    spacings: dict[Axis, int] = field(default_factory=dict)  # of each axis's threads
    threads: int = 1
    packed: Sequence[Node] = ()  # loads to read from a copy in tile order
    staged: Sequence[Node] = ()  # values that a GPU block computes together, into its shared memory
    resident: int = 0  # blocks that a multiprocessor must have registers for
    chunks: int = 1  # to cut the outermost reducers into
    cycles: float = 0.0
    reason: str = "not tuned"


def ceil_div(extent: int, span: int) -> int:
    return -(-extent // span)


Tilings = Mapping[Axis, Tiling]


def describe_tilings(tilings: Tilings) -> str:
    notes = [f"{axis.name} {' x '.join(parts)}" for axis, tiling in tilings.items() if (parts := parts_of(tiling))]
    return ", ".join(notes) or "plain loops"


def parts_of(tiling: Tiling) -> list[str]:
    parts = []
    if tiling.vector:
        parts.append(f"{tiling.width} lanes")
    if tiling.threads > 1:
        parts.append(f"{tiling.threads} threads")
    if tiling.copies > 1:
        parts.append(f"unrolled {tiling.copies}")
    if tiling.rolled:
        parts.append(f"{tiling.unroll} at a time")
    return parts
