"""PyTorch's DTensors: each dimension of the mesh takes one cut, and the kernel runs on the local shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .binding import Operand, dense_operand
from .cutting import CutCall, DistributedLibrary, ordered_merge, run_piece
from .interface import Shape, SizeCut
from .libraries import made_once, numpy_dtype
from .torch_arrays import torch_library


class ShardedLibrary(DistributedLibrary):
    name = "DTensor"
    ordered_programs = ("forward",)  # autograd differentiates the merge

    def __init__(self, api: Any) -> None:
        self.api, self.local = api, torch_library()

    def describe_array(self, array: Any) -> Operand:
        return self.local.outline(array)

    def release(self, array: Any) -> Any:
        return self.local.release(array.full_tensor()) if isinstance(array, self.api.DTensor) else array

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

    def _sharded(self, call: CutCall) -> tuple[Any, dict[str, Any]]:
        """The mesh, and the inputs that are on it."""
        tensors = {slot: value for slot, value in call.inputs.items() if isinstance(value, self.api.DTensor)}
        meshes = {tensor.device_mesh for tensor in tensors.values()}
        if len(meshes) != 1:
            raise ValueError(f"{call.task.declaration.name}: the arrays must be DTensors on one mesh")
        return meshes.pop(), tensors

    def choose(self, call: CutCall, cuts: Sequence[SizeCut]) -> list[SizeCut | None]:
        """For each dimension of the mesh, the cut that leaves the most data where it is."""
        mesh, tensors = self._sharded(call)
        chosen: list[SizeCut | None] = []
        for dimension in range(mesh.ndim):
            free = [cut for cut in cuts if all(cut is not other for other in chosen)]
            kept = [
                sum(
                    tensor.numel()
                    for slot, tensor in tensors.items()
                    if (axis := call.axis(cut, slot)) is not None and tensor.placements[dimension].is_shard(axis)
                )
                for cut in free
            ]
            chosen.append(free[kept.index(max(kept))] if any(kept) else None)
        return chosen

    def _placements(self, call: CutCall, cuts: Sequence[SizeCut | None], slot: str, uncut: Any, shift: int = 0) -> Any:
        axes = [cut and call.axis(cut, slot) for cut in cuts]
        return [
            self.api.Replicate() if cut is None else uncut if axis is None else self.api.Shard(axis + shift)
            for cut, axis in zip(cuts, axes, strict=True)
        ]

    def _assemble(self, shard: Any, mesh: Any, placements: Any, shape: Shape) -> Any:
        strides = dense_operand("", shape, "").strides
        return self.api.DTensor.from_local(shard, mesh, placements, shape=self.local.torch.Size(shape), stride=strides)

    def run_pieces(self, call: CutCall, cuts: Sequence[SizeCut | None]) -> list[Any]:
        api, (mesh, _) = self.api, self._sharded(call)
        shards = []
        for slot, value in call.inputs.items():
            if isinstance(value, np.ndarray):  # every rank holds the whole
                value = api.DTensor.from_local(self.local.adopt(value), mesh)
            if isinstance(value, api.DTensor):
                value = value.redistribute(mesh, self._placements(call, cuts, slot, api.Replicate()))
                value = value.to_local(grad_placements=self._placements(call, cuts, slot, api.Partial()))
            shards.append(value)
        task, outputs = call.task, []
        contested = any({"min", "max"} & {*cut.merges.values()} for cut in cuts if cut)
        if contested and task.declaration.masked and self.local.is_traced(shards):
            task, shards = task._replace(declaration=task.declaration.masked), shards + self._won(call, cuts, shards)
        for slot, shard in zip(task.outputs, run_piece(task, shards), strict=True):
            shape = call.bound.binding.shapes[call.origin(slot)]
            placements = self._placements(call, cuts, slot, api.Partial())
            if cut := ordered_merge(cuts, slot):  # PyTorch has no partial logsumexp, nor a first winner among ranks
                shard = self._merge(cut.merges[slot], self._gather(call, cuts, slot, shard))
                placements = self._placements(call, cuts, slot, api.Replicate())
            output = self._assemble(shard, mesh, placements, shape)
            if self.outline(output).dtype != call.bound.binding.dtype_of(call.origin(slot)):  # sum, then round
                output = output.redistribute(mesh, self._placements(call, cuts, slot, api.Replicate()))
            outputs.append(output)
        return outputs

    def _gather(self, call: CutCall, cuts: Sequence[SizeCut | None], result: str, shard: Any) -> Any:
        """The pieces of a result that are to be merged with this one, stacked in order."""
        api, (mesh, _) = self.api, self._sharded(call)
        stacked = self._placements(call, cuts, result, api.Shard(0), shift=1)
        shape = (mesh.size(stacked.index(api.Shard(0))), *call.bound.binding.shapes[result])
        parts = self._assemble(shard[None], mesh, stacked, shape)
        return parts.redistribute(mesh, self._placements(call, cuts, result, api.Replicate(), shift=1)).to_local()

    def _won(self, call: CutCall, cuts: Sequence[SizeCut | None], shards: Sequence[Any]) -> list[Any]:
        """The further arguments of the masked kernel: the entries whose gradient goes to this rank."""
        torch, (mesh, _) = self.local.torch, self._sharded(call)
        task, masks = call.task._replace(outputs=tuple(call.task.declaration.results)), []
        with torch.no_grad():
            pieces = dict(zip(task.outputs, run_piece(task, shards), strict=True))
        for result in call.masks.values():
            if cut := ordered_merge(cuts, result):
                winners = getattr(self._gather(call, cuts, result, pieces[result]), cut.merges[result])(0).indices
                masks.append(winners == mesh.get_local_rank(cuts.index(cut)))
            else:
                masks.append(torch.ones_like(pieces[result], dtype=torch.bool))
        return masks

    @staticmethod
    def _merge(op: str, parts: Any) -> Any:
        if op != "logsumexp":
            return getattr(parts, op)(0).values  # along an axis, the first winner takes the gradient
        empty = (parts == -np.inf).all(0)
        return parts.masked_fill(empty, 0).logsumexp(0).masked_fill(empty, -np.inf)


@made_once
def sharded_library() -> ShardedLibrary:
    import torch.distributed.tensor

    return ShardedLibrary(torch.distributed.tensor)
