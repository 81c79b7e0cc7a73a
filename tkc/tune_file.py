"""The `.tune` file beside a spec: the choices that `tkc tune` has timed, as JSON."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tkc.ir.nodes import Kernel
from tkc.ir.printer import format_kernel

FORMAT = 1
MOST_BYTES = 2**22
Labels = dict[str, dict[str, str]]  # by device, then by key


class TuneFileError(Exception):
    """Its arguments are the path and the cause."""

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


class TunedChoice(NamedTuple):
    key: str
    take: str  # the label of an option
    nest: str  # these two are for readers
    choice: str


class Entry(NamedTuple):
    """What was found for one kernel, at one setting on one device."""

    kernel: str
    formula: str
    device: str
    setting: str  # the dtype and the sizes
    choices: tuple[TunedChoice, ...]


def tune_path(spec: str | Path) -> Path:
    return Path(spec).with_suffix(".tune")


def formula_digest(kernel: Kernel) -> str:
    """Comments, layout and other kernels do not change it."""
    return hashlib.sha256(format_kernel(kernel).encode(errors="backslashreplace")).hexdigest()[:16]


def read_entries(path: Path) -> list[Entry]:
    """None, if the file is missing or empty."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES // 2**20} MiB")
        return parse_entries(json.loads(data)) if data.strip() else []
    except FileNotFoundError:
        return []
    except OSError as error:
        raise TuneFileError(path, f"cannot read the tuned choices: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TuneFileError(path, f"this is no valid file of `tkc tune`: {error}") from None


def parse_entries(tree: Any) -> list[Entry]:
    if not isinstance(tree, dict) or not isinstance(tree.get("format"), int):
        raise ValueError('it has no "format"')
    if tree["format"] != FORMAT:
        raise ValueError(f"it has the format {tree['format']}, and this tkc reads {FORMAT}")
    return [
        Entry._make([*texts(one, Entry._fields[:-1]), tuple(map(parse_choice, listed(one, "choices")))])
        for one in listed(tree, "entries")
    ]


def parse_choice(tree: dict[str, Any]) -> TunedChoice:
    return TunedChoice._make(texts(tree, TunedChoice._fields))


def listed(tree: dict[str, Any], name: str) -> list[dict[str, Any]]:
    if not isinstance(items := tree.get(name), list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f'"{name}" must be a list of objects')
    return items


def texts(tree: dict[str, Any], names: Sequence[str]) -> list[str]:
    if missing := [name for name in names if not isinstance(tree.get(name), str)]:
        raise ValueError(f'"{missing[0]}" must be a string')
    return [tree[name] for name in names]


def format_entries(entries: Iterable[Entry]) -> str:
    listing = [entry._asdict() | {"choices": [one._asdict() for one in entry.choices]} for entry in entries]
    return json.dumps({"format": FORMAT, "entries": listing}, indent=2, ensure_ascii=False) + "\n"


def labels_for(kernels: Sequence[Kernel], entries: Sequence[Entry]) -> Labels:
    """Those of the entries that are for these formulas. Of two for one choice, the later counts."""
    named = {entry.kernel for entry in entries}
    formulas = {(kernel.name, formula_digest(kernel)) for kernel in kernels if kernel.name in named}
    labels: Labels = {}
    for entry in (one for one in entries if (one.kernel, one.formula) in formulas and one.choices):
        labels.setdefault(entry.device, {}).update((one.key, one.take) for one in entry.choices)
    return labels
