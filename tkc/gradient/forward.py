"""Forward mode: a kernel that computes its results and their tangents."""

from __future__ import annotations

from dataclasses import replace

from tkc.gather.rewrite import gather
from tkc.gradient.linear import Derivative
from tkc.gradient.second import SecondSweep
from tkc.gradient.tangents import TangentSweep
from tkc.ir.nodes import Kernel, Parameter, floats
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.walk import without_dead_statements
from tkc.prepare.desugar import desugar
from tkc.prepare.inline import inline_large


def tangent(kernel: Kernel) -> Kernel | None:
    """From the arguments and a tangent for each float one, the results and a tangent for each float one."""
    arguments, results = floats(kernel.arguments), floats(kernel.results)
    if not arguments or not results:
        return None
    forward = inline_large(desugar(kernel))
    names = Names(replace(kernel, statements=kernel.statements + forward.statements))
    sweep = SecondSweep(names) if isinstance(kernel, Derivative) else TangentSweep(names)
    given = [sweep.declare(argument) for argument in arguments]
    for statement in forward.statements:
        sweep.differentiate(statement)
    tangents = [sweep.tangent_or_zeros(result) for result in results]
    derived = Derivative(
        name=f"{kernel.name}_jvp",
        doc=f"The results of {kernel.name} and their tangents.",
        parameters=(*kernel.parameters, *map(Parameter, given)),
        sizes=kernel.sizes,
        requirements=kernel.requirements,
        statements=(*forward.statements, *map(unshadowed, sweep.statements)),
        results=(*kernel.results, *tangents),
    )
    return gather(without_dead_statements(derived))
