"""A tensor-kernel compiler: index notation in, parallel kernels and their adjoints out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tkc.version import __version__

if TYPE_CHECKING:
    from tkc.compiler import compile_source, load
    from tkc.diagnostics import SpecWarning

__all__ = ["SpecWarning", "__version__", "compile_source", "load"]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext tkc` adds the cell magic `%%tkc`."""
    from tkc.editors.magic import TkcMagics

    shell.register_magics(TkcMagics)


def __getattr__(name: str) -> Any:
    """Imports the compiler on first use, so that the command starts quickly."""
    if name in __all__:
        from tkc import compiler

        return getattr(compiler, name)
    raise AttributeError(f"module 'tkc' has no attribute {name!r}")
