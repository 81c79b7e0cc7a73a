"""Gives each CUDA graph that CuPy captures a memory pool of its own, as PyTorch does.

CuPy's pool hands out again what is freed during a capture, though every replay of the graph still uses that memory.
A second `MemoryPool` would not do: its free blocks refer to each other, and stay allocated after the pool is gone.
"""

from __future__ import annotations

import collections
import ctypes
import threading
from typing import Any

from ...process_state import COMPILE_LOCK, held_native_lock, process_wide, python_address, python_function


class Lease:
    """The owner of an array's memory. When the array is gone, the block joins the idle ones."""

    def __init__(self, block: Any, idle: list[Any]) -> None:
        self.block, self.idle = block, idle

    def __del__(self) -> None:
        self.idle.append(self.block)


class GraphMemory:
    """All that tkc allocates during one capture. Calls on one stream reuse it, in the order of their replay."""

    def __init__(self, cupy: Any, graph: Any) -> None:
        from cuda.bindings.driver import (
            CUuserObject_flags,
            CUuserObjectRetain_flags,
            cuGraphRetainUserObject,
            cuUserObjectCreate,
        )

        self.cuda, self.allocate_block = cupy.cuda, cupy.cuda.get_allocator()
        self.blocks: list[Any] = []
        self.idle: dict[tuple[int, int], list[Any]] = {}  # by thread and stream
        self.residuals: list[Any] = []  # that were made before the capture

        # The driver releases this lock once the graph and its replays are gone. Its thread must not run Python code.
        self.lock = held_native_lock()
        self.acquire = python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        release = python_address("PyThread_release_lock")
        flags = CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        (token,) = driver_results(*cuUserObjectCreate(self.lock, release, 1, flags))
        driver_results(*cuGraphRetainUserObject(graph, token, 1, CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))

    def allocate(self, size: int) -> Any:
        """As an allocator of CuPy. It takes the smallest idle block that is large enough."""
        idle = self.idle.setdefault((threading.get_ident(), self.cuda.get_current_stream().ptr), [])
        block = min((one for one in idle if one.mem.size >= size), key=lambda one: one.mem.size, default=None)
        if block is None:
            self.blocks.append(block := self.allocate_block(size))
        else:
            idle.remove(block)
        memory = self.cuda.UnownedMemory(block.ptr, size, Lease(block, idle), block.device_id)
        return self.cuda.MemoryPointer(memory, 0)

    def free(self) -> None:
        """A result that outlives the graph keeps only its own block."""
        for idle in self.idle.values():
            idle.clear()
        python_function("PyThread_free_lock", None, ctypes.c_void_p)(self.lock)

    def keep(self, array: Any) -> None:
        """Keeps an array alive as long as the graph, unless the graph has its memory already."""
        if not any(0 <= array.data.ptr - block.ptr < block.mem.size for block in self.blocks):
            self.residuals.append(array)


# By the number of the capture. They belong to the process, since a graph may outlive the runtime that captured it.
GRAPH_MEMORIES: collections.OrderedDict[int, GraphMemory] = process_wide("graph_memories", collections.OrderedDict)


def driver_results(status: Any, *results: Any) -> tuple[Any, ...]:
    if int(status):
        raise RuntimeError(f"the CUDA driver cannot tie memory to the graph that is being captured: {status!r}")
    return results


def graph_memory(cupy: Any, stream: int) -> GraphMemory:
    """Of the graph that the stream is capturing."""
    from cuda.bindings.driver import cuStreamGetCaptureInfo

    _, capture, graph, *_ = driver_results(*cuStreamGetCaptureInfo(stream))
    with COMPILE_LOCK:
        if int(capture) not in GRAPH_MEMORIES:
            GRAPH_MEMORIES[int(capture)] = GraphMemory(cupy, graph)
        return GRAPH_MEMORIES[int(capture)]


def free_destroyed_graphs() -> None:
    """Stops at the first graph that is alive, and starts behind it next time, so that a call does little of this."""
    if not COMPILE_LOCK.acquire(blocking=False):
        return
    try:
        while GRAPH_MEMORIES:
            capture, memory = next(iter(GRAPH_MEMORIES.items()))
            if not memory.acquire(memory.lock, 0):
                GRAPH_MEMORIES.move_to_end(capture)
                return
            del GRAPH_MEMORIES[capture]
            memory.free()
    finally:
        COMPILE_LOCK.release()
