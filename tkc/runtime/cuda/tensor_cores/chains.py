"""Finds chains: reducers over a function of products, which a block can fold tile by tile without storing anything.

    m[i] = max[j](s[i, j]);  y[i, e] = sum[j](f(s[i, j]) * v[j, e])       where s[i, j] = sum[d](q[i, d] * k[j, d])

The products are the chain's scores. One operand of each has the `row` axis and stays, and the other streams past along
the reducers' axes. A link with axes of its own, as `e`, is an output: a second product, whose left factor is `f`. A
chain may also be one output without scores, as a kernel sum over points with a few coordinates is.

Precondition: the links run over equal rectangles and share a score. Any other reducer over pairs of a row and a column
is short. One link may need another only as `weights.py` allows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from ...graph.arithmetic import compute, identity_of
from ...graph.build import rebind, reducer
from ...graph.nodes import SMALL_EXTENT, Axis, Node, constant, graph_nodes, in_order, volume
from ...graph.rewrite import substituted, transform
from ...graph.terms import factors_of
from .products import Product, filtered_term, may_be_regrouped


class Link(NamedTuple):
    node: Node
    factors: list[Node]  # of the term, over the chain's own axes and scores. A min or a max has one
    mask: Node
    outputs: list[Axis]


@dataclass(frozen=True)
class Chain:
    batch: list[Axis]
    row: Axis
    stream: tuple[Axis, ...]  # the last is cut into tiles
    scores: Mapping[Node, Product] = field(default_factory=dict)  # by their raw sums; the left factors have the row
    links: Sequence[Link] = ()

    @property
    def column(self) -> Axis:
        return self.stream[-1]

    @property
    def is_stable(self) -> bool:
        """Its one link must have the same bits in every nest, and so the same tiles and no pieces."""
        return self.links[0].node.detail.stable

    def is_pairwise(self, node: Node) -> bool:
        return self.row in node.free and not node.free.isdisjoint(self.stream)

    def needs_links(self, node: Node) -> bool:
        nodes = {link.node for link in self.links}
        return any(part in nodes for part in graph_nodes([node]))


def candidates(roots: Sequence[Node]) -> list[Node]:
    """Innermost first."""
    return [node for node in graph_nodes(roots) if node.op in ("sum", "min", "max") and may_be_regrouped(node)]


def reducers_in(roots: Sequence[Node]) -> list[Node]:
    """The outermost ones."""
    return [node for node in graph_nodes(roots, lambda node: not node.is_reducer) if node.is_reducer]


def with_rows_apart(node: Node, products: Mapping[Node, Product]) -> Node:
    """A reducer over both sides of a score, as one over its rows of one over its columns."""
    if node.op not in ("sum", "min", "max") or not may_be_regrouped(node) or node.detail.ordered:
        return node
    for score in (products[part] for part in reducers_in(node.args) if part in products):
        inner = [axis for axis in node.axes if axis in score.columns]
        if inner and not set(score.rows).isdisjoint(node.axes):
            return reducer(node.op, [axis for axis in node.axes if axis not in inner], rebind(node, inner))
    return node


def stream_of(node: Node) -> tuple[Axis, ...]:
    return tuple(sorted(node.axes, key=lambda axis: axis.extent))


def longest(axes: Sequence[Axis]) -> Axis:
    return max(axes, key=lambda axis: axis.extent)


def oriented(product: Product, stream: Sequence[Axis]) -> Product | None:
    """With the operand that stays on the left."""
    for one in (product, product.transposed()):
        if stream[-1] in one.right.free and one.left.free.isdisjoint(stream):
            return one
    return None


def empty_chains(node: Node, products: Mapping[Node, Product]) -> Iterator[Chain]:
    """The axes of a chain that the reducer could start: with its further axes as outputs, and then as a batch."""
    stream = stream_of(node)
    inner = [products[part] for part in reducers_in(node.args) if part in products and stream[-1] in part.free]
    if inner and (first := oriented(inner[0], stream)):
        row, scored = longest(first.rows), filtered_term(node)[1].free.union(*(score.node.free for score in inner))
        yield Chain(in_order(node.free & scored - {row}), row, stream)
        if 1 < volume(node.free - scored) <= SMALL_EXTENT:  # for each of which the scores are computed again
            yield Chain(in_order(node.free - {row}), row, stream)


def chain_without_scores(product: Product) -> Chain | None:
    """The left factor is computed in registers. It must read no array of all pairs, which it could not do quickly."""
    row = longest(product.rows)
    chain = Chain(in_order(product.node.free - {row, *product.columns}), row, stream_of(product.node))
    if any(node.op == "load" and chain.is_pairwise(node) for node in graph_nodes([product.left])):
        return None
    return with_link(chain, product.node, {})


def unrolled(node: Node) -> Node | None:
    """A short reducer as plain arithmetic, in the order of its loops."""
    if node.op not in ("sum", "min", "max") or volume(node.axes) > SMALL_EXTENT or reducers_in(node.args):
        return None
    if not all(axis.exact for axis in node.axes):
        return None
    term, terms = compute("select", node.mask, node.term, identity_of(node.op, node.dtype)), list[Node]()
    for point in itertools.product(*(range(axis.extent) for axis in node.axes)):
        terms += substituted([term], dict(zip(node.axes, map(constant, point), strict=True)))
    return reduce(lambda total, one: compute("add" if node.op == "sum" else node.op, total, one), terms)


def with_link(chain: Chain, node: Node, products: Mapping[Node, Product]) -> Chain | None:
    """The chain with the reducer as a further link, if its axes and its scores fit."""
    own, common = stream_of(node), {chain.row, *chain.batch}
    if [axis.extent for axis in own] != [axis.extent for axis in chain.stream] or not node.free >= common:
        return None
    if chain.links and (node.detail.stable or chain.is_stable):
        return None
    (term, mask), outputs = filtered_term(node), in_order(node.free - common)
    renamed, scores, given = dict(zip(own, chain.stream, strict=True)), dict(chain.scores), {}
    for part in reducers_in([term, mask]):
        product = oriented(products[part], own) if part in products else None
        if chain.row not in part.free or part.free.isdisjoint(own):
            given[part] = substituted([part], renamed)[0]
        elif product and chain.row in product.rows and part.free.isdisjoint(outputs) and not chain.needs_links(part):
            product = product.renamed(renamed)
            score = next((raw for raw, known in scores.items() if is_same_product(known, product)), product.raw)
            same = scores.get(score, product)
            strictest = part if part.detail.stable else same.node
            scores[score] = same._replace(node=strictest, drops_tests=product.drops_tests or same.drops_tests)
            given[part] = product.from_raw(score)
        elif short := unrolled(part):
            given[part] = substituted([short], renamed)[0]
        else:
            return None
    term, mask = transform([term, mask], given={**renamed, **given})
    used = set(filter(chain.is_pairwise, reducers_in([term, mask])))
    if not used <= scores.keys() or (chain.links and used.isdisjoint(chain.scores)):
        return None
    factors = factors_of(term) if node.op == "sum" else [term]
    if any(not part.free.isdisjoint(outputs) for part in [mask, *filter(chain.is_pairwise, factors)]):
        return None
    right = [factor for factor in factors if not factor.free.isdisjoint(outputs) and chain.column in factor.free]
    if outputs and (node.op != "sum" or not set(outputs) <= frozenset().union(*(factor.free for factor in right))):
        return None
    return replace(chain, scores=scores, links=[*chain.links, Link(node, factors, mask, outputs)])


def is_same_product(first: Product, second: Product) -> bool:
    return (alike := second.over_terms_of(first)) is not None and alike.factors == first.factors
