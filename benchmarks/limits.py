"""Measures what the table of workloads does not: overheads, compile times, memory, and gradients' cost."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import tkc
from benchmarks.sets import WORKLOADS, value_and_gradients
from benchmarks.workload import HERE, array_module, random_like, real, specification
from tkc.commands.timing import median_seconds, seconds_once, waiter

Rows = Iterator[tuple[str, str]]

SPEC = specification() + "kernel matmul(w: real[M, K], x: real[K, N]) -> y:\n    y[i, k] := w[i, j] * x[j, k]\n"
CACHED_CALL = """
import sys
from benchmarks.limits import Bench
bench = Bench(sys.argv[1])
bench.first_call("maxplus")  # loads LLVM, and CuPy
print(bench.first_call("gauss"))
"""


def many_kernels(count: int) -> str:
    header = "(x: real[N, D], w: real[D]) -> y:"
    return "".join(f"kernel f{n}{header}\n    y[i] = sum[d](exp({n + 2} * x[i, d]) * w[d])\n" for n in range(count))


def long_formula(count: int) -> str:
    terms = " + ".join(f"sin({n + 2} * x[i]) * w[i]" for n in range(count))
    return f"kernel f(x: real[N], w: real[N]) -> y:\n    y[i] = {terms}\n"


def long_chain(count: int) -> str:
    lines = "".join(f"    t{n + 1}[i] = sin(t{n}[i]) + w[i]\n" for n in range(count))
    return f"kernel f(t0: real[N], w: real[N]) -> t{count}:\n{lines}"


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """The most memory that `call` holds at once: all that Python traces, or the growth of CuPy's pool."""
    if device == "cuda":
        cupy = array_module(device)
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            call()
        return int(pool.total_bytes())
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Bench:
    def __init__(self, device: str) -> None:
        self.device, self.xp, self.wait = device, array_module(device), waiter(device)
        self.ops = tkc.load(SPEC)

    def seconds(self, function: Callable[..., Any], *arguments: Any) -> float:
        return median_seconds(partial(function, *arguments), self.wait)

    def prepare(self, name: str, *sizes: int) -> tuple[Any, list[Any]]:
        workload = WORKLOADS[name]
        return getattr(self.ops, workload.kernel), workload.draw(sizes or getattr(workload, self.device), self.xp)

    def first_call(self, name: str) -> float:
        kernel, arrays = self.prepare(name)
        self.wait(None)
        return seconds_once(lambda: kernel(*arrays), self.wait)

    def overhead(self) -> Rows:
        kernel, arrays = self.prepare("gauss", 4, 4, 3)

        def hundred_calls() -> None:
            for _ in range(100):
                kernel(*arrays)

        yield "Warm call on tiny arrays", f"{1e6 * self.seconds(hundred_calls) / 100:.1f} µs"

    def startup(self) -> Rows:
        with tempfile.TemporaryDirectory() as folder:
            run = partial(subprocess.check_output, cwd=HERE.parent, env=os.environ | {"TKC_CACHE_DIR": folder})
            for state in ("an empty", "the disk"):
                seconds = float(run([sys.executable, "-c", CACHED_CALL, self.device]))
                yield f"First call of `gauss` from {state} cache, after another kernel's", f"{seconds:.3f} s"
            command = [sys.executable, "-c", "from tkc.cli import main; main()", "compile", HERE / "workloads.tk"]
            seconds = seconds_once(partial(run, [*command, "-o", Path(folder, "ops.py")]), self.wait)
            yield "`tkc compile` of the main set", f"{seconds:.2f} s"

    def growth(self) -> Rows:
        def row(what: str, calls: list[Callable[[], Any]]) -> tuple[str, str]:
            return what, " and ".join(f"{seconds_once(call, self.wait):.2f} s" for call in calls)

        counts, x = (20, 200), self.xp.ones(100_000, "float32")
        self.first_call("maxplus")  # loads LLVM, and CuPy
        for words, spec in (("kernels", many_kernels), ("terms", long_formula), ("statements", long_chain)):
            yield row(f"Compiling 20 and 200 {words}", [partial(tkc.compile_source, spec(n)) for n in counts])
        for words, spec in (("terms", long_formula), ("statements", long_chain)):
            kernels = [tkc.load(spec(n)).f for n in counts]
            with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TKC_CACHE_DIR=folder):
                yield row(f"First call of 20 and 200 {words}", [partial(f, x, x) for f in kernels])
                yield row(f"First gradient of 20 and 200 {words}", [partial(f.grad, x, x) for f in kernels])

    def memory(self) -> Rows:
        cases = [
            ("gauss", (50_000, 50_000, 3), "N = M = 50,000"),
            ("attention", (1, 16_384, 64), "N = 16,384, D = 64"),
        ]
        for name, sizes, words in cases:
            kernel, arrays = self.prepare(name, *sizes)
            call = partial(value_and_gradients, kernel, arrays, random_like(self.xp, kernel(*arrays)))
            call()  # compiles
            yield f"Peak memory of `{name}` with gradients, {words}", f"{peak_bytes(call, self.device) / 1e6:.1f} MB"

    def gradient(self) -> Rows:
        points = 16384 if self.device == "cuda" else 2048
        for dimension in (3, 100):
            kernel, arrays = self.prepare("gauss_100d", points, points, dimension)
            both = self.seconds(value_and_gradients, kernel, arrays, random_like(self.xp, kernel(*arrays)))
            yield (
                f"`gauss` with gradients over its value, D = {dimension}",
                f"{both / self.seconds(kernel, *arrays):.1f}",
            )

    def cotangents(self) -> Rows:
        rng = self.xp.random.RandomState(0)
        w, x, cotangent = (real(4096, 4096).draw(self.xp, rng, "float32") for _ in range(3))
        pullback = self.ops.matmul.vjp(w, x)[1]
        dense = self.seconds(pullback, cotangent)
        for words, structured in (("`1.0`", 1.0), ("a `OneHot`", self.ops.OneHot((5, 7)))):
            speedup = dense / self.seconds(pullback, structured)
            yield f"Matrix product at 4096: a dense cotangent's time over that of {words}", f"{speedup:.1f}"


def main() -> None:
    parts = ["overhead", "startup", "growth", "memory", "gradient", "cotangents"]
    parser = argparse.ArgumentParser("python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    bench = Bench(options.device)
    print(f"| Measurement | {options.device} |\n| --- | --: |")
    for part in options.only:
        for what, figure in getattr(bench, part)():
            print(f"| {what} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
