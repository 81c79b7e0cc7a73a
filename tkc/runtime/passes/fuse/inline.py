"""Computes a temporary inside the one reducer that reads it, where each element is met just once.

    for i, j: t[i, j] = f(i, j);  for i: y[i] = sum[j](t[i, j] * w[j])  ->  for i: y[i] = sum[j](f(i, j) * w[j])

Precondition: nothing else needs the temporary, and nothing that it is made of changes in between. Its own sums are
short, and are written out, so that it has the same bits wherever a later pass computes it again.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from ...graph.affine import affine, are_equal
from ...graph.arithmetic import compute
from ...graph.nodes import TRUE, Axis, Buffer, Nest, Node, graph_nodes, is_rectangular, loads_of, nominal_volume
from ...graph.rewrite import replaced, substituted
from ...schedule.steps import StepList
from ...sizes.symbolic import surely_equal
from ..tidy_axes import with_small_sizes_fixed
from .groups import Group
from .kinds import long_reducers
from .points import MOST_NODES, with_short_sums_written_out, with_twins_shared


def with_temporaries_inlined(steps: StepList, groups: Sequence[Group], kept: Container[Buffer]) -> list[Group]:
    """`kept` are the arrays that anything outside these groups touches."""
    result = list(groups)
    for place, producer in reversed(list(enumerate(groups))):
        users = [one for one in result if one is not producer and (one.reads | one.writes) & producer.writes]
        if len(users) != 1 or any(buffer in kept for buffer in producer.writes) or users[0].writes & producer.writes:
            continue
        last = result.index(users[0])
        is_stable = last > place and not any(one.writes & producer.reads for one in result[place : last + 1])
        if is_stable and (nest := inlined(steps, producer.nest, users[0].nest)):
            steps.record("inline_temporaries", nest.name)
            result[last] = users[0].with_nest(nest)
            del result[place]
    return result


def inlined(steps: StepList, producer: Nest, consumer: Nest) -> Nest | None:
    if not consumer.is_repeatable or not long_reducers(consumer.effects) or long_reducers(producer.effects):
        return None
    stats = steps.stats(consumer)
    if stats.work < steps.tuning.least_fused_work or len({e.buffer for e in producer.effects}) < len(producer.effects):
        return None
    values: dict[Node, Node] = {}
    for store in with_short_sums_written_out(with_small_sizes_fixed(producer).effects):
        loads = loads_of(store.buffer, consumer.effects)
        is_whole = store.op == "store" and store.mask is TRUE and is_rectangular(store) and not store.volatile
        if not is_whole or store.buffer.dtype not in ("float32", "float64") or len({one.free for one in loads}) != 1:
            return None
        for load in loads:
            loops = [
                node for node in stats.binders if not load.free.isdisjoint(node.axes) and load in graph_nodes([node])
            ]
            is_met_once = nominal_volume(stats.loops_around(load.free)) == nominal_volume(load.free) and len(loops) == 1
            if not is_met_once or not (places := matched_axes(store, (*producer.outer, *store.axes), load)):
                return None
            values[load] = compute("rounded", *substituted([store.value], places))
    if any(node.is_reducer for node in graph_nodes(values.values())):
        return None
    effects = with_twins_shared(with_small_sizes_fixed(replaced(consumer, values)).effects)
    return consumer._replace(effects=effects) if sum(1 for _ in graph_nodes(effects)) <= MOST_NODES else None


def matched_axes(store: Node, axes: Sequence[Axis], load: Node) -> dict[Axis, Node] | None:
    """For each axis of the store, that along which the load goes through the same elements."""
    written, read, places = affine(store.offset).strides, affine(load.offset).strides, dict[Axis, Node]()
    if load.mask is not TRUE or None in (*written.values(), *read.values()):
        return None
    for axis in axes:
        alike = [one for one, stride in read.items() if surely_equal(stride or 0, written.get(axis) or 0)]
        if not (fitting := [one for one in alike if one.exact and surely_equal(one.extent, axis.extent)]):
            return None
        places[axis] = fitting[0]
    return places if are_equal(substituted([store.offset], places)[0], load.offset) else None
