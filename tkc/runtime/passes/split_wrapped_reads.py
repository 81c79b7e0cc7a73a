"""Splits a periodic read along a row into one read for each side of the seam, so that neither is a gather.

    x[i - 1 + N if i - 1 < 0 else i - 1]  ->  x[i - 1] if i - 1 >= 0 else x[i - 1 + N]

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
from ..sizes.symbolic import nominal

OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def with_wrapped_reads_split(steps: StepList, nest: Nest) -> Nest:
    effects = transform(nest.effects, split_at_seam)
    is_taken = effects != nest.effects and steps.decide("split_wrapped_reads", nest, steps.target.has_masked_vectors)
    return nest._replace(effects=effects) if is_taken else nest


def split_at_seam(load: Node) -> Node:
    if load.op != "load" or load.volatile or load.dtype not in ("float32", "float64"):
        return load
    form = affine(load.offset)
    rows = [axis for axis, stride in form.rough_strides.items() if stride == 1 and form.strides[axis] is None]
    if len(rows) != 1 or is_small(rows[0].extent) or rows[0].kind != "loop":
        return load
    seams = [node for node in graph_nodes([load.offset]) if node.op == "select" and rows[0] in node.free]
    if len(seams) != 1 or not (slack := slack_of(usual := seams[0].condition)):
        return load
    sides = [transform(load.args, given={seams[0]: side}) for side in (seams[0].then, seams[0].otherwise)]
    if any(affine(offset).strides.get(rows[0]) != 1 for offset, _ in sides):
        return load
    if nominal(slack.low + slack.high) < 0:  # away from the edges, only a test that holds is dropped
        usual, sides = compute(OPPOSITES[usual.op], *usual.args), sides[::-1]
    pairs = zip(sides, (usual, compute("not", usual)), strict=True)
    return compute("select", usual, *(load_node(load.detail, at, conjoin(mask, test)) for (at, mask), test in pairs))
