"""A cut across reducers that more work follows, as two calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .cutting import CutCall, DistributedLibrary, shifts_of
from .declaration import Declaration, KernelTask
from .interface import SizeCut


def run_stages(library: DistributedLibrary, call: CutCall, cut: SizeCut) -> Sequence[Any]:
    """Merges the reducers' states, then runs what follows them, once. Gradients go through both in reverse."""
    task, binding = call.task, call.bound.binding
    before, after = task.declaration.stages[cut.size]
    known = dict(call.inputs)

    def run_stage(stage: Declaration, outputs: Sequence[str], cotangents: Mapping[str, Any]) -> dict[str, Any]:
        settings = task.settings._replace(integers=tuple(binding.sizes[name] for name in stage.integers))
        staged = KernelTask(stage, settings, "backward" if cotangents else "forward", (*outputs,), (*cotangents,))
        values = [*(known[name] for name in stage.operands), *cotangents.values()]
        return dict(zip(outputs, library.run(staged, values) if outputs else (), strict=True))

    for name, state in run_stage(before, tuple(before.results), {}).items():
        is_generic = before.results[name].type in ("real", "complex")
        known[name] = library.cast(state, call.widened(library.outline(state).dtype)) if is_generic else state
    cotangents = {slot: call.inputs[slot] for slot in task.extras}
    if task.program == "forward":
        return list(run_stage(after, task.outputs, {}).values())
    shifts = {shift for own in before.definition.cuts for shift in shifts_of(own).values()}
    varying = [name for name in before.results if name not in shifts]  # a logsumexp's gradient goes through its rest
    wanted = [*task.outputs, *(f"grad:{name}" for name in varying)]
    late = run_stage(after, [slot for slot in wanted if slot.removeprefix("grad:") in after.arguments], cotangents)
    states = {f"cot:{name}": late[f"grad:{name}"] for name in varying}
    early = run_stage(before, [slot for slot in task.outputs if slot.removeprefix("grad:") in before.arguments], states)
    found = early | late | {slot: early[slot] + late[slot] for slot in early if slot in late}
    return [found[slot] for slot in task.outputs]
