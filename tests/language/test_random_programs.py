"""Random programs against the interpreter, with the IR verified after each pass.

A long run: `TKC_PROGRAMS=2000 TKC_FIRST_SEED=0 pytest -n auto tests/language/test_random_programs.py`. It has a test
for each seed on each device (`-k cpu` or `-k cuda` picks one). `-k layers`, `language`, `loops` or `batches` picks a
family.
"""

import os
from functools import cache, partial

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies

from tests.batched_programs import random_batched_program
from tests.devices import Device, fresh_module
from tests.layers import random_layers
from tests.programs import laid_out, random_program
from tkc.commands import differences
from tkc.commands.samples import random_floats
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint
from tkc.syntax import read_spec

FAMILIES = {"language": random_program, "layers": random_layers, "loops": partial(random_program, has_loop=True)}
FAMILIES["batches"] = random_batched_program
FIRST_SEED, COUNT = (int(os.environ.get(name, 0)) for name in ("TKC_FIRST_SEED", "TKC_PROGRAMS"))


def summed_like(gradient, argument):
    """The adjoint gives the gradient of a broadcast argument for the whole batch."""
    gradient = gradient.sum(tuple(range(gradient.ndim - np.ndim(argument))))
    return gradient.sum(tuple(axis for axis, extent in enumerate(np.shape(argument)) if extent == 1), keepdims=True)


class Oracle:
    """What a program should give: its results, then its gradients for random cotangents."""

    def __init__(self, program):
        self.program, self.wrt = program, program.differentiable
        self.kernel = next(kernel for kernel in read_spec(program.spec).kernels if kernel.name == "main")
        self.arguments, rng = program.arguments(), np.random.default_rng(program.seed)
        results = run_kernel(self.kernel, self.arguments)
        self.cotangents = [self.cotangent(rng, result) for result in results]
        if all(cotangent is None for cotangent in self.cotangents):
            self.wrt = []
        self.adjoint = adjoint(self.kernel) if self.wrt else None
        self.expected = self.interpret(self.arguments)
        self.sensitivity = cache(self.sensitivity)

    @staticmethod
    def cotangent(rng, result):
        if result.dtype.kind not in "fc" or rng.random() < 0.05:
            return None
        if rng.random() < 0.15:
            return np.full_like(result, 1.5)
        return np.where(np.isfinite(result), random_floats(rng, result), 0)

    def interpret(self, arguments):
        results = run_kernel(self.kernel, arguments)
        named = {array.name: result for array, result in zip(self.kernel.results, results, strict=True)}
        if not self.wrt:
            return named
        pairs = zip(results, self.cotangents, strict=True)
        seeds = [np.zeros_like(y) if seed is None else seed for y, seed in pairs if y.dtype.kind in "fc"]
        names = [one.array.name for one in self.adjoint.parameters if one.array.name not in arguments]
        gradients = run_kernel(self.adjoint, arguments | dict(zip(names, seeds, strict=True)))
        order = [one.array.name for one in self.kernel.parameters if one.array.type.is_float]
        return named | {
            f"d{name}": summed_like(one, arguments[name]) for name, one in zip(order, gradients, strict=True)
        }

    def sensitivity(self, step):
        """How far each output moves when the inputs are off by about `step`: no code can be more exact."""
        moves = dict.fromkeys(self.expected, 0.0)
        for variant in (2, 3, 4):
            noise = self.program.arguments(variant=variant)
            nudged = {name: self.arguments[name] + step * noise[name] for name in self.program.differentiable}
            for name, moved in self.interpret(self.arguments | nudged).items():
                moves[name] = np.maximum(moves[name], differences.errors(moved, self.expected[name]))
        return moves

    def compare(self, outputs, precision):
        tolerance = differences.tolerance(self.kernel, precision)
        for name, found in outputs.items():
            expected = self.expected[name]
            assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind), name
            errors, allowed = differences.errors(found, expected), tolerance * max(differences.largest(expected), 1)
            if (errors > allowed).any():
                wrong = errors > allowed + 10 * np.max(self.sensitivity(tolerance / 100)[name])
                at = np.argwhere(wrong)[:1].tolist()
                assert not wrong.any(), f"{name}{at} in {precision}: {found[wrong][:5]}, not {expected[wrong][:5]}"

    def check_finite_differences(self):
        other = self.program.arguments(variant=1)
        directions = {name: other[name] for name in self.wrt}
        slope, size = differences.pairing([self.expected[f"d{name}"] for name in self.wrt], directions.values())
        quotients = []
        for step in differences.STEPS:
            quotient, noise = differences.difference_quotient(
                self.kernel, self.arguments, directions, self.cotangents, step
            )
            if abs(quotient - slope) <= 1e-5 * size + noise + 1e-7:
                return
            quotients.append(quotient)
        raise AssertionError(f"the adjoint gives the slope {slope}, and finite differences {quotients}")


def handed_over(cotangent, like, rng):
    """In the result's dtype, as a scalar or in a random layout."""
    if cotangent is None:
        return None
    if cotangent.size and (cotangent == 1.5).all():
        return 1.5
    layout = rng.choice(["plain", "plain", "transposed", "reversed"]) if cotangent.ndim else "plain"
    return laid_out(cotangent.astype(like.dtype), layout)


def check_in_place(oracle, device, kernel, inputs, results):
    """Each result goes over an argument of its shape and dtype, if there is one."""
    inputs, targets, taken = list(inputs), [np.empty_like(result) for result in results], {}
    for place, result in enumerate(results):
        for at, array in enumerate(inputs):
            is_alike = np.ndim(array) and (array.shape, array.dtype) == (result.shape, result.dtype)
            if is_alike and at not in taken.values():
                inputs[at], taken[place] = array.copy(), at
                break
    if taken:
        inputs, targets = device.put(inputs), device.put(targets)
        targets = [inputs[taken[place]] if place in taken else target for place, target in enumerate(targets)]
        kernel(*inputs, out=tuple(targets))
        names = (array.name for array in oracle.kernel.results)
        oracle.compare(dict(zip(names, device.get(targets), strict=True)), "float32")


def check_compiled(oracle, device, precision):
    program, rng = oracle.program, np.random.default_rng(oracle.program.seed)
    kernel = device.prepare(fresh_module(program.spec, target=device.name), verify=True).main
    arguments = program.arguments(precision)
    order = [one.array.name for one in oracle.kernel.parameters]
    inputs, names = [arguments[name] for name in order], [array.name for array in oracle.kernel.results]
    results = device.call(kernel, *inputs, device=device.name)
    oracle.compare(dict(zip(names, results, strict=True)), precision)
    if precision == "float32":
        check_in_place(oracle, device, kernel, inputs, results)
    if not oracle.wrt:
        return
    wrt = [name for name in oracle.wrt if rng.random() < 0.8] or oracle.wrt
    cotangents = [handed_over(*pair, rng) for pair in zip(oracle.cotangents, results, strict=True)]
    results, gradients = device.pull(kernel, inputs, cotangents, wrt=tuple(wrt), device=device.name)
    oracle.compare(dict(zip(names, results, strict=True)) | {f"d{name}": gradients[name] for name in wrt}, precision)
    if precision != "float64":
        return
    directions = program.arguments(variant=1)
    tangents = tuple(directions[name] if name in wrt else None for name in order)
    pushed = device.get(kernel.jvp(device.put(tuple(inputs)), device.put(tangents), device=device.name)[1])
    pairs = zip(oracle.cotangents, pushed if len(names) > 1 else [pushed], strict=True)
    pairs = [(seed, np.where(seed == 0, 0, tangent)) for seed, tangent in pairs if seed is not None]
    forward, size = differences.pairing(*zip(*pairs, strict=True))
    backward, other_size = differences.pairing(gradients.values(), [directions[name] for name in wrt])
    tolerance = max(differences.tolerance(oracle.kernel, precision) / 10, 1e-8)  # some tangents are single
    assert abs(forward - backward) <= tolerance * (1 + size + other_size), f"jvp gives {forward}, and vjp {backward}"


def check_program(seed, device_name, family="language"):
    """Each precision meets the plain schedules for one half of the seeds, and the tuned ones for the other."""
    program = FAMILIES[family](seed)
    try:
        oracle = Oracle(program)
        if oracle.wrt:
            oracle.check_finite_differences()
        for number, precision in enumerate(("float64", "float32")):
            device = Device(device_name, tuned=(seed + number) % 2 == 0)
            try:
                check_compiled(oracle, device, precision)
            except Exception as error:
                error.add_note(f"in {precision} on {device}")
                raise
    except Exception as error:
        error.add_note(str(program))
        raise


if COUNT:

    @pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
    @pytest.mark.parametrize("family", FAMILIES)
    def test_program(device, family, seed):
        check_program(seed, device.name, family)

else:

    @pytest.mark.parametrize(
        ("family", "batch"), [*(("language", batch) for batch in range(4)), ("layers", 0), ("loops", 0), ("batches", 0)]
    )
    @settings(
        max_examples=8,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a smaller seed is no smaller program
        suppress_health_check=list(HealthCheck),
    )
    @given(seed=strategies.integers(0, 10**6))
    def test_program(device, family, batch, seed):
        check_program(4 * seed + batch, device.name, family)
