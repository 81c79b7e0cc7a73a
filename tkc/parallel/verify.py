"""The rules of `Phases` and of a `Program`, beyond those of `ir/verify.py`, which their statements keep too.

Slots
    They are distinct. Each is an input, which no statement writes, or an output. Every other array is written before it
    is read.
Nests
    A nest has one statement, or only definitions. Its parallel loops are loops of every statement, and their bounds
    depend on no index. So that iterations do not meet, a parallel index is a whole subscript of an update; a scan
    reads its own array at that index, and does not run along it; and a definition reads those before it in the nest
    at just their own indices.
Storage
    An update overwrites the array that it continues, so that is no slot, and nothing else reads it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tkc.ir.nodes import Array, Define, Kernel, Parameter, Read, Scan, Statement, Update
from tkc.ir.scopes import outer_indices
from tkc.ir.verify import place, require, verify_kernel
from tkc.ir.walk import arrays_in, expressions, inputs_of, loops_of, nodes
from tkc.parallel.program import LoopNest, Phases, Program


def verify_phases(phases: Phases) -> None:
    _verify_statements(phases.kernel, phases.slots, phases.statements)


def verify_program(program: Program) -> None:
    _verify_statements(program.kernel, program.slots, program.statements)
    readers = Counter(array for statement in program.statements for array in inputs_of(statement))
    for number, nest in enumerate(program.nests, 1):
        with place(f"kernel `{program.name}`, nest {number}"):
            _verify_nest(nest)
            for update in (one for one in nest.statements if isinstance(one, Update)):
                old = update.previous
                is_needed = old in program.slots or readers[old] > 1 or old in arrays_in(*expressions(update))
                require(not is_needed, f"it overwrites `{old.name}`, which is still needed")


def _verify_statements(kernel: Kernel, slots: Mapping[Array, str], statements: Sequence[Statement]) -> None:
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
                require(index in statement.subscripts, f"the iterations of `{index.name}` may write one element")
            elif isinstance(statement, Scan):
                axis = statement.indices.index(index)
                is_apart = index not in dict(statement.order) and all(one.subscripts[axis] is index for one in reads)
                require(is_apart, f"the iterations of `{index.name}` depend on each other")
        for read in reads if is_fusable else ():
            is_own = read.subscripts == writers[read.array].indices and read.free <= set(
                writers[statement.array].indices
            )
            require(is_own, f"`{statement.array.name}` reads `{read.array.name}` where another iteration writes it")
