"""Each function and operator against mpmath, from subnormals to the largest numbers: values, and slopes both ways."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import mpmath
import numpy as np
import pytest
import torch

import tkc

mp = mpmath.mp.clone()
mp.prec = 120
BOUND = {"float32": 1e-5, "float64": 1e-12}


class Case(NamedTuple):
    """`exact` gives the value and the slope in each argument.

    Beside a zero the error is absolute: `floor` gives the size below which it is. Points outside `domain` are left out.
    """

    exact: Callable
    floor: Callable = lambda *point: 0
    domain: Callable = lambda *point: True


def waves(x):
    return abs(x.real) > 2**-8


def exp(x):
    """Far out, mpmath's is slow; there only the overflow or underflow matters."""
    return mp.exp(x - x.real + max(min(x.real, 5000), -5000)) if abs(x.real) > 5000 else mp.exp(x)


def near(x):
    return x if abs(x) < 5000 else mp.sign(x) * 5000


def power(x, p):
    value = exp(p * mp.log(x))
    return value, p * value / x, value * mp.log(x)


def literal_power(p):
    return Case(lambda x: (x**p, p * x ** (p - 1)))


def polygamma(order):
    return Case(
        lambda x: (mp.psi(order, x), mp.psi(order + 1, x)),
        floor=lambda x: mp.factorial(order) * 2**order * (x < 0) + (x < 2 and not order),
        domain=lambda x: x > 0 or (x > -9 and x != int(x)),
    )


def sinc(x):
    slope = (mp.cospi(x) - mp.sincpi(x)) / x if abs(x) > 1e-9 else -(mp.pi**2) * x / 3
    return mp.sincpi(x), slope


def logaddexp(a, b):
    return max(a, b) + mp.log1p(exp(-abs(a - b))), 1 / (1 + exp(b - a)), 1 / (1 + exp(a - b))


def sech_squared(x):
    return 4 / (exp(x) + exp(-x)) ** 2


def silu(x):
    share = 1 / (1 + exp(-x))
    return x * share, share * (1 + x / (1 + exp(x)))


def gelu(x):
    return x * mp.ncdf(near(x)), mp.ncdf(near(x)) + x * exp(-x * x / 2) / mp.sqrt(2 * mp.pi)


def erfinv(x):
    value = mp.erfinv(x) if abs(x) > 1e-15 else x * mp.sqrt(mp.pi) / 2
    return value, mp.sqrt(mp.pi) / 2 * mp.exp(value**2)


def scaled_bessel(order):
    def exact(x):
        with mp.workprec(120 + max(mp.mag(x), 0)):  # the slopes cancel
            zero, one = (mp.besseli(n, abs(x)) * mp.exp(-abs(x)) for n in (0, 1))
            return (mp.sign(x) * one, zero - one - one / abs(x)) if order else (zero, mp.sign(x) * (one - zero))

    return exact


def precisely(function):
    """mpmath's inverse functions cancel at tiny and huge complex arguments."""

    def evaluate(x):
        with mp.workprec(120 + 2 * abs(mp.mag(x))):
            return function(x)

    return evaluate


