"""Declarations and updates."""

from __future__ import annotations

from dataclasses import replace

from tkc.diagnostics import Note, Problem
from tkc.ir import build, walk
from tkc.ir.footprints import is_injective, with_idle_loops_reduced
from tkc.ir.nodes import Define, Expr, Index, Reduce, Statement, Update
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.types import BOOL, Kind, Type, promote
from tkc.syntax import indices, operations, tree
from tkc.syntax.body import Body
from tkc.syntax.draft import Access
from tkc.syntax.expressions import Drafter, check_reducible
from tkc.syntax.names import Scope
from tkc.syntax.own_reads import check_own_reads
from tkc.syntax.repeats import warn_of_repeats

_UPDATES = {"+=": "sum", "-=": "sum", "*=": "prod", "max=": "max", "min=": "min"}


def declare(declaration: tree.Declaration, body: Body) -> None:
    name = declaration.name.text
    body.check_writable(declaration.name)
    if name in body.names.arrays:
        note = Note("it first appears here", body.names.roles[name][1])
        raise Problem(
            f"`{name}` already has a shape", declaration.span, "declare it once, before its definition", [note]
        )
    array = body.declared_array(declaration, body.version_name(name), body.written_shape(declaration))
    fill = build.cast(build.FALSE, array.type)
    if declaration.value:
        fill = body.scalar(declaration.value)
        operations.check_fits(fill.type, array.type, declaration.value.span, f"`{name}`")
        fill = body.as_held(name, fill, array.type)
    if walk.holds_reducer(fill):
        fill = build.read(body.temporary(f"{name}_fill", (), fill))
    body.statements.append(Define(array, body.indices_for(array.shape), fill))
    body.names.arrays[name], body.fills[name] = array, fill


def filter_of(statement: tree.Assignment, drafter: Drafter, scope: Scope) -> Expr:
    return operations.truth(drafter.draft(statement.filter, scope)) if statement.filter else build.TRUE


def update(statement: tree.Assignment, body: Body) -> None:
    name, op, drafter = statement.target.name, _UPDATES[statement.operator], body.drafter()
    if name.text not in body.names.arrays:
        fill = {"sum": "", "prod": " = 1", "max": " = -inf", "min": " = inf"}[op]
        advice = f"declare it first: `{name.text}: real{'[N]' if statement.target.subscripts else ''}{fill}`"
        raise Problem(f"`{name.text}` is updated before it has a shape", name.span, advice)
    if statement.scan:
        raise Problem(
            "an update cannot be a scan", statement.scan[0].span, "write a recurrence with `=`, or in a `for` loop"
        )
    previous = body.names.arrays[name.text]
    implicit = indices.implicit_indices(statement, body.scope)
    free, scope = indices.bind_all(implicit, drafter, body.scope)
    target = drafter.access(statement.target, previous, scope)
    value = drafter.draft(statement.value, scope)
    loops = indices.ordered_loops(free, indices.written_ranges(statement, scope), drafter, scope)
    root = Reduce(op, tuple(loops), value, filter_of(statement, drafter, scope))
    check_pads(target)
    check_own_reads(target, root, body)
    type_ = _updated_type(statement, previous.type, value.type, body)
    on_the_left = indices.subscript_names(statement.target)
    warn_of_repeats(statement, op, [one.text for one in implicit if one.text not in on_the_left], scope, body.report)

    finisher = body.finisher(root, statement.span, [target])
    inside = finisher.enter(loops, finisher.outermost())
    condition = finisher.finish(root.condition, inside)
    subscripts, pads, checked = finisher.subscripts(target, inside.given(condition))
    numeric = promote(type_, at_least=Kind.INT)
    value = build.cast(finisher.finish(value, inside.given(condition)), numeric)
    value = build.apply("neg", value) if statement.operator == "-=" else value
    previous, version = body.as_type(previous, numeric), body.version_name(name.text)
    is_narrow = body.narrow.get(name.text) in PRIMITIVES
    array = replace(previous, name=body.names.fresh(f"{version}_wide") if type_ != numeric or is_narrow else version)
    condition = build.all_of([condition, *pads])
    updated = Update(array, previous, op, inside.loops, subscripts, value, condition, checked)
    body.emit(name, _scaling(updated) if op == "prod" else updated)
    body.coverage.add(name.text, updated)
    if type_ != numeric:
        body.emit(name, body.copy(array, version, type_))
    elif is_narrow:
        body.emit(name, _narrowed_again(updated, version, name.text, body))


def _narrowed_again(update: Update, version: str, name: str, body: Body) -> Statement:
    """An update works in the wide type, and is rounded once. A step of a loop rounds only what it has changed."""
    array = update.array
    if not body.loops or update.previous in walk.arrays_in(*walk.expressions(update)) or not is_injective(update):
        copy = body.copy(array, version, array.type)
        return replace(copy, value=operations.narrowed(copy.value, body.narrow[name]))
    value = operations.narrowed(build.read(array, update.subscripts, update.checked), body.narrow[name])
    return replace(update, array=replace(array, name=version), previous=array, op="set", value=value)


def _scaling(product: Update) -> Statement:
    """A `*=` whose steps do not meet, once its idle loops are a `prod`, is an assignment with plain derivatives."""
    update = with_idle_loops_reduced(product)
    if not is_injective(update):
        return product
    old = build.read(update.previous, update.subscripts, update.checked)
    indices = tuple(subscript for subscript in update.subscripts if isinstance(subscript, Index))
    is_whole = len(indices) == len(update.subscripts) == len(update.loops)
    if is_whole and set(update.loops) == set(build.loops_over(update.array, indices)):
        return Define(update.array, indices, build.select(update.condition, build.mul(old, update.value), old))
    return replace(update, op="set", value=build.mul(old, update.value))


def check_pads(target: Access) -> None:
    for axis in target.axes:
        if axis.guard == "pad" and axis.fill is not build.FALSE:
            raise Problem("on the left, `pad` has no fill value", axis.span, "it drops the update: write `pad(e)`")


def _updated_type(statement: tree.Assignment, type_: Type, given: Type, body: Body) -> Type:
    """The type of an array of `type_` after an update by values of the `given` type."""
    name, op = statement.target.name, _UPDATES[statement.operator]
    if name.text not in body.fills:  # an array that was never declared takes the type that it needs
        type_ = operations.stored(promote(type_, given, at_least=Kind.INT), body.precision)
    if type_ == BOOL and op == "sum":
        advice = "declare it `int`, or use `max=`"
        raise Problem(f"`{name.text}` is boolean, so it cannot hold a sum", name.span, advice)
    check_reducible(op, type_, name)
    operations.check_fits(given, type_, statement.value.span, f"`{name.text}`")
    return type_
