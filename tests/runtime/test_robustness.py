"""A generated module inside other people's programs: real threads, processes, damaged caches and failed writes."""

import gc
import os
import subprocess
import sys
import textwrap
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tkc
from tests.modules import embedded

SPEC = """
kernel rows(x: real[M, N]) -> y:
    y[i] = sum[j](2 * sin(x[i, j]))

kernel total(x: real[M, N]) -> s:
    s = sum[i, j](x[i, j] * exp(x[i, j]))

kernel scatter(x: real[M, N], to: int[M]) -> y:
    y: real[50, N]
    y[to[e], d] += x[e, d]

kernel outer(x: real[N]) -> y:
    y[i, j, k] = x[i] * x[j] * x[k]
"""
OTHER_SPEC = SPEC.replace("2 * sin", "3 * sin")

# Each script starts so. The array is large enough for threads.
PRELUDE = """
import numpy as np
X = np.random.default_rng(0).standard_normal((1001, 703))

def check(kernel, factor=2):
    np.testing.assert_allclose(kernel(X), factor * np.sin(X).sum(1), atol=1e-9)
    return True
"""


@pytest.fixture(scope="module")
def sources():
    return [tkc.compile_source(spec, target="cpu") for spec in (SPEC, OTHER_SPEC)]


@pytest.fixture
def start(tmp_path, sources):
    """Starts a script beside the modules `ops` and `other`."""
    for name, source in zip(("ops", "other"), sources, strict=True):
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
    scripts = []

    def start(script, **environment):
        scripts.append(tmp_path / f"script{len(scripts)}.py")
        scripts[-1].write_text(PRELUDE + textwrap.dedent(script), encoding="utf-8")
        variables = os.environ | {"NUMBA_NUM_THREADS": "2"} | {name: str(one) for name, one in environment.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, scripts[-1]], cwd=tmp_path, env=variables, text=True, **pipes)

    return start


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def test_eight_threads_make_the_first_call_at_once(device):
    ops, barrier = device.prepare(tkc.load(SPEC)), Barrier(8)
    shape = (33, 35) if device.simulated else (501, 703)

    def work(seed):
        x = np.random.default_rng(seed).standard_normal(shape)
        barrier.wait()
        for _ in range(10):
            (y,), gradients = device.pull(ops.rows, [x], [1.0])
            assert_allclose(y, 2 * np.sin(x).sum(1), atol=1e-9)
            assert_allclose(gradients["x"], 2 * np.cos(x), atol=1e-12)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_two_modules_under_threads_and_after_a_fork(start):
    script = """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor
        import ops, other

        def both(_):
            return check(ops.rows) and check(other.rows, 3)

        def first_call_in_child(_):
            return np.isclose(ops.total(X), (X * np.exp(X)).sum())

        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(both, range(32)))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert all(pool.map_async(both, range(4)).get(100))
            assert all(pool.map_async(first_call_in_child, range(2)).get(100))
        both(0)
    """
    finish(start(script))


def test_spawned_processes_take_pickled_kernels(start):
    script = """
        import multiprocessing
        import ops

        if __name__ == "__main__":
            check(ops.rows)
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                assert all(pool.map_async(check, [ops.rows] * 2).get(200))
    """
    finish(start(script))


def test_eight_processes_fill_an_empty_cache(start, tmp_path):
    cache = tmp_path / "cache"
    for process in [start("import ops; check(ops.rows)", TKC_CACHE_DIR=cache) for _ in range(8)]:
        finish(process)
    written = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    finish(start("import ops; check(ops.rows)", TKC_CACHE_DIR=cache))
    assert written
    assert written == {path: path.stat().st_mtime_ns for path in cache.iterdir()}


@pytest.mark.parametrize("damage", ["truncated", "emptied", "flipped", "swapped", "unwritable"])
def test_damaged_cache(device, tmp_path, monkeypatch, with_new_runtime, damage):
    """It holds the runtime's bytecode too."""
    if device.simulated:
        pytest.skip("the simulated GPU keeps nothing on disk")
    x = np.random.default_rng(0).standard_normal((5, 7))

    def check_both():
        for factor, ops in ((2, with_new_runtime(SPEC, order=0)), (3, embedded(OTHER_SPEC, order=0))):
            assert_allclose(device.call(ops.rows, x)[0], factor * np.sin(x).sum(1))

    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path))
    check_both()
    paths = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    contents = [path.read_bytes() for path in paths]
    assert len(paths) >= 2
    if damage == "unwritable":  # a folder inside a file, which not even root can make
        monkeypatch.setenv("TKC_CACHE_DIR", str(paths[0] / "cache"))
    for number, (path, content) in enumerate(zip(paths, contents, strict=True)):
        half = len(content) // 2
        flipped = content[:half] + bytes(255 - byte for byte in content[half:])
        changes = {"truncated": content[:half], "emptied": b"", "flipped": flipped, "swapped": contents[number - 1]}
        path.write_bytes(changes.get(damage, content))
    check_both()


