"""Takes sums and products apart, and puts them together again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, reduce

from .arithmetic import compute
from .nodes import Node, constant, is_known, is_product

MOST_PARTS = 32  # at which taking apart stops, since a shared operand may double the list at each level


def taken_apart(node: Node, parts_of: Callable[[Node], list[Node] | None]) -> list[Node]:
    found: list[Node] = []
    pending = [node]
    while pending:
        node = pending.pop()
        if len(found) + len(pending) < MOST_PARTS and (parts := parts_of(node)):
            pending += parts[::-1]
        else:
            found.append(node)
    return found


def direct_factors(node: Node) -> list[Node] | None:
    """A sign counts as a factor, and a divisor as its reciprocal."""
    if is_product(node):
        return list(node.args)
    if node.op == "neg":
        return [constant(-1, node.dtype), node.operand]
    if node.op == "div" and node.left is not (one := constant(1, node.dtype)):
        return [node.left, compute("div", one, node.right)]
    return None


def factors_of(node: Node, opens: Callable[[Node], bool] = bool) -> list[Node]:
    """The factors of a float. Multiplied again they round differently, and may be NaN where a `mulz` gave 0."""
    return taken_apart(node, lambda node: direct_factors(node) if opens(node) else None)


def direct_addends(node: Node) -> list[Node] | None:
    if node.op == "neg" and (inner := direct_addends(node.operand)):
        return [compute("neg", part) for part in inner]
    return {"add": list(node.args), "sub": [node.left, compute("neg", node.right)]}[node.op] if is_sum(node) else None


def is_sum(node: Node) -> bool:
    return node.op in ("add", "sub")


def addends_of(node: Node, opens: Callable[[Node], bool] = bool) -> list[Node]:
    """The terms of a float, each with its sign."""
    return taken_apart(node, lambda node: direct_addends(node) if opens(node) else None)


def product_of(factors: Iterable[Node], op: str = "mul") -> Node:
    return reduce(partial(compute, op), factors, constant(1, "float32"))


def sum_of(addends: Iterable[Node]) -> Node:
    return reduce(partial(compute, "add"), addends)


def linear_terms(node: Node, scale: int = 1) -> dict[Node | None, int]:
    """An integer as multiples of other nodes. The constant has the key None, and a size counts as its number."""
    if is_known(node):
        return {None: scale * node.low}
    if node.op == "mul" and any(map(is_known, node.args)):
        known, other = node.args if is_known(node.left) else node.args[::-1]
        return linear_terms(other, scale * known.low)
    if not is_sum(node):
        return {node: scale}
    terms = linear_terms(node.left, scale)
    for part, multiple in linear_terms(node.right, scale if node.op == "add" else -scale).items():
        terms[part] = terms.get(part, 0) + multiple
    return terms
