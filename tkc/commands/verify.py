"""`tkc verify` and `tkc bench`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tkc.commands import differences
from tkc.commands.samples import (
    Arguments,
    as_stored,
    in_precision,
    random_floats,
)
from tkc.commands.subject import NoDataError, Subject, cotangents_for, subjects_of, with_arguments
from tkc.commands.timing import median_seconds, waiter
from tkc.ir.interpreter import DTYPES, run_kernel
from tkc.syntax import Spec


def _wrong_values(subject: Subject, arguments: Arguments, expected: Sequence[np.ndarray]) -> Iterator[str]:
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


def _wrong_gradients(subject: Subject, arguments: Arguments, expected: Sequence[np.ndarray]) -> Iterator[str]:
    subject.show_progress("gradients")
    kernel, weights, rng = subject.kernel, cotangents_for(expected), np.random.default_rng(2)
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


def _is_sound_nearby(subject: Subject, arguments: Arguments) -> bool:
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


def _verify(subject: Subject, arguments: Arguments) -> bool:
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
        for subject, arguments in with_arguments(
            subjects_of(spec, filename, sizes, device), sizes, npz, Subject.interpret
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
    run = partial(Subject.run, precision="float32")
    for subject, arguments in with_arguments(subjects_of(spec, filename, sizes, device), sizes, npz, run):
        inputs = subject.inputs(arguments, "float32")
        subject.show_progress("timing the value")
        outcome = f"value {_timing(partial(subject.function, *inputs, **subject.device), device)}"
        if subject.differentiable:
            subject.show_progress("timing the gradients")
            cotangents = subject.move(cotangents_for(subject.run(arguments, "float32")))
            outcome += f", with gradients {_timing(partial(subject.gradients, inputs, cotangents), device)}"
        subject.report(outcome)
