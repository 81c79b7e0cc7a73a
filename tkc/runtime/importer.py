"""Imports the runtime from the sources that a module carries. It runs first, and so imports nothing of the runtime.

The package's name holds its digest, so the modules of one version share it, and those of others do not meet it.
"""

from __future__ import annotations

import importlib
import marshal
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

# These find the cached bytecode of the others, so they are compiled in every process.
CACHE_FILES = ("__init__.py", "cache.py", "float_mode.py", "process_state.py", "sources.py")


class SourceImporter:
    def __init__(self, package: str, sources: Mapping[str, str]) -> None:
        self.package, self.sources = package, sources
        self.bytecode: dict[str, bytes] = {}  # by path

    def path_of(self, name: str) -> str:
        parts = name.split(".")[1:]
        path = "/".join(parts) + ".py"
        return path if path in self.sources else "/".join([*parts, "__init__.py"])

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.package or (file := self.path_of(name)) not in self.sources:
            return None
        return ModuleSpec(name, self, is_package=file.endswith("__init__.py"))  # type: ignore[arg-type]

    def get_source(self, name: str) -> str:
        """For tracebacks."""
        return self.sources[self.path_of(name)]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python."""

    def exec_module(self, module: ModuleType) -> None:
        path = self.path_of(module.__name__)
        module.__file__ = f"{self.package}/{path}"
        if path not in CACHE_FILES and path not in self.bytecode:
            self.load_folder(path.rpartition("/")[0])
        exec(self.compiled(path) if path in CACHE_FILES else marshal.loads(self.bytecode[path]), vars(module))

    def compiled(self, path: str) -> CodeType:
        return compile(self.sources[path], f"{self.package}/{path}", "exec", dont_inherit=True)

    def load_folder(self, folder: str) -> None:
        """A folder is one entry of the cache, since opening an entry for each file would slow the first call."""

        def build() -> bytes:
            paths = (path for path in self.sources if path.rpartition("/")[0] == folder and path not in CACHE_FILES)
            return marshal.dumps({path: marshal.dumps(self.compiled(path)) for path in paths})

        # The name alone would let a module that someone edited give its bytecode to all the others.
        digest = importlib.import_module(f"{self.package}.sources").RUNTIME_DIGEST
        identity = "bytecode", self.package, digest, folder, sys.version, sys.flags.optimize
        self.bytecode |= marshal.loads(importlib.import_module(f"{self.package}.cache").cached_bytes(identity, build))


def install(package: str, sources: Mapping[str, str]) -> ModuleType:
    """The package, whose files are loaded as they are needed."""
    if package not in sys.modules:
        sys.meta_path.insert(0, SourceImporter(package, sources))
    return importlib.import_module(package)
