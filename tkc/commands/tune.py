"""`tkc tune`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tkc.commands import differences
from tkc.commands.output import write_generated
from tkc.commands.samples import Arguments
from tkc.commands.subject import Subject, cotangents_for, subjects_of, with_arguments
from tkc.commands.timing import least_seconds, waiter
from tkc.commands.trials import Call, Search
from tkc.syntax import Spec
from tkc.tune_file import Entry, TunedChoice, format_entries, formula_digest, read_entries

LEAST_TOLERANCE = 1e-3  # for single precision, where the terms of a sum may far outweigh its result


def tune_spec(
    spec: Spec, filename: str, kernel: str | None, sizes: dict[str, int], dtype: str, device: str, npz: str | None
) -> Iterator[Entry]:
    """An entry as soon as each kernel is done, so that an interruption loses only the one in hand."""
    subjects, wrong = subjects_of(replace(spec, tuned=()), filename, sizes, device), list[str]()
    chosen = [subject for subject in subjects if kernel in (None, subject.kernel.name)]
    for subject, arguments in with_arguments(chosen, sizes, npz, partial(Subject.run, precision=dtype)):
        if guessed := [name for name in subject.sizes if name not in sizes and not subject.given]:
            subject.note(f"{', '.join(guessed)} took small values; give yours with --size")
        declaration = subject.function.declaration
        search = Search(declaration, subject.show_progress)
        times = [search.tune(call) for call in calls_of(subject, arguments, dtype, device)]
        subject.report(outcome(times, len(search.timings), len(search.labels)))
        wrong += search.wrong
        choices = [(search.decided[key], label) for key, label in search.labels.items()]
        yield Entry(
            subject.kernel.name,
            formula_digest(subject.kernel),
            declaration.module.target(device).model,
            ", ".join([dtype, *(f"{name}={value}" for name, value in subject.sizes.items())]),
            tuple(TunedChoice(choice.key, label, choice.nest.name, choice.name) for choice, label in choices),
        )
    if wrong:
        raise AssertionError(f"these options gave other results, and were not taken: {'; '.join(wrong)}")


def calls_of(subject: Subject, arguments: Arguments, dtype: str, device: str) -> Iterator[Call]:
    """The plain call, the value that keeps residuals, and the gradients."""
    inputs, seconds = subject.inputs(arguments, dtype), partial(least_seconds, wait=waiter(device))
    tolerance = max(differences.tolerance(subject.kernel, dtype), 2**-5 if "16" in dtype else 0)
    tolerance = max(tolerance, LEAST_TOLERANCE) if tolerance > 1e-8 else 1e-8

    def agree(found: Any, expected: Any) -> bool:
        pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
        return all(are_plainly_close(*pair, tolerance) or are_close(subject.on_host(pair), tolerance) for pair in pairs)

    value = partial(subject.function, *inputs, **subject.device)
    yield Call(value, seconds, agree)
    if subject.differentiable:
        results, pullback = subject.vjp(inputs)
        cotangents = subject.move(cotangents_for(subject.on_host(results)))
        yield Call(lambda: subject.vjp(inputs)[0], seconds, agree)
        yield Call(partial(pullback, *cotangents), seconds, agree)


def are_plainly_close(found: Any, expected: Any, tolerance: float) -> bool:
    """A quick test on their own device, which only finite floats can pass."""
    if found.dtype.kind in "biu" or not found.size:
        return False
    with np.errstate(all="ignore"):
        return bool(abs(found - expected).max() <= tolerance * abs(expected).max() < np.inf)


def are_close(pair: Sequence[np.ndarray], tolerance: float) -> bool:
    found, expected = pair
    return bool(differences.errors(found, expected).max(initial=0) <= tolerance * differences.largest(expected))


def outcome(times: Sequence[tuple[float, float]], tried: int, taken: int) -> str:
    def change(pairs: Sequence[tuple[float, float]]) -> str:
        before, after = (1e3 * sum(column) for column in zip(*pairs, strict=True))
        return f"{before:.3g} -> {after:.3g} ms" if taken else f"{before:.3g} ms"

    value, *derivatives = times
    parts = [f"value {change([value])}", *([f"with gradients {change(derivatives)}"] if derivatives else [])]
    return f"{', '.join(parts)}; took {taken} of {tried} options"


def save_entry(path: Path, entry: Entry) -> None:
    """In place of those for the same kernel and device that have the same setting, or an earlier formula."""

    def is_outdated(old: Entry) -> bool:
        is_rival = (old.kernel, old.device) == (entry.kernel, entry.device)
        return is_rival and (old.setting == entry.setting or old.formula != entry.formula)

    entries = [*(old for old in read_entries(path) if not is_outdated(old)), entry]
    write_generated(path, format_entries(entries), "", force=True)
