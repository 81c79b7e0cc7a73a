import sys

import pytest

from tests.modules import embedded
from tkc.runtime.sources import RUNTIME_PACKAGE


def unload_runtime():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == RUNTIME_PACKAGE}


@pytest.fixture
def with_new_runtime():
    """Loads a spec with a runtime that has met no library and holds no code. Only the latest module may be used."""

    def load(spec, **options):
        unload_runtime()
        return embedded(spec, **options)

    shared = unload_runtime()
    yield load
    unload_runtime()
    sys.modules.update(shared)
