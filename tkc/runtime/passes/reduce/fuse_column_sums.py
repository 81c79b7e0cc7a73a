"""Fuses a nest of column sums into the nest that goes through the same terms row by row.

The gradients of a normalisation's scale, of a bias and of the second of two point clouds are such sums. Apart, they
would read the large arrays, or compute the pairs, a second time.

    dx[r, n] = f(r, n); db[n] = sum[r](g(r, n))  ->  for r, n: dx[r, n] = f(r, n); column_sum(g(r, n))

Precondition: both nests only store, over rectangles of equal extents, and the long reducers of the sum nest are sums.
Its terms read nothing that the row nest writes, except the value that is being stored, and keep their filters. Only the
order of a sum changes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import permutations
from typing import NamedTuple

from ...graph.arithmetic import compute
from ...graph.build import binder, rebind
from ...graph.nodes import (
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Nest,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_long_reducer,
    is_rectangular,
    loaded_by,
    nominal_volume,
    volume,
)
from ...graph.rewrite import replaced, substituted, transform
from ...schedule.apply import add_launch, choose_schedule
from ...schedule.nest_stats import operation_cost, trips
from ...schedule.schedule import Schedule
from ...schedule.steps import StepList, structure_of
from ..row_loops import keeps_rows_together, nests_of_rows, row_constants, with_short_rows_unrolled
from ..speculate_mulz import MulzSpeculation
from ..store.hoist import repeated_values
from ..tidy_axes import with_axes_tidied
from .column_partials import ColumnSums, loops_in_block

LOAD_COST = 10  # in additions, of reading a term from memory again


class Fusion(NamedTuple):
    row_nest: Nest
    sum_nest: Nest
    places: dict[Axis, Axis]  # the row nest's axis for each of the sum nest's


def plan_fused_pair(steps: StepList, first: Nest, second: Nest) -> bool:
    """Plans both nests as one, if the column sums of one fit into the other and are likely to gain by it."""
    if not all(map(is_plain_definition, (first, second))) or not loaded_by(first.effects) & loaded_by(second.effects):
        return False
    nests = [flattened(steps, nest) for nest in (first, second)]
    if not (fusion := best_fusion(steps, nests)) and has_short_sums(first) != has_short_sums(second):
        fusion = best_fusion(steps, nests := list(map(in_fused_form, nests)))
    if not fusion or repeated_values(steps, stats := steps.stats(fusion.row_nest)):
        return False
    if any(effect.axes for effect in fusion.row_nest.effects) and not keeps_rows_together(steps, stats):
        return fusion.row_nest is nests[0] and plan_after_split(steps, fusion.row_nest, second)
    if fusion.sum_nest is nests[0] and loaded_by(fusion.row_nest.effects) & {
        effect.buffer for effect in fusion.sum_nest.effects
    }:
        return False
    speculation = MulzSpeculation(steps, [steps.stats(nest) for nest in fusion[:2]])
    fusion = Fusion(speculation.plain[0], speculation.plain[1], fusion.places)
    if schedule := joint_schedule(steps, fusion):
        plan_fusion(steps, fusion, schedule)
        speculation.finish()
        if speculation.fallbacks:
            steps.record("speculate_mulz", fusion.row_nest.name)
    return bool(schedule)


def best_fusion(steps: StepList, nests: Sequence[Nest]) -> Fusion | None:
    fusions = list(fusions_of(steps, *nests)) or list(fusions_of(steps, *nests[::-1]))
    fusion = max(fusions, key=partial(shared_work, steps), default=None)
    return fusion if fusion and shared_work(steps, fusion) else None


def has_short_sums(nest: Nest) -> bool:
    return any(node.op == "sum" and not is_long_reducer(node) for node in graph_nodes(nest.effects))


def in_fused_form(nest: Nest) -> Nest:
    """`fuse_nests` writes short sums out. Its nests have values in common only with those that are spelled alike."""
    from ..fuse.nests import is_compilable
    from ..fuse.points import with_short_sums_written_out, with_twins_shared

    effects = with_twins_shared(with_short_sums_written_out(nest.effects))
    return nest._replace(effects=effects) if is_compilable(effects) else nest


def plan_after_split(steps: StepList, row_nest: Nest, sum_nest: Nest) -> bool:
    """Makes the rows a nest of their own, and fuses the sums into that."""
    rows = [effect for effect in row_nest.effects if effect.axes]
    if len({effect.axes for effect in rows}) > 1 or any(map(is_long_reducer, row_constants(rows, row_nest)[1])):
        return False
    (flat,) = nests_of_rows(steps, row_nest, rows)
    values = repeated_values(steps, steps.stats(flat))
    if values and all(node.free == frozenset(row_nest.outer) for node in values):
        flat = replaced(flat, steps.materialise(f"{row_nest.name}_shared", values))
    if not plan_fused_pair(steps, flat, sum_nest):
        steps.add(flat)
        steps.add(sum_nest)
    return True


def plan_fused_with_own_sums(steps: StepList, nest: Nest) -> bool:
    """Fuses within a nest that has both rows and sums, such as an elementwise gradient and that of its bias."""
    rows = [effect for effect in nest.effects if effect.axes]
    sums = [effect for effect in nest.effects if not effect.axes]
    if not sums or len({effect.axes for effect in rows}) != 1 or any(map(is_long_reducer, graph_nodes(rows))):
        return False
    if not is_plain_definition(nest):
        return False
    fresh = {axis: axis.twin() for axis in (*rows[0].axes, *nest.outer)}
    row_nest = Nest(nest.name, tuple(fresh.values()), substituted([rebind(effect, ()) for effect in rows], fresh))
    return plan_fused_pair(steps, row_nest, nest._replace(effects=tuple(sums)))


def is_plain_definition(nest: Nest) -> bool:
    binders = [node for node in graph_nodes(nest.effects) if node.is_binder]
    is_stored = all(effect.op == "store" and not effect.volatile for effect in nest.effects)
    # A short ordered sum within a term moves with it, whole.
    in_terms = [node for node in binders if node.op == "sum" and not node.free <= set(nest.outer)]
    whole = [node for node in in_terms if not is_long_reducer(node) and all(axis.exact for axis in node.axes)]
    are_boxes = all(is_rectangular(node) or node in whole for node in binders)
    return is_stored and are_boxes and all(axis.extent for axis in nest.outer)


def flattened(steps: StepList, nest: Nest) -> Nest:
    """Unrolls the nest's short axes into a store for each point."""
    limit = steps.tuning.short_column_axis
    short = [axis for axis in nest.outer if axis.extent <= limit]
    if volume(short) * sum(volume(e.axes) for e in nest.effects if volume(e.axes) <= limit) > 64:
        short = []
    effects = tuple(rebind(effect, [*short, *effect.axes]) for effect in nest.effects)
    nest = Nest(nest.name, tuple(axis for axis in nest.outer if axis not in short), effects)
    nest = with_short_rows_unrolled(nest, limit * volume(short))

    def spelled_out(node: Node) -> Node:
        """Writes a short sum out, so that its terms are the same nodes as those of the other nest's points."""
        is_short_sum = node.op == "sum" and node.mask is TRUE and volume(node.axes) <= limit
        if not is_short_sum or len(node.axes) > 1 or not any(n.is_reducer for n in graph_nodes(node.args)):
            return node
        (axis,) = node.axes
        terms = [substituted([node.term], {axis: constant(n)})[0] for n in range(axis.extent)]
        return reduce(partial(compute, "add"), terms) if node.free <= set(nest.outer) else node

    return with_axes_tidied(nest._replace(effects=transform(nest.effects, spelled_out)))


