"""Kernels with loops and repeated assignments, each with the same computation as plain Python."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.interpreted import arguments_for
from tkc.syntax import read_spec


class Case(NamedTuple):
    spec: str
    reference: Callable
    given: dict

    @property
    def kernel(self):
        return read_spec(self.spec).kernels[-1]

    def arguments(self, **changed):
        found = arguments_for(self.kernel, **({"T": 7} | self.given | changed))
        return {name: value if np.ndim(value) else value.item() for name, value in found.items()}

    def expected(self, arguments):
        results = self.reference(*(np.copy(one) if np.ndim(one) else one for one in arguments.values()))
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))

    def slope(self, arguments, directions, weights):
        """Of the weighted sum of the results, by central differences."""

        def total(step):
            moved = {
                name: value + step * directions[name] if name in directions else value
                for name, value in arguments.items()
            }
            pairs = zip(self.expected(moved), weights, strict=True)
            return sum(np.vdot(weight, result).real for result, weight in pairs if weight is not None)

        return (total(1e-6) - total(-1e-6)) / 2e-6


CASES = {}


def case(signature, body, before="", **given):
    def add(reference):
        CASES[reference.__name__] = Case(f"{before}\nkernel f{signature}:{body}\n", reference, given)

    return add


@case(
    "(x0: real[N, 3], v0: real[N, 3], dt: real, T: int) -> x, kinetic",
    """
    x[i, d] = x0[i, d]
    v[i, d] = v0[i, d]
    kinetic: real[T]
    for t in 0:T:
        g = forces(x)
        v[i, d] += dt * g[i, d]
        x[i, d] += dt * v[i, d]
        kinetic[t] = sum[i, d](v[i, d]**2) / 2""",
    "kernel forces(x: real[N, 3]) -> g:\n    g[i, d] = mean[j](sin(x[j, d] - x[i, d]))",
    dt=0.2,
)
def leapfrog(x, v, dt, steps):
    kinetic = np.zeros(max(steps, 0))
    for t in range(steps):
        v += dt * np.sin(x[None] - x[:, None]).mean(1)
        x += dt * v
        kinetic[t] = (v**2).sum() / 2
    return x, kinetic


@case(
    "(u: real[B, T, D], dt: real[B, T, D], a: real[D, N], b: real[B, T, N], c: real[B, T, N]) -> y",
    """
    h: real[B, D, N]
    y: real[B, T, D]
    for t in 0:T:
        h[s, d, n] = exp(dt[s, t, d] * a[d, n] / 4) * h[s, d, n] + dt[s, t, d] * b[s, t, n] * u[s, t, d]
        y[s, t, d] = sum[n](h[s, d, n] * c[s, t, n])""",
)
def selective_scan(u, dt, a, b, c):
    h, y = 0, np.zeros_like(u)
    for t in range(u.shape[1]):
        h = np.exp(dt[:, t, :, None] * a / 4) * h + (dt * u)[:, t, :, None] * b[:, t, None]
        y[:, t] = (h * c[:, t, None]).sum(-1)
    return y


@case(
    "(l: real[T, T], b: real[T]) -> x",
    """
    x: real[T]
    for i in 0:T:
        x[i] = (b[i] - sum[j in 0:i](l[i, j] * x[j])) / (4 + l[i, i])""",
)
def solve(lower, b):
    return np.linalg.solve(np.tril(lower) + 4 * np.eye(len(b)), b)


@case(
    "(m: real[T, T]) -> a",
    """
    a[i, j] = m[i, j] + 6 * (i == j)
    for k in 0:T:
        a[i, k] = a[i, k] / a[k, k] where i in k + 1:T
        a[i, j] -= a[i, k] * a[k, j] where i in k + 1:T, j in k + 1:T""",
)
def lu(a):
    a += 6 * np.eye(len(a))
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


@case(
    "(c: real[N], src: real[T]) -> rec, u",
    """
    u: real[N]
    old: real[N]
    rec: real[T]
    for t in 0:T:
        new[i] = 2 * u[i] - old[i] + 0.2 * sin(c[i]) * (u[pad(i - 1)] - 2 * u[i] + u[pad(i + 1)])
        old[i] = u[i]
        u[i] = new[i]
        u[1] += src[t]
        rec[t] = u[N - 2]""",
)
def wave(c, src):
    u, old, rec = np.zeros_like(c), np.zeros_like(c), np.zeros_like(src)
    for t in range(len(src)):
        wide = np.pad(u, 1)
        u, old = 2 * u - old + 0.2 * np.sin(c) * (wide[:-2] - 2 * u + wide[2:]), u
        u[1] += src[t]
        rec[t] = u[-2]
    return rec, u


@case(
    "(a: real[N, M], T: int) -> u",
    """
    u[i, j] = a[i, j]
    u[0, j] = 0
    for -t in 1:T + 1:
        u[i, j] = tanh(u[i - 1, j] + u[i + 1, j] + u[i, j + 1]) / t where i in 1:N - 1, j in 0:M - 1""",
)
def relax_backwards(u, steps):
    u[0] = 0
    for t in range(steps, 0, -1):
        u[1:-1, :-1] = np.tanh(u[:-2, :-1] + u[2:, :-1] + u[1:-1, 1:]) / t
    return u


@case(
    "(x: real[T], y: real[M]) -> cost",
    """
    d: real[T + 1, M + 1] = 3
    d[0, 0] = 0
    for i in 1:T + 1:
        for j in 1:M + 1:
            d[i, j] = (x[i - 1] - y[j - 1])**2 - logaddexp(-d[i - 1, j], logaddexp(-d[i, j - 1], -d[i - 1, j - 1]))
    cost = d[T, M]""",
)
def warping(x, y):
    d = np.full((len(x) + 1, len(y) + 1), 3.0)
    d[0, 0] = 0
    for i, j in np.ndindex(len(x), len(y)):
        d[i + 1, j + 1] = (x[i] - y[j]) ** 2 - np.logaddexp.reduce([-d[i, j + 1], -d[i + 1, j], -d[i, j]])
    return d[-1, -1]


@case(
    "(x: real[T, M]) -> d",
    """
    d: real[T, M]
    for i in 0:T:
        d[i, j] = x[i, j] + tanh(d[pad(i - 1), pad(j + 1)] * d[i, pad(j - 1)] + d[pad(i - 1), j]) scan j""",
)
def scan_of_a_row(x):
    d = np.zeros((x.shape[0] + 1, x.shape[1] + 2))
    for i, j in np.ndindex(x.shape):
        d[i + 1, j + 1] = x[i, j] + np.tanh(d[i, j + 2] * d[i + 1, j] + d[i, j + 1])
    return d[1:, 1:-1]


@case(
    "(x: real[T, D], parent: int[T]) -> s",
    """
    s[i, d] = x[i, d]
    for -k in 1:T:
        s[parent[k], d] += tanh(s[k, d] * s[parent[k], d])""",
    parent=[0, 0, 0, 1, 1, 4, 2],
)
def tree(s, parent):
    for k in range(len(s) - 1, 0, -1):
        s[parent[k]] += np.tanh(s[k] * s[parent[k]])
    return s


@case(
    "(x: real[E], to: int[T, K], w: real[K]) -> h",
    """
    h[i] = x[i]
    for t in 0:T:
        h[to[t, k]] += w[k] * sin(h[t % E])""",
    to=[[0, 0, 1], [2, 1, 2], [5, 4, 3], [3, 3, 3], [0, 1, 2], [5, 5, 0], [1, 0, 1]],
)
def colliding_scatter(h, to, w):
    for t in range(len(to)):
        np.add.at(h, to[t], w * np.sin(h[t % len(h)]))
    return h


@case(
    "(x: real[E], T: int) -> y, taken",
    """
    y[i] = x[i]
    taken: int[T]
    for t in 0:T:
        p = argmax[i](y[i])
        y[p] = y[p] * y[p] / 8 - 0.7 where if y[p] > -0.2
        taken[t] = p""",
)
def greedy(y, steps):
    taken = np.zeros(steps, int)
    for t in range(steps):
        taken[t] = p = y.argmax()
        if y[p] > -0.2:
            y[p] = y[p] * y[p] / 8 - 0.7
    return y, taken


@case(
    "(a: real[N], T: int) -> x, steps",
    """
    x[i] = 4 + a[i]**2
    steps = 0
    for t in 0:T while max[i](abs(x[i]**2 - 1 - a[i]**2)) > 0.05:
        x[i] = (x[i] + (1 + a[i]**2) / x[i]) / 2
        steps += 1""",
    T=40,
)
def newton(a, most):
    x, steps = 4 + a**2, 0
    while steps < most and np.abs(x**2 - 1 - a**2).max() > 0.05:
        x, steps = (x + (1 + a**2) / x) / 2, steps + 1
    return x, steps


@case(
    "(x: real[T]) -> y, total",
    """
    y[i] = x[i]
    total = 0
    for t in 1:T:
        for -s in 0:t while total < 3:
            y[s] = sin(y[s] * y[t])
            total += y[s]**2 + 0.2""",
)
def triangular_while(y):
    total = 0.0
    for t in range(1, len(y)):
        for s in range(t - 1, -1, -1):
            if not total < 3:
                break
            y[s] = np.sin(y[s] * y[t])
            total += y[s] ** 2 + 0.2
    return y, total


@case(
    "(x: real[T, B, K], wi: real[2 * H, K], wh: real[2 * H, H]) -> y, c",
    """
    c: real[B, H]
    h: real[B, H]
    y: real[T, B, H]
    for t in 0:T:
        z[b, g] = sum[k](x[t, b, k] * wi[g, k]) + sum[j](wh[g, j] * h[b, j])
        c[b, i] = sigmoid(z[b, i]) * c[b, i] + tanh(z[b, H + i]) where i in 0:H
        h[b, i] = tanh(c[b, i])
        y[t, b, i] = h[b, i]""",
)
def gated(x, wi, wh):
    c = h = np.zeros((x.shape[1], wh.shape[1]))
    y = np.zeros((len(x), *h.shape))
    for t in range(len(x)):
        forget, new = np.split(x[t] @ wi.T + h @ wh.T, 2, 1)
        c = c / (1 + np.exp(-forget)) + np.tanh(new)
        y[t] = h = np.tanh(c)
    return y, c


@case(
    "(x: real[T, H, H], w: real[2 * H, H], bias: real[2 * H]) -> h",
    """
    h: real[H, H] = 1
    def gate(b, g) = bias[g] + sum[j](w[g, j] * h[b, j])
    for -t in 2:T:
        h[b, i] = x[t, b, i] * tanh(gate(b, i)) + sin(gate(b, H + i)) * (t % 3)""",
    T=9,
    H=3,
)
def gates_backwards(x, w, bias):
    h = np.ones(x.shape[1:])
    for t in range(len(x) - 1, 1, -1):
        first, second = np.split(bias + h @ w.T, 2, 1)
        h = x[t] * np.tanh(first) + np.sin(second) * (t % 3)
    return h


@case(
    "(v: real[E], d: real[T], b: real[T, 2], ptr: int[T + 1], row: int[E]) -> x",
    """
    x[i, c] = b[i, c]
    for j in 0:T:
        x[j, c] = x[j, c] / (2 + d[j]**2)
        x[row[p], c] -= v[p] * x[j, c] where p in ptr[j]:ptr[j + 1]""",
    T=5,
    E=8,
    ptr=np.array([0, 3, 3, 6, 7, 8]),
    row=np.array([1, 4, 4, 2, 3, 0, 4, 1]),
)
def sparse_columns(v, d, x, ptr, row):
    for j in range(len(x)):
        x[j] /= 2 + d[j] ** 2
        np.subtract.at(x, row[ptr[j] : ptr[j + 1]], v[ptr[j] : ptr[j + 1], None] * x[j])
    return x


@case(
    "(start: real[T], w: real[T, K], to: int[T, K]) -> d",
    """
    d[i] = start[i]
    for u in 0:T:
        d[to[u, k]] min= sin(d[u]) + w[u, k]""",
    T=5,
    K=3,
    to=np.array([[1, 1, 2], [3, 1, 3], [4, 4, 4], [0, 4, 0], [2, 2, 1]]),
)
def relax_edges(d, w, to):
    for u in range(len(d)):
        np.minimum.at(d, to[u], np.sin(d[u]) + w[u])
    return d


@case(
    "(x: real[T, K], a: real[K, K]) -> z, best",
    """
    p[k] = 0 where k in 0:K
    best: real[6] = -9
    for t in 0:T:
        p[k] = x[t, k] + logsumexp[j](p[j] + a[j, k])
        best[t % 2] max= p[k] * x[t, k]
    z = logsumexp[k](p[k])""",
)
def chain(x, a):
    p, best = np.zeros(len(a)), np.full(6, -9.0)
    for t in range(len(x)):
        p = x[t] + np.logaddexp.reduce(p[:, None] + a, 0)
        best[t % 2] = max(best[t % 2], (p * x[t]).max())
    return np.logaddexp.reduce(p), best


@case(
    "(z: complex[T], w: complex[N]) -> a, b, y",
    """
    a[i] = w[i]
    b[i] = 1 where i in 0:N
    y[t] = z[t]
    for t in 0:T:
        held[i] = a[i]
        a[i] = b[i]
        b[i] = held[i]
        y[t] = 1j * y[t] * a[t % N]""",
)
def complex_swap(y, a):
    b = np.ones_like(a)
    for t in range(len(y)):
        a, b = b, a
        y[t] = 1j * y[t] * a[t % len(a)]
    return a, b, y


@case(
    "(x: real[T, N], w: real[K]) -> y, s",
    """
    y: real[T, N]
    s: real[T]
    for t in 0:T:
        y[t, pad(i + k)] += w[k] * x[t, i] * cos(y[pad(t - 1), i]) where i in 0:N, k in 0:K
        s[j] += y[t, 0] * x[j, 1] where j in max(0, t - 2):t""",
)
def rows_and_bands(x, w):
    y, s = np.zeros_like(x), np.zeros(len(x))
    for t in range(len(x)):
        y[t] = np.convolve(x[t] * np.cos(y[t - 1] if t else 0), w)[: x.shape[1]]
        s[max(0, t - 2) : t] += y[t, 0] * x[max(0, t - 2) : t, 1]
    return y, s


@case(
    "(x: real[T]) -> y",
    """
    y[i] = x[i]
    for t in 0:T:
        y = damped(y, t)""",
    """kernel damped(x: real[N], n: int) -> y:
    y[i] = x[i]
    for t in 0:n:
        y[t] = cos(y[t] + x[n])""",
)
def called_loop(y):
    for n in range(len(y)):
        y[:n] = np.cos(y[:n] + y[n])
    return y


@case(
    "(x: real[N, N], at: int[K]) -> a, first",
    """
    a[i, j] = x[i, j]
    first = sum[i](a[i, 0]**2)
    a[i, i] = a[i, i] * first
    a[at[1], j] = a[j, 0]
    a[i, j] += sin(a[j, i])
    a[i, 0] = a[i - 1, 0] * a[i, 0] where i in 1:N
    a[pad(N), 0] = 5
    a[i, j] = x[i, j] + 0.5 * a[pad(i - 1), j] where j in 1:3 scan i""",
    at=[0, 2, 1],
)
def assigned_again(x, at):
    a, first = x.copy(), (x[:, 0] ** 2).sum()
    a[np.diag_indices(len(a))] *= first
    a[at[1]] = a[:, 0].copy()
    a = a + np.sin(a.T)
    a[1:, 0] = a[:-1, 0] * a[1:, 0]
    for i in range(len(a)):
        a[i, 1:3] = x[i, 1:3] + (0.5 * a[i - 1, 1:3] if i else 0)
    return a, first
