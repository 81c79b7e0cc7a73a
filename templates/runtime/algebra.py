"""Rewrites of a nest that need the sizes and strides of the call: factoring sums, and ordering and joining axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations, permutations

from .graph import (
    ALWAYS,
    NOUGHT,
    SMALL_EXTENT,
    Axis,
    Nest,
    Node,
    Over,
    binder,
    compute,
    constant,
    convert,
    graph_nodes,
    is_access,
    offset_of,
    rebind,
    reducer,
    strides_of,
    transform,
    volume,
)

MOST_FACTORS = 12  # beyond which a product is left as written
MOST_SEARCHED = 10  # axes, whose best order is searched for in full


def with_small_sizes_fixed(nest: Nest) -> Nest:
    def rule(node: Node) -> Node:
        return constant(node.low) if node.op == "size" and abs(node.low) <= SMALL_EXTENT else node

    return nest._replace(effects=transform(nest.effects, rule))


def with_twin_loops_joined(nest: Nest) -> Nest:
    """Independent sums over equally long axes share one loop, as both halves of a pair's gradient can."""
    nodes, outer = list(graph_nodes(nest.effects)), frozenset(nest.outer)
    binders = [node for node in nodes if isinstance(node.detail, Over)]
    axes = dict.fromkeys(node.detail.axes[0] for node in binders if len(node.detail.axes) == 1)

    def is_pairing(axis: Axis) -> bool:
        """Bound only by outermost sums that need no other, and not along an array that is as large as all pairs."""
        own = [node for node in binders if axis in node.detail.axes]
        below = list(graph_nodes(arg for node in own for arg in node.args))
        is_simple = all(n.op == "sum" and is_rectangular(n) and not n.volatile for n in own)
        is_simple = is_simple and all(volume(n.detail.axes) <= SMALL_EXTENT * axis.extent for n in own)
        is_first = not any(n.is_reducer and volume(n.detail.axes) > SMALL_EXTENT for n in below)
        return is_simple and is_first and not any(n.op == "load" and axis in n.free and n.free & outer for n in below)

    pairing = [axis for axis in axes if axis.extent > SMALL_EXTENT and axis not in outer and is_pairing(axis)]
    for kept, gone in combinations(pairing, 2):
        if kept.extent == gone.extent:

            def rule(node: Node, kept: Axis = kept, gone: Axis = gone) -> Node:
                is_bound = node.is_reducer and gone in node.detail.axes
                return rebind(node, [kept if axis is gone else axis for axis in node.detail.axes]) if is_bound else node

            return with_twin_loops_joined(nest._replace(effects=transform(nest.effects, rule, {gone: kept})))
    return nest._replace(effects=with_pair_terms_shared(nest.effects, pairing)) if pairing else nest


def with_pair_terms_shared(roots: Sequence[Node], pairing: Sequence[Axis]) -> tuple[Node, ...]:
    """All sums over such an axis have that loop alone, and `(a - b)**2` stands for `(b - a)**2`."""
    squares: dict[frozenset[Node], Node] = {}

    def rule(node: Node) -> Node:
        if node.op == "mul" and node.args[0] is node.args[1] and node.args[0].op == "sub":
            return squares.setdefault(frozenset(node.args[0].args), node)
        long = [axis for axis in node.detail.axes if axis in pairing] if node.op == "sum" else []
        if len(long) == 1 < len(node.detail.axes):
            return reducer("sum", long, factored(rebind(node, [a for a in node.detail.axes if a not in long])))
        return node

    return transform(roots, rule)


def is_rectangular(node: Node) -> bool:
    """A reducer or an effect whose axes may be taken in any order."""
    over = node.detail
    if not isinstance(over, Over) or over.ordered or node.op in ("argmin", "argmax", "ranks"):
        return False
    return all(axis.exact and axis.kind == "loop" for axis in over.axes)


def varying_in(nodes: Iterable[Node]) -> frozenset[Axis]:
    return frozenset().union(*(node.free for node in nodes))


