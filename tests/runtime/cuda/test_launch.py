"""The PTX of GPU routines, and how they are loaded and launched."""

import ctypes
import struct
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests import ROOT
from tests.devices import assert_close, load_statements
from tests.routines import REAL_GPU, Sketch
from tkc.runtime.cuda.compiler import cuda_ptx
from tkc.runtime.cuda.device import device_properties
from tkc.runtime.cuda.launch import cuda_read, load_cuda_routine


def adding():
    """counts[i] += amount * scale"""
    sketch = Sketch(threads=32)
    element = sketch.at(np.zeros(1, np.int64), sketch.position())
    amount = sketch.same("mul", sketch.op("cast", "float64", 1, sketch.argument(0)), sketch.argument(0.0))
    sketch.op("update", "void", 1, element, sketch.op("cast", "int64", 1, amount), detail="sum")
    return sketch.routine()


@pytest.mark.parametrize("cc", [(7, 5), (9, 0), (12, 0)])
def test_ptx_uses_the_short_instructions(cc):
    x, sketch = np.zeros(1, np.float32), Sketch(threads=128)
    at = sketch.position(4)
    live = sketch.op("lt", "bool", 1, at, sketch.argument(0))
    a, b = (sketch.load(x, at, 4, *mask, aligned=True, constant=True) for mask in ([], [live]))
    value = sketch.same("max", a, sketch.same("call", sketch.same("neg", b), detail="exp"))
    sketch.store(x, at, sketch.same("add", sketch.same("mul", value, a), b), aligned=True)
    ptx = sketch.assemble(cc)
    assert ptx.count("ld.global.nc.v") == 2 and ptx.count("st.global.v") == 1 and ".maxntid 128" in ptx
    assert ptx.count("ex2.approx") == 4 and ("max.NaN" in ptx) == (cc >= (8, 0))
    assert "bra" not in ptx and "fma" not in ptx and "mul.rn.f32" in ptx


@pytest.mark.parametrize("cc", [(3, 5), (99, 9)])
def test_an_unsupported_gpu_is_named(cc):
    with pytest.raises(RuntimeError, match=f"compute capability {cc[0]}.{cc[1]}, is not supported"):
        cuda_ptx(adding(), cc)


def test_compiling_leaves_numpy_alone(monkeypatch):
    monkeypatch.delitem(vars(np), "row_stack", raising=False)
    assert ".entry" in cuda_ptx(adding(), (9, 0))
    assert "row_stack" not in vars(np)


def test_planning_reads_the_gpu_of_the_arrays():
    """In a process of its own, since the runtime keeps the CuPy and the properties that it first meets."""
    script = r"""
import sys, tkc
from tests import fake_cupy
from tests.devices import change_targets
from tests.targets import SimulatedGpu

def properties(device):
    print("asked", device)
    return {"name": b"A GPU", "multiProcessorCount": 4, "major": 9, "minor": 0, "sharedMemPerBlockOptin": 227 * 1024}

sys.modules["cupy"], fake_cupy.cuda.runtime.getDeviceProperties = fake_cupy, properties
ops = tkc.load("kernel total(x: real[N]) -> s:\n    s = sum[i](x[i])\n", order=0)
simulated = SimulatedGpu({}, fake_cupy.allocations)
change_targets(ops, lambda target: setattr(target, "load_routine", simulated.load_routine))
with fake_cupy.cuda.Device(1):
    x = fake_cupy.ones(10_000)
assert ops.total(x).get() == 10_000
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "asked 1\n"


class OldDriver:
    """Takes machine code but no PTX, and records the launches."""

    class CUDADriverError(RuntimeError):
        pass

    def __init__(self):
        self.context, self.modules, self.launches = 0, [], []

    def ctxGetCurrent(self):
        return self.context

    def moduleLoadData(self, image):
        if not image.startswith(b"\x7fELF"):
            raise self.CUDADriverError
        self.modules.append(image)
        return len(self.modules)

    def moduleGetFunction(self, module, name):
        assert b"\0%s\0" % name.encode() in self.modules[module - 1]
        return module

    def launchKernel(self, function, *shape):
        *shape, stream, pointers, extra = shape
        words = b"".join(ctypes.string_at(address, 8) for address in (ctypes.c_int64 * 3).from_address(pointers))
        self.launches.append((function, shape, stream, struct.unpack("qqd", words), extra))


def test_each_context_loads_the_routine_once(monkeypatch, tmp_path, request):
    driver = OldDriver()
    runtime = SimpleNamespace(getDevice=lambda: 0, setDevice=lambda device: setattr(driver, "context", 1))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(driver=driver, runtime=runtime)))
    runtime.getDeviceProperties = lambda device: {
        "multiProcessorCount": 132,
        "name": b"A GPU",
        "major": 9,
        "minor": 0,
        "sharedMemPerBlockOptin": 227 * 1024,
    }
    device_properties.cache_clear()
    request.addfinalizer(device_properties.cache_clear)
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path))
    makers = iter([adding])  # the second context finds it on disk
    routine = load_cuda_routine(uuid.uuid4().hex, lambda: next(makers)())
    routine.bind()(0, 0, 0, 0, 0.0)
    for driver.context in (1, 2, 0):
        routine.bind()(77, 5, 2**40, -3, 0.5)
    assert driver.launches == [(module, [5, 1, 1, 32, 1, 1, 0], 77, (2**40, -3, 0.5), 0) for module in (1, 2, 1)]


@pytest.mark.parametrize("device", [REAL_GPU])
def test_streams_threads_and_graphs(device):
    import cupy

    multiprocessors, (major, minor), *_ = device_properties(cupy.cuda.Device().id)
    assert multiprocessors == cupy.cuda.Device().attributes["MultiProcessorCount"]
    assert f"{major}{minor}" == cupy.cuda.Device().compute_capability
    counts, stream = cupy.zeros(64, np.int64), cupy.cuda.Stream()
    run = load_cuda_routine(uuid.uuid4().hex, adding).bind()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda amount: run(stream.ptr, 2, counts.data.ptr, amount, 2.0), range(100)))
    stream.begin_capture()
    run(stream.ptr, 2, counts.data.ptr, 100, 0.5)
    graph = stream.end_capture()
    for _ in range(2):
        graph.launch(stream)
    assert cuda_read(counts.data.ptr, 64, stream.ptr)() == [10000] * 64


@pytest.mark.real_gpu
def test_division_is_exact_where_it_can_be_and_keeps_its_range(gpu):
    module, rng = load_statements(gpu, "a: real[N], b: real[N]", "y[i] = a[i] / b[i]"), np.random.default_rng(0)
    whole, divisors = rng.integers(1, 4096, (2, 10**6)).astype("float32")
    np.testing.assert_array_equal(gpu.call(module.f, whole * divisors, divisors)[0], whole)
    edges = np.float32([0, 1e-45, 1e-40, 1.2e-38, 1e-20, 1, 3, 1e20, 3.4e38, np.inf, np.nan])
    pairs = np.reshape(np.meshgrid(*[np.r_[edges, -edges]] * 2), (2, -1))
    a, b = np.c_[pairs, rng.integers(2**32, size=(2, 10**6), dtype="uint32").view("float32")]
    with np.errstate(all="ignore"):
        found, expected = gpu.call(module.f, a, b)[0], a / b
    assert_close(found, expected, rtol=2.0**-22, atol=3e-45)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()
