"""Stores a large temporary whose entries data picks, for the calls in which it is small after all.

    h[n, k] = tanh(sum[d](x[n, d] * w[d, k]))
    y[g, k] = sum[n in p[g]:p[g + 1]](h[n, k])

Recomputed, `h` is evaluated at each pick, and in a gradient for each term of its own sum. The run-time passes cannot
store it again, since they find a value's axes only in loops whose ranges follow from the sizes.

Precondition: the temporary would be recomputed, and holds a reducer. The kernel's statements stay as they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.footprints import entries, total_entries
from tkc.ir.nodes import Array, Expr, Kernel, Loop, Read, leaves
from tkc.ir.scopes import bounds_read_data, is_rectangular, step_count
from tkc.ir.storage import is_within
from tkc.ir.walk import dependents, holds_reducer, loops_of, nodes, reads_data, reads_under_reducers, sources
from tkc.prepare.inline import large_temporaries


@dataclass(frozen=True)
class Storing:
    """A kernel that stores such temporaries, and the counts by which a call chooses between it and the original."""

    test: ClassVar[str] = "stores"
    variant: ClassVar[str] = "stored"
    summary: ClassVar[str] = "Stores the temporaries that data picks from, if they are small."

    kernel: Kernel
    entries: Expr  # of the temporaries
    picks: Expr  # of those entries, roughly
    given: Expr  # the entries of the arguments and the results


def store_picked(kernel: Kernel) -> Storing | None:
    if not (costly := _costly_temporaries(kernel)):
        return None
    reads = dict.fromkeys(
        (read, (*loops_of(statement), *loops))
        for statement in leaves(kernel.statements)
        for read, loops in reads_under_reducers(statement)
        if read.array in costly
    )
    picks = [(read.array, _pick_counts(read, loops, kernel)) for read, loops in reads if _is_picked(read, loops)]
    picks = [(array, counts) for array, counts in picks if not _is_few(counts, array)]
    if not (arrays := list(dict.fromkeys(array for array, _ in picks))):
        return None
    return Storing(
        replace(kernel, stored_shapes=tuple(dict.fromkeys(array.shape for array in arrays))),
        total_entries(arrays),
        simplify_int(reduce(build.add, (entries(counts) for _, counts in picks))),
        total_entries((*kernel.arguments, *kernel.results)),
    )


def _costly_temporaries(kernel: Kernel) -> set[Array]:
    large = large_temporaries(kernel)
    own = [statement for statement in leaves(kernel.statements) if statement.array in large]
    return dependents((statement.array for statement in own if holds_reducer(statement.value)), sources(own))


def _is_picked(read: Read, loops: Iterable[Loop]) -> bool:
    is_ragged = any(bounds_read_data(loop) and loop.index in read.free for loop in loops)
    return is_ragged or any(map(reads_data, read.subscripts))


def _is_few(counts: Sequence[Expr], array: Array) -> bool:
    """Whether the picks fall short of the entries by a whole size, as the logits of a loss's labels do."""
    return is_within(counts, array.shape) and not is_within(array.shape, counts)


def _pick_counts(read: Read, loops: Iterable[Loop], kernel: Kernel) -> list[Expr]:
    """The steps of the loops that move it. Ragged rows are taken to share out the axis that their index is on.

    Rows lie along the last axis of their starts. Any other axis is a batch, each of whose members has all the picks.
    """
    reads = [node for node in nodes(read) if isinstance(node, Read)]
    extents = {place: extent for one in reads for place, extent in zip(one.subscripts, one.array.shape, strict=True)}
    own = [loop for loop in loops if loop.index in read.free]
    starts = (node for loop in own for node in nodes(loop.start) if isinstance(node, Read))
    rows = {index for start in starts for place in start.subscripts[-1:] for index in place.free}
    return [
        step_count(loop, kernel) if is_rectangular(loop) else extents.get(loop.index, build.expr(1))
        for loop in own
        if loop.index not in rows
    ]
