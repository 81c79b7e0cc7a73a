"""Const tables. A read at known positions is that entry; the others read an array that the kernel fills first.

    const w = [1, 2, 1]
    y[i] = sum[k](w[k] * x[i + k])      y[i] = x[i] + 2 * x[i + 1] + x[i + 2]
    y[i] = w[g[i]]                      w_table[i] = choose(i, 1, 2, 1);  y[i] = w_table[g[i]]

Real entries are weak, as literals are: a table is stored in each precision that it is used in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from tkc.diagnostics import Problem, Span, counted
from tkc.ir import build, walk
from tkc.ir.nodes import Apply, Array, Const, Define, Expr, Index, Kernel, Loop, Number, Read, Reduce
from tkc.ir.scopes import Names
from tkc.ir.types import BOOL, INT, Kind, Precision, Type, promote
from tkc.syntax import limits, tree
from tkc.syntax.draft import Access, Table
from tkc.syntax.origins import Origins

_MOST_UNROLLED = 128, 8192  # terms, and operations in all of them


def table_of(name: str, written: tree.Table, draft: Callable[[tree.Node], Expr]) -> Table:
    shape: list[int] = []
    level: list[tree.Node] = [written]
    while any(isinstance(node, tree.Table) for node in level):
        rows = [node for node in level if isinstance(node, tree.Table)]
        for node in level:
            if not isinstance(node, tree.Table) or len(node.items) != len(rows[0].items):
                message = f"the rows of `{name}` differ: this is not a list of {counted(len(rows[0].items), 'item')}"
                raise Problem(message, node.span, "a table is rectangular: fill it up")
        shape.append(len(rows[0].items))
        level = [item for row in rows for item in row.items]
    if len(level) > limits.TABLE_ENTRIES or len(shape) > limits.AXES:
        limit = f"{limits.TABLE_ENTRIES:,} entries in {limits.AXES} axes"
        raise Problem(f"`{name}` is larger than the limit of {limit}", written.span, "pass it as an argument")
    entries = [as_constant(draft(node), node.span) for node in level]
    kind = promote(*(entry.type for entry in entries)).kind
    held = Type(kind, Precision.DOUBLE) if kind >= Kind.REAL else Type(kind)
    values = tuple(build.const(entry.value, held).value for entry in entries)
    return Table(name, held, tuple(map(build.const, shape)), values, written.span)


def as_constant(value: Expr, span: Span) -> Const:
    """A literal, computed in double precision."""
    if isinstance(value, Const):
        return build.const(value.value)
    parts = list(walk.nodes(value))
    if not all(isinstance(part, Const) or part.children and not isinstance(part, Read | Reduce) for part in parts):
        raise Problem("this entry is not a constant", span, "make it of literals, consts and functions of those")
    from tkc.ir.interpreter import run_kernel  # only now, since NumPy is slow to import

    to = Type(value.type.kind, Precision.DOUBLE) if value.type.is_float else value.type
    statement = Define(Array("entry", to, ()), (), build.cast(value, to))
    return build.const(run_kernel(Kernel("", "", (), (), (), (statement,), (statement.array,)), {})[0].item())


def weakly(access: Access) -> Expr:
    """The draft of a table's read."""
    assert isinstance(access.array, Table)
    is_known = all(isinstance(one, Const) for one in access.subscripts) and not any(one.guard for one in access.axes)
    if is_known and (entries := entries_at(access.array, access.subscripts)):
        return build.const(entries[0])
    if not access.array.type.is_float:
        return access
    fills = (axis.fill.type for axis in access.axes if axis.guard == "pad")
    return Apply("cast", (access,), promote(Type(access.array.type.kind), *fills))


def entries_at(table: Table, subscripts: Sequence[Expr]) -> list[Number]:
    """Those that a read may give."""
    places = [0]
    for subscript, extent in zip(subscripts, table.extents, strict=True):
        along = [one for one in range(extent) if not isinstance(subscript, Const) or subscript.value == one]
        places = [place * extent + one for place in places for one in along]
    return [table.entries[place] for place in places]


def read_of(array: Array, subscripts: Sequence[Expr], checked: bool, to: Type) -> Expr:
    if isinstance(array, Table) and not checked and all(isinstance(one, Const) for one in subscripts):
        return build.const([*entries_at(array, subscripts), 0][0], to)  # `pad` discards what lies outside
    return build.cast(build.read(array, subscripts, checked), to)


