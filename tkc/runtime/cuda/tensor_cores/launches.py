"""What the plans of plain products and of chains have in common: pieces, and the trial with its fallback.

    y = sum[k](t[k])  ->  partial[c] = sum[k in piece c](t[k]); y = sum[c](partial[c])

Tensor cores cannot skip a term, so 0 times a NaN that a filter or a `mulz` would have dropped is NaN, a `float16`
may overflow, and the pieces of an infinity are NaN. Each of these leaves a sum that is not finite. That sets a flag,
and the nest runs again as written. A row's statistics, such as its maximum, are kept unless they failed themselves:
a gradient may stay on tensor cores, and then needs the very bits of its scores.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import load_node, rebind, reducer, set_flag_node
from ...graph.nodes import ZERO, Axis, Buffer, LoadInfo, Nest, Node, constant, graph_nodes, in_order, nominal_volume
from ...graph.rewrite import replaced, transform
from ...graph.triangular import common_to
from ...schedule.apply import choose_schedule, plan_scheduled
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList
from .chains import reducers_in
from .epilogue import TileLaunch, add_tile_launch
from .products import NOTHING

SCORE_DOUBT = 2.0**-19  # of a score: what tensor cores and a plain loop may differ by


@contextmanager
def on_trial(steps: StepList, nest: Nest, values: Mapping[Node, Node], checked: Sequence[Node]) -> Iterator[Nest]:
    """Gives the nest with the `values`, to be planned. The nest as it was follows, unless `checked` are finite."""
    fast = replaced(nest, dict(values))
    if not checked:
        yield fast
        return
    flag = steps.new_flag(f"{nest.name}_needs_fallback")
    checks, effects = checks_on(fast, checked, flag), transform(nest.effects, with_winner_exact)
    outputs = {value for value in checked if not value.free <= set(nest.outer)}
    is_statistic = [outputs.isdisjoint(graph_nodes([effect])) for effect in fast.effects]
    if outputs and any(is_statistic):
        own = steps.new_flag(f"{nest.name}_needs_new_rows")
        checks += checks_on(fast, [value for value in checked if value not in outputs], own)
        is_set = compute("ne", load_node(LoadInfo(own), ZERO), 0)
        effects = tuple(
            rebind(one, one.axes, one.counts, is_set) if kept else one
            for one, kept in zip(effects, is_statistic, strict=True)
        )
    yield fast._replace(effects=(*fast.effects, *checks))
    with steps.only_if(flag), steps.with_few_tiles():
        plan_fallback(steps, Nest(f"{nest.name}_fallback", nest.outer, effects))


def checks_on(nest: Nest, values: Sequence[Node], flag: Buffer) -> list[Node]:
    """Effects that set the flag where a value is used and not finite."""
    guards, infinity, checks = guards_in(nest.effects), constant(math.inf, "float32"), []
    for value in values:
        test = conjoin(*guards.get(value, ()), compute("not", compute("lt", compute("abs", value), infinity)))
        checks.append(set_flag_node(flag, test, in_order(test.free.difference(nest.outer))))
    return checks


def guards_in(effects: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, the plain conditions on its own axes without which no effect uses it."""
    guards: dict[Node, list[Node]] = {effect: [] for effect in effects}
    nodes = list(graph_nodes(effects))
    for node in reversed(nodes):
        for place, arg in enumerate(node.args):
            own = conditions_of(node.condition) if node.op == "select" and place == 1 else ()
            own = [test for test in own if not test.risky and not reducers_in([test])]
            tests = [] if node.is_reducer else [test for test in (*guards[node], *own) if test.free <= arg.free]
            guards[arg] = common_to([guards.get(arg, tests), tests])
    return guards


