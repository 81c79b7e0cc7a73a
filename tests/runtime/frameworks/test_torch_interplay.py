"""Kernels beside PyTorch's switches, tracers and saved programs."""

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from torch._dynamo import compiled_autograd
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

import tkc
from tests.modules import WITHOUT_TKC, embedded, run_python, tasks_of

SPEC = """
kernel wave(x: real[N], scale: real = 2.0) -> y:
    y[i] = scale * sin(x[i]) * logsumexp[j](x[j])

kernel bins(x: real[E], g: int[E], G: int) -> y:
    y: real[G]
    y[g[e]] += x[e] * logsumexp[j](x[j])

kernel ramp(N: int) -> y:
    y[i] = i / 2 where i in 0:N

kernel take(t: real[N], at: int[M]) -> y:
    y[i] = t[at[i]]

kernel large(t: real[N], at: int[M]) -> y:
    y[i] = t[at[i]] > 100
"""
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def wave(x, scale=2.0):
    return scale * x.sin() * x.logsumexp(0)


def bins(x, g, count):
    return x.new_zeros(count).index_add(0, g, x * x.logsumexp(0))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def x(request):
    return torch.tensor([0.3, -1.0, 2.0], dtype=torch.float64, device=request.param)


def loss(function):
    return lambda x: (function(x * x) ** 2).sum()


FUNCTIONALS = {
    "jvp": (1, lambda f, x: functional.jvp(f, x, x.cos())),
    "jacobian": (1, lambda f, x: functional.jacobian(f, x, vectorize=True)),
    "forward jacobian": (1, lambda f, x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode")),
    "hvp": (2, lambda f, x: functional.hvp(loss(f), x, x.cos())),
    "vhp": (2, lambda f, x: functional.vhp(loss(f), x, x.cos())),
    "hessian": (2, lambda f, x: functional.hessian(loss(f), x, vectorize=True)),
    "gradient of jvp": (2, lambda f, x: torch.autograd.grad(functional.jvp(f, x, x, True)[1].sum(), x)),
    "gradient of jacobian": (
        2,
        lambda f, x: torch.autograd.grad(functional.jacobian(f, x, True, False, True).sum(), x),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONALS)
def test_functional_derivatives_need_only_their_own_order(cpu, x, name):
    order, derive = FUNCTIONALS[name]
    assert_close(derive(cpu.load(SPEC, order).wave, x.requires_grad_()), derive(wave, x))


@pytest.mark.parametrize(("order", "derive"), [(1, functional.jvp), (2, functional.hvp)])
def test_the_double_backward_trick_hides_no_missing_order(cpu, x, order, derive):
    product = derive(loss(cpu.load(SPEC, order).wave), x.requires_grad_(), x.detach(), create_graph=True)[1]
    with pytest.raises(RuntimeError, match="--order 2"):
        product.sum().backward()


def test_sizes_stay_symbolic_as_int_arguments(cpu, x):
    kernel, g = cpu.load(SPEC).bins, torch.tensor([1, 0, 1], device=x.device)
    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")

    def model(x, nodes):
        return kernel(x, g, G=nodes.shape[0] + 1), kernel.grad(x.detach(), g, nodes.shape[0]).x

    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend=graphs)
    for count in (4, 5, 7):
        found, slope = compiled(x.requires_grad_(), torch.ones(count))
        expected = bins(x, g, count + 1)
        assert_close(found, expected)
        assert_close((*torch.autograd.grad(found.sum(), x), slope), torch.autograd.grad(expected.sum(), x) * 2)
    assert graphs.frame_count == 1


def test_a_size_may_be_the_only_argument(cpu):
    kernel = cpu.load(SPEC).ramp
    compiled = torch.compile(lambda x: x + torch.as_tensor(kernel(len(x))), fullgraph=True, backend="aot_eager")
    assert [compiled(torch.ones(count)).tolist() for count in (2, 3)] == [[1, 1.5], [1, 1.5, 2]]


def test_compiled_autograd(cpu, x):
    ops, at = cpu.load(SPEC), torch.tensor([2, 0, 2], device=x.device)
    cases = [
        (lambda: ops.wave(x, 2.0), lambda: wave(x, 2.0)),
        (lambda: ops.wave(x, 3.0), lambda: wave(x, 3.0)),
        (lambda: ops.bins(x, at, 3), lambda: bins(x, at, 3)),
    ]
    x.requires_grad_()
    for ours, theirs in cases:
        x.grad, total = None, ours().sum()
        with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            total.backward()
        assert_close((x.grad,), torch.autograd.grad(theirs().sum(), x))


LOAD_AFTER_IMPORT = """
import sys
import saved_ops
assert "torch" not in sys.modules
import torch
import saved_later
x = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
y = torch.export.load("model.pt2").module()(x, torch.ones(6))
print(*y.tolist(), *torch.autograd.grad(y.sum(), x)[0].tolist())
"""


def test_a_saved_program_loads_in_a_new_process(tmp_path):
    """One module is imported there before PyTorch, and one after it."""
    first, second = embedded(SPEC), embedded(SPEC.split("kernel take")[0])
    (tmp_path / "saved_ops.py").write_text(first.__source__, encoding="utf-8")
    (tmp_path / "saved_later.py").write_text(second.__source__, encoding="utf-8")

    class Model(torch.nn.Module):
        def forward(self, x, nodes):
            return second.bins(first.wave(x), torch.tensor([1, 0, 1]), nodes.shape[0])

    x = torch.tensor([0.3, -1.0, 2.0])
    program = torch.export.export(Model(), (x, torch.ones(4)), dynamic_shapes=(None, {0: torch.export.Dim.DYNAMIC}))
    torch.export.save(program, tmp_path / "model.pt2")
    printed = run_python(LOAD_AFTER_IMPORT, tmp_path, WITHOUT_TKC)
    y = bins(wave(x.requires_grad_()), torch.tensor([1, 0, 1]), 6)
    assert_close(torch.tensor(list(map(float, printed.split()))), torch.cat([y, *torch.autograd.grad(y.sum(), x)]))


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic_algorithms")
def test_the_deterministic_switch_reaches_every_launch(x):
    ops, at = tkc.load(SPEC + "\nkernel unshared(x: real) -> y:\n    y = x\n"), torch.tensor([2, 0, 2], device=x.device)
    ops.take(x, at, out=x.clone())
    for call in (ops.take, torch.compile(lambda *a: ops.take(*a), fullgraph=True, backend="aot_eager")):
        assert torch.autograd.grad(call(x.requires_grad_(), at).sum(), x)[0].tolist() == [1, 0, 2]
    tasks = tasks_of(ops.take)
    assert {(task.program, task.settings.deterministic) for task in tasks} == {("forward", True), ("backward", True)}


@pytest.mark.real_gpu
@needs_gpu
@pytest.mark.usefixtures("deterministic_algorithms")
def test_the_deterministic_switch_gives_the_same_bits(cpu):
    ops, t = cpu.load(SPEC), torch.randn(5000, device="cuda", requires_grad=True)
    at, cotangent = torch.randint(5000, (10**6,), device="cuda"), torch.randn(10**6, device="cuda")
    (expected,) = torch.autograd.grad(ops.take(t, at, deterministic=True), t, cotangent)
    for call in (ops.take, torch.compile(lambda *a: ops.take(*a), fullgraph=True, backend="aot_eager")):
        assert all(torch.equal(torch.autograd.grad(call(t, at), t, cotangent)[0], expected) for _ in range(3))


def test_a_boolean_result_cannot_hide_a_bad_subscript_in_a_graph(gpu):
    kernel, (t, at) = gpu.load(SPEC).large, gpu.put((np.array([0.0, 200]), np.array([1, 5])))
    assert gpu.get(kernel(t, at, check=False)).tolist() == [False, False]
    gpu.xp.cuda.Device().synchronize()
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="boolean result.*check=False"):
                kernel(t, at)
        finally:
            stream.end_capture()


