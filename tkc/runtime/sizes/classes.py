"""Sorts sizes into classes, by their magnitude and their alignment.

33 to 63, 65 to 127, ...        one class for each octave, and two above 256
16, 96, 768, 1024, 1280         small and round sizes are classes of their own, and stay plain integers
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import count
from typing import NamedTuple

LARGEST_EXACT = 16  # which becomes a constant of the code
LONGEST_EXACT_ROW = 128  # whose best tile depends on its very length
FINER_FROM = 256
LARGEST_CLASSED = 2**40
UPPER_HALF = 1.6  # of an octave, from which `Axis.nominal` rounds up


class SizeClass(NamedTuple):
    unit: int  # that divides every member
    nominal: int  # for which the plan makes its choices
    low: int
    high: int

    @property
    def is_ragged(self) -> bool:
        return self.unit < 8


FEW_PROBLEMS = (SizeClass(1, 5, 2, 8), SizeClass(1, 13, 9, LARGEST_EXACT))


def class_of(size: int, is_row: bool) -> SizeClass | None:
    """None for a class of its own. Along a row, the elements of an argument lie side by side."""
    if not (LONGEST_EXACT_ROW if is_row else LARGEST_EXACT) < size < LARGEST_CLASSED:
        return None
    alignment, octave = size & -size, 1 << size.bit_length() - 1
    if size // alignment <= (7 if size > FINER_FROM else 3):
        return None
    if not is_row and size < FINER_FROM:
        return class_within(1, octave + 1, 2 * octave - 1)
    unit = next(unit for unit in ((128, 8, 4, 2, 1) if is_row else (128, 8, 1)) if unit <= alignment)
    middle = math.ceil(UPPER_HALF * octave)
    return class_within(unit, octave + 1, middle - 1) if size < middle else class_within(unit, middle, 2 * octave - 1)


@lru_cache(256)
def class_within(unit: int, low: int, high: int) -> SizeClass:
    """No tile divides a ragged nominal size. Most divide an aligned one, so a plan asks if they divide the call's."""
    centre = math.isqrt(low * high)
    if unit < 8:
        return SizeClass(unit, unit * next(n for n in count(centre // unit) if math.gcd(n, 210) == 1), low, high)
    rounded = (round(centre / step) * step for step in (24 * unit, 6 * unit, 2 * unit, unit))
    return SizeClass(unit, next(size for size in rounded if low <= size <= high), low, high)
