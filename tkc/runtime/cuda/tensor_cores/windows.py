"""Brings products over sliding windows to a form whose tiles can be copied from the arrays themselves.

    sum[f, t](g[f, h // 2 - t] * k[f, 2 * t + h % 2])  ->  the same at h = 2 * a + r, where only `r` reaches `k`
    x[b, c, pad(h + p)]                                ->  a copy x'[b, u, c], read at u = h + p

Precondition: a divided axis is parallel, and the nest only stores single elements. A read loses a condition only if its
term is dropped wherever that fails. A copy holds every offset that its read can have.
"""

from __future__ import annotations

from functools import partial

from ...graph.affine import affine
from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import load_node, rebind
from ...graph.guards import inside_array
from ...graph.nodes import TRUE, Axis, Nest, Node, graph_nodes, is_known, is_safe_load, volume
from ...graph.rewrite import at_origin, replaced, substituted, transform, with_args, with_fields, with_mask
from ...loops.tiles import CHUNK
from ...passes.split_divided_axes import DIVISIONS, is_small_division
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from .products import as_read, factor_dtype, worthwhile_products


def with_phases_apart(steps: StepList, nest: Nest) -> Nest:
    """Only where both factors of a product vary with the axis, as in the gradient of a strided convolution."""
    if any(effect.op != "store" or effect.axes for effect in nest.effects):
        return nest
    batches = {axis for product in worthwhile_products(steps, nest.effects).values() for axis in product.batch}
    divisions = (node for node in graph_nodes(nest.effects) if is_small_division(node, steps.tuning))
    periods = {axis: node.right.low for node in divisions for axis in node.free if node.free == {axis}}
    split = nest
    for axis in (axis for axis in nest.outer if axis in batches and axis.extent > periods.get(axis, axis.extent)):
        cycle, phase = Axis(axis.name, ceil_div(axis.extent, periods[axis])), Axis(f"{axis.name} phase", periods[axis])
        index = compute("add", compute("mul", cycle, phase.extent), phase)
        inside = compute("lt", index, axis.count)
        if inside is not TRUE and any(node.op == "check" for node in graph_nodes(nest.effects)):
            return nest
        effects = transform(substituted(split.effects, {axis: index}), partial(with_cycles_outside, cycle=cycle))
        effects = transform(effects, kept_inside)
        outer = tuple(part for other in split.outer for part in ((cycle, phase) if other is axis else (other,)))
        split = Nest(nest.name, outer, tuple(rebind(effect, (), mask=inside) for effect in effects))
    split = split._replace(effects=transform(split.effects, with_masks_narrowed))
    remaining = [volume(product.batch) for product in worthwhile_products(steps, split.effects).values()]
    return split if remaining and max(remaining) < volume(batches) else nest


def with_cycles_outside(node: Node, cycle: Axis) -> Node:
    """`(2 * a + r) // 2` is `a + r // 2`."""
    if node.op not in DIVISIONS or node.dtype != "int64" or not is_known(node.right) or node.right.low < 1:
        return node
    multiple, rest = divmod(affine(node.left).strides.get(cycle) or 0, node.right.low)
    if not multiple or rest or node.left.magnitude >= 2**62:
        return node
    start = at_origin(node.left, [cycle])
    if node.op in ("mod", "remainder"):
        return compute("mod", start, node.right)
    return compute("add", compute("mul", cycle, multiple), compute("floordiv", start, node.right))


def kept_inside(node: Node) -> Node:
    is_loose = node.op == "load" and not is_safe_load(node)
    return with_mask(node, conjoin(node.mask, inside_array(node))) if is_loose else node


def with_masks_narrowed(node: Node) -> Node:
    """A read need not test the sum's filter along axes that its offset does not have."""
    if node.op != "sum" or node.mask is TRUE:
        return node
    filters, given = conditions_of(node.mask), {}
    for load in (load for load in graph_nodes([node.term]) if load.op == "load"):
        kept = [t for t in conditions_of(load.mask) if t not in filters or t.risky or t.free <= load.offset.free]
        given[load] = kept_inside(with_mask(load, conjoin(*kept))) if conjoin(*kept) is not load.mask else load
    return with_fields(node, value=transform([node.term], given=given)[0])


def with_channels_last(steps: StepList, nest: Nest) -> Nest:
    """For reads that meet each element several times, and would else be stored so many times over."""
    dtype = factor_dtype(steps)
    for factor in (factor for one in worthwhile_products(steps, nest.effects).values() for factor in one.factors):
        read = as_read(factor, dtype)
        if not read or volume(read.free) < 2 * (read.buffer.last - read.buffer.first + 1):
            continue
        strides = affine(read.offset).strides
        tests = [test for test in conditions_of(read.mask) if test not in conditions_of(inside_array(read))]
        whole = [axis for axis, stride in strides.items() if stride and axis.extent % CHUNK == 0]
        whole = [axis for axis in whole if all(axis not in test.free for test in tests)]
        channel = min(whole, key=lambda axis: abs(strides[axis] or 0), default=None)
        load = next(node for node in graph_nodes([factor]) if node.op == "load" and node.offset is read.offset)
        if channel and (strides[channel] or 0) > 1 and (copy := copied(steps, nest.name, load, channel)):
            return replaced(nest, {load: copy})
    return nest


def copied(steps: StepList, name: str, load: Node, channel: Axis) -> Node | None:
    """The axes with longer strides than the channel's stay. The rest of the offset becomes one axis."""
    strides, size = affine(load.offset).strides, load.buffer.last - load.buffer.first + 1
    slow = [axis for axis, stride in strides.items() if stride and abs(stride) >= (strides[channel] or 0)]
    slow.sort(key=lambda axis: (axis is channel, -abs(strides[axis] or 0)))
    rest = at_origin(load.offset, slow)
    place = Axis("place", rest.high - rest.low + 1)
    if rest.risky or volume([*slow, place]) > 2 * size:
        return None
    offset = compute("add", place, rest.low)
    for axis in slow:
        offset = compute("add", offset, compute("mul", axis, strides[axis] or 0))
    element = kept_inside(load_node(load.detail, offset))
    stored = steps.materialise(f"{name}_channels", [element], [*slow[:-1], place, channel])[element]
    (offset,) = substituted([stored.offset], {place: compute("sub", rest, rest.low)})
    tests = [test for test in conditions_of(load.mask) if test not in conditions_of(inside_array(load))]
    return with_args(stored, [offset, conjoin(*tests)])
