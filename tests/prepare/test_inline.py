"""The passes that prepare a kernel: `desugar` and `inline_large`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.interpreted import arguments_for, assert_well_formed, kernel_of
from tkc.ir import walk
from tkc.ir.interpreter import run_kernel
from tkc.ir.nodes import Reduce
from tkc.ir.storage import is_storable
from tkc.prepare.desugar import desugar
from tkc.prepare.inline import inline_large, order_compared

CLOUDS = "(x: real[N, D], z: real[M, D]) -> y:; "
PAIRS = "r[i, j] = sum[d](x[i, d] * z[j, d]); "


def reducers(kernel):
    roots = (root for statement in kernel.statements for root in walk.expressions(statement))
    return [node for node in walk.nodes(*roots) if isinstance(node, Reduce)]


@pytest.mark.parametrize("op", ["mean", "logsumexp"])
@pytest.mark.parametrize("loops", ["j", "j in 0:i", "j in 3:i", "j if x[j] > 0", "j in 0:N, k in 0:j"])
@pytest.mark.parametrize("x", [[1, -2, 3], [1000, 1000], [-np.inf, -np.inf], [np.inf, 1], [np.nan, 1]])
def test_desugaring_keeps_values(op, loops, x):
    kernel = kernel_of(f"(x: real[N]) -> y:; y[i] = {op}[{loops}](x[j]) where i in 0:N")
    plain = desugar(kernel)
    assert {node.op for node in reducers(plain)} <= {"sum", "max"} and desugar(plain) == plain
    assert_allclose(run_kernel(plain, {"x": x})[0], run_kernel(kernel, {"x": x})[0])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("N, D", True), ("D, 2 * N - 1, 3", True), ("N + M - 1, D", True), ("N * M", True), ("N, M", False)]
    + [("N, N", False), ("N, D, D", False), ("N + M, M", False), ("min(N, 4), M", True)],
)
def test_storable_shapes(shape, expected):
    subscripts = ", ".join("0" for _ in shape.replace("N, 4", "").split(","))
    kernel = kernel_of(CLOUDS + f"t: real[{shape}]; y = t[{subscripts}]")
    assert is_storable(kernel.statements[0].array.shape, kernel) == expected


def test_large_temporaries_are_inlined():
    kernel = kernel_of(CLOUDS + PAIRS + "m[i] = max[j](r[i, j]); y[j, d] = sum[i](exp(r[i, j] - m[i]) * x[i, d])")
    inlined, arguments = inline_large(order_compared(kernel)), arguments_for(kernel)
    assert_well_formed(inlined)
    assert [statement.array.name for statement in inlined.statements] == ["m", "y"]
    assert not any(node.ordered for node in reducers(inlined))
    assert_allclose(run_kernel(inlined, arguments)[0], run_kernel(kernel, arguments)[0])


@pytest.mark.parametrize("use", ["1 if u[i, j] > 0 else 0", "floor(u[i, j])", "int(u[i, j])"])
def test_a_compared_temporary_has_a_fixed_order(use):
    kernel = inline_large(order_compared(kernel_of(CLOUDS + PAIRS + f"u[i, j] = 2 * r[i, j]; y[i] = sum[j]({use})")))
    assert [node.ordered for node in reducers(kernel)] == ["compared", ""]


@pytest.mark.parametrize("value", ["x[i] * z[j]", "i * z[j]", "x[pad(i)] * z[j]", "z[j]"])
@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_a_bad_subscript_of_an_inlined_temporary_raises(value, bad):
    kernel = kernel_of(
        f"(x: real[N], z: real[M], at: int[M]) -> y:; r[i, j] = {value} where i in 0:N; y[j] = r[at[j], j]"
    )
    inlined, arguments = inline_large(kernel), {"x": [1.0, 2, 3], "z": [4.0, 5], "at": [2, 0]}
    assert_allclose(run_kernel(inlined, arguments)[0], run_kernel(kernel, arguments)[0])
    with pytest.raises(IndexError):
        run_kernel(inlined, arguments | {"at": [2, bad]})


def test_the_winners_of_each_rank_are_stored():
    top = "top[i, k] = argmax[j](r[i, j], rank=k) where k in 0:K; y[i] = sum[k](r[i, top[i, k]])"
    kernel = inline_large(kernel_of(CLOUDS.replace(")", ", K: int)") + PAIRS + top))
    assert [statement.array.name for statement in kernel.statements if statement.array.name in ("r", "top")] == ["top"]


def test_a_winner_that_is_found_again_has_ordered_terms():
    best = "at[i, j] = argmax[k](sum[d](x[i, d] * z[j, d] * z[k, d])); y[i] = sum[j](z[at[i, j], 0])"
    kernel = inline_large(order_compared(kernel_of(CLOUDS + best)))
    (winner,) = (node for node in reducers(kernel) if node.op == "argmax")
    assert winner.body.ordered == "compared"
