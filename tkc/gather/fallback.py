"""Subscripts that can be gathered for some values of the sizes only, so that the call has to choose.

The gather for `dx[wrap(S * i)] += g[i]` tries every position that the subscript steps over, so it
costs S times as much as the scatter. And solving `i // S` or `min(i, S)` for `i` does arithmetic on S,
which may overflow.

    dx[wrap(S * i)] += g[i]             a gather if -64 <= S < 64, and then this scatter if not

Precondition: none. The two conditions are each other's negation, so every step is taken once.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import reduce

from tkc.gather.ranges import Prover
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.nodes import Apply, Const, Expr, Index, Kernel, Update, bounds_of
from tkc.ir.overflow import LARGEST, Magnitudes
from tkc.ir.primitives import FOLDING_GUARDS
from tkc.ir.scopes import Names, guarded, is_rectangular, length, outer_indices, unclamped
from tkc.ir.walk import is_static, nodes, replaced

_FOLDS = ("mod", *FOLDING_GUARDS)
_LONGEST_STRIDE, _LONGEST_DIVISOR = 64, 2**16
_BOUNDS = (2**30, 2**15, 2**7, 2**3)  # on `int` arguments; the first that leaves room is used
_ROOM = 2**33  # for a subscript where all indices and sizes are 1


def _folded_products(update: Update) -> Iterator[tuple[Expr, Apply]]:
    """Each position that is folded back onto an axis, with each `stride * part` in it; inner ones first."""
    for fold in nodes(*map(simplify_int, update.subscripts)):
        if isinstance(fold, Apply) and fold.op in _FOLDS:
            for node in nodes(fold.args[0]):
                if isinstance(node, Apply) and node.op == "mul" and node.free and not node.args[0].free:
                    yield fold.args[0], node


def _divisions(update: Update) -> list[Apply]:
    return [
        node for node in nodes(*update.subscripts) if isinstance(node, Apply) and node.op == "floordiv" and node.free
    ]


def has_long_literal(update: Update) -> bool:
    """Whether a stride or a divisor is too long to gather in any call, as in a hash."""
    strides = [(product.args[0], _LONGEST_STRIDE) for _, product in _folded_products(update)]
    divisors = [(division.args[1], _LONGEST_DIVISOR) for division in _divisions(update)]
    return any(isinstance(one, Const) and abs(one.value) > longest for one, longest in strides + divisors)


def _longest_for(indices: Container[Index], update: Update) -> Expr:
    """The longest gap that the steps of these indices pay for."""
    loops = (loop for loop in update.loops if loop.index in indices and is_rectangular(loop))
    return reduce(build.mul, map(length, loops), build.expr(_LONGEST_STRIDE))


def _stride_tests(update: Update, prover: Prover) -> dict[Apply, Expr]:
    """The folded products whose stride may be long, each with the condition that it is not."""
    tests = {}
    for position, product in _folded_products(update):
        stride, part = product.args
        is_short = _is_small(stride, _longest_for(position.free - part.free, update))
        if not isinstance(stride, Const) and not prover.proves(is_short, update.loops):
            tests[product] = is_short
    return tests


def _solved_for(update: Update) -> list[Expr]:
    """What a gather rearranges: the subscripts, and the bounds that tie their indices to others."""
    moving = frozenset().union(*(subscript.free for subscript in update.subscripts))
    tied = (loop for loop in update.loops if loop.index in moving and outer_indices(loop))
    return [*(one for one in update.subscripts if one.free), *(one for one in bounds_of(tied) if is_static(one))]


def _scalar_tests(update: Update, kernel: Kernel, prover: Prover) -> dict[Expr, Expr]:
    """The `int` arguments that may be too large for the gather, each with the condition that it is not."""
    unbounded = prover.scalars - {unclamped(extent) for array in kernel.arrays for extent in array.shape}
    limits = (one.condition for one in kernel.requirements if build.expr(LARGEST) in one.condition.children)
    tested = set(nodes(*limits))  # the call is refused where these overflow
    solved = _solved_for(update)
    scalars = [node for node in nodes(*solved) if node in unbounded and node not in tested]

    def leaves_room(bound: int) -> bool:
        magnitudes = Magnitudes((), set(), dict.fromkeys(scalars, bound))
        return all(magnitudes.magnitude(node) < _ROOM for node in solved)

    bound = build.expr(next(filter(leaves_room, _BOUNDS), 1))
    tests = {scalar: _is_small(scalar, bound) for scalar in scalars}
    for dividend, divisor in (division.args for division in _divisions(update)):
        for scalar in filter(unbounded.__contains__, nodes(divisor)):
            is_short = _is_small(divisor, _longest_for(dividend.free, update))
            tests[scalar] = build.all_of([tests.get(scalar, build.TRUE), is_short])
    return tests


def _is_small(value: Expr, bound: Expr) -> Expr:
    return build.within(value, build.apply("neg", bound), bound)


def split_at_the_call(update: Update, kernel: Kernel, prover: Prover, names: Names) -> tuple[Update, Update | None]:
    """The update to gather and, if some sizes do not suit that, a scatter that follows and has the steps for those."""
    scalars, products = _scalar_tests(update, kernel, prover), _stride_tests(update, prover)
    if not update.loops or not (scalars or products):
        return update, None
    suits = build.all_of([*scalars.values(), *products.values()])
    # The condition alone would not do: sums are hoisted out of conditions, and temporaries are as long as the span.
    harmless = {scalar: build.select(suits, scalar, 1) for scalar in scalars}
    for product in products:
        stride, part = (replaced(factor, harmless) for factor in product.args)  # as `replaced` will meet them
        harmless[build.mul(stride, part)] = build.mul(build.select(suits, product.args[0], 1), part)
    near = replace(
        update,
        array=names.array(f"{update.array.name}_near", update.array.type, update.array.shape),
        subscripts=tuple(replaced(simplify_int(subscript), harmless) for subscript in update.subscripts),
        condition=build.all_of([suits, update.condition]),
    )
    first, *others = update.loops
    far = replace(update, previous=near.array, loops=(guarded(first, build.apply("not", suits)), *others))
    return near, far
