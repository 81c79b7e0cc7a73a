"""Declares each kernel to editors and type checkers, which cannot see what the runtime builds. None of it runs."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from functools import cache

import jinja2

from tkc.codegen.templates import TEMPLATES
from tkc.codegen.wrapping import WIDTH, wrapped
from tkc.ir.nodes import Kernel
from tkc.ir.types import INT
from tkc.ir.walk import fresh_name
from tkc.runtime.python_names import OPTION_DEFAULTS, parameter_names, unused_name

_BUILTINS = ("bool", "str", "tuple")
_DOC_WIDTH = WIDTH - 15  # within a method's margin, and with room for the quotes


def emit_stubs(kernels: Sequence[Kernel], names: Sequence[str], headers: Sequence[str], taken: set[str]) -> str:
    """The body of an `if TYPE_CHECKING:`. `headers` are the signatures as the spec has them."""
    needed = {
        "builtins": [word for word in _BUILTINS if word in names],  # a kernel hides them
        "collections.abc": ["Callable", "Sequence"],
        "typing": ["Any", *["SupportsIndex"] * any(map(_integers, kernels))],
    }
    spelled = {word: fresh_name(word, taken) for words in (_BUILTINS, *needed.values()) for word in words}
    imports = {
        module: ", ".join(word if word == spelled[word] else f"{word} as {spelled[word]}" for word in words)
        for module, words in needed.items()
        if words
    }
    taken.add(base := fresh_name("_Kernel", taken))
    stubs = []
    for kernel, name, header in zip(kernels, names, headers, strict=True):
        taken.add(kind := fresh_name(f"_{name.lstrip('_')}", taken))
        results = ", ".join([spelled["Any"]] * len(kernel.results))
        stubs.append(
            {
                "name": name,
                "kind": kind,
                "doc": _docstring(f"{kernel.doc.strip()}\n\nkernel {header}".strip()),
                "call": _parameters(kernel, "out", spelled),
                "derivative": _parameters(kernel, "wrt", spelled),
                "returns": f"{spelled['tuple']}[{results}]" if kernel.results[1:] else results,
            }
        )
    return _template().render(stubs=stubs, base=base, imports=imports, **spelled)


def _integers(kernel: Kernel) -> list[str]:
    return [array.name for array in kernel.arguments if array.type == INT and not array.shape]


def _parameters(kernel: Kernel, option: str, spelled: dict[str, str]) -> str:
    names, options = parameter_names([array.name for array in kernel.arguments])
    parts, has_default = [fresh_name("self", set(names.values())), "/"], False
    for parameter in kernel.parameters:
        name, default = parameter.array.name, parameter.default
        # Python has no literal for inf, and wants a default for every parameter after the first that has one.
        value = "..." if default is None or "n" in repr(default) else repr(default)
        has_default |= default is not None
        kind = spelled["SupportsIndex" if name in _integers(kernel) else "Any"]
        spelling = unused_name(name, names.values()) if name == "__debug__" else names[name]  # it cannot be bound
        parts.append(f"{spelling}: {kind}" + f" = {value}" * has_default)
    kinds = {"out": "{Any}", "wrt": "{str} | {Sequence}[{str}] | None", "device": "{str} | None"}
    parts.append("*")
    for name in (option, "device", "check", "deterministic"):
        parts.append(f"{options[name]}: {kinds.get(name, '{bool}').format_map(spelled)} = {OPTION_DEFAULTS[name]}")
    return ", ".join(parts)


def _docstring(text: str) -> str:
    """A literal on lines that fit, in which the text stays text."""
    first, _, rest = text.expandtabs(4).partition("\n")
    lines = []
    for line in [first, *textwrap.dedent(rest).splitlines()]:
        shown = "".join(character if character.isprintable() else " " for character in line)
        escaped = shown.replace("\\", "\\\\").replace('"', '\\"')
        lines += textwrap.wrap(escaped, _DOC_WIDTH, break_long_words=False, break_on_hyphens=False) or [""]
    return '"""' + "\n".join(lines) + "\n" * (len(lines) > 1) + '"""'


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(wrapped=wrapped)
    return environment.from_string((TEMPLATES / "stubs.py.j2").read_text(encoding="utf-8"))
