"""How a task runs on arrays that hold data: a warm call is one lookup, the allocations and the launches."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import is_not
from typing import Any

from ..float_mode import default_float_mode, is_default_float_mode
from ..interface import Plan, Shape
from ..messages import reworded
from .binding import BoundTask, Operand, dtype_bytes
from .library import ArrayLibrary, check_target, common_device, plan_task
from .signature import KernelTask, store_bounded
from .workspaces import KEPT_WORKSPACE, borrowed_workspace

Overlaps = tuple[tuple[int, int, bool], ...]  # an output's place, an input's, and whether they start together


@lru_cache(64)
def dtype_name(dtype: Any) -> str:
    """NumPy spells it out anew each time."""
    return str(dtype.name)


def strided_operand(array: Any, address: int, device: str) -> Operand:
    """Describes an array with strides in bytes."""
    size = array.dtype.itemsize or 1
    strides = tuple(stride // size for stride in array.strides)
    return Operand(dtype_name(array.dtype), array.shape, strides, address % 16 == 0, device=device)


def has_whole_elements(array: Any, address: int) -> bool:
    """Whether the elements are in the machine's byte order, at multiples of their size."""
    size = array.dtype.itemsize
    steps = [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1]
    return array.dtype.isnative and (not array.size or all(offset % size == 0 for offset in (address, *steps)))


def is_contiguous(operand: Operand) -> bool:
    """Whether the elements lie side by side, in row-major order."""
    shape, steps = operand.shape, enumerate(operand.strides)
    return 0 in shape or all(shape[axis] == 1 or step == math.prod(shape[axis + 1 :]) for axis, step in steps)


