"""Integer expressions in canonical form, and a small prover of inequalities between them.

Integers are taken to be unbounded: a caller must not rely on a proof where they may overflow.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from hashlib import blake2b

from tkc.ir import build
from tkc.ir.nodes import Apply, Const, Expr, Index, Loop, Read, Reduce, Select, Size
from tkc.ir.primitives import FOLDING_GUARDS
from tkc.ir.types import BOOL, INT
from tkc.ir.walk import per_node

# A product of atoms, in order, and a sum of such products with non-zero coefficients. An atom is any
# expression that is not a sum or a product. Polynomials are shared, and never changed in place.
_Monomial = tuple[Expr, ...]
_Polynomial = dict[_Monomial, int]

_LARGEST_PRODUCT = 256  # terms; a larger one stays an atom
_HIGHEST_DEGREE = 8
_PROOF_STEPS = 200


@dataclass(frozen=True)
class Affine:
    """`sum(coefficient * index) + constant`, where the coefficients and the constant are free of indices and data."""

    terms: dict[Index, Expr]
    constant: Expr


def as_affine(expr: Expr) -> Affine | None:
    """The canonical form, with the indices in order of name and no zero coefficient, if `expr` has one."""
    if expr.type != INT or not is_static(expr):
        return None
    parts: dict[Index | None, _Polynomial] = {}
    for monomial, factor in _polynomial(expr).items():
        varying = [atom for atom in monomial if atom.free]
        index = varying[0] if varying else None
        if len(varying) > 1 or not (index is None or isinstance(index, Index)):
            return None
        parts.setdefault(index, {})[tuple(atom for atom in monomial if atom is not index)] = factor
    indices = sorted((index for index in parts if index), key=lambda index: index.name)
    return Affine({index: _expression(parts[index]) for index in indices}, _expression(parts.get(None, {})))


@lru_cache(maxsize=4096)
def simplify_int(expr: Expr) -> Expr:
    """The normal form of an integer expression: `(N - 1) + 1` is `N`. Other types are returned as they are."""
    return _expression(_polynomial(expr)) if expr.type == INT else expr


def is_nonnegative(
    expr: Expr, loops: Sequence[Loop] = (), facts: Iterable[Expr] = (), extents: Iterable[Expr] = ()
) -> bool:
    """Whether `expr >= 0` is certain inside `loops` (outermost first), given true `facts` and `extents` >= 0."""
    goal = _polynomial(expr)
    if not any(goal):
        return goal.get((), 0) >= 0
    known = []
    for loop in loops:
        index, start, stop = _polynomial(loop.index), _polynomial(loop.start), _polynomial(loop.stop)
        known += [_minus(index, start), _minus(stop, index, 1), _minus(stop, start, 1)]
    known += [_polynomial(extent) for extent in extents]
    known += [bound for fact in facts for bound in _inequalities(fact, True)]
    return _Prover(loops).proves(goal, known)


def exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """`q` with `dividend == q * divisor`, if the divisor is one product that divides every term."""
    if len(terms := _polynomial(divisor)) != 1:
        return None
    [(atoms, factor)], quotient = terms.items(), _polynomial(dividend)
    for atom in atoms:
        quotient, rest = _split(quotient, atom)
        if rest:
            return None
    if any(coefficient % factor for coefficient in quotient.values()):
        return None
    return _expression({monomial: coefficient // factor for monomial, coefficient in quotient.items()})


@per_node
def is_static(expr: Expr) -> bool:
    """Whether the value follows from sizes and indices alone, with no array, reducer or floating point."""
    return not isinstance(expr, Read | Reduce) and not expr.type.is_float and all(map(is_static, expr.children))


@per_node
def _order(node: Expr) -> tuple[int, str]:
    """A sort key that is the same in every run: indices, sizes, then the rest by height."""
    if isinstance(node, Index | Size):
        return int(isinstance(node, Size)), node.name
    below = [_order(child) for child in node.children]
    label = node.array.name if isinstance(node, Read) else getattr(node, "op", getattr(node, "value", ""))
    digest = blake2b(repr((label, below)).encode(), digest_size=8).hexdigest()
    return max((height for height, _ in below), default=1) + 1, digest


def _constant(value: int) -> _Polynomial:
    return {(): value} if value else {}


def _plus(a: _Polynomial, b: _Polynomial, factor: int = 1) -> _Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def _minus(a: _Polynomial, b: _Polynomial, less: int = 0) -> _Polynomial:
    return _plus(_plus(a, b, -1), _constant(-less))


def _times(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    total: _Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right, key=_order)) if left and right else left + right
            total[monomial] = total.get(monomial, 0) + x * y
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


@lru_cache(maxsize=1 << 14)
def _polynomial(expr: Expr) -> _Polynomial:
    if isinstance(expr, Const):
        return _constant(int(expr.value.real))
    if not isinstance(expr, Apply) or expr.args[0].type != INT:
        return {(expr,): 1}
    first, last = _polynomial(expr.args[0]), _polynomial(expr.args[-1])
    match expr.op:
        case "add" | "sub":
            return _plus(first, last, 1 if expr.op == "add" else -1)
        case "neg":
            return _minus({}, first)
        case "mul" | "mulz" if _is_small([first, last]):
            return _times(first, last)
        case "powi" if (exponent := last.get((), 0)) <= _HIGHEST_DEGREE and _is_small([first] * exponent):
            return reduce(_times, [first] * exponent, _constant(1))
        case "floordiv" | "mod" if not any(last) and last.get((), 0) > 0:
            return _divided(expr.op, first, last[()])
        case "min" | "max":
            return _extreme(expr)
    atom = build.apply(expr.op, *map(simplify_int, expr.args))
    return {(atom,): 1} if isinstance(atom, Apply) and atom.op == expr.op else _polynomial(atom)


def _is_small(factors: list[_Polynomial]) -> bool:
    terms, degree, largest = 1, 0, 1
    for factor in factors:
        terms *= len(factor)
        degree += max(map(len, factor), default=0)
        largest *= max(map(abs, factor.values()), default=0)
    return terms <= _LARGEST_PRODUCT and degree <= _HIGHEST_DEGREE and largest < 2**63


def _divided(op: str, dividend: _Polynomial, divisor: int) -> _Polynomial:
    """`//` or `%` by a positive literal, with the multiples of it taken out."""
    whole = {m: c // divisor for m, c in dividend.items() if (c % divisor == 0 or not m) and c // divisor}
    rest = _plus(dividend, whole, -divisor)
    if not any(rest):
        return whole if op == "floordiv" else rest
    atom: _Polynomial = {(build.apply(op, _expression(rest), divisor),): 1}
    return _plus(whole, atom) if op == "floordiv" else atom


def _extreme(expr: Apply) -> _Polynomial:
    """Nested `min` or `max` as one ordered chain, without operands that lose to another by a literal."""
    operands: list[Expr] = []
    pending = [simplify_int(arg) for arg in expr.args]
    while pending:
        operand = pending.pop()
        if isinstance(operand, Apply) and operand.op == expr.op:
            pending += operand.args
        else:
            operands.append(operand)
    best: dict[Expr, int] = {}
    for operand in operands:
        offset = _polynomial(operand).get((), 0)
        varying = _expression(_minus(_polynomial(operand), {}, offset))
        best[varying] = (min if expr.op == "min" else max)(offset, best.get(varying, offset))
    ordered = sorted(best, key=lambda varying: (varying is build.ZERO, _order(varying)))
    kept = [_plus(_polynomial(varying), _constant(best[varying])) for varying in ordered]
    if len(kept) == 1:
        return kept[0]
    return {(reduce(lambda a, b: build.apply(expr.op, a, b), map(_expression, kept)),): 1}


def _expression(polynomial: _Polynomial) -> Expr:
    """Added terms first, then subtracted ones, then the literal; which leads if nothing else is added."""
    literal = polynomial.get((), 0)
    terms = sorted(
        ((monomial, factor) for monomial, factor in polynomial.items() if monomial),
        key=lambda term: (term[1] < 0, -len(term[0]), [_order(atom) for atom in term[0]]),
    )
    terms.insert(0 if literal > 0 and terms and terms[0][1] < 0 else len(terms), ((), literal))
    total: Expr = build.ZERO
    for monomial, factor in terms:
        indices_last = sorted(monomial, key=lambda atom: isinstance(atom, Index))
        product: Expr = reduce(build.mul, indices_last, build.expr(abs(factor)))
        if factor < 0:
            total = build.apply("neg", product) if total is build.ZERO else build.sub(total, product)
        else:
            total = build.add(total, product)
    return total


def _inequalities(fact: Expr, holds: bool) -> list[_Polynomial]:
    """Polynomials that are non-negative if `fact` has the value `holds`."""
    if isinstance(fact, Select):
        if holds and fact.otherwise is build.FALSE:
            return _inequalities(fact.condition, True) + _inequalities(fact.then, True)
        if not holds and fact.then is build.TRUE:
            return _inequalities(fact.condition, False) + _inequalities(fact.otherwise, False)
    if not isinstance(fact, Apply):
        return []
    if fact.op == "not":
        return _inequalities(fact.args[0], not holds)
    if len(fact.args) != 2 or fact.args[0].type != INT:
        return []
    a, b = map(_polynomial, fact.args[::-1] if fact.op in ("lt", "le") else fact.args)
    if fact.op in ("eq", "ne"):
        return [_minus(a, b), _minus(b, a)] if holds == (fact.op == "eq") else []
    strict = fact.op in ("lt", "gt")
    return [_minus(a, b, strict) if holds else _minus(b, a, not strict)]


def _split(polynomial: _Polynomial, atom: Expr) -> tuple[_Polynomial, _Polynomial]:
    """`slope` and `rest`, where the polynomial is `slope * atom + rest`."""
    slope, rest = {}, {}
    for monomial, factor in polynomial.items():
        if atom in monomial:
            at = monomial.index(atom)
            slope[monomial[:at] + monomial[at + 1 :]] = factor
        else:
            rest[monomial] = factor
    return slope, rest


def _replaced(polynomial: _Polynomial, atom: Expr, value: _Polynomial) -> _Polynomial:
    slope, rest = _split(polynomial, atom)
    return _plus(rest, _times(slope, value)) if slope else polynomial


class _Prover:
    """Eliminates the innermost atom of the goal by one of its bounds, and so on down to a literal."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        self.depth = {loop.index: depth for depth, loop in enumerate(loops, 1)}
        self.steps = _PROOF_STEPS

    def proves(self, goal: _Polynomial, known: list[_Polynomial]) -> bool:
        if not any(goal) and goal.get((), 0) >= 0:
            return True
        if any(fact and not any(fact) and fact[()] < 0 for fact in known):
            return True  # this case cannot arise
        self.steps -= 1
        if not any(goal) or self.steps < 0 or len(goal) > _LARGEST_PRODUCT:
            return False
        if any(not any(slack := _minus(goal, fact)) and slack.get((), 0) >= 0 for fact in known):
            return True
        atom = max((atom for monomial in goal for atom in monomial), key=self.innermost)
        return self.by_bounds(goal, atom, known) or self.by_cases(goal, atom, known)

    def innermost(self, atom: Expr) -> tuple[int, tuple[int, str]]:
        return max((self.depth.get(index, 0) for index in atom.free), default=-1), _order(atom)

    def by_bounds(self, goal: _Polynomial, atom: Expr, known: list[_Polynomial]) -> bool:
        slope, _ = _split(goal, atom)
        sign = next((sign for sign in (1, -1) if self.proves(_plus({}, slope, sign), known)), 0)
        for fact in self.bounds(atom, known) + known:
            scale, _ = _split(fact, atom)
            if not scale:
                continue
            others = [other for other in known if other is not fact]
            if scale == slope and self.proves(_minus(goal, fact), others):
                return True
            scale = _plus({}, scale, sign)
            if sign and self.proves(_minus(scale, {}, 1), others):
                # The goal is an integer, so scale * goal > -scale is enough.
                left = _plus(_times(scale, goal), _times(slope, fact), -sign)
                if (scale != _constant(1) or _plus({}, slope, sign) != scale) and self.proves(
                    _minus(_plus(left, scale), {}, 1), others
                ):
                    return True
        return False

    def by_cases(self, goal: _Polynomial, atom: Expr, known: list[_Polynomial]) -> bool:
        if isinstance(atom, Select):
            cases = [
                (_polynomial(atom.then), _inequalities(atom.condition, True)),
                (_polynomial(atom.otherwise), _inequalities(atom.condition, False)),
            ]
        elif isinstance(atom, Apply) and atom.op in ("min", "max"):
            a, b = map(_polynomial, atom.args)
            lead = _plus({}, _minus(a, b), 1 if atom.op == "max" else -1)
            cases = [(a, [lead]), (b, [_minus({}, lead, 1)])]
        else:
            return False
        return all(
            self.proves(_replaced(goal, atom, value), [_replaced(fact, atom, value) for fact in known] + given)
            for value, given in cases
        )

    def bounds(self, atom: Expr, known: list[_Polynomial]) -> list[_Polynomial]:
        """What an operation guarantees of its result, as non-negative polynomials."""
        if not isinstance(atom, Apply):
            return []
        result: _Polynomial = {(atom,): 1}
        if atom.op == "cast":
            return [result, _minus(_constant(1), result)] if atom.args[0].type == BOOL else []
        args = [_polynomial(arg) for arg in atom.args]
        first, last = args[0], args[-1]
        if atom.op in ("min", "max"):
            return [_minus(arg, result) if atom.op == "min" else _minus(result, arg) for arg in args]
        if atom.op == "clip":
            ordered = self.proves(_minus(last, args[1]), known)
            return [_minus(last, result), *([_minus(result, args[1])] if ordered else [])]
        if atom.op == "relu" or (atom.op == "abs" and is_static(atom)):
            return [result, _minus(result, first)]
        if atom.op not in ("floordiv", "mod", *FOLDING_GUARDS):
            return []
        if self.proves(_minus(last, {}, 1), known):
            remainder = _minus(first, _times(last, result)) if atom.op == "floordiv" else result
            return [remainder, _minus(last, remainder, 1)]
        if atom.op not in FOLDING_GUARDS and self.proves(last, known) and self.proves(first, known):
            return [result, _minus(first, result)]
        return []
