"""All workloads by name, and their compiled kernels."""

from __future__ import annotations

from functools import cache
from typing import Any

import tkc
from benchmarks.field_set import FIELD
from benchmarks.main_set import MAIN
from benchmarks.recurrence_set import RECURRENCES
from benchmarks.unseen_set import UNSEEN
from benchmarks.wider_set import WIDER
from benchmarks.workload import HERE, Workload, specification

SETS = {"main": MAIN, "wider": WIDER, "field": FIELD, "unseen": UNSEEN, "recurrences": RECURRENCES}
WORKLOADS = {name: workload for members in SETS.values() for name, workload in members.items()}


def spec_of(workload: Workload) -> str:
    return (HERE / workload.source).read_text("utf-8") if workload.source else specification()


@cache
def _module(spec: str, emit: str) -> Any:
    return tkc.load(spec, emit=emit)


def kernel_of(workload: Workload, emit: str = "default") -> Any:
    return getattr(_module(spec_of(workload), emit), workload.kernel)


def value_and_gradients(kernel: Any, arrays: list[Any], cotangent: Any) -> Any:
    value, pullback = kernel.vjp(*arrays)
    return value, pullback(cotangent)
