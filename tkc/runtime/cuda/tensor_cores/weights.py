"""Brings a chain's links to folds that need one pass over the scores, with little work for each pair.

A sum that needs a maximum of its own chain keeps pace with it. Its state is relative to a `level`, the maximum so far,
and shrinks when that rises:

    sum[j](exp(t[j] - m - r) * v[j])  ->  exp(-r) * sum[j](exp(t[j] - level) * v[j])      for m = max[j](t[j])

Terms that were merged give up their common factors, and a factor that is the same for all pairs leaves the sum:

    sum[j]((c * a[j] * e[j] + c * b * e[j]) * v[j])  ->  c * sum[j](e[j] * (a[j] + b) * v[j])

Precondition: a link needs other links only in factors that do not vary along the stream, and in one exponential of the
very term of a maximum over the same pairs, or over more if that exponential needs it. No exponential grows by this. A
weight in `float16` must not shrink either, so only a softmax's own statistics may leave it. The results hold if finite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...graph.arithmetic import compute, conditions_of, conjoin, identity_of
from ...graph.build import reducer
from ...graph.differences import careful_difference, difference_in
from ...graph.nodes import TRUE, ZERO, Axis, Node, constant, graph_nodes, is_known, new_node
from ...graph.rewrite import transform
from ...graph.terms import addends_of, factors_of, product_of, sum_of
from .chains import Chain, Link
from .products import NOTHING, ONE, is_derived


class Fold(NamedTuple):
    """A reducer over the chain's stream. Its filter is a `masked` node inside its term."""

    op: str
    term: Node
    level: Node = ZERO
    right: Node = ONE  # the other factor of an output
    outputs: tuple[Axis, ...] = ()

    def node(self, chain: Chain) -> Node:
        return reducer(self.op, chain.stream, compute("mul", self.term, self.right), position=self.level)


class Peak(NamedTuple):
    """A maximum, whose term is `scale` times that of its fold."""

    link: Link
    fold: Fold
    scale: Node
    statistics: set[Node]  # its own link and the plain sums of its weights, which are at least 1


class NotFoldable(Exception):
    pass


def masked(mask: Node, value: Node, fill: Node) -> Node:
    return new_node("masked", (mask, value, fill, TRUE), value.dtype)


def finite_shift(peak: Node) -> Node:
    return compute("select", compute("ne", peak, identity_of("max", peak.dtype)), peak, NOTHING)


def is_positive(node: Node) -> bool:
    """Whether sizes and literals alone make it so."""
    if is_known(node):
        return (node.literal if node.op == "const" else node.low) > 0
    return node.op in ("mul", "div", "add", "sqrt", "rsqrt", "cast", "rounded") and all(map(is_positive, node.args))


def without_scale(term: Node) -> tuple[Node, Node]:
    """The term without its last positive factor, which changes no order, and that factor."""
    for rest, scale in (term.args, term.args[::-1]) if term.op == "mul" else ():
        if not scale.free and is_positive(scale):
            return rest, scale
    return term, ONE


