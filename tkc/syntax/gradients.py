"""`dx = grad(e, x)`: the adjoint of the steps from `x` to `e`, spliced in as ordinary statements.

    e[i] = sin(x[i])                e[i] = sin(x[i])
    dx = grad(e, x)                 dx[i] = cos(x[i])

A line leaves placeholders. They are filled in once the kernel is whole, since its results and its loops' states decide
which temporaries may be stored; and before it is inlined anywhere, so that its parameters are independent.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tkc.diagnostics import Note, Problem, Span, counted
from tkc.gradient.cancellations import with_cancellations_marked
from tkc.gradient.linear import Objective, is_harmless
from tkc.ir import build, walk
from tkc.ir.nodes import (
    Apply,
    Array,
    Define,
    Expr,
    For,
    Kernel,
    Parameter,
    Read,
    Statement,
    Step,
    arrays_of,
    outputs_of,
)
from tkc.ir.scopes import Names
from tkc.ir.storage import is_storable
from tkc.ir.types import INT, Kind
from tkc.pipeline import PassRunner, adjoint, prepared
from tkc.syntax import operations, tree
from tkc.syntax.body import Body, Gradient
from tkc.syntax.calls import check_targets, receive

USAGE = "write `dx = grad(e, x)` or `dx, dy = grad(e, x, y)`, with the names of whole arrays"


def check_grad(targets: Sequence[tree.Name], call: tree.Call, body: Body) -> None:
    if len(call.arguments) < 2:
        raise Problem("`grad` takes a real array, and the arrays to differentiate it by", call.span, USAGE)
    written, *variables = call.arguments
    if len(targets) != len(variables):
        raise Problem(f"this `grad` has {counted(len(variables), 'result')}, not {len(targets)}", call.span, USAGE)
    check_targets(targets, body)
    objective, by = _objective(written, body), [_variable(node, body) for node in variables]
    gradients = {}
    for target, variable, node in zip(targets, by, variables, strict=True):
        is_new = target.text not in body.names.arrays
        name = body.version_name(target.text) if is_new else body.names.fresh(f"d{variable.name}")
        placeholder = replace(variable, name=name)
        body.statements.append(Define(placeholder, body.indices_for(variable.shape), build.const(0, variable.type)))
        gradients[placeholder] = Gradient(objective, variable, written, node)
    body.gradients |= gradients
    for target, placeholder in zip(targets, gradients, strict=True):
        receive(target, placeholder, call, body)


def _objective(node: tree.Node, body: Body) -> Array:
    if isinstance(node, tree.Name) and node.text in body.names.arrays:
        array = body.drafter().array(node, body.scope)
    else:
        value = body.scalar(node)
        array = body.temporary("objective", (), build.cast(value, operations.stored(value.type, body.precision)))
    if array.type.kind is not Kind.REAL:
        advice = "take `real(e)` or `abs2(e)` first" if array.type.is_float else "only real values have gradients"
        raise Problem(
            f"`grad` needs a real value, but this is {operations.KIND_NAMES[array.type.kind]}", node.span, advice
        )
    return array


def _variable(node: tree.Node, body: Body) -> Array:
    if not isinstance(node, tree.Name):
        raise Problem("`grad` differentiates by whole arrays", node.span, USAGE)
    if body.drafter().table(node, body.scope):
        raise Problem(f"`{node.text}` is a const, so it has no gradient", node.span, "copy it into an array first")
    is_integer = node.text in body.names.integers
    if is_integer or not (array := body.drafter().array(node, body.scope)).type.is_float:
        advice = "make a real copy of it, and compute from that"
        raise Problem(f"`{node.text}` is neither real nor complex, so it has no gradient", node.span, advice)
    return array


def with_gradients(kernel: Kernel, body: Body) -> Kernel:
    if not body.gradients:
        return kernel
    return replace(kernel, statements=tuple(_Splicer(kernel, body).block(kernel.statements, [], ())))


class _Splicer:
    def __init__(self, kernel: Kernel, body: Body) -> None:
        self.kernel, self.body, self.names = kernel, body, Names(kernel)
        self.made_from = walk.sources(kernel.statements)
        self.made_from |= {array: [one.of, one.by] for array, one in body.gradients.items() if array in self.made_from}
        self.places = {array: place for place, array in enumerate(kernel.arrays)}

    def block(self, steps: Sequence[Step], earlier: Sequence[Step], loops: tuple[For, ...]) -> list[Step]:
        """`earlier` are the steps outside it that it can read."""
        done: list[Step] = []
        filled: set[Array] = set()
        for step in steps:
            if isinstance(step, For):
                done.append(replace(step, body=tuple(self.block(step.body, [*earlier, *done], (*loops, step)))))
            elif not (first := self.body.gradients.get(step.array)):
                done.append(step)
            elif step.array not in filled:
                line = {
                    array: one
                    for array, one in self.body.gradients.items()
                    if one.of == first.of and one.written_of is first.written_of and array in self.made_from
                }
                filled.update(line)
                for one in line.values():
                    self.check(one, [*earlier, *done], loops)
                for group in _independent_groups(line, [*earlier, *done]):
                    done += self.transposed(first.of, group, [*earlier, *done], first.written_of.span)
        return done

    def check(self, gradient: Gradient, earlier: Sequence[Step], loops: Sequence[For]) -> None:
        made_from, span = walk.sources(earlier), gradient.written_by.span
        needed = set(walk.reachable([gradient.of], lambda array: made_from.get(array, ())))
        of = f"`{gradient.written_of.text}`" if isinstance(gradient.written_of, tree.Name) else "the value"
        assert isinstance(gradient.written_by, tree.Name)
        by = gradient.written_by.text
        for loop in loops:
            is_outside = gradient.by not in arrays_of([loop])
            carried = {carry.entry for carry in loop.carries} & needed
            if is_outside and carried & walk.dependents([gradient.by], self.made_from):
                message = f"{of} depends on `{by}` through the state of this loop, and `grad` sees only one step"
                advice = f"for the derivative within a step, copy `{by}` in it and use the copy; "
                advice += "for the whole one, move `grad` after the loop"
                raise Problem(message, span, advice)
        if gradient.by in needed:
            return
        notes = [Note("it is differentiated here", gradient.written_of.span)]
        if self.places[gradient.by] > self.places[gradient.of]:
            advice = f"`grad` is by the current value of `{by}`: move it above that assignment"
            raise Problem(f"`{by}` was assigned after {of}", span, advice, notes)
        raise Problem(f"{of} does not depend on `{by}`", span, f"its gradient is 0: leave `{by}` out", notes)

    def transposed(self, of: Array, group: Mapping[Array, Array], earlier: Sequence[Step], span: Span) -> list[Step]:
        """`group` has the array that each gradient is by."""
        objective, runner = self.objective(of, list(group.values()), earlier), PassRunner()
        runner.switches = replace(runner.switches, debug=False)  # it may use the counters of the loops around it
        derived = adjoint(prepared(objective, runner), runner)
        assert derived
        gradients = dict(zip(derived.results, objective.by, strict=True))
        steps = with_cancellations_marked(_with_constants_folded(derived.statements), gradients, Names(derived))
        steps = list(self.renamed(steps, dict(zip(derived.results, group, strict=True)), earlier))
        self.body.budget.spend(span, len(earlier) + 20 * len(list(walk.nodes(*walk.all_expressions(steps)))))
        for taken in (self.names.taken, self.names.values, self.body.names.taken):
            taken.update(replace(self.kernel, statements=tuple(steps)).names)
        self.body.origins.add_statements(steps, [array.name for array in group], span)
        return steps

    def objective(self, of: Array, by: Sequence[Array], earlier: Sequence[Step]) -> Objective:
        """A kernel of its own. It has the arrays that are too large to store as formulas, and the others as given."""
        kernel, varying = self.kernel, walk.dependents(by, walk.sources(earlier)) - set(by)
        steps = [
            step
            for step in earlier
            if not varying.isdisjoint(outputs_of(step))
            or (isinstance(step, Define) and step.array not in by and not is_storable(step.array.shape, kernel))
        ]
        axes = self.names.axes(of)
        total = Array(self.names.value(f"{of.name}_total"), of.type, ())
        steps.append(Define(total, (), build.reduce("sum", build.loops_over(of, axes), build.read(of, axes))))
        steps = walk.needed_for([total], steps)
        own = set(arrays_of(steps))
        given = [*kernel.arguments, *by, *(one for step in steps for one in walk.inputs_of(step) if one not in own)]
        # Unused parameters tell the passes which shapes may be stored, and which names are taken.
        given += (self.names.like(array) for array in (*kernel.results, *kernel.states))
        inner = replace(kernel, parameters=tuple(map(Parameter, dict.fromkeys(given))), statements=tuple(steps))
        reserved = (Parameter(Array(name, INT, (build.ZERO,))) for name in sorted(self.names.values - inner.names))
        parameters = (*inner.parameters, *reserved)
        return Objective(
            kernel.name, "", parameters, kernel.sizes, kernel.requirements, tuple(steps), (total,), by=tuple(by)
        )

    def renamed(self, steps: Sequence[Step], new: dict[Array, Array], earlier: Sequence[Step]) -> Iterator[Step]:
        """Without those that the kernel has already, and with names of the kernel's for the others."""
        existing = set(earlier)
        for step in steps:
            if walk.with_arrays_renamed(step, new) in existing:
                continue
            for array in arrays_of([step]):
                new.setdefault(array, replace(array, name=self.body.names.fresh(array.name)))
            yield walk.with_arrays_renamed(step, new)


