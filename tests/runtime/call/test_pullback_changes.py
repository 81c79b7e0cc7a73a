"""A pullback gives the gradient at the values of its call, or raises, whatever is changed in place meanwhile."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tkc
from tests import fake_cupy
from tkc.runtime.call import device_samples

SPEC = """
kernel decay(x: real[N], a: real) -> h:
    h: real[N]
    h[t] = a * h[pad(t - 1)] + x[t] scan t

kernel square(x: real[N]) -> y:
    y[i] = x[i]**2

kernel corner(x: complex[N, M], w: real[K], v: real[K]) -> y:
    y = real(x[1, 1]) * sum[k](w[k] * v[k])

kernel several(a: real[N], b: real[N], c: real[N], d: bool[N], e: int[N], w: real) -> y:
    y = w * (a[1] + b[1] + c[1] + e[1]) if d[1] else 0
"""
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLACES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
LARGE = 2**18


def settle(device):
    if device.name == "cuda":
        device.xp.cuda.Device().synchronize()


def test_small_arguments_and_results_may_change(device):
    x, a = device.put((np.ones(3), np.array(0.5)))
    h, pullback = device.load(SPEC).decay.vjp(x, a)
    h[1], x[0], a[...] = 7, 9, 3
    dx, da = device.get(tuple(pullback(1.0)))
    assert (dx.tolist(), da) == ([1.75, 1.5, 1], 3)


def test_lists_and_one_hot_cotangents(cpu):
    ops, listed, x = cpu.load(SPEC), [1.0, 2.0], np.array([1.0, 2.0])
    pullbacks = [ops.square.vjp(listed)[1], ops.square.vjp(x)[1]]
    listed[1] = x[1] = 5
    assert [pullback(ops.OneHot(1)).x.tolist() for pullback in pullbacks] == [[0, 4]] * 2


def test_one_entry_of_a_large_result_may_change(cpu):
    h, pullback = cpu.load(SPEC).decay.vjp(np.ones(LARGE), 0.0)
    h[12345] = 1e9
    assert pullback(1.0).a == LARGE - 1


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex128"])
def test_small_arguments_of_any_layout_and_number_are_copied(device, dtype):
    names = [f"x{number}" for number in range(18)]
    arguments, terms = ", ".join(f"{name}: complex[N]" for name in names), " + ".join(f"{name}[i]" for name in names)
    kernel = device.load(f"kernel f(w: complex[N], {arguments}) -> y:\n    y[i] = w[i] * ({terms})\n", ptx=True).f
    values = (np.arange(1500) % 7).astype(dtype)
    arrays = device.put([values.copy() for _ in range(18)] + [values[::-1].copy()[::-1]])
    pullback = kernel.vjp(*arrays, wrt="w")[1]
    for array in arrays:
        array[...] = 9
    assert (device.get(pullback(1.0).w) == 18 * values).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_result_of_any_precision_may_change(device, dtype):
    h, pullback = device.load(SPEC).decay.vjp(device.put(np.ones(300, dtype)), 0.0)
    assert h.dtype == dtype and (device.get(h) == 1).all()
    h[123] = 1000
    assert device.get(pullback(1.0).a) == 299


@pytest.mark.parametrize("where", [slice(1, None, 2), slice(7, None, 64), slice(200_000, 201_100)], ids=str)
def test_a_change_to_a_part_of_a_long_axis_raises(device, where):
    x = device.put(np.ones((1021 * 512, 2), np.float32))
    pullback = device.load(SPEC).corner.vjp(x, *device.put([np.ones(2, np.float32)] * 2), wrt="w")[1]
    x[where] = 2
    with pytest.raises(RuntimeError, match="'x' was changed in place"):
        for _ in range(2):
            pullback(1.0)
            settle(device)


LAYOUTS = {
    "float32": lambda: np.ones((600, 512), np.float32),
    "transposed float16": lambda: np.ones((1024, 1000), np.float16).T,
    "reversed complex128": lambda: np.ones((300, 600), complex)[::-1, ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_change_to_a_slice_of_a_large_argument_raises(device, layout):
    kernel = device.load(SPEC, ptx=True).corner
    x, w = device.put((LAYOUTS[layout](), np.ones(2, np.float32)))
    for where in (..., 177, (slice(None), 201), (0, 0), (-1, -1)):
        x[...] = 1
        pullback = kernel.vjp(x, w, w, wrt="w")[1]
        assert device.get(pullback(1.0).w).tolist() == [1, 1]
        x[where] = 1 + 1j if x.dtype.kind == "c" else -1
        with pytest.raises(RuntimeError, match="'x' was changed in place after vjp"):
            for _ in range(2):  # a GPU may report only after the first
                pullback(1.0)
                settle(device)


def test_each_of_many_large_arguments_is_watched(device):
    kernel = device.load(SPEC).several
    arrays = device.put([np.ones(5 * LARGE, dtype) for dtype in ("float32", "float32", "float32", bool, "int8")])
    for name, array in zip("abcde", arrays, strict=True):
        pullback = kernel.vjp(*arrays, 1.0, wrt="w")[1]
        assert device.get(pullback(1.0).w) == 4
        array[...] = 0
        with pytest.raises(RuntimeError, match=f"'{name}'"):
            for _ in range(2):
                pullback(1.0)
                settle(device)
        array[...] = 1


def test_a_large_argument_that_is_read_from_a_copy_may_change(cpu):
    x = np.ones(LARGE, ">f8")
    pullback = cpu.load(SPEC).square.vjp(x)[1]
    x += 1
    assert (pullback(1.0).x == 2).all()


def test_a_change_that_the_gpu_reports_late_gives_nan(gpu, monkeypatch):
    ops, cupy = gpu.load(SPEC, ptx=True), gpu.xp
    x, w = gpu.put((np.ones((600, 512), np.float32), np.ones(5000, np.float16)))
    pullback = ops.corner.vjp(x, w, w.astype(float), wrt=("w", "v"))[1]
    assert all((gradient == 1).all() for gradient in gpu.get(tuple(pullback(1.0))))
    x[...] = 2
    if cupy is fake_cupy:  # which is never behind
        monkeypatch.setattr(device_samples, "read_report", lambda _: 0)
    else:
        spin = 'extern "C" __global__ void spin() { for (auto end = clock64() + 1000000000; clock64() < end;) {} }'
        cupy.RawKernel(spin, "spin")((1,), (1,), ())
    gradients = pullback(1.0)
    assert cupy is fake_cupy or not cupy.cuda.get_current_stream().done
    assert all(np.isnan(gradient).all() for gradient in gpu.get(tuple(gradients)))
    monkeypatch.undo()
    with pytest.raises(RuntimeError, match="'x' was changed in place"):
        pullback(1.0)


def test_a_module_that_gave_gradients_can_be_collected():
    kernel = tkc.load(SPEC + "# a module of its own").square
    kernel.vjp(np.ones(LARGE))[1](1.0)
    kernel(torch.ones(2, requires_grad=True)).sum().backward()
    declaration = weakref.ref(kernel.declaration)
    del kernel
    gc.collect()
    assert declaration() is None


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("mode", ["plain", "requires_grad", "inference"])
def test_tensors(cpu, place, mode):
    ops = cpu.load(SPEC)
    with torch.inference_mode(mode == "inference"):
        x, large = (torch.ones(size, dtype=torch.float64, device=place) for size in (3, LARGE))
        h, pullback = ops.decay.vjp(x.requires_grad_(mode == "requires_grad"), 0.5)
        with torch.no_grad():
            h -= 1
            x += 1
        assert pullback(1.0).a == 3

        pullback = ops.square.vjp(large.requires_grad_(mode == "requires_grad"))[1]
        assert (pullback(1.0).x == 2).all()
        large.data += 1  # which no version counter sees
        with pytest.raises(RuntimeError, match="'x' was changed in place"):
            for _ in range(2):
                pullback(1.0).x.cpu()


@pytest.mark.parametrize("place", PLACES)
def test_the_version_counter_sees_one_entry(cpu, place):
    x = torch.ones(4 * LARGE, device=place)
    pullback = cpu.load(SPEC).square.vjp(x)[1]
    x[12345] = 2
    with pytest.raises(RuntimeError, match="'x' was changed in place"):
        pullback(1.0)


def test_numpy_beside_a_framework_may_change(cpu):
    ops, x, v = cpu.load(SPEC), np.ones((2, 2)), np.ones(64 + 8, np.float32)
    v = v[-v.ctypes.data % 64 // 4 :][:8]  # JAX shares memory that is aligned so
    w = torch.ones(8, requires_grad=True)
    y = ops.corner(x, w, v)
    pullbacks = [ops.corner.vjp(x, array, v)[1] for array in (w.detach(), jnp.ones(8))]
    v += 1
    for gradient in (*torch.autograd.grad(y, w), *(pullback(1.0).w for pullback in pullbacks)):
        assert gradient.tolist() == [1] * 8


def test_a_dask_array_may_change(cpu):
    x = pytest.importorskip("dask.array").ones(4, chunks=2)
    pullback = cpu.load(SPEC).square.vjp(x)[1]
    x[1] = 5
    assert_allclose(pullback(1.0).x.compute(), 2)


def test_a_change_inside_a_compiled_function(cpu):
    kernel = cpu.load(SPEC).square

    def step(x):
        pullback = kernel.vjp(x)[1]
        x += 1
        return pullback(1.0).x

    assert torch.compile(step, fullgraph=True, backend="aot_eager")(torch.ones(2)).tolist() == [2, 2]
