"""Kernels as JAX functions, against the same formulas in JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, hessian, jacfwd, jacrev, jit, jvp, vjp, vmap
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from tests import api_kernels
from tests.api_kernels import SPEC, normal
from tests.modules import api_module, embedded

wave, soft, spin = (partial(getattr(api_kernels, name), jnp) for name in ("wave", "soft", "spin"))


@pytest.fixture
def ops():
    return api_module(2)


def first_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    return jax.devices()[0]


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    device = jax.devices("cpu")[0] if request.param == "cpu" else first_gpu()
    with jax.default_device(device):
        yield device


@pytest.fixture
def new(place):
    return lambda *shape, dtype=np.float64: jnp.asarray(normal(*shape, dtype=dtype))


@pytest.fixture
def double():
    with jax.enable_x64(True):
        yield


def assert_same(found, expected):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(one, jax.Array)
        assert (one.shape, one.dtype, one.devices()) == (other.shape, other.dtype, other.devices())
        assert_allclose(one, other, rtol=2e-4, atol=2e-4)


def total(function):
    return lambda *arguments: (abs(function(*arguments)) ** 2).sum()


def in_a_scan(f, x, w):
    return jax.lax.scan(lambda w, _: (w * jnp.cos(f(x, w).sum()), None), w, length=2)[0]


TRANSFORMS = {
    "call": lambda f, x, w: f(x, w),
    "jit": lambda f, x, w: jit(f)(x, w),
    "grad": lambda f, x, w: grad(total(f), (0, 1))(x, w),
    "jit of grad": lambda f, x, w: jit(grad(total(f), 1))(x, w),
    "grad of jit": lambda f, x, w: grad(jit(total(f)), (0, 1))(x, w),
    "vjp": lambda f, x, w: vjp(f, x, w)[1](x[:, 0]),
    "jvp": lambda f, x, w: jvp(f, (x, w), (x, w * w)),
    "jacrev": lambda f, x, w: jit(jacrev(f, (0, 1)))(x, w),
    "jacfwd": lambda f, x, w: jit(jacfwd(f, (0, 1)))(x, w),
    "hessian": lambda f, x, w: jit(hessian(total(f), 1))(x, w),
    "reverse over reverse": lambda f, x, w: jit(jacrev(jacrev(f, 1), 0))(x, w),
    "reverse over forward": lambda f, x, w: jit(jacrev(jacfwd(total(f), 1), 0))(x, w),
    "forward over forward": lambda f, x, w: jit(jacfwd(jacfwd(f, 1), 0))(x, w),
    "vmap": lambda f, x, w: vmap(f, (None, 1))(x, x.T),
    "vmap of vmap": lambda f, x, w: jit(vmap(vmap(f, (None, 0)), (0, None)))(jnp.stack([x, -x * x]), x),
    "vmap of grad": lambda f, x, w: jit(vmap(grad(total(f), (0, 1)), (None, 0)))(x, x),
    "grad of vmap": lambda f, x, w: jit(grad(total(vmap(f, (None, 0))), (0, 1)))(x, x),
    "grad of vmap of jvp": lambda f, x, w: jit(grad(total(vmap(lambda t: jvp(partial(f, x), (w,), (t,))[1]))))(x),
    "checkpoint": lambda f, x, w: jit(grad(total(jax.checkpoint(f))))(x, w),
    "scan": lambda f, x, w: jit(grad(total(partial(in_a_scan, f)), (0, 1)))(x, w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(ops, new, name):
    x, w = new(4, 3), new(3)
    found = TRANSFORMS[name](lambda x, w: ops.wave(x, w) + ops.soft(x * w), x, w)
    assert_same(found, TRANSFORMS[name](lambda x, w: wave(x, w) + soft(x * w), x, w))


def test_copies_of_one_module_in_one_program(cpu, ops, new):
    """Two share the runtime that they carry, and the third uses the installed one."""
    kernels, x = [ops.soft, embedded(SPEC, order=2).soft, cpu.load(SPEC, order=2).soft], new(4, 3)
    found = jit(grad(total(lambda x: sum(kernel(x) for kernel in kernels))))(x)
    assert_same(found, grad(total(lambda x: 3 * soft(x)))(x))


def test_the_complex_convention(ops, new):
    z, a = new(3, dtype=complex), new(3)
    for data in (z, z.real):
        assert_same(vjp(ops.spin, data, a)[1](z), vjp(spin, data, a)[1](z))
        assert_same(jvp(ops.spin, (data, a), (data, a)), jvp(spin, (data, a), (data, a)))


@pytest.mark.usefixtures("double")
def test_check_grads(ops, new):
    check_grads(ops.wave, (new(4, 3), new(3), 0.7), order=1)
    check_grads(ops.spin, (new(3, dtype=complex), new(3)), order=1)
    check_grads(ops.spin, (new(3, dtype=complex), new(3)), order=2, modes=["rev"])


@pytest.mark.parametrize("x64", [False, True])
def test_integer_results_and_residuals(ops, new, x64):
    with jax.enable_x64(x64):
        x = new(4, 3)
        assert_same(jit(ops.best)(x), ((x * x).max(1), (x * x).argmax(1)))
        assert_same(jit(grad(total(ops.peak)))(x), grad(total(lambda x: x.max(1)))(x))
        assert_same(jit(grad(lambda x: ops.best(x)[0].sum()))(x), grad(lambda x: (x * x).max(1).sum())(x))


@pytest.mark.usefixtures("double")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_precision_follows_the_arrays(ops, new, dtype):
    x, w = new(4, 3).astype(dtype), new(3).astype(dtype)
    value, gradients = ops.wave.value_and_grad(x, w, 1.5, wrt=("x", "scale"))
    assert value.dtype == gradients.x.dtype == gradients.scale.dtype == dtype
    assert_allclose(value.astype(float), wave(x.astype(float), w.astype(float), 1.5), rtol=0.01)


def test_the_kernels_own_derivatives(ops, new):
    x, w = new(4, 3), new(3)
    assert_same(jit(ops.wave.grad)(x, w), grad(lambda *a: wave(*a).sum(), (0, 1))(x, w))
    assert_same(ops.wave.vjp(x, w)[1](ops.OneHot(1, 2.0)), grad(lambda *a: 2 * wave(*a)[1], (0, 1))(x, w))
    assert_same(ops.soft.hvp((x,), (x,)), jvp(grad(lambda x: soft(x).sum()), (x,), (x,))[1])
    assert_same(grad(total(lambda x: ops.soft.grad(x).x))(x), grad(total(grad(lambda x: soft(x).sum())))(x))


def test_numpy_mixes_in(ops, new):
    x, w = new(4, 3), normal(3)
    assert_same(ops.wave(x, w), wave(x, w))
    assert isinstance(ops.wave.grad(x, w).w, np.ndarray)


def test_empty_arrays(ops, new):
    assert_same(jit(grad(total(ops.wave), (0, 1)))(new(0, 3), new(3)), (new(0, 3), jnp.zeros(3)))


def test_a_bad_index_raises_only_outside_jit(ops, new):
    x, index = new(3), jnp.array([0, 3])
    with pytest.raises(IndexError):
        ops.take(x, index)
    assert jnp.isnan(jit(ops.take)(x, index)).all()
    with jax.disable_jit():
        assert_same(ops.take(x, index // 2), x[:2] ** 2)


def test_int_scalars_are_static(ops, new):
    x = new(5)
    assert_same(jit(ops.stride, static_argnums=1)(x, 3), x[jnp.array([0, 3, 1])])
    with pytest.raises(TypeError, match="static under jax.jit"):
        jit(ops.stride)(x, 3)


@pytest.mark.parametrize(
    ("order", "transform", "message"),
    [
        (0, jacrev, "--order 1"),
        (0, jacfwd, "--order 1"),
        (1, hessian, "--order 2"),
        (1, lambda f: jacrev(jacrev(f)), "--order 2"),
        (1, lambda f: jacfwd(jacfwd(f)), "--order 2"),
        (2, lambda f: jacrev(jacrev(jacrev(f))), "--order 2"),
    ],
)
def test_a_derivative_beyond_the_order_is_an_error(order, transform, message):
    with pytest.raises(RuntimeError, match=message):
        jit(transform(api_module(order).soft))(jnp.ones((2, 3)))


def test_an_integer_result_needs_no_derivative():
    assert grad(lambda x: x[api_module(0).lowest(x)])(jnp.array([2.0, 1.0])).tolist() == [0, 1]


def test_shard_map(ops):
    x, mesh, rows = jnp.asarray(normal(4, 3)), jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.P("rows")
    split = partial(jax.shard_map, ops.soft, mesh=mesh, in_specs=rows, out_specs=rows)
    assert_same(jit(split(check_vma=False))(x), soft(x))
    with pytest.raises(TypeError, match="check_vma=False"):
        jit(split())(x)


def test_lowering_for_the_gpu_stays_on_the_device(gpu):
    step = jit(grad(total(gpu.load(SPEC, order=2).peak)))
    text = step.trace(jnp.ones((4, 3))).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@xla_buffer_python_gpu_callback") == 2


def test_wide_numpy_integers_do_not_wrap_around(cpu):
    kernel = cpu.load("kernel pick(t: real[N], at: int[M], scale: real) -> y:\n    y[i] = scale * t[at[i]]\n").pick
    table, wide = jnp.arange(3.0), np.int64(2**32 + 1)
    assert kernel(table, np.array([2]), wide).tolist() == [2.0**33]
    with pytest.raises(ValueError, match="beyond int32.* jax_enable_x64"):
        kernel(table, np.array([wide]), 1.0)
    with jax.enable_x64(True), pytest.raises(IndexError, match=str(wide)):
        kernel(table, np.array([wide]), 1.0)


def test_out_is_refused(ops):
    with pytest.raises(TypeError, match="immutable"):
        ops.flip(jnp.eye(2), out=jnp.eye(2))


def test_gpu_data_stays_there(ops):
    gpu, host = first_gpu(), jax.devices("cpu")[0]
    x, w = jax.device_put(jnp.ones((4, 3)), gpu), jax.device_put(jnp.ones(3), host)
    with jax.transfer_guard_device_to_host("disallow"):
        assert jit(grad(total(ops.soft)))(x).block_until_ready().devices() == {gpu}
    with pytest.raises(ValueError, match="'x' is on cuda:0, argument 'w' is on cpu"):
        ops.wave(x, w)
    assert [gradient.devices() for gradient in ops.wave.grad(x, w, device="cuda")] == [{gpu}, {host}]
    assert ops.gpu(x) is x and ops.cpu(x).devices() == {host}


INTEGERS = """
kernel segments(x: int[N], s: int[N], S: int) -> lo, hi, total:
    lo[k] = min[i if s[i] == k](x[i]) where k in 0:S
    hi[k] = max[i if s[i] == k](x[i]) where k in 0:S
    total = sum[i](x[i])

