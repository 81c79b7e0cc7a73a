"""Lowers the values that bind no axis and read no array: arithmetic and bounds checks.

An int64 is kept as a `Linear` until it is used, so that equal offsets share their instructions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ..graph.affine import fits_32_bits
from ..graph.arithmetic import INTEGER_FOLDS, conditions_of
from ..graph.nodes import COMPARE, TRUE, Axis, Buffer, Node, constant, is_known
from ..interface import ELEMENTARY
from ..loops.builder import Builder, Linear, linear_of
from ..loops.instructions import Instruction
from .philox import lower_philox

Bindings = dict[Axis, Linear]


def parameter_dtype(parameter: Buffer | Node) -> str:
    return "pointer" if isinstance(parameter, Buffer) else parameter.dtype


def is_power_of_two(node: Node) -> bool:
    return node.op == "const" and node.low > 0 and node.low.bit_count() == 1


class ExpressionLowering(ABC):
    """Lowers each node once for each binding of its axes, and places it outside the loops that it ignores."""

    index_dtype: str  # of scalar integers and offsets that fit in 32 bits

    def __init__(self, build: Builder, parameters: Sequence[Buffer | Node]) -> None:
        self.build = build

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
        if not fits_32_bits(node):
            return "int64"
        return "int32" if lanes > 1 else self.index_dtype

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
        """Lowers the nodes to one dtype, which holds them all and `result`."""
        if nodes[0].dtype != "int64":
            return [self.value(node, bindings) for node in nodes]
        lanes = max(self.lowered(node, bindings).lanes for node in nodes)
        dtype = max(self.integer_dtype(node, lanes) for node in (*nodes, result or nodes[0]))
        return [self.value(node, bindings, dtype) for node in nodes]

    def lower(self, node: Node, bindings: Bindings) -> Instruction | Linear:
        build = self.build
        match node.op:
            case "const" | "absent":
                return build.literal(node.literal or 0, node.dtype)
            case "scalar":
                return self.parameters[node]
            case "size" | "counter":
                return build.cast(self.parameters[node], self.integer_dtype(node, 1))
            case "load":
                return self.read(node, bindings)
            case "check":
                return self.check(node, bindings)
            case "exchange":
                value = self.value(node.operand, bindings, node.dtype)
                return build.here("exchange", value, dtype=node.dtype, detail=node.detail)
            case "rounded":
                return self.value(node.operand, bindings)
            case "cast":
                return self.cast(node, self.value(node.operand, bindings))
            case "from_bits":
                bits = build.cast(self.value(node.operand, bindings, "int64"), node.dtype.replace("float", "int"))
                return build.pure("bits", node.dtype, bits.lanes, bits)
            case "binade":
                return self.binade(self.value(node.operand, bindings))
            case "select":
                return self.select(node, bindings)
            case "and":
                return self.conjunction(node, bindings)
            case "shl" | "shr":
                return self.shift(node.op, *(self.value(arg, bindings, "int64") for arg in node.args))
            case "lookup":
                position = self.value(node.operand, bindings)
                return build.pure("lookup", node.dtype, position.lanes, position, detail=node.detail)
            case "philox":
                return lower_philox(build, [self.lowered(arg, bindings) for arg in node.args])
        return self.arithmetic(node, bindings)

    @abstractmethod
    def read(self, node: Node, bindings: Bindings) -> Instruction:
        """Lowers a load."""

    def binade(self, value: Instruction) -> Instruction:
        """The power of two at or below a magnitude, which is what the bits of its exponent say alone."""
        dtype, exponent = ("int32", 0xFF << 23) if value.dtype == "float32" else ("int64", 0x7FF << 52)
        kept = self.build.apply("and", self.build.pure("bits", dtype, value.lanes, value), exponent)
        return self.build.pure("bits", value.dtype, value.lanes, kept)

    def shift(self, op: str, value: Instruction, count: Instruction) -> Instruction:
        build, is_inside = self.build, self.build.apply("below", count, 64)
        if op == "shl":
            return build.select(is_inside, build.apply(op, value, count), build.literal(0, "int64"))
        return build.apply(op, value, build.select(is_inside, count, build.literal(63, "int64")))

    def select(self, node: Node, bindings: Bindings) -> Instruction | Linear:
        if (known := self.known_equality(node.condition, bindings)) is not None:
            return self.lowered(node.then if known else node.otherwise, bindings)
        condition = self.value(node.condition, bindings)
        return self.build.select(condition, *self.operands([node.then, node.otherwise], bindings))

    def arithmetic(self, node: Node, bindings: Bindings) -> Instruction | Linear:
        build, op = self.build, node.op
        if node.dtype == "int64" and (linear := self.linear(node, bindings)) is not None:
            return linear
        if node.dtype == "int64" and op in INTEGER_FOLDS:  # unrolling makes constants of subscripts such as d % 3
            operands = [self.lowered(arg, bindings) for arg in node.args]
            if not any(operand.terms for operand in operands):
                return Linear((), constant(INTEGER_FOLDS[op](*(operand.constant for operand in operands))).low)
        if op == "add" and "mul" in (node.left.op, node.right.op):
            # A difference is never fused: `a * b - c` must be exactly 0 where `c` is that product, stored.
            product, addend = (node.right, node.left) if node.right.op == "mul" else (node.left, node.right)
            return build.apply("fma", *self.operands([product.left, product.right, addend], bindings))
        values = self.operands(node.args, bindings, None if op in COMPARE else node)
        if op == "mulz":
            vanishes = build.apply("or", *(build.apply("eq", value, 0) for value in values))
            return build.select(vanishes, build.literal(0, node.dtype), build.apply("mul", *values))
        if op in ("floordiv", "mod") and node.dtype == "int64" and is_power_of_two(node.right):
            mask = node.right.low - 1
            return (
                build.apply("and", values[0], mask) if op == "mod" else build.apply("shr", values[0], mask.bit_length())
            )
        if op in ELEMENTARY:
            return build.apply("call", *values, detail=op)
        return build.apply(op.removeprefix("bit"), *values)

    def known_equality(self, test: Node, bindings: Bindings) -> bool | None:
        """Decides a test of an unrolled axis against a constant. Gives None for any other test."""
        if test.op != "eq" or not isinstance(test.left, Axis) or test.right.op != "const":
            return None
        position = bindings[test.left]
        return None if position.terms else position.constant == test.right.low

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
        first, last = self.lowered(node.left, bindings), self.lowered(node.right, bindings)
        if node.op != "mul":
            return (Linear() if node.op == "neg" else first).plus(last, 1 if node.op == "add" else -1)
        if not first.terms or not last.terms:
            return Linear().plus(first, last.constant) if not last.terms else Linear().plus(last, first.constant)
        if not any(map(is_known, node.args)):
            return None
        size, other = (first, last) if is_known(node.left) else (last, first)
        product = Linear().plus(size, other.constant)
        for atom, coefficient in other.terms:
            dtype = self.integer_dtype(node, atom.lanes)
            term = self.build.apply("mul", self.build.cast(atom, dtype), self.build.integer(size, dtype))
            product = product.plus(linear_of(term), coefficient)
        return product

    def check(self, node: Node, bindings: Bindings) -> Instruction:
        build, (buffer, record) = self.build, node.detail
        position, extent = self.operands((node.position, node.limit), bindings)
        inside, reached = build.apply("below", position, extent), self.mask(node.mask, bindings)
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
