"""What the names of a file and of a kernel stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tkc.diagnostics import Note, Problem, Span
from tkc.ir.nodes import Array, Expr
from tkc.syntax import tree
from tkc.syntax.draft import Table


@dataclass(eq=False)
class FileNames:
    functions: dict[str, tree.Function] = field(default_factory=dict)
    kernels: dict[str, tree.Kernel] = field(default_factory=dict)
    faulty: set[str] = field(default_factory=set)
    places: dict[str, Span] = field(default_factory=dict)  # where each name is defined or imported
    homes: dict[tree.Node, FileNames] = field(default_factory=dict)  # of what is imported
    tables: dict[tree.Node, Table] = field(default_factory=dict)  # those of its own that have been computed

    def home_of(self, item: tree.Node) -> FileNames:
        return self.homes.get(item, self)


@dataclass
class KernelNames:
    """The names of one kernel, as they stand before the statement that is being checked."""

    kernel: str = ""
    roles: dict[str, tuple[str, Span]] = field(default_factory=dict)  # such as "an argument" or "a loop variable"
    integers: dict[str, Expr] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)  # the latest version of each
    functions: dict[str, tree.Function] = field(default_factory=dict)
    faulty: set[str] = field(default_factory=set)
    unassigned: dict[str, Span] = field(default_factory=dict)  # declared without a fill, and where each is assigned
    ended: dict[str, Span] = field(default_factory=dict)  # arrays that lived in one step of a loop that is over
    taken: set[str] = field(default_factory=set)  # every name in the text, and those made up since
    _suffixes: Counter[str] = field(default_factory=Counter)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._suffixes[stem] += 1
            name = f"{stem}{self._suffixes[stem] + 1}"
        self.taken.add(name)
        return name

    def is_defined(self, name: str) -> bool:
        return name in self.arrays or name in self.integers

    def check_unused(self, name: tree.Name, role: str) -> None:
        if name.text in self.roles:
            other, span = self.roles[name.text]
            message = f"`{name.text}` is {other}, so it cannot also be {role}"
            if other == role:
                message = f"`{name.text}` is already {role}"
            advice = "inside a kernel a name is one thing: rename one of them"
            raise Problem(message, name.span, advice, [Note(f"it is {other} here", span)])


@dataclass(frozen=True)
class Scope:
    """Indices and a def's parameters shadow the kernel's names, which shadow the file's and the built-ins."""

    file: FileNames
    kernel: KernelNames
    values: Mapping[str, Expr] = field(default_factory=dict)
    in_subscript: bool = False  # in the text, so not in the body of a def that a subscript uses

    def extended(self, values: Mapping[str, Expr]) -> Scope:
        return replace(self, values={**self.values, **values})

    def is_local(self, name: str) -> bool:
        return name in self.values or name in self.kernel.roles or name in self.kernel.faulty

    def is_constant(self, root: tree.Node) -> bool:
        """Whether it is made of literals and consts."""
        return not any(isinstance(node, tree.Name) and self.is_local(node.text) for node in root.walk())

    def has_value(self, name: str) -> bool:
        """Whether the user has given this name a meaning that needs no call."""
        function = self.file.functions.get(name)
        return self.is_local(name) or name in self.file.faulty or (function is not None and function.parameters is None)

    def is_builtin(self, name: str) -> bool:
        # A kernel cannot call itself, so in its own body its name still means the built-in.
        is_kernel = name in self.file.kernels and name != self.kernel.kernel
        return not (self.has_value(name) or name in self.file.functions or is_kernel)

    def visible(self) -> Iterator[str]:
        for names in (self.values, self.kernel.roles, self.file.functions, self.file.kernels):
            yield from names
