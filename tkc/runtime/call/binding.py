"""Checks a call against the kernel's signature, and works out its sizes and dtypes. No data is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..interface import DTYPE_OF_PINNED, Argument, Layout, Plan, Request, Shape, Sizes
from .batch_axes import broadcast_axes, broadcast_batch, broadcast_strides, joined_axes
from .signature import COMPLEX_SPEC_TYPES, Declaration, KernelTask, Settings, SymbolicInteger, describe_type, words_of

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


def known_sizes(extent: str, sizes: Sizes, sources: dict[str, str]) -> str:
    """Where the sizes in an extent came from, for a message."""
    words = words_of(extent)
    return "".join(f"; {size} = {sizes[size]} from {sources[size]}" for size in sources if size in words)


class Binding:
    """The sizes, shapes and dtypes that follow from a call's arguments."""

    def __init__(
        self, declaration: Declaration, settings: Settings, operands: Sequence[Operand], double: bool = True
    ) -> None:
        """Without `double` the array library has no 64-bit types, as JAX by default."""
        self.declaration = declaration
        self.operands = dict(zip(declaration.operands, operands, strict=False))
        self.double, self.autocast, self.unrounded = double, settings.autocast, settings.unrounded
        # Without the scalars, and those that stand for an array with a default.
        self.arrays = {
            name: operand
            for name, operand in self.operands.items()
            if self._check_argument(declaration.arguments[name], operand)
        }
        batches = {
            name: operand.shape[: len(operand.shape) - len(declaration.arguments[name].extents) + 1]
            for name, operand in self.arrays.items()
            if name in declaration.batched
        }
        self.batch = broadcast_batch(declaration.name, batches)
        integers = [int(value) if isinstance(value, SymbolicInteger) else value for value in settings.integers]
        self.sizes, self.whole_shapes = self._bind_sizes(dict(zip(declaration.integers, integers, strict=True)))
        self.shapes = self.whole_shapes | {name: operand.shape for name, operand in self.operands.items()}
        declaration.definition.require(self.sizes)
        self.storage = self._choose_storage()
        self.precision = "float64" if self.storage == "float64" else "float32"

    def _check_argument(self, argument: Argument, operand: Operand) -> bool:
        """Checks its dtype and rank, and says whether it is passed as an array."""
        kernel, name, is_batched = self.declaration.name, argument.name, argument.name in self.declaration.batched
        is_integer_number = argument.type == "int" and (not argument.extents or (operand.weak and not operand.shape))
        is_pinned = argument.stored and not self.unrounded and not is_integer_number
        check_dtype(kernel, f"argument '{name}'", argument.stored if is_pinned else argument.type, operand)
        rank, found = len(argument.extents) - is_batched, len(operand.shape)
        if not found and (argument.default is not None or not argument.extents):
            return False
        if found < rank or (found > rank and not is_batched):
            raise ValueError(
                f"{kernel}: argument '{name}' is declared {describe_type(argument)}, of rank"
                f" {rank}{' or more' if is_batched else ''}, but has shape {operand.shape}, of rank {found}"
            )
        return bool(found) or not operand.weak

    def _bind_sizes(self, sizes: Sizes) -> tuple[Sizes, dict[str, Shape]]:
        """The sizes, and the shapes with the whole batch."""
        declaration = self.declaration
        sources = {name: f"argument '{name}'" for name in sizes}
        for size, name, axis, scale, offset in declaration.definition.bindings:
            if size == "...":
                sizes[size] = math.prod(self.batch)
            elif size not in sizes:
                written, shape = declaration.arguments[name].extents, self.operands[name].shape
                scale, offset = (part(sizes) if callable(part) else part for part in (scale, offset))
                extent = shape[own_axis := axis + len(shape) - len(written)]
                sizes[size] = (extent - offset) // scale if scale != 0 else 0
                if scale * sizes[size] + offset != extent or sizes[size] < 0:
                    raise ValueError(
                        f"{declaration.name}: axis {own_axis} of argument '{name}' has extent {extent}, which is not"
                        f" {written[axis]} for any whole {size} >= 0{known_sizes(written[axis], sizes, sources)}"
                    )
                sources[size] = f"axis {own_axis} of '{name}'"
        found = declaration.definition.shapes(sizes)
        shapes = dict(zip((*declaration.arguments, *declaration.results), found.arguments + found.results, strict=True))
        for name, operand in self.arrays.items():
            argument, skipped = declaration.arguments[name], int(name in declaration.batched)
            needed = (*operand.shape[: len(operand.shape) - len(shapes[name]) + skipped], *shapes[name][skipped:])
            for axis in range(skipped - len(shapes[name]), 0):
                if operand.shape[axis] != needed[axis]:
                    known = known_sizes(argument.extents[axis], sizes, sources)
                    raise ValueError(
                        f"{declaration.name}: argument '{name}' has shape {operand.shape}, but"
                        f" {describe_type(argument)} needs {needed}{known}"
                    )
        return found.sizes, shapes | {name: (*self.batch, *shapes[name][1:]) for name in declaration.batched}

    def _choose_storage(self) -> str:
        """The dtype of a `real` result."""
        arguments = self.declaration.arguments
        found = {
            REAL_DTYPES[operand.dtype]
            for name, operand in self.arrays.items()
            if arguments[name].type in ("real", "complex") and operand.dtype in REAL_DTYPES
        }
        if "float64" in found or (not found and self.double):
            return "float64"
        if len(found) != 1 or any(result.type == "complex" for result in self.declaration.results.values()):
            return "float32"
        return found.pop()

    def half_dtype(self) -> str:
        """The call's precision, if that is a half and no array is held in more; else that of autocast."""
        dtypes = {self.storage, *(operand.dtype for operand in self.arrays.values() if operand.dtype in REAL_DTYPES)}
        if dtypes in ({"float16"}, {"bfloat16"}):
            return self.storage
        return "" if "float64" in dtypes else self.autocast

    def dtype_of(self, name: str, unrounded: bool = False) -> str:
        """The dtype of a result, or of the gradient of an argument."""
        declaration = self.declaration
        if result := declaration.results.get(name):
            is_exact = (unrounded or self.unrounded) and result.type != "int"
            declared = result.type if is_exact else result.stored or result.type
            if declared.startswith("like("):
                return self._dtype_like(declared[5:-1])
            if declared.startswith("real|"):
                return self.storage if self.storage == DTYPE_OF_PINNED[declared[5:]] else self.precision
        else:
            argument = declaration.arguments[name]
            operand, declared = self.operands[name], argument.stored or argument.type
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

    def _dtype_like(self, name: str) -> str:
        """The spec alone decides whether a result is complex."""
        declared = self.declaration.arguments[name].type
        if declared == "int":
            return self.operands[name].dtype if name in self.arrays else "int64"
        dtype = self.dtype_of(name)
        return COMPLEX_DTYPES.get(REAL_DTYPES[dtype], "complex64") if declared == "complex" else dtype


