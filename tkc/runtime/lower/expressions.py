"""Lowers the nodes that bind no axis: arithmetic, loads, stores and bounds checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..graph.affine import strides_of
from ..graph.arithmetic import compute, conditions_of
from ..graph.nodes import COMPARE, FALSE, TRUE, Axis, Buffer, Node, buffer_of, is_known, offset_of
from ..graph.rewrite import with_args
from ..interface import ELEMENTARY
from ..loops.builder import Builder, Linear, linear_of
from ..loops.instructions import LONGEST_LANE_STRIDE, Access, Instruction
from .accumulators import COMBINERS

Bindings = dict[Axis, Linear]


def fits_32_bits(node: Node) -> bool:
    """The integer and, if it is a sum, every partial sum."""
    return node.magnitude < 2**31 - 1


def parameter_dtype(parameter: Buffer | Node) -> str:
    return "pointer" if isinstance(parameter, Buffer) else parameter.dtype


def is_mostly_contiguous(load: Node) -> bool:
    """From lane to lane, as a clamped or wrapped subscript is away from the edges."""
    strides = strides_of(load.args[0], roughly=True)
    return any(axis.kind == "lanes" and stride == 1 for axis, stride in strides.items())


class ExpressionLowering:
    def __init__(self, build: Builder, parameters: Sequence[Buffer | Node], device: str) -> None:
        self.build, self.device = build, device
        self.is_filling = False  # a stage, whose many reads are made once for much arithmetic
        self.parameter_dtypes = tuple(map(parameter_dtype, parameters))
        self.parameters = {
            parameter: build.pure("parameter", parameter_dtype(parameter), 1, detail=position)
            for position, parameter in enumerate(parameters)
        }

    @staticmethod
    def key(node: Node, bindings: Bindings) -> tuple[Any, ...]:
        return node, *map(bindings.__getitem__, node.free)

    def define(self, node: Node, bindings: Bindings, value: Instruction | Linear) -> Any:
        if isinstance(value, Instruction) and node.dtype == "int64":
            value = linear_of(value)
        return self.build.remember(self.key(node, bindings), value, value.depth)

    def lane_numbers(self, lanes: int) -> Linear:
        return linear_of(self.build.pure("iota", "int32", lanes))

    def integer_dtype(self, node: Node, lanes: int) -> str:
        """32 bits halve the work of vectors and of a GPU; a CPU's scalars are best as wide as its addresses."""
        return "int32" if fits_32_bits(node) and (lanes > 1 or self.device == "cuda") else "int64"

    def lowered(self, node: Node, bindings: Bindings) -> Any:
        """A `Linear` for an int64, else an instruction."""
        if isinstance(node, Axis):
            return bindings[node]
        found = self.build.known.get(self.key(node, bindings))
        return self.define(node, bindings, self.lower(node, bindings)) if found is None else found

    def value(self, node: Node, bindings: Bindings, dtype: str | None = None) -> Instruction:
        result = self.lowered(node, bindings)
        if isinstance(result, Linear):
            return self.build.integer(result, dtype or self.integer_dtype(node, result.lanes))
        return result

    def mask(self, node: Node, bindings: Bindings) -> Instruction | None:
        return None if node is TRUE else self.value(node, bindings)

    def operands(self, nodes: Sequence[Node], bindings: Bindings, result: Node | None = None) -> list[Instruction]:
        """In one dtype, which holds them all and `result`."""
        if nodes[0].dtype != "int64":
            return [self.value(node, bindings) for node in nodes]
        lanes = max(self.lowered(node, bindings).lanes for node in nodes)
        dtype = max(self.integer_dtype(node, lanes) for node in (*nodes, result or nodes[0]))
        return [self.value(node, bindings, dtype) for node in nodes]

    def lower(self, node: Node, bindings: Bindings) -> Instruction | Linear:
        build, op, args = self.build, node.op, node.args
        if op in ("const", "absent"):
            return build.literal(node.detail or 0, node.dtype)
        if op in ("size", "scalar", "counter"):
            parameter = self.parameters[node]
            return build.cast(parameter, self.integer_dtype(node, 1)) if op != "scalar" else parameter
        if op == "load":
            return self.read(node, bindings)
        if op == "check":
            return self.check(node, bindings)
        if op == "prefetch_hint":
            self.prefetch_rows(node, bindings)
            return self.lowered(args[0], bindings)
        if op == "exchange":
            return build.here(op, self.value(args[0], bindings, node.dtype), dtype=node.dtype, detail=node.detail)
        if op == "rounded":
            return self.value(args[0], bindings)
        if op == "cast":
            return self.cast(node, self.value(args[0], bindings))
        if op == "binade":  # the power of two at or below a magnitude
            dtype, exponent = ("int32", 0xFF << 23) if node.dtype == "float32" else ("int64", 0x7FF << 52)
            value = self.value(args[0], bindings)
            kept = build.apply("and", build.pure("bits", dtype, value.lanes, value), exponent)
            return build.pure("bits", node.dtype, value.lanes, kept)
        if op == "select" and (known := self.known_equality(args[0], bindings)) is not None:
            return self.lowered(args[1 if known else 2], bindings)
        if op == "select":
            return build.select(self.value(args[0], bindings), *self.operands(args[1:], bindings))
        if op == "and":
            return self.conjunction(node, bindings)
        if node.dtype == "int64" and (linear := self.linear(node, bindings)) is not None:
            return linear
        if op == "add" and (product := next((n for n in (1, 0) if args[n].op == "mul"), None)) is not None:
            # Never a difference: `a * b - c` must be exactly 0 where `c` is that product, stored.
            return build.apply("fma", *self.operands((*args[product].args, args[1 - product]), bindings))
        values = self.operands(args, bindings, None if op in COMPARE else node)
        if op == "mulz":
            vanishes = build.apply("or", *(build.apply("eq", value, 0) for value in values))
            return build.select(vanishes, build.literal(0, node.dtype), build.apply("mul", *values))
        return build.apply("call", *values, detail=op) if op in ELEMENTARY else build.apply(op, *values)

    def known_equality(self, test: Node, bindings: Bindings) -> bool | None:
        """Of an unrolled axis and a constant."""
        if test.op != "eq" or not isinstance(test.args[0], Axis) or test.args[1].op != "const":
            return None
        position = bindings[test.args[0]]
        return None if position.terms else position.constant == test.args[1].low

    def cast(self, node: Node, value: Instruction) -> Instruction:
        if node.dtype != "int64" or value.dtype not in ("bool", "int32"):
            return self.build.cast(value, node.dtype)
        return self.build.cast(value, "int32")

    def conjunction(self, node: Node, bindings: Bindings) -> Instruction:
        values = [self.value(condition, bindings) for condition in conditions_of(node)]
        result = None
        for value in sorted(values, key=lambda value: (value.depth, value.lanes, self.build.order[value])):
            result = self.build.both(result, value)
        assert result is not None
        return result

    def linear(self, node: Node, bindings: Bindings) -> Linear | None:
        if node.op not in ("add", "sub", "neg", "mul"):
            return None
        first, last = self.lowered(node.args[0], bindings), self.lowered(node.args[-1], bindings)
        if node.op != "mul":
            return (Linear() if node.op == "neg" else first).plus(last, 1 if node.op == "add" else -1)
        if not first.terms or not last.terms:
            return Linear().plus(first, last.constant) if not last.terms else Linear().plus(last, first.constant)
        if not any(map(is_known, node.args)):
            return None
        size, other = (first, last) if is_known(node.args[0]) else (last, first)
        product = Linear().plus(size, other.constant)
        for atom, coefficient in other.terms:
            dtype = self.integer_dtype(node, atom.lanes)
            term = self.build.apply("mul", self.build.cast(atom, dtype), self.build.integer(size, dtype))
            product = product.plus(linear_of(term), coefficient)
        return product

    def base_of(self, buffer: Buffer) -> Instruction:
        if buffer not in self.parameters:
            self.parameters[buffer] = self.build.place(Instruction("scratch", "pointer", detail=buffer.nbytes), 0)
        return self.parameters[buffer]

    def pointer(self, access: Node, bindings: Bindings, width: int = 1) -> tuple[Instruction, int | None]:
        """The address of the first lane and the step to the next (0 for a scalar); or every lane's, and None.

        Where lanes are records of `width` elements, a load starts at its record's first.
        """
        node, buffer = offset_of(access), buffer_of(access)
        offset: Linear = self.lowered(node, bindings)
        if access.op == "load":
            offset = offset._replace(constant=offset.constant - offset.constant % width)
        vectors = tuple(term for term in offset.terms if term[0].lanes > 1)
        scalars = Linear(tuple(term for term in offset.terms if term[0].lanes == 1), offset.constant)
        narrow = fits_32_bits(node)
        dtype = "int32" if narrow and self.device == "cuda" else "int64"
        if self.is_filling and narrow and all(atom.dtype == "int32" and abs(n) < 2**20 for atom, n in scalars.terms):
            first = self.build.lean_address(self.base_of(buffer), scalars, buffer.dtype, buffer.itemsize)
        else:
            first = self.build.address(self.base_of(buffer), scalars, buffer.dtype, dtype)
        if not vectors:
            return first, 0
        if len(vectors) == 1 and vectors[0][0].op == "iota" and abs(vectors[0][1]) <= max(LONGEST_LANE_STRIDE, width):
            return first, vectors[0][1]
        spread = self.build.integer(Linear(vectors), "int32" if narrow else "int64")
        return self.build.pure("offset", "pointer", spread.lanes, first, spread, detail=buffer.dtype), None

    def read(self, node: Node, bindings: Bindings) -> Instruction:
        build, across, width = self.build, node.detail.across, node.detail.width
        if width > 1:
            place = self.lowered(node.args[0], bindings).constant % width
            if self.device == "cuda":
                return build.lane(self.fetch(node, bindings), place)
            return self.field(node, bindings, place)
        if across is None:
            return self.fetch(node, bindings)
        lanes = next(axis for axis in node.free if axis.kind == "lanes")
        square, place = divmod(bindings[across].constant, lanes.extent)
        along = {**bindings, across: self.lane_numbers(lanes.extent)._replace(constant=square * lanes.extent)}
        rows = [self.fetch(node, {**along, lanes: Linear((), lane)}) for lane in range(lanes.extent)]
        return build.transposed(rows)[place]

    def field(self, node: Node, bindings: Bindings, place: int) -> Instruction:
        """One element of each lane's record: from the records end to end, or from a square of them if they are long."""
        build, width, lanes = self.build, node.detail.width, self.lowered(node.args[0], bindings).lanes
        first, _ = self.pointer(node, bindings, width)
        self.prefetch(node, bindings)

        def vector_at(start: int) -> Instruction:
            pointer = build.address(first, Linear((), start), node.dtype, "int64")
            return build.pure("load", node.dtype, lanes, pointer, detail=Access(constant=True))

        if width < lanes:
            return build.picked([vector_at(n * lanes) for n in range(width)], range(place, lanes * width, width))
        corner = min(place - place % lanes, width - lanes)
        return build.transposed([vector_at(lane * width + corner) for lane in range(lanes)])[place - corner]

    def prefetch(self, node: Node, bindings: Bindings) -> None:
        if not node.detail.ahead:
            return
        (loop, iterations, level), width = node.detail.ahead, node.detail.width if node.op == "load" else 1
        offset = self.lowered(offset_of(node), bindings)
        if offset.lanes == width == 1 and offset.constant * buffer_of(node).itemsize % 64:
            return  # a neighbour asks for the line
        if self.device == "cuda":  # only what a later step will read
            ((counter, _),) = bindings[loop].terms
            last = self.build.apply("sub", counter.args[1], 1)
            later = self.build.apply(
                "add", self.build.apply("min", self.build.apply("sub", last, counter), iterations), counter
            )
            ahead = {**bindings, loop: linear_of(later)}
            masks = [mask] if (mask := self.mask(node.args[1], ahead)) else []
            self.build.pure("prefetch", "void", 1, self.pointer(node, ahead, width)[0], *masks, detail=level)
            return
        later, stride = self.pointer(node, {**bindings, loop: bindings[loop].plus(Linear((), iterations))}, width)
        # A vector that straddles two lines shares the first with its neighbour, which came earlier.
        tail = (offset.lanes - 1) * buffer_of(node).itemsize if stride == 1 else 0
        for line in range(0 if stride is None else width):
            address = self.build.address(later, Linear((), 64 * line + tail), "int8", "int64")
            self.build.pure("prefetch", "void", 1, address, detail=level)

    def prefetch_rows(self, node: Node, bindings: Bindings) -> None:
        build = self.build
        for offset, (buffer, length) in zip(node.args[1:], node.detail, strict=True):
            row = build.address(self.base_of(buffer), self.lowered(offset, bindings), buffer.dtype, "int64")
            for byte in (*range(0, length, 64), length - buffer.itemsize):  # a row may start anywhere in a line
                build.pure("prefetch", "void", 1, build.address(row, Linear((), byte), "int8", "int64"), detail=1)

    def fetch(self, node: Node, bindings: Bindings) -> Instruction:
        build, mask, width = self.build, self.mask(node.args[1], bindings), node.detail.width
        pointer, stride = self.pointer(node, bindings, width)
        lanes = max(self.lowered(node.args[0], bindings).lanes, width)
        access = Access(stride or 1, width > 1, not node.detail.volatile, stride is None and is_mostly_contiguous(node))
        self.prefetch(node, bindings)
        if mask is not None and node.detail.buffer.shared:
            return build.load_after(mask, pointer, node.dtype, lanes)
        if mask is None:
            return build.pure("load", node.dtype, lanes, pointer, detail=access)
        if lanes >= mask.lanes:
            return build.pure("load", node.dtype, lanes, pointer, mask, detail=access)
        shared = build.pure("load", node.dtype, 1, pointer, build.any(mask), detail=access)
        return build.select(mask, shared, build.literal(0, node.dtype))

    def check(self, node: Node, bindings: Bindings) -> Instruction:
        build, (buffer, record) = self.build, node.detail
        position, extent = self.operands(node.args[:2], bindings)
        inside, reached = build.apply("below", position, extent), self.mask(node.args[2], bindings)
        fails = build.both(reached, build.apply("not", inside))
        with build.at_depth(fails.depth), build.branch(fails):
            bad = build.select(fails, build.cast(position, "int64"), build.literal(0, "int64"))
            one, highest, lowest = (
                build.literal(1, "int64"),
                build.across_lanes("max", bad),
                build.across_lanes("min", bad),
            )
            reports = [(0, "max", one), (record, "max", one), (record + 1, "max", highest), (record + 2, "min", lowest)]
            for place, op, value in reports:
                pointer = build.address(self.parameters[buffer], Linear((), place), "int64", "int64")
                build.here("update", pointer, value, detail=op)
        return build.both(reached, inside)

    def write(self, node: Node, bindings: Bindings) -> None:
        value, across, mask = node.args[0], node.detail.across, self.mask(node.args[2], bindings)
        if across and bindings[across].constant:
            return  # the first instance writes for all
        if node.args[2] is FALSE:
            return  # a scan's register
        if node.op == "set_flag":
            with self.build.branch(self.value(node.args[2], bindings)):
                flag = self.parameters[node.detail.target]
                self.build.here("update", flag, self.build.literal(1, "int64"), detail="max")
        elif node.op == "update" and mask is not None:
            with self.build.branch(mask):
                self.update(node, bindings, mask if mask.lanes > 1 else None)
        elif node.op == "update":
            self.update(node, bindings, None)
        elif across is None:
            self.prefetch(node, bindings)
            self.put(node, bindings, self.value(value, bindings, value.dtype), mask)
        elif self.device == "cpu":
            self.put_interleaved(node, bindings)
        else:
            self.put(node, {**bindings, across: self.lane_numbers(across.extent)}, self.joined(node, bindings), mask)

    def put_interleaved(self, node: Node, bindings: Bindings) -> None:
        """Each lane has a run of neighbours to write: short runs are interleaved, and long ones turned by squares."""
        build, across = self.build, node.detail.across
        lane_axis = next(axis for axis in node.args[1].free if axis.kind == "lanes")
        size, lanes = across.extent, lane_axis.extent
        instances = [{**bindings, across: Linear((), n)} for n in range(size)]
        parts = [node.args[0]] if node.args[2] is TRUE else [node.args[0], node.args[2]]
        fields = [[build.widen(self.value(part, one, part.dtype), lanes) for one in instances] for part in parts]
        stores: dict[tuple[int, int], list[Instruction]] = {}  # by the lane and the element that they start at
        if size < lanes:
            for start in range(0, size * lanes, lanes):
                places = [n % size * lanes + n // size for n in range(start, start + lanes)]
                stores[divmod(start, size)] = [build.picked(vectors, places) for vectors in fields]
        else:
            for corner in (min(start, size - lanes) for start in range(0, size, lanes)):
                squares = [build.transposed(vectors[corner : corner + lanes]) for vectors in fields]
                stores |= {(lane, corner): [square[lane] for square in squares] for lane in range(lanes)}
        for (lane, element), operands in sorted(stores.items()):
            first = {**instances[element], lane_axis: Linear((), lane)}
            self.prefetch(node, first)
            build.here("store", self.pointer(node, first)[0], *operands, lanes=lanes, detail=Access())

    def joined(self, effect: Node, bindings: Bindings) -> Instruction:
        value, across = effect.args[0], effect.detail.across
        parts = [self.value(value, {**bindings, across: Linear((), n)}, value.dtype) for n in range(across.extent)]
        return self.build.pure("join", value.dtype, across.extent, *parts)

    def put(self, node: Node, bindings: Bindings, value: Instruction, mask: Instruction | None) -> None:
        build, (pointer, stride) = self.build, self.pointer(node, bindings)
        lanes = self.lowered(node.args[1], bindings).lanes
        masks = [] if mask is None else [mask if lanes > 1 else build.any(mask)]
        access = Access(stride or 1, node.detail.across is not None)
        build.here("store", pointer, build.widen(value, lanes), *masks, lanes=lanes, detail=access)

    def update(self, node: Node, bindings: Bindings, mask: Instruction | None) -> None:
        """A `compensated` one is a sum that adds each of its rounding errors to the next element."""
        build, op, value = self.build, node.detail.combine, self.value(node.args[0], bindings, node.args[0].dtype)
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
            beside = with_args(node, [node.args[0], compute("add", node.args[1], 1), *node.args[2:]])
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
        """With what lies at the update's offset. If it `fetches`, the result is what lay there before."""
        build, dtype, masks = self.build, node.args[0].dtype, [] if mask is None else [mask]
        pointer, stride = self.pointer(node, bindings)
        lanes = self.lowered(node.args[1], bindings).lanes
        if stride and self.device == "cpu":
            before = build.here("load", pointer, *masks, dtype=dtype, lanes=lanes, detail=Access(stride))
            self.put(node, bindings, build.apply(COMBINERS[op], before, value), mask)
            return before
        # A term that is the same in every lane still counts once for each.
        lanes = max((axis.extent for axis in node.detail.axes if axis.kind == "lanes"), default=1)
        if stride is not None and lanes > 1:
            spread = build.integer(Linear().plus(self.lane_numbers(lanes), stride), "int32")
            pointer = build.pure("offset", "pointer", lanes, pointer, build.widen(spread, lanes), detail=dtype)
        if fetches:
            return build.here("fetch_add", pointer, build.widen(value, lanes), *masks, dtype=dtype, lanes=lanes)
        return build.here("update", pointer, build.widen(value, lanes), *masks, lanes=lanes, detail=op)
