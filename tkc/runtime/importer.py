"""Imports the runtime from the sources that a module carries. It runs first, and so imports nothing of the runtime.

The package's name holds its digest, so the modules of one version share it, and those of others do not meet it.
"""

from __future__ import annotations

import importlib
import marshal
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

CACHE_FILES = ("__init__.py", "cache.py", "float_mode.py", "process_state.py")  # which must load without the cache


class SourceImporter:
    def __init__(self, package: str, sources: Mapping[str, str]) -> None:
        self.package, self.sources = package, sources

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
        module.__file__ = filename = f"{self.package}/{path}"

        def compiled() -> bytes:
            return marshal.dumps(compile(self.sources[path], filename, "exec"))

        if path in CACHE_FILES:
            code = compiled()
        else:
            identity = "bytecode", filename, sys.version, sys.flags.optimize
            code = importlib.import_module(f"{self.package}.cache").cached_bytes(identity, compiled)
        exec(marshal.loads(code), vars(module))


def install(package: str, sources: Mapping[str, str]) -> ModuleType:
    """The package, whose files are loaded as they are needed."""
    if package not in sys.modules:
        sys.meta_path.insert(0, SourceImporter(package, sources))
    return importlib.import_module(package)
