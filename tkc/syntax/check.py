"""Checks a whole file, line by line, so that one run reports all its faults."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tkc.diagnostics import AlreadyReported, Problem, Report, Span, did_you_mean
from tkc.ir import walk
from tkc.ir.nodes import Array, Kernel
from tkc.ir.types import Precision
from tkc.prepare.hoist import store_totals
from tkc.syntax import assignments, limits, statements, tree
from tkc.syntax.body import Body
from tkc.syntax.calls import inline_call
from tkc.syntax.draft import ANY_INTEGER
from tkc.syntax.expressions import Drafter, outside_its_loop
from tkc.syntax.gradients import check_grad, with_gradients
from tkc.syntax.imports import Importer
from tkc.syntax.loops import check_loop, written_in
from tkc.syntax.names import FileNames, KernelNames, Scope
from tkc.syntax.operations import FUNCTIONS
from tkc.syntax.signature import check_signature
from tkc.syntax.storage import with_halves_computed_in_single, with_result_types
from tkc.syntax.tables import with_tables_stored


def check_files(importer: Importer, report: Report, may_be_library: bool) -> tuple[Kernel, ...]:
    """The spec's own kernels that have no error. An imported one is checked only if it is called."""
    try:
        file = importer.read(report.source)
        own = [written for written in file.kernels.values() if written not in file.homes]
        if not own and not file.faulty and not (may_be_library and file.places):
            advice = "a kernel starts like `kernel name(x: real[N]) -> y:`"
            advice += "; a file without one is only imported, and so are its imports" if file.places else ""
            report.add(Problem("the spec has no kernel", Span(0, 0), advice))
        return _Checker(report).check(own, importer.files)
    except limits.LimitExceeded as problem:
        report.add(problem)
        return ()


class _Checker:
    def __init__(self, report: Report) -> None:
        self.report, self.budget = report, limits.Budget()
        self._kernels: dict[tuple[tree.Kernel, Precision], Kernel | None] = {}
        self._calling: list[tree.Kernel] = []

    def check(self, own: Sequence[tree.Kernel], files: Sequence[FileNames]) -> tuple[Kernel, ...]:
        drafter = Drafter(self.budget, Precision.CALL)
        for file in files:
            self.budget.in_kernel = 0
            for name, function in file.functions.items():
                with self._recovering(file.faulty, name):
                    if function not in file.homes:
                        _try_out(function, drafter, Scope(file, KernelNames()))
                    elif function.name.text in file.homes[function].faulty:
                        raise AlreadyReported
        kernels = [self._kernel(written, files[-1], Precision.CALL) for written in own]
        return tuple(with_halves_computed_in_single(kernel) for kernel in kernels if kernel)

    @contextmanager
    def _recovering(self, faulty: set[str], *names: str) -> Iterator[None]:
        """Report a problem and go on, with `names` marked so that their uses add no further message."""
        try:
            yield
        except limits.LimitExceeded:
            raise
        except (Problem, AlreadyReported) as problem:
            faulty.update(names or [""])
            if isinstance(problem, Problem):
                self.report.add(problem)

    def _callee(self, file: FileNames, name: tree.Name, precision: Precision) -> Kernel:
        if (written := file.kernels[name.text]) in self._calling:
            cycle = " -> ".join(one.name.text for one in [*self._calling[self._calling.index(written) :], written])
            raise Problem(
                f"`{name.text}` calls itself: {cycle}", name.span, "nothing is recursive; use `for` or `scan`"
            )
        if len(self._calling) >= limits.CALL_DEPTH:
            message = f"calls are nested deeper than the limit of {limits.CALL_DEPTH}"
            raise limits.LimitExceeded(message, name.span, "merge some of the kernels")
        if (kernel := self._kernel(written, file.home_of(written), precision)) is None:
            raise AlreadyReported
        return kernel

    def _kernel(self, written: tree.Kernel, file: FileNames, precision: Precision) -> Kernel | None:
        key = written, precision
        if key not in self._kernels:
            spent, self.budget.in_kernel = self.budget.in_kernel, 0
            self._calling.append(written)
            self._kernels[key] = self._check_kernel(written, file, precision)
            self._calling.pop()
            self.budget.in_kernel = spent
        return self._kernels[key]

    def _check_kernel(self, written: tree.Kernel, file: FileNames, precision: Precision) -> Kernel | None:
        body = Body(written.name.text, file, precision, self.budget, self.report)
        names = body.names
        recovering = partial(self._recovering, names.faulty)
        names.taken |= {node.text for node in written.walk() if isinstance(node, tree.Name)}
        body.origins.statement = written.span
        parameters, sources = check_signature(written, body, recovering)
        for parameter in parameters:
            body.origins.add_array(parameter.array, parameter.array.name, names.roles[parameter.array.name][1])
        for line in tree.lines_in(written.body):
            role = "a def" if isinstance(line, tree.Function) else "an array"
            for target in tree.targets_of(line):
                names.roles.setdefault(target.text, (role, target.span))
                body.writes_left[target.text] += 1
            body.writes_left.update(written_in(line).keys() if isinstance(line, tree.For) else ())
        self._check_block(written.body, body)
        results: dict[str, Array] = {}
        is_whole = not any(isinstance(line, tree.Broken) and line.runs_on for line in tree.lines_in(written.body))
        for name in written.results if is_whole else ():
            with recovering():
                results[name.text] = _result(name, results, body)
        if names.faulty:
            return None
        doc = next((line.text for line in written.body[:1] if isinstance(line, tree.Docstring)), "")
        requirements, steps = body.sizes.requirements, tuple(body.statements)
        kernel = Kernel(written.name.text, doc, parameters, sources, requirements, steps, tuple(results.values()))
        kernel = replace(kernel, origins=body.origins.arrays, sites=tuple(body.origins.sites))
        with recovering():
            kernel = with_gradients(with_tables_stored(kernel, body.names.fresh, body.origins), body)
            return store_totals(walk.without_dead_statements(with_result_types(kernel, written, body)))
        return None

    def _check_block(self, lines: Sequence[tree.Node], body: Body) -> None:
        names = body.names
        outside = [] if body.loops else [line for line in lines[::-1] if _assigns(line)]
        assigned = {target.text: target.span for line in outside for target in tree.targets_of(line)}
        for line in lines:
            targets = [target.text for inner in tree.lines_in([line]) for target in tree.targets_of(inner)]
            for target in targets:
                names.unassigned.pop(target, None)
            # A faulty line spoils only what has no shape yet.
            with self._recovering(names.faulty, *(target for target in targets if not names.is_defined(target))):
                body.origins.statement, done = line.span, len(body.statements)
                self._check_line(line, body)
                body.origins.add_statements(body.statements[done:], targets, line.span)
                if isinstance(line, tree.Declaration) and not line.value and line.name.text in assigned:
                    names.unassigned[line.name.text] = assigned[line.name.text]

    def _check_line(self, line: tree.Node, body: Body) -> None:
        names, callee = body.names, partial(self._callee, body.scope.file)
        match line:
            case tree.Broken():
                names.faulty.update(name for name in line.names if not names.is_defined(name))
                raise AlreadyReported
            case tree.Function():
                if names.roles[line.name.text] != ("a def", line.name.span):
                    names.check_unused(line.name, "a def")
                names.functions[line.name.text] = line
                # A def reads the arrays only where it is used.
                _try_out(line, body.drafter(), Scope(body.scope.file, replace(names, unassigned={})))
            case tree.Declaration():
                statements.declare(line, body)
            case tree.Unpacking(value=tree.Call() as call) if self._calls_kernel(call, body):
                inline_call(line.targets, call, body, callee)
            case tree.Unpacking(value=tree.Call() as call) if _is_grad(call, body):
                check_grad(line.targets, call, body)
            case tree.Unpacking():
                raise self._not_a_call(line.value, body.scope.file)
            case tree.Assignment(value=tree.Call() as call) if _is_plain(line) and self._calls_kernel(call, body):
                inline_call([line.target.name], call, body, callee)
            case tree.Assignment(value=tree.Call() as call) if _is_plain(line) and _is_grad(call, body):
                check_grad([line.target.name], call, body)
            case tree.Assignment():
                body.check_writable(line.target.name)
                if line.target.name.text in names.faulty:
                    raise AlreadyReported
                (assignments.assign if _assigns(line) else statements.update)(line, body)
            case tree.For():
                check_loop(line, body, lambda: self._check_block(line.body, body))

    def _not_a_call(self, value: tree.Node, file: FileNames) -> Exception:
        advice = "only `grad` and the call of a kernel have several results: define each array on its own line"
        if isinstance(value, tree.Call):
            if value.name.text in file.faulty:
                return AlreadyReported()
            advice = did_you_mean(value.name.text, file.kernels, advice)
        return Problem("expected the call of a kernel", value.span, advice)

    def _calls_kernel(self, call: tree.Call, body: Body) -> bool:
        name = call.name.text
        means_builtin = name == body.names.kernel and name in (*FUNCTIONS, "grad")
        return name in body.scope.file.kernels and not body.scope.is_local(name) and not means_builtin


