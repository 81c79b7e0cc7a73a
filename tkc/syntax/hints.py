"""Messages for syntax errors, with help for what Python, NumPy, einsum and Tullio users type by habit."""

from __future__ import annotations

import re
from collections.abc import Collection

from tkc.diagnostics import Problem, Span, did_you_mean
from tkc.ir.formulas import RESERVED
from tkc.ir.types import BY_NAME
from tkc.syntax.lines import Line, span_of

_KERNEL = "a kernel starts like `kernel name(x: real[N]) -> y:`"
_REDUCER = "write the index in brackets: `sum[i](x[i])`, or `sum[i in 0:N](x[i])`"
_LOOP = "write `for t in 0:T:`, or `for -t in 0:T:` to run backwards, and indent its statements on the lines below"
_IMPORT = "write `from physics import a, b` for `physics.tk`; functions such as `exp` and `sqrt` are built in"
_CHOICE = "choose with an expression: `a if condition else b`"

_BY_FIRST_WORD = {
    "return": ("a kernel has no `return`", "name the result after `->` in the signature, and define it: `y[i] = ...`"),
    "for": ("a loop has one variable and a range `start:stop`, and ends with `:`", _LOOP),
    "while": ("a `while` needs a `for`, which bounds its steps", "write `for t in 0:most_steps while condition:`"),
    **dict.fromkeys(("repeat", "loop", "do"), ("a loop starts with `for`", _LOOP)),
    "break": ("a loop has no `break`", "test before each step: `for t in 0:T while condition:`"),
    "continue": ("a loop has no `continue`", "end the statements that are to be skipped with `where if condition`"),
    "if": ("there are no `if` statements", _CHOICE),
    "elif": ("there are no `if` statements", _CHOICE),
    "else": ("there are no `if` statements", _CHOICE),
    "import": ("a spec imports only names, from other specs", _IMPORT),
    "from": ("an import stands at the top level, and has a file's name and a list of names", _IMPORT),
    "pass": ("a kernel has no `pass`", "define each result: `y[i] = ...`"),
    "end": ("a kernel has no `end`", "the indentation ends it: remove this line"),
    "@": ("there are no decorators or macros", "write the statement alone: `y[i] := a[i, j] * x[j]`"),
    "where": ("`where` belongs to the line of its statement", "end the line before with `\\`"),
    "scan": ("`scan` belongs to the line of its statement", "end the line before with `\\`"),
    "deriv": ("`deriv` belongs to the line of its def", "end the line before with `\\`"),
    "//": ("`//` is not a comment", "a comment starts with `#`"),
}
_BY_SYMBOL = {
    "@": "write a matrix product with indices: `c[i, j] = sum[k](a[i, k] * b[k, j])`",
    "&": "write `a and b`, or for bits `a & b`",
    "|": "write `a or b`, or for bits `a | b`; for a magnitude, `abs(x)`",
    "!": "write `not`",
    "?": _CHOICE,
    ";": "write one statement a line",
    "{": "a kernel's body is indented after a `:`, without braces",
    "}": "a kernel's body is indented after a `:`, without braces",
    "$": "use the name of a scalar as it is",
    "\\": "a `\\` continues a line only as its last character",
    "for": _REDUCER,
    "im": "the imaginary unit is `1j`",
}
_SPELLINGS = {
    **{"NAME": "a name", "RPAR": "`)`", "RSQB": "`]`", "LPAR": "`(`", "COLON": "`:`", "COMMA": "`,`"},
    **{"EQUAL": "`=`", "ELSE": "`else`", "IN": "`in`", "$END": "the end of the line"},
}


