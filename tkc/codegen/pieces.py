"""Reads the files of the runtime as pieces that can be pasted into one module.

The runtime is a package whose top-level names are unique, so its relative imports can simply be dropped. Those at the
top of a file decide the order of the files. One inside a function is optional: if its file is excluded, an error that
names the remedy takes its place.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from tkc.codegen.scopes import Mention, Scope

_PACKAGE = Path(__file__).resolve().parent.parent
TEMPLATES = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"

# The classes and dicts whose members are pasted one by one. None may have a fallback for a member that is missing.
TABLES = frozenset(
    {"Elementary", "CpuElementary", "CudaElementary", "MINIMAX", "DERIVED_OPERATIONS", "COMPLEX_OPERATIONS"}
)
# Code asks for a member as `.key`, or as `f("key", ...)`. A false match only makes the module longer.
_KEY = re.compile(
    r"""\b(?:math|np)\.\w+
    | \.functions\.polygamma  # the emitter calls it only for the operation of that name
    | (?: \. | (?:(?<=\w)\(\s*|\belse\ ) "(?=\w+") ) (\w+)""",
    re.VERBOSE,
)

Exclusions = tuple[tuple[str, str], ...]  # a file, and what `tkc compile` needs to bring it in


class Import(NamedTuple):
    """`import module` if `member` is empty, or `from module import member`; `name` is what it binds."""

    module: str
    member: str
    name: str


@dataclass(frozen=True)
class Part:
    """Some lines of a statement. Those with a key are a member of a table."""

    code: str
    mentions: frozenset[str]
    key: str | None = None

    @cached_property
    def asks_for(self) -> frozenset[str]:
        return frozenset(_KEY.findall(self.code))


@dataclass(frozen=True)
class Piece:
    """A top-level statement, with the comments above it."""

    parts: tuple[Part, ...]
    defines: frozenset[str]
    is_block: bool

    @cached_property
    def code(self) -> str:
        return "".join(part.code for part in self.parts).strip("\n")

    @cached_property
    def mentions(self) -> frozenset[str]:
        return frozenset().union(*(part.mentions for part in self.parts))

    def with_code(self, code: str) -> Piece:
        return replace(self, parts=(Part(code, self.mentions),))


@dataclass(frozen=True)
class RuntimeFile:
    name: str
    doc: str
    imports: tuple[Import, ...]
    depends_on: tuple[str, ...]
    pieces: tuple[Piece, ...]


@cache
def runtime_sources() -> dict[str, str]:
    paths = sorted(path for path in (TEMPLATES / "runtime").glob("*.py") if path.stem != "__init__")
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


@cache
def optional_imports(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r" from \.(\w+) import", runtime_sources()[name]))


@cache
def read_runtime_file(name: str, excluded: Exclusions = ()) -> RuntimeFile:
    tree = ast.parse(runtime_sources()[name], f"{name}.py")
    lines = runtime_sources()[name].splitlines(keepends=True)
    imports: list[Import] = []
    depends_on: list[str] = []
    pieces: list[Piece] = []
    start = 0
    for statement in tree.body:
        if isinstance(statement, ast.ImportFrom) and statement.level:
            depends_on.append(statement.module or "")
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            imports += [item for item in _imports_of(statement) if item.module != "__future__"]
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            pieces.append(_read_piece(statement, lines, start, dict(excluded)))
        elif pieces:  # it documents the assignment above
            text = "".join(lines[start : statement.end_lineno]).strip("\n")
            pieces[-1] = replace(pieces[-1].with_code(f"{pieces[-1].code}\n{text}"), is_block=True)
        start = statement.end_lineno or start
    return RuntimeFile(name, ast.get_docstring(tree) or "", tuple(imports), tuple(depends_on), tuple(pieces))


def _imports_of(statement: ast.Import | ast.ImportFrom) -> list[Import]:
    if isinstance(statement, ast.Import):
        return [Import(alias.name, "", alias.asname or alias.name.partition(".")[0]) for alias in statement.names]
    return [Import(statement.module or "", alias.name, alias.asname or alias.name) for alias in statement.names]


def _read_piece(statement: ast.stmt, lines: list[str], start: int, remedies: dict[str, str]) -> Piece:
    scope = Scope(statement)
    mentions = scope.mentions
    for optional, alone in scope.relative_imports:
        remedy = remedies.get(optional.module or "")
        _drop_import(lines, optional, alone, remedy)
        if remedy:
            absent = {alias.name for alias in optional.names}
            mentions = [mention for mention in mentions if mention[0] not in absent] + [("left_out", optional)]
    ends = list(_members(statement)) if scope.bound & TABLES else []
    parts = _cut_into_parts(lines, start, [*ends, (statement.end_lineno or start, None)], mentions, scope.bound)
    return Piece(tuple(parts), frozenset(scope.bound), is_block=hasattr(statement, "body"))


def _members(table: ast.stmt) -> Iterator[tuple[int, str | None]]:
    """The last line of the table's heading and of each member, with its key if it is optional."""
    yield table.lineno, None
    if isinstance(table, ast.ClassDef):
        for member in table.body:
            name = getattr(member, "name", "__")
            yield member.end_lineno or 0, None if name.startswith("__") else name
    else:
        assert isinstance(table, ast.AnnAssign) and isinstance(table.value, ast.Dict)
        for key, value in zip(table.value.keys, table.value.values, strict=True):
            yield value.end_lineno or 0, ast.literal_eval(key.elts[0] if isinstance(key, ast.Tuple) else key or "")


def _cut_into_parts(
    lines: list[str], start: int, ends: Sequence[tuple[int, str | None]], mentions: list[Mention], defines: set[str]
) -> Iterator[Part]:
    for end, key in ends:
        names = {name for name, node in mentions if start < node.lineno <= end}
        yield Part("".join(lines[start:end]), frozenset(names | defines), key)
        start = end


def _drop_import(lines: list[str], statement: ast.ImportFrom, alone: bool, remedy: str | None) -> None:
    """Leaves empty strings, so that the lines keep their numbers."""
    first, end = statement.lineno - 1, statement.end_lineno or statement.lineno
    lines[first:end] = [""] * (end - first)
    indent = " " * statement.col_offset
    if remedy:
        lines[first] = indent + " = ".join([*(alias.name for alias in statement.names), f'left_out("{remedy}")\n'])
    elif alone:
        lines[first] = indent + "pass\n"
    elif lines[end] == "\n":
        lines[end] = ""
