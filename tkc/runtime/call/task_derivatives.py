"""The derivatives of tasks, as further tasks. PyTorch and JAX both build on these.

A backward task computes what the adjoint kernel does, and is differentiated as that kernel: its residuals are
a shortcut, and have no derivative of their own. Complex gradients follow PyTorch's convention.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .derivatives import adjoint_names, residual_slots
from .framework import Framework
from .signature import DISCRETE_TYPES, KernelTask, memoized

BySlot = Mapping[str, Any]


@memoized
def differentiable_inputs(task: KernelTask, slots: tuple[str, ...]) -> tuple[str, ...]:
    floats = {argument.name for argument in task.definition.arguments if argument.type not in DISCRETE_TYPES}
    return tuple(slot for slot in slots if slot in floats or slot.startswith(("cot:", "tan:")))


def inputs_beyond_order(task: KernelTask, slots: tuple[str, ...]) -> tuple[str, ...]:
    """A derivative of the highest compiled order can be differentiated only in its cotangents or tangents."""
    is_highest = task.of_adjoint or task.definition.adjoint is None
    if task.program not in ("backward", "tangent") or not is_highest:
        return ()
    return tuple(slot for slot in differentiable_inputs(task, slots) if not slot.startswith(("cot:", "tan:")))


def needs_only_linearity(task: KernelTask, slots: Iterable[str]) -> bool:
    """A backward task is linear in its cotangents, so its derivatives in those need no further order."""
    return task.definition.tangent is not None and all(slot.startswith("cot:") for slot in slots)


@memoized
def with_residuals(task: KernelTask, wanted: tuple[str, ...], saved: bool = True) -> tuple[KernelTask, tuple[str, ...]]:
    """The task with the further outputs that the gradients of `wanted` will read, and all that they will read."""
    if task.program != "forward" or task.of_adjoint or task.definition.backward is None:
        return task, ()
    slots = residual_slots(task.declaration, False, differentiable_inputs(task, wanted))
    slots = tuple(slot for slot in slots if saved or not slot.startswith("saved:"))
    return task._replace(outputs=tuple(dict.fromkeys(task.outputs + slots))), slots


@memoized
def missing_residuals(task: KernelTask) -> KernelTask | None:
    """For a backward task that lacks some residuals, the forward task that computes them."""
    wrt = tuple(slot.removeprefix("grad:") for slot in task.outputs)
    missing = tuple(slot for slot in residual_slots(task.declaration, task.of_adjoint, wrt) if slot not in task.extras)
    arguments = {argument.name for argument in task.definition.arguments}
    extras = tuple(slot for slot in task.extras if slot in arguments)
    mapped = tuple(slot for slot in task.mapped if slot in arguments)
    return task._replace(program="forward", outputs=missing, extras=extras, mapped=mapped) if missing else None


def complete_backward(run: Any, task: KernelTask, values: Sequence[Any]) -> tuple[KernelTask, Sequence[Any]]:
    """Computes the residuals that were not kept."""
    forward = missing_residuals(task)
    if forward is None:
        return task, values
    residuals = run(forward, values[: len(forward.inputs)])
    mapped = task.mapped + (forward.outputs if forward.mapped else ())
    return task._replace(extras=task.extras + forward.outputs, mapped=mapped), [*values, *residuals]


def extend_task(
    task: KernelTask, inputs: BySlot, program: str, outputs: Sequence[str], added: BySlot, mapped: Sequence[str]
) -> tuple[KernelTask, dict[str, Any]]:
    """Another program of the same kernel, on the same arguments and the `added` values."""
    arguments = {argument.name for argument in task.definition.arguments}
    values = {**{slot: value for slot, value in inputs.items() if slot in arguments}, **added}
    extras = tuple(values)[len(task.declaration.operands) :]
    mapped = (*(slot for slot in task.mapped if slot in arguments), *mapped)
    return KernelTask(task.declaration, task.settings, program, tuple(outputs), extras, task.of_adjoint, mapped), values


def as_adjoint(task: KernelTask, inputs: BySlot) -> tuple[KernelTask, dict[str, Any], dict[str, str]]:
    """A backward task as the adjoint kernel's forward task: it, its inputs, and the new name of each slot."""
    declaration = task.declaration
    declaration.require_order(2 + task.of_adjoint)
    cotangents, gradients = adjoint_names(declaration)
    renamed = {name: name for name in declaration.operands}
    renamed |= {f"cot:{result}": name for result, name in cotangents.items()}
    values = {new: inputs.get(old, 0.0) for old, new in renamed.items()}
    mapped = tuple(renamed[slot] for slot in task.mapped if slot in renamed)
    renamed |= {f"grad:{argument}": name for argument, name in gradients.items()}
    outputs = tuple(renamed[slot] for slot in task.outputs)
    adjoint = KernelTask(declaration, task.settings, "forward", outputs, tuple(cotangents.values()), True, mapped)
    return adjoint, values, renamed