class Product:
    """A term as a list of factors, over those divisors that do not vary with `axes`."""

    def __init__(self, term: Node, axes: Sequence[Axis]) -> None:
        self.factors: list[Node] = []
        self.divisors: list[Node] = []
        self.op, self.dtype = "mul", term.dtype
        stack = [term]
        while stack:
            node = stack.pop()
            if len(self.factors) + len(stack) > MOST_FACTORS or node.free.isdisjoint(axes):
                self.factors.append(node)
            elif node.op in ("mul", "mulz"):
                self.op = "mulz" if node.op == "mulz" else self.op
                stack += node.args[::-1]
            elif node.op == "neg":
                stack += [node.args[0], constant(-1, self.dtype)]
            elif node.op == "div" and node.args[1].free.isdisjoint(axes):
                self.divisors.append(node.args[1])
                stack.append(node.args[0])
            else:
                self.factors.append(node)

    def of(self, factors: Sequence[Node]) -> Node:
        """Multiplies first what varies least, so that it can be computed less often."""
        rest = list(factors) or [constant(1, self.dtype)]
        while len(rest) > 1:
            first, second = min(
                combinations(range(len(rest)), 2), key=lambda p: volume(rest[p[0]].free | rest[p[1]].free)
            )
            rest[first] = compute(self.op, rest[first], rest[second])
            del rest[second]
        return rest[0]


def elimination_order(factors: Sequence[frozenset[Axis]], axes: Sequence[Axis]) -> tuple[int, tuple[Axis, ...]]:
    """The order of summation with the fewest terms, and their number."""

    @cache
    def best(left: frozenset[frozenset[Axis]], remaining: tuple[Axis, ...]) -> tuple[int, tuple[Axis, ...]]:
        spans = {axis: frozenset().union(*(factor for factor in left if axis in factor)) for axis in remaining}
        choices = remaining[::-1] if len(remaining) <= MOST_SEARCHED else [min(spans, key=lambda a: volume(spans[a]))]
        options = []
        for axis in choices:
            after = frozenset(factor for factor in left if axis not in factor) | {spans[axis] - {axis}}
            cost, order = best(after, tuple(other for other in remaining if other is not axis))
            options.append((volume(spans[axis]) + cost, (axis, *order)))
        return min(options, key=lambda option: option[0], default=(0, ()))

    return best(frozenset(factors), tuple(axes))


def factored_sum(node: Node) -> Node:
    term, _, mask, *counts = node.args
    axes = node.detail.axes
    plain = mask is ALWAYS and is_rectangular(node)
    if plain and is_splittable(term):
        return compute("add", *(factored(reducer("sum", axes, part)) for part in term.args))
    product = Product(term, axes)
    # Outside a sum that may be empty, a factor that is not finite must not spoil its 0.
    outside = [
        f for f in product.factors if f.free.isdisjoint(axes) and (plain or product.op == "mulz" or is_finite(f))
    ]
    if product.divisors and not plain:
        return node
    inside = [factor for factor in product.factors if factor not in outside]
    if not plain:
        return product.of([*outside, binder("sum", node.detail, product.of(inside), NOUGHT, mask, counts)])
    used = [axis for axis in axes if axis in varying_in(inside)]
    outside += [convert(axis.count, node.dtype) for axis in axes if axis not in used]
    cost, order = elimination_order([factor.free for factor in inside], used)
    first = [factor.free for factor in inside if order and order[0] in factor.free]
    is_matrix_product = len(first) == 2 < len(inside) and not (first[0] <= first[1] or first[1] <= first[0])
    if 2 * cost > volume(varying_in(inside)) and not is_matrix_product:
        inside = [reducer("sum", used, product.of(inside))]
    else:
        for axis in order:
            varying = [factor for factor in inside if axis in factor.free]
            inside = [factor for factor in inside if axis not in factor.free] + [summed(axis, product.of(varying))]
    result = product.of(outside + inside)
    for divisor in product.divisors:
        result = compute("div", result, divisor)
    return result


def summed(axis: Axis, term: Node) -> Node:
    if term.op == "sum" and term.args[2] is ALWAYS and is_rectangular(term) and axis not in term.detail.axes:
        return rebind(term, [axis, *term.detail.axes])
    return reducer("sum", [axis], term)


def is_finite(node: Node) -> bool:
    return node.op == "const" and abs(node.detail) < float("inf")


