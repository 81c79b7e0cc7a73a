"""Breaks a long line of generated Python inside its brackets."""

from __future__ import annotations

import re

from tkc.ir.line_breaks import BREAKS, INDENT, bracket_opened, broken

WIDTH = 120
_LONGEST_STRING = 90  # characters of a literal that are kept on one line
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_CHARACTER = re.compile(r"\\(?:x..|u.{4}|U.{8}|.)|.")  # of a literal, where an escape is one
_ASSIGNMENT = re.compile(r"([\w, ]+ = |[\w.]+\[[^=]*\] = |\w+=)(.*?)(,?)")
_CALL = re.compile(r"[\w.]*[({][^()]*(\([^()]*\)[^()]*)*[)}]")
_PYTHON_BREAKS = (*BREAKS, re.compile(" (?=[&|] )"), re.compile(""" (?=["'])"""))
# Inside literals, spaces and brackets are swapped for control characters, which `repr` never leaves in them.
_HIDDEN = str.maketrans(" ()[]{}", "\1\2\3\4\5\6\7")
_SHOWN = {hidden: shown for shown, hidden in _HIDDEN.items()}


def wrapped(line: str, depth: int = 0) -> str:
    """A statement, a header or an argument of a call, `depth` levels in, on as many lines as it needs."""
    line = INDENT * depth + line
    if len(line) <= WIDTH:
        return line
    code = _STRING.sub(lambda found: _in_pieces(found[0]), line.lstrip())
    margin = line.removesuffix(line.lstrip())
    parts = _ASSIGNMENT.fullmatch(code)
    if parts and not _CALL.fullmatch(parts[2]):
        inside = broken(parts[2], margin + INDENT, WIDTH, _PYTHON_BREAKS)
        lines = [f"{margin}{parts[1]}(", *inside, f"{margin}){parts[3]}"]
    else:
        lines = bracket_opened(code, margin, WIDTH, _PYTHON_BREAKS)
    return "\n".join(lines).translate(_SHOWN)


def _in_pieces(literal: str) -> str:
    """Adjacent literals that are short enough, each with its spaces and brackets hidden."""
    quote, pieces = literal[0], [""]
    for character in _CHARACTER.findall(literal[1:-1]):
        if len(pieces[-1]) >= _LONGEST_STRING or (len(pieces[-1]) >= _LONGEST_STRING - 16 and pieces[-1][-1] == " "):
            pieces.append("")
        pieces[-1] += character
    return " ".join(quote + piece.translate(_HIDDEN) + quote for piece in pieces)
