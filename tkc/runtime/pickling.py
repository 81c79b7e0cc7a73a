"""Pickles a kernel by value, so that it works in a process that has neither its module nor tkc."""

from __future__ import annotations

import json
import pickle
import sys
import zlib
from functools import cache
from typing import Any

from .call.module import Module
from .sources import RUNTIME_PACKAGE, SOURCES

# Runs in the process that unpickles a kernel, where nothing of this runtime may exist yet.
RESTORE_KERNEL = """
import json, sys, types, zlib
kernel = getattr(sys.modules.get(module_name), name, None)
if getattr(kernel, "digest", None) != digest:
    alias = "tkc_module_" + digest
    if alias not in sys.modules:
        sources, importer = json.loads(zlib.decompress(runtime)), {"__name__": package}
        exec(sources["importer.py"], importer)
        module = types.ModuleType(module_name)
        module.__source__ = source
        vars(module).update(dict.fromkeys(runtime_aliases, importer["install"](package, sources)))
        exec(compile(source, "<" + alias + ">", "exec"), vars(module))
        sys.modules.setdefault(alias, module)
    kernel = getattr(sys.modules[alias], name)
"""


@cache
def compressed_runtime() -> bytes:
    return zlib.compress(json.dumps(SOURCES).encode())


def reduce_kernel(kernel: Any, module: Module, name: str) -> tuple[Any, ...] | str:
    """A process that has imported the same module gets its kernel; any other runs the source."""
    if module.source is None:
        if getattr(sys.modules.get(module.name), name, None) is kernel:
            return name
        raise pickle.PicklingError(f"{name}: cannot pickle a kernel whose module has no source; import it from a file")
    namespace = {
        "script": RESTORE_KERNEL,
        "module_name": module.name,
        "name": name,
        "digest": module.digest,
        "source": module.source,
        "runtime_aliases": module.runtime_aliases,
        "package": RUNTIME_PACKAGE,
        "runtime": compressed_runtime(),
    }
    return eval, ("exec(script) or kernel", namespace)
