"""Forward and reverse mode in JAX, which derives the second by transposing the first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...call.signature import KernelTask
from ...call.task_derivatives import differentiable_inputs, pull_back, push_forward, with_residuals


@dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """A map that is linear in all its operands but the first `fixed`."""

    fixed: int
    outputs: Sequence[Any]  # their abstract values
    apply: Callable[..., list[Any]]  # (*operands)
    transpose: Callable[[Sequence[Any], Sequence[Any]], list[Any]]  # (fixed operands, cotangents or None)


def linearize_task(library: Any, task: KernelTask, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """The rule of forward mode. JAX's complex cotangents are the conjugates of the kernel's."""
    from jax.interpreters.ad import Zero

    asarray = library.namespace.asarray  # JAX hands scalar constants over as Python numbers
    given = {slot: value for slot, value in zip(task.inputs, tangents, strict=True) if not isinstance(value, Zero)}
    moving, sloped = differentiable_inputs(task, tuple(given)), task.differentiable_outputs
    extended, kept = with_residuals(task, moving)
    outputs = dict(zip(extended.outputs, library.run_in_rule(extended, primals), strict=True))
    kinds = {slot: library.jax.typeof(outputs[slot]).to_tangent_aval() for slot in task.outputs}
    fixed = [*primals, *(outputs[slot] for slot in kept)]

    def apply(*operands: Any) -> list[Any]:
        inputs = dict(zip(task.inputs, operands, strict=False))
        found = push_forward(library, task, inputs, dict(zip(moving, operands[len(fixed) :], strict=True)))
        return [found[slot] for slot in sloped]

    def transpose(operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        inputs = dict(zip(task.inputs, map(asarray, operands), strict=False))
        residuals = dict(zip(kept, operands[len(inputs) :], strict=True))
        present = {
            slot: asarray(value).conj() for slot, value in zip(sloped, cotangents, strict=True) if value is not None
        }
        found = pull_back(library, task, inputs, residuals, present, moving)
        return [found[slot].conj() for slot in moving]

    slopes = {}
    if moving:
        linear = LinearMap(len(fixed), [kinds[slot] for slot in sloped], apply, transpose)
        found = linear_primitive().bind(*fixed, *(given[slot] for slot in moving), linear=linear)
        slopes = dict(zip(sloped, found, strict=True))
    return [outputs[slot] for slot in task.outputs], [slopes.get(slot, Zero(kinds[slot])) for slot in task.outputs]


@cache
def linear_primitive() -> Any:
    import jax
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def evaluate(*operands: Any, linear: LinearMap) -> list[Any]:
        return linear.apply(*operands)

    def transpose(cotangents: Sequence[Any], *operands: Any, linear: LinearMap) -> list[Any]:
        present = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
        if all(cotangent is None for cotangent in present):
            return [None] * len(operands)
        gradients = [None] * linear.fixed + linear.transpose(operands[: linear.fixed], present)
        pairs = zip(operands, gradients, strict=True)
        return [gradient if ad.is_undefined_primal(operand) else None for operand, gradient in pairs]

    def differentiate(operands: Sequence[Any], tangents: Sequence[Any], *, linear: LinearMap) -> tuple[Any, Any]:
        moving = [position for position, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def apply(*moved: Any) -> list[Any]:
            return linear.apply(*(dict(enumerate(operands)) | dict(zip(moving, moved, strict=True))).values())

        _, slopes = jax.jvp(apply, [operands[at] for at in moving], [tangents[at] for at in moving])
        return primitive.bind(*operands, linear=linear), slopes

    def batch(operands: Sequence[Any], axes: Sequence[int | None], *, linear: LinearMap) -> tuple[Any, Any]:
        size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)

        def transpose_each(fixed: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            gradients = jax.vmap(linear.transpose, (list(axes[: linear.fixed]), 0))(list(fixed), cotangents)
            pairs = zip(gradients, axes[linear.fixed :], strict=True)
            return [each.sum(0) if axis is None else jax.numpy.moveaxis(each, 0, axis) for each, axis in pairs]

        outputs = [jax.core.ShapedArray((size, *output.shape), output.dtype) for output in linear.outputs]
        mapped = LinearMap(linear.fixed, outputs, jax.vmap(linear.apply, tuple(axes)), transpose_each)
        return primitive.bind(*operands, linear=mapped), [0] * len(outputs)

    primitive = Primitive("tkc_linear")
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(lambda *_, linear: linear.outputs)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    ad.primitive_transposes[primitive] = transpose
    ad.primitive_jvps[primitive] = differentiate
    batching.primitive_batchers[primitive] = batch
    return primitive
