"""Rewrites a whole program for the tensor cores, before its nests are planned one by one.

    a[i, j] = sum[k](x[i, k] * w[j, k]); y[i, j] = a[i, j] * sum[k](x[i, k] * u[j, k])   ->  one nest
    g[c, d] = sum[n](p[n, c] * x[n, d]); g[at[n], d] += s * x[n, d]                      ->  one product
    y = 0; y[n, f] += sum[d](x[n, d] * w[e, f, d]) where e, n in ptr[e]:ptr[e + 1]       ->  one grouped product

Arrays that only serve as factors are stored as `bfloat16`, and so is a product that only the gradients read, as in
PyTorch. A `float16` could overflow, so there they stay in single precision.

Precondition: two nests become one only if the second reads the first's arrays at the very entries that it stores. A
scatter joins the product that has just filled its whole array, or a fill of constants that nothing has used since.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ...graph.affine import affine
from ...graph.arithmetic import compute, conjoin, convert
from ...graph.build import load_node
from ...graph.nodes import TRUE, ZERO, Axis, Buffer, Nest, Node, equals, graph_nodes, is_rectangular, loaded_by, volume
from ...graph.rewrite import at_origin, replaced, substituted, transform, with_detail, with_fields
from ...graph.terms import addends_of
from ...schedule.steps import StepList
from .chains import reducers_in
from .like_terms import position_in, split_product, with_left_factor_added, without_factor
from .products import NOTHING, as_read, worthwhile_products
from .segments import gathered, segment_of


def loads_in(roots: Iterable[Node]) -> list[Node]:
    return [node for node in graph_nodes(roots) if node.op == "load"]


def with_nests_fused(steps: StepList, first: Nest, second: Nest) -> Nest | None:
    """They must have products with an operand in common."""
    if not first.is_repeatable or not second.is_repeatable:
        return None
    operands = [loaded_by(worthwhile_products(steps, nest.effects)) for nest in (first, second)]
    if [axis.extent for axis in first.outer] != [axis.extent for axis in second.outer] or not operands[0] & operands[1]:
        return None
    effects = substituted(second.effects, dict(zip(second.outer, first.outer, strict=True)))
    stores = {(one.buffer, one.offset): one.value for one in first.effects if one.mask is TRUE and not one.axes}
    written = {effect.buffer for effect in first.effects}
    reads = {load: stores.get((load.buffer, load.offset)) for load in loads_in(effects) if load.buffer in written}
    forwarded = {load: value for load, value in reads.items() if value and load.mask is TRUE}
    if not reads or len(forwarded) < len(reads) or any(e.buffer in written | loaded_by(first.effects) for e in effects):
        return None
    return first._replace(effects=(*first.effects, *transform(effects, given=forwarded)))


def with_scatter_joined(steps: StepList, first: Nest, second: Nest) -> Nest | None:
    update, *others = second.effects
    if others or not is_rectangular(update) or not (store := whole_store(first, update)):
        return None
    axes = (*first.outer, *store.axes)
    positions = {axis: position_in(store.offset, update.offset, axis) or axis for axis in axes}
    picked = [axis for axis, position in positions.items() if not isinstance(position, Axis)]
    renamed = {at: axis for axis, at in positions.items() if isinstance(at, Axis) and at.extent == axis.extent}
    summed = [axis for axis in (*second.outer, *update.axes) if axis not in renamed]
    if (
        substituted([store.offset], positions)[0] is not update.offset
        or len(picked) != 1
        or len(renamed) != len(axes) - 1
    ):
        return None
    for total in (node for node in addends_of(store.value) if node in worthwhile_products(steps, [node])):
        parts = split_product(total)
        if parts and total.mask is TRUE and [axis.extent for axis in total.axes] == [axis.extent for axis in summed]:
            (left, right, columns), places = parts, {**renamed, **dict(zip(summed, total.axes, strict=True))}
            value, mask, at = substituted([update.value, update.mask, positions[picked[0]]], places)
            rest = without_factor(value, right)
            more = rest and compute("select", conjoin(mask, compute("eq", picked[0], at)), rest, NOTHING)
            if more and more.free.isdisjoint(columns):
                (joined,) = transform([store.value], given={total: with_left_factor_added(total, left, right, more)})
                users = [one for one in first.effects if total in graph_nodes([one])]
                if all(one is store or is_export(one, store) for one in users):
                    return replaced(first, {store.value: joined})
    return None


def with_segments_gathered(steps: StepList, first: Nest, second: Nest) -> tuple[Nest, Nest] | None:
    """The first nest, which now adds the second one's terms as it fills their array; and the second one's checks."""
    update, *others = second.effects
    store = whole_store(first, update)
    if others or not store or not (segment := segment_of(update)):
        return None
    axes = (*first.outer, *store.axes)
    (offset,) = segment.over_rows([update.offset])
    renamed = {position_in(store.offset, offset, axis) or axis: axis for axis in axes}
    places = {at: axis for at, axis in renamed.items() if isinstance(at, Axis) and at.extent == axis.extent}
    if set(places) != {segment.rows, *second.outer} or not (total := gathered(steps, update, segment)):
        return None
    (offset, total) = substituted([offset, total], places)
    if affine(offset).strides != affine(store.offset).strides or at_origin(offset, axes) is not ZERO:
        return None
    value = total if equals(store.value, 0) else compute("add", store.value, total)
    effects = [
        with_fields(one, value=convert(value, one.value.dtype)) if one is store or is_export(one, store) else one
        for one in first.effects
    ]
    return first._replace(name=second.name, effects=tuple(effects)), segment.checks(steps, second.name)


def with_fill_moved_down(steps: StepList, earlier: Sequence[Nest], nest: Nest) -> list[Nest] | None:
    """All the nests, with this one's segments gathered by a fill further up. Its checks take the fill's place."""
    used, written = set[Buffer](), set[Buffer]()
    for place in reversed(range(len(earlier) if segment_of(nest.effects[0]) else 0)):
        own, reads = {effect.buffer for effect in earlier[place].effects}, loaded_by(earlier[place].effects)
        if nest.effects[0].buffer in own:
            both = None if reads or own & used else with_segments_gathered(steps, earlier[place], nest)
            is_free = both and written.isdisjoint(loaded_by(both[1].effects))
            return [*earlier[:place], both[1], *earlier[place + 1 :], both[0]] if both and is_free else None
        used, written = used | own | reads, written | own
    return None


def whole_store(nest: Nest, update: Node) -> Node | None:
    """The effect that fills all of the array to which the update adds, unless that reads something of the nest."""
    store = next((effect for effect in nest.effects if effect.buffer is update.buffer), None)
    if update.detail.combine != "sum" or not store or store.op != "store" or not nest.is_repeatable:
        return None
    is_whole = store.mask is TRUE and volume([*nest.outer, *store.axes]) == store.buffer.last + 1
    return store if is_whole and loaded_by([update]).isdisjoint(effect.buffer for effect in nest.effects) else None


def is_made_already(copy: Nest, earlier: Sequence[Nest]) -> bool:
    """Whether it only converts an array whose last writer stored the converted value too."""
    store, *others = copy.effects
    if others or store.op != "store" or store.value.op != "cast" or store.value.operand.op != "load":
        return False
    source = store.value.operand
    writers = [effect for nest in earlier for effect in nest.effects if effect.buffer in (source.buffer, store.buffer)]
    return [effect.buffer for effect in writers] == [source.buffer, store.buffer] and is_export(*writers[::-1])


def is_export(effect: Node, store: Node) -> bool:
    """Whether it stores the same result in the dtype that the caller gets."""
    is_twin = effect.op == store.op == "store" and effect.buffer.name == store.buffer.name
    return is_twin and effect.value is convert(store.value, effect.value.dtype)


def narrowable(steps: StepList, nests: Sequence[Nest], outputs: Collection[Buffer]) -> set[Buffer]:
    """Of the outputs, only residuals may be among them."""
    exact: set[Buffer] = set()  # something needs them in single precision
    results: set[Buffer] = set()
    for nest in nests:
        products = worthwhile_products(steps, nest.effects)
        outside = graph_nodes(nest.effects, lambda node: node not in products)  # noqa: B023
        exact.update(node.buffer for node in outside if node.op in ("load", "update"))
        for product in products.values():
            reads = {factor: as_read(factor, "bfloat16") for factor in product.factors}
            rest = [part for factor, read in reads.items() for part in (read.args if read else [factor])]
            exact |= loaded_by([*rest, product.scale, product.condition])
        results.update(e.buffer for e in nest.effects if e.value in products and not e.value.detail.ordered)
    written = {effect.buffer for nest in nests for effect in nest.effects if effect.buffer.dtype == "float32"}
    unread = results - loaded_by(effect for nest in nests for effect in nest.effects)
    return {one for one in written - exact if one not in outputs or (one in unread and one.name.startswith("saved:"))}


def with_buffers_narrowed(nests: Sequence[Nest], buffers: Collection[Buffer]) -> list[Nest]:
    """The buffers themselves change, so that the plan's outputs do."""
    for buffer in buffers:
        buffer.dtype = "bfloat16"

    def rule(node: Node) -> Node:
        if node.op == "load" and node.buffer in buffers:
            return convert(load_node(node.detail, *node.args), "float32")
        is_narrowed = node.op == "store" and node.buffer in buffers
        return with_fields(node, value=convert(node.value, "bfloat16")) if is_narrowed else node

    return [nest._replace(effects=transform(nest.effects, rule)) for nest in nests]


