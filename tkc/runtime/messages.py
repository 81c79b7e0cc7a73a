"""Words the errors of a running kernel in terms of its spec. The arrays of a plan have names that no user wrote."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

_ROLES = {"grad": "the gradient of ", "cot": "the cotangent of ", "tan": "the tangent of "}


def stray_subscript(kernel: str, position: int, extent: int, sites: Sequence[tuple[str, str]]) -> IndexError:
    """Each site is an axis and a line that may be at fault."""
    axes, places = (" or ".join(dict.fromkeys(site[part] for site in sites)) for part in (0, 1))
    where = f" ({places})" if places else ""
    return IndexError(
        f"{kernel}: subscript {position} is out of range for {axes or 'an axis'}, whose extent is {extent}{where}"
    )


def no_memory(kernel: str, buffer: str, nbytes: int, origins: Mapping[str, tuple[str, str]]) -> str:
    """A pass names what it makes after the array that it serves, as in `saved:z_max` or `kernel_dz_packed`."""
    message = f"{kernel}: cannot allocate an array of {_in_units(nbytes)}"
    prefix, name = buffer.partition(":")[0], buffer.rpartition(":")[2].partition("@")[0]
    words = name.split("_")
    # Its own name, then ever shorter parts of that. Only as a last resort may a part lie within the kernel's name.
    first = kernel.strip("_").count("_") + 1 if name.startswith(f"{kernel.lstrip('_')}_") else 0
    starts = [*range(first, len(words)), *range(first)]
    parts = [name, *("_".join(words[start:stop]) for start in starts for stop in range(len(words), start, -1))]
    for part in parts:
        for stem in (part, bare := part.rstrip("0123456789"), *(re.sub("^[dt]", "", one) for one in (part, bare))):
            if stem in origins:
                label, place = origins[stem]
                role = _ROLES.get(prefix, "" if name == stem else "the work on ")
                return f"{message} for {role}{label} ({place})"
    return message


def _in_units(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 6)
    return f"{nbytes / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB', 'EB')[power]}"


def reworded(error: Exception, message: str) -> Exception:
    """A library's failure to allocate. It keeps its class where it can, since programs catch PyTorch's and CuPy's."""
    if type(error).__str__ is not Exception.__str__:
        return MemoryError(message)
    error.args = (f"{message}\n{error}",)
    return error
