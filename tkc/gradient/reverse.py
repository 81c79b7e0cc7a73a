"""Reverse mode: the adjoint of a kernel is another kernel. Each read becomes an update of its array's cotangent.

    y[i] = sum[k](x[i + k] * w[k])          dx[i + k] += dy[i] * w[k];  dw[k] += dy[i] * x[i + k]

Precondition: the kernel is desugared, and has a float argument and a float result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tkc.gather.ranges import Prover
from tkc.gather.rewrite import gather
from tkc.gradient.cancellations import with_cancellations_marked
from tkc.gradient.expressions import Contribution, contributions
from tkc.gradient.flows import Flow
from tkc.gradient.linear import Derivative, Linear, Objective, Scale
from tkc.gradient.loops import StepAdjoint, reversed_loop
from tkc.gradient.min_max import tie_break
from tkc.gradient.normalisers import normalisers
from tkc.gradient.products import scattered_factors
from tkc.gradient.rules import has_symmetric_slopes, varying_arrays
from tkc.gradient.scans import reversed_scan
from tkc.gradient.second import hessian_products
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.footprints import box_of, covers, in_order, is_injective, stash, stride_along
from tkc.ir.nodes import Array, Carry, Define, Expr, For, Kernel, Parameter, Scan, Step, Update, arrays_of, floats
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.storage import tabulated
from tkc.ir.types import INT
from tkc.ir.walk import arrays_in, inputs_of, invariants_of, is_fixed, loops_of, map_statements, needed_for, substitute


def reverse_mode(kernel: Kernel) -> Derivative:
    """A cotangent for each float result follows the arguments. The results are the float arguments' gradients."""
    arguments, results, names = floats(kernel.arguments), floats(kernel.results), Names(kernel)
    arguments = list(kernel.by) if isinstance(kernel, Objective) else arguments
    cotangents = [names.array(f"d{result.name}", result.type, result.shape) for result in results]
    gradients = [names.array(f"d{argument.name}", argument.type, argument.shape) for argument in arguments]

    # The Hessian is symmetric, so an adjoint's gradient by the original's arguments is its tangent along the
    # cotangents. Only forward mode tells the zeros at a pole apart. The other arguments enter linearly.
    is_symmetric = isinstance(kernel, Derivative) and kernel.gradients == kernel.results and kernel.is_symmetric
    curved = len(results) if is_symmetric else 0
    sweep = _Sweep(kernel, names, varying_arrays(kernel.statements, arguments[curved:]))
    if curved:
        directions = dict(zip(arguments[:curved], cotangents, strict=True))
        sweep.statements += hessian_products(kernel, names, directions, gradients[:curved])
    for result, cotangent in zip(results, cotangents, strict=True):
        sweep.add_whole(result, _Cotangent(cotangent, tainted=False, is_one=isinstance(kernel, Objective)))
    recording = sweep.transpose_all(kernel.statements)
    for argument, gradient in zip(arguments[curved:], gradients[curved:], strict=True):
        sweep.accumulate(argument, gradient)

    derived = Derivative(
        name=f"{kernel.name}_vjp",
        doc=f"The adjoint of {kernel.name}.",
        parameters=(*kernel.parameters, *map(Parameter, cotangents)),
        sizes=kernel.sizes,
        requirements=kernel.requirements,
        statements=(*recording, *sweep.statements),
        results=tuple(gradients),
        stored_shapes=kernel.stored_shapes,
        gradients=tuple(gradients),
        is_symmetric=has_symmetric_slopes(kernel.statements),
        transposed=frozenset(arrays_of(sweep.statements)),
        recording=tuple(recording),
    )
    return replace(derived, statements=tuple(needed_for(gradients, derived.statements)))


def gather_transposed(adjoint: Derivative) -> Kernel:
    return gather(adjoint, derived=adjoint.transposed)


def ready_to_reverse(adjoint: Kernel) -> Kernel:
    """An adjoint whose Hessian may be asymmetric is transposed as any kernel is, so its poles need marks."""
    if not isinstance(adjoint, Derivative) or adjoint.is_symmetric:
        return adjoint
    gradients = dict(zip(adjoint.gradients, floats(adjoint.arguments), strict=False))
    return replace(adjoint, statements=tuple(with_cancellations_marked(adjoint.statements, gradients, Names(adjoint))))


