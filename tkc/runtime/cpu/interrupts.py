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

from ..llvm.text import LlvmValue
from ..loops.instructions import Instruction
from .emitter import CpuEmitter
from .unmask_interiors import has_loop

CANCELLED_WORD = 2  # in a routine's table
SIGNAL_POLL_SECONDS = 0.05  # a signal that another thread receives does not wake the main one


class CancellableEmitter(CpuEmitter):
    """Leaves the innermost loops as they are, unless they are the outermost too."""

    loop_depth = 0

    def emit_loop(self, instruction: Instruction, *bounds: list[LlvmValue]) -> list[LlvmValue]:
        if self.loop_depth == 0 or has_loop(instruction.body):
            instruction.body = [Instruction("return_if_cancelled"), *instruction.body]
        self.loop_depth += 1
        parts = super().emit_loop(instruction, *bounds)
        self.loop_depth -= 1
        return parts

    def emit_return_if_cancelled(self, instruction: Instruction) -> list[LlvmValue]:
        word = LlvmValue(self.code, "pointer", 1, "%table").offset(CANCELLED_WORD, "int64")
        cancelled = self.code.value("int64", 1, f"load volatile i64, {word.pointing_to('i64')}, align 8")
        with self.code.when(cancelled.compare("ne", 0), rare=True):
            self.code.lines.append("ret void")
            self.code.begin(f"unreachable{self.code.fresh()}")
        return []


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
