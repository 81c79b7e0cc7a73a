"""Launches a kernel, or appends it to a graph, from native code. Either takes a record that `launch_record` packs."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys

from ..cpu.compiler import lasting_library

HEADER = struct.Struct("8q")  # the entry, and the fields of `%record`
RECORD_HEADER = HEADER.size // 8

ENTRIES = """
; the driver's function, the stream or the chain, the kernel, blocks, threads, shared bytes, and so many arguments
%record = type { ptr, ptr, ptr, i64, i64, i64, i64 }
%chain = type { ptr, ptr }  ; a graph, and its last node
%node = type { ptr, i32, i32, i32, i32, i32, i32, i32, ptr, ptr }  ; CUDA_KERNEL_NODE_PARAMS_v1

define internal %node @describe(ptr %at, ptr %pointers) nounwind {
entry:
  %fields = load %record, ptr %at
  %count = extractvalue %record %fields, 6
  %arguments = getelementptr %record, ptr %at, i64 1
  br label %look
look:
  %number = phi i64 [0, %entry], [%following, %point]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %point, label %exit
point:
  %argument = getelementptr i64, ptr %arguments, i64 %number
  %pointer = getelementptr ptr, ptr %pointers, i64 %number
  store ptr %argument, ptr %pointer
  %following = add i64 %number, 1
  br label %look
exit:
  %kernel = extractvalue %record %fields, 2
  %blocks.wide = extractvalue %record %fields, 3
  %threads.wide = extractvalue %record %fields, 4
  %shared.wide = extractvalue %record %fields, 5
  %blocks = trunc i64 %blocks.wide to i32
  %threads = trunc i64 %threads.wide to i32
  %shared = trunc i64 %shared.wide to i32
  %0 = insertvalue %node {ptr null, i32 1, i32 1, i32 1, i32 1, i32 1, i32 1, i32 0, ptr null, ptr null},
    ptr %kernel, 0
  %1 = insertvalue %node %0, i32 %blocks, 1
  %2 = insertvalue %node %1, i32 %threads, 4
  %3 = insertvalue %node %2, i32 %shared, 7
  %4 = insertvalue %node %3, ptr %pointers, 8
  ret %node %4
}

define i32 @launch_kernel(ptr %at) nounwind {
  %fields = load %record, ptr %at
  %launch = extractvalue %record %fields, 0
  %stream = extractvalue %record %fields, 1
  %count = extractvalue %record %fields, 6
  %pointers = alloca ptr, i64 %count
  %shape = call %node @describe(ptr %at, ptr %pointers)
  %kernel = extractvalue %node %shape, 0
  %blocks = extractvalue %node %shape, 1
  %threads = extractvalue %node %shape, 4
  %shared = extractvalue %node %shape, 7
  %status = call i32 %launch(ptr %kernel, i32 %blocks, i32 1, i32 1, i32 %threads, i32 1, i32 1,
    i32 %shared, ptr %stream, ptr %pointers, ptr null)
  ret i32 %status
}

define i32 @append_kernel(ptr %at) nounwind {
  %shape.at = alloca %node
  %previous.at = alloca ptr
  %fields = load %record, ptr %at
  %append = extractvalue %record %fields, 0
  %graph.at = extractvalue %record %fields, 1
  %count = extractvalue %record %fields, 6
  %pointers = alloca ptr, i64 %count
  %shape = call %node @describe(ptr %at, ptr %pointers)
  store %node %shape, ptr %shape.at
  %graph = load ptr, ptr %graph.at
  %last.at = getelementptr %chain, ptr %graph.at, i64 0, i32 1
  %previous = load ptr, ptr %last.at
  store ptr %previous, ptr %previous.at
  %has_previous = icmp ne ptr %previous, null
  %edges = zext i1 %has_previous to i64
  %sources = select i1 %has_previous, ptr %previous.at, ptr null
  %status = call i32 %append(ptr %last.at, ptr %graph, ptr %sources, i64 %edges, ptr %shape.at)
  ret i32 %status
}
"""


class Chain(ctypes.Structure):
    """A graph under construction, in which each kernel follows the one before it."""

    _fields_ = [("graph", ctypes.c_void_p), ("last", ctypes.c_void_p)]


@functools.cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def functions(entry: str, called: str) -> tuple[int, int | None]:
    return lasting_library(ENTRIES).address(entry), ctypes.cast(getattr(cuda_driver(), called), ctypes.c_void_p).value


def launch_record(destination: int | Chain, kernel: int, shape: tuple[int, int, int], arguments: bytes) -> bytes:
    """For a stream or a graph. `shape` is the blocks, the threads and the bytes of shared memory."""
    if isinstance(destination, Chain):
        head = *functions("append_kernel", "cuGraphAddKernelNode"), ctypes.addressof(destination)
    else:
        head = *functions("launch_kernel", "cuLaunchKernel"), destination
    return HEADER.pack(*head, kernel, *shape, len(arguments) // 8) + arguments
