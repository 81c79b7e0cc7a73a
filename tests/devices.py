"""One way to run a kernel on the CPU, on a GPU, or on a simulated GPU, with NumPy arrays on the outside."""

import ctypes
import importlib
import mmap
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

import tkc
from tests import fake_cupy
from tests.routines import gpu_present
from tests.targets import SimulatedGpu, adjusted
from tkc.compiler import as_module
from tkc.runtime.debug import Switches
from tkc.runtime.plan.targets import target_of
from tkc.runtime.schedule.launches import Launch, leaf_steps

HAS_GPU = gpu_present()


@cache
def _source(spec, order, target, switches):
    return tkc.load(spec, order=order, target=target).__source__


def fresh_module(spec, order=1, target="all"):
    """As `tkc.load`, but the spec is compiled only once for all the devices that a test runs on."""
    return as_module(_source(spec, order, target, Switches.from_environment()))


@cache
def _kept(spec, order, device, ptx):
    return device.prepare(fresh_module(spec, order), ptx)


def _map_arrays(change, tree):
    if isinstance(tree, dict):
        return {key: _map_arrays(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map_arrays(change, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return change(tree)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _declarations(module):
    kernels = (getattr(module, name) for name in module.__all__)
    return [one for kernel in kernels if hasattr(kernel, "declaration") for one in kernel.declaration.family.values()]


class _PoisonedCalls(dict):
    """Warm calls whose fresh memory holds NaN or -1, as on the simulated GPU: zeros would pass for an empty sum."""

    def __setitem__(self, key, call):
        def poisoned(allocate):
            array = allocate()
            if isinstance(array, np.ndarray):
                ctypes.memset(array.ctypes.data, 0xFF, array.nbytes)
            return array

        if hasattr(call, "allocators"):
            call.allocators = [partial(poisoned, allocate) for allocate in call.allocators]
            call.workspace, call.borrows_workspace = call.workspace and partial(poisoned, call.workspace), False
        super().__setitem__(key, call)


def plans_of(module):
    """Those of the calls that the module's kernels have had so far."""
    calls = (call for declaration in _declarations(module) for call in declaration.warm_calls.values())
    calls = [call for call in calls if hasattr(call, "plan")]
    return [one.plan for call in calls for one in (call, *(other for other, _ in call.overlapping.values()))]


def passes_of(module):
    """The names of the passes that have fired in those plans, to show that a test reaches what it is meant for."""
    return [fired.name for plan in plans_of(module) for fired in plan.passes]


def steps_of(module):
    """The launches and the calls of BLAS in those plans."""
    return [step for plan in plans_of(module) for step in leaf_steps(plan.steps)]


def step_names(module):
    return [step.nest.name if isinstance(step, Launch) else step.name for step in steps_of(module)]


def change_targets(module, change):
    """Has `change(target)` alter each target that the module plans for from now on."""
    for owner in {declaration.module for declaration in _declarations(module)}:

        def target(device, usual=owner.target):
            change(found := usual(device))
            return found

        owner.target = target
    for declaration in _declarations(module):
        declaration.class_plans = None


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

    def prepare(self, module, ptx=False, **adjustments):
        """Has the module plan anew for this device. `adjustments` are `force`, `disable`, `verify` and thresholds."""
        routines = {}

        def target(device):
            is_simulated = self.simulated and device != "cpu"
            usual = SimulatedGpu(routines, fake_cupy.allocations, ptx) if is_simulated else target_of(device)
            return adjusted(usual, self.tuned, **adjustments)

        for declaration in _declarations(module):
            declaration.module.target, declaration.class_plans = target, None
            declaration.warm_calls = _PoisonedCalls() if self.tuned and self.name == "cpu" else {}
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


def load_statements(device, signature, *statements, ptx=False, **adjustments):
    """A fresh module with the one kernel `f`, whose result is `y`."""
    spec = "\n    ".join([f"kernel f({signature}) -> y:", *statements]) + "\n"
    return device.prepare(fresh_module(spec), ptx, **adjustments)


def fenced(dtype):
    """A page of zeros between two that may not be touched."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype).reshape(3, -1)
    for fence in pages[::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, 0) == 0
    return pages[1]
