"""Derivatives, as functions from a kernel to another kernel."""

from tkc.gradient.forward import tangent
from tkc.gradient.reverse import adjoint, entry_adjoint

__all__ = ["adjoint", "entry_adjoint", "tangent"]
