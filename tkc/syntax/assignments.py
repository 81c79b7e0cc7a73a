"""Statements with `=` or `:=`: definitions, assignments to all or part of an array, and recurrences."""

from __future__ import annotations

from dataclasses import replace

from tkc.diagnostics import Problem, Span, did_you_mean
from tkc.ir import build, walk
from tkc.ir.footprints import covers
from tkc.ir.nodes import Array, Define, Expr, Index, Loop, Read, Reduce, Scan, Update
from tkc.ir.scopes import is_rectangular
from tkc.syntax import batch, indices, operations, tree
from tkc.syntax.body import Body
from tkc.syntax.bounds import Context, Finisher
from tkc.syntax.expressions import Drafter, UnknownName, check_reducible
from tkc.syntax.names import Scope
from tkc.syntax.own_reads import check_own_reads, is_same_position, scan_order
from tkc.syntax.repeats import warn_of_repeats
from tkc.syntax.sizes import Extent
from tkc.syntax.statements import check_pads, filter_of

_EINSTEIN = ("sum", "min", "max", "prod", "logsumexp", "mean")


def assign(statement: tree.Assignment, body: Body) -> None:
    name = statement.target.name
    if name.text in body.names.arrays:
        return _assign_again(statement, body)
    if statement.scan:
        advice = f"declare it first: `{name.text}: real[N]`"
        raise Problem(f"a scan needs the shape of `{name.text}`", statement.scan[0].span, advice)
    own, drafter = _own_indices(statement, body), body.drafter()
    if others := [subscript for subscript in statement.target.subscripts if subscript not in own]:
        message = f"this statement assigns only a part of `{name.text}`, which has no shape yet"
        raise Problem(
            message, others[0].span, f"declare it first{', before the loop' * bool(body.loops)}: `{name.text}: real[N]`"
        )
    if misplaced := next(filter(batch.is_ellipsis, own[1:]), None):
        raise batch.not_leading(misplaced.span)
    left, scope = indices.bind_all(own, drafter, body.scope)
    root = _right_side(statement, left, drafter, scope, body)
    finisher = body.finisher(root, statement.span, [], left)
    inside, condition, value = _finished(root, finisher)
    final, loops = tuple(map(inside.final, left)), {loop.index: loop for loop in inside.loops}
    shape = tuple(_extent(loops[index], one.span, name.text, body) for index, one in zip(final, own, strict=True))
    array = Array(body.version_name(name.text), operations.stored(value.type, body.precision), shape)
    named = build.all_of([*_range_tests(statement, array, final, finisher, inside, body), condition])
    value = build.select(named, build.cast(value, array.type), build.cast(build.FALSE, array.type))
    body.emit(name, Define(array, final, value))
    body.coverage.whole.add(name.text)


def _assign_again(statement: tree.Assignment, body: Body) -> None:
    """The array has been declared or defined. It becomes a definition where that costs no more than an update."""
    name, drafter = statement.target.name, body.drafter()
    previous = body.names.arrays[name.text]
    left, scope = indices.bind_all(_own_indices(statement, body), drafter, body.scope)
    target = drafter.access(statement.target, previous, scope)
    check_pads(target)
    root = _right_side(statement, left, drafter, scope, body)
    order = scan_order(statement, target, root, scope) if statement.scan else {}
    if not order:
        check_own_reads(target, root, body)
    type_ = body.holding(name.text, root.body.type, statement.value.span)
    if order and type_ != previous.type:  # its reads of itself must have the wider type too
        body.names.arrays[name.text] = body.as_type(previous, type_)
        return _assign_again(statement, body)

    finisher = body.finisher(root, statement.span, [target], left)
    inside, condition, value = _finished(root, finisher)
    subscripts, pads, checked = finisher.subscripts(target, inside.given(condition))
    array = Array(body.version_name(name.text), type_, previous.shape)
    condition, value = build.all_of([condition, *pads]), body.as_held(name.text, value, type_)
    update = Update(array, body.as_type(previous, type_), "set", inside.loops, subscripts, value, condition, checked)
    body.coverage.add(name.text, update)
    final, is_first = tuple(map(inside.final, left)), name.text not in body.written
    is_large = covers(update) and all(map(is_rectangular, update.loops))
    if not order and (len(final) < len(subscripts) or not (is_first or is_large)):
        return body.emit(name, update)

    named = build.all_of([*_range_tests(statement, array, subscripts, finisher, inside, body), condition])
    old = build.read(update.previous, subscripts, checked and len(final) < len(subscripts))
    kept = body.fills[name.text] if is_first else build.select(build.all_of(pads), old, build.const(0, type_))
    directions = tuple((inside.final(index), backwards) for index, backwards in order.items())
    if len(final) == len(subscripts):
        return body.emit(name, _recurrence(update, array, final, named, kept, directions))
    shape = tuple(array.shape[subscripts.index(index)] for index in final)
    row = Array(body.names.fresh(f"{name.text}_row"), type_, shape)
    body.statements.append(_recurrence(update, row, final, named, kept, directions))
    loops, value = build.loops_over(row, final), build.read(row, final)
    body.emit(name, replace(update, loops=loops, value=value, condition=build.all_of(pads)))


