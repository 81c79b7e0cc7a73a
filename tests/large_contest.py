"""Runs a large random program with all passes, and holds it to plain loops in double precision."""

import random
from collections import Counter
from functools import cached_property
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import tkc
from tests.allowed_rounding import rounded_factors
from tests.devices import change_targets, plans_of, step_names
from tests.large_aims import AIMS, HALVES
from tests.large_programs import random_large_program
from tests.large_reference import SECOND_PROGRAMS, Reference, converted, errors_of, largest_distance, outputs_of
from tkc.pipeline import PassRunner
from tkc.runtime.debug import COMPILE_TIME_SWITCHES
from tkc.runtime.schedule.choices import Choices

PRECISIONS = {
    "cpu": [*["float32"] * 6, "float64", "float64", "bfloat16", "float16"],
    "cuda": [*["float32"] * 4, "float64", *["bfloat16"] * 3, "float16"],
}
FOR_HALVES = ("weighted", "loss", "whitened")  # openings whose passes fire only in half precision
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2**-6, "float16": 2**-9}  # of an array's largest entry
NOISE = 30  # times the rounding errors of the formula as written
# Both are well within the promised accuracy of a sum. In double, the reference's own long chains count too.
LEANS = {"float32": 2**29, "float64": 2**6}
ORDERING = ("order_pairs", "order_differences")  # cannot be switched off, but fire rarely
WEAK = 0.1  # of an array's largest entry: a comparison that allows more says little


class RandomChoices(Choices):
    """Any options of `tkc tune`."""

    def __init__(self, seed):
        self.seed = seed

    def pick(self, choice):
        rng = random.Random(f"{self.seed} {choice.key}")
        is_changed = rng.random() < (0.1 if choice.name.startswith("pass ") else 0.4)
        return rng.choice(list(choice.others().values()) or [choice.usual]) if is_changed else choice.usual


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
        if rng.random() < 0.25:
            change_targets(self.module, lambda target: setattr(target, "choices", RandomChoices(seed)))
        share = (1 if self.program.opening in FOR_HALVES else 0.6) if self.precision in HALVES else 0.1
        self.uses_autograd = rng.random() < share
        self.counts = Counter()

    @cached_property
    def reference(self):
        return Reference(self.program, self.wrt, self.device.name)

    def fired(self):
        """On how many nests each pass fired. One of the compiler counts once, a second program only where chosen."""
        steps = " ".join(step_names(self.module))
        chosen = (name for name, variant in SECOND_PROGRAMS.items() if f"main_{variant}_" in steps)
        on_nests = Counter(name for name, _ in {one for plan in plans_of(self.module) for one in plan.passes})
        return on_nests | Counter({*chosen, *self.compiled_with.intersection([*COMPILE_TIME_SWITCHES, *ORDERING])})

    def outputs(self, module, inputs, cotangents, dtype, **options):
        return outputs_of(module, self.device, inputs, cotangents, dtype, wrt=self.wrt, **options)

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

    def in_place(self, inputs, values):
        """The one result, written over an argument of its shape. None if there is no such argument."""
        fits = [n for n, one in enumerate(inputs) if np.shape(one) == values[0].shape and np.ndim(one)]
        fits = [n for n in fits if inputs[n].dtype.name == self.precision]
        if len(values) > 1 or not fits:
            return None
        placed = self.device.put([np.array(one) if n == fits[0] else one for n, one in enumerate(inputs)])
        return [self.device.get(self.module.main(*placed, out=placed[fits[0]], **self.options)).astype(np.float64)]

    @property
    def dtype(self):
        return getattr(ml_dtypes, self.precision, None) or np.dtype(self.precision).type

    def calls(self, variant):
        """The inputs and cotangents of this draw of the data, and the outputs of each way to call the kernel."""
        dtype, rng = self.dtype, np.random.default_rng(variant)
        inputs = [converted(one, dtype) for one in self.program.arguments(variant=variant).values()]
        values = [np.asarray(one, np.float64) for one in self.device.call(self.module.main, *inputs, **self.options)]
        cotangents = [np.asarray((rng.random(one.shape, np.float32) - 0.4).astype(dtype)) for one in values]
        found = {"": self.outputs(self.module, inputs, cotangents, dtype, **self.options)}
        found["in the plain call, "] = values
        if found_in_place := self.in_place(inputs, values):
            found["with out= on an argument, "] = found_in_place
        if self.uses_autograd:
            found["through autograd, "] = self.by_autograd(inputs, cotangents)
        return inputs, cotangents, found

    def mismatch(self, variant, with_numba=False):
        """None if all is right for this draw of the data."""
        inputs, cotangents, found = self.calls(variant)
        expected = self.reference.outputs(inputs, cotangents)
        if with_numba and self.reference.suits_numba(inputs, cotangents):
            self.counts["against --emit numba"] += not variant
            found["with --emit numba, "] = self.outputs(self.numba, inputs, cotangents, np.float64)
        allowance = Allowance(self, inputs, cotangents, expected)
        for origin, arrays in found.items():
            precision = "float64" if "numba" in origin else self.precision
            for place, (one, right) in enumerate(zip(arrays, expected, strict=False)):
                wrong, allowed = allowance.exceeded(errors_of(one, right, place < len(cotangents)), place, precision)
                if wrong.any():
                    at = np.argwhere(wrong)[0].tolist()
                    counts = f"{wrong.sum()} of {wrong.size} differ by over {allowed}"
                    return f"{origin}output {place}{at} is {one[*at]}, not {right[*at]}; {counts}"
        return None


class Allowance:
    """The errors that rounding explains, for one draw of the data. Each bound is computed only once it is needed."""

    def __init__(self, contest, inputs, cotangents, expected):
        self.contest, self.data, self.dtype, self.expected = contest, (inputs, cotangents), contest.dtype, expected

    @cached_property
    def noises(self):
        return self.contest.reference.noises(*self.data, self.dtype, self.expected)

    @cached_property
    def leans(self):
        return self.contest.reference.leans(*self.data, recomputes="inline_large" in self.contest.compiled_with)

    @cached_property
    def of_factors(self):
        """A saturated function or a recurrence can magnify the rounding of a product's factors without bound."""
        rounded = self.contest.reference.rewritten(*self.data, rounded_factors(self.contest.precision))
        return list(map(largest_distance, rounded, self.expected))

    def exceeded(self, errors, place, precision):
        """Where an output's errors are too large, and the bound."""
        right, counts, is_double = self.expected[place], self.contest.counts, precision == "float64"
        scale = np.abs(right[np.isfinite(right)]).max(initial=0)
        allowed = TOLERANCES[precision] * scale
        if errors.max(initial=0) > allowed:
            nudged, rounded = self.noises[place]
            if is_double:
                allowed += NOISE * nudged
            else:
                limits, is_sound = ml_dtypes.finfo(self.dtype), np.isfinite(rounded)
                floor = max(rounded[is_sound].max(initial=0), limits.tiny.item())
                allowed += NOISE * max(nudged * limits.eps.item() * 2**52, floor)
                errors = np.where(is_sound, errors, 0)
        if errors.max(initial=0) > allowed:
            allowed += self.leans[place] * LEANS["float64" if is_double else "float32"]
            counts["comparisons of terms that cancel"] += 1
        if errors.max(initial=0) > allowed and precision in HALVES and "tensor_cores" in self.contest.fired():
            allowed += self.of_factors[place]
            counts["comparisons with rounded factors"] += 1
        counts["weak comparisons" if allowed > WEAK * scale else "comparisons"] += 1
        return errors > allowed, allowed
