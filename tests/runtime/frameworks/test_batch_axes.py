"""Batch axes, types of results and integers that shape nothing, under each framework's transformations."""

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tkc
from tests.devices import plans_of
from tkc.runtime.call.huge_pages import LEAST_HUGE_BYTES

SPEC = """
kernel gate(x: real[..., D], g: real[..., D], bias: real[D] = 0, step: int = 1) -> y: like(x):
    y[..., d] = sin(x[..., d]) * g[..., d] / step + bias[d]

kernel noise(x: real[..., D], seed: int) -> y:
    y[..., d] = x[..., d] + uniform(seed, ..., d)

kernel flat_noise(x: real[B, D], seed: int) -> y:
    y[b, d] = x[b, d] + uniform(seed, b, d)

kernel doubled(k: int[...]) -> y: like(k):
    y[...] = 2 * k[...]
"""
X, G = (np.random.default_rng(0).normal(size=shape) for shape in ((2, 1, 4), (3, 4)))


@pytest.fixture(scope="module")
def ops():
    return tkc.load(SPEC, order=2)


def gate(xp, x, g, bias=0, step=1):
    return xp.sin(x) * g / step + bias


def test_the_position_in_the_batch_seeds_random_numbers(ops):
    x = np.zeros((3, 2, 4)).swapaxes(0, 1)
    assert (ops.noise(x, 2**40).reshape(6, 4) == ops.flat_noise(x.reshape(6, 4), 2**40)).all()
    assert (ops.noise(da.from_array(x, 2), 2**40).compute() == ops.noise(x, 2**40)).all()


def test_torch_transformations(ops):
    x, g, steps = torch.tensor(X), torch.tensor(G), torch.tensor([1, 2])
    for transformed in (
        lambda f: torch.func.vmap(f, (0, None, None, 0))(x, g, 0.5, steps),
        lambda f: torch.func.vmap(torch.func.grad(lambda *a: f(*a).square().sum(), 1), (0, None))(x[:, None], g),
        lambda f: torch.func.hessian(lambda x: f(x, g).square().sum())(x),
        lambda f: torch.func.jacfwd(f, 2)(x, g, x[0, 0, 0]),
    ):
        assert_allclose(transformed(ops.gate), transformed(lambda *a: gate(torch, *a)), atol=1e-12)


def test_torch_compile_needs_no_graph_for_a_new_step_or_batch(ops):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda x, g, n: ops.gate(x, g, step=n), fullgraph=True, dynamic=True, backend=backend)
    for rows, step in ((2, 5), (5, 6), (6, 2**40)):
        x, g = torch.randn(rows, 1, 4, dtype=torch.bfloat16), torch.randn(3, 4, requires_grad=True)
        y, expected = compiled(x, g, step), gate(torch, x.float(), g, step=step)
        assert y.dtype == torch.bfloat16
        torch.testing.assert_close(y, expected.bfloat16(), atol=0, rtol=2**-7)
        torch.testing.assert_close(*(torch.autograd.grad(one.sum(), g)[0] * step for one in (y, expected)))
    assert len(graphs) == 1


def test_torch_export(ops):
    class Model(torch.nn.Module):
        def forward(self, x, g):
            return ops.gate(x, g, step=2)

    x, g = torch.tensor(X), torch.tensor(G)
    program = torch.export.export(Model(), (x, g), dynamic_shapes=({0: torch.export.Dim("rows", min=2)}, None))
    assert_allclose(program.module()(x.repeat(2, 1, 1), g), gate(torch, x.repeat(2, 1, 1), g, step=2))


def test_one_graph_serves_small_results_and_those_on_huge_pages(ops):
    graphs, g = [], torch.tensor(G)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x, g: ops.gate(x, g, step=2), backend=backend, fullgraph=True, dynamic=True)
    for copies in (LEAST_HUGE_BYTES // X.nbytes + 1, 7):
        x = torch.tensor(X).repeat(copies, 1, 1)
        assert_allclose(compiled(x, g), gate(torch, x, g, step=2))
    assert len(graphs) == 1


def test_jax_transformations(ops):
    x, g = jnp.asarray(X, jnp.float32), jnp.asarray(G, jnp.float32)
    for transformed in (
        lambda f: jax.jit(f)(x, g, 0.5, 3),
        lambda f: jax.vmap(f, (0, None, None, 0))(x, g, 0.5, jnp.array([1, 2], jnp.uint32)),
        lambda f: jax.jit(jax.grad(lambda g: (f(x, g, 0, 2) ** 2).sum()))(g),
        lambda f: jax.hessian(lambda x: (f(x, g) ** 2).sum())(x),
    ):
        assert_allclose(transformed(ops.gate), transformed(lambda *a: gate(jnp, *a)), atol=1e-5)
    assert ops.gate(x.astype(jnp.bfloat16), g).dtype == jnp.bfloat16
    assert ops.doubled(jnp.array([1, 2**31], jnp.uint32)).tolist() == [2, 2**32 - 1]


def test_a_seed_keeps_its_64_bits_in_jax(ops):
    x = np.zeros((2, 4), np.float32)
    assert (ops.noise(jnp.asarray(x), -(2**50)) == ops.noise(x, -(2**50))).all()


def test_a_new_seed_needs_no_new_plan():
    module = tkc.load(SPEC, order=0)
    draws = {module.noise(torch.zeros(()).reshape(1), seed).item() for seed in range(4)}
    assert len(draws) == 4 and len(plans_of(module)) == 1
