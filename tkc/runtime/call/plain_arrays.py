"""Refuses arrays whose numbers alone would mislead: those with a mask or a unit."""

from __future__ import annotations

from typing import Any

import numpy as np

ANNOTATIONS = {
    "mask": "is a masked array, whose mask a kernel would ignore; pass .filled(value)",
    "unit": "has a unit, which a kernel would ignore; pass its plain numbers",
    "units": "has a unit, which a kernel would ignore; pass its plain numbers",
}
PLAIN_TYPES = frozenset({np.ndarray, range, bool, int, float, complex, *np.sctypeDict.values()})
DEEPEST_LIST = 64  # NumPy's limit on axes; it refuses a deeper list, such as one that holds itself


def require_plain(value: Any, what: str, depth: int = 0) -> None:
    """Looks into nested lists and tuples too, as `np.asarray` strips what it finds there."""
    if isinstance(value, list | tuple):
        if depth < DEEPEST_LIST and not PLAIN_TYPES.issuperset(map(type, value)):
            for item in value:
                require_plain(item, what, depth + 1)
    elif type(value) not in PLAIN_TYPES:
        for attribute, complaint in ANNOTATIONS.items():
            found = getattr(value, attribute, None)
            if found is not None and not callable(found):
                raise TypeError(f"{what} {'has an item that ' if depth else ''}{complaint}")
