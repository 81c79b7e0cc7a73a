"""What Dask and DTensor share: a call is sharded along the sizes that the compiler allows, and then merged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ..call.batch_axes import broadcast_axes
from ..call.binding import COMPLEX_DTYPES, BoundTask
from ..call.library import NUMBER_TYPES, ArrayLibrary
from ..call.placement import library_of, place_values
from ..call.signature import Declaration, KernelTask
from ..call.task_derivatives import complete_backward
from ..interface import Shape, Sharding


def run_piece(task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
    """Runs a task on the chunks at hand. Residuals never travel: a backward task computes its own."""
    library, values = place_values(task.declaration, task.inputs, values, None)
    if task.program == "backward":
        if task.definition.checked and task.settings.check:  # the gradients may not read every subscript
            plain = task.declaration.plain_call._replace(settings=task.settings)
            library.run(plain, values[: len(plain.inputs)])
        task, values = complete_backward(library.run, task, values)
    return library.run(task, values)


def ordered_merge(shardings: Sequence[Sharding | None], result: str) -> Sharding | None:
    """The sharding, of which there is at most one, whose pieces of that result merge by min, max or logsumexp."""
    return next((sharding for sharding in shardings if sharding and sharding.merges.get(result, "sum") != "sum"), None)


def shifts_of(sharding: Sharding) -> dict[str, str]:
    """A logsumexp is two results, whose sum it is: for each rest, the shift, which is its largest term or else 0."""
    return {rest: shift for shift, rest in pairwise(sharding.merges) if sharding.merges[rest] == "logsumexp"}


class ShardedCall:
    """A task and its inputs, without residuals, and with every array at its full shape."""

    def __init__(self, library: DistributedLibrary, task: KernelTask, values: Sequence[Any]) -> None:
        declaration = task.declaration
        self.bound = BoundTask(task, [(library_of(one) or library).describe(one, layout=False) for one in values])
        binding = self.bound.binding
        self.inputs: dict[str, Any] = {}
        self.masks: dict[str, str] = {}  # argument of the masked kernel: result
        if declaration.masked:
            merges = [item for sharding in declaration.definition.shardings for item in sharding.merges.items()]
            extrema = [name for name in declaration.results if {(name, "min"), (name, "max")} & {*merges}]
            self.masks = dict(zip(declaration.masked.operands[len(declaration.operands) :], extrema, strict=True))
        for slot, value in zip(task.inputs, values, strict=True):
            if slot.startswith("saved:") or slot in declaration.results:
                continue
            argument = declaration.arguments.get(slot)
            if not isinstance(value, NUMBER_TYPES):
                value = library.spread(value, binding.shapes[self.origin(slot)])
                if argument and argument.type in ("real", "complex") and slot in binding.arrays:
                    value = library.cast(value, self.widened(self.bound.operands[slot].dtype))
            if argument and argument.stored in ("f16", "bf16"):
                value = float(value) if isinstance(value, NUMBER_TYPES) else library.cast(value, "float32")  # type: ignore[arg-type]
            self.inputs[slot] = value
        outputs = tuple(slot for slot in task.outputs if not slot.startswith("saved:"))
        extras, settings = tuple(self.inputs)[len(declaration.operands) :], task.settings._replace(unrounded=True)
        self.task = task._replace(settings=settings, outputs=outputs, extras=extras)

    def piece_dtype(self, slot: str) -> str:
        """That of an output, as the pieces give it."""
        dtype = self.bound.binding.dtype_of(self.origin(slot), unrounded=True)
        argument = self.task.declaration.arguments.get(self.origin(slot))
        if argument and argument.stored:
            return "float32"
        return self.widened(dtype) if dtype.endswith("float16") else dtype

    def shardings(self, sharding: Sharding) -> list[Sharding]:
        """With the axes as the call's arrays have them: one for each batch axis, which a broadcast array lacks."""
        binding, declaration = self.bound.binding, self.task.declaration
        rank, shapes = len(binding.batch), binding.shapes

        def along(size: str, axes: Mapping[str, int]) -> Sharding:
            own = {name: axis + len(shapes[name]) - len(binding.whole_shapes[name]) for name, axis in axes.items()}
            kept = (name for name in own if own[name] >= 0)
            full = [name for name in kept if shapes[name][own[name]] == binding.whole_shapes[name][axes[name]]]
            return sharding._replace(size=size, axes={name: own[name] for name in full})

        if sharding.size != "...":
            shifted = {name: axis + (rank - 1) * (name in declaration.batched) for name, axis in sharding.axes.items()}
            return [along(sharding.size, shifted)]
        axes = [axis for axis in range(rank) if binding.batch[axis] != 1]
        is_ordered = not set(sharding.merges.values()) <= {"sum"}  # then only the outermost keeps the order
        return [along(f"...{axis}", dict.fromkeys(sharding.axes, axis)) for axis in (axes[:1] if is_ordered else axes)]

    def widened(self, dtype: str) -> str:
        """Every piece and stage must compute in the call's precision, and no half may be merged."""
        precision = self.bound.binding.precision
        return COMPLEX_DTYPES[precision] if dtype.startswith("complex") else precision

    def origin(self, slot: str) -> str:
        return self.masks.get(slot) or self.bound.origin(slot) or slot

    def forward_task(self, *results: str) -> KernelTask:
        return self.task._replace(program="forward", outputs=results, extras=())

    def has_terms_task(self, result: str) -> KernelTask | None:
        """Gives 0 for the entries of a min or max that have a term, unless a piece is sure to have one for each."""
        has_terms = self.task.declaration.has_terms
        return (
            self.forward_task(result)._replace(declaration=has_terms)
            if has_terms and result in has_terms.results
            else None
        )

    def axis(self, sharding: Sharding, slot: str) -> int | None:
        return sharding.axes.get(self.origin(slot))


