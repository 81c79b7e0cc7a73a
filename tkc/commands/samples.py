"""Sizes and data on which a kernel is defined."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tkc.ir import walk
from tkc.ir.interpreter import DTYPES, evaluate_size
from tkc.ir.nodes import Array, Expr, Kernel, Loop, Parameter, Read, Reduce, Update, leaves
from tkc.ir.types import INT, INTEGER_RANGES, Kind, Precision
from tkc.runtime.call.library import numpy_dtype
from tkc.runtime.interface import DTYPE_OF_PINNED

Arguments = dict[str, Any]

_INTERVALS = ((-2.0, 2.0), (0.1, 0.9), (1.1, 2.0), (-0.9, -0.1))  # each function's domain holds one
_FREE_INTEGERS = 4  # bounds integer data that is no subscript


def size_names(kernel: Kernel) -> list[str]:
    scalars = [array.name for array in kernel.arguments if array.type == INT and not array.shape]
    return list(dict.fromkeys([source.name for source in kernel.sizes] + scalars))


def _shape(array: Array, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate_size(extent, sizes) for extent in array.shape)


def _complaint(kernel: Kernel, sizes: Mapping[str, int], data: Arguments) -> str | None:
    for array in kernel.arguments:
        if (shape := np.shape(data.get(array.name, 0))) and shape != _shape(array, sizes):
            return f"the data for `{array.name}` has the shape {shape}, but the sizes need {_shape(array, sizes)}"
    for requirement in kernel.requirements:
        if not evaluate_size(requirement.condition, sizes):
            return requirement.message.format(*(evaluate_size(value, sizes) for value in requirement.values))
    return None


def choose_sizes(kernel: Kernel, given: Mapping[str, int], data: Arguments | None = None) -> dict[str, int]:
    """The given sizes, then defaults, then small ones that the kernel accepts and that leave no result empty."""
    names, rng = size_names(kernel), random.Random(0)
    defaults = {
        one.array.name: int(one.default.real)
        for one in kernel.parameters
        if one.default is not None and one.array.type == INT
    }
    fixed = {name: value for name, value in {**defaults, **given}.items() if name in names}
    guesses = [dict(zip(names, itertools.cycle([7, 5, 4, 3, 2]), strict=False))]
    guesses += [{name: rng.choice([1, 2, 3, 5, 7, *fixed.values()]) for name in names} for _ in range(200)]
    valid = [guess | fixed for guess in guesses if not _complaint(kernel, guess | fixed, data or {})]
    if not valid:
        complaint = _complaint(kernel, guesses[0] | fixed, data or {})
        raise ValueError(f"found no sizes that suit {kernel.name}: {complaint}")
    return max(valid, key=lambda sizes: sum(0 not in _shape(result, sizes) for result in kernel.results))


def _integer_uses(kernel: Kernel, sizes: Mapping[str, int]) -> tuple[dict[Array, int], set[Array]]:
    """The shortest axis that each array's data points into, and the arrays that bound ranges."""
    accesses: list[tuple[Expr, Expr]] = []
    loops: list[Loop] = []
    for statement in leaves(kernel.statements):
        if isinstance(statement, Update):
            accesses += zip(statement.subscripts, statement.array.shape, strict=True)
        loops += walk.loops_of(statement)
        for node in walk.nodes(*walk.expressions(statement)):
            if isinstance(node, Read):
                accesses += zip(node.subscripts, node.array.shape, strict=True)
            elif isinstance(node, Reduce):
                loops += node.loops

    def reads(expression: Expr) -> list[Array]:
        """Not those in another read's subscripts, which point into that one."""
        parts = walk.reachable([expression], lambda node: () if isinstance(node, Read) else node.children)
        return [node.array for node in parts if isinstance(node, Read)]

    targets = [(array, extent) for subscript, extent in accesses for array in reads(subscript)]
    bounds = [(array, loop.index) for loop in loops for array in reads(loop.start) + reads(loop.stop)]
    targets += [(array, extent) for array, index in bounds for subscript, extent in accesses if subscript is index]
    limits: dict[Array, int] = {}
    for array, extent in targets:
        limits[array] = min(limits.get(array, 2**62), evaluate_size(extent, sizes))
    return limits, {array for array, _ in bounds}


