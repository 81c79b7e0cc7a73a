"""Reverse mode: the adjoint of a kernel is another kernel. Each read becomes an update of its array's cotangent.

    y[i] = sum[k](x[i + k] * w[k])          dx[i + k] += dy[i] * w[k];  dw[k] += dy[i] * x[i + k]

Precondition: the kernel is desugared, and has a float argument and a float result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tkc.gather.ranges import Prover
from tkc.gather.rewrite import gather
from tkc.gradient.expressions import Contribution, contributions
from tkc.gradient.flows import Flow
from tkc.gradient.linear import Derivative, Linear, Scale
from tkc.gradient.min_max import tie_break
from tkc.gradient.normalisers import normalisers
from tkc.gradient.rules import varying_nodes
from tkc.gradient.scans import reversed_scan
from tkc.gradient.second import hessian_products
from tkc.ir import build
from tkc.ir.nodes import Array, Define, Expr, Kernel, Parameter, Scan, Statement, Update, floats
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.storage import tabulated
from tkc.ir.types import INT
from tkc.ir.walk import inputs_of, loops_of, needed_for, substitute


def reverse_mode(kernel: Kernel) -> Derivative:
    """A cotangent for each float result follows the arguments. The results are the float arguments' gradients."""
    arguments, results, names = floats(kernel.arguments), floats(kernel.results), Names(kernel)
    cotangents = [names.array(f"d{result.name}", result.type, result.shape) for result in results]
    gradients = [names.array(f"d{argument.name}", argument.type, argument.shape) for argument in arguments]

    # The Hessian is symmetric, so an adjoint's gradient by the original's arguments is its tangent along the
    # cotangents. Only forward mode tells the zeros at a pole apart. The other arguments enter linearly.
    curved = len(results) if isinstance(kernel, Derivative) and kernel.gradients == kernel.results else 0
    sweep = _Sweep(kernel, names, _varying_arrays(kernel, arguments[curved:]))
    if curved:
        directions = dict(zip(arguments[:curved], cotangents, strict=True))
        sweep.statements += hessian_products(kernel, names, directions, gradients[:curved])
    for result, cotangent in zip(results, cotangents, strict=True):
        sweep.add_whole(result, _Cotangent(cotangent, tainted=False))
    for statement in reversed(kernel.statements):
        sweep.transpose(statement)
    for argument, gradient in zip(arguments[curved:], gradients[curved:], strict=True):
        sweep.accumulate(argument, gradient)

    derived = Derivative(
        name=f"{kernel.name}_vjp",
        doc=f"The adjoint of {kernel.name}.",
        parameters=(*kernel.parameters, *map(Parameter, cotangents)),
        sizes=kernel.sizes,
        requirements=kernel.requirements,
        statements=(*kernel.statements, *sweep.statements),
        results=tuple(gradients),
        gradients=tuple(gradients),
        transposed=frozenset(statement.array for statement in sweep.statements),
    )
    return replace(derived, statements=tuple(needed_for(gradients, derived.statements)))


def gather_transposed(adjoint: Derivative) -> Kernel:
    return gather(adjoint, derived=adjoint.transposed)


def with_updates_unshadowed(adjoint: Kernel) -> Kernel:
    """An update repeats the argmin that its loop came from, with the same index, so that `gather` can recognise it."""
    statements = (one if isinstance(one, Define) else unshadowed(one) for one in adjoint.statements)
    return replace(adjoint, statements=tuple(statements))


def single_entry(kernel: Kernel, result: Array) -> Kernel | None:
    """The kernel of one entry of a result that is defined from the arguments alone. Its position follows them."""
    statement = next(statement for statement in kernel.statements if statement.array == result)
    is_direct = set(inputs_of(statement)) <= set(kernel.arguments)
    if not (isinstance(statement, Define) and is_direct and result.shape and result.type.is_float):
        return None
    names = Names(kernel)
    position = [names.array(f"{index.name}_at", INT, ()) for index in statement.indices]
    at = {index: build.read(array) for index, array in zip(statement.indices, position, strict=True)}
    entry = Define(replace(result, shape=()), (), substitute(statement.value, at))
    parameters = (*kernel.parameters, *map(Parameter, position))
    name = f"{kernel.name}_entry"
    return replace(kernel, name=name, parameters=parameters, statements=(entry,), results=(entry.array,))


def _varying_arrays(kernel: Kernel, arguments: Iterable[Array]) -> set[Array]:
    varying = set(arguments)
    for statement in kernel.statements:
        continues = isinstance(statement, Update) and statement.previous in varying
        if continues or statement.value in varying_nodes(statement.value, varying):
            varying.add(statement.array)
    return varying


