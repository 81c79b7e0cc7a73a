"""Asks Linux for huge pages, as NumPy does for its arrays. Faults on small ones can take longer than the kernel."""

from __future__ import annotations

import ctypes
import mmap

LEAST_HUGE_BYTES = 2**22


def ask_for_huge_pages(address: int, size: int) -> None:
    """Only a hint, so a refusal does not matter."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)
