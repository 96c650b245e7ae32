"""Turning sampled outcomes into the rows of a discrete channel."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from jempower.channels import lattice
from jempower.numerics.angles import wrap
from jempower.numerics.xla import at_least, dot, stored

Outcomes = Float[Array, "action sample dim"]  # in deviations of the sensor's noise
Alive = Bool[Array, "action sample"]
# A lattice reaches this many deviations beyond its first samples, and this share of their extent.
MARGIN, GROWTH = 3.3, 0.08
# The coarser of two sets of points has this many times fewer.
COARSER = 4
MOST_PROBES = 24


class Bins(Protocol):
    """Columns that outcomes are counted in."""

    @property
    def coarse_columns(self) -> int:
        """So many last columns count the same samples again, more coarsely, to show the error."""

    def count(
        self, outcomes: Any, alive: Alive
    ) -> tuple[Any, Float[Array, "action column"], Array]:
        """The bins after these samples, their counts, and how many found no bin of their own."""

    def error(self, change: Array) -> Array:
        """Of the bins themselves, given how much the coarser columns change the information."""


def _centred(first: Outcomes, alive: Alive, turns: Array) -> tuple[Array, Array]:
    """A centre for the first samples, and their offsets from it."""
    x, alive = first.reshape(-1, first.shape[-1]), alive.ravel()
    origin, rate = x[jnp.argmax(alive)], jnp.where(turns > 0, 2 * np.pi / jnp.asarray(turns), 0)
    phases = jnp.where(alive[:, None], jnp.exp(1j * rate * (x - origin)), 0).sum(0)
    centre = origin + jnp.angle(phases) * turns / (2 * np.pi)
    return centre, jnp.where(alive[:, None], wrap(x - centre, turns), 0)


def _kernel(offsets: Array, turn: Array, is_angle: bool) -> Array:
    if not is_angle:
        return jnp.exp(-at_least(0.5 * offsets**2, 0))
    near = wrap(offsets, turn)
    return sum(jnp.exp(-0.5 * (near + k * turn) ** 2) for k in range(-2, 3))  # type: ignore[return-value]


class Grid(eqx.Module):
    """A lattice in one or two dimensions. Each sample is spread over it by the sensor's noise."""

    axes: tuple[Array, ...]
    turns: Array
    angles: tuple[bool, ...] = eqx.field(static=True)
    steps: Array

    coarse_columns: ClassVar[int] = 0

    @classmethod
    def over(
        cls, first: Outcomes, alive: Alive, turns: Array, angles: tuple, size: int, key: Array
    ) -> "Grid":
        centre, x = _centred(first, alive, turns)
        middle, lengths = centre + (x.max(0) + x.min(0)) / 2, jnp.ptp(x, axis=0)
        lengths = (1 + 2 * GROWTH) * lengths + 2 * MARGIN
        lengths = jnp.where(turns > 0, jnp.minimum(lengths, turns), lengths)
        ticks = (np.arange(size) + 0.5) / size - 0.5
        return cls(
            tuple(m + n * ticks for m, n in zip(middle, lengths, strict=True)),
            turns,
            angles,
            lengths / size,
        )

    def count(self, outcomes: Outcomes, alive: Alive) -> tuple["Grid", Array, Array]:
        factors, weights, outside = [], alive.astype(outcomes.dtype), jnp.zeros_like(alive)
        for k, axis in enumerate(self.axes):
            middle, half = (axis[0] + axis[-1]) / 2, (axis[-1] - axis[0]) / 2
            x = wrap(outcomes[..., k] - middle, self.turns[k])
            closed = (self.turns[k] > 0) & (len(axis) * self.steps[k] > 0.999 * self.turns[k])
            outside |= ~closed & (jnp.abs(x) > half - 1)
            x = stored(jnp.where(closed, x, jnp.clip(x, -half, half)))
            factors.append(
                stored(_kernel(x[..., None] - (axis - middle), self.turns[k], self.angles[k]))
            )
            weights /= dot(factors[-1], jnp.ones_like(axis)) + 1e-30
        left = factors[0] * weights[..., None] if len(factors) == 2 else weights[..., None]
        counts = dot(left.mT, factors[-1]).reshape(len(alive), -1)
        return self, counts, (outside & alive).sum()

    def error(self, change: Array) -> Array:
        step = self.steps.max()
        return jnp.where(
            step > lattice.COARSEST, jnp.inf, 0.1 * len(self.axes) * lattice.alias_error(step)
        )


