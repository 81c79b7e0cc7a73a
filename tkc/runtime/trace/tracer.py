"""Runs a nest's source once, on symbols, to record its graph.

In that source a `for` over `nest.parallel`, `nest.loop` or `nest.scan` stands for the whole loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from ..graph.affine import affine, highest_value
from ..graph.arithmetic import compute, conjoin, convert, separable_sum
from ..graph.build import load_node, rebind, store_node, update_node
from ..graph.guards import at_most_one_stray, guarded
from ..graph.nodes import (
    FALSE,
    INT_HIGH,
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Buffer,
    CheckInfo,
    LoadInfo,
    Nest,
    Node,
    absent,
    constant,
    graph_nodes,
    is_known,
    new_node,
    nominal_volume,
    size_node,
)
from ..graph.rewrite import substituted, transform, with_detail
from ..graph.wide_sums import WideSum, wide_add
from ..interface import Shape
from ..messages import stray_subscript
from ..sizes.symbolic import greatest, least, near_nominal, nominal
from .batch_axes import BatchAxes, is_batch_size, summed_over
from .conversions import saturated
from .values import Value, as_value, where
from .wide_values import WideValues

PINNED_DTYPES = {
    "bool": "bool",
    "int": "int64",
    "f32": "float32",
    "c64": "float32",
    "f64": "float64",
    "c128": "float64",
}
COMPLEX_TYPES = ("complex", "c64", "c128")
FAULT_RECORD = 3  # for each checked subscript: whether it failed, and its highest and lowest bad value


@dataclass(eq=False)
class Tensor:
    """An array of a plan. With a batch, that is the first axis of its shape and strides."""

    slot: str
    dtype: str  # that its elements, or their parts, are computed in
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()  # in units of the buffer's dtype
    buffer: Buffer | None = None  # None where the elements are zero, or one number passed by value
    parts: int = 1  # 2 where memory holds complex numbers
    by_value: bool = False
    conjugated: bool = False
    given: bool = False  # an input: what would write it is left out
    is_complex: bool = False  # in the spec, whatever the data
    updated: bool = False
    narrow: bool = False  # holds winners, which are kept in fewer bits where they fit
    export: Tensor | None = None  # the output, where that has another dtype or is summed
    batch_strides: tuple[int, ...] = ()  # if it is read with `...` split; its own stride there is then 0
    summed: tuple[bool, ...] = ()  # of an export: for each axis, with `...` split, whether it holds the sum over that
    wide_parts: int = 0  # of a running sum: the doubles that hold each number, as `graph/wide_sums.py` has them
    is_adrift: bool = False  # loops swap it so often that only a launch can tell where it ends up


class Pitch(NamedTuple):
    """The label of a stride, by which an offset can be taken apart again. A batch that is split has several."""

    tensor: Tensor
    axis: int
    place: int


class Faults:
    """Where the checked subscripts of a plan report."""

    def __init__(self, table: Sequence[tuple[str, str]]) -> None:
        self.buffer = Buffer("faults", "int64", 0, 0)  # its first element says whether any failed
        self.table = table  # `Definition.sites`
        self.sites: list[tuple[tuple[int, ...], int]] = []  # the entries of `table` that may be at fault; the extent

    def error(self, kernel: str, number: int, position: int, extent: int) -> IndexError:
        return stray_subscript(kernel, position, extent, [self.table[entry] for entry in self.sites[number][0]])

    def check(self, site: tuple[tuple[int, ...], int], position: Node, extent: Node) -> Node:
        if site not in self.sites:
            self.sites.append(site)
            self.buffer.last += FAULT_RECORD
        record = 1 + FAULT_RECORD * self.sites.index(site)
        return new_node("check", (position, extent, TRUE), "bool", CheckInfo(self.buffer, record))


class Tracer:
    """The `nest` that a nest's source receives."""

    def __init__(
        self, precision: str, batch: int | None, faults: Faults, active: Tensor | None = None, batch_axes: Shape = ()
    ) -> None:
        """With a batch, `active` may tell the examples whose `while` has not ended. Nothing is done for the others."""
        self.precision, self.faults, self.wide = precision, faults, WideValues()
        self.batch = [] if batch is None else [Axis("batch", batch)]
        self.outer: list[Axis] = list(self.batch)
        self.open: list[tuple[Axis, Node, Node]] = []  # each enclosing inner loop, with its start and count
        self.loops: dict[tuple[str, Node, Node], tuple[Axis, Node, Node]] = {}
        self.effects: list[Node] = []
        self.sums: dict[tuple[Axis, ...], list[Node]] = {}  # the stores of summed exports, by their parallel axes
        self.batch_axes = BatchAxes(batch_axes) if batch_axes else None
        self.ordered_reducers = 0  # that are open: their order must not depend on the layouts, so they split no loop
        self.reads_elsewhere = False  # in the array that it updates
        self.running = mask_of(Elements(self, active)[()] != 0) if active else TRUE  # where a parallel iteration counts

    def symbols(self, operands: Sequence[Tensor | Value | int]) -> list[Elements | Value]:
        return [
            Elements(self, one)
            if isinstance(one, Tensor)
            else one
            if isinstance(one, Value)
            else Value(self.batch_axes.size if self.batch_axes and is_batch_size(one) else size_node(place, one))
            for place, one in enumerate(operands)
        ]

    def trace(self, source: Callable[..., None], operands: Sequence[Tensor | Value | int]) -> list[Nest]:
        source(self, *self.symbols(operands))
        runs = all(axis.extent > 0 for axis in self.outer)
        effects = [effect for effect in self.effects if runs and all(axis.extent > 0 for axis in effect.axes)]
        total = transform(guarded(effects), self.settle) if self.reads_elsewhere else guarded(effects)
        name = source.__name__.lstrip("_")
        sums = [Nest(f"{name}_sum", axes, guarded(stores)) for axes, stores in self.sums.items()]
        return [Nest(name, tuple(self.outer), total), *(one for one in sums if all(axis.extent for axis in one.outer))]

    @staticmethod
    def settle(node: Node) -> Node:
        """Once it has its mask, a load of what no iteration writes is like any other."""
        return with_detail(node, volatile=False, is_apart=False) if node.op == "load" and node.detail.is_apart else node

    def parallel(self, /, **ranges: Any) -> Iterator[Any]:
        """Indices whose iterations are independent. Each range is a stop, or a start and a stop.

        One whose length follows a loop's counter runs as far as it ever does, under a mask.
        """
        loops, indices = [], [self.split(name, bounds) for name, bounds in ranges.items()]
        for axis, start, count in chain(*indices):
            loops.append((axis if axis.exact else axis.twin(), start, count))
            self.running = conjoin(self.running, TRUE if axis.exact else compute("lt", loops[-1][0], count))
        self.outer += [axis for axis, _, _ in loops]
        remaining = iter(loops)
        yield self.counters([[next(remaining) for _ in index] for index in indices])

    def loop(self, /, **ranges: Any) -> Iterator[Any]:
        """Indices of a reducer or an update, or of the elements that one parallel iteration writes."""
        depth, indices = len(self.open), [self.split(name, bounds) for name, bounds in ranges.items()]
        self.open += chain(*indices)
        yield self.counters(indices)
        del self.open[depth:]

    def split(self, name: str, bounds: Any) -> list[tuple[Axis, Node, Node]]:
        """The loops of one index: several, if it runs over a batch that is split."""
        batch = self.batch_axes
        if not (batch and isinstance(bounds, Value) and bounds.re is batch.size) or self.ordered_reducers:
            return [self.bounded(name, bounds, "loop")]
        return [self.bounded(f"{name}_{axis}", Value(extent), "loop") for axis, extent in enumerate(batch.extents)]

    def scan(self, backwards: bool = False, /, **ranges: Any) -> Iterator[Value]:
        """An index that runs in order, since its iterations read what earlier ones wrote."""
        ((name, stop),) = ranges.items()
        self.open.append(self.bounded(name, stop, "scan"))
        index = Value(self.open[-1][0])
        yield stop - 1 - index if backwards else index
        self.open.pop()

    def bounded(self, name: str, bounds: Any, kind: str) -> tuple[Axis, Node, Node]:
        """Loops of one name and range are one axis, so that what they have in common is computed once."""
        given = bounds if isinstance(bounds, tuple) else (0, bounds)
        start, stop, *count = (as_value(bound, "int64").re for bound in given)
        if self.running is not TRUE and any(node.op == "load" for node in graph_nodes([start, stop])):
            stop = compute("select", self.running, stop, start)  # elsewhere the data may be anything
        axis, _, length = self.new_loop(name, ZERO, count[0], kind) if count else self.new_loop(name, start, stop, kind)
        return self.loops.setdefault((name, start, stop), (axis, start, length))

    @staticmethod
    def new_loop(name: str, start: Node, stop: Node, kind: str) -> tuple[Axis, Node, Node]:
        length = compute("sub", stop, start)
        if affine(length).is_invariant:
            first, last = substituted([start, stop], dict.fromkeys(length.free, ZERO))
            if is_known(first) and is_known(last):
                axis = Axis(name, near_nominal(greatest(last.low - first.low, 0)), kind)
                return axis, start, axis.count
        longest = stop.high - start.low
        if longest > INT_HIGH or stop.low - start.high < -INT_HIGH:  # the difference may wrap around
            unwrapped = compute("select", compute("lt", length, 0), constant(INT_HIGH), length)
            length = compute("select", compute("gt", stop, start), unwrapped, ZERO)
        if any(node.op == "load" or node.is_reducer for node in graph_nodes([length])):
            return Axis(name, INT_HIGH, kind, exact=False), start, length  # ragged, however narrow the data's dtype
        axis = Axis(name, near_nominal(greatest(least(longest, INT_HIGH, highest_value(length)), 0)), kind, exact=False)
        if axis.extent < longest:  # a band, which is narrower only at its ends
            axis.typical = least(axis.extent, (longest + 1) // 2)
        return axis, start, length

    def counters(self, indices: Sequence[Sequence[tuple[Axis, Node, Node]]]) -> Any:
        def position(loops: Sequence[tuple[Axis, Node, Node]]) -> Node:
            if self.batch_axes and len(loops) > 1:
                return self.batch_axes.position([axis for axis, _, _ in loops])
            return compute("add", loops[0][1], loops[0][0])

        values = tuple(Value(position(loops)) for loops in indices)
        return values if len(values) > 1 else values[0]

    def over_open_loops(self, node: Node, depth: int = 0) -> Node:
        loops = self.open[depth:]
        running = conjoin(*(compute("lt", axis, count) for axis, _, count in loops if not axis.exact))
        value, position, mask = node.value, node.position, node.mask
        counts = [at_most_one_stray(axis, count, node) if axis.is_ragged else count for axis, _, count in loops]
        node = new_node(node.op, (value, position, conjoin(running, mask)), node.dtype, node.detail)
        return rebind(node, [axis for axis, _, _ in loops], counts)

    def cast(self, value: Any, type_name: str) -> Value:
        result = as_value(value, PINNED_DTYPES.get(type_name, self.precision))
        if type_name not in COMPLEX_TYPES:
            return result.real
        return Value(result.re, result.imag.re)

    def real(self, value: Any) -> Value:
        return self.cast(value, "real")

    def sum(self, ordered: bool = False, stable: bool = False) -> Accumulator:
        return Accumulator(self, "sum", ordered, stable)

    def product(self, ordered: bool = False, stable: bool = False) -> Accumulator:
        return Accumulator(self, "prod", ordered, stable)

    def minimum(self) -> Accumulator:
        return Accumulator(self, "min")

    def maximum(self) -> Accumulator:
        return Accumulator(self, "max")


def mask_of(when: Value | bool) -> Node:
    return as_value(when, "bool").re


def is_complex_product(re: Node, im: Node) -> bool:
    """Whether they are p u - q v and p v + q u. None of those four products is larger than the whole in magnitude."""
    if re.op != "add" or im.op != "add" or any(part.op not in ("mul", "mulz") for part in (*re.args, *im.args)):
        return False
    (p, v), (q, u) = (part.args for part in im.args)
    return [part.args for part in re.args] == [(p, u), (compute("neg", q), v)]


def is_product_rule(term: Node) -> bool:
    """Whether it is `ta * b + tb * a` for an argument `a` and its tangent, whose sum the chain rule takes as two."""
    if term.op != "add" or any(part.op not in ("mul", "mulz") for part in term.args):
        return False
    first, second = ({arg.buffer.name for arg in part.args if arg.op == "load"} for part in term.args)
    return any(f"tan:{name}" in others for own, others in ((first, second), (second, first)) for name in own)


class Accumulator:
    """A reducer over the loops that lie between its creation and its one `add`."""

    def __init__(self, tracer: Tracer, op: str, ordered: bool = False, stable: bool = False) -> None:
        self.tracer, self.op, self.depth = tracer, op, len(tracer.open)
        self.ordered, self.stable = ordered or stable, stable
        tracer.ordered_reducers += self.ordered

    def add(self, term: Value, when: Value | bool = True) -> None:
        loops = self.tracer.open[self.depth :]
        self.tracer.ordered_reducers -= self.ordered
        self.start = Value(loops[0][1])
        mask = mask_of(when)
        if self.op == "sum" and term.im and is_complex_product(term.re, term.im):
            term = Value(separable_sum(*term.re.args), separable_sum(*term.im.args))
        elif self.op == "sum" and not term.im and is_product_rule(term.re):
            term = Value(separable_sum(*term.re.args))

        def reduced(op: str, value: Node, position: Node = ZERO, part: int = 0) -> Node:
            over = BinderInfo((), part=part, ordered=self.ordered or op == "cprod", stable=self.stable)
            return self.tracer.over_open_loops(new_node(op, (value, position, mask), value.dtype, over), self.depth)

        if self.op == "prod" and term.im:
            self.value = Value(*(reduced("cprod", term.re, term.im, part) for part in (0, 1)))
        else:
            self.value = Value(reduced(self.op, term.re), term.im and reduced(self.op, term.im))
        if self.op in ("min", "max"):
            position = ZERO
            for axis, _, _ in loops:
                position = compute("add", compute("mul", position, 2**31 if axis.is_ragged else axis.count), axis)
            self.winner = reduced("arg" + self.op, term.re, position)

    def absolute(self, index: Node) -> Value:
        if self.start.re is ZERO:
            return Value(index)
        return Value(index) + self.start if index.low >= 0 else where(Value(index) < 0, -1, Value(index) + self.start)

    @property
    def position(self) -> Value:
        """The position of the first best term, or -1 if there is none."""
        return self.absolute(self.winner)

    def ranked(self, rank: Any, part: str) -> Node:
        empty = self.value.re if part == "value" else self.winner
        if not self.winner.is_binder:
            return empty
        span = (-1, self.winner.high) if part == "position" else ()
        return new_node("ranked", (self.winner, as_value(rank, "int64").re), empty.dtype, part, span)

    def value_at(self, rank: Any) -> Value:
        return Value(self.ranked(rank, "value"))

    def position_at(self, rank: Any) -> Value:
        return self.absolute(self.ranked(rank, "position"))


@dataclass(frozen=True)
class Elements:
    """An array as a nest's source sees it."""

    tracer: Tracer
    tensor: Tensor
    sites: tuple[Sequence[int], ...] = ()  # for each axis, if the subscripts are checked
    volatile: bool = False
    is_apart: bool = False

    def checked(self, *sites: Sequence[int]) -> Elements:
        """The same array, with subscripts that are checked as they are used. Each axis reports to those sites."""
        return replace(self, sites=sites)

    @property
    def earlier(self) -> Elements:
        """The same array, as a scan reads the entries that it has written itself."""
        return replace(self, volatile=True)

    @property
    def elsewhere(self) -> Elements:
        """The same array, as an update reads entries that none of its steps writes."""
        self.tracer.reads_elsewhere = True
        return replace(self, volatile=True, is_apart=True)

    def load(self, offset: Node, mask: Node) -> Node:
        assert self.tensor.buffer
        return load_node(LoadInfo(self.tensor.buffer, self.volatile, is_apart=self.is_apart), offset, mask)

    def wide_sum(self, offset: Node, number: int, mask: Node) -> WideSum:
        count = self.tensor.wide_parts
        return tuple(self.load(compute("add", offset, number * count + part), mask) for part in range(count))

    def positions(self, subscripts: Any) -> list[Node]:
        given = subscripts if isinstance(subscripts, tuple) else (subscripts,)
        return [*self.tracer.batch, *(as_value(subscript, "int64").re for subscript in given)]

    def parts(self, axis: int, position: Node) -> list[tuple[Node, int]]:
        """The subscript on an axis with its stride; or on a split batch, several."""
        tensor, split = self.tensor, self.tracer.batch_axes
        if split and tensor.batch_strides and axis == len(self.tracer.batch):
            return list(zip(split.parts(position), tensor.batch_strides, strict=True))
        return [(position, tensor.strides[axis] if tensor.buffer else 0)]

    def locate(self, subscripts: Any) -> tuple[Node, Node]:
        """The offset of an element, and whether it exists."""
        tensor, batch = self.tensor, self.tracer.batch
        offset, exists = ZERO, TRUE
        for axis, (position, extent) in enumerate(zip(self.positions(subscripts), tensor.shape, strict=True)):
            if self.sites and not 0 <= position.low <= position.high < extent:
                site = tuple(self.sites[axis - len(batch)]), extent
                limit = size_node((tensor, "extent", axis), extent)
                exists = conjoin(exists, self.tracer.faults.check(site, position, limit))
            for ragged in (one for one in position.free if one.is_ragged and affine(position).strides[one] == 1):
                ragged.typical = max(
                    nominal(extent) // max(nominal_volume(position.free - {ragged}), 1), 1
                )  # rows share the axis out
            for place, (part, stride) in enumerate(self.parts(axis, position)):
                is_short = abs(stride) <= tensor.parts * max(tensor.wide_parts, 1)
                pitch = constant(stride) if is_short else size_node(Pitch(tensor, axis, place), stride)
                offset = compute("add", offset, compute("mul", part, pitch))
        return offset, exists

    def __getitem__(self, subscripts: Any) -> Value:
        tensor = self.tensor
        offset, exists = self.locate(subscripts)

        def part(number: int) -> Node:
            if tensor.wide_parts:
                return self.tracer.wide.narrowed(self.wide_sum(offset, number, exists))
            if tensor.buffer:
                return convert(self.load(compute("add", offset, number), exists), tensor.dtype)
            if tensor.by_value:
                passed = "float64" if tensor.dtype.startswith("float") else "int64"
                scalar = new_node("scalar", (), passed, (tensor.slot, number))
                value = compute("ne", scalar, 0) if tensor.dtype == "bool" else convert(scalar, tensor.dtype)
            else:
                value = absent(tensor.dtype)
            return compute("select", exists, value, constant(0, tensor.dtype))

        if not tensor.is_complex:
            return Value(part(0))
        im = part(1) if tensor.parts == 2 else absent(tensor.dtype)
        return Value(part(0), compute("neg", im) if tensor.conjugated else im)

    def __setitem__(self, subscripts: Any, value: Any) -> None:
        tensor = self.tensor
        if tensor.narrow and tensor.buffer and value.re.low >= -(2**31) and value.re.high < 2**31:
            tensor.buffer.dtype = "int8" if value.re.magnitude < 2**7 else "int32"
        if tensor.summed:
            return self.write_sum(subscripts, value)
        self.write(subscripts, value, TRUE, "set")
        is_ordered = any(axis.kind == "scan" for axis, _, _ in self.tracer.open)
        if tensor.export and tensor.export.summed and (is_ordered or as_value(value, tensor.dtype).re.volatile):
            tensor.updated = True
        elif tensor.export:
            Elements(self.tracer, tensor.export)[subscripts] = value

    def write_sum(self, subscripts: Any, value: Any) -> None:
        """A definition's subscripts are the axes of its loops."""
        tensor, tracer, number = self.tensor, self.tracer, as_value(value, self.tensor.dtype)
        assert tensor.buffer
        parts = [part for axis, one in enumerate(self.positions(subscripts)) for part, _ in self.parts(axis, one)]
        axes = [part for part in parts if isinstance(part, Axis)]
        summed = [axis for axis, is_summed in zip(axes, tensor.summed, strict=True) if is_summed]
        stores = tracer.sums.setdefault(tuple(axis for axis in axes if axis not in summed), [])
        offset, _ = self.locate(subscripts)
        for part, node in enumerate([number.re, number.imag.re][: tensor.parts]):
            stores.append(store_node(tensor.buffer, compute("add", offset, part), summed_over(summed, node)))

    def add_at(self, subscripts: Any, value: Any, when: Value | bool = True, op: str = "sum") -> None:
        self.tensor.updated = True
        self.write(subscripts, value, mask_of(when), op, in_order=op == "set" and bool(self.tracer.open))

    def set_at(self, subscripts: Any, value: Any, when: Value | bool = True) -> None:
        self.add_at(subscripts, value, when, "set")

    def prod_at(self, subscripts: Any, value: Any, when: Value | bool = True) -> None:
        self.add_at(subscripts, value, when, "prod")

    def min_at(self, subscripts: Any, value: Any, when: Value | bool = True) -> None:
        self.add_at(subscripts, value, when, "min")

    def max_at(self, subscripts: Any, value: Any, when: Value | bool = True) -> None:
        self.add_at(subscripts, value, when, "max")

    def write(self, subscripts: Any, value: Any, mask: Node, op: str, in_order: bool = False) -> None:
        tensor, tracer = self.tensor, self.tracer
        if tensor.given or not tensor.buffer or mask is FALSE:
            return
        offset, exists = self.locate(subscripts)
        number, mask = as_value(value, tensor.dtype), conjoin(tracer.running, mask, exists)
        if tensor.dtype == "int64":
            number = Value(saturated(number.re, tensor.buffer.dtype))
        for part, node in enumerate([number.re, number.imag.re][: tensor.parts]):
            for combine, place, term in (
                self.wide_writes(op, offset, part, node) if tensor.wide_parts else [(op, part, node)]
            ):
                arguments = tensor.buffer, compute("add", offset, place), term, mask
                effect = tracer.over_open_loops(
                    store_node(*arguments) if combine == "set" else update_node(combine, *arguments)
                )
                tracer.effects.append(with_detail(effect, ordered=True) if in_order else effect)

    def wide_writes(self, op: str, offset: Node, part: int, value: Node) -> list[tuple[str, int, Node]]:
        """How each double of a running sum is changed, where it lies in its element, and by what."""
        count, terms = self.tensor.wide_parts, self.tracer.wide.widened(value)
        if op == "sum" and count == 2 and self.tracer.open:  # its steps may meet
            return [("compensated", 2 * part, value)]
        if op == "sum" and count == 2:
            op, terms = "set", wide_add(self.earlier.wide_sum(offset, part, TRUE), terms)
        return [(op, part * count + place, term) for place, term in enumerate(terms)]


def dense_tensor(slot: str, dtype: str, stored: str, parts: int, shape: tuple[int, ...]) -> Tensor:
    strides = tuple(parts * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    buffer = Buffer(slot, stored, 0, parts * math.prod(shape) - 1, is_complex=parts == 2, shape=shape)
    return Tensor(slot, dtype, shape, strides, buffer, parts)
