"""Turns scatters into gathers: an update whose subscripts depend on no data becomes a definition.

    dx[i + k] += g[i] * w[k]            dx[i] = sum[k if 0 <= i - k < M](g[i - k] * w[k])

The first has steps that collide. The second is the same, at the same cost, and is parallel over `i`.

Precondition: the subscripts read no data, cannot overflow, and have no range error left to report. Each entry then
gets exactly the terms that the scatter gives it, in another order. A step that does not reach it is skipped, and never
multiplied by 0.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from tkc.gather.fallback import has_long_literal, split_at_the_call
from tkc.gather.ranges import Prover, extremes
from tkc.gather.rows import through_a_row
from tkc.gather.shared_reducers import with_shared_stored
from tkc.gather.solver import Target
from tkc.gather.terms import Term, combined, gathered_term, identity
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.footprints import covers, with_idle_loops_reduced
from tkc.ir.nodes import (
    Apply,
    Array,
    Const,
    Define,
    Expr,
    For,
    Index,
    Kernel,
    Step,
    Update,
    leaves,
    loops_in,
    outputs_of,
)
from tkc.ir.scopes import Names, axis_stem, unshadowed_in
from tkc.ir.types import BOOL
from tkc.ir.walk import all_expressions, arrays_in, map_blocks, reads_data, substitute, uses_counter


def gather(kernel: Kernel, derived: Container[Array] = ()) -> Kernel:
    """`derived` are the updates that transpose a read: it has checked their subscripts, and their outputs lead."""
    if not any(isinstance(statement, Update) for statement in leaves(kernel.statements)):
        return kernel
    return replace(kernel, statements=tuple(_Gatherer(kernel, derived).block(kernel.statements, is_in_loop=False)))


class _Gatherer:
    def __init__(self, kernel: Kernel, derived: Container[Array]) -> None:
        self.kernel, self.derived, self.names, self.prover = kernel, derived, Names(kernel), Prover.of(kernel)
        updates = [one for one in leaves(kernel.statements) if isinstance(one, Update)]
        carries = [carry for loop in loops_in(kernel.statements) for carry in loop.carries]
        self.read = {*kernel.results, *arrays_in(*all_expressions(kernel.statements))}
        self.read |= {array for carry in carries for array in (carry.initial, carry.exit)}
        self.successors = Counter(update.previous for update in updates)
        self.overwritten = {
            *(carry.initial for carry in carries),
            *(one.previous for one in updates if not covers(one)),
        }

    def block(self, steps: Sequence[Step], is_in_loop: bool) -> list[Step]:
        """In a loop, an update of a few entries stays in place, since a definition would cost the whole array."""
        done: dict[Array, Step] = {}
        for step in steps:
            if isinstance(step, For):
                done[outputs_of(step)[0]] = map_blocks(step, partial(self.block, is_in_loop=True))
                continue
            is_derived = step.array in self.derived
            for part in (
                through_a_row(step, is_derived, self.names) if is_in_loop and isinstance(step, Update) else [step]
            ):
                is_whole = isinstance(part, Update) and (not is_in_loop or covers(with_idle_loops_reduced(part)))
                if not (
                    is_whole and isinstance(part, Update) and self.add_gathered(part, is_derived, is_in_loop, done)
                ):
                    done[part.array] = part
        return list(done.values())

    def add_gathered(self, update: Update, is_derived: bool, is_in_loop: bool, done: dict[Array, Step]) -> bool:
        if not _may_gather(update, is_derived, self.prover):
            return False
        near, far = split_at_the_call(update, self.kernel, self.prover, self.names)
        shared, update = with_shared_stored(near, self.kernel, self.names)
        if not (solved := _solved(update, is_derived, self.names, self.prover)):
            return False
        extended, term = solved
        definition = _definition(update, term, self.absorbed(update.previous, is_in_loop, done), self.names)
        done.update((one.array, one) for one in (*shared, *extended, definition, far) if one)
        return True

    def absorbed(self, array: Array, is_in_loop: bool, done: dict[Array, Step]) -> Define | None:
        """The definition of `array`, if an update may continue it; taken out of `done` if nothing else needs it."""
        if not isinstance(previous := done.get(array), Define):
            return None
        is_spent = array not in self.read and self.successors[array] <= 1
        is_spent &= not is_in_loop or self.overwritten.isdisjoint(arrays_in(previous.value))  # which would need a copy
        if is_spent:
            del done[array]
        return previous if is_spent or isinstance(previous.value, Const) else None


def gathered_in_place(update: Update, indices: Sequence[Index], leading: Sequence[int], prover: Prover) -> Term:
    """What a derived update gives to the entry `indices`, whatever it costs. `leading` axes are solved first."""
    target = replace(_target(update.array, prover, outputs_first=True), leading=leading)
    term = gathered_term(update, target)
    return replace(term, value=_at(term, indices))


def _target(array: Array, prover: Prover, outputs_first: bool) -> Target:
    return Target(build.loops_over(array, _placeholders(len(array.shape))), array.shape, outputs_first, prover)


def _placeholders(rank: int) -> list[Index]:
    return [Index(f"@{axis}") for axis in range(rank)]


def _at(term: Term, indices: Sequence[Index]) -> Expr:
    return substitute(term.value, dict(zip(_placeholders(len(indices)), indices, strict=True)), frozenset(indices))


def _definition(update: Update, term: Term, previous: Define | None, names: Names) -> Define:
    """The update's array, from `term` and the definition of what it starts from, or else a read of that."""
    if previous and not isinstance(previous.value, Const):
        indices = previous.indices
    else:
        axes = range(len(update.subscripts))
        indices = names.indices([term.replaced[n].name if n in term.replaced else axis_stem(n) for n in axes])
    existing = previous.value if previous else build.read(update.previous, indices)
    new = unshadowed_in(_at(term, indices), build.loops_over(update.array, indices))
    return Define(update.array, indices, combined(update.op, existing, new))


