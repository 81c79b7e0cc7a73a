"""`tkc explain`: a kernel's shapes, ranges, adjoint and schedules; or one stage of its code; or the passes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import fill, indent

from tkc import pipeline
from tkc.codegen.names import type_name
from tkc.commands.dry_run import Call, assumed_target, calls_of, routine_of, traced_nests
from tkc.compiler import INSTALLED_RUNTIME, as_module, compile_spec
from tkc.ir.nodes import Array, For, Index, Kernel, Loop, Reduce, Step
from tkc.ir.printer import format_expr, format_extents, format_kernel
from tkc.ir.walk import expressions, loops_of, nodes
from tkc.runtime.call.binding import DTYPE_OF_PINNED, Operand, dense_operand
from tkc.runtime.cuda.target import CudaTarget
from tkc.runtime.graph.printer import format_nest
from tkc.runtime.loops.printer import format_routine
from tkc.runtime.plan import pipeline as run_time
from tkc.runtime.plan.launcher import described
from tkc.runtime.process_state import planning_context
from tkc.runtime.schedule.launches import Launch, leaf_steps
from tkc.runtime.schedule.target import Target
from tkc.syntax import Spec

DEVICES = ("cpu", "cuda")
_TYPICAL_ELEMENTS = 2**22  # of the largest array, where no sizes are given
_WIDTH = 120
_TITLES = {"value": "value", "saving": "value with residuals", "gradients": "gradients"}
_COMMENT_MARKS = {"graph": "#", "loops": "#", "llvm": ";", "ptx": "//"}


class _Subject:
    """One kernel of a spec, compiled, with dense arrays of the chosen sizes and dtype."""

    def __init__(self, spec: Spec, kernel: Kernel, given: Mapping[str, int], dtype: str) -> None:
        self.kernel, self.sizes, self.dtype = kernel, _sizes(kernel, given), dtype
        runner = pipeline.PassRunner()
        alone = replace(spec, kernels=(kernel,))
        module = as_module(compile_spec(alone, filename="<spec>", package=INSTALLED_RUNTIME, runner=runner))
        self.declaration, self.fired = getattr(module, module.__all__[0]).declaration, runner.fired

    @property
    def setting(self) -> str:
        return f"dense {self.dtype}" + "".join(f", {name} = {value}" for name, value in self.sizes.items())

    def refusal(self) -> str | None:
        """Why the kernel cannot be called at these sizes."""
        try:
            self.declaration.definition.require(self.sizes)
        except (ValueError, IndexError) as error:
            return str(error)
        return None

    def operands(self, device: str) -> Iterator[Operand]:
        """Scalars are Python numbers."""
        definition = self.declaration.definition
        complex_dtype = "complex128" if self.dtype == "float64" else "complex64"
        dtypes = DTYPE_OF_PINNED | {"int": "int64", "bool": "bool", "real": self.dtype, "complex": complex_dtype}
        for argument, shape in zip(definition.arguments, definition.shapes(self.sizes).arguments, strict=True):
            if argument.name in self.declaration.operands:
                dtype = dtypes[argument.stored or argument.type]
                yield dense_operand(dtype, shape, device) if shape else Operand(dtype, weak=True)

    def calls(self, device: str) -> dict[str, Call]:
        """By title. The call that saves residuals is left out where there are none."""
        if refusal := self.refusal():
            raise ValueError(f"{refusal}; choose other sizes with --size")
        target = assumed_target(device)
        target.choices = self.declaration.module.choices_for(target)
        calls = calls_of(self.declaration, list(self.operands(target.name)), self.sizes, target)
        if "saving" in calls and calls["saving"].request.outputs == calls["value"].request.outputs:
            del calls["saving"]
        return {f"{_TITLES[name]} on {target.name}": call for name, call in calls.items()}


def explain(
    spec: Spec,
    kernel_name: str | None,
    sizes: Mapping[str, int],
    dtype: str = "float32",
    devices: Sequence[str] = DEVICES,
) -> str:
    subjects = _subjects(spec, kernel_name, sizes, dtype)
    return "\n\n".join("\n".join([*_source_lines(one.kernel), *_schedule_lines(one, devices)]) for one in subjects)


def show_stage(
    spec: Spec, kernel_name: str | None, sizes: Mapping[str, int], dtype: str, device: str, stage: str
) -> str:
    """`stage` is graph, loops, llvm or ptx. The headings are comments of that stage's language."""
    target, mark, parts = assumed_target(device), _COMMENT_MARKS[stage], []
    for subject in _subjects(spec, kernel_name, sizes, dtype):
        for title, call in subject.calls(device).items():
            parts.append(f"{mark} ==== {subject.kernel.name}: {title}, for {subject.setting}\n")
            if stage == "graph":
                with planning_context():
                    parts += [f"{mark} traced\n{format_nest(nest)}" for nest in traced_nests(call.request, target)]
            for step in leaf_steps(call.plan.steps):
                code = _code(step, target, stage).strip("\n") + "\n" if isinstance(step, Launch) else ""
                parts.append(f"{mark} launch {described(step)[0]}\n{code}")
    return "\n".join(parts)


