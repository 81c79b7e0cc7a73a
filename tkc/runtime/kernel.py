"""The object that users call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .call.derivatives import Linearization, gradients_type, hessian_product, require_one_real_result, value_and_tangent
from .call.library import ADAPTERS, ArrayLibrary
from .call.module import Module
from .call.placement import LIBRARY_OF_CALL, library_of, place_values
from .call.plain_arrays import require_plain
from .call.signature import Declaration, KernelTask, describe_type, unpack_results
from .frameworks.adapters import FRAMEWORK_ADAPTERS
from .frameworks.torch.dynamo import GraphNodeKernel
from .frameworks.torch.exports import offer_operators
from .interface import Definition
from .process_state import COMPILE_LOCK

KERNEL_HELP = """
Takes NumPy, CuPy, PyTorch, JAX or Dask arrays, and returns the same kind on the same device.

{out}: where to write the result; a tuple for several.
{device}: "cpu" or "cuda", to run there wherever the arrays are.
{check}: False fills the results with NaN (integers: -1, booleans: False) after a bad subscript, and does not raise.
{deterministic}: True avoids atomic sums on the GPU.

Derivatives: .vjp, .grad, .value_and_grad, .jvp and .hvp.
"""


ADAPTERS.update(FRAMEWORK_ADAPTERS)


class CompiledKernel(GraphNodeKernel):
    """A kernel of a generated module."""

    def __init__(self, module: Module, name: str, definition: Definition) -> None:
        self.digest = module.digest
        self.declaration = declaration = Declaration(definition, module)
        self.__name__ = self.__qualname__ = name
        self.__module__ = module.name
        self.__signature__ = declaration.signature("out")
        arguments = ", ".join(f"{argument.name}: {describe_type(argument)}" for argument in definition.arguments)
        header = f"kernel {definition.name}({arguments}) -> {', '.join(declaration.results)}"
        options = KERNEL_HELP.format_map(declaration.option_names).strip()
        self.__doc__ = "\n\n".join(part for part in (definition.doc.strip(), header, options) if part)
        module.kernels[name] = self
        self._register_for_graphs()
        offer_operators(self)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}({', '.join(self.declaration.python_names.values())})>"

    def __get__(self, instance: object, owner: type | None = None) -> CompiledKernel:
        """With this, help() shows a kernel as a function."""
        return self

    def __reduce__(self) -> tuple[Any, ...] | str:
        with COMPILE_LOCK:  # here and below, so that no fork meets an import half-way
            from .pickling import reduce_kernel

        return reduce_kernel(self, self.declaration.module, self.__name__)

    def __deepcopy__(self, memo: Any = None) -> CompiledKernel:
        return self

    __copy__ = __deepcopy__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_traced():
            return self._as_graph_node("__call__", args, kwargs)
        declaration = self.declaration
        task = declaration.plain_call
        values, settings, device, out = declaration.split_call(args, kwargs, "out")
        if settings != task.settings:
            task = KernelTask(declaration, settings, "forward", task.outputs)
        library = LIBRARY_OF_CALL.get(tuple(map(type, values)))
        if library is None or device is not None:
            library, values = place_values(declaration, declaration.operands, values, device)
        task = library.in_context(task)
        if out is not None:
            library.run_into(task, values, self._targets(library, out))
            return out[0] if isinstance(out, tuple) and len(out) == 1 else out
        results = library.run(task, values)
        return results[0] if len(results) == 1 else tuple(results)

    def _targets(self, library: ArrayLibrary, out: Any) -> tuple[Any, ...]:
        results = self.declaration.results
        targets = out if isinstance(out, tuple) else (out,)
        if len(targets) != len(results):
            raise TypeError(
                f"{self.declaration.name}: out must have one array for each result ({', '.join(results)}),"
                f" in a tuple if there are several, but has {len(targets)}"
            )
        for name, target in zip(results, targets, strict=True):
            owner = library_of(target)
            if owner is not library:
                found = f"a {owner.name} array" if owner else type(target).__name__
                elsewhere = owner is not None and {owner.name, library.name} == {"NumPy", "CuPy"}
                devices = ": one is on cpu and the other on cuda" if elsewhere else ""
                message = f"{self.declaration.name}: result '{name}' is a {library.name} array, but out is {found}"
                raise (ValueError if elsewhere else TypeError)(message + devices)
            if isinstance(target, np.ndarray) and type(target) is not np.ndarray:
                require_plain(target, f"{self.declaration.name}: out for result '{name}'")
        return targets

    def _linearize(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.declaration.require_order(1)
        if method != "vjp":
            require_one_real_result(self.declaration, method)
        return Linearization(self, args, kwargs, method)

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        """The results, and a pullback from their cotangents to the gradients that `wrt` names."""
        if self._is_traced():
            return self._as_graph_node("vjp", args, kwargs)
        call = self._linearize("vjp", args, kwargs)
        return unpack_results(call.release_results()), call.pullback

    def grad(self, /, *args: Any, **kwargs: Any) -> Any:
        """The gradients of the result's sum, as a named tuple. `wrt` names the arguments to differentiate."""
        if self._is_traced():
            return self._as_graph_node("grad", args, kwargs)
        return self._linearize("grad", args, kwargs).gradient_of_sum()

    def value_and_grad(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The result, and what `grad` gives."""
        if self._is_traced():
            return self._as_graph_node("value_and_grad", args, kwargs)
        call = self._linearize("value_and_grad", args, kwargs)
        return call.results[0], call.gradient_of_sum()

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], /, **options: Any) -> tuple[Any, Any]:
        """The results, and their derivatives along the tangents. None is a tangent of zero."""
        if self._is_traced():
            return self._as_graph_node("jvp", (primals, tangents), options)
        self.declaration.require_order(1)
        return value_and_tangent(self, primals, tangents, options)

    def hvp(self, primals: Sequence[Any], tangents: Sequence[Any], /, **options: Any) -> Any:
        """The derivative of `grad` along the tangents: a product with the Hessian. Takes `wrt` too."""
        if self._is_traced():
            return self._as_graph_node("hvp", (primals, tangents), options)
        self.declaration.require_order(2)
        require_one_real_result(self.declaration, "hvp")
        return hessian_product(self, primals, tangents, options)

    def name_gradients(self, wrt: tuple[str, ...], gradients: Sequence[Any]) -> Any:
        """The named tuple that holds these gradients."""
        return gradients_type(self, wrt)(*gradients)

    def portable_task(self, *fields: Any) -> Any:
        """What a Dask worker makes of a pickled task."""
        with COMPILE_LOCK:
            from .frameworks.dask_arrays import PortableTask

        return PortableTask(self, *fields)

    def has_torch_operator(self, namespace: str, name: str) -> bool:
        with COMPILE_LOCK:
            from .frameworks.torch.operators import operator_name

        family = self.declaration.family.values()
        return namespace == self.declaration.torch_namespace and name.partition("_")[2] in map(operator_name, family)

    def define_torch_operators(self) -> None:
        """All those that a saved program may name."""
        with COMPILE_LOCK:
            from .frameworks.torch.operators import public_operator, task_operator

        public_operator(self)
        for declaration in self.declaration.family.values():
            task_operator(declaration)

    @property
    def torch_op(self) -> Any:
        """The kernel as a registered PyTorch operator, for `torch.library.opcheck` and the like."""
        with COMPILE_LOCK:
            from .frameworks.torch.operators import public_operator

        return public_operator(self)
