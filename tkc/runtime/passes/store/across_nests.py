"""Lets consecutive nests share a costly value, such as the weights of all pairs that each gradient needs.

If it is too large to store, they go through its panels together. The first nest owns the rows of a panel, and the
others add up their sums over those rows from panel to panel.

    dq = f(exp(s)); dk = g(exp(s))  ->  p = exp(s); dq = f(p); dk = g(p)

Precondition: the values have the same structure, masks included, and are left out only where no nest needs them. The
nests only store. A later one does nothing with the first one's rows but sum over them, and reads of the earlier results
only the first one's, row by row.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

from ...graph.arithmetic import compute, convert
from ...graph.build import load_node, rebind
from ...graph.nodes import (
    TRUE,
    Axis,
    LoadInfo,
    Nest,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_long_reducer,
    is_rectangular,
    volume,
)
from ...graph.rewrite import replaced, substituted, transform, with_detail
from ...graph.triangular import compares_keys, diagonals_of, is_narrow, needed_where, signature_of, support_of
from ...schedule.nest_stats import NestStats
from ...schedule.steps import ScratchArray, StepList, structure_of
from .hoist import is_outside, least_work, panel_bytes, repeated_values, stored_bytes
from .panels import Panel, disjoint_panels, overlapping_panels

MOST_PANELS_IN_SINGLE = 128  # beyond which their sums are added in double precision

Keyed = dict[tuple[Any, ...], Node]  # nodes by their structure


class Sharer(NamedTuple):
    nest: Nest
    axes: tuple[Axis, ...]  # of the values, in the same order for every nest
    values: tuple[Node, ...] = ()
    needed: Node = TRUE  # the support outside which no nest uses them


def is_shareable(nest: Nest) -> bool:
    is_ranked = any(node.op == "ranked" for node in graph_nodes(nest.effects))
    return not is_ranked and all(e.op == "store" and not e.volatile and is_rectangular(e) for e in nest.effects)


def binders_of(axis: Axis, roots: Iterable[Node]) -> list[Node]:
    return [node for node in graph_nodes(roots) if node.is_binder and axis in node.axes]


def costly_parts(steps: StepList, stats: NestStats) -> list[Node]:
    """The largest long reducers among the values that the nest would hoist, and what is made of them."""
    parts = list(graph_nodes(repeated_values(steps, stats))) if is_shareable(stats.nest) else []
    reducers = [node for node in parts if is_long_reducer(node) and all(axis.exact for axis in node.free)]
    free = max(reducers, key=stored_bytes).free if reducers else frozenset()
    costly: dict[Node, None] = {}
    for node in (node for node in parts if node.free == free and 2 <= len(free) <= 4):
        if node in reducers or ("float" in node.dtype and any(arg in costly for arg in node.args)):
            costly[node] = None
    return [node for node in costly if node.op != "mul"]  # which may be fused with an addition


def with_prologue_planned(steps: StepList, stats: NestStats) -> NestStats:
    """Sums that need no costly value come first, so that this nest reads them just as the later ones do."""
    nest, costly = stats.nest, set(costly_parts(steps, stats))
    below = {effect: list(graph_nodes([effect])) for effect in nest.effects if costly and not effect.axes}
    early = [e for e, nodes in below.items() if costly.isdisjoint(nodes) and any(map(is_long_reducer, nodes))]
    if not early:
        return stats
    steps.add(nest._replace(effects=tuple(early)))
    whole = [store for store in early if store.mask is TRUE and store.value.dtype in ("float32", "float64")]
    loads = {store.value: load_node(LoadInfo(store.buffer), store.offset) for store in whole}
    rest = nest._replace(effects=tuple(effect for effect in nest.effects if effect not in early))
    return steps.stats(replaced(rest, loads))


def sharers(steps: StepList, first: NestStats, later: Iterable[Nest]) -> list[Sharer]:
    """The first nest and as many of the later ones as have costly values in common; none if it is alone."""
    if not (own := costly_parts(steps, first)):
        return []
    axes = tuple(axis for axis in dict.fromkeys([*first.nest.outer, *in_order(own[0].free)]) if axis in own[0].free)
    group, parts = [Sharer(first.nest, axes)], [{structure_of(node, axes): node for node in own}]
    common = list(parts[0])
    for nest in later:
        own = costly_parts(steps, steps.stats(nest))
        keyed = (
            {o: {structure_of(node, o): node for node in own} for o in permutations(in_order(own[0].free))}
            if own
            else {}
        )
        order = max(keyed, key=lambda order: len(keyed[order].keys() & common), default=None)
        if not order or keyed[order].keys().isdisjoint(common) or not may_follow(Sharer(nest, order), group):
            break
        group.append(Sharer(nest, order))
        parts.append(keyed[order])
        common = [key for key in common if key in keyed[order]]
    if len(group) == 1:
        return []
    keys = fewest_to_store(common, group, parts)
    group = [one._replace(values=tuple(nodes[key] for key in keys)) for one, nodes in zip(group, parts, strict=True)]
    known = [{meaning_of(c, one.axes): c for c in needed_where(one.nest.effects, one.values)} for one in group]
    needed = support_of(condition for key, condition in known[0].items() if all(key in others for others in known))
    group[0] = group[0]._replace(needed=needed)
    return group if has_thick_panels(steps, group) else []


def meaning_of(condition: Node, axes: Sequence[Axis]) -> object:
    return structure_of(condition, axes) if compares_keys(condition) else signature_of(condition, axes)


def fewest_to_store(common: list[Any], group: Sequence[Sharer], parts: Sequence[Keyed]) -> list[Any]:
    """The outermost of the common values, or else the reducers in them."""
    needed: set[Any] = set()
    for one, nodes in zip(group, parts, strict=True):
        given = {nodes[key]: key for key in common}
        reached = graph_nodes(one.nest.effects, partial(is_outside, given))
        needed.update(given[node] for node in reached if node in given)
    reducers = [key for key in common if parts[0][key].is_reducer]
    return min([key for key in common if key in needed], reducers or common, key=len)


def may_follow(one: Sharer, earlier: Sequence[Sharer]) -> bool:
    """Whether it only sums over the first nest's rows, and reads of earlier results only that nest's, row by row."""
    first = earlier[0]
    for axis in (axis for axis, row in zip(one.axes, first.axes, strict=True) if row in first.nest.outer):
        for node in binders_of(axis, one.nest.effects):
            is_sum = node.op == "sum" and is_rectangular(node) and all(free.exact for free in node.free)
            if not is_sum or axis in one.nest.outer or binders_of(axis, node.args):
                return False
    stores = [(other, effect) for other in earlier for effect in other.nest.effects]
    return all(
        other is first and structure_of(load.offset, one.axes) == structure_of(store.offset, first.axes)
        for load in graph_nodes(one.nest.effects)
        for other, store in stores
        if load.op == "load" and load.buffer is store.buffer
    )


def panel_places(group: Sequence[Sharer]) -> tuple[list[int], list[int]]:
    """Sorts the first nest's parallel axes into those that are parallel in all nests, and those that some sum over."""
    first = group[0]
    owned = [place for place, axis in enumerate(first.axes) if axis in first.nest.outer and axis.extent > 1]
    batch = [place for place in owned if all(one.axes[place] in one.nest.outer for one in group)]
    return batch, [place for place in owned if place not in batch]