def list_passes() -> str:
    lines = []
    for title, passes in (("At compile time", pipeline.PASSES), ("At run time, for each new shape", run_time.PASSES)):
        lines += [f"{title}:", f"  {'stage':9} {'name':21} {'':9} summary"]
        for one in passes:
            lines.append(
                f"  {one.stage:9} {one.name:21} {'optional' if one.is_optional else 'required':9} {one.summary}"
            )
        lines.append("")
    return "\n".join([*lines, "TKC_DISABLE=a,b switches optional passes off, and TKC_DISABLE=all every one."])


def fired_passes(
    spec: Spec, kernel_name: str | None, sizes: Mapping[str, int], dtype: str, devices: Sequence[str]
) -> str:
    lines = ["The passes that fired, apart from `trace` and the stage `routine`, which see every nest:"]
    for subject in _subjects(spec, kernel_name, sizes, dtype):
        lines += ["", f"kernel {subject.kernel.name}, for {subject.setting}"]
        lines.append(_listed("  at compile time: ", subject.fired))
        for device in devices:
            for title, call in subject.calls(device).items():
                lines.append(_listed(f"  {title}: ", (fired.name for fired in call.plan.passes)))
    return "\n".join(lines)


def _subjects(spec: Spec, kernel_name: str | None, sizes: Mapping[str, int], dtype: str) -> Iterator[_Subject]:
    kernels = [kernel for kernel in spec.kernels if kernel_name in (None, kernel.name)]
    known = {name for kernel in kernels for name in _sizes(kernel, {})}
    extents = {source.name for kernel in kernels for source in kernel.sizes}
    for name, value in sizes.items():
        if name not in known:
            raise ValueError(f"`{name}` is no size here; the sizes are {', '.join(sorted(known)) or 'none'}")
        if value < 0 and name in extents:
            raise ValueError(f"the size {name} cannot be negative")
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"the size {name} does not fit in 64 bits")
    return (_Subject(spec, kernel, sizes, dtype) for kernel in kernels)


def _sizes(kernel: Kernel, given: Mapping[str, int]) -> dict[str, int]:
    rank = max((len(array.shape) for array in (*kernel.arguments, *kernel.results)), default=1)
    extent = min(2 ** int(math.log2(_TYPICAL_ELEMENTS) / max(rank, 1)), 4096)
    sizes = dict.fromkeys((source.name for source in kernel.sizes), extent)
    for parameter in kernel.parameters:
        if type_name(parameter.array.type) == "int" and not parameter.array.shape:
            sizes[parameter.array.name] = 2 if parameter.default is None else int(parameter.default.real)
    return {name: given.get(name, value) for name, value in sizes.items()}


def _declaration(array: Array) -> str:
    extents = f"[{', '.join(format_extents(array))}]" if array.shape else ""
    return f"{array.name}: {type_name(array.type).removeprefix('wide_')}{extents}"


def _range(loop: Loop) -> str:
    return f"{loop.index.name} in {format_expr(loop.start)}:{format_expr(loop.stop)}"


def _source_lines(kernel: Kernel) -> Iterator[str]:
    yield f"kernel {kernel.name}({', '.join(map(_declaration, kernel.arguments))})"
    yield "  results"
    yield from (f"    {_declaration(result)}" for result in kernel.results)
    yield "  ranges"
    yield from _range_lines(kernel.statements, "    ")
    if derived := pipeline.adjoint(kernel):
        yield "  adjoint"
        yield indent(format_kernel(derived, kernel).rstrip("\n"), "    ")


def _range_lines(steps: Sequence[Step], margin: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, For):
            variable = Loop(Index("-" * step.backwards + step.counter.name), step.start, step.stop)
            yield f"{margin}for {_range(variable)}, which carries {', '.join(one.final.name for one in step.carries)}"
            yield from _range_lines((*step.test, *step.body), margin + "  ")
            continue
        reducers = [node for node in nodes(*expressions(step)) if isinstance(node, Reduce)]
        loops = dict.fromkeys([*loops_of(step), *(loop for node in reversed(reducers) for loop in node.loops)])
        ranges = ", ".join(map(_range, loops)) or ("one entry" if step.array.shape else "a scalar")
        yield f"{margin}{step.array.name}: {ranges}"


def _schedule_lines(subject: _Subject, devices: Sequence[str]) -> Iterator[str]:
    yield "  passes at compile time"
    yield _listed("    ", subject.fired)
    yield f"  schedules for {subject.setting} (choose others with --size and --dtype)"
    if refusal := subject.refusal():
        yield f"    none at these sizes: {refusal}"
        return
    for device in devices:
        for title, (_, plan) in subject.calls(device).items():
            yield f"    {title}, with {plan.workspace:,} bytes of workspace"
            yield from (f"      {line}" for line in plan.describe())
            yield _listed("      passes: ", (fired.name for fired in plan.passes))


def _listed(head: str, names: Iterable[str]) -> str:
    margin = head.removesuffix(head.lstrip())
    later = margin if margin == head else margin + "  "
    return fill(", ".join(dict.fromkeys(names)) or "none", _WIDTH, initial_indent=head, subsequent_indent=later)


def _code(launch: Launch, target: Target, stage: str) -> str:
    with planning_context():
        if stage == "graph":
            return format_nest(launch.nest)
        routine = routine_of(launch, target)
        if stage == "loops":
            return format_routine(routine)
        if stage == "llvm":
            return target.llvm_text(routine)
        assert isinstance(target, CudaTarget)
        return target.ptx(routine)
