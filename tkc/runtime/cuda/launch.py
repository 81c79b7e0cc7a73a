"""Routines compiled for the GPU, which CuPy loads and launches on raw pointers."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..cache import cached_bytes
from ..llvm.emitter import argument_formats
from ..loops.instructions import Routine
from ..process_state import COMPILE_LOCK
from .compiler import cuda_ptx, cuda_toolchain, link_cubin
from .device import device_properties
from .native_launch import Chain, launch_record

ARGUMENT_LIMIT = 512  # words; a launch takes 4 KB


class LaunchArguments(threading.local):
    """Where a thread packs its arguments, and the pointers to each that the driver copies them through."""

    def __init__(self) -> None:
        words = (ctypes.c_int64 * ARGUMENT_LIMIT)()
        first = ctypes.addressof(words)
        self.pointers = (ctypes.c_int64 * len(words))(*range(first, first + ctypes.sizeof(words), 8))
        self.places = words, ctypes.addressof(self.pointers)


LAUNCH_ARGUMENTS = LaunchArguments()


def cuda_read(address: int, count: int, stream: int) -> Callable[[], list[int]]:
    """As `Target.read`. Only a copy to pinned memory lets the host go on."""
    import cupy

    runtime, memory = cupy.cuda.runtime, cupy.cuda.alloc_pinned_memory(8 * count)
    runtime.memcpyAsync(memory.ptr, address, 8 * count, runtime.memcpyDeviceToHost, stream)
    event = cupy.cuda.Event(disable_timing=True)
    runtime.eventRecord(event.ptr, stream)

    def wait() -> list[int]:
        event.synchronize()
        return (ctypes.c_int64 * count).from_address(memory.ptr)[:]

    return wait


def refuse_too_many(blocks: int) -> None:
    if blocks >= 2**31:
        raise ValueError(f"a GPU launch cannot have {blocks} blocks")


class Loaded(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    words: struct.Struct


class CudaRoutine:
    def __init__(self, key: str, make: Callable[[], Routine]) -> None:
        self.key, self.make = key, make
        self.loaded: dict[int, Loaded] = {}  # by context
        self.load()

    def image(self, cc: tuple[int, int]) -> bytes:
        routine = self.make()
        if len(routine.parameters) > ARGUMENT_LIMIT:
            raise ValueError(f"{routine.name} needs more than the {ARGUMENT_LIMIT} arguments of a GPU launch")
        head = routine.threads, routine.shared_bytes, argument_formats(routine)
        return b"%d\n%d\n%s\n%s" % (*head, cuda_ptx(routine, cc).encode())

    def load(self) -> Loaded:
        """Loads the routine into the current context, for good: a captured graph may outlive this object."""
        import cupy

        driver, runtime = cupy.cuda.driver, cupy.cuda.runtime
        device = runtime.getDevice()
        if not driver.ctxGetCurrent():  # a thread that has not used the device yet
            runtime.setDevice(device)
        context = driver.ctxGetCurrent()
        with COMPILE_LOCK:
            if context not in self.loaded:
                cc = device_properties(device).capability
                identity = (self.key, cc, cuda_toolchain())
                image = cached_bytes(("ptx", *identity), lambda: self.image(cc))
                threads, shared, formats, ptx = image.split(b"\n", 3)
                try:
                    module = driver.moduleLoadData(ptx)
                except driver.CUDADriverError:  # the PTX is newer than the driver
                    module = driver.moduleLoadData(cached_bytes(("cubin", *identity), lambda: link_cubin(ptx, cc)))
                name = ptx.partition(b".entry ")[2].partition(b"(")[0].decode().strip()
                function = driver.moduleGetFunction(module, name)
                if int(shared):
                    driver.funcSetAttribute(
                        function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, int(shared)
                    )
                self.loaded[context] = Loaded(function, int(threads), int(shared), struct.Struct(formats))
        return self.loaded[context]

    def bind(self) -> Callable[..., None]:
        """Gives `run(stream, blocks, *arguments)`, which enqueues the blocks on the current device."""
        import cupy

        launch, context, loaded = cupy.cuda.driver.launchKernel, cupy.cuda.driver.ctxGetCurrent, self.loaded.get

        def run(stream: int, blocks: int, *arguments: float) -> None:
            if not 0 < blocks < 2**31:
                return refuse_too_many(blocks)
            function, threads, shared, layout = loaded(context()) or self.load()
            words, pointers = LAUNCH_ARGUMENTS.places
            layout.pack_into(words, 0, *arguments)
            launch(function, blocks, 1, 1, threads, 1, 1, shared, stream, pointers, 0)

        def record(destination: int | Chain, blocks: int, *arguments: float) -> bytes:
            refuse_too_many(blocks)
            function, threads, shared, layout = loaded(context()) or self.load()
            return launch_record(destination, function, (blocks, threads, shared), layout.pack(*arguments))

        vars(run)["record"] = record
        return run


CUDA_ROUTINES: dict[str, CudaRoutine] = {}


def load_cuda_routine(key: str, make: Callable[[], Routine]) -> CudaRoutine:
    """The routine that `key` stands for: from memory, else from disk, else compiled from `make()`."""
    if key not in CUDA_ROUTINES:
        with COMPILE_LOCK:
            if key not in CUDA_ROUTINES:
                CUDA_ROUTINES[key] = CudaRoutine(key, make)
    return CUDA_ROUTINES[key]
