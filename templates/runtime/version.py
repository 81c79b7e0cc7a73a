"""What a module was generated from, and for. The compiler fills these in."""

from __future__ import annotations

from typing import Any

RUNTIME_DIGEST = "development"
MODULE_DIGEST = "development"
MODULE_TARGETS = ("cpu", "cuda")


def left_out(option: str) -> Any:
    """Stands where the module would use a part of the runtime that its options excluded."""
    raise RuntimeError(f"this module was generated without the code for this call; run tkc compile with {option}")
