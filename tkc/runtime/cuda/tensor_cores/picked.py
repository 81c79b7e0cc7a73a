"""Makes a grouped product of one whose weights, or whose destination, each row picks by a key.

    sum[d](x[n, d] * w[key[n], f, d])      ->  p[s, f] = sum[e, d if sorted[s] == e](x[order[s], d] * w[e, f, d]);
                                               p[place[n], f]
    g[key[n], f, d] += a[n, f] * x[n, d]   ->  g[e, f, d] += sum[s if sorted[s] == e](a[order[s], f] * x[order[s], d])

Precondition: the key is checked against an extent or lies within one, and the groups are large on average. A row whose
pick is masked or fails its check belongs to no group. The sort is stable, so the order of the terms is fixed.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from ...graph.affine import affine
from ...graph.arithmetic import compute, conditions_of, conjoin, row_major
from ...graph.build import reducer
from ...graph.guards import inside_array
from ...graph.nodes import (
    ZERO,
    Axis,
    Nest,
    Node,
    graph_nodes,
    in_order,
    is_rectangular,
    is_safe_load,
    nominal_volume,
    volume,
)
from ...graph.rewrite import at_origin, replaced, substituted, transform, with_args, with_mask
from ...graph.terms import direct_factors, linear_terms, sum_of
from ...passes.long_scatter import combine_into
from ...schedule.steps import ScratchArray, StepList
from .counting_sort import Sorted, counting_sort
from .like_terms import sums_of_addends
from .operands import Group
from .products import NOTHING, filtered_term, may_be_regrouped, worthwhile_products

MOST_STORED = 8  # times the budget of a scratch array: a row may pick several groups, and its result is not rounded


class Pick(NamedTuple):
    """An access that each of the `rows` makes to one group of an array, where the condition holds."""

    key: Node
    condition: Node
    rows: Group
    group: Axis

    def in_group(self, access: Node) -> tuple[Node, Node]:
        """The offset and the rest of the mask."""
        offset, mask = transform([access.offset, access.mask], given={self.key: self.group})
        picked = transform(conditions_of(self.condition), given={self.key: self.group})
        return offset, conjoin(*(test for test in conditions_of(mask) if test not in picked))

    def loads_in(self, term: Node) -> list[Node]:
        return [one for one in outside_reducers(term) if one.op == "load" and self.key in linear_terms(one.offset)]

    def load_in_group(self, picked: Node) -> Node:
        load = with_args(picked, self.in_group(picked))
        return load if is_safe_load(load) else with_mask(load, conjoin(inside_array(load), load.mask))

    def sorted(self, steps: StepList, name: str) -> Sorted:
        (key,) = substituted(
            [compute("select", self.condition, self.key, self.group.count)], self.rows.positions(self.rows.flat)
        )
        return counting_sort(steps, name, key, self.rows.flat, self.group.extent + 1)

    def in_order(self, roots: Sequence[Node], row: Node) -> tuple[Node, ...]:
        return substituted(roots, self.rows.positions(row))


def picks_of(steps: StepList, access: Node) -> Iterator[Pick]:
    tests = conditions_of(access.mask)
    for key in linear_terms(access.offset):
        if key and not isinstance(key, Axis) and any(part.op == "load" for part in graph_nodes([key])):
            limits = [test.limit.high for test in tests if test.op == "check" and test.position is key]
            count = min(limits, default=key.high + 1 if key.low >= 0 else 0)
            if count and count * steps.tuning.least_group_rows <= volume(key.free) < 2**31:
                condition = conjoin(*(test for test in tests if test.free <= key.free))
                yield Pick(key, condition, Group(in_order(key.free)), Axis("group", count))


def is_worthwhile(steps: StepList, pick: Pick, total: Node, rows: Collection[Axis]) -> bool:
    """The total still runs over the `rows` in their own order."""
    groups, work = pick.group.extent, volume(total.free.union(total.axes).difference(rows, [pick.group]))
    return groups * steps.tuning.grouping_cost <= work and total in worthwhile_products(steps, [total])


def outside_reducers(term: Node) -> Iterator[Node]:
    return graph_nodes([term], lambda node: not node.is_reducer)


def is_opened(node: Node) -> bool:
    return direct_factors(node) is not None


def tested(condition: Node) -> Hashable:
    """Arrays that are picked by one key each have a check, which differs only in where it reports."""
    return condition.args if condition.op == "check" else condition


def fills_tiles(steps: StepList, total: Node) -> bool:
    """Whether it is a large product as it stands, as with one key for each sequence of a batch."""
    product = worthwhile_products(steps, [total]).get(total)
    return bool(product and min(map(nominal_volume, (product.rows, product.columns))) > steps.tuning.most_grouped_side)


def with_picked_products_stored(steps: StepList, nest: Nest) -> Nest:
    """The innermost one."""
    for node in graph_nodes(nest.effects):
        if node.op != "sum" or node.detail.ordered or not may_be_regrouped(node) or fills_tiles(steps, node):
            continue
        if found := grouped_by_any(steps, nest.name, node) or grouped_in_part(steps, nest.name, node):
            return replaced(nest, {node: found})
    return nest


def grouped_by_any(steps: StepList, name: str, total: Node) -> Node | None:
    picks = (pick for load in outside_reducers(total.term) if load.op == "load" for pick in picks_of(steps, load))
    return next(filter(None, (grouped(steps, name, total, pick) for pick in picks)), None)


def grouped_in_part(steps: StepList, name: str, total: Node) -> Node | None:
    """Of a term that adds several products, as the input's gradient in a gated layer does, the first that can be."""
    parts = sums_of_addends(steps, total)
    for place, part in enumerate(parts):
        if found := grouped_by_any(steps, name, part):
            return sum_of([*parts[:place], found, *parts[place + 1 :]])
    return None


