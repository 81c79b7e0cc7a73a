"""The list of passes from a checked kernel to the loop nests of its value and its derivatives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from tkc.gather.rewrite import gather
from tkc.gradient import adjoint, entry_adjoint, tangent
from tkc.ir.nodes import Array, Kernel, Statement, Update, floats
from tkc.ir.walk import fresh_name, inputs_of, needed_for
from tkc.parallel.exact_differences import with_exact_differences
from tkc.parallel.fuse import LoopNest, fuse
from tkc.parallel.storage import (
    in_place,
    with_arrays_renamed,
    with_cheap_temporaries_inlined,
    with_winners_beside_values,
)
from tkc.prepare.desugar import desugar
from tkc.prepare.hoist import Hoister
from tkc.prepare.inline import inline_large
from tkc.prepare.logsumexp import with_terms_ordered


@dataclass(frozen=True)
class Program:
    """Nests in order. `slots` names its inputs and outputs as the runtime does; other arrays are temporaries."""

    slots: Mapping[Array, str]
    forward: Sequence[LoopNest]
    backward: Sequence[LoopNest] = ()

    @property
    def statements(self) -> list[Statement]:
        return [statement for nest in (*self.forward, *self.backward) for statement in nest.statements]

    @property
    def storage(self) -> dict[Array, Array]:
        """For each array that an update overwrites, the last version."""
        last: dict[Array, Array] = {}
        for statement in reversed(self.statements):
            if isinstance(statement, Update):
                last[statement.previous] = last.get(statement.array, statement.array)
        return last

    def slot_of(self, array: Array) -> str:
        return self.slots.get(array) or f"saved:{array.name}"

    def residuals_of(self, gradient: Array) -> list[Array]:
        """What the forward nests compute and those of `gradient` read."""
        backward = needed_for([gradient], [statement for nest in self.backward for statement in nest.statements])
        read = {array for statement in backward for array in inputs_of(statement)}
        return [statement.array for nest in self.forward for statement in nest.statements if statement.array in read]


def _fresh_names(taken: set[str]) -> Iterator[str]:
    return (name for number in count(1) if (name := f"copy{number}") not in taken)


def _prefixed(prefix: str, arrays: Sequence[Array], originals: Sequence[Array]) -> dict[Array, str]:
    return {array: f"{prefix}:{original.name}" for array, original in zip(arrays, floats(originals), strict=True)}


def prepared(kernel: Kernel) -> Kernel:
    """With its storable reducers named, so that derivatives read them and do not repeat them."""
    plain = inline_large(desugar(kernel))
    return with_terms_ordered(replace(plain, statements=tuple(Hoister(plain, plain.names).hoisted(plain.statements))))


def main_program(kernel: Kernel, differentiate: bool) -> Program:
    """The value of a prepared kernel and, if asked, its gradients."""
    arguments = kernel.arguments
    slots = {array: array.name for array in (*arguments, *kernel.results)}
    derived = adjoint(kernel) if differentiate else None
    forward = gather(kernel)
    if derived is None:
        return _program(forward, slots, forward.statements, ())
    slots |= _prefixed("cot", derived.arguments[len(arguments) :], kernel.results)
    slots |= _prefixed("grad", derived.results, arguments)
    # Both were gathered apart, and may have given one name to different temporaries.
    original, taken, renamed = {one.array for one in kernel.statements}, forward.names | derived.names, {}
    for array in (one.array for one in forward.statements if one.array not in original):
        renamed[array] = replace(array, name=fresh_name(array.name, taken))
        taken.add(renamed[array].name)
    ahead = [with_arrays_renamed(statement, renamed) for statement in forward.statements]
    known = {statement.array for statement in ahead}
    return _program(kernel, slots, ahead, [one for one in derived.statements if one.array not in known])


def entry_program(kernel: Kernel, result: Array) -> Program | None:
    """The gradients for a OneHot cotangent of `result`, where they can be had from that entry's terms alone."""
    derived = entry_adjoint(with_terms_ordered(kernel), result) if result.type.is_float else None
    if derived is None:
        return None
    arguments = kernel.arguments
    cotangent, *position = derived.arguments[len(arguments) :]
    slots = {array: array.name for array in arguments} | _prefixed("grad", derived.results, arguments)
    slots |= {cotangent: f"cot:{result.name}"} | {array: f"at:{axis}" for axis, array in enumerate(position)}
    return _program(derived, slots, (), derived.statements)


def tangent_program(kernel: Kernel) -> Program | None:
    derived = tangent(kernel)
    if derived is None:
        return None
    arguments = kernel.arguments
    slots = {array: array.name for array in (*arguments, *kernel.results)}
    slots |= _prefixed("tan", derived.arguments[len(arguments) :], arguments)
    slots |= _prefixed("tan", derived.results[len(kernel.results) :], kernel.results)
    values = needed_for(kernel.results, derived.statements)
    known = {statement.array for statement in values}
    return _program(derived, slots, values, [one for one in derived.statements if one.array not in known], apart=False)


def _program(
    kernel: Kernel,
    slots: Mapping[Array, str],
    forward: Sequence[Statement],
    backward: Sequence[Statement],
    apart: bool = True,
) -> Program:
    """`apart` keeps the two phases in separate nests, so that they can run at different times."""
    hoister = Hoister(
        kernel, {array.name for array in (*slots, *(one.array for one in (*forward, *backward)))}, only_repeated=True
    )
    forward, backward = with_winners_beside_values(hoister.hoisted(forward), hoister.hoisted(backward))
    statements = with_cheap_temporaries_inlined(needed_for(slots, [*forward, *backward]), slots)
    statements = needed_for(slots, in_place(statements, slots, _fresh_names(hoister.taken)))
    statements = list(map(with_exact_differences, statements))
    if not apart:
        return Program(slots, fuse(statements))
    ahead = {one.array for one in forward}
    ahead |= {one.previous for one in statements if isinstance(one, Update) and one.array in ahead}
    return Program(
        slots,
        fuse([one for one in statements if one.array in ahead]),
        fuse([one for one in statements if one.array not in ahead]),
    )


def curvature_program(kernel: Kernel) -> Program | None:
    """The tangent program of the kernel's tangent, with its slots named after the kernel's own arrays."""
    first = tangent(kernel)
    program = tangent_program(prepared(first)) if first else None
    if first is None or program is None:
        return None
    arrays = [*kernel.arguments, *kernel.results]
    tangents = [*first.arguments[len(kernel.arguments) :], *first.results[len(kernel.results) :]]
    slots = {array.name: array.name for array in arrays}
    for array, moved in zip(floats(arrays), tangents, strict=True):
        slots[moved.name] = f"tan:{array.name}"
    slots |= {f"tan:{name}": f"tan:of:{slot}" for name, slot in slots.items()}
    return replace(program, slots={array: slots[slot] for array, slot in program.slots.items()})