class DistributedLibrary(ArrayLibrary):
    is_distributed = True
    ordered_programs: tuple[str, ...]  # those that may be sharded across a min, max or logsumexp

    def cast(self, array: Any, dtype: str) -> Any:
        raise NotImplementedError

    def spread(self, array: Any, shape: Sequence[int]) -> Any:
        raise NotImplementedError

    def choose(self, call: ShardedCall, shardings: Sequence[Sharding]) -> Sequence[Sharding | None]:
        """The shardings that the inputs' layouts ask for."""
        raise NotImplementedError

    def run_pieces(self, call: ShardedCall, shardings: Sequence[Any]) -> Sequence[Any]:
        """The merged outputs."""
        raise NotImplementedError

    def device_of(self, array: Any) -> str | None:
        return None

    def is_traced(self, values: Sequence[Any]) -> bool:
        return True

    def run_into(self, task: KernelTask, values: Sequence[Any], targets: Sequence[Any]) -> None:
        raise TypeError(f"{task.declaration.name}: there is no out for {self.name} arrays; use the result")

    def run(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        call, definition = ShardedCall(self, task, values), task.declaration.definition
        found = {}
        if call.task.outputs:
            allowed = [
                sharding
                for sharding in definition.shardings
                if (task.settings.check or not definition.checked)  # else a bad subscript fills whole results
                and (
                    task.program == "forward"
                    or (task.program == "backward" and call.task.extras)
                    or not sharding.stages
                )
                and (task.program in self.ordered_programs or set(sharding.merges.values()) <= {"sum"})
            ]
            shardings = self.choose(call, [own for sharding in allowed for own in call.shardings(sharding)])
            if staged := next((sharding for sharding in shardings if sharding and sharding.stages), None):
                outputs = run_stages(self, call, staged)
            else:
                outputs = self.run_pieces(call, shardings)
            found = dict(zip(call.task.outputs, outputs, strict=True))
        formats = zip(task.outputs, map(call.bound.format_of, task.outputs), strict=True)
        return [self.cast(found[slot], like[1]) if like else 0.0 for slot, like in formats]


def run_stages(library: DistributedLibrary, call: ShardedCall, sharding: Sharding) -> Sequence[Any]:
    """Merges the reducers' states, then runs what follows them, once. Gradients go through both in reverse."""
    task, binding = call.task, call.bound.binding
    before, after = task.declaration.stages["..." if sharding.size.startswith("...") else sharding.size]
    known = dict(call.inputs)
    for name in task.declaration.batched & binding.arrays.keys():  # a stage may lack the argument that has the whole
        known[name] = library.spread(known[name], binding.whole_shapes[name])

    def run_stage(stage: Declaration, outputs: Sequence[str], cotangents: Mapping[str, Any]) -> dict[str, Any]:
        settings = task.settings._replace(integers=tuple(binding.sizes[name] for name in stage.integers))
        staged = KernelTask(stage, settings, "backward" if cotangents else "forward", (*outputs,), (*cotangents,))
        values = [*(known[name] for name in stage.operands), *cotangents.values()]
        return dict(zip(outputs, library.run(staged, values) if outputs else (), strict=True))

    for name, state in run_stage(before, tuple(before.results), {}).items():
        is_generic = before.results[name].type in ("real", "complex")
        known[name] = library.cast(state, call.widened(library.outline(state).dtype)) if is_generic else state
    cotangents = {slot: call.inputs[slot] for slot in task.extras}
    if task.program == "forward":
        return list(run_stage(after, task.outputs, {}).values())
    shifts = {shift for own in before.definition.shardings for shift in shifts_of(own).values()}
    varying = [name for name in before.results if name not in shifts]  # a logsumexp's gradient goes through its rest
    wanted = [*task.outputs, *(f"grad:{name}" for name in varying)]
    late = run_stage(after, [slot for slot in wanted if slot.removeprefix("grad:") in after.arguments], cotangents)
    states = {f"cot:{name}": late[f"grad:{name}"] for name in varying}
    early = run_stage(before, [slot for slot in task.outputs if slot.removeprefix("grad:") in before.arguments], states)
    found = early | late | {slot: early[slot] + late[slot] for slot in early if slot in late}
    return [summed_to(found[slot], binding.shapes[call.origin(slot)]) for slot in task.outputs]


def summed_to(gradient: Any, shape: Shape) -> Any:
    if tuple(gradient.shape) == tuple(shape):
        return gradient
    axes = tuple(axis for axis, is_summed in enumerate(broadcast_axes(shape, gradient.shape)) if is_summed)
    return (gradient.sum(axes) if axes else gradient).reshape(shape)
