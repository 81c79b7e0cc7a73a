"""How much of a loop's history its adjoint holds at once. The sizes of the call decide.

A short history is logged whole while the value is computed. A long one is cut into chunks: the value keeps the state at
the start of each, and the adjoint runs each chunk again to log it. With T steps that each log W entries of a state of
S, chunks of sqrt(T S / W) steps hold 2 sqrt(T S W) entries. That is at most 2 sqrt(T) states, and less than the whole
log unless T W <= 4 S.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.build import add, apply, mul, select, sub
from tkc.ir.counters import longest
from tkc.ir.footprints import entries
from tkc.ir.nodes import Expr, For, Kernel, NamedSize
from tkc.ir.scopes import Names

SMALL_HISTORY = 2**22  # entries, which take at most 64 MB
MOST_IDLE_TESTS = 1024  # going back, a `while` tests each step of a chunk for whether it ran

_Shape = Sequence[Expr]


class Chunks(NamedTuple):
    is_whole: Expr
    length: Expr  # in steps; all of them if the history is whole
    kept_rows: Expr  # of the log that the value writes
    replayed_rows: Expr  # of the log of one chunk
    checkpoints: Expr


def chunks_for(loop: For, states: Iterable[_Shape], logged: Iterable[_Shape], kernel: Kernel, names: Names) -> Chunks:
    def named(role: str, value: Expr) -> Expr:
        return NamedSize(names.value(f"{loop.counter.name}_{role}"), value)

    steps, state = longest(loop.start, loop.stop), named("state", _entries_in(states))
    row = named("logged", apply("max", _entries_in(logged), 1))
    given = _entries_in(array.shape for array in (*kernel.arguments, *kernel.results))
    most = named("room", apply("floordiv", room_for_history(state, given), row))
    root = named("root", apply("isqrt", steps))
    best = mul(root, apply("max", apply("isqrt", apply("floordiv", state, row)), 1))
    if loop.condition:
        most, best = apply("min", most, MOST_IDLE_TESTS), apply("max", apply("min", best, MOST_IDLE_TESTS), root)
    kept = named("kept", select(apply("le", steps, most), steps, 0))
    is_whole = apply("gt", kept, 0)
    length = named("chunk", apply("max", select(is_whole, kept, best), 1))
    replayed = named("replayed", select(is_whole, 0, apply("min", length, steps)))
    return Chunks(is_whole, length, kept, replayed, named("checkpoints", select(is_whole, 0, count_of(steps, length))))


def room_for_history(state: Expr, given: Expr) -> Expr:
    """The entries up to which a log is kept whole, beside a state and arguments and results of so many."""
    return apply("max", apply("max", mul(4, state), mul(2, given)), SMALL_HISTORY)


def count_of(steps: Expr, length: Expr) -> Expr:
    """The number of chunks."""
    return add(apply("floordiv", sub(steps, 1), length), 1)


def _entries_in(shapes: Iterable[_Shape]) -> Expr:
    return simplify_int(reduce(add, map(entries, shapes), build.expr(0)))
