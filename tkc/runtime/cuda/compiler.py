"""Compiles routines to PTX, which needs no GPU. All that is specific to NVVM is here."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

from ..loops.instructions import Routine
from .emitter import CudaEmitter

NVVM_DATA_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)


@functools.cache
def nvvm_files() -> tuple[str, str]:
    """The paths of the NVVM that this process uses, and of libdevice."""
    try:
        from cuda.pathfinder import find_bitcode_lib, load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("nvvm").abs_path), find_bitcode_lib("device")
    except (ImportError, RuntimeError) as error:
        raise RuntimeError("GPU kernels need NVIDIA's NVVM: pip install 'numba-cuda[cu13]', or [cu12]") from error


@functools.cache
def cuda_toolchain() -> tuple[tuple[str, int, float], ...]:
    """Identifies the files that shape the PTX. NVVM's own version number is the same in many releases."""
    return tuple((os.path.realpath(path), os.path.getsize(path), os.path.getmtime(path)) for path in nvvm_files())


def nvvm_text(routine: Routine, cc: tuple[int, int]) -> str:
    nvvm_files()  # says what is missing
    from cuda.bindings import nvvm

    name = "tkc_" + re.sub(r"[^A-Za-z0-9]+", "_", routine.name)  # what profilers show
    from .tensor_cores.emitter import TensorCoreEmitter

    return (TensorCoreEmitter if routine.shared_bytes else CudaEmitter)(routine, cc).module(
        NVVM_DATA_LAYOUT, nvvm.ir_version(), name
    )


def cuda_ptx(routine: Routine, cc: tuple[int, int]) -> str:
    """PTX for that compute capability, with one entry."""
    library, libdevice = nvvm_files()[0], Path(nvvm_files()[1]).read_bytes()
    from cuda.bindings import nvvm

    text = nvvm_text(routine, cc).encode()
    # With fma=0 every sum and product names its rounding, which also keeps ptxas from contracting them.
    options = [f"-arch=compute_{cc[0]}{cc[1]}{'a' if routine.uses_wgmma else ''}", "-opt=3", "-fma=0"]
    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, text, len(text), "")
        nvvm.verify_program(program, len(options), options)
        nvvm.lazy_add_module_to_program(program, libdevice, len(libdevice), "")
        nvvm.compile_program(program, len(options), options)
        nvvm.get_compiled_result(program, ptx := bytearray(nvvm.get_compiled_result_size(program)))
    except nvvm.nvvmError as error:
        if error.status == nvvm.Result.ERROR_INVALID_OPTION:
            raise RuntimeError(
                f"this GPU, of compute capability {cc[0]}.{cc[1]}, is not supported by the CUDA compiler {library}:"
                " a GPU before 7.5 needs the packages for CUDA 12, and a very new one needs the latest"
            ) from error
        nvvm.get_program_log(program, log := bytearray(nvvm.get_program_log_size(program)))
        error.add_note(log.decode(errors="replace").rstrip("\0"))
        raise
    finally:
        nvvm.destroy_program(program)
    return ptx.rstrip(b"\0").decode()


def link_cubin(ptx: bytes, cc: tuple[int, int]) -> bytes:
    """Machine code, for a driver that is older than the PTX."""
    from cuda.bindings import nvjitlink

    suffix = "a" if re.search(rb"^\.target sm_\d+a", ptx, re.MULTILINE) else ""
    linker = nvjitlink.create(1, [f"-arch=sm_{cc[0]}{cc[1]}{suffix}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx + b"\0", len(ptx) + 1, "tkc.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)
