"""Scans whose steps compose, which a GPU runs in parallel along their own axis, against plain loops."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tkc
from tests.devices import assert_close, passes_of, step_names, steps_of

STEPS = {  # the right side in a spec, the same in Python, and what lies before the start
    "total": ("H + u[@]", lambda h, a, u: h + u, 0),
    "decay": ("a[@] * H + u[@]", lambda h, a, u: a * h + u, 0),
    "alternating": ("u[@] - H / (2 + a[@] * a[@])", lambda h, a, u: u - h / (2 + a * a), 0),
    "restarting": ("u[@] if a[@] > 0.9 else H + u[@]", lambda h, a, u: torch.where(a > 0.9, u, h + u), 0),
    "product": ("H * (1 + a[@] / 100)", lambda h, a, u: h * (1 + a / 100) + 0 * u, 1),
    "record": ("max(H, u[@])", lambda h, a, u: torch.maximum(h, u) + 0 * a, -np.inf),
    "queue": ("max(H + a[@] - 0.1, u[@])", lambda h, a, u: torch.maximum(h + a - 0.1, u), 0),
    "nearest": ("min(H + abs(a[@]), u[@])", lambda h, a, u: torch.minimum(h + abs(a), u), np.inf),
    "squashed": ("tanh(H) * a[@] + u[@]", lambda h, a, u: torch.tanh(h) * a + u, 0),
}


def scan_spec(name, backwards=False, along_rows=True, kind="real"):
    step, _, before = STEPS[name]
    place = "b, {}" if along_rows else "{}, b"
    earlier = place.format(f"pad(t {'+' if backwards else '-'} 1, {before})")
    right = step.replace("H", f"h[{earlier}]").replace("@", place.format("t"))
    return (
        f"kernel f(a: {kind}[M, N], u: {kind}[M, N]) -> h:\n    h: {kind}[M, N]\n"
        f"    h[{place.format('t')}] = {right} scan {'-' * backwards}t\n"
    )


def looped(name, a, u, backwards=False):
    _, step, before = STEPS[name]
    h, columns = torch.full_like(u[:, 0], before), {}
    for t in sorted(range(u.shape[1]), reverse=backwards):
        h = columns[t] = step(h, a[:, t], u[:, t])
    return torch.stack([columns[t] for t in range(u.shape[1])], 1)


def check_scan(device, name, shape, backwards=False, along_rows=True, kind="real"):
    rng = np.random.default_rng(0)
    a, u, cotangent = rng.uniform(-1, 1, (3, *shape))
    if kind == "complex":
        a, u, cotangent = (array * np.exp(1j * rng.uniform(0, 6, shape)) for array in (a, u, cotangent))
    leaves = [torch.tensor(array, requires_grad=True) for array in (a, u)]
    expected = looped(name, *leaves, backwards)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(cotangent), materialize_grads=True)
    a, u, cotangent = (np.ascontiguousarray(array if along_rows else array.T) for array in (a, u, cotangent))
    (h,), gradients = device.pull(device.load(scan_spec(name, backwards, along_rows, kind)).f, [a, u], [cotangent])
    for found, right in zip((h, *gradients.values()), (expected.detach(), *wanted), strict=True):
        assert_allclose(found if along_rows else found.T, right.resolve_conj(), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("shape", "along_rows"), [((5, 37), True), ((2, 301), True), ((7, 20), False)])
def test_each_kind_of_step(tuned_gpu, name, shape, along_rows):
    check_scan(tuned_gpu, name, shape, backwards=shape[0] == 2, along_rows=along_rows)


@pytest.mark.parametrize("along_rows", [True, False])
def test_complex_state(tuned_gpu, along_rows):
    check_scan(tuned_gpu, "decay", (3, 140 if along_rows else 10), along_rows=along_rows, kind="complex")


@pytest.mark.parametrize("along_rows", [True, False])
def test_long_sequences_are_cut_into_segments(gpu, along_rows):
    check_scan(gpu, "decay", (2, 4500), along_rows=along_rows)


@pytest.mark.parametrize(
    ("shape", "along_rows", "has_segments"), [((5, 37), True, False), ((2, 301), True, True), ((7, 3), False, True)]
)
def test_tiny_thresholds_reach_warps_threads_and_segments(tuned_gpu, shape, along_rows, has_segments):
    ops, u = tuned_gpu.prepare(tkc.load(scan_spec("total", along_rows=along_rows), order=0)), np.ones(shape)
    assert_array_equal(tuned_gpu.call(ops.f, u, u)[0], u.cumsum(int(along_rows)))
    assert "parallel_scan" in passes_of(ops)
    assert any(name.endswith("_ends") for name in step_names(ops)) == has_segments
    assert ("lane 32 threads" in steps_of(ops)[-1].note) == along_rows


def test_integers_are_exact(tuned_gpu):
    u = np.random.default_rng(0).integers(-(2**52), 2**52, (3, 300))
    assert_array_equal(tuned_gpu.call(tuned_gpu.load(scan_spec("total", kind="int")).f, u, u)[0], u.cumsum(1))


@pytest.mark.parametrize("name", ["total", "decay", "restarting", "record", "queue"])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_spread_as_in_the_loop(tuned_gpu, name, odd):
    a, u = np.random.default_rng(1).uniform(-1, 1, (2, 2, 200))
    u[0, 70], a[0, 90], a[1, 150] = odd, 0.95, odd
    expected = looped(name, torch.tensor(a if name != "record" else 0 * u[1:]), torch.tensor(u)).numpy()
    assert_close(tuned_gpu.call(tuned_gpu.load(scan_spec(name)).f, a, u)[0], expected, atol=1e-11)


def test_steps_that_overflow_only_when_composed(tuned_gpu):
    a, u = np.full((1, 200), 1e30, np.float32), np.zeros((1, 200), np.float32)
    u[0, -1] = 5
    assert_array_equal(tuned_gpu.call(tuned_gpu.load(scan_spec("decay")).f, a, u)[0], u)
