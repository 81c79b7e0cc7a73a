"""Compiles routines to PTX, which needs no GPU. All that is specific to Numba-CUDA is here."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from .cuda_emitter import CudaEmitter
from .loops import Routine


def numba_nvvm() -> Any:
    """Numba-CUDA's wrapper of NVVM. Its Python front end would add seconds, and cannot forbid contraction."""
    vars(np).setdefault("row_stack", np.vstack)  # Numba-CUDA refers to it, and NumPy 2.5 has dropped it
    try:
        from numba.cuda.cudadrv import nvvm
    except ImportError as error:
        raise RuntimeError("GPU kernels need Numba-CUDA: pip install 'numba-cuda[cu13]', or [cu12]") from error
    return nvvm


@functools.cache
def cuda_toolchain() -> tuple[str, ...]:
    """The versions of the packages that shape the PTX, found without the second that importing them takes."""
    from importlib import metadata

    names = ("numba-cuda", "nvidia-nvvm", "nvidia-cuda-nvcc-cu12")
    return tuple(found.version for name in names for found in metadata.distributions(name=name))


def cuda_ptx(routine: Routine, cc: tuple[int, int]) -> str:
    """PTX for that compute capability, with one entry."""
    nvvm = numba_nvvm()
    library = nvvm.NVVM()
    name = "tkc_" + re.sub(r"[^A-Za-z0-9]+", "_", routine.name)  # what profilers show
    text = CudaEmitter(routine, cc).module(library.data_layout, library.get_ir_version(), name)
    # With fma=0 every sum and product names its rounding, which also keeps ptxas from contracting them.
    ptx = nvvm.compile_ir(text, arch=f"compute_{cc[0]}{cc[1]}", opt=3, fma=0)
    return ptx.rstrip(b"\0").decode()


def link_cubin(ptx: bytes, cc: tuple[int, int]) -> bytes:
    """Machine code, for a driver that is older than the PTX."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, [f"-arch=sm_{cc[0]}{cc[1]}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx + b"\0", len(ptx) + 1, "tkc.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)