EITHER = {
    "exp(x)": Case(lambda x: (exp(x), exp(x))),
    "exp2(x)": Case(lambda x: (exp(x * mp.ln2), exp(x * mp.ln2) * mp.ln2), domain=lambda x: abs(x.imag) < 1e3),
    "expm1(x)": Case(lambda x: (mp.expm1(x) if abs(x) < 1 else exp(x) - 1, exp(x)), floor=lambda x: waves(x.imag)),
    "log(x)": Case(lambda x: (mp.log(x), 1 / x)),
    "log2(x)": Case(lambda x: (mp.log(x) / mp.ln2, 1 / x / mp.ln2)),
    "log10(x)": Case(lambda x: (mp.log(x) / mp.ln10, 1 / x / mp.ln10)),
    "log1p(x)": Case(lambda x: (mp.log1p(x), 1 / (1 + x))),
    "sqrt(x)": literal_power(0.5),
    "rsqrt(x)": literal_power(-0.5),
    "sigmoid(x)": Case(lambda x: (1 / (1 + exp(-x)), sech_squared(x / 2) / 4)),
    "sin(x)": Case(lambda x: (mp.sin(x), mp.cos(x)), waves, lambda x: abs(x.imag) < 5000),
    "cos(x)": Case(lambda x: (mp.cos(x), -mp.sin(x)), waves, lambda x: abs(x.imag) < 5000),
    "tan(x)": Case(lambda x: (mp.tan(x), mp.sec(x) ** 2), domain=lambda x: abs(x.imag) < 5000),
    "sinc(x)": Case(sinc, lambda x: (abs(x) > 0.3) / abs(x), lambda x: abs(x.imag) < 25 and abs(x) < 1e37),
    "sinh(x)": Case(lambda x: (mp.sinh(x), mp.cosh(x)), lambda x: waves(x.imag), lambda x: abs(x.real) < 5000),
    "cosh(x)": Case(lambda x: (mp.cosh(x), mp.sinh(x)), lambda x: waves(x.imag), lambda x: abs(x.real) < 5000),
    "tanh(x)": Case(lambda x: (mp.tanh(x) if abs(x.real) < 5000 else mp.sign(x.real), sech_squared(x))),
    "asin(x)": Case(precisely(lambda x: (mp.asin(x), 1 / mp.sqrt(1 - x * x)))),
    "acos(x)": Case(precisely(lambda x: (mp.acos(x), -1 / mp.sqrt(1 - x * x)))),
    "atan(x)": Case(precisely(lambda x: (mp.atan(x), 1 / (1 + x * x)))),
    "asinh(x)": Case(precisely(lambda x: (mp.asinh(x), 1 / mp.sqrt(1 + x * x)))),
    "acosh(x)": Case(
        precisely(lambda x: (mp.log(x + mp.sqrt(x - 1) * mp.sqrt(x + 1)), 1 / mp.sqrt(x - 1) / mp.sqrt(x + 1)))
    ),
    "atanh(x)": Case(precisely(lambda x: (mp.atanh(x), 1 / (1 - x * x)))),
    "abs(x)": Case(lambda x: (abs(x), mp.conj(x) / abs(x))),
    "abs2(x)": Case(lambda x: (abs(x) ** 2, 2 * mp.conj(x))),
    **{f"x ** {p}": literal_power(p) for p in (2, 7, -1, -3, 40, 1.5, -2.5, 0.25)},
    "x * y": Case(lambda x, y: (x * y, y, x)),
    "x / y": Case(lambda x, y: (x / y, 1 / y, -x / y**2)),
    # The phase of a complex power is as uncertain as its exponent is large.
    "x ** y": Case(power, domain=lambda x, y: x.real > 0 if isinstance(x, mp.mpf) else abs(y * mp.log(x)) < 1e3),
}
CASES = {
    "real": EITHER
    | {
        "softplus(x)": Case(lambda x: logaddexp(x, 0)[:2]),
        "erf(x)": Case(lambda x: (mp.erf(near(x)), 2 * exp(-x * x) / mp.sqrt(mp.pi))),
        "erfc(x)": Case(lambda x: (mp.erfc(near(x)), -2 * exp(-x * x) / mp.sqrt(mp.pi))),
        "logsigmoid(x)": Case(lambda x: (-logaddexp(-x, 0)[0], 1 / (1 + exp(x)))),
        "silu(x)": Case(silu, floor=lambda x: 0.05 * (-1.7 < x < -1)),
        "gelu(x)": Case(gelu, floor=lambda x: 0.05 * (-1 < x < -0.6)),
        "erfinv(x)": Case(erfinv, domain=lambda x: abs(x) < 1),
        "i0e(x)": Case(scaled_bessel(0)),
        "i1e(x)": Case(scaled_bessel(1), floor=lambda x: 0.05 * (1 < abs(x) < 2.5)),
        "lgamma(x)": Case(lambda x: (mp.loggamma(x).real, mp.psi(0, x)), lambda x: 1, polygamma(0).domain),
        **{f"polygamma({order}, x)": polygamma(order) for order in (0, 2, 12)},
        "logaddexp(x, y)": Case(logaddexp, floor=lambda x, y: 0.5 * (-1 < max(x, y) < 0 and abs(x - y) < 9)),
        "xlogy(x, y)": Case(lambda x, y: (x * mp.log(y), mp.log(y), x / y)),
        "hypot(x, y)": Case(lambda x, y: (mp.hypot(x, y), x / mp.hypot(x, y), y / mp.hypot(x, y))),
        "atan2(x, y)": Case(lambda x, y: (mp.atan2(x, y), y / (x * x + y * y), -x / (x * x + y * y))),
    },
    "complex": EITHER | {"angle(x)": Case(lambda x: (mp.arg(x), -1j / x))},
}
ARITY = {formula: 1 + (" y" in formula) for cases in CASES.values() for formula in cases}