def _recurrence(
    update: Update, row: Array, final: tuple[Index, ...], named: Expr, kept: Expr, order: tuple[tuple[Index, bool], ...]
) -> Define | Scan:
    """`row` has the axes of the update's own indices. With an `order`, what is read of it is its new values."""

    def from_row(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.array != update.previous:
            return node
        own = [node.subscripts[update.subscripts.index(index)] for index in final]
        at = dict(zip(final, own, strict=True))
        pairs = zip(node.subscripts, update.subscripts, strict=True)
        is_in_row = build.all_of(is_same_position(mine, walk.substitute(written, at)) for mine, written in pairs)
        return build.select(is_in_row, build.read(row, own, node.checked), node)

    named, value = (walk.rewrite(part, from_row) if order else part for part in (named, update.value))
    value = build.select(named, value, kept)
    return Scan(row, final, value, order) if row in walk.arrays_in(value) else Define(row, final, value)


def _finished(root: Reduce, finisher: Finisher) -> tuple[Context, Expr, Expr]:
    """The context inside a statement's loops, its filter and its value."""
    inside = finisher.enter(root.loops, finisher.outermost())
    condition = finisher.finish(root.condition, inside)
    return inside, condition, finisher.finish(root.body, inside.given(condition))


def _own_indices(statement: tree.Assignment, body: Body) -> list[tree.Name]:
    """The names that stand alone on the left and mean nothing else. No other subscript may use an index."""
    target, scope = statement.target, body.scope
    alone = [subscript for subscript in target.subscripts if isinstance(subscript, tree.Name)]
    # In an array's first assignment, as in a definition, an index may hide a const.
    is_definition = len({one.text for one in alone}) == len(target.subscripts) and target.name.text not in body.written
    hides_consts = is_definition and not any(scope.is_local(one.text) for one in alone)
    own: dict[str, tree.Name] = {}
    for subscript in alone:
        if hides_consts or not scope.has_value(subscript.text):
            own.setdefault(subscript.text, subscript)
        if hides_consts and scope.has_value(subscript.text) and target.name.text in body.fills:
            message = f"`{subscript.text}` is an index here, and hides the const of that name"
            advice = f"rename the index; or, for the const's entry alone, write `{subscript.text} + 0`"
            body.report.add(Problem(message, subscript.span, advice), "warning")
    for other in (one for one in target.subscripts if one not in alone):
        if used := [name for name in indices.mentioned(other) if name in own or not scope.has_value(name)]:
            message = f"on the left of `{statement.operator}`, the index `{used[0]}` must stand alone"
            advice = "shift the index and write its range, as in `y[i] = x[i - 1] where i in 1:N`; "
            advice += f"or, to add to any entry of `{target.name.text}`, use `+=`"
            read = (node.text for node in statement.value.walk() if isinstance(node, tree.Name))
            if statement.scan or target.name.text in read:
                advice = f"to compute each step from those before it, put the statement under `for {used[0]} in 0:N:`"
                advice += ", without `scan`" if statement.scan else ""
                advice += f"; or shift the index, write its range, and end with `scan {used[0]}`"
            raise Problem(message, other.span, advice)
    return list(own.values())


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
        value, condition = drafter.draft(statement.value, inner), filter_of(statement, drafter, inner)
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


def _range_tests(
    statement: tree.Assignment,
    array: Array,
    subscripts: tuple[Expr, ...],
    finisher: Finisher,
    inside: Context,
    body: Body,
) -> list[Expr]:
    tests = []
    for loop in inside.loops:
        axis, target = subscripts.index(loop.index), statement.target
        extent = Extent(array.shape[axis], f"axis {axis} of `{target.name.text}`", target.subscripts[axis].span)
        tests += _in_range(loop, extent, finisher, inside, body)
    return tests


def _extent(loop: Loop, place: Span, name: str, body: Body) -> Expr:
    if not all(map(walk.is_fixed, (loop.start, loop.stop))):
        message = f"the range of `{loop.index.name}` depends on an index, a loop variable or data, "
        message += f"so `{name}` needs a declared shape"
        raise Problem(message, place, f"declare it first, like `{name}: real[N, M]`")
    return body.sizes.extent(loop.stop, place)


def _in_range(loop: Loop, extent: Extent, finisher: Finisher, inside: Context, body: Body) -> list[Expr]:
    """The tests that tell the entries in a left-hand range from those that keep their values."""
    index, start, stop, sizes = loop.index, loop.start, loop.stop, body.sizes
    reaches_end = walk.is_fixed(stop) and sizes.at_least(sizes.extent(stop, extent.span), extent.value)
    tests = [] if start is build.ZERO else [build.apply("ge", index, start)]
    tests += [] if reaches_end else [build.apply("lt", index, stop)]
    if not finisher.is_safe(index, extent, inside):
        # Only the data can tell whether the range overruns the axis, and only a read can raise then.
        axis = body.temporary(f"{index.name}_range", (extent.value,), build.TRUE)
        finisher.add_site(axis, 0, index, extent)
        ends = (build.read(axis, [end], checked=True) for end in (start, build.sub(stop, 1)))
        tests.insert(0, build.either(build.apply("le", stop, start), build.all_of(ends)))
    return tests
