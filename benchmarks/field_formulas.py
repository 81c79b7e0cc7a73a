"""The kernels of field.tk as a PyTorch or JAX user would write them."""

from __future__ import annotations

from itertools import product
from typing import Any

from benchmarks.main_set import squared_distances
from benchmarks.workload import Array


def laplace(a: Array) -> Array:
    return a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] - 4 * a[1:-1, 1:-1]


def box(a: Array) -> Array:
    rows, columns = a.shape[-2:]
    return sum(a[..., p : rows - 2 + p, q : columns - 2 + q] for p in range(3) for q in range(3))


def biharmonic(xp: Any, u: Array) -> Array:
    return laplace(laplace(u))


def harris(xp: Any, u: Array) -> Array:
    gx, gy = u[1:-1, 2:] - u[1:-1, :-2], u[2:, 1:-1] - u[:-2, 1:-1]
    xx, yy, xy = box(gx * gx), box(gy * gy), box(gx * gy)
    return xx * yy - xy**2 - 0.04 * (xx + yy) ** 2


def unsharp(xp: Any, u: Array, k: Array) -> Array:
    rows, columns = u.shape[1:]
    across: Array = sum(k[q] * u[:, :, q : columns - 6 + q] for q in range(7))
    return 2 * u[:, 3:-3, 3:-3] - sum(k[p] * across[:, p : rows - 6 + p] for p in range(7))


def ssim(xp: Any, a: Array, b: Array) -> Array:
    ma, mb = box(a) / 9, box(b) / 9
    spread, joint = box(a * a) / 9 + box(b * b) / 9 - ma**2 - mb**2, box(a * b) / 9 - ma * mb
    return ((2 * ma * mb + 0.01) * (2 * joint + 0.03) / ((ma**2 + mb**2 + 0.01) * (spread + 0.03))).mean((1, 2))


def total_variation(xp: Any, u: Array) -> Array:
    here = u[:, :-1, :-1]
    return xp.sqrt((u[:, 1:, :-1] - here) ** 2 + (u[:, :-1, 1:] - here) ** 2 + 0.01).sum((1, 2))


def neighbours(xp: Any, u: Array) -> Array:
    return sum(xp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1))


def heat(xp: Any, u: Array, k: Array) -> Array:
    return u + k * (neighbours(xp, u) - 6 * u)


def allen_cahn(xp: Any, u: Array) -> Array:
    return u + 0.1 * (neighbours(xp, u) - 4 * u + u - u**3)


def advect(xp: Any, c: Array, u: Array, v: Array) -> Array:
    dx = xp.where(u > 0, c - xp.roll(c, 1, 0), xp.roll(c, -1, 0) - c)
    dy = xp.where(v > 0, c - xp.roll(c, 1, 1), xp.roll(c, -1, 1) - c)
    return c - 0.1 * (u * dx + v * dy)


def xy_model(xp: Any, a: Array) -> Array:
    return -(xp.cos(a - xp.roll(a, -1, 1)) + xp.cos(a - xp.roll(a, -1, 2))).sum((1, 2))


def lorenz96(xp: Any, x: Array) -> Array:
    return (xp.roll(x, -1, 1) - xp.roll(x, 2, 1)) * xp.roll(x, 1, 1) - x + 8


def lora(xp: Any, x: Array, a: Array, b: Array) -> Array:
    return x @ a.T @ b.T


def bilinear(xp: Any, x: Array, w: Array, z: Array) -> Array:
    return xp.einsum("ni,oij,nj->no", x, w, z)


def spectral_element(xp: Any, u: Array, d: Array) -> Array:
    return xp.einsum("eabc,kc,jb,ia->eijk", u, d, d, d)


def siren(xp: Any, x: Array, a: Array, b: Array, c: Array) -> Array:
    return xp.sin(xp.sin(x @ a.T) @ b.T) @ c


def cp_loss(xp: Any, t: Array, a: Array, b: Array, c: Array) -> Array:
    return ((t - (a[:, None] * b[None]) @ c.T) ** 2).mean()


