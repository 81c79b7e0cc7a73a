"""Writes a generated module so that no failure leaves half of one, and no one's own file is lost."""

from __future__ import annotations

import os
import secrets
import stat
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path


class ForeignFileError(Exception):
    """The output exists, and tkc did not generate it."""


def write_generated(path: Path, text: str, mark: str, force: bool = False) -> None:
    """Replace `path` atomically, even by the same text, so that `make` sees it as new.

    An existing file must be empty or start with `mark`, unless `force`. A link is followed.
    """
    data = text.encode("utf-8", "backslashreplace")
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):  # a pipe or a device is written to, never replaced
        path.write_bytes(data)
        return
    refuse_foreign(path, mark, force)
    target = path.resolve()
    temporary = target.with_name(f".tkc-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # a full disk may show only here
        if mode is not None:
            temporary.chmod(stat.S_IMODE(mode))
        os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()
    _forget_bytecode(path)


def refuse_foreign(path: Path, mark: str, force: bool) -> None:
    """An empty file is nobody's, since nothing is lost with it."""
    if not force and path.is_file() and path.stat().st_size and not is_marked(path, mark):
        raise ForeignFileError(path)


def is_marked(path: Path, mark: str) -> bool:
    """False also for a file that is not there."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(len(mark)) == mark
    except FileNotFoundError:
        return False


def _forget_bytecode(path: Path) -> None:
    """Python trusts its cache if the size and the second are the same, which a quick rebuild can leave them."""
    cached = Path(cache_from_source(str(path)))
    with suppress(OSError):
        for file in cached.parent.iterdir():
            if file.name.startswith(f"{path.stem}.") and file.suffix == ".pyc":
                file.unlink()
