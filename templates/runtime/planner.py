"""Makes the plan of one request: runs the program to list its nests, drops the unwanted ones, schedules the rest."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from .algebra import (
    with_axes_tidied,
    with_small_sizes_fixed,
    with_sums_factored,
    with_twin_loops_joined,
)
from .copies import without_copies
from .finishing import plan_scheduled
from .float_mode import default_float_mode
from .graph import Buffer, Nest, graph_nodes, volume
from .hoisting import hoist_buried_reducers, hoist_repeated_values, scratch_budget
from .interface import Layout, Plan, Request
from .launching import Launcher
from .layouts import is_transposed, often_turned
from .phases import with_phases_unrolled
from .process_state import COMPILE_LOCK
from .repair import plan_with_repair
from .rows import split_rows, with_plain_rows_parallel, with_short_rows_unrolled
from .scheduling import choose_schedule
from .steps import StepList
from .survey import Survey
from .tracing import COMPLEX_TYPES, PINNED_DTYPES, Faults, Tensor, Tracer, dense_tensor
from .triangles import with_ranges_as_filters
from .windows import copy_windowed_arrays

TUNING_FLOOR = 4096  # operations, below which a nest gets plain loops that serve every small shape
COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
DEEPEST_GRAPH = 20_000


@contextmanager
def planning_context() -> Iterator[None]:
    """Room to recurse, and the floating-point mode in which constants are folded."""
    with COMPILE_LOCK, default_float_mode():
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, DEEPEST_GRAPH))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def make_plan(request: Request) -> Plan:
    with planning_context():
        planner = Planner(request)
        request.program(planner)
        if request.device == "cpu" and (copied := planner.better_copied()):
            planner = Planner(request, copied)
            request.program(planner)
        return planner.finish()


class Planner:
    """The `plan` that a program receives."""

    def __init__(self, request: Request, copied: Container[str] = ()) -> None:
        """The inputs in the slots `copied` are read from row-major copies."""
        self.request, self.faults, self.copied = request, Faults(), copied
        self.sizes, self.layouts, self.wanted = dict(request.sizes), dict(request.inputs), dict(request.outputs)
        self.tensors: dict[str, Tensor] = {}
        self.nests: list[tuple[Nest, bool]] = []

    def computed_in(self, type_name: str) -> str:
        return PINNED_DTYPES.get(type_name, self.request.precision)

    def full_shape(self, extents: tuple[int, ...]) -> tuple[int, ...]:
        return extents if self.request.batch is None else (self.request.batch, *extents)

    def input(self, slot: str, type_name: str, *extents: int) -> Tensor:
        """An argument, or a cotangent or tangent, which is zero if it was not given."""
        dtype, layout = self.computed_in(type_name), self.layouts.get(slot)
        tensor = strided_tensor(slot, dtype, layout) if layout else Tensor(slot, dtype, self.full_shape(extents))
        tensor.is_complex = type_name in COMPLEX_TYPES
        tensor = self.tensors.setdefault(slot, tensor)
        if slot not in self.copied:
            return tensor
        dense = dense_tensor(f"{slot}_copy", dtype, dtype, tensor.parts, tensor.shape)
        dense.is_complex = tensor.is_complex
        self.copy(tensor, dense)
        return dense

    def array(self, slot: str, type_name: str, *extents: int, winners: bool = False) -> Tensor:
        """What the program computes, unless an earlier plan did and it is given in full precision."""
        dtype, parts, shape = (
            self.computed_in(type_name),
            2 if type_name in COMPLEX_TYPES else 1,
            self.full_shape(extents),
        )
        if (layout := self.layouts.get(slot)) and (
            COMPLEX_PARTS.get(layout.dtype, layout.dtype) == dtype or dtype == "int64" or slot.startswith("saved:")
        ):
            return self.input(slot, type_name)
        tensor = self.tensors[slot] = dense_tensor(slot, dtype, dtype, parts, shape)
        tensor.is_complex, asked = parts == 2, self.wanted.get(slot)
        tensor.narrow = winners and asked is None
        if asked and (COMPLEX_PARTS.get(asked, asked), 1 + (asked in COMPLEX_PARTS)) != (dtype, parts):
            tensor.export = dense_tensor(
                slot, dtype, COMPLEX_PARTS.get(asked, asked), 1 + (asked in COMPLEX_PARTS), shape
            )
        return tensor

    def run(self, source: Callable[..., None], *operands: Tensor | int, atomic: bool = False) -> None:
        """`atomic` marks a sum through subscripts read from data, whose order a GPU need not keep."""
        tracer = Tracer(self.request.precision, self.request.batch, self.faults)
        self.nests.append((tracer.trace(source, operands), atomic and not self.request.deterministic))

    def finish(self) -> Plan:
        outputs = [self.tensors[slot].export or self.tensors[slot] for slot in self.wanted]
        for tensor in self.tensors.values():
            if tensor.export and tensor.updated:
                self.copy(tensor, tensor.export)
        buffers = [tensor.buffer for tensor in outputs if tensor.buffer]
        self.check_allocation(max((buffer.nbytes for buffer in buffers), default=0))
        nests = self.live_nests(set(buffers))
        given = {tensor.buffer for tensor in self.tensors.values() if tensor.given}
        nests, buffers = without_copies(nests, buffers, given)
        steps = StepList(self.request.device, TUNING_FLOOR, plan_nest)
        checks = any(node.op == "check" for nest, _ in nests for node in graph_nodes(nest.effects))
        if checks:
            steps.fill("clear_faults", [self.faults.buffer], 0)
        done = 0
        while done < len(nests):
            done += plan_traced_nest(steps, *nests[done], later=[nest for nest, _ in nests[done + 1 : done + 4]])
        if checks and self.request.poison:
            with steps.only_if(self.faults.buffer):
                for buffer in buffers:
                    steps.fill(
                        "poison", [buffer], math.nan if "float" in buffer.dtype else 0 if buffer.dtype == "bool" else -1
                    )
        inputs = [self.tensors.get(slot) for slot in self.layouts]
        faults = self.faults if checks and not self.request.poison else None
        launcher = Launcher(self.request, steps.finished(), inputs, buffers, faults, planning_context)
        self.check_allocation(launcher.workspace)
        return Plan(tuple(map(described_output, outputs)), launcher.workspace, launcher.launch, launcher.describe)

    def check_allocation(self, nbytes: int) -> None:
        """CuPy lets the size of such an array wrap around, and allocates what is left of it."""
        if nbytes >= 2**63:
            raise MemoryError(f"{self.request.kernel}: cannot allocate an array of {nbytes:.3g} bytes")

    def better_copied(self) -> set[str]:
        if not (transposed := list(filter(is_transposed, self.tensors.values()))):
            return set()
        live = {buffer for slot in self.wanted if (buffer := (self.tensors[slot].export or self.tensors[slot]).buffer)}
        return often_turned(transposed, [nest for nest, _ in self.live_nests(live)], not TUNING_FLOOR)

    def copy(self, tensor: Tensor, output: Tensor) -> None:
        def copy_array(nest: Tracer, target: Any, source: Any, *extents: Any) -> None:
            ranges = {f"k{axis}": extent for axis, extent in enumerate(extents)}
            for position in nest.parallel(**ranges) if ranges else [()]:
                target[position] = source[position]

        self.run(copy_array, output, tensor, *tensor.shape[self.request.batch is not None :])

    def live_nests(self, live: set[Buffer]) -> list[tuple[Nest, bool]]:
        kept = []
        for nest, atomic in reversed(self.nests):
            effects: tuple[Any, ...] = ()
            while (needed := tuple(effect for effect in nest.effects if effect.detail.target in live)) != effects:
                effects = needed  # a scan may read what it writes
                live.update(node.detail.buffer for node in graph_nodes(effects) if node.op == "load")
            kept += [(nest._replace(effects=effects), atomic)] * bool(effects)
        return kept[::-1]


def strided_tensor(slot: str, dtype: str, layout: Layout) -> Tensor:
    parts = 2 if layout.dtype in COMPLEX_PARTS else 1
    strides = tuple(parts * stride * (extent > 1) for stride, extent in zip(layout.strides, layout.shape, strict=True))
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, layout.shape, strict=True)]
    first, last = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + parts - 1
    stored = COMPLEX_PARTS.get(layout.dtype, layout.dtype)
    last = last if all(layout.shape) else first - 1
    buffer = Buffer(slot, stored, first, last, layout.aligned, is_complex=parts == 2)
    memory = None if layout.by_value else buffer
    return Tensor(slot, dtype, layout.shape, strides, memory, parts, layout.by_value, layout.conjugated, given=True)


def described_output(tensor: Tensor) -> tuple[tuple[int, ...], str]:
    assert tensor.buffer
    whole = {part: name for name, part in COMPLEX_PARTS.items()}
    return tensor.shape, whole[tensor.buffer.dtype] if tensor.parts == 2 else tensor.buffer.dtype


def plan_traced_nest(steps: StepList, nest: Nest, atomic: bool, later: list[Nest]) -> int:
    """Gives the number of nests that it has planned, which includes the later ones that share its work."""
    if any(node.op == "ranked" for node in graph_nodes(nest.effects)):
        from .ranking import with_ranks_resolved

        nest = with_ranks_resolved(steps, nest)
    survey, effect = Survey(nest, steps.device), nest.effects[0]
    steps.budget = scratch_budget(steps, survey)
    if survey.work >= steps.tuning_floor:
        survey = Survey(nest := simplified(steps, nest), steps.device)
        if any(use.is_load and None in use.strides.values() for use in survey.uses):
            from .gathers import with_picked_rows_contiguous

            survey = Survey(nest := with_picked_rows_contiguous(steps, survey), steps.device)
    if effect.op == "update":
        from .scatters import plan_scatter

        plan_scatter(steps, survey, atomic)
    elif any(axis.kind == "scan" for axis in effect.detail.axes):
        from .recurrences import plan_scan

        plan_scan(steps, survey)
    elif planned := plan_with_column_sums(steps, survey, later[:1]):
        return planned
    elif later and survey.work >= steps.tuning_floor and any(node.is_reducer for node in survey.binders):
        from .sharing import plan_with_sharers

        return plan_with_sharers(steps, survey, (simplified(steps, nest) for nest in later))
    else:
        steps.add(nest)
    return 1


def plan_with_column_sums(steps: StepList, survey: Survey, following: list[Nest]) -> int:
    nodes = graph_nodes(effect for nest in (survey.nest, *following) for effect in nest.effects)
    if not steps.is_worthwhile(survey.work, 8) or not any(node.op == "sum" for node in nodes):
        return 0
    from .riders import plan_with_own_sums_riding, plan_with_rider

    if following and plan_with_rider(steps, survey.nest, simplified(steps, following[0])):
        return 2
    return int(plan_with_own_sums_riding(steps, survey.nest))


def simplified(steps: StepList, nest: Nest) -> Nest:
    return with_sums_factored(with_small_sizes_fixed(with_ranges_as_filters(nest, steps.long_axis)))


def plan_nest(steps: StepList, nest: Nest) -> None:
    """Each rewrite plans the simpler nests that it leaves, until one needs only a schedule."""
    survey = Survey(nest, steps.device)
    serial_work = survey.work / volume(nest.outer) if steps.device == "cuda" else 0  # one GPU thread is slow
    tune = max(survey.work, 16 * serial_work) >= steps.tuning_floor
    if tune:
        nest = with_phases_unrolled(with_small_sizes_fixed(nest))
        nest = with_plain_rows_parallel(nest) if steps.device == "cuda" else nest
        survey = Survey(with_twin_loops_joined(with_short_rows_unrolled(with_axes_tidied(nest))), steps.device)
        early = (hoist_repeated_values, plan_in_one_pass, split_rows, hoist_buried_reducers, plan_with_repair)
        if any(rewrite(steps, survey) for rewrite in (*early, plan_with_blas, copy_windowed_arrays)):
            return
        if any(node.op.startswith("arg") for node in survey.top):
            from .grouping import with_winners_found_in_groups

            survey = Survey(with_winners_found_in_groups(steps, survey), steps.device)
    plan_scheduled(steps, survey, choose_schedule(steps, survey, tune))


def plan_in_one_pass(steps: StepList, survey: Survey) -> bool:
    if len(survey.top) < 2 or not any(node.op == "sum" for node in survey.top):
        return False
    from .waves import plan_waves_in_pieces

    return plan_waves_in_pieces(steps, survey)


def plan_with_blas(steps: StepList, survey: Survey) -> bool:
    if not any(node.op == "sum" and node.args[0].op in ("mul", "add") for node in survey.binders):
        return False
    from .products import send_product_to_blas

    return send_product_to_blas(steps, survey)