def _is_grad(call: tree.Call, body: Body) -> bool:
    return call.name.text == "grad" and body.scope.is_builtin("grad")


def _is_plain(line: tree.Assignment) -> bool:
    """Whether it is just `name = value`."""
    return line.operator == "=" and not (line.target.subscripts or line.ranges or line.filter or line.scan)


def _assigns(line: tree.Node) -> bool:
    return isinstance(line, tree.Unpacking) or (isinstance(line, tree.Assignment) and line.operator in ("=", ":="))


def _try_out(function: tree.Function, drafter: Drafter, scope: Scope) -> None:
    """Find the faults that a def has for any arguments, even if nothing uses it."""
    seen: dict[str, tree.Name] = {}
    for parameter in function.parameters or ():
        if seen.setdefault(parameter.text, parameter) is not parameter:
            raise Problem(f"the parameter `{parameter.text}` is repeated", parameter.span, "rename one of them")
    if isinstance(function.body, tree.Table):
        drafter.table(function.name, scope)
    else:
        drafter.expand(function, (ANY_INTEGER,) * len(seen), function.name, scope)


def _result(name: tree.Name, earlier: dict[str, Array], body: Body) -> Array:
    text, names = name.text, body.names
    role = names.roles.get(text, ("", name.span))[0]
    if text in earlier:
        raise Problem(f"the result `{text}` is repeated", name.span, "name it once, or define a copy")
    if role and role != "an array":
        advice = f"give the result its own name, and define it: `out[i] = {text}[i]`"
        raise Problem(f"`{text}` is {role}, so it cannot also be a result", name.span, advice)
    if text in names.faulty:
        raise AlreadyReported
    if text not in names.arrays and text in names.ended:
        raise outside_its_loop(name, names.ended[text])
    if text not in names.arrays:
        arrays = (other for other, (role, _) in names.roles.items() if role == "an array")
        advice = did_you_mean(text, arrays, f"add an indented statement such as `{text}[i] = ...`")
        raise Problem(f"the result `{text}` is never defined", name.span, advice)
    return names.arrays[text]
