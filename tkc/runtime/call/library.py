"""What the calling layer needs of an array library."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..interface import Plan, Shape
from ..process_state import planning_context
from .binding import PYTHON_NUMBERS, BoundTask, Operand
from .profiling import range_name, with_nvtx_range
from .signature import Declaration, KernelTask, is_integer_symbol

NUMBER_TYPES = (bool, int, float, complex, np.generic)
Library = TypeVar("Library", bound="ArrayLibrary")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def mixed_devices(declaration: Declaration, places: Mapping[str, str | None]) -> ValueError:
    listed = ", ".join(f"{declaration.describe_slot(slot)} is on {place}" for slot, place in places.items() if place)
    option = declaration.option_names["device"]
    return ValueError(f'{declaration.name}: {listed}; move them to one device, or pass {option}="cpu" or "cuda"')


def common_device(task: KernelTask, places: Sequence[str | None]) -> str | None:
    devices = set(places) - {None}
    if len(devices) > 1:
        raise mixed_devices(task.declaration, dict(zip(task.inputs, places, strict=True)))
    return next(iter(devices), None)


def plan_task(bound: BoundTask, device: str, poison: bool = False) -> Plan:
    bound.task.declaration.module.require_device(device)
    return with_nvtx_range(plan_on_any_device(bound, device, poison), range_name(bound.task), device)


def plan_on_any_device(bound: BoundTask, device: str, poison: bool = False) -> Plan:
    """The first plan loads the planner and a back end. A fork waits for that, as it does for the plan."""
    with planning_context():
        from ..plan.planner import ClassPlans, make_plan

        declaration = bound.task.declaration
        known = declaration.class_plans = declaration.class_plans or ClassPlans()
        return bound.with_batch_axes(make_plan(bound.request(poison), declaration.module.target(device), known))


class ArrayLibrary:
    """NumPy, CuPy, PyTorch, JAX, Dask or DTensor. A device is `cpu` or `cuda:<number>`."""

    name: str
    is_distributed = False  # its arrays lie on several devices or machines
    has_plain_arrays = False  # they are nothing but memory, with no history that a copy must take along

    def run(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        """The task's outputs. In a framework this is a differentiable operation."""
        raise NotImplementedError

    def in_context(self, task: KernelTask) -> KernelTask:
        """A user's call, with the settings that it takes from the framework. Its derivatives inherit them."""
        return task

    def run_into(self, task: KernelTask, values: Sequence[Any], targets: Sequence[Any]) -> None:
        raise NotImplementedError

    def describe_array(self, array: Any) -> Operand:
        raise NotImplementedError

    def outline(self, array: Any) -> Operand:
        """As `describe_array`, but only the dtype, shape and device count, so that the array needs no data."""
        return self.describe_array(array)

    def describe(self, value: Any, layout: bool = True) -> Operand:
        if isinstance(value, np.generic):
            return Operand(value.dtype.name)
        for kind, dtype in PYTHON_NUMBERS.items():
            if isinstance(value, kind):
                return Operand(dtype, weak=True)
        if is_integer_symbol(value):
            return Operand("int64", weak=True)
        return self.describe_array(value) if layout else self.outline(value)

    def device_of(self, array: Any) -> str | None:
        """None if the array follows the others."""
        return self.describe_array(array).device

    def current_gpu(self) -> str:
        """Raises RuntimeError if there is none."""
        raise NotImplementedError

    def on_device(self, device: str) -> ArrayLibrary:
        """The library that holds this one's arrays on that device."""
        return self

    def move(self, array: Any, device: str) -> Any:
        """The array itself if it is there already."""
        raise NotImplementedError

    def adopt(self, array: np.ndarray) -> Any:
        """A NumPy array as an array that `move` takes."""
        return array

    def release(self, array: Any) -> Any:
        """An array as a NumPy array."""
        return self.move(array, "cpu")

    def filled(self, shape: Shape, dtype: str, device: str | None, index: Any, value: Any) -> Any:
        """Zeros, with `value` at `index`."""
        raise NotImplementedError

    def is_traced(self, values: Sequence[Any]) -> bool:
        """Whether a framework may differentiate or transform what is computed from these."""
        return False

    def private_copy(self, array: Any) -> Any:
        """An array of the same values, which later changes to this one do not reach."""
        return array.copy()

    def states_of(self, arrays: Sequence[Any]) -> list[Any]:
        """What shows some changes in place without a look at the elements."""
        return [(array.shape, array.dtype) for array in arrays]

    def has_data(self, values: Sequence[Any]) -> bool:
        """Whether the arrays lie in memory that can be read now, through `EagerLibrary.probe`."""
        return False

    def is_symbolic(self, task: KernelTask, values: Sequence[Any]) -> bool:
        """Whether a framework is tracing the call for sizes that it does not know yet."""
        return False


def made_once(make: Callable[[], Library]) -> Callable[[], Library]:
    """Libraries are compared by identity, so threads that race must get the same one, which `cache` does not ensure."""
    made: dict[None, Library] = {}
    return lambda: made.get(None) or made.setdefault(None, make())


def check_target(task: KernelTask, slot: str, operand: Operand, shape: Shape, dtype: str, device: str | None) -> None:
    prefix = f"{task.declaration.name}: result '{slot}'"
    if operand.dtype != dtype:
        raise TypeError(f"{prefix} has dtype {dtype}, but out has {operand.dtype}")
    if operand.shape != tuple(shape):
        raise ValueError(f"{prefix} has shape {tuple(shape)}, but out has {operand.shape}")
    if operand.device != device:
        raise ValueError(f"{prefix} is on {device}, but out is on {operand.device}")


class Adapter(NamedTuple):
    """Of a framework whose arrays are instances of that class of its module."""

    array_class: str
    library: Callable[[], ArrayLibrary]


ADAPTERS: dict[str, Adapter] = {}  # by module, subclasses first. They lie above this layer, so `kernel.py` enters them.
