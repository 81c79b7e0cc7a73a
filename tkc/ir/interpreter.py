"""The meaning of a kernel, one scalar at a time and in double precision. Compiled code is judged against it."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from tkc.ir import build, special_functions
from tkc.ir.nodes import (
    BATCH,
    Apply,
    Array,
    Const,
    Expr,
    For,
    Index,
    Kernel,
    Loop,
    NamedSize,
    Read,
    Reduce,
    Scan,
    Select,
    Size,
    Statement,
    Step,
    Update,
)
from tkc.ir.types import HIGHEST, INTEGER_RANGES, LOWEST, Kind, Precision, Type

DTYPES: dict[Kind, Any] = {Kind.BOOL: np.bool_, Kind.INT: np.int64, Kind.REAL: np.float64, Kind.COMPLEX: np.complex128}

Scope = Mapping[Index, Any]


def _reflect(position: Any, extent: Any) -> int:
    period = max(2 * int(extent) - 2, 1)
    return min(int(position) % period, -int(position) % period)


def _keeping_integers(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: x if isinstance(x, np.integer) else function(x)


def _to_half(bits: int, least_exponent: int, largest: float, x: Any) -> Any:
    last_place = np.ldexp(1.0, max(np.frexp(x)[1], least_exponent) - bits)
    rounded = np.rint(x / last_place) * last_place
    return rounded * np.inf if abs(rounded) > largest else rounded


def _saturated(low: int, high: int, x: Any) -> int:
    return low if x != x else int(min(max(x, low), high))


_NUMPY_NAMES = """conj abs real imag sign sqrt exp exp2 log log2 log10 sinc sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh atan2 hypot logaddexp isnan isfinite angle"""
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{name: getattr(special, name) for name in ("expm1", "log1p", "erf", "erfc", "digamma", "xlogy")},
    **{name: getattr(special, name) for name in ("erfinv", "i0e", "i1e")},
    "choose": lambda position, *entries: entries[min(max(position, 0), len(entries) - 1)],
    **{name: getattr(special_functions, name) for name in ("silu", "dsilu", "gelu", "dgelu", "di0e", "philox")},
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,  # NumPy's shifts take a negative count for a huge one
    "shr": np.right_shift,
    "mulz": lambda a, b: 0 if a == 0 or b == 0 else a * b,
    "subz": lambda a, b: type(a)(0) if a == b else a - b,
    "div": operator.truediv,
    "pow": np.power,
    "powi": np.power,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "not": operator.not_,
    "wrap": np.mod,
    "clamp": lambda position, extent: max(min(position, extent - 1), 0),
    "reflect": _reflect,
    "isqrt": lambda n: math.isqrt(max(n, 0)),
    "abs2": lambda z: z.real * z.real + z.imag * z.imag,
    "floor": _keeping_integers(np.floor),
    "ceil": _keeping_integers(np.ceil),
    "round": _keeping_integers(np.rint),
    "relu": lambda x: np.maximum(x, 0),
    "stop_gradient": lambda x: x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)) if x.real >= 0 else np.exp(x) / (1 + np.exp(x)),
    "lgamma": special.gammaln,
    "softplus": lambda x: np.logaddexp(x, 0),
    "polygamma": lambda order, x: special.polygamma(int(order), x)[()],
    "cis": lambda x: complex(np.cos(x), np.sin(x)),
    "complex": complex,
    "f16": partial(_to_half, 11, -13, 65504),
    "bf16": partial(_to_half, 8, -125, (2 - 2**-7) * 2.0**127),
    **{name: partial(_saturated, *ends) for name, ends in INTEGER_RANGES.items()},
}
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": np.minimum,
    "max": np.maximum,
    "set": lambda old, new: new,
}


def _cast(value: Any, to: Type, rounds: bool) -> Any:
    if to.kind is Kind.INT and not isinstance(value, np.integer | np.bool_):
        value = float(value.real)
        return LOWEST if math.isnan(value) else int(min(max(value, LOWEST), HIGHEST))
    if to.kind is Kind.REAL:
        value = value.real
    if rounds and to.precision is Precision.SINGLE:
        return np.complex64(value) if to.kind is Kind.COMPLEX else np.float32(value)
    return value


def _logsumexp(terms: Any) -> Any:
    peak = terms.real.max(initial=-np.inf)
    return peak + np.log(np.exp(terms - peak).sum()) if np.isfinite(peak) else peak


def _ranking(terms: Any, op: str) -> list[int]:
    """Positions from best to worst: NaN first, and ties in their order."""
    values, sign = terms.tolist(), 1 if op.endswith("min") else -1
    return sorted(range(len(values)), key=lambda n: (1, sign * values[n]) if values[n] == values[n] else (0, 0))


class _Evaluator:
    def __init__(self, counts: Counter[str] | None = None, constants: dict[Any, Any] | None = None) -> None:
        self.sizes: dict[str, int] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.counts = Counter[str]() if counts is None else counts
        self.constants = constants
        self.batch: tuple[int, ...] = ()
        self.latest: dict[Expr, tuple[list[Any], Any]] = {}  # makes a shared subexpression cost once
        self.reductions: dict[Any, Any] = {}
        self.steps: list[int] = []  # the counters of the loops that are running

    def value(self, node: Expr, scope: Scope) -> Any:
        if isinstance(node, Index):
            return scope[node]
        point = [scope[index] for index in node.free]
        if node not in self.latest or self.latest[node][0] != point:
            self.latest[node] = point, DTYPES[node.type.kind](self._compute(node, scope, point))
        return self.latest[node][1]

    def _compute(self, node: Expr, scope: Scope, point: list[Any]) -> Any:
        match node:
            case Read():
                return self.arrays[node.array.name][self._position(node.array, node.subscripts, node.checked, scope)]
            case Apply(op="cast"):
                return _cast(self.value(node.args[0], scope), node.type, rounds=self.constants is None)
            case Apply(op="stop_gradient") if self.constants is not None:
                return self.constants.setdefault((node, *point, *self.steps), self.value(node.args[0], scope))
            case Apply(op="f16" | "bf16") if self.constants is not None:
                exact = self.value(node.args[0], scope)
                return exact + self.constants.setdefault(
                    (node, *point, *self.steps), OPERATIONS[node.op](exact) - exact
                )
            case Apply(op="choose"):
                return self.value(OPERATIONS["choose"](self.value(node.args[0], scope), *node.args[1:]), scope)
            case Apply(op="with_deriv") if self.constants is None:
                return self.value(node.args[0], scope)
            case Apply(op="with_deriv") if self.constants is not None:
                value, operand, slope = (self.value(arg, scope) for arg in node.args)
                first, slope = self.constants.setdefault((node, *point, *self.steps), (operand, slope))
                return value if operand == first else value + slope * (operand - first)
            case Apply():
                self.counts[node.op] += node.type.is_float
                return OPERATIONS[node.op](*(self.value(arg, scope) for arg in node.args))
            case Select():
                return self.value(node.then if self.value(node.condition, scope) else node.otherwise, scope)
            case Const():
                return node.value
            case NamedSize():
                return self.value(node.value, {})
            case Size():
                return self.sizes[node.name]
        assert isinstance(node, Reduce)
        if (node, *point) not in self.reductions:
            self.reductions[node, *point] = self._reduce(node, scope)
        return self.reductions[node, *point]

    def _position(self, array: Array, subscripts: Sequence[Expr], checked: bool, scope: Scope) -> tuple[int, ...]:
        position, shape = tuple(int(self.value(one, scope)) for one in subscripts), self.arrays[array.name].shape
        if all(0 <= at < extent for at, extent in zip(position, shape, strict=True)):
            return position
        message = f"{array.name}{list(position)} is out of range for the shape {shape}"
        raise IndexError(message) if checked else AssertionError(f"an access was wrongly proved safe: {message}")

    def _points(self, loops: Sequence[Loop], scope: Scope) -> Iterator[Scope]:
        if not loops:
            yield scope
            return
        for position in range(self.value(loops[0].start, scope), self.value(loops[0].stop, scope)):
            yield from self._points(loops[1:], {**scope, loops[0].index: np.int64(position)})

    def _reduce(self, node: Reduce, scope: Scope) -> Any:
        points = [point for point in self._points(node.loops, scope) if self.value(node.condition, point)]
        terms = np.array([self.value(node.body, point) for point in points], DTYPES[node.body.type.kind])
        self.counts[node.op] += len(terms)
        match node.op:
            case "sum":
                return terms.sum()
            case "mean":
                return terms.sum() / np.float64(len(terms))
            case "prod":
                return terms.prod()
            case "logsumexp":
                return _logsumexp(terms)
        # The first NaN wins at every rank.
        rank = 0 if node.rank is None or np.isnan(terms).any() else self.value(node.rank, scope)
        if 0 <= rank < len(terms):
            argmin = _ranking(terms, node.op)[rank]
            return terms[argmin] if node.op in ("min", "max") else points[argmin][node.loops[0].index]
        if node.type.is_float:
            return np.inf if node.op == "min" else -np.inf
        return {"min": HIGHEST, "max": LOWEST}.get(node.op, -1)

    def shape(self, array: Array) -> tuple[int, ...]:
        return tuple(int(self.value(extent, {})) for extent in array.shape)

    def bind(self, kernel: Kernel, arguments: Mapping[str, Any]) -> None:
        for parameter in kernel.parameters:
            name, kind = parameter.array.name, parameter.array.type.kind
            given = arguments.get(name, parameter.default)
            if given is None:
                raise TypeError(f"{kernel.name}: the argument {name} is missing")
            data = np.asarray(given)
            if data.size and not np.can_cast(data.dtype, DTYPES[kind], "same_kind"):
                raise TypeError(f"{kernel.name}: {name} is {kind.name.lower()}, but got {data.dtype}")
            rank = len(parameter.array.shape) - parameter.array.is_batched
            fits = data.ndim >= rank if parameter.array.is_batched else data.ndim == rank
            if not fits and (data.ndim or parameter.default is None):
                raise ValueError(f"{kernel.name}: {name} has {rank} axes, but got {data.ndim}")
            self.arrays[name] = data.astype(DTYPES[kind])
            if kind is Kind.INT and not parameter.array.shape:
                self.sizes[name] = int(data)
        self.flatten_batch([array for array in kernel.arguments if array.is_batched])
        for source in (source for source in kernel.sizes if source.name not in self.sizes):
            scale, offset = (int(self.value(build.expr(part), {})) for part in (source.scale, source.offset))
            self.sizes[source.name] = (
                (self.arrays[source.parameter].shape[source.axis] - offset) // scale if scale else 0
            )
        for parameter in kernel.parameters:
            name, expected = parameter.array.name, self.shape(parameter.array)
            if not self.arrays[name].ndim:
                self.arrays[name] = np.broadcast_to(self.arrays[name], expected)
            if self.arrays[name].shape != expected:
                raise ValueError(f"{kernel.name}: {name} has the shape {self.arrays[name].shape}, not {expected}")
        for requirement in kernel.requirements:
            if not self.value(requirement.condition, {}):
                error = {"ValueError": ValueError, "IndexError": IndexError}[requirement.error]
                raise error(requirement.message.format(*(self.value(one, {}) for one in requirement.values)))

    def flatten_batch(self, batched: Sequence[Array]) -> None:
        given = {array.name: len(array.shape) - 1 for array in batched if self.arrays[array.name].ndim}
        splits = {name: self.arrays[name].ndim - rank for name, rank in given.items()}
        self.batch = np.broadcast_shapes(*(self.arrays[name].shape[:split] for name, split in splits.items()))
        self.sizes[BATCH.name] = math.prod(self.batch)
        for name, split in splits.items():
            rest = self.arrays[name].shape[split:]
            self.arrays[name] = np.broadcast_to(self.arrays[name], self.batch + rest).reshape(
                self.sizes[BATCH.name], *rest
            )

    def result(self, array: Array) -> np.ndarray:
        data = self.arrays[array.name]
        return data.reshape(self.batch + data.shape[1:]) if array.is_batched else data

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, For):
                self.repeat(step)
            else:
                self.execute(step)

    def repeat(self, loop: For) -> None:
        state = [self.arrays[carry.initial.name] for carry in loop.carries]
        positions = range(self.value(loop.start, {}), self.value(loop.stop, {}))
        for position in reversed(positions) if loop.backwards else positions:
            self.sizes[loop.counter.name], self.latest, self.reductions = position, {}, {}
            self.arrays.update(zip((carry.entry.name for carry in loop.carries), state, strict=True))
            self.steps.append(position)
            self.run(loop.test)
            if goes_on := loop.condition is None or self.arrays[loop.condition.name]:
                self.run(loop.body)
                state = [self.arrays[carry.exit.name] for carry in loop.carries]
            self.steps.pop()
            if not goes_on:
                break
        self.arrays.update(zip((carry.final.name for carry in loop.carries), state, strict=True))

    def execute(self, statement: Statement) -> None:
        array, shape = statement.array, self.shape(statement.array)
        data = self.arrays[array.name] = np.zeros(shape, DTYPES[array.type.kind])
        if isinstance(statement, Update):
            data[...] = self.arrays[statement.previous.name]
            for scope in self._points(statement.loops, {}):
                if self.value(statement.condition, scope):
                    at = self._position(array, statement.subscripts, statement.checked, scope)
                    data[at] = _COMBINE[statement.op](data[at], self.value(statement.value, scope))
                    self.counts[statement.op] += 1
            return
        positions = list(np.ndindex(shape))
        if isinstance(statement, Scan):
            axes = [(statement.indices.index(index), -1 if backwards else 1) for index, backwards in statement.order]
            positions.sort(key=lambda at: [sign * at[axis] for axis, sign in axes])
        for at in positions:
            data[at] = self.value(statement.value, dict(zip(statement.indices, map(np.int64, at), strict=True)))


def run_kernel(
    kernel: Kernel,
    arguments: Mapping[str, Any],
    counts: Counter[str] | None = None,
    constants: dict[Any, Any] | None = None,
) -> tuple[np.ndarray, ...]:
    """The results, as bool, int64, float64 or complex128 arrays.

    `counts` gains the floating-point operations, and the terms of reducers and updates, by name.
    Runs that share a dictionary of `constants` suit finite differences: `stop_gradient` repeats
    the values of the first run, `with_deriv` moves along its slope, and nothing is rounded to single precision.
    """
    evaluator = _Evaluator(counts, constants)
    with np.errstate(all="ignore"):
        evaluator.bind(kernel, arguments)
        evaluator.run(kernel.statements)
    return tuple(map(evaluator.result, kernel.results))


def evaluate_size(expression: Expr, sizes: Mapping[str, int]) -> int:
    """The value of an expression of sizes and literals, such as an extent."""
    evaluator = _Evaluator()
    evaluator.sizes.update(sizes)
    with np.errstate(all="ignore"):
        return int(evaluator.value(expression, {}))
