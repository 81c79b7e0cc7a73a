"""Cuts a scatter into panels, where its terms hold products that are too large to store whole.

    g[at[m], d] += sum[f](c[m, f] * w[f, d])  ->  for each panel of m: p[m, d] = sum[f](c[m, f] * w[f, d]);
                                                                       g[at[m], d] += p[m, d]

Precondition: the call is in halves. One update adds over a rectangle, and does not read its array. Its products have
enough terms to repay being stored. The panels run in a fixed order, and are few enough for a plain sum.
"""

from __future__ import annotations

from ...graph.build import load_node
from ...graph.nodes import Axis, Buffer, LoadInfo, Nest, graph_nodes, is_rectangular, nominal_volume
from ...graph.rewrite import with_detail
from ...passes.long_scatter import combine_into
from ...passes.scatter import is_long_sum
from ...passes.store.joint_panels import MOST_PANELS_IN_SINGLE, within_panel
from ...passes.store.panels import disjoint_panels
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal
from .products import worthwhile_products
from .stored_products import result_bytes, with_products_claimed, with_products_stored


def plan_scatter_in_panels(steps: StepList, nest: Nest) -> bool:
    update, *others = nest.effects
    if others or update.op != "update" or update.detail.combine != "sum" or update.volatile or not steps.half_dtype:
        return False
    products = worthwhile_products(steps, nest.effects)
    stored = [node for node in graph_nodes(nest.effects, lambda node: node not in products) if node in products]
    if not stored or not is_rectangular(update):
        return False
    axes = [axis for axis in update.axes if all(axis in node.free for node in stored)]
    if not axes or any(nominal_volume(node.axes) < steps.tuning.least_hidden_side for node in stored):
        return False
    if sum(nominal_volume(node.axes) for node in products) < steps.tuning.least_scattered_depth:
        return False
    axis = max(axes, key=lambda axis: nominal(axis.extent))
    most = steps.budget * nominal(axis.extent) // max(map(result_bytes, stored))
    if not most or nominal(axis.extent) > MOST_PANELS_IN_SINGLE * most:
        return False
    nest = with_products_claimed(steps, nest)
    for panel in disjoint_panels(steps, axis, most):
        part = with_products_stored(steps, within_panel(nest, axis, panel))
        if is_long_sum(update):
            add_as_one_term(steps, part)
        else:
            steps.target.plan_scatter(steps, steps.stats(part))
    return True


def add_as_one_term(steps: StepList, nest: Nest) -> None:
    """A scatter bounds only its own chain of additions. Straight into the array, the panels' would make one chain."""
    (update,) = nest.effects
    target = update.buffer
    sums, element = Buffer(f"{nest.name}_panel", target.dtype, 0, target.last), Axis("k", target.last + 1)
    steps.fill(f"{nest.name}_clear", [sums], 0)
    steps.target.plan_scatter(steps, steps.stats(nest._replace(effects=(with_detail(update, target=sums),))))
    combine_into(steps, nest.name, target, element, "add", load_node(LoadInfo(sums), element))
