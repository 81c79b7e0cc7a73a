"""Plans `rank=`: one pass keeps the best terms, sorted, in registers; more ranks than fit take more passes.
A few high ranks go to `bisect_ranks.py`.

    min[j](t[j], rank=k)  ->  best[:] = the smallest t, sorted; best[k]

Precondition: the terms read nothing that the nest writes, and the ranks and the free axes are bounded; otherwise they
are counted. Groups need one unfiltered axis of fixed extent. Equals keep their order, and the first NaN wins at every
rank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...graph.arithmetic import compute, conjoin, identity_of
from ...graph.build import binder, reducer, set_flag_node
from ...graph.nodes import TRUE, ZERO, Axis, BinderInfo, Nest, Node, constant, graph_nodes, in_order, size_node, volume
from ...graph.rewrite import replaced, substituted, transform, with_detail
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList
from ...schedule.tiling import Strip, winning_value
from .bisect_ranks import Bisection, passes_to_bisect


def with_ranks_resolved(steps: StepList, nest: Nest) -> Nest:
    while True:
        nodes = [node for node in graph_nodes(nest.effects) if node.op == "ranked"]
        if not nodes:
            return nest
        winner = nodes[0].winner
        asked = [node for node in nodes if node.winner is winner]
        terms = math.prod(axis.extent for axis in winner.axes)
        count = max(min(max(node.rank.high for node in asked) + 1, terms), 1)
        is_ragged = any(not axis.exact and axis.extent >= 2**31 for axis in winner.free)  # bounded only by its dtype
        if winner.volatile or is_ragged or max([count, *(axis.extent for axis in winner.free)]) > 2**40:
            nest = replaced(nest, {node: ranked_by_counting(node) for node in asked})
            continue
        name, longest = f"{nest.name}_ranks", steps.tuning.kept_ranks[-1]
        if count > longest:  # it takes several passes, which compare their terms with each other's
            winner = with_sums_ordered(winner)
        rank = asked[0].rank
        if count > longest and steps.allows("bisect_ranks") and pays_to_bisect(steps, asked, count):
            steps.record("bisect_ranks", nest.name)
            nest = replaced(nest, bisected(steps, name, winner, [node for node in asked if node.rank is rank]))
            continue
        values, positions = sorted_best(steps, name, winner, count)
        nest = replaced(nest, {node: looked_up(node, values, positions, count) for node in asked})


def with_sums_ordered(winner: Node) -> Node:
    def rule(node: Node) -> Node:
        is_rounded = node.is_reducer and node.op in ("sum", "prod") and node.dtype != "int64"
        return with_detail(node, ordered=True, stable=False) if is_rounded else node

    return transform([winner], rule)[0]


def pays_to_bisect(steps: StepList, asked: Sequence[Node], count: int) -> bool:
    """Whether so few of the `count` ranks are asked for that a search for each takes fewer passes than sorting all."""
    winner, ranks = asked[0].winner, dict.fromkeys(node.rank for node in asked)
    searches = sum(math.prod(axis.extent for axis in rank.free - winner.free) for rank in ranks)
    passes = searches * passes_to_bisect(winner.term.dtype)
    return not any(rank.volatile for rank in ranks) and count > steps.tuning.ranks_a_counting_pass * passes


def bisected(steps: StepList, name: str, winner: Node, asked: Sequence[Node]) -> dict[Node, Node]:
    """For one rank. If that is read from data it is mostly low, so a sorted list comes first and the search waits."""
    rank, kept = asked[0].rank, steps.tuning.kept_ranks[-1]
    search, needs_position = Bisection(steps, name, winner, rank), any(node.detail == "position" for node in asked)
    if rank.low >= kept or not any(node.op == "load" for node in graph_nodes([rank])):
        value, position = search.value_and_position(needs_position, None)
        return {node: value if node.detail == "value" else position for node in asked}
    lists, is_high = sorted_best(steps, name, winner, kept), compute("ge", rank, kept)
    flag = steps.new_flag(f"{name}_is_high")
    search.run([set_flag_node(flag, is_high)])
    value, position = search.value_and_position(needs_position, flag)
    return {
        node: compute("select", is_high, value if node.detail == "value" else position, looked_up(node, *lists, kept))
        for node in asked
    }


def looked_up(node: Node, values: ScratchArray, positions: ScratchArray, count: int) -> Node:
    winner, rank = node.winner, node.rank
    array = values if node.detail == "value" else positions
    exists = conjoin(compute("ge", rank, 0), compute("lt", rank, size_node(("ranks", array), count)))
    found = array.load([compute("select", exists, rank, 0), *array.axes[1:]])
    found = compute("select", exists, found, identity_of(winner.op, node.dtype) if array is values else constant(-1))
    best, first = (one.load([ZERO, *one.axes[1:]]) for one in (values, array))
    return unless_nan(best, first, found)


def unless_nan(best: Node, first: Node, ranked: Node) -> Node:
    """`first`, which belongs to rank 0, if the best term is NaN: that wins at every rank."""
    return ranked if best.dtype == "int64" else compute("select", compute("ne", best, best), first, ranked)


def precedes(op: str, a: Node, a_position: Node, b: Node, b_position: Node) -> Node:
    """Whether `a` comes before `b` in the order of ranks, where NaN is first and equals go by position."""
    a_nan, b_nan = compute("ne", a, a), compute("ne", b, b)
    better = compute("or", compute("lt" if op == "argmin" else "gt", a, b), conjoin(a_nan, compute("not", b_nan)))
    equal = compute("or", compute("eq", a, b), conjoin(a_nan, b_nan))
    return compute("or", better, conjoin(equal, compute("lt", a_position, b_position)))


def ranked_by_counting(node: Node) -> Node:
    """Finds a rank in quadratic time, for the rows of a ragged range or a scan, whose lists have no place in memory."""
    winner, rank = node.winner, node.rank
    value, position, mask, counts = winner.value, winner.position, winner.mask, winner.counts
    others = {axis: Axis(axis.name, axis.extent, exact=axis.exact) for axis in winner.axes}
    rival, rival_position, rival_mask, *rival_counts = substituted(winner.args, others)
    ahead = conjoin(rival_mask, precedes(winner.op, rival, rival_position, value, position))
    place = binder("sum", BinderInfo(tuple(others.values())), constant(1), ZERO, ahead, rival_counts)
    chosen = conjoin(mask, compute("eq", place, unless_nan(winning_value(winner), ZERO, rank)))
    if node.detail == "value":
        return binder(winner.op.removeprefix("arg"), winner.detail, value, ZERO, chosen, counts)
    return binder(winner.op, winner.detail, value, position, chosen, counts)


def sorted_best(
    steps: StepList, name: str, winner: Node, count: int, is_costly: bool = False
) -> tuple[ScratchArray, ScratchArray]:
    """The values and positions of the `count` best terms, by rank and then by the free axes.

    Terms that are costly, being the extremes of groups, are worth cutting into shorter pieces.
    """
    choices = steps.tuning.kept_ranks
    kept = next((size for size in choices if size >= count), choices[-1])
    passes, free = ceil_div(count, kept), in_order(winner.free)
    if passes == 1:
        grouped = None if is_costly else among_best_groups(steps, name, winner, kept)
        winner = grouped or among_finalists(steps, name, winner, kept, is_costly)
    axes = [Axis("rank", passes * kept), *free]
    values, positions = ScratchArray(name, winning_value(winner), axes), ScratchArray(name, winner, axes)

    def plan_pass(first: Node, remaining: Node) -> None:
        effects = []
        for rank in range(kept):
            place = [compute("add", first, rank), *free]
            for part, array in enumerate((values, positions)):
                over = winner.detail._replace(ranks=kept, combine=winner.op, part=2 * rank + part)
                mask = conjoin(winner.mask, remaining)
                effects.append(
                    array.store(binder("ranks", over, winner.term, winner.position, mask, winner.counts), place)
                )
        fresh = {axis: axis.twin() for axis in free}
        steps.add(Nest(name, tuple(fresh.values()), substituted(effects, fresh)))

    plan_pass(ZERO, conjoin())
    if passes > 1:
        with steps.repeated(passes - 1, f"the next {kept} ranks") as number:
            first = compute("mul", compute("add", number, 1), kept)
            value, position = (array.load([compute("sub", first, 1), *free]) for array in (values, positions))
            plan_pass(
                first,
                conjoin(compute("ge", position, 0), precedes(winner.op, value, position, winner.term, winner.position)),
            )
    return values, positions


def among_best_groups(steps: StepList, name: str, winner: Node, kept: int) -> Node | None:
    """The best terms lie in the groups with the best extremes, which cost no more than a minimum to find."""
    (axis, *others), (term, position, mask) = winner.axes, (winner.term, winner.position, winner.mask)
    size, fewest = steps.tuning.rank_group, steps.tuning.groups_a_rank
    if any(n.op == "load" and n.free >= term.free for n in graph_nodes([term])):
        size = min(size, steps.tuning.rank_group_of_reads)  # the rows of all threads must fit the cache
    count = axis.extent // size
    if others or not axis.exact or mask is not TRUE or count < fewest * kept:
        return None
    group, member = Axis(f"{axis.name} group", count), Axis(axis.name, size)
    (each,) = substituted([term], {axis: compute("add", compute("mul", group, size), member)})
    ranked = reducer(winner.op, [group], reducer(winner.op.removeprefix("arg"), [member], each), position=group)
    _, best = sorted_best(steps, name, ranked, kept, is_costly=True)
    rank = best.axes[0].twin()
    # In the order of their positions, since that settles ties. The terms that fill no group come last.
    unsorted = reducer("argmin", [rank], best.load([rank, *best.axes[1:]]), position=rank)
    numbers, _ = sorted_best(steps, name, unsorted, kept)
    rank, member = Axis("rank", kept + bool(axis.extent % size)), member.twin()
    number = compute("max", numbers.load([compute("min", rank, kept - 1), *numbers.axes[1:]]), 0)
    number = compute("select", compute("lt", rank, kept), compute("min", number, group.count), group.count)
    place = compute("add", compute("mul", number, size), member)
    rival, where = substituted([term, position], {axis: compute("min", place, compute("sub", axis.count, 1))})
    return reducer(winner.op, [rank, member], rival, compute("lt", place, axis.count), where)


def among_finalists(steps: StepList, name: str, winner: Node, kept: int, is_costly: bool) -> Node:
    """Where there are too few lists to keep the machine busy, rank pieces of the range first."""
    axis = winner.axes[0]
    shortest = steps.tuning.ranked_piece[is_costly] * kept
    pieces = min(steps.tuning.enough_rankings * (4 if is_costly else 1) // volume(winner.free), axis.extent // shortest)
    if pieces < 2 or not axis.exact:
        return winner
    length = ceil_div(axis.extent, pieces)
    piece = Axis("piece", ceil_div(axis.extent, length))
    strip = Strip(axis, piece, size_node(("length", piece), length))
    values, positions = sorted_best(steps, name, strip.guarded_piece(winner), kept, is_costly)
    rank = values.axes[0].twin()
    value, position = (array.load([rank, *array.axes[1:]]) for array in (values, positions))
    return reducer(winner.op, [piece, rank], value, compute("ge", position, 0), position)
