"""PyTorch hands the gradients a result as it was returned. In half precision they may read it only as a factor."""

import pytest
import torch

from tests.devices import load_statements, passes_of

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
