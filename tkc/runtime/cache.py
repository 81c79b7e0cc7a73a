"""Keeps compiled code on disk. A cache that is damaged, read-only or missing only costs a compilation.

The code is executed, so only what no other user can write is trusted.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Callable

from .float_mode import default_float_mode
from .process_state import process_wide

CACHE_BYTES = 2**28  # beyond it the entries that were used longest ago are removed
CACHE_SLACK_BYTES = CACHE_BYTES // 16  # what a process may write before it measures the cache again
CACHE_ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.bin(\.[0-9a-f]{16})?")  # with the drafts of killed processes

# Python reads literals in the importing thread's floating-point mode. If these came out wrong, so did the runtime's.
SAMPLE_LITERALS = (5e-324, 0.1, 0.3)


def cache_folder() -> str:
    if chosen := os.environ.get("TKC_CACHE_DIR"):
        return os.path.expanduser(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME") or usual
    return os.path.join(os.path.expanduser(base), "tkc")


def only_we_can_write(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # which has no such bits
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def private_cache_folder() -> str:
    """The cache's folder, or the user's own inside it if others can write there. Raises OSError if there is none."""
    folder = cache_folder()
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if not only_we_can_write(os.stat(folder)):
        folder = os.path.join(folder, f"user-{os.geteuid()}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if not only_we_can_write(os.lstat(folder)):
            raise PermissionError(f"others can write to {folder}")
    return folder


def trim_cache(folder: str, written: int) -> None:
    """Measures the cache at a process's first write, and then now and again. Other files in the folder are left."""
    allowances: dict[str, int] = process_wide("cache_allowances", dict)
    allowances[folder] = allowances.get(folder, 0) - written
    if allowances[folder] > 0:
        return
    allowances[folder], entries = CACHE_SLACK_BYTES, []
    for name in filter(CACHE_ENTRY_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = os.lstat(path := os.path.join(folder, name))
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = CACHE_SLACK_BYTES
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > CACHE_BYTES:
            with contextlib.suppress(OSError):
                os.remove(path)


def cached_bytes(identity: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """What `build()` gives, which must follow from the identity alone."""
    with default_float_mode():
        name = hashlib.sha256(repr((identity, SAMPLE_LITERALS)).encode()).hexdigest()[:40] + ".bin"
        with contextlib.suppress(OSError):
            if (content := read_cache_entry(private_cache_folder(), name)) is not None:
                return content
        content = build()
    with contextlib.suppress(OSError):
        write_cache_entry(private_cache_folder(), name, content)
    return content


def entry_checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read_cache_entry(folder: str, name: str) -> bytes | None:
    with open(os.path.join(folder, name), "rb") as stored:
        if not only_we_can_write(os.fstat(stored.fileno())):
            return None
        expected, content = stored.read(32), stored.read()
    return content if entry_checksum(name, content) == expected else None


def write_cache_entry(folder: str, name: str, content: bytes) -> None:
    path = os.path.join(folder, name)
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(draft, "xb", opener=lambda file, flags: os.open(file, flags, 0o600)) as fresh:
            written = fresh.write(entry_checksum(name, content) + content)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
    trim_cache(folder, written)
