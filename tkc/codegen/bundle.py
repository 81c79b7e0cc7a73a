"""Chooses the parts of the runtime that a module reaches."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from tkc.codegen.pieces import Import, Part, Piece, RuntimeFile, optional_imports, read_runtime_file, runtime_sources
from tkc.codegen.scopes import rename_globals

# How the kernels' source shows that they need a file. A false match only makes the module longer.
_FEATURES = {
    **dict.fromkeys(("complexes", "complex_products"), re.compile(r"complex|c64|c128|\dj\b|\b(cis|from_parts)\(")),
    **dict.fromkeys(("cpu_blas", "cuda_blas", "products", "riders", "waves"), re.compile(r"\.(sum|add_at)\(")),
    **dict.fromkeys(("cuda_tiles", "sharing"), re.compile(r"\.(sum|add_at|product|minimum|maximum)\(")),
    "cpu_lookahead": re.compile(r"\.checked\b"),
    "grouping": re.compile(r"\.(position|value_at)"),
    "cut_stages": re.compile(r"SizeCut\(.* stages="),
    **dict.fromkeys(("dask_ordered", "torch_ordered"), re.compile(r'SizeCut\(.*: "(min|max|logsumexp)"')),
    "ranking": re.compile(r"\.(value|position)_at\("),
    "recurrences": re.compile(r"\.scan\("),
    "scatters": re.compile(r"\.(add|min|max)_at\("),
}


@dataclass(frozen=True)
class Bundle:
    imports: tuple[Import, ...]
    files: tuple[RuntimeFile, ...]  # each after those that it depends on

    @property
    def names(self) -> frozenset[str]:
        """Every global and built-in that it defines or uses."""
        return frozenset().union(*(piece.mentions for file in self.files for piece in file.pieces))

    def renamed(self, renames: Mapping[str, str]) -> Bundle:
        """A built-in is imported under its new name."""

        def rename(piece: Piece) -> Piece:
            return piece if piece.mentions.isdisjoint(renames) else piece.with_code(rename_globals(piece.code, renames))

        imports = [item._replace(name=renames.get(item.name, item.name)) for item in self.imports]
        defined = {item.name for item in self.imports}.union(*(p.defines for file in self.files for p in file.pieces))
        imports += [Import("builtins", old, new) for old, new in renames.items() if old not in defined]
        return Bundle(tuple(imports), self._edited(rename))

    def with_constants(self, values: Mapping[str, str]) -> Bundle:
        def fill(piece: Piece) -> Piece:
            names = piece.defines & values.keys()
            return piece.with_code("\n".join(f"{name} = {values[name]}" for name in names)) if names else piece

        return Bundle(self.imports, self._edited(fill))

    def _edited(self, edit: Callable[[Piece], Piece]) -> tuple[RuntimeFile, ...]:
        return tuple(replace(file, pieces=tuple(map(edit, file.pieces))) for file in self.files)


@cache
def runtime_digest() -> str:
    return digest_of(text for item in runtime_sources().items() for text in item)


def digest_of(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="backslashreplace")).hexdigest()[:20]


def unused_features(sources: Iterable[str]) -> frozenset[str]:
    text = "\n".join(sources)
    return frozenset(file for file, sign in _FEATURES.items() if not sign.search(text))


def _remedy_for(file: str, target: str, order: int, unused: frozenset[str]) -> str | None:
    """What would bring the file in, if it is excluded."""
    if file.startswith({"cpu": "cuda_", "cuda": "cpu_"}.get(target, ())):
        return "--target all"
    if order == 0 and file.startswith("derivative"):
        return "--order 1"
    return f"a spec that needs {file}" if file in unused else None


def _available(target: str, order: int, unused: frozenset[str]) -> tuple[RuntimeFile, ...]:
    """The files that the options allow, each after those that it depends on."""
    ordered: list[RuntimeFile] = []
    entered: set[str] = set()

    def enter(name: str) -> None:
        if name not in entered and not _remedy_for(name, target, order, frozenset()):
            entered.add(name)
            remedies = ((other, _remedy_for(other, target, order, unused)) for other in optional_imports(name))
            file = read_runtime_file(name, tuple((other, remedy) for other, remedy in remedies if remedy))
            for other in file.depends_on:
                enter(other)
            ordered.append(file)

    for name in ("standalone", "calling", *runtime_sources()):
        enter(name)
    return tuple(ordered)


@cache
def runtime_names(target: str, order: int) -> frozenset[str]:
    """Every global and built-in that the runtime may define or use."""
    return Bundle((), _available(target, order, frozenset())).names


def _reach(files: Sequence[RuntimeFile], roots: Iterable[str]) -> tuple[set[str], set[str | None]]:
    """The names that the roots reach, and the keys that their code asks for. A member of a table needs both."""
    homes: dict[str, list[Part]] = defaultdict(list)
    for file in files:
        effects = [part for piece in file.pieces if not piece.defines for part in piece.parts]
        for piece in file.pieces:
            for name in piece.defines:
                homes[name] += (*piece.parts, *effects)

    names, keys = set(roots), set[str | None]([None])
    waiting: dict[str | None, list[Part]] = defaultdict(list)
    pending = [part for name in names for part in homes[name]]
    while pending:
        part = pending.pop()
        if part.key not in keys:
            waiting[part.key].append(part)
            continue
        pending += (other for name in part.mentions - names for other in homes[name])
        pending += (other for key in part.asks_for - keys for other in waiting[key])
        names |= part.mentions
        keys |= part.asks_for
    return names, keys


@lru_cache(maxsize=64)
def bundle_runtime(roots: frozenset[str], target: str, order: int, unused: frozenset[str]) -> Bundle:
    """All that the names in `roots` reach. A statement that defines nothing stays with the rest of its file."""
    files = _available(target, order, unused)
    names, keys = _reach(files, roots)

    def trimmed(piece: Piece) -> Piece:
        parts = tuple(part for part in piece.parts if part.key in keys)
        return piece if len(parts) == len(piece.parts) else replace(piece, parts=parts)

    kept, imports = [], set[Import]()
    for file in files:
        pieces = tuple(trimmed(piece) for piece in file.pieces if piece.defines <= names)
        if any(piece.defines for piece in pieces):
            kept.append(replace(file, pieces=pieces))
            mentioned = roots.union(*(piece.mentions for piece in pieces))
            imports.update(item for item in file.imports if item.name in mentioned)
    return Bundle(tuple(sorted(imports)), tuple(kept))