def is_splittable(term: Node) -> bool:
    """A sum with a product in it, whose sides vary differently. A difference is never taken apart."""
    if term.op != "add" or term.args[0].free == term.args[1].free:
        return False
    return any(side.op in ("mul", "mulz") and all(factor.free for factor in side.args) for side in term.args)


def factored(node: Node) -> Node:
    return factored_sum(node) if node.op == "sum" and not node.detail.ordered else node


def with_sums_factored(nest: Nest) -> Nest:
    return nest._replace(effects=transform(transform(nest.effects, with_common_factor_shared), factored))


def with_common_factor_shared(node: Node) -> Node:
    """Two products with one matrix as one: `sum(a * m) + sum(b * m)` is `sum((a + b) * m)`."""
    if node.op != "add" or not all(side.op == "sum" and not side.detail.ordered for side in node.args):
        return node
    first, second = node.args
    if first.detail != second.detail or first.args[1:] != second.args[1:]:
        return node
    products = [Product(side.args[0], side.detail.axes) for side in node.args]
    if any(product.divisors or product.op != products[0].op for product in products):
        return node
    for common in (factor for factor in products[0].factors if factor in products[1].factors):
        rests = [list(product.factors) for product in products]
        for rest in rests:
            rest.remove(common)
        if not common.free <= varying_in(rests[0] + rests[1]):
            term = compute(products[0].op, compute("add", *map(Product.of, products, rests)), common)
            return binder("sum", first.detail, term, NOUGHT, first.args[2], first.args[3:])
    return node


def with_axes_tidied(nest: Nest) -> Nest:
    """Drop the axes of extent 1, join those that memory lays end to end, and put short strides innermost."""
    while dropped := redundant_axis(nest):
        nest = without_axis(nest, *dropped)
    strides = [strides_of(offset_of(node)) for node in graph_nodes(nest.effects) if is_access(node)]

    def distance(axis: Axis) -> float:
        return -sum(volume(steps) / abs(stride) for steps in strides if (stride := steps.get(axis)))

    def rule(node: Node) -> Node:
        reorders = is_rectangular(node) and node.op != "update"
        return rebind(node, sorted(node.detail.axes, key=distance, reverse=True)) if reorders else node

    return nest._replace(effects=transform(nest.effects, rule))


def redundant_axis(nest: Nest) -> tuple[Axis, Axis | None] | None:
    """An axis that can go, and the one that takes over its iterations."""
    nodes = list(graph_nodes(nest.effects))
    binders = [node for node in nodes if isinstance(node.detail, Over)]
    fixed = {axis for node in binders if not is_rectangular(node) for axis in node.detail.axes}
    groups = [nest.outer, *dict.fromkeys(node.detail.axes for node in binders)]
    movable = [[axis for axis in group if axis not in fixed and axis.kind == "loop"] for group in groups]
    if single := next((axis for group in movable for axis in group if axis.extent == 1), None):
        return single, None
    strides = [strides_of(offset_of(node)) for node in nodes if is_access(node)]
    for node in nodes:
        if node.dtype != "int64" or node.op not in ("add", "sub", "mul", "neg"):
            values = [arg for place, arg in enumerate(node.args) if not is_access(node) or place != (node.op != "load")]
            fixed.update(
                *(arg.free for arg in values if arg.dtype == "int64" and arg.op in ("axis", "add", "sub", "mul", "neg"))
            )
    for major, minor in (pair for group in movable for pair in permutations(group, 2)):
        together = all((major in group) == (minor in group) for group in groups) and fixed.isdisjoint((major, minor))
        steps = [(access.get(major, 0), access.get(minor, 0)) for access in strides]
        if together and all(inner is not None and outer == inner * minor.extent for outer, inner in steps):
            return major, minor
    return None


def without_axis(nest: Nest, gone: Axis, heir: Axis | None) -> Nest:
    values: dict[Node, Node] = {gone: NOUGHT}
    if heir:
        values[heir] = Axis(f"{gone.detail}*{heir.detail}", gone.extent * heir.extent)

    def renamed(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(new for axis in axes if isinstance(new := values.get(axis, axis), Axis))

    def rule(node: Node) -> Node:
        return (
            rebind(node, renamed(node.detail.axes))
            if isinstance(node.detail, Over) and gone in node.detail.axes
            else node
        )

    return Nest(nest.name, renamed(nest.outer), transform(nest.effects, rule, values))
