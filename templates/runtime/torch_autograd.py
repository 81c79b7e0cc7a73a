"""Tasks as differentiable PyTorch functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .declaration import KernelTask


class TaskHandle:
    """A task and the outputs to keep for its gradients. It is no tuple, as torch.func would take that apart."""

    __slots__ = ("kept", "task")

    def __init__(self, task: KernelTask, kept: tuple[str, ...]) -> None:
        self.task = task
        self.kept = kept


def autograd_functions(library: Any) -> tuple[Any, Any]:
    """A function that is quick to call, and one that also works under torch.func."""
    torch = library.torch
    function_type: Any = torch.autograd.Function

    def remember(context: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        handle, *values = inputs
        task = handle.task
        tensors = [value if isinstance(value, torch.Tensor) else None for value in values]
        context.handle = handle
        context.numbers = [None if tensor is not None else value for tensor, value in zip(tensors, values, strict=True)]
        tensors += [outputs[task.outputs.index(slot)] for slot in handle.kept]
        context.save_for_backward(*tensors)
        if torch.autograd.forward_ad._current_level >= 0:
            context.save_for_forward(*tensors[: len(values)])
        context.set_materialize_grads(False)
        differentiable = task.differentiable_outputs
        if len(differentiable) < len(outputs):
            pairs = zip(task.outputs, outputs, strict=True)
            context.mark_non_differentiable(*[output for slot, output in pairs if slot not in differentiable])

    def recall(context: Any) -> tuple[KernelTask, dict[str, Any], dict[str, Any]]:
        """The task, its inputs and its residuals."""
        task, saved = context.handle.task, context.saved_tensors
        task.declaration.require_order(1)
        given = zip(task.inputs, context.numbers, saved, strict=False)
        inputs = {slot: number if tensor is None else tensor for slot, number, tensor in given}
        return task, inputs, dict(zip(context.handle.kept, saved[len(inputs) :], strict=False))

    class KernelFunction(function_type):
        @staticmethod
        def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
            outputs = tuple(library.compute(inputs[0].task, inputs[1:]))
            remember(context, inputs, outputs)
            return outputs

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
            task, inputs, residuals = recall(context)
            from .derivative_rules import differentiable_inputs, pull_back

            needed = [slot for slot, needs in zip(inputs, context.needs_input_grad[1:], strict=True) if needs]
            wanted = differentiable_inputs(task, tuple(needed))
            given = {slot: value for slot, value in zip(task.outputs, cotangents, strict=True) if value is not None}
            gradients = pull_back(library, task, inputs, residuals, given, wanted) if given and wanted else {}
            return None, *map(gradients.get, inputs)

        @staticmethod
        def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
            if not context.handle.task.differentiable_outputs:
                return (None,) * len(context.handle.task.outputs)
            task, inputs, _residuals = recall(context)
            from .derivative_rules import differentiable_inputs, push_forward

            given = {slot: value for slot, value in zip(inputs, tangents, strict=True) if value is not None}
            given = {slot: given[slot] for slot in differentiable_inputs(task, tuple(given))}
            return tuple(map(push_forward(library, task, inputs, given).get, task.outputs))

    class TransformableKernelFunction(KernelFunction):
        @staticmethod
        def forward(*inputs: Any) -> tuple[Any, ...]:
            return tuple(library.compute(inputs[0].task, inputs[1:]))

        setup_context = staticmethod(remember)

        @staticmethod
        def vmap(_: Any, axes: Sequence[int | None], handle: TaskHandle, *values: Any) -> tuple[Any, ...]:
            outputs = tuple(library.run_mapped(handle.task, values, axes[1:]))
            return outputs, (0,) * len(outputs)

    return KernelFunction, TransformableKernelFunction
