"""Takes out of an integer division the terms that cannot change its quotient.

    (64 * s + k) // 128  ->  s // 2        (64 * s + k) % 128  ->  s % 2 * 64 + k        for k in 0:64

Precondition: the dividend cannot wrap around, and the terms that leave lie between 0 and a common factor of the divisor
and all the other terms.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .arithmetic import compute
from .nodes import Node, constant, is_known
from .rewrite import transform
from .terms import linear_terms, sum_of


def with_divisions_simplified(roots: Sequence[Node]) -> tuple[Node, ...]:
    return transform(roots, simplified_division)


def combined(terms: Mapping[Node, int], offset: int) -> Node:
    return sum_of([*(compute("mul", part, multiple) for part, multiple in terms.items()), constant(offset)])


def simplified_division(node: Node) -> Node:
    if node.op not in ("quotient", "remainder") or not is_known(node.right) or node.left.magnitude >= 2**62:
        return node
    linear, divisor = linear_terms(node.left), node.right.low
    offset, terms = linear.get(None, 0), {part: multiple for part, multiple in linear.items() if part is not None}
    for unit in sorted({math.gcd(multiple, divisor) for multiple in terms.values()} - {1}, reverse=True):
        low = combined({part: n for part, n in terms.items() if n % unit}, offset % unit)
        if 0 <= low.low <= low.high < unit:
            high = combined({part: n // unit for part, n in terms.items() if n % unit == 0}, offset // unit)
            if node.op == "quotient":
                return compute("floordiv", high, divisor // unit)
            return (
                low
                if unit == divisor
                else compute("add", compute("mul", compute("mod", high, divisor // unit), unit), low)
            )
    return node
