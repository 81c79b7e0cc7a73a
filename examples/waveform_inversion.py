"""Finds the speed of sound inside a ring of microphones from what they hear. Run `make waveform_inversion`.

Each gradient goes back through every step of the wave equation, and keeps only a few of them in memory.
"""

import matplotlib.pyplot as plt
import numpy as np
from acoustics import shoot
from scipy.optimize import minimize

BACKGROUND = 0.5  # cells per step


def ring(size, count):
    angles = 2 * np.pi * np.arange(count) / count
    return np.rint(size / 2 + 0.36 * size * np.column_stack([np.cos(angles), np.sin(angles)])).astype(int)


def survey(size):
    """All arguments of `shoot` but the speed: a rim that absorbs, a Ricker pulse, 6 sources and 48 receivers."""
    edge = np.minimum(np.arange(size), np.arange(size)[::-1]) / (0.12 * size)
    damp = 0.4 * np.clip(1 - np.minimum.outer(edge, edge), 0, 1) ** 2
    phase = (np.pi * (np.arange(3 * size) - 24) / 20) ** 2
    return damp, (1 - 2 * phase) * np.exp(-phase), ring(size, 6), ring(size, 48)


def true_speed(size):
    y, x = np.mgrid[:size, :size] / size
    disc, bar = np.hypot(y - 0.4, x - 0.4) < 0.1, (abs(y - 0.62) < 0.05) & (abs(x - 0.52) < 0.18)
    return BACKGROUND * (1 + 0.08 * disc - 0.08 * bar)


def invert(heard, arguments, evaluations):
    """The speed that explains the recordings, and the misfit of each attempt."""
    size, misfits = len(arguments[0]), []
    inside = np.hypot(*(np.mgrid[:size, :size] / size - 0.5)) < 0.31  # near a source, the gradient dwarfs the rest

    def speed(change):
        whole = np.full((size, size), BACKGROUND)
        whole[inside] += change / 10
        return whole

    def misfit_and_gradient(change):
        traces, pullback = shoot.vjp(speed(change), *arguments, wrt="c")
        misfits.append(((traces - heard) ** 2).sum() / 2)
        return misfits[-1], pullback(traces - heard).c[inside] / 10

    start, options = np.zeros(inside.sum()), {"maxfun": evaluations, "ftol": 0, "gtol": 0}
    found = minimize(misfit_and_gradient, start, jac=True, bounds=[(-1, 1)] * len(start), options=options)
    return speed(found.x), misfits


if __name__ == "__main__":
    arguments, truth = survey(96), true_speed(96)
    found, misfits = invert(shoot(truth, *arguments), arguments, 30)
    print(f"the misfit fell from {misfits[0]:.3g} to {misfits[-1]:.3g}")

    figure, axes = plt.subplots(1, 3, figsize=(8, 2.8), layout="constrained")
    for axis, speed, title in zip(axes, (truth, found), ("true speed", "found"), strict=False):
        axis.imshow(speed / BACKGROUND, cmap="RdBu_r", vmin=0.89, vmax=1.11)
        axis.plot(*arguments[3].T[::-1], "k.", markersize=4)
        axis.plot(*arguments[2].T[::-1], "*", color="darkorange")
        axis.set(title=title, xticks=[], yticks=[])
    axes[2].semilogy(misfits)
    axes[2].set(title="misfit", xlabel="evaluation")
    figure.savefig("waveform_inversion.png", dpi=80)
