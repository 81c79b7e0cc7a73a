"""Pastes the parts of the runtime that a module reaches.

The runtime is a package whose top-level names are unique, so its relative imports can simply be dropped. Those
at the top of a file decide the order of the files. One inside a function is optional: if the options exclude
its file (`cpu_*`, `cuda_*`, `derivative*`), an error that names the option takes its place. So it is
with a file that plans a feature of the language which no kernel uses.
"""

from __future__ import annotations

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from tkc.codegen.scopes import Scope, rename_globals

_PACKAGE = Path(__file__).resolve().parent.parent
TEMPLATES = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"

# How the kernels' source shows that they need a file. A false match only makes the module longer.
_FEATURES = {
    "complexes": re.compile(r"complex|c64|c128|\dj\b|\b(cis|from_parts)\("),
    "ranking": re.compile(r"\.(value|position)_at\("),
    "recurrences": re.compile(r"\.scan\("),
    "scatters": re.compile(r"\.(add|min|max)_at\("),
}


class Import(NamedTuple):
    """`import module` if `member` is empty, or `from module import member`; `name` is what it binds."""

    module: str
    member: str
    name: str


@dataclass(frozen=True)
class Piece:
    """A top-level statement, with the comments above it."""

    code: str
    defines: frozenset[str]
    mentions: frozenset[str]
    is_block: bool


@dataclass(frozen=True)
class RuntimeFile:
    name: str
    doc: str
    imports: tuple[Import, ...]
    depends_on: tuple[str, ...]
    pieces: tuple[Piece, ...]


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
            if piece.mentions.isdisjoint(renames):
                return piece
            return replace(piece, code=rename_globals(piece.code, renames))

        imports = [item._replace(name=renames.get(item.name, item.name)) for item in self.imports]
        defined = {item.name for item in self.imports}.union(*(p.defines for file in self.files for p in file.pieces))
        imports += [Import("builtins", old, new) for old, new in renames.items() if old not in defined]
        files = (replace(file, pieces=tuple(map(rename, file.pieces))) for file in self.files)
        return Bundle(tuple(imports), tuple(files))

    def with_constants(self, values: Mapping[str, str]) -> Bundle:
        def fill(piece: Piece) -> Piece:
            names = piece.defines & values.keys()
            return replace(piece, code="\n".join(f"{name} = {values[name]}" for name in names)) if names else piece

        return replace(self, files=tuple(replace(file, pieces=tuple(map(fill, file.pieces))) for file in self.files))


@cache
def runtime_sources() -> dict[str, str]:
    paths = sorted(path for path in (TEMPLATES / "runtime").glob("*.py") if path.stem != "__init__")
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


@cache
def runtime_digest() -> str:
    return digest_of(text for item in runtime_sources().items() for text in item)


def digest_of(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="backslashreplace")).hexdigest()[:20]


def unused_features(sources: Iterable[str]) -> frozenset[str]:
    text = "\n".join(sources)
    return frozenset(file for file, sign in _FEATURES.items() if not sign.search(text))


def _option_for(file: str, target: str, order: int) -> str | None:
    """The option that would bring an excluded file in."""
    if file.startswith({"cpu": "cuda_", "cuda": "cpu_"}.get(target, ())):
        return "--target all"
    return "--order 1" if order == 0 and file.startswith("derivative") else None


def _imports_of(statement: ast.Import | ast.ImportFrom) -> list[Import]:
    if isinstance(statement, ast.Import):
        return [Import(alias.name, "", alias.asname or alias.name.partition(".")[0]) for alias in statement.names]
    return [Import(statement.module or "", alias.name, alias.asname or alias.name) for alias in statement.names]


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


@cache
def read_runtime_file(
    name: str, target: str = "all", order: int = 2, unused: frozenset[str] = frozenset()
) -> RuntimeFile:
    tree = ast.parse(runtime_sources()[name], f"{name}.py")
    lines: list[str | None] = list(runtime_sources()[name].split("\n"))
    imports: list[Import] = []
    depends_on: list[str] = []
    pieces: list[Piece] = []
    start = 0
    for statement in tree.body:
        scope = Scope(statement)
        mentions = {name for name, _ in scope.mentions} | scope.bound
        if isinstance(statement, ast.ImportFrom) and statement.level:
            depends_on.append(statement.module or "")
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            imports += [item for item in _imports_of(statement) if item.module != "__future__"]
        else:
            for lazy, alone in scope.relative_imports:
                option = _option_for(lazy.module or "", target, order)
                option = option or (f"a spec that needs {lazy.module}" if lazy.module in unused else None)
                _drop_import(lines, lazy, alone, option)
                if option:
                    mentions = mentions - {alias.name for alias in lazy.names} | {"left_out"}
            code = "\n".join(line for line in lines[start : statement.end_lineno] if line is not None).strip("\n")
            if not _is_text(statement):
                is_block = hasattr(statement, "body")
                pieces.append(Piece(code, frozenset(scope.bound), frozenset(mentions), is_block))
            elif pieces:  # it documents the assignment above
                pieces[-1] = replace(pieces[-1], code=f"{pieces[-1].code}\n{code}", is_block=True)
        start = statement.end_lineno or start
    return RuntimeFile(name, ast.get_docstring(tree) or "", tuple(imports), tuple(depends_on), tuple(pieces))


