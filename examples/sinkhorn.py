"""Optimal transport between two clouds of 20,000 points, in PyTorch. Run `make sinkhorn`."""

import matplotlib.pyplot as plt
import torch
from transport import potential


def solve(x, y, blur, steps):
    """The potentials of Sinkhorn's iteration. The blur shrinks to its final value, which speeds it up."""
    f, g = x.new_zeros(len(x)), y.new_zeros(len(y))
    with torch.no_grad():
        for step in range(steps):
            now = max(blur, 0.85**step)
            f = potential(x, y, g, now)
            g = potential(y, x, f, now)
    return f, g


def destinations(x, y, g, blur):
    """Where each point's mass goes on average: one step down the gradient of its potential."""
    x = x.detach().requires_grad_()
    potential(x, y, g, blur).sum().backward()
    return x.detach() - x.grad


def clouds(count):
    """A square, and a spiral."""
    torch.manual_seed(0)
    turn = 11 * torch.rand(count).sqrt()
    spiral = turn[:, None] / 11 * torch.stack([turn.cos(), turn.sin()], 1) + 0.04 * torch.randn(count, 2)
    return 2 * torch.rand(count, 2) - 1, spiral


if __name__ == "__main__":
    x, y = (cloud.to("cuda" if torch.cuda.is_available() else "cpu") for cloud in clouds(20_000))
    f, g = solve(x, y, blur=0.03, steps=40)
    print(f"transport cost: {f.mean() + g.mean():.4f}")
    x, y, moved = x.cpu(), y.cpu(), destinations(x, y, g, blur=0.03).cpu()

    figure, axes = plt.subplots(1, 3, figsize=(9, 3.4), layout="constrained", sharex=True, sharey=True)
    hue = x[:, 1].atan2(x[:, 0])
    panels = {"source": (x, hue), "source, transported": (moved, hue), "target": (y, "gray")}
    for axis, (title, (points, colour)) in zip(axes, panels.items(), strict=True):
        axis.scatter(*points.T, s=2, c=colour, linewidths=0, cmap="hsv" if colour is hue else None)
        axis.set(title=title, aspect="equal")
    figure.savefig("sinkhorn.png", dpi=64)