def byte_span(operand: Operand) -> tuple[int, int]:
    """The range of bytes that an array touches, from its first element."""
    if operand.device is None or 0 in operand.shape:
        return 0, 0
    size = dtype_bytes(operand.dtype)
    reaches = [(extent - 1) * stride * size for extent, stride in zip(operand.shape, operand.strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), size + sum(reach for reach in reaches if reach > 0)


def overlap_each_other(starts: Sequence[int], sizes: Sequence[int]) -> bool:
    spans = pairwise(sorted(zip(starts, sizes, strict=True)))
    return any(following < start + size for (start, size), (following, _) in spans)


class WarmCall:
    """All that a warm call needs, for one task and one set of layouts."""

    def __init__(self, library: EagerLibrary, task: KernelTask, bound: BoundTask, device: str) -> None:
        self.bound = bound
        self.device = device
        self.ordinal = int(device.partition(":")[2] or 0)
        has_passed = task.skips_wait_on(device)
        self.waits = task.definition.checked and task.settings.check and not has_passed
        self.plan = plan_task(bound, device, poison=has_passed)
        self.launch = self.plan.launch
        self.allocators = [library.allocator(shape, dtype, device) for shape, dtype in self.plan.outputs]
        self.workspace = library.allocator((self.plan.workspace,), "uint8", device) if self.plan.workspace else None
        self.borrows_workspace = device == "cpu" and self.plan.workspace in KEPT_WORKSPACE
        self.numbers = [
            (position, bound.number_type(slot))
            for position, (slot, operand) in enumerate(bound.operands.items())
            if operand.device is None
        ]
        self.direct_targets: dict[Any, list[int]] = {}  # layouts of `out` that need no temporary: their bytes
        self.overlapping: dict[Overlaps, tuple[WarmCall, set[int]]] = {}
        self._input_spans: list[tuple[int, int, int]] | None = None
        self._plan_without_waiting: Plan | None = None

    @property
    def input_spans(self) -> list[tuple[int, int, int]]:
        """Only a call with `out` needs them."""
        if self._input_spans is None:
            spans = enumerate(map(byte_span, self.bound.operands.values()))
            self._input_spans = [(position, low, high) for position, (low, high) in spans if high]
        return self._input_spans

    @property
    def plan_without_waiting(self) -> Plan:
        if self._plan_without_waiting is None:  # in Python 3.11, `cached_property` has a lock that a fork leaves held
            self._plan_without_waiting = plan_task(self.bound, self.device, poison=True)
        return self._plan_without_waiting


class EagerLibrary(ArrayLibrary):
    """A library whose arrays have addresses."""

    address: Callable[[Any], int]

    def probe(self, task: KernelTask, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """A key that holds all that a warm call depends on, and each value's address or the number itself."""
        raise NotImplementedError

    def allocator(self, shape: Shape, dtype: str, device: str) -> Callable[[], Any]:
        raise NotImplementedError

    def readable(self, values: Sequence[Any]) -> list[Any]:
        """The values, with copies of the arrays that kernels cannot read in place."""
        raise NotImplementedError

    def default_device(self) -> str:
        return "cpu"

    def has_data(self, values: Sequence[Any]) -> bool:
        return True

    def enqueue(self, ordinal: int, work: Callable[..., Any], *arguments: Any) -> Any:
        """Gives `work(stream, *arguments)`, with that GPU current and the address of its current stream."""
        raise NotImplementedError

    def keep_if_captured(self, ordinal: int, arrays: Sequence[Any]) -> None:
        """Keeps the memory of arrays that a graph under capture touches, if the library's allocator does not."""

    def is_writable(self, array: Any) -> bool:
        return True

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def execute(self, call: WarmCall, addresses: list[Any], outputs: Sequence[Any] | None = None) -> Sequence[Any]:
        return self.launch(call, call.launch, addresses, outputs, 0)

    def launch(
        self, call: WarmCall, launch: Any, addresses: list[Any], outputs: Sequence[Any] | None, stream: int
    ) -> Sequence[Any]:
        if call.numbers and not is_default_float_mode():  # converting a number may flush or round it
            with default_float_mode():
                return self.launch(call, launch, addresses, outputs, stream)
        for position, convert in call.numbers:
            addresses[position] = convert(addresses[position])
        try:
            if outputs is None:
                outputs = [allocate() for allocate in call.allocators]
            # On a GPU, the pool reuses it only in the order of the stream.
            workspace = None if call.workspace is None or call.borrows_workspace else call.workspace()
        except (MemoryError, RuntimeError) as error:  # PyTorch raises the second
            if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate", str(error)):
                raise
            raise reworded(error, call.plan.no_memory()) from None
        addresses += map(self.address, outputs)
        if call.borrows_workspace:
            with borrowed_workspace(call.plan.workspace) as address:
                launch([*addresses, address], stream)
            return outputs
        addresses.append(0 if workspace is None else self.address(workspace))
        launch(addresses, stream)
        return outputs

    def prepare(self, task: KernelTask, values: Sequence[Any]) -> tuple[WarmCall, list[Any], Sequence[Any]]:
        """The warm call, the addresses, and the values, which must be kept alive as they may be copies."""
        warm_calls = task.declaration.warm_calls
        key, addresses = self.probe(task, values)
        call = warm_calls.get(key)
        if call is None and any(map(is_not, copies := self.readable(values), values)):
            key, addresses = self.probe(task, values := copies)
            call = warm_calls.get(key)
        if call is None:
            operands = [self.describe(value) for value in values]
            device = common_device(task, [operand.device for operand in operands]) or self.default_device()
            call = WarmCall(self, task, BoundTask(task, operands), device)
            task.declaration.remember(key, call)
        return call, addresses, values

    def run_eagerly(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        key, addresses = self.probe(task, values)
        call = task.declaration.warm_calls.get(key)
        if call is None:
            call, addresses, values = self.prepare(task, values)
        return self.execute(call, addresses)

    run = run_eagerly

    def run_into(self, task: KernelTask, values: Sequence[Any], targets: Sequence[Any]) -> None:
        call, addresses, values = self.prepare(task, values)
        key, starts = self.probe(task, targets)
        sizes = call.direct_targets.get(key)
        if sizes is None:
            sizes = self._check_targets(task, call, targets)
            if sizes is not None and len(call.direct_targets) < 8:
                call.direct_targets[key] = sizes
        if not all(map(self.is_writable, targets)):
            raise ValueError(f"{task.declaration.name}: out must be writable, but is read-only")

        if sizes is None or (len(sizes) > 1 and overlap_each_other(starts, sizes)):
            outputs = self.execute(call, addresses)
        else:
            overlaps = tuple(
                (place, position, start == addresses[position])
                for place, (start, size) in enumerate(zip(starts, sizes, strict=True))
                for position, low, high in call.input_spans
                if start < addresses[position] + high and addresses[position] + low < start + size
            )
            if not overlaps:
                self.execute(call, addresses, targets)
                return
            call, apart = call.overlapping.get(overlaps) or self._prepare_overlapping(call, overlaps)
            outputs = [call.allocators[place]() if place in apart else one for place, one in enumerate(targets)]
            self.execute(call, addresses, outputs)
        for target, output in zip(targets, outputs, strict=True):
            if output is not target:
                self.assign(target, output)

    def _prepare_overlapping(self, call: WarmCall, overlaps: Overlaps) -> tuple[WarmCall, set[int]]:
        """A call that writes in place what it can, and the places of the outputs that need memory of their own."""
        task, operands = call.bound.task, list(call.bound.operands.values())
        dtypes = [dtype for _, dtype in call.plan.outputs]
        apart = {place for place, at, is_same in overlaps if not is_same or operands[at].dtype != dtypes[place]}
        asked = tuple((task.outputs[place], task.inputs[at]) for place, at, _ in overlaps if place not in apart)
        in_place = WarmCall(self, task, BoundTask(task, operands, overwrites=asked), call.device) if asked else call
        apart |= {task.outputs.index(pair[0]) for pair in asked if pair not in in_place.plan.overwrites}
        return store_bounded(call.overlapping, overlaps, (in_place, apart))  # type: ignore[no-any-return]

    def _check_targets(self, task: KernelTask, call: WarmCall, targets: Sequence[Any]) -> list[int] | None:
        """Their sizes in bytes if kernels can write them in place."""
        direct = all(copy is target for copy, target in zip(self.readable(targets), targets, strict=True))
        for slot, target, (shape, dtype) in zip(task.outputs, targets, call.plan.outputs, strict=True):
            operand = self.describe(target)
            check_target(task, slot, operand, shape, dtype, call.device)
            direct = direct and operand.aligned and not operand.conjugated and is_contiguous(operand)
        return [math.prod(shape) * dtype_bytes(dtype) for shape, dtype in call.plan.outputs] if direct else None
