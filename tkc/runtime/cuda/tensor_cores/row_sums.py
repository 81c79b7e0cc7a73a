"""Lets a chain also add up what another nest sums over the same scores, which would else be computed again.

    dw[r, c] = sum[n](f(s[n, r]) * x[n, c]);  dm[c] = sum[r](w[r, c] * sum[n](f(s[n, r])))
        ->  dw[r, c] = ...; t[r] = sum[n](f(s[n, r])) in one launch;  dm[c] = sum[r](w[r, c] * t[r])

Precondition: the sum has just the chain's rows, and reads nothing that either nest writes, or one between them. The
chain's nest moves to the front only past nests that it does not depend on, nor they on it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, permutations

from ...graph.build import rebind
from ...graph.nodes import Axis, Buffer, Nest, Node, in_order, is_long_reducer, loaded_by
from ...graph.rewrite import replaced, substituted
from ...passes.store.across_nests import is_shareable
from ...schedule.steps import ScratchArray, StepList
from ...sizes.symbolic import surely_equal
from .chains import candidates
from .epilogue import is_fusable
from .families import chain_family
from .products import worthwhile_products

MOST_ROW_AXES = 4  # whose orders are all tried


def over_rows(nest: Nest, rows: Sequence[Axis]) -> Nest:
    """With only those as its parallel axes. Each effect loops over the others."""
    others = [axis for axis in nest.outer if axis not in rows]
    counts = [axis.count for axis in others]
    effects = tuple(rebind(one, [*others, *one.axes], [*counts, *one.counts]) for one in nest.effects)
    return Nest(nest.name, tuple(axis for axis in nest.outer if axis in rows), effects)


def placements(total: Node, rows: Sequence[Axis]) -> Iterator[Sequence[Axis]]:
    """The sum's axes, in each order in which they can stand for the rows."""
    for axes in permutations(in_order(total.free)) if len(total.free) == len(rows) <= MOST_ROW_AXES else ():
        if all(one.exact and surely_equal(one.extent, row.extent) for one, row in zip(axes, rows, strict=True)):
            yield axes


def with_sum_moved(steps: StepList, host: Nest, guest: Nest, written: Collection[Buffer]) -> tuple[Nest, Nest] | None:
    """Both nests, once a sum of the guest has become a link of the host's chain."""
    totals = [node for node in candidates(guest.effects) if node.op == "sum" and is_long_reducer(node)]
    totals = [node for node in totals if not node.risky and loaded_by([node]).isdisjoint(written)]
    family = chain_family(steps, host) if totals else None
    if not family or not set(family.common) <= set(host.outer) or not is_fusable(host, family.own_axes, family.common):
        return None
    host = over_rows(host, family.common)
    for total in totals:
        for axes in placements(total, host.outer):
            (link,) = substituted([total], dict(zip(axes, host.outer, strict=True)))
            array = ScratchArray(f"{host.name}_row_sum", link, host.outer)
            both = host._replace(effects=(*host.effects, array.store(link)))
            wider = chain_family(steps, both)
            is_link = wider and wider.own_axes.keys() == {*family.own_axes, link}
            if wider and is_link and is_fusable(both, wider.own_axes, wider.common):
                return both, replaced(guest, {total: array.load(axes)})
    return None


def with_row_sums_joined(steps: StepList, nest: Nest, prepared: Callable[[Nest], Nest]) -> Nest:
    """Changes or plans an upcoming nest too. `prepared` gives a nest the form in which chains are looked for."""
    if not is_shareable(nest):
        return nest
    operands = loaded_by(worthwhile_products(steps, nest.effects))
    read, written = loaded_by(nest.effects), {effect.buffer for effect in nest.effects}
    for place, traced in enumerate(islice(steps.upcoming, steps.tuning.sharing_lookahead)):
        reads, writes = loaded_by(traced.nest.effects), {effect.buffer for effect in traced.nest.effects}
        may_lead = written.isdisjoint(reads | writes) and read.isdisjoint(writes)
        read, written = read | reads, written | writes
        if operands.isdisjoint(reads) or not is_shareable(traced.nest):
            continue
        first, later = prepared(nest), prepared(traced.nest)
        if moved := with_sum_moved(steps, first, later, written):
            steps.upcoming[place] = traced._replace(nest=moved[1])
            return moved[0]
        if may_lead and (moved := with_sum_moved(steps, later, first, written)):
            del steps.upcoming[place]
            steps.add(moved[0])
            return moved[1]
    return nest
