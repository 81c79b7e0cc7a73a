"""Lowers a stage whose results are products, or sums of products, that go through shared memory chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...graph.nodes import Axis, Node, graph_nodes
from ...loops.builder import Linear, linear_of
from ...loops.instructions import WARP, Access, Instruction
from ...loops.tiles import LINE_BYTES, PANEL, WARPGROUP, WARPGROUP_ROWS, Mma, TileLayout, fragment_position
from ...lower.expressions import Bindings
from ...lower.memory import MemoryLowering
from .pieces import PIECE_PAIRS, SCALE
from .pipeline import Pipeline, SplittingPipeline, Steps
from .stage import StageInfo, StageMemory, factors_in, is_promoted, line_axis, piece_bytes

QUAD = 4  # threads that share a row


class ProductLowering:
    def __init__(self, scalars: MemoryLowering, stage: Node, bindings: Bindings, threads: int) -> None:
        self.scalars, self.build, self.bindings, self.threads = scalars, scalars.build, bindings, threads
        self.info: StageInfo = stage.detail
        self.stores, self.memory = stage.args, StageMemory(stage.args)
        reducers = [node for node in graph_nodes(self.stores) if node.is_reducer]
        self.products = [node for node in reducers if self.info.column not in node.axes]
        self.folds = [node for node in reducers if self.info.column in node.axes]
        self.is_split = self.info.dtype == "float32"
        build, thread = self.build, self.build.pure("thread", "int32", 1)
        lane, warp = build.apply("remainder", thread, WARP), build.apply("quotient", thread, WARP)
        self.warpgroup = build.here("uniform", build.apply("quotient", thread, WARPGROUP), dtype="int32")
        self.top = Linear(((warp, 16), (build.apply("quotient", lane, QUAD), 1)))
        self.place_in_quad = build.apply("remainder", lane, QUAD)
        self.registers: dict[Node, Instruction] = {}
        self.started = 0  # products so far, by which a wait is counted

    def run(self) -> None:
        for store in self.stores:
            addends = [node for node in graph_nodes([store.value]) if node in self.products]
            self.registers |= dict.fromkeys([store.value, *addends], self.new_accumulator(self.info.column))
        for chunk in dict.fromkeys(product.axes[0] for product in self.products):
            products = [product for product in self.products if product.axes[0] is chunk]
            count = self.scalars.value(products[0].counts[0], self.bindings, "int32")
            pipeline = self.pipeline(products, True, count, lambda step, chunk=chunk: {chunk: linear_of(step)})  # type: ignore[misc]
            self.multiply_in_chunks(products, pipeline, self.build.literal(0, "int32"), count)
            pipeline.drain()
        for store in self.stores:
            self.store_matrix(store)

    def pipeline(
        self, users: Sequence[Node], is_chunked: bool, count: Instruction, at_step: Callable[[Instruction], Bindings]
    ) -> Pipeline:
        used = set(graph_nodes(users))
        loads = {load: place for load, place in self.memory.streamed.items() if load in used}
        kind, lag = (SplittingPipeline, 0) if self.is_split else (Pipeline, int(is_chunked))
        steps = Steps(loads, count, lambda step: self.bindings | at_step(step))
        pipeline = kind(self.scalars, self.memory, self.threads, self.info.slots, lag, steps)
        pipeline.start(self.bindings)
        return pipeline

    def new_accumulator(self, columns: Axis) -> Instruction:
        return self.build.here("variable", dtype="float32", lanes=columns.extent // 2)

    def multiply_in_chunks(
        self, products: Sequence[Node], pipeline: Pipeline, first: Instruction, count: Instruction
    ) -> None:
        build, totals = self.build, [self.registers[product] for product in products]
        with build.loop(count, None) as chunk:
            step = build.apply("add", first, chunk)
            slot = pipeline.arrive(step)
            parts = [
                self.new_accumulator(self.info.column) if is_promoted(one) else self.registers[one] for one in products
            ]
            for product, part, total in zip(products, parts, totals, strict=True):
                self.start_product(product, part, slot, accumulates=part is total)
            pipeline.fetch_ahead(step)
            build.here("mma_wait", *(parts if self.is_split else ()), detail=0 if self.is_split else len(products))
            for part, total in zip(parts, totals, strict=True):
                if part is not total:
                    self.set(
                        total, [build.apply("add", *pair) for pair in zip(self.get(total), self.get(part), strict=True)]
                    )
        build.here("mma_wait", *totals, detail=0)

    def start_product(
        self,
        product: Node,
        total: Instruction,
        slot: Linear,
        accumulates: bool,
        packed: Sequence[list[Instruction]] = (),
    ) -> None:
        """`packed` has the words of each piece of a left factor that is in registers."""
        build, (left, right), terms = self.build, factors_in(product), product.axes[-1]
        pairs = [pair[:: -1 if product.detail.part else 1] for pair in PIECE_PAIRS] if self.is_split else [(0, 0)]
        stride = PANEL if self.is_split and not packed else terms.extent  # so that a sum has the bits of one in chunks
        dtype, places = "bfloat16" if self.is_split else self.info.dtype, dict[Node, Instruction]()

        def operand(load: Node, piece: int, first: int) -> tuple[Instruction, TileLayout]:
            layout = TileLayout(line_axis(load).extent, load.detail.across is not terms)
            places[load] = places.get(load) or self.place_of(load, layout, slot)
            along = first * LINE_BYTES if layout.transposed else first // PANEL * layout.lines * LINE_BYTES
            return build.apply("add", places[load], piece * piece_bytes(load) + along), layout

        for first in range(0, terms.extent, stride):
            for own, other in pairs:
                a, a_layout = (
                    (build.pure("join", "int32", len(packed[own]), *packed[own]), None)
                    if packed
                    else operand(left, own, first)
                )
                b, b_layout = operand(right, other, first)
                depth = min(stride, terms.extent - first)
                mma = Mma(dtype, 2 * total.lanes, depth, a_layout, b_layout, accumulates, self.info.is_wgmma)
                build.here("mma", total, a, b, detail=mma)
                self.started, accumulates = self.started + 1, True

    def place_of(self, load: Node, layout: TileLayout, slot: Linear) -> Instruction:
        """Of an operand's tile; of the warpgroup's own part, if it has rows."""
        is_resident = load in self.memory.resident
        place = (
            Linear((), self.memory.resident[load]) if is_resident else slot.plus(Linear((), self.memory.streamed[load]))
        )
        if self.info.row in load.free:
            place = place.plus(
                linear_of(self.warpgroup), (layout.lines if layout.transposed else WARPGROUP_ROWS) * LINE_BYTES
            )
        offset = self.build.integer(place, "int32")
        # Descriptors that were computed before the loop would fill registers.
        return self.build.here("uniform", offset, dtype="int32") if is_resident else offset

    def get(self, variable: Instruction) -> list[Instruction]:
        held = self.build.here("get", variable, dtype="float32", lanes=variable.lanes)
        return [self.build.lane(held, element) for element in range(variable.lanes)]

    def set(self, variable: Instruction, values: Sequence[Instruction]) -> None:
        self.build.here("set", variable, self.build.pure("join", "float32", variable.lanes, *values))

    def finished(self, node: Node) -> list[Instruction]:
        """The thread's elements of a product that has been waited for."""
        values = self.get(self.registers[node])
        return [self.build.apply("mul", value, SCALE**-2) for value in values] if self.is_split else values

    def point(self, element: int, across: Axis | None, place_in_quad: Instruction) -> Bindings:
        down, along = fragment_position(element)
        column = {across: Linear(((place_in_quad, 2),), along)} if across else {}
        return {self.info.row: self.top.plus(Linear((), down)), **column}

    def result_pointer(self, store: Node, at: Bindings) -> Instruction:
        build, start = self.build, self.build.literal(self.memory.results[store], "int32")
        memory = build.pure("offset", "pointer", 1, build.pure("tile_memory", "pointer", 1), start, detail="uint8")
        self.scalars.parameters[store.buffer] = memory
        return self.scalars.pointer(store, at)[0]

    def store_matrix(self, store: Node) -> None:
        values = self.finished(store.value)
        for element in range(0, len(values), 2):
            pointer = self.result_pointer(store, self.point(element, store.axes[1], self.place_in_quad))
            pair = self.build.pure("join", "float32", 2, *values[element : element + 2])
            self.build.here("store", pointer, pair, lanes=2, detail=Access(aligned=True))
