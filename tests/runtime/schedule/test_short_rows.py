"""Short rows, which move through shuffles on a CPU and through shared memory on a GPU, against PyTorch."""

import pytest
import torch

from tests.devices import check_against_torch, load_statements, passes_of

LOG_SOFTMAX = "x: real[B, N]", "total[r] = logsumexp[n](x[r, n])", "y[r, n] = x[r, n] - total[r]"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [3, 5, 8, 10, 16])
def test_rows_of_every_short_length(tuned, dtype, width):
    ops = load_statements(tuned, *LOG_SOFTMAX)
    for rows in (1024, 1031, 45):
        check_against_torch(tuned, ops.f, lambda x: x.log_softmax(1), [(rows, width)], dtype)


def test_a_gpu_block_writes_its_rows_together(tuned_gpu):
    ops = load_statements(tuned_gpu, *LOG_SOFTMAX, ptx=True)
    check_against_torch(tuned_gpu, ops.f, lambda x: x.log_softmax(1), [(4099, 10)], "float32")
    assert "coalesce_stores" in passes_of(ops)


def test_rows_are_written_beside_column_sums(tuned):
    ops = load_statements(tuned, "x: real[N, D], z: real[M, D]", "y[i] = sum[j](exp(-sum[d]((x[i, d] - z[j, d])**2)))")
    for rows in (4096, 5003):
        shapes = [(rows, 3), (7, 3)]
        check_against_torch(tuned, ops.f, lambda x, z: (-(x[:, None] - z).square().sum(2)).exp().sum(1), shapes)


@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize("width", [64, 65, 67])
def test_phases_of_a_strided_gradient_end_unevenly(tuned, stride, width):
    ops = load_statements(tuned, "x: real[B, W], k: real[3]", f"y[b, w] = sum[q](x[b, {stride} * w + q] * k[q])")
    shapes = [(9, width), (3,)]
    check_against_torch(tuned, ops.f, lambda x, k: torch.conv1d(x[:, None], k[None, None], stride=stride)[:, 0], shapes)