kernel scaled(x: int[N], w: real[N]) -> n, z:
    n = sum[i](x[i])
    z = n * w[0] * w[0]

kernel large(t: real[N], at: int[M]) -> y:
    y[i] = t[at[i]] > 100

kernel label(t: int[N], at: int[M]) -> y:
    y[i] = t[at[i]]
"""


@pytest.mark.usefixtures("place")
def test_empty_extremes_are_those_of_int32(cpu):
    x, s = jnp.array([2**31 - 1, -7, 9]), jnp.array([0, 0, 2])
    call = partial(cpu.load(INTEGERS, order=2).segments, S=3)
    expected = [[-7, 2**31 - 1, 9], [2**31 - 1, -(2**31), 9], 1 - 2**31]
    for found in (call(x, s), jit(call)(x, s), [one[0] for one in vmap(call)(x[None], s[None])]):
        assert [one.dtype for one in found] == [jnp.int32] * 3
        assert [one.tolist() for one in found] == expected


@pytest.mark.usefixtures("place")
def test_derivatives_read_integers_that_have_not_wrapped_around(cpu):
    kernel, x, w = cpu.load(INTEGERS, order=2).scaled, jnp.array([2**31 - 1, 5]), jnp.ones(2)

    def z(w):
        return kernel(x, w)[1]

    slopes = [
        grad(z)(w)[0],
        jit(vmap(grad(z)))(w[None])[0, 0],
        grad(lambda w: vmap(z)(w).sum())(w[None])[0, 0],
        kernel.vjp(x, w)[1](None, 1.0).w[0],
        vmap(lambda w: kernel.vjp(x, w)[1](None, 1.0).w)(w[None])[0, 0],
        jvp(z, (w,), (w,))[1],
        hessian(z)(w)[0, 0],
    ]
    assert_allclose(slopes, 2.0 * (2**31 + 4), rtol=1e-6)


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(("name", "right", "unchecked"), [("large", [True, False], False), ("label", [200, 7], -1)])
def test_a_bad_index_raises_under_jit_where_a_result_cannot_hold_nan(cpu, name, right, unchecked):
    kernel, table = getattr(cpu.load(INTEGERS, order=2), name), jnp.array([7, 200])
    assert jit(kernel)(table, jnp.array([1, 0])).tolist() == right
    with pytest.raises((RuntimeError, ValueError), match="subscript 5 is out of range"):
        jit(kernel)(table, jnp.array([1, 5])).block_until_ready()
    assert jit(partial(kernel, check=False))(table, jnp.array([1, 5])).tolist() == [unchecked] * 2


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(
    "name",
    [
        "jax.extend.core.Primitive",
        "jax.core.ShapedArray",
        "jax.core.Tracer",
        "jax.interpreters.mlir.lower_fun",
        "jax.interpreters.ad.primitive_jvps",
        "jax.interpreters.batching.primitive_batchers",
        "jax.experimental.buffer_callback.buffer_callback",
    ],
)
def test_plain_calls_outlive_an_unstable_interface(monkeypatch, with_new_runtime, name):
    monkeypatch.delattr(name)
    spec = "kernel f(t: real[N], at: int[M]) -> y, n:\n    y[i] = 2 * t[at[i]]\n    n = max[i](at[i])\n"
    kernel = with_new_runtime(spec).f
    for call in (kernel, jit(kernel)):
        assert [one.tolist() for one in call(jnp.arange(3.0), jnp.array([2, 1]))] == [[4, 2], 2]
    with pytest.raises(IndexError):
        kernel(jnp.arange(3.0), jnp.array([2, 3]))
