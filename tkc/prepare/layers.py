"""Keeps a hidden layer from the value for the gradients, in the calls where it is small and costly.

    y[n, o] = sum[k](v[o, k] * tanh(sum[d](x[n, d] * w[k, d])))     y_sum[n, k] = sum[d](x[n, d] * w[k, d])
                                                                    y[n, o] = sum[k](v[o, k] * tanh(y_sum[n, k]))

Its shape could outgrow the arguments, so the usual program computes it again in the gradients.

Precondition: a layer is an inner sum over a product of arrays, or a sum of such. Somewhere the kernel needs all of it,
under sums alone: a filter or a minimum leaves the gradients only a part. Storing a link of a chain of products fixes
the chain's order, so that must be its bottleneck. A layer moves as in `hoist.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar, NamedTuple

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.canonical import canonical
from tkc.ir.footprints import entries, total_entries
from tkc.ir.nodes import Apply, Const, Define, Expr, Index, Kernel, Loop, Reduce, Select, Update
from tkc.ir.scopes import is_rectangular, step_count
from tkc.ir.storage import is_storable, is_within
from tkc.ir.walk import holds_checked_read, loops_of, nodes, reachable
from tkc.prepare.hoist import Context, Hoister


@dataclass(frozen=True)
class Keeping:
    """A kernel that stores its layers, and the counts by which a call chooses between it and the original."""

    test: ClassVar[str] = "keeps"
    variant: ClassVar[str] = "kept"
    summary: ClassVar[str] = "Keeps the hidden layers for the gradients, if they are small and costly."

    kernel: Kernel
    entries: Expr  # of the layers
    terms: Expr  # of their sums
    given: Expr  # the entries of the arguments and the results
    slack: Expr  # negative if a link of a chain is over half as wide as what lies on either side


class _Place(NamedTuple):
    node: Expr
    loops: tuple[Loop, ...]
    chained: tuple[Loop, ...] = ()  # those of the sums in whose terms it is a mere factor
    beside: frozenset[frozenset[Index]] = frozenset()  # the indices of their other factors


class _Layer(NamedTuple):
    node: Reduce
    shape: tuple[Expr, ...]
    slack: Expr | None  # None for the end of a chain, which the gradients do not read


def keep_layers(kernel: Kernel, expand: Callable[[Kernel], Kernel]) -> Keeping | None:
    """`expand` inlines the large temporaries. Of layers that hold one another, only the smallest are kept."""
    if not all(isinstance(step, Define | Update) for step in kernel.statements):
        return None
    found = _layers_of(expand(kernel))
    unread = {one.shape for one in found if one.slack is None}  # their twins would have to leave a loop that they share
    found = [one for one in found if one.shape not in unread]
    small = [one for one in found if not any(_is_smaller(other.shape, one.shape) for other in found)]
    if not (kept := {canonical(layer.node): layer for layer in small}):
        return None
    roomy = expand(replace(kernel, stored_shapes=tuple(dict.fromkeys(layer.shape for layer in small))))
    unnamed = (canonical(layer.node) for layer in _layers_of(roomy) if layer.shape in roomy.stored_shapes)
    return Keeping(
        replace(roomy, statements=tuple(_LayerHoister(roomy, unnamed).hoisted(roomy.statements))),
        _folded("add", (entries(layer.shape) for layer in kept.values())),
        _folded("add", (build.mul(entries(layer.shape), _depth(layer.node, kernel)) for layer in kept.values())),
        total_entries((*kernel.arguments, *kernel.results)),
        _folded("min", dict.fromkeys(layer.slack for layer in small if layer.slack is not None)),
    )


def _folded(op: str, numbers: Iterable[Expr]) -> Expr:
    return simplify_int(reduce(partial(build.apply, op), numbers))


def _is_smaller(shape: Sequence[Expr], other: Sequence[Expr]) -> bool:
    return is_within(shape, other) and not is_within(other, shape)


def _steps(loops: Iterable[Loop], kernel: Kernel) -> Expr:
    return entries([step_count(loop, kernel) for loop in loops])


def _layers_of(kernel: Kernel) -> list[_Layer]:
    statements = (step for step in kernel.statements if isinstance(step, Define | Update))
    return [layer for statement in statements for layer in _layers_in(statement, kernel)]


def _layers_in(statement: Define | Update, kernel: Kernel) -> Iterator[_Layer]:
    outer, is_update = loops_of(statement), isinstance(statement, Update)
    if isinstance(statement, Update) and (statement.condition is not build.TRUE or statement.op != "sum"):
        return
    for node, loops, chained, beside in reachable([_Place(statement.value, outer, outer * is_update)], _needed_whole):
        if not isinstance(node, Reduce) or not _is_layer(node) or not all(map(is_rectangular, loops)):
            continue
        own, others = ([loop for loop in loops if (loop.index in node.free) == side] for side in (True, False))
        shape = tuple(step_count(loop, kernel) for loop in own)
        is_stored = set(own) <= set(outer) and is_storable(shape, kernel)
        if is_stored or sum(not isinstance(extent, Const) for extent in shape) < 2:
            continue
        links = [loop for loop in chained if loop in own]
        if not links or any(node.free <= free for free in beside):
            yield _Layer(node, shape, build.ZERO)
        elif not others:
            yield _Layer(node, shape, None)
        else:
            side = build.apply("min", _depth(node, kernel), _steps(others, kernel))
            yield _Layer(node, shape, build.sub(side, build.mul(2, _steps(links, kernel))))


def _needed_whole(place: _Place) -> Iterator[_Place]:
    node, loops, chained, beside = place
    if isinstance(node, Reduce):
        if node.op == "sum" and node.condition is build.TRUE:
            yield _Place(node.body, (*loops, *node.loops), (*chained, *node.loops), beside)
    elif isinstance(node, Apply) and node.op in ("mul", "div"):
        for factor, other in (node.args, node.args[::-1]):
            yield _Place(factor, loops, chained, beside | {other.free})
    elif isinstance(node, Apply) and node.op in ("add", "sub", "neg", "cast"):
        yield from (place._replace(node=child) for child in node.args)
    else:
        yield from (
            _Place(child, loops) for child in (node.children[:1] if isinstance(node, Select) else node.children)
        )


def _is_layer(node: Reduce) -> bool:
    sums = [part for part in nodes(node) if isinstance(part, Reduce)]
    is_plain = all(one.op == "sum" and one.type.is_float and all(map(is_rectangular, one.loops)) for one in sums)
    return is_plain and not holds_checked_read(node) and any(map(_is_product, sums))


def _is_product(node: Reduce) -> bool:
    """Whether it may be long, and has two factors that are each shared along an index of the other."""
    if all(isinstance(simplify_int(build.sub(loop.stop, loop.start)), Const) for loop in node.loops):
        return False
    products = (part for part in nodes(node.body) if isinstance(part, Apply) and part.op == "mul")
    pairs = ((part.args[0].free & node.free, part.args[1].free & node.free) for part in products)
    return any(left - right and right - left for left, right in pairs)


def _depth(node: Reduce, kernel: Kernel) -> Expr:
    """The terms of one entry, with those of the sums that only this entry needs."""
    below = (part for part in nodes(node.body) if isinstance(part, Reduce) and node.free <= part.free)
    inner = max(below, key=lambda one: len(one.free), default=None)
    return build.mul(_steps(node.loops, kernel), _steps(inner.loops if inner else (), kernel))


class _LayerHoister(Hoister):
    stores_terms = True

    def __init__(self, kernel: Kernel, layers: Iterable[Expr]) -> None:
        """The layers are in canonical names."""
        super().__init__(kernel, kernel.names)
        self.layers, self.met = set(layers), set[Expr]()

    def _below(self, node: Expr, context: Context) -> Expr:
        result = super()._below(node, context)
        self.met.update([result] if isinstance(node, Reduce) and canonical(node) in self.layers else [])
        return result

    def _reducer_to_store(self, node: Expr) -> Reduce | None:
        return node if isinstance(node, Reduce) and node in self.met else None
