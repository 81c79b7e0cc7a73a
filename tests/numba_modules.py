"""Runs the modules of `--emit numba` in the tests, with NumPy arrays on the outside."""

import cmath
import inspect
import math
import os
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
import pytest
from scipy import special

import tkc
from tests.devices import Device

EVERYTHING = bool(os.environ.get("TKC_ALL_NUMBA"))

# Python's `math` raises errors and widens to double, where Numba's does neither.
_IN_NUMPY = """exp log log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh expm1 log1p
    atan2 hypot pow isnan isfinite copysign frexp ldexp"""
_QUIET_MATH = SimpleNamespace(
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{name: getattr(special, name) for name in ("erf", "erfc", "gamma")},
    **{name: getattr(math, name) for name in ("inf", "nan", "pi", "isqrt", "prod")},
    lgamma=special.gammaln,
    phase=np.angle,
)


def _run_as_python(module):
    """Numba needs a second for each nest, so most cases run the same source uncompiled, on poisoned memory."""
    poisoned = SimpleNamespace(**vars(np) | {"empty": lambda shape, dtype: np.full(shape, -77).astype(dtype)})
    for name, value in vars(module).items():
        if numba.extending.is_jitted(value):
            setattr(module, name, value.py_func)
        elif inspect.ismodule(value):
            setattr(module, name, {math: _QUIET_MATH, cmath: _QUIET_MATH, np: poisoned}.get(value, value))

    def on_cpu(body, *dtypes):
        def kernel(count, arguments):
            numbers = [np.int64(one) if isinstance(one, int) else one for one in arguments]
            with np.errstate(all="ignore"):
                for point in reversed(np.arange(count)):  # the order must not matter
                    body(point, *dtypes, *numbers)

        return kernel

    module.on_cpu = on_cpu


def _also_compile_for_a_gpu(module):
    """Each launch is compiled to PTX, which needs no GPU, before it runs on the CPU."""
    on_cpu = module.on_cpu

    @cache
    def to_ptx(body, dtypes, signature):
        kernel = inspect.getclosurevars(module.on_gpu(body, *dtypes)).nonlocals["kernel"]
        with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0))):
            assert ".entry" in numba.cuda.compile_ptx(kernel.py_func, signature, cc=(9, 0))[0]

    def both(body, *dtypes):
        def kernel(*arguments):
            to_ptx(body, dtypes, tuple(map(numba.typeof, arguments)))
            on_cpu(body, *dtypes)(*arguments)

        return kernel

    module.on_cpu = both


@dataclass(frozen=True)
class NumbaDevice(Device):
    mode: str = "compiled"

    def prepare(self, module, ptx=False):
        if self.mode == "python":
            _run_as_python(module)
        elif self.mode == "ptx":
            _also_compile_for_a_gpu(module)
        return module

    def load(self, spec, order=1, ptx=False):
        return _loaded(self, spec, order)


@cache
def _loaded(device, spec, order):
    return device.prepare(tkc.load(spec, order=order, emit="numba"))


PYTHON, CPU, PTX = (NumbaDevice("cpu", mode=mode) for mode in ("python", "compiled", "ptx"))
GPU = pytest.param(NumbaDevice("cuda"), id="cuda", marks=pytest.mark.real_gpu)

# Many cases run as Python, unless TKC_ALL_NUMBA=1 asks for the time that compiling them takes.
broadly = pytest.mark.parametrize("emitted", [pytest.param(PTX if EVERYTHING else PYTHON, id="cpu"), GPU])
compiled = pytest.mark.parametrize("emitted", [pytest.param(PTX if EVERYTHING else CPU, id="cpu"), GPU])
