"""`tkc verify` and `tkc bench`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from tkc.commands import differences
from tkc.commands.samples import (
    Arguments,
    as_stored,
    choose_arguments,
    choose_sizes,
    in_precision,
    random_floats,
    size_names,
)
from tkc.commands.timing import median_seconds, waiter
from tkc.commands.user_data import arguments_for, read_npz, sizes_of
from tkc.ir.interpreter import DTYPES, run_kernel
from tkc.ir.nodes import Kernel
from tkc.syntax import Spec


class NoDataError(ValueError):
    """Some kernels were skipped."""


class _Subject:
    """A compiled kernel on a device, beside its IR."""

    def __init__(self, ops: ModuleType, name: str, kernel: Kernel, device: str, place: str) -> None:
        self.ops, self.kernel, self.place = ops, kernel, place
        self.sizes: dict[str, int] = {}
        self.given: Arguments = {}  # by the user
        self.function = getattr(ops, name)
        self.move = ops.gpu if device == "cuda" else ops.cpu
        # By position, since a name may have gained a trailing underscore.
        names = list(inspect.signature(self.function).parameters)[: len(kernel.arguments)]
        self.wrt = {
            array.name: name for array, name in zip(kernel.arguments, names, strict=True) if array.type.is_float
        }
        self.device = {"device_" if "device" in names else "device": device}
        self.wrt_option = "wrt_" if "wrt" in names else "wrt"
        self.differentiable = bool(self.wrt) and any(result.type.is_float for result in kernel.results)

    def choose(self, sizes: dict[str, int], data: Arguments, run: Callable[[Arguments], Any]) -> Arguments:
        """The user's arguments, and random ones for the rest."""
        self.given = arguments_for(self.kernel, data)
        self.sizes = choose_sizes(self.kernel, sizes_of(self.kernel, self.given, sizes), self.given)
        return choose_arguments(self.kernel, self.sizes, run, self.given)

    def inputs(self, arguments: Arguments, precision: str) -> list[Any]:
        return list(self.move(in_precision(self.kernel, arguments, precision)))

    def on_host(self, results: Any) -> list[np.ndarray]:
        arrays = map(np.asarray, self.ops.cpu(list(results) if isinstance(results, tuple) else [results]))
        return [one.astype(np.float32) if one.dtype.name == "bfloat16" else one for one in arrays]

    def run(self, arguments: Arguments, precision: str) -> list[np.ndarray]:
        return self.on_host(self.function(*self.inputs(arguments, precision), **self.device))

    def interpret(self, arguments: Arguments) -> Sequence[np.ndarray]:
        try:
            return run_kernel(self.kernel, arguments)
        except IndexError:
            self.run(arguments, "float64")  # its error names the spec's line
            raise

    def gradients(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        return self.function.vjp(*inputs, **{self.wrt_option: tuple(self.wrt.values())}, **self.device)[1](*cotangents)

    def show_progress(self, activity: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{self.place} {self.kernel.name}: {activity}", end="", file=sys.stderr, flush=True)

    def report(self, outcome: str) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        sizes = ", ".join(f"{name}={value}" for name, value in self.sizes.items())
        print(f"{self.kernel.name}({sizes}): {outcome}", flush=True)


def _subjects(spec: Spec, filename: str, sizes: dict[str, int], device: str) -> list[_Subject]:
    from tkc.codegen.module import python_names
    from tkc.compiler import as_module, compile_spec

    kernels = spec.kernels
    known = sorted({name for kernel in kernels for name in size_names(kernel)})
    extents = {source.name for kernel in kernels for source in kernel.sizes}
    for name, value in sizes.items():
        if name not in known:
            raise ValueError(f"{filename} has no size {name}; its sizes are: {', '.join(known) or 'none'}")
        if value < 0 and name in extents:
            raise ValueError(f"the size {name} cannot be negative")
    ops = as_module(compile_spec(spec, filename=filename))
    return [
        _Subject(ops, name, kernel, device, f"[{number}/{len(kernels)}]")
        for number, (name, kernel) in enumerate(zip(python_names(kernels), kernels, strict=True), 1)
    ]


def _with_arguments(
    subjects: Sequence[_Subject], sizes: dict[str, int], npz: str | None, run: Callable[[_Subject, Arguments], Any]
) -> Iterator[tuple[_Subject, Arguments]]:
    """Passes over the kernels for which no data is found, and raises `NoDataError` after the last of the others."""
    data, skipped = read_npz(npz, [subject.kernel for subject in subjects]) if npz else {}, []
    for subject in subjects:
        subject.show_progress("choosing data")
        try:
            arguments = subject.choose(sizes, data, partial(run, subject))
        except ValueError as error:
            subject.report(f"SKIPPED\n  {error}")
            skipped.append(subject.kernel.name)
        else:
            yield subject, arguments
    if skipped:
        raise NoDataError(f"found no data for {', '.join(skipped)}: try other sizes with --size, or yours with --data")


def _cotangents(results: Sequence[np.ndarray]) -> list[Any]:
    rng = np.random.default_rng(1)
    return [
        np.where(np.isfinite(result), random_floats(rng, result), 0) if result.dtype.kind in "fc" else None
        for result in results
    ]


def _wrong_values(subject: _Subject, arguments: Arguments, expected: Sequence[np.ndarray]) -> Iterator[str]:
    for precision in ("float64", "float32"):
        subject.show_progress(f"values in {precision}")
        tolerance = differences.tolerance(subject.kernel, precision)
        if subject.given and precision == "float32":  # unlike random data, the user's is not exact in that
            rounded = zip(subject.kernel.arguments, in_precision(subject.kernel, arguments, precision), strict=True)
            expected = run_kernel(
                subject.kernel, {one.name: np.asarray(value, DTYPES[one.type.kind]) for one, value in rounded}
            )
        for array, found, wanted in zip(
            subject.kernel.results, subject.run(arguments, precision), expected, strict=True
        ):
            if found.shape != wanted.shape:
                yield f"{array.name} has the shape {found.shape}, but the interpreter gives {wanted.shape}"
                continue
            with np.errstate(over="ignore"):
                errors = differences.errors(found, wanted.astype(found.dtype))
            if errors.max(initial=0) > tolerance * max(differences.largest(wanted), 1):
                at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
                entry = f"{array.name}{list(at) or ''}"
                yield f"{entry} is {found[at]} in {precision}, but the interpreter gives {wanted[at]}"


def _wrong_gradients(subject: _Subject, arguments: Arguments, expected: Sequence[np.ndarray]) -> Iterator[str]:
    subject.show_progress("gradients")
    kernel, weights, rng = subject.kernel, _cotangents(expected), np.random.default_rng(2)
    gradients = subject.on_host(subject.gradients(subject.inputs(arguments, "float64"), subject.move(weights)))
    tolerance = max(differences.tolerance(kernel, "float64"), 1e-6)
    for name, gradient in zip(subject.wrt, gradients, strict=True):
        subject.show_progress(f"finite differences in {name}")
        direction = random_floats(rng, arguments[name])
        if name in subject.given:  # it may be of any scale
            direction = direction * np.nan_to_num(np.abs(arguments[name]), posinf=0)
        found, size = differences.pairing([gradient], [direction])
        quotient = partial(differences.difference_quotient, kernel, arguments, {name: direction}, weights)
        if not any(abs(found - slope) <= tolerance * size + noise for slope, noise in map(quotient, differences.STEPS)):
            slope = quotient(differences.STEPS[0])[0]
            yield f"the gradient of {name} gives the slope {found:.8g}, but finite differences give {slope:.8g}"


def _is_sound_nearby(subject: _Subject, arguments: Arguments) -> bool:
    """A user's data may lie on a tie or a step, where finite differences say nothing."""
    rng = np.random.default_rng(3)
    factors = {name: 1 - 1e-3 * rng.random(np.shape(arguments[name])) for name in subject.wrt if name in subject.given}
    nearby = dict(arguments)
    for parameter in subject.kernel.parameters:
        if (name := parameter.array.name) in factors:
            nearby[name] = np.asarray(as_stored(parameter, arguments[name] * factors[name]))
    try:
        return not any(_wrong_gradients(subject, nearby, run_kernel(subject.kernel, nearby)))
    except IndexError:
        return False


def _verify(subject: _Subject, arguments: Arguments) -> bool:
    subject.show_progress("interpreting")
    expected = run_kernel(subject.kernel, arguments)
    problems, checked = list(_wrong_values(subject, arguments, expected)), "values"
    if any(np.isnan(result).any() for result in expected):
        checked += "; gradients are not checked, since all data tried gave NaN"
    elif subject.differentiable:
        wrong = list(_wrong_gradients(subject, arguments, expected))
        if wrong and subject.given and _is_sound_nearby(subject, arguments):
            wrong, checked = [], f"{checked} and, just beside a kink, gradients"
        else:
            checked += " and gradients"
        problems += wrong
    checked += f", with your {', '.join(subject.given)}" if subject.given else ""
    subject.report("\n  ".join(["MISMATCH", *problems]) if problems else f"ok ({checked})")
    return not problems


def verify_spec(spec: Spec, filename: str, sizes: dict[str, int], device: str, npz: str | None = None) -> bool:
    """Print whether each kernel agrees with the interpreter and with finite differences, and say whether all do."""
    sound = True
    try:
        for subject, arguments in _with_arguments(
            _subjects(spec, filename, sizes, device), sizes, npz, _Subject.interpret
        ):
            sound &= _verify(subject, arguments)
    except NoDataError:
        if sound:  # a mismatch matters more
            raise
    return sound


def _timing(call: Callable[[], Any], device: str) -> str:
    return f"{1e3 * median_seconds(call, waiter(device)):.4g} ms"


def bench_spec(spec: Spec, filename: str, sizes: dict[str, int], device: str, npz: str | None = None) -> None:
    """Print the median time of each kernel in single precision, alone and with all its gradients."""
    run = partial(_Subject.run, precision="float32")
    for subject, arguments in _with_arguments(_subjects(spec, filename, sizes, device), sizes, npz, run):
        inputs = subject.inputs(arguments, "float32")
        subject.show_progress("timing the value")
        outcome = f"value {_timing(partial(subject.function, *inputs, **subject.device), device)}"
        if subject.differentiable:
            subject.show_progress("timing the gradients")
            cotangents = subject.move(_cotangents(subject.run(arguments, "float32")))
            outcome += f", with gradients {_timing(partial(subject.gradients, inputs, cotangents), device)}"
        subject.report(outcome)
