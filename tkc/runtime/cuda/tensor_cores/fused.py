"""Plans a chain as one launch: a block takes a tile of rows, and folds one tile of scores after another.

    y[i, e] = sum[j](f(s[i, j]) * v[j, e])  ->  for each tile of j: scores = q @ k'; y += half(f(scores)) @ v

Precondition: the nest is fusable. A chain with outputs has scores whose operands fit into shared memory whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial

from ...graph.arithmetic import compute, conditions_of, conjoin, convert
from ...graph.build import binder
from ...graph.divisions import with_divisions_simplified
from ...graph.nodes import (
    FALSE,
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Nest,
    Node,
    graph_nodes,
    in_order,
    new_node,
    nominal_volume,
    size_node,
    volume,
)
from ...graph.rewrite import substituted, transform, with_detail
from ...loops.tiles import MMA_DEPTH, PANEL
from ...schedule.schedule import ceil_div
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal
from .chains import Chain
from .epilogue import Result, TileLaunch
from .launches import Pieces, on_trial, plan_launch
from .live_tiles import Strip, either, grows_with_rows, live_tiles
from .operands import Group, Span, in_place, operand_of, tile_load, tile_use
from .products import ONE, Product, factor_dtype, is_held_in
from .scales import lifted, lowered, scale_of, with_factors_lifted
from .shapes import Demand, TileShape, fitting_shapes, piece_count
from .stage import LONGEST_UNPROMOTED, fragment_axis, product_sum, with_pieces_in_order
from .weights import Fold, Folds


def padded(extent: int) -> int:
    return extent + -extent % MMA_DEPTH


class FusedChain:
    def __init__(self, steps: StepList, folds: Folds) -> None:
        self.steps, self.folds, self.chain = steps, folds, folds.chain
        self.rows, self.columns = Group([self.chain.row]), Group([self.chain.column])
        self.depths = {node: Group(one.summed, one.factors) for node, one in self.chain.scores.items()}
        self.outputs = {fold: Group(fold.outputs, [fold.right]) for fold in folds.folds.values() if fold.outputs}
        deepest = steps.tuning.deepest_resident
        deepest = deepest if steps.half_dtype else min(deepest, LONGEST_UNPROMOTED)
        self.is_deep = any(group.flat.extent > deepest for group in self.depths.values())
        self.within = cache(partial(fragment_axis, "depth"))  # shared, so that two uses of one tile are one node
        self.edges = edge_values(
            self.chain, [part for fold in folds.folds.values() for part in (fold.term, fold.level)]
        )

    def streamed_factors(self) -> list[tuple[Node, Group]]:
        scores = [(one.right, self.depths[node]) for node, one in self.chain.scores.items()]
        return scores + [(fold.right, group) for fold, group in self.outputs.items()]

    def length(self, group: Group) -> int:
        return PANEL if self.is_deep else padded(group.flat.extent)

    def shape(self) -> TileShape | None:
        """The first that fits, and is not mostly empty."""
        dtype, tuning, tiles = factor_dtype(self.steps), self.steps.tuning, {}
        if self.is_deep and self.outputs:
            return None
        for factor, group in self.streamed_factors():
            is_shared = len(group.axes) == 1 and is_held_in(factor, dtype) and in_place(factor, dtype, [group])
            key = substituted([factor], {group.flat: self.within(self.length(group))})[0] if is_shared else object()
            tiles[key, group.flat.extent] = tile_use(self.steps, factor, [self.columns, group], self.length(group))
        depths = [self.length(group) for group in self.depths.values()]
        scores = zip(self.chain.scores.values(), self.depths.values(), depths, strict=True)
        lefts = [tile_use(self.steps, score.left, [self.rows, group], depth) for score, group, depth in scores]
        widths = [padded(group.flat.extent) for group in self.outputs.values()]
        vectors = sum(self.chain.column in edge.free for edge in self.edges)
        demand = Demand(depths, lefts, list(tiles.values()), widths, len(self.folds.folds), vectors, not self.is_deep)
        tiles_to_try = tuning.product_tiles if self.is_deep else tuning.chain_tiles
        shapes = self.fitting = list(fitting_shapes(self.steps, demand, tiles_to_try))
        full = [
            one
            for one in shapes
            if one.rows < 2 * nominal(self.chain.row.extent) and one.columns < 2 * nominal(self.chain.column.extent)
        ]
        return next(iter(full or shapes[::-1]), None)

    def is_better_stored(self, shape: TileShape) -> bool:
        """Whether too few blocks would run its deep scores. A plain product has more tiles, and can cut its sum."""
        chain, steps, tuning = self.chain, self.steps, self.steps.tuning
        if not self.is_deep or chain.is_stable or any(one.node.detail.stable for one in chain.scores.values()):
            return False
        pairs = nominal_volume([*chain.batch, chain.row, *chain.stream])
        depth = sum(nominal_volume(group.axes) for group in self.depths.values())
        strips = nominal_volume(chain.batch) * ceil_div(nominal(chain.row.extent), shape.rows)
        tiles = nominal_volume(chain.stream[:-1]) * ceil_div(nominal(chain.column.extent), shape.columns)
        blocks = strips * max(tiles // tuning.shortest_piece, 1)
        wasted, stored = depth * (steps.target.processors / blocks - 1), len(self.depths) * tuning.stored_score_terms
        return 4 * pairs <= steps.budget and pairs * (wasted - stored) > tuning.launch_terms

    def plan(self, nest: Nest, usual: TileShape) -> None:
        others = {one.label: one for one in self.fitting if one != usual}
        shape = self.steps.choose("tile on tensor cores", nest, usual, lambda: others)
        sums = [link.node for link in self.chain.links]
        scales = {fold: scale_of(self.steps, nest, sums, fold.term) for fold in self.outputs}
        scores = {
            node: with_factors_lifted(self.steps, nest, score._replace(scale=ONE))
            for node, score in self.chain.scores.items()
        }
        given = {node: lowered(node, scales.get(fold, ONE)) for node, fold in self.folds.folds.items()}
        values = dict(zip(self.folds.values, transform(list(self.folds.values.values()), given=given), strict=True))
        with on_trial(self.steps, nest, values, transform(self.folds.checked, given=given)) as fast:
            plan_launch(self.steps, fast, *ChainTiling(self, nest.name, shape, scores).launch(scales))


def edge_values(chain: Chain, roots: Sequence[Node]) -> list[Node]:
    """The largest parts that vary with no pair, and that a thread had better not compute for each of its elements."""

    def is_open(node: Node) -> bool:
        is_inner = chain.is_pairwise(node) or any(part.op == "masked" for part in graph_nodes([node]))
        return is_inner and node not in chain.scores

    def is_costly(node: Node) -> bool:
        return any(part.is_reducer or (part.op == "load" and chain.column in node.free) for part in graph_nodes([node]))

    return [
        node
        for node in graph_nodes(roots, is_open)
        if not is_open(node) and node not in chain.scores and is_costly(node)
    ]


class ChainTiling:
    """The folds over the axes of a stage. A step is one live tile, at one point of the stream's other axes."""

    def __init__(self, fused: FusedChain, name: str, shape: TileShape, scores: Mapping[Node, Product]) -> None:
        """The `scores` are the chain's, with their factors lifted."""
        self.fused, self.steps, self.chain, self.name, self.shape = fused, fused.steps, fused.chain, name, shape
        self.scores, chain, outer = scores, self.chain, self.chain.stream[:-1]
        rows, columns = Strip(chain.row, shape.rows), Strip(chain.column, shape.columns)
        self.common = [test for test in conditions_of(chain.links[0].mask) if self.is_common(test)]
        self.row_tile = Axis("row tile", rows.tiles, "block")
        row_tile: Node = self.row_tile
        if grows_with_rows(self.common, rows, columns):
            row_tile = compute("sub", compute("sub", self.row_tile.count, 1), self.row_tile)
        most = volume(outer) * columns.tiles
        pieces = piece_count(self.steps, shape, volume(chain.batch) * rows.tiles, most * shape.columns, shape.columns)
        self.piece, place = Axis("piece", 1 if chain.is_stable else pieces, "block"), Axis("place", columns.tiles)
        live = live_tiles(self.steps, name, self.common, rows, row_tile, columns, place)
        points = size_node(("points", place), volume(outer)) if outer else 1
        share = Pieces(self.piece, Axis("tile", most), compute("mul", live.total, points))
        self.loop, self.count, step = share.loop, share.count, share.step
        self.others: dict[Axis, Node] = {}
        if outer:
            divisor = compute("max", live.total, 1)
            point = compute("min", compute("floordiv", step, divisor), volume(outer) - 1)
            self.others, step = Group(outer).positions(point), compute("mod", step, divisor)
        number, self.is_partial = substituted([live.number, live.is_partial], {place: step})
        self.rows = Span(fused.rows, compute("mul", row_tile, shape.rows), fragment_axis(chain.row.name, shape.rows))
        self.columns = Span(
            fused.columns, compute("mul", number, shape.columns), fragment_axis(chain.column.name, shape.columns)
        )
        self.chunk = Axis(
            "chunk", ceil_div(max((group.flat.extent for group in fused.depths.values()), default=1), PANEL)
        )

    def is_common(self, test: Node) -> bool:
        """Whether every link has it, and it is known before the scores. A random one would leave no tile empty."""
        is_late = any(part.is_reducer or part.op == "philox" for part in graph_nodes([test]))
        is_early = test.free.isdisjoint(self.chain.stream[:-1]) and not is_late
        return is_early and all(test in conditions_of(link.mask) for link in self.chain.links)

    def launch(self, scales: Mapping[Fold, Node]) -> tuple[TileLaunch, Axis]:
        """An output's result is its scale times the fold."""
        folds = self.fused.folds.folds
        parts = self.tiled([part for fold in folds.values() for part in (fold.term, fold.level)])
        results = {
            node: self.result(fold, parts[fold.term], parts[fold.level], scales.get(fold, ONE))
            for node, fold in folds.items()
        }
        grid, note = (*self.chain.batch, self.piece, self.row_tile), f"a chain of {len(folds)} folds"
        return TileLaunch(grid, self.rows, self.columns.within, self.shape, results, note), self.piece

    def result(self, fold: Fold, term: Node, level: Node, scale: Node) -> Result:
        if not fold.outputs:
            return Result(self.folded(fold.op, term, level))
        group = self.fused.outputs[fold]
        outputs = Span(group, ZERO, self.fused.within(padded(group.flat.extent)))
        left = convert(lifted(term, scale), factor_dtype(self.steps))
        right = self.operand(fold.right, self.columns, outputs)
        return Result(product_sum(left, right, [(self.loop, self.count)], self.columns.within, level), outputs)

    def folded(self, op: str, term: Node, level: Node) -> Node:
        column = self.columns.within
        return binder(op, BinderInfo((self.loop, column)), term, level, TRUE, [self.count, column.count])

    def operand(self, factor: Node, side: Span, other: Span) -> Node:
        operand = operand_of(self.steps, self.name, factor, [side.group, other.group])
        return tile_load(operand, [side, other], self.others)

    def score(self, node: Node) -> Node:
        fused, product = self.fused, self.scores[node]
        group, loops = fused.depths[node], [(self.chunk, self.chunk.count)] if fused.is_deep else []
        terms = Span(group, compute("mul", self.chunk, PANEL) if loops else ZERO, fused.within(fused.length(group)))
        left, right = self.operand(product.left, self.rows, terms), self.operand(product.right, self.columns, terms)
        total = with_pieces_in_order(product_sum(left, right, loops, terms.within), *product.factors)
        return compute("mul", total, product.scale)

    def tiled(self, roots: Sequence[Node]) -> dict[Node, Node]:
        chain, (column, is_inside) = self.chain, self.columns.clamped(self.columns.within)
        places = {chain.row: self.rows.clamped(self.rows.within)[0], chain.column: column, **self.others}
        given: dict[Node, Node] = {node: self.score(node) for node in chain.scores} | self.edges(places) | places
        tested = {
            node: self.where_tested(node.condition, is_inside) for node in graph_nodes(roots) if node.op == "masked"
        }

        def tile(node: Node) -> Node:
            """Its operands have been tiled."""
            if node in tested:
                mask, value = conjoin(given[node.condition], is_inside), given[node.then]
                is_whole = tested[node] is FALSE or mask is TRUE
                return (
                    value if is_whole else new_node("masked", (mask, value, node.otherwise, tested[node]), node.dtype)
                )
            if node.is_reducer:
                return self.folded(node.op, given[node.term], given[node.attachment])
            return transform([node], given={arg: given[arg] for arg in node.args})[0]

        for node in graph_nodes(roots, lambda node: node not in given):
            if node not in given:
                given[node] = tile(node)
        return {root: given[root] for root in roots}

    def where_tested(self, mask: Node, is_inside: Node) -> Node:
        """The condition on a tile under which the mask, or the end of the columns, may drop some of its terms."""
        if not set(conditions_of(mask)) <= set(self.common):
            return TRUE
        end = compute("add", self.columns.start, self.shape.columns)
        is_last = FALSE if is_inside is TRUE else compute("gt", end, self.chain.column.count)
        return either(is_last, FALSE if mask is TRUE else self.is_partial)

    def edges(self, places: Mapping[Axis, Node]) -> dict[Node, Node]:
        """Stores the values that need it. Those of the columns are then read as vectors."""
        loads, wanted = {}, dict[frozenset[Axis], dict[Node, Node]]()
        for edge in self.fused.edges:
            read = edge.operand if edge.op == "cast" else edge
            if read.op == "load" and read.buffer.itemsize >= 4 and not any(n.is_reducer for n in graph_nodes([read])):
                loads[edge] = edge
            else:
                wanted.setdefault(edge.free, {})[edge] = convert(edge, "int64") if edge.dtype == "bool" else edge
        for axes, values in wanted.items():
            order = sorted(in_order(axes), key=lambda axis: axis is self.chain.column)
            stored = self.steps.materialise(f"{self.name}_edge", list(values.values()), order)
            loads |= {edge: stored[value] for edge, value in values.items()}
        found = {}
        for edge, value in loads.items():
            (value,) = with_divisions_simplified(substituted([value], places))
            read = value.operand if value.op == "cast" else value
            if self.chain.column in edge.free and read.op == "load":
                value = convert(with_detail(read, across=self.columns.within), value.dtype)
            found[edge] = compute("ne", value, 0) if edge.dtype == "bool" and value.dtype != "bool" else value
        return found
