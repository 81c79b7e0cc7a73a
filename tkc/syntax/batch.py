"""Batch axes. In the IR they are one leading axis of the size `BATCH`, and `...` is an index over that."""

from __future__ import annotations

from tkc.diagnostics import Note, Problem, Span
from tkc.ir.nodes import BATCH, Array, Expr
from tkc.syntax import tree
from tkc.syntax.draft import DraftIndex


def is_ellipsis(node: tree.Node) -> bool:
    return isinstance(node, tree.Name) and node.text == BATCH.name


def has_batch_axes(declaration: tree.Declaration) -> bool:
    return any(map(is_ellipsis, declaration.extents[:1]))


def is_batch_size(node: tree.Node) -> bool:
    """Whether it is spelt `size(...)`."""
    return isinstance(node, tree.Call) and node.name.text == "size" and list(map(is_ellipsis, node.arguments)) == [True]


def is_batch_index(value: Expr | None) -> bool:
    return isinstance(value, DraftIndex) and value.written == BATCH.name


def no_batch(span: Span) -> Problem:
    advice = "give an argument batch axes, as in `x: real[..., D]`"
    return Problem("`...` stands for the batch axes of the arguments, but none has any", span, advice)


def not_leading(span: Span) -> Problem:
    return Problem("`...` stands for leading axes, so it comes first, and once", span, "write `x[..., i]`")


def missing_ellipsis(name: str, array: Array, span: Span, origin: Span) -> Problem:
    example = ", ".join(["...", *"ijklmn"[: len(array.shape) - 1]])
    message = f"`{name}` has batch axes, so its subscripts start with `...`"
    return Problem(message, span, f"write `{name}[{example}]`", [Note(f"`{name}` gets its shape here", origin)])


def needless_ellipsis(name: str, span: Span, origin: Span) -> Problem:
    advice = f"give each axis an index; or, if it is to have them, declare `{name}: real[..., N]`"
    return Problem(f"`{name}` has no batch axes", span, advice, [Note(f"`{name}` gets its shape here", origin)])
