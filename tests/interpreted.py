"""Derivatives of small kernels through the interpreter alone, for the tests of the passes."""

import re
from collections import Counter

import numpy as np

from tkc.commands import differences
from tkc.ir import walk
from tkc.ir.interpreter import evaluate_size, run_kernel
from tkc.ir.nodes import Reduce, Update
from tkc.ir.types import Kind
from tkc.ir.verify import verify_kernel
from tkc.pipeline import adjoint, tangent
from tkc.syntax import read_spec

SIZES = {"N": 5, "M": 4, "K": 3, "D": 2, "B": 2, "E": 6, "H": 5, "W": 4, "P": 3, "Q": 2}


def spec_of(source):
    """`source` is a kernel without its name, with `;` between lines and a `>` for each loop around one."""
    header, body = source.split(":;", 1)
    lines = (re.sub("^>+ ?", lambda found: "    " * found[0].count(">"), line.strip()) for line in body.split(";"))
    return "\n    ".join([f"kernel f{header}:", *lines]) + "\n"


def kernel_of(source):
    return read_spec(spec_of(source)).kernels[0]


def noise(rng, shape, kind):
    values = rng.normal(size=shape)
    return values + 1j * rng.normal(size=shape) if kind is Kind.COMPLEX else values


def arguments_for(kernel, seed=0, **given):
    """Random floats and booleans; `given` has the integers, and sizes other than the usual."""
    rng, sizes, arguments = np.random.default_rng(seed), SIZES | given, {}
    for array in (parameter.array for parameter in kernel.parameters):
        if array.name in given or (array.name in sizes and not array.shape):
            arguments[array.name] = np.asarray(sizes[array.name])
        else:
            values = noise(rng, [evaluate_size(extent, sizes) for extent in array.shape], array.type.kind)
            arguments[array.name] = values if array.type.is_float else values > 0
    return arguments


def extended(derived, arguments, extra):
    """The arguments of a derived kernel, whose parameters go on after the original's."""
    names = [parameter.array.name for parameter in derived.parameters[len(arguments) :]]
    return arguments | dict(zip(names, extra, strict=True))


def floats(kernel):
    return [parameter.array for parameter in kernel.parameters if parameter.array.type.is_float]


def operations(kernel, arguments):
    counts = Counter()
    run_kernel(kernel, arguments, counts)
    return counts.total()


def updates(kernel):
    return [statement for statement in kernel.statements if isinstance(statement, Update)]


def assert_well_formed(kernel):
    """Arrays are written once and before they are read, and every index is bound exactly once."""
    if kernel.states:
        return verify_kernel(kernel)
    known = [parameter.array for parameter in kernel.parameters]
    for statement in kernel.statements:
        assert set(walk.inputs_of(statement)) <= set(known)
        assert statement.value.type == statement.array.type
        known.append(statement.array)
        bound = frozenset(loop.index for loop in walk.loops_of(statement))
        pending, seen = [(root, bound) for root in walk.expressions(statement)], set()
        while pending:
            node, scope = visit = pending.pop()
            if visit not in seen:
                seen.add(visit)
                assert node.free <= scope
                if not isinstance(node, Reduce):
                    pending += [(child, scope) for child in node.children]
                    continue
                pending += [(node.rank, scope)] if node.rank else []
                for loop in node.loops:
                    assert loop.index not in scope
                    pending += [(loop.start, scope), (loop.stop, scope)]
                    scope |= {loop.index}
                pending += [(node.condition, scope), (node.body, scope)]
    assert len({array.name for array in known}) == len(known)
    assert set(kernel.results) <= set(known)


def check_derivatives(kernel, arguments, order=1, directions=None):
    """The adjoint against finite differences and the tangent against the adjoint; then the same of the adjoint."""
    rng, backward, forward = np.random.default_rng(order), adjoint(kernel), tangent(kernel)
    assert_well_formed(backward)
    assert_well_formed(forward)
    results = run_kernel(kernel, arguments)
    weights = [
        np.where(np.isfinite(result), noise(rng, result.shape, array.type.kind), 0) if array.type.is_float else None
        for array, result in zip(kernel.results, results, strict=True)
    ]
    seeds = [weight for weight in weights if weight is not None]
    drawn = {one.name: noise(rng, np.shape(arguments[one.name]), one.type.kind) for one in floats(kernel)}
    directions = {name: (directions or {}).get(name, value) for name, value in drawn.items()}

    slope, size = differences.pairing(run_kernel(backward, extended(backward, arguments, seeds)), directions.values())
    quotients = (differences.difference_quotient(kernel, arguments, directions, weights, h) for h in differences.STEPS)
    assert any(abs(quotient - slope) <= 1e-5 * size + error + 1e-7 for quotient, error in quotients), slope

    pushed = run_kernel(forward, extended(forward, arguments, directions.values()))
    tolerance = differences.tolerance(kernel, "float64")
    for found, expected in zip(pushed, results, strict=False):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    changes = [np.where(seed == 0, 0, change) for seed, change in zip(seeds, pushed[len(results) :], strict=True)]
    assert abs(differences.pairing(seeds, changes)[0] - slope) <= 100 * tolerance * (1 + size)
    if order > 1:
        check_derivatives(backward, extended(backward, arguments, seeds), order - 1, directions)
