"""The rules of `Phases` and of a `Program`, beyond those of `ir/verify.py`, which their statements keep too.

Slots
    They are distinct. Each is an input, which no statement writes, or an output. Every other array is written before it
    is read.
Nests
    A nest has one statement, or only definitions. Its parallel loops are loops of every statement, and their bounds
    depend on no index. So that iterations do not meet, a parallel index alone moves a subscript of an update; a scan
    reads its own array at that index, and does not run along it; and a definition reads those before it in the nest
    at just their own indices.
Storage
    An update or a loop overwrites the arrays that it continues, as `ir/overwrites.py` describes. None is a slot.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tkc.ir.footprints import may_overwrite_early, owns_entries
from tkc.ir.nodes import Array, Define, For, Kernel, Parameter, Read, Scan, Step, Update, outputs_of
from tkc.ir.scopes import outer_indices
from tkc.ir.verify import place, require, verify_kernel
from tkc.ir.walk import expressions, inputs_of, invariants_of, loops_of, nodes
from tkc.parallel.program import LoopNest, Phases, Program, nests_in


def verify_phases(phases: Phases) -> None:
    _verify_statements(phases.kernel, phases.slots, phases.statements)


def verify_program(program: Program) -> None:
    _verify_statements(program.kernel, program.slots, program.statements)
    for number, nest in enumerate(nests_in(program.nests), 1):
        with place(f"kernel `{program.name}`, nest {number}"):
            _verify_nest(nest)
    with place(f"kernel `{program.name}`, storage"):
        _verify_storage(program.statements, program.slots)


def _verify_storage(steps: Sequence[Step], kept: Collection[Array], entries: Iterable[Array] = ()) -> None:
    last_uses = {array: number for number, step in enumerate(steps) for array in inputs_of(step)}
    own = {*entries, *(array for step in steps for array in outputs_of(step))}
    for number, step in enumerate(steps):
        overwritten: list[tuple[Array, bool]] = []  # each with whether the step still reads it
        if isinstance(step, Update):
            overwritten = [(step.previous, may_overwrite_early(step))]
        elif isinstance(step, For):
            initials, exits = [carry.initial for carry in step.carries], {carry.exit for carry in step.carries}
            read = invariants_of(step)
            overwritten = [(array, array in read or initials.count(array) > 1) for array in initials]
            require(len(exits) == len(initials) and exits.isdisjoint(read), "an exit is not its carry's own")
            _verify_storage(step.body, exits, (carry.entry for carry in step.carries))
        for old, is_read in overwritten:
            is_needed = is_read or old in kept or old not in own or last_uses[old] > number
            require(not is_needed, f"it overwrites `{old.name}`, which is still needed")


def _verify_statements(kernel: Kernel, slots: Mapping[Array, str], statements: Sequence[Step]) -> None:
    with place(f"kernel `{kernel.name}`, slots"):
        require(len(set(slots.values())) == len(slots), "two arrays have one slot")
    given = [*kernel.arguments, *(array for array, slot in slots.items() if slot.startswith("cot:"))]
    inputs = dict.fromkeys(given)
    outputs = tuple(array for array in slots if array not in inputs)
    parameters = tuple(map(Parameter, inputs))
    verify_kernel(replace(kernel, parameters=parameters, statements=tuple(statements), results=outputs))


def _verify_nest(nest: LoopNest) -> None:
    require(nest.statements, "it has no statement")
    is_fusable = all(isinstance(statement, Define) for statement in nest.statements)
    require(is_fusable or len(nest.statements) == 1, "it fuses an update or a scan")
    writers = {one.array: one for one in nest.statements if not isinstance(one, Update)}
    for statement in nest.statements:
        reads = [node for node in nodes(*expressions(statement)) if isinstance(node, Read) and node.array in writers]
        for loop in nest.parallel:
            index = loop.index
            require(loop in loops_of(statement), f"`{statement.array.name}` lacks the parallel loop `{index.name}`")
            require(not outer_indices(loop), f"the bounds of the parallel loop `{index.name}` depend on an index")
            if isinstance(statement, Update):
                require(owns_entries(statement, loop), f"the iterations of `{index.name}` may write one element")
            elif isinstance(statement, Scan):
                axis = statement.indices.index(index)
                is_apart = index not in dict(statement.order) and all(one.subscripts[axis] is index for one in reads)
                require(is_apart, f"the iterations of `{index.name}` depend on each other")
        for read in reads if is_fusable else ():
            is_own = read.subscripts == writers[read.array].indices and read.free <= set(
                writers[statement.array].indices
            )
            require(is_own, f"`{statement.array.name}` reads `{read.array.name}` where another iteration writes it")
