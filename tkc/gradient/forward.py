"""Forward mode: a kernel that computes its results and their tangents.

    y[i] = sin(x[i])            y[i] = sin(x[i]);  ty[i] = tx[i] * cos(x[i])

Precondition: the kernel is desugared, and has a float argument and a float result.
"""

from __future__ import annotations

from tkc.gradient.linear import Derivative
from tkc.gradient.second import SecondSweep
from tkc.gradient.tangents import TangentSweep
from tkc.ir.nodes import Kernel, Parameter, floats, leaves
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.walk import map_statements, without_dead_statements


def forward_mode(kernel: Kernel) -> Kernel:
    """A tangent for each float argument follows the arguments, and one for each float result the results."""
    arguments, results, names = floats(kernel.arguments), floats(kernel.results), Names(kernel)
    sweep = SecondSweep(names) if isinstance(kernel, Derivative) else TangentSweep(names)
    given = [sweep.declare(argument) for argument in arguments]
    if kernel.states:
        sweep.interleave(kernel.statements)
    else:
        for statement in leaves(kernel.statements):
            sweep.differentiate(statement)
    tangents = [sweep.tangent_or_zeros(result) for result in results]
    derived = Derivative(
        name=f"{kernel.name}_jvp",
        doc=f"The results of {kernel.name} and their tangents.",
        parameters=(*kernel.parameters, *map(Parameter, given)),
        sizes=kernel.sizes,
        requirements=kernel.requirements,
        statements=(*(() if kernel.states else kernel.statements), *map_statements(sweep.statements, unshadowed)),
        results=(*kernel.results, *tangents),
        stored_shapes=kernel.stored_shapes,
    )
    return without_dead_statements(derived)
