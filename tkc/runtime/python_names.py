"""What a kernel is called and how it is described in Python. The compiler tells editors the same."""

from __future__ import annotations

import keyword
from collections.abc import Iterable, Mapping, Sequence

OPTION_DEFAULTS = {"out": None, "wrt": None, "device": None, "check": True, "deterministic": False}


def unused_name(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def parameter_names(arguments: Sequence[str]) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """Of the arguments and of the options. A keyword gives way, and so does an option to an argument."""
    names: dict[str, str] = {}
    for name in arguments:
        names[name] = unused_name(name, {*arguments, *names.values()} - {name})
    return names, {option: unused_name(option, names.values()) for option in OPTION_DEFAULTS}
