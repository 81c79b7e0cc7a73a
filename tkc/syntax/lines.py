"""Groups tokens into logical lines, and finds the faults that need no grammar."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lark import Token

from tkc.diagnostics import Note, Problem, Span
from tkc.ir.formulas import RESERVED
from tkc.syntax import limits

_CLOSERS = {"(": ")", "[": "]"}
# No continuation line starts like this, so it ends a line whose bracket was left open.
_NEW_ITEM = re.compile(r"[ \t]*(kernel|def|const)[ \t]+(?!(?:if|else|and|or|in)\b)\w")
_LOOKALIKES = {
    **dict.fromkeys("−–—‐‑", "-"),
    **dict.fromkeys("×·⋅∗", "*"),
    **dict.fromkeys("“”„", '"'),
    **{"÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "→": "->", "∈": "in", "∞": "inf", "²": "**2", "³": "**3"},
    **{"∑": "sum[i](...)", "∏": "prod[i](...)", "√": "sqrt(...)", "≔": ":="},
}


@dataclass
class Line:
    indent: int
    tokens: list[Token] = field(default_factory=list)
    fault: Problem | None = None  # of a character, a string or the depth of brackets
    unbalanced: Problem | None = None


def span_of(token: Token) -> Span:
    return Span(token.start_pos or 0, token.end_pos or 0)


def logical_lines(text: str, tokens: Iterable[Token]) -> Iterator[Line]:
    line = Line(0)
    opened: list[Token] = []
    for token in tokens:
        at = span_of(token)
        if token.type == "NEWLINE":
            if line.tokens and (not opened or _NEW_ITEM.match(text, at.end)):
                yield _closed(line, opened)
                line, opened = Line(0), []
            continue
        if not line.tokens:
            line.indent = len(text[text.rfind("\n", 0, at.start) + 1 : at.start].replace("\f", "").expandtabs())
        line.tokens.append(token)
        line.fault = line.fault or _fault(token)
        if token in _CLOSERS:
            opened.append(token)
            if len(opened) > limits.BRACKET_DEPTH and not line.fault:
                message = f"brackets are nested deeper than the limit of {limits.BRACKET_DEPTH}"
                line.fault = Problem(message, at, "move a part into a def or a temporary")
        elif token in (")", "]"):
            opener = opened.pop() if opened else None
            line.unbalanced = line.unbalanced or _mismatch(opener, token)
    if line.tokens:
        yield _closed(line, opened)


def _closed(line: Line, opened: list[Token]) -> Line:
    if opened and not line.unbalanced:
        last = opened[-1]
        line.unbalanced = Problem(f"this `{last}` is never closed", span_of(last), f"add the `{_CLOSERS[last]}`")
    return line


def _mismatch(opener: Token | None, closer: Token) -> Problem | None:
    if opener is None:
        return Problem(f"this `{closer}` closes nothing", span_of(closer), "remove it, or add the opening bracket")
    if _CLOSERS[opener] == closer:
        return None
    note = Note("it is opened here", span_of(opener))
    return Problem(f"`{closer}` cannot close `{opener}`", span_of(closer), f"write `{_CLOSERS[opener]}`", [note])


def _fault(token: Token) -> Problem | None:
    at = span_of(token)
    if token.type == "STRING" and string_body(token) is None:
        return Problem("this string is never closed", Span(at.start, at.start + 1), "add the closing quotes")
    if token.type == "STRAY" and not token.isprintable():
        return _strange_character(token, at.start)
    if token.type != "NAME":
        return None
    if not token.isidentifier():
        offset = next(n for n, character in enumerate(token) if not (("_" if n else "") + character).isidentifier())
        return _strange_character(token[offset], at.start + offset)
    if len(token) > limits.NAME_LENGTH:
        return Problem(f"this name is longer than the limit of {limits.NAME_LENGTH} characters", at, "shorten it")
    if (plain := unicodedata.normalize("NFKC", token)) in RESERVED:
        return Problem(f"`{token}` is another spelling of the reserved word `{plain}`", at, f"write `{plain}`")
    return None


def _strange_character(character: str, offset: int) -> Problem:
    name = unicodedata.name(character, "control character").lower()
    plain = _LOOKALIKES.get(character) or unicodedata.normalize("NFKC", character)
    if character.isspace():
        advice = "replace it with an ordinary space or line ending"
    else:
        advice = f"write `{plain}`" if plain.isascii() and plain.isprintable() else "remove it"
    return Problem(f"unexpected character U+{ord(character):04X} ({name})", Span(offset, offset + 1), advice)


def string_body(literal: str) -> str | None:
    """What stands between the quotes, or None if they are not closed."""
    literal = literal.removeprefix("r")
    quote = literal[:3] if literal[:3] in ('"""', "'''") else literal[0]
    body = literal[len(quote) :].removesuffix(quote)
    escaped = (len(body) - len(body.rstrip("\\"))) % 2
    return body if len(body) + 2 * len(quote) == len(literal) and not escaped else None
