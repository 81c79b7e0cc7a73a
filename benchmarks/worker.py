"""One contestant in a process of its own: `python -m benchmarks.worker JOB DEVICE NAME...`.

It prints one line of JSON when it is ready, then one for each workload. Times are in seconds.
"""

from __future__ import annotations

import json
import sys
from functools import cache
from typing import Any

from benchmarks.ceilings import copy_rate, least_seconds, multiply_add_rate
from benchmarks.keops import KeOps
from benchmarks.main_set import MAIN
from benchmarks.peers import Call, Jax, Torch
from benchmarks.recurrence_set import RECURRENCES
from benchmarks.wider_set import WIDER
from benchmarks.workload import HERE, Array, Workload, array_module, random_like, specification
from tkc.commands.timing import median_seconds, seconds_once, waiter

WORKLOADS = MAIN | WIDER | RECURRENCES
MARK = "result: "  # sets the rows apart from what libraries print
Row = dict[str, Any]


def value_and_gradients(kernel: Any, arrays: list[Any], cotangent: Any) -> Any:
    value, pullback = kernel.vjp(*arrays)
    return value, pullback(cotangent)


class Tkc:
    def __init__(self, device: str, emit: str = "default") -> None:
        import tkc

        self.module = cache(lambda source: tkc.load(HERE / source if source else specification(), emit=emit))
        self.xp, self.wait = array_module(device), waiter(device)
        self.first_call = 0.0
        self.cotangent: Array = None

    def calls(self, workload: Workload, arrays: list[Array]) -> tuple[Call, Call]:
        kernel = getattr(self.module(workload.source), workload.kernel)
        self.first_call = seconds_once(lambda: kernel(*arrays), self.wait)
        cotangent = self.cotangent = random_like(self.xp, kernel(*arrays))
        return lambda: kernel(*arrays), lambda: value_and_gradients(kernel, arrays, cotangent)


def check(ours: Tkc, peer: Torch, workload: Workload, arrays: list[Array]) -> None:
    value, both = ours.calls(workload, arrays)
    plain, (saving, gradients) = value(), both()
    expected, expected_gradients = peer.calls(workload, arrays, ours.cotangent)[1]()
    pairs = [("the value", plain, expected, 0.0), ("the value of vjp", saving, expected, 0.0)]
    # A near tie may have another winner in PyTorch, which moves a few entries of a gradient.
    share = 1e-3 if workload.kernel in ("min_metric", "nearest", "knn") else 0.0
    for name, found, wanted in zip(gradients._fields, gradients, expected_gradients, strict=True):
        pairs.append((f"d{name}", found, wanted, share))
    tolerance = 1e-3 if workload.dtype == "float32" else 1e-10
    for name, found, wanted, allowed in pairs:
        found, wanted = peer.from_dlpack(found), wanted.detach()
        if found.shape != wanted.shape:
            raise AssertionError(f"{name} has the shape {found.shape}, not {wanted.shape}")
        wrong = int((~((found - wanted).abs() <= tolerance * wanted.abs().max())).sum())
        if wrong > allowed * wanted.numel():
            raise AssertionError(f"{name} differs from PyTorch's in {wrong} of {wanted.numel()} entries")


def measure(job: str, contestant: Any, device: str, workload: Workload) -> Row:
    arrays = workload.draw(getattr(workload, device), array_module(device))
    waiter(device)(None)
    if job == "check":
        check(contestant, Torch(device), workload, arrays)
        moved = sum(array.nbytes for array in (*arrays, contestant.cotangent))
        least, bound = least_seconds(device, workload.kernel, getattr(workload, device), workload.dtype, moved)
        rates = {"bytes": copy_rate(device), "multiply-adds": multiply_add_rate(device)}
        return {"first": contestant.first_call, "least": least, "bound": bound, "rates": rates}
    value, both = contestant.calls(workload, arrays)
    if job == "warm":
        contestant.wait(both())
        return {}
    row = {"value": median_seconds(value, contestant.wait), "grad": median_seconds(both, contestant.wait)}
    return row | ({"first": contestant.first_call} if job == "tkc" else {})


def release_gpu_memory() -> None:
    array_module("cuda").get_default_memory_pool().free_all_blocks()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def main(job: str, device: str, *names: str) -> None:
    if job in ("tkc", "check"):
        contestant: Any = Tkc(device)
    elif job == "keops":
        contestant = KeOps(device)
    else:
        contestant = Jax(device) if job == "xla" else Torch(device, compiled=job != "eager")
    print(MARK + "{}", flush=True)
    for name in names:
        try:
            row = measure(job, contestant, device, WORKLOADS[name])
        except Exception as error:  # a peer that runs out of memory is a result too
            row = {"failed": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
        print(MARK + json.dumps(row), flush=True)
        if device == "cuda":
            release_gpu_memory()


if __name__ == "__main__":
    main(*sys.argv[1:])