def _table_reads(*roots: Expr) -> list[Access]:
    return [node for node in walk.nodes(*roots) if isinstance(node, Access) and isinstance(node.array, Table)]


def extreme_offsets(subscript: Expr) -> Iterator[Expr]:
    """Of `i + offset[k]`, the subscripts with the least and the greatest entry, which bound `i`."""
    reads = [read for read in _table_reads(subscript) if read.type == INT and not any(one.guard for one in read.axes)]
    ends = [entries_at(read.array, read.subscripts) for read in reads if isinstance(read.array, Table)]
    if not 0 < len(reads) <= 3 or not all(ends):
        return
    for chosen in product(*((min(one, key=_real), max(one, key=_real)) for one in ends)):
        found = walk.replaced(subscript, dict(zip(reads, map(build.const, chosen), strict=True)))
        if all(found.free.isdisjoint(read.free) for read in reads):
            yield found


def _real(number: Number) -> float:
    return number.real


def unrolled_positions(node: Reduce, loops: Sequence[Loop]) -> list[dict[Expr, Expr]]:
    """For a short sum over a table, each value of the indices that pick its entries. `loops` are its inferred ones."""
    ranges = {
        loop.index: range(int(loop.start.value.real), int(loop.stop.value.real))
        for loop in loops
        if isinstance(loop.start, Const) and isinstance(loop.stop, Const)
    }
    if node.op != "sum" or not ranges:
        return []
    reads = [read for read in _table_reads(*node.children) if read.free <= ranges.keys()]
    picking = {index: along for index, along in ranges.items() if any(index in read.free for read in reads)}
    count = math.prod(max(along.stop - along.start, 0) for along in picking.values())
    if not picking or not 0 < count <= _MOST_UNROLLED[0] or count * len(list(walk.nodes(node))) > _MOST_UNROLLED[1]:
        return []
    return [dict(zip(picking, map(build.const, values), strict=True)) for values in product(*picking.values())]


def with_tables_stored(kernel: Kernel, fresh: Callable[[str], str], origins: Origins) -> Kernel:
    roots = walk.all_expressions(kernel.statements)
    if not any(isinstance(array, Table) for array in walk.arrays_in(*roots)):
        return kernel
    stored: dict[tuple[Table, Type], Array] = {}

    def read_as(read: Expr, to: Type) -> Expr | None:
        if not (isinstance(read, Read) and isinstance(table := read.array, Table) and to.kind is table.type.kind):
            return None
        if (table, to) not in stored:
            stored[table, to] = Array(fresh(f"{table.name}_table"), to, table.shape)
        return replace(read, array=stored[table, to])

    def converted(node: Expr) -> Expr:
        is_cast = isinstance(node, Apply) and node.op == "cast" and not node.type.is_weak
        return (is_cast and read_as(node.children[0], node.type)) or node

    def changed(root: Expr) -> Expr:
        return walk.rewrite(walk.rewrite(root, converted), lambda node: read_as(node, node.type) or node)

    steps = walk.map_statements(kernel.statements, lambda one: walk.map_expressions(one, changed))
    sites = tuple(site._replace(subscript=changed(site.subscript)) for site in kernel.sites)
    sites += tuple(
        site._replace(array=array.name)
        for (table, _), array in stored.items()
        for site in sites
        if site.array == table.name
    )
    names = Names(kernel)
    fills = [
        Define(array, axes := names.axes(array), _entry(table, axes, array.type))
        for (table, _), array in stored.items()
    ]
    for (table, _), array in stored.items():
        origins.add_array(array, table.name, table.span)
    return replace(kernel, statements=(*fills, *steps), sites=sites)


def _entry(table: Table, axes: Sequence[Index], to: Type) -> Expr:
    position: Expr = axes[0]
    for index, extent in zip(axes[1:], table.shape[1:], strict=True):
        position = build.add(build.mul(extent, position), index)
    return chosen(position, table.entries, to)


def chosen(position: Expr, entries: Sequence[Number], to: Type) -> Expr:
    def part(values: Sequence[Number], type_: Type) -> Expr:
        return build.apply("choose", position, *(build.const(value, type_) for value in values))

    if to.kind is Kind.COMPLEX:
        parts = [entry.real for entry in entries], [entry.imag for entry in entries]
        return build.apply("complex", *(part(values, to.with_kind(Kind.REAL)) for values in parts))
    return build.apply("ne", part(entries, INT), 0) if to == BOOL else part(entries, to)
