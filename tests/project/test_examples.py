"""The kernels of examples/ and their gradients against PyTorch, and the programs that use them."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests import ROOT
from tests.devices import assert_close

EXAMPLES = ROOT / "examples"
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape)


def complex_normal(*shape):
    return normal(*shape) + 1j * normal(*shape)


def attention(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def convolution(x, k, stride, dilation):
    return functional.conv2d(x, k, stride=stride, dilation=dilation)


def max_pool(x, window, stride):
    return functional.max_pool2d(x, window, stride)


def resample(image, row, col):
    grid = torch.stack([col / (image.shape[2] - 1), row / (image.shape[1] - 1)], -1) * 2 - 1
    return functional.grid_sample(image[None], grid[None], align_corners=True)[0]


def csr_product(values, ptr, col, x):
    return torch.stack([values[a:b] @ x[col[a:b]] for a, b in zip(ptr[:-1], ptr[1:], strict=True)])


def edge_softmax(score, dst, nodes):
    entering = dst == torch.arange(nodes)[:, None]
    return torch.where(entering[dst, :, None], score, -torch.inf).softmax(1).diagonal().T


def cross_entropy(logits, label):
    return functional.cross_entropy(logits, label, ignore_index=-1)


def knn(x, y, count):
    return tuple((x[:, None] - y).norm(dim=-1).topk(count, largest=False))


def state_space(u, a, b, c):
    state, outputs = 0, []
    for step in u.unbind(1):
        state = a * state + step.to(b.dtype) @ b.T
        outputs.append((state @ c.T).real)
    return torch.stack(outputs, 1)


def soft_dtw(x, y, gamma):
    costs = {(-1, -1): x.new_zeros(len(x))}
    for i, j in np.ndindex(x.shape[1], y.shape[1]):
        before = torch.stack([costs[at] for at in [(i - 1, j - 1), (i - 1, j), (i, j - 1)] if at in costs])
        costs[i, j] = (x[:, i] - y[:, j]).square().sum(-1) - gamma * (-before / gamma).logsumexp(0)
    return costs[i, j]


def shoot(c, damp, pulse, sources, receivers):
    u = old = c.new_zeros(len(sources), *c.shape)
    spots, traces = torch.zeros_like(u).index_put((torch.arange(len(u)), *sources.T), c.new_ones(())), []
    for strength in pulse:
        wide = functional.pad(u, (1, 1, 1, 1))
        around = wide[:, 2:, 1:-1] + wide[:, :-2, 1:-1] + wide[:, 1:-1, 2:] + wide[:, 1:-1, :-2]
        u, old = 2 * u - old + c**2 * (around - 4 * u) - damp * (u - old) + strength * spots, u
        traces.append(u[:, receivers[:, 0], receivers[:, 1]])
    return torch.stack(traces)


def flow(solid, push, tau, steps):
    moves = torch.cartesian_prod(*[torch.arange(-1.0, 2, dtype=solid.dtype)] * 2)
    weights = (4 / 9 / 4 ** moves.abs().sum(1))[:, None, None]
    f = weights.expand(9, *solid.shape)
    for _ in range(steps):
        f = torch.stack([part.roll(move.int().tolist(), (0, 1)) for part, move in zip(f, moves, strict=True)])
        u = torch.tensordot(moves.T, f, 1) / f.sum(0) + torch.tensor([0, 1])[:, None, None] * tau * push
        speed = torch.tensordot(moves, u, 1)
        settled = weights * f.sum(0) * (1 + 3 * speed + 4.5 * speed**2 - 1.5 * u.square().sum(0))
        f = (1 - solid) * (f + (settled - f) / tau) + solid * f.flip(0)
    return torch.tensordot(moves.T, f, 1) / f.sum(0)


def energy(x, epsilon, sigma):
    inverse = sigma / functional.pdist(x)
    return 4 * epsilon * (inverse**12 - inverse**6).sum()


PARTICLES = 1.2 * np.indices((3, 3, 2)).reshape(3, -1).T + 0.05 * normal(18, 3)
CASES = {
    "attention": (attention, [normal(2, 7, 5), normal(2, 19, 5), normal(2, 19, 3), normal(7, 19) > -0.5]),
    "convolution": (convolution, [normal(2, 3, 12, 19), normal(4, 3, 3, 2), 2, 3]),
    "pooling": (max_pool, [normal(2, 3, 8, 19), 3, 2]),
    "resampling": (resample, [normal(3, 5, 7), 2 + 2 * normal(4, 19), 3 + 3 * normal(4, 19)]),
    "csr": (csr_product, [normal(23), np.array([0, 3, 3, 21, 23]), RNG.integers(0, 6, 23), normal(6, 5)]),
    "edge_softmax": (edge_softmax, [1000 + normal(23, 3), RNG.integers(0, 5, 23), 7]),
    "cross_entropy": (cross_entropy, [normal(5, 19), np.array([3, 18, -1, 0, 3])]),
    "knn": (knn, [normal(7, 3), normal(19, 3), 4]),
    "state_space": (state_space, [normal(2, 9, 3), complex_normal(5) / 2, complex_normal(5, 3), complex_normal(4, 5)]),
    "soft_dtw": (soft_dtw, [normal(3, 5, 2), normal(3, 7, 2), 0.5]),
    "acoustics": (shoot, [normal(4, 5) / 4, normal(4, 5) / 9, normal(6), *RNG.integers(0, 4, (2, 3, 2))]),
    "lattice": (flow, [RNG.random((3, 4)), 0.02, 0.8, 3]),
    "lennard_jones": (energy, [PARTICLES, 0.7, 1.1]),
}


def source_of(name):
    return (EXAMPLES / f"{name}.tk").read_text(encoding="utf-8")


def as_tensor(argument):
    if isinstance(argument, int):
        return argument
    return torch.tensor(np.asarray(argument), requires_grad=np.asarray(argument).dtype.kind in "fc")


@pytest.mark.parametrize("name", CASES)
def test_kernel(backend, name):
    reference, arguments = CASES[name]
    kernel = getattr(backend.load(source_of(name)), reference.__name__)
    tensors = [as_tensor(argument) for argument in arguments]
    expected = reference(*tensors)
    expected = expected if isinstance(expected, tuple) else (expected,)
    names = reference.__code__.co_varnames
    leaves = {names[n]: one for n, one in enumerate(tensors) if getattr(one, "requires_grad", False)}
    cotangent = np.random.default_rng(1).standard_normal(expected[0].shape)
    wanted = torch.autograd.grad(expected[0], list(leaves.values()), torch.tensor(cotangent))

    cotangents = [cotangent] + [None] * (len(expected) - 1)
    results, gradients = backend.pull(kernel, arguments, cotangents, wrt=tuple(leaves))
    for found, tensor in zip([*results, *gradients.values()], [*expected, *wanted], strict=True):
        assert_close(found, tensor.detach().resolve_conj().numpy(), scaled=1e-10)


def test_loss_on_forces(backend):
    """PyTorch cannot differentiate `pdist` twice, so the pairs are spelled out."""
    arguments, observed = [PARTICLES, 0.7, 1.1], normal(18, 3)
    x, epsilon, sigma = tensors = [as_tensor(argument) for argument in arguments]
    first, second = torch.triu_indices(18, 18, 1)
    inverse = sigma / (x[first] - x[second]).norm(dim=1)
    forces = -torch.autograd.grad(4 * epsilon * (inverse**12 - inverse**6).sum(), x, create_graph=True)[0]
    expected = torch.autograd.grad((forces - torch.tensor(observed)).square().sum() / 2, tensors)

    module, placed = backend.load(source_of("lennard_jones")), backend.put((*arguments, observed))
    error = backend.get(module.forces(*placed[:3])) - observed
    energy = backend.load(source_of("lennard_jones").partition("kernel forces")[0], order=2).energy
    for gradients in (module.misfit.grad(*placed)[:3], energy.hvp(placed[:3], (backend.put(-error), None, None))):
        for found, tensor in zip(backend.get(gradients), expected, strict=True):
            assert_close(found, tensor.numpy(), scaled=1e-10)


def test_parallel_make_builds_every_module_and_runs_the_programs(tmp_path):
    generated = [f"{spec.stem}.py" for spec in EXAMPLES.glob("*.tk")]
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*generated))
    make = ["make", "-C", tmp_path, f"PYTHON={sys.executable}", f"TKC={sys.executable} -m tkc"]
    output = subprocess.check_output([*make, "-j8", "all", "first", "fit_forces"], text=True, timeout=600)
    assert "epsilon = 0.700, sigma = 1.100" in output
    assert float(output.split("mean density: ")[1].split()[0]) == pytest.approx(5**-1.5, rel=0.05)
    assert subprocess.run([*make, "--question", "all"], check=False).returncode == 0
