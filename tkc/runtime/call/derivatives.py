"""vjp, grad, jvp and hvp, as tasks that any array library can run."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

from .binding import BoundTask, check_dtype
from .library import ArrayLibrary, common_device
from .numpy_arrays import NUMPY_LIBRARY
from .one_hot import OneHot
from .placement import as_operand, library_of, place_values, send_home
from .signature import (
    COMPLEX_SPEC_TYPES,
    DISCRETE_TYPES,
    Declaration,
    KernelTask,
    Settings,
    describe_type,
    memoized,
    unpack_results,
)
from .snapshots import Snapshot


def choose_wrt(declaration: Declaration, wrt: Any) -> tuple[str, ...]:
    if wrt is not None and not isinstance(wrt, str):
        wrt = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,)
        if not all(isinstance(name, str) for name in wrt):
            raise TypeError(f"{declaration.name}: wrt takes the names of arguments, but got {wrt!r}")
    return checked_wrt(declaration, wrt)


@memoized
def checked_wrt(declaration: Declaration, wrt: str | tuple[str, ...] | None) -> tuple[str, ...]:
    arguments = declaration.arguments
    if wrt is None:
        return tuple(name for name in declaration.float_arguments if arguments[name].default is None)
    spelled = {python: name for name, python in declaration.python_names.items()}
    names = tuple(spelled.get(name, name) for name in ((wrt,) if isinstance(wrt, str) else wrt))
    for name in names:
        if name not in arguments:
            raise ValueError(f"{declaration.name}: wrt names '{name}', but the arguments are {', '.join(spelled)}")
        if arguments[name].type in DISCRETE_TYPES:
            declared = describe_type(arguments[name])
            raise TypeError(f"{declaration.name}: wrt names '{name}', but {declared} is never differentiated")
        if names.count(name) > 1:
            raise ValueError(f"{declaration.name}: wrt names '{name}' twice")
    return names


@memoized
def gradients_type(kernel: Any, wrt: tuple[str, ...]) -> Any:
    names = [kernel.declaration.python_names[name] for name in wrt]
    make_class: Any = namedtuple
    kind = make_class("Gradients", names, rename=True)
    for field_name, name in zip(kind._fields, names, strict=True):
        if not hasattr(kind, name):  # a named tuple refuses a leading underscore
            setattr(kind, name, getattr(kind, field_name))
    kind.__reduce__ = lambda self: (kernel.name_gradients, (wrt, tuple(self)))
    return kind


@memoized
def residual_slots(declaration: Declaration, of_adjoint: bool, wrt: tuple[str, ...]) -> tuple[str, ...]:
    """The results and saved: slots that the gradients read."""
    needs = declaration.require_order(1 + of_adjoint).needs
    return tuple(dict.fromkeys(slot for name in wrt for slot in needs.get(name, ())))


@memoized
def forward_tasks(
    declaration: Declaration, settings: Settings, wrt: tuple[str, ...], with_results: bool
) -> tuple[KernelTask, KernelTask]:
    """With all residuals, and with only those that are results."""
    results = declaration.results if with_results or declaration.definition.checked else ()
    outputs = tuple(dict.fromkeys((*results, *residual_slots(declaration, False, wrt))))
    task = KernelTask(declaration, settings, "forward", outputs)
    return task, task._replace(outputs=tuple(slot for slot in outputs if slot in declaration.results))


def kept_slots(forward: KernelTask, wrt: tuple[str, ...]) -> tuple[str, ...]:
    """The residuals that `forward` gives."""
    return tuple(slot for slot in residual_slots(forward.declaration, False, wrt) if slot in forward.outputs)


@memoized
def saving_task(
    forward: KernelTask, wrt: tuple[str, ...], stores_twice: bool
) -> tuple[KernelTask, list[int], list[int]]:
    """The task to run, the places of the residuals among its outputs, and the residuals that are also results.

    With `stores_twice` there are none of those, since the task gives a second array of each.
    """
    results, slots = forward.declaration.results, kept_slots(forward, wrt)
    if stores_twice:
        slots = tuple(f"kept:{slot}" if slot in results else slot for slot in slots)
    outputs = tuple(dict.fromkeys(forward.outputs + slots))
    shared = [position for position, slot in enumerate(slots) if slot in results]
    return forward._replace(outputs=outputs), list(map(outputs.index, slots)), shared


@memoized
def backward_task(forward: KernelTask, wrt: tuple[str, ...], results: tuple[str, ...]) -> KernelTask:
    """Its values are those of `forward`, the residuals, then a cotangent for each of `results`."""
    added = (*kept_slots(forward, wrt), *(f"cot:{name}" for name in results))
    return forward._replace(
        program="backward",
        outputs=tuple(f"grad:{name}" for name in wrt),
        extras=forward.extras + added,
        mapped=forward.mapped and forward.mapped + added,
    )


def adjoint_names(declaration: Declaration) -> tuple[dict[str, str], dict[str, str]]:
    """What the adjoint calls the cotangent of each result, and the gradient of each argument."""
    adjoint = declaration.require_order(2)
    cotangents = [argument.name for argument in adjoint.arguments[len(declaration.arguments) :]]
    gradients = [result.name for result in adjoint.results]
    return (
        dict(zip(declaration.float_results, cotangents, strict=True)),
        dict(zip(declaration.float_arguments, gradients, strict=True)),
    )


def run_derivative(library: ArrayLibrary, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
    """As `library.run`, but also where there is nothing to compute."""
    if task.outputs and not task.declaration.is_constant:
        return library.run(task, values)
    bound = BoundTask(task, [library.describe(value, layout=False) for value in values])
    device = common_device(task, [library.device_of(value) if getattr(value, "ndim", 0) else None for value in values])
    formats = filter(None, map(bound.format_of, task.outputs))
    return [library.filled(shape, dtype, device, ..., 0) for shape, dtype in formats]


class Linearization:
    """A call whose forward pass has run, and whose gradients can be asked for any number of times."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], method: str) -> None:
        with_results = method != "grad"
        self.kernel = kernel
        self.declaration = declaration = kernel.declaration
        self.arguments, settings, self.device, wrt = declaration.split_call(args, kwargs, "wrt")
        self.wrt = choose_wrt(declaration, wrt)
        saved, unsaved = forward_tasks(declaration, settings, self.wrt, with_results)
        self.library, self.values = place_values(declaration, declaration.operands, self.arguments, self.device)
        self.forward = self.library.in_context(unsaved if self.library.is_symbolic(saved, self.values) else saved)
        stores_twice = method == "vjp" and self.library.has_plain_arrays
        task, places, self.shared_residuals = saving_task(self.forward, self.wrt, stores_twice)
        outputs = self.library.run(task, self.values) if task.outputs else ()
        self.results = outputs[: len(declaration.results)] if with_results else ()
        self.residuals = [outputs[place] for place in places]
        self.snapshot: Snapshot | None = None

    def release_results(self) -> Sequence[Any]:
        """The results, for a caller who may change them, or the arguments, before the pullback runs."""
        self.snapshot = Snapshot(self.library, self.forward, self.values)
        self.values = self.snapshot.values
        for position in self.shared_residuals:
            self.residuals[position] = self.library.private_copy(self.residuals[position])
        return self.results

    def gradient_of_sum(self) -> Any:
        task = backward_task(self.forward, self.wrt, self.declaration.float_results)
        return self._finish(self.library, run_derivative(self.library, task, [*self.values, *self.residuals, 1.0]))

    def pullback(self, *cotangents: Any) -> Any:
        """The gradients, given a cotangent for each result.

        A cotangent is an array, anything that broadcasts to the result, a OneHot, or None for zero and for an
        integer result. The results may have been changed in place since the call. If an argument of over a
        megabyte was, this raises RuntimeError, or gives NaN on a GPU that is too busy to tell in time.
        """
        declaration = self.declaration
        if len(cotangents) != len(declaration.results):
            raise TypeError(
                f"{declaration.name}: the pullback takes one cotangent for each result"
                f" ({', '.join(declaration.results)}), but got {len(cotangents)}"
            )
        given = {}
        for name, result, cotangent in zip(declaration.results, self.results, cotangents, strict=True):
            if cotangent is None:
                continue
            what = f"{declaration.name}: the cotangent of '{name}'"
            if name not in declaration.float_results:
                raise TypeError(f"{what} must be None, as the result is {declaration.results[name].type}")
            if isinstance(cotangent, OneHot):
                cotangent.check(what, tuple(result.shape))
                value = as_operand(cotangent.value, what)
                kind = "complex" if declaration.results[name].type in COMPLEX_SPEC_TYPES else "real"
                check_dtype(
                    declaration.name,
                    f"the cotangent of '{name}'",
                    kind,
                    (library_of(value) or NUMPY_LIBRARY).describe(value, layout=False),
                )
                alone = sum(other is not None for other in cotangents) == 1
                if alone and name in declaration.definition.entry and not self.library.is_traced([*self.values, value]):
                    index = self._index_in_programs(name, cotangent.index, tuple(result.shape))
                    return self._run(self._entry_task(name, len(index)), [value, *index])
                like = self.library.outline(result)
                cotangent = self.library.filled(
                    like.shape, like.dtype, self.library.device_of(result), cotangent.index, value
                )
            given[name] = cotangent
        return self._run(backward_task(self.forward, self.wrt, tuple(given)), [*self.residuals, *given.values()])

    def _index_in_programs(self, result: str, index: Sequence[int], shape: Sequence[int]) -> Sequence[int]:
        """There the batch axes are one."""
        if result not in self.declaration.batched:
            return index
        operands = [self.library.describe(value, layout=False) for value in self.values]
        rank, position = len(BoundTask(self.forward, operands).binding.batch), 0
        for at, extent in zip(index[:rank], shape, strict=False):
            position = position * extent + at
        return position, *index[rank:]

    def _entry_task(self, result: str, rank: int) -> KernelTask:
        return self.forward._replace(
            program=f"entry:{result}",
            outputs=tuple(f"grad:{name}" for name in self.wrt),
            extras=(f"cot:{result}", *(f"at:{axis}" for axis in range(rank))),
        )

    def _run(self, task: KernelTask, extras: Sequence[Any]) -> Any:
        library, values = place_values(self.declaration, task.inputs, [*self.values, *extras], self.device)
        if self.snapshot is None or not self.snapshot.watches:
            return self._finish(library, run_derivative(library, task, values))
        tickets = self.snapshot.start_checks()
        gradients = run_derivative(library, task, values)
        if any(tickets):
            is_readable = library is self.library and library.has_data(gradients)
            self.snapshot.finish_checks(tickets, gradients if is_readable else ())
        return self._finish(library, gradients)

    def _finish(self, library: ArrayLibrary, gradients: Sequence[Any]) -> Any:
        return finish_gradients(self.kernel, library, self.wrt, gradients, self.arguments)


