"""Recovers the parameters of a Lennard-Jones potential from forces alone. Run `make fit_forces`."""

import numpy as np
from lennard_jones import forces, misfit
from scipy.optimize import minimize


def loss_and_gradient(parameters, x, observed):
    loss, gradient = misfit.value_and_grad(x, *parameters, observed, wrt=("epsilon", "sigma"))
    return loss, np.array([gradient.epsilon, gradient.sigma])


if __name__ == "__main__":
    lattice = 1.3 * np.indices((5, 5, 5)).reshape(3, -1).T
    x = lattice + 0.05 * np.random.default_rng(0).standard_normal(lattice.shape)
    fit = minimize(loss_and_gradient, [1.0, 1.0], (x, forces(x, 0.7, 1.1)), jac=True, bounds=[(0.1, 2), (0.8, 1.3)])
    print("epsilon = {:.3f}, sigma = {:.3f}".format(*fit.x))
