"""Gaussian outcomes, one for each action, put in the form that the integrators expect."""

import functools
import itertools
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jempower.channels import own_noise
from jempower.numerics.angles import wrap
from jempower.numerics.linalg import (
    UNROLLED_DIMS,
    in_span,
    invert_triangular,
    principal_rotation,
    product,
    rotate,
    to_principal_axes,
)
from jempower.numerics.pytrees import replaced
from jempower.numerics.xla import at_least, dot, stored

# With unequal covariances a lattice does not factorise, so it pays in fewer dimensions.
MAX_LATTICE_DIMS, MAX_DENSE_LATTICE_DIMS = 4, 2
# An angle whose noise exceeds this share of a turn carries under 1e-12 nats. Capping the noise
# there bounds the number of periodic images.
MAX_NOISE_IN_TURNS = 0.85
# Outcomes that leave this many deviations of a turn empty can be laid out on a line.
CLEARANCE = 11.0
# Past this many deviations, squared distances overflow in float32.
FARTHEST = 1e15
# exp(-0.3 distance^2) matches the information's curvature within about 20%, both for an
# isolated pair of outcomes and inside a dense cloud.
OVERLAP_DECAY = 0.3


class Mixture(eqx.Module):
    """Centred Gaussians. Where a lattice applies, lengths are in the least noise's deviations.

    Attributes:
        factors: Cholesky factors of the covariances, or None for shared unit noise.
        periods: For each axis, None if it is no angle, and 0 if its outcomes are far from
            meeting round the turn.
        active: False for rows that are padding, merged or failed.
        roundoff: How far rounding may have moved a mean, in deviations.
        images: Whole turns on each side of the nearest that a periodic density sums over.
    """

    means: Float[Array, "dim action"]
    factors: Float[Array, "action dim dim"] | None
    periods: tuple[Float[Array, ""] | None, ...]
    active: Bool[Array, " action"]
    roundoff: Float[Array, ""]
    images: int = eqx.field(static=True, default=0)

    __getattribute__ = object.__getattribute__  # as in `Model`

    @property
    def dims(self) -> int:
        return self.means.shape[-2]

    @property
    def rows(self) -> int:
        return self.means.shape[-1]

    @property
    def shared(self) -> bool:
        return self.factors is None

    @property
    def suits_lattice(self) -> bool:
        return self.dims <= (MAX_LATTICE_DIMS if self.shared else MAX_DENSE_LATTICE_DIMS)

    @property
    def suits_common(self) -> bool:
        return self.shared and self.dims > 2

    @property
    def suits_neighbours(self) -> bool:
        return self.shared and not self.images

    @property
    def turns(self) -> Float[Array, " dim"]:
        """The periods, with 0 for none."""
        if all(period is None for period in self.periods):
            return jnp.zeros(self.dims)
        return jnp.stack([0 * self.roundoff if p is None else p for p in self.periods])

    def take(self, rows: Array) -> "Mixture":
        """These rows. An index past the end gives an inactive copy of the last."""
        return replaced(
            self,
            means=self.means.take(rows, 1, mode="clip"),
            factors=None if self.factors is None else self.factors.take(rows, 0, mode="clip"),
            active=self.active.take(rows, mode="clip") & (rows < self.rows),
        )

    def padded(self, rows: int) -> "Mixture":
        """With inactive rows added, up to this many."""
        more = 0, rows - self.rows
        factors = self.factors
        return replaced(
            self,
            means=jnp.pad(self.means, [(0, 0), more]),
            factors=None
            if factors is None
            else factors[np.minimum(np.arange(rows), self.rows - 1)],
            active=jnp.pad(self.active, more),
        )

    def along(self, axis: int, offsets: Array) -> Array:
        """Offsets along one axis, the shorter way round."""
        period = self.periods[axis]
        return offsets if period is None else wrap(offsets, period)

    def density(self, axis: int, offsets: Array, variance: float = 1.0) -> Array:
        """The shared noise's density along one axis, up to a constant, summed over turns."""
        nearest = self.along(axis, offsets)
        total = jnp.exp(-0.5 / variance * nearest**2)
        if (period := self.periods[axis]) is not None:
            for turns in itertools.chain(range(-self.images, 0), range(1, self.images + 1)):
                total += (period > 0) * jnp.exp(-0.5 / variance * (nearest + turns * period) ** 2)
        return total

    def image_error(self) -> ArrayLike:
        """A bound, in nats, on what the turns that `density` leaves out contribute."""
        periods = [p for p in self.periods if p is not None]
        if not self.shared:
            return sum(own_noise.WRAPPING_ERROR * (p > 0) for p in periods)
        return sum(jnp.exp(-0.5 * ((self.images + 0.5) * p) ** 2) * (p > 0) for p in periods)

    def separations(self) -> Float[Array, "action action"]:
        """Squared distances in deviations: the sums of both Kullback-Leibler divergences."""
        if self.shared and self.dims > UNROLLED_DIMS:

            def add(total: Array, axis: tuple[Array, Array]) -> tuple[Array, None]:
                return total + wrap(axis[0][:, None] - axis[0], axis[1]) ** 2, None

            return lax.scan(add, jnp.zeros((self.rows,) * 2), (self.means, self.turns))[0]
        offsets = [self.along(k, x[:, None] - x) for k, x in enumerate(self.means)]
        if self.factors is None:
            return functools.reduce(jnp.add, [x**2 for x in offsets])
        inverses = invert_triangular(self.factors)
        precisions = product(inverses.mT, inverses).reshape(self.rows, -1)
        covariances = product(self.factors, self.factors.mT).reshape(self.rows, -1)
        twice_kl = own_noise.squared_distances(self.factors, offsets)
        twice_kl += product(precisions, stored(covariances.T)) - self.dims
        return jnp.maximum(twice_kl + twice_kl.T, 0) / 2 * (1 - jnp.eye(self.rows))

    def overlap(self) -> Float[Array, "action action"]:
        """How much each active action competes for outcomes with each action, from 0 to 1."""
        return overlap_at(self.separations(), self.active[:, None])


