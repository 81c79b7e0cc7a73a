"""CuPy arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ...call.binding import Operand
from ...call.eager import EagerLibrary, WarmCall, has_whole_elements, strided_operand
from ...call.library import ArrayLibrary, made_once, numpy_dtype
from ...call.numpy_arrays import NUMPY_LIBRARY
from ...call.signature import KernelTask
from ...cuda.device import import_cupy
from ...float_mode import default_float_mode
from ...interface import Shape
from .graphs import GRAPH_MEMORIES, GraphMemory, free_destroyed_graphs, graph_memory


class CupyLibrary(EagerLibrary):
    name = "CuPy"
    has_plain_arrays = True
    address = staticmethod(operator.attrgetter("data.ptr"))

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.array_type = cupy.ndarray
        self.current_ordinal = cupy.cuda.runtime.getDevice
        self.current_stream = cupy.cuda.get_current_stream

    def probe(self, task: KernelTask, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        key: list[Any] = [task, self, self.current_ordinal()]
        addresses = []
        for value in values:
            if isinstance(value, self.array_type):
                data = value.data
                key += value.dtype, value.shape, value.strides, data.ptr & 15, data.device_id
                addresses.append(data.ptr)
            else:
                key.append(type(value))
                addresses.append(value)
        return tuple(key), addresses

    def execute(self, call: WarmCall, addresses: list[Any], outputs: Sequence[Any] | None = None) -> Sequence[Any]:
        if self.current_ordinal() != call.ordinal:
            with self.cupy.cuda.Device(call.ordinal):
                return self.execute(call, addresses, outputs)
        if GRAPH_MEMORIES:
            free_destroyed_graphs()
        stream = self.current_stream(call.ordinal)
        if not stream.ptr or not stream.is_capturing():
            return self.launch(call, call.launch, addresses, outputs, stream.ptr)
        launch = call.plan_without_waiting.launch if call.waits else call.launch
        with self.allocating_on(call.device):
            return self.launch(call, launch, addresses, outputs, stream.ptr)

    def run(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        if task.program.startswith(("backward", "entry")):  # the user cannot keep a pullback's own arrays alive
            self.keep_if_captured(self.current_ordinal(), values)
        return self.run_eagerly(task, values)

    def enqueue(self, ordinal: int, work: Callable[..., Any], *arguments: Any) -> Any:
        stream = self.current_stream(ordinal)
        if self.current_ordinal() == ordinal and not (stream.ptr and stream.is_capturing()):
            return work(stream.ptr, *arguments)
        with self.allocating_on(f"cuda:{ordinal}"):
            return work(stream.ptr, *arguments)

    def keep_if_captured(self, ordinal: int, arrays: Sequence[Any]) -> None:
        if memory := self._capturing_graph(ordinal):
            for array in arrays:
                if isinstance(array, self.array_type):
                    memory.keep(array)

    def _capturing_graph(self, ordinal: int) -> GraphMemory | None:
        stream = self.current_stream(ordinal)
        return graph_memory(self.cupy, stream.ptr) if stream.ptr and stream.is_capturing() else None

    def private_copy(self, array: Any) -> Any:
        return self.enqueue(array.data.device_id, lambda _: array.copy("K"))

    @contextmanager
    def allocating_on(self, device: str) -> Iterator[None]:
        """Every CuPy array is made inside this, so that a graph that is being captured keeps its memory."""
        ordinal = int(device.partition(":")[2])
        with self.cupy.cuda.Device(ordinal):
            if memory := self._capturing_graph(ordinal):
                with self.cupy.cuda.using_allocator(memory.allocate):
                    yield
            else:
                yield

    def describe_array(self, array: Any) -> Operand:
        return strided_operand(array, array.data.ptr, self.device_of(array))

    def device_of(self, array: Any) -> str:
        return f"cuda:{array.data.device_id}"

    def allocator(self, shape: Shape, dtype: str, device: str) -> Callable[[], Any]:
        return partial(self.array_type, shape, numpy_dtype(dtype))

    def readable(self, values: Sequence[Any]) -> list[Any]:
        return [self._realigned(value) if isinstance(value, self.array_type) else value for value in values]

    def _realigned(self, array: Any) -> Any:
        if has_whole_elements(array, array.data.ptr):
            return array
        # Byte by byte, since CuPy's own kernels would fault on misaligned elements too.
        with self.allocating_on(self.device_of(array)):
            octets = self.array_type((*array.shape, array.dtype.itemsize), np.uint8, array.data, (*array.strides, 1))
            return self.array_type(array.shape, array.dtype, octets.copy().data)

    def assign(self, target: Any, source: Any) -> None:
        with self.allocating_on(self.device_of(target)):
            target[...] = source

    def current_gpu(self) -> str:
        return f"cuda:{self.current_ordinal()}"

    default_device = current_gpu

    def on_device(self, device: str) -> ArrayLibrary:
        return NUMPY_LIBRARY if device == "cpu" else self

    def move(self, array: Any, device: str) -> Any:
        on_gpu = isinstance(array, self.array_type)
        if device == "cpu":
            return array.get() if on_gpu else array
        if on_gpu and self.device_of(array) == device:
            return array
        with self.allocating_on(device):
            return self.cupy.asarray(array)

    def filled(self, shape: Shape, dtype: str, device: str | None, index: Any, value: Any) -> Any:
        with self.allocating_on(device or self.current_gpu()), default_float_mode():
            array = self.cupy.zeros(shape, numpy_dtype(dtype))
            array[index] = value
        return array


@made_once
def cupy_library() -> CupyLibrary:
    return CupyLibrary(import_cupy())
