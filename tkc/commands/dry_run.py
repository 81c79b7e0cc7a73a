"""Plans a kernel's calls from shapes alone, and lowers their routines. It needs no data and no GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tkc.runtime.call.binding import BoundTask, Operand, dense_operand
from tkc.runtime.call.derivatives import backward_task, choose_wrt, forward_tasks, saving_task
from tkc.runtime.call.signature import Declaration, KernelTask, Settings
from tkc.runtime.cpu.target import host_cpu
from tkc.runtime.cuda.device import GpuProperties
from tkc.runtime.cuda.target import CudaTarget
from tkc.runtime.debug import Switches
from tkc.runtime.graph.nodes import Nest
from tkc.runtime.interface import Plan, Request
from tkc.runtime.loops.instructions import Routine
from tkc.runtime.plan.fingerprint import fingerprint
from tkc.runtime.plan.launcher import lower_verified
from tkc.runtime.plan.planner import make_plan, traced
from tkc.runtime.process_state import planning_context
from tkc.runtime.schedule.launches import Launch, leaf_steps
from tkc.runtime.schedule.target import Target
from tkc.runtime.tuning import CUDA_TUNING

H100 = GpuProperties(multiprocessors=132, capability=(9, 0), shared_bytes=227 * 1024)


class Call(NamedTuple):
    request: Request
    plan: Plan


class Plans(NamedTuple):
    value: Plan
    saving: Plan | None = None  # the value, with what the gradients will read
    gradients: Plan | None = None  # for dense cotangents


def assumed_target(device: str) -> Target:
    """This machine's CPU, or an H100."""
    switches = Switches.from_environment()
    return host_cpu(switches) if device == "cpu" else CudaTarget(CUDA_TUNING, switches, H100)


def calls_of(
    declaration: Declaration, operands: Sequence[Operand], sizes: Mapping[str, int], target: Target
) -> dict[str, Call]:
    """By the names of `Plans`. `sizes` has at least the `int` arguments. The last two are those of `vjp`."""

    def planned(task: KernelTask, values: Sequence[Operand]) -> Call:
        request = BoundTask(task, values).request(task.skips_wait_on(target.name))
        return Call(request, make_plan(request, target))

    settings = Settings(tuple(sizes[name] for name in declaration.integers))
    calls = {"value": planned(declaration.plain_call._replace(settings=settings), operands)}
    wrt = choose_wrt(declaration, None)
    if not wrt or not declaration.definition.backward:
        return calls
    forward, _ = forward_tasks(declaration, settings, wrt, True)
    saving, residual_places, _ = saving_task(forward, wrt, True)
    calls["saving"] = planned(saving, operands)
    outputs = [dense_operand(dtype, shape, target.name) for shape, dtype in calls["saving"].plan.outputs]
    added = [outputs[place] for place in (*residual_places, *map(saving.outputs.index, declaration.float_results))]
    calls["gradients"] = planned(backward_task(forward, wrt, declaration.float_results), [*operands, *added])
    return calls


def plans_of(declaration: Declaration, operands: Sequence[Operand], sizes: Mapping[str, int], target: Target) -> Plans:
    return Plans(**{name: call.plan for name, call in calls_of(declaration, operands, sizes, target).items()})


def traced_nests(request: Request, target: Target) -> list[Nest]:
    """Those that the request's outputs need, before any pass."""
    with planning_context():
        return traced(request, target).live_nests()


def launches_of(plan: Plan) -> Iterator[Launch]:
    return (step for step in leaf_steps(plan.steps) if isinstance(step, Launch))


def routine_of(launch: Launch, target: Target) -> Routine:
    return lower_verified(target, launch.nest, fingerprint(launch.nest)[1])
