"""The adjoint of a recurrence: the same recurrence on cotangents, in the other direction.

    h[t] = a[t] * h[pad(t - 1)] + x[t] scan t           dh[t] = dy[t] + a[pad(t + 1)] * dh[pad(t + 1)] scan -t

Precondition: the scan reads itself at its indices plus literals, as every scan does, so the transpose can be gathered.
Where that would try every entry of a long step for each, as for `h[t - 1, nb[i]]`, a loop scatters step by step.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import reduce

from tkc.gather.ranges import Prover
from tkc.gather.rewrite import gathered_in_place
from tkc.gradient.expressions import Contribution, contributions
from tkc.gradient.flows import Flow
from tkc.gradient.linear import Linear
from tkc.ir import build
from tkc.ir.footprints import entries
from tkc.ir.nodes import Array, Counter, Expr, For, Scan, Step, Update
from tkc.ir.scopes import Names
from tkc.ir.versions import Versions
from tkc.ir.walk import loops_of, map_expressions, substitute, with_arrays_renamed

LONGEST_SEARCH = 64  # entries of a step, up to which one launch that searches is quicker than a scatter for each step


def reversed_scan(
    scan: Scan, seed: Linear, cotangent: Array, varying: Container[Array], prover: Prover, names: Names
) -> tuple[list[Step], list[Contribution]]:
    """The steps that fill `cotangent` from the `seed` that later statements give, and what other arrays get."""
    tainted = seed.tainted
    while True:
        flow = Flow(loops_of(scan), (), Linear(build.read(cotangent, scan.indices), tainted))
        found = contributions(scan.value, flow, varying)
        own = [one for one in found if one.target.array == scan.array]
        if tainted or not any(one.flow.cotangent.tainted for one in own):
            break
        tainted = True
    scanned = [scan.indices.index(index) for index, _ in scan.order]
    updates = [one.update(cotangent, cotangent) for one in own]
    later = [gathered_in_place(update, scan.indices, scanned, prover) for update in updates]
    order = tuple((index, not backwards) for index, backwards in scan.order)
    others = [one for one in found if one.target.array != scan.array]
    gathered = Scan(cotangent, scan.indices, reduce(build.add, (term.value for term in later), seed.value), order)
    if len(order) > 1 or all(term.is_cheap for term in later):
        return [gathered], others
    searched = (
        extent
        for axis, (index, extent) in enumerate(zip(scan.indices, cotangent.shape, strict=True))
        if axis not in scanned and any(update.subscripts[axis] is not index for update in updates)
    )
    is_short = build.apply("le", entries(list(searched)), LONGEST_SEARCH)
    versions = Versions(names, [cotangent])
    versions.add(replace(gathered, value=build.select(is_short, gathered.value, seed.value)))
    _add_scatters(gathered, updates, build.select(is_short, 0, cotangent.shape[scanned[0]]), versions)
    return [with_arrays_renamed(step, {versions[cotangent]: cotangent}) for step in versions.steps], others


def _add_scatters(scan: Scan, updates: Sequence[Update], stop: Expr, versions: Versions) -> None:
    [(index, backwards)] = scan.order
    counter = Counter(versions.names.value(index.name), build.ZERO, scan.array.shape[scan.indices.index(index)])
    with versions.loop(For(counter, build.ZERO, stop, backwards), [scan.array]):
        for update in updates:
            step = replace(update, loops=tuple(loop for loop in update.loops if loop.index is not index))
            versions.add(map_expressions(step, lambda root: substitute(root, {index: counter})))
