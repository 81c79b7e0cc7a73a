"""What a large random program should give, and how far rounding may move that. It always runs on the CPU."""

import os
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

import tkc
from tests.allowed_rounding import leaning_sums
from tests.devices import Device, change_targets
from tkc.runtime.debug import COMPILE_TIME_SWITCHES
from tkc.runtime.graph.nodes import graph_nodes, nominal_volume
from tkc.runtime.plan.pipeline import PASSES
from tkc.runtime.sizes.symbolic import nominal

CPU = Device("cpu")
SECOND_PROGRAMS = {"fold_scans": "folded", "store_picked": "stored", "keep_layers": "kept"}
OPTIONAL = list(dict.fromkeys(one.name for one in PASSES if one.is_optional))
# Without `hoist`, a gradient may repeat a whole sum for each term. The reference takes it only from this work on.
SWITCHED_OFF = [name for name in (*COMPILE_TIME_SWITCHES, *OPTIONAL) if name != "hoist"]
MOST_REPEATED_WORK = 2**28
# For each device under test: beyond so many terms in one launch, a reference takes these passes.
MOST_PLAIN_TERMS = {"cpu": 2**34, "cuda": 2**29}
FOR_LARGE_REFERENCES = {"cpu": ["store_reducers"], "cuda": SWITCHED_OFF}
MOST_NUMBA_TERMS = 2**35


@contextmanager
def without_passes(kept=()):
    with mock.patch.dict(os.environ, TKC_DISABLE=",".join(name for name in SWITCHED_OFF if name not in kept)):
        yield


class TooSlow(Exception):
    """A reference would take minutes."""


def terms_in(nodes):
    """Of the deepest loops, if each runs for every turn of those around it. A range from data counts as one."""
    loops = [node for node in graph_nodes(nodes, lambda node: not node.is_binder) if node.is_binder]
    turns = {loop: nominal_volume(loop.axes) if nominal_volume(loop.axes) < 2**36 else 1 for loop in loops}
    return max((count * terms_in(loop.args) for loop, count in turns.items()), default=1)


def refuse_slow_launches(target, most_terms):
    def load(step, *rest, usual=target.load):
        if nominal(step.blocks) * terms_in(step.nest.effects) > most_terms:
            raise TooSlow
        return usual(step, *rest)

    target.load = load


def hoist_late(target, work):
    target.tuning = replace(target.tuning, hoist_launches=work / target.tuning.launch_work)


