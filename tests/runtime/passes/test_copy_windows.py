"""Windows over the borders of an array, which read a bordered copy, against PyTorch."""

import pytest
import torch
from torch.nn.functional import conv2d, pad

from tests.devices import check_against_torch, fresh_module, passes_of

MODES = {"pad": "constant", "wrap": "circular", "clamp": "replicate", "reflect": "reflect"}


def window_spec(guard, step, sign):
    rows, columns = (f"{guard}({step} * {i} {sign} ({p} - 2))" for i, p in ("ip", "jq"))
    return (
        "kernel f(x: real[H, W], k: real[5, 5]) -> y:\n"
        f"    y[i, j] = sum[p, q](x[{rows}, {columns}] * k[p, q]) where i in 0:H // {step}, j in 0:W // {step}\n"
    )


@pytest.mark.parametrize("guard", MODES)
@pytest.mark.parametrize(("step", "sign"), [(1, "+"), (1, "-"), (2, "+")])
def test_window_over_each_border(tuned, guard, step, sign):
    def formula(x, k):
        bordered = pad(x[None, None], (2, 2, 2, 2), MODES[guard])
        return conv2d(bordered, (k if sign == "+" else k.flip(0, 1))[None, None], stride=step)[0, 0]

    ops = tuned.prepare(fresh_module(window_spec(guard, step, sign)))
    check_against_torch(tuned, ops.f, formula, [(18, 38), (5, 5)])
    assert "copy_windows" in passes_of(ops) or (guard, tuned.name) == ("pad", "cuda")


@pytest.mark.parametrize("guard", ["wrap", "clamp", "reflect"])
def test_lanes_that_cross_a_border(cpu, guard):
    spec = f"kernel f(x: real[H, W]) -> y:\n    y[i, j] = x[i, {guard}(j - 3)] * x[i, {guard}(j + 2)] where j in 0:W\n"

    def formula(x):
        bordered = pad(x[None], (3, 2), MODES[guard])[0]
        return torch.mul(bordered[:, :-5], bordered[:, 5:])

    check_against_torch(cpu, cpu.load(spec).f, formula, [(90, 203)], "float32")