def with_updates_unshadowed(adjoint: Kernel) -> Kernel:
    """An update repeats the argmin that its loop came from, with the same index, so that `gather` can recognise it."""
    statements = map_statements(adjoint.statements, lambda one: one if isinstance(one, Define) else unshadowed(one))
    return replace(adjoint, statements=statements)


def single_entry(kernel: Kernel, result: Array) -> Kernel | None:
    """The kernel of one entry of a result that is defined from the arguments alone. Its position follows them."""
    statement = next((one for one in kernel.statements if isinstance(one, Define) and one.array == result), None)
    if not (statement and set(inputs_of(statement)) <= set(kernel.arguments) and result.shape and result.type.is_float):
        return None
    names = Names(kernel)
    position = [names.array(f"{index.name}_at", INT, ()) for index in statement.indices]
    at = {index: build.read(array) for index, array in zip(statement.indices, position, strict=True)}
    entry = Define(replace(result, shape=()), (), substitute(statement.value, at))
    parameters = (*kernel.parameters, *map(Parameter, position))
    name = f"{kernel.name}_entry"
    return replace(kernel, name=name, parameters=parameters, statements=(entry,), results=(entry.array,))


@dataclass(frozen=True)
class _Cotangent:
    array: Array
    tainted: bool
    is_one: bool = False

    def at(self, subscripts: Sequence[Expr], checked: bool = False) -> Linear:
        if self.is_one:
            return Linear(build.const(1, self.array.type))
        return Linear(build.read(self.array, subscripts, checked), self.tainted)


