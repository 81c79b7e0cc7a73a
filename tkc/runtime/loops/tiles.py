"""The loop IR's instructions for tensor cores, and the layouts that they fix.

A GPU routine may have `shared_bytes` of tile memory. These instructions name a place in it by an int32 byte offset.

op (args; detail)
    tile_memory ()                              a pointer to its start, for plain loads and stores
    uniform (a)                                 `a`, which the whole warp shares; ptxas then knows that it does
    pack (low, high; dtype)                     two float32 rounded to halves, in one int32
    copy_async (place, pointer[, mask]; bytes)  starts a copy from global memory, or of zeros where the mask fails
    copy_commit ()                              makes one group of the thread's copies since the last
    copy_wait (; pending)                       waits for all but the thread's last `pending` groups
    mma (variable, left, right; Mma)            a warpgroup starts `variable (+)= left @ right`, on 64 rows
    mma_wait (variables; pending)               waits for all but the last `pending` products. Until it has named a
                                                variable, only a further `mma` may use it

A warpgroup is four warps, each with 16 rows. A thread holds the elements of an accumulator that `fragment_position`
lists. `left` is the place of a tile, or the packed pairs of an accumulator; `right` is the place of a tile.

A tile has lines, along which its elements are neighbours in global memory. It lies in panels of 64 elements of every
line. Within 128 bytes of a line, the 16-byte chunks are permuted by the line's low bits, against bank conflicts.
"""

from __future__ import annotations

from typing import NamedTuple

HALVES = ("float16", "bfloat16")
WARPGROUP = 128  # threads
WARPGROUP_ROWS = 64
WIDEST_MMA = 256  # columns of one instruction
MMA_DEPTH = 16  # terms of one instruction; the columns of a product are a multiple of it too
CHUNK = 8  # halves in one copy
PANEL = 64  # halves in a line of a panel
LINE_BYTES = 128
TILE_ALIGNMENT = 1024


class TileLayout(NamedTuple):
    lines: int
    transposed: bool  # each line holds one term of the sum, for all rows or columns; else it holds all the terms of one


class Mma(NamedTuple):
    dtype: str
    columns: int
    depth: int
    left: TileLayout | None  # None if it is in registers
    right: TileLayout
    accumulates: bool
    is_wgmma: bool  # else the warps use mma.sync, each for itself


def tile_bytes(lines: int, length: int) -> int:
    return -(-length // PANEL) * lines * LINE_BYTES


def fragment_position(element: int) -> tuple[int, int]:
    """The row and column of a thread's element, counted from its corner at (lane // 4, lane % 4 * 2)."""
    return element // 2 % 2 * 8, element // 4 * 8 + element % 2
