"""Results do not depend on the state of the process, and a call leaves that state alone."""

import ctypes
import os
import platform
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tkc

SPEC = """
kernel scaled(x: real[N], a: real) -> y:
    y[i] = x[i] * a / 3 + 1e-40

kernel product(a: real[N, K], b: real[K, M]) -> c:
    c[i, j] = sum[k](a[i, k] * b[k, j])

kernel rows(x: real[N]) -> y:
    y[i] = sum[j](exp(-(x[i] - x[j])**2))

kernel triples(x: real[N]) -> s:
    s = sum[i, j, k](sin(x[i] * x[j] + x[k]))
"""
PRELUDE = """
import os, signal, sys, threading, warnings
import numpy as np
import ops
warnings.simplefilter("ignore", DeprecationWarning)  # about a fork beside threads
BLAS_SIDE = 2048  # of a product that goes to BLAS

def check(size=1500):
    np.testing.assert_allclose(ops.rows(np.ones(size)), size)

def threads_started_by(action):
    before = set(os.listdir("/proc/self/task"))
    action()
    return len(set(os.listdir("/proc/self/task")) - before)

def in_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        action()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
ROUNDINGS = {"x86_64": [0x400, 0x800, 0xC00], "aarch64": [0x400000, 0x800000, 0xC00000]}  # of <fenv.h>


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a script in a new process, beside the module `ops`."""
    folder = tmp_path_factory.mktemp("process")
    (folder / "ops.py").write_text(tkc.compile_source(SPEC, target="cpu", order=0), encoding="utf-8")

    def run(script, prelude=PRELUDE, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
        environment = inherited | {"OPENBLAS_NUM_THREADS": "1"} | variables
        command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr

    return run


@contextmanager
def float_mode(mode):
    torch, library = pytest.importorskip("torch"), ctypes.CDLL(None)
    assert torch.set_flush_denormal(True) if mode == "flush" else library.fesetround(mode) == 0
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        library.fesetround(0)


def signs_of_the_mode():
    return (np.array([1, -1, 1e-40], np.float32) / np.float32(3)).tobytes(), (np.float32([1, 1]) / 25).tobytes()


@pytest.mark.parametrize("mode", ["flush", *ROUNDINGS.get(platform.machine(), [])])
def test_compiling_planning_and_launching_ignore_the_callers_float_mode(
    device, mode, tmp_path, monkeypatch, with_new_runtime
):
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path))
    if device.simulated:
        pytest.skip("the simulator computes on the caller's thread")
    spec, rng = SPEC[: SPEC.index("kernel product")], np.random.default_rng(0)
    x = rng.standard_normal(2**19, np.float32) * np.resize(np.float32([1, 1e-39]), 2**19)
    cases = [(x, np.float32(0.7)), (x, np.float32(1e-41)), (x[:5], np.int64(2**62 + 1))]
    expected = [device.call(device.load(spec, order=0).scaled, *case)[0] for case in cases]
    assert_allclose(expected[0], x.astype(float) * 0.7 / 3 + 1e-40, rtol=1e-6, atol=1e-44)
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path / "other"))
    ops = with_new_runtime(spec, order=0)  # most of which is compiled and loaded by the first call
    with float_mode(mode):
        before = signs_of_the_mode()
        found = [device.call(ops.scaled, *case)[0] for case in cases]
        assert signs_of_the_mode() == before
    assert signs_of_the_mode() != before
    for one, right in zip(found, expected, strict=True):
        assert_array_equal(one, right)


def test_the_compiler_ignores_the_callers_float_mode():
    spec = "kernel f(x: real) -> y:\n    y = x * 1e-310 + 0.3\n"
    with float_mode("flush"):
        source = tkc.compile_source(spec, order=0)
    assert source == tkc.compile_source(spec, order=0)


def test_beside_pytorch(run):
    """The threads of OpenMP and of BLAS start while subnormals are flushed, and keep that mode."""
    script = """
        import torch
        tiny, ones = np.eye(BLAS_SIDE, dtype=np.float32) * 1e-40, np.ones((BLAS_SIDE, BLAS_SIDE), np.float32)
        sums, thirds = ones * 1e-40, tiny.ravel() / 3 + 1e-40

        def check_subnormals():
            assert ops.product(tiny, ones).tobytes() == sums.tobytes()
            assert ops.scaled(tiny.ravel(), 1.0).tobytes() == thirds.tobytes()

        torch.set_num_threads(1)
        assert threads_started_by(lambda: ops.scaled(tiny.ravel(), 1.0)) == 0 and torch.get_num_threads() == 1
        torch.set_flush_denormal(True)
        import scipy.linalg
        torch.set_num_threads(3)
        assert threads_started_by(lambda: ops.scaled(tiny.ravel(), 1.0)) == 2
        assert threads_started_by(lambda: torch.ones(2**20).exp()) == 0  # they are the same threads
        check_subnormals()
        in_child(lambda: (torch.ones(2**20).exp(), scipy.linalg.blas.sgemm(1, ones[:64], ones), check_subnormals()))
        check_subnormals()
        assert torch.get_num_threads() == 3
    """
    run(script, OPENBLAS_NUM_THREADS="2")


