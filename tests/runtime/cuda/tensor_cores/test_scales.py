"""In `float16`, a gradient's factor is lifted where it would round to 0. PyTorch needs a loss scale for that."""

import numpy as np
import pytest
import torch

from tests.devices import passes_of, step_names
from tests.runtime.cuda.tensor_cores.halves import SMALL_TILES, draw, load, with_torch
from tests.runtime.cuda.tensor_cores.test_chains import CASES, LABELS, LOSS, PAIR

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
