"""Writes the runtime as an ordinary package, for the modules of `tkc compile --runtime`."""

from __future__ import annotations

import keyword
import os
import sys
import unicodedata
from pathlib import Path

from tkc.commands.output import ForeignFileError, is_marked, refuse_foreign, write_generated
from tkc.runtime.sources import GENERATED_MARK, SOURCES

# Unlike a module's first line, so that no module is ever taken for a file that another version left.
RUNTIME_FILE_MARK = f"{GENERATED_MARK}, as part of its runtime. Do not edit."
# A script that lies beside the module would find the package in place of these.
_NEEDED_MODULES = {
    *sys.stdlib_module_names,
    "tkc",
    "numpy",
    "scipy",
    "numba",
    "llvmlite",
    "cuda",
    "cupy",
    "torch",
    "jax",
    "dask",
}


def locate_package(given: str, module: Path) -> tuple[Path, str]:
    """The package's folder, and its name for an import in `module`. A bare name lies beside the module."""
    is_bare = len(Path(given).parts) == 1 and not Path(given).is_absolute()
    folder = module.parent / given if is_bare else Path(given)
    parts = Path(os.path.relpath(folder.resolve(), module.parent.resolve())).parts
    if not parts or parts[0] == os.pardir:
        raise ValueError(f"the runtime's folder must lie beside the module, in {module.parent.resolve()}")
    for part in parts:
        if not part.isidentifier() or keyword.iskeyword(part) or unicodedata.normalize("NFKC", part) != part:
            raise ValueError(f"Python cannot import a package named {part!r}")
    if parts[0] in (module.stem, *_NEEDED_MODULES):
        raise ValueError(f"a package named {parts[0]!r} would hide the module of that name")
    for depth in range(1, len(parts) + 1):
        if (neighbour := module.parent.joinpath(*parts[:depth]).with_suffix(".py")).exists():
            raise ValueError(f"a package named {parts[depth - 1]!r} would clash with {neighbour}")
    return folder, ".".join(parts)


def write_package(folder: Path, force: bool = False) -> None:
    """Several processes may do so at once: each file is replaced whole, and only if it differs.

    A folder that has files is a runtime's if its `__init__.py` says so, which is why that is written first.
    """
    present = [path for path in folder.rglob("[!.]*") if path.suffix != ".pyc" and not path.is_dir()]
    if present and not force and not is_marked(folder / "__init__.py", RUNTIME_FILE_MARK):
        raise ForeignFileError(folder)
    for name in SOURCES:
        refuse_foreign(folder / name, RUNTIME_FILE_MARK, force)
    for name in sorted(SOURCES, key=lambda name: name != "__init__.py"):
        path, text = folder / name, f"{RUNTIME_FILE_MARK}\n{SOURCES[name]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_file() or path.read_bytes() != text.encode():
            write_generated(path, text, RUNTIME_FILE_MARK, force)
    for path in present:
        is_ours = path.suffix == ".py" and is_marked(path, RUNTIME_FILE_MARK)
        if is_ours and path.relative_to(folder).as_posix() not in SOURCES:  # another version had such a file
            path.unlink(missing_ok=True)
