"""Runs a routine's blocks on Numba's thread pool, or on the calling thread when the pool cannot be used."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import types
from typing import Any

from .cpu_native import NativeLibrary, machine_code, native_image

# Each worker owns an equal share of the blocks, so that it finds its data in its cache from call to call. It claims
# them in short runs through the share's counter, and then helps with the other shares, which evens out uneven work.
# The table starts with the number of blocks, `run_blocks` and the pool: {busy flag, parallel_for, get_num_threads}.
POOL_DRIVER = """
%share = type { i64, i64, [14 x i64] }  ; the next block and the end, alone on their cache lines
%job = type { ptr, ptr, ptr, i64, i64 }  ; table, run_blocks, shares, workers, blocks in a run

define internal void @work(ptr %arguments, ptr %counts, ptr %steps, ptr %data) nounwind {
entry:
  %me = load i64, ptr %arguments
  %fields = load %job, ptr %data
  %table = extractvalue %job %fields, 0
  %body = extractvalue %job %fields, 1
  %shares = extractvalue %job %fields, 2
  %workers = extractvalue %job %fields, 3
  %run = extractvalue %job %fields, 4
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%following, %leave]
  %turn = add i64 %me, %visited
  %owner = urem i64 %turn, %workers
  %counter = getelementptr %share, ptr %shares, i64 %owner
  %limit = getelementptr %share, ptr %counter, i64 0, i32 1
  %end = load i64, ptr %limit
  %seen = load atomic i64, ptr %counter monotonic, align 8
  %open = icmp slt i64 %seen, %end
  br i1 %open, label %claim, label %leave
claim:
  %first = atomicrmw add ptr %counter, i64 %run monotonic
  %got = icmp slt i64 %first, %end
  br i1 %got, label %compute, label %leave
compute:
  %full = add i64 %first, %run
  %last = call i64 @llvm.smin.i64(i64 %full, i64 %end)
  call void %body(ptr %table, i64 %first, i64 %last)
  br label %claim
leave:
  %following = add i64 %visited, 1
  %more = icmp slt i64 %following, %workers
  br i1 %more, label %visit, label %exit
exit:
  ret void
}

define void @run_parallel(ptr %table) nounwind {
entry:
  %header = load { i64, ptr, ptr }, ptr %table
  %blocks = extractvalue { i64, ptr, ptr } %header, 0
  %body = extractvalue { i64, ptr, ptr } %header, 1
  %pool = extractvalue { i64, ptr, ptr } %header, 2
  %for.slot = getelementptr ptr, ptr %pool, i64 1
  %parallel_for = load ptr, ptr %for.slot
  %threads.slot = getelementptr ptr, ptr %pool, i64 2
  %get_num_threads = load ptr, ptr %threads.slot
  %threads = call i32 %get_num_threads()
  %several = icmp sgt i32 %threads, 1
  br i1 %several, label %acquire, label %alone
acquire:
  %busy = atomicrmw xchg ptr %pool, i64 1 acquire
  %free = icmp eq i64 %busy, 0
  br i1 %free, label %prepare, label %alone
alone:
  call void %body(ptr %table, i64 0, i64 %blocks)
  ret void
prepare:
  %workers = zext i32 %threads to i64
  %shares = alloca %share, i64 %workers, align 128
  br label %deal
deal:
  %worker = phi i64 [0, %prepare], [%following, %deal]
  %start = phi i64 [0, %prepare], [%end, %deal]
  %following = add i64 %worker, 1
  %scaled = mul i64 %following, %blocks
  %end = udiv i64 %scaled, %workers
  %counter = getelementptr %share, ptr %shares, i64 %worker
  %limit = getelementptr %share, ptr %counter, i64 0, i32 1
  store i64 %start, ptr %counter
  store i64 %end, ptr %limit
  %more = icmp slt i64 %following, %workers
  br i1 %more, label %deal, label %launch
launch:
  %each = udiv i64 %blocks, %workers
  %part = lshr i64 %each, 4
  %run = add i64 %part, 1
  %job0 = insertvalue %job undef, ptr %table, 0
  %job1 = insertvalue %job %job0, ptr %body, 1
  %job2 = insertvalue %job %job1, ptr %shares, 2
  %job3 = insertvalue %job %job2, i64 %workers, 3
  %job4 = insertvalue %job %job3, i64 %run, 4
  %data = alloca %job
  store %job %job4, ptr %data
  ; One array of bytes at address 0, with an element for each worker: its address is the worker's number.
  %arguments = alloca i64
  %counts = alloca i64
  %steps = alloca i64
  store i64 0, ptr %arguments
  store i64 %workers, ptr %counts
  store i64 1, ptr %steps
  call void %parallel_for(ptr @work, ptr %arguments, ptr %counts, ptr %steps, ptr %data, i64 0, i64 1, i32 %threads)
  store atomic i64 0, ptr %pool release, align 8
  ret void
}

declare i64 @llvm.smin.i64(i64, i64)
"""


def shared_pool_state() -> Any:
    """The pool's three words, one set for all the generated modules of the process.

    Numba's workqueue layer aborts when two threads enter it, so a caller that finds the flag set works alone. GNU
    OpenMP does not survive a fork, so there the flag stays set in the child.
    """
    fresh: Any = types.ModuleType("_tkc_pool_v1")
    fresh.words = (ctypes.c_int64 * 3)()
    words = sys.modules.setdefault(fresh.__name__, fresh).words

    def retire() -> None:
        if words[1] or "numba.np.ufunc.omppool" in sys.modules or "torch" in sys.modules:
            words[0] = 1

    if words is fresh.words and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=retire)
        processes = sys.modules.get("multiprocessing")
        if processes and processes.parent_process() and processes.get_start_method(allow_none=True) == "fork":
            retire()  # imported after the fork
    return words


POOL_WORDS = shared_pool_state()


def start_pool() -> None:
    import multiprocessing

    import llvmlite.binding as llvm
    from numba.np.ufunc import parallel

    undecided = multiprocessing.get_start_method(allow_none=True) is None
    parallel._launch_threads()
    if undecided:  # Numba settles the start method in passing, which would make the user's own choice an error
        multiprocessing.set_start_method(None, force=True)
    POOL_WORDS[1:] = [llvm.address_of_symbol(name) for name in ("numba_parallel_for", "get_num_threads")]


@functools.cache
def pool_driver() -> NativeLibrary | None:
    """The library of `run_parallel(table)`, or None in a forked child that cannot start the pool."""
    if not POOL_WORDS[1]:
        if POOL_WORDS[0]:
            return None
        start_pool()
    return NativeLibrary(native_image(POOL_DRIVER, lambda: machine_code(POOL_DRIVER)))
