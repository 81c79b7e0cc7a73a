"""Room for recursion: passes recurse over expressions, and a long formula is a deep one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_FRAMES = 100_000
_STACK_BYTES = 128 << 20  # address space; only what is touched takes memory

_lock = threading.Lock()
_limits: list[int] = []  # the recursion limit that each running call found; the first is the caller's own


class _DeepThread(threading.Thread):
    pass


def with_deep_stack(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call `function` on a thread with a large stack, with the recursion limit raised meanwhile."""
    if isinstance(threading.current_thread(), _DeepThread):
        return function(*args, **kwargs)
    results: list[_Result] = []
    failures: list[BaseException] = []

    def run() -> None:
        with _lock:
            _limits.append(sys.getrecursionlimit())
            sys.setrecursionlimit(max(_FRAMES, _limits[0]))
        try:
            results.append(function(*args, **kwargs))
        except BaseException as failure:
            failures.append(failure)
        finally:
            with _lock:
                sys.setrecursionlimit(_limits.pop())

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
