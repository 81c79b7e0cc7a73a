"""Second derivatives, as the tangent of a first one, with care at poles.

In a first derivative any zero cancels an infinity. In a second that would give finite and wrong numbers: at `x = 0`,
`exp(-sqrt(x**2)**2)` would get 0 for -2. So here a zero cancels only if it stays 0 along the tangent, as a zero
tangent, an untaken branch or a mask does. A zero that *moves* meets the infinity as in plain arithmetic, and gives NaN.

    mulz(t, slope)    becomes    t * slope if moves(operand) and (slope != 0 or moves(slope)) else 0

Expressions that are sure to have no pole keep the cheaper rule, which gives the same for them. A zero that
moves still cancels the slope of a continuous factor; see continuity.py.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from tkc.gradient.continuity import Continuity
from tkc.gradient.linear import Gate, Linear, Scale, Step, is_harmless
from tkc.gradient.min_max import at_argmin, pinned_loops
from tkc.gradient.poles import Poles
from tkc.gradient.rules import partials
from tkc.gradient.tangents import TangentSweep
from tkc.ir import build, nodes
from tkc.ir.nodes import Apply, Array, Define, Expr, For, Kernel, Read, Reduce, Select, Statement, Update, leaves
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.types import Kind
from tkc.ir.versions import Versions
from tkc.ir.walk import map_statements, reads_data

_LINEAR = ("add", "sub", "subz", "neg", "cast", "conj", "real", "imag", "complex")


def hessian_products(
    adjoint: Kernel, names: Names, directions: Mapping[Array, Array], products: Sequence[Array]
) -> list[nodes.Step]:
    """Statements that write to `products` the tangents of the results, where some arguments have these directions."""
    sweep = SecondSweep(names, tangents=dict(directions))
    if adjoint.states:
        sweep.interleave(adjoint.statements)
    else:
        for statement in leaves(adjoint.statements):
            sweep.differentiate(statement)
    for result, product in zip(adjoint.results, products, strict=True):
        change, axes = sweep.tangent_or_zeros(result), names.axes(product)
        sweep.statements.append(Define(product, axes, build.read(change, axes)))
    steps = list(map_statements(sweep.statements, unshadowed))
    if not adjoint.states:
        return steps
    versions = Versions(names, adjoint.arrays)  # the adjoint's own steps are among them, and need other names
    versions.add(*steps)
    return versions.steps


@dataclass
class SecondSweep(TangentSweep):
    poles: Poles = field(default_factory=Poles)

    def __post_init__(self) -> None:
        self.motion = _Motion(self.names, self.statements, slopes=self)
        self.continuity = Continuity(self.poles)

    def differentiate(self, statement: Statement) -> None:
        self.poles.learn(statement)
        self.continuity.learn(statement)
        self.motion.differentiate(statement)
        super().differentiate(statement)

    def enter(self, loop: For) -> list[TangentSweep]:
        self.poles.enter(loop)
        self.motion.curved.update(array for carry in loop.carries for array in (carry.entry, carry.final))
        return [self.motion, self]

    def of_node(self, node: Expr, done: dict[Expr, Linear]) -> Linear | None:
        if not (isinstance(node, Apply) and node.op in ("mul", "mulz") and all(arg in done for arg in node.args)):
            return super().of_node(node, done)
        terms = {}
        for a, b in (node.args, node.args[::-1]):
            is_flat = [build.apply("eq", b, 0), build.apply("isfinite", done[b].value)]
            cancels = _all([self.continuity.at_a_root(a), *is_flat])
            terms[a] = replace(done[a], value=build.select(cancels, 0, done[a].value))
        return super().of_node(node, terms)

    def pushed(self, node: Expr, operand: Expr, steps: Sequence[Step], term: Linear) -> Linear:
        factors = [step.factor for step in steps if isinstance(step, Scale)]
        if not self.poles.within(node) or all(map(is_harmless, factors)):
            return super().pushed(node, operand, steps, term)
        for step in reversed(steps):
            term = Linear(build.mul(term.value, step.factor)) if isinstance(step, Scale) else step.push(term)
        is_live = _all([self.motion.moves(operand), *map(self.motion.is_live, factors)])
        return Linear(build.select(is_live, term.value, 0), tainted=True)


@dataclass(kw_only=True)
class _Motion(TangentSweep):
    """Finds what moves along the tangent, at any order. In place of a tangent an array gets marks, 0 where it rests.

    What is linear in the arguments needs none: it moves where its tangent is not 0. So a point stays at distance 0
    from itself.
    """

    slopes: TangentSweep
    curved: set[Array] = field(default_factory=set)  # the arrays that are not linear in the arguments
    moving: dict[Expr, Expr] = field(default_factory=dict)
    linear: dict[Expr, bool] = field(default_factory=dict)

    def like(self, array: Array, suffix: str = "") -> Array:
        return self.names.array(f"{array.name}_moves{suffix}", array.type.with_kind(Kind.REAL), array.shape)

    def declare(self, array: Array) -> Array:
        self.moving.clear()  # a scan's reads of itself were taken to rest
        return super().declare(array)

    def tangent_or_zeros(self, array: Array) -> Array:
        """An argument has no marks yet."""
        axes = self.names.axes(array)
        if array not in self.tangents and (marks := self.of(build.read(array, axes))):
            self.statements.append(own := Define(self.like(array), axes, marks.value))
            return own.array
        return super().tangent_or_zeros(array)

    def differentiate(self, statement: Statement) -> None:
        if not (isinstance(statement, Define) and self.is_linear(statement.value)):
            self.curved.add(statement.array)
        super().differentiate(statement)

    def differentiate_update(self, update: Update, change: Linear | None) -> None:
        """A product moves if a factor does."""
        super().differentiate_update(replace(update, op="sum") if update.op == "prod" else update, change)

    def of(self, root: Expr) -> Linear | None:
        moves = self.moves(root)
        return None if moves is build.FALSE else Linear(_mark(moves, root))

    def is_live(self, factor: Expr) -> Expr:
        """False for a zero that stays 0."""
        return _any([build.apply("ne", factor, 0), self.moves(factor)])

    def moves(self, node: Expr) -> Expr:
        if node not in self.moving:
            self.moving[node] = self._moves(node) if node.type.is_float and reads_data(node) else build.FALSE
        return self.moving[node]

    def _moves(self, node: Expr) -> Expr:
        if self.is_linear(node):
            change = self.slopes.of(node)
            return build.apply("ne", change.value, 0) if change else build.FALSE
        match node:
            case Read() if node.array in self.tangents:
                return build.apply("ne", build.read(self.tangents[node.array], node.subscripts, node.checked), 0)
            case Apply(op="mul" | "mulz", args=(a, b)):
                return _any([_all([self.moves(a), self.is_live(b)]), _all([self.moves(b), self.is_live(a)])])
            case Apply(op="div", args=(a, b)):
                return _any([self.moves(a), _all([self.moves(b), self.is_live(a)])])
            case Apply(op="abs", args=(a,)) if a.type.kind is Kind.REAL:  # a kink, with slope 0
                return _all([build.apply("ne", a, 0), self.moves(a)])
            case Apply(op="sub", args=(Read() as a, Read() as b)) if a.array == b.array:
                apart = _any(build.apply("ne", *pair) for pair in zip(a.subscripts, b.subscripts, strict=True))
                return _all([apart, _any([self.moves(a), self.moves(b)])])
            case Apply():
                return _any(
                    _all([*(step.condition for step in steps if isinstance(step, Gate)), self.moves(operand)])
                    for operand, steps in partials(node)
                )
            case Select():
                return build.select(node.condition, self.moves(node.then), self.moves(node.otherwise))
            case Reduce(op="min" | "max"):
                return at_argmin(pinned_loops(node), self.moves(node.body), False)
            case Reduce() if (term := self.moves(node.body)) is not build.FALSE:
                return build.apply("ne", build.reduce("sum", node.loops, _mark(term, node), node.condition), 0)
        return build.FALSE

    def is_linear(self, node: Expr) -> bool:
        """Whether the node is linear in the arguments, but for a constant term."""
        if node not in self.linear:
            self.linear[node] = not (node.type.is_float and reads_data(node)) or self._is_linear(node)
        return self.linear[node]

    def _is_linear(self, node: Expr) -> bool:
        match node:
            case Read():
                return node.array not in self.curved
            case Apply(op="mul" | "div", args=(a, b)) if not reads_data(b):
                return self.is_linear(a)
            case Apply(op="mul", args=(a, b)) if not reads_data(a):
                return self.is_linear(b)
            case Apply(op=op) if op in _LINEAR:
                return all(map(self.is_linear, node.args))
            case Select() | Reduce(op="sum"):
                return all(map(self.is_linear, node.children))
        return False


def _mark(moves: Expr, node: Expr) -> Expr:
    return build.select(moves, build.const(1, node.type.with_kind(Kind.REAL)), 0)


def _any(conditions: Iterable[Expr]) -> Expr:
    return reduce(build.either, dict.fromkeys(conditions), build.expr(False))


def _all(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: build.select(a, b, False), dict.fromkeys(conditions), build.expr(True))
