"""Spells `logsumexp` as a shift, which is its largest term, plus a rest, and keeps the two apart in sums.

    z = logsumexp[j](x[j])          z_shift = stop_gradient(max[j](x[j]))
    y[i] = exp(x[i] - z)            z_rest = log(sum[j](exp(subz(x[j], z_shift))))
                                    y[i] = exp((x[i] - z_shift) - z_rest)

Rounding `z` would lose the rest, which is at most the logarithm of the number of terms, beside a large shift. A
`logaddexp` of a logsumexp is one too.

Precondition: only a sum with a logsumexp among its addends is regrouped. A rest is so small
that adding it last can neither overflow nor cancel more than the rounding of `z` does. It is infinite only where `z` is
`-inf`, and the shift is then 0. No product is fused with the addition of a shift, so a term minus itself is exactly 0.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import takewhile
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.nodes import (
    Apply,
    Array,
    Const,
    Define,
    Expr,
    Index,
    Kernel,
    Read,
    Reduce,
    Scan,
    Select,
    Statement,
    Update,
    leaves,
)
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.types import Kind, wider
from tkc.ir.walk import (
    expressions,
    inputs_of,
    map_expressions,
    nodes,
    per_node,
    replaced,
    rewrite,
    with_children,
)
from tkc.prepare.inline import as_ordered

_MOST_ADDENDS = 32  # of a sum that is searched for a logsumexp's own term
_LARGEST_SCALE = 2.0**16  # of a literal factor that is applied to the shift and the rest apart


class Parts(NamedTuple):
    """A value as `shift + rest`. Without a rest it is an ordinary value."""

    shift: Expr
    rest: Expr | None = None

    @property
    def whole(self) -> Expr:
        return self.shift if self.rest is None else _plus(self.shift, self.rest)


class StoredParts(NamedTuple):
    """The arrays that hold a value's parts, and what it was written as."""

    shift: Array
    rest: Array
    written: Expr


class _Addend(NamedTuple):
    sign: int
    value: Expr
    path: tuple[int, ...]  # of operands, from the root of its sum


def stored_parts(statement: Define, names: Names) -> StoredParts:
    array = statement.array
    shift, rest = (names.array(f"{array.name}_{role}", array.type, array.shape) for role in Parts._fields)
    return StoredParts(shift, rest, statement.value)


def split_logsumexps(kernel: Kernel, given: Mapping[Array, StoredParts] | None = None) -> Kernel:
    """`given` has the arrays whose parts are arguments, and which no statement writes, or else are results."""
    roots = (root for statement in leaves(kernel.statements) for root in expressions(statement))
    if not given and not any(map(_is_logsumexp, nodes(*roots))):
        return kernel
    splitter = _Splitter(Names(kernel), given or {})
    choices = [splitter.spellings(statement) for statement in leaves(kernel.statements)]
    live = set(kernel.results)
    kept: list[Statement] = []
    for plain, in_parts in reversed(choices):
        chosen = in_parts if any(part.array in live for part in in_parts if part.array != plain.array) else [plain]
        for statement in reversed(chosen):
            if statement.array in live or statement.array == plain.array:
                live.update(inputs_of(statement))
                kept.append(statement)
    return replace(kernel, statements=tuple(reversed(kept)))


def scores_among(found: Sequence[Expr]) -> list[Reduce]:
    """The reducers in the terms of a logsumexp, whether that is split or not."""
    terms = [node.body for node in found if isinstance(node, Reduce) and node.op == "logsumexp"]
    terms += [node.args[0] for node in found if isinstance(node, Apply) and node.op == "subz"]
    return [node for node in nodes(*terms) if isinstance(node, Reduce)]