class BoundTask:
    """A task with checked operands: what its outputs will be, and its request to the planner."""

    def __init__(
        self,
        task: KernelTask,
        operands: Sequence[Operand],
        double: bool = True,
        overwrites: tuple[tuple[str, str], ...] = (),
    ) -> None:
        self.task, self.overwrites = task, overwrites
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
            if name is not None and not self._is_inexact(slot):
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

    def _is_inexact(self, slot: str) -> bool:
        """Whether it is an earlier plan's result that was summed or saturated, and so must be computed again."""
        result = next((result for result in self.task.definition.results if result.name == slot), None)
        if result is None or (name := self.origin(slot)) is None:
            return False
        is_saturated = result.type == "int" and result.stored.startswith("like(")
        return is_saturated or self.binding.shapes[name] != self.binding.whole_shapes[name]

    def with_batch_axes(self, plan: Plan) -> Plan:
        """The plan, with the shapes in which the caller sees its outputs."""
        formats = (self.format_of(slot.removeprefix("kept:")) for slot in self.task.outputs)
        pairs = zip(formats, plan.outputs, strict=True)
        return plan._replace(outputs=tuple((own[0] if own else shape, dtype) for own, (shape, dtype) in pairs))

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
        if (declared := getattr(self.task.declaration.arguments.get(slot), "type", "")) in ("bool", "int"):
            return bool if declared == "bool" else int
        return complex if dtype.startswith("complex") else float

    def _layout(self, slot: str) -> Layout:
        operand, name = self.operands[slot], self.origin(slot)
        shape, strides, step = operand.shape, operand.strides, 0
        if slot in self.task.mapped:
            shape, strides, step = shape[1:], strides[1:], strides[0]
        if name is not None:
            whole = self.binding.whole_shapes[name]
            shape, strides = whole, broadcast_strides(shape, strides, whole)
        if self.batch is not None:
            shape, strides = (self.batch, *shape), (step, *strides)
        if operand.device is None:
            return Layout(PYTHON_NUMBERS[self.number_type(slot)], shape, strides, by_value=True)
        return Layout(operand.dtype, shape, strides, operand.aligned, conjugated=operand.conjugated)

    def _layouts(self) -> tuple[dict[str, Layout], Shape, dict[str, tuple[bool, ...]]]:
        """The fields `inputs`, `batch_axes` and `summed` of the request."""
        binding, batched, first = self.binding, self.task.declaration.batched, int(self.batch is not None)
        unused = Layout("int64", (), (), by_value=True)
        layouts = dict(
            (f"unused:{slot}", unused) if self._is_inexact(slot) else (slot, self._layout(slot))
            for slot in self.task.inputs
        )
        names = {slot: name for slot in self.task.outputs if (name := self.origin(slot))}
        lacking = {
            slot: broadcast_axes(binding.shapes[name], binding.whole_shapes[name]) for slot, name in names.items()
        }
        summed = {slot: flags for slot, flags in lacking.items() if any(flags)}
        if not batched:
            return layouts, (), summed
        inputs = [slot for slot in self.task.inputs if slot in layouts and self.origin(slot) in batched]
        outputs = [slot for slot in summed if names[slot] in batched]
        runs = joined_axes(
            binding.batch, [layouts[slot].strides[first:] for slot in inputs], [summed[slot] for slot in outputs]
        )
        extents, rank = tuple(math.prod(binding.batch[axis] for axis in run) for run in runs), len(binding.batch)

        def joined(values: Sequence[Any], start: int, empty: Any) -> tuple[Any, ...]:
            return *values[:start], *([values[start + run[-1]] for run in runs] or [empty]), *values[start + rank :]

        for slot in inputs:
            old = layouts[slot]
            shape = (*old.shape[:first], *(extents or [1]), *old.shape[first + rank :])
            layouts[slot] = old._replace(shape=shape, strides=joined(old.strides, first, 0), is_split=len(runs) > 1)
        summed |= {slot: joined(summed[slot], 0, False) for slot in outputs}
        return layouts, extents if len(runs) > 1 else (), summed

    def request(self, poison: bool = False) -> Request:
        task, definition = self.task, self.task.definition
        kind, _, result = task.program.partition(":")
        formats = [self.format_of(slot) for slot in task.outputs]
        if poison and definition.checked and task.settings.check and any(f and f[1] == "bool" for f in formats):
            raise RuntimeError(
                f"{task.declaration.name}: a captured graph cannot raise, and a boolean result cannot show that a"
                f" subscript was out of range; pass {task.declaration.option_names['check']}=False to accept False then"
            )
        layouts, batch_axes, summed = self._layouts()
        return Request(
            program=definition.entry[result] if kind == "entry" else getattr(definition, kind),
            kernel=task.declaration.name,
            precision=self.binding.precision,
            sizes=tuple(self.binding.sizes.items()),
            inputs=tuple(layouts.items()),
            outputs=tuple((slot, found and found[1]) for slot, found in zip(task.outputs, formats, strict=True)),
            deterministic=task.settings.deterministic,
            sites=task.declaration.definition.sites,
            origins=tuple(task.declaration.definition.origins.items()),
            poison=definition.checked and (poison or not task.settings.check),
            batch=self.batch,
            half_dtype=self.binding.half_dtype(),
            batch_axes=batch_axes,
            overwrites=self.overwrites,
            row_sizes=task.declaration.row_sizes,
            problems=task.declaration.problems,
            summed=tuple(summed.items()),
        )
