"""Makes the plan of one request: runs the program to list its nests, drops the unwanted ones, schedules the rest."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile

from ..graph.nodes import Buffer, Nest, graph_nodes
from ..interface import Layout, Plan, Request
from ..passes.check_first import plan_checks_first
from ..passes.copy_elision import without_copies, without_copies_in_place
from ..passes.in_place import written_in_place
from ..passes.rounded_results import is_only_a_factor
from ..passes.stale_residuals import must_fit, written_since
from ..passes.store.copy_transposed import is_transposed, often_read_transposed
from ..process_state import planning_context
from ..schedule.launches import Step
from ..schedule.overwrite_inputs import Overwrite, is_safe
from ..schedule.steps import StepList, TracedNest
from ..schedule.target import Target
from ..sizes.classes import SizeClass
from ..sizes.symbolic import AtypicalSizes, Guards, greatest, is_symbolic
from ..trace.batch_axes import as_batch_size
from ..trace.loops import Traced, effects_of, live_part, nests_in
from ..trace.recorder import Recorder
from ..trace.tracer import COMPLEX_TYPES, Tensor, dense_tensor
from .class_plans import ClassPlan, ClassPlans, lack_of_memory
from .launcher import Launcher
from .loops import first_holder, plan_traced
from .pipeline import PASSES, plan_nest, with_fusion, with_products_fused
from .resident import with_loops_resident
from .size_classes import class_key, classes_of, in_terms_of, numbers_of, with_symbols

COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}


def make_plan(request: Request, target: Target, known: ClassPlans | None = None) -> Plan:
    """With `known`, a plan that was made for other sizes of the class is used again."""
    start, numbers = time.perf_counter(), numbers_of(request)
    classes = classes_of(request) if target.switches.allows("size_classes") else []
    key = (class_key(request, classes), target.identity) if known and any(classes) else None
    if found := known and key and known.find(key, numbers):
        plan = found[0].with_values(found[1], numbers)
        if target.switches.debug:
            check_reuse(*found, planned_class(request, classes, target), numbers)
    else:
        class_plan = planned_class(request, classes, target)
        plan = class_plan.first_plan(numbers)
        if known and key and class_plan.guards.variables:
            known.add(key, class_plan)
    if target.switches.debug:
        target.switches.log(*describe_plan(request, target, plan, time.perf_counter() - start, bool(found)))
    return plan


def planned_class(request: Request, classes: Sequence[SizeClass | None], target: Target) -> ClassPlan:
    target.switches.check_names(one.name for one in PASSES if one.is_optional)
    with planning_context():
        if any(classes):
            guards = Guards(any(one and one.is_ragged for one in classes))
            with suppress(AtypicalSizes):
                return planned(with_symbols(request, classes, guards), target, guards)
        return planned(request, target, Guards())


def planned(request: Request, target: Target, guards: Guards) -> ClassPlan:
    planner = traced(request, target)
    if recomputed := planner.needed_exactly():
        planner = traced(request, target, recomputed)
    if stale := planner.stale_residuals():
        planner = traced(request, target, recomputed := recomputed | stale)
    if target.switches.allows("copy_transposed") and (copied := planner.better_copied()):
        planner = traced(request, target, recomputed, copied)
    plan, launcher, arrays = planner.finish()
    if plan.overwrites != request.overwrites:  # the plan has counted on them all
        return planned(request._replace(overwrites=plan.overwrites), target, guards)
    return ClassPlan(request, plan, launcher, arrays, guards)


def check_reuse(reused: ClassPlan, values: list[int], fresh: ClassPlan, numbers: Sequence[int]) -> None:
    for old, new in zip(
        reused.record(values, numbers), fresh.record(fresh.values_for(numbers) or [], numbers), strict=True
    ):
        if old != new:
            raise AssertionError(f"{fresh.request.kernel}: a reused plan has {old}, where a fresh one has {new}")


def traced(request: Request, target: Target, recomputed: Collection[str] = (), copied: Collection[str] = ()) -> Planner:
    planner = Planner(request, target, recomputed, copied)
    request.program(planner)
    for tensor in planner.tensors.values():
        if tensor.export and tensor.updated:
            planner.copy(tensor, tensor.export)
    return planner


def describe_plan(request: Request, target: Target, plan: Plan, seconds: float, is_reused: bool) -> Iterator[str]:
    sizes = "".join(f", {name} = {value}" for name, value in request.sizes)
    outputs = ", ".join(slot for slot, _ in request.outputs)
    how = "reused the plan of" if is_reused else "planned"
    yield f"{request.kernel}: {how} {outputs} for {target.name}, {request.precision}{sizes} in {seconds:.3f} s"
    yield from (f"  pass {name} fired on {nest}" for name, nest in dict.fromkeys(plan.passes))
    yield from (f"  {line}" for line in plan.describe())


class Planner(Recorder):
    """The `plan` that a program receives."""

    def __init__(self, request: Request, target: Target, recomputed: Collection[str], copied: Collection[str]) -> None:
        """The slots `recomputed` count as not given, and those in `copied` are read from row-major copies."""
        super().__init__(request)
        self.target, self.recomputed, self.copied = target, recomputed, copied
        self.rounded: list[str] = []  # the slots of the results that are read in half precision
        self.residuals: list[str] = []  # those that an earlier plan has given in full precision
        self.sizes, self.layouts, self.wanted = dict(request.sizes), dict(request.inputs), dict(request.outputs)
        if request.batch_axes:
            self.sizes["..."] = as_batch_size(self.sizes["..."])
        self.summed = dict(request.summed)
        self.tensors: dict[str, Tensor] = {}
        self.overwritten: list[str] = []  # the loops in which a state is written in place

    def input(self, slot: str, type_name: str, *extents: int) -> Tensor:
        """An argument, or a cotangent or tangent, which is zero if it was not given."""
        dtype, layout = self.computed_in(type_name), self.layouts.get(slot)
        shape = self.full_shape(extents)
        if layout and layout.is_split:
            shape = self.full_shape((*self.request.batch_axes, *extents[1:]))
        tensor = strided_tensor(slot, dtype, in_terms_of(layout, shape)) if layout else Tensor(slot, dtype, shape)
        if layout and layout.is_split:
            tensor = self.with_batch_joined(tensor)
        tensor.is_complex = type_name in COMPLEX_TYPES
        tensor = self.tensors.setdefault(slot, tensor)
        if slot not in self.copied:
            return tensor
        dense = dense_tensor(f"{slot}_copy", dtype, dtype, tensor.parts, tensor.shape)
        dense.is_complex = tensor.is_complex
        self.copy(tensor, dense)
        return dense

    def with_batch_joined(self, tensor: Tensor) -> Tensor:
        """As a program sees it, with one axis for `...`."""
        start = int(self.request.batch is not None)
        stop = start + len(self.request.batch_axes)
        shape = (*tensor.shape[:start], self.sizes["..."], *tensor.shape[stop:])
        strides = (*tensor.strides[:start], 0, *tensor.strides[stop:])
        return replace(tensor, shape=shape, strides=strides, batch_strides=tensor.strides[start:stop])

    def summed_export(self, tensor: Tensor, stored: str) -> Tensor:
        """The gradient of an argument that was broadcast, in that argument's own shape."""
        start, whole = int(self.request.batch is not None), list(tensor.shape)
        summed = (*[False] * start, *self.summed[tensor.slot])
        if is_split := len(summed) > len(whole):
            whole[start : start + 1] = self.request.batch_axes
        own = tuple(1 if is_summed else extent for extent, is_summed in zip(whole, summed, strict=True))
        export = dense_tensor(
            tensor.slot, tensor.dtype, COMPLEX_PARTS.get(stored, stored), 1 + (stored in COMPLEX_PARTS), own
        )
        strides = tuple(0 if is_summed else stride for stride, is_summed in zip(export.strides, summed, strict=True))
        export = replace(export, shape=tuple(whole), strides=strides, summed=summed)
        return self.with_batch_joined(export) if is_split else export

    def array(self, slot: str, type_name: str, *extents: int, argmin: bool = False) -> Tensor:
        """What the program computes, unless an earlier plan did and it is given in full precision."""
        dtype, parts, shape = (
            self.computed_in(type_name),
            2 if type_name in COMPLEX_TYPES else 1,
            self.full_shape(extents),
        )
        if (layout := None if slot in self.recomputed else self.layouts.get(slot)) and (
            COMPLEX_PARTS.get(layout.dtype, layout.dtype) == dtype or dtype == "int64" or slot.startswith("saved:")
        ):
            self.residuals.append(slot)
            return self.input(slot, type_name, *extents)
        is_rounded = layout and layout.dtype == self.request.half_dtype
        if is_rounded and self.target.switches.allows("rounded_results"):
            self.rounded.append(slot)
            return self.input(slot, type_name, *extents)
        tensor = self.tensors[slot] = dense_tensor(slot, dtype, dtype, parts, shape)
        tensor.is_complex, asked = parts == 2, self.wanted.get(slot)
        tensor.narrow = argmin and asked is None
        is_kept = f"kept:{slot}" in self.wanted  # a second store costs less than a copy afterwards
        if asked and slot in self.summed:
            tensor.export = self.summed_export(tensor, asked)
        elif asked and (is_kept or (COMPLEX_PARTS.get(asked, asked), 1 + (asked in COMPLEX_PARTS)) != (dtype, parts)):
            tensor.export = dense_tensor(
                slot, dtype, COMPLEX_PARTS.get(asked, asked), 1 + (asked in COMPLEX_PARTS), shape
            )
        return tensor

    def folds(self, history: int, step: int, given: int, terms: int, is_coupled: bool, is_pointwise: bool) -> bool:
        """Whether loops are to stand for scans of so many entries: in all, and in a step. A cell's step has `terms`.

        The answer is the same for any batch, so that the gradients choose as the value did.
        """
        tuning, itemsize = self.target.tuning, 8 if self.request.precision == "float64" else 4
        if terms >= tuning.least_cell_terms:
            return True
        if history * itemsize < tuning.least_folded_bytes or history < tuning.least_folded_ratio * given:
            return False
        least_step = tuning.least_folded_coupled_step if is_coupled else tuning.least_folded_step
        least_step = tuning.least_folded_pointwise_step if is_pointwise else least_step
        return step >= least_step or history * itemsize >= tuning.most_unfolded_bytes

    def stores(self, entries: int, picks: int, given: int) -> bool:
        """Whether to store the temporaries that data picks from. As in `folds`, the batch does not count."""
        tuning = self.target.tuning
        return entries <= tuning.most_picked_ratio * given and entries <= tuning.most_entries_a_pick * picks

    def keeps(self, entries: int, terms: int, given: int, slack: int) -> bool:
        """Whether to keep the hidden layers for the gradients. Tensor cores compute halves again almost for free."""
        tuning = self.target.tuning
        if (self.request.half_dtype and self.target.threads_iterations) or terms < tuning.least_layer_terms:
            return False
        is_small = entries <= tuning.most_layer_ratio * given and slack >= 0
        return is_small and terms >= tuning.least_layer_depth * entries

    def with_fewer_swaps(self, loop: str, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        uses = Counter(tensor for pair in pairs for tensor in pair)
        for place, (entry, exit_) in enumerate(pairs if self.target.switches.allows("in_place") else ()):
            is_alone = uses[entry] == uses[exit_] == 1
            if (
                is_alone
                and entry.buffer
                and exit_.buffer
                and (body := written_in_place(self.program, entry.buffer, exit_.buffer))
            ):
                self.program, pairs[place] = body, (entry, entry)
                self.overwritten.append(loop)
        return pairs

    def keep(self, slot: str, type_name: str, state: Tensor) -> Tensor:
        """Gives a state its slot once it has its last value. It is read from there, if the call was given that."""
        tensor = self.array(slot, type_name, *state.shape[self.request.batch is not None :])
        if tensor.given:
            return tensor
        if state.wide_parts or state.is_adrift:
            self.copy(state, tensor)
        else:
            self.tensors[slot], state.export, state.updated = state, tensor.export, True
        return state

    def output(self, slot: str) -> Tensor:
        if slot.startswith("saved:") and slot not in self.tensors:  # it is a residual of the program not chosen
            self.array(slot, "real", 0)
        if slot.startswith("kept:"):
            return self.tensors[slot.removeprefix("kept:")]
        return self.tensors[slot].export or self.tensors[slot]

    def finish(self) -> tuple[Plan, Launcher, list[Buffer]]:
        """With the launcher, and the arrays that a call allocates."""
        outputs = [self.output(slot) for slot in self.wanted]
        buffers = [tensor.buffer for tensor in outputs if tensor.buffer]
        self.check_allocation(greatest(0, *(buffer.nbytes for buffer in buffers)), buffers)
        program = live_part(self.program, set(buffers))
        steps = StepList(self.target, plan_nest, self.request.half_dtype)
        if not self.states and all(isinstance(item, TracedNest) for item in program):
            program = [*with_products_fused(steps, list(nests_in(program)), buffers)]
        last_run = len(program) - len(list(takewhile(lambda item: isinstance(item, TracedNest), reversed(program))))
        nests = list(nests_in(program[last_run:]))
        given = {tensor.buffer for tensor in (*self.tensors.values(), *self.states) if tensor.given or tensor.is_adrift}
        for loop in self.overwritten:
            steps.record("in_place", loop)
        if any(map(is_symbolic, (self.request.batch, *self.sizes.values()))):
            steps.record("size_classes", self.request.kernel)
        if self.rounded:
            steps.record("rounded_results", self.request.kernel)
        if self.copied:
            steps.record("copy_transposed", self.request.kernel)
        if steps.allows("elide_copies") and (elided := without_copies(nests, buffers, given))[1] != buffers:
            steps.record("elide_copies", self.request.kernel)
            program[last_run:], buffers = elided
        program = with_loops_resident(steps, program)
        holders = dict(zip(self.wanted, (first_holder(buffer, program) for buffer in buffers), strict=True))
        overwrites = self.overwrites(holders)
        if overwrites:
            steps.record("overwrite_inputs", self.request.kernel)
            steps.overwrites = list(overwrites.values())
            program = without_copies_in_place(program, steps.overwrites)
        checks = any(node.op == "check" for nest, _ in nests_in(program) for node in graph_nodes(nest.effects))
        steps.flags += [self.faults.buffer] if checks else []
        last_check = self.checks_first(steps, program) if checks and not self.request.poison else None
        plan_traced(steps, with_fusion(steps, program, buffers))
        if checks and self.request.poison:
            with steps.only_if(self.faults.buffer):
                steps.fill_each("poison", {buffer: poison_of(buffer) for buffer in buffers})
        inputs = [self.tensors.get(slot) for slot in self.layouts]
        faults = self.faults if checks and not self.request.poison else None
        buffers, finished = list(holders.values()), steps.finished()
        safe = self.safe_overwrites(overwrites, finished)
        launcher = Launcher(self.request.kernel, self.target, finished, inputs, buffers, faults, last_check)
        self.check_allocation(launcher.workspace, launcher.scratch)
        for loop in launcher.replayed:
            steps.record("loop_graphs", loop)
        formats = tuple(map(described_output, outputs))
        arrays = [*buffers, *launcher.scratch]
        launch = partial(launcher.launch, launcher.offsets, launcher.constants)
        complaint, fired = partial(lack_of_memory, self.request, arrays), tuple(steps.fired)
        plan = Plan(formats, launcher.workspace, launch, launcher.describe, fired, launcher.steps, complaint, safe)
        return plan, launcher, arrays

    def checks_first(self, steps: StepList, program: Sequence[Traced]) -> Step | None:
        """The last step that the host must wait for, if the checks run first."""
        arguments = {tensor.buffer for tensor in self.tensors.values() if tensor.given and tensor.buffer}
        if self.target.has_host_memory or not plan_checks_first(steps, program, arguments):
            return None
        return steps.steps[-1] if steps.steps else None

    def overwrites(self, outputs: Mapping[str, Buffer]) -> dict[tuple[str, str], Overwrite]:
        """The buffers of the request's. An input that the program never names has none."""
        asked = self.request.overwrites if self.target.switches.allows("overwrite_inputs") else ()
        given = {slot: tensor.buffer for slot, tensor in self.tensors.items() if tensor.given}
        return {(out, slot): (outputs[out], given.get(slot) or Buffer(slot, "bool", 0, -1)) for out, slot in asked}

    @staticmethod
    def safe_overwrites(
        overwrites: Mapping[tuple[str, str], Overwrite], steps: Sequence[Step]
    ) -> tuple[tuple[str, str], ...]:
        """An output that is passed as several inputs must be safe for them all."""
        refused = {out for (out, _), buffers in overwrites.items() if not is_safe(steps, *buffers)}
        return tuple(pair for pair in overwrites if pair[0] not in refused)

    def check_allocation(self, nbytes: int, buffers: Sequence[Buffer]) -> None:
        """CuPy lets the size of such an array wrap around, and allocates what is left of it."""
        if nbytes >= 2**63:
            raise MemoryError(lack_of_memory(self.request, buffers))

    def live_program(self) -> list[Traced]:
        return live_part(self.program, {buffer for slot in self.wanted if (buffer := self.output(slot).buffer)})

    def live_nests(self) -> list[Nest]:
        return [nest for nest, _ in nests_in(self.live_program())]

    def buffers_of(self, slots: Collection[str]) -> list[Buffer]:
        return [buffer for slot in slots if (buffer := self.tensors[slot].buffer)]

    def needed_exactly(self) -> set[str]:
        """Once one result is computed again, the others may be needed for it."""
        effects = effects_of(self.live_program()) if self.rounded else []
        are_factors = all(is_only_a_factor(buffer, effects) for buffer in self.buffers_of(self.rounded))
        return set() if are_factors else set(self.rounded)

    def stale_residuals(self) -> set[str]:
        """All, if one may follow from a result that is now rounded or computed again, and must fit it."""
        redone = [slot for slot, one in self.tensors.items() if slot in self.layouts and not one.given]
        changed, given = [*redone, *self.rounded], {*self.residuals, *self.rounded}

        def are_stale(slots: Collection[str]) -> bool:
            return bool(slots) and must_fit(self.live_program(), self.buffers_of(changed), self.buffers_of(slots))

        if not changed or not are_stale(self.residuals):
            return set()
        whole = traced(self.request, self.target, {*given, *redone})
        later = written_since(whole.program, whole.buffers_of(changed))
        return given if are_stale([slot for slot in self.residuals if whole.tensors[slot].buffer in later]) else set()

    def better_copied(self) -> set[str]:
        if not (transposed := list(filter(is_transposed, self.tensors.values()))):
            return set()
        return often_read_transposed(transposed, self.live_nests(), self.target)


def poison_of(buffer: Buffer) -> float:
    return math.nan if "float" in buffer.dtype else 0 if buffer.dtype == "bool" else -1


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
