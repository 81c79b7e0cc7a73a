"""A kernel sum over 400 million pairs of points, and its gradients. Run `make first`."""

import gauss
import numpy as np

rng = np.random.default_rng(0)
x, y = rng.standard_normal((2, 20_000, 3), np.float32)
v = np.full(20_000, 1 / 20_000, np.float32)

density, gradients = gauss.gauss.value_and_grad(x, y, v)
print(f"mean density: {density.mean():.4f} (in the limit {5**-1.5:.4f})")
print("gradients:", ", ".join(f"{name} {one.shape}" for name, one in gradients._asdict().items()))