@dataclass(frozen=True)
class _Cotangent:
    array: Array
    tainted: bool

    def at(self, subscripts: Sequence[Expr], checked: bool = False) -> Linear:
        return Linear(build.read(self.array, subscripts, checked), self.tainted)


@dataclass
class _Sweep:
    """Visits the statements from last to first, and writes an array's cotangent once all its readers are done."""

    kernel: Kernel
    names: Names
    varying: set[Array]
    statements: list[Statement] = field(default_factory=list)
    wholes: dict[Array, _Cotangent] = field(default_factory=dict)  # the cotangents that parts are added to
    parts: dict[Array, list[Contribution]] = field(default_factory=dict)

    def add_parts(self, parts: Iterable[Contribution]) -> None:
        for part in parts:
            self.parts.setdefault(part.target.array, []).append(part)

    def add_whole(self, array: Array, cotangent: _Cotangent) -> None:
        if self.wholes.setdefault(array, cotangent) != cotangent:
            self.add_parts([self.as_part(array, cotangent)])

    def as_part(self, array: Array, cotangent: _Cotangent) -> Contribution:
        axes = self.names.axes(array)
        return Contribution(build.read(array, axes), Flow(build.loops_over(array, axes), (), cotangent.at(axes)))

    def accumulate(self, array: Array, gradient: Array) -> _Cotangent:
        """Write the sum of all that `array` has been given."""
        parts = sorted(self.parts.pop(array, []), key=lambda part: part.depends_on_data)  # gathers merge if adjacent
        whole = self.wholes.pop(array, None)
        if whole and not parts:
            parts, whole = [self.as_part(array, whole)], None
        versions = [self.names.array(f"{gradient.name}_{n}", array.type, array.shape) for n in range(len(parts))]
        versions.append(gradient)
        if whole:
            versions[0] = whole.array
        else:
            self.statements.append(self.names.filled(versions[0]))
        self.statements += [part.update(versions[n + 1], versions[n]) for n, part in enumerate(parts)]
        tainted = any(part.flow.cotangent.tainted or part.may_be_skipped for part in parts)
        return _Cotangent(gradient, tainted or bool(whole and whole.tainted))

    def stored(self, flow: Flow) -> Flow:
        value = build.select(build.all_of(flow.conditions), flow.cotangent.value, 0)
        if not (table := tabulated(value, flow.loops, "dpart", self.kernel, self.names)):
            return flow
        self.statements.append(table[0])
        return flow.carrying(replace(flow.cotangent, value=table[1]))

    def transpose(self, statement: Statement) -> None:
        array = statement.array
        if array not in self.varying or (array not in self.parts and array not in self.wholes):
            return
        if array in self.parts:
            cotangent = self.accumulate(array, self.names.array(f"d{array.name}", array.type, array.shape))
        else:
            cotangent = self.wholes[array]
        match statement:
            case Define():
                self.transpose_definition(statement, Flow(loops_of(statement), (), cotangent.at(statement.indices)))
            case Scan():
                carried = self.names.array(f"d{array.name}_scan", array.type, array.shape)
                scan, parts = reversed_scan(
                    statement, cotangent.at(statement.indices), carried, self.varying, Prover.of(self.kernel)
                )
                self.statements.append(scan)
                self.add_parts(parts)
            case Update():
                self.transpose_update(statement, cotangent)

    def transpose_definition(self, statement: Define, flow: Flow) -> None:
        scales = normalisers(statement)
        others = self.varying - {read.array for read in scales} if scales else self.varying
        self.add_parts(contributions(statement.value, flow, others, self.stored))
        for read, factors in scales.items():
            cotangent = flow.cotangent
            for factor in (*factors, build.const(-1, read.type)):
                cotangent = Scale(factor).pull(cotangent)
            self.add_parts(contributions(read, flow.carrying(cotangent), self.varying))

    def transpose_update(self, update: Update, cotangent: _Cotangent) -> None:
        flow = Flow(update.loops, (), cotangent.at(update.subscripts, update.checked)).where(update.condition)
        if update.op == "sum":
            self.add_whole(update.previous, cotangent)
        else:
            ties, axes = tie_break(update, self.names), self.names.axes(update.array)
            self.statements += ties.statements
            flow = flow.where(ties.wins)
            existing = Flow(build.loops_over(update.array, axes), (ties.existing_wins(axes),), cotangent.at(axes))
            self.add_parts([Contribution(build.read(update.previous, axes), existing)])
        self.add_parts(contributions(update.value, flow, self.varying, self.stored))
