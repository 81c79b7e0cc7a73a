"""Lowers a stage whose results are folds and outputs. The tile of scores never leaves the registers.

Each part of the work on a tile starts as soon as the scores that it needs are done, while the others still run. A
thread keeps the state of two rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from ...graph.arithmetic import identity_of
from ...graph.nodes import Node, graph_nodes
from ...interface import ELEMENTARY
from ...loops.builder import Linear, linear_of
from ...loops.instructions import Access, Instruction
from ...loops.tiles import fragment_position
from ...lower.accumulators import COMBINERS, Accumulator, within_warp
from ...lower.expressions import Bindings
from .lower_products import QUAD, ProductLowering
from .pieces import packed, split
from .stage import factors_in, is_vector


def by_row(values: Sequence[Instruction]) -> list[list[Instruction]]:
    return [[value for k, value in enumerate(values) if fragment_position(k)[0] == down] for down in (0, 8)]


class ChainLowering(ProductLowering):
    def run(self) -> None:
        build, (tile, column) = self.build, self.folds[0].axes
        deep = next((product for product in self.products if len(product.axes) > 1), None)
        tiles = self.scalars.value(self.folds[0].counts[0], self.bindings, "int32")
        chunks = self.scalars.value(deep.counts[0], self.bindings, "int32") if deep else build.literal(1, "int32")

        def at_step(step: Instruction) -> Bindings:
            number, chunk = (linear_of(build.apply(op, step, chunks)) for op in ("quotient", "remainder"))
            return {tile: number, deep.axes[0]: chunk} if deep else {tile: linear_of(step)}

        pipeline = self.pipeline(self.folds, bool(deep), build.apply("mul", tiles, chunks), at_step)
        self.start_states()
        with build.loop(tiles, None) as number:
            # Made inside the loop, so that its sums with the elements' columns take no registers outside it.
            place = build.here("add", self.place_in_quad, build.literal(0, "int32"), dtype="int32")
            at_tile = {**self.bindings, tile: linear_of(number)}
            self.points = [at_tile | self.point(element, column, place) for element in range(column.extent // 2)]
            self.registers |= {product: self.new_accumulator(column) for product in self.products}
            self.ends: dict[Node, int] = {}  # how many products had started, once each score had
            if deep:
                step = build.apply("mul", number, chunks)
                self.multiply_in_chunks(self.products, pipeline, step, chunks)
                self.slot = pipeline.slot(build.apply("add", step, build.apply("sub", chunks, 1)))
            else:
                self.slot = pipeline.arrive(number)
                for product in self.products:
                    self.start_product(product, self.registers[product], self.slot, accumulates=False)
                    self.ends[product] = self.started
                pipeline.fetch_ahead(number)
            self.fold_tile()
        pipeline.drain()
        for store in self.stores:
            self.store_matrix(store) if len(store.axes) > 1 else self.store_rows(store)

    def start_states(self) -> None:
        self.needs: dict[Node, set[Node]] = {}  # the scores below each node
        for node in graph_nodes(self.folds, self.is_open):
            below = [self.needs[arg] for arg in node.args] if self.is_open(node) else []
            self.needs[node] = ({node} if node in self.products else set()).union(*below)
        self.users = Counter(arg for node in self.needs for arg in node.args)
        self.products.sort(key=lambda product: -sum(product in needed for needed in self.needs.values()))
        self.outputs = {
            store.value: self.new_accumulator(store.axes[1]) for store in self.stores if len(store.axes) > 1
        }
        self.registers |= self.outputs
        # A maximum of one number only says whether the row has a term.
        extremes = [fold.term for fold in self.folds if fold.op == "max" and fold.term.op == "masked"]
        self.row_masks = [term for term in extremes if not term.then.free and self.users[term] == 1]
        self.states: dict[Node, Accumulator] = {}
        for node in self.needs:
            if node.op == "level" or (node in self.folds and node not in self.outputs):
                start = identity_of("max" if node.op == "level" else node.op, "float32")
                self.states[node] = Accumulator(self.build, [self.scalars.value(start, {})] * 2, 1, carried=True)

    def is_open(self, node: Node) -> bool:
        return node not in self.products and not (node.op == "load" and node.detail.across)

    def fold_tile(self) -> None:
        self.shrinks: dict[Node, list[Instruction]] = {}
        waiting = dict(self.needs)
        for number in range(bool(self.products), len(self.products) + 1):
            done = self.products[:number]
            if done and done[-1] in self.ends:
                self.build.here("mma_wait", self.registers[done[-1]], detail=self.started - self.ends[done[-1]])
            if done:
                self.define(done[-1], self.points, self.finished(done[-1]))
            for node in [node for node, needed in waiting.items() if needed <= set(done)]:
                del waiting[node]
                self.compute(node)
        if self.outputs:
            self.build.here("mma_wait", *self.outputs.values(), detail=0)

    def compute(self, node: Node) -> None:
        """Most nodes are left to their users, where a product can be fused with an addition."""
        if node.op == "level":
            self.shrinks[node] = self.follow_level(node)
        elif node in self.folds:
            self.add_to_output(node) if node in self.outputs else self.fold_rows(node)
        elif node.op == "masked" and node not in self.row_masks:
            self.define(node, self.points, self.masked(node, self.values(node.then)))
        elif node.op in ELEMENTARY and self.needs[node] and self.info.column in node.free:
            self.values(node)

    def define(self, node: Node, points: Sequence[Bindings], values: Iterable[Instruction]) -> None:
        for point, value in zip(points, values, strict=True):
            self.scalars.define(node, point, value)

    def is_known(self, node: Node) -> bool:
        return node.free <= self.points[0].keys() and self.scalars.key(node, self.points[0]) in self.build.known

    def values(self, node: Node) -> list[Instruction]:
        """Its value at each of the thread's elements. A vector is read as late as can be, to spare registers."""
        for part in graph_nodes([node], lambda part: not self.is_known(part)):
            if part in self.memory.streamed and is_vector(part) and not self.is_known(part):
                self.read_vector(part)
        return [self.scalars.value(node, point, node.dtype) for point in self.points]

    def read_vector(self, load: Node) -> None:
        build, start = self.build, self.slot.plus(Linear((), self.memory.streamed[load]))
        memory = build.address(build.pure("tile_memory", "pointer", 1), start, "uint8", "int32")
        for element in range(0, len(self.points), 4):
            pointer = build.address(memory, self.points[element][self.info.column], load.dtype, "int32")
            pair = build.here("load", pointer, dtype=load.dtype, lanes=2, detail=Access(aligned=True))
            self.define(load, self.points[element : element + 2], [build.lane(pair, 0), build.lane(pair, 1)])

    def masked(self, node: Node, values: Sequence[Instruction]) -> list[Instruction]:
        """Only a tile that is not whole pays for the tests. Given a value for each row, any of its columns keeps it."""
        build, held = self.build, Accumulator(self.build, values, 1, carried=True)
        with build.branch(self.scalars.value(node.is_partial, self.points[0])):
            tests, fill = self.values(node.condition), self.scalars.value(node.otherwise, {})
            if node in self.row_masks:
                tests = [reduce(partial(build.apply, "or"), row) for row in by_row(tests)]
            held.set([build.select(test, value, fill) for test, value in zip(tests, values, strict=True)])
        return held.get()

    def follow_level(self, level: Node) -> list[Instruction]:
        """The factor for each row by which the sums so far shrink, as the level rises."""
        build, state = self.build, self.states[level]
        before, after = state.get(), [self.scalars.value(level.operand, point) for point in self.points[:4:2]]
        state.set(after)
        gaps = [
            build.select(build.apply("eq", old, new), build.literal(0, "float32"), build.apply("sub", old, new))
            for old, new in zip(before, after, strict=True)
        ]
        return [build.apply("call", gap, detail="exp") for gap in gaps]

    def fold_rows(self, fold: Node) -> None:
        """A sum stays spread over the quad until the end. An extreme that terms need is shared at once."""
        build, state, term, op = self.build, self.states[fold], fold.term, COMBINERS[fold.op]
        if term in self.row_masks:
            rows = [[value] for value in self.masked(term, self.values(term.then)[:4:2])]
        else:
            rows = by_row(self.values(term))
        totals = state.get()
        if shrinks := self.shrinks.get(fold.attachment):
            totals = [build.apply("mul", *pair) for pair in zip(totals, shrinks, strict=True)]
        # A tile's terms come together first, so that a long sum is rounded once for each tile.
        totals = [
            build.apply(op, total, reduce(partial(build.apply, op), row))
            for row, total in zip(rows, totals, strict=True)
        ]
        if fold in self.users:
            totals = [within_warp(build, op, total, QUAD) for total in totals]
            self.define(fold, self.points[:4:2], totals)
        state.set(totals)

    def add_to_output(self, output: Node) -> None:
        build, (left, _), total = self.build, factors_in(output), self.outputs[output]
        shrinks, values = self.shrinks.get(output.attachment), self.values(left if self.is_split else left.operand)
        if shrinks:
            self.set(total, [build.apply("mul", value, shrinks[k // 2 % 2]) for k, value in enumerate(self.get(total))])
        if not self.is_split:
            return self.start_product(output, total, self.slot, True, [packed(build, values, self.info.dtype)])
        part = build.here("variable", dtype="float32", lanes=total.lanes)
        self.start_product(output, part, self.slot, False, split(build, values))
        build.here("mma_wait", part, detail=0)
        return self.set(
            total, [build.apply("add", *pair) for pair in zip(self.get(total), self.get(part), strict=True)]
        )

    def store_rows(self, store: Node) -> None:
        build, fold = self.build, store.value
        leads = build.apply("eq", self.place_in_quad, 0)
        for element, total in zip((0, 2), self.states[fold].get(), strict=True):
            total = total if fold in self.users else within_warp(build, COMBINERS[fold.op], total, QUAD)
            pointer = self.result_pointer(store, self.point(element, None, self.place_in_quad))
            build.here("store", pointer, total, leads, detail=Access())
