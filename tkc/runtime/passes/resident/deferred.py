"""Finishes after a resident loop what a step only reports of a sum that is too long for one block.

    for t: y[t] = sqrt(sum[b](f))       ->  for t: total[t] += sum[b](f);  then y[t] = sqrt(total[t]) for all t

Precondition: the loop does not read the result, one statement writes it, and that needs nothing else of the state. It
writes other elements in each step, or adds to the same ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...graph.affine import affine
from ...graph.arithmetic import compute, row_major
from ...graph.build import binder, load_node, reducer
from ...graph.nodes import TRUE, ZERO, Axis, BinderInfo, Buffer, LoadInfo, Nest, Node, graph_nodes, is_known, volume
from ...graph.rewrite import substituted, transform, with_fields
from .body import Item, Loop, Statement, dense_offset, element, new_array, read_in, statements_in, written_in
from .sums import addends, is_added


class Deferred(NamedTuple):
    body: list[Item]
    totals: list[Buffer]  # which start at 0
    nests: list[Nest]  # to run after the loop


def long_sums(roots: Sequence[Node], longest: int) -> list[Node]:
    outermost = graph_nodes(roots, lambda node: not node.is_reducer)
    return [node for node in outermost if node.op == "sum" and volume(node.axes) > longest]


def with_long_sums_inlined(body: Sequence[Item], live: Collection[Buffer], longest: int) -> list[Item]:
    """A temporary that holds a long sum for one later statement ties the blocks together, where the sum would not."""
    items = [
        item._replace(body=with_long_sums_inlined(item.body, live, longest)) if isinstance(item, Loop) else item
        for item in body
    ]
    for place in range(len(items)):
        first = items[place]
        for store in first.effects if isinstance(first, Statement) and not first.is_sequential else ():
            is_plain = store.op == "store" and store.buffer not in live
            if is_plain and store.value.op == "sum" and long_sums([store.value], longest):
                items = inlined(items, place, store) or items
    return [item for item in items if isinstance(item, Loop) or item.effects]


def inlined(items: Sequence[Item], place: int, store: Node) -> list[Item] | None:
    first, buffer, at = items[place], store.buffer, store.offset.args
    readers = [number for number, item in enumerate(items) if buffer in read_in([item])]
    writes = sum(effect.buffer is buffer for statement in statements_in(items) for effect in statement.effects)
    if len(readers) != 1 or writes != 1 or readers[0] <= place:
        return None
    reader, needs = items[readers[0]], Statement((), (store,)).read
    assert isinstance(first, Statement)
    if not isinstance(reader, Statement) or needs & written_in(items[place : readers[0]]):
        return None
    loads = [load for load in reader.loads if load.buffer is buffer]
    if reader.is_sequential or not is_whole(store, first) or not all(is_whole(load, reader) for load in loads):
        return None
    points = {load: dict(zip(at, load.offset.args, strict=True)) for load in loads}
    values = {load: substituted([store.value], {a: points[load][a] for a in first.axes})[0] for load in loads}
    changed = {
        place: first._replace(effects=tuple(effect for effect in first.effects if effect is not store)),
        readers[0]: reader.rewritten(given=values),
    }
    return [changed.get(number, item) for number, item in enumerate(items)]


def is_whole(access: Node, statement: Statement) -> bool:
    """Whether each point of the statement touches one element of the array, and together they touch all."""
    subscripts = access.offset.args
    covers = all(one.high + 1 == extent for one, extent in zip(subscripts, access.buffer.shape, strict=True))
    return (
        covers
        and access.mask is TRUE
        and Counter(one for one in subscripts if one is not ZERO) == Counter(statement.axes)
    )


def with_long_sums_deferred(body: Sequence[Item], longest: int) -> Deferred:
    (loop,), result = body, Deferred([], [], [])
    assert isinstance(loop, Loop)
    read, effects = read_in(body), [effect for statement in statements_in(body) for effect in statement.effects]
    items: list[Item] = []
    for item in loop.body:
        if isinstance(item, Statement) and is_known(loop.length) and not item.is_sequential and not item.collides:
            alone = [
                e for e in item.effects if e.buffer not in read and sum(x.buffer is e.buffer for x in effects) == 1
            ]
            changed = {effect: deferred(loop.step, item.axes, effect, longest, result) for effect in alone}
            item = item._replace(effects=tuple(new for e in item.effects for new in changed.get(e, [e])))
        items.append(item)
    return result._replace(body=[loop._replace(body=items)])


def deferred(step: Axis, axes: Sequence[Axis], effect: Node, longest: int, result: Deferred) -> list[Node]:
    """The effects that stay in the loop."""
    sums, subscripts = long_sums([effect.value], longest), effect.offset.args
    rest = graph_nodes([effect.value, effect.mask, *subscripts], lambda node: node not in sums)
    summed = [axis for total in sums for axis in total.axes]
    if not sums or any(node.op == "element" for node in rest):
        return [effect]
    if is_added(effect) and all(
        one.total or not long_sums([one.value], longest) for one in addends(effect.value, summed)
    ):
        return [effect]  # each block can add its own terms as it is
    moves = any(one.free == {step} and affine(one).strides[step] for one in subscripts)
    if not moves and (not is_added(effect) or step in effect.offset.free):
        return [effect]
    points = {axis: axis.twin() for axis in (step, *axes)}
    shape, own = [axis.extent for axis in points], list(points.values())
    totals = {total: new_array(f"{effect.buffer.name}_total", total.dtype, shape) for total in sums}
    reads = {total: load_node(LoadInfo(array), row_major(own, own)) for total, array in totals.items()}
    late = with_fields(effect, position=compute("add", dense_offset(effect), effect.offset.detail))
    (late,) = substituted(transform([late], given=reads), points)
    if not moves:
        late = with_fields(late, value=reducer("sum", own[:1], late.value, late.mask), mask=TRUE)
    result.totals.extend(totals.values())
    result.nests.append(Nest(effect.buffer.name, tuple(own[not moves :]), (late,)))
    return [binder("update", BinderInfo((), array, "sum"), one, element(points), TRUE) for one, array in totals.items()]
