"""Nothing of the size of a loop nest is stored, in a value or in a gradient."""

from functools import partial

import pytest

from benchmarks.limits import peak_bytes
from benchmarks.sets import WORKLOADS, value_and_gradients
from benchmarks.workload import random_like, specification


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "sizes", "megabytes"),
    [
        ("gauss", (20_000, 20_000, 3), 50),  # where all the terms would take 1600
        ("softmin", (20_000, 20_000, 3), 50),
        ("nearest", (20_000, 20_000, 3), 50),
        ("gauss_100d", (8192, 8192, 100), 200),  # 268
        ("attention", (1, 8192, 64), 200),  # 268
    ],
)
def test_terms_are_never_stored_whole(device, name, sizes, megabytes):
    workload = WORKLOADS[name]
    kernel, arrays = getattr(device.load(specification()), workload.kernel), device.put(workload.draw(sizes))
    value = kernel(*arrays)
    call = partial(value_and_gradients, kernel, arrays, random_like(device.xp, value))
    assert value.nbytes <= peak_bytes(call, device.name) < megabytes * 1e6