def column_sums(sum_nest: Nest) -> list[Node]:
    """The nest's outermost sums over its longest axes."""
    top = [node for node in graph_nodes(sum_nest.effects) if node.is_reducer and node.free <= set(sum_nest.outer)]
    axes = max((node.axes for node in top), key=nominal_volume, default=())
    return [node for node in top if node.axes == axes]


def fusions_of(steps: StepList, row_nest: Nest, sum_nest: Nest) -> Iterator[Fusion]:
    """Each way to match the summed axes with parallel axes of the row nest, and the columns with its other axes."""
    sums = column_sums(sum_nest)
    if not 0 < len(sums) <= steps.tuning.most_fused_sums or any(effect.axes for effect in sum_nest.effects):
        return
    others = [node for node in graph_nodes(sum_nest.effects) if is_long_reducer(node) and node not in sums]
    if others or any(node.op != "sum" or not set(sums).isdisjoint(graph_nodes(node.args)) for node in sums):
        return
    own = [*sums[0].axes, *sum_nest.outer]
    binders = [node for node in graph_nodes(row_nest.effects) if node.is_binder]
    rows = [node.axes for node in binders[::-1] if len(node.axes) == 1 and node.free <= set(row_nest.outer)]
    for row in dict.fromkeys([(), *rows]):
        theirs = [*row_nest.outer, *row]
        for order in permutations(theirs) if len(theirs) == len(own) <= 4 else ():
            places = dict(zip(own, order, strict=True))
            is_summed_in_parallel = all(places[axis] in row_nest.outer for axis in sums[0].axes)
            if is_summed_in_parallel and all(axis.extent == place.extent for axis, place in places.items()):
                yield Fusion(row_nest, sum_nest, places)


