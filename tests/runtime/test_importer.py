"""How a module loads the runtime that it carries."""

import importlib
import pickle
import shutil
import sys
import traceback

import numpy as np
import pytest

import tkc
from tests import ROOT
from tests.modules import TWICE, WITHOUT_TKC, embedded, run_python
from tkc.runtime.sources import RUNTIME_PACKAGE

THRICE = TWICE.replace("twice", "thrice").replace("2 *", "3 *")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the modules `two` and `three`."""
    folder = tmp_path_factory.mktemp("modules")
    for name, spec in (("two", TWICE), ("three", THRICE)):
        (folder / f"{name}.py").write_text(tkc.compile_source(spec), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def other_version(tmp_path_factory):
    """A checkout whose runtime has one more line."""
    folder = tmp_path_factory.mktemp("version")
    for name in ("tkc", "templates", "grammars"):
        shutil.copytree(ROOT / name, folder / name)
    with (folder / "tkc/runtime/kernel.py").open("a") as source:
        source.write("CompiledKernel.is_other = True\n")
    return folder


def test_only_what_a_call_needs_is_loaded(folder):
    script = """
        import two

        def layers():
            return {name.split(".")[1] for name in sys.modules if name.startswith(two.tk.__name__ + ".")}

        assert "kernel" in layers()
        assert not layers() & {"plan", "passes", "schedule", "graph", "lower", "llvm", "cpu", "cuda"}, layers()
        assert not {"llvmlite", "numba", "scipy"} & set(sys.modules)
        assert two.twice.grad([1.0]).x.tolist() == [2]
        assert {"plan", "cpu"} <= layers() and "cuda" not in layers(), layers()
        assert not {"numba", "cupy", "torch", "jax", "dask"} & set(sys.modules)
    """
    run_python(script, folder, WITHOUT_TKC)


def test_modules_of_one_version_share_the_runtime():
    two, three = embedded(TWICE), embedded(THRICE, target="cpu", order=0)
    assert two.tk is three.tk is sys.modules[RUNTIME_PACKAGE]
    assert two.twice.vjp(np.ones(2))[1](three.OneHot(1)).x.tolist() == [0, 2]
    with pytest.raises(RuntimeError, match="--order 1"):  # what each was compiled for stays its own
        three.thrice.grad(np.ones(2))
    with pytest.raises(RuntimeError, match="--target all"):
        embedded(TWICE, target="cuda").twice(np.ones(2))


def test_two_versions_do_not_meet(folder, other_version, tmp_path):
    source = run_python(f"import tkc; print(tkc.compile_source({TWICE!r}))", other_version)
    (tmp_path / "other.py").write_text(source, encoding="utf-8")
    script = """
        import pickle, two, other
        assert two.tk is not other.tk and other.twice.is_other and not hasattr(two.twice, "is_other")
        assert two.twice([1.0]).tolist() == other.twice([1.0]).tolist() == [2]
        pickled = pickle.dumps(other.twice)
        sys.modules["other"] = two  # the same spec under the same name
        assert pickle.loads(pickled).is_other
    """
    run_python(script, tmp_path, WITHOUT_TKC, PYTHONPATH=folder)


def test_the_machine_code_of_another_version_is_not_used(other_version, tmp_path):
    """The installed runtime keeps only machine code in the cache."""
    script, counts = f"import tkc; assert tkc.load({TWICE!r}).twice([1.0]).tolist() == [2]", []
    for checkout in (ROOT, ROOT, other_version):
        run_python(script, checkout, TKC_CACHE_DIR=tmp_path)
        counts.append(len(list(tmp_path.iterdir())))
    assert counts[0] == counts[1] < counts[2]


def test_an_edited_runtime_neither_takes_nor_leaves_bytecode(folder, tmp_path):
    source, name = (folder / "two.py").read_text(encoding="utf-8"), "\nclass CompiledKernel("
    (tmp_path / "edited.py").write_text(source.replace(name, "\nprint('edited')" + name), encoding="utf-8")
    variables = {"PYTHONPATH": folder, "TKC_CACHE_DIR": tmp_path / "cache"}
    printed = [run_python(f"import {name}", tmp_path, **variables) for name in ("edited", "two", "edited")]
    assert printed == ["edited\n", "", "edited\n"]


def test_a_traceback_shows_the_runtimes_lines():
    with pytest.raises(ValueError, match="of rank 1") as raised:
        embedded(TWICE).twice(np.ones((2, 2)))
    frames = traceback.extract_tb(raised.tb)[1:]
    assert len(frames) > 2 and frames[0].filename == f"{RUNTIME_PACKAGE}/kernel.py"
    for frame in frames:
        path = ROOT / "tkc/runtime" / frame.filename.removeprefix(f"{RUNTIME_PACKAGE}/")
        assert frame.line == path.read_text(encoding="utf-8").splitlines()[frame.lineno - 1].strip()


@pytest.mark.parametrize("name", ["f", "tk", "exec", "globals"])
def test_reloading(tmp_path, monkeypatch, name):
    """The second text runs among the names that the first has left."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "reloaded.py"
    path.write_text(tkc.compile_source(TWICE.replace("twice", "f")), encoding="utf-8")
    ops = importlib.import_module("reloaded")
    try:
        assert ops.f([1.0]).tolist() == [2]
        path.write_text(tkc.compile_source(THRICE.replace("thrice", name)), encoding="utf-8")
        for _ in range(2):
            assert getattr(importlib.reload(ops), name)([1.0]).tolist() == [3]
            pickled = pickle.dumps(getattr(ops, name))
    finally:
        del sys.modules["reloaded"]
    assert pickle.loads(pickled)([1.0]).tolist() == [3]


def test_threads_import_and_make_the_first_call_at_once(folder, tmp_path):
    script = """
        import importlib, threading
        from concurrent.futures import ThreadPoolExecutor
        barrier = threading.Barrier(8)
        sys.setswitchinterval(1e-4)

        def work(number):
            name, kernel = [("two", "twice"), ("three", "thrice")][number % 2]
            barrier.wait()
            return getattr(importlib.import_module(name), kernel).grad([1.0] * (1 + number // 4)).x.tolist()

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [[2], [3]] * 2 + [[2, 2], [3, 3]] * 2
    """
    run_python(script, folder, WITHOUT_TKC, TKC_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("file", ["call.signature", "plan.pipeline", "cpu.target", "cpu.launch", "pickling"])
def test_a_fork_while_another_thread_loads_a_file(folder, file):
    """A child that inherited the import half-way would wait for ever for the thread that it does not have."""
    script = f"""
        import os, pickle, signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about a fork beside threads
        loading, forked = threading.Event(), threading.Event()

        def pause(frame, event, argument):
            if frame.f_globals.get("__name__", "").partition(".")[2] == "{file}" and not loading.is_set():
                loading.set()
                forked.wait(0.3)  # in vain if the fork waits, as it should

        def use(name, kernel):
            kernel = getattr(__import__(name), kernel)
            return pickle.loads(pickle.dumps(kernel([1.0]) and kernel))([1.0]).tolist()

        threading.settrace(pause)
        thread = threading.Thread(target=use, args=("two", "twice"))
        thread.start()
        assert loading.wait(100)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(use("three", "thrice") != [3])
        forked.set()
        thread.join()
        assert os.waitpid(child, 0)[1] == 0 and use("two", "twice") == [2]
    """
    run_python(script, folder, WITHOUT_TKC)