def grouped(steps: StepList, name: str, total: Node, pick: Pick) -> Node | None:
    """Plans the product, and gives what stands for the sum. That goes on over the axes that the key varies with."""
    rows, inner = pick.rows.axes, [axis for axis in total.axes if axis not in pick.key.free]
    own, needed = {*rows, *inner}, set(map(tested, conditions_of(pick.condition)))
    checks = (node for node in outside_reducers(total.term) if node.op == "check" and tested(node) in needed)
    pick = pick._replace(condition=conjoin(pick.condition, *checks))

    factors = (node for node in graph_nodes([filtered_term(total)[0]], is_opened) if not is_opened(node))
    weights = [factor for factor in factors if any(not load.free <= own for load in pick.loads_in(factor))]
    picked = [load for factor in weights for load in pick.loads_in(factor)]
    if not inner or not picked or any(not needed <= set(map(tested, conditions_of(n.mask))) for n in picked):
        return None
    in_group = transform(weights, given={load: pick.load_in_group(load) for load in picked})
    (term,) = transform([total.term], given=dict(zip(weights, in_group, strict=True)))
    filters = conditions_of(total.mask)
    within = conjoin(*(test for test in filters if not test.free.isdisjoint(inner)))

    def product(key: Node, term: Node, mask: Node) -> Node:
        return reducer("sum", [pick.group, *inner], term, conjoin(compute("eq", key, pick.group), mask))

    trial = product(pick.key, term, within)
    if not is_worthwhile(steps, pick, trial, rows) or 4 * volume(trial.free) > MOST_STORED * steps.budget:
        return None
    if set(worthwhile_products(steps, [trial])[trial].batch) & set(rows):
        return None
    # Sorted by the key alone, it is the same product under any condition, and is stored once.
    exists = conjoin(compute("ge", pick.key, 0), compute("lt", pick.key, pick.group.count))
    order, columns = pick._replace(condition=exists).sorted(steps, name), in_order(trial.free.difference(rows))
    result = product(order.key, *pick.in_order([term, within], order.source))
    stored = steps.materialise(f"{name}_grouped", [result], [order.axis, *columns])[result]
    (place,) = substituted([order.place], {order.axis: row_major(rows, rows)})
    outside = conjoin(*(test for test in filters if test.free.isdisjoint(inner)))
    (stored,) = substituted([stored], {order.axis: place})
    stored = compute("select", pick.condition, stored, NOTHING)
    return reducer("sum", [axis for axis in total.axes if axis not in inner], stored, outside)


def plan_picked_scatter(steps: StepList, nest: Nest) -> Literal[True] | None:
    update, *others = nest.effects
    if others or update.op != "update" or update.detail.combine != "sum" or not is_rectangular(update):
        return None
    for pick in picks_of(steps, update) if update.value.dtype == "float32" and not update.volatile else ():
        offset, mask = pick.in_group(update)
        strides = affine(offset).strides
        axes = sorted(offset.free, key=lambda axis: -(strides.get(axis) or 0))
        is_dense = all(strides.get(axis) == volume(axes[place + 1 :]) for place, axis in enumerate(axes))
        summed = [axis for axis in update.axes if axis not in pick.key.free]
        if not is_dense or volume(axes) != update.buffer.last + 1 or at_origin(offset, axes) is not ZERO:
            continue
        if offset.free != {pick.group, *nest.outer} or not pick.key.free <= set(update.axes):
            continue
        trial = reducer("sum", update.axes, update.value, conjoin(compute("eq", pick.key, pick.group), mask))
        if is_worthwhile(steps, pick, trial, pick.rows.axes):
            order = pick.sorted(steps, nest.name)
            term, mask = pick.in_order([update.value, mask], order.source)
            total = reducer("sum", [order.axis, *summed], term, conjoin(compute("eq", order.key, pick.group), mask))
            sums, element = ScratchArray(f"{nest.name}_grouped", total, axes), Axis("k", volume(axes))
            steps.add(Nest(nest.name, tuple(axes), (sums.store(total),)))
            combine_into(steps, nest.name, update.buffer, element, "add", sums.flattened(element).load())
            return True
    return None
