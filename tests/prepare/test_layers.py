"""A hidden layer is kept for the gradients or computed again by the call's sizes, with the same results."""

import pytest
import torch

import tkc
from tests.devices import check_against_torch, load_statements, step_names

SIGNATURE, LAYER = "x: real[N, D], w: real[K, D], v: real[O, K]", "sum[d](x[n, d] * w[k, d])"
KEPT = {
    "named": (f"h[n, k] = tanh({LAYER}); y[n, o] = sum[k](v[o, k] * h[n, k])", lambda h, v: h.tanh() @ v.T),
    "bottleneck": (f"y[n, o] = sum[k](v[o, k] * {LAYER})", lambda h, v: h @ v.T),
    "gated": (f"y[n, o] = sum[k](v[o, k] * sin({LAYER}) * {LAYER})", lambda h, v: (h.sin() * h) @ v.T),
    "logits": (f"y[n] = logsumexp[k]({LAYER} + v[0, k])", lambda h, v: (h + v[0]).logsumexp(1)),
    "loss": (f"y = sum[n, o](sum[k](v[o, k] * {LAYER})**2)", lambda h, v: (h @ v.T).square().sum()),
}
AGAIN = {
    "minimum": (f"y[n] = min[k]({LAYER} + v[0, k])", lambda h, v: (h + v[0]).amin(1)),
    "filter": (f"y[n] = sum[k if k <= n](tanh({LAYER}) * v[0, k])", lambda h, v: (h.tanh() * v[0]).tril().sum(1)),
    "chain with a vector": (f"y[n] = sum[k]({LAYER} * v[0, k])", lambda h, v: h @ v[0]),
}


def is_kept(device, case, rows=19, depth=12, width=5, outputs=11):
    statements, formula = case
    module = load_statements(device, SIGNATURE, *statements.split("; "), least_layer_depth=7, least_layer_terms=0)
    shapes = [(rows, depth), (width, depth), (outputs, width)]
    check_against_torch(device, module.f, lambda x, w, v: formula(x @ w.T, v), shapes)
    return any("_kept_" in name for name in step_names(module))


@pytest.mark.parametrize("name", KEPT)
def test_a_small_and_costly_layer_is_kept(backend, name):
    assert is_kept(backend, KEPT[name])


@pytest.mark.parametrize("name", AGAIN)
def test_a_layer_that_the_gradients_need_not_read_whole_is_not(device, name):
    assert not is_kept(device, AGAIN[name])


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("named", {"depth": 6}),
        ("named", {"rows": 90, "width": 90, "depth": 8, "outputs": 2}),
        ("bottleneck", {"width": 6}),
    ],
)
def test_nor_is_one_that_is_shallow_or_large_or_no_bottleneck(device, name, sizes):
    assert not is_kept(device, KEPT[name], **sizes)


def test_second_derivatives_and_tangents_through_a_kept_layer(cpu):
    spec = f"kernel f({SIGNATURE}) -> y:\n    y[n, o] = sum[k](v[o, k] * tanh({LAYER}))\n"
    module = cpu.prepare(tkc.load(spec, order=2), least_layer_depth=2, least_layer_terms=0)
    shapes, generator = ((3, 4), (2, 4), (3, 2)), torch.Generator().manual_seed(0)
    leaves = [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(module.f, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(module.f, leaves)
    assert any("_kept_" in name for name in step_names(module))
