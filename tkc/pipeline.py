"""The list of compile-time passes, in order, and all the programs that they make of a kernel.

    checked kernel -> expand -> prepare -> value and reverse, or forward -> store -> nests -> Program

The stages up to `forward` take a `Kernel` and give one. `store` rewrites the `Phases` that are put together from those
kernels, and `nests` rewrites their `Program`. A pass without a function makes further kernels, each of which goes
through all the stages. `runtime/plan/pipeline.py` lists the passes that follow, once the sizes are known.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tkc.gather.rewrite import gather
from tkc.gradient.forward import forward_mode
from tkc.gradient.linear import Derivative, is_differentiable
from tkc.gradient.reverse import (
    gather_transposed,
    ready_to_reverse,
    reverse_mode,
    single_entry,
    with_updates_unshadowed,
)
from tkc.gradient.sink_sums import sink_sums
from tkc.ir.flat import across_loops
from tkc.ir.nodes import Array, Kernel, Scan
from tkc.ir.verify import verify_kernel
from tkc.parallel import slots
from tkc.parallel.argmin import fuse_argmin
from tkc.parallel.drop_derivs import drop_derivs
from tkc.parallel.exact_differences import exact_differences
from tkc.parallel.fuse import fuse
from tkc.parallel.loops import reverse_suffix_sums, share_indices, sum_idle_loops, unfused
from tkc.parallel.periodic import join_wraps
from tkc.parallel.polar_products import polar_products
from tkc.parallel.program import Phases, Program
from tkc.parallel.sharding import Sharding, find_shardings, has_terms, masked
from tkc.parallel.storage import drop_unused, forward_copies, inline_cheap, store_repeated, update_in_place
from tkc.parallel.verify import verify_phases, verify_program
from tkc.prepare.data_integers import integers_as_data
from tkc.prepare.desugar import desugar
from tkc.prepare.differences import order_differences, order_pairs
from tkc.prepare.fold import Folding, fold_scans
from tkc.prepare.hoist import store_reducers
from tkc.prepare.inline import inline_large, order_compared
from tkc.prepare.invariants import hoist_invariants
from tkc.prepare.layers import Keeping, keep_layers
from tkc.prepare.logsumexp import order_terms
from tkc.prepare.picked import Storing, store_picked
from tkc.prepare.shifted_sums import join_shifted_sums
from tkc.prepare.sparse_updates import simplify_sparse_updates
from tkc.runtime.debug import COMPILE_TIME_SWITCHES, Switches

_IR = TypeVar("_IR", Kernel, Phases, Program)
Alternative = Folding | Storing | Keeping


class Pass(NamedTuple):
    stage: str
    name: str
    summary: str
    run: Callable[[Any], Any] | None = None
    is_optional: bool = True


def _required(stage: str, name: str, summary: str, run: Callable[[Any], Any]) -> Pass:
    return Pass(stage, name, summary, run, is_optional=False)


PASSES = (
    # Once for each kernel of the spec.
    _required("kernel", "integers_as_data", "frees the plans of the `int`s that shape nothing", integers_as_data),
    Pass("kernel", "find_shardings", "finds the sizes along which Dask and DTensor may split a call"),
    Pass("kernel", "single_entry", "gives a OneHot cotangent an adjoint of that entry's terms alone"),
    Pass("kernel", "fold_scans", "makes a loop of a scan whose history is large, for the calls where it is"),
    Pass("kernel", "store_picked", "stores a large temporary that data picks from, for the calls where it is small"),
    Pass("kernel", "keep_layers", "keeps a hidden layer for the gradients, in the calls where it is small and costly"),
    # For each kernel, before it is differentiated.
    _required("expand", "desugar", "spells mean and logsumexp with sum and max", across_loops(desugar)),
    _required(
        "expand",
        "order_compared",
        "fixes the order of sums that are recomputed and compared",
        across_loops(order_compared),
    ),
    Pass(
        "expand",
        "inline_large",
        "recomputes the temporaries that could outgrow the arguments",
        across_loops(inline_large),
    ),
    _required("expand", "order_pairs", "fixes the order of the sums in y[i] - y[j]", across_loops(order_pairs)),
    Pass("expand", "sparse_updates", "spells a loop's updates of a few entries as cheap ones", simplify_sparse_updates),
    Pass("prepare", "join_shifted_sums", "makes one product of a step's gates", join_shifted_sums),
    Pass("prepare", "hoist_invariants", "takes what does not depend on the state out of a loop", hoist_invariants),
    Pass("prepare", "store_reducers", "stores inner reducers, so that derivatives read them", store_reducers),
    _required(
        "prepare",
        "order_differences",
        "fixes the order of the sums in y[i + 1] - y[i], unless they are stored",
        across_loops(order_differences),
    ),
    _required(
        "prepare", "order_terms", "fixes the order of the sums in a logsumexp's terms", across_loops(order_terms)
    ),
    # One stage for the value, one for the adjoint, and one for the tangent.
    Pass("value", "gather", "solves scatters into gathers, which have no races", gather),
    _required("reverse", "reverse_mode", "transposes the statements, from last to first", reverse_mode),
    Pass("reverse", "sink_sums", "adds a loop's outer products up in one product after it", sink_sums),
    Pass("reverse", "gather", "does so for the transposed reads", gather_transposed),
    _required("reverse", "unshadow", "renames the indices that hide others", with_updates_unshadowed),
    _required("forward", "forward_mode", "carries tangents from first statement to last", forward_mode),
    Pass("forward", "gather", "does so for the tangents", gather),
    # For each program, while it is a list of statements.
    _required("store", "drop_derivs", "drops the slopes that `deriv` has given", drop_derivs),
    _required("store", "polar_products", "spells a complex `*=` with real scatters", polar_products),
    Pass("store", "join_wraps", "joins the nested shifts of a periodic subscript", join_wraps),
    Pass("store", "store_repeated", "stores the reducers that loops or statements repeat", store_repeated),
    Pass("store", "fuse_argmin", "finds a gradient's argmin in the pass that finds the minimum", fuse_argmin),
    Pass("store", "forward_copies", "swaps buffers where a loop copies one array to another", forward_copies),
    _required("store", "drop_unused", "drops the statements that no output needs", drop_unused),
    Pass("store", "inline_cheap", "recomputes cheap temporaries where they are read", inline_cheap),
    _required("store", "update_in_place", "copies what an update may not overwrite", update_in_place),
    _required("store", "exact_differences", "makes a value minus itself exactly 0", exact_differences),
    Pass("store", "sum_idle_loops", "reduces over the loops that do not move an update's target", sum_idle_loops),
    # For each program, starting from one loop nest for each statement.
    Pass("nests", "fuse", "joins the nests that read each other's rows, or share work", fuse),
    Pass("nests", "reverse_suffix_sums", "runs a sum over j:N backwards, in step in all rows", reverse_suffix_sums),
    _required("nests", "share_indices", "gives reducers over one range one index, and so one loop", share_indices),
)


class PassRunner:
    """Runs the passes that TKC_DISABLE allows, and remembers the names of those that changed something."""

    def __init__(self, switches: Switches | None = None) -> None:
        self.switches = switches or Switches.from_environment()
        self.fired: list[str] = []
        if not self.switches.disabled <= {"all", *COMPILE_TIME_SWITCHES}:
            from tkc.runtime.plan.pipeline import PASSES as RUN_TIME_PASSES  # only now, since it is slow to import

            self.switches.check_names(one.name for one in RUN_TIME_PASSES if one.is_optional)

    def run(self, stage: str, subject: _IR) -> _IR:
        for one in PASSES:
            if one.stage != stage or not one.run or (one.is_optional and not self.switches.allows(one.name)):
                continue
            start = time.perf_counter()
            with _noting(f"in the pass {one.name}, on {subject.name}"):
                result = one.run(subject)
                if result != subject:
                    self.record(one.name, subject.name, start)
                    self.verify(result, may_shadow=stage == "reverse" and one.run is not with_updates_unshadowed)
            subject = result
        return subject

    def record(self, name: str, subject: str, start: float) -> None:
        self.fired.append(name)
        self.switches.log(f"{subject}: pass {name} fired in {1e3 * (time.perf_counter() - start):.1f} ms")

    def verify(self, subject: Kernel | Phases | Program, may_shadow: bool = False) -> None:
        """An adjoint's updates `may_shadow` indices until they are gathered; see `with_updates_unshadowed`."""
        if not self.switches.debug:
            return
        if isinstance(subject, Kernel):
            verify_kernel(with_updates_unshadowed(subject) if may_shadow else subject)
        elif isinstance(subject, Phases):
            verify_phases(subject)
        else:
            verify_program(subject)


@contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


@dataclass
class KernelPrograms:
    """All that a module holds of a kernel. `runtime.interface.Definition` says what each part is for."""

    kernel: Kernel
    main: Program  # the value, and from order 1 the gradients
    entries: Mapping[Array, Program] = field(default_factory=dict)  # by result
    tangent: Program | None = None
    curvature: Program | None = None
    adjoint: KernelPrograms | None = None
    shardings: Sequence[tuple[Sharding, Sequence[KernelPrograms]]] = ()  # each with its stages
    masked: KernelPrograms | None = None
    has_terms: KernelPrograms | None = None
    alternative: tuple[Alternative, KernelPrograms] | None = None  # a value, gradients and tangent for some sizes


def all_programs(kernel: Kernel, order: int, runner: PassRunner) -> KernelPrograms:
    """Of a checked kernel, with derivatives up to that order."""
    kernel, start = runner.run("kernel", kernel), time.perf_counter()
    shardings = find_shardings(kernel) if runner.switches.allows("find_shardings") else []
    if shardings:
        runner.record("find_shardings", kernel.name, start)
    programs = _programs(kernel, order, runner, shardings)
    if alternative := _alternative(kernel, runner, bool(programs.main.backward)):
        programs.alternative = alternative, _alternative_programs(alternative, order, runner)
    return programs


