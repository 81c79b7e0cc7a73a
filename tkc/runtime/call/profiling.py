"""Shows each call to profilers under its kernel's name."""

from __future__ import annotations

import os
from typing import Any

from ..interface import Plan
from .signature import KernelTask

_SUFFIXES = {"forward": "", "backward": ".backward", "entry": ".backward", "tangent": ".jvp", "curvature": ".jvp.jvp"}


def range_name(task: KernelTask) -> str:
    """Such as `tkc::gauss`, or `tkc::gauss.backward.jvp` for a product with the Hessian."""
    return f"tkc::{task.declaration.name}{'.backward' * task.of_adjoint}{_SUFFIXES[task.program.partition(':')[0]]}"


def with_nvtx_range(plan: Plan, name: str, device: str) -> Plan:
    """NVTX reaches a tool, such as Nsight Systems, only through this variable. Without it a range would be wasted."""
    if device == "cpu" or not os.environ.get("NVTX_INJECTION64_PATH"):
        return plan
    import cupy

    push, pop, launch = cupy.cuda.nvtx.RangePush, cupy.cuda.nvtx.RangePop, plan.launch

    def launch_in_range(values: list[Any], stream: int) -> None:
        push(name)
        try:
            launch(values, stream)
        finally:
            pop()

    return plan._replace(launch=launch_in_range)