PRIVATE_NAMES = [
    "torch._C._are_functorch_transforms_active",
    "torch._C._is_fwd_grad_enabled",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._is_tracing",
    "torch._C._AutoDispatchBelowAutograd",
    "torch._C._cuda_getCurrentRawStream",
    "torch._C._functorch.is_legacy_batchedtensor",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch.autograd.forward_ad._current_level",
]


@pytest.mark.parametrize("names", [PRIVATE_NAMES[::2], PRIVATE_NAMES[1::2], PRIVATE_NAMES])
def test_plain_calls_outlive_private_interfaces(monkeypatch, with_new_runtime, x, names):
    expected, target = wave(x), torch.empty_like(x)
    with monkeypatch.context() as patch:
        for name in names:
            patch.delattr(name, raising=False)
        kernel = with_new_runtime(f"{SPEC}\nkernel unshared{len(names)}(x: real) -> y:\n    y = x\n").wave
        found = [kernel(x), kernel(x, out=target), kernel.vjp(x)[0]]
    assert_close(found, [expected] * 3)
    with forward_ad.dual_level():  # the stand-ins must still notice a transformation
        assert_close(forward_ad.unpack_dual(kernel(forward_ad.make_dual(x, x)))[1], functional.jvp(wave, x, x)[1])
    assert_close(torch.func.vmap(kernel)(x[None]), expected[None])