def _alternative(kernel: Kernel, runner: PassRunner, has_gradients: bool) -> Alternative | None:
    start, has_scan = time.perf_counter(), any(isinstance(step, Scan) for step in kernel.statements)
    if has_scan and runner.switches.allows("fold_scans") and (folding := fold_scans(runner.run("expand", kernel))):
        runner.record("fold_scans", kernel.name, start)
        return folding
    if runner.switches.allows("store_picked") and (storing := store_picked(kernel)):
        runner.record("store_picked", kernel.name, start)
        return storing
    may_keep = has_gradients and runner.switches.allows("keep_layers")
    if may_keep and (keeping := keep_layers(kernel, partial(runner.run, "expand"))):
        runner.record("keep_layers", kernel.name, start)
        return keeping
    return None


def _alternative_programs(alternative: Alternative, order: int, runner: PassRunner) -> KernelPrograms:
    ready = prepared(alternative.kernel, runner)
    variant = f"@{alternative.variant}"
    programs = KernelPrograms(alternative.kernel, replace(_main_program(ready, order, runner), variant=variant))
    if programs.main.backward and (first := tangent(ready, runner)):
        programs.tangent = _nests(slots.value_and_tangent(ready, first), runner)
    return programs


def main_programs(kernel: Kernel, order: int, runner: PassRunner) -> KernelPrograms:
    """Only the value and its gradients."""
    return KernelPrograms(kernel, _main_program(prepared(kernel, runner), order, runner))


def prepared(kernel: Kernel, runner: PassRunner) -> Kernel:
    with _noting(f"before the passes, on {kernel.name}"):
        runner.verify(kernel)
    return runner.run("prepare", runner.run("expand", kernel))


def adjoint(kernel: Kernel, runner: PassRunner | None = None) -> Kernel | None:
    """From the arguments and a cotangent for each float result, a gradient for each float argument."""
    runner = runner or PassRunner()
    return runner.run("reverse", runner.run("expand", kernel)) if is_differentiable(kernel) else None


def tangent(kernel: Kernel, runner: PassRunner | None = None) -> Kernel | None:
    """From the arguments and a tangent for each float one, the results and a tangent for each float one."""
    runner = runner or PassRunner()
    return runner.run("forward", runner.run("expand", kernel)) if is_differentiable(kernel) else None


def _programs(
    kernel: Kernel, order: int, runner: PassRunner, shardings: Sequence[Sharding] = (), is_stage: bool = False
) -> KernelPrograms:
    """A stage runs only inside a sharded call, so it needs fewer derivatives."""
    ready = prepared(kernel, runner)
    programs = KernelPrograms(kernel, _main_program(ready, order, runner))
    programs.shardings = [
        (one, [_programs(stage.kernel, order, runner, stage.shardings, is_stage=True) for stage in one.stages])
        for one in shardings
    ]
    if not programs.main.backward:
        return programs
    if with_masks := masked(kernel, shardings):
        programs.masked = _programs(with_masks, order, runner, is_stage=True)
    if zeros := has_terms(kernel, shardings):
        programs.has_terms = _programs(zeros, 0, runner)
    if is_stage and order < 2:
        return programs
    entries = {result: _entry_program(kernel, result, runner) for result in kernel.results}
    programs.entries = {result: program for result, program in entries.items() if program}
    if not (first := tangent(ready, runner)):
        return programs
    programs.tangent = _nests(slots.value_and_tangent(ready, first), runner)
    if order > 1 and (derived := adjoint(ready, runner)):
        programs.adjoint = _programs(ready_to_reverse(derived), order - 1, runner)
    if order > 1 and not is_stage and (second := tangent(prepared(first, runner), runner)):
        programs.curvature = _nests(slots.second_tangent(ready, first, second), runner)
    return programs


def _main_program(ready: Kernel, order: int, runner: PassRunner) -> Program:
    derived = adjoint(ready, runner) if order > 0 else None
    if ready.states and isinstance(derived, Derivative):
        ready = replace(ready, statements=derived.recording)
    value = runner.run("value", ready)
    return _nests(slots.value_and_gradients(ready, value, derived) if derived else slots.value(value), runner)


def _entry_program(kernel: Kernel, result: Array, runner: PassRunner) -> Program | None:
    start = time.perf_counter()
    if not runner.switches.allows("single_entry") or not (
        entry := single_entry(across_loops(order_terms)(kernel), result)
    ):
        return None
    runner.record("single_entry", kernel.name, start)
    derived = adjoint(entry, runner)
    return _nests(slots.entry_gradients(kernel, result, derived), runner) if derived else None


def _nests(phases: Phases, runner: PassRunner) -> Program:
    with _noting(f"before the stage store, on {phases.name}"):
        runner.verify(phases)
    program = unfused(runner.run("store", phases))
    with _noting(f"before the stage nests, on {phases.name}"):
        runner.verify(program)
    return runner.run("nests", program)