def order_terms(kernel: Kernel) -> Kernel:
    """Gives the same bits, wherever they are recomputed, to the sums and products that a logsumexp's terms still hold.

    A term is off by its last bits times its size, and a weight by the exponential of that, unless the shift is too.
    """
    found = list(nodes(*(root for statement in leaves(kernel.statements) for root in expressions(statement))))
    outlines = set(map(_outline, scores_among(found)))
    compared = {_outline(node) for node in found if isinstance(node, Reduce) and node.ordered == "compared"}

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or _outline(node) not in outlines:
            return node
        return as_ordered(node, "compared" if _outline(node) in compared else "stable")

    if not outlines:
        return kernel
    statements = (
        map_expressions(statement, lambda root: rewrite(root, rule)) for statement in leaves(kernel.statements)
    )
    return replace(kernel, statements=tuple(statements))


def finite_total(total: Expr) -> Expr:
    """A logsumexp to subtract from its terms: where they are all `-inf` it is 0, and so is each weight."""
    return build.select(build.apply("ne", total, -math.inf), total, 0)


def total_in(node: Expr) -> Reduce | None:
    """The inverse of `finite_total`."""
    if isinstance(node, Select) and isinstance(total := node.then, Reduce) and total.op == "logsumexp":
        return total if node is finite_total(total) else None
    return None


