"""Integration on common points: the same draws of the noise about every mean. The noise is shared.

With means m and noise z, action a's divergence is the mean over z of
    z.m[a] - log sum_b p[b] exp(-|m[a] - m[b]|^2 / 2) exp(z.m[b]),
so that one product of an [action, action] matrix with an [action, point] one gives them all, in any
number of dimensions. The weights are found on one set of points, and scored on others.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jempower.channels.mixture import Mixture
from jempower.channels.point_sets import normal_sets
from jempower.channels.solver import Bounds
from jempower.numerics.arithmetic import quick_exp, quick_log
from jempower.numerics.xla import at_least, dot, stored
from jempower.runtime import devices

# With a mean farther than this from the centre, in deviations, exp(z.m) leaves float32's range.
RADIUS = 16.0
# The weights are scored on at least and at most so many independent sets.
SETS, MOST_SETS = 8, 32
# A divergence that is off by e leaves the weights about this times e^2 / 2 nats short of the best.
FLATNESS = 4.0
# On one set, a row's divergence is off by about this over the root of its size.
ROW_ERROR = 0.15


def radius(mixture: Mixture) -> Float[Array, ""]:
    """Of the means. It is infinite if they go round an angle, where the sum does not factorise."""
    farthest = jnp.sqrt((lax.stop_gradient(mixture.means) ** 2 * mixture.active).sum(0).max())
    return jnp.where(mixture.turns.any(), jnp.inf, farthest)


class Factorised(NamedTuple):
    """The sums of the formula above on one set of points, whose mean is 0."""

    kernel: Float[Array, "action action"]
    tilts: Float[Array, "action point"]  # exp(z.m)
    masses: Float[Array, " point"]

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        return -dot(quick_log(dot(self.kernel * weights, self.tilts)), self.masses)


class Common(NamedTuple):
    mixture: Mixture
    size: int

    @property
    def too_coarse(self) -> Array:
        return radius(self.mixture) > RADIUS

    def room_for_gap(self, tol: Array) -> Array:
        return 0.15 * tol

    def _on(self, kernel: Array, number: Array | int) -> Factorised:
        sets = normal_sets(MOST_SETS + 1, self.size, self.mixture.dims)
        z, masses = (jnp.asarray(x, kernel.dtype)[number] for x in sets)
        exponents = dot(self.mixture.means.T * self.mixture.active[:, None], z)
        return Factorised(kernel, quick_exp(-at_least(-exponents, -80.0)), masses)

    def channel(self) -> Factorised:
        return self._on(stored(jnp.exp(-0.5 * self.mixture.separations())), MOST_SETS)

    def refine(self, channel: Factorised, bounds: Bounds, tol: Array) -> tuple[Bounds, Array]:
        """As `_scored`. Where half the rows hold most of the weight, only those are scored."""
        if self.mixture.rows < 64 or devices.in_lockstep():
            return self._scored(channel, bounds, tol)
        weights, rows = lax.top_k(bounds.distribution, self.mixture.rows // 2)
        # The rest's share of the correction is left unmade. It is counted as an error.
        neglect = ROW_ERROR * (1 - weights.sum()).clip(0) / self.size**0.5

        def heaviest() -> tuple[Bounds, Array]:
            part, shares = stored((self.mixture.take(rows), weights / weights.sum()))
            few = self._replace(mixture=part)
            fitted = jnp.where(part.active, (own := few.channel()).divergences(shares), 0)
            before = dot(shares, fitted)
            after, error = few._scored(
                own, Bounds(before, before + bounds.gap, shares, fitted), tol - neglect
            )
            shift = after.lower - before
            return bounds._replace(
                lower=bounds.lower + shift, upper=bounds.upper + shift
            ), error + neglect

        return lax.cond(neglect < tol / 4, heaviest, lambda: self._scored(channel, bounds, tol))

    def _scored(self, channel: Factorised, bounds: Bounds, tol: Array) -> tuple[Bounds, Array]:
        """The bounds by fresh sets of points, as many as `tol` needs, and the error left."""
        weights = bounds.distribution
        fitted = jnp.where(self.mixture.active, bounds.divergences - bounds.lower, 0)

        def add(number: Array, sums: tuple) -> tuple:
            excess = self._on(channel.kernel, number).divergences(weights) - bounds.lower
            excess = jnp.where(self.mixture.active, excess, 0)
            return sums[0] + excess, sums[1] + dot(weights, excess) ** 2

        def more(carry: tuple) -> tuple:
            count = jnp.maximum(carry[0] + SETS // 2, SETS)
            sums = lax.fori_loop(carry[0], count, add, carry[1])
            shift = dot(weights, sums[0]) / count
            variance = jnp.maximum(sums[1] / count - shift**2, 0) / (count - 1)
            # Student's t at 99.5%, and an allowance for overlaps so thin that no point met them.
            scatter = (2.8 + 8 / count) * jnp.sqrt(variance) + 1.5 / (count * self.size)
            tilted = jnp.exp(jnp.minimum(FLATNESS * (sums[0] / count - shift - fitted), 50))
            misfit = jnp.log(dot(weights, tilted)) / FLATNESS
            return count, sums, shift, scatter + jnp.abs(misfit)

        def unfinished(carry: tuple) -> Array:
            wanted = (carry[3] + bounds.gap > 0.97 * tol) & ~self.too_coarse
            return (carry[0] == 0) | (wanted & (carry[0] < MOST_SETS))

        zero = 0 * bounds.lower
        *_, shift, error = lax.while_loop(unfinished, more, (0, (0 * weights, zero), zero, zero))
        return bounds._replace(lower=bounds.lower + shift, upper=bounds.upper + shift), error
