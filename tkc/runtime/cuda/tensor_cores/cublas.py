"""Sends a product of halves to cuBLAS.

Precondition: the product is only stored, as a matrix, and is not stable. Neither factor is gathered, padded or
repeated under a mask, since that would take a copy here and is free in a tile.
"""

from __future__ import annotations

from ...graph.arithmetic import convert
from ...graph.build import load_node
from ...graph.nodes import TRUE, LoadInfo, Nest, Node, volume
from ...graph.rewrite import replaced
from ...passes.blas.gemm import as_matrix
from ...schedule.launches import Gemm, Matrix
from ...schedule.steps import StepList
from .operands import Group, contiguous_group, in_place, operand_of, unmasked
from .products import Product, as_read
from .stage import widened


def plan_with_cublas(steps: StepList, nest: Nest, product: Product, rows: Group, columns: Group, terms: Group) -> bool:
    """The nest has the raw product. Its first effect may also add to a `float32` array, and flags may follow."""
    dtype, (first, *flags), raw = steps.half_dtype, nest.effects, product.raw
    if not dtype or first.op == "set_flag" or any(flag.op != "set_flag" for flag in flags) or first.mask is not TRUE:
        return False
    batch = Group(product.batch, [first]).axes if product.batch else []

    def matrix(access: Node, down: Group, across: Group) -> Matrix | None:
        return as_matrix([access], down.axes_of(access), across.axes_of(access), batch)

    stored = load_node(LoadInfo(first.buffer), first.offset)
    target, extents = matrix(stored, columns, rows), (columns.flat.extent, rows.flat.extent, terms.flat.extent)
    if first.value not in (raw, convert(raw, dtype)) or product.node.detail.stable or not target or target.transposed:
        return False
    factors = {product.right: (columns, terms), product.left: (terms, rows)}  # column-major, so transposed
    reads = {}
    for factor, groups in factors.items():
        if (read := as_read(factor, dtype)) and read.dtype == dtype and matrix(read, *groups):
            reads[factor] = read
        elif found := in_place(factor, dtype, groups):
            if not matrix(found.load, *groups):
                return False
        elif not batch and unmasked(factor, contiguous_group(factor, dtype, groups))[1] is not TRUE:
            return False
    if max(*extents, volume(batch)) >= 2**31 or not steps.decide("blas", nest, True):
        return False
    a, b = (
        matrix(reads.get(factor) or operand_of(steps, nest.name, factor, groups, batch).load, *groups)
        for factor, groups in factors.items()
    )
    assert a and b
    steps.record("blas", nest.name)
    steps.steps.append(Gemm(nest.name, a, b, target, (*extents, volume(batch)), first.op == "update", 1))
    steps.add(replaced(Nest(f"{nest.name}_check", nest.outer, tuple(flags)), {raw: widened(stored)}))
    return True
