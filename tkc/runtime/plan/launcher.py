"""Carries out a plan's steps, and compiles each routine when it is first needed."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from ..graph.evaluation import Evaluation
from ..graph.nodes import TRUE, Buffer, Node
from ..loops.instructions import Routine
from ..process_state import planning_context
from ..schedule.launches import Gemm, Launch, Matrix, Repeat, Step, TiledNest, leaf_steps
from ..schedule.target import Run, Target
from ..sizes.symbolic import formula_of, present
from ..trace.tracer import FAULT_RECORD, Faults, Tensor
from .fingerprint import fingerprint
from .host_values import evaluator
from .native_loops import Action, NativeLoop, NestAction
from .workspace import join_swapped, lay_out, lifetimes


def lower_verified(target: Target, nest: TiledNest, parameters: Sequence[Buffer | Node]) -> Routine:
    with planning_context():
        routine = target.lower(nest, parameters)
        if target.switches.debug:
            from ..loops.verify import verify_routine

            verify_routine(routine)
    return routine


class Launcher:
    """A launch extends the caller's values to a table, from which each step picks its parameters.

    All that depends on the sizes lies in `offsets` and `constants`, so other values of those serve other sizes.
    """

    def __init__(
        self,
        kernel: str,
        target: Target,
        steps: list[Step],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Buffer],
        faults: Faults | None,
        last_check: Step | None = None,
    ) -> None:
        """After the step `last_check`, no new fault can be found."""
        self.kernel, self.target, self.steps, self.faults = kernel, target, steps, faults
        self.places: dict[Any, int] = {}
        for place, tensor in enumerate(inputs):
            if tensor and tensor.given:
                self.places[tensor.buffer or (tensor.slot, 0)] = place
        self.places |= {buffer: len(inputs) + place for place, buffer in enumerate(outputs)}
        spans, end = lifetimes(steps)
        join_swapped(spans, steps)
        if faults:
            spans[faults.buffer] = (0, end)
        self.blas_workspaces: dict[int, Buffer] = {}  # by the identity of the step
        for position, step in enumerate(leaf_steps(steps)):
            if isinstance(step, Gemm) and (buffer := target.blas_workspace(step)):
                buffer = self.blas_workspaces.setdefault(id(step), buffer)
                spans[buffer] = spans.get(buffer, (position,))[0], position
        offsets, self.workspace = lay_out({buffer: span for buffer, span in spans.items() if buffer not in self.places})
        self.scratch, self.offsets = list(offsets), list(offsets.values())
        self.complex_numbers = [place for place, t in enumerate(inputs) if t and t.by_value and t.parts == 2]
        derived = [*offsets, *((inputs[place].slot, 1) for place in self.complex_numbers)]  # type: ignore[union-attr]
        self.first_constant = len(inputs) + len(outputs) + 1 + len(derived)
        self.places |= {key: len(inputs) + len(outputs) + 1 + place for place, key in enumerate(derived)}
        self.constants: list[int] = []
        self.replayed: list[str] = []  # the loops that may become graphs
        self.routines: list[tuple[str, Sequence[int], bool]] = []  # the key of each, its places, and `parallel`
        self.extents = [self.place_of(extent) for _, extent in faults.sites] if faults else []
        actions = [self.action(step) for step in steps]
        cut = next((place for place, step in enumerate(steps, 1) if step is last_check), len(steps))
        self.actions, self.unawaited = actions[:cut], actions[cut:]

    def place_of(self, parameter: Buffer | Node | int) -> int:
        if isinstance(parameter, Node):
            key = parameter.detail if parameter.op == "scalar" else parameter
        else:
            key = formula_of(parameter)
        if key not in self.places:
            assert not isinstance(parameter, Buffer)
            self.places[key] = self.first_constant + len(self.constants)
            self.constants.append(parameter.low if isinstance(parameter, Node) else parameter)
        return self.places[key]

    def launch(self, offsets: list[int], constants: list[int], values: list[Any], stream: int) -> None:
        workspace = values[-1]
        table = values + [workspace + offset for offset in offsets] if offsets else values[:]
        for place in self.complex_numbers:
            table.append(table[place].imag)
            table[place] = table[place].real
        table += constants
        for action in self.actions:
            action(table, stream)
        if faults := self.faults:
            wait = self.target.read(table[self.places[faults.buffer]], faults.buffer.last + 1, stream)
            try:
                for action in self.unawaited:
                    action(table, stream)
            finally:
                record = wait()
            self.raise_fault(faults, record, table)

    def action(self, step: Step) -> Action:
        if isinstance(step, Gemm):
            return self.gemm_action(step)
        if isinstance(step, Launch):
            return self.nest_action(step).run
        loop = NativeLoop(self, step)
        self.replayed += [step.note] if loop.replays else []
        return loop

    def nest_action(self, step: Launch) -> NestAction:
        key, parameters = fingerprint(step.nest)
        places = list(map(self.place_of, (step.blocks, *parameters)))
        self.routines.append((key, places, step.parallel))
        pick = itemgetter(*places) if len(places) > 1 else lambda table: [table[place] for place in places]
        run: Any = None

        # The host tests the flag, unless the routine does so itself.
        flag = self.place_of(step.gate) if step.gate and step.nest.gate is TRUE else None

        def launch(table: list[Any], stream: int) -> None:
            nonlocal run
            if flag is not None and not ctypes.c_int64.from_address(table[flag]).value:
                return
            if run is None:
                run = self.load(step, key, parameters)
            run(stream, *pick(table))

        def record(table: list[Any], destination: Any) -> bytes | None:
            nonlocal run
            if run is None:
                run = self.load(step, key, parameters)
            return run.record(destination, *pick(table)) if hasattr(run, "record") else None

        return NestAction(launch, places[1:], record)

    def load(self, step: Launch, key: str, parameters: Sequence[Buffer | Node]) -> Run:
        start, target, how = time.perf_counter(), self.target, "found compiled"

        def lower() -> Routine:
            nonlocal how
            how = "compiled"
            # The key has all that the code depends on, so the sizes of any call of the class will do.
            return lower_verified(target, *Evaluation(present).of((step.nest, parameters)))

        with planning_context():
            run = target.load(step, key, lower)
        target.switches.log(f"{step.nest.name}: {how} for {target.name} in {time.perf_counter() - start:.3f} s")
        return run

    def gemm_action(self, step: Gemm) -> Action:
        extents = itemgetter(*map(self.place_of, step.extents))
        operands = [
            (self.address_finder(matrix), self.place_of(matrix.leading), self.place_of(matrix.batch_stride))
            for matrix in (step.a, step.b, step.c)
        ]
        dtype = step.c.buffer.dtype if step.parts == 1 else f"complex{16 * step.c.buffer.itemsize}"
        is_half = step.a.buffer.itemsize == 2
        gemm = self.target.half_gemm if is_half else self.target.gemm
        head = ((step.a.buffer.dtype, dtype) if is_half else dtype, step.a.operation, step.b.operation)
        workspace = self.blas_workspaces.get(id(step))
        room = self.place_of(workspace.nbytes if workspace else 0)

        def multiply(table: list[Any], stream: int) -> None:
            a, b, c = ((address(table), table[leading], table[stride]) for address, leading, stride in operands)
            place = stream, table[self.places[workspace]] if workspace else 0, table[room]
            *sides, batch = extents(table)
            gemm(place, *head, *sides, *a, *b, float(step.accumulates), *c, batch)

        return multiply

    def address_finder(self, matrix: Matrix) -> Callable[[list[Any]], int]:
        base, start, size = self.place_of(matrix.buffer), evaluator(matrix.start, self.place_of), matrix.buffer.itemsize
        return lambda table: table[base] + start(table) * size

    def raise_fault(self, faults: Faults, record: Sequence[int], table: list[Any]) -> None:
        for number in range(len(faults.sites) if record[0] else 0):
            failed, highest, lowest = record[1 + FAULT_RECORD * number : 1 + FAULT_RECORD * (number + 1)]
            if failed:
                raise faults.error(self.kernel, number, lowest or highest, table[self.extents[number]])

    def describe(self) -> list[str]:
        return [line for step in self.steps for line in described(step)]


def described(step: Step) -> list[str]:
    if isinstance(step, Repeat):
        inner = [f"    {line}" for inner in step.steps for line in described(inner)]
        turns = step.turns
        is_exact = not turns or (not turns.flag and all(end.low == end.high for end in (turns.start, turns.stop)))
        swaps = (
            f", and then {', '.join(buffer.name for buffer in turns.rotation)} swap" if turns and turns.rotation else ""
        )
        count = step.counter.high + 1 - step.counter.low
        return [f"{'' if is_exact else 'up to '}{count} times, for {step.note}{swaps}:", *inner]
    if isinstance(step, Gemm):
        m, n, k, batch = step.extents
        return [f"{step.name}: BLAS, {batch} of {n} x {k} times {k} x {m} (a large sum of products)"]
    return [f"{step.nest.name}{' if flagged' if step.gate else ''}: {step.note}"]