def spec_of(kind):
    kernels = []
    for n, formula in enumerate(CASES[kind]):
        parameters = ", ".join(f"{name}: {kind}[N]" for name in "xy"[: ARITY[formula]])
        kernels.append(f"kernel f{n}({parameters}) -> z:\n    z[i] = " + re.sub(r"\b[xy]\b", r"\g<0>[i]", formula))
    return "\n".join(kernels) + "\n"


@cache
def points(kind, precision, arity):
    """Every magnitude, both ends of the range, where functions saturate or overflow, and beside 1 and pi / 2."""
    rng, limits = np.random.default_rng(0), np.finfo(precision)
    least, tiny, top = float(limits.smallest_subnormal), float(limits.tiny), float(limits.max)
    ends = [3 * least, tiny / 999, tiny / 9, tiny, tiny**0.5 / 3, 3 * top**0.5, top / 3, top * 0.99, 0.7, 3]
    sizes = [
        *ends,
        *np.exp(rng.uniform(np.log(least), np.log(top), 30)),
        *(rng.uniform(0, high) for high in (1, 4, 12, 45, 1.05 * np.log(top)) for _ in range(8)),
        *(np.log(top) * share + step for share in (0.5, 1) for step in (-1.5, -0.5, 0.2)),
        *(centre + side * 10.0**-n for centre in (1, np.pi / 2) for side in (-1, 1) for n in (2, 4, 6)),
    ]

    def part():
        return rng.permutation([*sizes, *np.negative(sizes)])

    x, y = part(), part()
    pairs = np.array([(a, b) for a in ends for b in ends]).T * rng.choice([1, 1, -1], (2, len(ends) ** 2))
    x, y = np.concatenate([[x, y], [x, x * rng.uniform(0.1, 1, x.size)], pairs], axis=1)
    if kind == "real":
        return [rng.permutation(x).astype(precision)] if arity == 1 else [x.astype(precision), y.astype(precision)]
    z = (x + 1j * y).astype(np.result_type(precision, 1j))
    z = np.where((z.real == 0) | (z.imag == 0), 1 + 1j, z)  # mpmath has no signed zero to pick the side of a cut
    return [z, rng.permutation(z)][:arity]


@cache
def reference(kind, precision, formula):
    """The exact value and slopes at each point, NaN where there are none, and the floors."""
    case, inputs = CASES[kind][formula], points(kind, precision, ARITY[formula])

    @cache
    def at(*numbers):
        point = [mp.mpmathify(number) for number in numbers]
        if 0 in numbers or not case.domain(*point):
            return [np.nan] * (len(point) + 2)
        exact = case.exact(*point)
        if kind == "real" and any(part.imag for part in exact):
            return [np.nan] * (len(point) + 2)
        return [*map(complex, exact), float(case.floor(*point))]

    return np.array([at(*numbers) for numbers in zip(*(x.tolist() for x in inputs), strict=True)]).T


def evaluate(device, kind, precision, formula):
    """The value, and for each argument the gradient and the tangent along it."""
    kernel = getattr(device.load(spec_of(kind)), f"f{list(CASES[kind]).index(formula)}")
    inputs = points(kind, precision, ARITY[formula])
    (value,), gradients = device.pull(kernel, inputs, [1.0])
    directions = [[np.full_like(x, x is moved) for x in inputs] for moved in inputs]
    tangents = [device.get(kernel.jvp(device.put(inputs), device.put(along))[1]) for along in directions]
    return value, zip(gradients.values(), tangents, strict=True)


