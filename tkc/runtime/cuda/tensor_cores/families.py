"""Picks the reducers of a nest that one launch on tensor cores can compute."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ...graph.nodes import Axis, Nest, Node, graph_nodes, nominal_volume
from ...graph.triangular import diagonals_of, needed_where, share_of_points
from ...schedule.steps import StepList
from .chains import Chain, candidates, chain_without_scores, empty_chains, with_link
from .epilogue import results_in
from .fused import FusedChain
from .operands import Group, stored_bytes
from .plain import plan_products, sides_of, with_partner
from .products import Product, factor_dtype, worthwhile_products
from .shapes import TileShape
from .weights import folds_of


class Family(NamedTuple):
    own_axes: Mapping[Node, Sequence[Axis]]  # of each reducer, beyond the `common` ones
    common: Sequence[Axis]
    factors: Sequence[tuple[Node, Sequence[Group]]]
    inner: Sequence[Node]  # the reducers that are computed on the way
    plan: Callable[[Nest], None]
    is_better_stored: bool = False  # of a chain


def fused(steps: StepList, chain: Chain | None) -> tuple[FusedChain, TileShape] | None:
    folds = chain and folds_of(chain, factor_dtype(steps))
    planned = folds and FusedChain(steps, folds)
    return (planned, shape) if planned and (shape := planned.shape()) else None


def family_of(planned: FusedChain, shape: TileShape) -> Family:
    chain = planned.chain
    factors = [(factor, [planned.columns, group]) for factor, group in planned.streamed_factors()]
    factors += [(score.left, [planned.rows, planned.depths[node]]) for node, score in chain.scores.items()]
    below = graph_nodes(link.node for link in chain.links)
    inner = [
        node
        for node in below
        if node.is_reducer and chain.row in node.free and not node.free <= {chain.row, *chain.batch}
    ]
    own_axes = {link.node: link.outputs for link in chain.links}
    plan = partial(planned.plan, usual=shape)
    return Family(own_axes, [*chain.batch, chain.row], factors, inner, plan, planned.is_better_stored(shape))


def chain_family(steps: StepList, nest: Nest) -> Family | None:
    """The innermost reducer over scores, with all that can join it; else an output that is better not stored."""
    found, products = None, worthwhile_products(steps, nest.effects)
    for node in candidates(nest.effects):
        starts = [found[0].chain] if found else empty_chains(node, products)
        longer = (
            with_link(chain, node, products) for chain in starts if chain.column.extent >= steps.tuning.shortest_stream
        )
        found = fused(steps, next(filter(None, longer), None)) or found
    for product in [] if found else [one for last in list(products.values())[-1:] for one in (last, last.transposed())]:
        if not product.node.detail.stable and nominal_volume(product.left.free) > steps.tuning.most_stored_pairs:
            found = found or fused(steps, chain_without_scores(product))
    return family_of(*found) if found else None


def is_mostly_unused(
    steps: StepList, nest: Nest, product: Product, factors: Sequence[tuple[Node, Sequence[Group]]]
) -> bool:
    """Whether it, or an operand that must be stored, is needed only in a narrow band. Other passes skip the rest."""
    is_stored = any(stored_bytes(factor, factor_dtype(steps), groups) for factor, groups in factors)
    bands = [needed_where(nest.effects, [product.node]), diagonals_of(product.mask) if is_stored else []]
    return min(map(share_of_points, bands)) < steps.tuning.least_used_share


def product_family(steps: StepList, nest: Nest) -> Family | None:
    """The outermost product that most effects need, with those that can share its launch."""
    if not (products := worthwhile_products(steps, nest.effects)):
        return None
    users = Counter(node for effect in nest.effects for node in results_in(effect, products))
    last = max(reversed(products.values()), key=lambda one: users[one.node])
    others = [one for one in products.values() if one is not last]
    sides, below = sides_of(last, nest), set(graph_nodes(last.node.args))
    is_lone_pair = bool(steps.half_dtype) and len(others) == 1
    for other in others:
        more = other.node not in below and with_partner(steps, sides, other, nest, is_lone_pair)
        if more and more.shapes(steps):
            sides, below = more, below.union(graph_nodes(other.node.args))
    if not sides.shapes(steps) or any(one.node in below for one in sides.products):
        return None
    if is_mostly_unused(steps, nest, last, sides.factors()):
        return None
    own_axes = dict.fromkeys((one.node for one in sides.products), sides.columns.axes)
    common = [*sides.products[0].batch, *sides.rows.axes]
    inner = [node for node in below if node.is_reducer and not node.free <= set(common)]
    return Family(own_axes, common, sides.factors(), inner, partial(plan_products, steps, sides=sides))


def best_family(steps: StepList, nest: Nest) -> Family | None:
    chain = chain_family(steps, nest)
    return chain if chain and not chain.is_better_stored else product_family(steps, nest) or chain
