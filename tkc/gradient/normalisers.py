"""The derivative of a sum by what scales all its terms alike follows from the sum, with no pass over the terms.

    y[i] = sum[j](exp(s[i, j] - t[i]) * v[j])
    dt[i] = -sum[j](dy[i] * exp(s[i, j] - t[i]) * v[j])         dt[i] = -dy[i] * y[i]

Precondition: `t` is real, is the same for all terms, and occurs once in the term, as a divisor or subtracted in an
exponent. Then only the cotangent leaves a sum that the value has already taken. It is read at the statement's own
indices, so it is in bounds even where the sum has no terms; the sum is then 0, which cancels an infinite `1 / t`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Define, Expr, Read, Reduce
from tkc.ir.types import Kind
from tkc.ir.walk import arrays_in

_MOST_FACTORS = 16


def normalisers(statement: Define) -> dict[Read, list[Expr]]:
    """Each `t` of `sum(exp(s - t) * v)` or `sum(v / t)`, with the factors of minus the derivative by it."""
    total, result = statement.value, build.read(statement.array, statement.indices)
    if not isinstance(total, Reduce) or total.op != "sum" or total.type != result.type:
        return {}
    extents: dict[object, object] = dict(zip(statement.indices, statement.array.shape, strict=True))
    found: dict[Read, list[Expr]] = {}
    uses: Counter[Array] = Counter()
    for factor, divides in _factors(total.body, _MOST_FACTORS):
        parts: list[Expr]
        match factor:
            case Read() if divides:
                found[factor], parts = [build.apply("div", 1, factor), result], [factor]
            case Apply(op="exp", args=(Apply(op="sub", args=(score, Read() as shift)),)) if not divides:
                found[shift], parts = [result], [score, shift]
            case _:
                parts = [factor]
        uses.update(array for part in parts for array in arrays_in(part))
    return {
        read: factors
        for read, factors in found.items()
        if uses[read.array] == 1 and read.type == total.type and read.type.kind is not Kind.COMPLEX
        # Such a read is in bounds even where the sum has no terms.
        if not read.checked and tuple(extents.get(one) for one in read.subscripts) == read.array.shape
    }


def _factors(term: Expr, room: int) -> Iterator[tuple[Expr, bool]]:
    """At most `room` factors of the term, each with whether it is a divisor."""
    if room < 2 or not isinstance(term, Apply) or term.op not in ("mul", "div"):
        yield term, False
        return
    yield from _factors(term.args[0], room // 2)
    yield from _factors(term.args[1], room // 2) if term.op == "mul" else [(term.args[1], True)]
