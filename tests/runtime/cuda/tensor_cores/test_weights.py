"""A chain rounds weights that are no smaller than those written, however far apart the scores lie."""

import numpy as np
import pytest
import torch

from tests.devices import step_names
from tests.runtime.cuda.tensor_cores.halves import DTYPES, SMALL_TILES, draw, load, with_torch
from tests.runtime.cuda.tensor_cores.test_chains import QKV, SCORES, chain_count, scores, softmax

ROWS, COLUMNS = torch.arange(40)[:, None], torch.arange(40)
TRIANGLE, BAND = COLUMNS <= ROWS, (ROWS - 8 < COLUMNS) & (COLUMNS <= ROWS)
S, V, IN_BAND = "s[h, i, j]", "v[h, j, e]", "j if i - 8 < j <= i"
GLOBAL, LOCAL = (f"softmax[{over}]({S}, {V})" for over in ("j if j <= i", IN_BAND))
MAXIMUM, SHIFTED = f"m[h, i] = stop_gradient(max[j]({S}))", f"exp({S} - m[h, i])"
NORMALISED = f"t[h, i] = sum[j](p[h, i, j]); y[h, i, e] = sum[j](p[h, i, j] / t[h, i] * {V})"
WEIGHTS = {
    "a band after a triangle": (f"y[h, i, e] = {GLOBAL} + {LOCAL}", lambda s: softmax(s, TRIANGLE) + softmax(s, BAND)),
    "a band before it": (f"y[h, i, e] = {LOCAL} + {GLOBAL}", lambda s: softmax(s, TRIANGLE) + softmax(s, BAND)),
    "a band under the maximum of the row": (
        f"{MAXIMUM}; t[h, i] = sum[{IN_BAND}]({SHIFTED}); y[h, i, e] = sum[{IN_BAND}]({SHIFTED} / t[h, i] * {V})",
        lambda s: softmax(s, BAND),
    ),
    "its divisor in the exponent": (
        f"{MAXIMUM}; z[h, i] = m[h, i] + log(sum[{IN_BAND}]({SHIFTED}))"
        f"; y[h, i, e] = sum[{IN_BAND}](exp({S} - z[h, i]) * {V})",
        lambda s: softmax(s, BAND),
    ),
    "a mask as a factor": (
        f"{MAXIMUM}; p[h, i, j] = {SHIFTED} * (j % 4 == 0); {NORMALISED}",
        lambda s: softmax(s, (COLUMNS % 4 == 0).expand(40, 40)),
    ),
    "no maximum": (f"p[h, i, j] = exp({S} / 4 - 25); {NORMALISED}", lambda s: softmax(s / 4)),
    "one divisor for all rows": (
        f"p[h, i, j] = exp({S} / 4 - 25); t[h] = sum[i, j](p[h, i, j]); y[h, i, e] = sum[j](p[h, i, j] / t[h] * {V})",
        lambda s: softmax(s.flatten(1) / 4).reshape(s.shape),
    ),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_in_float16_do_not_vanish(gpu, name):
    statements, weights = WEIGHTS[name]
    module = load(gpu, QKV, f"{SCORES}; {statements}", **SMALL_TILES)
    *arrays, cotangent = draw([(1, 40, 16)] * 4, "float16", scale=3)
    expected = with_torch(lambda q, k, v: weights(scores(q, k)) @ v, arrays, lambda _: cotangent, torch.float64)
    (value,), gradients = gpu.pull(module.f, arrays, [cotangent])
    for found, right in zip([value, *gradients.values()], expected, strict=True):
        np.testing.assert_allclose(found, right, atol=5e-3 * np.abs(right).max())
    assert chain_count(module) >= 3


def test_two_softmaxes_of_huge_scores_need_no_fallback(gpu):
    """It would store maxima with other last bits than the gradient's scores have."""
    module = load(gpu, QKV, f"{SCORES}; y[h, i, e] = {GLOBAL} + {LOCAL}", **SMALL_TILES)
    q, k, v = draw([(1, 40, 16)] * 3, "bfloat16")
    q *= DTYPES["bfloat16"](2**27)
    _, gradients = gpu.pull(module.f, [q, k, v], [np.ones_like(v)])
    scored = q[0].astype(float) @ k[0].astype(float).T
    winners = np.concatenate([np.where(mask, scored, -np.inf).argmax(1) for mask in (TRIANGLE, BAND)])
    np.testing.assert_array_equal(gradients["v"][0, :, 0], np.bincount(winners, minlength=40))
    assert np.abs(gradients["q"].astype(float)).max() <= 1


@pytest.mark.parametrize(
    "statements",
    [
        f"y[h, i, e] = {GLOBAL} + {LOCAL}",
        f"{MAXIMUM}; p[h, i, j] = {SHIFTED}; {NORMALISED}",
        f"y[h, i, e] = softmax[j]({S}, {V} / 0.75 if uniform(7, h, i, j) >= 0.25 else 0)",
        f"z[h, i] = logaddexp(logsumexp[j]({S}), q[h, i, 0]); y[h, i, e] = sum[j](exp({S} - z[h, i]) * {V})",
    ],
    ids=["two softmaxes", "own maximum", "dropout", "a sink"],
)
def test_a_softmax_in_float16_is_still_one_chain(gpu, statements):
    module = load(gpu, QKV, f"{SCORES}; {statements}", **SMALL_TILES)
    gpu.call(module.f, *draw([(1, 40, 16)] * 3, "float16"))
    assert chain_count(module) == 1, step_names(module)
