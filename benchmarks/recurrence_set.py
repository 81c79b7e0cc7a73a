"""Recurrent layers and time stepping. `xp.scan` is a Python loop in PyTorch, and `jax.lax.scan` in JAX."""

from __future__ import annotations

from functools import partial
from typing import Any

from benchmarks.workload import Array, Input, Workload, integers, real, uniform

JACOBI_STEPS = {"jacobi_2d": 100, "jacobi_large": 20}
MESH_STEPS = 200
IMPOSSIBLE = -1e30  # as a logarithm; JAX's gradient of `logaddexp` is NaN between two infinities


def mamba(xp: Any, u: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
    def step(h: Array, u: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
        h = xp.exp(dt[..., None] * a) * h + (dt * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    steps = [one.swapaxes(0, 1) for one in (u, dt, b, c)]
    return xp.scan(step, xp.zeros_beside(u, (len(u), *a.shape)), steps, checkpoint=True)[1].swapaxes(0, 1)


def gla(xp: Any, q: Array, k: Array, v: Array, g: Array) -> Array:
    def step(s: Array, q: Array, k: Array, v: Array, g: Array) -> tuple[Array, Array]:
        s = xp.exp(g)[..., None] * s + k[..., None] * v[..., None, :]
        return s, (q[..., None] * s).sum(-2)

    start, steps = xp.zeros_beside(q, (*k[:, 0].shape, v.shape[-1])), [one.swapaxes(0, 1) for one in (q, k, v, g)]
    return xp.scan(step, start, steps, checkpoint=True)[1].swapaxes(0, 1)


def lstm(xp: Any, x: Array, wi: Array, wh: Array) -> Array:
    zeros = xp.zeros_beside(x, (x.shape[1], wh.shape[1]))
    if hasattr(xp, "lstm"):
        return xp.lstm(x, (zeros[None], zeros[None]), [wi, wh], False, 1, 0.0, True, False, False)[0]

    def step(state: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        entering, staying, new, leaving = xp.split(drive + state[0] @ wh.T, 4, 1)
        c = xp.sigmoid(staying) * state[1] + xp.sigmoid(entering) * xp.tanh(new)
        h = xp.sigmoid(leaving) * xp.tanh(c)
        return (h, c), h

    return xp.scan(step, (zeros, zeros), [x @ wi.T])[1]


def ctc(xp: Any, logits: Array, target: Array, frames: Array, labels: Array) -> Array:
    if hasattr(xp, "ctc_loss"):
        return xp.nn.ctc_loss(logits.log_softmax(-1), target, frames, labels, reduction="none")

    def shifted(a: Array, by: int, fill: float) -> Array:
        return xp.pad(a[:, :-by], ((0, 0), (by, 0)), constant_values=fill)

    def step(a: Array, emitted: Array) -> tuple[Array, Array]:
        skipped = xp.where(may_skip, shifted(a, 2, IMPOSSIBLE), IMPOSSIBLE)
        a = emitted + xp.logaddexp(xp.logaddexp(a, shifted(a, 1, IMPOSSIBLE)), skipped)
        return a, a

    symbols = xp.zeros((len(target), 2 * target.shape[1] + 1), target.dtype).at[:, 1::2].set(target)
    may_skip, examples = symbols != shifted(symbols, 2, 0), xp.arange(len(target))
    start = xp.full(symbols.shape, IMPOSSIBLE, logits.dtype).at[:, 0].set(0)
    a = xp.scan(step, start, [xp.take_along_axis(xp.log_softmax(logits), symbols[None], 2)])[1]
    return -xp.logaddexp(a[frames - 1, examples, 2 * labels], a[frames - 1, examples, 2 * labels - 1])


def jacobi_2d(xp: Any, a: Array, steps: int = JACOBI_STEPS["jacobi_2d"]) -> Array:
    def step(u: Array) -> tuple[Array, None]:
        total = u[1:-1, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1] + u[:-2, 1:-1]
        return xp.with_interior(u, 0.2 * total), None

    return xp.scan(step, a, length=steps)[0]


def jacobi_large(xp: Any, a: Array) -> Array:
    return jacobi_2d(xp, a, JACOBI_STEPS["jacobi_large"])


def wave(xp: Any, c: Array, damp: Array, source: Array, shots: Array, receivers: Array) -> Array:
    rows, columns = c.shape
    spots = (xp.indices_beside(c, rows) == 2)[:, None] & (xp.indices_beside(c, columns) == shots[:, None, None])
    squared, kept, scale = c * c, 1 - damp, 1 / (1 + damp)

    def step(state: tuple[Array, Array], pulse: Array) -> tuple[tuple[Array, Array], Array]:
        old, u = state
        padded = xp.with_border(u, 2)
        near, far = (
            sum(padded[:, 2 + i : 2 + i + rows, 2 + j : 2 + j + columns] for i, j in ((-k, 0), (k, 0), (0, -k), (0, k)))
            for k in (1, 2)
        )
        new = (2 * u - kept * old + squared * (4 / 3 * near - 1 / 12 * far - 5 * u)) * scale + pulse * spots
        return (u, new), new[:, 2, receivers]

    zeros = xp.zeros_beside(c, spots.shape)
    return xp.scan(step, (zeros, zeros), [source], checkpoint=True)[1]


def floyd_warshall(xp: Any, w: Array) -> Array:
    def step(d: Array, k: Any) -> tuple[Array, None]:
        return xp.minimum(d, d[:, k][:, None] + d[k]), None

    return xp.scan(step, w, [range(len(w))], checkpoint=True)[0]


def mesh_diffuse(xp: Any, a: Array, neighbours: Array) -> Array:
    return xp.scan(lambda h: (h[neighbours].mean(1), None), a, length=MESH_STEPS)[0]


def trisolv(xp: Any, lower: Array, b: Array) -> Array:
    return xp.solve_lower(lower, b)


def mamba_inputs(b: int, t: int, d: int, n: int) -> list[Input]:
    return [real(b, t, d), uniform(0.001, 0.1, b, t, d), uniform(-16, -1, d, n), real(b, t, n), real(b, t, n)]


def gla_inputs(*shape: int) -> list[Input]:
    return [*[Input("real", shape, scale=shape[-1] ** -0.5)] * 2, real(*shape), uniform(-0.1, 0, *shape)]


def lstm_inputs(t: int, b: int, h: int) -> list[Input]:
    return [real(t, b, h), *[Input("real", (4 * h, h), scale=h**-0.5)] * 2]


def ctc_inputs(t: int, b: int, c: int, n: int) -> list[Input]:
    return [real(t, b, c), integers(1, c, b, n), integers(3 * t // 4, t + 1, b), integers(n // 2, n + 1, b)]


def wave_inputs(n: int, m: int, t: int, s: int) -> list[Input]:
    return [uniform(0.3, 0.4, n, m), uniform(0, 0.01, n, m), real(t), integers(0, m, s), integers(0, m, m // 2)]


looped = partial(Workload, source="recurrences.tk")
RECURRENCES = {
    "mamba": looped(mamba, mamba_inputs, (2, 512, 256, 16), (4, 2048, 1536, 16)),
    "gla": looped(gla, gla_inputs, (2, 512, 4, 32), (4, 2048, 8, 64)),
    "lstm": looped(lstm, lstm_inputs, (64, 16, 128), (256, 64, 512)),
    "ctc": looped(ctc, ctc_inputs, (200, 16, 128, 40), (800, 64, 1024, 150), drifts=True),
    "jacobi_2d": looped(jacobi_2d, lambda n: [real(n, n)], (512,), (2048,)),
    "jacobi_large": looped(jacobi_large, lambda n: [real(n, n)], (3072,), (8192,)),
    "wave": looped(wave, wave_inputs, (96, 128, 300, 2), (256, 512, 500, 4)),
    "floyd_warshall": looped(floyd_warshall, lambda n: [uniform(0, 1, n, n)], (256,), (800,)),
    "mesh_diffuse": looped(mesh_diffuse, lambda n: [real(n), integers(0, n, n, 4)], (20_000,), (20_000,)),
    "trisolv": looped(trisolv, lambda n: [Input("triangular", (n, n)), real(n)], (3000,), (8000,)),
}
