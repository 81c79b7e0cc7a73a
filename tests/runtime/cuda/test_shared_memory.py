"""Nests whose operands pass through a GPU block's shared memory, against PyTorch."""

import pytest
from torch.nn.functional import conv1d, conv2d

from tests.devices import check_against_torch, load_statements, passes_of

CASES = {
    "convolution": (
        "a: real[B, C, H, W], z: real[F, C, 3, 3]",
        "y[b, f, h, w] = sum[c, p, q](a[b, c, pad(h + p - 1), pad(w + q - 1)] * z[f, c, p, q])"
        " where h in 0:H, w in 0:W",
        [(2, 9, 9, 11), (10, 9, 3, 3)],
        lambda a, z: conv2d(a, z, padding=1),
    ),
    "strided": (
        "a: real[B, C, T], z: real[F, C, P]",
        "y[b, f, t] = sum[c, p](a[b, c, 2 * t + p] * z[f, c, p])",
        [(2, 10, 41), (12, 10, 3)],
        lambda a, z: conv1d(a, z, stride=2),
    ),
    "distances": (
        "a: real[M, D], z: real[N, D]",
        "y[i, j] = sum[d](abs(a[i, d] - z[j, d]))",
        [(36, 29), (44, 29)],
        lambda a, z: (a[:, None] - z).abs().sum(2),
    ),
    "kernel_sum": (
        "a: real[M, D], z: real[N, D]",
        "y[i] = sum[j](exp(-sum[d]((a[i, d] - z[j, d])**2) / D))",
        [(21, 40), (75, 40)],
        lambda a, z: (-((a[:, None] - z) ** 2).mean(2)).exp().sum(1),
    ),
    "winners": (
        "a: real[M, K], z: real[K, N]",
        "y[i, j] = max[k](a[i, k] + z[k, j])",
        [(34, 50), (50, 27)],
        lambda a, z: (a[:, :, None] + z).amax(1),
    ),
    "two_passes": (
        "a: real[M, K], z: real[K, N]",
        "y[i, j] = logsumexp[k](sin(a[i, k]) + z[k, j])",
        [(20, 37), (37, 24)],
        lambda a, z: (a.sin()[:, :, None] + z).logsumexp(1),
    ),
    "transpose": (
        "a: real[B, M, N], z: real[N]",
        "y[n, b, m] = a[b, m, n] * z[n]",
        [(3, 35, 67), (67,)],
        lambda a, z: (a * z).permute(2, 0, 1),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_staged_nests(tuned_gpu, name, dtype):
    signature, statement, shapes, formula = CASES[name]
    ops = load_statements(tuned_gpu, signature, statement, ptx=dtype == "float32", disable=["blas", "size_classes"])
    check_against_torch(tuned_gpu, ops.f, formula, shapes, dtype)
    assert "stage_tiles" in passes_of(ops)
