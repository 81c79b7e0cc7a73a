"""The CPU that kernels are compiled for: this one, unless Numba's variables name another."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bits(self) -> int:
        return 512 if self.avx512 else 256 if self.has("avx2") or self.has("avx") else 128

    @property
    def vector_registers(self) -> int:
        return 32 if self.avx512 or self.arm else 16

    @property
    def avx512(self) -> bool:
        return self.has("avx512f") and self.has("avx512vl") and self.has("avx512dq")

    def has_masked_loads(self, itemsize: int) -> bool:
        """Without them LLVM tests and reads each lane alone."""
        return self.avx512 or (self.has("avx") and itemsize >= 4)


@functools.cache
def host_processor() -> Processor:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot ask every system
            features = ""
    return Processor(llvm.get_process_triple(), name, features)
