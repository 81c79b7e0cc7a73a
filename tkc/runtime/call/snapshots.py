"""Keeps a pullback from computing with arguments that were changed in place after its call.

Small arguments are copied. A large one would cost too much, so it is watched instead: through its version counter if
it has one, and through a fingerprint of sampled elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from ..process_state import planning_context
from .eager import EagerLibrary, is_contiguous
from .library import NUMBER_TYPES, ArrayLibrary
from .samples import HostSampler, Sampler
from .signature import KernelTask

LARGEST_COPIED_ARGUMENT = 1 << 20  # bytes

# With any number of axes, the layouts of so many arrays fit in the arguments of a GPU launch.
SAMPLED_AT_ONCE = 4
COPIED_AT_ONCE = 16


class ArgumentGroup(NamedTuple):
    """The positions of the arguments that one sampler deals with."""

    sampler: Sampler
    sampled: Sequence[int]
    copied: Sequence[int]


class Watch(NamedTuple):
    """Some large arguments, and their state at the call."""

    sampler: Sampler
    fingerprint: Any
    addresses: Sequence[int]
    arrays: Sequence[Any]
    states: Sequence[Any]


def is_large(value: Any) -> bool:
    return not isinstance(value, NUMBER_TYPES) and value.nbytes > LARGEST_COPIED_ARGUMENT


def batches(items: Sequence[int], size: int) -> list[Sequence[int]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


class WarmSnapshot:
    """What a snapshot does with each argument, for one task and one set of layouts."""

    def __init__(self, library: EagerLibrary, task: KernelTask, values: Sequence[Any]) -> None:
        operands = list(map(library.describe, values))
        large, copied_by_launch = [], []
        self.copied_by_library = []
        for position, (value, operand) in enumerate(zip(values, operands, strict=True)):
            if is_large(value):
                large.append(position)
            elif operand.device is None:
                continue
            elif library.has_plain_arrays and operand.device != "cpu" and operand.aligned and is_contiguous(operand):
                copied_by_launch.append(position)
            else:
                self.copied_by_library.append(position)

        self.groups = []
        chosen = batches(large, SAMPLED_AT_ONCE), batches(copied_by_launch, COPIED_AT_ONCE)
        for sampled, copied in zip_longest(*chosen, fillvalue=()):
            listed = " or ".join(f"'{task.inputs[position]}'" for position in sampled)
            message = (
                f"{task.declaration.name}: argument {listed} was changed in place after vjp, and the pullback needs"
                " it as it was; call the pullback first, or give vjp a copy"
            )
            watched, small = ([operands[position] for position in each] for each in (sampled, copied))
            device = str((watched or small)[0].device)
            if device == "cpu":
                sampler: Sampler = HostSampler(watched, message)
            else:
                with planning_context():
                    from .device_samples import DeviceSampler

                    target = task.declaration.module.target(device)
                    sampler = DeviceSampler(library, watched, small, message, target, device)
            self.groups.append(ArgumentGroup(sampler, sampled, copied))


class Snapshot:
    """`values` are a call's arguments as its pullback is to read them."""

    def __init__(self, library: ArrayLibrary, task: KernelTask, values: Sequence[Any]) -> None:
        self.library, self.values = library, list(values)
        self.watches: list[Watch] = []
        if not library.has_data(values):
            self.values = [one if isinstance(one, NUMBER_TYPES) else library.private_copy(one) for one in values]
            return
        assert isinstance(library, EagerLibrary)
        warm, addresses = self._prepare(library, task)
        values = self.values
        for position in warm.copied_by_library:
            values[position] = library.private_copy(values[position])
        for sampler, sampled, copied in warm.groups:
            starts = [addresses[position] for position in (*sampled, *copied)]
            fingerprint, copies = sampler.take(starts)
            for position, copy in zip(copied, copies, strict=True):
                values[position] = copy
            if sampled:
                arrays = [values[position] for position in sampled]
                watch = Watch(sampler, fingerprint, starts[: len(sampled)], arrays, library.states_of(arrays))
                self.watches.append(watch)

    def _prepare(self, library: EagerLibrary, task: KernelTask) -> tuple[WarmSnapshot, list[Any]]:
        """Also gives the addresses. A large argument that kernels cannot read in place is replaced by a copy."""
        warm_calls = task.declaration.warm_calls
        key, addresses = library.probe(task, self.values)
        warm = warm_calls.get((Snapshot, key))
        if warm is None:
            self.values = [library.readable([value])[0] if is_large(value) else value for value in self.values]
            key, addresses = library.probe(task, self.values)
            warm = warm_calls.get((Snapshot, key))
        if warm is None:
            warm = WarmSnapshot(library, task, self.values)
            task.declaration.remember((Snapshot, key), warm)
        return warm, addresses

    def start_checks(self) -> list[int]:
        """Raises RuntimeError after a change, or gives the tickets for `finish_checks`."""
        tickets = []
        for sampler, fingerprint, addresses, arrays, states in self.watches:
            if self.library.states_of(arrays) != states:
                raise RuntimeError(sampler.message)
            tickets.append(sampler.start_check(fingerprint, addresses))
        return tickets

    def finish_checks(self, tickets: Sequence[int], gradients: Sequence[Any]) -> None:
        """Raises if a GPU has reported a change by now. One that it finds later makes the gradients NaN."""
        for watch, ticket in zip(self.watches, tickets, strict=True):
            watch.sampler.finish_check(watch.fingerprint, watch.addresses, ticket, gradients)
