"""Chooses the tile of a launch on tensor cores, and into how many pieces its sums are cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...loops.tiles import PANEL, TILE_ALIGNMENT, WARPGROUP, WARPGROUP_ROWS, WIDEST_MMA, tile_bytes
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from ...sizes.symbolic import greatest, magnitude_of, nominal, nominal_extent
from ...tuning import Tile
from .stage import SPLIT_PIECES, result_pitch

REGISTERS = 2**16  # of a multiprocessor
MOST_REGISTERS = 255  # of a thread
SPARE_REGISTERS = 26  # for addresses and the rest
# Terms in one accumulator. Tensor cores truncate as they add, which by then costs half a place of a float16. A split
# product adds each 64 terms in single precision.
LONGEST_HALF_SUM, LONGEST_SPLIT_SUM = 2**16, 2**14
FEW_PIECES = 4
FIXED_STEPS = 5  # that take as long as a block's start and its epilogue
BALANCED_SIDE = 176  # of a square tile of halves whose copies take as long as its products


class TileShape(NamedTuple):
    rows: int
    columns: int
    slots: int
    resident: int  # blocks on a multiprocessor

    @property
    def threads(self) -> int:
        return self.rows // WARPGROUP_ROWS * WARPGROUP

    @property
    def label(self) -> str:
        return f"{self.rows} x {self.columns}, {self.slots} slots, {self.resident} resident"


class TileUse(NamedTuple):
    """The tile of an operand, whose other side is the rows or the columns."""

    length: int
    is_across_side: bool = False  # it is contiguous along that other side

    def size(self, side: int) -> int:
        return tile_bytes(self.length, side) if self.is_across_side else tile_bytes(side, self.length)


class Demand(NamedTuple):
    """What a stage keeps on the chip."""

    depths: Sequence[int]  # of each product; a panel if it goes chunk by chunk
    row_tiles: Sequence[TileUse]
    column_tiles: Sequence[TileUse]
    outputs: Sequence[int] = ()  # their widths
    folds: int = 0  # 0 where the products themselves are the results
    vectors: int = 0
    is_resident: bool = False  # the operands with the rows are copied once

    def registers(self, shape: TileShape, is_split: bool) -> int:
        held = (len(self.depths) * shape.columns + sum(self.outputs)) // 2
        if not is_split:  # the first left factor in registers takes the place of its score
            return held + max(len(self.outputs) - 1, 0) * shape.columns // 3
        fetched = sum(shape.columns * tile.length for tile in self.column_tiles) // shape.threads
        if self.is_resident:  # the next tiles have left the registers by the time that an output needs them
            return held + max([fetched, *(width // 2 + SPLIT_PIECES * shape.columns // 4 for width in self.outputs)])
        return 2 * held + fetched + sum(shape.rows * tile.length for tile in self.row_tiles) // shape.threads


def fitting_shapes(steps: StepList, demand: Demand, tiles: Sequence[Tile]) -> Iterator[TileShape]:
    """Each with as many slots as there is room for, up to its own number."""
    is_split = not steps.half_dtype
    if any(width > WIDEST_MMA for width in demand.outputs):
        return
    for shape in map(TileShape._make, tiles):
        registers = min(REGISTERS // (shape.threads * shape.resident), MOST_REGISTERS) - SPARE_REGISTERS
        room = steps.target.shared_bytes // shape.resident - TILE_ALIGNMENT * (shape.resident > 1)
        pieces = SPLIT_PIECES if is_split else 1
        rows = pieces * sum(tile.size(shape.rows) for tile in demand.row_tiles)
        columns = pieces * sum(tile.size(shape.columns) for tile in demand.column_tiles)
        columns += TILE_ALIGNMENT * ceil_div(8 * demand.vectors * shape.columns, TILE_ALIGNMENT)
        slots = (room - rows) // columns if demand.is_resident else room // (rows + columns)
        widths = demand.outputs if demand.folds else [shape.columns] * len(demand.depths)
        results = 4 * shape.rows * (sum(map(result_pitch, widths)) + demand.folds) + TILE_ALIGNMENT
        fewest_slots = 2 if demand.is_resident or is_split else 3
        if demand.registers(shape, is_split) <= registers and results <= room and slots >= fewest_slots:
            yield shape._replace(slots=2 if is_split else int(min(slots, shape.slots)))


def piece_count(steps: StepList, shape: TileShape, blocks: int, terms: int, step_terms: int) -> int:
    """Enough to fill the device with pieces that are not too short, and to keep the promised accuracy."""
    needed = ceil_div(
        magnitude_of(terms), LONGEST_HALF_SUM if steps.half_dtype else LONGEST_SPLIT_SUM * step_terms // PANEL
    )
    most = nominal(terms) // step_terms // steps.tuning.shortest_piece if steps.allows("split_reducers") else 1
    room = steps.target.processors * shape.resident
    filling = room // nominal_extent(blocks)
    if filling < FEW_PIECES and most > 1:  # one more or less matters here, so the class is divided by that number
        filling = int(room // greatest(blocks, 1))
    if 1 < filling < needed:  # a last turn takes as long however few its blocks are
        filling = ceil_div(needed * nominal_extent(blocks), room) * room // nominal_extent(blocks)
    return max(min(filling, most), needed, 1)


def product_shapes(
    steps: StepList, demand: Demand, extents: Sequence[int], may_cut: bool
) -> list[tuple[TileShape, int]]:
    """The tiles for so many batches, rows, columns and terms, each with its pieces. The quickest comes first."""
    batch, rows, columns, terms = map(nominal_extent, extents)
    choices = []
    for shape in fitting_shapes(steps, demand, steps.tuning.product_tiles):
        blocks = batch * ceil_div(rows, shape.rows) * ceil_div(columns, shape.columns)
        pieces = piece_count(steps, shape, blocks, extents[3], PANEL) if may_cut else 1
        area = len(demand.depths) * shape.rows * shape.columns
        copied = (len(demand.row_tiles) * shape.rows + len(demand.column_tiles) * shape.columns) * BALANCED_SIDE / 2
        length = ceil_div(terms, PANEL * pieces) * max(area, copied) + area * FIXED_STEPS / shape.resident
        turns = ceil_div(blocks * pieces, steps.target.processors)
        choices.append((max(turns, shape.resident**0.5) * length, shape, pieces))
    return [(shape, pieces) for _, shape, pieces in sorted(choices)]
