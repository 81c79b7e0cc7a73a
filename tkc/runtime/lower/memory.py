"""Lowers loads, stores and updates, as far as the devices agree. Each device's `lowering.py` adds the rest."""

from __future__ import annotations

from abc import abstractmethod
from functools import partial

from ..graph.affine import affine, fits_32_bits
from ..graph.arithmetic import compute
from ..graph.nodes import FALSE, Buffer, Node
from ..graph.rewrite import with_fields
from ..loops.builder import Linear
from ..loops.instructions import LONGEST_LANE_STRIDE, Access, Instruction
from .expressions import Bindings, ExpressionLowering


def is_mostly_contiguous(load: Node) -> bool:
    """Whether lanes mostly read neighbours, as they do through a clamped or wrapped subscript away from the edges."""
    strides = affine(load.offset).rough_strides
    return any(axis.kind == "lanes" and stride == 1 for axis, stride in strides.items())


class MemoryLowering(ExpressionLowering):
    is_filling = False  # while the values of a `stage` are read
    phase_depth = 0  # of the scope in which the current phase of a resident loop runs

    @abstractmethod
    def read_from_group(self, node: Node, bindings: Bindings, place: int) -> Instruction:
        """Lowers a load that has a `width`: it fetches the whole group, and gives the element at `place`."""

    @abstractmethod
    def put_across(self, node: Node, bindings: Bindings, mask: Instruction | None) -> None:
        """Lowers a store for all the instances of its unrolled axis `across` at once."""

    @abstractmethod
    def prefetch_ahead(self, node: Node, bindings: Bindings, width: int) -> None:
        """Asks for what the access will touch in the iteration that its `ahead` names."""

    def base_of(self, buffer: Buffer) -> Instruction:
        if buffer not in self.parameters:
            self.parameters[buffer] = self.build.place(Instruction("scratch", "pointer", detail=buffer.nbytes), 0)
        return self.parameters[buffer]

    def address(self, buffer: Buffer, offset: Linear, narrow: bool) -> Instruction:
        """The pointer to one element. A `narrow` offset fits in 32 bits."""
        return self.build.address(self.base_of(buffer), offset, buffer.dtype, self.index_dtype if narrow else "int64")

    def pointer(self, access: Node, bindings: Bindings, width: int = 1) -> tuple[Instruction, int | None]:
        """The address of the first lane and the step to the next (0 for a scalar); or every lane's, and None.

        Where lanes are groups of `width` elements, a load starts at its group's first.
        """
        node, buffer = access.offset, access.buffer
        offset: Linear = self.lowered(node, bindings)
        if access.op == "load":
            offset = offset._replace(constant=offset.constant - offset.constant % width)
        vectors = tuple(term for term in offset.terms if term[0].lanes > 1)
        scalars = Linear(tuple(term for term in offset.terms if term[0].lanes == 1), offset.constant)
        narrow = fits_32_bits(node)
        first = self.address(buffer, scalars, narrow)
        if not vectors:
            return first, 0
        if len(vectors) == 1 and vectors[0][0].op == "iota" and abs(vectors[0][1]) <= max(LONGEST_LANE_STRIDE, width):
            return first, vectors[0][1]
        spread = self.build.integer(Linear(vectors), "int32" if narrow else "int64")
        return self.build.pure("offset", "pointer", spread.lanes, first, spread, detail=buffer.dtype), None

    def register(self, access: Node, bindings: Bindings) -> Instruction:
        """All accesses of a thread agree in the rest of their offsets, so the constant names the element."""
        offset, build = self.lowered(access.offset, bindings), self.build
        if (key := (access.buffer, offset.constant)) not in build.known:
            build.remember(key, build.place(Instruction("variable", access.buffer.dtype, offset.lanes), 0), 0)
        return build.known[key]

    def version_of(self, load: Node) -> tuple[int, int]:
        return load.detail.version, self.phase_depth

    def read(self, node: Node, bindings: Bindings) -> Instruction:
        build, across, width = self.build, node.detail.across, node.detail.width
        if node.buffer.in_registers:
            variable = self.register(node, bindings)
            held = build.versioned("get", node.dtype, variable.lanes, variable, version=self.version_of(node))
            return build.select(self.mask(node.mask, bindings), held, build.literal(0, node.dtype))
        if width > 1:
            place = self.lowered(node.offset, bindings).constant % width
            return self.read_from_group(node, bindings, place)
        if across is None:
            return self.fetch(node, bindings)
        lanes = next(axis for axis in node.free if axis.kind == "lanes")
        square, place = divmod(bindings[across].constant, lanes.extent)
        along = {**bindings, across: self.lane_numbers(lanes.extent)._replace(constant=square * lanes.extent)}
        rows = [self.fetch(node, {**along, lanes: Linear((), lane)}) for lane in range(lanes.extent)]
        return build.transposed(rows)[place]

    def prefetch(self, node: Node, bindings: Bindings) -> None:
        if not node.detail.ahead:
            return
        width, offset = node.detail.width if node.op == "load" else 1, self.lowered(node.offset, bindings)
        neighbour_asks = offset.lanes == width == 1 and offset.constant * node.buffer.itemsize % 64
        if not neighbour_asks:
            self.prefetch_ahead(node, bindings, width)

    def fetch(self, node: Node, bindings: Bindings) -> Instruction:
        build, mask, width = self.build, self.mask(node.mask, bindings), node.detail.width
        pointer, stride = self.pointer(node, bindings, width)
        lanes = max(self.lowered(node.offset, bindings).lanes, width)
        is_constant = not (node.detail.volatile or node.detail.overwritten)
        access = Access(stride or 1, width > 1, is_constant, stride is None and is_mostly_contiguous(node))
        self.prefetch(node, bindings)
        load = partial(build.pure, detail=access)
        if node.detail.version:
            load = partial(build.versioned, detail=access._replace(constant=False), version=self.version_of(node))
        elif mask is not None and node.buffer.shared:
            return build.load_after(mask, pointer, node.dtype, lanes)
        if mask is None:
            return load("load", node.dtype, lanes, pointer)
        if lanes >= mask.lanes:
            return load("load", node.dtype, lanes, pointer, mask)
        shared = load("load", node.dtype, 1, pointer, build.any(mask))
        return build.select(mask, shared, build.literal(0, node.dtype))

    def write(self, node: Node, bindings: Bindings) -> None:
        value, across, mask = node.value, node.detail.across, self.mask(node.mask, bindings)
        if node.buffer.in_registers:
            return self.set_register(node, bindings, mask)
        if across and bindings[across].constant:
            return  # the first instance writes for all
        if node.mask is FALSE:
            return  # a scan's register
        if node.op == "set_flag":
            with self.build.branch(self.value(node.mask, bindings)):
                flag = self.parameters[node.buffer]
                self.build.here("update", flag, self.build.literal(1, "int64"), detail="max")
        elif node.op == "update" and mask is not None:
            with self.build.branch(mask):
                self.update(node, bindings, mask if mask.lanes > 1 else None)
        elif node.op == "update":
            self.update(node, bindings, None)
        elif across is None:
            self.prefetch(node, bindings)
            self.put(node, bindings, self.value(value, bindings, value.dtype), mask)
        else:
            self.put_across(node, bindings, mask)

    def set_register(self, store: Node, bindings: Bindings, mask: Instruction | None) -> None:
        build, variable = self.build, self.register(store, bindings)
        value = self.value(store.value, bindings, store.value.dtype)
        if mask is not None:
            value = build.select(mask, value, build.here("get", variable, dtype=variable.dtype, lanes=variable.lanes))
        build.here("set", variable, build.widen(value, variable.lanes))

    def joined(self, effect: Node, bindings: Bindings) -> Instruction:
        value, across = effect.value, effect.detail.across
        parts = [self.value(value, {**bindings, across: Linear((), n)}, value.dtype) for n in range(across.extent)]
        return self.build.pure("join", value.dtype, across.extent, *parts)

    def put(self, node: Node, bindings: Bindings, value: Instruction, mask: Instruction | None) -> None:
        build, (pointer, stride) = self.build, self.pointer(node, bindings)
        lanes = self.lowered(node.offset, bindings).lanes
        masks = [] if mask is None else [mask if lanes > 1 else build.any(mask)]
        access = Access(stride or 1, node.detail.across is not None)
        build.here("store", pointer, build.widen(value, lanes), *masks, lanes=lanes, detail=access)

    def update(self, node: Node, bindings: Bindings, mask: Instruction | None) -> None:
        """A `compensated` one is a sum that adds each of its rounding errors to the next element."""
        build, op, value = self.build, node.detail.combine, self.value(node.value, bindings, node.value.dtype)
        if node.detail.across:
            pointer, _ = self.pointer(node, bindings)
            build.here("update", pointer, self.joined(node, bindings), lanes=node.detail.across.extent, detail=op)
        elif op != "compensated":
            self.combine(node, bindings, op, value, mask)
        else:
            before = self.combine(node, bindings, "sum", value, mask, fetches=True)
            total = build.apply("add", before, value)
            share = build.apply("sub", total, before)
            lost = build.apply("sub", before, build.apply("sub", total, share)), build.apply("sub", value, share)
            beside = with_fields(node, position=compute("add", node.offset, 1))
            self.combine(beside, bindings, "sum", build.apply("add", *lost), mask)

    def combine(
        self,
        node: Node,
        bindings: Bindings,
        op: str,
        value: Instruction,
        mask: Instruction | None,
        fetches: bool = False,
    ) -> Instruction:
        """Combines the value with what lies at the update's offset. If it `fetches`, it gives what lay there before."""
        build, dtype, masks = self.build, node.value.dtype, [] if mask is None else [mask]
        pointer, stride = self.pointer(node, bindings)
        # A term that is the same in every lane still counts once for each.
        lanes = max((axis.extent for axis in node.axes if axis.kind == "lanes"), default=1)
        if stride is not None and lanes > 1:
            spread = build.integer(Linear().plus(self.lane_numbers(lanes), stride), "int32")
            pointer = build.pure("offset", "pointer", lanes, pointer, build.widen(spread, lanes), detail=dtype)
        if fetches:
            return build.here("fetch_add", pointer, build.widen(value, lanes), *masks, dtype=dtype, lanes=lanes)
        return build.here("update", pointer, build.widen(value, lanes), *masks, lanes=lanes, detail=op)
