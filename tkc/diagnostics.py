"""Errors and warnings about a spec, and how they are shown."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

_SHOWN_WIDTH = 160  # characters of a long line


class Span(NamedTuple):
    """Offsets into the text of a spec."""

    start: int
    end: int
    source: Source | None = None  # where there are several files

    def to(self, last: Span) -> Span:
        return self._replace(end=last.end)


class Note(NamedTuple):
    """Another place that explains a diagnostic."""

    message: str
    span: Span


@dataclass(frozen=True)
class Source:
    filename: str
    text: str

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column, both from 1."""
        return self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset)

    def excerpt(self, severity: str, message: str, span: Span) -> str:
        number, column = self.position(span.start)
        line = self.text[span.start - column + 1 :].partition("\n")[0]
        before, rest = line[: column - 1], line[column - 1 :]
        if len(line) > _SHOWN_WIDTH:
            half = _SHOWN_WIDTH // 2
            before = "..." + before[-half:] if len(before) > half else before
            rest = rest[:half] + "..." if len(rest) > half else rest
        before, rest = _printable(before), _printable(rest)
        indent = "".join("\t" if character == "\t" else " " * _width(character) for character in before)
        carets = "^" * max(1, sum(map(_width, rest[: span.end - span.start])))
        return f"{self.filename}:{number}:{column}: {severity}: {message}\n{before}{rest}\n{indent}{carets}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() or character == "\t" else "?" for character in text)


def _width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


@dataclass(frozen=True)
class Diagnostic:
    source: Source
    severity: str  # error or warning
    message: str
    span: Span
    help: str
    notes: tuple[Note, ...] = ()

    @property
    def position(self) -> tuple[int, int]:
        return self.source.position(self.span.start)

    def __str__(self) -> str:
        notes = ((note.span.source or self.source).excerpt("note", *note) for note in self.notes)
        return "\n".join([self.source.excerpt(self.severity, self.message, self.span), f"help: {self.help}", *notes])


class SpecError(ValueError):
    """A spec that does not compile, with all of its errors and warnings in order of position."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(tuple(diagnostics))
        self.diagnostics = tuple(diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class SpecWarning(UserWarning):
    """A spec that compiles, but may not mean what it seems to."""


class Problem(Exception):
    """Abandons one line of a spec. Whoever catches it adds it to the `Report` and goes on."""

    def __init__(self, message: str, span: Span, help: str, notes: Iterable[Note] = ()) -> None:
        super().__init__(message)
        self.message, self.span, self.help, self.notes = message, span, help, tuple(notes)


class AlreadyReported(Exception):
    """Abandons a line that depends on a faulty one, without a second message."""


class Report:
    """The diagnostics of one spec."""

    MOST = 50  # of each severity

    def __init__(self, source: Source) -> None:
        self.source = source
        self._found: dict[str, dict[tuple[Span, str], Diagnostic]] = {"error": {}, "warning": {}}

    def about(self, source: Source) -> Report:
        """For an imported file. What is added to it is added to this one."""
        other = Report(source)
        other._found = self._found
        return other

    def add(self, problem: Problem, severity: str = "error") -> None:
        found, source = self._found[severity], problem.span.source or self.source
        if len(found) < self.MOST:
            diagnostic = Diagnostic(source, severity, problem.message, problem.span, problem.help, problem.notes)
            found.setdefault((problem.span._replace(source=source), problem.message), diagnostic)
        elif severity == "error":
            self.finish()

    def finish(self) -> tuple[Diagnostic, ...]:
        """The warnings, or a `SpecError` if there is an error."""
        every = (one for found in self._found.values() for one in found.values())
        ordered = sorted(every, key=lambda one: (one.source is self.source, one.source.filename, one.span[:2]))
        if self._found["error"]:
            raise SpecError(ordered) from None
        return tuple(ordered)


def did_you_mean(name: str, candidates: Iterable[str], otherwise: str) -> str:
    """A help line: the nearest candidate, if one is near."""
    by_lower = {candidate.lower(): candidate for candidate in islice(candidates, 2000) if candidate != name}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.65)
    return f"did you mean `{by_lower[near[0]]}`?" if near else otherwise


def counted(number: int, singular: str, plural: str = "") -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