def test_module_regenerated_within_a_second(start, tmp_path):
    """The new module has the old one's length, which with its time in seconds is all that Python's cache compares."""
    script = f"""
        import importlib, pathlib, sys, time
        from tkc.cli import main
        sys.dont_write_bytecode = False

        def generate(spec):
            pathlib.Path("fresh.tk").write_text(spec)
            try:
                main(["compile", "fresh.tk", "--target", "cpu", "--order", "0"])
            except SystemExit as exit:
                assert not exit.code
            importlib.invalidate_caches()
            sys.modules.pop("fresh", None)
            return importlib.import_module("fresh")

        modules = [generate(spec) for spec in {[SPEC, OTHER_SPEC] * 3!r}]
        for module, factor in zip(modules, [2, 3] * 3):
            check(module.rows, factor)
    """
    finish(start(script))


def test_module_loaded_by_path_or_from_a_zip_needs_no_compiler(start, tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.write(tmp_path / "other.py", "zipped.py")
    script = """
        import importlib.util, sys
        sys.modules.update(dict.fromkeys(["tkc", "lark", "jinja2", "templates"]))  # importing these now fails

        spec = importlib.util.spec_from_file_location("anonymous", "ops.py")
        by_path = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(by_path)
        check(by_path.rows)

        sys.path.insert(0, "bundle.zip")
        import zipped
        check(zipped.rows, 3)
    """
    finish(start(script))


@pytest.mark.parametrize("on_full", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed while writing"])
def test_failed_compile_leaves_the_old_output_whole(start, tmp_path, sources, on_full):
    (tmp_path / "ops.tk").write_text(OTHER_SPEC)
    script = f"""
        import resource, signal, sys
        sys.dont_write_bytecode = True
        from tkc.cli import main

        signal.signal(signal.SIGXFSZ, signal.{on_full})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, ({len(sources[0]) // 2},) * 2)
        main(["compile", "ops.tk"])
    """
    process = start(script)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1 if on_full == "SIG_IGN" else process.returncode < 0
    assert "Traceback" not in errors
    assert (tmp_path / "ops.py").read_text(encoding="utf-8") == sources[0]


@pytest.mark.real_gpu
def test_next_call_works_after_running_out_of_gpu_memory(gpu):
    kernel = gpu.load(SPEC).outer
    with pytest.raises(MemoryError):
        gpu.call(kernel, np.ones(20_000))
    assert_array_equal(gpu.call(kernel, np.full(3, 2.0))[0], np.full((3, 3, 3), 8))


def test_next_call_works_after_a_bad_index(backend):
    kernel, x = backend.load(SPEC).scatter, np.ones((3, 2))
    for bad in (50, -1, 2**40):
        with pytest.raises(IndexError):
            backend.call(kernel, x, np.array([0, bad, 1]))
        assert_array_equal(backend.call(kernel, x, np.array([7, 7, 7]))[0][7], [3, 3])


@pytest.mark.heavy
def test_memory_is_flat_over_many_calls(device):
    kernel, x = device.load(SPEC).rows, device.put(np.ones((3, 5)))

    def held_after(calls):
        for number in range(calls):
            kernel(x) if number % 10 else kernel.vjp(x)[1](1.0)
        gc.collect()
        on_gpu = device.xp.get_default_memory_pool().used_bytes() if device.name == "cuda" else 0
        return tracemalloc.get_traced_memory()[0] + on_gpu

    held_after(100)
    tracemalloc.start()
    try:
        before = held_after(100)
        assert held_after(16_000) - before < 8000
    finally:
        tracemalloc.stop()


def test_same_bits_at_any_thread_count(start):
    script = """
        import hashlib
        import ops

        x, to = np.float32(X), np.random.default_rng(1).integers(0, 50, len(X))
        for result in ops.rows(x), ops.rows(x.T), ops.total(x), ops.scatter(x, to), *ops.outer.grad(x[0, :150]):
            print(hashlib.sha256(result.tobytes()).hexdigest())
    """
    one, two, sixteen = (finish(start(script, NUMBA_NUM_THREADS=count)) for count in (1, 2, 16))
    assert one == two == sixteen != ""