def factorisation_machine(xp: Any, x: Array, v: Array) -> Array:
    return 0.5 * ((x @ v) ** 2 - x**2 @ v**2).sum(1)


def quadratic_forms(xp: Any, x: Array, a: Array) -> Array:
    return (x[:, :, None] * a * x[:, None]).sum((1, 2))


def springs(xp: Any, x: Array, rest: Array, src: Array, dst: Array) -> Array:
    gap = x[dst] - x[src]
    force = (1 - rest / xp.sqrt((gap**2).sum(1) + 0.01))[:, None] * gap
    return xp.segment_sum(force, src, len(x)) - xp.segment_sum(force, dst, len(x))


def hats(xp: Any, at: Array) -> tuple[Array, tuple[Array, Array]]:
    """The cell below each position, and the weights of that and of the next."""
    below = xp.floor(at)
    return xp.as_index(below), (1 - (at - below), at - below)


def texture(xp: Any, image: Array, at: Array) -> Array:
    cell, weights = hats(xp, at)
    corners = product(range(2), repeat=2)
    return sum((weights[p][:, :1] * weights[q][:, 1:]) * image[cell[:, 0] + p, cell[:, 1] + q] for p, q in corners)


def cloud_in_cell(xp: Any, at: Array, mass: Array) -> Array:
    cell, weights = hats(xp, at)
    shares = xp.concatenate([mass * weights[p][:, 0] * weights[q][:, 1] for p in range(2) for q in range(2)])
    places = xp.concatenate([(cell[:, 0] + p) * 512 + cell[:, 1] + q for p in range(2) for q in range(2)])
    return xp.segment_sum(shares, places, 512 * 512).reshape(512, 512)


def lennard_jones(xp: Any, x: Array, near: Array) -> Array:
    inverse6 = (((x[:, None] - x[near]) ** 2).sum(2) + 0.8) ** -3
    return (inverse6**2 - inverse6).sum(1)


def edge_softmax(xp: Any, score: Array, node: Array, dst: Array) -> Array:
    weight = xp.exp(xp.tanh(score + node[dst]))
    return weight / xp.segment_sum(weight, dst, len(node))[dst]


def ratings(xp: Any, users: Array, items: Array, stars: Array, user: Array, item: Array) -> Array:
    return (((users[user] * items[item]).sum(1) - stars) ** 2).mean()


def mesh_area(xp: Any, x: Array, faces: Array) -> Array:
    a, b, c = (x[faces[:, k]] for k in range(3))
    return 0.5 * xp.sqrt((xp.linalg.cross(b - a, c - a) ** 2).sum(1) + 0.01)


def skinning(xp: Any, x: Array, weight: Array, pose: Array, joint: Array) -> Array:
    blend = (weight[:, :, None, None] * pose[joint]).sum(1)
    return (blend[:, :, :3] * x[:, None]).sum(2) + blend[:, :, 3]


def embed(xp: Any, table: Array, place: Array, token: Array) -> Array:
    return xp.lookup(table, token) * table.shape[1] ** 0.5 + place


def tone_curve(xp: Any, x: Array, knots: Array) -> Array:
    cell, weights = hats(xp, x)
    return weights[0] * xp.lookup(knots, cell) + weights[1] * xp.lookup(knots, cell + 1)


def centroids(xp: Any, x: Array, weight: Array, cluster: Array) -> Array:
    return xp.segment_sum(weight[:, None] * x, cluster, 1000) / (xp.segment_sum(weight, cluster, 1000) + 0.01)[:, None]


def matern(xp: Any, x: Array, z: Array, length: Array, v: Array) -> Array:
    r = xp.sqrt(3 * squared_distances(x / length, z / length) + 1e-6)
    return ((1 + r) * xp.exp(-r)) @ v


def yukawa(xp: Any, x: Array, q: Array, screening: Array) -> Array:
    r = xp.sqrt(squared_distances(x, x) + 0.01)
    return (q[:, None] * q * xp.exp(-screening * r) / r).sum()


