"""Splits a periodic read along a row into one read for each side of the seam, so that neither is a gather.

    x[i - 1 + N if i - 1 < 0 else i - 1]  ->  x[i - 1 + N] if i - 1 < 0 else x[i - 1]

Precondition: the choice follows from the position alone, and the nest does not write the array. Each read is masked to
its own side.
"""

from __future__ import annotations

from ..graph.affine import affine, slack_of
from ..graph.arithmetic import compute, conjoin
from ..graph.build import load_node
from ..graph.nodes import Nest, Node, graph_nodes, is_small
from ..graph.rewrite import transform
from ..schedule.steps import StepList


def with_wrapped_reads_split(steps: StepList, nest: Nest) -> Nest:
    effects = transform(nest.effects, split_at_seam)
    if effects == nest.effects:
        return nest
    seams = [node for node in graph_nodes(nest.effects) if split_at_seam(node) is not node]
    rows = (axis for load in seams for axis, stride in affine(load.offset).rough_strides.items() if stride == 1)
    pays = steps.target.has_masked_vectors and all(axis.nominal <= steps.tuning.longest_split_row for axis in rows)
    return nest._replace(effects=effects) if steps.decide("split_wrapped_reads", nest, pays) else nest


def split_at_seam(load: Node) -> Node:
    if load.op != "load" or load.volatile or load.dtype not in ("float32", "float64"):
        return load
    form = affine(load.offset)
    rows = [axis for axis, stride in form.rough_strides.items() if stride == 1 and form.strides[axis] is None]
    if len(rows) != 1 or is_small(rows[0].extent) or rows[0].kind != "loop":
        return load
    seams = [node for node in graph_nodes([load.offset]) if node.op == "select" and rows[0] in node.free]
    if len(seams) != 1 or not slack_of(condition := seams[0].condition):
        return load
    offsets = [transform([load.offset], given={seams[0]: side})[0] for side in (seams[0].then, seams[0].otherwise)]
    if any(affine(offset).strides.get(rows[0]) != 1 for offset in offsets):
        return load
    masks = conjoin(load.mask, condition), conjoin(load.mask, compute("not", condition))
    return compute("select", condition, *(load_node(load.detail, *side) for side in zip(offsets, masks, strict=True)))
