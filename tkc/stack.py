"""Room for recursion: passes recurse over expressions, and a long formula is a deep one."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tkc.runtime.float_mode import default_float_mode

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_FRAMES = 100_000
_STACK_BYTES = 128 << 20  # address space; only what is touched takes memory

_lock = threading.Condition()
_limits: list[int] = []  # the recursion limit that each running call found; the first is the caller's own


class _DeepThread(threading.Thread):
    pass


def _wait_for_other_calls() -> None:
    """Before a fork: they may hold the locks of imports and of cached properties, which no child would release."""
    own_calls = int(isinstance(threading.current_thread(), _DeepThread))
    _lock.acquire()
    _lock.wait_for(lambda: len(_limits) <= own_calls)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_other_calls, after_in_parent=_lock.release, after_in_child=_lock.release)


def with_deep_stack(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call `function` on a thread with a large stack, in IEEE arithmetic, with the recursion limit raised."""
    if isinstance(threading.current_thread(), _DeepThread):
        return function(*args, **kwargs)
    results: list[_Result] = []
    failures: list[BaseException] = []

    def run() -> None:
        with _lock:
            _limits.append(sys.getrecursionlimit())
            sys.setrecursionlimit(max(_FRAMES, _limits[0]))
        try:
            with default_float_mode():  # a new thread inherits its creator's mode
                results.append(function(*args, **kwargs))
        except BaseException as failure:
            failures.append(failure)
        finally:
            with _lock:
                sys.setrecursionlimit(_limits.pop())
                _lock.notify_all()

    thread = _DeepThread(target=run, name="tkc", daemon=True)  # a daemon, so that Ctrl-C ends the process
    with _lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
    if failures:
        raise failures.pop()
    return results[0]