def syntax_problem(line: Line, position: int, expected: Collection[str], top: bool) -> Problem:
    """Why the token at `position`, or the end of the line, cannot be parsed."""
    tokens, words = line.tokens, [str(token) for token in line.tokens]
    ended = position == len(tokens)
    end = span_of(tokens[-1]).end
    at = Span(end, end + 1) if ended else span_of(tokens[position])
    if problem := _by_start(words, span_of(tokens[0]), position, top):
        return problem
    if line.unbalanced and (ended or words[position] in ")]" or tokens[position].line != tokens[position - 1].line):
        return line.unbalanced
    found = "" if ended else words[position]
    if habit := _in_signature(words[:position], found) if top and words[0] == "kernel" else None:
        return Problem(habit[0], at, habit[1])
    shown = "end of the line" if ended else "string" if tokens[position].type == "STRING" else f"`{found}`"
    message, advice = _in_expression(words, position) or (f"unexpected {shown}", "")
    if not advice and line.unbalanced:
        return line.unbalanced
    if not advice and not ended and tokens[position].type == "STRING":
        advice = 'a string can only be a docstring; write einsum\'s "ij,j->i" as `y[i] := a[i, j] * x[j]`'
    return Problem(message, at, advice or _expectation(words, position, expected))


def _by_start(words: list[str], at: Span, position: int, top: bool) -> Problem | None:
    first, second = words[0], words[1] if len(words) > 1 else ""
    assigns = second in ("=", ":=", "+=", "-=", "*=", "[") or (second == ":" and len(words) > 2)
    is_in_condition = first == "for" and "while" in words[:position] and position < len(words)
    if top and first == "for" and not assigns:
        return Problem("a loop belongs in a kernel", at, "indent it below a kernel's signature")
    if first in _BY_FIRST_WORD and not assigns and not is_in_condition:
        return Problem(_BY_FIRST_WORD[first][0], at, _BY_FIRST_WORD[first][1])
    if first == "def" and position < len(words) and words[position] in (":", "->"):
        advice = f"a def is one expression, `def sq(u) = u * u`; for arrays, {_KERNEL}"
        return Problem("a `def` has no types and no body", at, advice)
    if not top and first in ("kernel", "const") and second.isidentifier():
        return Problem(f"a `{first}` belongs at the top level", at, "remove the indentation")
    if top and position == 0:
        advice = "indent it below a kernel's signature; a constant is `const name = value`" if assigns else _KERNEL
        advice = advice if assigns else did_you_mean(first, ("kernel", "const", "def"), advice)
        return Problem("expected `kernel`, `def`, `const` or `from`", at, advice)
    if position == 0 and first in ("+", "-", "*", "/"):
        return Problem("a statement cannot start with an operator", at, "to continue a line, end it with `\\`")
    return None


def _in_signature(before: list[str], found: str) -> tuple[str, str] | None:
    depth = before.count("(") + before.count("[") - before.count(")") - before.count("]")
    if "->" in before and before[-1] == ":" and found in (*BY_NAME, "like"):
        return "the signature lacks its final `:`", "add `:` after the last result's type"
    if "->" in before and before[-1] == ":":
        return "a kernel's body starts on the next line", "move the statement to an indented line of its own"
    if "->" in before and not found and before[-1] != "->":
        return "the signature lacks its final `:`", "add `:` at the end of the line"
    if "->" in before and found == "[":
        return "a result has no extents", "its shape follows from its definition, or declare `y: real[N]` in the body"
    if before[-1] == "->" or (before[-1] == ")" and depth == 0 and "->" not in before):
        return "the signature names no result", _KERNEL
    if depth == 1 and before[-2] in ("(", ",") and found in (",", ")", "=", "[") and "->" not in before:
        name = before[-1]
        return f"`{name}` has no type", f"write `{name}: real[N]` for an array, or `{name}: real` for a scalar"
    if depth == 1 and before[-2] == ":" and found == "(":
        return "extents go in square brackets", f"write `{before[-1]}[N, D]`"
    return None


