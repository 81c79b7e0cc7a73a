"""NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..float_mode import default_float_mode
from ..interface import Shape
from .binding import Operand
from .eager import EagerLibrary, has_whole_elements, strided_operand
from .library import ADAPTERS, ArrayLibrary, numpy_dtype
from .signature import KernelTask

ALIGN_ARRAYS_FROM = 1 << 13  # bytes; below it, aligning costs more than it saves

# NumPy's C interface fixes the data pointer as an array's first field. `array.ctypes.data` takes ten times as long.
ARRAY_DATA_OFFSET = object.__basicsize__
word_at = ctypes.c_size_t.from_address


def numpy_address(array: np.ndarray) -> int:
    return word_at(id(array) + ARRAY_DATA_OFFSET).value


def empty_on_cache_line(shape: Shape, dtype: np.dtype[Any], size: int) -> np.ndarray:
    memory = np.empty(size + 63, np.uint8)
    return np.ndarray(shape, dtype, memory, -numpy_address(memory) % 64)


def without_repeats(array: Any) -> Any:
    """A view in which broadcast axes have the extent 1."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


class NumpyLibrary(EagerLibrary):
    name = "NumPy"
    has_plain_arrays = True
    address = staticmethod(numpy_address)

    def probe(self, task: KernelTask, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        key: list[Any] = [task, self]
        addresses = []
        for value in values:
            if isinstance(value, np.ndarray):
                address = word_at(id(value) + ARRAY_DATA_OFFSET).value
                key += value.dtype, value.shape, value.strides, address & 15
                addresses.append(address)
            else:
                key.append(type(value))
                addresses.append(value)
        return tuple(key), addresses

    def describe_array(self, array: Any) -> Operand:
        return strided_operand(array, numpy_address(array), "cpu")

    def allocator(self, shape: Shape, dtype: str, device: str) -> Callable[[], Any]:
        kind = numpy_dtype(dtype)
        size = math.prod(shape) * kind.itemsize
        if size < ALIGN_ARRAYS_FROM:
            return partial(np.empty, shape, kind)
        return partial(empty_on_cache_line, shape, kind, size)

    def readable(self, values: Sequence[Any]) -> list[Any]:
        return [
            np.broadcast_to(without_repeats(value).astype(value.dtype.newbyteorder("="), "C"), value.shape)
            if isinstance(value, np.ndarray)
            and value.dtype.kind in "iufcV"
            and value.dtype.itemsize
            and not has_whole_elements(value, numpy_address(value))
            else value
            for value in values
        ]

    def private_copy(self, array: Any) -> Any:
        if array.nbytes < ALIGN_ARRAYS_FROM or not array.flags.c_contiguous:
            return array.copy("K")
        copy = empty_on_cache_line(array.shape, array.dtype, array.nbytes)
        copy[...] = array
        return copy

    def states_of(self, arrays: Sequence[Any]) -> list[Any]:
        return [(numpy_address(array), array.shape, array.dtype) for array in arrays]

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def current_gpu(self) -> str:
        return self.on_device("cuda").current_gpu()

    def on_device(self, device: str) -> ArrayLibrary:
        if device == "cpu":
            return self

        return ADAPTERS["cupy"].library()

    def move(self, array: Any, device: str) -> Any:
        return array if device == "cpu" else self.on_device(device).move(array, device)

    def filled(self, shape: Shape, dtype: str, device: str | None, index: Any, value: Any) -> Any:
        array = np.zeros(shape, numpy_dtype(dtype))
        with default_float_mode():
            array[index] = value
        return array


NUMPY_LIBRARY = NumpyLibrary()