def _is_logsumexp(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.op == "logsumexp"


def _is_sum(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in ("add", "sub", "neg") and node.type.is_float


def _negated(value: Expr) -> Expr:
    return build.apply("neg", value)


def _plus(a: Expr, b: Expr) -> Expr:
    for kept, other in ((a, b), (b, a)):
        if isinstance(other, Apply) and other.op == "neg":
            return build.sub(kept, other.args[0])
    return build.add(a, b)


def _unfused_plus(a: Expr, b: Expr) -> Expr:
    """A difference is never fused with a product, so each side keeps the bits that it has as a term."""
    return build.sub(b, a.args[0]) if isinstance(a, Apply) and a.op == "neg" else build.sub(a, _negated(b))


def _addends(node: Expr, sign: int = 1, path: tuple[int, ...] = ()) -> Iterator[_Addend]:
    if not _is_sum(node):
        yield _Addend(sign, node, path)
        return
    assert isinstance(node, Apply)
    for place, operand in enumerate(node.args):
        is_negated = node.op == "neg" or (node.op == "sub" and place == 1)
        yield from _addends(operand, -sign if is_negated else sign, (*path, place))


@per_node
def _length(node: Expr) -> int:
    return sum(map(_length, node.children)) if _is_sum(node) else 1


def _few_addends(node: Expr) -> list[_Addend]:
    """The addends of a short sum. A long one counts as having none, since it is too costly to search."""
    return list(_addends(node)) if _length(node) <= _MOST_ADDENDS else []


def _nearness(first: _Addend, second: _Addend) -> int:
    """The number of brackets that hold both."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first.path, second.path)))


def _with_addends(node: Expr, new: Mapping[tuple[int, ...], Expr | None], path: tuple[int, ...] = ()) -> Expr | None:
    """The sum, grouped as before, with other addends at those paths. None stands for no addend."""
    if path in new or not _is_sum(node):
        return new.get(path, node)
    assert isinstance(node, Apply)
    operands = [_with_addends(operand, new, (*path, place)) for place, operand in enumerate(node.args)]
    left = [operand for operand in operands if operand is not None]
    if len(left) == len(operands):
        return build.apply(node.op, *left)
    if not left:
        return None
    return _negated(left[0]) if node.op == "sub" and operands[0] is None else left[0]


def _carried_operands(node: Expr) -> tuple[Expr, ...]:
    """The operands whose shifts and rests give the node's own."""
    if node.type.kind is not Kind.REAL:
        return ()
    match node:
        case Select():
            return node.then, node.otherwise
        case Apply(op="add" | "sub" | "neg" | "stop_gradient" | "logaddexp"):
            return node.args
        case Apply(op="cast", args=(operand,)) if (
            wider(operand.type.precision, node.type.precision) is node.type.precision
        ):
            return node.args
        case (
            Apply(op="mul" | "div", args=(operand, Const() as scale))
            | Apply(op="mul", args=(Const() as scale, operand))
        ) if 1 / _LARGEST_SCALE <= abs(scale.value) <= _LARGEST_SCALE:
            return (operand,)
    return ()


@per_node
def _outline(node: Expr) -> Expr:
    """The node without subscripts and ranges, which differ between a term and its use outside the reducer."""
    if isinstance(node, Read):
        return Read(node.array, ())
    if isinstance(node, Index):
        return Index("")
    if isinstance(node, Reduce):
        return Apply(node.op, (_outline(node.body),), node.type)
    children = tuple(map(_outline, node.children))
    if isinstance(node, Apply):
        return Apply(node.op, children if node.op != "mul" else tuple(sorted(children, key=id)), node.type)
    return Select(*children) if isinstance(node, Select) else node


class _Match(NamedTuple):
    """A logsumexp in a sum that also has its term, with the other sign."""

    total: Expr
    logsumexp: _Addend
    sign: int  # -1 if that addend holds minus a logsumexp
    term: Expr  # grouped as in the reducer
    paths: list[tuple[int, ...]]  # to the term's addends


class _Splitter:
    def __init__(self, names: Names, given: Mapping[Array, StoredParts]) -> None:
        self.names, self.given = names, given
        self.stored: dict[Array, StoredParts] = dict(given)
        self.scanned: dict[Array, StoredParts] = {}
        self.sums: dict[Array, Expr] = {}  # each a sum of constants and of arrays of its own shape
        self.written: dict[Array, Expr] = {}  # the addends that those arrays hold
        self.done: dict[Expr, Parts] = {}
        self.wholes: dict[Expr, Expr] = {}

    def spellings(self, original: Statement) -> tuple[Statement, list[Statement]]:
        """The statement for readers of its value alone, and those that also store its parts, if it has any."""
        statement = self.as_definition(original) if isinstance(original, Update) else original
        plain = map_expressions(statement, self.whole)
        plain = statement if plain == original else unshadowed(plain)
        if isinstance(statement, Update) or self.parts(statement.value).rest is None:
            return plain, []
        if isinstance(statement, Scan):
            return plain, [plain, *map(unshadowed, self.after_scan(statement))]
        addends = _few_addends(statement.value)
        in_parts = self.by_addends(statement, addends) if len(addends) > 1 else self.by_parts(statement)
        return plain, list(map(unshadowed, in_parts))

    def as_definition(self, update: Update) -> Statement:
        """`y[i] -= z`, which adds once to each entry, as the sum that it is, if that has a logsumexp in it."""
        indices = tuple(index for index in update.subscripts if isinstance(index, Index))
        is_entrywise = len(set(indices)) == len(update.subscripts) and update.condition is build.TRUE
        if update.op != "sum" or not is_entrywise or set(update.loops) != set(build.loops_over(update.array, indices)):
            return update
        operands = build.read(update.previous, indices), update.value
        if all(self.parts(operand).rest is None for operand in operands):
            return update
        return Define(update.array, indices, build.cast(_plus(*operands), update.array.type))

    def by_parts(self, statement: Define) -> list[Statement]:
        array, indices = statement.array, statement.indices
        shift, rest = self.parts(statement.value)
        assert rest is not None
        if array not in self.stored:
            self.stored[array] = stored_parts(statement, self.names)
        stored = self.stored[array]
        reads = Parts(build.read(stored.shift, indices), build.read(stored.rest, indices))
        return [
            Define(stored.shift, indices, shift),
            Define(stored.rest, indices, replaced(rest, {shift: reads.shift}) if shift.children else rest),
            replace(statement, value=reads.whole),
        ]

    def after_scan(self, scan: Scan) -> list[Statement]:
        """A scan's steps read rounded values, so its parts are computed again, for readers of its own terms only."""
        *statements, _ = self.by_parts(Define(scan.array, scan.indices, scan.value))
        self.scanned[scan.array] = self.stored.pop(scan.array)
        return statements

    def by_addends(self, statement: Define, addends: Sequence[_Addend]) -> list[Statement]:
        """Stores each addend, since a reader may cancel any one, as `x[i] - t` does the shift in `t = z - log(N)`."""
        array, indices = statement.array, statement.indices
        statements: list[Statement] = []
        reads: dict[tuple[int, ...], Expr | None] = {}
        for _, value, path in (addend for addend in addends if not isinstance(addend.value, Const)):
            own = Define(self.names.array(f"{array.name}_addend", value.type, array.shape), indices, value)
            self.written[own.array], reads[path] = value, build.read(own.array, indices)
            is_split = self.parts(value).rest is not None
            statements += self.by_parts(own) if is_split else [replace(own, value=self.whole(value))]
        self.sums[array] = total = _with_addends(statement.value, reads) or build.ZERO
        return [*statements, replace(statement, value=self.whole(total))]

    def opened(self, node: Expr) -> Expr:
        """A read of a sum as a sum of reads."""
        if not isinstance(node, Read) or node.array not in self.sums:
            return node
        total = self.sums[node.array]
        return rewrite(total, lambda one: replace(node, array=one.array) if isinstance(one, Read) else one)

    def whole(self, node: Expr) -> Expr:
        if node not in self.wholes:
            is_given = isinstance(node, Read) and node.array in self.given
            if is_given or _is_logsumexp(total_in(node) or node) or (_is_sum(node) and len(node.children) == 2):
                self.wholes[node] = self.parts(node).whole
            else:
                self.wholes[node] = with_children(node, [self.whole(child) for child in node.children])
        return self.wholes[node]

    def parts(self, node: Expr) -> Parts:
        if node not in self.done:
            self.done[node] = self.split(node)
        return self.done[node]

    def split(self, node: Expr) -> Parts:
        if isinstance(node, Reduce) and node.op == "logsumexp":
            return self.split_reducer(node)
        if total := total_in(node):
            return self.split_reducer(total, is_finite=True)
        if isinstance(node, Read) and node.array in self.sums:
            return self.parts(self.opened(node))
        if isinstance(node, Read) and node.array in self.stored:
            return self.read_parts(node, self.stored[node.array])
        operands = {operand: self.parts(operand) for operand in _carried_operands(node)}
        if _is_sum(node) and (regrouped := self.regrouped(node)):
            return regrouped if node.type.kind is Kind.REAL else Parts(regrouped.whole)
        if all(parts.rest is None for parts in operands.values()):
            return Parts(with_children(node, [self.whole(child) for child in node.children]))
        if isinstance(node, Apply) and node.op in ("add", "sub"):
            first, second = (operands[operand] for operand in node.args)
            return _added(first, second if node.op == "add" else _opposite(second))
        if isinstance(node, Apply) and node.op == "logaddexp":
            terms = [operands[operand] for operand in node.args]
            shift = _shift_for(build.apply("max", *(term.whole for term in terms)))
            return Parts(shift, build.apply("logaddexp", *(_gap(term, shift) for term in terms)))
        shifts = [operands[child].shift if child in operands else self.whole(child) for child in node.children]
        zero = build.const(0, node.type)
        rests = [operands[child].rest or zero if child in operands else self.whole(child) for child in node.children]
        return Parts(with_children(node, shifts), with_children(node, rests))

    def read_parts(self, read: Read, stored: StoredParts) -> Parts:
        at = tuple(map(self.whole, read.subscripts))
        return Parts(build.read(stored.shift, at, read.checked), build.read(stored.rest, at, read.checked))

    def split_reducer(self, node: Reduce, is_finite: bool = False) -> Parts:
        """A `finite_total` needs no branch, whose condition would become a filter of its gradient's sums."""
        term = self.parts(node.body)
        loops = tuple(replace(one, start=self.whole(one.start), stop=self.whole(one.stop)) for one in node.loops)
        condition = self.whole(node.condition)
        shift = _shift_for(build.reduce("max", loops, term.whole, condition))
        total = build.reduce("sum", loops, build.apply("exp", _gap(term, shift)), condition, ordered=node.ordered)
        if is_finite and isinstance(shift, Select):
            total = build.add(total, build.select(shift.condition, 0, 1))
        return Parts(shift, build.apply("log", total))

    def as_written(self, node: Expr) -> Expr:
        """The addend that a read of one stands for."""
        return self.written.get(node.array, node) if isinstance(node, Read) else node

    def term_of(self, node: Expr) -> tuple[int, Expr] | None:
        """If the node is a logsumexp or its negative: the sign and the term."""
        if isinstance(node, Reduce) and node.op == "logsumexp":
            return 1, node.body
        if isinstance(node, Read) and (stored := self.stored.get(node.array) or self.scanned.get(node.array)):
            return self.term_of(stored.written)
        if isinstance(node, Apply) and node.op == "neg" and (found := self.term_of(node.args[0])):
            return -found[0], found[1]
        if isinstance(node, Select):
            return self.term_of(node.then) or self.term_of(node.otherwise)
        return self.term_of(node.args[0]) if isinstance(node, Apply) and node.op == "stop_gradient" else None

    def regrouped(self, total: Expr) -> Parts | None:
        """A sum that has a logsumexp and its own term, with their difference first: `x - z + b` is `(x + b) - z`.

        Nothing large is left in that difference, so its parts need not stay apart.
        """
        addends = _few_addends(total)
        versions = [total] + [
            _with_addends(total, {path: self.opened(value)}) or total
            for _, value, path in addends
            if isinstance(value, Read) and value.array in self.sums
        ]
        matches = (match for version in versions for match in self.matches(version))
        if not (match := max(matches, key=lambda match: len(match.paths), default=None)):
            return None
        own, other = self.parts(match.term), self.parts(value := match.logsumexp.value)
        if isinstance(value, Read) and value.array in self.scanned:
            other = self.read_parts(value, self.scanned[value.array])
        gap = _added(own, _opposite(other) if match.sign > 0 else other).whole
        gap = gap if match.sign * match.logsumexp.sign < 0 else _reversed(gap)
        others = _with_addends(match.total, dict.fromkeys([match.logsumexp.path, *match.paths]))
        return Parts(gap) if others is None else _added(Parts(gap), self.parts(others))

    def matches(self, total: Expr) -> Iterator[_Match]:
        addends = _few_addends(total)
        for logsumexp in addends:
            if not (found := self.term_of(logsumexp.value)):
                continue
            sign, term = found
            unused = sorted(addends, key=partial(_nearness, logsumexp), reverse=True)[1:]
            chosen: dict[tuple[int, ...], _Addend] = {}
            for wanted in (wanted_addends := _few_addends(term)):
                key = -sign * logsumexp.sign * wanted.sign, _outline(wanted.value)
                if alike := [one for one in unused if (one.sign, _outline(self.as_written(one.value))) == key]:
                    chosen[wanted.path] = alike[0]
                    unused.remove(alike[0])
            if chosen and len(chosen) == len(wanted_addends):
                own = _with_addends(term, {path: addend.value for path, addend in chosen.items()})
                yield _Match(total, logsumexp, sign, own or term, [addend.path for addend in chosen.values()])


def _shift_for(largest: Expr) -> Expr:
    peak = build.apply("stop_gradient", largest)
    return build.select(build.apply("ne", peak, -math.inf), peak, 0)


def _gap(term: Parts, shift: Expr) -> Expr:
    gap = build.apply("subz", term.whole, shift)  # so that infinite terms have a weight of 1 each
    if term.rest is None:
        return gap
    return build.select(build.apply("isfinite", shift), _plus(build.sub(term.shift, shift), term.rest), gap)


def _opposite(parts: Parts) -> Parts:
    return Parts(_negated(parts.shift), parts.rest and _negated(parts.rest))


def _reversed(gap: Expr) -> Expr:
    """Minus a difference, with 0 and not -0 where its sides are equal."""
    return build.sub(*gap.args[::-1]) if isinstance(gap, Apply) and gap.op == "sub" else _negated(gap)


def _added(first: Parts, second: Parts) -> Parts:
    rests = [parts.rest for parts in (first, second) if parts.rest is not None]
    if not rests:
        return Parts(_plus(first.shift, second.shift))
    return Parts(_unfused_plus(first.shift, second.shift), reduce(_plus, rests))
