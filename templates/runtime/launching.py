"""Carries out a plan's steps: lays out the workspace, compiles each routine when first needed, and launches."""

from __future__ import annotations

import ctypes
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from .blas import cublas_workspace_bytes
from .graph import Axis, Buffer, Node, constant, graph_nodes, transform, volume
from .interface import Request
from .loops import Routine
from .lowering import NestLowering
from .scalars import fits_32_bits
from .steps import Gemm, Launch, Matrix, Repeat, Step, buffers_of
from .tiling import TiledNest
from .tracing import FAULT_RECORD, Faults, Tensor
from .version import RUNTIME_DIGEST

Action = Callable[[list[Any], int], None]  # takes the table of addresses and numbers, and the stream
SCRATCH_ALIGNMENT = 256
LONG_LAUNCH_OPERATIONS = 2**25  # below this a launch on the CPU is surely over before Ctrl-C would seem slow
LONG_BLOCK_OPERATIONS = 2**29  # above this a block looks out for Ctrl-C itself


def fingerprint(nest: TiledNest) -> tuple[str, list[Buffer | Node]]:
    """A digest of all that the routine's code depends on, and its parameters: the rest."""
    parameters: dict[Buffer | Node, int] = {}
    shared: dict[Buffer, int] = {}
    numbers: dict[Node, int] = {}

    def number(node: Node) -> int:
        return numbers.setdefault(node, len(numbers))

    def plain(detail: Any) -> Any:
        if isinstance(detail, Buffer) and detail.shared:
            return shared.setdefault(detail, len(shared)), detail.dtype, detail.nbytes
        if isinstance(detail, Buffer):
            return parameters.setdefault(detail, len(parameters)), detail.dtype
        if isinstance(detail, Axis):
            is_fixed = detail.kind in ("unrolled", "lanes", "threads")
            return (
                number(detail),
                detail.kind,
                is_fixed and detail.extent,
                detail.spacing,
                nest.unroll.get(detail),
                fits_32_bits(detail),
            )
        return tuple(map(plain, detail)) if isinstance(detail, tuple) else detail

    roots = [nest.gate, *(axis.count for axis in nest.grid[1:]), *nest.effects]
    rows: list[Any] = [RUNTIME_DIGEST, nest.device, nest.threads, nest.resident, plain((nest.grid, nest.thread_axes))]
    for node in graph_nodes(roots):
        if node.op in ("size", "scalar", "step"):
            detail = parameters.setdefault(node, len(parameters))
        else:
            detail = plain(node if isinstance(node, Axis) else node.detail)
        rows.append((number(node), node.op, node.dtype, fits_32_bits(node), detail, *map(number, node.args)))
    rows.append([number(root) for root in roots])
    return hashlib.sha256(repr(rows).encode()).hexdigest(), list(parameters)


def duration_hints(step: Launch) -> tuple[bool, bool]:
    """Whether the launch may be long, as it always may if data bounds a loop; and whether each block is."""
    nodes = list(graph_nodes(step.nest.effects))
    operations = sum(volume(node.free) for node in nodes)
    is_ragged = any(isinstance(node, Axis) and node.is_ragged for node in nodes)
    return is_ragged or operations > LONG_LAUNCH_OPERATIONS, operations > LONG_BLOCK_OPERATIONS * step.blocks


def lifetimes(steps: Sequence[Step], start: int = 0) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """The first and last step that uses each buffer. What outlives a `Repeat` lives through all of it."""
    spans: dict[Buffer, tuple[int, int]] = {}
    users = Counter(buffer for step in steps for buffer in set(buffers_of(step)))
    for step in steps:
        inner, stop = lifetimes(step.steps, start) if isinstance(step, Repeat) else ({}, start + 1)
        for buffer in buffers_of(step):
            first, last = inner[buffer] if buffer in inner and users[buffer] == 1 else (start, stop - 1)
            spans[buffer] = spans.get(buffer, (first, last))[0], last
        start = stop
    return spans, start


