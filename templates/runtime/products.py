"""Sends large sums of products to BLAS or cuBLAS, on the arrays as they lie where their strides allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .algebra import is_rectangular
from .graph import (
    ALWAYS,
    NOUGHT,
    Axis,
    Nest,
    Node,
    Reach,
    buffer_of,
    compute,
    graph_nodes,
    in_order,
    load_node,
    offset_of,
    reducer,
    strides_of,
    substituted,
    volume,
)
from .hoisting import WIDEST_STAGED, stored_bytes
from .panels import plan_in_panels
from .steps import Gemm, Matrix, ScratchArray, StepList, replaced
from .survey import Survey
from .tiling import steps_over

# Below these a tiled nest wins: it fuses what follows, and on the CPU it wakes no second pool of threads.
BLAS_LEAST_SIDE = {"cpu": 512, "cuda": 48}
BLAS_LEAST_TERMS = {"cpu": 2**33, "cuda": 2**24}
BLAS_LONGEST_SUM = {"float32": 512, "float64": 8192}  # that one call may take, for the promised accuracy
BLAS_PANELED_SUM = 256  # terms, from which a product that is too large to store goes to BLAS in panels
BLAS_BUSY_OUTPUTS = 2**21  # fewer leave a GPU idle unless the sum is cut too


class Contraction(NamedTuple):
    left: Node
    right: Node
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
        left, right, batch, in_order(left.free - right.free), in_order(right.free - left.free), list(axes)
    )


def is_blas_sized(steps: StepList, product: Contraction, budget: int) -> bool:
    sides = [volume(axes) for axes in (product.rows, product.columns, product.summed)]
    terms = math.prod(sides) * volume(product.batch)
    if not steps.tuning_floor:
        return min(sides) > 1 and terms % 2 == 0  # so that small tests meet both paths
    fits = all(stored_bytes(factor) <= budget for factor in product[:2]) and max(sides) < 2**31
    if steps.device == "cuda" and product.left.dtype == "float32" and min(sides) <= WIDEST_STAGED:
        return False
    return fits and min(sides) >= BLAS_LEAST_SIDE[steps.device] and terms >= BLAS_LEAST_TERMS[steps.device]


def send_product_to_blas(steps: StepList, survey: Survey) -> bool:
    """Plan the nest with one of its sums of products done first, if one is worth it."""
    nest, budget = survey.nest, steps.budget
    for node in survey.nodes:
        if node.op != "sum" or node.dtype not in BLAS_LONGEST_SUM or node.args[2] is not ALWAYS or steps.gate:
            continue
        if not is_rectangular(node) or node.volatile or not all(axis.exact for axis in node.free):
            continue
        term, axes = node.args[0], node.detail.axes
        parts = term.args if term.op == "add" else (term,)  # the halves of a complex product
        products = [as_contraction(part, axes) for part in parts]
        if not all(product and is_blas_sized(steps, product, budget) for product in products):
            continue
        if stored_bytes(node) > budget:
            if volume(axes) >= BLAS_PANELED_SUM and plan_in_wide_panels(steps, nest, node):
                return True
            continue
        if len(parts) > 1:
            steps.add(replaced(nest, {node: compute("add", *(reducer("sum", axes, part) for part in parts))}))
            return True
        assert products[0]
        fastest = next((axis for axis in reversed(nest.outer) if axis in node.free), None)
        stores = [e for e in nest.effects if e.op == "store" and e.args[0] is node]
        stores = [store for store in stores if store.args[2] is ALWAYS or store.args[2].op == "support"]
        result, written = plan_gemm(steps, nest.name, products[0], stores[0] if stores else None, fastest)
        rest = nest._replace(effects=tuple(effect for effect in nest.effects if effect is not written))
        steps.add(replaced(rest, {node: result}))
        return True
    return False


def plan_in_wide_panels(steps: StepList, nest: Nest, product: Node) -> bool:
    axis = max((axis for axis in nest.outer if axis in product.free), key=lambda axis: axis.extent, default=None)
    rows = steps.budget * axis.extent // stored_bytes(product) if axis else 0
    if not axis or rows < BLAS_PANELED_SUM or any(e.op == "update" or e.volatile for e in nest.effects):
        return False
    plan_in_panels(steps, nest, axis, rows)
    return True


def joint_stride(strides: dict[Axis, int | None], axes: Sequence[Axis]) -> int | None:
    """Of several axes taken as one, the first outermost."""
    steps = [strides.get(axis) for axis in axes]
    if not all(steps):
        return None
    chained = all(
        outer == (inner or 0) * axis.extent for outer, inner, axis in zip(steps, steps[1:], axes[1:], strict=False)
    )
    return (steps[-1] if steps else 0) if chained else None


def as_matrix(access: Node, down: Sequence[Axis], across: Sequence[Axis], batch: Sequence[Axis]) -> Matrix | None:
    if access.op not in ("load", "store") or (access.op == "load" and access.args[1] is not ALWAYS):
        return None
    offset = offset_of(access)
    if any(node.op in ("load", "scalar") or node.is_reducer for node in graph_nodes([offset])):
        return None
    strides = strides_of(offset)
    first, second, between = (joint_stride(strides, axes) for axes in (down, across, batch))
    if first is None or second is None or between is None or between < 0 or strides.keys() != {*down, *across, *batch}:
        return None
    (start,) = substituted([offset], dict.fromkeys(strides, NOUGHT))
    if first == 1 and volume(down) <= second < 2**31:
        return Matrix(buffer_of(access), start, second, between)
    if second == 1 and volume(across) <= first < 2**31:
        return Matrix(buffer_of(access), start, first, between, transposed=True)
    return None


def plan_gemm(
    steps: StepList, name: str, product: Contraction, store: Node | None, fastest: Axis | None
) -> tuple[Node, Node | None]:
    """What stands for the sum afterwards, and the store that was carried out, if it was."""
    left, right, batch, rows, columns, summed = product
    for axes, guide in ((batch, store or left), (rows, store or left), (columns, store or right), (summed, left)):
        if guide.op in ("load", "store"):
            strides = strides_of(offset_of(guide))
            axes.sort(key=lambda axis: -abs(strides.get(axis) or 0))  # noqa: B023
    target = store and as_matrix(store, columns, rows, batch)
    if target and target.transposed:
        left, right, rows, columns, target = right, left, columns, rows, target._replace(transposed=False)

    if not target and fastest in rows:
        left, right, rows, columns = right, left, columns, rows

    def operand(factor: Node, down: list[Axis], across: list[Axis]) -> Matrix:
        matrix = as_matrix(factor, down, across, batch)
        if matrix is None:
            copy = steps.materialise(f"{name}_operand", [factor], [*batch, *across, *down])[factor]
            matrix = as_matrix(copy, down, across, batch)
        assert matrix
        return matrix

    # Column-major, the product is computed transposed.
    a, b = operand(right, columns, summed), operand(left, summed, rows)
    m, n, k, count = map(volume, (columns, rows, summed, batch))
    longest = BLAS_LONGEST_SUM[left.dtype] if steps.tuning_floor else 8
    if k > longest >= 32:  # even pieces, each a multiple of 32
        longest = 32 * steps_over(steps_over(k, steps_over(k, longest)), 32)
    a_step, b_step = (1 if a.transposed else a.leading), (b.leading if b.transposed else 1)

    def call(first: int, length: int, c: Matrix, pieces: int = 0, accumulates: bool = False) -> None:
        shifted = [
            matrix._replace(
                start=compute("add", matrix.start, first * step),
                batch_stride=longest * step if pieces else matrix.batch_stride,
            )
            for matrix, step in ((a, a_step), (b, b_step))
        ]
        steps.steps.append(Gemm(name, shifted[0], shifted[1], c, (m, n, length, pieces or count), accumulates))

    whole, rest = divmod(k, longest)
    if k > longest and count == 1 and (m * n < BLAS_BUSY_OUTPUTS or whole > 128) and whole * m * n <= 2**24:
        piece = Axis("piece", whole + bool(rest))
        partial = ScratchArray(f"{name}_partial", left, [piece, *batch, *rows, *columns])
        call(0, longest, Matrix(partial.buffer, NOUGHT, m, m * n), whole)
        if rest:
            call(whole * longest, rest, Matrix(partial.buffer, compute("add", NOUGHT, whole * m * n), m, 0))
        return reducer("sum", [piece], partial.load()), None
    if store and target:
        result = load_node(Reach(target.buffer), store.args[1])
    else:
        array = ScratchArray(f"{name}_product", left, [*batch, *rows, *columns])
        result, store, target = array.load(), None, Matrix(array.buffer, NOUGHT, m, m * n)
    for first in range(0, k, longest):
        call(first, min(longest, k - first), target, accumulates=first > 0)
    return result, store
