"""Drops a store that only copies a temporary to an output: the temporary is computed in the output's memory.

    t[i] = f(i); y[i] = t[i]  ->  y[i] = f(i)

Precondition: every element keeps its offset and its dtype, under no mask. The source is no input and no other output,
and nothing later changes it or reads the copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

from ..graph.affine import affine
from ..graph.nodes import TRUE, Buffer, Nest, Node, graph_nodes, volume
from ..schedule.steps import TracedNest
from ..trace.loops import Traced, nests_in


def copied_buffer(nest: Nest, effect: Node) -> Buffer | None:
    """What the effect copies, if each element stays in its place."""
    value, offset, mask, target = effect.value, effect.offset, effect.mask, effect.buffer
    is_plain = effect.op == "store" and value.op == "load" and not value.volatile
    if not is_plain or mask is not TRUE or value.mask is not TRUE:
        return None
    source, strides = value.buffer, affine(offset).strides
    is_whole = volume(nest.outer) == target.last + 1 == source.last + 1 and source.dtype == target.dtype
    is_in_place = (
        affine(offset).is_linear and strides == affine(value.offset).strides and value.offset.low == offset.low
    )
    return source if is_whole and is_in_place and not effect.axes else None


def without_copies(
    nests: list[TracedNest], outputs: list[Buffer], given: Container[Buffer | None]
) -> tuple[list[TracedNest], list[Buffer]]:
    """Gives the nests without their copies, and the buffers that now lie where the outputs do."""
    writers = Counter(effect.buffer for nest, _ in nests for effect in nest.effects)
    kept, outputs = [], list(outputs)
    for place, (nest, atomic) in enumerate(nests):
        effects = []
        for effect in nest.effects:
            source, target = copied_buffer(nest, effect), effect.buffer
            is_free = source not in given and source not in outputs and target in outputs and writers[target] == 1
            if source and is_free and stay_equal(source, target, [later for later, _ in nests[place:]]):
                outputs[outputs.index(target)] = source
            else:
                effects.append(effect)
        if effects:
            kept.append(TracedNest(nest._replace(effects=tuple(effects)), atomic))
    return kept, outputs


def without_copies_in_place(program: Sequence[Traced], overwrites: Container[tuple[Buffer, Buffer]]) -> list[Traced]:
    """An output that has an input's memory holds a copy of that already, until it is first written."""
    kept: list[Traced] = []
    written: set[Buffer] = set()
    for item in program:
        if isinstance(item, TracedNest):
            nest = item.nest
            effects = tuple(
                one
                for one in nest.effects
                if one.buffer in written or (one.buffer, copied_buffer(nest, one)) not in overwrites
            )
            kept += [item._replace(nest=nest._replace(effects=effects))] if effects else []
        else:
            kept.append(item)
        written.update(effect.buffer for one in nests_in([item]) for effect in one.nest.effects)
    return kept


def stay_equal(source: Buffer, target: Buffer, later: list[Nest]) -> bool:
    """Whether the later nests neither read the copy nor change the original."""
    effects = [effect for nest in later for effect in nest.effects]
    is_read = any(node.op == "load" and node.buffer is target for node in graph_nodes(effects))
    return not is_read and all(effect.buffer is not source for effect in effects)
