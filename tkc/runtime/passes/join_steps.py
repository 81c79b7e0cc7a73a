"""Joins neighbouring nests of a loop's step that go over the same points, since each launch counts in every step.

    log[t, i] = u[i]                            log[t, i] = u[i];  new[i] = v = f(u[i - 1], u[i]);  y[t, i] = v
    new[i] = f(u[i - 1], u[i])
    y[t, i] = new[i]

Precondition: the nests only store, one element each for a point. The later one writes nothing that the earlier one
touches, and reads its results only at the element of the same point. It gets them rounded, as from memory, and
none that was made of the element that it overwrote.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.affine import are_equal
from ..graph.arithmetic import compute
from ..graph.nodes import TRUE, Nest, Node, constant, graph_nodes, is_long_reducer, loaded_by
from ..graph.rewrite import substituted, transform
from ..schedule.steps import StepList, TracedNest

MOST_STORES = 8
FORWARDED = ("float32", "float64", "int64", "bool")  # the dtypes in which values are computed


def with_neighbours_joined(steps: StepList, nests: Sequence[TracedNest]) -> list[TracedNest]:
    result: list[TracedNest] = []
    for traced in nests:
        if result and steps.allows("join_steps") and (nest := joined(result[-1].nest, traced.nest)):
            steps.record("join_steps", nest.name)
            result[-1] = result[-1]._replace(nest=nest)
        else:
            result.append(traced)
    return result


def joined(first: Nest, second: Nest) -> Nest | None:
    effects = (*first.effects, *second.effects)
    if len(effects) > MOST_STORES or any(effect.op != "store" or effect.axes for effect in effects):
        return None
    if [axis.extent for axis in first.outer] != [axis.extent for axis in second.outer]:
        return None
    # Two long reducers may each need a schedule of their own; and a nest that overwrites cannot be tried again.
    is_heavy = [any(map(is_long_reducer, graph_nodes(nest.effects))) for nest in (first, second)]
    if all(is_heavy) or (any(is_heavy) and any(effect.volatile for effect in effects)):
        return None
    written = {effect.buffer for effect in first.effects}
    if not (written | loaded_by(first.effects)).isdisjoint(effect.buffer for effect in second.effects):
        return None
    if is_heavy[1] and not written.isdisjoint(loaded_by(second.effects)):
        return None
    moved = substituted(second.effects, dict(zip(second.outer, first.outer, strict=True)))
    if not (later := with_stores_forwarded(first.effects, moved)):
        return None
    is_copy = all(effect.value.op == "load" for effect in first.effects)
    return Nest(second.name if is_copy else first.name, first.outer, (*first.effects, *later))


def with_stores_forwarded(stores: Sequence[Node], later: Sequence[Node]) -> tuple[Node, ...] | None:
    """The later effects of the same point, with values in place of their loads. None if they read other elements."""
    written, forwarded = {store.buffer for store in stores}, dict[Node, Node]()
    for load in (node for node in graph_nodes(later) if node.op == "load" and node.buffer in written):
        own = (one for one in stores if one.buffer is load.buffer and one.mask is TRUE)
        store = next((one for one in own if are_equal(one.offset, load.offset)), None)
        is_plain = not load.offset.risky and written.isdisjoint(loaded_by([load.mask]))
        if not store or store.volatile or not is_plain or load.dtype not in FORWARDED:
            return None
        value = compute("rounded", store.value) if "float" in load.dtype else store.value
        forwarded[load] = compute("select", load.mask, value, constant(0, load.dtype))
    return transform(later, given=forwarded)
