"""A min, max or logsumexp across ranks. PyTorch has no partial logsumexp, nor a first winner among ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .cutting import CutCall, ordered_merge, run_piece, shifts_of
from .interface import SizeCut
from .torch_sharded import ShardedLibrary


def run_and_merge(
    library: ShardedLibrary, call: CutCall, cuts: Sequence[SizeCut | None], shards: Sequence[Any]
) -> Sequence[Any]:
    """The local outputs, with those merged that cannot stay partial. Autograd differentiates the merge."""
    api, torch, (mesh, _), task = library.api, library.local.torch, library.on_mesh(call), call.task

    def gathered(result: str, piece: Any) -> Any:
        """The pieces that are to be merged with this one, stacked in order."""
        stacked = library.placements(call, cuts, result, api.Shard(0), shift=1)
        shape = (mesh.size(stacked.index(api.Shard(0))), *call.bound.binding.shapes[result])
        parts = library.assemble(piece[None], mesh, stacked, shape)
        return parts.redistribute(mesh, library.placements(call, cuts, result, api.Replicate(), shift=1)).to_local()

    def first_winners(result: str, op: str, piece: Any) -> Any:
        """For each entry, the first rank with a term that is the result, or NaN."""
        parts = gathered(result, piece)
        attains = (parts == getattr(parts, op)(0).values) | parts.isnan()
        if census := call.census_task(result):
            attains &= gathered(result, run_piece(census, shards)[0]) == 0
        return attains.int().argmax(0)

    winners, masks = {}, []
    contested = any({"min", "max"} & {*cut.merges.values()} for cut in cuts if cut)
    if contested and task.declaration.masked and library.local.is_traced(shards):
        with torch.no_grad():
            results = tuple(call.masks.values())
            for result, piece in zip(results, run_piece(task._replace(outputs=results), shards), strict=True):
                if cut := ordered_merge(cuts, result):
                    winners[result] = first_winners(result, cut.merges[result], piece)
                    masks.append(winners[result] == mesh.get_local_rank(cuts.index(cut)))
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
        if not (cut := ordered_merge(cuts, slot)) or cut.merges[slot] == "shift":
            continue
        parts = gathered(slot, piece)
        if slot in winners:
            outputs[slot] = parts.gather(0, winners[slot][None])[0]
        elif shift := shifts_of(cut).get(slot):
            outputs[shift], outputs[slot] = merged_logsumexp(gathered(shift, outputs[shift].detach()), parts)
        else:
            outputs[slot] = getattr(parts, cut.merges[slot])(0).values
    return list(outputs.values())
