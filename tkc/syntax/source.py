"""From bytes as people save them to plain text."""

from __future__ import annotations

import json
import re

from tkc.diagnostics import Diagnostic, Source, Span, SpecError
from tkc.syntax import limits


def decode(data: str | bytes, filename: str) -> Source:
    """The text, with no byte-order mark and with `\\n` for every line ending."""

    def refusal(text: str, at: int, message: str, help: str = "save the spec as UTF-8 text") -> SpecError:
        return SpecError([Diagnostic(Source(filename, text), "error", message, Span(at, at + 1), help)])

    if len(data) > limits.FILE_BYTES:
        raise refusal("", 0, f"the spec is larger than the limit of {limits.FILE_BYTES:,} bytes", "split it in two")
    if not isinstance(data, str):
        encoding = json.detect_encoding(data)
        try:
            text = _normalised(data.decode(encoding))
        except UnicodeDecodeError as error:
            at, byte = len(_normalised(error.object[: error.start].decode(encoding))), error.object[error.start]
            message = f"the file is not valid {error.encoding.upper()}: it has the byte 0x{byte:02X} here"
            raise refusal(_normalised(data.decode(encoding, "replace")), at, message) from None
    else:
        text = _normalised(data)
    if "\0" in text:
        raise refusal(text, text.index("\0"), "the file has NUL bytes: it is binary, or was decoded wrongly")
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise refusal(text, surrogate.start(), "the text is not valid Unicode: it has a lone surrogate")
    return Source(filename, text)


def _normalised(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
