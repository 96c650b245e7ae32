"""Integration on a lattice, for shared noise in few dimensions.

Each action's density is sampled on one set of points and rescaled to sum to 1. The result is a
true discrete channel, and it factorises over the axes, so that an iteration is two small matrix
products. A second lattice, half a cell away on every axis, has the opposite leading error: the
mean of the two is the value, and their difference measures the error.
"""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower.channels.arithmetic import column_sums, dot, safe_log
from jempower.channels.mixture import Mixture
from jempower.channels.solver import Bounds
from jempower.results import AnyArray

# With points this many deviations apart, the error estimates below stop being reliable.
COARSEST = 2.0


def margin(tol: AnyArray, dims: int) -> AnyArray:
    """Deviations to cover beyond the outermost means, so that the tails cost a tenth of `tol`."""
    xp = tol.__array_namespace__()
    return xp.sqrt(2 * xp.log(xp.maximum(0.7 * dims / tol, 30.0)))


def spacing(tol: np.ndarray) -> np.ndarray:
    """A distance between points, in deviations, that usually meets `tol`."""
    return np.minimum((-np.log(np.minimum(tol, 0.1) / 3.5) / 9.2) ** -1.5, 1.75)


def _tail_error(reach: Array) -> Array:
    """The worst loss from ending an axis this far out, fitted to evenly spaced Gaussians."""
    return 0.07 * jnp.exp(-0.5 * reach**2)


def _alias_error(step: Array) -> Array:
    """The worst error of one axis with points this far apart, fitted likewise.

    The integrand's poles give the form exp(-c step^(-2/3)).
    """
    u = step ** (-2 / 3)
    return jnp.maximum(12 * jnp.exp(-9.4 * u), 0.5 * jnp.exp(-7.4 * u))


class Separable(NamedTuple):
    """A channel whose row a is the outer product of `first[:, a]` and `rest[:, a]`."""

    first: Float[Array, "x action"]
    rest: Float[Array, "y action"]
    rest_transposed: Float[Array, "action y"]
    entropies: Float[Array, " action"]

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        log_mixture = safe_log(dot(self.first, self.rest_transposed * weights[:, None]))
        expected = dot(_transpose(log_mixture), self.first) * self.rest
        return -self.entropies - column_sums(expected)


def _transpose(x: Array) -> Array:
    # Left to itself, XLA folds this into the next product, which a CPU then runs ten times slower.
    return lax.optimization_barrier(x.T)


class Lattice(NamedTuple):
    """Points that cover a mixture as finely as `shape` allows."""

    mixture: Mixture
    shape: tuple[int, ...]
    middle: Float[Array, " dim"]
    steps: Float[Array, " dim"]
    tail_error: Float[Array, ""]

    @classmethod
    def over(cls, mixture: Mixture, shape: tuple[int, ...], tol: ArrayLike) -> "Lattice":
        low, high = lax.stop_gradient((mixture.means.min(1), mixture.means.max(1)))
        reach = margin(jnp.asarray(tol), mixture.dims)
        periods = jnp.stack([0 * reach if p is None else p for p in mixture.periods])
        lengths = jnp.where(periods > 0, periods, high - low + 2 * reach)
        tails = _tail_error(reach) * (periods == 0).sum()
        return cls(mixture, shape, (low + high) / 2, lengths / np.array(shape), tails)

    @property
    def too_coarse(self) -> Array:
        return self.steps.max() > COARSEST

    def _axis(self, axis: int, second: bool) -> tuple[Array, Array]:
        """Each action's density at the points of one axis, and its log, as [point, action]."""
        mixture, count = self.mixture, self.shape[axis]
        means = mixture.means[axis] - self.middle[axis]

        def offsets(count: int, start: float) -> Array:
            points = (np.arange(count) + start - self.shape[axis] / 2) * self.steps[axis]
            return mixture.along(axis, points[:, None] - means)

        here = offsets(count, 0.75 if second else 0.25)
        if mixture.images:
            density = mixture.density(axis, here)
            return density, safe_log(density)
        # Midway between two points, a Gaussian is their geometric mean times a constant, so both
        # lattices come from one set of exponentials.
        roots = jnp.exp(-0.25 * offsets(count + 1, 0.25) ** 2)
        if second:
            return roots[:-1] * roots[1:], -0.5 * here**2 - self.steps[axis] ** 2 / 8
        return roots[:-1] ** 2, -0.5 * here**2

    def channel(self, second: bool = False) -> Separable:
        """The channel on the first lattice, or on the second."""
        factors, totals, entropies = [], [], []
        for axis in range(len(self.shape)):
            density, log_density = self._axis(axis, second)
            total = jnp.maximum(column_sums(density), 1e-9)
            factors.append(density)
            totals.append(total)
            entropies.append(jnp.log(total) - column_sums(density * log_density) / total)
        first, *others = factors
        rest = 1 / math.prod(totals)[None]
        for factor in others:
            rest = (rest[:, None] * factor).reshape(-1, self.mixture.rows)
        return Separable(first, rest, _transpose(rest), sum(entropies))

    def refine(self, channel: Separable, bounds: Bounds) -> tuple[Bounds, Array]:
        """Bounds corrected by the second lattice, and the integration error left in them."""
        weights = bounds.distribution
        aliasing = (self.channel(second=True).divergences(weights) - bounds.divergences) / 2
        correction = dot(weights, aliasing)
        # The solver has chased this lattice's own error, so it is a little off the true optimum.
        chased = 0.3 * dot(weights, jnp.abs(aliasing - correction))
        # The two lattices share their errors at twice an axis's frequency, and on the diagonals.
        shared = _alias_error(self.steps / 2).sum()
        for a, b in itertools.combinations(self.steps, 2):
            shared += 0.5 * _alias_error(a * b / jnp.hypot(a, b))
        error = chased + shared + self.tail_error + self.mixture.image_error()
        moved = bounds._replace(lower=bounds.lower + correction, upper=bounds.upper + correction)
        return moved, jnp.where(self.too_coarse, jnp.inf, error)
