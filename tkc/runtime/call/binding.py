"""Checks a call against the kernel's signature, and works out its sizes and dtypes. No data is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..interface import Layout, Request, Shape, Sizes
from .signature import COMPLEX_SPEC_TYPES, Declaration, KernelTask, Settings, SymbolicInteger, describe_type

DTYPE_OF_PINNED = {"f32": "float32", "f64": "float64", "c64": "complex64", "c128": "complex128"}
REAL_DTYPES = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float32": "float32",
    "float64": "float64",
    "complex64": "float32",
    "complex128": "float64",
}
COMPLEX_DTYPES = {"float32": "complex64", "float64": "complex128"}
INTEGER_DTYPES = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Operand(NamedTuple):
    """A value without its data."""

    dtype: str
    shape: Shape = ()
    strides: Shape = ()  # in elements
    aligned: bool = True
    conjugated: bool = False
    device: str | None = None  # None for a number, which is passed by value
    weak: bool = False  # a Python number, which has no precision of its own


def dense_operand(dtype: str, shape: Sequence[int], device: str) -> Operand:
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * shape[axis]
    return Operand(dtype, tuple(shape), tuple(strides), device=device)


def dtype_bytes(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("abcdefghijklmnopqrstuvwxyz")) // 8


def check_dtype(kernel: str, what: str, declared: str, operand: Operand) -> None:
    dtype = operand.dtype
    if declared == "bool":
        fits = dtype == "bool"
    elif declared == "int":
        fits = dtype in INTEGER_DTYPES
    elif declared in DTYPE_OF_PINNED and not operand.weak:
        fits = dtype == DTYPE_OF_PINNED[declared]
    elif dtype.startswith("complex"):
        fits = declared in COMPLEX_SPEC_TYPES and dtype in REAL_DTYPES
    else:
        fits = dtype in REAL_DTYPES or dtype in INTEGER_DTYPES or dtype == "bool"
    if not fits:
        expected = f"{declared} ({DTYPE_OF_PINNED[declared]})" if declared in DTYPE_OF_PINNED else declared
        limit = "; the widest dtypes are float64 and complex128" if dtype in ("float128", "complex256") else ""
        raise TypeError(f"{kernel}: {what} must be {expected}, but has dtype {dtype}{limit}")


def check_broadcast(kernel: str, what: str, shape: Shape, full: Shape) -> None:
    if len(shape) > len(full) or any(
        have != want and have != 1 for have, want in zip(shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(f"{kernel}: {what} has shape {tuple(shape)}, which does not broadcast to {tuple(full)}")


class Binding:
    """The sizes, shapes and dtypes that follow from a call's arguments."""

    def __init__(
        self, declaration: Declaration, settings: Settings, operands: Sequence[Operand], double: bool = True
    ) -> None:
        """Without `double` the array library has no 64-bit types, as JAX by default."""
        self.declaration = declaration
        self.operands = dict(zip(declaration.operands, operands, strict=False))
        self.double, self.autocast = double, settings.autocast
        for name, operand in self.operands.items():
            argument = declaration.arguments[name]
            check_dtype(declaration.name, f"argument '{name}'", argument.type, operand)
            if len(operand.shape) != len(argument.extents):
                raise ValueError(
                    f"{declaration.name}: argument '{name}' is declared {describe_type(argument)}, of rank"
                    f" {len(argument.extents)}, but has shape {operand.shape}, of rank {len(operand.shape)}"
                )
        integers = [int(value) if isinstance(value, SymbolicInteger) else value for value in settings.integers]
        self.sizes, self.shapes = self._bind_sizes(dict(zip(declaration.integers, integers, strict=True)))
        declaration.definition.require(self.sizes)
        self.storage = self._choose_storage()
        self.precision = "float64" if self.storage == "float64" else "float32"

    def _bind_sizes(self, sizes: Sizes) -> tuple[Sizes, dict[str, Shape]]:
        declaration = self.declaration
        sources = {name: f"argument '{name}'" for name in sizes}
        for size, name, axis, scale, offset in declaration.definition.bindings:
            if size not in sizes:
                extent = self.operands[name].shape[axis]
                sizes[size], sources[size] = (extent - offset) // scale, f"axis {axis} of '{name}'"
                if (extent - offset) % scale != 0 or sizes[size] < 0:
                    raise ValueError(
                        f"{declaration.name}: axis {axis} of argument '{name}' has extent {extent}, which is not"
                        f" {declaration.arguments[name].extents[axis]} for any whole {size} >= 0"
                    )
        found = declaration.definition.shapes(sizes)
        shapes = dict(zip((*declaration.arguments, *declaration.results), found.arguments + found.results, strict=True))
        for name, operand in self.operands.items():
            argument = declaration.arguments[name]
            for axis, (have, want) in enumerate(zip(operand.shape, shapes[name], strict=True)):
                if have != want:
                    words = "".join(c if f"_{c}".isidentifier() else " " for c in argument.extents[axis]).split()
                    known = [f"; {size} = {sizes[size]} from {sources[size]}" for size in sources if size in words]
                    raise ValueError(
                        f"{declaration.name}: argument '{name}' has shape {operand.shape}, but"
                        f" {describe_type(argument)} needs {shapes[name]}{''.join(known)}"
                    )
        return found.sizes, shapes

    def _choose_storage(self) -> str:
        """The dtype of a `real` result."""
        arguments = self.declaration.arguments
        found = {
            REAL_DTYPES[operand.dtype]
            for name, operand in self.operands.items()
            if arguments[name].type in ("real", "complex") and arguments[name].extents and operand.dtype in REAL_DTYPES
        }
        if "float64" in found or (not found and self.double):
            return "float64"
        if len(found) != 1 or any(result.type == "complex" for result in self.declaration.results.values()):
            return "float32"
        return found.pop()

    def half_dtype(self) -> str:
        """The call's precision, if that is a half and no array is held in more; else that of autocast."""
        arrays = (operand for name, operand in self.operands.items() if self.declaration.arguments[name].extents)
        dtypes = {self.storage, *(operand.dtype for operand in arrays if operand.dtype in REAL_DTYPES)}
        if dtypes in ({"float16"}, {"bfloat16"}):
            return self.storage
        return "" if "float64" in dtypes else self.autocast

    def dtype_of(self, name: str) -> str:
        """The dtype of a result, or of the gradient of an argument."""
        declaration = self.declaration
        if name in declaration.results:
            declared = declaration.results[name].type
        else:
            operand, declared = self.operands[name], declaration.arguments[name].type
            if operand.dtype in REAL_DTYPES and not operand.weak:
                return operand.dtype
            if declared in COMPLEX_SPEC_TYPES and not operand.dtype.startswith("complex"):
                declared = {"complex": "real", "c64": "f32", "c128": "f64"}[declared]
        if declared in ("f64", "c128") and not self.double:
            raise TypeError(f"{declaration.name}: '{name}' is {declared}, which needs the option jax_enable_x64")
        by_type = {
            "bool": "bool",
            "int": "int64",
            "real": self.storage,
            "wide_real": self.precision,
            "complex": COMPLEX_DTYPES[self.precision],
        }
        return (by_type | DTYPE_OF_PINNED)[declared]