def overlap_at(separations: Array, active: ArrayLike) -> Array:
    # (1 - x/32)^32 is as good as exp(-x) here, at a third of the cost.
    return at_least(active - OVERLAP_DECAY / 32 * separations, 0) ** 32


def images_needed(std: np.ndarray, periods: Sequence[float | None]) -> int:
    """The periodic images on each side that keep `Mixture.image_error` under about 1e-6."""
    shares = [min(s / p, MAX_NOISE_IN_TURNS) for s, p in zip(std, periods, strict=True) if p]
    return max(0, math.ceil(5.2 * max(shares, default=0) - 0.5))


def _centred(
    means: Float[Array, "action dim"], active: Array, periods: Sequence[float | None]
) -> Float[Array, "dim action"]:
    """The means about 0, with angles cut open. Inactive rows go to 0, and widen no extent."""
    weights = (active / jnp.maximum(active.sum(), 1)).astype(means.dtype)
    # Subtracting one of the means is exact for those near it, however far all are from 0.
    x = (means - means[jnp.argmax(active)]).T
    if any(periods):
        x = jnp.stack([_unwrap(axis, p, weights) for axis, p in zip(x, periods, strict=True)])
    return jnp.where(active, x - dot(x, weights)[:, None], 0)


def with_shared_noise(
    means: Float[Array, "action dim"],
    std: Float[Array, " dim"],
    active: Bool[Array, " action"],
    periods: Sequence[float | None] = (),
    images: int = 0,
) -> Mixture:
    """Whiten and centre finite means, and turn them so that a small lattice covers them."""
    size = jnp.where(active, jnp.abs(means.T / std[:, None]), 0).max()
    periods = periods or [None] * len(std)
    if any(periods):
        std = jnp.minimum(std, np.array([MAX_NOISE_IN_TURNS * (p or np.inf) for p in periods]))
    x = _centred(means, active, periods) / std[:, None]
    closed = tuple(
        None if p is None else jnp.where(p / std[k] - jnp.ptp(x[k]) < CLEARANCE, p / std[k], 0)
        for k, p in enumerate(periods)
    )
    if len(flat := [k for k, p in enumerate(periods) if p is None]) > MAX_LATTICE_DIMS:
        # Along a direction in which no two means differ, the outcome is only noise.
        angles, spanned = [k for k, p in enumerate(periods) if p], in_span(x[np.array(flat)])
        x = jnp.concatenate([spanned, x[np.array(angles, int)]])
        closed = (None,) * len(spanned) + tuple(closed[k] for k in angles)
    if 1 < len(x) <= MAX_LATTICE_DIMS:
        for _ in range(min(len(x) - 1, 2)):
            x = to_principal_axes(x, sum(jax.tree.leaves(closed)) == 0)
    x -= lax.stop_gradient(x.min(1) + x.max(1))[:, None] / 2
    roundoff = lax.stop_gradient(jnp.finfo(means.dtype).eps * size)
    return Mixture(x, None, closed, active, roundoff, images)