def _in_expression(words: list[str], position: int) -> tuple[str, str] | None:
    earlier, previous, found, following = (["", "", *words, "", ""])[position : position + 4]
    before = words[:position]
    in_subscript = before.count("[") > before.count("]")
    if found == "[" and previous == "]":
        return "subscripts share one pair of brackets", "write `x[i, j]`, not `x[i][j]`"
    if found == "[" and previous == ")":
        return "only a named array has subscripts", "subscript each array inside the brackets: `(a[i] + b[i])`"
    if found == "]" and previous == "[" and words[0] == "const":
        return "a table cannot be empty", "write its entries: `const w = [1, 2, 1]`"
    if found == "[" and previous in ("=", "(", ",", "*", "+", "-", "/"):
        return (
            "a table is the whole value of a `const`",
            "write `const w = [1, 2, 1]` at the top level, and read `w[k]`",
        )
    if found == ".":
        return _attribute(previous, following)
    if found == ":" and in_subscript and "in" not in before:
        return "there are no slices", "give each axis an index, and shift it or bound it: `x[i + 1]`, `where i in 0:N`"
    if found == "(" and previous == "range" or (previous == ")" and "range" in before and "in" in before):
        return "a range is written `start:stop`", "write `i in 0:N`"
    if found in ("/", "**", "//", "%", "&", "|", "^", "<<", ">>") and following == "=":
        return f"there is no `{found}=`", "the updates are `+=`, `-=`, `*=`, `max=` and `min=`"
    if found in ("max", "min") and following == "=" or (found == "=" and previous in ("max", "min") and earlier):
        return "`max=` and `min=` are single tokens", "remove the space before `=`"
    if found in ("=", "+=", "-=") and position > 1 and words[0] in ("sum", "prod", "min", "max", "logsumexp"):
        return "a reducer before a statement needs `:=`", f"write `{words[0]} y[i] := ...`"
    if found == "=" and ("if" in before or in_subscript or "where" in before):
        return "unexpected `=`", "compare with `==`; a range is `i in 0:N`"
    if found == "(" and position == 1:
        return "subscripts go in square brackets", f"write `{previous}[i] = ...`"
    if found in _BY_SYMBOL:
        return "there are no generator expressions" if found == "for" else f"unexpected `{found}`", _BY_SYMBOL[found]
    if found in RESERVED and (following in (":", "=", "[") or previous in ("kernel", "def", "const")):
        return f"`{found}` is a reserved word", "choose another name"
    return None


def _attribute(owner: str, attribute: str) -> tuple[str, str]:
    if owner in ("np", "numpy", "jnp", "torch", "math", "cp", "F"):
        return "there are no modules", f"functions are built in: write `{attribute}(...)` without `{owner}.`"
    advice = {
        "T": "transpose by swapping subscripts: `x[j, i]`",
        "shape": "use the sizes of the signature: `N` in `x: real[N]`",
        **dict.fromkeys(("sum", "mean", "max", "min", "prod"), f"write `{attribute}[i](x[i])`"),
        **dict.fromkeys("*/+-^", f"operators act on elements already: write `{attribute}`"),
    }
    plain = f"write `{attribute}(x)`" if attribute.isidentifier() else "give each axis an index: `x[i, j]`"
    return "there are no attributes or methods", advice.get(attribute, plain)


def _expectation(words: list[str], position: int, expected: Collection[str]) -> str:
    found = words[position] if position < len(words) else ""
    if "NUMBER" in expected:
        return "expected an expression" + ("" if found else "; to continue the line, end it with `\\`")
    if "STAR" in expected and re.match(r"[\w(]", found) and found not in (*RESERVED, "where", "scan"):
        return did_you_mean(found, ("where", "scan"), "an operator is missing before this: a product needs `*`")
    if words[:position].count("if") > words[:position].count("else") and "where" not in words[:position]:
        return "a conditional needs both branches: `a if condition else b`"
    if "EXTREME_UPDATE" in expected:
        return "a statement is like `y[i] = ...`, `y[i] += ...` or `y: real[N]`"
    if found == "where" or "where" in words[:position]:
        return "a statement may end with `where i in 0:N, j in 0:M`, then `scan i`"
    choices = [spelling for name, spelling in _SPELLINGS.items() if name in expected]
    return "expected " + " or ".join(choices) if choices else "check the brackets and operators before this"
