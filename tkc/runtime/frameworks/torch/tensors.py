"""PyTorch tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...call.binding import Operand, dense_operand
from ...call.eager import EagerLibrary, WarmCall
from ...call.framework import Framework, output_formats
from ...call.huge_pages import LEAST_HUGE_BYTES, ask_for_huge_pages
from ...call.library import check_target, common_device, numpy_dtype
from ...call.numpy_arrays import without_repeats
from ...call.profiling import range_name
from ...call.signature import KernelTask
from ...call.task_derivatives import complete_backward
from ...float_mode import default_float_mode
from ...interface import Shape
from .autograd import autograd_functions, barrier_function, handle_of
from .internals import TorchInternals

LEGACY_VMAP_LEVELS = 64


class TensorWithoutData(RuntimeError):
    """The tensor has no memory of its own, so only PyTorch's dispatcher can deal with it."""


class TorchLibrary(Framework, EagerLibrary):
    name = "PyTorch"

    def __init__(self, torch: Any, run_as_operator: Callable[[KernelTask, Sequence[Any]], list[Any]]) -> None:
        self.torch = self.namespace = torch
        self.run_as_operator = run_as_operator
        self.tensor_type = torch.Tensor
        self.plain_types = (torch.Tensor, torch.nn.Parameter)
        self.address = torch.Tensor.data_ptr
        self.internals = TorchInternals(torch)
        self.function, self.transformable_function = autograd_functions(self)
        self.barrier = barrier_function(torch)

        # An eager backward pass may run inside a compiled function, and TorchDynamo would trace the runtime itself.
        self.internals.hide_from_dynamo(self.function.backward, self.run, self.compute_eagerly)

    def run(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        if task.program != "forward" and any(map(self.internals.is_legacy_batched, values)):
            return self._run_legacy_batch(task, values)
        transformed = self.internals.is_transformed(values)
        if not transformed and not self.is_differentiated(values):
            return self.compute(task, values)
        inputs = dict(zip(task.inputs, values, strict=True))
        wanted = tuple([slot for slot, value in inputs.items() if getattr(value, "requires_grad", False)])
        handle = handle_of(
            task, wanted if self.torch.is_grad_enabled() else (), not self.is_symbolic(task, values), not transformed
        )
        for slot in handle.barred:
            inputs[slot] = self.barrier.apply(handle, inputs[slot])
        function = self.transformable_function if transformed else self.function
        return function.apply(handle, *inputs.values())[: len(task.outputs)]

    def _run_legacy_batch(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        """PyTorch's older vmap has no rules for functions, so its batch is taken apart here."""
        torch, is_batched = self.torch, self.internals.is_legacy_batched
        axes = [0 if is_batched(value) else None for value in values]
        for level in range(1, LEGACY_VMAP_LEVELS):  # a tensor does not tell its level
            plain = [torch._remove_batch_dim(value, level, 1, 0) if is_batched(value) else value for value in values]
            if not any(map(is_batched, plain)):
                return [torch._add_batch_dim(output, 0, level) for output in self.run_mapped(task, plain, axes)]
        raise TypeError(f"{task.declaration.name}: for batches of batched gradients use torch.func.vmap")

    def is_differentiated(self, values: Sequence[Any]) -> bool:
        if self.torch.is_grad_enabled():
            for value in values:
                if getattr(value, "requires_grad", False):
                    return True
        return self.internals.may_have_tangents(values)

    def is_traced(self, values: Sequence[Any]) -> bool:
        return self.internals.is_transformed(values) or self.is_differentiated(values)

    def is_symbolic(self, task: KernelTask, values: Sequence[Any]) -> bool:
        """Residuals are then computed again in the backward pass, as their shapes would fix the sizes."""
        shapes = [getattr(value, "shape", ()) for value in values if type(value) not in self.plain_types]
        return any(type(size) is not int for sizes in (task.settings.integers, *shapes) for size in sizes)

    def has_data(self, values: Sequence[Any]) -> bool:
        if self.internals.is_transformed(values) or self.internals.may_be_intercepted():
            return False
        tensors = [value for value in values if isinstance(value, self.tensor_type)]
        try:
            return all(type(one) in self.plain_types and (one.data_ptr() or not one.numel()) for one in tensors)
        except RuntimeError:  # it has no storage
            return False

    def private_copy(self, array: Any) -> Any:
        with self.torch.enable_grad():  # the copy may be used where gradients are recorded
            return array.clone()

    def states_of(self, arrays: Sequence[Any]) -> list[Any]:
        return [
            (one.data_ptr(), one.shape, one.dtype, None if one.is_inference() else getattr(one, "_version", None))
            for one in arrays
        ]

    def in_context(self, task: KernelTask) -> KernelTask:
        if not self.torch.is_autocast_enabled("cuda"):
            return task
        half = str(self.torch.get_autocast_dtype("cuda")).removeprefix("torch.")
        return task._replace(settings=task.settings._replace(autocast=half if "16" in half else ""))

    def _as_configured(self, task: KernelTask) -> KernelTask:
        """PyTorch's switch counts when a task runs, so also in a backward pass and in a compiled graph."""
        if self.torch.are_deterministic_algorithms_enabled() and not task.settings.deterministic:
            return task._replace(settings=task.settings._replace(deterministic=True))
        return task

    def compute(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        """Runs a task below autograd. It goes through a registered operator only if something must see it."""
        if not self.internals.may_be_intercepted():
            try:
                return self.compute_eagerly(task, values)
            except TensorWithoutData:
                pass
        return self.run_as_operator(task, values)

    def compute_eagerly(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        task = self._as_configured(task)
        if task.program == "backward":
            task, values = complete_backward(self.run_eagerly, task, values)
        return self.run_eagerly(task, values)

    def probe(self, task: KernelTask, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        key: list[Any] = [task, self]
        addresses = []
        for value in values:
            kind = type(value)
            if kind not in self.plain_types and not isinstance(value, self.tensor_type):
                key.append(kind)
                addresses.append(value)
                continue
            try:
                if kind not in self.plain_types and kind.__torch_dispatch__ is not self.tensor_type.__torch_dispatch__:
                    raise RuntimeError(f"it is a {kind.__name__}")
                address = value.data_ptr()
                if not address and (value.numel() or value.is_meta):
                    raise RuntimeError("it has no memory")
                key += value.dtype, value.shape, value.stride(), address & 15, value.get_device()
            except RuntimeError as error:
                raise TensorWithoutData(f"{task.declaration.name}: a tensor cannot be read: {error}") from None
            key += value.is_conj(), value.is_neg()
            addresses.append(address)
        return tuple(key), addresses

    def execute(self, call: WarmCall, addresses: list[Any], outputs: Sequence[Any] | None = None) -> Sequence[Any]:
        if not getattr(self.internals.profiler, "_is_profiler_enabled", True):
            return self._execute(call, addresses, outputs)
        with self.internals.profiled_range(range_name(call.bound.task)):
            return self._execute(call, addresses, outputs)

    def _execute(self, call: WarmCall, addresses: list[Any], outputs: Sequence[Any] | None) -> Sequence[Any]:
        if call.device == "cpu":
            return self.launch(call, call.launch, addresses, outputs, 0)
        torch = self.torch
        if torch.cuda.current_device() != call.ordinal:
            with torch.cuda.device(call.ordinal):
                return self._execute(call, addresses, outputs)
        capturing = call.waits and torch.cuda.is_current_stream_capturing()
        launch = call.plan_without_waiting.launch if capturing else call.launch
        return self.launch(call, launch, addresses, outputs, self.internals.stream_on(call.ordinal))

    def enqueue(self, ordinal: int, work: Callable[..., Any], *arguments: Any) -> Any:
        if self.torch.cuda.current_device() != ordinal:
            with self.torch.cuda.device(ordinal):
                return self.enqueue(ordinal, work, *arguments)
        return work(self.internals.stream_on(ordinal), *arguments)

    def describe_array(self, array: Any) -> Operand:
        if array.device.type not in ("cpu", "cuda"):
            raise TypeError(f"kernels run on cpu and cuda, but a tensor is on {array.device}; move it with .cpu()")
        aligned = array.data_ptr() % 16 == 0
        return self.outline(array)._replace(strides=array.stride(), aligned=aligned, conjugated=array.is_conj())

    def outline(self, array: Any) -> Operand:
        return dense_operand(str(array.dtype).removeprefix("torch."), array.shape, self.device_of(array))

    def device_of(self, array: Any) -> str:
        return "cpu" if array.is_cpu else str(array.device)

    def allocator(self, shape: Shape, dtype: str, device: str) -> Callable[[], Any]:
        kind = getattr(self.torch, dtype)
        empty = partial(self.torch.empty, shape, dtype=kind, device=self.torch.device(device))
        size = math.prod(shape) * kind.itemsize
        if device != "cpu" or size < LEAST_HUGE_BYTES:
            return empty

        def on_huge_pages() -> Any:
            ask_for_huge_pages((tensor := empty()).data_ptr(), size)
            return tensor

        return on_huge_pages

    def readable(self, values: Sequence[Any]) -> list[Any]:
        """As in PyTorch's own operations, a tensor on the host without axes may join tensors on a GPU."""
        gpu_device = next((value.device for value in values if getattr(value, "is_cuda", False)), None)

        def fix(tensor: Any) -> Any:
            if gpu_device is not None and tensor.is_cpu and not tensor.ndim:
                return tensor.resolve_neg().to(gpu_device)
            return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor.resolve_neg()

        return [fix(value) if isinstance(value, self.tensor_type) else value for value in values]

    def run_into(self, task: KernelTask, values: Sequence[Any], targets: Sequence[Any]) -> None:
        if self.is_traced([*values, *targets]):
            raise RuntimeError(
                f"{task.declaration.name}: a call with out cannot be differentiated or transformed;"
                " drop out, or use torch.no_grad()"
            )
        if not self.internals.may_be_intercepted():
            try:
                super().run_into(self._as_configured(task), values, targets)
                self.torch.autograd.graph.increment_version([out for out in targets if not out.is_inference()])
                return
            except TensorWithoutData:
                pass
        outputs = self.compute(task, values)
        for slot, target, output in zip(task.outputs, targets, outputs, strict=True):
            like = self.outline(output)
            check_target(task, slot, self.outline(target), like.shape, like.dtype, like.device)
        for target, output in zip(targets, outputs, strict=True):
            self.assign(target, output)

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def fake_outputs(self, task: KernelTask, values: Sequence[Any]) -> list[Any]:
        """Tensors like the task's outputs, from tensors that hold no data."""
        operands = [self.describe(value, layout=False) for value in values]
        device = common_device(task, [o.device if o.shape or o.device != "cpu" else None for o in operands]) or "cpu"
        formats = output_formats(task, operands)  # a test of their sizes would become a guard of the caller's graph
        return [self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=device) for shape, dtype in formats]

    def current_gpu(self) -> str:
        if not self.torch.cuda.is_available():
            cause = "finds no NVIDIA GPU or no driver for it" if self.torch.version.cuda else "was built without CUDA"
            raise RuntimeError(f"a GPU was asked for, but this PyTorch {cause}")
        return f"cuda:{self.torch.cuda.current_device()}"

    def move(self, array: Any, device: str) -> Any:
        return array.to(device)

    def adopt(self, array: np.ndarray) -> Any:
        """Shares the memory where PyTorch can."""
        source = without_repeats(array)
        if not (source.flags.writeable and source.dtype.isnative and source.flags.aligned) or any(
            stride < 0 or stride % source.itemsize for stride in source.strides
        ):
            source = source.astype(source.dtype.newbyteorder("="), "C")
        if source.dtype.name == "bfloat16":
            return self.torch.from_numpy(source.view(np.int16)).view(self.torch.bfloat16).expand(array.shape)
        return self.torch.from_numpy(source).expand(array.shape)

    def release(self, array: Any) -> Any:
        if array.dtype == self.torch.bfloat16:
            return array.detach().view(self.torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        return array.numpy(force=True)

    def filled(self, shape: Shape, dtype: str, device: str | None, index: Any, value: Any) -> Any:
        array = self.torch.zeros(shape, dtype=getattr(self.torch, dtype), device=device)
        with default_float_mode():
            array[index] = value.item() if isinstance(value, np.generic) else value
        return array

    def axis_to_front(self, array: Any, axis: int) -> Any:
        return array.movedim(axis, 0)

    def cast(self, array: Any, dtype: Any) -> Any:
        return (array if dtype.is_complex else array.real).to(dtype)
