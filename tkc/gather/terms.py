"""The expression for all that an update gives to one entry.

    y[2 * i] max= x[i]          for the entry n:  x[n // 2] if n % 2 == 0 and n // 2 < N else -inf

Precondition: that of rewrite.py. A condition is dropped only if it reads no data, and follows in 64 bits from the
ranges and the conditions before it. What is assumed of a stride's sign is tested in the call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tkc.gather.piecewise import pieces
from tkc.gather.ranges import narrowed, separated
from tkc.gather.solver import Solver, Target
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.nodes import Apply, Const, Expr, Index, Loop, Read, Update
from tkc.ir.scopes import bounds_read_data, guarded, is_certain, margin
from tkc.ir.types import HIGHEST, INT, LOWEST, Type
from tkc.ir.walk import reads_data, rewrite, substitute, with_children


@dataclass(frozen=True)
class Term:
    value: Expr
    replaced: dict[int, Index]  # the loop that each axis stands in for
    is_cheap: bool  # no step is tried for an entry that it is far from reaching


def identity(op: str, type_: Type) -> Const:
    if op in ("sum", "prod"):
        return build.const(op == "prod", type_)
    low, high = (-math.inf, math.inf) if type_.is_float else (LOWEST, HIGHEST)
    return build.const(high if op == "min" else low, type_)


def combined(op: str, existing: Expr, new: Expr) -> Expr:
    nothing = identity(op, new.type)
    if existing is nothing or new is nothing:
        return new if existing is nothing else existing
    if op in ("sum", "prod") or not new.type.is_float:
        return build.apply({"sum": "add", "prod": "mul"}.get(op, op), existing, new)
    # Not `min(a, b)`, whose derivative is shared at a tie.
    stays = build.either(build.apply("le" if op == "min" else "ge", existing, new), build.apply("isnan", existing))
    return build.select(stays, existing, new)


def gathered_term(update: Update, target: Target) -> Term:
    terms = [_piece_term(piece, target) for piece in pieces(update, target.prover)]
    nothing: Expr = identity(update.op, update.array.type)
    value = reduce(lambda total, term: combined(update.op, total, term.value), terms, nothing)
    replaced = {axis: index for term in reversed(terms) for axis, index in term.replaced.items()}
    return Term(value, replaced, all(term.is_cheap for term in terms))


def _piece_term(update: Update, target: Target) -> Term:
    solver = Solver(update, target, optimistic=True)
    term = _assembled(update, solver)
    if not solver.assumed:
        return term
    usual = build.all_of(solver.assumed)
    if is_certain(usual, update.loops):
        unusual: Expr = identity(update.op, update.array.type)
    else:
        unusual = _assembled(update, Solver(update, target, optimistic=False)).value
    return replace(term, value=build.select(usual, term.value, unusual))


def _assembled(update: Update, solver: Solver) -> Term:
    loops, ranges, is_cheap = _bounded(solver)
    at = {index: simplify_int(value) for index, value in solver.values.items()}

    def moved(root: Expr) -> Expr:
        is_renaming = all(isinstance(value, Index) for index, value in at.items() if index in root.free)
        return substitute(root, at) if is_renaming else _tidied(substitute(root, at), solver)

    conditions = [*ranges, *map(moved, [*build.conjuncts(update.condition), *solver.unsolved])]
    conditions = _needed(conditions, solver.target, loops, solver.assumed)
    own = {loop.index for loop in loops}
    outside = [one for one in conditions if not loops or not (one.free & own or reads_data(one))]
    inside = [one for one in conditions if one not in outside]

    value, nothing = build.cast(moved(update.value), update.array.type), identity(update.op, update.array.type)
    if loops:
        loops = _with_safe_bounds(loops, [one for one in ranges if one in inside])
        value = build.reduce(update.op, loops, value, build.all_of(inside))
    value = nothing if build.FALSE in conditions else build.select(build.all_of(outside), value, nothing)
    return Term(value, solver.replaced, is_cheap and not solver.unsolved)


def _bounded(solver: Solver) -> tuple[list[Loop], list[Expr], bool]:
    """The remaining loops with the tight constraints in their bounds, the other constraints, and if none was tight."""
    loops, conditions, is_cheap = solver.loops, [], True
    for constraint in sorted(solver.constraints, key=lambda one: (reads_data(one.condition), one.depth)):
        condition = _tidied(solver.resolved(constraint.condition), solver)
        slack = margin(condition)
        if not (constraint.tight and slack and slack.free & solver.unknown):
            conditions.append(condition)
            continue
        for part in separated(slack, solver.unknown):
            if tighter := narrowed(loops, part, solver.target.loops, solver.sign_of, solver.target.prover):
                loops = tighter
            else:
                conditions.append(build.apply("ge", part, 0))
                is_cheap = is_cheap and not part.free & solver.unknown
    return loops, conditions, is_cheap


def _needed(conditions: list[Expr], target: Target, loops: list[Loop], assumed: Sequence[Expr]) -> list[Expr]:
    """The conditions, without those that follow from the ranges and from earlier ones."""
    kept: list[Expr] = []
    for condition in conditions:
        depth = max((n + 1 for n, loop in enumerate(loops) if loop.index in condition.free), default=0)
        deeper = {loop.index for loop in loops[depth:]}
        facts = (*assumed, *(one for one in kept if one.free & condition.free and not one.free & deeper))
        if reads_data(condition) or not target.prover.proves(condition, (*target.loops, *loops[:depth]), facts):
            kept.append(condition)
    return list(dict.fromkeys(kept))


def _with_safe_bounds(loops: list[Loop], ranges: list[Expr]) -> list[Loop]:
    """Bounds that read data do so only where the eliminated loops around them had a step."""
    safe = []
    for depth, loop in enumerate(loops):
        later = {inner.index for inner in loops[depth:]}
        known = [one for one in ranges if not one.free & later]
        safe.append(guarded(loop, build.all_of(known)) if known and bounds_read_data(loop) else loop)
    return safe


def _tidied(root: Expr, solver: Solver) -> Expr:
    def tidy(node: Expr) -> Expr:
        takes_integers = isinstance(node, Apply) and node.args[0].type == INT and node.type != INT
        if takes_integers or isinstance(node, Read):
            return with_children(node, [solver.tidied(child) for child in node.children])
        return node

    return rewrite(root, tidy)
