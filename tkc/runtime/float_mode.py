"""Runs Python code in IEEE's default floating-point mode: rounding to nearest, with subnormal numbers.

Each thread has its own mode, and a new thread inherits its creator's. XLA flushes subnormals in its callbacks, and so
does a thread after `torch.set_flush_denormal` or after loading a library that was built with -ffast-math.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

FLOAT_ENVIRONMENT_BYTES = 64  # more than any system's fenv_t


def is_default_float_mode(normal: float = sys.float_info.min, nudge: float = sys.float_info.epsilon / 8) -> bool:
    """The numbers are parameters, so that Python cannot fold the arithmetic."""
    return normal * 0.5 > 0.0 and 1.0 + nudge == 1.0 - nudge


def default_float_environment() -> ctypes.c_void_p:
    """C's FE_DFL_ENV."""
    if sys.platform == "darwin":
        return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_FE_DFL_ENV")))
    return ctypes.c_void_p(-1)


@contextmanager
def default_float_mode() -> Iterator[None]:
    if is_default_float_mode():
        yield
        return
    library, saved = ctypes.CDLL(None), ctypes.create_string_buffer(FLOAT_ENVIRONMENT_BYTES)
    library.fegetenv(saved)
    try:
        library.fesetenv(default_float_environment())
        yield
    finally:
        library.fesetenv(saved)


def in_default_float_mode(function: Callable[..., Any], *arguments: Any) -> Any:
    """For warm calls, where a `with` would cost too much."""
    if is_default_float_mode():
        return function(*arguments)
    with default_float_mode():
        return function(*arguments)
