"""The frameworks whose arrays kernels take. An adapter is loaded when its first array arrives."""

from __future__ import annotations

import importlib
from functools import cache

from ..call.library import Adapter, ArrayLibrary
from ..process_state import planning_context


def adapter(array_class: str, file: str, function: str) -> Adapter:
    def library() -> ArrayLibrary:
        with planning_context():  # so that no fork meets the import half-way
            return getattr(importlib.import_module(file, __package__), function)()

    return Adapter(array_class, cache(library))


FRAMEWORK_ADAPTERS = {
    "torch.distributed.tensor": adapter("DTensor", ".torch.dtensor", "sharded_library"),
    "dask.array": adapter("Array", ".dask_arrays", "dask_library"),
    "torch": adapter("Tensor", ".torch.operators", "torch_library"),
    "jax": adapter("Array", ".jax.arrays", "jax_library"),
    "cupy": adapter("ndarray", ".cupy.arrays", "cupy_library"),
}
