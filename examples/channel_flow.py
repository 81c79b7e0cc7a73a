"""Lattice-Boltzmann flow past a cylinder, and where more drag would change its wake. Run `make channel_flow`.

One gradient through all 3,000 steps answers that for every cell.
"""

import matplotlib.pyplot as plt
import numpy as np
from lattice import flow

PUSH, TAU = 4e-5, 0.56


def channel(height):
    """Two walls and a cylinder, and a box in its wake."""
    y, x = np.mgrid[:height, : 3 * height] / height
    solid = np.hypot(y - 0.48, x - 0.75) < 0.14
    solid[[0, -1]] = True
    return solid.astype(float), (abs(y - 0.5) < 0.08) & (abs(x - 1.28) < 0.08)


def flow_and_sensitivity(solid, box, steps):
    """The velocity, and the gradient of its mean along the channel within the box."""
    velocity, pullback = flow.vjp(solid, PUSH, TAU, steps, wrt="solid")
    return velocity, pullback(np.stack([0 * box, box / box.sum()])).solid


if __name__ == "__main__":
    solid, box = channel(48)
    velocity, sensitivity = flow_and_sensitivity(solid, box, 3000)
    print(f"the mean flow in the box is {velocity[1][box].mean():.4f} cells per step")

    figure, axes = plt.subplots(1, 2, figsize=(9, 1.9), layout="constrained")
    is_solid, reach = solid > 0, np.quantile(abs(sensitivity), 0.98)
    axes[0].imshow(np.ma.array(np.hypot(*velocity), mask=is_solid))
    along, down = (np.ma.array(part, mask=is_solid) for part in velocity[::-1])
    axes[0].streamplot(*map(np.arange, solid.shape[::-1]), along, down, color="white", linewidth=0.5, density=0.6)
    axes[1].imshow(np.ma.array(sensitivity, mask=is_solid), cmap="RdBu_r", vmin=-reach, vmax=reach)
    for axis, title in zip(axes, ("speed", "gradient of the flow in the box, by each cell's drag"), strict=True):
        axis.contour(box, [0.5], colors="black", linewidths=1)
        axis.set(title=title, xticks=[], yticks=[], facecolor="grey")
    figure.savefig("channel_flow.png", dpi=80)
