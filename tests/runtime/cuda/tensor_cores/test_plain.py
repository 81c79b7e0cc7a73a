"""Products of halves whose operands are expressions, gathered, padded or unpacked, with their epilogues."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.devices import passes_of, step_names
from tests.runtime.cuda.tensor_cores.halves import DTYPES, SMALL_TILES, check, draw, load, tensor_notes

PAIR = "a: real[M, K], b: real[N, K]"
RELU = "y[i, j] = relu(sum[k](a[i, k] * b[j, k]))"
ROWS = np.random.default_rng(2).integers(0, 20, 70)
PACKED = np.random.default_rng(2).integers(0, 256, (24, 16)).astype(np.uint8)


def convolution(x, k):
    return F.conv2d(x.permute(0, 3, 1, 2), k.permute(0, 3, 1, 2), padding=1).relu().permute(0, 2, 3, 1)


def unpacked(x, packed, scale):
    return x @ ((torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8) * scale[:, None]).T


CONVOLUTION = (
    "x: real[B, H, W, C], k: real[F, 3, 3, C]",
    "y[b, h, w, f] = relu(sum[p, q, c](x[b, pad(h + p - 1), pad(w + q - 1), c] * k[f, p, q, c]))"
    " where h in 0:H, w in 0:W",
    convolution,
)
CASES = {
    "epilogue": (PAIR, RELU, lambda a, b: (a @ b.T).relu(), [(72, 80), (40, 80)]),
    "odd sizes": (PAIR, RELU, lambda a, b: (a @ b.T).relu(), [(67, 45), (35, 45)]),
    "bias and residual": (
        "a: real[M, K], b: real[K, N], c: real[N], r: real[M, N]",
        "y[i, j] = tanh(sum[k](a[i, k] * b[k, j]) / 8 + c[j]) + r[i, j]",
        lambda a, b, c, r: (a @ b / 8 + c).tanh() + r,
        [(24, 40), (40, 48), (48,), (24, 48)],
    ),
    "batch": (
        "a: real[B, K, M], b: real[B, K, N]",
        "y[s, j, i] = sum[k](a[s, k, i] * b[s, k, j])**2",
        lambda a, b: (b.mT @ a) ** 2,
        [(3, 24, 16), (3, 24, 40)],
    ),
    "three factors": (
        PAIR + ", w: real[K], s: real[M]",
        "y[i, j] = sum[k](s[i] * a[i, k] * w[k] * sin(b[j, k]))",
        lambda a, b, w, s: s[:, None] * (a * w) @ b.sin().T,
        [(24, 40), (18, 40), (40,), (24,)],
    ),
    "gated": (
        PAIR + ", c: real[N, K]",
        "g[i, j] = sum[k](a[i, k] * b[j, k]); y[i, j] = g[i, j] * sigmoid(g[i, j]) * sum[k](a[i, k] * c[j, k])",
        lambda a, b, c: F.silu(a @ b.T) * (a @ c.T),
        [(40, 24), (32, 24), (32, 24)],
    ),
    "gathered": (
        PAIR + ", at: int[R]",
        "y[r, j] = sum[k](a[at[r], k] * b[j, k])",
        lambda a, b, at: a[at] @ b.T,
        [(20, 24), (40, 24), ROWS],
    ),
    "triangle": (
        PAIR,
        "y[i, j] = sum[k if k <= i](a[i, k] * b[j, k])",
        lambda a, b: a.tril() @ b.T,
        [(40, 40), (24, 40)],
    ),
    "two products added": (
        PAIR + ", c: real[M, L], d: real[L, N]",
        "y[i, j] = tanh((sum[k](a[i, k] * b[j, k]) + sum[l](c[i, l] * d[l, j])) / 16)",
        lambda a, b, c, d: ((a @ b.T + c @ d) / 16).tanh(),
        [(24, 72), (40, 72), (24, 136), (136, 40)],
    ),
    "groups": (
        "a: real[M, K], b: real[E, N, K], group: int[M]",
        "y[i, j] = sum[e, k if group[i] == e](a[i, k] * b[e, j, k])",
        lambda a, b, group: (b[group] @ a[..., None])[..., 0],
        [(150, 72), (4, 24, 72), np.repeat([0, 1, 3], [70, 3, 77])],
    ),
    "convolution": (*CONVOLUTION, [(2, 6, 7, 8), (16, 3, 3, 8)]),
    "channels first, with a stride": (
        "x: real[B, C, H, W], k: real[F, C, 3, 3]",
        "y[b, f, h, w] = sum[c, p, q](x[b, c, pad(2 * h + p - 1), pad(2 * w + q - 1)] * k[f, c, p, q])"
        " where h in 0:(H + 1) // 2, w in 0:(W + 1) // 2",
        lambda x, k: F.conv2d(x, k, stride=2, padding=1),
        [(2, 8, 8, 7), (16, 8, 3, 3)],
    ),
    "three channels": (*CONVOLUTION, [(2, 6, 7, 3), (5, 3, 3, 3)]),
    "unpacked": (
        "x: real[N, 2 * P], packed: int[F, P], scale: real[F]",
        "y[n, f] = sum[d](x[n, d] * (packed[f, d // 2] // (16 if d % 2 == 1 else 1) % 16 - 8) * scale[f])",
        unpacked,
        [(20, 32), PACKED, (24,)],
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_a_product_and_its_gradients(gpu, name, dtype):
    signature, statements, formula, shapes = CASES[name]
    module = load(gpu, signature, statements, **SMALL_TILES)
    check(gpu, module, formula, draw(shapes, dtype), dtype)
    assert len(tensor_notes(module)) >= 3


@pytest.mark.parametrize("disable", [(), ("wgmma",)], ids=["wgmma", "mma.sync"])
@pytest.mark.parametrize("tile", [(128, 256, 4, 1), (128, 128, 3, 2), (128, 64, 4, 2), (64, 64, 4, 2)], ids=str)
def test_every_tile_in_every_layout(gpu, tile, disable):
    module = load(gpu, PAIR, RELU, ptx=True, disable=["blas", *disable], product_tiles=(tile,))
    check(gpu, module, lambda a, b: (a @ b.T).relu(), draw([(136, 200), (264, 200)], "bfloat16"), "bfloat16")
    assert ("wgmma" in passes_of(module)) == (not disable)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_plain_product_goes_to_cublas_as_it_is(gpu, dtype):
    module = load(gpu, "a: real[B, M, K], b: real[B, N, K]", "y[s, i, j] = sum[k](a[s, i, k] * b[s, j, k])")
    check(gpu, module, lambda a, b: a @ b.mT, draw([(3, 21, 33), (3, 19, 33)], dtype), dtype)
    assert tensor_notes(module) == ["cuBLAS"] * 3
    assert "tile" not in passes_of(module)


def test_an_operand_that_is_stored_without_its_mask_stays_off_cublas(gpu):
    module = load(gpu, PAIR + ", keep: bool[H]", "y[h, i, j] = sum[k]((sin(a[i, k]) if keep[h] else 0) * b[j, k])")
    arrays = draw([(24, 40), (16, 40), np.array([True, False, True])], "bfloat16")
    check(gpu, module, lambda a, b, keep: keep[:, None, None] * (a.sin() @ b.T), arrays, "bfloat16")
    assert tensor_notes(module)[0] != "cuBLAS"


def test_a_long_sum_with_few_results_is_cut_into_pieces(gpu):
    module = load(gpu, PAIR, RELU, shortest_piece=2)
    check(gpu, module, lambda a, b: (a @ b.T).relu(), draw([(16, 456), (24, 456)], "float16"), "float16")
    assert "split_reducers" in passes_of(module)


def test_views_that_are_strided_or_misaligned(gpu):
    a, b = draw([(48, 81), (40, 48)], "bfloat16")
    module = load(gpu, PAIR, RELU, **SMALL_TILES)
    check(gpu, module, lambda a, b: (a @ b.T).relu(), [a[::-2, 1:41], b.T[:24]], "bfloat16")


def test_windows_are_read_from_a_copy_with_the_channels_last(gpu):
    signature, statements, formula, _ = CASES["channels first, with a stride"]
    module = load(gpu, signature, statements, **SMALL_TILES)
    check(gpu, module, formula, draw([(1, 8, 12, 14), (8, 8, 3, 3)], "bfloat16"), "bfloat16")
    assert {"f_y_channels", "f_dk_channels"} <= set(step_names(module))


def test_a_large_operand_is_stored_in_panels(gpu):
    module = load(gpu, PAIR, "y[i, j] = sum[k](cos(a[i, k]) * b[j, k])", tensor_panel_bytes=2048)
    check(gpu, module, lambda a, b: a.cos() @ b.T, draw([(70, 40), (16, 40)], "bfloat16"), "bfloat16")
    assert any("panels" in line for call in module.f.declaration.warm_calls.values() for line in call.plan.describe())


def test_a_filter_drops_nan(gpu):
    clean = draw([(24, 40), (16, 40)], "bfloat16")
    a, b = (array.copy() for array in clean)
    a[np.triu_indices(24, 1, 40)] = b[:, 24:] = np.nan
    module = load(gpu, PAIR, CASES["triangle"][1], fallbacks=True)
    check(gpu, module, lambda a, b: a.tril() @ b.T, [a, b], "bfloat16", reference=clean)


def test_a_factor_that_overflows_float16_does_no_harm(gpu):
    a, b = np.full((16, 24), 300, np.float16), np.full((24, 24), 2.0**-10, np.float16)
    module = load(gpu, PAIR, "y[i, j] = tanh(sum[k](a[i, k]**2 * b[j, k]) / 4096)", fallbacks=True)
    np.testing.assert_allclose(gpu.call(module.f, a, b)[0], np.tanh(24 * 300**2 / 2**22), rtol=1e-3)
    assert tensor_notes(module)


def test_a_bad_subscript_of_an_operand_is_reported(gpu):
    signature, statements, _, shapes = CASES["gathered"]
    a, b, at = draw(shapes, "float16")
    with pytest.raises(IndexError, match="subscript 20 is out of range for axis 0 of a"):
        gpu.call(load(gpu, signature, statements).f, a, b, np.append(at, 20))


def test_a_mix_of_half_and_single_keeps_the_accuracy_of_single(gpu):
    a, b = draw([(24, 40), (16, 40)], "bfloat16")
    b = b.astype(np.float32) * np.float32(1.001)
    for signature in (PAIR, "a: real[M, K], b: f32[N, K]"):
        module = load(gpu, signature, "y[i, j] = f32(sum[k](a[i, k] * b[j, k]))")
        np.testing.assert_allclose(gpu.call(module.f, a, b)[0], a.astype(float) @ b.T.astype(float), atol=2e-5)
