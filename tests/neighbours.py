"""Makes a test's calls run plans that were made for other sizes of their class."""

from collections import Counter

from tkc.runtime.plan import planner, size_classes
from tkc.runtime.sizes.classes import SizeClass


def tiny_class_of(size, is_row):
    """Even tiny sizes are symbolic, and their nominal ones are far off."""
    if not 3 <= size < 2**30:
        return None
    if size % 8 == 0:
        return SizeClass(8, 24, 8, 40) if size <= 40 else None
    octave = max(1 << size.bit_length() - 1, 4)
    return SizeClass(1, 3 * octave // 2 - 1, octave if size > 7 else 3, 2 * octave - 1)


def neighbour_of(request):
    """A request of the same class, with other sizes. Its inputs are laid out alike."""
    moved = {}
    for (_, size), one in zip(request.sizes, size_classes.classes_of(request), strict=False):
        if one:
            others = (size + sign * step * one.unit for step in (3, 2, 1) for sign in ((1, -1), (-1, 1))[size % 2])
            is_row = any(name in request.row_sizes and value == size for name, value in request.sizes)
            moved[size] = next((n for n in others if size_classes.class_of(n, is_row) == one), size)
    if request.batch_axes:  # whose product would have to move with them
        return request
    extents = {size + 1: other + 1 for size, other in moved.items()} | {size: size for _, size in request.sizes} | moved

    def resized(layout):
        shape = tuple(extents.get(extent, extent) for extent in layout.shape)
        strides, old, new = list(layout.strides), 1, 1
        for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
            if strides[axis] and shape[axis] > 1:
                stride = strides[axis] * new // old
                old, new, strides[axis] = abs(strides[axis]) * layout.shape[axis], abs(stride) * shape[axis], stride
        return layout._replace(shape=shape, strides=tuple(strides))

    return request._replace(
        sizes=tuple((name, moved.get(size, size)) for name, size in request.sizes),
        inputs=tuple((slot, resized(layout)) for slot, layout in request.inputs),
    )


def plan_neighbours_first(monkeypatch, is_tiny=True):
    """Gives a count of the plans that were `reused`, and of those of a class that were `fresh` all the same."""
    counts, usual = Counter(), planner.make_plan

    def make_plan(request, target, known=None):
        if known and (other := neighbour_of(request)) != request:
            usual(other, target, known)
            key = size_classes.class_key(request, size_classes.classes_of(request)), target.identity
            counts["reused" if known.find(key, size_classes.numbers_of(request)) else "fresh"] += 1
        return usual(request, target, known)

    if is_tiny:
        monkeypatch.setattr(size_classes, "class_of", tiny_class_of)
    monkeypatch.setattr(planner, "make_plan", make_plan)
    return counts
