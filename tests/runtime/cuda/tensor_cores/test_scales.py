"""In `float16`, a factor is lifted where it would round to 0. For a gradient's, PyTorch needs a loss scale."""

import numpy as np
import pytest
import torch

from tests.devices import passes_of, step_names
from tests.runtime.cuda.tensor_cores.halves import SMALL_TILES, check, draw, load, tensor_notes, with_torch
from tests.runtime.cuda.tensor_cores.test_chains import CASES, LABELS, LOSS, PAIR
from tests.runtime.cuda.tensor_cores.test_groups import STEPS

SMALL_COTANGENT = 2.0**-20
ROUTES = {
    "a chain": ({}, "tensor_cores"),
    "a shared operand": ({"deepest_resident": 8, "tensor_panel_bytes": 4096}, "share_operand"),
    "an operand for each": ({"deepest_resident": 8, "disable": ["share_operand"]}, "tensor_cores"),
}


def assert_accurate(gpu, module, formula, arrays, size):
    """The first argument is small and the others are large, so that its gradient is well within the range."""

    def cotangent(shape):
        return np.asarray(size * np.random.default_rng(1).choice([-1, 1], shape), np.float16)

    value, right, *_ = with_torch(formula, arrays, cotangent, torch.float64)
    found = next(iter(gpu.pull(module.f, arrays, [cotangent(value.shape)])[1].values()))
    assert np.linalg.norm(found - right) < 2e-3 * np.linalg.norm(right)


def small_and_large(rows, columns):
    a, b = draw([(rows, 16), (columns, 16)], "float16")
    return [a * np.float16(2**-14), b * np.float16(2**12)]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("size", [SMALL_COTANGENT, 1])
def test_the_probabilities_of_a_mean_loss_do_not_vanish(gpu, route, size):
    adjustments, name = ROUTES[route]
    module = load(gpu, *LOSS[:2], **SMALL_TILES | adjustments)
    assert_accurate(gpu, module, LOSS[2], [*small_and_large(40, 72), LABELS], 16 * size)
    assert name in passes_of(module)


@pytest.mark.parametrize("route", ["a chain", "an operand for each"])
def test_a_factor_that_holds_a_product_does_not_vanish(gpu, route):
    statements = "y[i, e] = softmax[j if j <= i](sum[d](a[i, d] * b[j, d]), v[j, e])"
    module = load(gpu, PAIR + ", v: real[M, E]", statements, **SMALL_TILES | ROUTES[route][0])

    def formula(a, b, v):
        return (a @ b.T).masked_fill(torch.ones(136, 136).triu(1).bool(), -torch.inf).softmax(-1) @ v

    assert_accurate(gpu, module, formula, [*small_and_large(136, 136), *draw([(136, 8)], "float16")], SMALL_COTANGENT)


def test_a_row_that_is_filtered_out_does_not_set_the_scale(gpu):
    statements = "y = sum[c if keep[c]](w[c] * logsumexp[n](sum[d](a[n, d] * b[c, d])))"
    module = load(gpu, PAIR + ", w: real[M], keep: bool[M]", statements, fallbacks=True, **SMALL_TILES)
    keep = np.arange(72) % 8 > 0
    w = np.where(keep, 0.5, 6e4).astype(np.float16)

    def formula(a, b, w, keep):
        return (w * (a @ b.T).logsumexp(0))[keep].sum()

    assert_accurate(gpu, module, formula, [*small_and_large(40, 72), w, keep], SMALL_COTANGENT)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_gradients_in_float16_pay_for_a_scale(gpu, dtype):
    signature, statements, _, shapes = CASES["loss"]
    module, arrays = load(gpu, signature, statements, **SMALL_TILES), draw(shapes, dtype)
    (value,) = gpu.call(module.f, *arrays)
    assert not any(name.endswith("_scale") for name in step_names(module))
    gpu.pull(module.f, arrays, [value])
    assert any(name.endswith("_scale") for name in step_names(module)) == (dtype == "float16")


