"""Keeps one CPU workspace between calls. Freed, its pages would go back to the system and fault in again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

KEPT_WORKSPACE = range(2**17, 2**26)  # its bytes
IDLE_WORKSPACE: dict[None, tuple[np.ndarray, int]] = {}  # with its address; a call takes it out, so no two share it


@contextmanager
def borrowed_workspace(size: int) -> Iterator[int]:
    """The address of so many bytes, on a cache line."""
    kept = IDLE_WORKSPACE.pop(None, None)
    if kept is None or kept[0].size < size + 63:
        memory = np.empty(size + 63, np.uint8)
        kept = memory, memory.ctypes.data + -memory.ctypes.data % 64
    yield kept[1]
    IDLE_WORKSPACE[None] = kept
