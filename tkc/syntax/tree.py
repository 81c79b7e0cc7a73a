"""The syntax tree. Every node knows its place in the text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tkc.diagnostics import Span


@dataclass(eq=False)
class Node:
    span: Span

    def children(self) -> list[Node]:
        """In the order of the text."""
        values = (value if isinstance(value, list) else [value] for value in vars(self).values())
        return sorted((one for many in values for one in many if isinstance(one, Node)), key=lambda one: one.span)

    def walk(self) -> Iterator[Node]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.children())


@dataclass(eq=False)
class Name(Node):
    """Also `...`, which names the index over the batch."""

    text: str


@dataclass(eq=False)
class Literal(Node):
    value: bool | int | float | complex


@dataclass(eq=False)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(eq=False)
class Binary(Node):
    operator: str
    left: Node
    right: Node
    is_bracketed: bool = False


@dataclass(eq=False)
class Comparison(Node):
    operators: list[str]
    operands: list[Node]


@dataclass(eq=False)
class Conditional(Node):
    then: Node
    condition: Node
    otherwise: Node


@dataclass(eq=False)
class Subscripted(Node):
    """`name[subscripts]`, and on the left of a statement a bare name too."""

    name: Name
    subscripts: list[Node]


@dataclass(eq=False)
class Call(Node):
    name: Name
    arguments: list[Node]


@dataclass(eq=False)
class Keyword(Node):
    name: Name
    value: Node


@dataclass(eq=False)
class Range(Node):
    name: Name
    start: Node
    stop: Node


@dataclass(eq=False)
class Filtered(Node):
    item: Node
    condition: Node


@dataclass(eq=False)
class Reducer(Node):
    name: Name
    items: list[Node]
    arguments: list[Node]


@dataclass(eq=False)
class Declaration(Node):
    """A parameter with its default, or an array with its fill value."""

    name: Name
    type: Name
    extents: list[Node]
    value: Node | None


@dataclass(eq=False)
class Direction(Node):
    name: Name
    backwards: bool


@dataclass(eq=False)
class Assignment(Node):
    """A definition (`=`, `:=`) or an update (`+=`, `-=`, `*=`, `max=`, `min=`)."""

    reducer: Name | None
    target: Subscripted
    operator: str
    value: Node
    ranges: list[Range]
    filter: Node | None
    scan: list[Direction]


@dataclass(eq=False)
class Unpacking(Node):
    targets: list[Name]
    value: Node


@dataclass(eq=False)
class For(Node):
    direction: Direction
    start: Node
    stop: Node
    condition: Node | None
    body: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Function(Node):
    """A `def`, or a `const`, which has None for its parameters."""

    name: Name
    parameters: list[Name] | None
    body: Node
    slopes: list[Node] = field(default_factory=list)  # after `deriv`

    @cached_property
    def may_be_arrays(self) -> frozenset[str]:
        """The names that it subscripts, or passes on as they are."""
        nodes = list(self.walk())
        passed = (one for node in nodes if isinstance(node, Call) for one in node.arguments if isinstance(one, Name))
        return frozenset(one.text for one in (*passed, *(node.name for node in nodes if isinstance(node, Subscripted))))


@dataclass(eq=False)
class Table(Node):
    """`[a, b]`, as the value of a `const`."""

    items: list[Node]


@dataclass(eq=False)
class Import(Node):
    module: Name
    originals: list[Name]
    aliases: list[Name]  # one for each, if only the same

    @property
    def names(self) -> list[tuple[Name, Name]]:
        return list(zip(self.originals, self.aliases, strict=True))


@dataclass(eq=False)
class Docstring(Node):
    text: str


@dataclass(eq=False)
class Broken(Node):
    """A line with a syntax error, and the names that it may have been meant to define."""

    names: list[str]
    runs_on: bool  # an open bracket or string may have swallowed later lines


@dataclass(eq=False)
class ResultType(Node):
    """`name: type`, or `name: like(argument)`."""

    name: Name
    type: Name
    argument: Name | None


@dataclass(eq=False)
class Kernel(Node):
    name: Name
    parameters: list[Declaration]
    results: list[Name]
    body: list[Node] = field(default_factory=list)
    result_types: list[ResultType] = field(default_factory=list)


def lines_in(block: Iterable[Node]) -> Iterator[Node]:
    """In order, those inside loops included."""
    for line in block:
        yield line
        if isinstance(line, For):
            yield from lines_in(line.body)


def targets_of(line: Node) -> list[Name]:
    """The names that the line itself declares, defines or writes."""
    match line:
        case Declaration() | Function():
            return [line.name]
        case Assignment():
            return [line.target.name]
    return line.targets if isinstance(line, Unpacking) else []
