"""How a resident loop's frame is cut up among blocks and threads, and where its arrays then lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ...graph.nodes import Axis, Buffer
from ...schedule.schedule import ceil_div
from ...sizes.symbolic import nominal
from .body import width_of
from .usage import Array, Usage

MOST_REGISTERS = 64  # of one array, in each thread


class Cut(NamedTuple):
    """A block's share of one axis. On a CPU the threads are the lanes of a vector."""

    threads: int = 1
    each: int = 1  # points for each thread

    @property
    def span(self) -> int:
        return self.threads * self.each


class Layout:
    def __init__(self, cuts: Mapping[Axis, Cut], most_copies: int) -> None:
        """Neighbouring threads differ along the first axis. A thread unrolls the axes of which it has least."""
        self.cuts, self.threads = cuts, math.prod(cut.threads for cut in cuts.values())
        self.tiles = {axis: ceil_div(axis.extent, cut.span) for axis, cut in cuts.items() if cut.span < axis.extent}
        self.blocks = math.prod(self.tiles.values())
        self.threaded = [axis for axis, cut in cuts.items() if cut.threads > 1]
        self.rolled: set[Axis] = set()
        self.copies = 1
        for axis in sorted(cuts, key=lambda axis: cuts[axis].each):
            if self.copies * cuts[axis].each > most_copies:
                self.rolled.add(axis)
            else:
                self.copies *= cuts[axis].each

    def in_thread(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.cuts[axis].each for axis in axes)

    def in_block(self, axes: Iterable[Axis]) -> int:
        """The points of these axes that one block has. It has all of an axis that is not in the frame."""
        return math.prod(self.cuts[axis].span if axis in self.cuts else axis.extent for axis in axes)

    def share_of(self, array: Array) -> list[int]:
        """The shape of a block's share."""
        owners, shape = array.owners, array.buffer.shape
        return [self.cuts[owners[place]].span if place in owners else extent for place, extent in enumerate(shape)]

    def bytes_of(self, array: Array) -> int:
        return math.prod(self.share_of(array)) * width_of(array.buffer) * array.buffer.itemsize

    def is_private(self, array: Array) -> bool:
        """Whether only one thread of a block touches each element."""
        return not array.is_spread and all(
            array.is_owned_by(axis) or not (array.is_read or axis in array.crossed or is_outer(axis, array))
            for axis in self.threaded
        )

    def fits_registers(self, array: Array) -> bool:
        owners = array.owners.values()
        if not array.is_static or not self.rolled.isdisjoint([*owners, *array.crossed]):
            return False
        if any(axis in self.tiles or axis in self.threaded for axis in array.crossed):
            return False
        threads = math.prod(self.cuts[axis].threads for axis in owners)
        return self.bytes_of(array) <= MOST_REGISTERS * threads * array.buffer.itemsize

    def repeated_along(self, array: Array) -> list[Axis]:
        """The axes along which several blocks touch the same elements."""
        return [axis for axis in self.tiles if not array.is_owned_by(axis)]

    def describe(self) -> str:
        parts = [
            f"{axis.name} {' x '.join(str(count) for count in cut if count > 1)}"
            for axis, cut in self.cuts.items()
            if cut.span > 1
        ]
        return ", ".join(parts) or "one point"


def is_outer(axis: Axis, array: Array) -> bool:
    return any(axis in statement.axes for statement in array.writers)


class Place(Enum):
    REGISTERS = auto()
    SCRATCH = auto()  # a GPU's shared memory, or a CPU's stack
    WORKSPACE = auto()  # a part for each block
    ARRAY = auto()  # where it lies outside the loop
    COPIES = auto()  # one for each block that adds to the same elements, to be added up afterwards


class Places(NamedTuple):
    of: dict[Buffer, Place]
    scratch_bytes: int  # without the staged values
    workspace_bytes: int  # at the nominal sizes


def copied_along(array: Array, layout: Layout) -> list[Axis]:
    return [axis for axis in layout.repeated_along(array) if axis in array.written_along]


def places_for(usage: Usage, layout: Layout, room: int, has_atomics: bool) -> Places | None:
    """The smallest arrays get the `room` in scratch memory. None if blocks would share a state in memory."""
    places, scratch, workspace = {}, 0, 0
    sizes = {buffer: layout.bytes_of(array) for buffer, array in usage.arrays.items()}
    for buffer in sorted(sizes, key=lambda buffer: nominal(sizes[buffer])):
        array, is_live = usage.arrays[buffer], buffer in usage.live
        if buffer.shared:
            places[buffer] = Place.SCRATCH
        elif is_live and not array.is_read:
            copies = math.prod(layout.tiles[axis] for axis in copied_along(array, layout))
            is_copied = copies > 1 and not (has_atomics and array.is_scattered)
            places[buffer] = Place.COPIES if is_copied else Place.ARRAY
            workspace += nominal(is_copied * copies * buffer.nbytes)
        elif layout.fits_registers(array):
            places[buffer] = Place.REGISTERS
        elif scratch + sizes[buffer] <= room:
            places[buffer], scratch = Place.SCRATCH, scratch + sizes[buffer]
        elif not is_live:
            places[buffer], workspace = Place.WORKSPACE, workspace + nominal(layout.blocks * sizes[buffer])
        elif layout.repeated_along(array):
            return None
        else:
            places[buffer] = Place.ARRAY
    return Places(places, scratch, workspace)
