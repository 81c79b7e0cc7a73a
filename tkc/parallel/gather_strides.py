"""Strides that are too long to gather.

The gather for `dx[wrap(S * i)] += g[i]` tries every position that the subscript steps over, so it
costs S times as much as the scatter. Where S is no literal, only the call can choose between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.nodes import Apply, Const, Expr, Update
from tkc.ir.primitives import FOLDING_GUARDS
from tkc.ir.scopes import Names, guarded, is_rectangular, length
from tkc.ir.walk import nodes, replaced
from tkc.parallel.gather_ranges import Prover

_FOLDS = ("mod", *FOLDING_GUARDS)
_LONGEST_STRIDE = 64


def _folded_products(update: Update) -> Iterator[tuple[Expr, Apply]]:
    """Each `stride * part` in a position that is folded back onto an axis, with that position."""
    for fold in nodes(*map(simplify_int, update.subscripts)):
        if isinstance(fold, Apply) and fold.op in _FOLDS:
            for node in nodes(fold.args[0]):
                if isinstance(node, Apply) and node.op == "mul" and node.free and not node.args[0].free:
                    yield fold.args[0], node


def is_hash(update: Update) -> bool:
    """Whether a stride is a long literal."""
    strides = (product.args[0] for _, product in _folded_products(update))
    return any(isinstance(stride, Const) and abs(stride.value) > _LONGEST_STRIDE for stride in strides)


def split_by_stride(update: Update, prover: Prover, names: Names) -> tuple[Update, Update | None]:
    """The update to gather and, if its strides may be long, a scatter that follows and takes over its steps then."""
    tests: dict[Expr, None] = {}
    products: list[Apply] = []
    for position, product in _folded_products(update):
        stride, part = product.args
        # The other indices fill the gaps that the stride leaves.
        window = (loop for loop in update.loops if loop.index in position.free - part.free and is_rectangular(loop))
        longest = reduce(build.mul, map(length, window), build.expr(_LONGEST_STRIDE))
        is_short = build.within(stride, build.apply("neg", longest), longest)
        if not isinstance(stride, Const) and not prover.proves(is_short, update.loops):
            tests[is_short] = None
            products.append(product)
    if not products:
        return update, None
    are_short = build.all_of(tests)
    # The condition alone would not do: sums are hoisted out of conditions, and temporaries are as long as the span.
    harmless: dict[Expr, Expr] = {}
    for product in products:  # inner ones first, so each is named as it looks once they are replaced
        stride, part = product.args[0], replaced(product.args[1], harmless)
        harmless[build.mul(stride, part)] = build.mul(build.select(are_short, stride, 1), part)
    near = replace(
        update,
        array=names.array(f"{update.array.name}_near", update.array.type, update.array.shape),
        subscripts=tuple(replaced(simplify_int(subscript), harmless) for subscript in update.subscripts),
        condition=build.all_of([are_short, update.condition]),
    )
    first, *others = update.loops
    far = replace(update, previous=near.array, loops=(guarded(first, build.apply("not", are_short)), *others))
    return near, far
