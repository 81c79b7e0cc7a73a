"""Loops, and scans that a call may fold, in the frameworks. The program that is not chosen has empty residuals."""

from functools import cache

import numpy as np
import pytest

import tkc
from tests.devices import Device, assert_close

SPEC = """
kernel scanned(a: real[N], T: int) -> y:
    h: real[T + 1, N]
    h[t, i] = a[i] if t == 0 else sin(h[t - 1, wrap(i - 1)]) * a[i] scan t
    y[i] = h[T, i]

kernel looped(a: real[N], T: int) -> y:
    y[i] = a[i]
    for t in 0:T while y[0] < 1e9:
        y[i] = sin(y[wrap(i - 1)]) * a[i]
"""
BATCH, STEPS = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32), 3
FORMS = ["scanned", "folded", "looped"]


@cache
def kernel_as(form):
    folding = dict.fromkeys(["least_folded_bytes", "least_folded_ratio", "most_unfolded_bytes"] * (form == "folded"), 0)
    module = Device("cpu").prepare(tkc.load(SPEC), **folding)
    return module.looped if form == "looped" else module.scanned


def plain(a, xp):
    y = a
    for _ in range(STEPS):
        y = xp.sin(xp.roll(y, 1)) * a
    return y


@pytest.mark.parametrize("form", FORMS)
def test_torch(form):
    torch = pytest.importorskip("torch")
    found, expected = (torch.tensor(BATCH[0], requires_grad=True) for _ in range(2))
    kernel_as(form)(found, STEPS).square().sum().backward()
    plain(expected, torch).square().sum().backward()
    torch.testing.assert_close(found.grad, expected.grad)
    jacobians = (torch.func.jacrev(f)(found) for f in (lambda a: kernel_as(form)(a, STEPS), lambda a: plain(a, torch)))
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("form", FORMS)
def test_jax(form):
    jax = pytest.importorskip("jax")
    losses = lambda a: (kernel_as(form)(a, STEPS) ** 2).sum(), lambda a: (plain(a, jax.numpy) ** 2).sum()
    found, expected = (np.asarray(jax.jit(jax.vmap(jax.grad(loss)))(BATCH)) for loss in losses)
    assert_close(found, expected, scaled=1e-5)


def test_dask_runs_a_loop_in_one_piece():
    dask_array = pytest.importorskip("dask.array")
    found = kernel_as("looped")(dask_array.from_array(BATCH[0], chunks=2), STEPS).compute()
    assert_close(found, plain(BATCH[0], np), scaled=1e-5)
