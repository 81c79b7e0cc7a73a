"""Inlines the call of one kernel by another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tkc.diagnostics import Note, Problem, Span, counted, did_you_mean
from tkc.ir import build, walk
from tkc.ir.affine import exact_quotient, is_static
from tkc.ir.counters import longest
from tkc.ir.nodes import (
    Array,
    Carry,
    Const,
    Counter,
    Expr,
    For,
    Index,
    Kernel,
    Loop,
    NamedSize,
    Parameter,
    Read,
    Reduce,
    Scan,
    Size,
    Statement,
    Step,
    Update,
    leaves,
    loops_in,
)
from tkc.ir.overflow import Magnitudes, Risk
from tkc.ir.types import BOOL, HALVES, HIGHEST, INT, INTEGER_RANGES, LOWEST, Precision, Type, wider
from tkc.syntax import limits, operations, tree
from tkc.syntax.batch_calls import with_callers_batch
from tkc.syntax.body import Body
from tkc.syntax.sizes import Extent, shown
from tkc.syntax.storage import with_results_as_returned

_Given = dict[str, tuple[Array | Expr, Span]]
_LONGEST_STEM = 60  # each level of calls adds a prefix


def inline_call(
    targets: Sequence[tree.Name], call: tree.Call, body: Body, checked: Callable[[tree.Name, Precision], Kernel]
) -> None:
    """`checked` gives the callee for a precision of its call."""
    written = body.scope.file.kernels[call.name.text]
    if len(targets) != len(written.results):
        message = f"`{call.name.text}` has {counted(len(written.results), 'result')}, not {len(targets)}"
        usage = f"write `{', '.join(result.text for result in written.results)} = {call.name.text}(...)`"
        raise Problem(message, call.span, usage, [Note("it is defined here", written.span)])
    check_targets(targets, body)
    given = _arguments(call, written, body)
    callee = checked(call.name, precision := _precision(given, written, body))
    callee, batch_sizes = with_callers_batch(callee, given)
    passed = {name: value for name, (value, _) in given.items() if isinstance(value, Array)}
    callee, result_types = with_results_as_returned(callee, precision, passed, body)
    limits.check_loops(len(body.loops) + _depth(callee.statements), call.span)
    inliner = _Inliner(callee, call.span, body, batch_sizes)
    inliner.pass_arguments(given)
    inliner.require_as_callee()
    for target, result in zip(targets, callee.results, strict=True):
        if target.text not in body.names.arrays:
            inliner.result_names[result] = body.version_name(target.text)
    body.statements += map(inliner.step, callee.statements)
    inliner.pass_origins()
    for target, result in zip(targets, callee.results, strict=True):
        body.stored[inliner.arrays[result]] = result_types.get(result.name, "")
        receive(target, inliner.arrays[result], call, body)


def check_targets(targets: Sequence[tree.Name], body: Body) -> None:
    for place, target in enumerate(targets):
        body.check_writable(target)
        if any(target.text == other.text for other in targets[:place]):
            raise Problem(f"`{target.text}` takes two results", target.span, "give each result a name of its own")


def _depth(steps: Sequence[Step]) -> int:
    return max((1 + _depth(step.body) for step in steps if isinstance(step, For)), default=0)


def _arguments(call: tree.Call, callee: tree.Kernel, body: Body) -> _Given:
    parameters = {parameter.name.text: parameter for parameter in callee.parameters}
    usage, note = f"write `{call.name.text}({', '.join(parameters)})`", [Note("it is defined here", callee.span)]
    if len(call.arguments) > len(parameters):
        message = f"`{call.name.text}` takes {counted(len(parameters), 'argument')}, not {len(call.arguments)}"
        raise Problem(message, call.span, usage, note)
    given: _Given = {}
    for name, node in zip(parameters, call.arguments, strict=False):
        span = node.span
        if isinstance(node, tree.Keyword):
            name, node = node.name.text, node.value
        if name not in parameters:
            raise Problem(
                f"`{call.name.text}` has no argument `{name}`", span, did_you_mean(name, parameters, usage), note
            )
        if name in given:
            raise Problem(f"the argument `{name}` is given twice", span, usage, note)
        array = body.names.arrays.get(node.text) if isinstance(node, tree.Name) else None
        if (
            parameters[name].extents
            and isinstance(node, tree.Name)
            and (table := body.drafter().table(node, body.scope))
        ):
            indices, type_ = body.indices_for(table.shape), operations.stored(Type(table.type.kind), body.precision)
            given[name] = (
                body.temporary(table.name, table.shape, build.cast(build.read(table, indices), type_), indices),
                span,
            )
        elif not parameters[name].extents or (parameters[name].value and not (array and array.shape)):
            given[name] = body.scalar(node), span
        elif isinstance(node, tree.Name):
            given[name] = body.drafter().array(node, body.scope), span
        else:
            raise Problem(
                f"the argument `{name}` is a whole array", span, "define a temporary, and pass its name", note
            )
    for name, parameter in parameters.items():
        if name not in given and parameter.value is None:
            raise Problem(f"the argument `{name}` of `{call.name.text}` is missing", call.span, usage, note)
    return given


def _precision(given: _Given, callee: tree.Kernel, body: Body) -> Precision:
    """As in a call from Python: the widest of the arrays passed for `real` or `complex`."""
    generic = [parameter.name.text for parameter in callee.parameters if parameter.type.text in ("real", "complex")]
    found = (value.type.precision for name, (value, _) in given.items() if name in generic and isinstance(value, Array))
    precision = reduce(wider, found, Precision.WEAK)
    return body.precision if precision is Precision.WEAK else precision


def receive(target: tree.Name, result: Array, call: tree.Call, body: Body) -> None:
    if existing := body.names.arrays.get(target.text):
        type_ = body.holding(target.text, result.type, call.span)
        _check_shape(result, "the result", call.span, existing.shape, f"`{target.text}`", target.span, body)
        copy = body.copy(result, body.version_name(target.text), type_, existing.shape)
        value = body.as_held(target.text, build.read(result, copy.indices), type_)
        body.emit(target, replace(copy, value=value) if target.text in body.narrow else copy)
    else:
        body.names.arrays[target.text], body.written[target.text] = result, target.span
    body.coverage.whole.add(target.text)


def _check_shape(
    array: Array, what: str, span: Span, shape: Sequence[Expr], other: str, other_span: Span, body: Body
) -> None:
    if len(array.shape) != len(shape):
        message = f"{what} has {counted(len(array.shape), 'axis', 'axes')}, but {other} has {len(shape)}"
        raise Problem(message, span, "a kernel takes and gives arrays of exactly their declared rank")
    for axis, (expected, found) in enumerate(zip(shape, array.shape, strict=True)):
        first, second = Extent(expected, f"axis {axis} of {other}", other_span), Extent(found, what, span)
        body.sizes.agree(first, second, "the shapes of a call differ", "use one size for both axes")


class _Inliner:
    """Translates the callee's IR into the caller's names."""

    def __init__(self, callee: Kernel, span: Span, body: Body, sizes: Mapping[Expr, Expr]) -> None:
        self.callee, self.span, self.body = callee, span, body
        self.arrays: dict[Array, Array] = {}
        self.result_names: dict[Array, str] = {}
        self._done = dict(sizes)
        for statement in leaves(callee.statements):
            body.names.taken |= walk.index_names(*walk.expressions(statement))
            body.names.taken |= {loop.index.name for loop in walk.loops_of(statement)}

    def pass_arguments(self, given: _Given) -> None:
        body, passed, fills = self.body, [], {}
        for parameter in self.callee.parameters:
            formal = parameter.array
            value, span = given.get(formal.name) or (build.const(parameter.default or 0), self.span)
            operations.check_fits(value.type, formal.type, span, f"the argument `{formal.name}`")
            if isinstance(value, Array):
                if len(value.shape) != len(formal.shape):
                    _check_shape(value, "this array", span, formal.shape, f"the argument `{formal.name}`", span, body)
                passed.append((formal, value, span))
                whole = build.read(value, indices := body.indices_for(value.shape))
                if (narrowed := self._as_passed(parameter, whole, span)) is not whole and parameter.stored:
                    value = body.temporary(f"{value.name}_cast", value.shape, narrowed, indices)
                self.arrays[formal] = body.as_type(value, formal.type)
            elif formal.shape:
                fills[formal] = self._as_passed(parameter, value, span)
            else:
                self._pass_scalar(formal, self._as_passed(parameter, value, span), span)
        origins = {}
        for source in self.callee.sizes:
            value, origins[source.name] = given[source.parameter]
            assert isinstance(value, Array)
            scale, offset = (self.expression(build.expr(part)) for part in (source.scale, source.offset))
            rest = build.sub(value.shape[source.axis], offset)
            size = exact_quotient(rest, scale) or build.apply("floordiv", rest, scale)
            self._done[Size(source.name)] = body.sizes.tidy(size)
        for formal, fill in fills.items():
            stem = f"{self.callee.name}_{formal.name}"
            fill = build.read(body.temporary(f"{stem}_fill", (), fill)) if walk.holds_reducer(fill) else fill
            self.arrays[formal] = body.temporary(stem, self._shape(formal), fill)
        for formal, value, span in passed:
            sizes = (node.name for node in walk.nodes(*formal.shape) if isinstance(node, Size))
            origin = next((origins[name] for name in sizes if name in origins), self.span)
            label = f"the argument `{formal.name}` of `{self.callee.name}`"
            _check_shape(value, f"`{value.name}`", span, self._shape(formal), label, origin, body)

    def _as_passed(self, parameter: Parameter, value: Expr, span: Span) -> Expr:
        """A real is rounded to a half, but an integer must be sure to fit."""
        stored, name = parameter.stored, parameter.array.name
        if stored in HALVES and not (isinstance(value, Read) and self.body.stored_as(value.array) == stored):
            return operations.narrowed(value, stored)
        if stored in INTEGER_RANGES and value.type != BOOL:
            known = INTEGER_RANGES.get(self.body.narrow_integer(value), (LOWEST, HIGHEST))
            low, high = (value.value.real,) * 2 if isinstance(value, Const) else known
            if low < INTEGER_RANGES[stored][0] or high > INTEGER_RANGES[stored][1]:
                message = f"the argument `{name}` is `{stored}`, which may not hold this integer"
                raise Problem(message, span, f"convert it first, with `{stored}(...)`")
        return build.cast(value, parameter.array.type)

    def _pass_scalar(self, formal: Array, value: Expr, span: Span) -> None:
        is_plain = value.type == INT and is_static(value)
        if value.children and not is_plain:
            value = build.read(self.body.temporary(f"{self.callee.name}_{formal.name}", (), value))
        self._done[build.read(formal)] = value
        if formal.type != INT:
            return
        extents = [extent for array in self.callee.arrays for extent in array.shape]
        extents = list(walk.reachable(extents, lambda one: [one.value] if isinstance(one, NamedSize) else one.children))
        tests = [part for one in self.callee.requirements for part in (one.condition, *one.values)]
        tests += [bound for loop in loops_in(self.callee.statements) for bound in (loop.start, loop.stop)]
        if walk.uses_counter(value) and Size(formal.name) in walk.nodes(*extents):
            message = f"a shape in `{self.callee.name}` depends on `{formal.name}`, so that cannot use a loop variable"
            raise Problem(message, span, "give the array its largest shape, and limit the indices: `where i in 0:t`")
        if not is_plain and Size(formal.name) in walk.nodes(*tests, *extents):
            message = f"`{self.callee.name}` needs `{formal.name}` before anything runs, so it cannot depend on data"
            raise Problem(message, span, "pass integer arithmetic on literals, sizes and `int` arguments")
        self._done[Size(formal.name)] = value

    def require_as_callee(self) -> None:
        for requirement in self.callee.requirements:
            condition = self.expression(requirement.condition)
            values = [self._integer(value) for value in requirement.values]
            message, _, place = requirement.message.removesuffix(")").rpartition(" (")
            if self.body.sizes.refutes(condition):
                fault = "this call always fails: " + message.format(*map(shown, values))
                problem = Problem(fault, self.span, "check the shapes and the integers that it passes")
                if condition is build.FALSE or requirement.error == "ValueError":
                    raise problem
                self.body.report.add(problem, "warning")  # as for a subscript of the caller's own
            for loop in self.body.loops:
                condition = build.either(build.apply("eq", longest(loop.start, loop.stop), 0), condition)
            place = self.body.origins.called(place)
            self.body.sizes.require(condition, requirement.error, f"in the call of {message}", values, place)

    def pass_origins(self) -> None:
        origins, by_name = self.body.origins, {old.name: new for old, new in self.arrays.items()}
        outside = {array.name for array in (*self.callee.arguments, *self.result_names)}
        for name, origin in self.callee.origins.items():
            if name in by_name and name not in outside:
                origins.arrays[by_name[name].name] = origin._replace(place=origins.called(origin.place))
        for site in self.callee.sites:
            reads = (node for node in walk.nodes(site.subscript) if isinstance(node, Read))
            array = by_name.get(site.array)  # its statement may be dead
            if array and all(read in self._done or read.array in self.arrays for read in reads):
                extent = array.shape[site.axis]
                subscript, place = self.expression(site.subscript), origins.called(site.place)
                origins.sites[site._replace(array=array.name, subscript=subscript, extent=extent, place=place)] = None

    def _shape(self, array: Array) -> tuple[Expr, ...]:
        extents = map(self.expression, array.shape)
        return tuple(one if isinstance(one, NamedSize) else self.body.sizes.extent(one, self.span) for one in extents)

    def _array(self, old: Array) -> Array:
        stem = f"{self.callee.name}_{old.name}"[:_LONGEST_STEM]
        self.arrays[old] = Array(self.result_names.get(old) or self.body.names.fresh(stem), old.type, self._shape(old))
        return self.arrays[old]

    def step(self, step: Step) -> Step:
        if not isinstance(step, For):
            return self._statement(step)
        start, stop = self._integer(step.start), self._integer(step.stop)
        counter = self.expression(step.counter)
        assert isinstance(counter, Counter)
        entries = [self._array(carry.entry) for carry in step.carries]
        test, body = tuple(map(self.step, step.test)), tuple(map(self.step, step.body))
        carries = tuple(
            Carry(self.arrays[carry.initial], entry, self.arrays[carry.exit], self._array(carry.final))
            for carry, entry in zip(step.carries, entries, strict=True)
        )
        return For(
            counter, start, stop, step.backwards, carries, body, test, step.condition and self.arrays[step.condition]
        )

    def _statement(self, statement: Statement) -> Statement:
        array, value = self._array(statement.array), self.expression(statement.value)
        self.body.budget.spend(self.span, 20)
        if isinstance(statement, Update):
            subscripts = tuple(map(self.expression, statement.subscripts))
            condition = self.expression(statement.condition)
            previous, loops = self.arrays[statement.previous], tuple(map(self._loop, statement.loops))
            return Update(array, previous, statement.op, loops, subscripts, value, condition, statement.checked)
        if isinstance(statement, Scan):
            statement = replace(statement, order=tuple((self._index(index), back) for index, back in statement.order))
        return replace(statement, array=array, indices=tuple(map(self._index, statement.indices)), value=value)

    def _index(self, index: Index) -> Index:
        if index not in self._done:
            clashes = index.name in self.body.names.roles
            self._done[index] = Index(self.body.names.fresh(index.name)) if clashes else index
        renamed = self._done[index]
        assert isinstance(renamed, Index)
        return renamed

    def _loop(self, loop: Loop) -> Loop:
        return Loop(self._index(loop.index), self._integer(loop.start), self._integer(loop.stop))

    def _integer(self, node: Expr) -> Expr:
        value = self.expression(node)
        is_safe = is_static(value) and Magnitudes((), self.body.sizes.scalars).risk(value) is Risk.NONE
        return self.body.sizes.tidy(value) if is_safe else value

    def expression(self, node: Expr) -> Expr:
        if node not in self._done:
            self.body.budget.spend(self.span)
            result: Expr
            match node:
                case Index():
                    result = self._index(node)
                case Counter():
                    result = Counter(self.body.names.fresh(node.name), *map(self._integer, (node.start, node.stop)))
                case NamedSize():
                    result = NamedSize(self.body.names.fresh(node.name), self.expression(node.value))
                case Read():
                    result = build.read(self.arrays[node.array], map(self.expression, node.subscripts), node.checked)
                case Reduce():
                    body, condition = self.expression(node.body), self.expression(node.condition)
                    rank = node.rank and self.expression(node.rank)
                    result = build.reduce(
                        node.op, list(map(self._loop, node.loops)), body, condition, rank, node.ordered
                    )
                case _:
                    result = walk.with_children(node, [self.expression(child) for child in node.children])
            self._done[node] = result
        return self._done[node]