def panel_size(steps: StepList, first: Sharer) -> int:
    rows = volume(axis for axis in first.axes if axis in first.nest.outer)
    return panel_bytes(steps, max(map(stored_bytes, first.values)) // rows)


def has_thick_panels(steps: StepList, group: Sequence[Sharer]) -> bool:
    """Whether the work on a panel far outweighs the sums that are carried from one to the next."""
    first, (batch, summed), room = group[0], panel_places(group), panel_size(steps, group[0])
    problems = volume(first.axes[place] for place in batch)
    size = max(map(stored_bytes, first.values)) // problems
    sums = [node for one in group for place in summed for node in binders_of(one.axes[place], one.nest.effects)]
    work = sum(map(least_work, first.values)) / problems * room / size
    fits = all(stored_bytes(node) // problems <= steps.budget for node in sums)
    fits = fits and 3 * size // volume(first.axes[place] for place in summed) <= room
    fits = fits and not is_narrow(diagonals_of(first.needed))  # every panel would add to all the sums
    return size <= room or (
        fits and work >= steps.tuning.carried_sum_work * sum(volume(node.free) for node in sums) / problems
    )


def plan_together(steps: StepList, group: Sequence[Sharer]) -> None:
    size, room = max(map(stored_bytes, group[0].values)), panel_size(steps, group[0])
    batch, summed = panel_places(group)
    if size <= room or not batch + summed:
        first = group[0]
        stored = steps.materialise(
            f"{first.nest.name}_shared", first.values, first.axes, padded=True, needed=first.needed
        )
        for nest, axes, values, _ in group:
            loads = substituted([stored[value] for value in first.values], dict(zip(first.axes, axes, strict=True)))
            steps.add(replaced(nest, dict(zip(values, loads, strict=True))))
        return
    place = (batch + summed)[0]
    axis = group[0].axes[place]
    if not batch:  # a problem is cut anyway, so its values may as well share one array's budget
        room = min(room, steps.budget // len(group[0].values))
    most = max(room * axis.extent // size, 1)
    is_many = axis.extent > MOST_PANELS_IN_SINGLE * most
    totals = [RunningSums(one, one.axes[place], is_many) for one in group if one.axes[place] not in one.nest.outer]
    members = [next((sums.sharer for sums in totals if sums.whole is one.nest), one) for one in group]
    for panel in (disjoint_panels if totals else overlapping_panels)(steps, axis, most):
        plan_together(steps, [within_panel(one, place, panel) for one in members])
        for sums in totals:
            sums.add_panel(steps, panel)
    for sums in totals:
        sums.finish(steps)


def within_panel(one: Sharer, place: int, panel: Panel) -> Sharer:
    axis, row, count = one.axes[place], panel.row.twin(), len(one.values)

    def renamed(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(row if other is axis else other for other in axes)

    def rule(node: Node) -> Node:
        is_bound = node.is_binder and axis in node.axes and axis not in one.nest.outer
        return rebind(node, renamed(node.axes)) if is_bound else node

    roots, position = [*one.values, *one.nest.effects], {axis: compute("add", panel.start, row)}
    moved = substituted(roots, position) if axis in one.nest.outer else transform(roots, rule, position)
    nest = Nest(one.nest.name, renamed(one.nest.outer), moved[count:])
    return Sharer(nest, renamed(one.axes), moved[:count], *substituted([one.needed], position))


class RunningSums:
    """The sums of a nest over the rows. `sharer` stores them, for whichever rows it is given."""

    def __init__(self, one: Sharer, axis: Axis, in_double: bool) -> None:
        self.whole, name = one.nest, one.nest.name
        sums = binders_of(axis, one.nest.effects)
        outer = tuple(other for other in one.nest.outer if all(other in node.free for node in sums))
        self.parts, self.totals, stores = {}, {}, []
        for node in sums:
            axes = [*outer, *in_order(node.free.difference(outer))]
            wide = convert(node, "float64") if in_double and node.dtype == "float32" else node
            self.parts[node] = ScratchArray(f"{name}_panel", node, axes)
            self.totals[node] = ScratchArray(f"{name}_total", wide, axes)
            stores.append(rebind(self.parts[node].store(node), axes[len(outer) :]))
        self.sharer = one._replace(nest=Nest(name, outer, tuple(stores)))

    def add_panel(self, steps: StepList, panel: Panel) -> None:
        sized: dict[int, list[Node]] = {}
        for node, part in self.parts.items():
            sized.setdefault(part.buffer.last + 1, []).append(node)
        for size, nodes in sized.items():
            element, stores = Axis("k", size), []
            for node in nodes:
                part, total = (arrays[node].flattened(element) for arrays in (self.parts, self.totals))
                before = with_detail(total.load(), volatile=True)
                before = compute("select", compute("gt", panel.start, 0), before, constant(0, total.dtype))
                stores.append(total.store(compute("add", before, convert(part.load(), total.dtype))))
            steps.add(Nest(f"{self.whole.name}_total", (element,), tuple(stores)))

    def finish(self, steps: StepList) -> None:
        steps.add(
            replaced(self.whole, {node: convert(total.load(), node.dtype) for node, total in self.totals.items()})
        )
