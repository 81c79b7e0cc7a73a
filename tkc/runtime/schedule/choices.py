"""The choices of the planner that `tkc tune` may overrule, and the keys under which it keeps them.

A tuned choice is only the label of one of the options that the planner itself offers for a nest. So it cannot make a
plan wrong, and one that fits no option changes nothing.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from ..graph.nodes import Axis, BinderInfo, Buffer, LoadInfo, Nest, Node, graph_nodes
from ..sizes.symbolic import nominal

Option = TypeVar("Option")


class Choice:
    """`others` gives the options beside the usual one, by label. It is called only if they are needed."""

    def __init__(self, name: str, nest: Nest, usual: Any, others: Callable[[], Mapping[str, Any]]) -> None:
        self.name, self.nest, self.usual, self.others = name, nest, usual, others

    @cached_property
    def key(self) -> str:
        """Equal in every process for one choice in one computation, throughout a class of sizes."""
        return hashlib.sha256(repr((self.name, nest_structure(self.nest))).encode()).hexdigest()[:16]


class Choices:
    """The labels that were tuned for one device, by key."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self.labels = labels

    def pick(self, choice: Choice) -> Any:
        label = self.labels.get(choice.key)
        return choice.usual if label is None else choice.others().get(label, choice.usual)


def labelled(options: Iterable[Option], describe: Callable[[Option], str]) -> dict[str, Option]:
    """Options that are described alike are numbered."""
    found, seen = dict[str, Option](), Counter[str]()
    for option in options:
        seen[label := describe(option)] += 1
        found[label if seen[label] == 1 else f"{label} ({seen[label]})"] = option
    return found


def nest_structure(nest: Nest) -> list[Any]:
    """All that schedules depend on, with the nominal sizes, and without names."""
    numbers: dict[Node | Buffer, int] = {}

    def number(part: Node | Buffer) -> int:
        return numbers.setdefault(part, len(numbers))

    def detail_of(node: Node) -> Any:
        if isinstance(node, Axis):
            return node.kind, node.exact, nominal(node.extent)
        if isinstance(node.detail, LoadInfo | BinderInfo):
            memory = node.buffer and (number(node.buffer), node.buffer.aligned, nominal(node.buffer.nbytes))
            return memory, [(number(axis), nominal(axis.extent)) for axis in node.axes], node.volatile
        return nominal(node.low) if node.op == "size" else node.literal if node.op == "const" else None

    nodes = graph_nodes([*nest.outer, *nest.effects])
    return [(number(node), node.op, node.dtype, detail_of(node), *map(number, node.args)) for node in nodes]
