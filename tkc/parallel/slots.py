"""Puts the phases of a program together from kernels, and names their inputs and outputs as the runtime does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tkc.ir.nodes import Array, Kernel, Step, arrays_of, floats, outputs_of
from tkc.ir.walk import fresh_name, needed_for, with_arrays_renamed
from tkc.parallel.program import Phases


def value(kernel: Kernel) -> Phases:
    return Phases(kernel, _own_slots(kernel), kernel.statements)


def value_and_gradients(kernel: Kernel, gathered: Kernel, adjoint: Kernel) -> Phases:
    """`gathered` computes the value. What the adjoint would compute again, it reads from there."""
    slots = _own_slots(kernel)
    slots |= _prefixed("cot", adjoint.arguments[len(kernel.arguments) :], kernel.results)
    slots |= _prefixed("grad", adjoint.results, kernel.arguments)
    # The two were gathered apart, and may have given one name to different temporaries.
    original, taken, renamed = set(kernel.arrays), gathered.names | adjoint.names, {}
    for array in (array for array in arrays_of(gathered.statements) if array not in original):
        renamed[array] = replace(array, name=fresh_name(array.name, taken))
        taken.add(renamed[array].name)
    forward = tuple(with_arrays_renamed(statement, renamed) for statement in gathered.statements)
    return Phases(kernel, slots, forward, _others(adjoint, forward))


def entry_gradients(kernel: Kernel, result: Array, adjoint: Kernel) -> Phases:
    """`adjoint` is that of `single_entry(kernel, result)`."""
    *position, cotangent = adjoint.arguments[len(kernel.arguments) :]
    slots = {array: array.name for array in kernel.arguments} | _prefixed("grad", adjoint.results, kernel.arguments)
    slots |= {cotangent: f"cot:{result.name}"} | {array: f"at:{axis}" for axis, array in enumerate(position)}
    return Phases(adjoint, slots, (), adjoint.statements)


def value_and_tangent(kernel: Kernel, tangent: Kernel) -> Phases:
    slots = _own_slots(kernel)
    slots |= _prefixed("tan", tangent.arguments[len(kernel.arguments) :], kernel.arguments)
    slots |= _prefixed("tan", tangent.results[len(kernel.results) :], kernel.results)
    forward = tangent.statements if tangent.states else tuple(needed_for(kernel.results, tangent.statements))
    return Phases(tangent, slots, forward, _others(tangent, forward), run_together=True)


def second_tangent(kernel: Kernel, first: Kernel, second: Kernel) -> Phases:
    """`second` is the tangent of `first`, which is that of `kernel`, after whose arrays the slots are named."""
    names = {array.name: slot for array, slot in value_and_tangent(kernel, first).slots.items()}
    names |= {f"tan:{name}": f"tan:of:{slot}" for name, slot in names.items()}
    phases = value_and_tangent(first, second)
    return replace(phases, slots={array: names[slot] for array, slot in phases.slots.items()})


def _own_slots(kernel: Kernel) -> dict[Array, str]:
    return {array: array.name for array in (*kernel.arguments, *kernel.results)}


def _prefixed(prefix: str, arrays: Sequence[Array], originals: Sequence[Array]) -> dict[Array, str]:
    return {array: f"{prefix}:{original.name}" for array, original in zip(arrays, floats(originals), strict=True)}


def _others(kernel: Kernel, done: Iterable[Step]) -> tuple[Step, ...]:
    written = set(arrays_of(done))
    return tuple(step for step in kernel.statements if not written.issuperset(outputs_of(step)))
