"""Loading, caching and threading of CPU routines. What depends on the state of a process runs in a fresh one."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests import ROOT
from tests.devices import fenced
from tests.routines import Sketch
from tkc.runtime.cache import CACHE_BYTES, cached_bytes
from tkc.runtime.cpu.compiler import optimised_module
from tkc.runtime.cpu.driver import driver_module
from tkc.runtime.cpu.host import Processor

PRELUDE = """
import os, sys, threading
import numpy as np
from tests.routines import Sketch
from tkc.runtime.cpu.launch import load_cpu_routine

def counting():
    '''Each block adds its number to its own element, by way of the far end of 256 KB of stack.'''
    print("compiled")
    sketch = Sketch()
    block, scratch = sketch.op("block", "int64"), sketch.op("scratch", "pointer", detail=1 << 18)
    slot = sketch.op("offset", "pointer", 1, scratch, block, detail="int64")
    sketch.op("store", "void", 1, slot, block)
    element = sketch.at(np.zeros(1, np.int64), block)
    sketch.op("update", "void", 1, element, sketch.op("load", "int64", 1, slot), detail="sum")
    return sketch.routine()

def check(blocks, calls=1):
    out = np.zeros(blocks + 1, np.int64)
    run = load_cpu_routine("0123", counting).bind(True)
    for _ in range(calls):
        run(0, blocks, out.ctypes.data)
    assert out.tolist() == [calls * block for block in range(blocks)] + [0]
"""

UNDER_LOAD = """
from concurrent.futures import ThreadPoolExecutor
import multiprocessing
if os.environ["THREADS_OF"] == "openmp":
    import numba.np.ufunc.omppool
for blocks in (0, 1, 2, 3, 100, 30001):
    check(blocks)
multiprocessing.set_start_method("spawn")
with ThreadPoolExecutor(8) as threads:
    running = [threads.submit(check, 1000 + k, 50) for k in range(8)]
    if (child := os.fork()) == 0:
        check(1000)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    for each in running:
        each.result()
check(1000)
"""


def start(script, cache, **variables):
    variables |= {"TKC_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize(
    ("threads_of", "count", "policy"), [("openmp", "3", "passive"), ("tkc", "3", "passive"), ("tkc", "2", "active")]
)
def test_every_block_runs_once_under_threads_and_fork(tmp_path, threads_of, count, policy):
    finish(start(UNDER_LOAD, tmp_path, THREADS_OF=threads_of, NUMBA_NUM_THREADS=count, OMP_WAIT_POLICY=policy))


def test_processes_share_the_cache_and_a_hit_needs_no_numba(tmp_path):
    script = "check(9); assert 'numba' not in sys.modules"
    assert "compiled\n" in [finish(process) for process in [start(script, tmp_path) for _ in range(3)]]
    assert len(list(tmp_path.iterdir())) == 2  # the routine and the driver
    assert finish(start(script, tmp_path)) == ""
    assert finish(start(script, tmp_path, NUMBA_CPU_NAME="generic")) == "compiled\n"


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path / "new"))
    cached_bytes(("key",), lambda: b"first")
    assert cached_bytes(("key",), lambda: b"second") == b"first"
    (entry,) = (tmp_path / "new").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached_bytes(("key",), lambda: b"third") == b"third"
    assert cached_bytes(("key",), lambda: b"fourth") == b"third"


def test_an_entry_that_others_could_write_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("TKC_CACHE_DIR", str(folder := tmp_path / "new"))
    cached_bytes(("key",), lambda: b"first")
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    for mode in (0o620, 0o602):
        entry.chmod(mode)
        assert cached_bytes(("key",), lambda: b"%o" % mode) == b"%o" % mode  # noqa: B023
    folder.chmod(0o777)
    assert cached_bytes(("key",), lambda: b"in the user's own folder") == b"in the user's own folder"
    assert cached_bytes(("key",), lambda: b"again") == b"in the user's own folder"
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cached_bytes(("key",), lambda: b"another user's") == b"another user's"


def test_a_full_cache_loses_its_oldest_entries_and_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path))
    paths = [tmp_path / "notes.bin", *(tmp_path / f"{number:040x}.bin" for number in range(8))]
    for age, path in enumerate(paths):
        path.touch()
        os.truncate(path, CACHE_BYTES // 4)  # a sparse file
        os.utime(path, (age, age))
    cached_bytes(("key",), lambda: b"first")
    assert [path.exists() for path in paths] == [True] + [False] * 5 + [True] * 3
    assert cached_bytes(("key",), lambda: b"second") == b"first"


@pytest.mark.parametrize("triple", ["x86_64-linux-gnu", "aarch64-linux-gnu", "powerpc64le-linux-gnu"])
def test_the_driver_sets_the_floating_point_mode_on_each_architecture(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine()
    assembly = machine.emit_assembly(optimised_module(driver_module(Processor(triple, "", "")), machine))
    assert {"x": "ldmxcsr", "a": "FPCR", "p": "mtfs"}[triple[0]] in assembly


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path / "file" / "folder"))
    assert cached_bytes(("key",), lambda: b"code") == b"code"


@pytest.mark.parametrize("step", [1, -1, 2, -2, 3, 4])
@pytest.mark.parametrize(("lanes", "live"), [(3, 3), (8, 8), (16, 16), (16, 5)])
def test_wide_accesses_stop_at_the_edges_of_their_data(lanes, live, step):
    """The data lies against pages that may not be touched."""
    data, sketch, reach = fenced(np.float32), Sketch(), (live - 1) * step
    mask = [sketch.load(np.arange(lanes) < live, sketch.const(0), lanes)] * (live < lanes)
    expected = np.zeros_like(data)
    for first in (max(0, -reach), len(data) - 1 - max(0, reach)):
        old = sketch.load(data, sketch.const(first), lanes, *mask, stride=step)
        new = sketch.same("add", old, sketch.const(1, "float32", lanes))
        sketch.store(data, sketch.const(first), new, *mask, stride=step)
        expected[first + step * np.arange(live)] = 1
    sketch.run("cpu")
    np.testing.assert_array_equal(data, expected)
