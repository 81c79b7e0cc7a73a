"""Keeps a pullback from computing with arguments that were changed in place after its call.

Small arguments are copied. A large one would cost too much, so it is watched instead: through its version counter if
it has one, and through a fingerprint of sampled elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..process_state import planning_context
from .eager import EagerLibrary
from .library import NUMBER_TYPES, ArrayLibrary
from .samples import HostSampler, Sampler
from .signature import KernelTask

LARGEST_COPIED_ARGUMENT = 1 << 20  # bytes
SAMPLED_AT_ONCE = 4  # arrays; with any number of axes, their layouts fit in the arguments of a GPU launch


class WatchedArrays:
    """Some large arguments, and their state at the call."""

    def __init__(self, library: EagerLibrary, task: KernelTask, names: Sequence[str], arrays: Sequence[Any]) -> None:
        self.library, self.task, self.names = library, task, names
        samplers = task.declaration.warm_calls
        key, self.addresses = library.probe(task, arrays)
        sampler = samplers.get((Sampler, key))
        if sampler is None:
            arrays = library.readable(arrays)
            key, self.addresses = library.probe(task, arrays)
            sampler = samplers.get((Sampler, key)) or self._new_sampler(arrays)
            task.declaration.remember((Sampler, key), sampler)
        self.arrays = arrays
        self.sampler: Sampler = sampler
        self.states = self._states()
        self.fingerprint = sampler.take(self.addresses)

    def _states(self) -> list[tuple[Any, ...]]:
        library = self.library
        return [(library.address(array), array.shape, array.dtype, library.version_of(array)) for array in self.arrays]

    def _new_sampler(self, arrays: Sequence[Any]) -> Sampler:
        operands = list(map(self.library.describe, arrays))
        device = str(operands[0].device)
        if device == "cpu":
            return HostSampler(operands)
        with planning_context():
            from .device_samples import DeviceSampler

            return DeviceSampler(self.library, operands, device, self.task.declaration.module.target(device))

    def start_check(self) -> None:
        if self._states() != self.states:
            raise self._error()
        self.sampler.compare(self.addresses, self.fingerprint)

    def raise_if_changed(self) -> None:
        if self.sampler.has_changed(self.fingerprint):
            raise self._error()

    def _error(self) -> RuntimeError:
        listed = " or ".join(f"'{name}'" for name in self.names)
        return RuntimeError(
            f"{self.task.declaration.name}: argument {listed} was changed in place after vjp, and the pullback needs"
            " it as it was; call the pullback first, or give vjp a copy"
        )


class Snapshot:
    """`values` are a call's arguments as its pullback is to read them."""

    def __init__(self, library: ArrayLibrary, task: KernelTask, values: Sequence[Any]) -> None:
        self.library, self.values = library, list(values)
        self.watched: list[WatchedArrays] = []
        large, can_watch = [], library.has_data(values)
        for position, value in enumerate(values):
            if isinstance(value, NUMBER_TYPES):
                continue
            if can_watch and value.nbytes > LARGEST_COPIED_ARGUMENT:
                large.append(position)
            else:
                self.values[position] = library.private_copy(value)
        for first in range(0, len(large), SAMPLED_AT_ONCE):
            assert isinstance(library, EagerLibrary)
            positions = large[first : first + SAMPLED_AT_ONCE]
            names, arrays = ([items[at] for at in positions] for items in (task.inputs, values))
            self.watched.append(WatchedArrays(library, task, names, arrays))
            for position, array in zip(positions, self.watched[-1].arrays, strict=True):
                self.values[position] = array  # a copy, if kernels cannot read the argument in place

    def check_before(self) -> None:
        """Raises RuntimeError after a change. A GPU may answer only later."""
        for watched in self.watched:
            watched.start_check()
            watched.raise_if_changed()

    def check_after(self, gradients: Sequence[Any]) -> None:
        """Raises if a GPU has reported a change by now. One that it finds later makes the gradients NaN."""
        for watched in self.watched:
            if self.library.has_data(gradients):
                watched.sampler.poison(watched.fingerprint, gradients)
            watched.raise_if_changed()
