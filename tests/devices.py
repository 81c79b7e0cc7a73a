"""One way to run a kernel on the CPU, on a GPU, or on a simulated GPU, with NumPy arrays on the outside."""

import ctypes
import importlib
import mmap
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

import tkc
from tests import fake_cupy, simulator
from tests.routines import gpu_present

HAS_GPU = gpu_present()


@cache
def _kept(spec, order, device, ptx):
    return device.prepare(tkc.load(spec, order=order), ptx)


def _map_arrays(change, tree):
    if isinstance(tree, dict):
        return {key: _map_arrays(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map_arrays(change, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return change(tree)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _poison_fresh_memory(module):
    """With NaN or -1, as on the simulated GPU: new pages hold zeros, which pass for an empty sum."""
    allocator = module.NumpyLibrary.allocator

    def poisoned(allocate):
        array = allocate()
        ctypes.memset(array.ctypes.data, 0xFF, array.nbytes)
        return array

    module.NumpyLibrary.allocator = lambda *arguments: partial(poisoned, allocator(*arguments))
    module.KEPT_WORKSPACE = range(0)


@dataclass(frozen=True)
class Device:
    """A `tuned` one gives even tiny arrays the schedules of large ones: tiles, packing, splits, threads and BLAS."""

    name: str
    tuned: bool = False

    @property
    def simulated(self):
        return self.name == "cuda" and not HAS_GPU

    @property
    def xp(self):
        return np if self.name == "cpu" else importlib.import_module("cupy")

    def prepare(self, module, ptx=False):
        if self.tuned:
            assert hasattr(module, "TUNING_FLOOR")
            module.TUNING_FLOOR = 0
            if self.name == "cpu":
                _poison_fresh_memory(module)
        if self.simulated:
            simulator.install(module, ptx=ptx).regions = fake_cupy.allocations
        return module

    def load(self, spec, order=1, ptx=False):
        """The spec's module, shared between tests. With `ptx`, the simulator also compiles what it runs."""
        return _kept(spec, order, self, ptx and self.simulated)

    def put(self, tree):
        """Copies on the device, with the same strides."""

        def move(array):
            if self.name == "cpu" or not isinstance(array, np.ndarray):
                return array
            if not array.size:
                return self.xp.empty(array.shape, array.dtype)
            lowest = np.atleast_1d(array)
            lowest = lowest[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in lowest.strides)]
            start, stop = np.lib.array_utils.byte_bounds(array)
            span = np.lib.stride_tricks.as_strided(lowest, [(stop - start) // array.itemsize], [array.itemsize])
            first = self.xp.asarray(span).data + (array.ctypes.data - start)
            return self.xp.ndarray(array.shape, array.dtype, first, array.strides)

        return _map_arrays(move, tree)

    def get(self, tree):
        """Copies on the host of results, which must be on this device."""

        def move(array):
            if array is None:
                return None
            assert isinstance(array, self.xp.ndarray), f"{type(array)} is no array of {self.name}"
            return array if self.name == "cpu" else array.get()

        return _map_arrays(move, tree)

    def call(self, kernel, *arguments, **options):
        """A tuple of results."""
        return _as_tuple(self.get(kernel(*self.put(arguments), **options)))

    def pull(self, kernel, arguments, cotangents, **options):
        """A tuple of results, and the gradients by name."""
        results, pullback = kernel.vjp(*self.put(arguments), **options)
        return _as_tuple(self.get(results)), self.get(pullback(*self.put(cotangents))._asdict())


def assert_close(found, expected, rtol=0.0, atol=0.0, scaled=0.0, what="", inputs=()):
    """Equal shapes, and equal integers, infinities and NaNs. `scaled` is relative to the largest expected entry."""
    assert found.shape == expected.shape, what
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if found.dtype.kind in "fc":
        finite = np.isfinite(expected)
        size = np.abs(np.where(finite, expected, 0))
        with np.errstate(all="ignore"):
            same |= finite & (np.abs(found - expected) <= atol + rtol * size + scaled * size.max(initial=0))
    assert same.all(), (
        f"{what or 'the result'} differs in {(~same).sum()} of {same.size}, at {np.argwhere(~same)[:5].tolist()}: "
        f"{found[~same][:5]}, not {expected[~same][:5]}" + "".join(f"; from {x[~same][:5]}" for x in inputs)
    )


def check_against_torch(device, kernel, formula, shapes, dtype="float64"):
    """The value and every gradient, on normal data."""
    import torch

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = formula(*leaves)
    cotangent = rng.standard_normal(expected.shape).astype(dtype)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(cotangent).double())
    (value,), gradients = device.pull(kernel, arrays, [cotangent])
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    for found, right in zip((value, *gradients.values()), (expected.detach(), *wanted), strict=True):
        np.testing.assert_allclose(found, right, rtol=0, atol=tolerance * float(right.abs().max()))


def load_statements(device, signature, *statements, ptx=False):
    """A fresh module with the one kernel `f`, whose result is `y`."""
    spec = "\n    ".join([f"kernel f({signature}) -> y:", *statements]) + "\n"
    return device.prepare(tkc.load(spec, order=1), ptx)


def fenced(dtype):
    """A page of zeros between two that may not be touched."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype).reshape(3, -1)
    for fence in pages[::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, 0) == 0
    return pages[1]


def calls_of(monkeypatch, owner, name):
    """A list that gets the arguments of each call, to show that a test reaches what it is meant for."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls
