"""Wall-clock timing."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any


def seconds_once(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    start = time.perf_counter()
    wait(call())
    return time.perf_counter() - start


def median_seconds(call: Callable[[], Any], wait: Callable[[Any], Any], budget: float = 0.4) -> float:
    """After two warm-up calls, of at least three calls and as many more as fit in `budget` seconds."""
    for _ in range(2):
        wait(call())
    times: list[float] = []
    stop = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < stop:
        times.append(seconds_once(call, wait))
    return statistics.median(times)


def waiter(device: str) -> Callable[[Any], None]:
    """A function that returns when the device has finished its work."""
    if device == "cpu":
        return lambda _: None
    import cupy

    return lambda _: cupy.cuda.runtime.deviceSynchronize()


def least_seconds(call: Callable[[], Any], wait: Callable[[Any], Any], budget: float = 0.02) -> float:
    """Of at least two calls, and as many more as fit in `budget` seconds. Other work can only slow a call down."""
    times = [seconds_once(call, wait)]
    while len(times) < 2 or sum(times) < budget:
        times.append(seconds_once(call, wait))
    return min(times)
