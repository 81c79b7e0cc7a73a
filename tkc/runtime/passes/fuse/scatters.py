"""Splits scatters of short rows into the stores of their terms, which fuse, and one light scatter for each destination.

    f[a[e], d] += g(e, d)  ->  for e: at[e, 0] = a[e]; at[e, 1] = b[e]; t[e, 0, d] = g(e, d); t[e, 1, d] = -g(e, d)
    f[b[e], d] -= g(e, d)      f[at[m], d] += t[m, d]

Precondition: the updates are sums into one array, which they do not read. Only the order of their terms changes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...graph.affine import affine, exact_quotient
from ...graph.arithmetic import compute, convert, row_major
from ...graph.build import load_node, rebind, store_node, update_node
from ...graph.nodes import ZERO, Axis, Buffer, LoadInfo, Nest, Node, constant
from ...sizes.symbolic import common_divisor, magnitude_of
from .points import MOST_WRITTEN_OUT

WHOLE_ROWS = math.lcm(*range(1, 17))  # whose common divisor with a stride is a plain number in any class of sizes


class StoredScatter(NamedTuple):
    stores: list[Node]  # for each point
    nests: list[Nest]  # that follow them


def split_constant(offset: Node) -> tuple[Node, int]:
    """An integer as the sum of a literal and the rest."""
    if offset.op == "const":
        return ZERO, offset.literal
    is_scaled = offset.op == "mul" and "const" in (offset.left.op, offset.right.op)
    if offset.op not in ("add", "sub") and not is_scaled:
        return offset, 0
    if is_scaled:
        factor, other = offset.args if offset.left.op == "const" else offset.args[::-1]
        rest, literal = split_constant(other)
        return compute("mul", rest, factor), literal * factor.literal
    (left, first), (right, second) = map(split_constant, offset.args)
    return compute(offset.op, left, right), first + second if offset.op == "add" else first - second


def stored_scatter(name: str, outer: Sequence[Axis], updates: Sequence[Node]) -> StoredScatter | None:
    """None if the updates do not fall into a few whole rows."""
    target, places = updates[0].buffer, [split_constant(update.offset) for update in updates]
    pitch = int(common_divisor(WHOLE_ROWS, *(affine(base).divisor for base, _ in places)))
    rows: dict[tuple[Node, Node], dict[int, Node]] = {}
    for update, (base, literal) in zip(updates, places, strict=True):
        number = compute("add", exact_quotient(base, pitch), literal // pitch)
        row, column = rows.setdefault((number, update.mask), {}), literal % pitch
        row[column] = compute("add", row[column], update.value) if column in row else update.value
    if sum(map(len, rows.values())) > 2 * MOST_WRITTEN_OUT:
        return None
    result = StoredScatter([], [])
    for columns in dict.fromkeys(tuple(sorted(row)) for row in rows.values()):
        alike = {key: [row[column] for column in columns] for key, row in rows.items() if row.keys() == set(columns)}
        if columns[-1] - columns[0] >= len(columns):
            return None
        add_rows(result, name, outer, target, pitch, columns[0], alike)
    return result


def add_rows(
    result: StoredScatter,
    name: str,
    outer: Sequence[Axis],
    target: Buffer,
    pitch: int,
    first: int,
    rows: dict[tuple[Node, Node], list[Node]],
) -> None:
    """Each row has a number, a mask, and terms for the columns from `first`. One that is masked gets the number -1."""
    count, width = math.prod(axis.extent for axis in outer) * len(rows), len(next(iter(rows.values())))
    numbers = Buffer(f"{name}_rows", "int32" if magnitude_of(target.last) < 2**31 else "int64", 0, count - 1)
    terms, point = Buffer(f"{name}_terms", target.dtype, 0, count * width - 1), row_major(outer, outer)
    for place, ((number, mask), values) in enumerate(rows.items()):
        row = compute("add", compute("mul", point, len(rows)), place)
        result.stores.append(store_node(numbers, row, compute("select", mask, number, constant(-1))))
        offsets = (compute("add", compute("mul", row, width), column) for column in range(width))
        result.stores.extend(store_node(terms, offset, value) for offset, value in zip(offsets, values, strict=True))
    term, column = Axis("term", count), Axis("column", width)
    number = convert(load_node(LoadInfo(numbers), term), "int64")
    offset = compute("add", compute("mul", number, pitch), compute("add", column, first))
    value = load_node(LoadInfo(terms), compute("add", compute("mul", term, width), column))
    update = update_node("sum", target, offset, value, compute("ge", number, 0))
    result.nests.append(Nest(name, (column,), (rebind(update, [term]),)))
