"""Plans plain products, with all that follows them entry by entry.

    y[i, j] = sum[k](a[i, k] * b[k, j])            ->  cuBLAS, on the halves where they lie
    y[i, j] = relu(sum[k](a[at[i], k] * b[k, j]))  ->  one launch, which gathers the rows as it copies their tiles

A block skips the terms that its filter drops. So `sum[e, k if group[i] == e](a[i, k] * b[e, k, j])` is a grouped
product, if equal groups lie together.

Precondition: the nest is fusable, and its products have the same rows and columns. A stable product never goes to
cuBLAS and is never cut into pieces, so that it has the same bits as in a chain.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from ...graph.arithmetic import compute, conditions_of
from ...graph.nodes import Axis, Nest, Node, graph_nodes, volume
from ...graph.rewrite import substituted
from ...loops.tiles import PANEL
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from ...sizes.symbolic import is_symbolic, nominal
from .cublas import plan_with_cublas
from .epilogue import Result, TileLaunch
from .launches import Pieces, on_trial, plan_launch
from .live_tiles import Strip, live_tiles
from .operands import Group, Span, least_strides, operand_of, tile_load, tile_span, tile_use
from .products import Product, factor_dtype
from .scales import maxima_of_vectors, with_factors_lifted
from .shapes import Demand, TileShape, product_shapes
from .stage import product_sum, with_pieces_in_order

WIDEST_BAND = 16  # tiles of rows whose blocks run together, and so share the columns in the cache


class Depth(NamedTuple):
    """The terms of a product. The `conditions` let a block skip tiles of the group, or else whole values of `outer`."""

    group: Group
    outer: Axis | None = None
    conditions: Sequence[Node] = ()


class Sides(NamedTuple):
    """Products with the same rows and columns: they have equally many terms, or they are only added."""

    products: list[Product]
    rows: Group
    columns: Group
    is_added: bool = False

    def depth(self, product: Product) -> Depth:
        first = self.products[0] if not self.is_added else product
        for axis in first.summed if len(self.products) == 1 else ():
            sides = [{axis, *product.batch, *group.axes} for group in (self.rows, self.columns) if len(group.axes) == 1]
            tests = [test for test in conditions_of(product.mask) if not any(n.is_reducer for n in graph_nodes([test]))]
            choices = [[test for test in tests if test.free <= axes] for axes in (*sides, {axis, *product.batch})]
            rest = [other for other in product.summed if other is not axis]
            if (conditions := max(choices, key=len)) and (not rest or volume(rest) >= PANEL):
                return Depth(Group(rest or [axis], product.factors), axis if rest else None, conditions)
        return Depth(Group(first.summed, first.factors))

    def factors(self) -> list[tuple[Node, tuple[Group, Group]]]:
        return [
            (factor, (side, self.depth(product).group))
            for product in self.products
            for factor, side in zip(product.factors, (self.rows, self.columns), strict=True)
        ]

    def shapes(self, steps: StepList) -> list[tuple[TileShape, int]]:
        together = self.products[:1] if self.is_added else self.products
        tiles = self.factors()[: 2 * len(together)]
        lefts, rights = (
            {factor: tile_use(steps, factor, groups, PANEL) for factor, groups in tiles[side::2]} for side in (0, 1)
        )
        terms = sum(self.depth(one).group.flat.extent for one in (self.products if self.is_added else together[:1]))
        extents = [volume(together[0].batch), self.rows.flat.extent, self.columns.flat.extent, terms]
        demand = Demand([PANEL] * len(together), list(lefts.values()), list(rights.values()))
        return product_shapes(steps, demand, extents, not any(one.node.detail.stable for one in self.products))


def sides_of(first: Product, nest: Nest) -> Sides:
    """The columns are the side along which the nest's stores are contiguous."""
    strides = least_strides(nest.effects)
    if min(strides.get(axis, 2**62) for axis in first.rows) < min(strides.get(axis, 2**62) for axis in first.columns):
        first = first.transposed()
    rows, columns = Group(first.rows, [first.left, *nest.effects]), Group(first.columns, [first.right, *nest.effects])
    return Sides([first], rows, columns)


def with_partner(steps: StepList, sides: Sides, other: Product, nest: Nest, is_lone_pair: bool) -> Sides | None:
    """A lone pair needs no operand in common: otherwise one of them would pass through memory."""
    first = sides.products[0]
    other = other if other.rows == first.rows else other.transposed()
    if sides.is_added or (other.rows, other.columns, other.batch) != (first.rows, first.columns, first.batch):
        return None
    has_scales = steps.half_dtype == "float16" and any(map(maxima_of_vectors, (*first.factors, *other.factors)))
    if len(sides.products) == 1 and sum_in(nest, [first, other]) and not has_scales:
        return sides._replace(products=[first, other], is_added=True)
    alike = other.over_terms_of(first)
    shares = alike and (alike.left is first.left or alike.right is first.right)
    return sides._replace(products=[*sides.products, alike]) if alike and (shares or is_lone_pair) else None


