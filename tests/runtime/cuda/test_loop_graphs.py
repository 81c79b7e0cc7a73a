"""Loops that are replayed as CUDA graphs. Without a GPU, the native code calls a driver that runs the simulator."""

import ctypes
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_size_t, c_uint, c_void_p

import numpy as np
import pytest

from tests import fake_cupy
from tests.devices import fresh_module
from tests.interpreted import spec_of
from tests.targets import SimulatedGpu
from tkc.runtime.cuda import loop_graphs, native_launch
from tkc.runtime.llvm.emitter import argument_formats

SPEC = spec_of(
    """(x: real[N], c: real, T: int) -> y:; y[i] = x[i]; old[i] = 0 * x[i]; for t in 0:T:;
    > new[i] = c * y[wrap(i + 1)] - old[i] + t;> old[i] = y[i];> y[i] = new[i]"""
)


@pytest.fixture(autouse=True)
def with_a_launch_for_each_step(monkeypatch):
    monkeypatch.setenv("TKC_DISABLE", "resident_loops")


def plain(x, c, steps):
    y, old = x, 0 * x
    for t in range(steps):
        y, old = c * np.roll(y, -1) - old + t, y
    return y


class NodeParameters(ctypes.Structure):
    _fields_ = [("kernel", c_void_p), ("shape", c_uint * 7), ("arguments", c_void_p), ("extra", c_void_p)]


class SimulatedDriver:
    def __init__(self):
        self.kernels, self.graphs, self.handles, self.status = [None], {}, itertools.count(1), 0
        self.cuLaunchKernel = ctypes.CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, *[c_void_p] * 3)(self.launch)
        self.cuGraphAddKernelNode = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 3, c_size_t, c_void_p)(self.append)

    def bound(self, kernel, shape, pointers):
        run, formats, expected_shape = self.kernels[kernel]
        blocks, *shape = shape
        assert shape == expected_shape
        addresses = (c_void_p * len(formats)).from_address(pointers)
        arguments = struct.unpack(formats, b"".join(ctypes.string_at(address, 8) for address in addresses))
        return lambda: run(0, blocks, *arguments)

    def launch(self, kernel, *others):
        self.bound(kernel, others[:7], others[8])()
        return 0

    def append(self, node, graph, previous, edges, parameters):
        nodes, fields = self.graphs[graph], NodeParameters.from_address(parameters)
        assert (c_void_p.from_address(previous).value if edges else 0) == len(nodes)
        nodes.append(self.bound(fields.kernel, fields.shape, fields.arguments))
        c_void_p.from_address(node).value = len(nodes)
        return 0

    def cuGraphCreate(self, chain, flags):
        chain._obj.graph = next(self.handles)
        self.graphs[chain._obj.graph] = []

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        if not self.status:
            executable._obj.value = next(self.handles)
            self.graphs[executable._obj.value] = self.graphs[graph.value]
        return self.status

    def cuGraphLaunch(self, executable, stream):
        for node in self.graphs[executable.value]:
            node()

    def cuGraphDestroy(self, graph):
        del self.graphs[graph.value]

    cuGraphExecDestroy = cuGraphDestroy

    def cuStreamIsCapturing(self, stream, status):
        status._obj.value = stream.value in fake_cupy.Graph.capturing

    def cuCtxGetCurrent(self, context):
        pass

    def recording(self, load_routine):
        def load(target, key, make):
            run, routine = load_routine(target, key, make), target.routines[key]
            kernel, formats = len(self.kernels), argument_formats(routine)
            self.kernels.append((run, formats, [1, 1, routine.threads, 1, 1, 0]))
            run.record = lambda destination, blocks, *arguments: native_launch.launch_record(
                destination, kernel, (blocks, routine.threads, 0), struct.pack(formats, *arguments)
            )
            return run

        return load


@pytest.fixture
def driver(gpu, monkeypatch):
    monkeypatch.setattr(loop_graphs, "LOOP_GRAPHS", type(loop_graphs.LOOP_GRAPHS)())
    if not gpu.simulated:
        yield None
        return
    driver = SimulatedDriver()
    monkeypatch.setattr(native_launch, "cuda_driver", lambda: driver)
    monkeypatch.setattr(SimulatedGpu, "load_routine", driver.recording(SimulatedGpu.load_routine))
    yield driver
    native_launch.functions.cache_clear()


