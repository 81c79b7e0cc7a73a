"""What a race is run on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import tkc

Tensor = Any
Function = Callable[..., Tensor]

# By name: the module that has the set, in a dictionary `SETS`. It is imported only when needed, as it needs PyTorch.
RACES = dict.fromkeys(("training", "training32", "experts"), "training") | {"single_passes": "single_passes"}


@dataclass(frozen=True)
class Draw:
    """Makes a case's inputs. Each size is given as a pair: in full, and for a quick check of the values."""

    device: str
    dtype: Any
    is_small: bool

    def size(self, full: int, small: int) -> int:
        return small if self.is_small else full

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        import torch

        return (scale * torch.randn(shape, device=self.device)).to(self.dtype)

    def integers(self, limit: int, *shape: int) -> Tensor:
        import torch

        return torch.randint(limit, shape, device=self.device)


@dataclass(frozen=True)
class Case:
    """`formula` is what the kernel of the case's name computes, as people write it in PyTorch."""

    formula: Function
    inputs: Callable[[Draw], list[Any]]
    specialists: Mapping[str, Callable[..., Function]] = field(default_factory=dict)  # made from the inputs, on a GPU
    constants: tuple[int, ...] = ()  # the places of the arguments that nobody differentiates


@dataclass(frozen=True)
class Race:
    spec: Path
    dtype: str
    cases: Mapping[str, Case]
    peers: tuple[str, ...] = ("eager", "inductor", "specialists")

    def kernel(self, name: str) -> Any:
        """Compiled alone, so that a first call does not count the others' time. Blank lines set the kernels apart."""
        parts = self.spec.read_text("utf-8").split("\n\n")
        own = "\n\n".join(part for part in parts if f"kernel {name}(" in part or "kernel " not in part)
        return getattr(tkc.load(own), name)


def race_named(name: str) -> Race:
    return import_module(f"benchmarks.races.{RACES[name]}").SETS[name]
