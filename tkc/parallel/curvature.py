"""Forward mode over forward mode."""

from __future__ import annotations

from dataclasses import replace

from tkc.gradient import tangent
from tkc.ir.nodes import Kernel, floats
from tkc.parallel.programs import Program, prepared, tangent_program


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
