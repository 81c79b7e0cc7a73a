"""PyTorch and JAX behind one set of names. Where either has a tuned operation, the formulas use it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks.workload import Array, Workload

Call = Callable[[], Any]
Step = Callable[..., tuple[Any, Any]]  # from a state and a step's inputs, the next state and the step's output


class Torch:
    def __init__(self, device: str = "cpu", compiled: bool = False) -> None:
        import torch

        torch.backends.cudnn.allow_tf32 = False
        if compiled:  # several workloads share a formula, and past this limit it would run eagerly
            torch._dynamo.config.recompile_limit = 64
        self.torch, self.nn, self.device, self.compiled = torch, torch.nn.functional, device, compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(self.torch if hasattr(self.torch, name) else self.nn, name)

    def calls(
        self, workload: Workload, arrays: list[Array], cotangent: Array = None, kernel: Any = None
    ) -> tuple[Call, Call]:
        """The value, and the value with every gradient. tkc's `kernel` takes the place of the formula."""
        formula = workload.formula
        if self.compiled:
            # Without this cache, choices that were timed beside other workers cannot reach a later run.
            formula = self.torch.compile(formula, dynamic=False, options={"autotune_local_cache": False})
        function = kernel or partial(formula, self)
        plain = [self.torch.from_dlpack(array) for array in arrays]
        leaves = [tensor.detach().requires_grad_(tensor.dtype != self.torch.int64) for tensor in plain]
        wanted = [tensor for tensor in leaves if tensor.requires_grad]
        seed = self.torch.randn_like(function(*plain)) if cotangent is None else self.torch.from_dlpack(cotangent)

        def both() -> Any:
            value = function(*leaves)
            return value, self.torch.autograd.grad(value, wanted, seed)

        return lambda: function(*plain), both

    def wait(self, _: Any) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def min(self, x: Array, axis: int) -> Array:
        return x.min(axis).values

    def max(self, x: Array, axis: int) -> Array:
        return x.max(axis).values

    def smallest(self, x: Array, count: int) -> Array:
        return x.topk(count, largest=False).values

    def segment_sum(self, values: Array, index: Array, count: int) -> Array:
        return values.new_zeros((count, *values.shape[1:])).index_add(0, index, values)

    def lookup(self, table: Array, index: Array) -> Array:
        """Its gradient is far quicker than that of `table[index]`."""
        return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])

    def as_index(self, x: Array) -> Array:
        return x.long()

    def rows_of(self, pointers: Array, count: int) -> Array:
        return self.torch.repeat_interleave(pointers.diff(), output_size=count)

    def conv(self, x: Array, k: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array:
        return self.nn.conv2d(x, k, stride=stride, padding=padding, groups=groups)

    def attention(self, q: Array, k: Array, v: Array, causal: bool = False) -> Array:
        return self.nn.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]

    def batchnorm(self, x: Array, scale: Array) -> Array:
        return self.nn.batch_norm(x, None, None, scale, training=True)

    def recurrence(self, a: Array, u: Array) -> Array:
        """By doubling, since PyTorch has no scan that runs eagerly at speed."""
        for power in range((a.shape[1] - 1).bit_length()):
            shift = (0, 0, 2**power, -(2**power))
            a, u = a * self.nn.pad(a, shift), u + a * self.nn.pad(u, shift)
        return u

    def scan(self, step: Step, state: Any, steps: Sequence[Any] = (), length: int = 0, checkpoint: bool = False) -> Any:
        outputs = []
        for inputs in zip(*steps, strict=True) if steps else [()] * length:
            state, output = step(state, *inputs)
            outputs.append(output)
        return state, None if outputs[0] is None else self.stack(outputs)

    def zeros_beside(self, x: Array, shape: Sequence[int]) -> Array:
        return x.new_zeros(shape)

    def indices_beside(self, x: Array, count: int) -> Array:
        return self.arange(count, device=x.device)

    def with_interior(self, u: Array, interior: Array) -> Array:
        new = u.clone()
        new[1:-1, 1:-1] = interior
        return new

    def with_border(self, u: Array, width: int) -> Array:
        return self.nn.pad(u, (width,) * 4)

    def solve_lower(self, lower: Array, b: Array) -> Array:
        return self.linalg.solve_triangular(lower, b[:, None], upper=False)[:, 0]


