"""Kernels as PyTorch functions, against the same formulas in PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests import api_kernels
from tests.api_kernels import SPEC, normal
from tests.devices import plans_of
from tests.modules import api_module, embedded, record_launches, tasks_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
wave, soft, spin = (partial(getattr(api_kernels, name), torch) for name in ("wave", "soft", "spin"))


@pytest.fixture
def ops():
    return api_module(2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def place(request):
    return request.param


@pytest.fixture
def new(place):
    return lambda *shape, dtype=np.float64, grad=False: torch.tensor(
        normal(*shape, dtype=dtype), device=place, requires_grad=grad
    )


@pytest.fixture
def unused():
    """A module that has had no call."""
    return embedded(SPEC)


def test_tensors_give_tensors(ops, new):
    x, w = new(4, 3, dtype=np.float32), new(3, dtype=np.float32)
    assert_close(ops.wave(x, w), wave(x, w))
    assert_close(ops.wave(x, w, torch.tensor(3.0, dtype=torch.float64)), wave(x, w, 3.0))
    assert_close(ops.best(x), tuple((x * x).max(1)))


def test_lazy_views_are_read_as_their_values(ops, new):
    z, a = new(4, dtype=complex), new(4)
    assert_close(ops.spin(z.conj(), a), spin(z.conj(), a))
    assert z.conj().imag.is_neg()
    assert_close(ops.spin(z, z.conj().imag), spin(z, -z.imag))
    assert_close(ops.spin(z, torch._efficientzerotensor(4, dtype=a.dtype, device=a.device)), spin(z, 0 * a))


def test_numpy_mixes_in_and_gets_its_own_gradient(ops):
    x, w = torch.tensor(normal(4, 3)), np.broadcast_to(normal(3)[::-1], 3)
    assert_close(ops.wave(x, w), wave(x, torch.tensor(w.copy())))
    dx, dw = ops.wave.grad(x, w)
    assert isinstance(dx, torch.Tensor) and isinstance(dw, np.ndarray)
    assert_close(dw, api_kernels.wave_gradients(x.numpy(), w)[1])


CHECKED = {
    "wave": lambda new: (new(3, 2, grad=True), new(2, grad=True), new(grad=True)),
    "soft": lambda new: (new(3, 2, grad=True),),
    "best": lambda new: (new(3, 2, grad=True),),
    "pair": lambda new: (new(2, grad=True), new(3)[:2].requires_grad_()),
    "spin": lambda new: (new(2, dtype=complex, grad=True), new(2, grad=True)),
    "spin of real data": lambda new: (new(3)[:2].requires_grad_(), new(2, grad=True)),
    "take": lambda new: (new(3, grad=True), torch.tensor([2, 0, 2]).to(new(1).device)),
}


@pytest.mark.parametrize("name", CHECKED)
def test_first_and_second_derivatives_match_differences(ops, new, name):
    kernel, arguments = getattr(ops, name.split()[0]), CHECKED[name](new)
    assert gradcheck(kernel, arguments, check_forward_ad=True, nondet_tol=1e-12)
    assert gradgradcheck(kernel, arguments, check_fwd_over_rev=True, nondet_tol=1e-12)


def test_only_needed_gradients_are_computed(unused, new):
    x, w = new(4, 3), new(3, grad=True)
    unused.wave(x, w).sum().backward()
    assert tasks_of(unused.wave)[-1].outputs == ("grad:w",)
    assert_close(w.grad, grad(lambda w: wave(x, w).sum())(w))


def test_a_call_without_gradients_saves_nothing(unused, new):
    with torch.no_grad():
        assert not unused.soft(new(4, 3, grad=True)).requires_grad
    assert [task.outputs for task in tasks_of(unused.soft)] == [("y",)]


def test_a_changed_input_is_detected(ops, new):
    x, w = new(3, 3), new(3, grad=True)
    y = ops.wave(x, w)
    ops.flip(new(3, 3), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out(ops, new):
    x = new(3, 3)
    expected = x.T.clone()
    assert ops.flip(x, out=x) is x
    assert_close(x, expected)
    with pytest.raises(RuntimeError, match="out cannot be differentiated"):
        ops.flip(new(3, 3, grad=True), out=x)


def total(function):
    return lambda *arguments: (function(*arguments) ** 2).sum()


TRANSFORMS = {
    "grad": lambda f, x, w: grad(total(f), (0, 1))(x, w),
    "vjp": lambda f, x, w: vjp(f, x, w)[1](x[:, 0]),
    "jvp": lambda f, x, w: jvp(f, (x, w), (x, w * w)),
    "jacrev": lambda f, x, w: jacrev(f, (0, 1))(x, w),
    "jacfwd": lambda f, x, w: jacfwd(f, (0, 1))(x, w),
    "hessian": lambda f, x, w: hessian(total(f), 1)(x, w),
    "reverse over reverse": lambda f, x, w: jacrev(jacrev(f, 1), 0)(x, w),
    "reverse over forward": lambda f, x, w: jacrev(jacfwd(total(f), 1), 0)(x, w),
    "forward over forward": lambda f, x, w: jacfwd(jacfwd(f, 1), 0)(x, w),
    "vmap": lambda f, x, w: vmap(f, (None, 1))(x, x.T),
    "vmap of vmap": lambda f, x, w: vmap(vmap(f, (None, 0)), (0, None))(torch.stack([x, -x * x]), x),
    "vmap of grad": lambda f, x, w: vmap(grad(total(f), (0, 1)), (None, 0))(x, x),
    "grad of vmap": lambda f, x, w: grad(total(vmap(f, (None, 0))), (0, 1))(x, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(ops, new, name):
    x, w = new(4, 3), new(3)
    found = TRANSFORMS[name](lambda x, w: ops.wave(x, w) + ops.soft(x * w), x, w)
    assert_close(found, TRANSFORMS[name](lambda x, w: wave(x, w) + soft(x * w), x, w))


def test_a_third_tangent_is_an_error(ops, new):
    with pytest.raises(RuntimeError, match="no third derivatives"):
        jacfwd(jacfwd(jacfwd(ops.soft)))(new(2, 3))


def test_vmap_is_one_launch(unused, new):
    x, launches = new(5, 2, 4, 3), record_launches(unused)
    assert_close(vmap(vmap(unused.soft))(x), soft(x))
    assert len(plans_of(unused)) == len(launches) == 1


def test_the_kernels_own_derivatives_are_differentiable(ops, new):
    x, w = new(4, 3, grad=True), new(3, grad=True)
    forces = ops.wave.grad(x, w, wrt="x").x
    expected = grad(lambda x: wave(x, w).sum())(x)
    assert_close(torch.autograd.grad((forces**2).sum(), (x, w)), torch.autograd.grad((expected**2).sum(), (x, w)))
    assert gradcheck(lambda x, w: ops.wave.vjp(x, w)[1](ops.OneHot(1, 2.0)), (x, w))
    assert gradcheck(lambda x, w, t: ops.wave.jvp((x, w), (None, t)), (x, w, new(4)[:3].requires_grad_()))


@pytest.mark.parametrize(("order", "message"), [(0, "--order 1"), (1, "--order 2"), (2, "--order 2")])
def test_a_derivative_beyond_the_order_is_an_error(order, message):
    x = torch.tensor(normal(2, 3), requires_grad=True)
    value = api_module(order).soft(x)
    for _ in range(order):
        (value,) = torch.autograd.grad((value**2).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=message):
        value.sum().backward()


def test_an_integer_result_needs_no_derivative():
    def smallest(x):
        return x.gather(0, api_module(0).lowest(x)[None])

    x = torch.tensor([2.0, 1.0])
    assert jacrev(smallest)(x).tolist() == jacfwd(smallest)(x).tolist() == [[0, 1]]


def test_forward_mode_beyond_the_order_is_an_error():
    x = torch.tensor(normal(2, 3))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="--order 1"):
        api_module(0).soft(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match="--order 2"):
        hessian(total(api_module(1).soft))(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_whole(new, dynamic):
    ops = embedded(f"{SPEC}\nkernel fresh{dynamic}(x: real) -> y:\n    y = x\n")  # first called while tracing
    torch._dynamo.reset()
    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")

    def model(x, w):
        return (ops.wave(x.T.T, w, scale=0.5) * ops.soft(x) * ops.best(x)[0]).sum() + ops.stride(x[:, 0], 3).sum()

    compiled = torch.compile(model, fullgraph=True, backend=graphs, dynamic=dynamic)
    for rows in (4, 5, 6) if dynamic else (4, 4):
        x, w = new(rows, 3, grad=True), new(3, grad=True)
        expected = (wave(x, w, 0.5) * soft(x) * (x * x).amax(1)).sum() + x[torch.arange(0, 9, 3) % rows, 0].sum()
        assert_close(found := compiled(x, w), expected)
        assert_close(torch.autograd.grad(found, (x, w)), torch.autograd.grad(expected, (x, w)))
    assert graphs.frame_count == 1


def test_compile_the_kernels_own_derivatives(ops, new):
    def model(x, w):
        value, gradients = ops.wave.value_and_grad(x, w, wrt=("w",))
        pulled = ops.soft.vjp(x, wrt="x")[1](value).x
        return pulled, gradients.w, ops.soft.grad(x).x, ops.wave.jvp((x, w), (None, w))[1], ops.soft.hvp((x,), (x,)).x

    x, w = new(4, 3), new(3)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x, w), model(x, w))


def test_numpy_stays_numpy_in_a_compiled_function(ops):
    x = np.arange(6.0).reshape(2, 3)
    value, gradient = torch.compile(lambda x: (ops.soft(x), ops.soft.grad(x).x), fullgraph=True, backend="eager")(x)
    assert type(value) is type(gradient) is np.ndarray
    np.testing.assert_allclose(value, np.logaddexp.reduce(x, 1))


def test_an_eager_backward_pass_inside_a_compiled_function(ops, new):
    x, graphs = new(4, 3, grad=True), torch._dynamo.testing.CompileCounter()
    loss = ops.soft(x).sum()
    torch.compile(lambda: loss.backward(), backend=graphs)()
    assert_close(x.grad, x.softmax(1))
    assert graphs.frame_count == 0


def test_compile_a_transfer(ops, new):
    x = new(3)
    moved = torch.compile(lambda x: ops.cpu({"a": [x + 1, (x, None)]}), fullgraph=True, backend="aot_eager")(x)
    assert_close(moved["a"][0], x.cpu() + 1)


def test_export(ops, new):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.soft(x) * 2

    x = new(4, 3, grad=True)
    found = torch.export.export(Model(), (x.detach(),)).module()(x)
    assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(2 * soft(x).sum(), x))


def test_copies_of_one_module_in_one_graph(cpu, ops, new):
    """They share their operators, though the third uses the installed runtime and not the one that they carry."""
    first, second, third = ops.soft, embedded(SPEC, order=2).soft, cpu.load(SPEC, order=2).soft

    class Model(torch.nn.Module):
        def forward(self, x):
            return first(x) * second(2 * x) + third(3 * x)

    x = new(4, 3, grad=True)
    expected = soft(x) * soft(2 * x) + soft(3 * x)
    slope = torch.autograd.grad(expected.sum(), x)
    compiled = torch.compile(Model(), fullgraph=True, backend="aot_eager")
    for model in (compiled, torch.export.export(Model(), (x.detach(),)).module()):
        assert_close(found := model(x), expected)
        assert_close(torch.autograd.grad(found.sum(), x), slope)


def test_opcheck(ops, new):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace.startswith("tkc"):
                calls.append(
                    (
                        operator,
                        ([tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in args[0]], *args[1:]),
                    )
                )
            return operator(*args, **(kwargs or {}))

    arguments = new(4, 3, grad=True), new(3, grad=True), new(grad=True)
    with Recorder():
        ops.wave(*arguments).sum().backward()
    assert len(calls) == 2
    for operator, args in [(ops.wave.torch_op, arguments), *calls]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_meta_tensors(ops):
    y = ops.soft(torch.empty(4, 3, device="meta", dtype=torch.float16))
    assert (y.shape, y.dtype, y.device.type) == ((4,), torch.float16, "meta")


def test_autocast(ops, new, place):
    x, w = new(4, 3, dtype=np.float32, grad=True), new(3, dtype=np.float32, grad=True)
    with torch.autocast(place, torch.bfloat16):
        hidden = x @ torch.eye(3, device=place)
        mixed, half = ops.wave(hidden, w), ops.soft(hidden)
    assert (hidden.dtype, mixed.dtype, half.dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)
    assert_close(mixed, wave(hidden.float(), w))
    (mixed + half).sum().backward()
    assert_close(x.grad, grad(lambda x: (wave(x, w) + soft(x)).sum())(x), atol=0.05, rtol=0.05)


class Rows(torch.utils.data.Dataset):
    def __init__(self, kernel, rows):
        self.kernel, self.rows = kernel, rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, position):
        return self.kernel(self.rows[position])


def test_data_loader_workers(ops):
    rows = torch.tensor(normal(2, 4, 3))
    ops.soft(rows[0])
    loader = torch.utils.data.DataLoader(Rows(ops.soft, rows), batch_size=2, num_workers=1, timeout=60)
    assert_close(next(iter(loader)), soft(rows))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.to_sparse(), TypeError, "to_dense"),
        (lambda x: x.to(torch.float8_e5m2), TypeError, "soft: argument 'x' must be real, but has dtype float8_e5m2"),
        (lambda x: x[0], ValueError, "of rank 2, but has shape \\(3,\\)"),
    ],
)
def test_unsupported_tensors(ops, change, error, message):
    with pytest.raises(error, match=message):
        ops.soft(change(torch.ones(2, 3)))


def test_a_bad_index(ops, new, place):
    index = torch.tensor([0, 3], device=place)
    with pytest.raises(IndexError):
        ops.take(new(3, grad=True), index)
    assert ops.take(new(3), index, check=False).isnan().all()


@needs_gpu
def test_transfers_are_differentiable(ops):
    x, w = torch.tensor(normal(4, 3), requires_grad=True), torch.tensor(normal(3), device="cuda", requires_grad=True)
    with pytest.raises(ValueError, match="'x' is on cpu, argument 'w' is on cuda:0"):
        ops.wave(x, w)
    expected = torch.autograd.grad(wave(x.cuda(), w).sum(), (x, w))
    assert_close(torch.autograd.grad(ops.cpu(ops.wave(*ops.gpu((x, w)))).sum(), (x, w)), expected)
    assert_close(torch.autograd.grad(ops.wave(x, w, device="cuda").sum(), (x, w)), expected)
    assert_close(tuple(ops.wave.grad(x, w, device="cpu")), expected)


@needs_gpu
def test_side_streams(ops):
    x, side = torch.zeros(4, 3, device="cuda"), torch.cuda.Stream()
    ops.soft(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        y = ops.soft(x.fill_(1))
    side.synchronize()
    assert_close(y, soft(x))


@needs_gpu
def test_graph_capture(ops):
    x, index = torch.arange(3.0, device="cuda"), torch.tensor([2, 1], device="cuda")
    ops.take(x, index)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.take(x, index)
    x += 1
    graph.replay()
    assert y.tolist() == [9, 4]
    index[0] = 3
    graph.replay()
    assert y.isnan().all()


@needs_gpu
def test_inductor(ops):
    x = torch.tensor(normal(4, 3), device="cuda", requires_grad=True)
    found = torch.compile(lambda x: ops.soft((x * 2).T).sum(), fullgraph=True)(x)
    assert_close(torch.autograd.grad(found, x), torch.autograd.grad(soft((x * 2).T).sum(), x))
