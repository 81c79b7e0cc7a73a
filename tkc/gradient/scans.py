"""The adjoint of a recurrence: the same recurrence on cotangents, in the other direction.

    h[t] = a[t] * h[pad(t - 1)] + x[t] scan t           dh[t] = dy[t] + a[pad(t + 1)] * dh[pad(t + 1)] scan -t

Precondition: the scan reads itself at its indices plus literals, as every scan does, so the transpose can be gathered.
"""

from __future__ import annotations

from collections.abc import Container
from functools import reduce

from tkc.gather.ranges import Prover
from tkc.gather.rewrite import gathered_in_place
from tkc.gradient.expressions import Contribution, contributions
from tkc.gradient.flows import Flow
from tkc.gradient.linear import Linear
from tkc.ir import build
from tkc.ir.nodes import Array, Scan
from tkc.ir.walk import loops_of


def reversed_scan(
    scan: Scan, seed: Linear, cotangent: Array, varying: Container[Array], prover: Prover
) -> tuple[Scan, list[Contribution]]:
    """The scan that fills `cotangent` from the `seed` that later statements give, and what other arrays get."""
    tainted = seed.tainted
    while True:
        flow = Flow(loops_of(scan), (), Linear(build.read(cotangent, scan.indices), tainted))
        found = contributions(scan.value, flow, varying)
        own = [one for one in found if one.target.array == scan.array]
        if tainted or not any(one.flow.cotangent.tainted for one in own):
            break
        tainted = True
    scanned = [scan.indices.index(index) for index, _ in scan.order]
    later = (gathered_in_place(one.update(cotangent, cotangent), scan.indices, scanned, prover) for one in own)
    order = tuple((index, not backwards) for index, backwards in scan.order)
    others = [one for one in found if one.target.array != scan.array]
    return Scan(cotangent, scan.indices, reduce(build.add, later, seed.value), order), others