def complaint(what, found, exact, floor, precision, inputs):
    limits, bound = np.finfo(precision), BOUND[precision]
    size = np.hypot(exact.real / float(limits.max), exact.imag / float(limits.max))  # of the largest number
    is_right = abs(found - exact) <= bound * np.maximum(abs(exact), floor) + float(limits.tiny)
    if found.dtype.kind == "f":
        is_right |= (size > 1 - bound) & (found == np.copysign(np.inf, exact.real))
    is_right |= np.isnan(exact) | ((size > 1 - bound) & (inputs[0].dtype.kind == "c") & ~np.isfinite(found))
    wrong = np.flatnonzero(~is_right)
    return [f"{what} at {[x[k].item() for x in inputs]} is {found[k]}, not {exact[k]}" for k in wrong[:3]]


@pytest.mark.heavy  # and the simulator has functions of its own
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("precision", BOUND)
@pytest.mark.parametrize(("kind", "formula"), [(kind, formula) for kind in CASES for formula in CASES[kind]])
def test_value_and_slopes(device, kind, formula, precision):
    value, slopes = evaluate(device, kind, precision, formula)
    exact_value, *exact_slopes, floor = reference(kind, precision, formula)
    rest = floor.real, precision, points(kind, precision, ARITY[formula])
    assert np.isfinite(exact_value).sum() > 10
    complaints = complaint("the value", value, exact_value, *rest)
    for name, (gradient, tangent), exact in zip("xy", slopes, exact_slopes, strict=False):
        if (formula, name) == ("x ** y", "y"):  # a multiple of the value, which may have been flushed to 0
            exact = np.where(abs(exact_value) < float(np.finfo(precision).tiny), np.nan, exact)
        top = float(np.finfo(precision).max)
        exact = np.where(abs(exact_value) < top, exact, np.nan)  # a value that has overflowed has no slope
        along = exact if value.dtype == gradient.dtype else np.where(abs(exact) < top, exact.real, np.nan)
        complaints += complaint(f"the gradient in {name}", gradient, exact.conj(), *rest)
        complaints += complaint(f"the tangent in {name}", tangent, along, *rest)
    assert not complaints, "\n".join(complaints)


@pytest.mark.parametrize("precision", BOUND)
@pytest.mark.parametrize("name", ["silu", "gelu", "erfinv", "i0e", "i1e"])
def test_where_a_tail_ends_or_two_formulas_meet(device, name, precision):
    limits, formula = np.finfo(precision), f"{name}(x)"
    last, steps = np.log(float(limits.tiny)), np.linspace(0.9, 1.07, 60)
    near_one = 1 - limits.epsneg * np.concatenate([np.arange(1, 30), np.geomspace(30, 0.1 / limits.epsneg, 30)])
    edges = {"silu": last * steps, "gelu": -np.sqrt(-2 * last) * np.sqrt(steps), "erfinv": near_one}
    x = edges.get(name, np.concatenate([8 * steps, -0.5 * steps[::4]])).astype(precision)
    kernel = device.load(f"kernel f(x: real[N]) -> y:\n    y[i] = {name}(x[i])\n").f
    (value,), gradients = device.pull(kernel, [x], [1.0])
    exact = np.array([[*map(complex, CASES["real"][formula].exact(mp.mpf(one)))] for one in x.tolist()]).T
    for what, found, right in zip(("the value", "the slope"), (value, gradients["x"]), exact, strict=True):
        assert not complaint(what, found, right, 0, precision, [x])


