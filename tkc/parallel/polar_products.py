"""Spells a scattered product of complex numbers with real scatters, since no device updates both parts at once.

    y[at[e]] *= z[e]            size[at[e]] *= abs(z[e]);  phase[at[e]] += angle(z[e]);  y = y * size * cis(phase)

Precondition: all derivatives have been taken, since these have none where a factor is 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tkc.ir import build
from tkc.ir.nodes import Define, For, Step, Update, leaves
from tkc.ir.types import Kind
from tkc.ir.walk import map_blocks
from tkc.parallel.program import Phases


def _is_complex_product(step: Step) -> bool:
    return isinstance(step, Update) and step.op == "prod" and step.array.type.kind is Kind.COMPLEX


def polar_products(phases: Phases) -> Phases:
    if not any(map(_is_complex_product, leaves(phases.statements))):
        return phases
    names = phases.names()

    def spelled(steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if not (isinstance(step, Update) and _is_complex_product(step)):
                yield map_blocks(step, spelled) if isinstance(step, For) else step
                continue
            array, axes, parts = step.array, names.axes(step.array), []
            for role, op, part in (("size", "prod", "abs"), ("phase", "sum", "angle")):
                value = build.apply(part, step.value)
                start, total = (names.array(f"{array.name}_{role}{end}", value.type, array.shape) for end in ("_0", ""))
                yield names.filled(start, op == "prod")
                yield replace(step, array=total, previous=start, op=op, value=value)
                parts.append(build.read(total, axes))
            scaled = build.mul(build.read(step.previous, axes), parts[0])
            turned = build.mul(scaled, build.apply("cis", parts[1]))
            yield Define(array, axes, build.select(build.apply("eq", parts[1], 0), scaled, turned))

    return replace(phases, forward=tuple(spelled(phases.forward)), backward=tuple(spelled(phases.backward)))
