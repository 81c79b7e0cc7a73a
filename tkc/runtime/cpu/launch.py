"""Routines compiled for the CPU, ready to call."""

from __future__ import annotations

import ctypes
import math
import struct
import threading
import time
from collections.abc import Callable

from ..loops.instructions import Routine
from ..process_state import COMPILE_LOCK
from .compiler import NativeLibrary, machine_code, native_image
from .driver import CANCELLED_WORD, CPU_TABLE_HEADER
from .host import host_processor
from .interrupts import run_interruptibly
from .thread_pool import ThreadCount, thread_pool

DRIVER_HEADER = 3  # words before the routine's table: the pool, the threads, and whether the launch is interruptible
RECORD_HEADER = 1 + DRIVER_HEADER + CPU_TABLE_HEADER
LONG_LAUNCH_SECONDS = 0.2  # Ctrl-C waits for a launch that took less the last time


class CpuRoutine:
    def __init__(self, image: bytes) -> None:
        formats, _, code = image.partition(b"\n")
        self.table = struct.Struct(b"q" * (DRIVER_HEADER + CPU_TABLE_HEADER) + formats)
        self.library = NativeLibrary(code)

    def bind(self, parallel: bool, may_be_long: bool = False) -> Callable[..., None]:
        """Gives `run(stream, blocks, *arguments)`, which ignores the stream, releases the GIL and waits for all."""
        with COMPILE_LOCK:
            pool, body = thread_pool(), self.library.address("run_blocks")
        enter, pack, words = pool.run_launch, self.table.pack, pool.address
        count = ThreadCount() if parallel else None
        seconds = math.inf

        def team_size(interruptible: bool) -> int:
            threads = count.current() if count else 1
            if threads > 1:
                pool.provide(threads, interruptible)
            return threads

        def run(stream: int, blocks: int, *arguments: float) -> None:
            enter(pack(words, team_size(False) if count else 1, 0, blocks, body, 0, *arguments))

        def run_timed(stream: int, blocks: int, *arguments: float) -> None:
            nonlocal seconds
            start = time.perf_counter()
            if seconds < LONG_LAUNCH_SECONDS or threading.get_ident() != threading.main_thread().ident:
                run(stream, blocks, *arguments)
            else:
                table = ctypes.create_string_buffer(pack(words, team_size(True), 1, blocks, body, 0, *arguments))
                cancelled = ctypes.c_int64.from_buffer(table, 8 * (DRIVER_HEADER + CANCELLED_WORD))
                run_interruptibly(lambda: enter(table), cancelled)
            seconds = time.perf_counter() - start

        def record(stream: int, blocks: int, *arguments: float) -> bytes | None:
            if may_be_long and seconds >= LONG_LAUNCH_SECONDS:
                return None
            return pool.entry + pack(words, team_size(False), 0, blocks, body, 0, *arguments)

        vars(run)["library"] = self.library  # keeps the code loaded
        vars(run)["record"] = vars(run_timed)["record"] = record
        return run_timed if may_be_long else run


CPU_ROUTINES: dict[str, CpuRoutine] = {}


def load_cpu_routine(key: str, make: Callable[[], Routine], long_blocks: bool = False) -> CpuRoutine:
    """The routine that `key` stands for: from memory, else from disk, else compiled from `make()`."""

    def build() -> bytes:
        # Imported here, so that a first call that finds its code on disk does not wait for them.
        from ..llvm.emitter import argument_formats
        from .emitter import CancellableEmitter, CpuEmitter

        routine, emitter = make(), CancellableEmitter if long_blocks else CpuEmitter
        return argument_formats(routine) + b"\n" + machine_code(emitter(routine, host_processor()).module())

    if long_blocks:
        key += " cancellable"
    if key not in CPU_ROUTINES:
        with COMPILE_LOCK:
            if key not in CPU_ROUTINES:
                CPU_ROUTINES[key] = CpuRoutine(native_image(key, build))
    return CPU_ROUTINES[key]