def _drop_import(lines: list[str | None], statement: ast.ImportFrom, alone: bool, option: str | None) -> None:
    first, end = statement.lineno - 1, statement.end_lineno or statement.lineno
    lines[first:end] = [None] * (end - first)
    indent = " " * statement.col_offset
    if option:
        lines[first] = indent + " = ".join([*(alias.name for alias in statement.names), f'left_out("{option}")'])
    elif alone:
        lines[first] = indent + "pass"
    elif lines[end] == "":
        lines[end] = None


@cache
def _available(target: str, order: int) -> tuple[RuntimeFile, ...]:
    """The files that the options allow, each after those that it depends on."""
    ordered: dict[str, RuntimeFile] = {}
    entered: set[str] = set()

    def enter(name: str) -> None:
        if name not in entered and not _option_for(name, target, order):
            entered.add(name)
            file = read_runtime_file(name, target, order)
            for other in file.depends_on:
                enter(other)
            ordered[name] = file

    for name in ("standalone", "calling", *runtime_sources()):
        enter(name)
    return tuple(ordered.values())


@cache
def runtime_names(target: str, order: int) -> frozenset[str]:
    """Every global and built-in that the runtime may define or use."""
    return Bundle((), _available(target, order)).names


@lru_cache(maxsize=64)
def bundle_runtime(roots: frozenset[str], target: str, order: int, unused: frozenset[str]) -> Bundle:
    """All that the names in `roots` reach. A statement that defines nothing stays with the rest of its file."""
    files = list(_available(target, order))
    for place, file in enumerate(files):
        if dropped := frozenset(name for name in unused if f" from .{name} import" in runtime_sources()[file.name]):
            files[place] = read_runtime_file(file.name, target, order, dropped)
    homes: dict[str, list[tuple[RuntimeFile, Piece]]] = {}
    for file in files:
        for piece in file.pieces:
            for name in piece.defines:
                if name in homes and homes[name][0][0] is not file:
                    raise AssertionError(f"the runtime defines {name} in {homes[name][0][0].name} and in {file.name}")
                homes.setdefault(name, []).append((file, piece))

    reached: set[str] = set()
    used_files: set[str] = set()
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name not in reached:
            reached.add(name)
            for file, piece in homes.get(name, ()):
                pending += piece.mentions
                if file.name not in used_files:
                    used_files.add(file.name)
                    pending += (name for other in file.pieces if not other.defines for name in other.mentions)

    kept = [
        replace(file, pieces=tuple(piece for piece in file.pieces if piece.defines <= reached))
        for file in files
        if file.name in used_files
    ]
    mentioned = {file.name: frozenset().union(*(piece.mentions for piece in file.pieces)) for file in kept}
    imports = {item for file in kept for item in file.imports if item.name in mentioned[file.name] | roots}
    return Bundle(tuple(sorted(imports)), tuple(kept))


def format_pieces(pieces: Iterable[Piece]) -> str:
    text, after_block = "", False
    for piece in pieces:
        gap = "\n\n\n" if piece.is_block or after_block else "\n\n" if piece.code.startswith("#") else "\n"
        text += (gap if text else "") + piece.code
        after_block = piece.is_block
    return text


def format_imports(imports: Iterable[Import]) -> str:
    """In the order of isort: the standard library first, and in each group `import` before `from`."""
    groups: dict[bool, dict[tuple[bool, str, str], list[str]]] = {False: {}, True: {}}
    for module, member, name in imports:
        alias = "" if name == (member or module.partition(".")[0]) else f" as {name}"
        statements = groups[module.partition(".")[0] not in sys.stdlib_module_names]
        statements.setdefault((bool(member), module, alias and member + alias), []).append(member + alias)

    def line(key: tuple[bool, str, str], members: list[str]) -> str:
        if not key[0]:
            return f"import {key[1]}{members[0]}"
        members = sorted(members, key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
        return f"from {key[1]} import {', '.join(members)}"

    blocks = ("\n".join(line(*item) for item in sorted(statements.items())) for statements in groups.values())
    return "\n\n".join(filter(None, blocks))
