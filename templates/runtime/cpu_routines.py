"""Routines compiled for the CPU, ready to call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable

from .cpu_emitter import CPU_TABLE_HEADER, CpuEmitter
from .cpu_native import NativeLibrary, machine_code, native_image
from .cpu_pool import POOL_WORDS, pool_driver
from .cpu_target import host_target, host_threads
from .llvm_emitter import argument_formats
from .loops import Routine
from .process_state import COMPILE_LOCK


class CpuRoutine:
    def __init__(self, image: bytes) -> None:
        formats, _, code = image.partition(b"\n")
        self.table = struct.Struct(b"q" * CPU_TABLE_HEADER + formats)
        self.library = NativeLibrary(code)

    def bind(self, blocks: int, parallel: bool) -> Callable[..., None]:
        """Gives `run(*arguments)`, which releases the GIL and returns when all the blocks have run."""
        with COMPILE_LOCK:
            driver = pool_driver() if parallel and blocks > 1 and host_threads() > 1 else None
            address = driver.address("run_parallel") if driver else self.library.address("run_all")
            body, pool = self.library.address("run_blocks"), ctypes.addressof(POOL_WORDS)
        enter = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)
        vars(enter)["libraries"] = self.library, driver  # keeps the code loaded
        pack = self.table.pack

        def run(*arguments: float) -> None:
            enter(pack(blocks, body, pool, *arguments))

        return run


CPU_ROUTINES: dict[str, CpuRoutine] = {}


def load_cpu_routine(key: str, make: Callable[[], Routine]) -> CpuRoutine:
    """The routine that `key` stands for: from memory, else from disk, else compiled from `make()`."""

    def build() -> bytes:
        routine = make()
        return argument_formats(routine) + b"\n" + machine_code(CpuEmitter(routine, host_target()).module())

    if key not in CPU_ROUTINES:
        with COMPILE_LOCK:
            if key not in CPU_ROUTINES:
                CPU_ROUTINES[key] = CpuRoutine(native_image(key, build))
    return CPU_ROUTINES[key]
