"""Which entries an update writes, and how they lie to those that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.counters import longest
from tkc.ir.nodes import Array, Carry, Counter, Expr, For, Index, Loop, Read, Step, Update
from tkc.ir.polynomials import as_polynomial, split
from tkc.ir.scopes import (
    Names,
    bounds_read_data,
    is_certain,
    is_entered,
    is_rectangular,
    is_uniform,
    length,
    outer_indices,
)
from tkc.ir.storage import is_within
from tkc.ir.types import Kind
from tkc.ir.walk import (
    is_static,
    map_expressions,
    reachable,
    reads_data,
    reads_under_reducers,
    replaced,
    substitute,
)

_LONGEST_STRIDE = 2**20  # that cannot wrap around onto an entry of another step


def stride_along(subscript: Expr, variable: Expr) -> int:
    """The literal `s` where the subscript is `s * variable` plus what no index changes; else 0."""
    if subscript is variable:
        return 1
    slope, rest = split(as_polynomial(subscript), variable)
    is_plain = list(slope) == [()] and not any(atom.free for monomial in rest for atom in monomial)
    return slope[()] if is_plain and abs(slope[()]) < _LONGEST_STRIDE else 0


def owns_entries(update: Update, loop: Loop) -> bool:
    """Whether different steps of the loop are sure to write different entries."""
    return any(stride_along(one, loop.index) for one in update.subscripts if loop.index in one.free)


def is_injective(update: Update) -> bool:
    return all(owns_entries(update, loop) for loop in update.loops)


def covers(update: Update) -> bool:
    """Whether it has about as many steps as its array has entries, so that a pass over the array costs no more."""
    return is_within(update.array.shape, [length(loop) for loop in update.loops if is_rectangular(loop)])


def with_idle_loops_reduced(update: Update) -> Update:
    """Loops that do not move the destination become a reducer, so that memory is updated once for all of them."""
    moving = frozenset().union(*(subscript.free for subscript in update.subscripts), *map(outer_indices, update.loops))
    idle = [loop for loop in update.loops if loop.index not in moving and is_uniform(loop)]
    if update.op == "set" or not idle or any(loop.index in update.condition.free for loop in idle):
        return update
    return replace(
        update,
        loops=tuple(loop for loop in update.loops if loop not in idle),
        value=build.reduce(update.op, idle, update.value),
        condition=build.all_of([*map(is_entered, idle), update.condition]),
    )


class Box(NamedTuple):
    """An array's shape that has a place for each step of an update, and the place of the current step."""

    shape: tuple[Expr, ...]
    position: tuple[Expr, ...]


def box_of(update: Update) -> Box | None:
    """None if data decides how many steps there are."""
    shape, position = [], []
    for loop in update.loops:
        if is_uniform(loop):
            shape.append(longest(loop.start, loop.stop))
            position.append(simplify_int(build.sub(loop.index, loop.start)))
        elif loop.index in update.subscripts and not update.checked and update.condition is build.TRUE:
            shape.append(update.array.shape[update.subscripts.index(loop.index)])
            position.append(loop.index)
        else:
            return None
    return Box(tuple(shape), tuple(position))


def raggedly_updated(loop: For) -> set[Array]:
    """The versions of the carried arrays that a step updates over a range from data."""
    writers, found = {step.array: step for step in loop.body if isinstance(step, Update)}, set[Array]()
    for carry in loop.carries:
        versions = list(reachable([carry.exit], lambda array: [writers[array].previous] if array in writers else []))
        if any(bounds_read_data(one) for array in versions if array in writers for one in writers[array].loops):
            found.update(versions)
    return found


def stash(update: Update, box: Box, value: Expr, stem: str, names: Names) -> tuple[list[Step], Read]:
    """Statements that keep `value` for each step of the update, and its read."""
    blank, array = (names.array(name, value.type, box.shape) for name in (f"{stem}_0", stem))
    kept = Update(array, blank, "set", update.loops, box.position, value, update.condition)
    return [names.blank(blank), kept], build.read(array, box.position)


def in_order(update: Update, names: Names) -> Step:
    """The same `set`, with a `For` in place of each loop whose steps may meet. All its loops must be uniform."""
    loop = next((loop for loop in update.loops if loop.index not in update.subscripts), None)
    if loop is None:
        return update
    counter = Counter(names.value(loop.index.name), loop.start, loop.stop)
    entry, exit_ = names.like(update.array), names.like(update.array)
    rest = replace(update, array=exit_, previous=entry, loops=tuple(one for one in update.loops if one != loop))
    step = map_expressions(rest, lambda root: substitute(root, {loop.index: counter}))
    assert isinstance(step, Update)
    carry = Carry(update.previous, entry, exit_, update.array)
    return For(counter, loop.start, loop.stop, False, (carry,), (in_order(step, names),))


def may_overwrite_early(update: Update, trusts_proofs: bool = True) -> bool:
    """Whether one step could read an entry of `previous` that another has written, if they shared their memory."""
    return any(
        not _is_own_entry(update, read, loops) and not (trusts_proofs and _is_apart(update, read, loops))
        for read, loops in reads_under_reducers(update)
        if read.array == update.previous
    )


def _is_own_entry(update: Update, read: Read, reducers: Sequence[Loop]) -> bool:
    """The parts of a complex number are stored one after the other, so those do not count."""
    is_plain = not reducers and update.array.type.kind is not Kind.COMPLEX
    return is_plain and read.subscripts == update.subscripts and is_injective(update)


def _is_apart(update: Update, read: Read, reducers: Sequence[Loop]) -> bool:
    """Whether on some axis the read is always before, or always after, every entry that the update writes."""
    others: dict[Expr, Expr] = {loop.index: Index(f"{loop.index.name}'") for loop in update.loops}
    writers = [
        Loop(Index(f"{loop.index.name}'"), replaced(loop.start, others), replaced(loop.stop, others))
        for loop in update.loops
    ]
    loops = tuple(
        loop for loop in (*writers, *update.loops, *reducers) if is_static(loop.start) and is_static(loop.stop)
    )
    return any(
        is_certain(build.apply(op, mine, replaced(written, others)), loops)
        for mine, written in zip(read.subscripts, update.subscripts, strict=True)
        if not reads_data(mine) and not reads_data(written)
        for op in ("lt", "gt")
    )


def entries(shape: Sequence[Expr]) -> Expr:
    return reduce(build.mul, shape, build.expr(1))


def total_entries(arrays: Iterable[Array]) -> Expr:
    return simplify_int(reduce(build.add, (entries(array.shape) for array in arrays)))


def whole_update(array: Array, previous: Array, leading: Sequence[Expr], value: Expr, axes: Sequence[Index]) -> Update:
    """`array[leading, axes] = value`, over all of those axes."""
    loops = tuple(
        Loop(axis, build.ZERO, extent) for axis, extent in zip(axes, array.shape[len(leading) :], strict=True)
    )
    return Update(array, previous, "set", loops, (*leading, *axes), value, build.TRUE)
