"""PyTorch's DTensors: each dimension of the mesh shards one size, and the kernel runs on the local shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...call.binding import Operand, dense_operand
from ...call.library import made_once, numpy_dtype
from ...interface import Shape, Sharding
from ..sharding import DistributedLibrary, ShardedCall, ordered_merge, run_piece, shifts_of
from .operators import torch_library


class ShardedLibrary(DistributedLibrary):
    name = "DTensor"
    ordered_programs = ("forward",)  # autograd differentiates the merge

    def __init__(self, api: Any) -> None:
        self.api, self.local = api, torch_library()

    def describe_array(self, array: Any) -> Operand:
        return self.local.outline(array)

    def release(self, array: Any) -> Any:
        return self.local.release(array.full_tensor()) if isinstance(array, self.api.DTensor) else array

    def private_copy(self, array: Any) -> Any:
        return self.local.private_copy(array) if isinstance(array, self.api.DTensor) else array.copy()

    def move(self, array: Any, device: str) -> Any:
        if array.device.type != device.partition(":")[0]:
            raise TypeError("a DTensor stays on the devices of its mesh; move its .full_tensor() instead")
        return array

    def filled(self, shape: Shape, dtype: str, device: str | None, index: Any, value: Any) -> Any:
        array = np.zeros(shape, numpy_dtype(dtype))
        array[index] = self.release(value)
        return array

    def cast(self, array: Any, dtype: str) -> Any:
        if isinstance(array, np.ndarray):
            return array.astype(dtype, copy=False)
        return array.to(getattr(self.local.torch, dtype))

    def spread(self, array: Any, shape: Sequence[int]) -> Any:
        if array.shape == shape:
            return array
        return np.broadcast_to(array, shape) if isinstance(array, np.ndarray) else array.expand(shape)

    def on_mesh(self, call: ShardedCall) -> tuple[Any, dict[str, Any]]:
        """The mesh, and the inputs that are on it."""
        tensors = {slot: value for slot, value in call.inputs.items() if isinstance(value, self.api.DTensor)}
        meshes = {tensor.device_mesh for tensor in tensors.values()}
        if len(meshes) != 1:
            raise ValueError(f"{call.task.declaration.name}: the arrays must be DTensors on one mesh")
        return meshes.pop(), tensors

    def choose(self, call: ShardedCall, shardings: Sequence[Sharding]) -> list[Sharding | None]:
        """For each dimension of the mesh, the sharding that leaves the most data where it is."""
        mesh, tensors = self.on_mesh(call)
        chosen: list[Sharding | None] = []
        for dimension in range(mesh.ndim):
            free = [sharding for sharding in shardings if all(sharding is not other for other in chosen)]
            kept = [
                sum(
                    tensor.numel()
                    for slot, tensor in tensors.items()
                    if (axis := call.axis(sharding, slot)) is not None and tensor.placements[dimension].is_shard(axis)
                )
                for sharding in free
            ]
            chosen.append(free[kept.index(max(kept))] if any(kept) else None)
        return chosen

    def placements(
        self, call: ShardedCall, shardings: Sequence[Sharding | None], slot: str, unsharded: Any, shift: int = 0
    ) -> Any:
        axes = [sharding and call.axis(sharding, slot) for sharding in shardings]
        return [
            self.api.Replicate() if sharding is None else unsharded if axis is None else self.api.Shard(axis + shift)
            for sharding, axis in zip(shardings, axes, strict=True)
        ]

    def assemble(self, shard: Any, mesh: Any, placements: Any, shape: Shape) -> Any:
        strides = dense_operand("", shape, "").strides
        return self.api.DTensor.from_local(shard, mesh, placements, shape=self.local.torch.Size(shape), stride=strides)

    def run_pieces(self, call: ShardedCall, shardings: Sequence[Sharding | None]) -> list[Any]:
        api, (mesh, _) = self.api, self.on_mesh(call)
        shards = []
        for slot, value in call.inputs.items():
            if isinstance(value, np.ndarray):  # every rank holds the whole
                value = api.DTensor.from_local(self.local.adopt(value), mesh)
            if isinstance(value, api.DTensor):
                value = value.redistribute(mesh, self.placements(call, shardings, slot, api.Replicate()))
                value = value.to_local(grad_placements=self.placements(call, shardings, slot, api.Partial()))
            shards.append(value)
        if any(ordered_merge(shardings, slot) for slot in call.task.outputs):
            pieces = run_and_merge(self, call, shardings, shards)
        else:
            pieces = run_piece(call.task, shards)
        outputs = []
        for slot, piece in zip(call.task.outputs, pieces, strict=True):
            placements = self.placements(
                call, shardings, slot, api.Replicate() if ordered_merge(shardings, slot) else api.Partial()
            )
            output = self.assemble(piece, mesh, placements, call.bound.binding.shapes[call.origin(slot)])
            if self.outline(output).dtype != call.bound.binding.dtype_of(call.origin(slot)):  # sum, then round
                output = output.redistribute(mesh, self.placements(call, shardings, slot, api.Replicate()))
            outputs.append(output)
        return outputs


@made_once
def sharded_library() -> ShardedLibrary:
    import torch.distributed.tensor

    return ShardedLibrary(torch.distributed.tensor)


def run_and_merge(
    library: ShardedLibrary, call: ShardedCall, shardings: Sequence[Sharding | None], shards: Sequence[Any]
) -> Sequence[Any]:
    """The local outputs, with those merged that cannot stay partial. Autograd differentiates the merge."""
    api, torch, (mesh, _), task = library.api, library.local.torch, library.on_mesh(call), call.task

    def gathered(result: str, piece: Any) -> Any:
        """The pieces that are to be merged with this one, stacked in order."""
        stacked = library.placements(call, shardings, result, api.Shard(0), shift=1)
        shape = (mesh.size(stacked.index(api.Shard(0))), *call.bound.binding.shapes[result])
        parts = library.assemble(piece[None], mesh, stacked, shape)
        return parts.redistribute(
            mesh, library.placements(call, shardings, result, api.Replicate(), shift=1)
        ).to_local()

    def first_attaining(result: str, op: str, piece: Any) -> Any:
        """For each entry, the first rank with a term that is the result, or NaN."""
        parts = gathered(result, piece)
        attains = (parts == getattr(parts, op)(0).values) | parts.isnan()
        if has_terms := call.has_terms_task(result):
            attains &= gathered(result, run_piece(has_terms, shards)[0]) == 0
        return attains.int().argmax(0)

    winners, masks = {}, []
    extrema = any({"min", "max"} & {*sharding.merges.values()} for sharding in shardings if sharding)
    if extrema and task.declaration.masked and library.local.is_traced(shards):
        with torch.no_grad():
            results = tuple(call.masks.values())
            for result, piece in zip(results, run_piece(task._replace(outputs=results), shards), strict=True):
                if sharding := ordered_merge(shardings, result):
                    winners[result] = first_attaining(result, sharding.merges[result], piece)
                    masks.append(winners[result] == mesh.get_local_rank(shardings.index(sharding)))
                else:
                    masks.append(torch.ones_like(piece, dtype=torch.bool))
        task = task._replace(declaration=task.declaration.masked)

    def merged_logsumexp(shifts: Any, rests: Any) -> tuple[Any, Any]:
        """The shift and the rest of the whole, from those of the ranks."""
        peaks = shifts.masked_fill(rests == -math.inf, -math.inf)
        peak = peaks.amax(0)
        is_empty = peak == -math.inf
        shift = peak.masked_fill(is_empty, 0)
        gaps = (peaks - shift).masked_fill(peaks == shift, 0) + rests  # they may be infinite
        return shift, gaps.masked_fill(is_empty, 0).logsumexp(0).masked_fill(is_empty, -math.inf)

    outputs = dict(zip(task.outputs, run_piece(task, [*shards, *masks]), strict=True))
    for slot, piece in outputs.items():
        if not (sharding := ordered_merge(shardings, slot)) or sharding.merges[slot] == "shift":
            continue
        parts = gathered(slot, piece)
        if slot in winners:
            outputs[slot] = parts.gather(0, winners[slot][None])[0]
        elif shift := shifts_of(sharding).get(slot):
            outputs[shift], outputs[slot] = merged_logsumexp(gathered(shift, outputs[shift].detach()), parts)
        else:
            outputs[slot] = getattr(parts, sharding.merges[slot])(0).values
    return list(outputs.values())
