"""The pass that sends a nest's products to the tensor cores: rounded to halves where the call allows, else split.

It takes one family of reducers at a time: a chain (`chains.py`), else plain products (`plain.py`). Whatever keeps the
family from being one launch is set apart first, and each part comes through this pass again:

    effects that do not need the family      get a nest of their own
    other long reducers                      are stored
    effects that cannot be its epilogue      read the family's results from scratch arrays
    windows with strided channels            are read from a copy with the channels last
    operands that are too large to store     have the nest cut into panels

A chain that is too deep or too wide for a block thus becomes a product with a stored operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal

from ...graph.build import load_node
from ...graph.divisions import with_divisions_simplified
from ...graph.nodes import (
    TRUE,
    LoadInfo,
    Nest,
    Node,
    graph_nodes,
    is_long_reducer,
    nominal_volume,
)
from ...graph.rewrite import replaced, transform, with_detail
from ...passes.store.panels import plan_in_panels
from ...passes.tidy_axes import with_axes_tidied
from ...schedule.steps import StepList
from ...schedule.target import TensorCorePasses
from ...sizes.symbolic import nominal
from .chains import with_rows_apart
from .epilogue import is_fusable, results_in
from .families import Family, best_family, chain_family
from .fusion import fused_program, with_operands_narrowed
from .hidden_products import with_hidden_products
from .like_terms import with_like_terms_joined, with_unlike_terms_apart
from .operands import stored_bytes
from .picked import plan_picked_scatter, with_picked_products_stored
from .products import factor_dtype, worthwhile_products
from .ranges import with_moving_ranges_fixed
from .row_sums import with_row_sums_joined
from .scatter_panels import plan_scatter_in_panels
from .segments import with_segments_as_filters
from .shared_operand import as_consumer, plan_with_shared_operand
from .stored_products import as_in, result_bytes, with_products_claimed, with_products_stored
from .windows import with_channels_last, with_phases_apart


def plan_on_tensor_cores(steps: StepList, nest: Nest) -> Nest | bool:
    """A scatter or a scan is left to its own pass, with its products stored."""
    if steps.gate:
        return False
    if steps.allows("group_products") and (grouped := with_products_grouped(steps, nest)) != nest:
        steps.record("group_products", nest.name)
        again = grouped is True or plan_on_tensor_cores(steps, grouped)
        return again or grouped
    if steps.allows("hidden_products") and (opened := with_hidden_products(steps, nest)) != nest:
        steps.record("hidden_products", nest.name)
        return plan_on_tensor_cores(steps, opened) or opened
    if not nest.is_repeatable:
        return with_products_stored(steps, nest)
    nest = nest._replace(effects=with_unlike_terms_apart(steps, nest.effects))
    if is_folded_at_once(steps, nest):
        return False
    family, fixed = None, with_moving_ranges_fixed(steps, nest)
    if fixed != nest:  # only a chain skips what that adds
        family = chain_family(steps, fixed := normalised(steps, fixed))
    if family:
        nest = fixed
    elif worthwhile_products(steps, nest.effects):
        nest = normalised(steps, with_phases_apart(steps, nest))
        family = best_family(steps, nest)
    return bool(family and plan_family(steps, nest, family))


def is_folded_at_once(steps: StepList, nest: Nest) -> bool:
    """Whether each product is shallow, and only a short sum reads it.

    In single precision, neither splitting an operand for so few columns nor storing the product then pays.
    """
    products, tuning = worthwhile_products(steps, nest.effects), steps.tuning
    if steps.half_dtype or not products or any(node.detail.stable or node.detail.is_claimed for node in products):
        return False

    def is_short(node: Node) -> bool:
        return node.op == "sum" and node not in products and nominal_volume(node.axes) < tuning.shortest_split_stream

    is_shallow = all(nominal_volume(node.axes) <= tuning.least_split_product[0] for node in products)
    return is_shallow and products.keys().isdisjoint(graph_nodes(nest.effects, lambda node: not is_short(node)))


def with_products_grouped(steps: StepList, nest: Nest) -> Nest | Literal[True]:
    """True once a scatter is planned."""
    nest = with_picked_products_stored(steps, with_segments_as_filters(steps, nest))
    return plan_picked_scatter(steps, nest) or nest


def normalised(steps: StepList, nest: Nest) -> Nest:
    """Its products are claimed, so that they stay on tensor cores however small a panel makes them."""
    nest = with_axes_tidied(nest._replace(effects=with_like_terms_joined(with_divisions_simplified(nest.effects))))

    def claim(node: Node) -> Node:
        products = worthwhile_products(steps, [node]) if node.is_reducer else {}
        return with_detail(node, is_claimed=True) if node in products else with_rows_apart(node, products)

    return nest._replace(effects=transform(nest.effects, claim))


def recomputed_products(steps: StepList, nest: Nest) -> list[Node]:
    """The terms of a logsumexp, and the scores that a chain computes in less time than it would take to read them."""
    products = worthwhile_products(steps, nest.effects)
    shallow = [node for node in products if nominal_volume(node.axes) <= steps.tuning.deepest_resident]
    is_chained = shallow and chain_fits(steps, normalised(steps, nest))
    return [node for node in products if node.detail.stable or (is_chained and node in shallow)]


def plan_family(steps: StepList, nest: Nest, family: Family) -> bool:
    if others := [effect for effect in nest.effects if not results_in(effect, family.own_axes)]:
        steps.add(without_effects(steps, nest, others))
        return True
    if store_other_reducers(steps, nest, family):
        return True
    if not is_fusable(nest, family.own_axes, family.common):
        return store_results(steps, nest, family)
    if (relaid := with_channels_last(steps, nest)) != nest:
        steps.add(relaid)
        return True
    sizes = {factor: stored_bytes(factor, factor_dtype(steps), groups) for factor, groups in family.factors}
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] > steps.tuning.tensor_panel_bytes and cut_into_panels(steps, nest, largest, sizes[largest]):
        return True
    if sizes[largest] > max(steps.budget, steps.tuning.tensor_panel_bytes):
        return False
    if not steps.half_dtype:
        steps.record("split_products", nest.name)
    family.plan(nest)
    return True


def plan_with_operand_shared(steps: StepList, nests: Sequence[Nest]) -> bool:
    """Plans the nests, if they hold just two products and these have one large operand."""
    parts, first = [], list[tuple[Nest, list[Node]]]()
    for nest in nests:
        if not nest.is_repeatable:
            return False
        nest = normalised(steps, nest)
        others = [effect for effect in nest.effects if not worthwhile_products(steps, [effect])]
        first.append((nest, others))
        rest = replaced(nest._replace(effects=tuple(e for e in nest.effects if e not in others)), stored_values(others))
        groups: dict[frozenset[Node], list[Node]] = {}
        for effect in rest.effects:
            groups.setdefault(frozenset(worthwhile_products(steps, [effect])), []).append(effect)
        parts += [rest._replace(effects=tuple(effects)) for effects in groups.values()]
    consumers = [one for part in parts if (one := as_consumer(steps, part)) and not chain_fits(steps, part)]
    written = {effect.buffer for part in parts for effect in part.effects}
    reads = {node.buffer for nest in nests for node in graph_nodes(nest.effects) if node.op == "load"}
    if len(parts) != 2 or len(consumers) != 2 or written & reads or any(others for _, others in first[1:]):
        return False
    prologue = first[0][0]._replace(effects=tuple(first[0][1]))
    return plan_with_shared_operand(steps, prologue, consumers)


def with_sums_joined_to_chains(steps: StepList, nest: Nest, simplified: Callable[[Nest], Nest]) -> Nest:
    @cache
    def prepared(one: Nest) -> Nest:
        return normalised(steps, one if one is nest else simplified(one))

    return with_row_sums_joined(steps, nest, prepared)


def chain_fits(steps: StepList, nest: Nest) -> bool:
    return chain_family(steps, nest) is not None


def without_effects(steps: StepList, nest: Nest, effects: Sequence[Node]) -> Nest:
    """Plans them, and gives the rest of the nest."""
    steps.add(nest._replace(effects=tuple(effects)))
    rest = nest._replace(effects=tuple(effect for effect in nest.effects if effect not in effects))
    return replaced(rest, stored_values(effects))


def stored_values(effects: Sequence[Node]) -> dict[Node, Node]:
    """The loads that can stand for what the effects have computed."""
    stores = [one for one in effects if one.op == "store" and one.mask is TRUE and one.value.dtype == "float32"]
    return {
        one.value: load_node(LoadInfo(one.buffer), one.offset)
        for one in stores
        if one.value.args and one.value.free == one.offset.free and not one.axes
    }


def store_other_reducers(steps: StepList, nest: Nest, family: Family) -> bool:
    own = {*family.own_axes, *family.inner}

    def is_other(node: Node) -> bool:
        return is_long_reducer(node) and own.isdisjoint(graph_nodes([node]))

    others = [node for node in graph_nodes(nest.effects, lambda node: not is_other(node)) if is_other(node)]
    others = [node for node in others if all(axis.exact for axis in node.free) and result_bytes(node) <= steps.budget]
    if others:
        alike = [node for node in others if node.free == others[0].free]
        steps.add(replaced(nest, steps.materialise(f"{nest.name}_inner", alike, as_in(nest, alike[0].free))))
    return bool(others)


def store_results(steps: StepList, nest: Nest, family: Family) -> bool:
    largest = max(family.own_axes, key=result_bytes)
    if result_bytes(largest) > steps.budget:
        return cut_into_panels(steps, nest, largest, result_bytes(largest), steps.budget)
    rows = [node for node, axes in family.own_axes.items() if not axes]
    matrices = [node for node in family.own_axes if node not in rows]
    steps.add(replaced(nest, steps.materialise(f"{nest.name}_product", rows, as_in(nest, family.common), matrices)))
    return True


def cut_into_panels(steps: StepList, nest: Nest, value: Node, size: int, room: int = 2**62) -> bool:
    """Along the first axis of the value that is long enough, else along its longest."""
    axes, room = [axis for axis in nest.outer if axis in value.free], min(room, steps.tuning.tensor_panel_bytes)
    fitting = [axis for axis in axes if size <= room * nominal(axis.extent)]
    axis = fitting[0] if fitting else max(axes, key=lambda axis: nominal(axis.extent), default=None)
    if axis is None or (extent := nominal(axis.extent)) < 2:
        return False
    plan_in_panels(steps, nest, axis, max(min(room * extent // size, extent - 1), 1))
    return True


PASSES = TensorCorePasses(
    fused_program,
    plan_with_operand_shared,
    with_sums_joined_to_chains,
    plan_on_tensor_cores,
    plan_scatter_in_panels,
    with_products_claimed,
    recomputed_products,
    with_operands_narrowed,
)
