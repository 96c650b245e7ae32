"""Textbook Gaussian processes in float64 NumPy, and their moments by brute force."""

import itertools

import numpy as np
from scipy import linalg


class Exact:
    """The exact posterior on all of a model's data, at its hyperparameters."""

    def __init__(self, model):
        self.periods, self.limits = model.periods, model.limits
        self.hyper = model.posterior.hyper
        states, actions, after = model.transitions
        self.inputs, self.parts = np.hstack([states, actions]), []
        changes = self.wrap(after - states)
        for k, free in enumerate(model.transitions.free(self.limits.T).T):
            x = self.inputs[free]
            factor = linalg.cholesky(
                self.kernel(k, x, x) + self.hyper.noise[k] ** 2 * np.eye(len(x)), lower=True
            )
            weights = linalg.cho_solve((factor, True), changes[free, k] - self.hyper.offsets[k])
            self.parts.append((x, factor, weights))

    def wrap(self, x):
        turn = np.array([p or 0 for p in self.periods])
        return x - turn * np.round(x / np.where(turn > 0, turn, np.inf))

    def kernel(self, k, x, z):
        total = 0
        for n, (period, length) in enumerate(
            itertools.zip_longest(self.periods, self.hyper.lengths[k])
        ):
            offsets = x[:, n, None] - z[:, n]
            total += ((2 * np.sin(np.pi * offsets / period) if period else offsets) / length) ** 2
        return self.hyper.amplitudes[k] ** 2 * np.exp(-total / 2)

    def __call__(self, states, action):
        """The changes' means and latent variances."""
        x, found = np.hstack([states, np.tile(action, (len(states), 1))]), []
        for k, (inputs, factor, weights) in enumerate(self.parts):
            kernel = self.kernel(k, inputs, x)
            explained = (linalg.solve_triangular(factor, kernel, lower=True) ** 2).sum(0)
            found.append(
                [
                    self.hyper.offsets[k] + weights @ kernel,
                    self.hyper.amplitudes[k] ** 2 - explained,
                ]
            )
        return np.transpose(found, (1, 2, 0))

    def step(self, mean, covariance, action, order=5):
        """The next state's mean and covariance, by a Gauss-Hermite product, then clipped."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        index = np.array(list(itertools.product(range(order), repeat=len(mean))))
        values, axes = np.linalg.eigh(covariance)
        x = mean + nodes[index] @ (axes * np.sqrt(np.maximum(values, 0))).T
        changes, latent = self(x, action)
        weights = (weights / weights.sum())[index].prod(1)
        mean = weights @ (x + changes)
        covariance = np.atleast_2d(np.cov((x + changes).T, aweights=weights, ddof=0))
        covariance += np.diag(weights @ latent)
        z = np.linspace(-7, 7, 2001)
        weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
        for k in np.flatnonzero(np.isfinite(self.limits).any(1)):
            slope = covariance[k] / covariance[k, k] ** 0.5
            line = mean + np.outer(z, slope)
            line[:, k] = line[:, k].clip(*self.limits[k])
            mean = weights @ line
            covariance += np.cov(line.T, aweights=weights, ddof=0) - np.outer(slope, slope)
        return mean, covariance

    def leaves(self, state, actions, horizon):
        """The Gaussians after every sequence."""
        nodes = [(np.asarray(state, float), np.zeros((len(state),) * 2))]
        for _ in range(horizon):
            nodes = [self.step(*node, action) for node in nodes for action in actions]
        return map(np.array, zip(*nodes, strict=True))


def sampled_moments(predict, mean, covariance, count=2**15):
    """Of the next state and the one before, on scrambled Sobol draws of the state."""
    from scipy.stats import qmc

    x = qmc.MultivariateNormalQMC(mean, covariance, rng=0).random(count)
    changes, latent = predict(x)
    joint, dims = np.cov(np.hstack([x, x + changes]).T), len(mean)
    return (x + changes).mean(0), joint[dims:, dims:] + np.diag(latent.mean(0)), joint[:dims, dims:]
