"""Lowers the splitting of single precision into three `bfloat16`, whose sum it is exactly.

    x * 2**16  ->  high + middle + low;    a * b  ->  the six products of pieces that matter, times 2**-32

The scale lets the pieces hold even a subnormal number. The products that are left out are below 2**-24 of the whole.
An infinity, or a value that the scale makes one, gives NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...loops.builder import Builder
from ...loops.instructions import Instruction
from .stage import SPLIT_PIECES

SCALE = 2.0**16
# The smallest first, since tensor cores truncate what they add to a larger sum.
PIECE_PAIRS = [(first, order - first) for order in reversed(range(SPLIT_PIECES)) for first in range(order + 1)]


def packed(build: Builder, values: Sequence[Instruction], dtype: str) -> list[Instruction]:
    return [build.pure("pack", "int32", 1, *values[k : k + 2], detail=dtype) for k in range(0, len(values), 2)]


def split(build: Builder, values: Sequence[Instruction]) -> list[list[Instruction]]:
    """The packed words of each piece. A piece rounds what those before it leave."""
    values = [build.apply("mul", value, SCALE) for value in values]
    pieces = [packed(build, values, "bfloat16")]
    while len(pieces) < SPLIT_PIECES:
        halves = [
            half for word in pieces[-1] for half in (build.apply("shl", word, 16), build.apply("and", word, -(2**16)))
        ]
        values = [
            build.apply("sub", x, build.pure("bits", "float32", 1, half))
            for x, half in zip(values, halves, strict=True)
        ]
        pieces.append(packed(build, values, "bfloat16"))
    return pieces
