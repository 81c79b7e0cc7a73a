"""Recovers the parameters of a Lennard-Jones potential from forces alone. Run `make fit_forces`."""

import lennard_jones
import numpy as np
from scipy.optimize import minimize


def forces(x, epsilon, sigma):
    return -lennard_jones.energy.grad(x, epsilon, sigma, wrt="x").x


def loss_and_gradient(parameters, x, observed):
    """Half the squared error of the forces. Its gradient is a product with the energy's Hessian."""
    error = forces(x, *parameters) - observed
    gradient = lennard_jones.energy.hvp((x, *parameters), (-error, None, None))
    return (error**2).sum() / 2, np.array([gradient.epsilon, gradient.sigma])


if __name__ == "__main__":
    lattice = 1.3 * np.indices((5, 5, 5)).reshape(3, -1).T
    x = lattice + 0.05 * np.random.default_rng(0).standard_normal(lattice.shape)
    fit = minimize(loss_and_gradient, [1.0, 1.0], (x, forces(x, 0.7, 1.1)), jac=True, bounds=[(0.1, 2), (0.8, 1.3)])
    print("epsilon = {:.3f}, sigma = {:.3f}".format(*fit.x))