def _solved(update: Update, is_derived: bool, names: Names, prover: Prover) -> tuple[list[Define], Term] | None:
    """The term that an update gives each entry and the temporaries that it reads, if it can be gathered."""
    target = _target(update.array, prover, outputs_first=is_derived)
    margins = _extended_axes(update)
    if not margins:
        term = gathered_term(update, target)
        return ([], term) if term.is_cheap else None

    # Gather over the whole range that the guarded subscripts run through, then fold it back one axis at a time.
    subscripts, shape = list(update.subscripts), list(update.array.shape)
    for axis, (low, high) in margins.items():
        subscripts[axis] = simplify_int(build.sub(subscripts[axis].children[0], low))
        shape[axis] = simplify_int(build.apply("max", build.add(build.sub(high, low), 1), 0))
    step = replace(update, array=replace(update.array, shape=tuple(shape)), subscripts=tuple(subscripts))
    term = gathered_term(step, replace(_target(step.array, prover, is_derived), scales=update.array.shape))
    if not term.is_cheap:
        return None
    temporaries = []
    for axis, (low, _) in margins.items():
        wide = names.array(f"{update.array.name}_wide", update.array.type, shape)
        nothing = Define(wide, (), identity(update.op, wide.type))
        temporaries.append(_definition(replace(step, array=wide), term, nothing, names))
        indices, guard = temporaries[-1].indices, update.subscripts[axis]
        assert isinstance(guard, Apply)
        subscripts, shape[axis] = list(indices), update.array.shape[axis]
        subscripts[axis] = build.apply(guard.op, build.add(indices[axis], low), guard.args[1])
        folded, loops = replace(wide, shape=tuple(shape)), build.loops_over(wide, indices)
        step = Update(folded, folded, update.op, loops, tuple(subscripts), build.read(wide, indices), build.TRUE)
        term = gathered_term(step, _target(folded, prover, outputs_first=True))
    return temporaries, term


def _may_gather(update: Update, is_derived: bool, prover: Prover) -> bool:
    """A gather skips a subscript that is out of range, so none may be left to report."""
    if update.op == "set" or update.array.type == BOOL or any(map(reads_data, update.subscripts)):
        return False
    if has_long_literal(update) or any(prover.may_overflow(one, update.loops) for one in update.subscripts):
        return False
    if is_derived or not update.checked:
        return True
    facts = tuple(build.conjuncts(update.condition))
    pairs = zip(update.subscripts, update.array.shape, strict=True)
    return all(prover.proves(build.within(subscript, 0, extent), update.loops, facts) for subscript, extent in pairs)


def _extended_axes(update: Update) -> dict[int, tuple[Expr, Expr]]:
    """The `clamp` and `reflect` axes that are cheaper to fold afterwards, with the range that each runs through."""
    ranges, cases = {}, 1
    for axis, subscript in enumerate(update.subscripts):
        if isinstance(subscript, Apply) and subscript.op in ("clamp", "reflect") and subscript.free:
            is_shared = any(other.free & subscript.free for n, other in enumerate(update.subscripts) if n != axis)
            if (
                not is_shared
                and (ends := extremes(subscript.args[0], update.loops))
                and not any(map(uses_counter, ends))
            ):
                ranges[axis] = ends
                cases *= 3 if subscript.op == "clamp" else 7
    return {axis: ends for axis, ends in ranges.items() if cases > 9 or len(update.subscripts[axis].free) > 1}