SCALED = "x: real[N, K], w: real[M, K], g: real[K], v: real[M, E], c: real[M]"
TINY, HUGE = 2.0**-12, 2.0**11
VECTORS = {  # the formula, PyTorch's, and the sizes of the arguments
    "a gain between a tiny and a huge array": (
        "y[i, j] = sum[k](x[i, k] * (w[j, k] * g[k]))",
        lambda x, w, g, v, c: x @ (w * g).T,
        {"x": TINY, "w": HUGE, "g": TINY},
    ),
    "the other way round": (
        "y[i, j] = sum[k](x[i, k] * g[k] * w[j, k])",
        lambda x, w, g, v, c: (x * g) @ w.T,
        {"x": HUGE, "w": TINY, "g": TINY},
    ),
    "two such products added": (
        "y[i, j] = sum[k](x[i, k] * g[k] * w[j, k]) + sum[k](abs(x[i, k]) * (abs(w[j, k]) * g[k]))",
        lambda x, w, g, v, c: (x * g) @ w.T + (x.abs() * g) @ w.abs().T,
        {"x": HUGE, "w": TINY, "g": TINY},
    ),
    "the scores of a chain": (
        "y[i, e] = sum[j](tanh(sum[k](x[i, k] * g[k] * w[j, k]) * 256) * v[j, e])",
        lambda x, w, g, v, c: (((x * g) @ w.T) * 256).tanh() @ v,
        {"x": HUGE, "w": TINY, "g": TINY, "v": 1 / 64},
    ),
    "its weights": (
        "y[i, e] = sum[j](relu(sum[k](x[i, k] * w[j, k])) * (v[j, e] * c[j]))",
        lambda x, w, g, v, c: (x @ w.T).relu() @ (v * c[:, None]),
        {"x": TINY, "v": HUGE, "c": TINY},
    ),
    "the weights of a softmax": (
        "y[i, e] = softmax[j](sum[k](x[i, k] * w[j, k]) / 4, v[j, e] * c[j])",
        lambda x, w, g, v, c: (x @ w.T / 4).softmax(-1) @ (v * c[:, None]),
        {"v": HUGE, "c": TINY / 256},
    ),
}


@pytest.mark.parametrize("name", VECTORS)
def test_a_small_vector_does_not_take_its_neighbour_out_of_range(gpu, name):
    statements, formula, sizes = VECTORS[name]
    module = load(gpu, SCALED, statements, **SMALL_TILES)
    shapes = {"x": (40, 16), "w": (24, 16), "g": (16,), "v": (24, 16), "c": (24,)}
    drawn = dict(zip(shapes, draw(shapes.values(), "float32"), strict=True))
    arrays = [(array * sizes.get(key, 1)).astype(np.float16) for key, array in drawn.items()]
    right, peer = (
        formula(*(torch.tensor(array, dtype=dtype) for array in arrays)).double().numpy()
        for dtype in (torch.float64, torch.float16)
    )
    assert np.linalg.norm(gpu.call(module.f, *arrays)[0] - right) <= 2 * np.linalg.norm(peer - right)
    assert tensor_notes(module)


@pytest.mark.parametrize("over", ["k", "k if k % 4 > 0"])
def test_the_steps_of_quantised_weights_do_not_shrink_the_cotangent(gpu, over):
    module = load(gpu, PAIR + ", step: real[M]", f"y[i, j] = sum[{over}](a[i, k] * (b[j, k] * step[j]))")
    a, b, step = draw([(16, 40), (24, 40), (24,)], "float16")
    kept = (torch.arange(40) % 4 > 0) | (over == "k")
    arrays = [a, (b * 50).round(), step * np.float16(2**-13)]
    assert_accurate(gpu, module, lambda a, b, step: (a * kept) @ (b * step[:, None]).T, arrays, 2**-8)


def test_nor_do_steps_that_a_key_picks(gpu):
    signature, statements, formula, shapes = STEPS
    x, w, key, step = draw(shapes, "float16")
    arrays = [x, (w * 50).round(), key, step * np.float16(2**-13)]
    assert_accurate(gpu, load(gpu, signature, statements, **SMALL_TILES), formula, arrays, 2**-8)


@pytest.mark.parametrize("route", ROUTES)
def test_each_gradient_undoes_the_scales_of_its_own_factors(gpu, route):
    adjustments, name = ROUTES[route]
    statements = "y[n] = sum[c](tanh(sum[d]((a[n, d] * stop_gradient(r[n])) * (b[c, d] * stop_gradient(s[c])))))"
    module = load(gpu, PAIR + ", r: real[N], s: real[M]", statements, **SMALL_TILES | adjustments)
    arrays = draw([(40, 16), (72, 16), (40,), (72,)], "float16")
    arrays = [array * np.float16(size) for array, size in zip(arrays, [8, 64, 2**-4, 2**-7], strict=True)]

    def formula(a, b, r, s):
        return ((a * r.detach()[:, None]) @ (b * s.detach()[:, None]).T).tanh().sum(1) + 0 * (r.sum() + s.sum())

    check(gpu, module, formula, arrays, "float16")
    assert name in passes_of(module)
