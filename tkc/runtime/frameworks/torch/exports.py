"""Lets `torch.export.load` find a module's operators, in a process that has only imported the module.

A saved program names its operators, and loading looks them up in `torch.ops`. Defining them all at import would take
time, need PyTorch, and keep the module alive for good. So a namespace of `torch.ops` defines them when first asked.
"""

from __future__ import annotations

import sys
import weakref
from functools import partial
from typing import Any

from ...process_state import COMPILE_LOCK, process_wide

OPERATOR_PREFIXES = ("run_", "call_")


class OperatorOffers:
    """It stands in `sys.meta_path` and finds no module. It only notices there when PyTorch has been imported."""

    def __init__(self) -> None:
        self.kernels: weakref.WeakSet[Any] = weakref.WeakSet()  # whose operators have not been asked for
        self.waiting: set[str] = set()  # the namespaces that PyTorch does not know yet

    def offer(self, kernel: Any) -> None:
        self.kernels.add(kernel)
        self.waiting.add(kernel.declaration.torch_namespace)
        self._open_namespaces()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """PyTorch goes on to import many modules after it has made `torch.ops`."""
        if self.waiting:
            self._open_namespaces()

    def _open_namespaces(self) -> None:
        operators = getattr(sys.modules.get("torch"), "__dict__", {}).get("ops")
        for namespace in self.waiting.copy() if operators is not None else ():
            self.waiting.discard(namespace)
            vars(getattr(operators, namespace))["__getattr__"] = partial(self._define, namespace)

    def _define(self, namespace: str, name: str) -> None:
        """A namespace is a module, whose `__getattr__` is asked first. After the error, PyTorch's own lookup runs."""
        if name.startswith(OPERATOR_PREFIXES):
            with COMPILE_LOCK:
                kernels = [kernel for kernel in self.kernels if kernel.has_torch_operator(namespace, name)]
                self.kernels -= kernels
                if kernels:  # any others come from copies of the same module
                    kernels[0].define_torch_operators()
        raise AttributeError(name)


def offer_operators(kernel: Any) -> None:
    """All the modules of a process share one entry of `sys.meta_path`."""
    with COMPILE_LOCK:
        offers = process_wide("torch_operator_offers", OperatorOffers)
        if offers not in sys.meta_path:
            sys.meta_path.insert(0, offers)
        offers.offer(kernel)
