"""A module that another thread is still importing is in sys.modules already, without its contents."""

import sys
from types import ModuleType

import numpy as np

MODULES = ["torch", "torch.compiler", "torch.distributed.tensor", "jax", "dask", "dask.array", "cupy"]


def test_empty_framework_modules_break_no_call(monkeypatch, with_new_runtime):
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    ops = with_new_runtime("kernel f(x: real[N], a: real) -> y:\n    y[i] = a * x[i]\n")
    x = np.arange(3.0)
    assert ops.f(x, 2).tolist() == ops.f([0, 1, 2], 2.0).tolist() == [0, 2, 4]
    assert ops.f.grad(x, 2).a == ops.f.vjp(x, 2)[1](1.0).a == 3
    assert ops.cpu([x, None])[0] is x
