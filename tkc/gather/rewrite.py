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

from tkc.gather.fallback import has_long_literal, split_at_the_call
from tkc.gather.ranges import Prover, extremes
from tkc.gather.shared_reducers import with_shared_stored
from tkc.gather.solver import Target
from tkc.gather.terms import Term, combined, gathered_term, identity
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.nodes import Apply, Array, Const, Define, Expr, Index, Kernel, Statement, Update
from tkc.ir.scopes import Names, axis_stem, unshadowed_in
from tkc.ir.types import BOOL
from tkc.ir.walk import arrays_in, expressions, reads_data, substitute


def gather(kernel: Kernel, derived: Container[Array] = ()) -> Kernel:
    """`derived` are the updates that transpose a read: it has checked their subscripts, and their outputs lead."""
    if not any(isinstance(statement, Update) for statement in kernel.statements):
        return kernel
    names, prover = Names(kernel), Prover.of(kernel)
    read = {*kernel.results, *arrays_in(*(root for one in kernel.statements for root in expressions(one)))}
    successors = Counter(one.previous for one in kernel.statements if isinstance(one, Update))
    statements: dict[Array, Statement] = {}
    for statement in kernel.statements:
        is_derived = statement.array in derived
        if isinstance(statement, Update) and _may_gather(statement, is_derived, prover):
            near, far = split_at_the_call(statement, kernel, prover, names)
            shared, update = with_shared_stored(near, kernel, names)
            if solved := _solved(update, is_derived, names, prover):
                extended, term = solved
                is_spent = update.previous not in read and successors[update.previous] == 1
                definition = _definition(update, term, _absorbed(statements, update.previous, is_spent), names)
                statements.update((one.array, one) for one in (*shared, *extended, definition, far) if one)
                continue
        statements[statement.array] = statement
    return replace(kernel, statements=tuple(statements.values()))


def _absorbed(statements: dict[Array, Statement], array: Array, is_spent: bool) -> Define | None:
    """The definition of `array`, if an update may continue it; taken out of `statements` if nothing else needs it."""
    previous = statements.get(array)
    if not isinstance(previous, Define) or not (is_spent or isinstance(previous.value, Const)):
        return None
    if is_spent:
        del statements[array]
    return previous


def gathered_in_place(update: Update, indices: Sequence[Index], leading: Sequence[int], prover: Prover) -> Expr:
    """What a derived update gives to the entry `indices`, whatever it costs. `leading` axes are solved first."""
    target = replace(_target(update.array, prover, outputs_first=True), leading=leading)
    return _at(gathered_term(update, target), indices)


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
    if update.array.type == BOOL or any(map(reads_data, update.subscripts)):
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
            if not is_shared and (ends := extremes(subscript.args[0], update.loops)):
                ranges[axis] = ends
                cases *= 3 if subscript.op == "clamp" else 7
    return {axis: ends for axis, ends in ranges.items() if cases > 9 or len(update.subscripts[axis].free) > 1}
