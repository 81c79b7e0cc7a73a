"""Updates along ragged rows, whether the rows follow one another or overlap, against plain loops."""

import numpy as np
import pytest

from tests.devices import assert_close, load_statements, passes_of

ROWS = {
    "in order": ([0, 7, 7, 30], [7, 7, 30, 41]),
    "with gaps": ([2, 9, 20, 40], [5, 15, 20, 41]),
    "one entry shared": ([0, 6, 9, 30], [7, 9, 30, 41]),
    "backwards": ([30, 7, 7, 0], [41, 30, 7, 7]),
    "around a reversed row": ([0, 30, 5, 35], [30, 5, 35, 41]),
    "all alike": ([3] * 300, [40] * 300),
}


def module_of(device):
    statement = "y[p, d] += w[r] * x[p, d] where r in 0:R, p in start[r]:stop[r]"
    signature = "x: real[N, D], w: real[R], start: int[R], stop: int[R]"
    return load_statements(device, signature, "y[p, d] = 1 + 0 * x[p, d]", statement, verify=True)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("rows", ROWS)
def test_rows(tuned, rows, deterministic):
    module, (start, stop), rng = module_of(tuned), np.array(ROWS[rows]), np.random.default_rng(0)
    x, w, expected = rng.random((41, 3), "float32"), rng.random(len(start), "float32"), np.ones((41, 3))
    for first, last, weight in zip(start, stop, w, strict=True):
        expected[first:last] += float(weight) * x[first:last].astype(float)
    assert_close(tuned.call(module.f, x, w, start, stop, deterministic=deterministic)[0], expected, rtol=1e-6)
    assert "disjoint_rows" in passes_of(module)


@pytest.mark.parametrize(("start", "stop"), [([0, 7], [7, 42]), ([-1, 7], [7, 9]), ([2**62, 0], [2**63 - 1, 9])])
def test_a_row_beyond_the_array(tuned, start, stop):
    with pytest.raises(IndexError):
        tuned.call(module_of(tuned).f, np.ones((41, 3)), np.ones(2), np.array(start), np.array(stop))
