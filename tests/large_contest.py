"""Runs a large random program with all passes, and holds it to plain loops in double precision."""

import os
import random
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import tkc
from tests.allowed_rounding import leaning_sums, rounded_factors
from tests.devices import Device, change_targets, plans_of, step_names
from tests.large_aims import AIMS, HALVES
from tests.large_programs import random_large_program
from tkc.pipeline import PassRunner
from tkc.runtime.debug import COMPILE_TIME_SWITCHES
from tkc.runtime.graph.nodes import graph_nodes, nominal_volume
from tkc.runtime.plan.pipeline import PASSES
from tkc.runtime.schedule.choices import Choices
from tkc.runtime.schedule.launches import work_of
from tkc.runtime.sizes.symbolic import nominal

PRECISIONS = {
    "cpu": [*["float32"] * 6, "float64", "float64", "bfloat16", "float16"],
    "cuda": [*["float32"] * 4, "float64", *["bfloat16"] * 3, "float16"],
}
FOR_HALVES = ("weighted", "loss", "whitened")  # openings whose passes fire only in half precision
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2**-6, "float16": 2**-9}  # of an array's largest entry
NOISE = 30  # times the rounding errors of the formula as written
# Both are well within the promised accuracy of a sum. In double, the reference's own long chains count too.
LEANS = {"float32": 2**29, "float64": 2**6}
WEAK = 0.1  # of an array's largest entry: a comparison that allows more says little
SECOND_PROGRAMS = {"fold_scans": "folded", "store_picked": "stored", "keep_layers": "kept"}
OPTIONAL = list(dict.fromkeys(one.name for one in PASSES if one.is_optional))
# Without `hoist`, a gradient may repeat a whole sum for each term. The reference takes it only from this work on.
SWITCHED_OFF = [name for name in (*COMPILE_TIME_SWITCHES, *OPTIONAL) if name != "hoist"]
MOST_REPEATED_WORK = {"cpu": 2**28, "cuda": 2**35}
LONGEST_GPU_AXIS = 2**16  # of a reference, in which one thread takes a whole sum. Longer ones run on the CPU
LONGEST_GPU_THREAD = 2**18  # operations, likewise. A lone thread waits for each of its reads
# For each device under test: beyond so many terms in one launch, a reference on the CPU takes these passes.
MOST_PLAIN_TERMS = {"cpu": 2**34, "cuda": 2**29}
FOR_LARGE_REFERENCES = {"cpu": ["store_reducers"], "cuda": ["store_reducers", "tile"]}
MOST_NUMBA_TERMS = 2**35


class RandomChoices(Choices):
    """Any options of `tkc tune`."""

    def __init__(self, seed):
        self.seed = seed

    def pick(self, choice):
        rng = random.Random(f"{self.seed} {choice.key}")
        is_changed = rng.random() < (0.1 if choice.name.startswith("pass ") else 0.4)
        return rng.choice(list(choice.others().values()) or [choice.usual]) if is_changed else choice.usual


@contextmanager
def without_passes(kept=()):
    with mock.patch.dict(os.environ, TKC_DISABLE=",".join(name for name in SWITCHED_OFF if name not in kept)):
        yield


class TooSlow(Exception):
    """A reference would take minutes, or one thread would hold the whole GPU and so every other worker."""


def terms_in(nodes):
    """Of the deepest loops, if each runs for every turn of those around it. A range from data counts as one."""
    loops = [node for node in graph_nodes(nodes, lambda node: not node.is_binder) if node.is_binder]
    turns = {loop: nominal_volume(loop.axes) if nominal_volume(loop.axes) < 2**36 else 1 for loop in loops}
    return max((count * terms_in(loop.args) for loop, count in turns.items()), default=1)


def refuse_slow_launches(target, most_terms):
    def load(step, *rest, usual=target.load):
        blocks = nominal(step.blocks)
        if target.name == "cuda" and work_of(step)[0] > LONGEST_GPU_THREAD * blocks * step.nest.threads:
            raise TooSlow
        if target.name == "cpu" and blocks * terms_in(step.nest.effects) > most_terms:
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


