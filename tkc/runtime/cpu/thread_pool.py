"""The threads that run a launch: tkc's own, which spin briefly and then sleep, or those of PyTorch's or Numba's OpenMP.

OpenMP's threads spin for milliseconds after each of their tasks, and would take the cores from any others. So where
they exist they are borrowed, without changing any of their settings. They do not survive a fork, but tkc's start anew.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import sys
from pathlib import Path

from ..process_state import COMPILE_LOCK, FORK_GUARD, held_native_lock, process_wide, python_address, python_function
from .compiler import NativeLibrary, machine_code, native_image
from .driver import driver_module
from .host import host_processor

SPINS_BEFORE_SLEEP = 2**16  # about a millisecond, which bridges the Python between two launches
OPENMP_USERS = ("torch._C", "numba.np.ufunc.omppool")  # extension modules
OPENMP_SOFT_PAUSE = 1
FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process
MOST_THREADS = 1024


class PoolWords(ctypes.Structure):
    _fields_ = [
        ("busy", ctypes.c_int64),
        ("next_worker", ctypes.c_void_p),
        ("spins", ctypes.c_int64),
        ("callers_lock", ctypes.c_void_p),
        ("acquire_lock", ctypes.c_void_p),
        ("release_lock", ctypes.c_void_p),
        ("openmp_parallel", ctypes.c_void_p),
        ("openmp_thread_number", ctypes.c_void_p),
    ]


class WorkerWords(ctypes.Structure):
    _fields_ = [
        ("state", ctypes.c_int64),
        ("job", ctypes.c_void_p),
        ("next_worker", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("lock", ctypes.c_void_p),
        ("number", ctypes.c_int64),
        ("padding", ctypes.c_char * 128),  # so that no two spin on one cache line
    ]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_in_environment(variable: str) -> int:
    """0 if it is not set. OpenMP lists a number for each level of nesting."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


class ThreadCount:
    """NUMBA_NUM_THREADS, else PyTorch's number, else OMP_NUM_THREADS, else all; `numba.set_num_threads` lowers it."""

    def __init__(self) -> None:
        self.fixed = threads_in_environment("NUMBA_NUM_THREADS")
        self.usual = threads_in_environment("OMP_NUM_THREADS") or usable_cores()

    def current(self) -> int:
        """Imports neither library, and starts neither's threads. Another thread may be importing them."""
        of_torch = getattr(sys.modules.get("torch._C"), "get_num_threads", None)
        count = self.fixed or (of_torch() if of_torch else self.usual)
        numba = sys.modules.get("numba.np.ufunc.parallel")
        if (
            numba
            and getattr(numba, "_is_initialized", False)
            and (mask := numba._get_num_threads()) < numba.NUM_THREADS
        ):
            count = min(count, mask)
        return max(1, min(count, MOST_THREADS))


def was_never_forked() -> bool:
    """Asks Linux, since a fork may have come before this module was loaded. Sandboxes that do not know say 0."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return flags != 0 and not flags & FORKED_WITHOUT_EXEC


class ThreadPool:
    def __init__(self, driver: str) -> None:
        self.library = NativeLibrary(native_image(driver, lambda: machine_code(driver)))
        self.entry = struct.pack("q", address := self.library.address("run_launch"))
        self.run_launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)
        self.words = PoolWords(
            acquire_lock=python_address("PyThread_acquire_lock"), release_lock=python_address("PyThread_release_lock")
        )
        self.address = ctypes.addressof(self.words)
        self.reset()
        FORK_GUARD.before.append(self.stop_openmp)
        FORK_GUARD.after_in_child.append(self.reset)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the workers use its code and words until the very end

    def reset(self) -> None:
        """Goes back to having no threads, as in a new process."""
        self.words.busy, self.words.next_worker, self.words.openmp_parallel = 0, None, None
        self.words.callers_lock = held_native_lock()
        self.workers: list[WorkerWords] = []
        self.openmp: ctypes.CDLL | None = None
        self.openmp_candidates = list(OPENMP_USERS) if was_never_forked() else []

    def provide(self, threads: int, interruptible: bool) -> None:
        """Sees to it that so many threads, with the caller, can run a launch."""
        for name in self.openmp_candidates:
            if name in sys.modules:
                self.borrow_openmp(name)
        if len(self.workers) < threads - 1 and (interruptible or not self.openmp):
            self.start_workers(threads - 1)

    def borrow_openmp(self, name: str) -> None:
        with COMPILE_LOCK:
            self.openmp_candidates = [other for other in self.openmp_candidates if other != name]
            with contextlib.suppress(AttributeError, OSError):  # not every build has OpenMP
                library = ctypes.CDLL(sys.modules[name].__file__)
                parallel, number = library.GOMP_parallel, library.omp_get_thread_num
                if not self.openmp:
                    self.words.openmp_thread_number = ctypes.cast(number, ctypes.c_void_p)
                    self.words.openmp_parallel = ctypes.cast(parallel, ctypes.c_void_p)
                    self.openmp, self.openmp_candidates = library, []

    def stop_openmp(self) -> None:
        """Ends the team that a launch may have started, for which the child's own use of OpenMP would wait for ever."""
        if pause := getattr(self.openmp, "omp_pause_resource_all", None):
            pause(OPENMP_SOFT_PAUSE)

    def start_workers(self, count: int) -> None:
        """If the system refuses a thread, the others take its share."""
        start = python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive" or count >= usable_cores()
        with COMPILE_LOCK:
            self.words.spins = 0 if is_passive else SPINS_BEFORE_SLEEP
            while len(self.workers) < count:
                last = self.workers[-1] if self.workers else self.words
                worker = WorkerWords(pool=self.address, lock=held_native_lock(), number=len(self.workers) + 1)
                self.workers.append(worker)
                start(self.library.address("serve"), ctypes.addressof(worker))
                last.next_worker = ctypes.addressof(worker)


@functools.cache
def thread_pool() -> ThreadPool:
    """One for all the modules of the process that have this driver."""
    driver = driver_module(host_processor())
    with COMPILE_LOCK:
        return process_wide(f"thread_pool_{hashlib.sha256(driver.encode()).hexdigest()}", lambda: ThreadPool(driver))
