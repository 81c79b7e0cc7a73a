"""Integer expressions as polynomials, which gives them a normal form.

    (N - 1) + 1 + (2 * i + 1) // 2          i + N

Precondition: only integers are touched. Sums and products hold when they wrap too, but `//`, `%`, `min` and `max` take
integers to be unbounded, so the caller must know that their operands do not overflow; see overflow.py.
"""

from __future__ import annotations

from functools import lru_cache, reduce
from hashlib import blake2b

from tkc.ir import build
from tkc.ir.nodes import Apply, Const, Expr, Index, Read, Size
from tkc.ir.types import INT
from tkc.ir.walk import per_node

# A product of atoms, in order, and a sum of such products with non-zero coefficients. An atom is any
# expression that is not a sum or a product. Polynomials are shared, and never changed in place.
_Monomial = tuple[Expr, ...]
Polynomial = dict[_Monomial, int]

LARGEST_PRODUCT = 256  # terms; a larger one stays an atom
_HIGHEST_DEGREE = 8


@lru_cache(maxsize=4096)
def simplify_int(expr: Expr) -> Expr:
    """The normal form of an integer expression: `(N - 1) + 1` is `N`. Other types are returned as they are."""
    return as_expression(as_polynomial(expr)) if expr.type == INT else expr


@per_node
def sort_key(node: Expr) -> tuple[int, str]:
    """A sort key that is the same in every run: indices, sizes, then the rest by height."""
    if isinstance(node, Index | Size):
        return int(isinstance(node, Size)), node.name
    below = [sort_key(child) for child in node.children]
    label = node.array.name if isinstance(node, Read) else getattr(node, "op", getattr(node, "value", ""))
    digest = blake2b(repr((label, below)).encode(), digest_size=8).hexdigest()
    return max((height for height, _ in below), default=1) + 1, digest


def constant(value: int) -> Polynomial:
    return {(): value} if value else {}


def plus(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def scaled(a: Polynomial, factor: int) -> Polynomial:
    return plus({}, a, factor)


def minus(a: Polynomial, b: Polynomial, less: int = 0) -> Polynomial:
    """`a - b - less`."""
    return plus(plus(a, b, -1), constant(-less))


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right, key=sort_key)) if left and right else left + right
            total[monomial] = total.get(monomial, 0) + x * y
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


@lru_cache(maxsize=1 << 14)
def as_polynomial(expr: Expr) -> Polynomial:
    if isinstance(expr, Const):
        return constant(int(expr.value.real))
    if not isinstance(expr, Apply) or expr.args[0].type != INT:
        return {(expr,): 1}
    first, last = as_polynomial(expr.args[0]), as_polynomial(expr.args[-1])
    match expr.op:
        case "add" | "sub":
            return plus(first, last, 1 if expr.op == "add" else -1)
        case "neg":
            return minus({}, first)
        case "mul" | "mulz" if _is_small([first, last]):
            return times(first, last)
        case "powi" if (exponent := last.get((), 0)) <= _HIGHEST_DEGREE and _is_small([first] * exponent):
            return reduce(times, [first] * exponent, constant(1))
        case "floordiv" | "mod" if not any(last) and last.get((), 0) > 0:
            return _divided(expr.op, first, last[()])
        case "min" | "max":
            return _extreme(expr)
    atom = build.apply(expr.op, *map(simplify_int, expr.args))
    return {(atom,): 1} if isinstance(atom, Apply) and atom.op == expr.op else as_polynomial(atom)


def _is_small(factors: list[Polynomial]) -> bool:
    terms, degree, largest = 1, 0, 1
    for factor in factors:
        terms *= len(factor)
        degree += max(map(len, factor), default=0)
        largest *= max(map(abs, factor.values()), default=0)
    return terms <= LARGEST_PRODUCT and degree <= _HIGHEST_DEGREE and largest < 2**63


def _divided(op: str, dividend: Polynomial, divisor: int) -> Polynomial:
    """`//` or `%` by a positive literal, with the multiples of it taken out."""
    whole = {m: c // divisor for m, c in dividend.items() if (c % divisor == 0 or not m) and c // divisor}
    rest = plus(dividend, whole, -divisor)
    if not any(rest):
        return whole if op == "floordiv" else rest
    atom: Polynomial = {(build.apply(op, as_expression(rest), divisor),): 1}
    return plus(whole, atom) if op == "floordiv" else atom


def _extreme(expr: Apply) -> Polynomial:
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
        offset = as_polynomial(operand).get((), 0)
        varying = as_expression(minus(as_polynomial(operand), {}, offset))
        best[varying] = (min if expr.op == "min" else max)(offset, best.get(varying, offset))
    ordered = sorted(best, key=lambda varying: (varying is build.ZERO, sort_key(varying)))
    kept = [plus(as_polynomial(varying), constant(best[varying])) for varying in ordered]
    if len(kept) == 1:
        return kept[0]
    return {(reduce(lambda a, b: build.apply(expr.op, a, b), map(as_expression, kept)),): 1}


def as_expression(polynomial: Polynomial) -> Expr:
    """Added terms first, then subtracted ones, then the literal; which leads if nothing else is added."""
    literal = polynomial.get((), 0)
    terms = sorted(
        ((monomial, factor) for monomial, factor in polynomial.items() if monomial),
        key=lambda term: (term[1] < 0, -len(term[0]), [sort_key(atom) for atom in term[0]]),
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


def split(polynomial: Polynomial, atom: Expr) -> tuple[Polynomial, Polynomial]:
    """`slope` and `rest`, where the polynomial is `slope * atom + rest`."""
    slope, rest = {}, {}
    for monomial, factor in polynomial.items():
        if atom in monomial:
            at = monomial.index(atom)
            slope[monomial[:at] + monomial[at + 1 :]] = factor
        else:
            rest[monomial] = factor
    return slope, rest


def with_value(polynomial: Polynomial, atom: Expr, value: Polynomial) -> Polynomial:
    slope, rest = split(polynomial, atom)
    return plus(rest, times(slope, value)) if slope else polynomial
