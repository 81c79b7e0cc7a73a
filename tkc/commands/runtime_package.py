"""Writes the runtime as an ordinary package, for the modules of `tkc compile --runtime`."""

from __future__ import annotations

import keyword
import os
from pathlib import Path

from tkc.commands.output import ForeignFileError, is_generated, write_generated
from tkc.runtime.sources import GENERATED_MARK, SOURCES
from tkc.version import __version__


def locate_package(given: str, module: Path) -> tuple[Path, str]:
    """The package's folder, and its name for an import in `module`. A bare name lies beside the module."""
    folder = module.parent / given if len(Path(given).parts) == 1 and not Path(given).is_absolute() else Path(given)
    parts = Path(os.path.relpath(folder.resolve(), module.parent.resolve())).parts
    if not parts or parts[0] == os.pardir:
        raise ValueError(f"the runtime's folder must lie beside the module, in {module.parent.resolve()}")
    for part in parts:
        if not part.isidentifier() or keyword.iskeyword(part):
            raise ValueError(f"Python cannot import a package named {part!r}")
    if parts[0] in (module.stem, "tkc"):
        raise ValueError(f"a package named {parts[0]!r} would hide the module of that name")
    return folder, ".".join(parts)


def write_package(folder: Path, force: bool = False) -> None:
    """Several processes may do so at once: each file is replaced whole, and only if it differs."""
    present = {path: is_generated(path, GENERATED_MARK) for path in folder.rglob("*.py") if path.is_file()}
    if present and not force and not any(marked and path.stat().st_size for path, marked in present.items()):
        raise ForeignFileError(folder)
    for name, source in SOURCES.items():
        path, text = folder / name, f"{GENERATED_MARK} {__version__}. Do not edit.\n{source}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not present.pop(path, False) or path.read_bytes() != text.encode():
            write_generated(path, text, GENERATED_MARK, force)
    for path, marked in present.items():
        if marked:  # by another version, which had such a file
            path.unlink(missing_ok=True)