def converted(array, dtype):
    """In the same layout."""
    if not isinstance(array, np.ndarray) or array.dtype.kind in "bi" or array.dtype == dtype:
        return array
    first = np.empty(2 * array.size + 1, dtype)
    steps = [stride // array.itemsize * first.itemsize for stride in array.strides]
    start = sum(-step * (extent - 1) for step, extent in zip(steps, array.shape, strict=True) if step < 0)
    result = np.ndarray(array.shape, dtype, first, start, steps)
    with np.errstate(over="ignore"):
        result[...] = array
    return result


def outputs_of(module, device, arguments, cotangents, dtype, **options):
    """The results of `vjp`, and the gradients."""
    inputs, seeds = ([converted(one, dtype) for one in part] for part in (arguments, cotangents))
    results, gradients = device.pull(module.main, inputs, seeds, **options)
    return [np.asarray(one, np.float64) for one in (*results, *gradients.values())]


def errors_of(found, expected, is_value):
    """A gradient that is not finite may be either NaN or infinite."""
    assert found.shape == expected.shape
    with np.errstate(invalid="ignore"):
        errors = np.abs(found - expected)
    if np.isfinite(errors).all():
        return errors
    is_same = (found == expected) | (np.isnan(expected) & np.isnan(found)) if is_value else ~np.isfinite(expected)
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def largest_distance(found, expected):
    """Among the entries that are finite."""
    return np.nan_to_num(errors_of(found, expected, False), posinf=0).max(initial=0)


class Reference:
    """The program without passes, unless it proves to be large."""

    def __init__(self, program, wrt, tested_device):
        self.program, self.wrt, self.tested_device = program, wrt, tested_device
        self.kept = []
        self.module = self.new_module(most_terms=MOST_PLAIN_TERMS[tested_device])

    @property
    def is_large(self):
        return bool(self.kept)

    def new_module(self, kept=(), most_terms=None):
        is_ragged = any(one.ascending for one in self.program.parameters)
        needed = ["store_reducers"] * is_ragged  # or each term's gradient repeats its row's whole sum
        with without_passes([*kept, *needed, *self.kept]):
            module = tkc.load(self.program.spec)
        if self.kept != SWITCHED_OFF:
            change_targets(module, partial(hoist_late, work=MOST_REPEATED_WORK))
        if most_terms:
            change_targets(module, partial(refuse_slow_launches, most_terms=most_terms))
        return module

    def outputs(self, arguments, cotangents, dtype=np.float64):
        with without_passes(self.kept), suppress(TooSlow):
            return outputs_of(self.module, CPU, arguments, cotangents, dtype, wrt=self.wrt)
        self.kept = FOR_LARGE_REFERENCES[self.tested_device]
        self.module = self.new_module()
        return self.outputs(arguments, cotangents, dtype)

    def rewritten(self, inputs, cotangents, context, kept=(), most_terms=None):
        """As `outputs`, planned anew inside the context."""
        module = self.new_module(kept, most_terms)
        with without_passes(self.kept), context:
            return outputs_of(module, CPU, inputs, cotangents, np.float64, wrt=self.wrt)

    def suits_numba(self, inputs, cotangents):
        """Plain Numba hoists no sum out of a gradient's terms. This plans that much work, and runs none of it."""

        def only_measured(target):
            target.load = lambda *_: lambda *_: None
            hoist_late(target, np.inf)
            refuse_slow_launches(target, MOST_NUMBA_TERMS)

        probe = self.new_module(set(COMPILE_TIME_SWITCHES).difference(SECOND_PROGRAMS))
        change_targets(probe, only_measured)
        with without_passes(), suppress(TooSlow):
            CPU.pull(probe.main, inputs, cotangents, wrt=self.wrt, check=False)
            return not self.is_large
        return False

    def noises(self, inputs, cotangents, dtype, expected):
        """For each output: how far it moves with the last bits of double inputs, and its errors as written."""

        def nudged(array):
            if not isinstance(array, np.ndarray) or array.dtype.kind in "bi":
                return array
            wide = array.astype(np.float64)
            with np.errstate(invalid="ignore"):
                return np.asarray(wide * (1 + 2**-51 * np.sin(12345 * np.frexp(wide)[0])))  # ties stay ties

        moved = self.outputs(list(map(nudged, inputs)), list(map(nudged, cotangents)))
        rounded = self.outputs(inputs, cotangents, dtype)
        triples = zip(moved, rounded, expected, strict=True)
        return [(errors_of(a, right, False).max(initial=0), errors_of(b, right, True)) for a, b, right in triples]

    def leans(self, inputs, cotangents, recomputes):
        """For each output: how far it moves if all additions err upwards.

        Terms that cancel exactly as written, as in a saturated softmax, do so in another order only to their last bits.
        If tkc `recomputes` a temporary, the gradient adds its terms one by one, so both spellings count.
        """

        def distances(kept, most_terms=None):
            outputs = partial(self.rewritten, inputs, cotangents, kept=kept, most_terms=most_terms)
            plain, leaned = outputs(nullcontext()), outputs(leaning_sums(spares_ties=False))
            if any((np.isfinite(one) & ~np.isfinite(other)).any() for one, other in zip(plain, leaned, strict=True)):
                leaned = outputs(leaning_sums(spares_ties=True))
            return list(map(largest_distance, leaned, plain))

        found = [distances([])]
        if recomputes and "inline_large" not in self.kept:
            # At a GPU's sizes this spelling can take minutes. Without it the bound is only tighter.
            most_terms = MOST_PLAIN_TERMS["cpu"] if self.tested_device == "cuda" else None
            with suppress(TooSlow):
                found.append(distances(["inline_large"], most_terms))
        return np.max(found, 0).tolist()
