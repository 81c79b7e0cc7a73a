"""Lets Ctrl-C, or any signal handler that raises, end a long launch.

Python runs handlers only on the main thread, and only between its own instructions. So a long launch moves to another
thread while the main one waits, and an exception there sets a word in the launch's table. The driver reads that word
between blocks, and a routine whose blocks are long reads it in its outer loops.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable

SIGNAL_POLL_SECONDS = 0.05  # a signal that another thread receives does not wake the main one


def run_interruptibly(launch: Callable[[], None], cancelled: ctypes.c_int64) -> None:
    """Returns or raises only when no thread touches the arrays any more."""
    running = threading.Lock()

    def run() -> None:
        with running:
            launch()

    thread = threading.Thread(target=run, name="tkc launch", daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError:  # there are too many threads, or Python is shutting down
            run()
        while thread.is_alive():
            thread.join(SIGNAL_POLL_SECONDS)
    finally:
        cancelled.value = 1  # a thread that has yet to start will run no block
        while True:
            with contextlib.suppress(BaseException), running:  # a second Ctrl-C must not cut this short
                break
