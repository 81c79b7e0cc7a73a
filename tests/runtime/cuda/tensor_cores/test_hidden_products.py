"""Sums that are no product themselves, and scatters of products too large to store, reach the tensor cores."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.devices import assert_close, passes_of, plans_of
from tests.runtime.cuda.tensor_cores.halves import (
    SMALL_TILES,
    check,
    draw,
    load,
    most_terms_off_tensor_cores,
    tensor_notes,
)
from tkc.runtime.schedule.launches import Repeat

LAYER = "x: real[N, D], w: real[F, D]"
HIDDEN = {
    "gain": (
        LAYER + ", g: real[D]",
        "v[n] = mean[d](x[n, d]**2); y[n, f] = sum[d](x[n, d] / sqrt(v[n] + 1e-5) * g[d] * w[f, d])",
        lambda x, w, g: F.rms_norm(x, g.shape, g, 1e-5) @ w.T,
        [(72, 40), (48, 40), (40,)],
    ),
    "slope": (
        LAYER + ", a: real[D]",
        "y[n, f] = sum[d]((x[n, d] if x[n, d] > 0 else a[d] * x[n, d]) * w[f, d])",
        lambda x, w, a: F.prelu(x, a) @ w.T,
        [(67, 45), (43, 45), (45,)],
    ),
    "knots": (
        "x: real[N, D], w: real[F, D, G], c: real[G]",
        "y[n, f] = sum[d, g](exp(-(x[n, d] - c[g])**2) * w[f, d, g])",
        lambda x, w, c: (-((x[..., None] - c) ** 2)).exp().flatten(1) @ w.flatten(1).T,
        [(72, 4), (40, 4, 12), (12,)],
    ),
    "filtered terms": (
        LAYER + ", t: real[N, F]",
        "y[f] = sum[n, d if d % 3 != 1 and n != f](x[n, d] * w[f, d] * tanh(t[n, f]))",
        lambda x, w, t: ((x * (torch.arange(40) % 3 != 1)) @ w.T * t.tanh() * (1 - torch.eye(72, 48))).sum(0),
        [(72, 40), (48, 40), (72, 48)],
    ),
    "before a window": (
        "x: real[N, D], w: real[F, K, D], g: real[D]",
        "y[n, f] = sum[k, d](relu(x[n + k, d] * g[d]) * w[f, k, d])",
        lambda x, w, g: torch.einsum("ndk,fkd->nf", (x * g).relu().unfold(0, 3, 1), w),
        [(50, 24), (40, 3, 24), (24,)],
    ),
    "a checked read in a branch": (
        LAYER + ", v: real[D, F], at: int[M]",
        "h[m, f] = relu(sum[d](x[at[m], d] * w[f, d])); y: real[N, D]; y[at[m], d] += sum[f](h[m, f] * v[d, f])",
        lambda x, w, v, at: torch.zeros_like(x).index_add(0, at, (x[at] @ w.T).relu() @ v.T),
        [(60, 40), (48, 40), (40, 48), np.random.default_rng(3).integers(0, 60, 72)],
    ),
    "three sides": (
        "x: real[N, D], z: real[N, C], w: real[F, D, C]",
        "y[n, f] = sum[d, c](x[n, d] * w[f, d, c] * z[n, c])",
        F.bilinear,
        [(40, 8), (40, 12), (24, 8, 12)],
    ),
}
RNG = np.random.default_rng(5)
SOURCES, TARGETS, BUCKETS = RNG.integers(0, 12, 150), RNG.integers(0, 12, 150), RNG.integers(0, 5, 110)
SCATTERS = {
    "edges": (
        LAYER + ", src: int[M], dst: int[M]",
        "y: real[N, F]; y[dst[m], f] += tanh(sum[d](x[src[m], d] * w[f, d]) / 4)",
        lambda x, w, src, dst: x.new_zeros(12, 24).index_add(0, dst, (x[src] @ w.T / 4).tanh()),
        [(12, 32), (24, 32), SOURCES, TARGETS],
    ),
    "neighbours": (
        "x: real[N, D], w: real[K, F, D], near: int[M, K]",
        "y[m, f] = sum[k, d if near[m, k] >= 0](x[near[m, k], d] * w[k, f, d])",
        lambda x, w, near: torch.einsum("mkd,kfd->mf", x[near] * (near >= 0)[..., None], w),
        [(11, 32), (3, 24, 32), SOURCES.reshape(50, 3) - 1],
    ),
    "a key for each batch": (
        "x: real[B, N, D], w: real[E, F, D], key: int[B]",
        "y[b, n, f] = sum[d](x[b, n, d] * w[key[b], f, d])",
        lambda x, w, key: x @ w[key].mT,
        [(7, 16, 32), (2, 24, 32), SOURCES[:7] % 2],
    ),
    "a table of biases": (
        "q: real[N, D], k: real[M, D], v: real[M, D], t: real[G], bucket: int[N + M]",
        "s[i, j] = sum[d](q[i, d] * k[j, d]) / 4 + t[bucket[i + j]]; y[i, e] = softmax[j](s[i, j], v[j, e])",
        lambda q, k, v, t, bucket: (q @ k.T / 4 + t[bucket.unfold(0, 40, 1)[:70]]).softmax(1) @ v,
        [(70, 16), (40, 16), (40, 16), (5,), BUCKETS],
    ),
}
IN_PANELS = {"panel_bytes": 2**13, "least_group_rows": 2**10} | SMALL_TILES
IN_PANELS |= {"most_filtered_rows": 0, "most_filtered_rows_if_atomic": 0}  # as if the rows were many


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in HIDDEN), ("gain", "float16"), ("knots", "float16")]
)
def test_a_hidden_product(gpu, name, dtype):
    signature, statements, formula, shapes = HIDDEN[name]
    module = load(gpu, signature, statements, **SMALL_TILES)
    check(gpu, module, formula, draw(shapes, dtype), dtype)
    assert "hidden_products" in passes_of(module)
    assert most_terms_off_tensor_cores(module) < 40 * 8 * 12 * 24


def test_one_too_large_to_store_becomes_the_scores_of_a_chain(gpu):
    signature = "a: real[N, D], b: real[M, D], r: real[N], c: real[M]"
    module = load(
        gpu, signature, "y[i] = sum[j, d](a[i, d] * b[j, d] * cos(r[i] * c[j]))", panel_bytes=0, **SMALL_TILES
    )
    arrays = draw([(72, 16), (80, 16), (72,), (80,)], "bfloat16")
    check(gpu, module, lambda a, b, r, c: (a @ b.T * r.outer(c).cos()).sum(1), arrays, "bfloat16")
    assert "hidden_products" in passes_of(module)
    assert any("chain" in note for note in tensor_notes(module))


def test_a_bias_sums_its_cotangent_before_the_product(gpu):
    module = load(gpu, LAYER + ", b: real[D]", "y[n, f] = sum[d]((x[n, d] + b[d]) * w[f, d])", **SMALL_TILES)
    check(gpu, module, lambda x, w, b: (x + b) @ w.T, draw([(72, 40), (48, 40), (40,)], "bfloat16"), "bfloat16")
    assert "hidden_products" not in passes_of(module)


def test_what_a_filter_drops_may_be_nan(gpu):
    signature, statements, formula, shapes = HIDDEN["filtered terms"]
    clean = draw(shapes, "bfloat16")
    x, w, t = (array.copy() for array in clean)
    x[:, 1], w[:, 4], t[7, 7] = np.nan, np.inf, np.nan
    module = load(gpu, signature, statements, fallbacks=True, **SMALL_TILES)
    (value,) = gpu.call(module.f, x, w, t)
    assert_close(value.astype(float), formula(*(torch.tensor(one.astype(float)) for one in clean)).numpy(), scaled=0.01)


def test_a_zero_cotangent_still_cancels_an_infinite_derivative(gpu):
    module = load(gpu, LAYER + ", a: real[D]", "y[n, f] = sum[d](sqrt(x[n, d] * a[d]) * w[f, d])", fallbacks=True)
    x, w, a, cotangent = (abs(one) for one in draw([(40, 24), (32, 24), (24,), (40, 32)], "bfloat16"))
    x[3], cotangent[3] = 0, 0
    found = gpu.pull(module.f, [x, w, a], [cotangent])[1]["a"]
    x, w, a, cotangent = (one.astype(float) for one in (x, w, a, cotangent))
    assert_close(found.astype(float), (cotangent @ w * np.sqrt(x / a) / 2).sum(0), rtol=0.01)
    assert "hidden_products" in passes_of(module)


@pytest.mark.parametrize(("name", "dtype"), [*((name, "bfloat16") for name in SCATTERS), ("edges", "float16")])
def test_a_scatter_in_panels(gpu, name, dtype):
    signature, statements, formula, shapes = SCATTERS[name]
    module = load(gpu, signature, statements, **IN_PANELS)
    check(gpu, module, formula, draw(shapes, dtype), dtype)
    assert "scatter_in_panels" in passes_of(module)
    assert any(isinstance(step, Repeat) for plan in plans_of(module) for step in plan.steps)


def test_only_a_deep_or_a_nested_product_repays_the_panels(gpu):
    signature, statements, formula, shapes = SCATTERS["edges"]
    module = load(gpu, signature, statements, least_scattered_depth=33, **IN_PANELS)
    arrays = draw(shapes, "bfloat16")
    gpu.call(module.f, *arrays)
    assert "scatter_in_panels" not in passes_of(module)
    check(gpu, module, formula, arrays, "bfloat16")
    assert "scatter_in_panels" in passes_of(module)


def test_one_plan_serves_the_lengths_of_its_class(gpu):
    signature = LAYER + ", g: real[D], src: int[M]"
    statements = "y[m, f] = sum[d](tanh(x[src[m], d] * g[d]) * w[f, d])"
    module = load(gpu, signature, statements, force=["size_classes"], **IN_PANELS)
    for edges in (150, 151, 144, 159, 160, 161):
        arrays = draw([(12, 32), (16, 32), (32,), np.resize(SOURCES, edges)], "bfloat16")
        check(gpu, module, lambda x, w, g, src: (x[src] * g).tanh() @ w.T, arrays, "bfloat16")
    assert {"size_classes", "scatter_in_panels", "hidden_products"} <= set(passes_of(module))


@pytest.mark.parametrize("crowded", [slice(0, 400), slice(400, 800), slice(800, None)])
def test_a_crowded_row_in_any_panel_keeps_the_others_terms(gpu, crowded):
    statements = "y: real[N, F]; y[n, f] += b[n, f]; y[at[m], f] += sum[d](x[m, d] * w[f, d])"
    signature = "x: real[M, D], w: real[F, D], b: real[N, F], at: int[M]"
    module = load(gpu, signature, statements, fallbacks=True, panel_bytes=2**15, launch_work=0, **SMALL_TILES)
    x, w, b = draw([(1030, 8), (16, 8), (200, 16)], "float16")
    at = np.random.default_rng(2).integers(0, 200, 1030)
    at[crowded] = 7
    expected = b.astype(float)
    np.add.at(expected, at, x.astype(float) @ w.astype(float).T)
    assert_close(gpu.call(module.f, x, w, b, at)[0].astype(float), expected, rtol=2**-10, atol=1e-4)
    assert "scatter_in_panels" in passes_of(module)


@pytest.mark.parametrize("place", [0, 149])
def test_a_bad_subscript_in_any_panel_is_reported(gpu, place):
    signature, statements, _, shapes = SCATTERS["edges"]
    targets = np.where(np.arange(150) == place, 12, TARGETS)
    with pytest.raises(IndexError, match="subscript 12 is out of range for axis 0 of y"):
        gpu.call(load(gpu, signature, statements, **IN_PANELS).f, *draw([*shapes[:3], targets], "bfloat16"))


def test_a_slope_that_repeats_along_the_terms_of_picked_weights(gpu):
    """Its gradient has a sum whose index starts where a loop inside that sum says."""
    signature = "x: real[B, N, D], w: real[E, F, D], a: real[F], key: int[N]"
    statements = (
        "t[b, n, f] = sum[d]((x[b, n, d] if x[b, n, d] > 0 else x[b, n, d] * a[wrap(d)]) * w[key[n], f, d]) / 8; "
        "y[b] = sum[n, f if f <= n](softplus(t[b, n, f]))"
    )

    def formula(x, w, a, key):
        t = torch.einsum("bnd,nfd->bnf", torch.where(x > 0, x, x * a.repeat(3)), w[key]) / 8
        return F.softplus(t).tril().sum((1, 2))

    arrays = draw([(2, 67, 72), (3, 24, 72), (24,), SOURCES[:67] % 3], "float16")
    check(gpu, load(gpu, signature, statements, **SMALL_TILES), formula, arrays, "float16")
