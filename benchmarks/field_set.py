"""The inputs and sizes of the field set, on which the cost models are fitted and tested."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks import field_formulas as f
from benchmarks.main_set import clouds
from benchmarks.workload import Input, Workload, integers, positive, real, uniform

Sizes = tuple[int, ...]


def case(
    formula: Callable[..., Any], inputs: Callable[..., list[Input]], *sizes: Sizes, stalls: bool = False
) -> Workload:
    """The sizes are those for a quick check of the values, for a CPU and for a GPU."""
    small, cpu, cuda = sizes
    return Workload(formula, inputs, cpu, cuda, stalls=("xla",) * stalls, source="field.tk", small=small)


def arrays(count: int) -> Callable[..., list[Input]]:
    return lambda *shape: [real(*shape)] * count


def weights(*shape: int) -> Input:
    return Input("real", shape, scale=shape[-1] ** -0.5)


def cp_inputs(i: int, j: int, k: int, r: int) -> list[Input]:
    return [real(i, j, k), real(i, r), real(j, r), real(k, r)]


def spring_inputs(n: int, e: int) -> list[Input]:
    return [real(n, 3), positive(e), integers(0, n, e), integers(0, n, e)]


def rating_inputs(u: int, i: int, d: int, e: int) -> list[Input]:
    return [real(u, d), real(i, d), real(e), integers(0, u, e), integers(0, i, e)]


def skin_inputs(n: int, j: int) -> list[Input]:
    return [real(n, 3), uniform(0, 1, n, 4), real(j, 3, 4), integers(0, j, n, 4)]


def embed_inputs(v: int, d: int, b: int, t: int) -> list[Input]:
    return [real(v, d), real(t, d), integers(0, v, b, t)]


def matern_inputs(n: int, m: int, d: int, c: int) -> list[Input]:
    return [*clouds(n, m, d), positive(d), real(m, c)]


def mixture_inputs(n: int, k: int, d: int) -> list[Input]:
    return [*clouds(n, k, d), positive(k, d), real(k)]


def group_inputs(b: int, g: int, c: int, s: int) -> list[Input]:
    return [real(b, g, c, s), real(g, c), real(g, c)]


def scored(*shape: int) -> list[Input]:
    return [real(*shape), uniform(0, 1, *shape)]


_WORKLOADS = [
    case(f.biharmonic, arrays(1), (9, 21), (1500, 2000), (6000, 8000)),
    case(f.harris, arrays(1), (9, 21), (1080, 1920), (4320, 7680)),
    case(f.unsharp, lambda *s: [real(*s), real(7)], (2, 9, 21), (3, 720, 1280), (12, 1440, 2560)),
    case(f.ssim, lambda *s: [uniform(0, 1, *s)] * 2, (2, 9, 21), (24, 256, 256), (96, 512, 512)),
    case(f.total_variation, arrays(1), (2, 9, 21), (48, 256, 256), (192, 512, 512)),
    case(f.heat, arrays(2), (3, 5, 19), (128, 128, 128), (320, 320, 320)),
    case(f.allen_cahn, arrays(1), (5, 19), (2000, 2000), (7000, 7000)),
    case(f.advect, arrays(3), (5, 19), (1024, 2048), (4096, 8192)),
    case(f.xy_model, arrays(1), (2, 5, 19), (512, 64, 64), (8192, 64, 64)),
    case(f.lorenz96, arrays(1), (5, 19), (100_000, 40), (1_200_000, 40)),
    case(f.lora, lambda b, i, r: [real(b, i), real(r, i), real(i, r)], (7, 19, 3), (2048, 1024, 8), (16384, 4096, 16)),
    case(
        f.bilinear, lambda b, i, o: [real(b, i), real(o, i, i), real(b, i)], (7, 5, 3), (4096, 32, 16), (65536, 64, 16)
    ),
    case(f.spectral_element, lambda e: [real(e, 8, 8, 8), real(8, 8)], (2,), (4000,), (64_000,)),
    case(f.siren, lambda n, h: [real(n, 3), real(h, 3), weights(h, h), real(h)], (19, 5), (16384, 64), (2**19, 64)),
    case(f.cp_loss, cp_inputs, (3, 5, 7, 2), (100, 120, 150, 10), (300, 320, 400, 10)),
    case(
        f.factorisation_machine,
        lambda b, n, k: [real(b, n), weights(n, k)],
        (7, 19, 3),
        (8192, 400, 8),
        (2**17, 400, 8),
    ),
    case(f.quadratic_forms, lambda b, d: [real(b, d), real(b, d, d)], (19, 3), (100_000, 6), (1_500_000, 6)),
    case(f.springs, spring_inputs, (7, 19), (50_000, 300_000), (1_000_000, 6_000_000)),
    case(f.texture, lambda h, n: [real(h, h, 3), uniform(0, h - 2, n, 2)], (7, 19), (512, 300_000), (2048, 4_000_000)),
    case(f.cloud_in_cell, lambda n: [uniform(0, 510, n, 2), real(n)], (19,), (500_000,), (8_000_000,)),
    case(f.lennard_jones, lambda n, k: [real(n, 3), integers(0, n, n, k)], (7, 5), (20_000, 40), (250_000, 64)),
    case(
        f.edge_softmax,
        lambda n, e, h: [real(e, h), real(n, h), integers(0, n, e)],
        (7, 19, 2),
        (20_000, 300_000, 4),
        (400_000, 6_000_000, 4),
    ),
    case(f.ratings, rating_inputs, (7, 5, 3, 19), (20_000, 5000, 16, 200_000), (500_000, 50_000, 16, 4_000_000)),
    case(f.mesh_area, lambda n: [real(n, 3), integers(0, n, 2 * n, 3)], (19,), (100_000,), (2_000_000,)),
    case(f.skinning, skin_inputs, (19, 5), (100_000, 52), (2_000_000, 52)),
    case(f.embed, embed_inputs, (7, 5, 2, 9), (8000, 256, 16, 512), (50_000, 768, 32, 2048)),
    case(f.tone_curve, lambda n, k: [uniform(0, k - 2, n), real(k)], (19, 7), (2_000_000, 33), (32_000_000, 33)),
    case(
        f.centroids, lambda n, d: [real(n, d), positive(n), integers(0, 1000, n)], (19, 3), (400_000, 8), (6_000_000, 8)
    ),
    case(f.matern, matern_inputs, (7, 19, 3, 2), (2000, 2000, 4, 5), (12_000, 12_000, 4, 5), stalls=True),
    case(f.yukawa, lambda n: [real(n, 3), real(n), positive(1)], (19,), (2500,), (16_000,), stalls=True),
    case(
        f.biot_savart, lambda n, m: [*clouds(n, m, 3), real(m, 3)], (7, 19), (1500, 2000), (10_000, 12_000), stalls=True
    ),
    case(f.mixture, mixture_inputs, (19, 5, 3), (20_000, 32, 10), (500_000, 64, 10)),
    case(f.tsne, lambda n: [real(n, 2), uniform(0, 1, n, n)], (19,), (2000,), (8000,), stalls=True),
    case(f.mean_shift, clouds, (7, 19, 3), (2000, 2000, 5), (12_000, 12_000, 5), stalls=True),
    case(f.ranknet, arrays(2), (3, 19), (256, 100), (8192, 120)),
    case(
        f.splat,
        lambda p, g: [*clouds(p, g, 2), positive(g), real(g, 3)],
        (19, 7),
        (16384, 256),
        (2**18, 1024),
        stalls=True,
    ),
    case(f.groupnorm, group_inputs, (2, 3, 2, 19), (8, 32, 8, 1024), (32, 32, 10, 4096)),
    case(f.column_spread, arrays(1), (19, 5), (40_000, 256), (400_000, 256)),
    case(f.distillation, arrays(2), (3, 19), (256, 8000), (2048, 32_000)),
    case(f.focal_loss, scored, (3, 19), (25_000, 80), (500_000, 80)),
    case(f.cosine, arrays(2), (3, 19), (8192, 384), (100_000, 384)),
    case(f.dice, scored, (2, 3, 19), (4, 5, 2**17), (8, 5, 2**20)),
    case(
        f.short_conv, lambda b, t, d: [real(b, t, d), real(4, d), real(d)], (2, 7, 5), (4, 1024, 512), (8, 2048, 3072)
    ),
    case(f.rotate, lambda n: [real(n, 4), real(n, 3)], (19,), (500_000,), (10_000_000,)),
    case(f.black_scholes, lambda n: [positive(n)] * 4, (19,), (1_000_000,), (20_000_000,)),
    case(f.render, lambda r, s: [uniform(0, 0.05, r, s), real(r, s, 3)], (3, 19), (8192, 96), (2**17, 128)),
    case(f.squeeze_excite, lambda b, c, s: [real(b, c, s), weights(c, c)], (2, 3, 19), (32, 128, 784), (256, 256, 784)),
]
FIELD = {workload.kernel: workload for workload in _WORKLOADS}
