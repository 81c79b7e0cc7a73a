"""The benchmark's recurrences: tkc and both peers compute the same."""

import numpy as np
import pytest

from benchmarks.peers import Jax, Torch
from benchmarks.recurrence_set import RECURRENCES
from benchmarks.sets import kernel_of
from benchmarks.worker import Contestants, check
from benchmarks.workload import random_like

SIZES = {
    "mamba": (2, 5, 3, 4),
    "gla": (2, 5, 2, 3),
    "lstm": (5, 2, 3),
    "ctc": (12, 3, 5, 4),
    "jacobi_2d": (6,),
    "jacobi_large": (6,),
    "wave": (6, 7, 9, 2),
    "floyd_warshall": (6,),
    "mesh_diffuse": (9,),
    "trisolv": (7,),
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_all_three_agree(name):
    pytest.importorskip("jax")
    workload = RECURRENCES[name]
    arrays = workload.draw(SIZES[name])
    kernel = kernel_of(workload)
    cotangent = random_like(np, kernel(*arrays))
    check(workload, Torch().calls(workload, arrays, cotangent, kernel), Torch().calls(workload, arrays, cotangent)[1])
    found, expected = (peer.calls(workload, arrays)[0]() for peer in (Jax("cpu"), Torch()))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_long_alignment_is_checked_in_double_precision(framework):
    workload, contestants = RECURRENCES["ctc"], Contestants(framework, "cpu", [])
    arrays, cotangent = workload.draw((800, 2, 1024, 150)), np.float32([1, -2])
    exact = contestants.in_double(workload, arrays, cotangent)
    check(workload, contestants.plain.calls(workload, arrays, cotangent, kernel_of(workload)), exact)
    with pytest.raises(AssertionError, match="gradient 0 differs"):
        check(workload, contestants.plain.calls(workload, arrays, cotangent * 1.01, kernel_of(workload)), exact)
