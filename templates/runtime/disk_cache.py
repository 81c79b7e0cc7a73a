"""Keeps compiled code on disk. A cache that is damaged, read-only or missing only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import threading
from collections.abc import Callable

COMPILE_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that another thread is half-way through
    os.register_at_fork(
        before=COMPILE_LOCK.acquire, after_in_parent=COMPILE_LOCK.release, after_in_child=COMPILE_LOCK.release
    )


def cache_folder() -> str:
    if chosen := os.environ.get("TKC_CACHE_DIR"):
        return os.path.expanduser(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME") or usual
    return os.path.join(os.path.expanduser(base), "tkc")


def cached_bytes(identity: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """What `build()` gives, which must follow from the identity alone."""
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:40]
    path = os.path.join(cache_folder(), name + ".bin")

    def checksum(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    with contextlib.suppress(OSError), open(path, "rb") as stored:
        expected, content = stored.read(32), stored.read()
        if checksum(content) == expected:
            return content
    content = build()
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(draft, "xb") as fresh:
            fresh.write(checksum(content) + content)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(draft)
    return content