def finish_gradients(
    kernel: Any, library: ArrayLibrary, wrt: tuple[str, ...], gradients: Sequence[Any], arguments: Sequence[Any]
) -> Any:
    position = kernel.declaration.operands.index
    homes = [
        send_home(library, gradient, arguments[position(name)]) for name, gradient in zip(wrt, gradients, strict=True)
    ]
    return gradients_type(kernel, wrt)(*homes)


def require_one_real_result(declaration: Declaration, method: str) -> None:
    results = declaration.definition.results
    if len(results) != 1 or results[0].type in DISCRETE_TYPES or results[0].type in COMPLEX_SPEC_TYPES:
        listed = ", ".join(f"{result.name}: {result.type.removeprefix('wide_')}" for result in results)
        raise TypeError(f"{declaration.name}: {method} needs one real result, but the kernel gives {listed}; use vjp")


def split_tangents(
    declaration: Declaration, primals: Any, tangents: Any, options: Mapping[str, Any], option: str | None
) -> tuple[Sequence[Any], dict[str, Any], Settings, Any, Any]:
    """As `split_call`, with the tangents that are not None in second place."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        kinds = f"{type(primals).__name__} and {type(tangents).__name__}"
        raise TypeError(f"{declaration.name}: the arguments and their tangents must be two tuples, but are {kinds}")
    if len(primals) != len(tangents):
        raise TypeError(f"{declaration.name}: got {len(primals)} arguments, but {len(tangents)} tangents")
    values, settings, device, extra = declaration.split_call(primals, options, option)
    given = {
        name: tangent for name, tangent in zip(declaration.arguments, tangents, strict=False) if tangent is not None
    }
    for name in given:
        if name not in declaration.float_arguments:
            declared = describe_type(declaration.arguments[name])
            raise TypeError(f"{declaration.name}: the tangent of '{name}' must be None, as it is {declared}")
    return values, {f"tan:{name}": tangent for name, tangent in given.items()}, settings, device, extra


def value_and_tangent(kernel: Any, primals: Any, tangents: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    declaration = kernel.declaration
    arguments, given, settings, device, _ = split_tangents(declaration, primals, tangents, options, None)
    results, slopes = tuple(declaration.results), tuple(f"tan:{name}" for name in declaration.float_results)
    task = KernelTask(declaration, settings, "tangent", results + slopes, tuple(given))
    library, values = place_values(declaration, task.inputs, [*arguments, *given.values()], device)
    task = library.in_context(task)
    if library.is_traced(values) or declaration.is_constant:  # the two then have different derivatives
        forward = KernelTask(declaration, task.settings, "forward", results)
        outputs = list(library.run(forward, values[: len(arguments)]))
        outputs += run_derivative(library, task._replace(outputs=slopes), values)
    else:
        outputs = list(library.run(task, values))
    found = dict(zip(task.outputs, outputs, strict=True))
    return unpack_results(outputs[: len(results)]), unpack_results([found.get(f"tan:{name}") for name in results])


def hessian_product(kernel: Any, primals: Any, tangents: Any, options: Mapping[str, Any]) -> Any:
    declaration = kernel.declaration
    arguments, given, settings, device, wrt = split_tangents(declaration, primals, tangents, options, "wrt")
    wrt = choose_wrt(declaration, wrt)
    cotangents, gradients = adjoint_names(declaration)
    outputs = tuple(f"tan:{gradients[name]}" for name in wrt)
    task = KernelTask(declaration, settings, "tangent", outputs, (*cotangents.values(), *given), of_adjoint=True)
    library, values = place_values(declaration, task.inputs, [*arguments, 1.0, *given.values()], device)
    if declaration.definition.checked and settings.check:  # a derivative may not read every subscript
        library.run(declaration.plain_call._replace(settings=settings), values[: len(arguments)])
    return finish_gradients(kernel, library, wrt, run_derivative(library, library.in_context(task), values), arguments)
