"""Dask arrays: a call becomes a lazy graph, with a task for each combination of chunks."""

from __future__ import annotations

import importlib
import math
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..call.binding import Operand, dense_operand
from ..call.library import NUMBER_TYPES, made_once, numpy_dtype
from ..call.signature import KernelTask, Settings
from ..interface import Shape, Sharding
from .sharding import DistributedLibrary, ShardedCall, ordered_merge, run_piece, shifts_of


class PortableTask:
    """A task that pickles as its kernel, which carries the module's source, and built-in values."""

    def __init__(self, kernel: Any, name: str, settings: Sequence[Any], *fields: Any) -> None:
        self.kernel, self.fields = kernel, (name, tuple(settings), *fields)
        self.task = KernelTask(kernel.declaration.family[name], Settings(*settings), *fields)

    def __call__(self, *chunks: Any) -> Sequence[Any]:
        values = list(chunks)
        while any(isinstance(value, list) for value in values):  # Dask adds a list for each unsharded axis
            values = [value[0] if isinstance(value, list) else value for value in values]
        return tuple(run_piece(self.task, values))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("portable_task", *self.fields), (self.kernel,)


class DaskLibrary(DistributedLibrary):
    name = "Dask"
    ordered_programs = ("forward", "backward")

    def __init__(self, dask: Any) -> None:
        self.dask, self.namespace = dask, dask.array

    def describe_array(self, array: Any) -> Operand:
        if any(map(math.isnan, array.shape)):
            raise ValueError(f"a Dask array has the unknown shape {array.shape}; call its compute_chunk_sizes()")
        return dense_operand(array.dtype.name, tuple(map(int, array.shape)), "cpu")

    def adopt(self, array: np.ndarray) -> Any:
        return self.namespace.from_array(array, chunks=-1, name=False)

    def release(self, array: Any) -> Any:
        return array  # the gradient of a NumPy argument is lazy too

    def device_of(self, array: Any) -> str | None:
        """`cuda` for CuPy chunks, on whichever GPU their worker has. NumPy chunks follow the others."""
        return "cuda" if isinstance(array._meta, getattr(sys.modules.get("cupy"), "ndarray", ())) else None

    def common_device(self, values: Iterable[Any]) -> str:
        is_on_gpu = any(isinstance(value, self.namespace.Array) and self.device_of(value) for value in values)
        return "cuda" if is_on_gpu else "cpu"

    def current_gpu(self) -> str:
        return "cuda"

    def empty_chunk(self, rank: int, dtype: Any, device: str) -> Any:
        """From which Dask knows the type of an array's chunks."""
        return (np if device == "cpu" else importlib.import_module("cupy")).empty((0,) * rank, dtype)

    def move(self, array: Any, device: str) -> Any:
        if device not in ("cpu", "cuda"):
            raise TypeError(f"a Dask array's chunks lie on the GPUs of its workers, so it cannot move to {device}")
        if device == self.common_device([array]):
            return array
        cupy = importlib.import_module("cupy")
        convert = cupy.asnumpy if device == "cpu" else cupy.asarray
        return array.map_blocks(convert, meta=self.empty_chunk(array.ndim, array.dtype, device))

    def filled(self, shape: Shape, dtype: str, device: str | None, index: Any, value: Any) -> Any:
        array = self.namespace.zeros(shape, dtype=numpy_dtype(dtype))
        value = self.move(value, "cpu") if isinstance(value, self.namespace.Array) else value
        if shape:
            array[index] = value
        else:
            array = (array + value).astype(array.dtype)
        return self.move(array, device or "cpu")

    def run(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        """Beside CuPy chunks, NumPy chunks become CuPy chunks."""
        device = self.common_device(values)
        moved = [self.move(value, device) if isinstance(value, self.namespace.Array) else value for value in values]
        return super().run(task, moved)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(numpy_dtype(dtype))

    def spread(self, array: Any, shape: Sequence[int]) -> Any:
        return self.namespace.broadcast_to(array, shape)

    def _chunks(self, call: ShardedCall, sharding: Sharding) -> tuple[int, ...]:
        """The finest chunks among the axes of that size."""
        found = [
            tuple(filter(None, value.chunks[axis]))
            for slot, value in call.inputs.items()
            if (axis := call.axis(sharding, slot)) is not None and not isinstance(value, NUMBER_TYPES)
        ]
        return max(found, key=len, default=())

    def choose(self, call: ShardedCall, shardings: Sequence[Sharding]) -> list[Sharding]:
        return [sharding for sharding in shardings if len(self._chunks(call, sharding)) > 1]

    def run_pieces(self, call: ShardedCall, shardings: Sequence[Sharding]) -> list[Any]:
        task, inputs = call.task, call.inputs
        if task.program == "backward" and any(ordered_merge(shardings, call.origin(slot)) for slot in task.extras):
            task, inputs = share_cotangents(self, call, shardings)
        outputs = dict(zip(task.outputs, self.pieces(call, task, inputs, shardings), strict=True))
        for slot, parts in outputs.items():
            axes = tuple(range(sum(call.axis(sharding, slot) is None for sharding in shardings)))
            sharding = ordered_merge(shardings, slot)
            op = sharding.merges[slot] if sharding else "sum"
            if sharding and op == "logsumexp":
                shift = shifts_of(sharding)[slot]
                outputs[shift], outputs[slot] = merged_logsumexp(outputs[shift], parts)
            elif axes and op != "shift":
                outputs[slot] = getattr(parts, op)(axes)
        return list(outputs.values())

    def pieces(
        self, call: ShardedCall, task: KernelTask, inputs: Mapping[str, Any], shardings: Sequence[Sharding]
    ) -> list[Any]:
        """Each output, with a leading axis of chunks for every sharding that it lacks. An input may have one too."""
        da, chunks = self.namespace, {sharding.size: self._chunks(call, sharding) for sharding in shardings}

        def label(slot: str, rank: int) -> tuple[list[str], list[str]]:
            """The sizes of the shardings that the slot lacks, and a name for each of its axes."""
            sizes = {call.axis(sharding, slot): sharding.size for sharding in shardings}
            lacking = [sharding.size for sharding in shardings if call.axis(sharding, slot) is None]
            return lacking, [sizes.get(axis, f"{slot} {axis}") for axis in range(rank)]

        arguments: list[Any] = []
        for slot in task.inputs:
            value = inputs[slot]
            if isinstance(value, NUMBER_TYPES):
                arguments += value, None
                continue
            rank = len(call.bound.binding.shapes[call.origin(slot)])
            lacking, axes = label(slot, rank)
            lacking = lacking[: value.ndim - rank]
            value = value.rechunk((*[1] * len(lacking), *(chunks.get(axis, -1) for axis in axes)))
            if lacking:
                value = da.blockwise(operator.itemgetter(0), lacking + axes, value, lacking + axes, meta=value._meta)
            arguments += value, (*lacking, *axes)

        kernels = task.declaration.module.kernels.values()
        kernel = next(one for one in kernels if task.declaration in one.declaration.family.values())
        portable = PortableTask(kernel, task.declaration.name, *task[1:])
        name = f"{task.declaration.name}-{self.dask.base.tokenize(kernel.digest, kernel.__name__, portable.fields)}"
        # One node, so a worker gets the source once; of a built-in type, since workers pickle the types of their data.
        shared = self.dask.delayed(partial(operator.call, portable), name=name, traverse=False)
        options = {"align_arrays": False, "token": f"{task.declaration.name}_{task.program}"}
        meta = np.empty((0,) * len(chunks), object)
        grid = da.blockwise(operator.call, (*chunks,), shared, None, *arguments, meta=meta, **options)

        formats = filter(None, map(call.bound.format_of, task.outputs))
        outputs = []
        for position, (slot, (shape, _)) in enumerate(zip(task.outputs, formats, strict=True)):
            lacking, axes = label(slot, len(shape))
            dtype = call.piece_dtype(slot)
            indices = (*lacking, *axes)
            layout = {
                "new_axes": {axis: extent for axis, extent in zip(axes, shape, strict=True) if axis not in chunks},
                "adjust_chunks": chunks | dict.fromkeys(lacking, 1),
                "meta": self.empty_chunk(len(indices), numpy_dtype(dtype), self.common_device(inputs.values())),
            }
            one = da.blockwise(operator.itemgetter(position), indices, grid, (*chunks,), **layout)
            pick = operator.itemgetter((*[None] * len(lacking), ...))
            outputs.append(da.blockwise(pick, indices, one, indices, meta=layout["meta"]) if lacking else one)
        return outputs


@made_once
def dask_library() -> DaskLibrary:
    import dask.array

    return DaskLibrary(dask)


def chunk_weights(shifts: Any, rests: Any) -> tuple[Any, Any]:
    """The shift of the whole logsumexp, and each chunk's sum of exponentials about it."""
    peaks = np.where(rests == -np.inf, -np.inf, shifts)
    peak = peaks.max(0)
    shift = np.where(peak == -np.inf, 0, peak)
    is_top = peaks == shift  # they may be infinite
    return shift, np.exp(np.where(is_top, 0, peaks) - np.where(is_top, 0, shift) + rests)


def merged_logsumexp(shifts: Any, rests: Any) -> tuple[Any, Any]:
    """The shift and the rest of the whole, from those of the chunks along the first axis."""
    shift, weights = chunk_weights(shifts, rests)
    total = weights.sum(0)
    return shift, np.where(total == 0, -np.inf, np.log(np.where(total == 0, 1, total)))


def share_cotangents(
    library: DaskLibrary, call: ShardedCall, shardings: Sequence[Sharding]
) -> tuple[KernelTask, dict[str, Any]]:
    """A backward task, and inputs with which each chunk gets its share of the gradient."""
    da, task, inputs, won = library.namespace, call.task, dict(call.inputs), {}
    for slot in task.extras:
        result = call.origin(slot)
        if not (sharding := ordered_merge(shardings, result)):
            continue
        if shift := shifts_of(sharding).get(result):
            _, weights = chunk_weights(*library.pieces(call, call.forward_task(shift, result), inputs, shardings))
            total = weights.sum(0)
            inputs[slot] = weights / np.where(total == 0, 1, total) * inputs[slot]
            continue
        # The first chunk with a term that is the result, or NaN, takes the whole.
        (parts,) = library.pieces(call, call.forward_task(result), inputs, shardings)
        attains = (parts == getattr(parts, sharding.merges[result])(0)) | np.isnan(parts)
        if has_terms := call.has_terms_task(result):
            attains &= library.pieces(call, has_terms, inputs, shardings)[0] == 0
        numbers = library.move(da.arange(len(parts), chunks=1), library.common_device([parts]))
        numbers = numbers[(slice(None), *[None] * (parts.ndim - 1))]
        won[result] = da.where(attains, numbers, len(parts)).min(0) == numbers
    if not (won and task.declaration.masked):
        return task, inputs
    for mask, result in call.masks.items():
        shape, device = call.bound.binding.shapes[result], library.common_device(inputs.values())
        inputs[mask] = won[result] if result in won else library.move(da.ones(shape, dtype=bool), device)
    return task._replace(declaration=task.declaration.masked), inputs
