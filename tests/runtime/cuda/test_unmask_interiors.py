"""Stencils whose inner threads drop the tests of the edges. The simulator fails on a read outside an array."""

import numpy as np
import pytest

from tests.devices import change_targets, load_statements, passes_of

ALL = " where i in 0:N, j in 0:M"
STENCILS = {
    "padded": "y[i, j] = x[pad(i - 1), j] * x[i, pad(j + 2, 7)] + x[i, j] * x[pad(i + 1), pad(j - 1)]" + ALL,
    "periodic": "y[i, j] = x[wrap(i - 1), j] * x[i, wrap(j + 2)] + x[i, j] * x[wrap(i + 1), wrap(j - 1)]",
    "clamped": "y[i, j] = x[clamp(i - 1), j] * x[i, clamp(j + 2)] + x[i, j] * x[clamp(i + 1), clamp(j - 1)]" + ALL,
}
MODES = {"padded": "constant", "periodic": "wrap", "clamped": "edge"}


def run(device, statement, x, **adjustments):
    module = load_statements(
        device, "x: real[N, M]", statement, verify=True, most_edge_share=0.6, thread_tiles=(4,), **adjustments
    )
    change_targets(module, lambda target: setattr(target, "processors", 4))  # which so small an array keeps busy
    return device.call(module.f, x)[0], passes_of(module)


@pytest.mark.parametrize("shape", [(23, 516), (22, 515)])
@pytest.mark.parametrize("kind", STENCILS)
def test_the_edges_and_the_interior(tuned_gpu, kind, shape):
    x = np.random.default_rng(0).integers(1, 99, shape).astype("float32")

    def shifted(i, j, **fill):
        padded = np.pad(x, 2, MODES[kind], **fill if kind == "padded" else {})
        return padded[2 + i : 2 + i + shape[0], 2 + j : 2 + j + shape[1]]

    found, passes = run(tuned_gpu, STENCILS[kind], x, force=["unmask_interiors"])
    np.testing.assert_array_equal(found, shifted(-1, 0) * shifted(0, 2, constant_values=7) + x * shifted(1, -1))
    assert "unmask_interiors" in passes


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_no_bit_changes_where_a_product_loses_its_condition(tuned_gpu, dtype):
    statement = (
        "y[i, j] = x[i, j] + (x[i, j - 1] * x[i, j] if j > 0 else x[i, 3]) + (x[i - 1, j] if i != 0 else 1)" + ALL
    )
    x = np.random.default_rng(0).standard_normal((23, 516)).astype(dtype)
    found, passes = run(tuned_gpu, statement, x, force=["unmask_interiors"])
    np.testing.assert_array_equal(found, run(tuned_gpu, statement, x, disable=["unmask_interiors"])[0])
    assert "unmask_interiors" in passes
