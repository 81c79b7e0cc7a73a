"""The benchmark's recurrences: tkc and both peers compute the same."""

from functools import cache

import numpy as np
import pytest

from benchmarks import worker
from benchmarks.peers import Jax, Torch
from benchmarks.recurrence_set import RECURRENCES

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


@cache
def ours():
    return worker.Tkc("cpu")


@pytest.mark.parametrize("name", RECURRENCES)
def test_all_three_agree(name):
    pytest.importorskip("jax")
    workload = RECURRENCES[name]
    arrays = workload.draw(SIZES[name])
    worker.check(ours(), Torch(), workload, arrays)
    found, expected = (peer.calls(workload, arrays)[0]() for peer in (Jax("cpu"), Torch()))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
