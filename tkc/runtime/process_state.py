"""What the runtimes of all versions in a process share, and the lock under which they plan and compile."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .float_mode import default_float_mode

SharedValue = TypeVar("SharedValue")


def process_wide(name: str, make: Callable[[], SharedValue]) -> SharedValue:
    """The process's one value of that name. Runtimes of other versions share it, so a new layout needs a new name."""
    values = vars(sys.modules.setdefault("_tkc_process", types.ModuleType("_tkc_process")))
    return values[name] if name in values else values.setdefault(name, make())


class ForkGuard:
    """Makes a fork wait for the lock, so that no child inherits what another thread is half-way through.

    The hooks are added and run under the lock. Python's own lists could gain one while a fork is waiting.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.before: list[Callable[[], None]] = []
        self.after_in_parent: list[Callable[[], None]] = []
        self.after_in_child: list[Callable[[], None]] = []
        self.forking_thread: int | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self.enter,
                after_in_parent=lambda: self.leave(self.after_in_parent),
                after_in_child=lambda: self.leave(self.after_in_child),
            )

    def enter(self) -> None:
        self.lock.acquire()
        self.forking_thread = threading.get_ident()
        for hook in self.before:
            hook()

    def leave(self, hooks: list[Callable[[], None]]) -> None:
        if self.forking_thread != threading.get_ident():  # the fork began before this guard was made
            return
        self.forking_thread = None
        try:
            for hook in hooks:
                hook()
        finally:
            self.lock.release()


FORK_GUARD = process_wide("fork_guard", ForkGuard)

# Planning and compiling call each other, so with a lock for each, a fork could not take both in a safe order.
COMPILE_LOCK = FORK_GUARD.lock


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


DEEPEST_GRAPH = 20_000


@contextmanager
def planning_context() -> Iterator[None]:
    """Room to recurse, and the floating-point mode in which constants are folded."""
    with COMPILE_LOCK, default_float_mode():
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, DEEPEST_GRAPH))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
