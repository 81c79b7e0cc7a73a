"""PyTorch hands the gradients a result as it was returned. In half precision they may read it only as a factor."""

import pytest
import torch

import tkc
from tests.devices import load_statements, passes_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIGNATURE = "s: real[N, M], v: real[M, D]"
WEIGHTS = "z[i] = logsumexp[j](s[i, j]); y[i, d] = sum[j](exp(s[i, j] - z[i]) * v[j, d])"
CASES = {
    "a factor": (WEIGHTS, lambda s, v: s.softmax(1) @ v, (), True),
    "switched off": (WEIGHTS, lambda s, v: s.softmax(1) @ v, ("rounded_results",), False),
    "an exponent": (
        "y[i, d] = logsumexp[j](30 * s[i, j] + v[j, d])",
        lambda s, v: (30 * s[..., None].float() + v).logsumexp(1).to(s.dtype),
        (),
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_have_at_most_twice_the_error_of_pytorch(cpu, name):
    statements, formula, disable, is_rounded = CASES[name]
    module = load_statements(cpu, SIGNATURE, *statements.split("; "), disable=disable)
    generator = torch.Generator().manual_seed(0)
    s, v, cotangent = (torch.randn(shape, generator=generator).bfloat16() for shape in [(30, 40), (40, 24), (30, 24)])

    def gradients(function, dtype):
        leaves = [array.to(dtype).clone().requires_grad_() for array in (s, v)]
        return torch.autograd.grad(function(*leaves), leaves, cotangent.to(dtype))

    found = gradients(module.f, s.dtype), gradients(formula, s.dtype), gradients(formula, torch.float64)
    for ours, theirs, right in zip(*found, strict=True):
        assert (ours - right).norm() <= 2 * (theirs - right).norm()
    assert ("rounded_results" in passes_of(module)) == is_rounded


LAYER = "x: real[N, D], k: real[M, D], v: real[M, D], row: int[N]", "h[i, d] = softplus(x[i, d]) / 3"
SCORES = "s[i, j] = sum[d](h[i, d] * k[j, d])"
AFTER_A_RESULT = {
    "attention": ([SCORES, "y[i, d] = softmax[j](s[i, j], v[j, d])"], lambda s, v, row: s.softmax(1) @ v),
    "a normaliser": (
        [SCORES, "z[i] = logsumexp[j](s[i, j])", "y[i, d] = sum[j](exp(s[i, j] - z[i]) * v[j, d])"],
        lambda s, v, row: s.softmax(1) @ v,
    ),
    "a scattered maximum": (
        [SCORES, "top: real[5, M] = -inf", "top[row[i], j] max= s[i, j]", "y[r, d] = sum[j](top[r, j] * v[j, d])"],
        lambda s, v, row: torch.stack([s[row == r].amax(0) for r in range(5)]) @ v,
    ),
    "a divisor": (
        [SCORES, "top[i] = max[j](s[i, j])", "y[i, d] = sum[j](v[j, d] / (1 + top[i] - s[i, j]))"],
        lambda s, v, row: (1 / (1 + s.amax(1, keepdim=True) - s)) @ v,
    ),
    "a loop": (
        [
            "u[i, j] = 0 * x[i, 0] * k[j, 0]",
            "for t in 0:2:",
            "    u[i, j] = u[i, wrap(j + 1)] + sum[d](h[i, d] * k[j, d])",
            "y[i, d] = softmax[j](u[i, j], v[j, d])",
        ],
        lambda s, v, row: (s + s.roll(-1, 1)).softmax(1) @ v,
    ),
}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("scale", [1, 100, 10_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", AFTER_A_RESULT)
def test_what_the_value_stored_fits_the_result_that_it_came_from(cpu, name, dtype, scale, place):
    statements, formula = AFTER_A_RESULT[name]
    module = cpu.load("\n    ".join([f"kernel f({LAYER[0]}) -> h, y:", LAYER[1], *statements]) + "\n")
    generator, row = torch.Generator().manual_seed(0), torch.arange(200, device=place) % 5
    x, k, v = (torch.randn(shape, generator=generator) for shape in [(200, 3), (32, 3), (32, 3)])

    def in_pytorch(x, k, v, row):
        h = torch.nn.functional.softplus(x) / 3
        return h, formula(h @ k.T, v, row)

    def gradients(function, precision):
        leaves = [array.to(dtype).to(place, precision).requires_grad_() for array in (scale * x, k, v / 64)]
        results = function(*leaves, row)
        return torch.autograd.grad(results, leaves, [torch.full_like(one, 0.5) for one in results])

    for ours, right in zip(gradients(module.f, dtype), gradients(in_pytorch, torch.float64), strict=True):
        assert (ours - right).norm() <= 0.01 * right.norm() + 0.01


def test_a_maximum_keeps_its_winners_when_the_result_under_it_is_computed_again():
    """The gradient's plan adds the squares in another order, and so has other last bits than the stored maxima."""
    spec = """
kernel f(x: real[N, D], row: int[N], shift: real[R]) -> y, pooled:
    scale[n] = rsqrt(0.1 + mean[d](x[n, d]**2))
    y[n, d] = x[n, d] * scale[n]
    top: real[R, D] = -9
    top[row[n], d] max= 3 * y[n, d]
    pooled[r, d] = sin(top[r, d] + shift[r])
"""
    generator = torch.Generator().manual_seed(0)
    x, shift = torch.randn(520, 4032, generator=generator).half().T, torch.randn(300, generator=generator).half()
    row = torch.randint(300, (4032,), generator=generator)

    def formula(x, row, shift):
        y = x * (0.1 + (x**2).mean(1, keepdim=True)).rsqrt()
        top = x.new_full((300, 520), -9).scatter_reduce(0, row[:, None].expand_as(y), 3 * y, "amax")
        return y, (top + shift[:, None]).sin()

    def gradient(function, dtype):
        leaf = x.to(dtype).detach().requires_grad_()
        y, pooled = function(leaf, row, shift.to(dtype))
        return torch.autograd.grad([y, pooled], leaf, [torch.ones_like(y), torch.ones_like(pooled)])[0].double()

    errors = (gradient(tkc.load(spec).f, torch.float16) - gradient(formula, torch.float64)).abs()
    assert (errors > 0.02).sum() <= 4  # a near tie may go the other way