QUOTIENTS = """
kernel f(x: real[N], y: real[M]) -> root, three, nine, softened, barely, total:
    root[i, j] = x[i] / sqrt(y[j])
    three[i, j] = x[i] / y[j]**1.5
    nine[i, j] = x[i] / y[j]**4.5
    softened[i, j] = x[i] / (abs(y[j]) + 1e-20)**1.5
    barely[i, j] = x[i] / (abs(y[j]) + 1e-26)**1.5
    total[j] = sum[i](x[i] * x[i] / y[j]**1.5)
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("precision", BOUND)
def test_a_quotient_by_a_root_where_the_reciprocal_overflows(backend, precision):
    limits = np.finfo(precision)
    subnormal = float(limits.tiny) / 16
    x = np.array([0, 1e-15, -3e-9], precision)
    y = np.array([subnormal ** (1 / p) for p in (1, 1.5, 4.5)] + [1e-21, 1e-20, 0.3, 1e8], precision)
    found = backend.call(backend.load(QUOTIENTS, order=0).f, x, y)
    a, b = x.astype(float)[:, None], y.astype(float)
    divisors = [b**0.5, b**1.5, b**4.5, (b + 1e-20) ** 1.5, (b + 1e-26) ** 1.5, b**1.5]
    for result, dividend, divisor in zip(found, [a] * 5 + [(a * a).sum()], divisors, strict=True):
        kept = divisor > subnormal / 2
        expected = (dividend / divisor).astype(precision)
        np.testing.assert_allclose(result[..., kept], expected[..., kept], rtol=BOUND[precision], atol=limits.tiny)


PULLS = {
    "mass[j] * (x[j, d] - x[i, d]) / {}**1.5": lambda mass, gap, v, square: mass * gap / square**1.5,
    "mass[j] * (x[j, d] - x[i, d]) * rsqrt({})**3": lambda mass, gap, v, square: mass * gap / square**1.5,
    "mass[j] * v[j, d] / {}**1.5": lambda mass, gap, v, square: mass * v / square**1.5,
    "mass[j] * v[j, d] / sqrt({})": lambda mass, gap, v, square: mass * v / square**0.5,
}


@pytest.mark.heavy
@pytest.mark.parametrize("term", PULLS)
def test_a_sum_of_quotients_by_a_root_keeps_its_range_at_any_distance(device, term):
    """Masses and distances in SI units, at a size where the factors of a term are reordered."""
    square = "(0.1 + sum[e]((x[j, e] - x[i, e])**2))"
    head = "kernel f(x: real[N, 3], mass: real[N], v: real[N, K]) -> y:"
    kernel = tkc.load(f"{head}\n    y[i, d] = sum[j if j != i]({term.format(square)})\n").f
    rng, columns = np.random.default_rng(0), 24 if "v[" in term else 3
    for length, weight in [(50, 60), (58, 100)] if "/ sqrt" in term else [(24, 30), (30, 60)]:
        sizes = [((700, 3), length), (700, weight), ((700, columns), 0), ((700, columns), 0)]
        *arguments, seed = ((rng.uniform(-2, 2, shape) * 2.0**scale).astype("float32") for shape, scale in sizes)
        (value,), gradients = device.pull(kernel, arguments, [seed], wrt=["x", "mass"])
        x, mass, v = (torch.tensor(one, dtype=torch.float64, requires_grad=True) for one in arguments)
        gap = x - x[:, None]
        terms = PULLS[term](mass[:, None], gap, v, 0.1 + (gap**2).sum(2, keepdim=True))
        total = (terms * (1 - torch.eye(700))[..., None]).sum(1)
        expected = total, *torch.autograd.grad(total, (x, mass), torch.tensor(seed).double())
        for found, right in zip((value, *gradients.values()), expected, strict=True):
            np.testing.assert_allclose(found, right.detach(), rtol=0, atol=1e-5 * right.abs().max().item())


@pytest.mark.parametrize("scale", [2.0**-45, 2.0**45])
def test_the_gradient_of_a_cosine_holds_for_long_and_short_vectors(backend, scale):
    spec = "kernel f(a: real[D], b: real[D]) -> y:\n"
    spec += "    y = sum[d](a[d] * b[d]) * rsqrt(sum[d](a[d]**2) * sum[d](b[d]**2))\n"
    a, b = np.array([3, -4, 12], "float32") * np.float32(scale), np.array([2, 1, 2], "float32")
    _, gradients = backend.pull(backend.load(spec).f, [a, b], [np.float32(1)], wrt=["a"])
    length, cosine = 13 * scale, 26 / (13 * 3)
    np.testing.assert_allclose(gradients["a"], (b / 3 - cosine * a / length) / length, rtol=BOUND["float32"])
