"""A lattice in two dimensions whose size is known only at run time, taken tile by tile.

One kernel then serves every state, and each pays only for the points that it needs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jempower.channels.lattice import STRETCH, Lattice, expected_log, normalised, stretches
from jempower.channels.solver import Bounds, Channel
from jempower.numerics import xla


class Tiles(NamedTuple):
    """A `Separable` channel. The stretches past those that the `shape` has are never read."""

    first: Float[Array, "stretch x action"]
    second: Float[Array, "stretch y action"]
    shape: tuple
    scales: Float[Array, " action"]
    entropies: Float[Array, " action"]

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        def over_band(band: Array, total: Array) -> Array:
            second = xla.get(self.second, band)
            # Only by way of a vector does XLA store the transpose, and not just relabel the axes.
            weighted = xla.stored((second * scaled).T.ravel()).reshape(-1, STRETCH)

            def over_tile(tile: Array, total: Array) -> Array:
                first = xla.get(self.first, tile)
                return total + expected_log(first, weighted, second, first)

            return lax.fori_loop(0, stretches(self.shape[0]), over_tile, total)

        scaled = weights * self.scales
        expected = lax.fori_loop(0, stretches(self.shape[1]), over_band, 0 * weights)
        return -self.entropies - self.scales * expected


def tiles(most: tuple[int, ...], lattice: Lattice, second: bool) -> Tiles:
    """A CPU's channel, with room for so many points on each axis."""
    means = lattice.mixture.means

    def fill(axis: int, stretch: Array, carry: tuple) -> tuple:
        index = (jnp.arange(STRETCH) + STRETCH * stretch).astype(means.dtype)
        offsets = lattice.position(axis, index, second)[:, None] - means[axis]
        density, log = lattice.densities(axis, lattice.mixture.along(axis, offsets))
        sums = carry[1] + xla.column_sums(density), carry[2] + xla.column_sums(density * log)
        return xla.put(carry[0], stretch, density), *sums

    def axis(k: int) -> tuple:
        nothing = 0 * means[k]
        # It differs between the lattices, or XLA would fill a third array and copy that twice.
        filling = means[k, 0] + second
        empty = jnp.full((most[k] // STRETCH, STRETCH, len(nothing)), filling)
        count = stretches(lattice.shape[k])
        return lax.fori_loop(0, count, functools.partial(fill, k), (empty, nothing, nothing))

    (x, *x_sums), (y, *y_sums) = axis(0), axis(1)
    return Tiles(x, y, lattice.shape, *normalised([x_sums, y_sums]))


class Tiled(NamedTuple):
    """Such a lattice as an integrator, whose channels come from `build(lattice, second)`."""

    lattice: Lattice
    build: Callable[[Lattice, bool], Channel]

    @property
    def too_coarse(self) -> Array:
        return self.lattice.too_coarse

    def room_for_gap(self, tol: Array) -> Array:
        return self.lattice.room_for_gap(tol)

    def channel(self) -> Channel:
        return self.build(self.lattice, False)

    def refine(self, channel: Channel, bounds: Bounds, tol: Array) -> tuple[Bounds, Array]:
        return self.lattice.corrected(bounds, self.build(self.lattice, True))