class Jax:
    def __init__(self, device: str) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as in PyTorch
        self.jax, self.device, self.wait = jax, device, jax.block_until_ready
        self.jitted: dict[Any, tuple[Any, Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.jax.numpy if hasattr(self.jax.numpy, name) else self.jax.nn, name)

    def calls(
        self, workload: Workload, arrays: list[Array], cotangent: Array = None, kernel: Any = None
    ) -> tuple[Call, Call]:
        """As in `Torch`. JAX has no layouts, so it gets contiguous copies."""
        jax, function = self.jax, kernel or partial(workload.formula, self)
        jax.config.update("jax_enable_x64", workload.dtype == "float64")
        placed, floats = list(map(self.placed, arrays)), sum(array.dtype.kind != "i" for array in arrays)

        def value_and_gradients(seed: Array, *args: Array) -> Any:
            value, pullback = jax.vjp(lambda *wanted: function(*wanted, *args[floats:]), *args[:floats])
            return value, pullback(seed)

        fresh = jax.jit(function), jax.jit(value_and_gradients)
        forward, both = self.jitted.setdefault(kernel or workload.formula, fresh)
        seed = forward(*placed) if cotangent is None else self.placed(cotangent)
        return lambda: forward(*placed), lambda: both(seed, *placed)

    def placed(self, array: Array) -> Array:
        dense = array.astype("int32" if array.dtype.kind == "i" else array.dtype, order="C")
        if self.device == "cuda":
            return self.jax.dlpack.from_dlpack(dense)
        return self.jax.device_put(dense, self.jax.devices("cpu")[0])

    def smallest(self, x: Array, count: int) -> Array:
        return -self.jax.lax.top_k(-x, count)[0]

    def segment_sum(self, values: Array, index: Array, count: int) -> Array:
        return self.jax.ops.segment_sum(values, index, count)

    def lookup(self, table: Array, index: Array) -> Array:
        return table[index]

    def as_index(self, x: Array) -> Array:
        return x.astype("int32")

    def erf(self, x: Array) -> Array:
        return self.jax.lax.erf(x)

    def rows_of(self, pointers: Array, count: int) -> Array:
        return self.repeat(self.arange(len(pointers) - 1), self.diff(pointers), total_repeat_length=count)

    def conv(self, x: Array, k: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array:
        return self.jax.lax.conv_general_dilated(x, k, [stride] * 2, [(padding,) * 2] * 2, feature_group_count=groups)

    def max_pool2d(self, x: Array, window: int, stride: int) -> Array:
        lax = self.jax.lax
        return lax.reduce_window(x, -self.inf, lax.max, (1, 1, window, window), (1, 1, stride, stride), "VALID")

    def gelu(self, x: Array) -> Array:
        return self.jax.nn.gelu(x, approximate=False)

    def cross_entropy(self, logits: Array, label: Array) -> Array:
        return (self.logsumexp(logits, 1) - self.take_along_axis(logits, label[:, None], 1)[:, 0]).mean()

    def attention(self, q: Array, k: Array, v: Array, causal: bool = False) -> Array:
        scores = q @ k.mT / q.shape[-1] ** 0.5
        return self.softmax(scores, -1, where=self.tri(*scores.shape[1:], dtype=bool) if causal else None) @ v

    def batchnorm(self, x: Array, scale: Array) -> Array:
        centred = x - x.mean((0, 2, 3), keepdims=True)
        return centred / self.sqrt((centred**2).mean((0, 2, 3), keepdims=True) + 1e-5) * scale[:, None, None]

    def recurrence(self, a: Array, u: Array) -> Array:
        """Step by step on the CPU, and as a parallel prefix on the GPU."""
        if self.device == "cuda":
            return self.jax.lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, u), axis=1)[1]
        steps = a.swapaxes(0, 1), u.swapaxes(0, 1)
        return self.jax.lax.scan(lambda h, at: (at[0] * h + at[1],) * 2, 0 * u[:, 0], steps)[1].swapaxes(0, 1)

    def scan(self, step: Step, state: Any, steps: Sequence[Any] = (), length: int = 0, checkpoint: bool = False) -> Any:
        """With `checkpoint` the gradient keeps only the states, and computes the rest of each step again."""
        body = self.jax.checkpoint(step, prevent_cse=False) if checkpoint else step
        inputs = [self.asarray(one) for one in steps]
        return self.jax.lax.scan(lambda state, at: body(state, *at), state, inputs, length=length or None)

    def zeros_beside(self, x: Array, shape: Sequence[int]) -> Array:
        return self.zeros(shape, x.dtype)

    def indices_beside(self, x: Array, count: int) -> Array:
        return self.arange(count)

    def with_interior(self, u: Array, interior: Array) -> Array:
        return u.at[1:-1, 1:-1].set(interior)

    def with_border(self, u: Array, width: int) -> Array:
        return self.pad(u, ((0, 0), (width, width), (width, width)))

    def solve_lower(self, lower: Array, b: Array) -> Array:
        return self.jax.scipy.linalg.solve_triangular(lower, b, lower=True)