def as_tensor(array, device):
    """In the same layout, unless that is reversed. PyTorch takes no `bfloat16` from NumPy."""
    array = np.asarray(array) if min(np.asarray(array).strides, default=0) >= 0 else array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


class Contest:
    """One program with all passes, and with none."""

    def __init__(self, seed, device, aim=None):
        rng = random.Random(f"contest {seed}")
        self.program, self.device = random_large_program(seed, device.name, aim), device
        usual = [*PRECISIONS[device.name], *HALVES * 8 * (self.program.opening in FOR_HALVES)]
        self.precision = rng.choice((aim and AIMS[device.name][aim].precisions) or usual)
        with mock.patch.object(PassRunner, "record") as record:
            self.module, self.options = tkc.load(self.program.spec), {"deterministic": rng.random() < 0.2}
        self.compiled_with = {call.args[0] for call in record.mock_calls}.difference(SECOND_PROGRAMS)
        some = [name for name in self.program.differentiable if rng.random() < 0.9]
        self.wrt = some if some and not aim else self.program.differentiable
        longest = max(extent.value for one in self.program.parameters for extent in one.shape)
        self.plain_device = device if longest <= LONGEST_GPU_AXIS else Device("cpu")
        self.kept = ["hoist_inner_reducers"] * (self.program.opening == "loss")  # or one thread computes all the logits
        self.plain = self.plain_module()
        if rng.random() < 0.25:
            change_targets(self.module, lambda target: setattr(target, "choices", RandomChoices(seed)))
        share = (1 if self.program.opening in FOR_HALVES else 0.6) if self.precision in HALVES else 0.1
        self.uses_autograd = rng.random() < share
        self.counts = Counter()

    def plain_module(self, kept=(), may_refuse=True):
        is_ragged = any(one.ascending for one in self.program.parameters)
        needed = ["store_reducers"] * is_ragged  # or each term's gradient repeats its row's whole sum
        with without_passes([*kept, *needed, *self.kept]):
            module = tkc.load(self.program.spec)
        change_targets(module, partial(hoist_late, work=MOST_REPEATED_WORK[self.plain_device.name]))
        if may_refuse and "store_reducers" not in self.kept:
            change_targets(module, partial(refuse_slow_launches, most_terms=MOST_PLAIN_TERMS[self.device.name]))
        return module

    def fired(self):
        """On how many nests each pass fired. One of the compiler counts once, a second program only where chosen."""
        steps = " ".join(step_names(self.module))
        chosen = (name for name, variant in SECOND_PROGRAMS.items() if f"main_{variant}_" in steps)
        on_nests = Counter(name for name, _ in {one for plan in plans_of(self.module) for one in plan.passes})
        return on_nests | Counter({*chosen, *self.compiled_with.intersection(COMPILE_TIME_SWITCHES)})

    def outputs(self, module, device, arguments, cotangents, dtype, **options):
        """The results of `vjp`, and the gradients."""
        inputs, seeds = ([converted(one, dtype) for one in part] for part in (arguments, cotangents))
        results, gradients = device.pull(module.main, inputs, seeds, wrt=self.wrt, **options)
        return [np.asarray(one, np.float64) for one in (*results, *gradients.values())]

    def by_autograd(self, inputs, cotangents):
        """As `outputs`. Here the gradients get the results as they were returned, in half precision too."""
        names = [one.name for one in self.program.parameters]
        tensors = {name: as_tensor(one, self.device.name) for name, one in zip(names, inputs, strict=True)}
        leaves = [tensors[name].requires_grad_() for name in self.wrt]
        results = self.module.main(*tensors.values(), **self.options)
        results = results if isinstance(results, tuple) else (results,)
        seeds = [as_tensor(one, self.device.name) for one in cotangents]
        gradients = torch.autograd.grad(results, leaves, seeds, materialize_grads=True)
        return [one.detach().double().cpu().numpy() for one in (*results, *gradients)]

    @cached_property
    def numba(self):
        return tkc.load(self.program.spec, emit="numba")

    def suits_numba(self, inputs, cotangents):
        """Plain Numba hoists no sum out of a gradient's terms. This plans that much work, and runs none of it."""

        def only_measured(target):
            target.load = lambda *_: lambda *_: None
            hoist_late(target, np.inf)
            refuse_slow_launches(target, MOST_NUMBA_TERMS)

        probe = self.plain_module(set(COMPILE_TIME_SWITCHES).difference(SECOND_PROGRAMS), may_refuse=False)
        change_targets(probe, only_measured)
        with without_passes(), suppress(TooSlow):
            self.device.pull(probe.main, inputs, cotangents, wrt=self.wrt, check=False)
            return "store_reducers" not in self.kept
        return False

    def as_written(self, arguments, cotangents, dtype=np.float64):
        with without_passes(self.kept), suppress(TooSlow):
            return self.outputs(self.plain, self.plain_device, arguments, cotangents, dtype)
        if self.plain_device.name == "cpu":
            self.kept += FOR_LARGE_REFERENCES[self.device.name]
            self.counts["large references"] += 1
        self.plain_device = Device("cpu")
        self.plain = self.plain_module()
        return self.as_written(arguments, cotangents, dtype)

    def in_place(self, inputs, values):
        """The one result, written over an argument of its shape. None if there is no such argument."""
        fits = [n for n, one in enumerate(inputs) if np.shape(one) == values[0].shape and np.ndim(one)]
        fits = [n for n in fits if inputs[n].dtype.name == self.precision]
        if len(values) > 1 or not fits:
            return None
        placed = self.device.put([np.array(one) if n == fits[0] else one for n, one in enumerate(inputs)])
        return [self.device.get(self.module.main(*placed, out=placed[fits[0]], **self.options)).astype(np.float64)]

    def mismatch(self, variant, with_numba=False):
        """None if all is right for this draw of the data."""
        dtype, rng = (
            getattr(ml_dtypes, self.precision, None) or np.dtype(self.precision).type,
            np.random.default_rng(variant),
        )
        inputs = [converted(one, dtype) for one in self.program.arguments(variant=variant).values()]
        values = [np.asarray(one, np.float64) for one in self.device.call(self.module.main, *inputs, **self.options)]
        cotangents = [(rng.random(one.shape, np.float32) - 0.4).astype(dtype) for one in values]
        cotangents = [np.asarray(one) for one in cotangents]
        expected = self.as_written(inputs, cotangents)
        pulled = self.outputs(self.module, self.device, inputs, cotangents, dtype, **self.options)
        found = {"": pulled, "in the plain call, ": values}
        if found_in_place := self.in_place(inputs, values):
            found["with out= on an argument, "] = found_in_place
        if self.uses_autograd:
            found["through autograd, "] = self.by_autograd(inputs, cotangents)
        if with_numba and self.suits_numba(inputs, cotangents):
            self.counts["against --emit numba"] += not variant
            found["with --emit numba, "] = self.outputs(self.numba, self.device, inputs, cotangents, np.float64)
        noises = leans = with_halves = None
        for origin, arrays in found.items():
            for place, (one, right) in enumerate(zip(arrays, expected, strict=False)):
                precision = "float64" if "numba" in origin else self.precision
                scale = np.abs(right[np.isfinite(right)]).max(initial=0)
                errors, allowed = errors_of(one, right, place < len(values)), TOLERANCES[precision] * scale
                if errors.max(initial=0) > allowed:
                    noises = noises or self.noises(inputs, cotangents, dtype, expected)
                    nudged, rounded = noises[place]
                    ratio = 1 if precision == "float64" else ml_dtypes.finfo(dtype).eps.item() * 2**52
                    is_sound = np.isfinite(rounded) | (precision == "float64")
                    floor = (
                        0
                        if precision == "float64"
                        else max(rounded[is_sound].max(initial=0), ml_dtypes.finfo(dtype).tiny.item())
                    )
                    allowed += NOISE * max(nudged * ratio, floor)
                    if (is_sound & (errors > allowed)).any():
                        leans = leans or self.leans(inputs, cotangents)
                        allowed += leans[place] * LEANS["float64" if precision == "float64" else "float32"]
                        self.counts["comparisons of terms that cancel"] += 1
                    if (is_sound & (errors > allowed)).any() and self.may_round_factors():
                        with_halves = with_halves or self.rewritten(inputs, cotangents, rounded_factors(precision))
                        allowed += largest_distance(with_halves[place], right)
                        self.counts["comparisons with rounded factors"] += 1
                    if (wrong := is_sound & (errors > allowed)).any():
                        at = np.argwhere(wrong)[0].tolist()
                        counts = f"{wrong.sum()} of {wrong.size} differ by over {allowed}"
                        return f"{origin}output {place}{at} is {one[*at]}, not {right[*at]}; {counts}"
                self.counts["weak comparisons" if allowed > WEAK * scale else "comparisons"] += 1
        return None

    def may_round_factors(self):
        """A saturated function or a recurrence can magnify that rounding without bound."""
        return self.precision in HALVES and "tensor_cores" in self.fired()

    def rewritten(self, inputs, cotangents, context, kept=()):
        """As `outputs`, of a reference that is planned anew inside the context."""
        module = self.plain_module(kept, may_refuse=False)
        if kept and self.device.name == "cuda":
            change_targets(module, partial(refuse_slow_launches, most_terms=MOST_PLAIN_TERMS["cpu"]))
        with without_passes(self.kept), context:
            return self.outputs(module, self.plain_device, inputs, cotangents, np.float64)

    def noises(self, inputs, cotangents, dtype, expected):
        """For each output: how far it moves with the last bits of double inputs, and its errors as written."""

        def nudged(array):
            if not isinstance(array, np.ndarray) or array.dtype.kind in "bi":
                return array
            wide = array.astype(np.float64)
            with np.errstate(invalid="ignore"):
                return np.asarray(wide * (1 + 2**-51 * np.sin(12345 * np.frexp(wide)[0])))  # ties stay ties

        moved = self.as_written(list(map(nudged, inputs)), list(map(nudged, cotangents)))
        rounded = self.as_written(inputs, cotangents, dtype)
        triples = zip(moved, rounded, expected, strict=True)
        return [(errors_of(a, right, False).max(initial=0), errors_of(b, right, True)) for a, b, right in triples]

    def leans(self, inputs, cotangents):
        """For each output: how far it moves if all additions err upwards.

        Terms that cancel exactly as written, as in a saturated softmax, do so in another order only to their last bits.
        The gradient of a temporary that is recomputed adds its terms one by one, so both spellings count.
        """

        def distances(kept):
            outputs = partial(self.rewritten, inputs, cotangents, kept=kept)
            plain, leaned = outputs(nullcontext()), outputs(leaning_sums(spares_ties=False))
            if any((np.isfinite(one) & ~np.isfinite(other)).any() for one, other in zip(plain, leaned, strict=True)):
                leaned = outputs(leaning_sums(spares_ties=True))
            return list(map(largest_distance, leaned, plain))

        found = [distances([])]
        if "inline_large" in self.compiled_with:
            # Recomputed sums can keep a GPU's thread busy for minutes, although their estimated work is small.
            with suppress(TooSlow), mock.patch.object(self, "plain_device", Device("cpu")):
                found.append(distances(["inline_large"]))
        return np.max(found, 0).tolist()


def largest_distance(found, expected):
    """Among the entries that are finite."""
    return np.nan_to_num(errors_of(found, expected, False), posinf=0).max(initial=0)


def errors_of(found, expected, is_value):
    """A gradient that is not finite may be either NaN or infinite."""
    assert found.shape == expected.shape
    with np.errstate(invalid="ignore"):
        errors = np.abs(found - expected)
    if np.isfinite(errors).all():
        return errors
    is_same = (found == expected) | (np.isnan(expected) & np.isnan(found)) if is_value else ~np.isfinite(expected)
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))
