"""Fixes the moving ranges that keep a sum from being a product, by `graph/moving_ranges.py`."""

from __future__ import annotations

from ...graph.moving_ranges import with_fixed_range
from ...graph.nodes import Nest, graph_nodes
from ...schedule.steps import StepList
from .products import worthwhile_products


def with_moving_ranges_fixed(steps: StepList, nest: Nest) -> Nest:
    for axis in dict.fromkeys(axis for node in graph_nodes(nest.effects) for axis in node.axes):
        if steps.tuning.long_axis <= axis.extent < 2**31 and axis.kind == "loop":
            both = [nest, with_fixed_range(nest, axis)]
            nest = nest if both[1] is nest else max(both, key=lambda one: len(worthwhile_products(steps, one.effects)))
    return nest