class Caller:
    """Launches one plan on memory of its own, so that the addresses repeat."""

    def __init__(self, gpu, steps=10):
        kernel, self.steps = gpu.prepare(fresh_module(SPEC, order=0)).f, steps
        self.x, self.y = gpu.put([np.arange(6.0), np.zeros(6)])
        kernel(self.x, 1.0, steps)
        [self.plan] = (call.plan for call in kernel.declaration.warm_calls.values())
        self.workspace = gpu.xp.empty(self.plan.workspace, np.uint8)

    def launch(self, c, stream=0):
        self.plan.launch([self.x.data.ptr, c, self.y.data.ptr, self.workspace.data.ptr], stream)

    def check(self, c):
        self.launch(c)
        np.testing.assert_array_equal(self.y.get(), plain(self.x.get(), c, self.steps))


@pytest.mark.parametrize("steps", [9, 10, 11])
def test_a_graph_serves_the_calls_with_its_addresses_and_numbers(gpu, driver, steps):
    caller = Caller(gpu, steps)
    for c, graphs in (2.0, 0), (2.0, 1), (-1.0, 1), (2.0, 1), (-1.0, 2), (-1.0, 2):
        caller.x[...] = gpu.put(caller.x.get() + 1)
        caller.check(c)
        assert len(loop_graphs.LOOP_GRAPHS) == graphs


def test_graphs_are_bounded_and_so_are_builds_that_never_pay(gpu, driver, monkeypatch):
    monkeypatch.setattr(loop_graphs, "MOST_KEPT_LAUNCHES", 25)
    caller, builds, built = Caller(gpu), [], loop_graphs.built
    monkeypatch.setattr(loop_graphs, "built", lambda launch_all: builds.append(1) or built(launch_all))
    for c in range(10):
        caller.check(float(c))
        caller.check(float(c))
    assert len(loop_graphs.LOOP_GRAPHS) == 2 and 2 < len(builds) < 7
    assert not driver or len(driver.graphs) == 2


def test_a_loop_of_much_work_stays_open_to_ctrl_c(gpu, driver, monkeypatch):
    monkeypatch.setattr(loop_graphs, "LONGEST_GRAPH", 9 / 2**13)
    for caller, graphs in (Caller(gpu, 10), 0), (Caller(gpu, 9), 1):
        caller.check(2.0)
        caller.check(2.0)
        assert len(loop_graphs.LOOP_GRAPHS) == graphs


def test_a_refused_graph_leaves_the_plain_launches(gpu, driver):
    if not driver:
        pytest.skip("a real driver cannot be made to refuse")
    driver.status, caller = 2, Caller(gpu)
    for _ in range(3):
        caller.check(2.0)
    assert not driver.graphs and not loop_graphs.LOOP_GRAPHS


def test_under_the_callers_capture_the_launches_go_into_that(gpu, driver):
    caller, stream = Caller(gpu), gpu.xp.cuda.Stream()
    caller.check(2.0)
    caller.x[...] = gpu.put(np.ones(6))
    stream.begin_capture()
    caller.launch(2.0, stream.ptr)
    graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    np.testing.assert_array_equal(caller.y.get(), plain(np.ones(6), 2.0, 10))
    assert not loop_graphs.LOOP_GRAPHS


@pytest.mark.real_gpu
def test_threads_on_their_own_streams_beside_one_that_waits_for_the_device(gpu, driver):
    kernel = gpu.prepare(fresh_module(SPEC, order=0)).f

    def calls(number):
        with gpu.xp.cuda.Stream(non_blocking=True):
            x = gpu.xp.arange(6.0) + number
            for _ in range(20):
                np.testing.assert_array_equal(kernel(x, 1.0, 40).get(), plain(x.get(), 1.0, 40))
                gpu.xp.cuda.Device().synchronize()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(calls, range(3)))
    assert loop_graphs.LOOP_GRAPHS
