"""Integration on a lattice, in few dimensions.

Each action's density is sampled on one set of points and rescaled to sum to 1. The result is a
true discrete channel. With shared noise it factorises over the axes, so that an iteration is two
small matrix products. A second lattice, half a cell away on every axis, has the opposite leading
error: the mean of the two is the value, and their difference measures the error.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower.channels import own_noise
from jempower.channels.mixture import Mixture
from jempower.channels.solver import Bounds, Channel
from jempower.checks import is_traced
from jempower.numerics.arithmetic import quick_exp, quick_log, safe_log
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import at_least, column_sums, dot, stored
from jempower.runtime import devices

# With points this many deviations apart, the error estimates below stop being reliable.
COARSEST = 2.0
# Ending an axis r deviations out loses at most this times exp(-r^2 / 2), as measured on rows of
# evenly spaced Gaussians.
TAIL_ERROR, TAILS = 0.07, 4.0
# The points of an axis that are taken at once, where their number is not known at compile time.
STRETCH = 16


def stretches(points: AnyArray, length: int = STRETCH) -> Array:
    """As many as hold these points."""
    return lax.div(jnp.int32(points) + (length - 1), jnp.int32(length))


def spacing(tol: AnyArray, xp: Any = np) -> AnyArray:
    """A distance between points, in deviations, that usually meets `tol`."""
    return xp.minimum((-xp.log(xp.minimum(tol, 0.1) / 3.5) / 9.2) ** -1.5, 1.9)


def alias_error(step: Array) -> Array:
    """The worst error of one axis with points this far apart, measured likewise.

    The integrand's poles give the form exp(-c step^(-2/3)).
    """
    u = step ** (-2 / 3)
    return jnp.maximum(12 * jnp.exp(-9.4 * u), 0.5 * jnp.exp(-7.4 * u))


def expected_log(left: Array, right: Array, columns: Array, rows: Array) -> Array:
    """For each action, the mean of log(left @ right) under its densities along the two axes."""
    return column_sums(dot(quick_log(dot(left, right)), columns) * rows)


class Separable(NamedTuple):
    """A channel whose row a is the outer product of `first[:, a]` and `rest[:, a]`."""

    first: Float[Array, "x action"]
    first_transposed: Float[Array, "action x"]
    rest: Float[Array, "y action"]
    entropies: Float[Array, " action"]

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        factors = self.rest * weights, self.first_transposed
        return -self.entropies - expected_log(*factors, self.first, self.rest)


class Dense(NamedTuple):
    """A channel whose row a is `scales[a] * densities[a]`."""

    densities: Float[Array, "action point"]
    scales: Float[Array, " action"]
    entropies: Float[Array, " action"]

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        log_mixture = quick_log(dot(weights * self.scales, self.densities))
        return -self.entropies - self.scales * dot(self.densities, log_mixture)


def normalised(sums: Sequence[Sequence[Array]]) -> tuple[Array, Array]:
    """Each row's scale to a sum of 1, and its entropy, from each axis's sums of f and f ln f."""
    totals = [jnp.maximum(total, 1e-9) for total, _ in sums]
    entropies = [jnp.log(total) - x / total for total, (_, x) in zip(totals, sums, strict=True)]
    return 1 / functools.reduce(jnp.multiply, totals), functools.reduce(jnp.add, entropies)


def half_lengths(mixture: Mixture) -> Float[Array, "2 dim"]:
    """Of the boxes about 0 that hold the means, and `TAILS` deviations about each."""
    if mixture.factors is None:
        return lax.stop_gradient(jnp.abs(mixture.means).max(1)) + np.array([[0], [TAILS]])
    boxes = (own_noise.extent(mixture.means, mixture.factors, x) for x in (0, TAILS))
    return jnp.stack([jnp.maximum(high, -low) for high, low in boxes])


class Cover(NamedTuple):
    """The box about 0 that a lattice must fill, in deviations of the noise."""

    lengths: Float[Array, "*batch dim"]
    error: Float[Array, "*batch"]  # from the tails outside it

    @classmethod
    def of(cls, halves: Any, turns: Any, tol: Any, xp: Any = jnp) -> "Cover":
        """From `half_lengths` and `Mixture.turns`."""
        # Far enough beyond the outermost means that the tails cost a tenth of tol.
        margin = xp.sqrt(2 * xp.log(xp.maximum(10 * TAIL_ERROR * turns.shape[-1] / tol, 20.0)))
        inner, outer = halves[..., 0, :], halves[..., 1, :]
        lengths = xp.where(turns > 0, turns, 2 * (inner + (outer - inner) * (margin / TAILS)))
        return cls(lengths, TAIL_ERROR * xp.exp(-0.5 * margin**2) * (turns == 0).sum(-1))


class Lattice(NamedTuple):
    """Points that fill a cover as finely as `shape` allows."""

    mixture: Mixture
    shape: tuple[int, ...]
    steps: Float[Array, " dim"]
    blind_error: Float[Array, ""]  # what both lattices miss
    likely_error: Float[Array, ""]  # of one lattice, once the solver has fitted its weights to it
    # Square roots of the densities along each axis. Midway between two points, a Gaussian is their
    # geometric mean times a constant, so both lattices come from this one set of exponentials.
    roots: tuple[Float[Array, "point action"], ...] = ()

    @classmethod
    def over(cls, mixture: Mixture, cover: Cover, shape: tuple[int, ...]) -> "Lattice":
        steps, dims = cover.lengths / jnp.array(shape), len(shape)
        # Each lattice errs at an axis's own frequency. The two together err at twice it, and on
        # the diagonals.
        waves = [*np.eye(dims), *(2 * np.eye(dims))]
        waves += [a + b for a, b in itertools.combinations(np.eye(dims), 2)]
        errors = alias_error(lax.rsqrt((np.array(waves) ** 2 / steps**2).sum(1)))
        shares = np.repeat([[0, 1, 0.5], [0.07, 0, 0]], [dims, dims, len(waves) - 2 * dims], axis=1)
        blind, likely = (shares * errors).sum(1)
        lattice = cls(mixture, shape, steps, cover.error + mixture.image_error() + blind, likely)
        if mixture.images or not mixture.shared or devices.in_lockstep() or is_traced(shape):
            return lattice
        roots = [
            jnp.exp(-0.25 * lattice._offsets(k, n + 1, False) ** 2) for k, n in enumerate(shape)
        ]
        return lattice._replace(roots=stored(tuple(roots)))

    @property
    def too_coarse(self) -> Array:
        return self.steps.max() > COARSEST

    def room_for_gap(self, tol: Array) -> Array:
        """What will probably be left of `tol` after the integration error."""
        return 0.97 * tol - self.blind_error - self.likely_error

    def position(self, axis: int, index: AnyArray, second: bool) -> Array:
        """Of the points with these numbers along one axis, on the first lattice or the second."""
        return self.steps[axis] * (index + ((0.75 if second else 0.25) - self.shape[axis] / 2))

    def _offsets(self, axis: int, count: int, second: bool) -> Float[Array, "point action"]:
        points = self.position(axis, np.arange(count), second)
        return self.mixture.along(axis, points[:, None] - self.mixture.means[axis])

    def _dense(self, factors: Array, second: bool) -> Dense:
        axes = [self.position(k, np.arange(n), second) for k, n in enumerate(self.shape)]
        points = stored([x.ravel() for x in jnp.meshgrid(*axes, indexing="ij")])

        def offsets() -> list[Array]:
            return [x - mean[:, None] for x, mean in zip(points, self.mixture.means, strict=True)]

        (logs,) = own_noise.exponents(factors, offsets, self.mixture.periods, (1.0,))
        logs = at_least(logs, -40.0)  # A row that misses every point must not sum to 0.
        densities, ones = quick_exp(logs), jnp.ones_like(points[0])
        scales = 1 / dot(densities, ones)
        return Dense(densities, scales, -jnp.log(scales) - scales * dot(densities * logs, ones))

    def densities(self, axis: int, offsets: Array) -> tuple[Array, Array]:
        """The shared noise's density at these offsets along one axis, and its log."""
        if not self.mixture.images:
            return quick_exp(-0.5 * offsets**2), -0.5 * offsets**2
        density = self.mixture.density(axis, offsets)
        return density, safe_log(density)

    def _axis(self, axis: int, second: bool) -> tuple[Array, Array]:
        """Each action's density at the points of one axis, and its log, as [point, action]."""
        offsets = self._offsets(axis, self.shape[axis], second)
        if not self.roots:
            return self.densities(axis, offsets)
        roots = self.roots[axis]
        if second:
            return roots[:-1] * roots[1:], -0.5 * offsets**2 - self.steps[axis] ** 2 / 8
        return roots[:-1] ** 2, -0.5 * offsets**2

    def channel(self, second: bool = False) -> Separable | Dense:
        """The channel on the first lattice, or on the second."""
        if self.mixture.factors is not None:
            return self._dense(self.mixture.factors, second)
        axes = [self._axis(k, second) for k in range(len(self.shape))]
        scales, entropies = normalised([(column_sums(x), column_sums(x * log)) for x, log in axes])
        first, *others = (density for density, _ in axes)
        rest = scales[None]
        for factor in others:
            rest = (rest[:, None] * factor).reshape(-1, self.mixture.rows)
        return Separable(first, stored(first.T), rest, entropies)

    def refine(
        self, channel: Separable | Dense, bounds: Bounds, tol: Array
    ) -> tuple[Bounds, Array]:
        return self.corrected(bounds, self.channel(second=True))

    def corrected(self, bounds: Bounds, second: Channel) -> tuple[Bounds, Array]:
        """Bounds corrected by the second lattice, and the integration error left in them."""
        weights = bounds.distribution
        aliasing = (second.divergences(weights) - bounds.divergences) / 2
        correction = dot(weights, aliasing)
        # The weights are fitted to this lattice's own error, so they are a little off the best.
        misfit = 0.3 * dot(weights, jnp.abs(aliasing - correction))
        error = misfit + self.blind_error
        moved = bounds._replace(lower=bounds.lower + correction, upper=bounds.upper + correction)
        return moved, error
