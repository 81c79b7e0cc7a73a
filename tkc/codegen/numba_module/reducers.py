"""Each reducer as lines of Python: how its state starts, takes a term, and gives the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tkc.codegen.numba_module.operations import constant, dtype_name
from tkc.codegen.numba_module.text import INDENT, Names
from tkc.ir import build
from tkc.ir.nodes import Const, Reduce
from tkc.ir.scopes import length
from tkc.ir.types import HIGHEST, LOWEST, Kind

_LONGEST_PLAIN_SUM = 4096  # terms; the rounding errors of more could add up to 1e-12


class Rank(NamedTuple):
    passes: str  # at least one
    is_negative: str | None  # None where it cannot be


class Repeat(NamedTuple):
    """A loop around the reducer's own."""

    header: str
    before: Sequence[str]
    after: Sequence[str]


class Accumulator(NamedTuple):
    start: Sequence[str]
    step: Callable[[str], Sequence[str]]
    result: str
    names_term: bool = False  # the step uses its term more than once
    repeat: Repeat | None = None


def accumulator(node: Reduce, names: Names, rank: Rank | None) -> Accumulator:
    if node.op in ("sum", "prod"):
        return _arithmetic(node, names)
    if rank:
        return _ranked(node, names, rank)
    if node.op.startswith("arg"):
        return _argmin(node, names)
    best = names.fresh("least" if node.op == "min" else "most")
    function = f"{node.op}imum" if node.type.is_float else node.op
    return Accumulator([f"{best} = {_worst(node)}"], lambda term: [f"{best} = {function}({best}, {term})"], best)


def _arithmetic(node: Reduce, names: Names) -> Accumulator:
    """Reals are accumulated in double precision."""
    is_sum = node.op == "sum"
    name, sign = names.fresh("total" if is_sum else "product"), "+" if is_sum else "*"
    start = repr({Kind.INT: int, Kind.REAL: float, Kind.COMPLEX: complex}[node.type.kind](not is_sum))
    if not node.type.is_float:
        return Accumulator([f"{name} = {start}"], lambda term: [f"{name} {sign}= {term}"], name)
    to = dtype_name(node.type)
    counts = [count.value.real if isinstance(count := length(loop), Const) else math.inf for loop in node.loops]
    if not is_sum or math.prod(counts) <= _LONGEST_PLAIN_SUM:
        return Accumulator([f"{name} = {start}"], lambda term: [f"{name} {sign}= {term}"], f"{to}({name})")
    state = f"{name}, {names.fresh('error')}"
    return Accumulator(
        [f"{state} = {start}, {start}"], lambda term: [f"{state} = plus({state}, {term})"], f"{to}({name})"
    )


def _worst(node: Reduce) -> str:
    low, high = (-math.inf, math.inf) if node.body.type.is_float else (LOWEST, HIGHEST)
    return constant(build.const(high if node.op.endswith("min") else low, node.body.type)).text


def _beats(node: Reduce) -> str:
    return "is_lower" if node.op.endswith("min") else "is_higher"


def _argmin(node: Reduce, names: Names) -> Accumulator:
    best, position, found = (names.fresh(stem) for stem in ("best", "winner", "found"))
    index = names.of(node.loops[0].index, node.loops[0].index.name)

    def step(term: str) -> list[str]:
        return [
            f"if not {found} or {_beats(node)}({term}, {best}):",
            f"{INDENT}{best}, {position}, {found} = {term}, {index}, True",
        ]

    return Accumulator([f"{best}, {position}, {found} = {_worst(node)}, -1, False"], step, position, names_term=True)


def _ranked(node: Reduce, names: Names, rank: Rank) -> Accumulator:
    """Each pass finds the best term after the last pass's. `place` counts the terms, and orders ties."""
    best, place, last, last_place, count = map(names.fresh, ("best", "place", "last", "last_place", "count"))
    state, empty, beats, result = f"{best}, {place}", f"{_worst(node)}, -1", _beats(node), best
    position, is_over = count, f"{place} < 0"
    if node.op.startswith("arg"):
        result = names.fresh("winner")
        state, empty = f"{state}, {result}", f"{empty}, -1"
        position += f", {names.of(node.loops[0].index, node.loops[0].index.name)}"
    if node.body.type.is_float:
        is_over += f" or math.isnan({best})"  # the first NaN wins at every rank
    is_later = names.fresh("is_later")

    def step(term: str) -> list[str]:
        return [
            f"{count} += 1",
            f"{is_later} = not {beats}({term}, {last}) if {count} > {last_place} else {beats}({last}, {term})",
            f"if ({last_place} < 0 or {is_later}) and ({place} < 0 or {beats}({term}, {best})):",
            f"{INDENT}{state} = {term}, {position}",
        ]

    before = [f"{last}, {last_place}, {count} = {best}, {place}, -1", f"{state} = {empty}"]
    after = [f"if {is_over}:", f"{INDENT}break"]
    if rank.is_negative:
        after += [f"if {rank.is_negative}:", f"{INDENT}{state} = {empty}"]
    repeat = Repeat(f"for _ in range({rank.passes}):", before, after)
    return Accumulator([f"{state} = {empty}"], step, result, names_term=True, repeat=repeat)
