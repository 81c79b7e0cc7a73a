"""Under `torch.autocast`, products of single-precision tensors are rounded, in the backward pass as in the forward."""

import pytest
import torch

import tkc
from tests.devices import plans_of

SPEC = "kernel f(a: real[M, K], b: real[N, K]) -> y:\n    y[i, j] = tanh(sum[k](a[i, k] * b[j, k]) / 16)\n"
CALLS = {
    "eager": lambda f: f,
    "compiled": lambda f: torch.compile(lambda a, b: f(a, b), backend="aot_eager", fullgraph=True),
}


def formula(a, b):
    return (a @ b.T / 16).tanh()


@pytest.fixture
def autocast():
    """As the context manager, which does nothing where there is no GPU."""

    def switch(dtype):
        torch.set_autocast_enabled("cuda", dtype is not None)
        torch.set_autocast_dtype("cuda", dtype or torch.float16)

    yield switch
    switch(None)


@pytest.mark.parametrize(("dtype", "half"), [(torch.float32, "bfloat16"), (torch.float64, "")], ids=str)
def test_the_gradients_keep_the_setting_of_their_call(autocast, dtype, half):
    module = tkc.load(SPEC)
    a, b = (torch.ones(3, 4, dtype=dtype, requires_grad=True) for _ in range(2))
    autocast(torch.bfloat16)
    y, (z, pullback) = module.f(a, b), module.f.vjp(a.detach(), b.detach())
    autocast(None)
    y.sum().backward()
    pullback(z)
    assert y.dtype == dtype
    calls = [call for call in module.f.declaration.warm_calls.values() if hasattr(call, "plan")]
    assert {call.bound.task.program for call in calls} == {"forward", "backward"}
    assert {call.bound.request().half_dtype for call in calls} == {half}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_products_run_on_tensor_cores(call, dtype):
    module = tkc.load(SPEC)
    a, b, cotangent = (torch.randn(512, 512, device="cuda") for _ in range(3))

    def results(function, precision):
        leaves = [array.to(precision).clone().requires_grad_() for array in (a, b)]
        with torch.autocast("cuda", dtype):
            y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, cotangent.to(y.dtype))

    found = results(CALLS[call](module.f), a.dtype), results(formula, a.dtype), results(formula, torch.float64)
    for ours, theirs, right in zip(*found, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - right).norm() <= 2 * (theirs - right).norm()
    assert all("tensor_cores" in (fired.name for fired in plan.passes) for plan in plans_of(module))
