"""Integration on pooled quasi-random points, for any dimension and any covariances.

Scrambled Sobol points are shared out among the actions, and each share is drawn from that action's
Gaussian, slightly widened. Every action's density is evaluated on all the points, weighted by the
inverse of the pool's density, and rescaled to sum to 1. The result is a true discrete channel.
Where outcomes lie far apart, a share of the points is shown only to its action's neighbours.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jempower.channels import own_noise
from jempower.channels.mixture import Mixture
from jempower.channels.neighbours import Neighbours
from jempower.channels.solver import Bounds
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.linalg import UNROLLED_DIMS
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import dot, stored

# The points come in two independent halves. Their differences, in this many stretches of
# actions, measure the error.
STRETCHES = 64
# The error allows for this many standard deviations. With the solver's gap, it covered all of
# several hundred random problems.
DEVIATIONS = 2.7
# Past this, in nats, an outcome may be missing from the very points that should sample it.
MOST_NEGLECTED = 0.05


def widening(dims: int) -> float:
    """The variance of the points over that of the noise.

    Wider points make the integrand vanish at the faces of Sobol's cube, which speeds convergence.
    Past three dimensions that gains nothing.
    """
    return 1.6 if dims <= 3 else 1.0


def sobol(count: int, dims: int, seed: int) -> Float[np.ndarray, "dim point"]:
    """Scrambled Sobol points in the unit cube."""
    from scipy.stats import qmc  # Late, as scipy.stats takes half a second to import.

    return qmc.Sobol(dims, bits=30, rng=seed).random(count).T + 2.0**-31


@functools.lru_cache(maxsize=16)
def _normal_points(count: int, dims: int, seed: int) -> Float[np.ndarray, "dim point"]:
    from scipy.special import ndtri

    halves = [sobol(count // 2, dims, 2 * seed + half) for half in (0, 1)]
    return ndtri(np.concatenate(halves, axis=1)) * math.sqrt(widening(dims))


def log_densities(
    mixture: Mixture, sources: Int[Array, " point"], z: Float[Array, "dim point"], variance: float
) -> tuple[Float[Array, "action point"], Float[Array, "action point"]]:
    """Each action's log density, and that of its Gaussian widened by `variance`.

    A point lies at `z`, in units of its source's noise, from its source's mean. All values at one
    point share a constant, which keeps them from underflowing in many dimensions.
    """
    mixture, centres = stored((mixture, mixture.means[:, sources]))
    shift = 0.5 / variance * (z**2).sum(0)
    factors, periods = mixture.factors, mixture.periods
    moves = z if factors is None else stored(own_noise.draw(factors[sources], z, periods))

    def offsets() -> list[Array]:
        # Differences of means come first: they are exact for the pairs close enough to count.
        axes = zip(centres, mixture.means, moves, strict=True)
        return [(centre - x[:, None]) + move for centre, x, move in axes]

    plain: AnyArray
    wide: AnyArray
    if factors is not None:
        plain, wide = own_noise.exponents(factors, offsets, periods, (1.0, variance))
        volumes = own_noise.log_volumes(factors)
        shift = shift + stored(volumes[sources]) - volumes[:, None]
    elif mixture.images:
        plain, wide = (
            sum(safe_log(mixture.density(k, x, v)) for k, x in enumerate(offsets()))
            for v in (1.0, variance)
        )
    elif mixture.dims > UNROLLED_DIMS and all(p is None for p in periods):
        along = dot(mixture.means.T, z) - (centres * z).sum(0)
        plain = along - 0.5 * (stored(mixture.separations())[:, sources] + (z**2).sum(0))
        wide = plain / variance
    else:
        plain = -0.5 * sum(mixture.along(k, x) ** 2 for k, x in enumerate(offsets()))
        wide = plain / variance
    return shift + plain, shift + wide


class Pooled(NamedTuple):
    """A channel whose row a is `scales[a] * densities[a] * masses`, which is never formed.

    With `rows`, the matrices hold only those rows for each block of points, and are 0 elsewhere.
    """

    densities: Float[Array, "*block action point"]
    times_log: Float[Array, "*block action point"]  # densities * log(densities)
    rows: Int[Array, "block neighbour"] | None
    masses: AnyArray = None  # [*block, point]
    scales: AnyArray = None  # [action]
    mean_log_density: AnyArray = None  # [action]

    def over_actions(self, weights: Array, matrix: Array) -> Float[Array, "*block point"]:
        if self.rows is None:
            return dot(weights, matrix)
        return jax.vmap(dot)(stored(weights[self.rows]), matrix)

    def over_points(self, matrix: Array, values: Array, count: int) -> Float[Array, " action"]:
        if self.rows is None:
            return dot(matrix, values)
        return jax.ops.segment_sum(jax.vmap(dot)(matrix, values).ravel(), self.rows.ravel(), count)

    def log_mixture(self, weights: Array) -> Float[Array, "*block point"]:
        return safe_log(self.over_actions(weights * self.scales, self.densities))

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        terms = self.masses * self.log_mixture(weights)
        expected = self.over_points(self.densities, terms, len(weights))
        return self.mean_log_density - self.scales * expected


class Pool(NamedTuple):
    """`size` points, shared out among a mixture's rows in proportion to `shares`."""

    mixture: Mixture
    size: int
    shares: Float[Array, " action"]
    near: Neighbours | None = None

    @property
    def too_coarse(self) -> AnyArray:
        if self.near is None:
            return False
        return (self.mixture.active & (self.near.neglected > MOST_NEGLECTED)).any()

    def room_for_gap(self, tol: Array) -> Array:
        """None: iterations cost little beside the points."""
        return 0 * tol

    def channel(self, seed: int = 0) -> Pooled:
        mixture, variance = self.mixture, widening(self.mixture.dims)
        # Points are dealt in blocks of a power of two, since each such block is a net of its own.
        blocks = max(128, 2 ** (2 * mixture.rows - 1).bit_length())
        ends = lax.cummax(jnp.where(mixture.active, jnp.cumsum(self.shares), 0))
        counts = jnp.diff(jnp.round(ends / ends[-1] * blocks).astype(int), prepend=0)
        sources = jnp.repeat(jnp.arange(mixture.rows), counts, total_repeat_length=blocks)
        z = _normal_points(self.size, mixture.dims, seed).astype(self.shares.dtype)
        if self.near is None:
            rows, sources = None, jnp.tile(sources.repeat(self.size // (2 * blocks)), 2)
            plain, wide = log_densities(mixture, sources, jnp.asarray(z), variance)
        else:
            rows = self.near.rows[sources]
            z = z.reshape(mixture.dims, 2, blocks, -1).transpose(2, 0, 1, 3)
            z, own = z.reshape(blocks, mixture.dims, -1), jnp.zeros(1, int)
            plain, wide = jax.vmap(lambda r, z: log_densities(mixture.take(r), own, z, variance))(
                rows, z
            )
        densities = jnp.exp(plain)
        found = Pooled(densities, densities * plain, rows)
        wide = densities if variance == 1 else jnp.exp(wide)
        masses = 1 / found.over_actions(counts.astype(z.dtype), wide)
        totals = found.over_points(densities, masses, mixture.rows)
        scales = 1 / jnp.where(mixture.active & (totals > 0), totals, 1)
        means = scales * found.over_points(found.times_log, masses, mixture.rows) + jnp.log(scales)
        return found._replace(masses=masses, scales=scales, mean_log_density=means)

    def refine(self, channel: Pooled, bounds: Bounds, tol: Array) -> tuple[Bounds, Array]:
        """The bounds, and the integration error in them."""
        weights = bounds.distribution
        scaled, log_mixture = weights * channel.scales, channel.log_mixture(weights)
        excess = scaled * (jnp.log(channel.scales) - bounds.divergences)
        # What each point adds to the information, to first order, given that rows are rescaled.
        influence = channel.masses * (
            channel.over_actions(scaled, channel.times_log)
            + channel.over_actions(excess, channel.densities)
            - jnp.exp(log_mixture) * log_mixture
        )
        if self.near is not None:
            halves = np.eye(2, dtype=influence.dtype).repeat(influence.shape[1] // 2, 0)
            influence = jnp.stack([dot(influence, half) for half in halves.T])
        first, second = influence.reshape(2, STRETCHES, -1).sum(2)
        deviation = jnp.linalg.norm(first - second)
        # An overlap so thin that no point fell in it leaves no scatter.
        unseen = 0.1 * jnp.exp(bounds.lower / 2) / (self.size * widening(self.mixture.dims) ** 2)
        unseen += jnp.finfo(weights.dtype).eps * self.size / 500  # What long sums round away.
        unseen += 0 if self.near is None else dot(weights, self.near.neglected)
        unseen += self.mixture.image_error()
        if self.mixture.dims <= 2:
            return bounds, DEVIATIONS * deviation + unseen
        # In more dimensions the points are sparse, and weights that were fitted to them score too
        # high. On fresh points they score too low, by about half as much.
        fresh = jnp.where(self.mixture.active, self.channel(seed=1).divergences(weights), 0)
        shift = 2 / 3 * (dot(weights, fresh) - bounds.lower)
        moved = bounds._replace(lower=bounds.lower + shift, upper=bounds.upper + shift)
        return moved, 0.75 * (DEVIATIONS * deviation + jnp.abs(shift)) + unseen