def random_floats(rng: np.random.Generator, like: Any, interval: tuple[float, float] = (-1, 1)) -> np.ndarray:
    """Of the shape and dtype of `like`, and exact in single precision."""
    low, high = interval
    parts = [low + (high - low) * rng.random(np.shape(like), np.float32) for _ in range(1 + np.iscomplexobj(like))]
    parts = [np.asarray(part, np.float32) for part in parts]
    return np.asarray(parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1], np.asarray(like).dtype)


def _dtype_named(name: str, argument: str) -> np.dtype[Any]:
    try:
        return numpy_dtype(name)
    except ImportError:
        raise ValueError(f"`{argument}` is bf16, for which NumPy needs the package ml_dtypes") from None


def _narrow_dtype(parameter: Parameter) -> np.dtype[Any]:
    return _dtype_named(DTYPE_OF_PINNED[parameter.stored], parameter.array.name)


def as_stored(parameter: Parameter, data: Any) -> Any:
    """With the values that the argument's own type can hold, in the interpreter's dtype."""
    kind, precision = parameter.array.type.kind, parameter.array.type.precision
    if parameter.stored in INTEGER_RANGES:
        return np.clip(data, *INTEGER_RANGES[parameter.stored])
    if precision is not Precision.SINGLE:
        return data
    narrow = _narrow_dtype(parameter) if parameter.stored else np.complex64 if kind is Kind.COMPLEX else np.float32
    with np.errstate(over="ignore"):
        return np.asarray(data).astype(narrow).astype(DTYPES[kind])


def _candidates(kernel: Kernel, sizes: Mapping[str, int]) -> Iterator[Arguments]:
    """First with one interval for all arguments, then with mixed intervals and ever smaller subscripts."""
    rng, (limits, bounds) = np.random.default_rng(0), _integer_uses(kernel, sizes)

    def draw(array: Array, interval: tuple[float, float], shrink: int) -> Any:
        shape, limit = _shape(array, sizes), limits.get(array, _FREE_INTEGERS) >> shrink
        if array.type.is_float:
            return random_floats(rng, np.empty(shape, DTYPES[array.type.kind]), interval)
        if array.type.kind is Kind.BOOL:
            return np.asarray(rng.random(shape) < 0.75)
        if not shape:
            return sizes[array.name]
        return np.sort(rng.integers(0, limit + 1, shape)) if array in bounds else rng.integers(0, max(limit, 1), shape)

    for attempt in range(24):
        arguments = {}
        for parameter in kernel.parameters:
            array = parameter.array
            interval = _INTERVALS[attempt if attempt < len(_INTERVALS) else rng.integers(len(_INTERVALS))]
            keeps_default = parameter.default is not None and array.name not in sizes and not array.shape
            shrink = max(attempt - 15, 0) ** 2
            default = np.asarray(parameter.default, DTYPES[array.type.kind]) if keeps_default else None
            arguments[array.name] = as_stored(parameter, draw(array, interval, shrink)) if default is None else default
        yield arguments


def choose_arguments(
    kernel: Kernel,
    sizes: Mapping[str, int],
    run: Callable[[Arguments], Sequence[np.ndarray]],
    data: Arguments | None = None,
) -> Arguments:
    """Data in double precision for which `run` raises no IndexError and gives as few NaNs as any, with `data`."""
    best: tuple[int, Arguments] | None = None
    problem = None
    attempts = 1 if len(data or {}) == len(kernel.arguments) else None
    for drawn in itertools.islice(_candidates(kernel, sizes), attempts):
        arguments = drawn | (data or {})
        try:
            undefined = sum(int(np.isnan(result).sum()) for result in run(arguments))
        except IndexError as error:
            problem = error
            continue
        if not undefined:
            return arguments
        if best is None or undefined < best[0]:
            best = undefined, arguments
    if best is None:
        raise ValueError(f"found no data that suits {kernel.name} at these sizes: {problem}")
    return best[1]


def in_precision(kernel: Kernel, arguments: Arguments, precision: str) -> list[Any]:
    """The arguments in order, each with the dtype that a call in `precision` takes."""

    def convert(parameter: Parameter) -> Any:
        array, data = parameter.array, np.asarray(arguments[parameter.array.name])
        if parameter.stored:
            data = data.astype(_narrow_dtype(parameter))
        elif array.type.is_float:
            real = {Precision.SINGLE: "float32", Precision.DOUBLE: "float64"}.get(array.type.precision, precision)
            whole = "complex128" if real == "float64" else "complex64"
            data = data.astype(whole if array.type.kind is Kind.COMPLEX else _dtype_named(real, array.name))
        return data if array.shape else data.item()

    return list(map(convert, kernel.parameters))
