"""One framework's contestants in a process: `python -m benchmarks.worker FRAMEWORK DEVICE PEER...`.

It reads lines `compile NAME` and `time NAME`, and answers each with a line of JSON. Times are in seconds.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from benchmarks.ceilings import least_seconds
from benchmarks.keops import KEOPS_FORMULAS, KeOps
from benchmarks.peers import Call, Jax, Torch
from benchmarks.report import MARK, OURS, Row
from benchmarks.sets import RECURRENCES, WORKLOADS, kernel_of
from benchmarks.workload import Array, Workload, array_module, random_like
from tkc.commands.timing import median_seconds, seconds_once, waiter

SECONDS_A_MEASUREMENT = {"cpu": 0.15, "cuda": 0.04}


def check(workload: Workload, ours: Sequence[Call], theirs: Call) -> None:
    """Raises AssertionError unless the values and the gradients agree."""
    plain, (saving, gradients), (expected, expected_gradients) = ours[0](), ours[1](), theirs()
    pairs = [("the value", plain, expected, 0.0), ("the value beside the gradients", saving, expected, 0.0)]
    # A near tie may have another winner in the peer, which moves a few entries of a gradient.
    share = 1e-3 if workload.kernel in ("min_metric", "nearest", "knn") else 0.0
    pairs += [(f"gradient {n}", *pair, share) for n, pair in enumerate(zip(gradients, expected_gradients, strict=True))]
    tolerance = 1e-3 if workload.dtype == "float32" else 1e-10
    for name, found, wanted, allowed in pairs:
        if found.shape != wanted.shape:
            raise AssertionError(f"{name} has the shape {found.shape}, not {wanted.shape}")
        is_wrong = ~(abs(found - wanted) <= tolerance * abs(wanted).max())
        if (wrong := int(is_wrong.sum())) > allowed * len(wanted.flatten()):
            raise AssertionError(f"{name} differs from the peer's in {wrong} entries")


@contextmanager
def attempt(rows: dict[str, Row], name: str) -> Iterator[Row]:
    """A peer that fails, or runs out of memory, is a result too."""
    try:
        yield rows.setdefault(name, {})
    except Exception as error:
        rows[name]["failed"] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class Contestants:
    """tkc and its peers, all called through one framework."""

    def __init__(self, framework: str, device: str, peers: Sequence[str]) -> None:
        self.device, self.ours = device, OURS[framework]
        self.plain: Any = Torch(device) if framework == "torch" else Jax(device)
        makers = {"inductor": lambda: Torch(device, compiled=True), "keops": lambda: KeOps(device)}
        self.peers: dict[str, Any] = {peer: makers[peer]() if peer in makers else self.plain for peer in peers}

    def takes_part(self, peer: str, name: str) -> bool:
        if peer == "keops":
            return name in KEOPS_FORMULAS
        if peer == "inductor" and name in RECURRENCES:  # it would unroll every step of a loop, for minutes
            return False
        return self.device == "cpu" or peer not in WORKLOADS[name].stalls

    def draw(self, workload: Workload) -> list[Array]:
        arrays = workload.draw(getattr(workload, self.device), array_module(self.device))
        waiter(self.device)(None)
        return arrays

    def in_double(self, workload: Workload, arrays: list[Array], cotangent: Array) -> Call:
        """The formula's value and gradients. They are computed at once, since JAX's precision is a global setting."""
        *doubled, seed = (
            array.astype("float64") if array.dtype.kind == "f" else array for array in (*arrays, cotangent)
        )
        waiter(self.device)(None)
        value, gradients = self.plain.calls(replace(workload, dtype="float64"), doubled, seed)[1]()
        # Without that setting, JAX warns of every operation on an array of doubles.
        single = (lambda array: array) if isinstance(self.plain, Torch) else (lambda array: array.astype("float32"))
        expected = single(value), [*map(single, gradients)]
        self.plain.wait(expected)
        return lambda: expected

    def compile(self, name: str) -> dict[str, Row]:
        """Beside other workers, which may take the memory. So only what fails again in `time` counts as failed."""
        workload, rows = WORKLOADS[name], dict[str, Row]()
        arrays, kernel = self.draw(workload), kernel_of(workload)
        with attempt(rows, self.ours) as row:
            row["first"] = seconds_once(lambda: kernel(*arrays), waiter(self.device))
            self.plain.wait([call() for call in self.plain.calls(workload, arrays, kernel=kernel)])
        for peer in (peer for peer in self.peers if peer != "eager" and self.takes_part(peer, name)):
            with attempt(rows, peer):
                self.plain.wait([call() for call in self.peers[peer].calls(workload, arrays)])
        return {self.ours: {key: value for key, value in rows[self.ours].items() if key != "failed"}}

    def time(self, name: str) -> dict[str, Row]:
        workload, rows, calls = WORKLOADS[name], dict[str, Row](), dict[str, Sequence[Call]]()
        arrays, kernel, cotangent = self.draw(workload), kernel_of(workload), None
        exact = None
        with attempt(rows, self.ours) as row:
            cotangent = random_like(array_module(self.device), kernel(*arrays))
            waiter(self.device)(None)
            if workload.drifts:
                exact = self.in_double(workload, arrays, cotangent)
            calls[self.ours] = self.plain.calls(workload, arrays, cotangent, kernel)
            if isinstance(self.plain, Torch):
                moved = sum(array.nbytes for array in (*arrays, cotangent))
                sizes = getattr(workload, self.device)
                row["least"], row["bound"] = least_seconds(self.device, workload.kernel, sizes, workload.dtype, moved)
        for peer in (peer for peer in self.peers if self.takes_part(peer, name)):
            with attempt(rows, peer):
                calls[peer] = self.peers[peer].calls(workload, arrays, cotangent)
        if self.ours in calls and len(calls) > 1:
            with attempt(rows, self.ours):
                check(workload, calls[self.ours], exact or list(calls.values())[1][1])
        for contestant, pair in calls.items():
            with attempt(rows, contestant) as row:
                for column, call in zip(("value", "grad"), pair, strict=True):
                    row[column] = median_seconds(call, self.plain.wait, SECONDS_A_MEASUREMENT[self.device])
        return rows


def release_gpu_memory() -> None:
    array_module("cuda").get_default_memory_pool().free_all_blocks()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def main(framework: str, device: str, *peers: str) -> None:
    contestants = Contestants(framework, device, peers)
    for command, name in map(str.split, sys.stdin):
        rows: dict[str, Any] = getattr(contestants, command)(name)
        if device == "cuda":
            release_gpu_memory()
        print(MARK + json.dumps(rows), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
