"""Evaluates, between launches, an integer that is made of sizes and counters: a loop's bound, or a matrix's start."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from ..graph.arithmetic import INTEGER_FOLDS
from ..graph.nodes import COMPARE, Node, graph_nodes

OPERATIONS: dict[str, Callable[..., Any]] = {
    **INTEGER_FOLDS,
    **COMPARE,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, then, otherwise: then if condition else otherwise,
    "sqrt": math.sqrt,
}


def evaluator(root: Node, place_of: Callable[[Node], int]) -> Callable[[list[Any]], int]:
    """A function of a launch's table, in which `place_of` says where each counter and size lies."""
    nodes = list(graph_nodes([root]))
    numbers = {node: number for number, node in enumerate(nodes)}
    known = [node.literal if node.op == "const" else 0 for node in nodes]
    counters = [(numbers[node], place_of(node)) for node in nodes if node.op in ("counter", "size")]
    program = [(numbers[node], operation_of(node), [numbers[arg] for arg in node.args]) for node in nodes if node.args]
    if root.op == "const":
        return lambda table: known[-1]

    def evaluate(table: list[Any]) -> int:
        values = known[:]
        for number, place in counters:
            values[number] = table[place]
        for number, operation, operands in program:
            values[number] = operation(*[values[operand] for operand in operands])
        return values[-1]

    return evaluate


def operation_of(node: Node) -> Callable[..., Any]:
    return {"int64": int, "bool": bool}.get(node.dtype, float) if node.op == "cast" else OPERATIONS[node.op]