def leaf_steps(steps: Sequence[Step]) -> Iterator[Launch | Gemm]:
    """In the order in which `lifetimes` counts them."""
    for step in steps:
        yield from leaf_steps(step.steps) if isinstance(step, Repeat) else [step]


def cublas_workspace(step: Gemm) -> Buffer:
    m, n, _, batch = step.extents
    return Buffer("cublas", "uint8", 0, cublas_workspace_bytes(m * n * batch * step.parts * step.c.buffer.itemsize) - 1)


def lay_out(spans: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Offsets in the workspace, which buffers share when they are never alive together; and its size."""
    placed: list[tuple[int, int, Buffer]] = []
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: -item[0].nbytes):
        offset, size = 0, -(-buffer.nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        for start, stop, other in sorted(placed, key=itemgetter(0)):
            if spans[other][0] <= last and first <= spans[other][1] and start < offset + size:
                offset = max(offset, stop)
        placed.append((offset, offset + size, buffer))
    return {buffer: start for start, _, buffer in placed}, max((stop for _, stop, _ in placed), default=0)


class Launcher:
    """A launch extends the caller's values to a table, from which each step picks its parameters."""

    def __init__(
        self,
        request: Request,
        steps: list[Step],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Buffer],
        faults: Faults | None,
        lowering_context: Callable[[], Any],
    ) -> None:
        self.request, self.steps, self.faults, self.lowering_context = request, steps, faults, lowering_context
        self.places: dict[Any, int] = {}
        for place, tensor in enumerate(inputs):
            if tensor and tensor.given:
                self.places[tensor.buffer or (tensor.slot, 0)] = place
        self.places |= {buffer: len(inputs) + place for place, buffer in enumerate(outputs)}
        spans, end = lifetimes(steps)
        if faults:
            spans[faults.buffer] = (0, end)
        self.blas_workspaces: dict[int, Buffer] = {}  # by the identity of the step
        for position, step in enumerate(leaf_steps(steps)):
            if isinstance(step, Gemm) and request.device == "cuda":
                buffer = self.blas_workspaces.setdefault(id(step), cublas_workspace(step))
                spans[buffer] = spans.get(buffer, (position,))[0], position
        offsets, self.workspace = lay_out({buffer: span for buffer, span in spans.items() if buffer not in self.places})
        self.offsets = list(offsets.values())
        self.complex_numbers = [place for place, t in enumerate(inputs) if t and t.by_value and t.parts == 2]
        derived = [*offsets, *((inputs[place].slot, 1) for place in self.complex_numbers)]  # type: ignore[union-attr]
        self.first_constant = len(inputs) + len(outputs) + 1 + len(derived)
        self.places |= {key: len(inputs) + len(outputs) + 1 + place for place, key in enumerate(derived)}
        self.constants: list[int] = []
        self.actions = [self.action(step) for step in steps]

    def place_of(self, parameter: Buffer | Node) -> int:
        key = parameter.detail if isinstance(parameter, Node) and parameter.op == "scalar" else parameter
        if key not in self.places:
            assert isinstance(parameter, Node)
            self.places[key] = self.first_constant + len(self.constants)
            self.constants.append(parameter.low)
        return self.places[key]

    def launch(self, values: list[Any], stream: int) -> None:
        workspace = values[-1]
        table = values + [workspace + offset for offset in self.offsets] if self.offsets else values[:]
        for place in self.complex_numbers:
            table.append(table[place].imag)
            table[place] = table[place].real
        table += self.constants
        for action in self.actions:
            action(table, stream)
        if self.faults:
            self.raise_fault(self.faults, table[self.places[self.faults.buffer]], stream)

    def action(self, step: Step) -> Action:
        if isinstance(step, Gemm):
            return self.gemm_action(step)
        if isinstance(step, Launch):
            return self.nest_action(step)
        counter, actions = self.place_of(step.counter), [self.action(inner) for inner in step.steps]

        def repeat(table: list[Any], stream: int) -> None:
            for table[counter] in range(step.counter.high + 1):
                for action in actions:
                    action(table, stream)

        return repeat

    def nest_action(self, step: Launch) -> Action:
        key, parameters = fingerprint(step.nest)
        places = [self.place_of(parameter) for parameter in parameters]
        pick = itemgetter(*places) if len(places) > 1 else lambda table: [table[place] for place in places]
        run: Any = None

        def lowered() -> Routine:
            with self.lowering_context():
                return NestLowering(step.nest, parameters).routine()

        def on_gpu(table: list[Any], stream: int) -> None:
            nonlocal run
            if run is None:
                from .cuda_routines import load_cuda_routine

                run = load_cuda_routine(key, lowered).bind(step.blocks)
            run(stream, *pick(table))

        def on_cpu(table: list[Any], stream: int) -> None:
            nonlocal run
            if flag is not None and not ctypes.c_int64.from_address(table[flag]).value:
                return
            if run is None:
                from .cpu_routines import load_cpu_routine

                with self.lowering_context():
                    may_be_long, long_blocks = duration_hints(step)
                run = load_cpu_routine(key, lowered, long_blocks).bind(step.blocks, step.parallel, may_be_long)
            run(*pick(table))

        flag = self.place_of(step.gate) if step.gate else None
        return on_gpu if self.request.device == "cuda" else on_cpu

    def gemm_action(self, step: Gemm) -> Action:
        m, n, k, batch = step.extents
        operands = [
            (self.address_finder(matrix), matrix.leading, matrix.batch_stride) for matrix in (step.a, step.b, step.c)
        ]
        dtype = step.c.buffer.dtype if step.parts == 1 else f"complex{16 * step.c.buffer.itemsize}"
        head = (dtype, step.a.operation, step.b.operation, m, n, k)
        workspace = self.blas_workspaces.get(id(step))

        def multiply(table: list[Any], stream: int) -> None:
            a, b, c = ((address(table), leading, stride) for address, leading, stride in operands)
            if workspace:
                from .cuda_blas import cuda_gemm

                place = stream, table[self.places[workspace]], workspace.nbytes
                cuda_gemm(place, *head, *a, *b, float(step.accumulates), *c, batch)
            else:
                from .cpu_blas import cpu_gemm

                cpu_gemm(*head, *a, *b, float(step.accumulates), *c, batch)

        return multiply

    def address_finder(self, matrix: Matrix) -> Callable[[list[Any]], int]:
        counters = [node for node in graph_nodes([matrix.start]) if node.op == "step"]

        base, places = self.place_of(matrix.buffer), [self.place_of(counter) for counter in counters]

        @cache
        def start_at(*numbers: int) -> int:
            with self.lowering_context():
                (start,) = transform([matrix.start], given=dict(zip(counters, map(constant, numbers), strict=True)))
            return start.low * matrix.buffer.itemsize

        return lambda table: table[base] + start_at(*(table[place] for place in places))

    def raise_fault(self, faults: Faults, address: int, stream: int) -> None:
        count = faults.buffer.last + 1
        if self.request.device == "cuda":
            from .cuda_routines import cuda_read

            record: Any = cuda_read(address, count, stream)
        else:
            record = (ctypes.c_int64 * count).from_address(address)
        for number, (array, axis, extent) in enumerate(faults.sites if record[0] else ()):
            failed, highest, lowest = record[1 + FAULT_RECORD * number : 1 + FAULT_RECORD * (number + 1)]
            if failed:
                raise IndexError(
                    f"{self.request.kernel}: subscript {lowest or highest} is out of range "
                    f"for axis {axis} of {array}, whose extent is {extent}"
                )

    def describe(self) -> list[str]:
        return [line for step in self.steps for line in described(step)]


def described(step: Step) -> list[str]:
    if isinstance(step, Repeat):
        inner = [f"    {line}" for inner in step.steps for line in described(inner)]
        return [f"{step.counter.high + 1} times, for {step.note}:", *inner]
    if isinstance(step, Gemm):
        m, n, k, batch = step.extents
        return [f"{step.name}: BLAS, {batch} of {n} x {k} times {k} x {m} (a large sum of products)"]
    return [f"{step.nest.name}{' if flagged' * bool(step.gate)}: {step.note}"]