def sum_in(nest: Nest, products: Sequence[Product]) -> Node | None:
    """The node that adds the two products, if nothing else uses them."""
    nodes = {product.node for product in products}
    users = [node for node in graph_nodes(nest.effects) if not nodes.isdisjoint(node.args)]
    is_bare = all(one.from_raw(one.raw) is one.raw and not one.node.detail.stable for one in products)
    return users[0] if is_bare and len(users) == 1 and users[0].op == "add" and set(users[0].args) == nodes else None


def plan_products(steps: StepList, nest: Nest, sides: Sides) -> None:
    if not sides.is_added:
        sides = sides._replace(products=[with_factors_lifted(steps, nest, one) for one in sides.products])
    products, dtype = sides.products, factor_dtype(steps)
    values = {product.node: product.from_raw(product.raw) for product in products}
    checked = [values[one.node] for one in products if not one.is_exact(dtype) or one.scale.free]
    if sides.is_added and (total := sum_in(nest, products)):
        values = {total: compute("add", *(product.raw for product in products))}
        checked = list(values.values()) if checked else []
    with on_trial(steps, nest, values, checked) as fast:
        plan_raw_products(steps, fast, sides)


def plan_raw_products(steps: StepList, nest: Nest, sides: Sides) -> None:
    first, *others = sides.products
    terms, _, conditions = sides.depth(first)
    if others or conditions or not plan_with_cublas(steps, nest, first, sides.rows, sides.columns, terms):
        ProductTiling(steps, nest, sides).plan(nest)


class ProductTiling:
    def __init__(self, steps: StepList, nest: Nest, sides: Sides) -> None:
        usual, *others = sides.shapes(steps)
        found = steps.choose("tile on tensor cores", nest, usual, lambda: {one[0].label: one for one in others})
        self.steps, self.name, self.sides, self.shape = steps, nest.name, sides, found[0]
        row_tiles = ceil_div(sides.rows.flat.extent, self.shape.rows)
        if is_symbolic(row_tiles):  # no height divides the whole class, so the shorter side stays in the cache
            height = row_tiles if nominal(sides.rows.flat.extent) < nominal(sides.columns.flat.extent) else 1
        else:
            height = next(count for count in range(WIDEST_BAND, 0, -1) if row_tiles % count == 0)
        band, in_band = Axis("band", row_tiles // height, "block"), Axis("row tile", height, "block")
        column_tile = Axis("column tile", ceil_div(sides.columns.flat.extent, self.shape.columns), "block")
        self.numbers = {
            sides.rows: compute("add", compute("mul", band, in_band.count), in_band),
            sides.columns: column_tile,
        }
        self.rows = tile_span(sides.rows, self.numbers[sides.rows], self.shape.rows)
        self.columns = tile_span(sides.columns, column_tile, self.shape.columns)
        self.piece = Axis("piece", found[1], "block")
        self.grid = (*sides.products[0].batch, self.piece, band, column_tile, in_band)

    def plan(self, nest: Nest) -> None:
        products, is_added = self.sides.products, self.sides.is_added
        sums = [
            one for together in ([[one] for one in products] if is_added else [products]) for one in self.sums(together)
        ]
        pairs = [[product.raw for product in products], sums]
        raws, values = ([reduce(partial(compute, "add"), nodes)] if is_added else nodes for nodes in pairs)
        results = {raw: Result(value, self.columns) for raw, value in zip(raws, values, strict=True)}
        note = f"{len(products)} products" if len(products) > 1 else "a product"
        plan_launch(
            self.steps,
            nest,
            TileLaunch(self.grid, self.rows, self.columns.within, self.shape, results, note),
            self.piece,
        )

    def sums(self, products: Sequence[Product]) -> list[Node]:
        """Products that share one loop over their terms."""
        group, outer, conditions = self.sides.depth(products[0])
        side = self.columns if any(self.columns.group.flat in test.free for test in conditions) else self.rows
        strips = Strip(side.group.flat, side.within.extent), Strip(outer or group.flat, 1 if outer else PANEL)
        chunks, place = ceil_div(group.flat.extent, PANEL) if outer else 1, Axis("place", strips[1].tiles)
        live = live_tiles(self.steps, self.name, conditions, strips[0], self.numbers[side.group], strips[1], place)
        pieces = Pieces(self.piece, Axis("chunk", strips[1].tiles * chunks), compute("mul", live.total, chunks))
        (number,) = substituted([live.number], {place: compute("floordiv", pieces.step, chunks)})
        terms = tile_span(group, compute("mod", pieces.step, chunks) if outer else number, PANEL)

        def operand(factor: Node, span: Span) -> Node:
            found = operand_of(self.steps, self.name, factor, [span.group, group])
            return tile_load(found, [span, terms], {outer: number} if outer else {})

        loops, loads = [(pieces.loop, pieces.count)], dict[Node, Node]()
        for product in products:
            for factor, span in zip(product.factors, (self.rows, self.columns), strict=True):
                loads[factor] = loads.get(factor) or operand(factor, span)
        return [
            with_pieces_in_order(product_sum(loads[one.left], loads[one.right], loops, terms.within), *one.factors)
            for one in products
        ]