def with_operands_narrowed(steps: StepList, nests: Sequence[Nest], buffers: Collection[Buffer]) -> list[Nest]:
    """A factor that is also summed as it is, as for the gradient of a bias, counts there as a factor of ones."""
    if steps.half_dtype != "bfloat16":
        return list(nests)
    products = worthwhile_products(steps, (effect for nest in nests for effect in nest.effects)).values()
    reads = (as_read(factor, "bfloat16") for product in products for factor in product.factors)
    factors = {load.buffer for load in reads if load}

    def without_plain_sums(node: Node) -> Node:
        return NOTHING if node.op == "sum" and node.term.op == "load" and not node.detail.ordered else node

    rest = [nest._replace(effects=transform(nest.effects, without_plain_sums)) for nest in nests]
    return with_buffers_narrowed(nests, narrowable(steps, rest, ()) & factors.intersection(buffers))


def with_picked_terms_respected(steps: StepList, nests: Sequence[Nest]) -> list[Nest]:
    """A term that is picked from a logsumexp is no product. Under an exponential, it needs the bits of the others."""
    effects = [effect for nest in nests for effect in nest.effects]
    powers = [node.operand for node in graph_nodes(effects) if node.op == "exp"]
    picked = [node for node in reducers_in(powers) if node.detail.stable and not worthwhile_products(steps, [node])]
    if loaded_by(picked).isdisjoint(
        loaded_by(node for node in worthwhile_products(steps, effects) if node.detail.stable)
    ):
        return list(nests)

    def rule(node: Node) -> Node:
        return with_detail(node, stable=False) if node.is_reducer else node

    return [nest._replace(effects=transform(nest.effects, rule)) for nest in nests]


