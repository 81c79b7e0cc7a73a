"""The kernels of training.tk as people run them in PyTorch, and the hand-tuned kernel where there is one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.races.case import Case, Draw, Function, Race, Tensor

Shape = tuple[int, ...]
WINDOW, CAP = 1024, 30


def normal(*shapes: tuple[Shape, Shape], scale: float = 1.0) -> Callable[[Draw], list[Any]]:
    """Each shape is given in full and small."""
    return lambda draw: [draw.normal(*pair[draw.is_small], scale=scale) for pair in shapes]


def cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (array.repeat_interleave(q.shape[1] // k.shape[1], 1) for array in (k, v))
    j = torch.arange(q.shape[2], device=q.device)
    scores = CAP * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / CAP)
    return scores.masked_fill((j > j[:, None]) | (j <= j[:, None] - WINDOW), -torch.inf).softmax(-1) @ v


def flex_window(q: Tensor, *_: Tensor) -> Function:
    blocks = create_block_mask(lambda b, h, i, j: (j <= i) & (j > i - WINDOW), None, None, q.shape[2], q.shape[2])

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, lambda s, b, h, i, j: CAP * torch.tanh(s / CAP), blocks, enable_gqa=True)

    return torch.compile(call, dynamic=False)


def documents(q: Tensor, k: Tensor, v: Tensor, doc: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], (doc[:, None] == doc).tril())[0]


def flex_documents(q: Tensor, k: Tensor, v: Tensor, doc: Tensor) -> Function:
    """The block mask is made outside the timed call, which favours this peer."""
    blocks = create_block_mask(lambda b, h, i, j: (j <= i) & (doc[i] == doc[j]), None, None, len(doc), len(doc))

    def call(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
        return flex_attention(q[None], k[None], v[None], block_mask=blocks)[0]

    return torch.compile(call, dynamic=False)


def documents_inputs(draw: Draw) -> list[Any]:
    length = draw.size(16384, 256)
    arrays = [draw.normal(draw.size(16, 2), length, draw.size(128, 16)) for _ in range(3)]
    return [*arrays, (draw.integers(length, length) < 12).cumsum(0)]


def linear_loss_inputs(draw: Draw) -> list[Any]:
    x, w = normal(((8192, 2048), (33, 16)), ((65536, 2048), (101, 16)), scale=0.15)(draw)
    return [x, w, draw.integers(len(w), len(x))]


def liger_loss(*_: Tensor) -> Function:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Loss

    return lambda x, w, label: Loss.apply(x, w, label)[0].to(x.dtype)


def liger_rmsnorm(*_: Tensor) -> Function:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction as Norm

    return lambda x, g: Norm.apply(x, g, 1e-6, 0.0, "llama", False)


def contrastive(a: Tensor, b: Tensor) -> Tensor:
    scores, label = (a @ b.T).float(), torch.arange(len(a), device=a.device)
    return ((F.cross_entropy(scores, label) + F.cross_entropy(scores.T, label)) / 2).to(a.dtype)


def conv(x: Tensor, k: Tensor) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), k.permute(0, 3, 1, 2), padding=1).relu().permute(0, 2, 3, 1)


def rotary(x: Tensor, c: Tensor, s: Tensor) -> Tensor:
    (a, b), c, s = x.chunk(2, -1), c.detach()[:, None], s.detach()[:, None]
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def grouped_mm(x: Tensor, w: Tensor, ptr: Tensor) -> Tensor:
    if x.is_cuda and x.shape[1] % 16 == w.shape[1] % 16 == 0:
        return torch._grouped_mm(x, w.mT, offs=ptr[1:].int())
    return torch.cat([part @ one.T for part, one in zip(x.split(ptr.diff().tolist()), w, strict=True)])


def pointers(keys: Tensor, count: int) -> Tensor:
    return F.pad(keys.bincount(minlength=count).cumsum(0), (1, 0))


def expert_inputs(draw: Draw, rows: int) -> list[Any]:
    depth, count = draw.size(1024, 12), draw.size(8, 4)
    return [draw.normal(draw.size(rows, 29), depth), draw.normal(count, draw.size(2048, 10), depth, scale=depth**-0.5)]


def grouped_mm_inputs(draw: Draw) -> list[Any]:
    x, w = expert_inputs(draw, 16384)
    return [x, w, pointers(draw.integers(len(w), len(x)), len(w))]


def moe(x: Tensor, router: Tensor, w: Tensor, count: int) -> Tensor:
    scores, top = (x.float() @ router.float().T).topk(count)
    order = top.flatten().argsort()
    y = grouped_mm(x[order // count], w, pointers(top.flatten(), len(w)))
    gates = scores.softmax(-1).flatten()[order, None].to(y.dtype)
    return x.new_zeros(len(x), w.shape[1]).index_add(0, order // count, y * gates)


def moe_inputs(draw: Draw) -> list[Any]:
    x, w = expert_inputs(draw, 8192)
    return [x, draw.normal(len(w), x.shape[1], scale=x.shape[1] ** -0.5), w, 2]


def int4_mm(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    w = torch.stack([packed & 15, packed >> 4], -1).view(*scale.shape, -1).to(x.dtype) - 8
    return x @ (w * scale[..., None]).flatten(1).T


def int4_mm_inputs(draw: Draw) -> list[Any]:
    side = draw.size(4096, 32)
    packed = draw.integers(256, side, side // 2).to(torch.uint8)
    return [draw.normal(side, side), packed, draw.normal(side, draw.size(32, 2), scale=0.005).abs()]


PRODUCTS = {
    "attention": Case(
        F.scaled_dot_product_attention,
        normal(*[((4, 16, 4096, 128), (2, 2, 65, 16))] * 3),
        {"cudnn": lambda *_: cudnn},
    ),
    "causal": Case(
        partial(F.scaled_dot_product_attention, is_causal=True),
        normal(*[((8, 16, 4096, 64), (2, 2, 65, 16))] * 3),
        {"cudnn": lambda *_: partial(cudnn, is_causal=True)},
    ),
    "window": Case(
        window,
        normal(((1, 16, 8192, 128), (1, 4, 1100, 8)), *[((1, 4, 8192, 128), (1, 2, 1100, 8))] * 2),
        {"flex": flex_window},
    ),
    "documents": Case(documents, documents_inputs, {"flex": flex_documents}),
    "gated": Case(
        lambda x, w, u: F.silu(x @ w.T) * (x @ u.T),
        normal(((8192, 2048), (33, 16)), *[((5632, 2048), (21, 16))] * 2, scale=0.15),
    ),
    "linear_loss": Case(
        lambda x, w, label: F.cross_entropy((x @ w.T).float(), label).to(x.dtype),
        linear_loss_inputs,
        {"liger": liger_loss},
    ),
    "contrastive": Case(contrastive, normal(*[((32768, 512), (33, 16))] * 2, scale=0.2)),
    "conv": Case(conv, normal(((64, 56, 56, 128), (2, 9, 7, 8)), ((128, 3, 3, 128), (5, 3, 3, 8)))),
}
PASSES = {
    "rmsnorm": Case(
        lambda x, g: F.rms_norm(x, g.shape, g, 1e-6),
        normal(((65536, 4096), (33, 16)), ((4096,), (16,))),
        {"liger": liger_rmsnorm},
    ),
    "rotary": Case(rotary, normal(((16, 4096, 32, 128), (2, 9, 3, 8)), *[((4096, 64), (9, 4))] * 2)),
}
EXPERTS = {
    "moe": Case(moe, moe_inputs),
    "grouped_mm": Case(grouped_mm, grouped_mm_inputs),
    "int4_mm": Case(int4_mm, int4_mm_inputs, constants=(2,)),
}
SPEC = Path(__file__).with_suffix(".tk")
SETS = {
    "training": Race(SPEC, "bfloat16", PRODUCTS | PASSES),
    "training32": Race(SPEC, "float32", PRODUCTS),
    "experts": Race(SPEC, "bfloat16", EXPERTS),
}
