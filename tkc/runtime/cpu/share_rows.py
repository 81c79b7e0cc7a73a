"""Reads each lane's short row once, in place of a gather or a strided load for each of its columns.

    a = load(p + 3 * rows); b = load(p + 1 + 3 * rows)  ->  a, b = the even and odd lanes of load_rows(p + 3 * rows)

Precondition: the loads lie in one block, have one mask, and read memory that the routine does not write. So the rows
hold just the elements that were read before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..loops.instructions import Access, Instruction

WIDEST_ROW = 4  # elements
MOST_STORES = 4  # in a block. With more it waits for memory, of which gathers keep more in flight
ROW_DTYPES = ("float32", "float64", "int32", "int64")  # those that have masked loads


class Column(NamedTuple):
    place: int
    load: Instruction


def with_rows_shared(body: Sequence[Instruction]) -> list[Instruction]:
    """The loads become shuffles in place, so that their users need not change."""
    tables: dict[Any, list[Column]] = {}
    for each in body:
        each.body = with_rows_shared(each.body)
        if each.op == "load" and (found := table_of(each)):
            tables.setdefault(found[0], []).append(Column(found[1], each))
    order, before = {each: number for number, each in enumerate(body)}, {}
    is_storing = sum(each.op == "store" for each in body) > MOST_STORES
    for (base, spread, stride, *_), columns in tables.items():
        if spread and is_storing:
            continue
        for row in rows_in(sorted(columns, key=lambda column: column.place), stride if spread is None else WIDEST_ROW):
            first = min((column.load for column in row), key=order.__getitem__)
            before[first] = read_as_rows(row, base, spread, stride)
    return [one for each in body for one in (*before.get(each, ()), each)]


def table_of(load: Instruction) -> tuple[tuple[Any, ...], int] | None:
    """What the loads of the same rows have in common, and this one's column."""
    access, (pointer, *mask) = load.detail or Access(), load.args
    if load.lanes < WIDEST_ROW or load.dtype not in ROW_DTYPES or not access.constant or access.mostly_contiguous:
        return None
    spread, place = None, 0
    if pointer.lanes > 1:
        if pointer.op != "offset" or pointer.operand.lanes > 1 or pointer.detail != load.dtype:
            return None
        pointer, spread = pointer.args
    elif not 2 <= access.stride <= WIDEST_ROW:
        return None
    if pointer.op == "offset" and pointer.args[1].op == "const" and pointer.detail == load.dtype:
        pointer, place = pointer.operand, pointer.args[1].detail
    return (pointer, spread, access.stride, load.dtype, load.lanes, *mask), place


def rows_in(columns: Sequence[Column], width: int) -> Iterator[list[Column]]:
    """Runs of several columns, each within the width."""
    while columns:
        row = [column for column in columns if column.place < columns[0].place + width]
        columns = columns[len(row) :]
        if len(row) > 1:
            yield row


def read_as_rows(
    row: Sequence[Column], base: Instruction, spread: Instruction | None, stride: int
) -> list[Instruction]:
    start, load = row[0]
    width = stride if spread is None else 2 if row[-1].place == start + 1 else WIDEST_ROW
    added = [Instruction("const", "int64", detail=start)]
    added.append(Instruction("offset", "pointer", 1, (base, added[-1]), load.dtype))
    if spread is not None:
        added.append(Instruction("offset", "pointer", load.lanes, (added[-1], spread), load.dtype))
    is_read = tuple(any(column.place == start + n for column in row) for n in range(width))
    rows = Instruction("load_rows", load.dtype, load.lanes * width, (added[-1], *load.args[1:]), is_read)
    for place, each in row:
        each.op, each.args, each.detail = "permute", (rows, rows), tuple(range(place - start, rows.lanes, width))
    return [*added, rows]
