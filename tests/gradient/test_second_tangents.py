"""Forward mode over forward mode, against finite differences and against reverse mode."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import tkc

SPEC = """
kernel smooth(x: real[N], w: real[N, M]) -> y:
    y[j] = logsumexp[i](sin(x[i]) * w[i, j]) + prod[i](x[i] + w[i, j]) + max[i](x[i]**3 * w[i, j])

kernel recurrent(x: real[N], w: real[N, M]) -> y:
    h: real[N, M]
    h[t, j] = tanh(w[t, j] * h[pad(t - 1), j] + x[t]) scan t
    y: real[2]
    y[j % 2] += h[t, j]**2
"""
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal(3), RNG.standard_normal((3, 4))


@pytest.fixture(scope="module")
def ops():
    return tkc.load(SPEC, order=2)


@pytest.mark.parametrize("name", ["smooth", "recurrent"])
def test_jax(ops, name):
    kernel = getattr(ops, name)
    with jax.enable_x64(True):
        x, w = jax.numpy.asarray(X), jax.numpy.asarray(W)
        check_grads(lambda x, w: kernel(jax.numpy.sin(x), jax.numpy.asarray(w)), (x, w), order=2, modes=["fwd"])
        found, expected = jax.jacfwd(jax.jacfwd(kernel))(x, w), jax.hessian(kernel)(x, w)
        np.testing.assert_allclose(found, expected, atol=1e-12)
        with pytest.raises(RuntimeError, match="no third derivatives"):
            jax.jacfwd(jax.jacfwd(jax.jacfwd(kernel)))(x, w)
