"""Finds CuPy, through which every library's kernels are launched, and the properties of a GPU."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple


class GpuProperties(NamedTuple):
    multiprocessors: int
    capability: tuple[int, int]
    shared_bytes: int  # that a block may ask for
    name: str = ""


@functools.cache
def device_properties(ordinal: int) -> GpuProperties:
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
    capability = properties["major"], properties["minor"]
    room = properties["sharedMemPerBlockOptin"]
    return GpuProperties(properties["multiProcessorCount"], capability, room, properties["name"].decode())


def import_cupy() -> Any:
    """Raises a RuntimeError that says what is missing, if there is no GPU to use."""
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "the GPU needs CuPy, which cannot be imported: pip install cupy-cuda13x 'numba-cuda[cu13]'"
            " 'cuda-toolkit[cublas]' (or cupy-cuda12x and cu12)"
        ) from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(f"CuPy is installed, but finds no NVIDIA GPU or no driver for it: {error}") from error
    if not count:
        raise RuntimeError("CuPy is installed, but finds no NVIDIA GPU")
    return cupy
