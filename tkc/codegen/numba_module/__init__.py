"""`--emit numba`: a short module of plain Numba kernels, printed from the loop nests and with no runtime."""

from tkc.codegen.numba_module.module import emit_numba_module

__all__ = ["emit_numba_module"]
