"""The shapes of a call's `...`: their broadcast, and the fewest axes in which all its arrays can be read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..interface import Shape


def broadcast_batch(kernel: str, batches: Mapping[str, Shape]) -> Shape:
    """As NumPy's, but extents may be symbolic."""
    whole: list[int] = [1] * max(map(len, batches.values()), default=0)
    for shape in batches.values():
        for axis, extent in enumerate(shape, len(whole) - len(shape)):
            if extent != 1 and whole[axis] != 1 and extent != whole[axis]:
                listed = ", ".join(f"argument '{name}' has {tuple(own)}" for name, own in batches.items())
                raise ValueError(f"{kernel}: the batch axes `...` do not broadcast together: {listed}")
            whole[axis] = whole[axis] if extent == 1 else extent
    return tuple(whole)


def broadcast_strides(shape: Shape, strides: Shape, whole: Shape) -> Shape:
    missing = len(whole) - len(shape)
    triples = zip(strides, shape, whole[missing:], strict=True)
    return (*[0] * missing, *(stride if have == want else 0 for stride, have, want in triples))


def broadcast_axes(shape: Shape, whole: Shape) -> tuple[bool, ...]:
    """For each axis of `whole`, whether the array is repeated along it."""
    return tuple(have != want for have, want in zip((*[1] * (len(whole) - len(shape)), *shape), whole, strict=True))


def joined_axes(batch: Shape, strides: Sequence[Shape], summed: Iterable[Sequence[bool]]) -> list[list[int]]:
    """Runs of axes that all inputs lay end to end, and over which each output is summed wholly or not at all."""
    runs: list[list[int]] = []
    summed = list(summed)
    for axis in (axis for axis, extent in enumerate(batch) if extent != 1):
        last = runs[-1][-1] if runs else 0
        is_dense = all(steps[last] == steps[axis] * batch[axis] for steps in strides)
        if runs and is_dense and all(flags[last] == flags[axis] for flags in summed):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs
