"""Modules and pickled kernels of the released version work in one process with those of this one."""

import io
import subprocess
import tarfile

import pytest

import tkc
from tests import ROOT
from tests.modules import WITHOUT_TKC, run_python

RELEASE = "de39d52"
SPEC = "kernel rows(x: real[M, N]) -> y:\n    y[i] = sum[j](sin(x[i, j]))\n"

# The array is large enough for threads. The pickle names a module `ops`, which here is this version's.
PRELUDE = """
import os, pickle, signal, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np
warnings.simplefilter("ignore", DeprecationWarning)  # about a fork beside threads
import {modules}
with open("rows.pickle", "rb") as file:
    kernels = [old.rows, ops.rows, pickle.load(file)]
assert len(set(map(type, kernels))) == 3
X = np.random.default_rng(0).standard_normal((501, 703))

def check(kernel, x=X):
    value, pullback = kernel.vjp(x)
    np.testing.assert_allclose(value, np.sin(x).sum(1), atol=1e-9)
    np.testing.assert_allclose(pullback(1.0).x, np.cos(x), atol=1e-12)

def check_in_child():
    if (child := os.fork()) == 0:
        signal.alarm(60)
        for kernel in kernels:
            check(kernel), check(kernel, X[1:])
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the release's module `old` and a pickle of its kernel, and this version's module `ops`."""
    archive = subprocess.run(["git", "archive", RELEASE, "tkc", "templates", "grammars"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the released commit {RELEASE}")
    release, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("modules")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release, filter="data")
    script = f"""
        import pathlib, pickle, tkc
        assert pathlib.Path(tkc.__file__).parent.samefile("tkc")
        pathlib.Path("ops.py").write_text(tkc.compile_source({SPEC!r}), encoding="utf-8")
        import ops
        pathlib.Path("rows.pickle").write_bytes(pickle.dumps(ops.rows))
    """
    run_python(script, release)
    (release / "ops.py").rename(folder / "old.py")
    (release / "rows.pickle").rename(folder / "rows.pickle")
    (folder / "ops.py").write_text(tkc.compile_source(SPEC), encoding="utf-8")
    return folder


@pytest.mark.parametrize("modules", ["old, ops", "ops, old"])
def test_under_threads_and_after_a_fork(folder, modules):
    script = """
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(check, kernels * 6))
        check_in_child()
        for kernel in pickle.loads(pickle.dumps(kernels)):
            check(kernel)
    """
    run_python(script, folder, WITHOUT_TKC + PRELUDE.format(modules=modules), NUMBA_NUM_THREADS=2)


def test_in_one_graph_of_pytorch(folder):
    script = """
        import torch

        def model(x, functions=kernels):
            first, second, third = (function(x) for function in functions)
            return (first * second + third).sum()

        x = torch.tensor(X, requires_grad=True)
        expected = model(x, [lambda x: x.sin().sum(1)] * 3)
        for found in (model(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x)):
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x, None, True))
        check_in_child()
    """
    run_python(script, folder, WITHOUT_TKC + PRELUDE.format(modules="old, ops"), NUMBA_NUM_THREADS=2)
