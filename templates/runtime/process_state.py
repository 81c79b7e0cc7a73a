"""What all the generated modules of a process share, and the lock under which they plan and compile."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

SharedValue = TypeVar("SharedValue")


def process_wide(name: str, make: Callable[[], SharedValue]) -> SharedValue:
    """The process's one value of that name. Modules of other versions share it, so a new layout needs a new name."""
    values = vars(sys.modules.setdefault("_tkc_process", types.ModuleType("_tkc_process")))
    return values[name] if name in values else values.setdefault(name, make())


def around_fork(**hooks: Callable[[], Any]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def lock_that_survives_fork() -> Any:
    """A fork waits for it, so that no child inherits what another thread is half-way through."""
    lock = threading.RLock()
    around_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# Planning and compiling call each other, so with a lock for each, a fork could not take both in a safe order.
COMPILE_LOCK = process_wide("compile_lock", lock_that_survives_fork)


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of Python's C interface, whose threads and locks need no interpreter and work on every system."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def python_address(name: str) -> int | None:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value


def held_native_lock() -> int:
    """A lock that native code on any thread can release, to wake whoever waits for it."""
    lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)()
    python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return int(lock)
