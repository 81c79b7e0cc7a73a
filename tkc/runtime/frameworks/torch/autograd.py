"""Tasks as differentiable PyTorch functions."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from ...call.signature import KernelTask, memoized
from ...call.task_derivatives import differentiable_inputs, inputs_beyond_order, pull_back, push_forward, with_residuals
from .dynamo import run_while_tracing, without_symbols

HANDLE_NUMBERS = itertools.count()
HANDLES_BY_KEY: weakref.WeakValueDictionary[str, TaskHandle] = weakref.WeakValueDictionary()


class TaskHandle:
    """A task and the outputs to keep for its gradients. It is no tuple, as torch.func would take that apart."""

    def __init__(self, task: KernelTask, kept: tuple[str, ...], barred: tuple[str, ...]) -> None:
        self.task = task
        self.kept = kept
        self.barred = barred  # the inputs whose gradients are beyond the compiled order, and have a barrier
        self.key = str(next(HANDLE_NUMBERS))  # stands for the handle in a graph of compiled autograd
        HANDLES_BY_KEY[self.key] = self


@memoized
def handle_of(task: KernelTask, wanted: tuple[str, ...], saved: bool, with_barriers: bool) -> TaskHandle:
    """`wanted` are the inputs that require gradients. Without `saved`, no residuals are kept but results."""
    if not wanted or task.declaration.definition.backward is None:
        return TaskHandle(task, (), ())
    return TaskHandle(*with_residuals(task, wanted, saved), inputs_beyond_order(task, wanted) if with_barriers else ())


def barrier_function(torch: Any) -> Any:
    """The identity, whose derivative is an error.

    A backward function cannot tell which of its gradients the engine will use. Where it cannot compute some, it leaves
    them out, and this node raises if they are needed. The double-backward trick needs only the linear ones.
    """
    function_type: Any = torch.autograd.Function

    class BeyondCompiledOrder(function_type):
        @staticmethod
        def forward(context: Any, handle: TaskHandle, tensor: Any) -> Any:
            context.task = handle.task
            context.set_materialize_grads(False)
            return tensor.detach()

        @staticmethod
        def backward(context: Any, *_: Any) -> None:
            context.task.declaration.require_order(2 + context.task.of_adjoint)

        jvp = backward

    return BeyondCompiledOrder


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
        if library.internals.may_be_in_forward_mode():
            context.save_for_forward(*tensors[: len(values)])
        context.set_materialize_grads(False)
        differentiable = task.differentiable_outputs
        if len(differentiable) < len(outputs):
            pairs = zip(task.outputs, outputs, strict=True)
            context.mark_non_differentiable(*[output for slot, output in pairs if slot not in differentiable])

    def recall(task: KernelTask, numbers: Sequence[Any], saved: Sequence[Any]) -> dict[str, Any]:
        """The task's inputs."""
        task.declaration.require_order(1)
        given = zip(task.inputs, numbers, saved, strict=False)
        return {slot: number if tensor is None else tensor for slot, number, tensor in given}

    def gradients(key: str, numbers: Any, saved: Any, needs: Sequence[bool], cotangents: Any) -> tuple[Any, ...]:
        handle = HANDLES_BY_KEY[key]
        task = handle.task
        inputs = recall(task, numbers, saved)
        residuals = dict(zip(handle.kept, saved[len(inputs) :], strict=False))
        needed = [slot for slot, need in zip(inputs, needs[1:], strict=True) if need and slot not in handle.barred]
        wanted = differentiable_inputs(task, tuple(needed))
        given = {slot: value for slot, value in zip(task.outputs, cotangents, strict=True) if value is not None}
        groups: list[Sequence[str]] = [wanted]
        if task.program == "backward" and torch.is_grad_enabled():  # apart, the linear ones are of a lower order
            groups = [[slot for slot in wanted if slot.startswith("cot:") is is_linear] for is_linear in (True, False)]
        found: dict[str, Any] = {}
        for group in groups:
            if given and group:
                found |= pull_back(library, task, inputs, residuals, given, group)
        return None, *map(found.get, inputs)

    def gradients_node(key: str, numbers: Any, *rest: Any) -> tuple[Any, ...]:
        return gradients(key, without_symbols(torch, numbers), *rest)

    @run_while_tracing
    def allow_node() -> bool:
        torch.compiler.allow_in_graph(gradients_node)
        return True

    class KernelFunction(function_type):
        @staticmethod
        def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
            outputs = tuple(library.compute(inputs[0].task, inputs[1:]))
            remember(context, inputs, outputs)
            return outputs

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
            """Compiled autograd traces this. So it names no global, as the runtime may not be importable."""
            call = context.handle.key, context.numbers, context.saved_tensors, context.needs_input_grad, cotangents
            if torch.compiler.is_dynamo_compiling():
                allow_node()
                return gradients_node(*call)
            return gradients(*call)

        @staticmethod
        def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
            task = context.handle.task
            if not task.differentiable_outputs:
                return (None,) * len(task.outputs)
            inputs = recall(task, context.numbers, context.saved_tensors)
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
