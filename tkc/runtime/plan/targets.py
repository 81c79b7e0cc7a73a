"""Finds the target of a device. A process loads only the back ends that it uses."""

from __future__ import annotations

from ..debug import Switches
from ..schedule.target import Target


def target_of(device: str) -> Target:
    """`device` is `cpu`, `cuda` for the current GPU, or `cuda:<number>`."""
    kind, _, ordinal = device.partition(":")
    if kind == "cpu":
        from ..cpu.target import host_cpu

        return host_cpu(Switches.from_environment())
    from ..cuda.target import installed_gpu

    return installed_gpu(Switches.from_environment(), int(ordinal) if ordinal else None)
