"""Lays out Python source: long lines, users' text, and names that give way to a kernel's."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Mapping

from tkc.codegen.names import LocalNames

WIDTH = 116  # leaves room for the underscores of names that give way
INDENT = "    "
_LONGEST_NAME = 24
_STRING_PIECE = 80  # characters of a literal that are kept on one line

_WORD = re.compile(r'(?:"(?:\\.|[^"\\])*"|\S)+')
_STATEMENT = re.compile(r"(if |return |.*? [+*]?= )(.*?)(:?)")
_CALL = re.compile(r"def |for |call\.|raise |\(|return report\(|\w+ = Kernel\(")  # broken inside its own brackets


class Names(LocalNames):
    """Short variables, none of which can be mistaken for a digit."""

    def fresh(self, stem: str) -> str:
        return super().fresh(f"{stem}_" if stem in ("l", "I", "O") else stem[:_LONGEST_NAME])


def string(text: str) -> str:
    """A literal, in adjacent pieces if it is long."""
    pieces = [""]
    for character in text:
        if len(pieces[-1]) >= _STRING_PIECE or (len(pieces[-1]) >= _STRING_PIECE - 16 and pieces[-1][-1] == " "):
            pieces.append("")
        is_plain = character.isprintable() and (character.isascii() or len(text) < _LONGEST_NAME)
        pieces[-1] += f"\\{character}" if character in '"\\' else character if is_plain else ascii(character)[1:-1]
    return " ".join(f'"{piece}"' for piece in pieces)


def docstring(text: str) -> list[str]:
    """The lines of a function's docstring."""
    lines = f'"""{text}"""'.split("\n")
    is_plain = all(line.isprintable() and line == line.rstrip() and _columns(line) < WIDTH - 4 for line in lines)
    return lines if is_plain and "\\" not in text and '"' not in text else [f"({string(text)})"]


def _columns(text: str) -> int:
    """At most: a character outside ASCII may be twice as wide."""
    return len(text) + sum(not character.isascii() for character in text)


def wrapped(line: str) -> str:
    """One statement or header on as many lines as it needs."""
    if _columns(line) <= WIDTH:
        return line
    code = line.lstrip()
    margin = line.removesuffix(code)
    if (parts := _STATEMENT.fullmatch(code)) and not _CALL.match(code):
        head, body, tail = f"{parts[1]}(", parts[2], f"){parts[3]}"
    elif "(" not in code:
        return line
    else:
        start, stop = code.index("(") + 1, code.rindex(")")
        head, body, tail = code[:start], code[start:stop], code[stop:]
    rows = [""]
    for word in _WORD.findall(body):
        if rows[-1] and _columns(f"{margin}{INDENT}{rows[-1]} {word}") > WIDTH:
            rows.append("")
        rows[-1] = f"{rows[-1]} {word}".lstrip()
    return "\n".join([margin + head, textwrap.indent("\n".join(rows), margin + INDENT), margin + tail])


def identifiers(source: str) -> set[str]:
    """The variables that the source reads or assigns."""
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def renamed(source: str, names: Mapping[str, str]) -> str:
    """With other names for variables, and for what the top level defines and imports."""
    tree, lines = ast.parse(source), source.encode().split(b"\n")
    edits: list[tuple[int, int, str, str]] = []  # line, column, old text, new text
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in names:
            edits.append((node.lineno, node.col_offset, node.id, names[node.id]))
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names:
            edits.append((node.lineno, lines[node.lineno - 1].index(b" ") + 1, node.name, names[node.name]))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if new := names.get(alias.asname or alias.name):
                    edits.append((alias.lineno, alias.col_offset, ast.unparse(alias), f"{alias.name} as {new}"))
    for row, column, old, new in sorted(edits, reverse=True):
        line = lines[row - 1]
        lines[row - 1] = line[:column] + new.encode() + line[column + len(old.encode()) :]
    return b"\n".join(lines).decode()
