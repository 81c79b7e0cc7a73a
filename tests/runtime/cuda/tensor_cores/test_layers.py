"""A hidden layer is computed once for all its gradients."""

import numpy as np
import pytest
import torch.nn.functional as F

from tests.devices import assert_close, plans_of
from tests.runtime.cuda.tensor_cores.halves import SMALL_TILES, check, draw, load, tensor_notes
from tkc.runtime.schedule.launches import Repeat

OUTPUT = "; y[n, d] = sum[h](a[n, h] * u[d, h])"
CASES = {  # with the number of products in the gradients
    "bias": (
        "x: real[N, D], w: real[H, D], b: real[H], u: real[D, H]",
        "a[n, h] = relu(sum[d](x[n, d] * w[h, d]) + b[h])**2" + OUTPUT,
        lambda x, w, b, u: F.linear(x, w, b).relu().square() @ u.T,
        [(128, 24), (32, 24), (32,), (24, 32)],
        5,
    ),
    "gate": (
        "x: real[N, D], w: real[H, D], g: real[H, D], u: real[D, H]",
        "a[n, h] = silu(sum[d](x[n, d] * w[h, d])) * sum[d](x[n, d] * g[h, d])" + OUTPUT,
        lambda x, w, g, u: (F.silu(x @ w.T) * (x @ g.T)) @ u.T,
        [(128, 24), (32, 24), (32, 24), (24, 32)],
        8,
    ),
}
DEEP = {"deepest_resident": 8, "least_kept_cost": 8, "launch_work": 0, "carried_sum_work": 0} | SMALL_TILES


def products_in(notes):
    return sum(2 if "2 products" in note else 1 for note in notes)


@pytest.mark.parametrize(
    ("name", "dtype"), [("bias", "bfloat16"), ("bias", "float16"), ("bias", "float32"), ("gate", "bfloat16")]
)
def test_each_product_is_done_once(gpu, name, dtype):
    signature, statements, formula, shapes, count = CASES[name]
    module, arrays = load(gpu, signature, statements, **DEEP), draw(shapes, dtype, 0.3)
    gpu.call(module.f, *arrays)
    in_value = products_in(tensor_notes(module))
    check(gpu, module, formula, arrays, dtype)
    assert products_in(tensor_notes(module)) - in_value * (len(plans_of(module)) - 1) == count


def test_a_large_layer_passes_through_panels(gpu):
    signature, statements, formula, _, _ = CASES["bias"]
    module = load(gpu, signature, statements, **DEEP, panel_bytes=0, tensor_panel_bytes=2**13)
    check(gpu, module, formula, draw([(136, 24), (64, 24), (64,), (24, 64)], "bfloat16", 0.3), "bfloat16")
    (plan,) = (plan for plan in plans_of(module) if any(one.name == "share_across_nests" for one in plan.passes))
    assert any(isinstance(step, Repeat) for step in plan.steps)


def test_shared_terms_that_are_no_factor_stay_in_single_precision(gpu):
    """The two taps cancel, so rounding each of them would leave nothing of their sum."""
    layer = "a[n, h] = tanh(sum[k](sum[d](x[pad(2 * n + k), d] * w[h, d]) * s[k])) where n in 0:N"
    module = load(gpu, "x: real[N, D], w: real[H, D], s: real[K], u: real[D, H]", layer + OUTPUT, **DEEP)
    x, w, s, u, cotangent = draw([(64, 24), (32, 24), (2,), (24, 32), (64, 24)], "bfloat16", 0.3)
    x[::2, 0], x[1::2, 0], w[:, 0], s[:] = 256, -256, 1, 1
    hidden = np.tanh(x.astype(float).reshape(32, 2, 24).sum(1) @ w.astype(float).T)
    gradients = gpu.pull(module.f, [x, w, s, u], [cotangent])[1]
    assert_close(gradients["u"].astype(float), cotangent[:32].astype(float).T @ hidden, scaled=0.01)
