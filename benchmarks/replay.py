"""Shows that a change leaves the generated code as it was: compares every workload's plans with another commit's.

For each launch it hashes the LLVM text, which decides the machine code and the PTX; `--ptx` hashes the PTX too. The
races have a GPU's sizes, and are planned for that alone. The other commit runs its own copy of this script. The exit
status is 1 if anything differs.
"""

from __future__ import annotations

import argparse
import difflib
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from benchmarks.races.case import RACES, Draw, Race, Tensor, race_named
from benchmarks.sets import WORKLOADS, kernel_of
from benchmarks.workload import HERE, Input, Workload
from tkc.commands.dry_run import assumed_target, plans_of, routine_of
from tkc.runtime.call.binding import Operand, dense_operand
from tkc.runtime.cuda.target import CudaTarget
from tkc.runtime.interface import Plan
from tkc.runtime.plan.fingerprint import fingerprint
from tkc.runtime.schedule.launches import Gemm, Launch, leaf_steps
from tkc.runtime.schedule.target import Target


class Shapes(Draw):
    """A plan reads no data, so the large arrays stay untouched."""

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype)


def operand_of(one: Input, precision: str, device: str) -> Operand:
    dtypes = {"index": "int64", "pointers": "int64", "complex": np.result_type(precision, np.complex64).name}
    operand = dense_operand(dtypes.get(one.kind, precision), one.shape[::-1] if one.transposed else one.shape, device)
    return operand._replace(shape=one.shape, strides=operand.strides[::-1]) if one.transposed else operand


class Recorder:
    def __init__(self, target: Target, with_ptx: bool) -> None:
        self.target, self.with_ptx = target, with_ptx
        self.hashes: dict[tuple[str, str], str] = {}

    def code_hash(self, launch: Launch) -> str:
        key = launch.nest.name, fingerprint(launch.nest)[0]
        if key not in self.hashes:
            routine = routine_of(launch, self.target)
            texts = [self.target.llvm_text(routine)]
            if self.with_ptx and isinstance(self.target, CudaTarget):
                texts.append(self.target.ptx(routine))
            # Not by tkc's own digest, which may be what has changed.
            self.hashes[key] = hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]
        return self.hashes[key]

    def rows(self, plan: Plan) -> Iterator[str]:
        yield f"{plan.workspace} bytes of workspace"
        for step in leaf_steps(plan.steps):
            if isinstance(step, Gemm):
                yield f"BLAS {step.a.operation}{step.b.operation} {step.extents}"
            else:
                blocks = f"{step.blocks} blocks{' in parallel' if step.parallel else ''}"
                yield f"{step.nest.name} {blocks} {self.code_hash(step)}"

    def lines(self, name: str, plans: Mapping[str, Plan]) -> Iterator[str]:
        for call, plan in plans.items():
            yield from (f"{name} {self.target.name} {call}: {row}" for row in self.rows(plan))


def planned_calls(workload: Workload, target: Target) -> dict[str, Plan]:
    declaration, inputs = kernel_of(workload).declaration, workload.inputs(*getattr(workload, target.name))
    operands = [operand_of(one, workload.dtype, target.name) for one in inputs]
    operands += [Operand("float64", weak=True)] * (len(declaration.operands) - len(operands))
    sizes = {name: declaration.arguments[name].default for name in declaration.integers}
    return plans_of(declaration, operands, sizes, target)._asdict()


def planned_race(race: Race, name: str, target: Target) -> dict[str, Plan]:
    torch.manual_seed(0)  # some lengths are drawn
    declaration = race.kernel(name).declaration
    inputs = race.cases[name].inputs(Shapes("cpu", getattr(torch, race.dtype), is_small=False))
    arrays, integers = filter(torch.is_tensor, inputs), [one for one in inputs if isinstance(one, int)]
    operands = [dense_operand(str(one.dtype).removeprefix("torch."), one.shape, target.name) for one in arrays]
    return plans_of(declaration, operands, dict(zip(declaration.integers, integers, strict=True)), target)._asdict()


def record(names: Sequence[str], with_ptx: bool) -> Iterator[str]:
    recorders = {device: Recorder(assumed_target(device), with_ptx) for device in ("cpu", "cuda")}
    for name in names:
        if name in RACES:
            race, recorder = race_named(name), recorders["cuda"]
            for case in race.cases:
                yield from recorder.lines(f"{name} {case}", planned_race(race, case, recorder.target))
        else:
            for recorder in recorders.values():
                yield from recorder.lines(name, planned_calls(WORKLOADS[name], recorder.target))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--base", metavar="COMMIT", help="compare with this commit; without it, only print")
    parser.add_argument(
        "--only", metavar="A,B", default=",".join([*WORKLOADS, *RACES]), help="these workloads or races"
    )
    parser.add_argument("--ptx", action="store_true", help="also compile to PTX, which takes minutes")
    options = parser.parse_args()
    if not options.base:
        print(*record(options.only.split(","), options.ptx), sep="\n")
        return 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        archive = subprocess.run(["git", "archive", options.base], cwd=HERE.parent, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        command = [
            sys.executable,
            "-m",
            "benchmarks.replay",
            "--only",
            options.only,
            *(["--ptx"] if options.ptx else []),
        ]
        with subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, stdout=output) as other:
            ours = list(record(options.only.split(","), options.ptx))
        if other.returncode:
            parser.exit(2, f"{options.base} could not record its code\n")
        output.seek(0)
        theirs = output.read().splitlines()
    changes = list(difflib.unified_diff(theirs, ours, options.base, "the working tree", n=0, lineterm=""))
    print(*changes or [f"All {len(ours)} lines of the record equal those of {options.base}."], sep="\n")
    return 1 if changes else 0


if __name__ == "__main__":
    sys.exit(main())
