"""Tasks as registered PyTorch operators, for torch.compile, torch.export and tensors without data."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .declaration import Declaration, KernelTask, Settings
from .torch_arrays import torch_library
from .version import MODULE_DIGEST

TORCH_NAMESPACE = f"tkc_{MODULE_DIGEST}"  # copies of one module share their operators
TORCH_REGISTRATION_LOCK = threading.Lock()


def encode_task(task: KernelTask, values: Sequence[Any]) -> str:
    """All but the tensors, as the one kind of constant that every graph can hold."""

    def encode(value: Any) -> Any:
        if isinstance(value, torch_library().tensor_type):
            return None
        dtype = value.dtype.name if isinstance(value, np.generic) else ""
        number = value.item() if dtype else value
        return dtype, (number.real, number.imag) if isinstance(number, complex) else number

    return json.dumps([*task[1:], list(map(encode, values))], separators=(",", ":"))


@lru_cache(maxsize=1024)
def parse_task(declaration: Declaration, text: str) -> tuple[KernelTask, list[Any]]:
    def decode(dtype: str, number: Any) -> Any:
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
    """`run_<kernel>(Tensor[] tensors, str task) -> Tensor[]`, registered on first use."""
    library = torch_library()
    torch, name = library.torch, f"run_{operator_name(declaration)}"

    def decode(tensors: Sequence[Any], text: str) -> tuple[KernelTask, list[Any]]:
        task, numbers = parse_task(declaration, text)
        remaining = iter(tensors)
        return task, [next(remaining) if number is None else number for number in numbers]

    def with_autograd(tensors: Sequence[Any], text: str) -> list[Any]:
        if library.is_differentiated(tensors):
            return list(library.run(*decode(tensors, text)))
        with torch._C._AutoDispatchBelowAutograd():
            return task_operator(declaration)(tensors, text)

    namespace = getattr(torch.ops, TORCH_NAMESPACE)
    with TORCH_REGISTRATION_LOCK:
        if not hasattr(namespace, name):
            qualified = f"{TORCH_NAMESPACE}::{name}"
            torch.library.define(
                qualified,
                "(Tensor[] tensors, str task) -> Tensor[]",
                tags=[torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout],
            )
            torch.library.impl(qualified, ("cpu", "cuda"), lambda *call: list(library.compute_eagerly(*decode(*call))))
            torch.library.impl(qualified, "Autograd", with_autograd)
            torch.library.register_fake(qualified, lambda *call: library.fake_outputs(*decode(*call)))
    return getattr(namespace, name).default


def run_as_operator(task: KernelTask, values: Sequence[Any]) -> list[Any]:
    torch = torch_library().torch
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(
                f"{task.declaration.name}: tensors must be dense, but one is {tensor.layout}; use .to_dense()"
            )
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            raise TypeError(f"{task.declaration.name}: for batched gradients use torch.func.vmap or torch.func.jacrev")
    with torch._C._AutoDispatchBelowAutograd():
        return task_operator(task.declaration)(tensors, encode_task(task, values))


def public_operator(kernel: Any) -> Any:
    """`call_<kernel>`, with the kernel's own arguments and results. Its real and complex scalars are tensors."""
    torch, declaration = torch_library().torch, kernel.declaration
    name = f"call_{operator_name(declaration)}"
    kinds = ["int" if argument in declaration.integers else "Tensor" for argument in declaration.arguments]
    arguments = ", ".join(f"{kind} a{position}" for position, kind in enumerate(kinds))
    namespace = getattr(torch.ops, TORCH_NAMESPACE)
    with TORCH_REGISTRATION_LOCK:
        if not hasattr(namespace, name):
            qualified = f"{TORCH_NAMESPACE}::{name}"
            torch.library.define(qualified, f"({arguments}) -> ({', '.join(['Tensor'] * len(declaration.results))})")
            torch.library.impl(qualified, "CompositeImplicitAutograd", lambda *values: kernel(*values))
    return getattr(namespace, name).default
