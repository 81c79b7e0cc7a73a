"""Each function of the language against NumPy and SciPy over its whole domain, and its derivative against PyTorch."""

import numpy as np
import pytest
import torch
from scipy import special

from tests.devices import assert_close
from tests.references import digamma, lgamma

NUMPY = "exp exp2 log log2 log10 sqrt sin cos tan sinc asin acos atan sinh cosh tanh asinh acosh atanh abs sign"
EITHER = {name: getattr(np, name) for name in NUMPY.split()} | {
    "expm1": special.expm1,
    "log1p": special.log1p,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "abs2": lambda x: x.real**2 + x.imag**2,
}
COMPLEX = EITHER | {"real": np.real, "imag": np.imag, "conj": np.conj, "angle": np.angle}
REAL = EITHER | {
    **{name: getattr(np, name) for name in ("floor", "ceil", "round", "isnan", "isfinite")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfinv", "i0e", "i1e")},
    "digamma": digamma,
    "lgamma": lgamma,
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.logaddexp(x, 0),
    "logsigmoid": special.log_expit,
    "silu": lambda x: np.where(x == -np.inf, 0, np.sign(x) * np.exp(np.log(abs(x)) + special.log_expit(x))),
    "gelu": lambda x: np.where(x == -np.inf, 0, np.sign(x) * np.exp(np.log(abs(x)) + special.log_ndtr(x))),
    "cis": lambda x: np.cos(x) + 1j * np.sin(x),
}
BINARY = {
    **{name: getattr(np, name) for name in ("atan2", "hypot", "logaddexp")},
    **{"xlogy": special.xlogy, "min": np.minimum, "max": np.maximum, "power": np.power, "divide": np.divide},
}
TORCH = {
    "abs2": lambda x: (x * x.conj()).real,
    "sign": torch.sgn,
    **{name: getattr(torch.nn.functional, name) for name in ("softplus", "logsigmoid", "silu", "gelu")},
    **{name: getattr(torch.special, name) for name in ("i0e", "i1e")},
    "cis": lambda x: torch.exp(1j * x),
    "power": torch.pow,
}
# Near a zero away from the origin, the bound on the error is absolute.
HAS_ZEROS = {"sin", "cos", "tan", "sinc", "cis", "lgamma", "digamma", "logaddexp"}
BOUND = {"float32": 1e-5, "float64": 1e-12}


def kernels(kind, unary, binary):
    forms = {"power": "x[i] ** y[i]", "divide": "x[i] / y[i]"}
    lines = [f"kernel {kind}_{f}(x: {kind}[N]) -> z:\n    z[i] = {f}(x[i])\n" for f in unary]
    for f in binary:
        formula = forms.get(f, f"{f}(x[i], y[i])")
        lines.append(f"kernel {kind}_{f}(x: {kind}[N], y: {kind}[N]) -> z:\n    z[i] = {formula}\n")
    return "".join(lines)


SPEC = kernels("real", REAL, BINARY) + kernels("complex", COMPLEX, ["power", "divide"])


def whole_line(precision, count):
    limits, rng = np.finfo(precision), np.random.default_rng(0)
    special_values = [0, 0.5, 1, 1.5, 2, 3, np.inf, np.nan, limits.max, limits.tiny, limits.tiny / 4]
    near_one = 1 + np.geomspace(limits.eps, 0.5, count // 10) * [[-1], [1]]
    everywhere = np.exp(rng.uniform(np.log(limits.tiny), np.log(limits.max / 2), count))
    moderate = [rng.uniform(0, top, count // 2) for top in (4, 30, np.log(limits.max) * 1.05)]
    magnitudes = np.concatenate([special_values, *near_one, everywhere, *moderate]).astype(precision)
    return np.concatenate([magnitudes, -magnitudes])


def check_values(device, name, reference, precision, *inputs):
    kernel, function = getattr(device.load(SPEC), name), name.split("_")[1]
    (found,) = device.call(kernel, *inputs)
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.result_type(x, np.float64)) for x in inputs))
        on_the_brink = abs(abs(exact) / np.finfo(precision).max - 1) < BOUND[precision]  # rounding decides overflow
        expected = np.where(on_the_brink, found, exact.astype(found.dtype))
    absolute = BOUND[precision] if function in HAS_ZEROS or name.startswith("complex") else np.finfo(precision).tiny
    assert_close(found, expected, rtol=BOUND[precision], atol=absolute, inputs=inputs)


@pytest.mark.parametrize("precision", BOUND)
@pytest.mark.parametrize("function", REAL)
def test_real_function(device, function, precision):
    x = whole_line(precision, 600)
    if function == "sinc":  # NumPy's overflows
        x = x[abs(x) < np.finfo(precision).max / 4]
    check_values(device, f"real_{function}", REAL[function], precision, x)


@pytest.mark.parametrize("precision", BOUND)
@pytest.mark.parametrize("function", BINARY)
def test_function_of_two_reals(device, function, precision):
    x, y = (grid.ravel() for grid in np.meshgrid(*[whole_line(precision, 12)] * 2))
    check_values(device, f"real_{function}", BINARY[function], precision, x, y)


@pytest.mark.parametrize("precision", BOUND)
@pytest.mark.parametrize("function", [*COMPLEX, "power", "divide"])
def test_complex_function(device, function, precision):
    rng = np.random.default_rng(0)
    z = np.exp(rng.uniform(-12, 3, (2, 900)) + 1j * rng.uniform(-np.pi, np.pi, (2, 900)))
    z[0, :6] = [0.5, -0.5, 2.5, -2.5, 0.5j, 2.5j]
    z = z.astype(np.result_type(precision, 1j))
    inputs = [z[0]] if function in COMPLEX else [z[0], z[1] / 8]
    check_values(device, f"complex_{function}", (COMPLEX | BINARY)[function], precision, *inputs)


@pytest.mark.parametrize("function", ["exp", "expm1", "log", "sqrt", "tanh", "asin", "acos", "acosh", "atanh", "sign"])
def test_complex_limits_and_the_sides_of_cuts(device, function):
    parts = [0.0, -0.0, 0.5, 1, -1, 2, -2, np.inf, -np.inf]
    z = np.array([complex(re, im) for re in parts for im in parts])
    (found,) = device.call(getattr(device.load(SPEC), f"complex_{function}"), z)
    with np.errstate(all="ignore"):
        expected = COMPLEX[function](z)
    exists = ~np.isnan(expected)
    for part in (np.real, np.imag):
        assert_close(part(found[exists]), part(expected[exists]), rtol=1e-12, atol=1e-12, inputs=[z[exists]])


@pytest.mark.parametrize(
    "name",
    [f"real_{f}" for f in REAL | BINARY if not f.startswith("is")]
    + [f"complex_{f}" for f in [*COMPLEX, "power", "divide"]],
)
def test_derivative(cpu, name):
    (kind, function), rng = name.split("_"), np.random.default_rng(0)
    points = rng.uniform(-3, 3, (2, 99)) + (1j * rng.uniform(-3, 3, (2, 99)) if kind == "complex" else 0)
    inputs = list(points[: 1 + (function in BINARY)])
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    value = (TORCH.get(function) or getattr(torch, function))(*leaves)
    cotangent = torch.randn(99, dtype=value.dtype, generator=torch.Generator().manual_seed(0))
    gradients = cpu.pull(getattr(cpu.load(SPEC), name), inputs, [cotangent.numpy()])[1]
    defined = value.isfinite().numpy()
    for found, expected in zip(gradients.values(), torch.autograd.grad(value, leaves, cotangent), strict=True):
        # PyTorch's trigamma is good to about 1e-9.
        assert_close(found[defined], expected.numpy(force=True)[defined], rtol=1e-8, atol=1e-12)