@dataclass
class _Sweep:
    """Visits the statements from last to first, and writes an array's cotangent once all its readers are done.

    In a loop it adds each part at once instead, so that nothing reads a version that has since been overwritten.
    """

    kernel: Kernel
    names: Names
    varying: set[Array]
    is_in_loop: bool = False
    statements: list[Step] = field(default_factory=list)
    wholes: dict[Array, _Cotangent] = field(default_factory=dict)  # the cotangents that parts are added to
    parts: dict[Array, list[Contribution]] = field(default_factory=dict)
    restored: dict[Array, Array] = field(default_factory=dict)  # as in `LoopAdjoint`
    written_once: set[Array] = field(default_factory=set)  # assignments whose entries had no derivative before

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

    def is_reached(self, array: Array) -> bool:
        return array in self.varying and (array in self.parts or array in self.wholes)

    def cotangent_of(self, array: Array) -> _Cotangent:
        """All that the array has been given so far."""
        if array in self.parts or array not in self.wholes:
            self.wholes[array] = self.accumulate(array, self.names.like(array, f"d{array.name}"))
        return self.wholes[array]

    def transpose_all(self, steps: Sequence[Step]) -> list[Step]:
        """Gives the steps with the logs that their loops must keep."""
        recording: list[Step] = []
        for step in reversed(steps):
            recording += reversed(self.transpose(step))
            self.add_up()
        return recording[::-1]

    def add_up(self) -> None:
        for array in list(self.parts) if self.is_in_loop else ():
            self.cotangent_of(array)

    def transpose(self, statement: Step) -> list[Step]:
        if isinstance(statement, For):
            return self.transpose_loop(statement)
        if not self.is_reached(array := statement.array):
            return [statement]
        if isinstance(statement, Update) and statement.op == "set" and not is_injective(statement):
            ordered = in_order(statement, self.names)  # only the last step to set an entry counts
            self.varying |= varying_arrays([ordered], self.varying)
            return self.transpose(ordered)
        cotangent = self.cotangent_of(array)
        match statement:
            case Define():
                self.transpose_definition(statement, Flow(loops_of(statement), (), cotangent.at(statement.indices)))
            case Scan():
                carried = self.names.array(f"d{array.name}_scan", array.type, array.shape)
                steps, parts = reversed_scan(
                    statement,
                    cotangent.at(statement.indices),
                    carried,
                    self.varying,
                    Prover.of(self.kernel),
                    self.names,
                )
                self.statements += steps
                self.add_parts(parts)
            case Update():
                self.transpose_update(statement, cotangent)
        return [statement]

    def transpose_loop(self, loop: For) -> list[Step]:
        """The cotangents of its carries go back through it, and those of what it only reads add up over it."""
        if not any(self.is_reached(carry.final) for carry in loop.carries):
            return [loop]
        step, cotangents = _Sweep(self.kernel, self.names, self.varying, is_in_loop=True), []
        step.written_once = {
            one.exit for one in loop.carries if one.initial not in self.varying and _is_set_once(one, loop)
        }
        invariants = (Carry(array, array, array, array) for array in invariants_of(loop))
        carries = [carry for carry in (*invariants, *loop.carries) if carry.entry in self.varying]
        for carry in carries:
            entry = self.names.like(carry.final, f"d{carry.final.name}_now")
            cotangents.append(Carry(self.cotangent_of(carry.final).array, entry, entry, entry))
            step.add_whole(carry.exit, _Cotangent(entry, tainted=True))
        step.add_up()
        recording = step.transpose_all(loop.body)
        exits = [step.cotangent_of(carry.entry).array for carry in carries]
        cotangents = [replace(cotangent, exit=exit_) for cotangent, exit_ in zip(cotangents, exits, strict=True)]
        adjoint = reversed_loop(
            loop, StepAdjoint([*recording, *step.statements], cotangents, step.restored), self.kernel, self.names
        )
        self.statements += adjoint.steps
        self.restored |= adjoint.restored
        for carry, final in zip(carries, adjoint.finals, strict=True):
            del self.wholes[carry.final]
            if carry.initial in self.varying:
                self.add_whole(carry.initial, _Cotangent(final, tainted=True))
        return adjoint.recording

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
        reads_itself = update.previous in arrays_in(update.value)
        if self.is_in_loop and reads_itself and not covers(update) and (box := box_of(update)):
            steps, read = stash(update, box, flow.cotangent.value, f"d{update.array.name}_part", self.names)
            self.statements += steps
            flow = flow.carrying(replace(flow.cotangent, value=read))
        if update.op == "sum" or update.array in self.written_once:
            self.add_whole(update.previous, cotangent)
        elif update.op == "set":
            return self.transpose_assignment(update, flow, cotangent)
        elif update.op == "prod":
            factors, axes = scattered_factors(update, self.names), self.names.axes(update.array)
            self.statements += factors.statements
            flow = flow.carrying(Scale(factors.of_factor, singular=False).pull(flow.cotangent))
            scaled = Scale(build.read(factors.of_previous, axes), singular=False).pull(cotangent.at(axes))
            existing = Flow(build.loops_over(update.array, axes), (), scaled)
            self.add_parts([Contribution(build.read(update.previous, axes), existing)])
        elif self.is_in_loop and not covers(update) and (box := box_of(update)):
            ties = tie_break(update, self.names, box)
            self.statements += ties.statements
            is_beaten = build.apply("not", ties.existing_wins(update.subscripts, update.checked))
            assignment = replace(update, op="set", condition=build.all_of([update.condition, is_beaten]))
            return self.transpose_assignment(assignment, flow.where(ties.wins), cotangent)
        else:
            ties, axes = tie_break(update, self.names), self.names.axes(update.array)
            self.statements += ties.statements
            flow = flow.where(ties.wins)
            existing = Flow(build.loops_over(update.array, axes), (ties.existing_wins(axes),), cotangent.at(axes))
            self.add_parts([Contribution(build.read(update.previous, axes), existing)])
        self.add_parts(contributions(update.value, flow, self.varying, self.stored))

    def transpose_assignment(self, update: Update, flow: Flow, cotangent: _Cotangent) -> None:
        """The entries that it sets pass their cotangent to its value, and none to what they held before."""
        parts = contributions(update.value, flow, self.varying, self.stored)
        self.add_parts(part for part in parts if part.target.array != update.previous)
        self.add_up()
        if update.previous in self.varying:
            cleared, zero = (
                self.names.like(cotangent.array, f"d{update.previous.name}"),
                build.const(0, update.array.type),
            )
            self.statements.append(replace(update, array=cleared, previous=cotangent.array, value=zero))
            self.add_whole(update.previous, _Cotangent(cleared, tainted=True))
            self.add_parts(part for part in parts if part.target.array == update.previous)


def _is_set_once(carry: Carry, loop: For) -> bool:
    """Whether all that the loop does to the array is to set entries, and other ones in each step."""
    for update in loop.body:
        if isinstance(update, Update) and (update.op, update.previous, update.array) == (
            "set",
            carry.entry,
            carry.exit,
        ):
            strides = ((one, stride_along(one, loop.counter)) for one in update.subscripts)
            return any(
                stride and is_fixed(simplify_int(build.sub(one, build.mul(stride, loop.counter))))
                for one, stride in strides
            )
    return False
