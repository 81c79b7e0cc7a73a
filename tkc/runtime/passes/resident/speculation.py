"""Spares a resident loop the tests of `mulz`, as `passes/speculate_mulz.py` does for a nest.

    for t: dh = mulz(dh, a[t])      ->  for t: dh = dh * a[t];  and if a result is NaN, all that again with `mulz`

Precondition: whatever a changed product reaches, also through the loop's arrays, passes a NaN on. The results can be
put back as they were, as zeros or from a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, reduce
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ...graph.arithmetic import compute
from ...graph.build import load_node, set_flag_node
from ...graph.nodes import FIELD_PLACES, Axis, Buffer, LoadInfo, Nest, Node, graph_nodes
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal
from ..speculate_mulz import NAN_CARRIERS
from .body import Item, array_like, copying_nest, map_statements, statements_in
from .sums import is_added


def spoiled_arrays(body: Sequence[Item]) -> set[Buffer] | None:
    """Those that a plain product may give a NaN; or None if that could be swallowed."""
    nodes = list(graph_nodes(effect for statement in statements_in(body) for effect in statement.effects))
    spoiled, arrays, count = set[Node](), set[Buffer](), -1
    while count < (count := len(arrays)):
        for node in nodes:
            fields = ("value",) if is_added(node) else NAN_CARRIERS.get(node.op, ())
            places = {place for place, arg in enumerate(node.args) if arg in spoiled}
            if not places <= {FIELD_PLACES[field] for field in fields}:
                return None
            if places and node.dtype != "void" and "float" not in node.dtype:
                return None
            if places or node.op == "mulz" or (node.op == "load" and node.buffer in arrays):
                spoiled.add(node)
                arrays.update([node.buffer] if node.dtype == "void" else [])
    return arrays


def with_plain_products(body: Sequence[Item]) -> list[Item]:
    def rule(node: Node) -> Node:
        return compute("mul", *node.args) if node.op == "mulz" else node

    return map_statements(body, lambda statement: [statement.rewritten(rule)])


class Trial(NamedTuple):
    """What surrounds the plain loop. The arrays `zeroed` hold zeros before it."""

    tested: Sequence[Buffer]
    changed: Sequence[Buffer]
    zeroed: Collection[Buffer]

    @property
    def moved_bytes(self) -> int:
        copied = (buffer for buffer in self.changed if buffer not in self.zeroed)
        tested, saved = (sum(nominal(buffer.nbytes) for buffer in some) for some in (self.tested, copied))
        return tested + 2 * saved

    def plan(self, steps: StepList, name: str, plain: Callable[[], None], careful: Callable[[], None]) -> None:
        steps.record("speculate_mulz", name)
        copies = {buffer: array_like(buffer, "before") for buffer in self.changed if buffer not in self.zeroed}
        for buffer, copy in copies.items():
            steps.add(copying_nest(buffer, copy))
        plain()
        flag = steps.new_flag(f"{name}_needs_fallback")
        for alike in by_size(self.tested):
            index = Axis("k", alike[0].last + 1)
            values = [load_node(LoadInfo(buffer), index) for buffer in alike]
            is_nan = reduce(partial(compute, "or"), (compute("ne", value, value) for value in values))
            steps.add(Nest(f"{name}_test", (index,), (set_flag_node(flag, is_nan),)))
        with steps.only_if(flag):
            for buffer, copy in copies.items():
                steps.add(copying_nest(copy, buffer))
            for alike in by_size(buffer for buffer in self.changed if buffer in self.zeroed):
                steps.fill(f"{name}_refill", alike, 0)
            careful()


def by_size(buffers: Iterable[Buffer]) -> list[list[Buffer]]:
    """Those of one size share a launch."""
    size = attrgetter("last")
    return [list(alike) for _, alike in groupby(sorted(buffers, key=size), size)]