class BoundTask:
    """A task with checked operands: what its outputs will be, and its request to the planner."""

    def __init__(self, task: KernelTask, operands: Sequence[Operand], double: bool = True) -> None:
        self.task = task
        self.operands = dict(zip(task.inputs, operands, strict=True))
        self.batch = self.operands[task.mapped[0]].shape[0] if task.mapped else None
        examples = {
            slot: operand._replace(shape=operand.shape[1:]) if slot in task.mapped else operand
            for slot, operand in self.operands.items()
        }
        declaration = task.declaration
        self.binding = Binding(declaration, task.settings, list(examples.values()), double)
        for slot in task.extras:
            name = self.origin(slot)
            if name is not None:
                what = declaration.describe_slot(slot)
                is_complex = (declaration.results.get(name) or declaration.arguments[name]).type in COMPLEX_SPEC_TYPES
                check_dtype(declaration.name, what, "complex" if is_complex else "real", examples[slot])
                check_broadcast(declaration.name, what, examples[slot].shape, self.binding.shapes[name])

    def origin(self, slot: str) -> str | None:
        """The kernel's argument or result whose shape the slot has."""
        prefix, _, name = slot.rpartition(":")
        if prefix in ("saved", "kept", "at") or (prefix == "cot" and self.task.program.startswith("entry")):
            return None
        return self.task.declaration.origins[name] if self.task.of_adjoint else name

    def format_of(self, slot: str) -> tuple[Shape, str] | None:
        """The shape and dtype of an output; only the planner knows those of a residual."""
        name = self.origin(slot)
        if name is None:
            return None
        leading = () if self.batch is None else (self.batch,)
        dtype = self.binding.dtype_of(name)
        if self.task.of_adjoint and self.task.program == "forward":  # a residual, which must lose nothing
            precision = "float64" if REAL_DTYPES[dtype] == "float64" else self.binding.precision
            is_complex = self.task.declaration.arguments[name].type in COMPLEX_SPEC_TYPES
            dtype = COMPLEX_DTYPES[precision] if is_complex else precision
        return (*leading, *self.binding.shapes[name]), dtype

    def number_type(self, slot: str) -> Any:
        """The Python type in which a number for this slot is passed."""
        dtype = self.operands[slot].dtype
        is_residual = slot.startswith("saved:") or slot in self.task.declaration.results
        if slot.startswith("at:") or (is_residual and "int" in dtype):
            return int
        if is_residual and dtype == "bool":
            return bool
        if slot in self.task.declaration.arguments and self.task.declaration.arguments[slot].type == "bool":
            return bool
        return complex if dtype.startswith("complex") else float

    def _layout(self, slot: str) -> Layout:
        operand, name = self.operands[slot], self.origin(slot)
        shape, strides, step = operand.shape, operand.strides, 0
        if slot in self.task.mapped:
            shape, strides, step = shape[1:], strides[1:], strides[0]
        if name is not None:
            full = self.binding.shapes[name]
            missing = len(full) - len(shape)
            kept = (
                stride if have == want else 0 for stride, have, want in zip(strides, shape, full[missing:], strict=True)
            )
            shape, strides = full, (*[0] * missing, *kept)
        if self.batch is not None:
            shape, strides = (self.batch, *shape), (step, *strides)
        if operand.device is None:
            return Layout(PYTHON_NUMBERS[self.number_type(slot)], shape, strides, by_value=True)
        return Layout(operand.dtype, shape, strides, operand.aligned, conjugated=operand.conjugated)

    def request(self, poison: bool = False) -> Request:
        task, definition = self.task, self.task.definition
        kind, _, result = task.program.partition(":")
        formats = [self.format_of(slot) for slot in task.outputs]
        if poison and definition.checked and task.settings.check and any(f and f[1] == "bool" for f in formats):
            raise RuntimeError(
                f"{task.declaration.name}: a captured graph cannot raise, and a boolean result cannot show that a"
                f" subscript was out of range; pass {task.declaration.option_names['check']}=False to accept False then"
            )
        return Request(
            program=definition.entry[result] if kind == "entry" else getattr(definition, kind),
            kernel=task.declaration.name,
            precision=self.binding.precision,
            sizes=tuple(self.binding.sizes.items()),
            inputs=tuple((slot, self._layout(slot)) for slot in task.inputs),
            outputs=tuple((slot, found and found[1]) for slot, found in zip(task.outputs, formats, strict=True)),
            deterministic=task.settings.deterministic,
            sites=task.declaration.definition.sites,
            origins=tuple(task.declaration.definition.origins.items()),
            poison=definition.checked and (poison or not task.settings.check),
            batch=self.batch,
            half_dtype=self.binding.half_dtype(),
        )