def test_a_module_loaded_after_a_fork_avoids_the_parents_openmp(run):
    script = """
        import ctypes, numba.np.ufunc.omppool as openmp
        nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
        ctypes.CDLL(openmp.__file__).GOMP_parallel(nothing, None, 2, 0)

        def load_and_check():
            global ops
            import ops
            assert threads_started_by(check) == 1

        in_child(load_and_check)
    """
    run(script, PRELUDE.replace("import ops\n", ""), NUMBA_NUM_THREADS="2")


def test_the_number_of_threads_and_numba_in_another_thread(run):
    script = """
        import numba
        numba.set_num_threads(1)
        assert threads_started_by(check) == 0
        numba.set_num_threads(3)
        assert threads_started_by(check) == 2

        own, x = numba.vectorize(["f8(f8)"], target="parallel")(lambda x: x + 1), np.ones(2**18)
        thread = threading.Thread(target=lambda: [check() for _ in range(20)])
        thread.start()
        while thread.is_alive():
            assert (own(x) == 2).all()
    """
    run(script, NUMBA_NUM_THREADS="3", OMP_NUM_THREADS="1", NUMBA_THREADING_LAYER="workqueue")


def test_a_fork_while_other_threads_plan_and_multiply(run):
    script = """
        assert threads_started_by(check) == 3
        stop, square = threading.Event(), np.ones((BLAS_SIDE, BLAS_SIDE), np.float32)

        def repeat(action):
            while not stop.is_set():
                action()

        def multiply():
            assert (ops.product(square, square) == BLAS_SIDE).all()

        sizes = iter(range(1500, 10**6))
        multiply()
        actions = multiply, lambda: check(next(sizes))
        threads = [threading.Thread(target=repeat, args=[action], daemon=True) for action in actions]
        for thread in threads:
            thread.start()
        for _ in range(4):
            stop.wait(0.02)
            in_child(lambda: (check(1499), multiply()))
        stop.set()
        for thread in threads:
            thread.join()
    """
    run(script, OMP_NUM_THREADS="4,2", OPENBLAS_NUM_THREADS="2")


def test_a_fork_while_another_thread_compiles_a_spec(run):
    script = """
        import tkc

        def load():
            assert tkc.load("kernel f(x: real) -> y:\\n    y = 2 * x\\n", target="cpu", order=0).f(3.0) == 6

        thread = threading.Thread(target=load)
        thread.start()
        while threading.active_count() < 3 and thread.is_alive():
            thread.join(0.001)
        in_child(load)
        thread.join()
    """
    run(script, PRELUDE.replace("import ops\n", ""))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_ctrl_c_ends_a_launch_that_would_take_days(run, threads):
    script = """
        import time

        def press_once_launched():
            while not any(thread.name == "tkc launch" for thread in threading.enumerate()):
                time.sleep(0.01)
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for kernel, size in ((ops.rows, 10**7), (ops.triples, 10**6)):  # many short blocks, and a few long ones
            threading.Thread(target=press_once_launched).start()
            try:
                kernel(np.ones(size))
                sys.exit("it was not interrupted")
            except KeyboardInterrupt:
                check()
    """
    run(script, NUMBA_NUM_THREADS=threads)


def test_a_handler_that_returns_lets_the_launch_finish(cpu):
    x, signals = np.random.default_rng(0).random(600), []
    triples = tkc.load(SPEC, order=0).triples
    usual = signal.signal(signal.SIGALRM, lambda *_: signals.append(threading.active_count()))
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        total = triples(x)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert signals
    assert_allclose(total, (np.exp(1j * np.outer(x, x)).sum() * np.exp(1j * x).sum()).imag, rtol=1e-12)


def test_a_scipy_with_64_bit_integers(run):
    """NumPy's own OpenBLAS stands in for that build's."""
    script = """
        import ctypes, glob
        from scipy.linalg import cython_blas
        (path,) = glob.glob(os.path.dirname(np.__file__) + ".libs/libscipy_openblas64_*")
        wrap = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
        cython_blas.__pyx_capi__["dgemm"] = wrap(ctypes.CDLL(path).scipy_dgemm_64_, None, None)
        a, b = np.random.default_rng(0).random((2, BLAS_SIDE, BLAS_SIDE))
        np.testing.assert_allclose(ops.product(a, b), a @ b, rtol=1e-12)
    """
    if not os.path.isdir(os.path.dirname(np.__file__) + ".libs"):
        pytest.skip("this NumPy does not come from a wheel")
    run(script)
