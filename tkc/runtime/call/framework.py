"""What PyTorch and JAX share: outputs that are known without data, and batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..interface import Shape
from .binding import BoundTask, Operand
from .library import ArrayLibrary, plan_on_any_device
from .signature import KernelTask, SymbolicInteger


def output_formats(task: KernelTask, operands: Sequence[Operand], double: bool = True) -> Sequence[tuple[Shape, str]]:
    """The shape and dtype of each output. Extents may be symbolic, and stay so unless residuals are asked for."""
    symbols = tuple(value.symbol if isinstance(value, SymbolicInteger) else value for value in task.settings.integers)
    bound = BoundTask(task._replace(settings=task.settings._replace(integers=symbols)), operands, double)
    formats = [found for found in map(bound.format_of, task.outputs) if found is not None]
    if len(formats) == len(task.outputs):
        return formats
    concrete = [
        operand._replace(shape=tuple(map(int, operand.shape)), strides=tuple(map(int, operand.strides)))
        for operand in operands
    ]
    return plan_on_any_device(BoundTask(task, concrete, double), "cpu").outputs  # they are the same on every device


class Framework(ArrayLibrary):
    namespace: Any  # torch or jax.numpy

    def cast(self, array: Any, dtype: Any) -> Any:
        """To a real dtype, takes the real part."""
        raise NotImplementedError

    def axis_to_front(self, array: Any, axis: int) -> Any:
        raise NotImplementedError

    def run_in_rule(self, task: KernelTask, values: Sequence[Any]) -> Sequence[Any]:
        """As `run`, with the outputs in the form in which the framework's transformations handle them."""
        return self.run(task, values)

    def run_mapped(self, task: KernelTask, values: Sequence[Any], axes: Sequence[int | None]) -> Sequence[Any]:
        """Runs a batch in one launch. Every output has the batch as its first axis."""
        broadcast_to = self.namespace.broadcast_to
        given = list(zip(task.inputs, values, axes, strict=True))
        inputs = {slot: value if axis is None else self.axis_to_front(value, axis) for slot, value, axis in given}
        mapped = tuple(slot for slot, _, axis in given if axis is not None)
        if not task.mapped:
            return self.run_in_rule(task._replace(mapped=mapped), list(inputs.values()))

        # A batch of batches runs as one.
        outer, inner = inputs[mapped[0]].shape[0], inputs[task.mapped[0]].shape[int(task.mapped[0] in mapped)]
        merged = tuple(slot for slot in inputs if slot in mapped or slot in task.mapped)
        for slot in merged:
            value = inputs[slot] if slot in mapped else inputs[slot][None]
            value = value if slot in task.mapped else value[:, None]
            inputs[slot] = broadcast_to(value, (outer, inner, *value.shape[2:])).reshape(
                (outer * inner, *value.shape[2:])
            )
        outputs = self.run_in_rule(task._replace(mapped=merged), list(inputs.values()))
        return [output.reshape((outer, inner, *output.shape[1:])) for output in outputs]
