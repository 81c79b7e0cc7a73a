"""Declarations, definitions, recurrences and updates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkc.diagnostics import AlreadyReported, Note, Problem, Span, did_you_mean
from tkc.ir import build, walk
from tkc.ir.affine import as_affine, is_static
from tkc.ir.nodes import Array, Const, Define, Expr, Index, Loop, Reduce, Scan, Update
from tkc.ir.types import BOOL, Kind, Type, promote
from tkc.syntax import indices, operations, tree
from tkc.syntax.body import Body
from tkc.syntax.bounds import Context, Finisher
from tkc.syntax.draft import Access, DraftIndex
from tkc.syntax.expressions import Drafter, UnknownName, check_reducible
from tkc.syntax.names import Scope
from tkc.syntax.repeats import warn_of_repeats
from tkc.syntax.sizes import Extent

_UPDATES = {"+=": "sum", "-=": "sum", "max=": "max", "min=": "min"}
_EINSTEIN = ("sum", "min", "max", "prod", "logsumexp", "mean")


def declare(declaration: tree.Declaration, body: Body) -> None:
    name = declaration.name.text
    body.check_writable(declaration.name, once=False)
    if name in body.names.arrays:
        note = Note("it first appears here", body.names.roles[name][1])
        raise Problem(
            f"`{name}` already has a shape", declaration.span, "declare it once, before its definition", [note]
        )
    array = body.declared_array(declaration, body.version_name(name), body.written_shape(declaration))
    fill = build.cast(build.FALSE, array.type)
    if declaration.value:
        fill = operations.converted(body.scalar(declaration.value), array.type, declaration.value.span, f"`{name}`")
    if walk.holds_reducer(fill):
        fill = build.read(body.temporary(f"{name}_fill", (), fill))
    body.statements.append(Define(array, body.indices_for(array.shape), fill))
    body.names.arrays[name], body.fills[name] = array, fill


def assign(statement: tree.Assignment, body: Body) -> None:
    is_update = statement.operator in _UPDATES
    body.check_writable(statement.target.name, once=not is_update)
    if statement.target.name.text in body.names.faulty:
        raise AlreadyReported
    (_update if is_update else _define)(statement, body)


def _reads_of(array: Array | None, *roots: Expr) -> list[Access]:
    return [node for node in walk.nodes(*roots) if isinstance(node, Access) and node.array == array]


def _filter(statement: tree.Assignment, drafter: Drafter, scope: Scope) -> Expr:
    return operations.truth(drafter.draft(statement.filter, scope)) if statement.filter else build.TRUE


def _update(statement: tree.Assignment, body: Body) -> None:
    name, op, drafter = statement.target.name, _UPDATES[statement.operator], body.drafter()
    if name.text not in body.names.arrays:
        fill = {"sum": "", "max": " = -inf", "min": " = inf"}[op]
        advice = f"declare it first: `{name.text}: real{'[N]' if statement.target.subscripts else ''}{fill}`"
        raise Problem(f"`{name.text}` is updated before it has a shape", name.span, advice)
    if statement.scan:
        raise Problem("an update cannot be a scan", statement.scan[0].span, "a recurrence is a definition, with `=`")
    previous = body.names.arrays[name.text]
    implicit = indices.implicit_indices(statement, body.scope)
    free, scope = indices.bind_all(implicit, drafter, body.scope)
    target = drafter.access(statement.target, previous, scope)
    value = drafter.draft(statement.value, scope)
    loops = indices.ordered_loops(free, indices.written_ranges(statement, scope), drafter, scope)
    root = Reduce(op, tuple(loops), value, _filter(statement, drafter, scope))
    _check_target(target, root)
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
    array = replace(previous, name=version if type_ == numeric else body.names.fresh(f"{version}_int"))
    condition = build.all_of([condition, *pads])
    body.emit(name, Update(array, previous, op, inside.loops, subscripts, value, condition, checked))
    if type_ != numeric:
        body.emit(name, body.copy(array, version, type_))


def _check_target(target: Access, root: Reduce) -> None:
    if reads := _reads_of(target.array, *target.children, root):
        advice = "read a copy that was made before, or write a recurrence with `scan`"
        raise Problem(f"an update of `{target.label}` cannot read `{target.label}`", reads[0].span, advice)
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


def _define(statement: tree.Assignment, body: Body) -> None:
    name, drafter = statement.target.name, body.drafter()
    left, scope = indices.bind_all(_left_names(statement.target), drafter, body.scope)
    declared = body.names.arrays.get(name.text)
    if statement.scan and not declared:
        advice = f"declare it first: `{name.text}: real[N]`"
        raise Problem(f"a scan needs the shape of `{name.text}`", statement.scan[0].span, advice)
    version = body.version_name(name.text)
    if declared:  # from here on, a read of it is a read of what is being defined
        declared = body.names.arrays[name.text] = replace(declared, name=version)
    targets = [drafter.access(statement.target, declared, scope)] if declared else []
    root = _right_side(statement, left, drafter, scope, body)
    order = _scan_order(statement, left, scope, _reads_of(declared, root))

    finisher = body.finisher(root, statement.span, targets, left)
    inside = finisher.enter(root.loops, finisher.outermost())
    condition = finisher.finish(root.condition, inside)
    value = finisher.finish(root.body, inside.given(condition))
    final = tuple(inside.indices[index] for index in left)
    loops = {loop.index: loop for loop in inside.loops}
    places = [subscript.span for subscript in statement.target.subscripts]
    if declared:
        array, fill = declared, body.fills[name.text]
    else:
        shape = tuple(_extent(loops[index], place, name.text, body) for index, place in zip(final, places, strict=True))
        array = Array(version, operations.stored(value.type, body.precision), shape)
        fill = build.cast(build.FALSE, array.type)
    value = operations.converted(value, array.type, statement.value.span, f"`{name.text}`")
    extents = {
        index: Extent(array.shape[axis], f"axis {axis} of `{name.text}`", places[axis])
        for axis, index in enumerate(final)
    }
    tests = [test for loop in inside.loops for test in _in_range(loop, extents[loop.index], finisher, inside, body)]
    value = build.select(build.all_of([*tests, condition]), value, fill)
    if array in walk.arrays_in(value):
        directions = tuple((inside.indices[index], backwards) for index, backwards in order)
        body.emit(name, Scan(array, final, value, directions))
    else:
        body.emit(name, Define(array, final, value))


def _left_names(target: tree.Subscripted) -> list[tree.Name]:
    names: dict[str, tree.Name] = {}
    for subscript in target.subscripts:
        if not isinstance(subscript, tree.Name) or names.setdefault(subscript.text, subscript) is not subscript:
            advice = f"to write elsewhere, declare `{target.name.text}` with its shape and update it with `+=`"
            raise Problem("the left of a definition holds distinct index names", subscript.span, advice)
    return list(names.values())


def _right_side(statement: tree.Assignment, left: list[Index], drafter: Drafter, scope: Scope, body: Body) -> Reduce:
    """The value and the filter of a definition, inside the loops of its left side."""
    op = statement.reducer.text if statement.reducer else "sum"
    if statement.reducer and op not in _EINSTEIN:
        advice = did_you_mean(op, _EINSTEIN, f"use one of {', '.join(_EINSTEIN)}, or `=` with `{op}[j](...)`")
        raise Problem(f"`{op}` cannot start a statement", statement.reducer.span, advice)
    implicit = indices.implicit_indices(statement, scope) if statement.operator == ":=" else []
    summed, inner = indices.bind_all(implicit, drafter, scope)
    ranges = indices.written_ranges(statement, inner)
    try:
        loops = indices.ordered_loops(left, ranges, drafter, scope)
        value, condition = drafter.draft(statement.value, inner), _filter(statement, drafter, inner)
    except UnknownName as unknown:
        raise _stray_index(unknown, statement, scope) from None
    if summed:
        check_reducible(op, value.type, statement.reducer or statement.target.name)
        warn_of_repeats(statement, op, [name.text for name in implicit], inner, body.report)
        value = build.reduce(op, indices.ordered_loops(summed, ranges, drafter, inner), value, condition)
    return Reduce("sum", tuple(loops), value, build.TRUE if summed else condition)


def _stray_index(unknown: UnknownName, statement: tree.Assignment, scope: Scope) -> Problem:
    name = unknown.name
    if name not in indices.subscript_names(statement):
        return unknown
    advice = f"sum over it with `sum[{name}](...)`, put it on the left, or write `:=` to sum the whole right side"
    if len(name) > 1 and (guess := did_you_mean(name, scope.visible(), "")):
        advice = f"{guess} If not, {advice}"
    return Problem(f"the index `{name}` is bound neither by the left side nor by a reducer", unknown.span, advice)


def _scan_order(
    statement: tree.Assignment, left: list[Index], scope: Scope, self_reads: Sequence[Access]
) -> list[tuple[Index, bool]]:
    order: dict[Index, bool] = {}
    for direction in statement.scan:
        index = scope.values.get(direction.name.text)
        if not isinstance(index, Index) or index in order:
            advice = "list indices of the left side, each once, the slowest first"
            raise Problem(f"`{direction.name.text}` cannot be scanned here", direction.span, advice)
        order[index] = direction.backwards
    for read in self_reads:
        if not order:
            advice = f"a recurrence ends with the index that it runs along: `scan {_likely_scan(read, left)}`"
            raise Problem(f"`{read.label}` reads itself, but the statement is no scan", read.span, advice)
        steps = [_step(read, left.index(index), index) * (-1 if backwards else 1) for index, backwards in order.items()]
        if steps >= [0] * len(steps):
            advice = "read an earlier position, such as `pad(t - 1)` under `scan t`, or `pad(t + 1)` under `scan -t`"
            raise Problem(f"this entry of `{read.label}` is not yet computed when it is read", read.span, advice)
    return list(order.items())


def _likely_scan(read: Access, left: Sequence[Index]) -> str:
    for index, subscript in zip(left, read.subscripts, strict=True):
        assert isinstance(index, DraftIndex)
        form = as_affine(subscript)
        if form and form.terms == {index: build.ONE} and isinstance(form.constant, Const) and form.constant.value:
            return f"-{index.written}" if form.constant.value.real > 0 else index.written
    return "i"


def _step(read: Access, number: int, index: Index) -> int:
    assert isinstance(index, DraftIndex)
    form, axis = as_affine(read.subscripts[number]), read.axes[number]
    if form and form.terms == {index: build.ONE} and isinstance(form.constant, Const) and axis.guard in (None, "pad"):
        return int(form.constant.value.real)
    message = f"a scan reads itself only at `{index.written}` plus a literal, bare or in `pad`"
    raise Problem(message, axis.span, f"write it like `pad({index.written} - 1)`")


def _extent(loop: Loop, place: Span, name: str, body: Body) -> Expr:
    if not all(is_static(end) and not end.free for end in (loop.start, loop.stop)):
        message = f"the range of `{loop.index.name}` depends on an index or on data, so `{name}` needs a declared shape"
        raise Problem(message, place, f"declare it first, like `{name}: real[N, M]`")
    return body.sizes.extent(loop.stop, place)


def _in_range(loop: Loop, extent: Extent, finisher: Finisher, inside: Context, body: Body) -> list[Expr]:
    """The tests that tell the entries in a left-hand range from those that keep the fill value."""
    index, start, stop, sizes = loop.index, loop.start, loop.stop, body.sizes
    is_fixed = is_static(stop) and not stop.free
    reaches_end = is_fixed and sizes.at_least(sizes.extent(stop, extent.span), extent.value)
    tests = [] if start is build.ZERO else [build.apply("ge", index, start)]
    tests += [] if reaches_end else [build.apply("lt", index, stop)]
    if not finisher.is_safe(index, extent, inside):
        # Only the data can tell whether the range overruns the axis, and only a read can raise then.
        axis = body.temporary(f"{index.name}_range", (extent.value,), build.TRUE)
        ends = (build.read(axis, [end], checked=True) for end in (start, build.sub(stop, 1)))
        tests.insert(0, build.either(build.apply("le", stop, start), build.all_of(ends)))
    return tests
