"""The compiled kernels of a spec, and the data on which `tkc verify`, `tkc bench` and `tkc tune` run them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from tkc.commands.samples import (
    Arguments,
    choose_arguments,
    choose_sizes,
    in_precision,
    random_floats,
    size_names,
)
from tkc.commands.user_data import arguments_for, read_npz, sizes_of
from tkc.ir.interpreter import run_kernel
from tkc.ir.nodes import Kernel
from tkc.syntax import Spec


class NoDataError(ValueError):
    """Some kernels were skipped."""


class Subject:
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

    def vjp(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        return self.function.vjp(*inputs, **{self.wrt_option: tuple(self.wrt.values())}, **self.device)  # type: ignore[no-any-return]

    def gradients(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        return self.vjp(inputs)[1](*cotangents)

    def show_progress(self, activity: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{self.place} {self.kernel.name}: {activity}", end="", file=sys.stderr, flush=True)

    def clear_progress(self) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        self.clear_progress()
        print(f"{self.kernel.name}: note: {text}", file=sys.stderr)

    def report(self, outcome: str) -> None:
        self.clear_progress()
        sizes = ", ".join(f"{name}={value}" for name, value in self.sizes.items())
        print(f"{self.kernel.name}({sizes}): {outcome}", flush=True)


def subjects_of(spec: Spec, filename: str, sizes: dict[str, int], device: str) -> list[Subject]:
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
        Subject(ops, name, kernel, device, f"[{number}/{len(kernels)}]")
        for number, (name, kernel) in enumerate(zip(python_names(kernels), kernels, strict=True), 1)
    ]


def with_arguments(
    subjects: Sequence[Subject], sizes: dict[str, int], npz: str | None, run: Callable[[Subject, Arguments], Any]
) -> Iterator[tuple[Subject, Arguments]]:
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


def cotangents_for(results: Sequence[np.ndarray]) -> list[Any]:
    rng = np.random.default_rng(1)
    return [
        np.where(np.isfinite(result), random_floats(rng, result), 0) if result.dtype.kind in "fc" else None
        for result in results
    ]