def _with_constants_folded(steps: Sequence[Step]) -> Sequence[Step]:
    """The cotangent of a sum's terms is a number, which need not be stored, and which cancels no pole."""
    constants: dict[Array, Expr] = {}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and not node.checked:
            return constants.get(node.array, node)
        is_plain = isinstance(node, Apply) and node.op == "mulz" and any(map(is_harmless, node.args))
        return build.mul(*node.children) if is_plain else node

    def folded(statement: Statement) -> Statement:
        statement = walk.map_expressions(statement, lambda root: walk.rewrite(root, rule))
        if isinstance(statement, Define) and is_harmless(statement.value):
            constants[statement.array] = statement.value
        return statement

    return walk.map_statements(steps, folded)


def _independent_groups(line: Mapping[Array, Gradient], earlier: Sequence[Step]) -> Iterator[dict[Array, Array]]:
    """One adjoint serves all the arrays that are not made from one another."""
    made_from, left = walk.sources(earlier), {array: one.by for array, one in line.items()}
    while left:
        varying = {made for by in left.values() for made in walk.dependents([by], made_from) - {by}}
        later = {made for step in earlier if not varying.isdisjoint(outputs_of(step)) for made in outputs_of(step)}
        group = {array: by for by, array in {by: array for array, by in left.items() if by not in later}.items()}
        yield group
        left = {array: by for array, by in left.items() if array not in group}
