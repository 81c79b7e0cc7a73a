"""The nests that only fill or copy a whole array, of any rank. Loops need many, so no module spells them out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .tracer import Elements, Tracer
from .values import Value


def positions(nest: Tracer, extents: Sequence[Value]) -> Iterable[Any]:
    return nest.parallel(**{f"k{axis}": extent for axis, extent in enumerate(extents)}) if extents else [()]


def fill_zeros(nest: Tracer, target: Elements, *extents: Value) -> None:
    for position in positions(nest, extents):
        target[position] = 0j if target.tensor.is_complex else 0.0


def copy_array(nest: Tracer, target: Elements, source: Elements, *extents: Value) -> None:
    for position in positions(nest, extents):
        target[position] = source[position]
