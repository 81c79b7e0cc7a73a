"""Chooses the library and the device of a call, and brings its values there."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..float_mode import in_default_float_mode
from .library import ADAPTERS, NUMBER_TYPES, ArrayLibrary, mixed_devices
from .numpy_arrays import NUMPY_LIBRARY, without_repeats
from .plain_arrays import require_plain
from .signature import Declaration, is_integer_symbol

LIBRARY_OF_TYPE: dict[type, ArrayLibrary] = {np.ndarray: NUMPY_LIBRARY}
LIBRARY_OF_CALL: dict[tuple[type, ...], ArrayLibrary] = {}  # for the calls in which nothing needs converting


def library_of(value: Any) -> ArrayLibrary | None:
    """None for anything but an array. A framework that is not imported yet cannot have made the value."""
    library = LIBRARY_OF_TYPE.get(type(value))
    if library is not None:
        return library
    if isinstance(value, np.ndarray):
        return LIBRARY_OF_TYPE.setdefault(type(value), NUMPY_LIBRARY)
    for module, adapter in ADAPTERS.items():
        if isinstance(value, getattr(sys.modules.get(module), adapter.array_class, ())):
            return LIBRARY_OF_TYPE.setdefault(type(value), adapter.library())
    return None


def as_operand(value: Any, what: str, dtype_if_empty: str = "float64") -> Any:
    """A number or an array. A NumPy array without axes becomes a number, and so belongs to no device."""
    if isinstance(value, np.ndarray | list | tuple):
        require_plain(value, what)
    if isinstance(value, list | tuple | range):
        try:
            value = in_default_float_mode(np.asarray, value)
        except ValueError as error:
            raise ValueError(f"{what} is not a rectangular array: {error}") from None
        value = value if value.size else value.astype(dtype_if_empty)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSUMm":
            raise TypeError(f"{what} must hold numbers, but has dtype {value.dtype}")
        return np.asarray(value) if value.ndim else value[()]
    if isinstance(value, NUMBER_TYPES) or library_of(value):
        return value
    if is_integer_symbol(value):  # for a real, which is a constant of the graph
        return int(value)
    kinds = "a NumPy, CuPy, PyTorch, JAX or Dask array"
    raise TypeError(f"{what} must be a number or {kinds}, but is {type(value).__name__}")


def resolve_device(device: Any, library: ArrayLibrary, present: Sequence[str | None]) -> str:
    """`cuda` is the GPU that the arrays are on already, or else the current one."""
    kind, _, ordinal = str(device).partition(":")
    if kind == "cpu":
        return "cpu"
    if kind != "cuda" or not (ordinal.isdecimal() or not ordinal):
        raise ValueError(f'device must be "cpu" or "cuda", but is {device!r}')
    current = library.current_gpu()
    gpus = {place for place in present if place and place != "cpu"}
    return f"cuda:{int(ordinal)}" if ordinal else gpus.pop() if len(gpus) == 1 else current


def move_operand(library: ArrayLibrary, array: Any, device: str) -> Any:
    """Moves each element of a broadcast NumPy or CuPy array once."""
    if not isinstance(getattr(array, "strides", None), tuple) or all(array.strides) or not array.size:
        return library.move(array, device)
    moved = library.move(without_repeats(array), device)
    return np.broadcast_to(moved, array.shape)  # dispatches to CuPy for its arrays


def copy_without_repeats(array: np.ndarray) -> np.ndarray:
    copy = without_repeats(array).copy("K")
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)


def is_native(library: ArrayLibrary, value: Any) -> bool:
    """Whether the library takes every value of this type as it is."""
    if library is NUMPY_LIBRARY:
        return type(value) is np.ndarray or isinstance(value, NUMBER_TYPES)
    return isinstance(value, NUMBER_TYPES) or library_of(value) is library


def place_values(
    declaration: Declaration, slots: Sequence[str], values: Sequence[Any], device: Any
) -> tuple[ArrayLibrary, Sequence[Any]]:
    """The call's library, and the values as its arrays or as numbers."""
    types = tuple(map(type, values))
    if device is None and types in LIBRARY_OF_CALL:
        return LIBRARY_OF_CALL[types], values

    kernel = declaration.name
    labels = [declaration.describe_slot(slot) for slot in slots]
    declared = [getattr(declaration.arguments.get(slot), "type", "") for slot in slots]
    placed = [
        value
        if kind == "int" and is_integer_symbol(value)
        else as_operand(value, f"{kernel}: {label}", kind if kind in ("int", "bool") else "float64")
        for value, label, kind in zip(values, labels, declared, strict=True)
    ]
    owners = [library_of(value) for value in placed]
    frameworks = {
        owner: label for owner, label in zip(owners, labels, strict=True) if owner not in (None, NUMPY_LIBRARY)
    }
    if len(frameworks) > 1:
        listed = " and ".join(f"{label} is a {owner.name} array" for owner, label in frameworks.items() if owner)
        raise TypeError(f"{kernel}: {listed}; NumPy mixes with one framework, but two frameworks do not mix")
    library = next(iter(frameworks), None) or NUMPY_LIBRARY
    if len(LIBRARY_OF_CALL) < 4096 and all(is_native(library, value) for value in values):
        LIBRARY_OF_CALL[types] = library

    if NUMPY_LIBRARY in owners:
        is_kept = library.is_traced(placed)  # for a backward pass, whose framework cannot see a NumPy array change
        placed = [
            library.adopt(copy_without_repeats(value) if is_kept else value) if owner is NUMPY_LIBRARY else value
            for value, owner in zip(placed, owners, strict=True)
        ]
    if library.is_distributed:
        if device is not None:
            raise TypeError(f"{kernel}: {library.name} arrays are computed where their pieces lie; drop device")
        return library, placed
    homes = [library_of(value) for value in placed]
    places = [home.device_of(value) if home else None for value, home in zip(placed, homes, strict=True)]
    if device is None:
        if len(set(homes) - {None}) > 1:  # NumPy and CuPy; other libraries compare their own arrays' devices
            raise mixed_devices(declaration, dict(zip(slots, places, strict=True)))
        return library, placed
    if str(device).startswith("cuda"):
        declaration.module.require_device("cuda")
    device = resolve_device(device, library, places)
    moved = [move_operand(home, value, device) if home else value for value, home in zip(placed, homes, strict=True)]
    return library.on_device(device), moved


def send_home(library: ArrayLibrary, gradient: Any, argument: Any) -> Any:
    """A gradient as an array of its argument's kind, on its argument's device."""
    if isinstance(argument, NUMBER_TYPES) or is_integer_symbol(argument):
        return gradient
    home = library_of(argument) or NUMPY_LIBRARY
    if home is NUMPY_LIBRARY:
        return library.release(gradient)
    device = home.device_of(argument)
    return gradient if device is None else home.move(gradient, device)
