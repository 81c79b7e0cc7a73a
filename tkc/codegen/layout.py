"""Lays out pasted code as a formatter would."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from tkc.codegen.pieces import Import, Piece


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
