"""Fits a Gaussian process to 2,000 points without forming its covariance. Run `make gaussian_process`.

The likelihood and its gradient need only solves, by conjugate gradients, and two traces, which random probes estimate.
"""

import matplotlib.pyplot as plt
import numpy as np
from covariance import product
from scipy.optimize import minimize


def solve(x, right, length, scale, noise):
    """Conjugate gradients for (K + noise**2 I) u = right, on all columns at once. Also gives their coefficients."""
    solution, residual, direction = np.zeros_like(right), right, right
    error, coefficients = (residual**2).sum(0), []
    goal = 1e-14 * error
    while (error > goal).any():
        image = product(x, x, direction, length, scale) + noise**2 * direction
        step = error / (direction * image).sum(0)
        solution, residual = solution + step * direction, residual - step * image
        previous, error = error, (residual**2).sum(0)
        direction = residual + error / previous * direction
        coefficients.append((step, error / previous))
    return solution, np.transpose(coefficients)


def log_form(coefficients):
    """z' log(A) z / z' z, from the Lanczos matrix that the coefficients of a solve for z spell out."""
    steps, ratios = coefficients
    factor = (np.eye(len(steps)) + np.diag(np.sqrt(ratios[:-1]), -1)) / np.sqrt(steps)
    values, vectors = np.linalg.eigh(factor @ factor.T)
    return vectors[0] ** 2 @ np.log(values)


def loss_and_gradient(logarithms, x, y, probes):
    """With A = K + noise**2 I, the loss is (y' A^-1 y + log det A) / N."""
    length, scale, noise = parameters = np.exp(logarithms)
    solved, coefficients = solve(x, np.column_stack([y, probes]), length, scale, noise)
    loss = y @ solved[:, 0] + (probes**2).sum(0) @ [log_form(one) for one in coefficients[1:]]
    left, right = np.column_stack([-solved[:, 0], solved[:, 1:]]), np.column_stack([solved[:, 0], probes])
    gradients = product.vjp(x, x, right, length, scale, wrt=("length", "scale"))[1](left)
    return loss / len(x), parameters * [*gradients, 2 * noise * (left * right).sum()] / len(x)


def fit(x, y, probes):
    """The length, scale and noise. On average, probes @ probes.T must be the identity."""
    bounds, options = np.log([(0.1, 3), (0.1, 3), (0.1, 1)]), {"gtol": 1e-3, "maxls": 5}
    found = minimize(
        loss_and_gradient, np.log([1.0, 1.0, 0.5]), (x, y, probes), jac=True, bounds=bounds, options=options
    )
    return np.exp(found.x)


def truth(x):
    return np.sin(3 * x[:, 0]) + np.cos(1.3 * x[:, 0])


def observations(count):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.6, 5, (count, 1)) * rng.choice([-1, 1], (count, 1))
    return x, truth(x) + 0.3 * rng.standard_normal(count)


if __name__ == "__main__":
    x, y = observations(2_000)
    length, scale, noise = fit(x, y, np.random.default_rng(1).choice([-1, 1], (len(x), 15)) / np.sqrt(15))
    print(f"length = {length:.2f}, scale = {scale:.2f}, noise = {noise:.2f}")

    grid = np.linspace(-6.5, 6.5, 79)[:, None]
    cross = product(x, grid, np.eye(len(grid)), length, scale)
    weights, _ = solve(x, cross, length, scale, noise)
    mean, deviation = y @ weights, np.sqrt(scale**2 - (cross * weights).sum(0))

    figure, axis = plt.subplots(figsize=(8, 3.2), layout="constrained")
    axis.scatter(x, y, s=3, c="silver", linewidths=0, label="data")
    axis.fill_between(grid[:, 0], mean - 2 * deviation, mean + 2 * deviation, alpha=0.3, label="two deviations")
    axis.plot(grid, mean, label="posterior mean")
    axis.plot(grid, truth(grid), "k:", label="truth")
    figure.legend(ncols=4, loc="outside upper center")
    figure.savefig("gaussian_process.png", dpi=80)
