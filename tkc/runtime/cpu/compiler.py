"""Compiles LLVM IR to machine code with Numba's LLVM, and loads it into the process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..cache import cached_bytes
from ..process_state import COMPILE_LOCK
from .host import host_processor


def host_machine() -> Any:
    import llvmlite.binding as llvm

    triple, name, features = host_processor()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=2, jit=True)


def optimised_module(text: str, machine: Any) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    options.loop_unrolling = False  # but for the loops that ask for it
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def machine_code(text: str) -> bytes:
    machine = host_machine()
    return machine.emit_object(optimised_module(text, machine))


def native_image(key: str, build: Callable[[], bytes]) -> bytes:
    import llvmlite

    return cached_bytes(("cpu", key, llvmlite.__version__, *host_processor()), build)


class NativeLibrary:
    """Loaded machine code, which lives as long as this object."""

    def __init__(self, image: bytes) -> None:
        import llvmlite.binding as llvm

        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host_machine())
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(image))
        self.engine.finalize_object()
        self.image = image  # the engine refers to it

    def address(self, symbol: str) -> int:
        return self.engine.get_function_address(symbol)


LASTING_LIBRARIES: list[NativeLibrary] = []


@functools.cache
def lasting_library(text: str) -> NativeLibrary:
    """The code of an LLVM module, which stays loaded. Threads that ask at once may each get their own."""
    with COMPILE_LOCK:
        LASTING_LIBRARIES.append(NativeLibrary(native_image(text, lambda: machine_code(text))))
        return LASTING_LIBRARIES[-1]
