"""Which term of a `min` or `max` takes the derivative: the first that attains it. Here "argmin" also means argmax.

    y = min[j](f(j))            the derivative of f(argmin[j](f(j))), or 0 if there is no term
    y[at[j]] min= f(j)          that of f(j), if j is the first step whose term equals y[at[j]]

Precondition: the terms of an update have the same bits when they are computed again; `order_compared` sees to that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tkc.ir import build
from tkc.ir.affine import is_nonnegative, simplify_int
from tkc.ir.footprints import Box, stash
from tkc.ir.nodes import Array, Define, Expr, Index, Loop, Reduce, Step, Update
from tkc.ir.scopes import Names, length, outer_indices
from tkc.ir.types import HIGHEST, INT
from tkc.ir.walk import substitute

EXISTING = build.const(-1)  # the position of the value that an update starts from
_NO_TERM = build.const(HIGHEST)


@dataclass(frozen=True)
class Pinned(Loop):
    """A loop of which only the step `argmin` counts, and none unless `found`."""

    argmin: Expr
    found: Expr


def pinned_loops(node: Reduce) -> list[Pinned]:
    """The loops of a `min` or `max` at its argmin. Each `found` may be tested once the earlier ones hold."""
    if node.rank is not None and len(node.loops) > 1:
        return _pinned_together(node)
    pins: list[Pinned] = []
    for depth, loop in enumerate(node.loops):
        inner, body, condition = node.loops[depth + 1 :], node.body, node.condition
        if inner:
            body = build.reduce(node.op, inner, body, condition)
            # A row without terms must not tie with one whose terms are all infinite.
            rows_differ = condition is not build.TRUE or any(outer_indices(one) for one in inner)
            condition = has_terms(inner, condition) if rows_differ else build.TRUE
        argmin, found = _argmin(node.op, loop, body, condition, node.rank)
        at: dict[Index, Expr] = {pin.index: pin.argmin for pin in pins}
        if at:
            argmin, found = substitute(argmin, at), substitute(found, at)
        pins.append(Pinned(loop.index, loop.start, loop.stop, argmin, found))
    return pins


def at_argmin(pins: Sequence[Pinned], value: Expr, otherwise: build.Operand) -> Expr:
    found = build.all_of(pin.found for pin in pins)
    return build.select(found, substitute(value, {pin.index: pin.argmin for pin in pins}), otherwise)


def has_terms(loops: Sequence[Loop], condition: Expr) -> Expr:
    return build.apply("gt", build.reduce("sum", loops, build.ONE, condition), 0)


def _argmin(op: str, loop: Loop, body: Expr, condition: Expr, rank: Expr | None) -> tuple[Expr, Expr]:
    if is_nonnegative(loop.start):
        argmin = build.reduce(f"arg{op}", [loop], body, condition, rank)
        return argmin, build.apply("ge", argmin, 0)
    # Count from 0, since -1 stands for no term.
    at = {loop.index: build.add(loop.index, loop.start)}
    steps = Loop(loop.index, build.ZERO, length(loop))
    step, found = _argmin(op, steps, substitute(body, at), substitute(condition, at), rank)
    return build.add(step, loop.start), found


def _pinned_together(node: Reduce) -> list[Pinned]:
    """A rank counts across all the loops, so they become one over their bounding box."""
    position, widths = node.loops[0].index, _widths(node.loops)
    at: dict[Index, Expr] = {}
    inside, stride, strides = [], build.expr(1), []
    for width in reversed(widths):
        strides.append(stride)
        stride = build.mul(stride, width)
    for loop, width, step in zip(node.loops, widths, reversed(strides), strict=True):
        digit = build.apply("mod", build.apply("floordiv", position, step), width)
        start, stop = substitute(loop.start, at), substitute(loop.stop, at)
        if at.keys() & outer_indices(loop):
            inside.append(build.apply("lt", build.add(start, digit), stop))
        at[loop.index] = build.add(start, digit)
    condition = build.all_of([*inside, substitute(node.condition, at)])
    argmin, found = _argmin(
        node.op, Loop(position, build.ZERO, stride), substitute(node.body, at), condition, node.rank
    )
    return [
        Pinned(loop.index, loop.start, loop.stop, substitute(at[loop.index], {position: argmin}), found)
        for loop in node.loops
    ]


def _widths(loops: Sequence[Loop]) -> list[Expr]:
    """The most steps that each loop takes."""
    widths = []
    for depth, loop in enumerate(loops):
        varies = any(outer.index in outer_indices(loop) for outer in loops[:depth])
        longest = build.reduce("max", loops[:depth], length(loop)) if varies else length(loop)
        widths.append(simplify_int(build.apply("max", longest, 0)))
    return widths


@dataclass(frozen=True)
class TieBreak:
    """For a `min=` or `max=`: `statements` fill `first` with the step that gives each entry, which `wins` tests."""

    statements: list[Step]
    first: Array
    wins: Expr

    def existing_wins(self, subscripts: Sequence[Expr], checked: bool = False) -> Expr:
        return build.apply("eq", build.read(self.first, subscripts, checked), EXISTING)


def tie_break(update: Update, names: Names, box: Box | None = None) -> TieBreak:
    """With the update's box, only the entries that it touches are visited, and `first` holds nothing at the others."""
    array, statements, position = update.array, list[Step](), build.expr(0)
    for depth, (loop, width) in enumerate(zip(update.loops, _widths(update.loops), strict=True)):
        if depth and outer_indices(loop):
            stored = names.array(f"{array.name}_width", INT, ())
            statements.append(Define(stored, (), width))
            width = build.read(stored)
        position = build.add(build.mul(position, width) if depth else position, build.sub(loop.index, loop.start))

    start, first = (names.array(f"{array.name}_{role}", INT, array.shape) for role in ("kept", f"arg{update.op}"))
    result = build.read(array, update.subscripts, update.checked)
    if box:  # so that no statement needs the array both before and after the update
        steps, result = stash(update, box, result, f"{array.name}_result", names)
        kept, blank = (
            _attains(build.read(update.previous, update.subscripts, update.checked), result),
            names.like(start),
        )
        marks = replace(update, array=start, previous=blank, op="set", value=build.select(kept, EXISTING, _NO_TERM))
        statements += [*steps, names.blank(blank), marks]
    else:
        axes = names.axes(array)
        kept = _attains(build.read(update.previous, axes), build.read(array, axes))
        statements.append(Define(start, axes, build.select(kept, EXISTING, _NO_TERM)))
    attains = _attains(build.cast(update.value, array.type), result)
    condition = build.all_of([update.condition, attains])
    statements.append(replace(update, array=first, previous=start, op="min", value=position, condition=condition))
    return TieBreak(
        statements, first, build.apply("eq", build.read(first, update.subscripts, update.checked), position)
    )


def _attains(term: Expr, result: Expr) -> Expr:
    return build.either(build.apply("eq", term, result), build.apply("isnan", term))