class Folds:
    """`values` says what each link is in terms of the folds, and `checked` lists what must turn out finite."""

    def __init__(self, chain: Chain, dtype: str) -> None:
        self.chain, self.dtype = chain, dtype
        self.folds: dict[Node, Fold] = {}
        self.values: dict[Node, Node] = {}
        self.checked: list[Node] = []
        self.peaks: list[Peak] = []
        self.in_weights: set[Node] = set()  # the parts of the temporaries and quotients that were taken apart
        self.parts = set(graph_nodes(factor for link in chain.links for factor in link.factors))
        for link in chain.links:
            if chain.needs_links(link.mask):
                raise NotFoldable
            self.values[link.node] = self.sum_of(link) if link.node.op == "sum" else self.extreme_of(link)
        # A function of a score may hide that the score is not finite.
        inexact = [node for node, score in chain.scores.items() if not score.is_exact(dtype)]
        self.checked += [self.added(Fold("sum", compute("mul", node, NOTHING))) for node in inexact]

    def added(self, fold: Fold) -> Node:
        self.folds[node := fold.node(self.chain)] = fold
        return node

    def extreme_of(self, link: Link) -> Node:
        op, (term, scale) = link.node.op, without_scale(link.factors[0])
        if self.chain.needs_links(term):
            raise NotFoldable
        fold = Fold(op, masked(link.mask, term, identity_of(op, "float32")))
        self.peaks += [Peak(link, fold, scale, {link.node})] if op == "max" else []
        return compute("mul", self.added(fold), scale)

    def sum_of(self, link: Link) -> Node:
        chain, outputs = self.chain, frozenset(link.outputs)
        may_underflow = bool(outputs) and self.dtype == "float16"
        inside, outside, right, following = (list[Node]() for _ in range(4))
        for factor in self.factored(link.factors):
            needs_links, is_fixed = chain.needs_links(factor), factor.free.isdisjoint(chain.stream)
            if is_fixed:
                may_leave = chain.row not in factor.free and not (may_underflow and factor in self.in_weights)
                (outside if needs_links or factor.free & outputs or may_leave else inside).append(factor)
            else:
                (following if needs_links else right if factor.free & outputs else inside).append(factor)
        level, mask, term, harmless = ZERO, link.mask, self.grouped(inside), set[Node]()
        if following:
            peak, weight, rest = self.relative_to_peak(following, link.mask)
            level = new_node("level", (compute("mul", peak.fold.node(chain), peak.scale),), "float32")
            mask = conjoin(*(test for test in conditions_of(mask) if test not in conditions_of(peak.link.mask)))
            term, outside = compute("mul", weight, term), [*outside, *rest]
            harmless = peak.statistics
            if mask is TRUE and not inside and not right:
                harmless.add(link.node)
        if may_underflow and not self.values.keys() & graph_nodes(outside) <= harmless:
            raise NotFoldable
        term = term if following and mask is TRUE else masked(mask, term, NOTHING)
        raw = self.added(Fold("sum", term, level, product_of(right), tuple(link.outputs)))
        scale = product_of(outside)
        value = compute("mul", raw, transform([scale], given=self.values)[0])
        if link.mask is not TRUE and chain.needs_links(scale):  # which a row without terms makes infinite
            has_terms = self.added(Fold("max", masked(link.mask, ONE, NOTHING)))
            value = compute("select", compute("gt", has_terms, NOTHING), value, NOTHING)
        self.checked.append(value)
        return value

    def relative_to_peak(self, factors: Sequence[Node], mask: Node) -> tuple[Peak, Node, list[Node]]:
        """Splits the one factor into the weight of a term against the maximum so far, and factors for the whole sum."""
        if len(factors) > 1 or factors[0].op != "exp":
            raise NotFoldable
        for peak in self.peaks:
            (term,), shift = peak.link.factors, finite_shift(peak.link.node)
            offsets = addends_of(factors[0].operand, lambda node: node is not term and self.chain.is_pairwise(node))  # noqa: B023
            varying = [offset for offset in offsets if not offset.free.isdisjoint(self.chain.stream)]
            own, tests = set(conditions_of(peak.link.mask)), set(conditions_of(mask))
            # The maximum of more terms may lie far above all of these, so it serves only a formula that asks for it.
            if varying != [term] or not (own == tests or (own < tests and peak.link.node in graph_nodes(offsets))):
                continue
            offsets.remove(term)
            offsets.remove(lowered) if (lowered := compute("neg", shift)) in offsets else offsets.insert(0, shift)
            gap = compute("sub", peak.fold.term, finite_shift(peak.fold.node(self.chain)))
            weight = compute(
                "exp2", compute("mul", gap, compute("mul", peak.scale, constant(1 / math.log(2), "float32")))
            )
            return peak, weight, [compute("exp", sum_of(offsets))] if offsets else []
        raise NotFoldable

    def factored(self, factors: Sequence[Node]) -> list[Node]:
        found = []
        for factor in factors:
            if factor.op == "exp":
                found += self.exponentials(factor.operand)
            elif factor.op == "rounded" and self.chain.is_pairwise(factor):
                found += (parts := self.factored(factors_of(factor.operand)))
                self.in_weights.update(() if is_derived(factor) else parts)
            elif factor.op == "add" and self.chain.is_pairwise(factor):
                found += self.with_common_factors(factor)
            else:
                found.append(factor)
        return found

    def exponentials(self, power: Node) -> list[Node]:
        """A term less its shift is at most 0. So it may be parted from a further offset, to serve both exponentials."""
        gap = power.left if power.op == "sub" and not self.chain.is_pairwise(power.right) else power
        if gap is not power and gap.op == "sub" and careful_difference(*gap.args) in self.parts:
            return [compute("exp", gap), compute("exp", compute("neg", power.right))]
        return [compute("exp", difference_in(power))]

    def with_common_factors(self, total: Node) -> list[Node]:
        addends, common = [self.factored(factors_of(addend)) for addend in total.args], []
        for factor in list(addends[0]):
            if all(factor in factors for factors in addends):
                common.append(factor)
                for factors in addends:
                    factors.remove(factor)
        return [*common, sum_of(map(self.grouped, addends))] if common else [total]

    def grouped(self, factors: Sequence[Node]) -> Node:
        """Their product. Those that vary only along the rows, or only along the columns, come together first."""
        chain, kinds = self.chain, dict[tuple[bool, bool], list[Node]]()
        for factor in factors:
            kinds.setdefault((chain.row in factor.free, chain.column in factor.free), []).append(factor)
        fixed, edges = kinds.pop((False, False), []), [kinds[kind] for kind in sorted(kinds) if not all(kind)] or [[]]
        products = [product_of([*fixed, *edges[0]]), *map(product_of, edges[1:]), *kinds.get((True, True), [])]
        return reduce(lambda a, b: compute("mul", a, b), products)


def folds_of(chain: Chain, dtype: str) -> Folds | None:
    try:
        return Folds(chain, dtype)
    except NotFoldable:
        return None
