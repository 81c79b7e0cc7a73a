"""Python names for what a spec names."""

from __future__ import annotations

import keyword
from collections.abc import Hashable, Iterable

from tkc.ir.types import BY_NAME, Kind, Precision, Type
from tkc.ir.walk import fresh_name

# The runtime's spelling, where it is not the language's.
FUNCTION_NAMES = {"min": "minimum", "max": "maximum", "round": "rint", "complex": "from_parts"}
RUNTIME_ALIAS = "tk"
BUILTINS_USED = ("abs", "complex", "int", "max", "min", "IndexError", "ValueError")
_RESERVED = {*keyword.kwlist, *BUILTINS_USED, RUNTIME_ALIAS, "nest", "plan", "sizes", "_", "__debug__"}


class LocalNames:
    """The variables of one generated function, which hide nothing that it calls."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*_RESERVED, *taken}
        self.given: dict[Hashable, str] = {}

    def fresh(self, stem: str) -> str:
        stem = stem if stem.isidentifier() else "examples" if stem == "..." else "v"
        name = fresh_name(f"{stem}_" if stem in _RESERVED else stem, self.taken)
        self.taken.add(name)
        return name

    def of(self, thing: Hashable, stem: str) -> str:
        if thing not in self.given:
            self.given[thing] = self.fresh(stem)
        return self.given[thing]


def type_name(type_: Type) -> str:
    if type_.precision is Precision.CALL_OR_SINGLE:
        return "wide_real" if type_.kind is Kind.REAL else "complex"
    if type_.is_weak:
        type_ = Type(type_.kind, Precision.CALL)
    return next(name for name, candidate in BY_NAME.items() if candidate == type_)
