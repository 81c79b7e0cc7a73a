"""Turns a sum of products into calls of BLAS, on the arrays as they lie where their strides allow.

    sum[k](a[i, k] * exp(b[k, j]))  ->  e[k, j] = exp(b[k, j]); gemm(a, e), in pieces of k

Precondition: both factors vary with every summed axis. One is used in place only if it is an unmasked read whose
strides are those of a matrix. No call takes more terms than the accuracy allows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...graph.affine import Strides, affine
from ...graph.arithmetic import compute
from ...graph.build import load_node, reducer
from ...graph.nodes import TRUE, ZERO, Axis, LoadInfo, Node, constant, graph_nodes, in_order, integer, volume
from ...graph.rewrite import at_origin, substituted
from ...graph.wide_sums import LONGEST_PLAIN_SUM
from ...schedule.launches import Gemm, Matrix
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList

BLAS_LONGEST_SUM = {"float32": 512, "float64": 8192}  # real terms that one call may take, for the promised accuracy

RealParts = Sequence[Node]  # a real value, or the real and the imaginary part of a complex one


class Contraction(NamedTuple):
    left: RealParts
    right: RealParts
    batch: list[Axis]
    rows: list[Axis]  # of the left factor alone
    columns: list[Axis]
    summed: list[Axis]


def as_contraction(term: Node, axes: Sequence[Axis]) -> Contraction | None:
    if term.op != "mul" or not all(factor.free.issuperset(axes) for factor in term.args):
        return None
    left, right = term.args
    batch = in_order((left.free & right.free) - set(axes))
    return Contraction(
        [left], [right], batch, in_order(left.free - right.free), in_order(right.free - left.free), list(axes)
    )


def joint_stride(strides: Strides, axes: Sequence[Axis]) -> int | None:
    """The stride of several axes taken as one, the first outermost; None if they do not lie end to end."""
    own = [strides.get(axis) for axis in axes]
    if not all(own):
        return None
    chained = all(
        outer == (inner or 0) * axis.extent for outer, inner, axis in zip(own, own[1:], axes[1:], strict=False)
    )
    return (own[-1] if own else 0) if chained else None


def is_in_memory(accesses: RealParts) -> bool:
    """Whether they read or write whole elements, as BLAS would."""
    if not all(one.op == "store" or (one.op == "load" and one.mask is TRUE) for one in accesses):
        return False
    first, last = accesses[0], accesses[-1]
    return len(accesses) == 1 or (
        first.buffer.is_complex
        and first.buffer is last.buffer
        and affine(first.offset).alignment > 1
        and last.offset is compute("add", first.offset, 1)
    )


def as_matrix(
    accesses: RealParts, down: Sequence[Axis], across: Sequence[Axis], batch: Sequence[Axis]
) -> Matrix | None:
    access, width = accesses[0], len(accesses)
    if width == 2 and accesses[1].op == "neg":  # BLAS conjugates only what it transposes
        matrix = as_matrix([access, accesses[1].operand], down, across, batch)
        return matrix._replace(operation="C") if matrix and matrix.transposed else None
    if not is_in_memory(accesses):
        return None
    offset = access.offset
    if any(node.op in ("load", "scalar") or node.is_reducer for node in graph_nodes([offset])):
        return None
    strides = affine(offset).strides
    first, second, between = (joint_stride(strides, axes) for axes in (down, across, batch))
    if first is None or second is None or between is None or between < 0 or strides.keys() != {*down, *across, *batch}:
        return None
    start = at_origin(offset, strides)
    if first == width and volume(down) <= second // width < 2**31:
        return Matrix(access.buffer, start, second // width, between // width)
    if second == width and volume(across) <= first // width < 2**31:
        return Matrix(access.buffer, start, first // width, between // width, "T")
    return None


def parts_along(value: Node, part: Axis) -> list[Node]:
    return [substituted([value], {part: constant(number)})[0] for number in range(part.extent)]


def sort_axes_by_stride(product: Contraction, stores: RealParts) -> None:
    """Orders each group of axes as it lies in memory, so that it can be taken as one axis of a matrix."""
    left, right, batch, rows, columns, summed = product
    for axes, guides in ((batch, stores or left), (rows, stores or left), (columns, stores or right), (summed, left)):
        if guides[0].op in ("load", "store"):
            strides = affine(guides[0].offset).strides
            axes.sort(key=lambda axis: -abs(strides.get(axis) or 0))  # noqa: B023


def terms_a_call(terms: int, most: int) -> int:
    """Cuts a long sum into even pieces, each a multiple of 32."""
    return 32 * ceil_div(ceil_div(terms, ceil_div(terms, most)), 32) if terms > most >= 32 else most


def plan_gemm(
    steps: StepList, name: str, product: Contraction, stores: RealParts, fastest: Axis | None
) -> tuple[RealParts, RealParts]:
    """Adds the calls of BLAS. Gives what stands for the sum afterwards, and the `stores` if BLAS carried them out."""
    left, right, batch, rows, columns, summed = product
    sort_axes_by_stride(product, stores)
    target = as_matrix(stores, columns, rows, batch) if stores else None
    if target.transposed if target else fastest in rows:
        left, right, rows, columns = right, left, columns, rows
    width = len(left)
    part = Axis("part", width)
    within = [part] if width > 1 else []  # the axis inside an element

    def operand(factor: RealParts, down: list[Axis], across: list[Axis]) -> Matrix:
        if matrix := as_matrix(factor, down, across, batch):
            return matrix
        value = compute("select", compute("eq", part, 0), factor[0], factor[-1]) if within else factor[0]
        copy = steps.materialise(f"{name}_operand", [value], [*batch, *across, *down, *within])[value]
        return Matrix(copy.buffer, ZERO, volume(down), volume([*across, *down]))

    # Column-major, the product is computed transposed.
    a, b = operand(right, columns, summed), operand(left, summed, rows)
    m, n, k, count = map(volume, (columns, rows, summed, batch))
    longest = terms_a_call(k, min(BLAS_LONGEST_SUM[left[0].dtype], steps.tuning.blas_longest_sum) // width)
    a_stride, b_stride = (1 if a.transposed else a.leading), (b.leading if b.transposed else 1)

    def call(first: int, length: int, c: Matrix, pieces: int = 0, accumulates: bool = False) -> None:
        a_part, b_part = [
            matrix._replace(
                start=compute("add", matrix.start, first * stride * width),
                batch_stride=longest * stride if pieces else matrix.batch_stride,
            )
            for matrix, stride in ((a, a_stride), (b, b_stride))
        ]
        steps.steps.append(Gemm(name, a_part, b_part, c, (m, n, length, pieces or count), accumulates, width))

    whole, rest = divmod(k, longest)
    if (
        k > longest
        and count == 1
        and (m * n < steps.tuning.blas_busy_outputs or whole > 128)
        and whole * m * n * width <= 2**24
    ):
        # Too few outputs to keep the device busy: the pieces of the sum run side by side, as one batch.
        piece = Axis("piece", whole + bool(rest))
        partial = ScratchArray(f"{name}_partial", left[0], [piece, *batch, *rows, *columns, *within])
        call(0, longest, Matrix(partial.buffer, ZERO, m, m * n), whole)
        if rest:
            call(whole * longest, rest, Matrix(partial.buffer, integer(whole * m * n * width), m, 0))
        return [reducer("sum", [piece], load) for load in parts_along(partial.load(), part)], []
    if whole > LONGEST_PLAIN_SUM[left[0].dtype]:  # each call rounds all that the earlier ones have added
        length = longest * LONGEST_PLAIN_SUM[left[0].dtype]
        piece = Axis("piece", ceil_div(k, length))
        partial = ScratchArray(f"{name}_partial", left[0], [piece, *batch, *rows, *columns, *within])
        for first in range(0, k, longest):
            share = Matrix(partial.buffer, integer(first // length * count * m * n * width), m, m * n)
            call(first, min(longest, k - first), share, accumulates=first % length > 0)
        return [reducer("sum", [piece], load) for load in parts_along(partial.load(), part)], []
    if target:
        results, target = (
            [load_node(LoadInfo(target.buffer), s.offset) for s in stores],
            target._replace(operation="N"),
        )
    else:
        array = ScratchArray(f"{name}_product", left[0], [*batch, *rows, *columns, *within])
        results, stores, target = parts_along(array.load(), part), [], Matrix(array.buffer, ZERO, m, m * n)
    for first in range(0, k, longest):
        call(first, min(longest, k - first), target, accumulates=first > 0)
    return results, stores
