"""Finds a complex matrix product again in the two real sums that tracing has made of it.

    sum[k](p * u - q * v), sum[k](p * v + q * u)  ->  sum[k]((p + i q) * (u + i v))

Precondition: both sums have the same axes and filter, and just these four factors with these signs, up to conjugates.
"""

from __future__ import annotations

from ...graph.arithmetic import compute
from ...graph.nodes import Node, differ_only_in_term, graph_nodes
from .gemm import Contraction, as_contraction

SignedTerms = dict[tuple[Node, Node], int]  # pairs of factors, and the sign of their product


def signed_terms(half: Node, like: Contraction) -> SignedTerms:
    terms: SignedTerms = {}
    for term in half.term.args:
        factors = [factor.operand if factor.op == "neg" else factor for factor in term.args]
        for left, right in (factors, factors[::-1]) if term.op == "mul" else ():
            if (left.free, right.free) == (like.left[0].free, like.right[0].free):
                terms[left, right] = (-1) ** sum(factor.op == "neg" for factor in term.args)
    return terms


def signed(sign: int, value: Node) -> Node:
    return value if sign > 0 else compute("neg", value)


def as_complex_product(real: Node, imaginary: Node) -> tuple[list[Node], Contraction] | None:
    """`real` is a sum of two products. It must be p u - q v, and `imaginary` p v + q u, for (p + i q) (u + i v)."""
    is_alike = imaginary.op == "sum" and differ_only_in_term(imaginary, real)
    like = as_contraction(real.term.left, real.axes)
    if not is_alike or imaginary.term.op != "add" or imaginary.volatile or not like:
        return None
    first, second = signed_terms(real, like), signed_terms(imaginary, like)
    if len(first) != 2:
        return None
    (p, u), (q, v) = first
    if second.keys() != {(p, v), (q, u)} or first[p, u] * first[q, v] == second[p, v] * second[q, u]:
        return None
    if not any(node.op == "load" and node.buffer.is_complex for node in graph_nodes([p, u])):
        return None
    left = [signed(first[p, u], p), signed(second[q, u], q)]
    right = [u, signed(first[p, u] * second[p, v], v)]
    return [real, imaginary], like._replace(left=left, right=right)
