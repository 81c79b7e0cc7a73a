"""Plans a kernel's calls from shapes alone, and lowers their routines. It needs no data and no GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tkc.runtime.call.binding import BoundTask, Operand, dense_operand
from tkc.runtime.call.derivatives import backward_task, choose_wrt, forward_tasks, residual_slots
from tkc.runtime.call.signature import Declaration, Settings
from tkc.runtime.cpu.target import host_cpu
from tkc.runtime.cuda.device import GpuProperties
from tkc.runtime.cuda.target import CudaTarget
from tkc.runtime.debug import Switches
from tkc.runtime.interface import Plan
from tkc.runtime.loops.instructions import Routine
from tkc.runtime.plan.fingerprint import fingerprint
from tkc.runtime.plan.launcher import lower_verified
from tkc.runtime.plan.planner import make_plan
from tkc.runtime.schedule.launches import Launch, leaf_steps
from tkc.runtime.schedule.target import Target
from tkc.runtime.tuning import CUDA_TUNING

H100 = GpuProperties(multiprocessors=132, capability=(9, 0))


class Plans(NamedTuple):
    value: Plan
    saving: Plan | None = None  # the value, with what the gradients will read
    gradients: Plan | None = None  # for dense cotangents


def assumed_target(device: str) -> Target:
    """This machine's CPU, or an H100."""
    switches = Switches.from_environment()
    return host_cpu(switches) if device == "cpu" else CudaTarget(CUDA_TUNING, switches, H100)


def plans_of(declaration: Declaration, operands: Sequence[Operand], sizes: Mapping[str, int], target: Target) -> Plans:
    """`sizes` has at least the `int` arguments. The gradients are those that `vjp` gives by default."""
    settings = Settings(tuple(sizes[name] for name in declaration.integers))
    value = make_plan(BoundTask(declaration.plain_call._replace(settings=settings), operands).request(), target)
    wrt = choose_wrt(declaration, None)
    if not wrt or not declaration.definition.backward:
        return Plans(value)
    forward, _ = forward_tasks(declaration, settings, wrt, True)
    saving = make_plan(BoundTask(forward, operands).request(), target)
    outputs = {
        slot: dense_operand(dtype, shape, target.name)
        for slot, (shape, dtype) in zip(forward.outputs, saving.outputs, strict=True)
    }
    added = [outputs[slot] for slot in (*residual_slots(declaration, False, wrt), *declaration.float_results)]
    backward = BoundTask(backward_task(forward, wrt, declaration.float_results), [*operands, *added])
    return Plans(value, saving, make_plan(backward.request(), target))


def launches_of(plan: Plan) -> Iterator[Launch]:
    return (step for step in leaf_steps(plan.steps) if isinstance(step, Launch))


def routine_of(launch: Launch, target: Target) -> Routine:
    return lower_verified(target, launch.nest, fingerprint(launch.nest)[1])