def terms_in_row_nest(fusion: Fusion) -> tuple[Node, ...]:
    """The term and the mask of each sum in turn, made of the row nest's own values where it has them."""
    own = [node for node in graph_nodes(fusion.row_nest.effects) if node.is_reducer and not is_long_reducer(node)]
    known = {(node.free, structure_of(node, in_order(node.free))): node for node in own}
    stored = {(e.buffer, e.offset): e.value for e in fusion.row_nest.effects if e.mask is TRUE}

    def rule(node: Node) -> Node:
        if node.is_reducer:
            return known.get((node.free, structure_of(node, in_order(node.free))), node)
        is_whole_read = node.op == "load" and node.mask is TRUE
        return stored.get((node.buffer, node.offset), node) if is_whole_read else node

    parts = [part for node in column_sums(fusion.sum_nest) for part in (node.term, node.mask)]
    return transform(substituted(parts, fusion.places), rule)


def shared_work(steps: StepList, fusion: Fusion) -> float:
    """The additions that fusing spares for each term; 0 if they are few, or the row nest cannot compute the terms."""
    terms, everywhere = list(graph_nodes(terms_in_row_nest(fusion))), frozenset(fusion.places.values())
    written = {effect.buffer for effect in fusion.row_nest.effects}
    row = everywhere.difference(fusion.row_nest.outer)
    if any(node.op == "load" and node.buffer in written for node in terms):
        return 0
    if any(is_long_reducer(node) for node in terms) and row.isdisjoint(
        a for e in fusion.row_nest.effects for a in e.axes
    ):
        return 0
    if any(node.is_reducer and row.intersection(node.axes) for node in terms):
        return 0
    theirs = set(graph_nodes(fusion.row_nest.effects))
    shared = [node for node in terms if node in theirs and node.free >= everywhere]
    work = sum(LOAD_COST if node.op == "load" else operation_cost(node) for node in shared)
    return work if work >= steps.tuning.least_shared_cost else 0


def joint_nest(fusion: Fusion) -> Nest:
    """A filter goes into its term: as the effect's mask, it could leave a partial sum unwritten."""
    parts = terms_in_row_nest(fusion)
    row = tuple(place for place in fusion.places.values() if place not in fusion.row_nest.outer)
    column = reduce(partial(compute, "add"), axes_of(fusion)[1], ZERO)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    terms = [compute("select", mask, term, constant(0, term.dtype)) for term, mask in pairs]
    sum_effects = [
        binder("column_sum", BinderInfo(row, part=number), term, column, TRUE) for number, term in enumerate(terms)
    ]
    return Nest(f"{fusion.row_nest.name}_with_sums", fusion.row_nest.outer, (*fusion.row_nest.effects, *sum_effects))


def axes_of(fusion: Fusion) -> tuple[Sequence[Axis], Sequence[Axis]]:
    """The row nest's axes that are summed over, and those that are the columns."""
    summed = column_sums(fusion.sum_nest)[0].axes
    return [fusion.places[axis] for axis in summed], [fusion.places[axis] for axis in fusion.sum_nest.outer]


def joint_schedule(steps: StepList, fusion: Fusion) -> Schedule | None:
    if not shared_work(steps, fusion):
        return None
    schedule = choose_schedule(steps, steps.stats(joint_nest(fusion)))
    summed, columns = axes_of(fusion)
    if not loops_in_block(steps, schedule, summed, columns, len(column_sums(fusion.sum_nest))):
        return None
    apart = sum(choose_schedule(steps, steps.stats(nest)).cycles for nest in fusion[:2])
    pays = schedule.cycles < steps.tuning.fusion_gain * apart and trips(schedule.tilings, summed) > 1
    return schedule if steps.decide("fuse_column_sums", fusion.row_nest, pays) else None


def plan_fusion(steps: StepList, fusion: Fusion, schedule: Schedule) -> None:
    sums = ColumnSums(steps, schedule, fusion.sum_nest.name, *axes_of(fusion))
    add_launch(steps, joint_nest(fusion), schedule, {}, sums.regrouped)
    steps.add(
        replaced(
            fusion.sum_nest, dict(zip(column_sums(fusion.sum_nest), sums.totals(fusion.sum_nest.outer), strict=True))
        )
    )