def push_forward(library: Framework, task: KernelTask, inputs: BySlot, tangents: BySlot) -> dict[str, Any]:
    """The tangents of the differentiable outputs, from those of some differentiable inputs."""
    if task.program == "backward" and needs_only_linearity(task, tangents):
        mapped = [slot for slot in tangents if slot in task.mapped]
        derived, values = extend_task(task, inputs, "backward", task.outputs, tangents, mapped)
        return dict(zip(task.outputs, library.run(derived, list(values.values())), strict=True))
    if task.program == "backward":
        adjoint, values, renamed = as_adjoint(task, inputs)
        found = push_forward(library, adjoint, values, {renamed[slot]: value for slot, value in tangents.items()})
        return {slot: found[renamed[slot]] for slot in task.outputs}
    task.declaration.require_order(3 if task.program == "curvature" else 1 + task.of_adjoint)
    if task.program == "forward":
        outputs = task.differentiable_outputs
        added = {f"tan:{slot}": value for slot, value in tangents.items()}
        mapped = [f"tan:{slot}" for slot in tangents if slot in task.mapped]
        derived, values = extend_task(task, inputs, "tangent", [f"tan:{slot}" for slot in outputs], added, mapped)
    elif all(slot.startswith("tan:") for slot in tangents):
        outputs = task.outputs
        mapped = [slot for slot in tangents if slot in task.mapped]
        derived, values = extend_task(task, inputs, "tangent", outputs, tangents, mapped)
    else:
        task.declaration.require_order(2 + task.of_adjoint)
        outputs = task.outputs
        added = {slot: inputs[slot] for slot in task.extras} | {f"tan:of:{s}": value for s, value in tangents.items()}
        mapped = [slot for slot in added if slot.removeprefix("tan:of:") in task.mapped]
        derived, values = extend_task(task, inputs, "curvature", [f"tan:of:{slot}" for slot in outputs], added, mapped)
    return dict(zip(outputs, library.run(derived, list(values.values())) if outputs else (), strict=True))


def pull_back(
    library: Framework, task: KernelTask, inputs: BySlot, residuals: BySlot, cotangents: BySlot, wanted: Sequence[str]
) -> dict[str, Any]:
    """The gradients of the `wanted` inputs, from the cotangents of some differentiable outputs."""
    if task.program == "backward" and needs_only_linearity(task, wanted):
        return transposed_backward(library, task, inputs, cotangents, wanted)
    if task.program == "backward":
        adjoint, values, renamed = as_adjoint(task, inputs)
        cotangents = {renamed[slot]: value for slot, value in cotangents.items()}
        found = pull_back(library, adjoint, values, {}, cotangents, [renamed[slot] for slot in wanted])
        return {slot: found[renamed[slot]] for slot in wanted}
    task.declaration.require_order(3 if task.program == "curvature" else 1 + task.of_adjoint)
    added = {**residuals, **{f"cot:{slot.removeprefix('tan:')}": value for slot, value in cotangents.items()}}
    mapped = list(added) if task.mapped else []

    linear = [slot for slot in wanted if task.program == "forward" or slot.startswith("tan:")]
    found = {}
    if linear:
        outputs = [f"grad:{slot.removeprefix('tan:')}" for slot in linear]
        backward, values = extend_task(task, inputs, "backward", outputs, added, mapped)
        found = dict(zip(linear, library.run(backward, list(values.values())), strict=True))

    # The gradient of a tangent is the tangent of a gradient, since the Hessian is symmetric.
    curved = [slot for slot in wanted if slot not in linear]
    if curved:
        found |= gradient_of_tangent(library, task, inputs, added, curved)
    return {slot: fit_gradient(library, found[slot], inputs[slot], slot in task.mapped) for slot in wanted}


def transposed_backward(
    library: Framework, task: KernelTask, inputs: BySlot, cotangents: BySlot, wanted: Sequence[str]
) -> dict[str, Any]:
    """The gradients of a backward task's cotangents, which are the tangents of the results."""
    tangents = {f"tan:{slot.removeprefix('grad:')}": value for slot, value in cotangents.items()}
    outputs = [f"tan:{slot.removeprefix('cot:')}" for slot in wanted]
    derived, values = extend_task(task, inputs, "tangent", outputs, tangents, list(tangents) if task.mapped else [])
    found = zip(wanted, library.run(derived, list(values.values())), strict=True)
    return {slot: fit_gradient(library, slope, inputs[slot], slot in task.mapped) for slot, slope in found}


def gradient_of_tangent(
    library: Framework, task: KernelTask, inputs: BySlot, cotangents: BySlot, wanted: Sequence[str]
) -> dict[str, Any]:
    mapped = list(cotangents) if task.mapped else []
    backward, values = extend_task(task, inputs, "backward", [f"grad:{slot}" for slot in wanted], cotangents, mapped)
    adjoint, values, _ = as_adjoint(backward, values)
    tangents = {slot: value for slot, value in inputs.items() if slot.startswith("tan:")}
    outputs = [f"tan:{slot}" for slot in adjoint.outputs]
    mapped = [slot for slot in tangents if slot in task.mapped]
    product, values = extend_task(adjoint, values, "tangent", outputs, tangents, mapped)
    return dict(zip(wanted, library.run(product, list(values.values())), strict=True))


def fit_gradient(library: Framework, gradient: Any, value: Any, mapped: bool) -> Any:
    """Sums over the axes along which the value was broadcast, a batch that shared it included."""
    if gradient.shape != value.shape:
        leading = tuple(value.shape[:1]) if mapped else ()
        shape = (*leading, *[1] * (gradient.ndim - value.ndim), *value.shape[len(leading) :])
        axes = tuple(axis for axis, extent in enumerate(shape) if extent != gradient.shape[axis])
        gradient = (gradient.sum(axes) if axes else gradient).reshape(value.shape)
    return gradient if gradient.dtype == value.dtype else library.cast(gradient, value.dtype)