class Points(eqx.Module):
    """Points drawn about the first samples, in any dimension.

    A sample is shared among them as the sensor's noise would put it at each. That is exact only for
    many points, so a quarter of them are counted on their own too.
    """

    centre: Array
    points: Float[Array, "dim point"]
    log_masses: Float[Array, " point"]
    turns: Array
    angles: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def over(
        cls, first: Outcomes, alive: Alive, turns: Array, angles: tuple, size: int, key: Array
    ) -> "Points":
        centre, x = _centred(first, alive, turns)
        # An even share of the living samples, in an order that leaves the first quarter even too.
        ranks = (np.arange(size) * (math.sqrt(5) - 1) / 2 % 1 * alive.sum()).astype(int)
        sources = x[jnp.searchsorted(jnp.cumsum(alive.ravel()), ranks + 1).clip(0, len(x) - 1)]
        points = (sources + 1.15 * jax.random.normal(key, sources.shape, x.dtype)).T
        plain = cls(centre, points, jnp.zeros(size), turns, angles)
        density = jax.nn.logsumexp(plain._exponents(sources[: min(size, 2048)]) / 1.15**2, 0)
        return dataclasses.replace(plain, log_masses=-density)

    @property
    def coarse_columns(self) -> int:
        return self.points.shape[1] // COARSER

    def _exponents(self, x: Float[Array, "sample dim"]) -> Float[Array, "sample point"]:
        if not any(self.angles):
            return dot(x, self.points) - 0.5 * ((self.points**2).sum(0) + (x**2).sum(1)[:, None])
        axes = zip(x.T, self.points, self.turns, strict=True)
        return -0.5 * sum(wrap(a[:, None] - b, turn) ** 2 for a, b, turn in axes)  # type: ignore[return-value]

    def count(self, outcomes: Outcomes, alive: Alive) -> tuple["Points", Array, Array]:
        def row(samples: tuple[Array, Array]) -> Array:
            logs = stored(self._exponents(samples[0] - self.centre) + self.log_masses)
            parts = []
            for x in logs, logs[:, : self.coarse_columns]:
                x -= lax.stop_gradient(x.max(1, keepdims=True))
                shares = stored(jnp.exp(at_least(x, -30.0)))
                parts.append(dot(samples[1] / dot(shares, jnp.ones_like(shares[0])), shares))
            return jnp.concatenate(parts)

        return self, lax.map(row, (outcomes, alive)), jnp.array(0)

    def error(self, change: Array) -> Array:
        # At worst the points act as cells, whose loss falls as their number to the -2 / dims.
        return (
            jnp.abs(change) / min(COARSER ** (2 / len(self.points)) - 1, 1.5)
            + 1 / self.points.shape[1]
        )


class Slots(NamedTuple):
    """A hash table, for outcomes that are either equal or wholly distinct."""

    owners: UInt32[Array, " slot"]  # 0 where a slot is free. The last is for all that found none.

    @property
    def coarse_columns(self) -> int:
        return 0

    def count(  # type: ignore[override]
        self, outcomes: UInt32[Array, "action sample"], alive: Alive
    ) -> tuple["Slots", Array, Array]:
        size = len(self.owners) - 1

        def slots_at(probes: Array) -> Array:
            return (outcomes + probes * ((outcomes >> 15) | 1)) % np.uint32(size)

        def probe(carry: tuple) -> tuple:
            owners, probes, _ = carry
            slots = slots_at(probes)
            claims = alive & (owners[slots] == 0) & (probes < MOST_PROBES)

            def claim() -> Array:
                return owners.at[jnp.where(claims, slots, size)].max(outcomes * claims)

            owners = lax.cond(claims.any(), claim, lambda: owners)
            lost = alive & (owners[slots] != outcomes) & (probes < MOST_PROBES)
            return owners, probes + lost, lost.any()

        first = self.owners, jnp.zeros_like(outcomes), jnp.array(True)
        owners, probes, _ = lax.while_loop(lambda carry: carry[2], probe, first)
        homeless = probes >= MOST_PROBES
        slots = jnp.where(homeless, size, slots_at(probes))
        counts = jax.vmap(lambda x, w: jnp.zeros(size + 1).at[x].add(w))(slots, alive.astype(float))
        return Slots(owners), counts, (homeless & alive).sum()

    def error(self, change: Array) -> Array:
        return 0 * change
