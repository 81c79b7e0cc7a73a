"""How a kernel enters a graph of torch.compile."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...call.derivatives import choose_wrt, gradients_type
from ...call.signature import Declaration

GRAPH_KERNELS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # a graph can name only constants


def run_while_tracing(function: Callable[..., Any]) -> Any:
    """As torch.compiler.assume_constant_result, without importing PyTorch."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def without_symbols(torch: Any, tree: Any, keep_integers: bool = False) -> Any:
    """Symbolic numbers as their values, which become constants of the graph."""
    concrete: dict[type, type] = {torch.SymFloat: float, torch.SymBool: bool}
    if not keep_integers:
        concrete[torch.SymInt] = int
    return torch.utils._pytree.tree_map_only(tuple(concrete), lambda number: concrete[type(number)](number), tree)


class GraphNodeKernel:
    """TorchDynamo traces only `_is_traced`, `_as_graph_node` and `_copied`, and records the call as one node."""

    __name__: str
    declaration: Declaration
    _modules = sys.modules

    def _register_for_graphs(self) -> None:
        """The key is the same in every process, as compiled graphs are cached on disk."""
        self._key = f"{self.declaration.torch_namespace}.{self.__name__}"
        while GRAPH_KERNELS.setdefault(self._key, self) is not self:  # another copy of the module
            self._key += "'"

    def _is_traced(self) -> bool:
        """Another thread may be half-way through importing PyTorch, so a module may still lack its functions."""
        is_compiling = getattr(self._modules.get("torch.compiler"), "is_dynamo_compiling", None)
        return is_compiling is not None and is_compiling()

    def _as_graph_node(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._allow_node()
        if method == "vjp":  # the pullback runs what it needs of the forward pass again
            plain = {key: value for key, value in kwargs.items() if key != self.declaration.option_names["wrt"]}
            results = self._as_graph_node("__call__", args, plain)
            args, kwargs = self._modules["torch"].utils._pytree.tree_map(self._copied, (args, kwargs))
            return results, lambda *cotangents: self._as_graph_node("pullback", (args, cotangents), kwargs)
        outputs = self._node(self._key, method, args, kwargs)
        torch = self._modules["torch"]
        trees = torch.utils._pytree
        if not any(isinstance(leaf, torch.Tensor) for leaf in trees.tree_leaves((args, kwargs))):
            # TorchDynamo hands NumPy arrays to the node as tensors.
            outputs = trees.tree_map(lambda one: one.numpy() if isinstance(one, torch.Tensor) else one, outputs)
        if method in ("__call__", "jvp"):
            return outputs
        wrt = kwargs.get(self.declaration.option_names["wrt"])
        named = getattr(self, self._store_gradients_type(self._key, wrt))
        return (outputs[0], named(*outputs[1])) if method == "value_and_grad" else named(*outputs)

    def _copied(self, leaf: Any) -> Any:
        """The compiler drops the copy again, unless the original is changed in place."""
        if isinstance(leaf, self._modules["torch"].Tensor):
            return leaf.clone()
        return leaf.copy() if isinstance(leaf, self._modules["numpy"].ndarray) else leaf

    @staticmethod
    def _node(key: str, method: str, args: Any, kwargs: Any) -> Any:
        """The later stages of torch.compile run this on fake tensors, and see the registered operators."""
        import torch

        args, kwargs = without_symbols(torch, (args, kwargs), keep_integers=True)
        if method == "pullback":
            return tuple(GRAPH_KERNELS[key]._linearize("vjp", args[0], kwargs).pullback(*args[1]))
        outputs = getattr(GRAPH_KERNELS[key], method)(*args, **kwargs)
        if method == "value_and_grad":
            return outputs[0], tuple(outputs[1])
        if method in ("grad", "hvp"):
            return tuple(outputs)
        return torch.utils._pytree.tree_map_only(np.ndarray, torch.tensor, outputs)  # of a call on numbers alone

    @staticmethod
    @run_while_tracing
    def _allow_node() -> bool:
        import torch

        torch.compiler.allow_in_graph(GraphNodeKernel._node)
        return True

    @staticmethod
    @run_while_tracing
    def _store_gradients_type(key: str, wrt: Any) -> str:
        """Returns the name of the attribute that holds it, as TorchDynamo takes no class for a constant."""
        kernel = GRAPH_KERNELS[key]
        wrt = choose_wrt(kernel.declaration, wrt)
        attribute = "_".join(["_gradients", *(str(kernel.declaration.operands.index(name)) for name in wrt)])
        setattr(kernel, attribute, gradients_type(kernel, wrt))
        return attribute
