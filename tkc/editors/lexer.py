"""A Pygments lexer, made from the TextMate grammar so that both colour a spec alike."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pygments.lexer import RegexLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

_PACKAGE = Path(__file__).resolve().parent.parent
_GRAMMARS = (_PACKAGE if (_PACKAGE / "grammars").is_dir() else _PACKAGE.parent) / "grammars"
GRAMMAR = json.loads((_GRAMMARS / "vscode" / "tk.tmLanguage.json").read_text(encoding="utf-8"))

TOKEN_OF_SCOPE = {
    "comment.line.number-sign.tk": Comment.Single,
    "constant.language.tk": Keyword.Constant,
    "constant.numeric.tk": Number,
    "entity.name.function.tk": Name.Function,
    "entity.name.namespace.tk": Name.Namespace,
    "keyword.control.tk": Keyword,
    "keyword.operator.tk": Operator,
    "punctuation.tk": Punctuation,
    "storage.type.tk": Keyword.Declaration,
    "string.quoted.docstring.tk": String.Doc,
    "support.function.reducer.tk": Name.Builtin.Pseudo,
    "support.function.tk": Name.Builtin,
    "support.type.tk": Keyword.Type,
    "variable.other.constant.tk": Name.Constant,
    "variable.other.tk": Name,
}


def _by_captures(captures: Mapping[str, Any]) -> Any:
    """As `bygroups`, which would drop the blanks between the groups."""

    def tokens(lexer: RegexLexer, match: re.Match[str]) -> Iterator[tuple[int, Any, str]]:
        position = match.start()
        for group, capture in captures.items():
            start, stop = match.span(int(group))
            if position < start:
                yield position, Whitespace, match.string[position:start]
            yield start, TOKEN_OF_SCOPE[capture["name"]], match[int(group)]
            position = stop

    return tokens


def _rules(rule: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if "include" in rule:
        yield from _rules(GRAMMAR["repository"][rule["include"].removeprefix("#")])
    elif "begin" in rule:  # a string, inside which only escapes matter
        yield rf"{rule['begin']}(?s:\\.|.)*?(?:{rule['end']}|\Z)", TOKEN_OF_SCOPE[rule["name"]]
    elif "match" in rule:
        yield rule["match"], _by_captures(rule["captures"]) if "captures" in rule else TOKEN_OF_SCOPE[rule["name"]]
    else:
        for inner in rule["patterns"]:
            yield from _rules(inner)


class TkLexer(RegexLexer):
    """The specs of tkc."""

    name = "tk"
    aliases = ["tk", "tkc"]
    filenames = ["*.tk"]
    mimetypes = ["text/x-tk"]
    tokens = {"root": [*_rules(GRAMMAR), (r"\n|[^\S\n]+", Whitespace)]}
