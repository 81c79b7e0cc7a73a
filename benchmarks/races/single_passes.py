"""The kernels of single_passes.tk in PyTorch, at the sizes that people run on a large GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.races.case import Case, Draw, Race, Tensor


def uniform(draw: Draw, *shape: int) -> Tensor:
    return torch.rand(shape, device=draw.device, dtype=draw.dtype)


def hashgrid(x: Tensor, table: Tensor, res: Tensor) -> Tensor:
    levels, rows, _ = table.shape
    p = (x[:, None] * res[:, None])[:, :, None]
    side = (torch.arange(8, device=x.device)[:, None] >> torch.arange(3, device=x.device)) & 1
    cell, w = p.floor().long() + side, torch.where(side == 1, p - p.floor(), 1 - (p - p.floor()))
    at = (cell[..., 0] ^ cell[..., 1] * 2654435761 ^ cell[..., 2] * 805459861) % rows
    at = at + rows * torch.arange(levels, device=x.device)[:, None]
    corners = table.flatten(0, 1).index_select(0, at.flatten()).view(*at.shape, -1)
    return ((w[..., 0] * w[..., 1] * w[..., 2])[..., None] * corners).sum(2)


def hashgrid_inputs(draw: Draw) -> list[Any]:
    points, levels, rows = draw.size(2**18, 31), draw.size(16, 3), draw.size(2**19, 64)
    resolutions = (16 * 1.38 ** torch.arange(levels, device=draw.device)).long()
    return [uniform(draw, points, 3), draw.normal(levels, rows, 2), resolutions]


def embedding_bag(table: Tensor, idx: Tensor, ptr: Tensor, weight: Tensor) -> Tensor:
    return F.embedding_bag(idx, table, ptr, mode="sum", per_sample_weights=weight, include_last_offset=True)


def embedding_bag_inputs(draw: Draw) -> list[Any]:
    rows, ptr = draw.size(1_000_000, 50), F.pad(draw.integers(60, draw.size(16384, 7)).cumsum(0), (1, 0))
    return [draw.normal(rows, draw.size(128, 8)), draw.integers(rows, int(ptr[-1])), ptr, draw.normal(int(ptr[-1]))]


def gmm(alpha: Tensor, mu: Tensor, q: Tensor, lower: Tensor, x: Tensor) -> Tensor:
    c, r = torch.triu_indices(mu.shape[1], mu.shape[1], 1, device=x.device)
    root = torch.diag_embed(q.exp())
    root[:, r, c] = lower
    z = torch.einsum("krc,nkc->nkr", root, x[:, None] - mu)
    like = torch.logsumexp(alpha + q.sum(1) - 0.5 * z.square().sum(2), 1).sum()
    return like - len(x) * torch.logsumexp(alpha, 0) - 0.5 * root.square().sum()


def gmm_inputs(draw: Draw) -> list[Any]:
    n, k, d = draw.size(20000, 50), draw.size(100, 4), draw.size(64, 5)
    factors = [draw.normal(k, d, scale=0.1), draw.normal(k, d * (d - 1) // 2, scale=0.1)]
    return [draw.normal(k), uniform(draw, k, d), *factors, draw.normal(n, d)]


def ba(cams: Tensor, points: Tensor, w: Tensor, feat: Tensor, ci: Tensor, xi: Tensor) -> Tensor:
    cam = cams[ci]
    d, th = points[xi] - cam[:, 3:6], cam[:, :3].norm(dim=1, keepdim=True)
    axis = cam[:, :3] / th
    y = d * th.cos() + torch.linalg.cross(axis, d) * th.sin() + axis * (axis * d).sum(1, keepdim=True) * (1 - th.cos())
    u = y[:, :2] / y[:, 2:]
    s = u.square().sum(1, keepdim=True)
    return w[:, None] * (u * (1 + cam[:, 9:10] * s + cam[:, 10:] * s * s) * cam[:, 6:7] + cam[:, 7:9] - feat)


def ba_inputs(draw: Draw) -> list[Any]:
    c, m, p = draw.size(1778, 4), draw.size(993_923, 9), draw.size(5_001_946, 30)
    cams, points = draw.normal(c, 11, scale=0.1), draw.normal(m, 3)
    cams[:, 6] += 1
    points[:, 2] += 10
    return [cams, points, uniform(draw, p), draw.normal(p, 2), draw.integers(c, p), draw.integers(m, p).sort().values]


def hdiff(f: Tensor, coeff: Tensor) -> Tensor:
    mid = f[1:-1, 1:-1]
    lap = 4 * mid - (f[2:, 1:-1] + f[:-2, 1:-1] + f[1:-1, 2:] + f[1:-1, :-2])
    fx, fy = lap[:, 1:-1].diff(dim=0), lap[1:-1].diff(dim=1)
    fx = torch.where(fx * mid[:, 1:-1].diff(dim=0) > 0, 0, fx)
    fy = torch.where(fy * mid[1:-1].diff(dim=1) > 0, 0, fy)
    return f[2:-2, 2:-2] - coeff * (fx.diff(dim=0) + fy.diff(dim=1))


def hdiff_inputs(draw: Draw) -> list[Any]:
    i, j, k = draw.size(1024, 6), draw.size(1024, 7), draw.size(160, 3)
    return [uniform(draw, i + 4, j + 4, k), uniform(draw, i, j, k)]


def spmv(val: Tensor, x: Tensor, ptr: Tensor, col: Tensor) -> Tensor:
    rows = torch.repeat_interleave(ptr.diff(), output_size=len(val))
    return val.new_zeros(len(ptr) - 1).index_add(0, rows, val * x[col])


def spmv_inputs(draw: Draw) -> list[Any]:
    n, entries = draw.size(2**21, 12), draw.size(2**26, 50)
    ptr = F.pad(torch.bincount(draw.integers(n, entries), minlength=n).cumsum(0), (1, 0))
    return [draw.normal(entries), draw.normal(n), ptr, draw.integers(n, entries)]


CASES = {
    "hashgrid": Case(hashgrid, hashgrid_inputs),
    "embedding_bag": Case(embedding_bag, embedding_bag_inputs),
    "gmm": Case(gmm, gmm_inputs, constants=(4,)),
    "ba": Case(ba, ba_inputs, constants=(3,)),
    "hdiff": Case(hdiff, hdiff_inputs),
    "spmv": Case(spmv, spmv_inputs),
}
SETS = {"single_passes": Race(Path(__file__).with_suffix(".tk"), "float32", CASES)}