def with_winner_exact(node: Node) -> Node:
    """A stored maximum has the tensor cores' last bits, and the exponential of a large score would magnify the gap."""

    def is_score(side: Node) -> bool:
        return any(part.detail.stable for part in reducers_in([side]) if part.op == "sum")

    if node.op != "sub" or node.dtype != "float32" or not any(map(is_score, node.args)):
        return node
    for stored in (side for side in node.args if not reducers_in([side])):
        doubt = compute("mul", compute("abs", stored), constant(SCORE_DOUBT, "float32"))
        return compute("select", compute("lt", compute("abs", node), doubt), NOTHING, node)
    return node


def plan_fallback(steps: StepList, nest: Nest) -> None:
    """Without the passes that store values, it costs one launch and no memory while it does not run.

    Where that would compute each score hundreds of times, they are stored in panels, whose launches the products hide.
    """
    stats, tuning, usual = steps.stats(nest), steps.tuning, (steps.may_pack, steps.budget)
    reducers = [node for node in stats.binders if node.is_reducer]
    terms = sum(nominal_volume(node.free.union(node.axes)) for node in reducers)
    steps.may_pack, steps.budget = False, tuning.tensor_panel_bytes
    if stats.work > tuning.most_fallback_work * terms:
        steps.add(nest)
    else:
        schedule = choose_schedule(steps, stats)
        is_whole = all(node.free <= set(nest.outer) for node in reducers_in(nest.effects))
        most = tuning.fallback_partials // nominal_volume(nest.outer) if is_whole else 1
        schedule.chunks = max(min(schedule.chunks, most), 1)
        plan_scheduled(steps, stats, schedule)
    steps.may_pack, steps.budget = usual


class Pieces:
    """The steps that one piece takes of a loop: an even share of the `live` ones."""

    def __init__(self, piece: Axis, whole: Axis, live: Node) -> None:
        self.loop = Axis(whole.name, ceil_div(whole.extent, piece.extent))
        self.count, self.step = live, self.loop if piece.extent == 1 else ZERO
        if piece.extent > 1:
            share = compute("floordiv", compute("add", live, compute("sub", piece.count, 1)), piece.count)
            first = compute("mul", piece, share)
            self.count, self.step = compute("min", share, compute("sub", live, first)), compute("add", first, self.loop)


def plan_launch(steps: StepList, nest: Nest, launch: TileLaunch, piece: Axis) -> None:
    """The results are reducers of the nest. Each block of the launch takes the terms of one `piece`."""
    if piece.extent == 1:
        return add_tile_launch(steps, nest, launch)
    steps.record("split_reducers", nest.name)
    arrays, stores, again = {}, [], piece.twin()
    common = [axis for axis in launch.grid if any(axis in node.free for node in launch.results)]
    for node, (_, across) in launch.results.items():
        axes = [piece, *common, *launch.rows.group.axes, *(across.group.axes if across else ())]
        arrays[node] = ScratchArray(f"{nest.name}_partial", node, axes)
        stores.append(arrays[node].store(node))
    add_tile_launch(steps, nest._replace(effects=tuple(stores)), launch)
    partials = {node: array.load([again, *array.axes[1:]]) for node, array in arrays.items()}
    merged: dict[Node, Node] = {}
    for node, partial in partials.items():
        if node.is_reducer and node.attachment.op == "level":
            own, whole = (transform([node.attachment.operand], given=values)[0] for values in (partials, merged))
            gap = compute("select", compute("eq", own, whole), NOTHING, compute("sub", own, whole))
            partial = compute("mul", partial, compute("exp", gap))
        merged[node] = reducer(node.op if node.is_reducer else "sum", [again], partial)
    effects = tuple(over_all_blocks(effect, nest.outer) for effect in replaced(nest, merged).effects)
    return steps.add(nest._replace(name=f"{nest.name}_merge", effects=effects))


def over_all_blocks(effect: Node, outer: Sequence[Axis]) -> Node:
    """A check of the scores may lack an axis of the batch. Blocks along it skip different tiles, so each counts."""
    lacking = in_order(effect.free.difference(outer))
    return rebind(effect, [*effect.axes, *lacking]) if effect.op == "set_flag" and lacking else effect
