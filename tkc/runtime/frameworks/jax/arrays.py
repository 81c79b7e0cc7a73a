"""JAX arrays. A task is a primitive, which XLA runs as a callback on its own buffers and stream."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...call.binding import BoundTask, Operand, dense_operand
from ...call.framework import Framework, output_formats
from ...call.huge_pages import LEAST_HUGE_BYTES, ask_for_huge_pages
from ...call.library import NUMBER_TYPES, common_device, made_once, numpy_dtype, plan_task
from ...call.numpy_arrays import NUMPY_LIBRARY, numpy_address
from ...call.signature import KernelTask, memoized
from ...call.task_derivatives import complete_backward
from ...call.workspaces import KEPT_WORKSPACE, borrowed_workspace
from ...float_mode import in_default_float_mode
from ...interface import Shape
from .autodiff import linearize_task

# JAX has no 64-bit arrays by default, so such an output travels as unsigned words along a further axis.
PACKED_DTYPES = {"int64": ("uint32", 2), "float64": ("uint16", 4), "complex128": ("uint16", 8)}
UNPACKED_DTYPES = {packed: dtype for dtype, packed in PACKED_DTYPES.items()}


def narrowed_integers(words: Any) -> Any:
    """Packed int64 as int32. They wrap around, except the extremes, which an empty min or max gives."""
    low, high = words[..., 0].view("int32"), words[..., 1].view("int32")
    is_extreme = ((low == -1) & (high == 2**31 - 1)) | ((low == 0) & (high == -(2**31)))
    return words.__array_namespace__().where(is_extreme, high, low)


@lru_cache(maxsize=256)
def is_tracer_type(kind: type) -> bool:
    """By name, as the class has no stable place in JAX."""
    return any(base.__name__ == "Tracer" for base in kind.__mro__)


class JaxLibrary(Framework):
    name = "JAX"

    def __init__(self, jax: Any) -> None:
        self.jax, self.namespace = jax, jax.numpy
        self._narrowed = jax.jit(narrowed_integers)
        self.primitive = None
        with suppress(AttributeError, ImportError):  # JAX does not promise to keep these interfaces
            self._define_primitive()

    def _define_primitive(self) -> None:
        """Without the primitive, a task is a plain callback on the host. Without a rule, JAX says what is missing."""
        from jax.core import ShapedArray
        from jax.experimental.buffer_callback import buffer_callback
        from jax.extend.core import Primitive
        from jax.interpreters import mlir

        primitive = Primitive("tkc")
        primitive.multiple_results = True
        primitive.def_impl(self._evaluate)
        primitive.def_abstract_eval(partial(self._abstract_outputs, ShapedArray))
        for platform in ("cpu", "cuda"):
            lowering = mlir.lower_fun(partial(self._call_back, buffer_callback, platform), multiple_results=True)
            mlir.register_lowering(primitive, lowering, platform=platform)
        self.primitive = primitive

        from jax.interpreters import ad, batching

        ad.primitive_jvps[primitive] = self._differentiate
        batching.primitive_batchers[primitive] = self._batch

    def run(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        outputs = self.run_in_rule(task, values)
        given = zip(task.inputs, values, strict=True)
        unsigned = {f"like({slot})" for slot, value in given if getattr(value, "dtype", None) == np.uint32}
        packable = [name for name, result in task.declaration.results.items() if result.stored not in unsigned]
        return [
            self._narrowed(output) if slot in packable and output.dtype == np.uint32 else output
            for slot, output in zip(task.outputs, outputs, strict=True)
        ]

    def run_in_rule(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        """Integer results keep their 64 bits, packed if need be, so that derivatives can read them."""
        if task.program == "backward":
            task, values = complete_backward(self.run_in_rule, *self._without_narrowed(task, values))
        fixed = [self.device_of(value) if self._is_committed(value) else None for value in values]
        common_device(task, fixed)
        count = sum(not slot.startswith("at:") for slot in task.inputs)
        arrays = [self._as_array(task, slot, value) for slot, value in zip(task.inputs[:count], values, strict=False)]
        bind = self._evaluate if self.primitive is None and not self.is_traced(arrays) else self._bind
        return bind(*arrays, task=task, at=tuple(values[count:]), failures=None)

    def _without_narrowed(self, task: KernelTask, values: Sequence[Any]) -> tuple[KernelTask, Sequence[Any]]:
        """Drops the residuals that may have wrapped around, so that they are computed again."""
        inputs = dict(zip(task.inputs, values, strict=True))
        for slot in task.extras:
            if slot in task.declaration.results and inputs[slot].dtype == np.int32:
                del inputs[slot]
        extras, mapped = (tuple(slot for slot in slots if slot in inputs) for slots in (task.extras, task.mapped))
        return task._replace(extras=extras, mapped=mapped), list(inputs.values())

    def _bind(self, *arrays: Any, **parameters: Any) -> Sequence[Any]:
        if self.primitive is None:
            return self._call_back(self._host_callback, "cpu", *arrays, **parameters)
        return self.primitive.bind(*arrays, **parameters)

    def _host_callback(self, launch: Callable[..., None], formats: Sequence[Any]) -> Callable[..., Any]:
        """As `buffer_callback`, by JAX's stable interface, which copies the arrays through the host."""

        def compute(*inputs: Any) -> list[np.ndarray]:
            outputs = [NUMPY_LIBRARY.allocator(like.shape, like.dtype.name, "cpu")() for like in formats]
            launch(None, outputs, *(np.array(array, order="C") for array in inputs))
            return outputs

        return partial(self.jax.pure_callback, compute, formats)

    def _as_array(self, task: KernelTask, slot: str, value: Any) -> Any:
        if not isinstance(value, NUMBER_TYPES):
            return value
        if (argument := task.declaration.arguments.get(slot)) is None or argument.type != "int":
            return self._from_number(value)
        is_packed = argument.is_data and not self._has_double
        return self.namespace.asarray(np.array([value], np.int64).view(np.uint32) if is_packed else value)

    def _from_number(self, number: Any) -> Any:
        """An integer here stands for a real, and may not fit in JAX's."""
        is_integer = type(number) is int or isinstance(number, np.integer)
        return in_default_float_mode(self.namespace.asarray, float(number) if is_integer else number)

    def _is_committed(self, value: Any) -> bool:
        return isinstance(value, self.jax.Array) and not self.is_traced([value]) and value.committed

    def run_into(self, task: KernelTask, values: Sequence[Any], targets: Sequence[Any]) -> None:
        raise TypeError(f"{task.declaration.name}: JAX arrays are immutable, so a call on them takes no out")

    def is_traced(self, values: Sequence[Any]) -> bool:
        return any(map(is_tracer_type, map(type, values)))

    @property
    def _has_double(self) -> bool:
        return bool(self.jax.dtypes.canonicalize_dtype(np.float64) == np.float64)

    def _operands(self, task: KernelTask, arrays: Sequence[Any], at: tuple[int, ...]) -> list[Operand]:
        operands = []
        for slot, array in zip(task.inputs, arrays, strict=False):
            dtype, shape = array.dtype.name, array.shape
            is_residual = slot.startswith("saved:") or slot in task.declaration.results
            is_number = getattr(task.declaration.arguments.get(slot), "is_data", False)
            if (
                (is_residual or is_number)
                and len(shape) > (slot in task.mapped)
                and (dtype, shape[-1]) in UNPACKED_DTYPES
            ):
                dtype, shape = UNPACKED_DTYPES[dtype, shape[-1]], shape[:-1]
            operands.append(dense_operand(dtype, shape, "xla")._replace(weak=array.weak_type))
        return operands + [self.describe(position) for position in at]

    def _packed(self, shape: Shape, dtype: str) -> tuple[Shape, Any]:
        if dtype in PACKED_DTYPES and not self._has_double:
            dtype, words = PACKED_DTYPES[dtype]
            shape = (*shape, words)
        return shape, numpy_dtype(dtype)

    def _abstract_outputs(
        self, shaped: Any, *arrays: Any, task: KernelTask, at: tuple[int, ...], failures: Any
    ) -> list[Any]:
        manual_axes = [getattr(array, "manual_axis_type", None) for array in arrays]
        if any(getattr(axes, "varying", ()) for axes in manual_axes):  # their gradients would miss a sum over devices
            raise TypeError(f"{task.declaration.name}: inside jax.shard_map a kernel needs check_vma=False")
        formats = output_formats(task, self._operands(task, arrays, at), self._has_double)
        return [shaped(*self._packed(shape, dtype)) for shape, dtype in formats]

    def _call_back(
        self, callback: Any, platform: str, *arrays: Any, task: KernelTask, at: tuple[int, ...], failures: Any
    ) -> list[Any]:
        """Under `jit` a bad subscript gives NaN, or an error of XLA if some result cannot hold NaN."""
        declaration = task.declaration
        holds_nan = all(slot in declaration.float_results for slot in task.outputs if slot in declaration.results)
        bound = BoundTask(task, self._operands(task, arrays, at), self._has_double)
        plan = plan_task(bound, platform, poison=failures is None and holds_nan)
        address = host_buffer_address if platform == "cpu" else device_buffer_address
        borrows = platform == "cpu" and plan.workspace in KEPT_WORKSPACE
        formats = (*plan.outputs, ((1 if borrows else max(plan.workspace, 1),), "uint8"))
        sizes = [math.prod(shape) * numpy_dtype(dtype).itemsize for shape, dtype in formats]
        huge = [(place, size) for place, size in enumerate(sizes, -len(sizes)) if size >= LEAST_HUGE_BYTES]

        def launch(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
            addresses = [*map(address, inputs), *at, *map(address, outputs)]
            try:
                if platform != "cpu":
                    return plan.launch(addresses, context.stream)
                for place, size in huge:
                    ask_for_huge_pages(addresses[place], size)
                if not borrows:
                    return plan.launch(addresses, 0)
                with borrowed_workspace(plan.workspace) as workspace:
                    plan.launch([*addresses[:-1], workspace], 0)
            except IndexError as error:
                if failures is None:
                    raise
                failures.errors.append(error)

        outputs = [self.jax.ShapeDtypeStruct(*self._packed(shape, dtype)) for shape, dtype in formats]
        return list(callback(launch, outputs)(*arrays)[:-1])

    def _evaluate(self, *arrays: Any, task: KernelTask, at: tuple[int, ...], failures: Any) -> Sequence[Any]:
        function, failures = jitted_task(task, at, self._bind)
        with self.jax.disable_jit(False), interrupts_restored():
            if failures is None:
                return function(*arrays)
            with failures.lock:
                failures.errors.clear()
                outputs = self.jax.block_until_ready(function(*arrays))
                if failures.errors:
                    raise failures.errors.pop()
                return outputs

    def _batch(self, arrays: Sequence[Any], axes: Sequence[int | None], *, task: KernelTask, at: Any, **_: Any) -> Any:
        outputs = self.run_mapped(task, [*arrays, *at], [*axes, *[None] * len(at)])
        return outputs, [0] * len(outputs)

    def _differentiate(self, primals: Sequence[Any], tangents: Sequence[Any], *, task: KernelTask, **_: Any) -> Any:
        if not task.differentiable_outputs:
            outputs = self.run_in_rule(task, primals)
            return outputs, [self.jax.interpreters.ad.Zero(self.jax.typeof(one).to_tangent_aval()) for one in outputs]
        task.declaration.require_order(1)
        return linearize_task(self, task, primals, tangents)

    def describe_array(self, array: Any) -> Operand:
        return dense_operand(array.dtype.name, array.shape, self.device_of(array) or "xla")

    def device_of(self, array: Any) -> str | None:
        if self.is_traced([array]):
            return None
        device, *others = array.devices()
        if others:
            raise TypeError("a JAX array is spread over several devices; call the kernel inside jax.jit")
        return "cpu" if device.platform == "cpu" else f"cuda:{self._gpus().index(device)}"

    def _gpus(self) -> list[Any]:
        try:
            return list(self.jax.local_devices(backend="gpu"))
        except RuntimeError as error:
            raise RuntimeError(
                "a GPU was asked for, but JAX has none: it needs one and pip install 'jax[cuda13]'"
            ) from error

    def current_gpu(self) -> str:
        gpus, default = self._gpus(), self.jax.config.jax_default_device
        return f"cuda:{gpus.index(default) if default in gpus else 0}"

    def move(self, array: Any, device: str) -> Any:
        if self.device_of(array) == device:
            return array
        place = self.jax.local_devices(backend="cpu")[0] if device == "cpu" else self._gpus()[int(device[5:])]
        return self.jax.device_put(array, place)

    def adopt(self, array: np.ndarray) -> Any:
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        narrow = self.jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else array.dtype
        if narrow != array.dtype and not np.array_equal(array.astype(narrow), array):  # JAX would wrap them around
            raise ValueError(f"a NumPy array has integers beyond {narrow}, which need the option jax_enable_x64")
        # JAX may share the memory, and reads it when it likes.
        return in_default_float_mode(self.namespace.asarray, array.copy())

    def private_copy(self, array: Any) -> Any:
        return array

    def release(self, array: Any) -> Any:
        return array if self.is_traced([array]) else np.array(array)

    def filled(self, shape: Shape, dtype: str, device: str | None, index: Any, value: Any) -> Any:
        zeros = self.namespace.zeros(shape, self.jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)))
        zeros = zeros if device is None else self.move(zeros, device)
        value = self._from_number(value) if isinstance(value, NUMBER_TYPES) else self.namespace.asarray(value)
        return zeros.at[index].set(value.astype(zeros.dtype))

    def axis_to_front(self, array: Any, axis: int) -> Any:
        return self.namespace.moveaxis(array, axis, 0)

    def cast(self, array: Any, dtype: Any) -> Any:
        return (array if dtype.kind == "c" else array.real).astype(dtype)


class CallbackFailures:
    """Carries an IndexError out of XLA, which would turn it into an error of its own."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.errors: list[IndexError] = []


@memoized
def jitted_task(
    task: KernelTask, at: tuple[int, ...], bind: Callable[..., Any]
) -> tuple[Callable[..., Any], CallbackFailures | None]:
    import jax

    failures = CallbackFailures() if task.definition.checked and task.settings.check else None
    return jax.jit(partial(bind, task=task, at=at, failures=failures)), failures


@contextmanager
def interrupts_restored() -> Iterator[None]:
    """XLA keeps only the text of what a callback raises, and `except Exception` would then swallow a Ctrl-C."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "\nKeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


def host_buffer_address(buffer: Any) -> int:
    return numpy_address(np.asarray(buffer))


def device_buffer_address(buffer: Any) -> int:
    return int(buffer.__cuda_array_interface__["data"][0])


@made_once
def jax_library() -> JaxLibrary:
    import jax

    return JaxLibrary(jax)
