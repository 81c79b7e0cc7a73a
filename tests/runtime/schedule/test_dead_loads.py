"""A load whose mask folds to false becomes a zero. Packed copies store it uncast, so it must keep its array's dtype."""

import pytest
import torch

from tests.devices import change_targets, load_statements
from tests.runtime.cuda.tensor_cores.halves import check, draw
from tkc.runtime.graph.arithmetic import compute, convert
from tkc.runtime.graph.build import load_node, store_node
from tkc.runtime.graph.nodes import ZERO, Axis, Buffer, LoadInfo, Nest, constant
from tkc.runtime.graph.rewrite import substituted
from tkc.runtime.graph.verify import verify_nest


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "bfloat16", "float16", "float32", "float64"])
def test_a_dead_load_keeps_its_dtype(dtype):
    row, residue = Axis("i", 100), Axis("d", 3)
    load = load_node(LoadInfo(Buffer("x", dtype, 0, 99)), row, compute("ne", residue, 0))
    (copy,) = substituted([store_node(Buffer("y", dtype, 0, 99), row, load)], {residue: ZERO})
    verify_nest(Nest("f", (row,), (copy,)))
    assert copy.value.dtype == dtype
    assert convert(copy.value, "float64") is constant(0, "float64")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_packed_half_that_a_filter_rules_out(gpu, dtype):
    def formula(a, b):
        i, j, d = torch.arange(len(a))[:, None], torch.arange(len(b)), torch.arange(a.shape[1])
        scores = ((a * (d % 3 != 1)) @ b.T).masked_fill((j < i - 17) | (j > i), -torch.inf)
        return ((scores[..., None] + b).softmax(1) * b).sum(1)

    score = "sum[d if d % 3 != 1](a[i, d] * b[j, d])"
    statement = f"y[i, e] = softmax[j in max(i - 17, 0):min(i + 1, M)]({score} + b[j, e], b[j, e])"
    module = load_statements(gpu, "a: real[N, D], b: real[M, D]", statement, verify=True)
    change_targets(module, lambda target: setattr(target, "processors", 132))  # with few, nothing is packed
    check(gpu, module, formula, draw([(67, 72), (72, 72)], dtype, 0.3), dtype)