def biot_savart(xp: Any, x: Array, z: Array, w: Array) -> Array:
    gap = x[:, None] - z
    turned = xp.linalg.cross(xp.broadcast_to(w, gap.shape), gap)
    return (turned * ((gap**2).sum(2) + 0.1)[..., None] ** -1.5).sum(1)


def mixture(xp: Any, x: Array, centre: Array, width: Array, prior: Array) -> Array:
    return xp.logsumexp(prior - xp.log(width).sum(1) - 0.5 * (((x[:, None] - centre) / width) ** 2).sum(2), 1)


def tsne(xp: Any, x: Array, p: Array) -> Array:
    squares = squared_distances(x, x)
    return (p * xp.log1p(squares)).sum() + xp.log((1 / (1 + squares)).sum())


def mean_shift(xp: Any, x: Array, z: Array) -> Array:
    return xp.softmax(-squared_distances(x, z), 1) @ z


def ranknet(xp: Any, score: Array, label: Array) -> Array:
    return (xp.softplus(score[:, None] - score[:, :, None]) * xp.relu(label[:, :, None] - label[:, None])).sum((1, 2))


def splat(xp: Any, pixel: Array, centre: Array, sharpness: Array, colour: Array) -> Array:
    return xp.exp(-sharpness * squared_distances(pixel, centre)) @ colour


def groupnorm(xp: Any, x: Array, scale: Array, shift: Array) -> Array:
    centred = x - x.mean((2, 3))[:, :, None, None]
    spread = (centred**2).mean((2, 3))[:, :, None, None]
    return xp.silu(centred / xp.sqrt(spread + 1e-5) * scale[..., None] + shift[..., None])


def column_spread(xp: Any, x: Array) -> Array:
    return xp.std(x, 0, correction=0)


def distillation(xp: Any, student: Array, teacher: Array) -> Array:
    ls, lt = xp.log_softmax(student / 2, 1), xp.log_softmax(teacher / 2, 1)
    return (xp.exp(lt) * (lt - ls)).sum(1)


def focal_loss(xp: Any, x: Array, target: Array) -> Array:
    miss = target * xp.sigmoid(-x) + (1 - target) * xp.sigmoid(x)
    return (miss**2 * (xp.softplus(x) - target * x)).mean()


def cosine(xp: Any, a: Array, b: Array) -> Array:
    return (a * b).sum(1) / xp.sqrt((a**2).sum(1) * (b**2).sum(1))


def dice(xp: Any, x: Array, target: Array) -> Array:
    p = xp.softmax(x, 1)
    return 2 * (p * target).sum((0, 2)) / (p + target).sum((0, 2))


def short_conv(xp: Any, x: Array, k: Array, bias: Array) -> Array:
    padded = xp.concatenate([xp.zeros_like(x[:, :3]), x], 1)
    return xp.silu(sum(k[p] * padded[:, p : p + x.shape[1]] for p in range(4)) + bias)


def rotate(xp: Any, q: Array, v: Array) -> Array:
    t = 2 * xp.linalg.cross(q[:, 1:], v)
    return v + q[:, :1] * t + xp.linalg.cross(q[:, 1:], t)


def black_scholes(xp: Any, spot: Array, strike: Array, years: Array, volatility: Array) -> Array:
    def normal_cdf(z: Array) -> Array:
        return (1 + xp.erf(z / 2**0.5)) / 2

    spread = volatility * xp.sqrt(years)
    d = (xp.log(spot / strike) + 0.03 * years) / spread + spread / 2
    return spot * normal_cdf(d) - strike * xp.exp(-0.03 * years) * normal_cdf(d - spread)


def render(xp: Any, density: Array, colour: Array) -> Array:
    depth = density.cumsum(1)
    return ((xp.exp(density - depth) - xp.exp(-depth))[..., None] * colour).sum(1)


def squeeze_excite(xp: Any, x: Array, w: Array) -> Array:
    return xp.sigmoid(x.mean(2) @ w.T)[..., None] * x
