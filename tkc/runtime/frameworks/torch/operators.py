"""Tasks as registered PyTorch operators, for torch.compile, torch.export and tensors without data."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...call.library import made_once
from ...call.signature import Declaration, KernelTask, Settings, SymbolicInteger, is_integer_symbol, memoized
from ...process_state import COMPILE_LOCK
from .tensors import TorchLibrary

SYMBOL = "symbol"  # stands for a value that is among the operator's symbols


def encode_task(task: KernelTask, values: Sequence[Any]) -> str:
    """All but the tensors and the symbolic integers, as the one kind of constant that every graph can hold."""

    def encode(value: Any) -> Any:
        if isinstance(value, torch_library().tensor_type):
            return None
        if is_integer_symbol(value):
            return SYMBOL, None
        dtype = value.dtype.name if isinstance(value, np.generic) else ""
        number = value.item() if dtype else value
        return dtype, (number.real, number.imag) if isinstance(number, complex) else number

    integers = [None if isinstance(value, SymbolicInteger) else value for value in task.settings.integers]
    return json.dumps([[integers, *task.settings[1:]], *task[2:], list(map(encode, values))], separators=(",", ":"))


@memoized
def parse_task(declaration: Declaration, text: str) -> tuple[KernelTask, list[Any]]:
    def decode(dtype: str, number: Any) -> Any:
        if dtype == SYMBOL:
            return SYMBOL
        number = complex(*number) if isinstance(number, list) else number
        return np.dtype(dtype).type(number) if dtype else number

    (integers, *options), program, outputs, extras, of_adjoint, mapped, numbers = json.loads(text)
    settings = Settings(tuple(integers), *options)
    task = KernelTask(declaration, settings, program, tuple(outputs), tuple(extras), of_adjoint, tuple(mapped))
    return task, [number and decode(*number) for number in numbers]


def operator_name(declaration: Declaration) -> str:
    name = declaration.name
    return name if name.isascii() else name.encode().hex()


def task_operator(declaration: Declaration) -> Any:
    """`run_<kernel>(Tensor[] tensors, str task, SymInt[] symbols) -> Tensor[]`, registered on first use."""
    library = torch_library()
    torch, name = library.torch, f"run_{operator_name(declaration)}"

    def decode(tensors: Sequence[Any], text: str, symbols: Sequence[Any] = ()) -> tuple[KernelTask, list[Any]]:
        task, numbers = parse_task(declaration, text)
        remaining, unread = iter(tensors), iter(symbols)
        if None in task.settings.integers:
            given = (value if type(value) is int else SymbolicInteger(value) for value in unread)
            integers = tuple(next(given) if value is None else value for value in task.settings.integers)
            task = task._replace(settings=task.settings._replace(integers=integers))
        return task, [next(remaining) if one is None else next(unread) if one is SYMBOL else one for one in numbers]

    def with_autograd(tensors: Sequence[Any], *constants: Any) -> list[Any]:
        if library.is_differentiated(tensors):
            return list(library.run(*decode(tensors, *constants)))
        if library.internals.below_autograd is None:
            if library.internals.is_intercepted():
                raise RuntimeError(f"{declaration.name}: this version of PyTorch cannot trace the kernel; update tkc")
            return list(library.compute_eagerly(*decode(tensors, *constants)))
        with library.internals.below_autograd():
            return task_operator(declaration)(tensors, *constants)

    namespace = getattr(torch.ops, declaration.torch_namespace)
    with COMPILE_LOCK:
        if not hasattr(namespace, name):
            qualified = f"{declaration.torch_namespace}::{name}"
            torch.library.define(
                qualified,
                "(Tensor[] tensors, str task, SymInt[] symbols=[]) -> Tensor[]",
                tags=[torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout],
            )
            torch.library.impl(qualified, ("cpu", "cuda"), lambda *call: list(library.compute_eagerly(*decode(*call))))
            torch.library.impl(qualified, "Autograd", with_autograd)
            torch.library.register_fake(qualified, lambda *call: library.fake_outputs(*decode(*call)))
    return getattr(namespace, name).default


def run_as_operator(task: KernelTask, values: Sequence[Any]) -> list[Any]:
    library = torch_library()
    torch, internals = library.torch, library.internals
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(
                f"{task.declaration.name}: tensors must be dense, but one is {tensor.layout}; use .to_dense()"
            )
        if internals.is_legacy_batched(tensor):
            raise TypeError(f"{task.declaration.name}: for a batch of calls use torch.func.vmap")
    symbols = [value.symbol for value in task.settings.integers if isinstance(value, SymbolicInteger)]
    symbols += filter(is_integer_symbol, values)
    with (internals.below_autograd or nullcontext)():
        return task_operator(task.declaration)(tensors, encode_task(task, values), symbols)


def public_operator(kernel: Any) -> Any:
    """`call_<kernel>`, with the kernel's own arguments and results. Its real and complex scalars are tensors."""
    torch, declaration = torch_library().torch, kernel.declaration
    name = f"call_{operator_name(declaration)}"
    kinds = ["SymInt" if one.type == "int" and not one.extents else "Tensor" for one in declaration.arguments.values()]
    arguments = ", ".join(f"{kind} a{position}" for position, kind in enumerate(kinds))
    namespace = getattr(torch.ops, declaration.torch_namespace)
    with COMPILE_LOCK:
        if not hasattr(namespace, name):
            qualified = f"{declaration.torch_namespace}::{name}"
            torch.library.define(qualified, f"({arguments}) -> ({', '.join(['Tensor'] * len(declaration.results))})")
            torch.library.impl(qualified, "CompositeImplicitAutograd", lambda *values: kernel(*values))
    return getattr(namespace, name).default


@made_once
def torch_library() -> TorchLibrary:
    import torch

    return TorchLibrary(torch, run_as_operator)