def _unwrap(x: Float[Array, " action"], period: float | None, weights: Array) -> Array:
    """Angles cut open opposite their circular mean."""
    if period is None:
        return x
    phase = lax.stop_gradient(x) * (2 * np.pi / period)
    middle = jnp.arctan2(dot(weights, jnp.sin(phase)), dot(weights, jnp.cos(phase)))
    return wrap(x - middle * (period / (2 * np.pi)), period)


def with_own_noise(
    means: Float[Array, "action dim"],
    factors: Float[Array, "action dim dim"],
    active: Bool[Array, " action"],
    periods: Sequence[float | None] = (),
) -> Mixture:
    """Centre finite means, and bring each axis to the noise's scale. Angles must come last."""
    dims = means.shape[1]
    periods = periods or [None] * dims
    factors = jnp.where(active[:, None, None], factors, factors[jnp.argmax(active)])
    scale = jnp.exp(jnp.log(jnp.abs(lax.stop_gradient(factors)).max(2)).mean(0))
    if dims <= MAX_DENSE_LATTICE_DIMS:
        scale *= own_noise.least_deviation(lax.stop_gradient(factors) / scale[:, None]).min()
    factors = factors / scale[:, None]
    sizes = jnp.where(active[:, None], jnp.abs(means / scale), 0)
    shift = product(jnp.abs(invert_triangular(factors)), sizes[..., None]).max()
    # A factor that was itself rounded is wrong by up to eps times the condition of the covariance.
    condition = (jnp.abs(factors).max(2) / jnp.diagonal(factors, axis1=1, axis2=2)).max()
    roundoff = lax.stop_gradient(jnp.finfo(means.dtype).eps * (shift + condition))

    x = _centred(means, active, periods) / scale[:, None]
    spans = jnp.subtract(*own_noise.extent(x, factors, CLEARANCE / 2))
    closed = tuple(
        None if p is None else jnp.where(p / scale[k] < spans[k], p / scale[k], 0)
        for k, p in enumerate(periods)
    )
    if dims == 2:
        angle = principal_rotation(x[0], x[1], sum(jax.tree.leaves(closed)) == 0)
        x = jnp.stack(rotate(x[0], x[1], angle))
        factors = own_noise.triangular(factors, *rotate(factors[:, 0], factors[:, 1], angle))
    x -= jnp.add(*own_noise.extent(x, factors, 4.0))[:, None] / 2
    return Mixture(x, factors, closed, active, roundoff)


def first_of_equals(mixture: Mixture, resolution: ArrayLike) -> Int[Array, " action"]:
    """For each row, the first active one in the same cell of this width; or itself."""
    cells = jnp.floor(mixture.means.T / resolution + 0.5) + 0.0
    if mixture.factors is not None:
        cells = jnp.concatenate([cells, mixture.factors.reshape(len(cells), -1)], axis=1)
    # Sorting by a hash brings equal rows together. The row's index rides in the low bits, since
    # XLA sorts one array several times faster than two. A collision can only miss a merge.
    bits = lax.bitcast_convert_type(cells.astype(jnp.float32), jnp.uint32)
    odd = np.random.default_rng(0).integers(2**32, size=cells.shape[1], dtype=np.uint32) | 1
    hashed = ((bits ^ (bits >> 15)) * odd).sum(1, dtype=jnp.uint32)
    low = np.uint32(2 ** (len(cells) - 1).bit_length() - 1)
    keys = jnp.where(mixture.active, hashed & ~low, ~low) | jnp.arange(len(cells), dtype=jnp.uint32)
    order = (lax.sort(keys, is_stable=False) & low).astype(int)
    cells, active = cells[order], mixture.active[order]
    repeats = (cells[1:] == cells[:-1]).all(1) & active[:-1] & active[1:]
    leaders = lax.cummax(jnp.arange(len(order)) * jnp.append(False, ~repeats))
    return jnp.zeros_like(order).at[order].set(order[leaders], unique_indices=True)
