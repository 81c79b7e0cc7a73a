"""Finds the class of a request, and writes the request in the symbols of that class."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import count

from ..interface import Layout, Request, Shape
from ..sizes.classes import FEW_PROBLEMS, LARGEST_EXACT, LONGEST_EXACT_ROW, SizeClass, class_of
from ..sizes.symbolic import Guards, is_symbolic

MANY = 1024
ANY_NUMBER = SizeClass(1, 0, -(2**63), 2**63)


def classes_of(request: Request) -> list[SizeClass | None]:
    """Of its sizes, of the axes that `...` is split into, and of `vmap`'s batch.

    A few independent problems share a class once another size is ragged.
    """
    named = [*request.sizes, *(("", extent) for extent in request.batch_axes), ("", request.batch or 0)]
    classes = [
        None if name == "..." and request.batch_axes else class_of(size, name in request.row_sizes)
        for name, size in named
    ]
    pairs = [(size, one) for (_, size), one in zip(named, classes, strict=True)]
    many = {size for size, one in pairs if one and size > MANY}
    classes = [None if one and is_small_side(size, request, many) else one for size, one in pairs]
    if request.problems and any(one and one.is_ragged for one in classes):
        for place, (name, size) in enumerate(named):
            if name == request.problems and not request.batch_axes and 2 <= size <= LARGEST_EXACT:
                classes[place] = FEW_PROBLEMS[size > FEW_PROBLEMS[0].high]
    return classes


def is_small_side(size: int, request: Request, many: set[int]) -> bool:
    """Whether it is a side of square images, or of each of many small matrices. Its best tile depends on its length."""
    if size > LONGEST_EXACT_ROW:
        return False
    rows = {value for name, value in request.sizes if name in request.row_sizes}
    shapes = (layout.shape for _, layout in request.inputs if size in layout.shape)
    return size in rows or any(not many.isdisjoint(shape) for shape in shapes)


def numbers_of(request: Request) -> list[int]:
    """All those in which the requests of a class differ."""
    numbers = [size for _, size in request.sizes]
    numbers += (*request.batch_axes, request.batch or 0)
    for _, layout in request.inputs:
        numbers += layout.shape + layout.strides
    return numbers


def class_key(request: Request, classes: Sequence[SizeClass | None]) -> Hashable:
    """All that they have in common."""
    sizes = {name: one or size for (name, size), one in zip(request.sizes, classes, strict=False)}
    axes = tuple([one or extent for extent, one in zip(request.batch_axes, classes[len(sizes) :], strict=False)])
    return request._replace(
        sizes=tuple((sizes | {"...": 0} if axes else sizes).items()),  # type: ignore[arg-type]
        batch_axes=axes,  # type: ignore[arg-type]
        inputs=tuple([(slot, one.dtype, len(one.shape), *one[3:]) for slot, one in request.inputs]),  # type: ignore[misc]
        batch=classes[-1] or request.batch,  # type: ignore[arg-type]
    )


def with_symbols(request: Request, classes: Sequence[SizeClass | None], guards: Guards) -> Request:
    """The layouts hold bare symbols, until `in_terms_of` has related them to the sizes."""
    places = count()

    def symbol(number: int, of_class: SizeClass | None = ANY_NUMBER) -> int:
        place = next(places)
        return guards.given(place, number, *of_class) if of_class else number  # type: ignore[no-any-return]

    sizes = tuple((name, symbol(size, one)) for (name, size), one in zip(request.sizes, classes, strict=False))
    axes = tuple(map(symbol, request.batch_axes, classes[len(sizes) :]))
    sizes = tuple((name, math.prod(axes) if axes and name == "..." else size) for name, size in sizes)
    batch = symbol(request.batch or 0, classes[-1])
    inputs = tuple(
        (slot, one._replace(shape=tuple(map(symbol, one.shape)), strides=tuple(map(symbol, one.strides))))
        for slot, one in request.inputs
    )
    return request._replace(sizes=sizes, batch_axes=axes, inputs=inputs, batch=None if request.batch is None else batch)


def in_terms_of(layout: Layout, extents: Shape) -> Layout:
    """An input's layout in terms of the extents that the program expects. What they do not explain is pinned."""
    if not any(map(is_symbolic, layout.shape)):
        return layout
    expected = extents if len(extents) == len(layout.shape) else tuple(map(int, layout.shape))
    shape = tuple(extent if own == extent else int(own) for own, extent in zip(layout.shape, expected, strict=True))
    strides, pitch, length = [0] * len(shape), 1, 1
    moving = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1 and layout.strides[axis]]
    while moving:
        axis = next((axis for axis in moving if layout.strides[axis] == pitch * length), None)
        if axis is None:
            axis = min(moving, key=lambda axis: abs(layout.strides[axis]))
            strides[axis] = stride_beyond(layout.strides[axis], pitch, length)
        else:
            strides[axis] = pitch * length
        moving.remove(axis)
        pitch, length = abs(strides[axis]), shape[axis]
    return layout._replace(shape=shape, strides=tuple(strides))


def stride_beyond(stride: int, pitch: int, length: int) -> int:
    """The stride of an axis that leaves gaps after so many elements of that pitch, as a slice does."""
    if stride < 0:
        return -stride_beyond(-stride, pitch, length)
    if stride % pitch:
        return int(stride)
    room = stride // pitch
    if 0 <= room - length <= LARGEST_EXACT:
        return pitch * (length + int(room - length))
    if room <= 4 * length and not room % length:
        return pitch * length * int(room // length)
    return pitch * int(room)
