"""Stores the reducers that overlapping windows share, before gathering shifts them.

    dx[i + k] += f(sum[q](x[i + q])) * w[k]         shared[i] = f(sum[q](x[i + q]));  dx[i + k] += shared[i] * w[k]

Once gathered, the sum would be `sum[q](x[i - k + q])`, which looks like another value for each `k`.

Precondition: the part is small enough to store, and its reads are in bounds under those conditions that speak of its
own indices alone. It moves whole, and is read only where it was evaluated before.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tkc.ir import build
from tkc.ir.nodes import Define, Expr, Kernel, Reduce, Update
from tkc.ir.safety import is_safe
from tkc.ir.scopes import Names
from tkc.ir.storage import tabulated
from tkc.ir.walk import holds_reducer, with_children


def with_shared_stored(update: Update, kernel: Kernel, names: Names) -> tuple[list[Define], Update]:
    if all(len(subscript.free) < 2 for subscript in update.subscripts):
        return [], update
    store = _Store(update, kernel, names)
    conditions: list[Expr] = []
    for condition in build.conjuncts(update.condition):
        conditions.append(store.reading(condition, conditions))
    value = store.reading(update.value, conditions)
    return store.definitions, replace(update, condition=build.all_of(conditions), value=value)


@dataclass
class _Store:
    update: Update
    kernel: Kernel
    names: Names
    definitions: list[Define] = field(default_factory=list)
    done: dict[Expr, Expr] = field(default_factory=dict)

    def reading(self, root: Expr, conditions: list[Expr]) -> Expr:
        """`root`, computed where `conditions` hold, with its largest shared parts read from arrays."""

        def visit(node: Expr) -> Expr:
            if holds_reducer(node) and node not in self.done:
                if stored := self.stored(node, conditions):
                    self.done[node] = stored
                elif not isinstance(node, Reduce):
                    self.done[node] = with_children(node, [visit(child) for child in node.children])
            return self.done.get(node, node)

        return visit(root)

    def stored(self, node: Expr, conditions: list[Expr]) -> Expr | None:
        windows = [subscript.free for subscript in self.update.subscripts if len(subscript.free) > 1]
        if not any(window & node.free and window - node.free for window in windows):
            return None
        if not isinstance(node, Reduce) and any(window <= node.free for window in windows):
            return None  # a smaller part will do
        loops = tuple(loop for loop in self.update.loops if loop.index in node.free)
        known = build.all_of(condition for condition in conditions if condition.free <= node.free)
        value, stem = build.select(known, node, build.const(0, node.type)), f"{self.update.array.name}_shared"
        if not is_safe(value, loops) or not (table := tabulated(value, loops, stem, self.kernel, self.names)):
            return None
        self.definitions.append(table[0])
        return table[1]
