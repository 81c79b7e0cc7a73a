"""The run-time half of tkc: it plans, compiles and launches the kernels of generated modules, which know it as `tk`.

A name below is imported from its file when it is first used.
"""

from __future__ import annotations

import builtins  # noqa: F401  # for a module with a kernel that hides one of them
import importlib
from typing import Any

from .process_state import planning_context

_NAMES = {
    "sources": "RUNTIME_DIGEST",
    "interface": "Argument Definition Result Shapes Sharding Sizes any_sizes",
    "kernel": "CompiledKernel",
    "call.module": "Module",
    "call.one_hot": "OneHot",
    "call.transfers": "to_cpu to_gpu",
    "plan.planner": "Planner",
    "sizes.symbolic": "square_root",
    "trace.conversions": "bf16 f16 i8 i16 i32 u8",
    "trace.moves": "copy_array fill_zeros",
    "trace.tracer": "Elements Tracer",
    "trace.values": """
        Value abs2 acos acosh angle as_stored asin asinh atan atan2 atanh ceil cis clamp clip conj copysign cos cosh
        digamma erf erfc exp exp2 expm1 floor from_parts hypot inf isfinite isnan isqrt lgamma log log10 log1p
        log2 logaddexp maximum minimum mulz nan polygamma power reflect relu rint rsqrt sigmoid sign sin sinc sinh
        softplus sqrt tan tanh where wrap xlogy bitand bitor shl shr xor
    """,
    "trace.special_functions": "choose dgelu di0e dsilu erfinv gelu i0e i1e philox silu",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with planning_context():  # so that no fork meets the import half-way
        globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]