def fused_program(steps: StepList, nests: Sequence[Nest], outputs: Collection[Buffer]) -> list[Nest]:
    """A nest that has gone is left without effects, so that the others keep their places."""
    nodes = list(graph_nodes(effect for nest in nests for effect in nest.effects))
    if not worthwhile_products(steps, nodes) and all(axis.exact for node in nodes for axis in node.axes):
        return list(nests)
    fused, last = list(nests) if steps.half_dtype else with_picked_terms_respected(steps, nests), 0
    for place, nest in enumerate(fused[1:], 1):
        if steps.allows("group_products") and (both := with_segments_gathered(steps, fused[last], nest)):
            steps.record("group_products", nest.name)
            fused[last], fused[place] = both
        elif steps.allows("group_products") and (moved := with_fill_moved_down(steps, fused[:place], nest)):
            steps.record("group_products", nest.name)
            fused[: place + 1], last = moved, place
        elif joined := with_nests_fused(steps, fused[last], nest) or with_scatter_joined(steps, fused[last], nest):
            fused[last], fused[place] = joined, nest._replace(effects=())
        elif is_made_already(nest, fused[:place]):
            fused[place] = nest._replace(effects=())
        else:
            last = place
    needed = loaded_by(effect for nest in fused for effect in nest.effects).union(outputs)
    fused = [
        nest._replace(effects=tuple(one for one in nest.effects if one.buffer in needed or one.op == "set_flag"))
        for nest in fused
    ]
    return with_buffers_narrowed(fused, narrowable(steps, fused, outputs)) if steps.half_dtype == "bfloat16" else fused
